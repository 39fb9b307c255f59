"""Load a table with yb-extract and copy it with psql; then with other traffic, and with a late stream."""

import statistics
import threading
import time
from bisect import bisect_left
from contextlib import contextmanager

from benchmarks.harness import BULK_COLUMNS, bulk_insert, median, print_heading, print_row, time_process
from tests.support.proxy import Proxy
from tests.support.workload import writers
from yb_extract.trail import TrailReader
from yb_extract.trail.file import TrailFile
from yb_extract.trail.location import TrailLocation


def run(stand):
    small, large = stand.scaled(1_000_000), stand.scaled(10_000_000)
    for table, rows in (("small", small), ("large", large)):
        stand.source.sql(
            f"CREATE TABLE {table} ({BULK_COLUMNS})", bulk_insert(table, 1, rows), f"VACUUM ANALYZE {table}"
        )
    stand.source.sql("CREATE TABLE other (id bigserial PRIMARY KEY)", "CHECKPOINT")

    def report(title, rows, timing, comparison):
        speed = f"{rows / timing.seconds:,.0f}"
        print_row(
            title, f"{rows:,}", f"{timing.seconds:.1f}", speed, f"{timing.peak_megabytes:.0f}", comparison
        )

    print_heading("Run", "Rows", "Seconds", "Rows/s", "Peak MB", "Result")
    turns = [(copy_with_psql(stand), load(stand, "small", small)) for _ in range(stand.repeats)]
    psql, ours = (median(timings) for timings in zip(*turns, strict=True))
    report("psql `\\copy`", small, psql, "")
    report("Load", small, ours, f"{psql.seconds / ours.seconds:.2f}x psql's rows/s")
    tenfold = load(stand, "large", large)
    report("Load", large, tenfold, f"{tenfold.seconds / ours.seconds:.1f}x the time")
    busy, delays = load_beside_traffic(stand, large)
    p99 = statistics.quantiles(delays, n=100)[-1]
    report(
        "Load beside other writes",
        large,
        busy,
        f"p99 {p99 * 1000:.0f} ms to the trail, of {len(delays):,} commits",
    )
    for table, rows in (("small", small), ("large", large)):
        prompt, late = (load_through_proxy(stand, table, rows, seconds) for seconds in (0, 1))
        report(
            "Load, stream 1 s behind",
            rows,
            late,
            f"{prompt.seconds / late.seconds:.2f}x its speed with no delay",
        )


def copy_with_psql(stand):
    command = f"\\copy small TO '{stand.folder / 'psql.out'}'"
    return time_process(stand.server.binaries / "psql", "--no-psqlrc", stand.source.url, "--command", command)


def load(stand, table, rows, url=None):
    extract = stand.register(f"INITIALLOAD\nTABLE public.{table};", url)
    timing = stand.catch_up(extract)
    stand.finish(extract, ("load",), rows)
    return timing


def load_through_proxy(stand, table, rows, delay_seconds):
    with Proxy(stand.source.url, stream_delay_seconds=delay_seconds) as proxy:
        return load(stand, table, rows, proxy.url)


def load_beside_traffic(stand, rows):
    """Also returns, for each commit on another table during the load, the seconds until it could be read."""
    extract = stand.register("INITIALLOAD\nTABLE public.large;\nTABLE public.other;")
    insert = "INSERT INTO other DEFAULT VALUES"
    with (
        watching_marks(extract.trail) as marks,
        writers(stand.source, lambda c, _: c.execute(insert), 0, count=1),
    ):
        timing = stand.catch_up(extract)
    delays, is_loading, loaded = [], False, 0
    for record in TrailReader(extract.trail):
        if record.op in ("load", "load_end") and record.layout.table == "large":
            is_loading = record.op == "load"
            loaded += is_loading
        elif is_loading and record.op == "commit":
            place = record.position.sequence, record.position.offset
            delays.append(marks[bisect_left(marks, (place,))][1] - record.commit_micros / 1e6)
    assert loaded == rows
    extract.run("unregister", "--yes")
    return timing, delays


@contextmanager
def watching_marks(trail):
    """Notes when each durable mark shows. A real reader would take a core from the load."""
    marks, is_done, location = [], threading.Event(), TrailLocation(trail)

    def watch():
        sequence, offset = location.sequences()[-1], None
        while True:
            is_last_look, is_finished = is_done.wait(0.005), location.file(sequence + 1).exists()
            with TrailFile(location, sequence) as file:
                for block, end in file.walk(offset or file.first_offset):
                    if block is None:
                        marks.append(((sequence, offset := end), time.time()))
            if is_finished:
                sequence, offset = sequence + 1, None
            elif is_last_look:
                return

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield marks
    finally:
        is_done.set()
        thread.join()
