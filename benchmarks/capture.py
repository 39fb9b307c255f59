"""Drain one backlog with yb-extract and with pg_recvlogical, in turns."""

from benchmarks.harness import BULK_COLUMNS, bulk_insert, median, print_heading, print_row, time_process

OLTP_TABLES = """
    CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, name text);
    CREATE TABLE tellers (id int PRIMARY KEY, branch int, balance int);
    CREATE TABLE branches (id int PRIMARY KEY, balance int);
    CREATE TABLE history (id int PRIMARY KEY, teller int, account int, delta int, at timestamptz);
    INSERT INTO accounts SELECT g, g % 100, 0, 'account ' || g FROM generate_series(0, 99999) AS g;
    INSERT INTO tellers SELECT g, g % 100, 0 FROM generate_series(0, 999) AS g;
    INSERT INTO branches SELECT g, 0 FROM generate_series(0, 99) AS g"""
OLTP = """DO $$ BEGIN FOR n IN 1..{transactions} LOOP
    UPDATE accounts SET balance = balance + n % 997 WHERE id = n * 7919::bigint % 100000;
    UPDATE tellers SET balance = balance + n % 997 WHERE id = n % 1000;
    UPDATE branches SET balance = balance + n % 997 WHERE id = n % 100;
    INSERT INTO history VALUES (n, n % 1000, n * 7919::bigint % 100000, n % 997, clock_timestamp());
    COMMIT;
END LOOP; END $$"""


def run(stand):
    stand.source.sql(
        OLTP_TABLES, f"CREATE TABLE bulk ({BULK_COLUMNS})", f"CREATE TABLE huge ({BULK_COLUMNS})"
    )
    print_heading(
        "Backlog", "Rows", "yb-extract rows/s", "pg_recvlogical rows/s", "Ratio", "CPU s (theirs)", "Peak MB",
        "Bytes a row (theirs)",
    )  # fmt: skip
    transactions, bulk, huge = (stand.scaled(rows) for rows in (100_000, 1_000_000, 2_000_000))
    drain(stand, "OLTP", 4 * transactions, [OLTP.format(transactions=transactions)], stand.repeats)
    batches = [bulk_insert("bulk", first + 1, min(first + 10_000, bulk)) for first in range(0, bulk, 10_000)]
    drain(stand, "Bulk", bulk, batches, stand.repeats)
    drain(stand, "One transaction", huge, [bulk_insert("huge", 1, huge)], 1)


def drain(stand, title, rows, workload, repeats):
    source, output = stand.source, stand.folder / "recvlogical.out"
    extracts = [stand.register("TABLE public.*;") for _ in range(repeats)]
    for turn in range(repeats):
        source.sql(f"SELECT pg_create_logical_replication_slot('peer_{turn}', 'pgoutput')")
    source.sql("SET synchronous_commit = off", *workload, "RESET synchronous_commit", "CHECKPOINT")
    end = source.value("SELECT pg_current_wal_lsn()::text")

    ours, theirs = [], []
    for turn, extract in enumerate(extracts):
        output.unlink(missing_ok=True)
        theirs.append(
            time_process(
                stand.server.binaries / "pg_recvlogical", "--dbname", source.url, "--slot", f"peer_{turn}",
                "--start", "--no-loop", "--endpos", end, "--file", output, "--option", "proto_version=1",
                "--option", f"publication_names=ybx_{extract.name.lower()}_tables",
            )
        )  # fmt: skip
        ours.append(stand.catch_up(extract))
    for turn, extract in enumerate(extracts):
        size = stand.finish(extract, ("insert", "update"), rows)
        source.sql(f"SELECT pg_drop_replication_slot('peer_{turn}')")

    we, they = median(ours), median(theirs)
    print_row(
        title,
        f"{rows:,}",
        f"{rows / we.seconds:,.0f}",
        f"{rows / they.seconds:,.0f}",
        f"{they.seconds / we.seconds:.2f}x",
        f"{we.cpu_seconds:.1f} ({they.cpu_seconds:.1f})",
        f"{we.peak_megabytes:.0f}",
        f"{size / rows:.0f} ({output.stat().st_size / rows:.0f})",
    )
