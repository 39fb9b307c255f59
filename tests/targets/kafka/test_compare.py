"""`compare` replays a Replicat's topics on a real broker, and judges them against the source."""

import json

import pytest
from confluent_kafka.admin import NewTopic

from tests.pipeline.test_compare import differences
from tests.pipeline.test_compare_mapped import EU, MASKED, ORDERS, change_orders, new_orders
from tests.pipeline.test_compare_verdict import assert_said
from tests.support.kafka import FILLER_KEY
from tests.support.masks import KEY
from tests.support.replicat import LOADED
from tests.support.sources import double_source
from tests.support.values import create_awkward_values, insert_awkward_values
from tests.support.waiting import wait_for
from tests.support.workload import churn, writers

pytestmark = pytest.mark.xdist_group("kafka")
ACCOUNTS = 300
EVERYTHING = "MAP *.*, TARGET *.*;"


def report(replicat, *arguments, expect=0):
    return json.loads(replicat.run("compare", *arguments, "--json", expect=expect).stdout)


def produce(broker, topic, *messages):
    producer = broker.producer(partitioner="murmur2_random")
    for key, value in messages:
        key, value = (part and json.dumps(part, separators=(",", ":")) for part in (key, value))
        producer.produce(topic, value, key)
    assert producer.flush(30) == 0


def last_message(replicat, table, id):
    return [message.value for message in replicat.read(table) if message.key == {"id": id}][-1]


def test_a_topic_is_equal_under_writes_and_foreign_messages_are_found(postgres, pg_extract, replicat, broker):
    postgres.sql(
        "CREATE TABLE acct (id int PRIMARY KEY, bal int, note text, body text)",
        "ALTER TABLE acct ALTER body SET STORAGE EXTERNAL",
        f"INSERT INTO acct SELECT 2 * g, 100, 'n', repeat('b', 2500) FROM generate_series(-3, {ACCOUNTS}) g",
    )
    pg_extract.register(LOADED).catch_up()
    replicat.configure("TOPICOPTIONS PARTITIONS 3")
    assert_said(report(replicat, expect=1), acct="it has not been delivered yet")
    replicat.catch_up()
    pg_extract.start()
    replicat.start()
    with writers(postgres, lambda c, g: churn(c, g, ACCOUNTS), seed=1, pause_seconds=0.02) as committed:
        pg_extract.wait_until(lambda: len(committed) > 50)
        assert report(replicat)["ok"]
        replicat.stop()
        goal = len(committed) + 50
        pg_extract.wait_until(lambda: len(committed) > goal)

        wrong, extra = (last_message(replicat, "acct", -2) for _ in range(2))
        wrong["after"]["body"], extra["after"]["id"] = "b" * 2499 + "c", -5
        produce(broker, replicat.topic("acct"), ({"id": -2}, wrong), ({"id": -4}, None), ({"id": -5}, extra))
        aborted = broker.producer(transactional_id=f"{replicat.prefix}-other", partitioner="murmur2_random")
        aborted.init_transactions(60)
        aborted.begin_transaction()
        aborted.produce(replicat.topic("acct"), None, '{"id":-6}')
        aborted.flush(30)
        aborted.abort_transaction(60)
        found = report(replicat, "--repair", expect=1)
    assert differences(found) == [
        ("acct", "different", "-2", "body"),
        ("acct", "extra", "-5"),
        ("acct", "missing", "-4"),
    ]
    assert found["tables"][0]["rows_in_flight"]
    assert found["queued"] == ["public.acct"]
    pg_extract.wait_for_records(2, "load_end")
    replicat.catch_up()
    [table] = report(replicat)["tables"]
    assert (table["target_rows"], table["rows_in_flight"]) == (len(postgres.rows("acct")), 0)
    groups = broker.admin.list_consumer_groups().result(30).valid
    assert not [group for group in groups if group.group_id.startswith(replicat.prefix)]


def test_every_format_with_awkward_values_layouts_and_keys(postgres, pg_extract, replicat_of, broker):
    create_awkward_values(postgres)
    postgres.sql(
        "CREATE TABLE log (note text, at timestamp); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO log VALUES ('a', now()), ('a', now()), (NULL, NULL), ('', 'infinity')",
        "CREATE TABLE shared (id int PRIMARY KEY, g int, m money); ALTER TABLE shared REPLICA IDENTITY FULL",
        "CREATE TABLE t (id int PRIMARY KEY, old text, gone int); INSERT INTO t VALUES (0, 'truncated', 0)",
    )
    pg_extract.register(LOADED).catch_up()
    insert_awkward_values(postgres)
    for statements in (
        "TRUNCATE t; INSERT INTO t SELECT g, 'x', g FROM generate_series(1, 9) g",
        "INSERT INTO shared SELECT g, g % 2, g FROM generate_series(1, 9) g",
        "UPDATE shared SET g = 5 WHERE id < 3",
        "DELETE FROM shared WHERE id = 5; DELETE FROM log WHERE ctid = '(0,1)'; UPDATE log SET note = 'b'",
        "ALTER TABLE t ADD day date DEFAULT '2024-02-03'; ALTER TABLE log ADD n int DEFAULT 4",
        "ALTER TABLE t RENAME old TO new; DELETE FROM log WHERE at IS NULL",
        "ALTER TABLE t DROP gone; UPDATE t SET id = 20 WHERE id = 1",
    ):
        postgres.sql(statements)
        if "ALTER" in statements:
            pg_extract.catch_up()
    maps = f"MAP public.shared, TARGET *.*, KEYCOLS (g);\n{EVERYTHING}"
    formats = "DEBEZIUM SCHEMAS", "GOLDENGATE\nPARTIALROWS"
    replicats = [replicat_of(pg_extract.trail, f"REP{number}") for number in (1, 2)]
    pg_extract.start()
    for replicat, message_format in zip(replicats, formats, strict=True):
        replicat.prefix += replicat.name.lower()
        replicat.configure(f"FORMAT {message_format}\nTOPICOPTIONS PARTITIONS 2", maps=maps).catch_up()
        counts = {table["table"]: table["target_rows"] for table in report(replicat)["tables"]}
        assert counts == {"Order.Lines": 4, "log": 2, "shared": 8, "t": 9}

    broker.compact(replicat.topic("t"))
    producer = broker.producer()
    for partition in range(2):
        producer.produce(replicat.topic("t"), None, FILLER_KEY, partition)
    producer.flush(30)
    assert report(replicat, "t")["ok"]


def test_partial_updates_from_yugabytedb(upstream_url, extract_on, replicat_of):
    with double_source(upstream_url, "2025.2") as source:
        source.sql(
            "CREATE TABLE t (id int PRIMARY KEY, a int, n numeric, c char(4))",
            "INSERT INTO t SELECT g, g, 1.50, 'c' FROM generate_series(1, 20) g",
        )
        extract = extract_on(source).register(LOADED)
        extract.catch_up()
        source.sql("UPDATE t SET a = 0 WHERE id < 9; UPDATE t SET n = 2.500 WHERE id % 2 = 0")
        extract.catch_up()
        replicat = replicat_of(extract.trail).configure("PARTIALROWS")
        replicat.catch_up()
        assert report(replicat)["tables"][0]["target_rows"] == 20


def test_a_topic_that_is_gone_cut_or_out_of_step_is_not_green(postgres, pg_extract, replicat, broker):
    tables = "same", "deleted", "cut", "keyed", "moved", "dropped"
    for table in tables:
        postgres.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, v int NOT NULL); INSERT INTO {table} VALUES (1, 2)"
        )
    postgres.sql(
        "CREATE SCHEMA other; CREATE TABLE other.forgotten (id int); CREATE TABLE other.never (id int)"
    )
    pg_extract.register("NOAUTORELOAD\nINITIALLOAD\nTABLE public.*;").catch_up()
    [created] = broker.admin.create_topics([NewTopic(f"{replicat.prefix}.other.forgotten", 1)]).values()
    created.result()
    postgres.sql("ALTER TABLE keyed DROP CONSTRAINT keyed_pkey, ADD PRIMARY KEY (id, v); DROP TABLE dropped")
    pg_extract.catch_up()
    replicat.catch_up(expect=3)
    topic = replicat.topic("deleted")
    broker.admin.delete_topics([topic])[topic].result()
    wait_for(lambda: topic not in broker.topics(), "the topic to go")
    broker.configure(replicat.topic("cut"), cleanup_policy="delete")
    broker.delete_messages(replicat.topic("cut"))
    postgres.sql("CREATE TABLE late (id int PRIMARY KEY)")
    replicat.configure(maps=f"MAP public.moved, TARGET public.same2;\n{EVERYTHING}")

    found = report(replicat, expect=1)
    assert_said(
        found,
        deleted="was deleted",
        cut="",
        keyed="it is stale",
        moved="its MAP has changed",
        late="yet to see",
        forgotten="EXT1 does not capture it",
    )
    assert differences(found) == [("cut", "missing", "1")]
    assert [t["table"] for t in found["tables"] if t["needs_reload"]] == ["cut", "deleted", "keyed"]
    assert "is for a database" in replicat.run("cutover", "--dry-run", expect=2).output


def test_a_filtered_mapped_and_masked_topic(postgres, pg_extract, replicat, broker, monkeypatch):
    monkeypatch.setenv("MASK_KEY", KEY)
    postgres.sql(ORDERS, new_orders(-4, 20))
    pg_extract.register(MASKED).start()
    stamped = "MAP public.orders, TARGET public.stamped, COLMAP (id = id, email = email, at = @DATENOW ());"
    replicat.configure(maps=f"{EU.replace('mart.', 'public.')}\n{stamped}").catch_up()
    with writers(postgres, change_orders, seed=1, count=2, pause_seconds=0.02) as committed:
        pg_extract.wait_until(lambda: len(committed) > 40)
        replicat.catch_up()
        goal = len(committed) + 20
        pg_extract.wait_until(lambda: len(committed) > goal)
        assert [table["columns_left_out"] for table in report(replicat)["tables"]] == [[], ["at"]]
        for table, column in ("eu", "total"), ("stamped", "email"):
            wrong = last_message(replicat, table, -2)
            wrong["after"][column] = "2.51"
            produce(broker, replicat.topic(table), ({"id": -2}, wrong))
        found = report(replicat, expect=1)
    assert differences(found) == [
        ("orders", "different", "-2", "email"),
        ("orders", "different", "-2", "total"),
    ]


@pytest.mark.parametrize("message_format", ["DEBEZIUM SCHEMAS", "GOLDENGATE"])
def test_a_key_without_its_tombstone_is_an_extra_row(postgres, pg_extract, replicat, broker, message_format):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
    pg_extract.register(LOADED).catch_up()
    postgres.sql("TRUNCATE t; INSERT INTO t VALUES (1, 4)")
    pg_extract.catch_up()
    replicat.configure(f"FORMAT {message_format}\nTOPICOPTIONS PARTITIONS 1").catch_up()
    assert report(replicat)["ok"]

    sent = [(message.key(), message.value()) for message in broker.messages(replicat.topic("t"))]
    assert [value for _, value in sent[-2:]] == [None, None]
    producer = broker.producer()
    for key, value in sent[:-1]:  # all of it again, except the last tombstone
        producer.produce(replicat.topic("t"), value, key)
    assert producer.flush(30) == 0
    lost = json.loads(sent[-1][0])
    assert differences(report(replicat, "--repair", expect=1)) == [
        ("t", "extra", str(lost.get("payload", lost)["id"]))
    ]
    pg_extract.catch_up()
    replicat.catch_up()
    assert report(replicat)["ok"]


@pytest.mark.parametrize(
    ("lines", "change"),
    [
        ("PARTIALROWS", "TRUNCATE t"),
        ("FORMAT DEBEZIUM SCHEMAS", "ALTER TABLE t ALTER id TYPE bigint"),
        ("TOPICOPTIONS PARTITIONS 1", "UPDATE t SET v = 0"),
    ],
    ids=["partial rows", "another key schema", "more partitions"],
)
def test_a_tombstone_that_is_not_promised_is_not_missed(
    postgres, pg_extract, replicat, broker, lines, change
):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t SELECT generate_series(1, 9)")
    pg_extract.register(LOADED).start()
    replicat.configure(lines).catch_up()
    if "PARTITIONS" in lines:
        broker.add_partitions(replicat.topic("t"), 3)
    replicat.start()
    for statement in (change, "DELETE FROM t WHERE id < 5", "TRUNCATE t"):
        postgres.sql(statement)
        replicat.wait_until(lambda: _is_settled(replicat, postgres), f"the topic to follow {statement}")


def _is_settled(replicat, source):
    [table] = report(replicat, expect=(0, 1))["tables"]
    found = table["target_rows"], table["rows_in_flight"], table["differing_rows"], table["not_compared"]
    return found == (len(source.rows("t")), 0, 0, "")
