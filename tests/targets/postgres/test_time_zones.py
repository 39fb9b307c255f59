"""A target's own logic sees its time zone, and the values that we write do not."""

import pytest

from tests.support.replicat import LOADED
from yb_extract.targets.postgres.time_zone import bound_in_utc

EVENING = "'2024-02-03 20:00+00'"  # in Tokyo it is the 4th


def in_tokyo(replicat):
    for server in (replicat.source, replicat.target):
        server.sql(f"ALTER DATABASE {server.value('SELECT current_database()')} SET timezone = 'Asia/Tokyo'")
    replicat.source.sql("SET timezone = 'Asia/Tokyo'")


def write_in_every_way(replicat, insert):
    """Have rows arrive by a load, by few and by many inserts, by an update, and by a merge."""
    source, extract = replicat.source, replicat.extract
    source.sql(insert.format(1, 300))
    extract.register(LOADED)
    replicat.sync()
    for first, last in ((301, 302), (303, 600)):
        source.sql(insert.format(first, last))
        replicat.sync()
    source.sql("UPDATE t SET n = -n WHERE n % 7 = 0", "DELETE FROM t WHERE n % 5 = 0")
    replicat.sync()
    source.sql(insert.format(601, 610), "DELETE FROM t WHERE n = 1", "UPDATE t SET n = 0 WHERE n = 2")
    extract.run("alter", "--begin", "now", "--yes")
    extract.run("reload", "public.t")
    assert "rows added" in replicat.sync().output
    replicat.run("compare")


@pytest.mark.parametrize("key", ["PRIMARY KEY (at)", "PRIMARY KEY (n)", "CHECK (true)"])
def test_checks_and_indexes_see_the_zone_that_the_application_does(pg_replicat, key):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    in_tokyo(replicat)
    source.sql(
        f"CREATE TABLE t (n int, at timestamptz, day date CHECK (day = at::date), span tstzrange[], {key})",
        "CREATE FUNCTION day_of(timestamptz) RETURNS date IMMUTABLE LANGUAGE sql AS 'SELECT $1::date'",
        "CREATE INDEX by_day ON t (day_of(at)); ALTER TABLE t REPLICA IDENTITY FULL",
    )
    replicat.configure("DDL INCLUDE ALL")
    write_in_every_way(
        replicat,
        f"""INSERT INTO t SELECT n, timestamptz {EVENING} + n * interval '1 s', '2024-02-04',
            ARRAY[tstzrange({EVENING}, NULL)] FROM generate_series({{}}, {{}}) n""",
    )
    assert target.value("SELECT count(*) FROM pg_constraint WHERE conname LIKE 't_check%' AND convalidated")
    target.sql("SET timezone = 'Asia/Tokyo'; SET enable_seqscan = off")
    by_index = target.value("SELECT count(*) FROM t WHERE day_of(at) = '2024-02-04'")
    assert by_index == source.value("SELECT count(*) FROM t")


def test_a_time_without_a_zone_is_read_as_utc_and_a_default_as_local(replicat):
    source, target = replicat.source, replicat.target
    in_tokyo(replicat)
    source.sql("CREATE TABLE t (at timestamp PRIMARY KEY, n int, times timestamp[])")
    target.sql(
        "CREATE TABLE t (at timestamptz PRIMARY KEY, n int, times timestamptz[],"
        " zone text DEFAULT current_setting('TimeZone'))"
    )
    write_in_every_way(
        replicat,
        """INSERT INTO t SELECT timestamp '2024-02-03 20:00' + n * interval '1 ms', n, '{{2024-02-03 20:00}}'
           FROM generate_series({}, {}) n""",
    )
    is_right = f"date_trunc('minute', at) = {EVENING} AND times[1] = {EVENING} AND zone = 'Asia/Tokyo'"
    assert target.value(f"SELECT count(*) FROM t WHERE {is_right}") == source.value("SELECT count(*) FROM t")


def test_so_is_a_partition_s_bound_and_the_value_of_old_rows(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    in_tokyo(replicat)
    parent = "CREATE TABLE t (at {} PRIMARY KEY) PARTITION BY RANGE (at)"
    source.sql(
        parent.format("timestamp"),
        "CREATE TABLE t1 PARTITION OF t FOR VALUES FROM ('2024-02-01') TO ('2024-02-04')",
        "INSERT INTO t VALUES ('2024-02-03 20:00')",
        "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)",
    )
    target.sql(parent.format("timestamptz"))
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("ALTER TABLE u ADD at timestamptz")
    source.sql("ALTER TABLE u ADD at timestamp DEFAULT '2024-02-03 20:00'")
    replicat.sync()
    assert target.value(f"SELECT count(*) FROM t JOIN u USING (at) WHERE at = {EVENING}") == 1


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_kept_rows_wait_for_a_cast_whose_zone_only_the_source_knew(pg_replicat, zone):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    target.sql(f"ALTER DATABASE {target.value('SELECT current_database()')} SET timezone = '{zone}'")
    source.sql("CREATE TABLE t (id int, at timestamp, PRIMARY KEY (id, at))")
    source.sql("INSERT INTO t SELECT n, '2024-02-03 20:00' FROM generate_series(1, 2) n")
    replicat.extract.register(LOADED)
    replicat.configure("IGNOREDELETES").sync()
    retype = "ALTER TABLE t ALTER at TYPE timestamptz USING at AT TIME ZONE 'UTC'"
    source.sql("DELETE FROM t WHERE id = 2", retype)
    assert "USING of your own" in replicat.sync(expect=3).output
    target.sql(retype)
    replicat.sync()
    assert target.sql(f"SELECT id, at = {EVENING} FROM t ORDER BY id") == [(1, True), (2, True)]


def test_a_plain_copy_follows_a_key_that_gets_a_zone(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    in_tokyo(replicat)
    source.sql(
        "CREATE TABLE t (at timestamp PRIMARY KEY); INSERT INTO t VALUES ('2024-02-03'), ('2024-02-04')"
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql("ALTER TABLE t ALTER at TYPE timestamptz", "DELETE FROM t WHERE at = '2024-02-03'")
    replicat.sync()
    replicat.run("compare")


def test_only_the_bounds_of_zoned_columns_get_a_zone():
    bound = "FOR VALUES FROM ('2024-02-01', MINVALUE, 1) TO ('a, (b', '2024-02-02 10:00:00{}', 2)"
    assert bound_in_utc(bound.format(""), [False, True, False]) == bound.format(" UTC")
    assert bound_in_utc(bound.format("+00"), [False, True, False]) == bound.format("+00")
