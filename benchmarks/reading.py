"""Read a trail from Python, and decode every value."""

import statistics
import time

from benchmarks.harness import BULK_COLUMNS, bulk_inserts
from yb_extract.trail import Change, TrailReader


def run(stand):
    rows = stand.scaled(200_000)
    stand.source.sql(f"CREATE TABLE bulk ({BULK_COLUMNS})")
    streamed = stand.register("TABLE public.bulk;")
    stand.source.sql(*bulk_inserts("bulk", rows))
    loaded = stand.register("INITIALLOAD\nTABLE public.bulk;")
    for how, extract in (("streamed", streamed), ("loaded", loaded)):
        stand.catch_up(extract)
        seconds = statistics.median(read(extract.trail, rows) for _ in range(stand.repeats))
        stand.report(f"Python reader, {how} bulk rows", rows / seconds, "{:,.0f} rows/s", at_least=200_000)


def read(trail, rows):
    started = time.monotonic()
    values = sum(len(record.after) for record in TrailReader(trail) if isinstance(record, Change))
    seconds = time.monotonic() - started
    assert values == 10 * rows
    return seconds
