"""Filtered, mapped and historical copies, judged by plain SQL on both ends."""

import random
import re

import pytest

from tests.demo.test_readme import run_script
from tests.pipeline.test_compare_mapped import found_in
from tests.support.masks import KEYED
from tests.support.processes import PROJECT
from tests.support.replicat import LOADED
from tests.support.reporting_copy import ALL_TIME, EU, HISTORY, ORDERS, PRESENT, change_an_order
from tests.support.workload import writers
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl

PLAIN = "MAP public.orders, TARGET public.orders;"


def sync(replicat, **options):
    """Like `Replicat.sync`, but with the Extract running, so that it serves requests for loads."""
    if not replicat.extract.process or replicat.extract.process.poll() is not None:
        replicat.extract.start()
    return replicat.catch_up(**options)


def assert_copies(replicat, columns="id, region, price, qty, note", price="price"):
    source, target = replicat.source, replicat.target
    rows = source.sql(f"SELECT {columns} FROM orders ORDER BY id")
    eu = source.sql(f"SELECT {columns}, {price} * qty FROM orders WHERE region = 'EU' ORDER BY id")
    assert target.sql(f"SELECT {columns}, total FROM mart.eu ORDER BY id") == eu
    assert target.sql(f"SELECT {columns} FROM mart.all_time WHERE deleted_at IS NULL ORDER BY id") == rows
    assert target.sql(f"SELECT {columns} FROM ({PRESENT}) last WHERE op <> 'DELETE' ORDER BY id") == rows
    repeats = "SELECT count(*) - count(DISTINCT trail_position), count(*) - count(at) FROM mart.history"
    assert target.sql(repeats) == [(0, 0)]


def states(replicat):
    return {table["target"]: table["state"] for table in replicat.info()["tables"]}


def test_a_reporting_copy_outlasts_writes_ddl_reloads_and_kills(replicat, mask_key):
    source, target, extract = replicat.source, replicat.target, replicat.extract
    source.sql(ORDERS, "ALTER TABLE orders ADD email text DEFAULT 'secret'")
    extract.register(f"INITIALLOAD\n{KEYED}\nTABLE public.orders, MASK (email = HASH);")
    replicat.configure(maps=f"{EU}\n{HISTORY}\n{ALL_TIME}\n{PLAIN}")
    sync(replicat)
    assert_copies(replicat)

    generator = random.Random(1)
    with writers(source, change_an_order, seed=1, count=1, pause_seconds=0.02) as committed:
        for step in ("ALTER TABLE orders ADD tag text", "", "ALTER TABLE orders RENAME note TO remark", ""):
            replicat.start()
            source.sql(step) if step else extract.run("reload", "public.orders")
            enough = len(committed) + generator.randrange(5, 25)
            replicat.wait_until(lambda enough=enough: len(committed) > enough)
            replicat.kill()
        extract.kill()
    extract.start()
    source.sql("ALTER TABLE orders RENAME price TO cost", "UPDATE orders SET qty = 7 WHERE id > 0")
    sync(replicat)
    assert_copies(replicat, columns := "id, region, cost, qty, remark, tag", "cost")
    assert target.rows("orders", columns=columns) == source.rows("orders", columns=columns)
    counted = target.sql(
        "SELECT qty FROM mart.history WHERE id = 0 AND op = 'UPDATE' ORDER BY trail_position"
    )
    assert counted == [(number + 1,) for number in range(len(committed))]
    ever = target.sql("SELECT DISTINCT id FROM mart.history WHERE id IS NOT NULL ORDER BY id")
    assert set(target.sql("SELECT id FROM mart.all_time")) <= set(ever)
    assert target.value("SELECT count(deleted_at) FROM mart.all_time")
    assert states(replicat) == dict.fromkeys(
        ["mart.eu", "mart.history", "mart.all_time", "public.orders"], "live"
    )

    replicat.run("compare")
    copies = list(states(replicat))
    for copy in copies:
        assert "secret" not in str(target.sql(f"TABLE {copy}"))
        target.sql(f"UPDATE {copy} SET email = 'x' WHERE id = 0")
    assert found_in(replicat.report("compare", expect=1)) == {
        c: [("different", "0", "email")] for c in copies
    }


def test_a_commit_between_two_copies_of_one_row_neither_loses_nor_repeats_it(replicat_between):
    replicat = replicat_between(None, "2024.2")
    source = replicat.source
    source.sql(ORDERS)
    replicat.extract.register(LOADED)
    replicat.configure(maps=f"{HISTORY}\n{EU}\n{ALL_TIME}")
    catch_up_dying_around_each_ddl(replicat)
    source.sql(
        "BEGIN; UPDATE orders SET qty = 1; ALTER TABLE orders ADD tag text; UPDATE orders SET qty = 2; END"
    )
    catch_up_dying_around_each_ddl(replicat)
    assert_copies(replicat)
    assert replicat.target.value("SELECT count(*) FROM mart.history") == 1 + 3 * 31
    assert replicat.target.value("SELECT count(DISTINCT at) FROM mart.history WHERE op = 'UPDATE'") == 1


def test_no_load_truncate_or_drop_removes_what_was_kept(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(ORDERS)
    replicat.extract.register(LOADED)
    replicat.configure("ALLOW DROPTABLE", maps=f"{EU}\n{HISTORY}\n{ALL_TIME}").sync()
    source.sql("DELETE FROM orders WHERE id IN (1, 2)", "INSERT INTO orders VALUES (2, 'US')")
    source.sql("UPDATE orders SET id = 50 WHERE id = 3")
    replicat.sync()
    deleted = "SELECT id, deleted_at FROM mart.all_time WHERE deleted_at IS NOT NULL ORDER BY id"
    assert [key for key, _ in target.sql(deleted)] == [1, 3]
    before = target.sql(deleted)

    source.sql("ALTER PUBLICATION ybx_ext1_tables DROP TABLE orders", "DELETE FROM orders WHERE id = 4")
    sync(replicat)
    assert_copies(replicat)
    assert target.sql(deleted)[:2] == before
    assert [key for key, _ in target.sql(deleted)] == [1, 3, 4]

    recorded = target.value("SELECT count(*) FROM mart.history")
    source.sql("BEGIN; TRUNCATE orders; INSERT INTO orders VALUES (1, 'EU', 1, 1); END")
    sync(replicat)
    assert_copies(replicat)
    assert target.sql("SELECT count(*), count(deleted_at) FROM mart.all_time") == [(32, 31)]
    assert target.value("SELECT count(*) FROM mart.history") == recorded + 2

    replicat.configure("ALLOW DROPTABLE", maps=f"{EU}\n{HISTORY}\nMAP public.orders, TARGET mart.all_time;")
    assert "did not write" in sync(replicat, expect=3).output
    source.sql("DROP TABLE orders")
    sync(replicat.configure("ALLOW DROPTABLE", maps=f"{EU}\n{HISTORY}\n{ALL_TIME}"))
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'mart' ORDER BY 1"
    assert target.sql(tables) == [("all_time",), ("history",)]
    assert target.value("SELECT count(*) FROM mart.all_time") == 32


def test_an_edited_map_reloads_only_its_own_copy(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(ORDERS)
    replicat.extract.register(LOADED)
    replicat.configure(maps=PLAIN).sync()
    source.sql("UPDATE orders SET qty = 3")
    replicat.extract.catch_up()
    output = sync(replicat.configure(maps=f"{PLAIN}\n{EU}\n{HISTORY}\n{ALL_TIME}")).output
    assert_copies(replicat)
    replicat.assert_equal("orders")
    assert "mart.eu is loaded" in output
    assert "public.orders is loaded" not in output

    recorded = target.value("SELECT count(*) FROM mart.history")
    us = "MAP public.orders, TARGET mart.eu, WHERE (region = 'US'), COLMAP (USEDEFAULTS, total = price + 1);"
    few = "MAP public.orders, TARGET public.orders, WHERE (id < 3);"
    output = sync(replicat.configure(maps=f"{few}\n{us}\n{HISTORY}\n{ALL_TIME}")).output
    expected = source.sql("SELECT id, price + 1 FROM orders WHERE region = 'US' ORDER BY id")
    assert target.sql("SELECT id, total FROM mart.eu ORDER BY id") == expected
    assert target.rows("orders") == source.rows("orders", where="id < 3")
    assert "mart.all_time is loaded" not in output
    assert target.value("SELECT count(*) FROM mart.history") == recorded

    sync(replicat.configure(maps=PLAIN))
    replicat.assert_equal("orders")


def test_a_map_follows_a_renamed_column_and_holds_its_table_without_one(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(ORDERS, "CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE orders ADD mood mood DEFAULT 'ok'")
    replicat.extract.register(f"DDL INCLUDE ALL\n{LOADED}")
    replicat.configure("DDL INCLUDE ALL", maps=f"{EU}\n{ALL_TIME}").sync()
    source.sql("ALTER TABLE orders RENAME price TO cost", "ALTER TABLE orders ADD price int")
    source.sql("ALTER TABLE orders RENAME region TO area", "ALTER TYPE mood ADD VALUE 'glad'")
    replicat.extract.catch_up()
    replicat.run("check")
    replicat.catch_up()
    source.sql("UPDATE orders SET qty = 2, price = 1000, mood = 'glad'")
    replicat.sync()
    expected = source.sql("SELECT id, cost * qty, mood::text FROM orders WHERE area = 'EU' ORDER BY id")
    assert target.sql("SELECT id, total, mood::text FROM mart.eu ORDER BY id") == expected
    replicat.run("schema diff")

    source.sql("ALTER TABLE orders DROP qty", "DELETE FROM orders WHERE id = 2")
    output = sync(replicat, expect=3).output
    assert "the copy of public.orders in mart.eu is stale" in output
    assert "reads qty" in output
    assert "asked the Extract" not in output
    assert states(replicat) == {"mart.eu": "stale", "mart.all_time": "live"}
    assert target.sql("SELECT id, total, mood::text FROM mart.eu ORDER BY id") == expected
    assert "reads qty" in replicat.run("check", expect=1).output

    for change in ("ADD qty int DEFAULT 5", "DROP qty, ADD qty int DEFAULT 6"):
        source.sql(f"ALTER TABLE orders {change}")
        sync(replicat.configure("DDL INCLUDE ALL\nALLOW DROPCOLUMN", maps=f"{EU}\n{ALL_TIME}"))
        expected = source.sql("SELECT id, cost * qty FROM orders WHERE area = 'EU' ORDER BY id")
        assert target.sql("SELECT id, total FROM mart.eu ORDER BY id") == expected


def test_sources_that_share_a_target_touch_only_their_own_rows(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    for name in "ab":
        source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, v text); INSERT INTO {name} VALUES (1), (2)")
    replicat.extract.register(LOADED).catch_up()
    one = "MAP public.{}, TARGET mart.ab, COLMAP (USEDEFAULTS, origin = '{}'), KEYCOLS (origin, id);"
    replicat.configure(maps=one.format("a", "same") + "\n" + one.format("b", "same"))
    assert "keep their keys apart" in replicat.run("check", expect=1).output
    replicat.configure(maps=one.format("a", "a") + "\n" + one.format("b", "it''s b"))

    def assert_both(columns="id, v"):
        sync(replicat)
        both = f"SELECT {columns}, 'a' FROM a UNION ALL SELECT {columns}, 'it''s b' FROM b"
        assert set(target.sql(f"SELECT {columns}, origin FROM mart.ab")) == set(source.sql(both))

    assert_both()
    replicat.run("check")
    source.sql("TRUNCATE a", "INSERT INTO a VALUES (2, 'new'), (3, 'new')", "UPDATE b SET v = 'b'")
    assert_both()
    target.sql("DELETE FROM mart.ab WHERE origin = 'a' AND id = 3")
    replicat.extract.run("reload", "public.a", "public.b")
    assert_both()
    source.sql(
        "ALTER TABLE a RENAME v TO w; UPDATE a SET w = 'x'; UPDATE b SET v = 'y'; ALTER TABLE b RENAME v TO w"
    )
    source.sql("ALTER TABLE a ADD n int DEFAULT 1", "ALTER TABLE b ADD n int DEFAULT 2")
    assert_both("id, w, n")


def two_sources(replicat):
    for name in "ab":
        replicat.source.sql(
            f"CREATE TABLE {name} (id int PRIMARY KEY, v text); INSERT INTO {name} VALUES (1, 'v')"
        )
    replicat.extract.register(LOADED)
    one = "MAP public.{0}, TARGET public.ab, COLMAP (USEDEFAULTS, origin = '{0}'), KEYCOLS (origin, id);"
    replicat.configure(maps="\n".join(map(one.format, "ab"))).sync()


def test_a_column_that_one_source_excludes_keeps_the_values_of_the_others(pg_replicat):
    two_sources(pg_replicat)
    pg_replicat.extract.configure("INITIALLOAD\nTABLE public.a, COLSEXCEPT (v);\nTABLE public.b;")
    sync(pg_replicat)
    assert pg_replicat.target.sql("SELECT origin, v FROM ab ORDER BY 1") == [("a", None), ("b", "v")]


def test_a_source_whose_column_another_has_displaced_is_not_green(pg_replicat):
    two_sources(pg_replicat)
    pg_replicat.source.sql("ALTER TABLE a DROP v, ADD v int")
    assert "its column v is written to v_old_2" in sync(pg_replicat, expect=3).output
    pg_replicat.source.sql("ALTER TABLE b DROP v, ADD v int")
    sync(pg_replicat)


@pytest.mark.parametrize("is_held", [False, True])
def test_what_a_map_made_of_a_column_is_cleared_when_that_is_excluded(pg_replicat, is_held):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text, n int); INSERT INTO t VALUES (1, 'secret', 2)")
    replicat.extract.register(LOADED)
    colmap = "COLMAP (USEDEFAULTS, w = v, loud = @STRUP (v), twice = 2 * n)"
    history = f"MAP public.t, TARGET public.history, INSERTALLRECORDS, {colmap};"
    replicat.configure(maps=f"MAP public.t, TARGET public.copy, {colmap};\n{history}").sync()
    if is_held:
        source.sql("ALTER TABLE t DROP n")
        replicat.sync(expect=3)
    replicat.extract.configure("INITIALLOAD\nTABLE public.t, COLSEXCEPT (v);")
    sync(replicat, expect=3)
    for table in ("copy", "history"):
        assert target.sql(f"SELECT v, w, loud, twice FROM {table} WHERE id = 1") == [(None, None, None, 4)]


def test_saved_rows_lose_what_a_map_made_of_a_newly_masked_column(pg_replicat, mask_key):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE t (email text PRIMARY KEY); INSERT INTO t VALUES ('secret')")
    replicat.extract.register(LOADED)
    replicat.configure(
        maps="MAP public.t, TARGET public.copy, COLMAP (USEDEFAULTS, loud = @STRUP (email));"
    ).sync()
    replicat.extract.configure(f"INITIALLOAD\n{KEYED}\nTABLE public.t, MASK (email = HASH);")
    sync(replicat)
    tables = target.sql(
        "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('public', 'yb_extract')"
    )
    assert "secret" not in str([target.sql(f'TABLE {schema}."{name}"') for schema, name in tables]).lower()


def test_partitions_go_by_their_parents_map(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, region text) PARTITION BY RANGE (id)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20)",
        "CREATE TABLE p3 (id int PRIMARY KEY, region text); INSERT INTO p3 VALUES (21, 'EU'), (22, 'US')",
        "INSERT INTO p SELECT g, (ARRAY['EU', 'US'])[g % 2 + 1] FROM generate_series(0, 19) g",
    )
    replicat.extract.register(LOADED)
    replicat.configure(
        maps="""MAP public.*, TARGET public.*;
                MAP public.p, TARGET mart.eu, WHERE (region = 'EU');
                MAP public.p, TARGET mart.kept, SOFTDELETE (gone);"""
    )

    def assert_gathered(*statements):
        source.sql("SELECT", *statements)
        sync(replicat)
        assert target.rows("eu", "mart", "id, region") == source.rows("p", where="region = 'EU'")
        assert target.rows("kept", "mart", "id, region", "gone IS NULL") == source.rows("p")

    assert_gathered()
    assert target.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("p3",)]
    replicat.run("check")
    replicat.run("schema diff")
    assert_gathered("DELETE FROM p WHERE id = 11", "UPDATE p SET id = 11 WHERE id = 2", "TRUNCATE p1")
    assert_gathered("ALTER TABLE p ADD n int", "ALTER TABLE p DROP n", "INSERT INTO p VALUES (4, 'EU')")
    assert_gathered("ALTER TABLE p ATTACH PARTITION p3 FOR VALUES FROM (20) TO (30)")
    assert_gathered("INSERT INTO p VALUES (23, 'US')", "ALTER TABLE p1 RENAME TO p0")
    assert target.value("SELECT count(*) FROM p3") == 2
    assert_gathered("ALTER TABLE p DETACH PARTITION p2", "DROP TABLE p3")
    replicat.assert_equal("p2")

    replicat.extract.stop()
    replicat.extract.configure("INITIALLOAD\nTABLE *.*;\nTABLE public.p, COLSEXCEPT (region);").start()
    replicat.catch_up(expect=3)
    assert target.sql("SELECT DISTINCT region FROM mart.kept") == [(None,)]


@pytest.mark.parametrize("captured", ["public.*", "public.p1"])
def test_a_map_whose_parent_was_renamed_is_not_green_until_it_names_the_new_one(pg_replicat, captured):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1), (2)",
    )
    replicat.extract.register(f"INITIALLOAD\nTABLE {captured};")
    maps = "MAP public.{}, TARGET mart.big, WHERE (id > 1);"
    sync(replicat.configure(maps=maps.format("p")))
    assert target.sql("SELECT id FROM mart.big ORDER BY id") == [(2,)]

    source.sql("ALTER TABLE p RENAME TO q; INSERT INTO q VALUES (3)")
    sync(replicat, expect=3)
    assert ("p", "not captured") in [(t["table"], t["state"]) for t in replicat.info()["tables"]]

    sync(replicat.configure(maps=maps.format("q")))
    assert target.sql("SELECT id FROM mart.big ORDER BY id") == [(2,), (3,)]


def test_a_later_partition_follows_the_columns_that_its_parent_renamed(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    partition = "CREATE TABLE p{0} PARTITION OF p FOR VALUES IN ({0}); INSERT INTO p VALUES ({0}, {0})"
    source.sql("CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY LIST (id)", partition.format(1))
    replicat.extract.register(LOADED)
    replicat.configure(maps="MAP public.p, TARGET public.twice, COLMAP (id = id, n = 2 * v);").sync()
    for statements in (
        ("ALTER TABLE p RENAME v TO w", partition.format(2)),
        ("ALTER TABLE p ADD v int DEFAULT 100", "ALTER TABLE p DETACH PARTITION p1"),
        (partition.format(3), "ALTER TABLE p RENAME w TO x", "ALTER TABLE p1 RENAME w TO x"),
        ("ALTER TABLE p ATTACH PARTITION p1 FOR VALUES IN (1)",),
    ):
        source.sql(*statements)
        sync(replicat)
        expected = source.sql("SELECT id, 2 * id FROM p ORDER BY id")
        assert target.sql("SELECT id, n FROM twice ORDER BY id") == expected
    replicat.run("compare")


def test_switches_hold_for_the_maps_below_them(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v int)", "INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
    replicat.extract.register(LOADED)
    replicat.configure(
        maps="""MAP public.t, TARGET public.picky, REPERROR (23514, DISCARD);
                MAP public.t, TARGET public.lenient, HANDLECOLLISIONS;
                ALLOWDUPTARGETMAP
                IGNOREDELETES
                MAP public.t, TARGET public.archive;
                MAP public.t, TARGET public.flagged, COLMAP (USEDEFAULTS, gone = 'N');
                GETDELETES
                IGNOREINSERTS
                IGNOREUPDATES
                UPDATEDELETES
                MAP public.t, TARGET public.flagged, COLMAP (USEDEFAULTS, gone = 'Y');
                NOUPDATEDELETES
                INSERTDELETES
                MAP public.t, TARGET public.bin;"""
    ).sync()
    target.sql("ALTER TABLE picky ADD CHECK (v < 9)", "DELETE FROM lenient WHERE id = 3")
    source.sql("DELETE FROM t WHERE id < 3", "INSERT INTO t VALUES (2, 9)", "UPDATE t SET v = 4 WHERE id = 3")
    assert "discarded or skipped" in sync(replicat, expect=3).output
    replicat.extract.run("reload", "public.t")
    sync(replicat, expect=3)
    assert target.sql("SELECT * FROM picky") == [(3, 4)]
    assert target.rows("lenient") == source.rows("t")
    assert target.sql("SELECT * FROM archive ORDER BY id") == [(1, 1), (2, 9), (3, 4)]
    assert target.sql("SELECT * FROM flagged ORDER BY id") == [(1, 1, "Y"), (2, 9, "N"), (3, 4, "N")]
    assert target.sql("SELECT id, v, trail_operation FROM bin") == [(1, 1, "DELETE"), (2, 2, "DELETE")]


def test_check_shows_a_sample_and_a_row_with_no_result_stops_the_replicat(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(ORDERS)
    replicat.extract.register(LOADED).catch_up()
    replicat.configure(maps="MAP public.orders, TARGET mart.eu, WHERE (region > 5);")
    assert replicat.report("check", expect=1)["findings"][0]["severity"] == "error"
    sample = replicat.configure(maps=EU).report("check", "--sample")["sample"]
    assert [row["after"] and row["after"]["total"] for row in sample] == ["0.00", None, "0.00"]
    assert "-> filtered out" in replicat.run("check", "--sample").stdout
    target.sql("CREATE SCHEMA mart; CREATE TABLE mart.eu (id int PRIMARY KEY)")
    assert 'ADD "total" numeric' in replicat.run("check", expect=1).output
    target.sql(replicat.run("schema diff", expect=1).stdout)
    replicat.run("check")

    maps = "MAP public.orders, TARGET mart.shares, COLMAP (id = id, share = 6 / (qty + 1));"
    sync(replicat.configure(maps=maps))
    source.sql("UPDATE orders SET qty = 1", "UPDATE orders SET qty = -1 WHERE id = 5")
    assert "COLMAP of share" in sync(replicat, expect=3).output
    assert target.sql("SELECT DISTINCT share FROM mart.shares") == [(3,)]
    source.sql("UPDATE orders SET qty = 2")
    replicat.extract.run("reload", "public.orders")
    sync(replicat)
    assert target.sql("SELECT DISTINCT share FROM mart.shares") == [(2,)]


def test_kept_rows_keep_values_that_a_new_type_refuses(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(ORDERS)
    replicat.extract.register(LOADED)
    replicat.configure("ALLOW DROPCOLUMN", maps=f"{EU}\n{HISTORY}\n{ALL_TIME}").sync()
    source.sql("DELETE FROM orders WHERE id = 7", "ALTER TABLE orders ALTER note TYPE int USING length(note)")
    sync(replicat)
    assert_copies(replicat)
    assert target.sql("SELECT note_old_5, note FROM mart.all_time WHERE id = 7") == [("n7", None)]
    assert target.sql("SELECT DISTINCT note_old_5 FROM mart.history WHERE id = 7") == [("n7",)]


def test_kept_rows_may_share_a_new_key_with_living_ones(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, NULL)"
    )
    replicat.extract.register(LOADED)
    replicat.configure(maps="MAP public.t, TARGET public.kept, SOFTDELETE (gone);").sync()
    source.sql("DELETE FROM t WHERE id > 1", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v)")
    sync(replicat)
    source.sql("UPDATE t SET id = 4")
    sync(replicat)
    kept = "SELECT id, v, gone IS NULL FROM kept ORDER BY id"
    assert target.sql(kept) == [(2, "a", False), (3, None, False), (4, "a", True)]
    source.sql("DELETE FROM t")
    sync(replicat)
    assert target.sql(kept) == [(2, "a", False), (3, None, False), (4, "a", False)]


def test_the_guide_runs_as_written(pg_replicat, tmp_path, mask_key):
    guide = (PROJECT / "docs" / "reporting-copy.md").read_text(encoding="utf-8")
    *steps, query = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    urls = {"SOURCE": pg_replicat.source.url, "TARGET": pg_replicat.target.url}
    assert "-> filtered out" in run_script("".join(steps), tmp_path, **urls)
    assert [run_script(query, tmp_path, **urls)] == re.findall(r"```text\n(.*?)```", guide, re.DOTALL)
    assert not pg_replicat.target.sql("SELECT FROM mart.history WHERE email LIKE '%@%' OR card LIKE '41%'")
