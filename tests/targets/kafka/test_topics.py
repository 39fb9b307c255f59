"""What a consumer finds in the topics, with real servers at both ends."""

import json
from decimal import Decimal

import pytest
from msgspec.structs import replace

from tests.support import trails
from tests.support.sources import double_source
from tests.support.values import create_awkward_values, insert_awkward_values
from tests.targets.kafka.consumer import table_from
from yb_extract.errors import Code
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import ColumnChange
from yb_extract.trail.state import TableState, TableUpdate

pytestmark = pytest.mark.xdist_group("kafka")


def test_a_compacted_topic_ends_equal_to_its_table(postgres, pg_extract, replicat, broker):
    """After key updates, truncates and a reload."""
    postgres.sql(
        "CREATE TABLE t (a int, b int, v text, PRIMARY KEY (a, b))",
        "CREATE TABLE u (id int PRIMARY KEY, v text); INSERT INTO u SELECT generate_series(1, 30), 'loaded'",
        "CREATE TABLE unmapped (id int PRIMARY KEY)",
    )
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    postgres.sql(
        "INSERT INTO t VALUES (1, 1, 'x'); UPDATE t SET b = 2; INSERT INTO t VALUES (1, 1, 'y')",
        "UPDATE t SET a = 9 WHERE b = 2",
        "TRUNCATE u; INSERT INTO u SELECT generate_series(21, 50), 'new'; INSERT INTO unmapped VALUES (1)",
        "UPDATE u SET v = NULL WHERE id % 2 = 0; DELETE FROM u WHERE id > 45",
    )
    pg_extract.catch_up()
    replicat.configure("TOPICOPTIONS PARTITIONS 3\nMAPEXCLUDE public.unmapped").catch_up()
    assert table_from(replicat.read("u")) == postgres.rows("u")

    postgres.sql("DELETE FROM u WHERE id < 30", "ALTER TABLE u ADD n int DEFAULT (random() * 9)::int")
    pg_extract.catch_up()
    replicat.catch_up()
    assert sorted(broker.topics(f"{replicat.prefix}.").items()) == [(replicat.topic(t), 3) for t in "tu"]
    for table in "tu":
        broker.compact(replicat.topic(table))
        assert table_from(replicat.read(table)) == postgres.rows(table)
    kept = [(m.key, m.value["after"]["v"]) for m in replicat.read("t") if m.value["op"] != "t"]
    assert sorted(kept, key=str) == [({"a": 1, "b": 1}, "y"), ({"a": 9, "b": 2}, "x")]

    events = [m for m in broker.read(f"{replicat.prefix}-schemas") if m.key["topic"] == replicat.topic("u")]
    last_of = {message.key["layout"]: message.value for message in events}
    assert [column["name"] for column in last_of[2]["columns"]] == ["id", "v", "n"]
    assert (last_of[None]["op"], last_of[None]["state"]) == ("load_end", "live")
    assert "gap" in [message.value["op"] for message in events]
    assert broker.setting(f"{replicat.prefix}-schemas", "cleanup.policy") == "compact"


def test_unchanged_toast_values_survive(postgres, pg_extract, replicat, broker):
    postgres.sql("CREATE TABLE doc (id int PRIMARY KEY, n int, body text)")
    postgres.sql("ALTER TABLE doc ALTER body SET STORAGE EXTERNAL")
    pg_extract.register()
    replicat.configure("TOPICOPTIONS PARTITIONS 2\nPARTIALROWS")
    for step in (
        "INSERT INTO doc VALUES (1, 0, repeat('x', 20000)); UPDATE doc SET n = 1",
        "UPDATE doc SET id = 2",
        "ALTER TABLE doc REPLICA IDENTITY FULL; UPDATE doc SET n = 2",
    ):
        postgres.sql(step)
        pg_extract.catch_up()
        said = replicat.catch_up().stderr
        assert ("no longer compacted" in said) == step.startswith("INSERT")
        assert table_from(replicat.read("doc")) == postgres.rows("doc")
    written = [m.value for m in replicat.read("doc") if m.value and m.value["after"]]
    written.sort(key=lambda value: value["source"]["position"])
    assert [value["source"]["unsent"] for value in written] == [None, ["body"], ["body"], None]
    assert broker.setting(replicat.topic("doc"), "cleanup.policy") == "delete"
    assert broker.setting(replicat.topic("doc"), "retention.ms") == "-1"


def test_yugabytedbs_partial_updates_are_kept(upstream_url, extract_on, replicat_of, broker):
    with double_source(upstream_url, "2026.1") as source:
        source.sql(
            "CREATE TABLE t (id int PRIMARY KEY, n int, v text)", "CREATE TABLE k (LIKE t INCLUDING ALL)"
        )
        extract = extract_on(source).register()
        source.sql("INSERT INTO t VALUES (1, 1, 'x'), (2, 2, 'y')", "UPDATE t SET v = NULL WHERE id = 1")
        source.sql("UPDATE t SET n = 5", "UPDATE t SET id = 3 WHERE id = 2")
        extract.catch_up()
        replicat = replicat_of(extract.trail).configure("PARTIALROWS")
        replicat.catch_up()
        assert table_from(replicat.read("t")) == source.rows("t")
        assert broker.setting(replicat.topic("t"), "cleanup.policy") == "delete"

        source.sql("INSERT INTO k VALUES (1, 1, 'x')", "UPDATE k SET n = 2")
        extract.catch_up()
        broker.configure(replicat.topic("k"), cleanup_policy="compact")
        replicat.configure("TOPICOPTIONS KEEPCOMPACTION\nPARTIALROWS").catch_up()
        assert [message.value["source"]["unsent"] for message in replicat.read("k")] == [None, ["v"]]
        assert broker.setting(replicat.topic("k"), "cleanup.policy") == "compact"


def test_awkward_names_and_values(postgres, pg_extract, replicat, broker):
    """By load and by stream."""
    create_awkward_values(postgres)
    insert_awkward_values(postgres)
    alike = ['"Sales-EU"."Order_Lines"', "a_b.c", "a.b_c"]
    postgres.sql(
        "CREATE SCHEMA a", "CREATE SCHEMA a_b", *(f"CREATE TABLE {t} (t text PRIMARY KEY)" for t in alike)
    )
    pg_extract.register("INITIALLOAD\nTABLE *.*;").catch_up()
    postgres.sql('DELETE FROM "Sales-EU"."Order.Lines"')
    insert_awkward_values(postgres)
    replicat.configure("FORMAT GOLDENGATE", maps="MAP *.*, TARGET *.*;").catch_up()
    postgres.sql(*(f"INSERT INTO {table} VALUES ('{table}')" for table in alike))
    pg_extract.catch_up()
    replicat.catch_up()

    awkward = f"{replicat.prefix}.Sales-2dEU.Order-2eLines"
    others = broker.topics(f"{replicat.prefix}.").keys() - {awkward}
    assert sorted(broker.read(topic)[-1].key["t"] for topic in others) == sorted(alike)
    assert all(len(broker.read(topic)) == 2 for topic in others)

    values = [m.value() for m in broker.messages(awkward) if m.value() and b'"op_type":"I"' in m.value()]
    assert [b'"load":"true"' in value for value in values] == [True] * 4 + [False] * 4
    rows = [json.loads(value, parse_float=Decimal, parse_constant=pytest.fail)["after"] for value in values]
    assert rows[:4] == rows[4:]
    expected = sorted(postgres.rows("Order.Lines", "Sales-EU"), key=lambda row: row["select"])
    for row, texts in zip(rows, expected, strict=False):
        assert all(
            row[name] == texts[name] for name in ('a"b', "50%s", "größe", "ts", "d", "t", "i", "j", "c")
        )
        assert (row["n"] is None and texts["n"] is None) or str(row["n"]) == texts["n"]
    assert [str(row["f"]) for row in rows[:4]] == ["Infinity", "-0.0", "NaN", "0.30000000000000004"]

    stopped = replicat.configure("FORMAT DEBEZIUM SCHEMAS").catch_up(expect=3)
    assert "written in the format goldengate" in stopped.stderr


def test_keyless_tables_and_changed_keys(postgres, pg_extract, replicat, broker):
    postgres.sql(
        "CREATE TABLE log (note text); ALTER TABLE log REPLICA IDENTITY FULL",
        "CREATE TABLE coded (code text, n int); ALTER TABLE coded REPLICA IDENTITY FULL",
        "CREATE TABLE t (id int PRIMARY KEY, v text)",
    )
    pg_extract.register()
    postgres.sql(
        "INSERT INTO log VALUES ('once'), ('once')",
        "DELETE FROM log",
        "INSERT INTO coded VALUES ('a', 1); UPDATE coded SET code = 'b'",
        "INSERT INTO t VALUES (1, 'x')",
        "ALTER TABLE t RENAME id TO number",
    )
    pg_extract.catch_up()
    options = "PARTIALROWS\nTOPICOPTIONS PARTITIONS 2\nMAP public.coded, TARGET public.coded, KEYCOLS (code);"
    replicat.configure(f"{options}\nMAP public.t, TARGET public.t, KEYCOLS (v);")
    assert "KEYCOLS of public.t names v, whose old values are not sent" in replicat.catch_up(expect=3).stderr
    replicat.configure(f"{options}\nMAP public.t, TARGET public.coded;")
    assert "are both mapped to topic" in replicat.run("check", expect=1).stdout
    assert "are both mapped to topic" in replicat.catch_up(expect=3).stderr

    assert "the key of public.t changed" in replicat.configure(options).catch_up(expect=3).stderr
    assert [(m.key, m.value["op"]) for m in replicat.read("log")] == [(None, op) for op in "ccdd"]
    assert broker.setting(replicat.topic("log"), "cleanup.policy") == "delete"
    assert table_from(replicat.read("coded")) == postgres.rows("coded")


def test_a_topic_that_missed_changes_is_stale_until_a_reload(postgres, pg_extract, replicat, broker):
    def deliver(change, lines="", expect=0):
        postgres.sql(change)
        pg_extract.catch_up()
        said = replicat.configure(lines).catch_up(expect=expect).stderr
        events = broker.read(f"{replicat.prefix}-schemas")
        return "the MAP of public.t changed" in said, events[-1].value["state"]

    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)")
    pg_extract.register()
    assert deliver("INSERT INTO t VALUES (1)") == (False, "live")
    deliver("INSERT INTO t VALUES (2)", 'MAPEXCLUDE public."t"')
    assert deliver("INSERT INTO t VALUES (3)", expect=3) == (True, "stale")
    postgres.sql("ALTER TABLE t ADD v text")
    assert deliver("INSERT INTO t VALUES (5)")[1] == "live", "the Extract has served the request for a load"
    assert table_from(replicat.read("t")) == postgres.rows("t")
    assert deliver("ALTER TABLE t ADD n int DEFAULT (random() * 9)::int")[1] == "live"
    assert table_from(replicat.read("t")) == postgres.rows("t")
    assert deliver("INSERT INTO t VALUES (4)") == (False, "live")
    assert deliver("ALTER TABLE t RENAME id TO number", expect=3) == (False, "stale")
    assert deliver("TRUNCATE t") == (False, "live")


def test_a_wider_key_is_stale_only_if_its_messages_differ(postgres, pg_extract, replicat, broker):
    def state_after(change, expect=0):
        postgres.sql(change)
        pg_extract.catch_up()
        replicat.catch_up(expect=expect)
        return broker.read(f"{replicat.prefix}-schemas")[-1].value["state"]

    postgres.sql("CREATE TABLE t (name varchar(5), at timestamp(3), seen time(3), PRIMARY KEY (name, at))")
    pg_extract.register()
    assert state_after("ALTER TABLE t ALTER name TYPE text, ALTER seen TYPE time(6)") == "live"
    assert state_after("ALTER TABLE t ALTER at TYPE timestamp(6)", expect=3) == "stale"


def test_rows_that_share_their_keycols_are_not_compacted_away(postgres, pg_extract, replicat, broker):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v int NOT NULL); ALTER TABLE t REPLICA IDENTITY FULL")
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    replicat.configure(maps="MAP public.t, TARGET public.t, KEYCOLS (v);")
    assert "backs the KEYCOLS of public.t" in replicat.catch_up().stderr
    assert broker.setting(replicat.topic("t"), "cleanup.policy") == "delete"


def test_a_value_that_is_not_utf8_stops_until_it_is_fixed(postgres, pg_extract, replicat, broker):
    postgres.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text)", "CREATE CAST (bytea AS text) WITHOUT FUNCTION"
    )
    pg_extract.register()
    postgres.sql("INSERT INTO t VALUES (1, 'a')", r"INSERT INTO t VALUES (2, '\xe9'::bytea::text)")
    pg_extract.catch_up()
    assert "holds a value that is not UTF-8" in replicat.catch_up(expect=3).stderr

    postgres.sql("UPDATE t SET v = 'mended'")
    pg_extract.run("reload", "public.t")
    pg_extract.catch_up()
    replicat.catch_up()
    assert table_from(replicat.read("t")) == postgres.rows("t")
    assert broker.read(f"{replicat.prefix}-schemas")[-1].value["state"] == "live"


def test_a_topic_passes_from_one_table_to_the_next(postgres, pg_extract, replicat, broker):
    """Both schemas are mapped to one. The Replicat meets the moves in its backlog, and then while it runs."""

    def is_equal(schema):
        events = broker.read(f"{replicat.prefix}-schemas")
        is_live = events and (events[-1].value["schema"], events[-1].value["state"]) == (schema, "live")
        return is_live and table_from(replicat.read("t")) == postgres.rows("t", schema)

    postgres.sql("CREATE SCHEMA a", "CREATE SCHEMA b", "CREATE TABLE a.t (id int PRIMARY KEY)")
    pg_extract.register("TABLE a.*;\nTABLE b.*;")
    postgres.sql("INSERT INTO a.t VALUES (1)")
    pg_extract.catch_up()
    replicat.configure(maps="MAP a.*, TARGET public.*;\nMAP b.*, TARGET public.*;").catch_up()
    postgres.sql("INSERT INTO a.t VALUES (2)", "ALTER TABLE a.t SET SCHEMA b", "INSERT INTO b.t VALUES (3)")
    pg_extract.catch_up()
    assert "asked the Extract to load b.t" in replicat.catch_up(expect=3).stderr
    assert broker.read(f"{replicat.prefix}-schemas")[-1].value["state"] == "stale"
    pg_extract.catch_up()
    replicat.catch_up()
    assert is_equal("b")

    pg_extract.start()
    replicat.start()
    postgres.sql("ALTER TABLE b.t SET SCHEMA a; INSERT INTO a.t VALUES (4)")
    replicat.wait_until(lambda: is_equal("a"))
    postgres.sql("DROP TABLE a.t; CREATE TABLE b.t (id int PRIMARY KEY); INSERT INTO b.t VALUES (5)")
    replicat.wait_until(lambda: is_equal("b"))

    replicat.stop()
    replicat.start()
    postgres.sql("CREATE TABLE a.t (id int PRIMARY KEY); INSERT INTO a.t VALUES (6)")
    assert "b.t and a.t are both mapped to topic" in replicat.wait_for_exit(3)
    assert is_equal("b")


def test_a_new_table_waits_for_the_topic_of_one_whose_drop_is_not_yet_noticed(trail, replicat_of):
    first = trails.table(1, "t")
    second = replace(first, relation_id=2, layout=replace(first.layout, schema="b"))

    def record(op, changed, **facts):
        scribe.buffer.update(TableUpdate(op, replace(changed, **facts), 0))
        scribe.buffer.mark_boundary(scribe.buffer.progress)
        scribe.flush()

    replicat = replicat_of(trail).configure(maps="MAP *.*, TARGET public.*;")
    with trails.writing_empty_tables(trail) as scribe:
        scribe.insert(1)
        scribe.describe(second)
        record("gap", second, state=TableState.WAITING)
        scribe.insert(2, relation_id=2)
        replicat.catch_up(expect=3)
        assert replicat.ids() == [1]
        record("gap", first, state=TableState.NOT_CAPTURED, cause=GapCause.DROPPED, reason="in any words")
        record("forget", first)
        record("load_begin", second, state=TableState.LOADING)
        record("load_end", second)
        scribe.insert(3, relation_id=2)
    replicat.catch_up()
    assert table_from(replicat.read("t")) == [{"id": "3", "v": "v"}]


def test_more_partitions_make_a_topic_stale_until_it_is_cleared(postgres, pg_extract, replicat, broker):
    """A key's delete would go to another partition than its row, which compaction would then keep."""

    def state():
        return broker.read(f"{replicat.prefix}-schemas")[-1].value["state"]

    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)")
    # Otherwise the load that the Replicat asks for would clear the topic at any moment.
    pg_extract.register("TABLE public.*;\nNOAUTORELOAD").start()
    replicat.start()
    postgres.sql("INSERT INTO t SELECT generate_series(1, 9)")
    replicat.wait_until(lambda: len(replicat.ids()) == 9)
    replicat.stop()
    broker.add_partitions(replicat.topic("t"), 2)
    replicat.start()
    postgres.sql("DELETE FROM t")
    replicat.wait_until(lambda: len(replicat.ids()) == 27)
    assert state() == "stale"
    assert "has 2 partitions, and had 1" in replicat.log

    broker.add_partitions(replicat.topic("t"), 3)
    postgres.sql("TRUNCATE t; INSERT INTO t SELECT generate_series(1, 9)")
    replicat.wait_until(lambda: table_from(replicat.read("t")) == postgres.rows("t"))
    assert state() == "live"
    assert "YBX-3001" not in replicat.log


def test_a_value_that_its_schema_cannot_hold_stops_until_it_is_fixed(postgres, pg_extract, replicat):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamp)")
    pg_extract.register()
    postgres.sql("INSERT INTO t VALUES (1, '1970-01-01')", "INSERT INTO t VALUES (2, '294276-12-31')")
    pg_extract.catch_up()
    said = replicat.configure("FORMAT DEBEZIUM SCHEMAS").catch_up(expect=3).stderr
    assert f"{Code.ROW_REFUSED.label} the insert of public.t" in said
    assert "in column at" in said

    postgres.sql("UPDATE t SET at = 'infinity' WHERE id = 2")
    pg_extract.run("reload", "public.t")
    pg_extract.catch_up()
    replicat.catch_up()
    values = [message.value["payload"] for message in replicat.read("t")]
    assert [value["after"]["at"] for value in values if value["op"] == "r"] == [0, 9223372036825200000]
    assert {value["after"]["at"] for value in values if value["after"]} == {0, 9223372036825200000}


def test_a_keyword_without_effect_is_named(trail, replicat_of):
    with trails.writing_empty_tables(trail):
        replicat = replicat_of(trail).configure("HANDLECOLLISIONS")
    for said in (replicat.run("check").stdout, replicat.catch_up().stderr):
        assert "YBX-1005 HANDLECOLLISIONS has no effect" in said


def test_a_key_that_is_renamed_during_a_load_leaves_partial_rows_stale(trail, replicat_of):
    loading = replace(trails.table(1, "t"), state=TableState.LOADING)
    layout = trails.table(1, "t", number=2, columns=("number", "v")).layout
    layout = replace(layout, key=("number",), changes=(ColumnChange("rename", "number", "id"),))
    with trails.writing_empty_tables(trail) as scribe:
        scribe.buffer.update(TableUpdate("load_begin", loading, 0))
        scribe.insert(1)
        scribe.describe(replace(loading, layout=layout))
        scribe.buffer.update(
            TableUpdate("load_end", replace(loading, layout=layout, state=TableState.LIVE), 0)
        )
        scribe.insert(2)
    assert (
        "the key of public.t changed" in replicat_of(trail).configure("PARTIALROWS").catch_up(expect=3).stderr
    )
