# One YugabyteDB node, two sample tables and an Extract.
#   docker compose up --build --detach
#   docker compose exec extract yb-extract trail dump EXT2 --follow
#   psql postgresql://yugabyte@127.0.0.1:5433/yugabyte -c "INSERT INTO orders VALUES (2, 1, 9.90)"

x-yugabyte-image: &yugabyte-image yugabytedb/yugabyte:${YUGABYTE_TAG:-2025.2.6.0-b111}

services:
  yugabyte:
    image: *yugabyte-image
    hostname: yugabyte
    command:
      - bin/yugabyted
      - start
      - --background=false
      - --ui=false
      - --base_dir=/data
      - --advertise_address=yugabyte
      - --tserver_flags=cdcsdk_publication_list_refresh_interval_secs=5
      - --master_flags=cdcsdk_publication_list_refresh_interval_secs=5
    ports:
      - 127.0.0.1:5433:5433
      - 127.0.0.1:9000:9000
    volumes:
      - yugabyte:/data
    healthcheck:
      test: [CMD, bin/ysqlsh, --host, yugabyte, --command, SELECT 1]
      interval: 3s
      retries: 60

  tables:
    image: *yugabyte-image
    command:
      - bin/ysqlsh
      - --host=yugabyte
      - --set=ON_ERROR_STOP=1
      - --command=CREATE TABLE IF NOT EXISTS customers (id int PRIMARY KEY, name text NOT NULL)
      - --command=CREATE TABLE IF NOT EXISTS orders (id bigint PRIMARY KEY, customer_id int, total numeric)
      - --command=INSERT INTO customers VALUES (1, 'First customer') ON CONFLICT DO NOTHING
      - --command=INSERT INTO orders VALUES (1, 1, 25.00) ON CONFLICT DO NOTHING
    depends_on:
      yugabyte:
        condition: service_healthy

  extract:
    build: .
    # The slot's owner is known by host name, so with a fixed one a new container may follow a crashed one.
    hostname: extract
    environment:
      SOURCE_URL: postgresql://yugabyte@yugabyte:5433/yugabyte
    volumes:
      - extract:/var/lib/yb-extract
      - ./params:/var/lib/yb-extract/params:ro
    entrypoint: [sh, -c, yb-extract register EXT2 && exec yb-extract start EXT2]
    depends_on:
      tables:
        condition: service_completed_successfully

volumes:
  extract:
  yugabyte:
