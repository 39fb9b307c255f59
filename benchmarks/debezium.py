"""One backlog goes through Debezium to a file, and through an Extract to a trail and from there to Kafka.

Debezium is timed over the second half of its rows, when it is warm. We are timed from launch to exit.
"""

from itertools import islice

from confluent_kafka import Producer

from benchmarks.agreement import compare, parse
from benchmarks.capture import OLTP, OLTP_TABLES
from benchmarks.debezium_engine import Debezium
from benchmarks.harness import BULK_COLUMNS, Timing, bulk_inserts, median
from tests.support.jars import why_no_java
from tests.support.kafka import Broker, KafkaReplicat

_MOST_TURNS = 2
_COMPARED_ROWS = 2000


def run(stand):
    if reason := why_no_java():
        print(f"skipped: {reason}")
        return
    stand.source.sql(OLTP_TABLES, f"CREATE TABLE bulk ({BULK_COLUMNS})")
    transactions, rows = stand.scaled(100_000), stand.scaled(1_000_000)
    with Broker(java_options=("-Xmx1g", "-XX:+UseParallelGC")) as broker:
        # A new broker takes most of a second to create its transaction log, once in its life.
        Producer(
            {"bootstrap.servers": f"127.0.0.1:{broker.port}", "transactional.id": "first", "log_level": 0}
        ).init_transactions(60)
        race(stand, broker, "OLTP", 4 * transactions, [OLTP.format(transactions=transactions)], "history")
        race(stand, broker, "Bulk", rows, bulk_inserts("bulk", rows), "bulk")


def race(stand, broker, title, rows, workload, compared_table):
    extracts = [stand.register("TABLE public.*;") for _ in range(min(stand.repeats, _MOST_TURNS))]
    peers = [Debezium(stand, extract, f"peer_{extract.name.lower()}") for extract in extracts]
    stand.source.sql("SET synchronous_commit = off", *workload, "RESET synchronous_commit", "CHECKPOINT")
    turns = []
    for extract, peer in zip(extracts, peers, strict=True):
        replicat = KafkaReplicat(
            stand.folder, extract.trail, broker, extract.name.lower(), f"R{extract.name}"
        ).configure("PARTIALROWS")  # the same messages as Debezium's
        turns.append((warm(peer.read(rows), rows), stand.catch_up(extract), stand.catch_up(replicat)))
        verify(replicat, peer, rows, compared_table)
        peer.remove()
        stand.finish(extract, ("insert", "update"), rows)

    theirs, capture, delivery = (median(timings) for timings in zip(*turns, strict=True))

    def rates(ours):
        return f"{rows / ours.seconds:,.0f} against {rows / theirs.seconds:,.0f} rows/s"

    def micros(timing):
        return f"{timing.cpu_seconds / rows * 1e6:.1f}"

    stand.report(
        f"{title}: Extract's rows/s against Debezium, tuned and warm",
        theirs.seconds / capture.seconds,
        at_least=3,
        detail=rates(capture),
    )
    stand.report(
        f"{title}: Extract's CPU a row against Debezium",
        capture.cpu_seconds / theirs.cpu_seconds,
        "{:.3f}x",
        at_most=0.1,
        detail=f"{micros(capture)} against {micros(theirs)} µs",
    )
    stand.report(
        f"{title}: trail to Kafka against Debezium to a file",
        theirs.seconds / delivery.seconds,
        at_least=2,
        detail=f"{rates(delivery)}; {micros(delivery)} µs of CPU a row, {delivery.peak_megabytes:.0f} MB",
    )


def warm(progress, rows):
    """What all the rows would take at the pace of their second half."""
    half = next(point for point in progress if point.messages >= rows / 2)
    end = progress[-1]
    share = (end.messages - half.messages) / rows
    return Timing((end.seconds - half.seconds) / share, (end.cpu_seconds - half.cpu_seconds) / share, 0)


def verify(replicat, peer, rows, table):
    """Kafka has every row, and one table's first messages agree with Debezium's."""
    broker = replicat.broker
    found = sum(1 for topic in broker.topics(f"{replicat.prefix}.") for _ in broker.messages(topic))
    assert found == rows, f"Kafka has {found} rows of {rows}"
    ours = islice(broker.messages(replicat.topic(table)), _COMPARED_ROWS)
    theirs = islice((m for m in peer.messages() if m[1]["source"]["table"] == table), _COMPARED_ROWS)
    for message, (key, value) in zip(ours, theirs, strict=True):
        assert parse(message.key()) == key
        compare(parse(message.value()), value)
