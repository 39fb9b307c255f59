"""A filtered, mapped and masked table in Kafka, judged by what a consumer makes of its topic."""

import pytest

from tests.pipeline.test_compare import differences
from tests.support.masks import KEYED
from tests.support.reporting_copy import EU, ORDERS, change_an_order
from tests.support.sources import double_source
from tests.support.workload import writers
from tests.targets.kafka.consumer import table_by_key, table_from
from tests.targets.kafka.test_compare import produce, report

pytestmark = pytest.mark.xdist_group("kafka")


@pytest.fixture(params=["postgres", "2025.2"])
def orders(request, upstream_url):
    if request.param == "postgres":
        yield request.getfixturevalue("postgres")
    else:
        with double_source(upstream_url, request.param) as source:
            yield source


def test_a_mapped_topic_outlasts_writes_ddl_reloads_and_kills(orders, extract_on, replicat_of, mask_key):
    orders.sql(ORDERS)
    extract = extract_on(orders).register(f"INITIALLOAD\n{KEYED}\nTABLE public.orders, MASK (note = 'x');")
    replicat = replicat_of(extract.trail).configure(maps=f"{EU}\nMAP public.orders, TARGET public.orders;")

    def assert_topic(region):
        replicat.catch_up()
        note = "CASE WHEN note IS NOT NULL THEN 'x' END AS note"
        columns = f"id, region, cost, qty, {note}, cost * qty AS total"
        messages = replicat.broker.read(f"{replicat.prefix}.mart.eu")
        assert table_from(messages) == orders.rows("orders", columns=columns, where=f"region = '{region}'")
        assert {message.value["source"]["table"] for message in messages if message.value} == {"orders"}

    extract.start()
    with writers(orders, change_an_order, seed=1, count=1, pause_seconds=0.02) as committed:
        for step in ("", "ALTER TABLE orders RENAME price TO cost", "SELECT 1"):
            replicat.start()
            orders.sql(step) if step else extract.run("reload", "public.orders")
            enough = len(committed) + 20
            replicat.wait_until(lambda enough=enough: len(committed) > enough)
            replicat.kill()
        extract.kill()
    extract.start()
    assert_topic("EU")
    assert len(table_from(replicat.read("orders"))) == orders.value("SELECT count(*) FROM orders")
    replicat.run("check")

    assert report(replicat)["ok"]
    for topic, column in ("mart.eu", "total"), ("public.orders", "note"):
        name = f"{replicat.prefix}.{topic}"
        wrong = [message.value for message in replicat.broker.read(name) if message.key == {"id": 0}][-1]
        wrong["after"][column] = "2.51"
        produce(replicat.broker, name, ({"id": 0}, wrong))
    found = differences(report(replicat, expect=1))
    assert found == [("orders", "different", "0", "note"), ("orders", "different", "0", "total")]

    replicat.configure(maps=EU.replace("'EU'", "'US'"))
    assert_topic("US")
    orders.sql("ALTER TABLE orders DROP qty")
    assert "reads qty" in replicat.catch_up(expect=3).output


def test_a_later_partition_follows_the_rename_of_an_overwritten_column(postgres, pg_extract, replicat_of):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, card text) PARTITION BY LIST (id)")
    postgres.sql("CREATE TABLE o1 PARTITION OF o FOR VALUES IN (1)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    postgres.sql("ALTER TABLE o RENAME card TO pan")
    pg_extract.catch_up()
    postgres.sql("CREATE TABLE o2 PARTITION OF o FOR VALUES IN (2)", "INSERT INTO o VALUES (2, 'secret')")
    pg_extract.catch_up()
    maps = "MAP public.o*, TARGET public.*, COLMAP (USEDEFAULTS, card = 'x');"
    replicat = replicat_of(pg_extract.trail).configure(maps=maps)
    replicat.catch_up()
    [row] = table_from(replicat.read("o2"))
    assert set(row.values()) == {"2", "x"}


def test_a_new_target_follows_the_rename_of_an_overwritten_column(postgres, pg_extract, replicat_of):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, 'secret')")
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    postgres.sql("ALTER TABLE t RENAME card TO pan")
    pg_extract.start()
    replicat = replicat_of(pg_extract.trail)
    for name in "ab":
        replicat.configure(maps=f"MAP public.t, TARGET public.{name}, COLMAP (USEDEFAULTS, card = 'x');")
        replicat.catch_up()
    [row] = table_from(replicat.read("b"))
    assert set(row.values()) == {"1", "x"}


def test_a_map_s_renames_outlast_a_restart_in_the_middle_of_a_rebuild(postgres, pg_extract, replicat_of):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v text, w text); INSERT INTO t VALUES (1, 'no', 'yes')")
    pg_extract.register("INITIALLOAD\nTABLE public.t;")
    maps = "MAP public.t, TARGET public.t, COLMAP (id = id, shown = w);"
    replicat = replicat_of(pg_extract.trail).configure(maps=maps)
    for step in (
        "SELECT",
        "ALTER TABLE t RENAME v TO q; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME q TO w",
        "CREATE TABLE n (LIKE t INCLUDING ALL); INSERT INTO n TABLE t; DROP TABLE t",
        "ALTER TABLE n RENAME TO t; INSERT INTO t VALUES (2, 'no', 'yes')",
    ):
        postgres.sql(step)
        pg_extract.catch_up()
        replicat.catch_up()
    assert table_by_key(replicat.read("t")) == [{"id": id, "shown": "yes"} for id in "12"]
