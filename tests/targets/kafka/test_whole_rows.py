"""By default a key's last message is its row, so a consumer needs only to upsert and delete by key."""

import asyncio
import json
import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.sources import double_source
from tests.support.trails import table, writing_empty_tables
from tests.targets.kafka.consumer import table_by_key, table_from
from yb_extract.config.home import Home
from yb_extract.model.layout import ColumnChange
from yb_extract.model.row_batch import last_position
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.kafka.cleanup import Cleanup
from yb_extract.targets.kafka.earlier_messages import outdates_rows
from yb_extract.targets.kafka.last_messages import LastMessages
from yb_extract.targets.kafka.target import KafkaTarget
from yb_extract.trail import TrailReader
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import TableState, TableUpdate

pytestmark = pytest.mark.xdist_group("kafka")
OLD_POSITION = Path(__file__).parents[2] / "releases" / "0.1.0" / "kafka-position.json"


def load_as_asked(extract, replicat):
    said = replicat.catch_up(expect=3).stderr
    assert "asked the Extract to load" in said
    extract.catch_up()
    return said + replicat.catch_up().stderr


def test_yugabytedbs_partial_updates_come_whole_after_a_load(upstream_url, extract_on, replicat_of, broker):
    with double_source(upstream_url, "2026.1") as source:
        source.sql("CREATE TABLE t (id int PRIMARY KEY, n int, v text); INSERT INTO t VALUES (1, 1, 'x')")
        extract = extract_on(source).register()
        source.sql("UPDATE t SET n = 2")
        extract.catch_up()
        debezium = replicat_of(extract.trail)
        load_as_asked(extract, debezium)
        source.sql("UPDATE t SET n = 3", "DELETE FROM t")
        extract.catch_up()
    debezium.catch_up()
    goldengate = replicat_of(extract.trail, "REP2", policy="gg").configure("FORMAT GOLDENGATE")
    goldengate.catch_up()
    two, three = ({"id": 1, "n": n, "v": "x"} for n in (2, 3))
    for replicat in (debezium, goldengate):
        images = [(m.value.get("before"), m.value.get("after")) for m in replicat.read("t") if m.value]
        assert images == [(None, None), (None, two), (two, three), (three, None)]
        assert broker.own_settings(replicat.topic("t")) == {"cleanup.policy": "compact"}


def test_a_consumer_by_key_follows_truncates_columns_and_keycols(postgres, pg_extract, replicat, broker):
    def change(*statements):
        postgres.sql(*statements)
        pg_extract.catch_up()

    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL UNIQUE, body text)")
    postgres.sql("ALTER TABLE t ALTER body SET STORAGE EXTERNAL")
    pg_extract.register()
    insert = "INSERT INTO t SELECT g, -g, repeat('x', 9000) FROM generate_series({}, {}) AS g"
    replicat.configure("TOPICOPTIONS PARTITIONS 3", maps="MAP public.t, TARGET public.t, KEYCOLS (code);")
    change(
        insert.format(1, 9),
        f"TRUNCATE t; {insert.format(6, 12)}",
        "UPDATE t SET code = code * 100 WHERE id > 10",
        "ALTER TABLE t ADD note text",
        "UPDATE t SET note = 'set'",
    )
    assert "sent 5 tombstones" in replicat.catch_up().stderr
    assert table_by_key(replicat.read("t")) == postgres.rows("t")

    change(
        "ALTER TABLE t RENAME body TO text", "ALTER TABLE t ADD n int DEFAULT 7", "DELETE FROM t WHERE id = 6"
    )
    assert "lack the values of column text" in load_as_asked(pg_extract, replicat)
    broker.compact(replicat.topic("t"))
    assert table_by_key(replicat.read("t")) == table_from(replicat.read("t")) == postgres.rows("t")


def test_a_filtered_copy_gets_whole_rows_and_tombstones_too(postgres, pg_extract, replicat):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, n int, v text)")
    pg_extract.register()
    insert = "INSERT INTO t SELECT g, g, 'x' FROM generate_series({}, {}) AS g"
    postgres.sql(insert.format(1, 9), f"TRUNCATE t; {insert.format(5, 20)}", "UPDATE t SET n = n - 4")
    pg_extract.catch_up()
    replicat.configure(maps="MAP public.t, TARGET public.t;\nMAP public.t, TARGET public.few, WHERE (n < 9);")
    replicat.catch_up()
    assert table_by_key(replicat.read("t")) == postgres.rows("t")
    assert table_by_key(replicat.read("few")) == postgres.rows("t", where="n < 9")


def test_a_replicat_of_the_first_release_is_upgraded(postgres, pg_extract, replicat, broker):
    """The trail has no load. One topic was switched by the Replicat, and the other by its administrator."""
    tables = ("ours", "theirs")
    for name in tables:
        postgres.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, n int, body text)")
        postgres.sql(f"ALTER TABLE {name} ALTER body SET STORAGE EXTERNAL")
        postgres.sql(f"INSERT INTO {name} SELECT g, 0, repeat('x', 9000) FROM generate_series(1, 4) AS g")
    pg_extract.register()
    postgres.sql(*(f"UPDATE {name} SET n = 1" for name in tables))
    pg_extract.catch_up()
    replicat.configure("PARTIALROWS").catch_up()
    broker.configure(replicat.topic("theirs"), retention_ms=10**10)
    topic = f"{replicat.prefix}-position-rep1"
    saved = {name: broker.read(topic)[-1].value[name] for name in json.loads(OLD_POSITION.read_text())}
    producer = broker.producer()
    producer.produce(topic, json.dumps(saved), b'"position"')
    producer.flush(30)

    postgres.sql(
        *(f"DELETE FROM {name} WHERE id = 1; UPDATE {name} SET n = 2 WHERE id = 2" for name in tables)
    )
    pg_extract.catch_up()
    assert (
        "asked the Extract to load public.ours, public.theirs"
        in replicat.configure().catch_up(expect=3).stderr
    )
    assert broker.setting(replicat.topic("ours"), "cleanup.policy") == "delete"
    pg_extract.catch_up()
    replicat.catch_up()
    assert [broker.setting(replicat.topic(name), "cleanup.policy") for name in tables] == [
        "compact",
        "delete",
    ]
    for name in tables:
        assert table_by_key(replicat.read(name)) == postgres.rows(name)


@pytest.mark.parametrize("keeps_rows", [False, True])
def test_tombstones_that_are_due_outlast_a_crash(trail, replicat_of, monkeypatch, keeps_rows):
    """Under IGNOREDELETES, a copy keeps the rows that a load lacks."""

    async def deliver_and_die():
        target = KafkaTarget(ReplicatGroup.load(Home(replicat.home), "REP1"))
        items = list(chain(*TrailReader(trail).items_by_block()))
        try:
            await target.open()
            await target.deliver(items)
            await target.commit(StoredPosition(newest_header(trail).trail_id, last_position(items[-1])))
        finally:
            await target.close()

    t = table(1, "t")
    t = replace(t, layout=replace(t.layout, keeps_rows=keeps_rows))
    with writing_empty_tables(trail) as scribe:
        scribe.insert(1)
        for op, state in (("load_begin", TableState.LOADING), ("load_end", TableState.LIVE)):
            scribe.buffer.update(TableUpdate(op, replace(t, state=state), 0))
        scribe.insert(2)
    replicat = replicat_of(trail)
    monkeypatch.setattr(Cleanup, "run", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(deliver_and_die())
    assert [row["id"] for row in table_by_key(replicat.read("t"))] == ["1", "2"]
    for _ in range(2):
        replicat.catch_up()
    assert [m.key for m in replicat.read("t") if not m.value] == ([] if keeps_rows else [{"id": "1"}])


class Record:
    def __init__(self, offset, partition, key, value=b"row"):
        self.offset, self.partition, self.key = (lambda: offset), (lambda: partition), (lambda: key)
        self._size = len(value)

    def __len__(self):
        return self._size


def test_only_a_row_that_is_surely_gone_gets_a_tombstone():
    truncate = b'{"__truncate":true}'
    old = [(0, b"{k%b" % name) for name in (b"gone", b"deleted", b"back", b"moved", b"between")]
    log = [*old[:4], (0, b"{other schema"), (0, b"{kdeleted", b""), (0, truncate), old[4], (0, truncate)]
    log += [(1, truncate), (0, b"{kback"), (1, b"{kmoved"), (1, b"{knew")]
    with closing(sqlite3.connect("")) as scratch:
        last = LastMessages(scratch, (Record(n, *one) for n, one in enumerate(log)), b"{k")
        keys, truncates = last.vanished_keys(), last.truncates
        assert (sorted(keys), truncates) == ([(b"{kbetween", 0), (b"{kgone", 0)], {0: 8, 1: 9})


def test_a_load_is_needed_only_where_old_rows_would_look_wrong():
    former = []

    def outdated_by(*change, **facts):
        return outdates_rows(replace(table(1, "t").layout, changes=(ColumnChange(*change, **facts),)), former)

    assert outdated_by("add", "a") is outdated_by("retype", "a", "text") is outdated_by("drop", "a") is None
    assert outdated_by("add", "a") == "a"
    assert outdated_by("add", "b", old_rows="") == "b"
    assert outdated_by("rename", "c", "b") == "c"
    assert outdated_by("add", "b") == "b"
