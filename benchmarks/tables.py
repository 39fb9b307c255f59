"""Start an Extract that captures many tables, each with a change waiting."""

from benchmarks.harness import BULK_COLUMNS, bulk_insert, median, print_heading, print_row


def run(stand):
    tables = [f"t{number}" for number in range(stand.scaled(1000))]
    stand.source.sql(*(f"CREATE TABLE {table} ({BULK_COLUMNS})" for table in tables))
    extract, timings = stand.register("TABLE public.*;"), []
    for turn in range(stand.repeats):
        stand.source.sql(*(bulk_insert(table, turn, turn) for table in tables))
        timings.append(stand.catch_up(extract))
    stand.finish(extract, ("insert",), len(tables) * stand.repeats)

    timing = median(timings)
    print_heading("Tables", "Seconds from launch to caught up", "Peak MB")
    print_row(f"{len(tables):,}", f"{timing.seconds:.1f}", f"{timing.peak_megabytes:.0f}")
