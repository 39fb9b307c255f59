"""A derived copy stays right through migrations that touch what its MAP names, or what it shares."""

import pytest

from tests.support.replicat import LOADED
from tests.targets.postgres.test_derived_tables import sync

MAP = "MAP public.t, TARGET public.copy"
TABLE = "CREATE TABLE {} (id int PRIMARY KEY, n int NOT NULL); INSERT INTO {} VALUES (1, 1), (2, 2)"
PLAIN = TABLE.format("t", "t")
PARTITIONED = """CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
    CREATE TABLE a PARTITION OF t FOR VALUES IN (1); CREATE TABLE b PARTITION OF t DEFAULT;
    INSERT INTO t VALUES (1, 1), (2, 2)"""
SHARED = "\n".join(
    f"MAP public.{name}, TARGET public.copy, COLMAP (USEDEFAULTS, origin = '{name}'), KEYCOLS (origin, id);"
    for name in "tu"
)
TOTAL = f"{MAP}, COLMAP (USEDEFAULTS, total = id * 2);"
AGAIN = "ALTER TABLE t ADD n int; UPDATE t SET n = 8 WHERE id = 1"
CASES = {
    "a column passes through an assigned name": (
        (PLAIN, TOTAL),
        [
            "ALTER TABLE t RENAME n TO total",
            "ALTER TABLE t RENAME total TO n; UPDATE t SET n = 9 WHERE id = 1",
        ],
        {"id, n, total": [(1, 9, 2), (2, 2, 4)]},
    ),
    "a new column leaves an assigned name": (
        (PLAIN, TOTAL),
        ["ALTER TABLE t ADD total int; UPDATE t SET total = 8", "ALTER TABLE t RENAME total TO paid"],
        {"paid, total": [(8, 2), (8, 4)]},
    ),
    "the index behind KEYCOLS goes": (
        (f"{PLAIN}; ALTER TABLE t ADD UNIQUE (n)", f"IGNOREDELETES\n{MAP}, KEYCOLS (n);"),
        ["ALTER TABLE t DROP CONSTRAINT t_n_key; INSERT INTO t VALUES (3, 1)"],
        {"id, n": [(1, 1), (2, 2), (3, 1)]},
    ),
    "a row moves to a kept row's key": (
        (PLAIN, f"IGNOREDELETES\n{MAP};"),
        ["DELETE FROM t WHERE id = 1; UPDATE t SET id = 1"],
        {"id, n": [(1, 2)]},
    ),
    "a key only changes its spelling": (
        (PLAIN.replace("id int", "id numeric"), f"IGNOREDELETES\n{MAP};"),
        ["UPDATE t SET id = 1.0 WHERE id = 1"],
        {"id::text, n": [("1.0", 1), ("2", 2)]},
    ),
    "partitions get a column again": (
        (PARTITIONED, f"{MAP}, WHERE (id > 0);"),
        [f"ALTER TABLE t DROP n; {AGAIN}"],
        {"id, n": [(1, 8), (2, None)]},
    ),
    "one of two sources gets a column again": (
        (f"{PLAIN}; {TABLE.format('u', 'u')}", SHARED),
        ["ALTER TABLE t DROP n", AGAIN],
        {"origin, id, n": [("t", 1, 8), ("t", 2, None), ("u", 1, 1), ("u", 2, 2)]},
    ),
    "a history's table has a domain that refuses NULL": (
        (f"CREATE DOMAIN d AS int NOT NULL; {PLAIN.replace('n int', 'n d')}", f"{MAP}, INSERTALLRECORDS;"),
        ["ALTER DOMAIN d RENAME TO e; TRUNCATE t; INSERT INTO t VALUES (3, 3)"],
        {"count(*), count(n)": [(5, 3)]},
    ),
    "a history's table stops sending old rows": (
        (f"{PLAIN}; ALTER TABLE t REPLICA IDENTITY FULL", f"{MAP}, INSERTALLRECORDS;"),
        ["ALTER TABLE t REPLICA IDENTITY DEFAULT; DELETE FROM t WHERE id = 1"],
        {"count(*), count(*) FILTER (WHERE trail_operation = 'DELETE' AND id = 1)": [(6, 1)]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_migration_leaves_the_copy_right(pg_replicat, case):
    (tables, maps), steps, expected = CASES[case]
    pg_replicat.source.sql(tables)
    pg_replicat.extract.register(LOADED)
    sync(pg_replicat.configure(maps=maps))
    for step in steps:
        pg_replicat.source.sql(step)
        sync(pg_replicat)
    assert {c: pg_replicat.target.sql(f"SELECT {c} FROM copy ORDER BY 1, 2") for c in expected} == expected
    pg_replicat.run("compare")


@pytest.mark.parametrize("key", ["b, a", "b"])
@pytest.mark.parametrize("is_in_the_map", [True, False])
def test_a_range_over_the_key_follows_a_new_key(pg_replicat, is_in_the_map, key):
    replicat, clause = pg_replicat, ", FILTER (@RANGE (1, 2))"
    replicat.source.sql("CREATE TABLE t (a int, b int, PRIMARY KEY (a, b))")
    replicat.source.sql("INSERT INTO t SELECT g, 7 * g FROM generate_series(1, 40) g")
    replicat.extract.register(f"INITIALLOAD\nTABLE public.t{clause * (not is_in_the_map)};")
    replicat.configure(maps=f"MAP public.t, TARGET public.t{clause * is_in_the_map};").sync()
    replicat.source.sql(f"ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY ({key})")
    sync(replicat)
    replicat.run("compare")


@pytest.mark.parametrize("then", ["table name", "TARGET", "partition"])
def test_an_overwritten_column_stays_so_after_its_rename_in_a_copy_that_begins_later(pg_replicat, then):
    replicat, source, is_tree = pg_replicat, pg_replicat.source, then == "partition"
    source.sql("CREATE TABLE t (id int PRIMARY KEY, card text)" + " PARTITION BY LIST (id)" * is_tree)
    source.sql(*["CREATE TABLE t1 PARTITION OF t DEFAULT"] * is_tree, "INSERT INTO t VALUES (1, 'secret')")
    maps = f"MAP public.{'t' if is_tree else '*'}, TARGET mart.*, COLMAP (USEDEFAULTS, card = 'x');"
    replicat.extract.register("INITIALLOAD\nTABLE public.*;")
    replicat.configure(maps=maps).sync()
    source.sql("ALTER TABLE t RENAME card TO pan")
    sync(replicat)
    if is_tree:
        source.sql("DROP TABLE t1")
        sync(replicat)
        source.sql("CREATE TABLE t2 PARTITION OF t DEFAULT", "INSERT INTO t VALUES (1, 'secret')")
    if then == "table name":
        source.sql("ALTER TABLE t RENAME TO u")
    sync(replicat.configure(maps=maps.replace("mart", "other") if then == "TARGET" else maps))
    table = {"table name": "mart.u", "TARGET": "other.t", "partition": "mart.t"}[then]
    [row] = replicat.target.sql(f"TABLE {table}")
    assert set(row) - {"public.t2"} == {1, "x"}
    replicat.run("compare")


@pytest.mark.parametrize("other", ["note", "pan"])
def test_a_rename_is_followed_through_an_edit_but_not_into_another_table(pg_replicat, other):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, 'secret')")
    replicat.extract.register("INITIALLOAD\nTABLE public.*;")
    maps = "ALLOW DROPTABLE\nMAP public.t, TARGET {0}.t, COLMAP (USEDEFAULTS, card = '{0}');"
    replicat.configure(maps=maps.format("a")).sync()
    source.sql("ALTER TABLE t RENAME card TO pan")
    sync(replicat)
    sync(replicat.configure(maps=maps.format("b")))
    assert replicat.target.sql("TABLE b.t") == [(1, "b")]
    source.sql("DROP TABLE t")
    sync(replicat)
    source.sql(f"CREATE TABLE t (id int PRIMARY KEY, card text, {other} text)")
    source.sql("INSERT INTO t VALUES (2, 'c', 'p')")
    if other == "pan":  # either column may be the one that was hidden
        assert "two columns the name card" in sync(replicat, expect=3).output
        listed = maps.format("b").replace("USEDEFAULTS", "id = id, pan = pan")
        replicat.configure(maps=listed)
    sync(replicat)
    assert replicat.target.sql(f"SELECT card, {other} FROM b.t") == [("b", "p")]


def test_keycols_that_were_shared_for_a_moment_cost_no_row(pg_replicat):
    replicat, source, index = pg_replicat, pg_replicat.source, "CREATE UNIQUE INDEX i ON t (code)"
    source.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL); ALTER TABLE t REPLICA IDENTITY FULL")
    source.sql(index, "INSERT INTO t VALUES (1, 7)")
    replicat.extract.register("INITIALLOAD\nTABLE public.*;")
    replicat.configure("HANDLECOLLISIONS", "MAP public.t, TARGET public.t, KEYCOLS (code);").sync()
    source.sql("DROP INDEX i", "INSERT INTO t VALUES (2, 7)", "DELETE FROM t WHERE id = 2", index)
    sync(replicat)
    replicat.assert_equal("t")
