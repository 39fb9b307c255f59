"""Ten times the rows, the value or the tables must cost no more than ten times the time and memory."""

from benchmarks.harness import BULK_COLUMNS, bulk_insert, noise_sql


def run(stand):
    stand.source.sql(
        "SET synchronous_commit = off",
        f"CREATE TABLE bulk ({BULK_COLUMNS})",
        "CREATE TABLE big (id serial PRIMARY KEY, v text); ALTER TABLE big ALTER v SET STORAGE EXTERNAL",
    )
    compare(stand, "rows in a transaction", stand.scaled(100_000), one_transaction)
    compare(stand, "MB in a value", stand.scaled(20), one_value)
    start = compare(stand, "tables", stand.scaled(1000), many_tables)
    name = f"Start with {stand.scaled(1000):,} tables"
    stand.report(name, start.seconds, "{:.1f} s", at_most=5, detail="each with a change waiting")


def compare(stand, what, size, measure):
    small, large = measure(stand, size), measure(stand, 10 * size)
    name = f"{size:,} to {10 * size:,} {what}"
    seconds = f"{small.seconds:.1f} to {large.seconds:.1f} s"
    megabytes = f"{small.peak_megabytes:,.0f} to {large.peak_megabytes:,.0f} MB"
    stand.report(f"{name}: time", large.seconds / small.seconds, "{:.1f}x", at_most=10, detail=seconds)
    growth = large.peak_megabytes / small.peak_megabytes
    stand.report(f"{name}: memory", growth, "{:.1f}x", at_most=10, detail=megabytes)
    return small


def drain(stand, tables, statements, rows):
    extract = stand.register(f"TABLE {tables};")
    stand.source.sql(*statements)
    timing = stand.catch_up(extract)
    stand.finish(extract, ("insert",), rows)
    return timing


def one_transaction(stand, rows):
    return drain(stand, "public.bulk", [bulk_insert("bulk", rows + 1, 2 * rows)], rows)


def one_value(stand, megabytes):
    return drain(stand, "public.big", [f"INSERT INTO big (v) SELECT {noise_sql(megabytes * 10**6)}"], 1)


def many_tables(stand, count):
    schema = f"of_{count}"

    def for_each(statement):
        return (
            f"DO $$ BEGIN FOR n IN 1..{count} LOOP EXECUTE format('{statement}', n); COMMIT; END LOOP; END $$"
        )

    stand.source.sql(
        f"CREATE SCHEMA {schema}",
        for_each(f"CREATE TABLE {schema}.t%s (id int PRIMARY KEY, a int, b bigint, c timestamptz, d uuid)"),
    )
    return drain(stand, f"{schema}.*", [for_each(f"INSERT INTO {schema}.t%s VALUES (1)")], count)
