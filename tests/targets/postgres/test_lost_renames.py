"""A MAP goes on reading the columns that it meant, also in a table or a partition that it meets anew."""

import shutil

import pytest

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text, w text)"
ROW = "INSERT INTO t VALUES ({}, 'hidden', 'shown')"
SWAP = "ALTER TABLE t RENAME v TO q; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME q TO w"
COLMAP = "MAP public.{0}, TARGET public.{0}, COLMAP (id = id, shown = w);"
PARTITIONED = f"{TABLE} PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF t FOR VALUES IN (1)"
PARTITION = "CREATE TABLE p2 PARTITION OF t FOR VALUES IN (2)"


def begin(replicat, table, maps):
    replicat.source.sql(table, ROW.format(1))
    replicat.extract.register(f"INITIALLOAD\nTABLE public.{'t' if table == PARTITIONED else '*'};")
    replicat.configure(maps=maps).sync()


def lose(replicat, *steps, new_table=""):
    replicat.source.sql(*steps)
    shutil.move(replicat.trail.parent, replicat.home / "lost")
    replicat.extract.run("recover", "--yes")
    if new_table:
        replicat.extract.catch_up(expect=3)
        replicat.extract.run("table add", f"public.{new_table}")


def test_in_a_partition_that_was_made_while_the_trail_was_lost(pg_replicat):
    begin(pg_replicat, PARTITIONED, COLMAP.format("t"))
    lose(pg_replicat, SWAP, PARTITION, ROW.format(2), new_table="p2")
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT shown FROM t") == [("shown",)] * 2


def test_in_a_table_that_was_made_again(pg_replicat):
    begin(pg_replicat, TABLE, COLMAP.format("t"))
    pg_replicat.source.sql("ALTER TABLE t RENAME w TO w0")
    pg_replicat.sync()
    again = f"DROP TABLE t; {TABLE}; ALTER TABLE t ADD w0 text DEFAULT 'hidden'"
    lose(pg_replicat, again, ROW.format(2), new_table="t")
    pg_replicat.sync()
    assert pg_replicat.target.sql("TABLE t") == [(2, "shown")]


def test_in_a_table_that_was_renamed_too(pg_replicat):
    begin(pg_replicat, TABLE, COLMAP.format("*"))
    lose(pg_replicat, SWAP, "ALTER TABLE t RENAME TO u")
    assert "public.t is not captured" in pg_replicat.sync(expect=3).output
    assert pg_replicat.target.sql("TABLE u") == [(1, "shown")]


def test_a_history_follows_a_swap_of_columns_under_its_table_s_new_name(pg_replicat):
    begin(pg_replicat, TABLE, "MAP public.*, TARGET public.t, INSERTALLRECORDS;")
    pg_replicat.source.sql(SWAP, "ALTER TABLE t RENAME TO u")
    pg_replicat.sync(expect=(0, 3))  # it may ask for a load
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT v, w FROM t WHERE id = 1") == [("shown", "hidden")] * 2


@pytest.mark.parametrize("rename", ["SELECT", SWAP], ids=["added", "swapped"])
def test_a_new_partition_finds_its_columns_while_the_others_wait_for_a_load(pg_replicat, rename):
    begin(pg_replicat, PARTITIONED, "MAP public.t, TARGET public.t, WHERE (id > 0);")
    pg_replicat.source.sql(f"{rename}; ALTER TABLE t ADD z int DEFAULT 1", PARTITION, ROW.format(2))
    pg_replicat.sync(expect=(0, 3))  # it may ask for a load
    pg_replicat.sync()
    assert pg_replicat.is_equal("t")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("ALTER TABLE t RENAME TO u", "u"),
        (
            "CREATE TABLE n (LIKE t INCLUDING ALL, z int); INSERT INTO n TABLE t;"
            " DROP TABLE t; ALTER TABLE n RENAME TO t",
            "t",
        ),
    ],
    ids=["renamed", "rebuilt"],
)
def test_in_a_table_that_is_renamed_or_rebuilt_after_a_swap(pg_replicat, change, name):
    begin(pg_replicat, TABLE, COLMAP.format("*"))
    for step in (SWAP, change, f"INSERT INTO {name} VALUES (2, 'hidden', 'shown')"):
        pg_replicat.source.sql(step)
        pg_replicat.sync(expect=(0, 3))  # it may ask for a load
    pg_replicat.sync()
    assert pg_replicat.target.sql(f"SELECT shown FROM {name}") == [("shown",)] * 2


def test_a_new_partition_goes_by_a_present_one_and_not_by_one_that_was_dropped(pg_replicat):
    begin(pg_replicat, PARTITIONED, COLMAP.format("t"))
    third = "CREATE TABLE p3 PARTITION OF t FOR VALUES IN (3)"
    for step in (PARTITION, SWAP, "DROP TABLE p1", SWAP, f"{third}; {ROW.format(2)}; {ROW.format(3)}"):
        pg_replicat.source.sql(step)
        pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT shown FROM t") == [("shown",)] * 2


@pytest.mark.parametrize(
    "partition",
    [
        PARTITION,
        "CREATE TABLE p2 (v text, id int PRIMARY KEY, w text); ALTER TABLE t ATTACH PARTITION p2 DEFAULT",
    ],
    ids=["created", "attached in another order"],
)
def test_in_a_new_partition_when_no_earlier_one_has_shown_the_swap(pg_replicat, partition):
    begin(pg_replicat, PARTITIONED, COLMAP.format("t"))
    pg_replicat.source.sql(f"{SWAP}; DROP TABLE p1; {partition}; {ROW.format(2)}")
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT shown FROM t") == [("shown",)]


@pytest.mark.parametrize("name", ["p1", "p2"])
@pytest.mark.parametrize("columns", ["v text, w text", "w text, v text"], ids=["as at first", "as swapped"])
def test_in_a_parent_that_was_made_again_after_a_swap(pg_replicat, columns, name):
    begin(pg_replicat, PARTITIONED, COLMAP.format("t"))
    again = f"DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, {columns}) PARTITION BY LIST (id)"
    for step in (SWAP, f"{again}; CREATE TABLE {name} PARTITION OF t DEFAULT; {ROW.format(2)}"):
        pg_replicat.source.sql(step)
        pg_replicat.sync(expect=(0, 3))  # it may ask for a load
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT shown FROM t") == [("shown",)]


def test_an_overwritten_column_that_came_after_the_map_stays_hidden_when_renamed(pg_replicat):
    begin(pg_replicat, TABLE, "MAP public.t, TARGET public.t, COLMAP (USEDEFAULTS, card = 'x');")
    add, rename = "ALTER TABLE t ADD card text", "ALTER TABLE t RENAME card TO pan"
    for step in (add, rename, "INSERT INTO t VALUES (2, 'a', 'b', 'secret')"):
        pg_replicat.source.sql(step)
        pg_replicat.sync(expect=(0, 3))  # it may ask for a load
    pg_replicat.sync()
    assert pg_replicat.target.sql("TABLE t ORDER BY id") == [(1, "hidden", "shown", "x"), (2, "a", "b", "x")]
