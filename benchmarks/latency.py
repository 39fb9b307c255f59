"""A running Extract: how soon a commit is durable, what idling costs, and how long a restart takes."""

import statistics
import time
from pathlib import Path

from benchmarks.durable_times import DurableTimes
from benchmarks.harness import noise_sql, time_process
from tests.support.processes import FRESH
from yb_extract.trail import TrailReader

TRANSACTIONS_PER_SECOND = 1000


def run(stand):
    stand.source.sql("CREATE TABLE t (id bigserial PRIMARY KEY, v text)")
    extract = stand.register("TABLE public.t;").start(env=FRESH)
    try:
        idle(stand, extract)
        commit_to_durable(stand, extract)
        restart(stand, extract)
        stand.source.sql(
            *[f"INSERT INTO t (v) SELECT {noise_sql(1 << 20)} FROM generate_series(1, 10)"] * stand.scaled(60)
        )
        restart(stand, extract.start(env=FRESH))
    finally:
        extract.kill()


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle(stand, extract):
    time.sleep(1)
    seconds, before = 10 * stand.scale, cpu_seconds(extract.process.pid)
    time.sleep(seconds)
    share = (cpu_seconds(extract.process.pid) - before) / seconds
    stand.report("Idle Extract, share of a core", share, "{:.2%}", at_most=0.01, detail=f"over {seconds:g} s")


def commit_to_durable(stand, extract):
    script, seconds = stand.folder / "insert.sql", max(1, stand.scaled(15))
    script.write_text("INSERT INTO t (v) VALUES ('one small row')")
    with DurableTimes(extract.trail) as durable:
        time_process(
            stand.server.binaries / "pgbench", "--no-vacuum", "--protocol=prepared", "--client=8",
            f"--rate={TRANSACTIONS_PER_SECOND}", f"--time={seconds}", f"--file={script}", stand.source.url,
        )  # fmt: skip
        extract.wait_for_records(stand.source.value("SELECT count(*) FROM t"), "commit")
        time.sleep(0.05)
    delays = [1000 * durable.seconds_to_durable(r) for r in TrailReader(extract.trail) if r.op == "commit"]
    stand.report(
        "Commit to durable, p99",
        statistics.quantiles(delays, n=100)[-1],
        "{:.1f} ms",
        at_most=15,
        detail=f"median {statistics.median(delays):.1f} ms, at {len(delays) / seconds:,.0f} transactions/s",
    )


def restart(stand, extract):
    """The kill comes as soon as the backlog is written, so that the checkpoint is as old as it gets."""
    end = stand.source.value("SELECT pg_current_wal_lsn()::text")
    has_drained = f"SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"
    extract.wait_until(lambda: stand.source.value(has_drained))
    extract.kill()
    megabytes = sum(file.stat().st_size for file in extract.files()) / 1e6
    seconds = stand.catch_up(extract).seconds
    name = f"Restart after `kill -9`, trail of {megabytes:,.0f} MB"
    stand.report(name, seconds, "{:.2f} s", at_most=2, detail="from launch until caught up and stopped")
