"""A topic that is deleted, or that has another Replicat's messages, gets a load before its table is right."""

import shutil

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from tests.support.replicat import LOADED
from tests.support.waiting import wait_for
from tests.targets.kafka.consumer import table_by_key, table_from
from yb_extract.targets.kafka.topics import KEPT_WHOLE


@pytest.fixture
def replicat(postgres, pg_extract, replicat_of):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 5)")
    pg_extract.register(LOADED).catch_up()
    replicat = replicat_of(pg_extract.trail)
    replicat.catch_up()
    return replicat


def delete(broker, topic, *, creates_it_again):
    broker.admin.delete_topics([topic])[topic].result()
    wait_for(lambda: topic not in broker.topics(topic), "the topic to go")
    if creates_it_again:
        broker.admin.create_topics([NewTopic(topic, 1, 1)])[topic].result()


def assert_heals(extract, replicat):
    extract.catch_up()
    assert "public.t is stale" in replicat.catch_up(expect=3).output
    extract.catch_up()
    replicat.catch_up()
    replicat.run("compare")


@pytest.mark.parametrize(
    ("creates_it_again", "change"),
    [(False, "SELECT"), (True, "INSERT INTO t VALUES (6)"), (False, "ALTER TABLE t REPLICA IDENTITY FULL")],
)
def test_a_deleted_topic_is_loaded_again(postgres, pg_extract, replicat, broker, creates_it_again, change):
    delete(broker, replicat.topic("t"), creates_it_again=creates_it_again)
    postgres.sql(change)
    assert_heals(pg_extract, replicat)
    assert table_from(replicat.read("t")) == postgres.rows("t")


def test_a_running_replicat_notices_a_topic_that_is_made_anew(postgres, pg_extract, replicat, broker):
    pg_extract.start()
    replicat.start()
    delete(broker, replicat.topic("t"), creates_it_again=True)
    postgres.sql("INSERT INTO t VALUES (6)")
    replicat.wait_until(lambda: table_from(replicat.read("t")) == postgres.rows("t"), "all six rows")


def test_a_new_trail_removes_the_rows_that_an_earlier_one_has_left(postgres, pg_extract, replicat):
    for group in (replicat, pg_extract):
        group.run("unregister", "--yes")
    for folder in ("dirdat", "dirchk"):
        shutil.rmtree(pg_extract.home / folder, ignore_errors=True)
    postgres.sql("DELETE FROM t")
    pg_extract.register("TABLE public.t;")
    postgres.sql("INSERT INTO t VALUES (9)")
    assert_heals(pg_extract, replicat)
    assert table_from(replicat.read("t")) == [{"id": "9"}]


def test_a_deleted_schema_topic_is_filled_again(pg_extract, replicat, broker):
    delete(broker, f"{replicat.prefix}-schemas", creates_it_again=False)
    assert_heals(pg_extract, replicat)


def test_a_deleted_topic_with_an_escaped_name_is_loaded_again(postgres, pg_extract, replicat_of, broker):
    postgres.sql("CREATE SCHEMA a; CREATE SCHEMA a_b")
    postgres.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in ("a.b_c", "a_b.c")))
    pg_extract.register("INITIALLOAD\nTABLE *.*;").catch_up()
    replicat = replicat_of(pg_extract.trail).configure(maps="MAP *.*, TARGET *.*;")
    replicat.catch_up()
    for topic in list(broker.topics(f"{replicat.prefix}.a")):
        delete(broker, topic, creates_it_again=False)
    said = replicat.catch_up(expect=3).output
    assert all(f"{name} is stale" in said for name in ("a.b_c", "a_b.c"))


def test_rows_that_were_truncated_under_partialrows_get_their_tombstones(postgres, pg_extract, replicat):
    replicat.configure("PARTIALROWS")
    postgres.sql("TRUNCATE t", "INSERT INTO t VALUES (9)")
    pg_extract.catch_up()
    replicat.catch_up()
    assert_heals(pg_extract, replicat.configure())
    assert table_by_key(replicat.read("t")) == [{"id": "9"}]


def test_a_new_replicat_on_a_purged_trail_asks_for_a_load(postgres, pg_extract, replicat_of):
    postgres.sql("CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    postgres.sql("CREATE TABLE filler (id int PRIMARY KEY, v text)")
    pg_extract.register(LOADED, trail_options=", MEGABYTES 1").catch_up()
    postgres.sql("INSERT INTO filler SELECT g, md5(g::text) FROM generate_series(1, 80000) g")
    pg_extract.catch_up()
    for file in pg_extract.files()[:-1]:
        file.unlink()
    assert_heals(pg_extract, replicat_of(pg_extract.trail))


@pytest.mark.parametrize(("comes_back", "was_killed"), [(False, False), (True, False), (True, True)])
def test_keycols_that_lose_their_index_end_compaction_and_bring_a_load(
    postgres, pg_extract, replicat_of, broker, comes_back, was_killed
):
    index = "CREATE UNIQUE INDEX i ON t (code)"
    postgres.sql(
        "CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL)", index, "INSERT INTO t VALUES (1, 7)"
    )
    pg_extract.register(LOADED).catch_up()
    replicat = replicat_of(pg_extract.trail).configure(maps="MAP public.t, TARGET public.t, KEYCOLS (code);")
    replicat.catch_up()
    postgres.sql(
        "DROP INDEX i", "INSERT INTO t VALUES (2, 7)", *["DELETE FROM t WHERE id = 2", index] * comes_back
    )
    if was_killed:  # it had ended compaction, and had not committed
        changes = [ConfigEntry(*p, incremental_operation=AlterConfigOpType.SET) for p in KEPT_WHOLE.items()]
        topic = ConfigResource("topic", replicat.topic("t"), incremental_configs=changes)
        broker.admin.incremental_alter_configs([topic])[topic].result()
        wait_for(lambda: broker.setting(replicat.topic("t"), "cleanup.policy") == "delete", "the new policy")
    assert_heals(pg_extract, replicat)
    assert broker.setting(replicat.topic("t"), "cleanup.policy") == ("compact" if comes_back else "delete")


def test_a_topic_that_is_made_again_for_a_new_table_gets_its_tombstones(
    postgres, pg_extract, replicat, broker
):
    def wait_until_equal():
        replicat.wait_until(lambda: table_by_key(replicat.read("t")) == postgres.rows("t"))

    pg_extract.start()
    replicat.start()
    postgres.sql("INSERT INTO t SELECT generate_series(6, 50)", "TRUNCATE t", "INSERT INTO t VALUES (100)")
    wait_until_equal()
    postgres.sql("DROP TABLE t")
    replicat.wait_until(lambda: replicat.table_status("t").get("state") == "not captured")
    delete(broker, replicat.topic("t"), creates_it_again=True)
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    wait_until_equal()
    postgres.sql("TRUNCATE t", "INSERT INTO t VALUES (3)")
    wait_until_equal()


def test_a_named_table_gets_its_topic_only_once_it_can_be_captured(postgres, pg_extract, replicat, broker):
    postgres.sql("CREATE TABLE bare (id int); INSERT INTO bare VALUES (1)")
    pg_extract.configure(f"{LOADED}\nTABLE public.bare;").catch_up(expect=3)
    assert "public.bare is not captured" in replicat.catch_up(expect=3).output
    assert not broker.topics(replicat.topic("bare"))
    postgres.sql("ALTER TABLE bare ADD PRIMARY KEY (id)")
    pg_extract.catch_up()
    replicat.catch_up()
    assert table_by_key(replicat.read("bare")) == postgres.rows("bare")
    assert broker.setting(replicat.topic("bare"), "cleanup.policy") == "compact"
