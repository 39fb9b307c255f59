"""The target's partitions follow the source's, so a query of a parent has the same answer."""

import pytest

from tests.support.replicat import LOADED
from tests.support.structures import schema_dump
from tests.support.trees import PAIR, TREE, TWIN, assert_same_trees, start_with
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl

EVENTS = (
    "CREATE TABLE p (id int PRIMARY KEY, v varchar(9) NOT NULL DEFAULT 'a' CHECK (v <> ''))"
    " PARTITION BY RANGE (id)",
    "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10)",
    "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20)",
    "CREATE TABLE mid PARTITION OF p FOR VALUES FROM (20) TO (40) PARTITION BY HASH (id)",
    *(f"CREATE TABLE m{n} PARTITION OF mid FOR VALUES WITH (MODULUS 2, REMAINDER {n})" for n in (0, 1)),
    "CREATE TABLE rest PARTITION OF p DEFAULT",
    "CREATE TABLE bare (id int PRIMARY KEY, a int) PARTITION BY LIST (id)",
    "CREATE TABLE plain (id int PRIMARY KEY, v text)",
)
MIGRATIONS = (
    (
        "CREATE TABLE p5 (v varchar(9) NOT NULL CONSTRAINT p_v_check CHECK (v <> ''), id int PRIMARY KEY)",
        "INSERT INTO p5 VALUES ('b', 51); ALTER TABLE p ATTACH PARTITION p5 FOR VALUES FROM (50) TO (60)",
        "ALTER TABLE p DETACH PARTITION p1",
        "INSERT INTO p1 VALUES (999); INSERT INTO p VALUES (2), (52)",
        "ALTER TABLE p2 RENAME TO second; ALTER TABLE mid RENAME TO middle",
        "ALTER TABLE bare RENAME a TO b; ALTER TABLE bare ADD c text",
    ),
    (
        "DROP TABLE second; CREATE TABLE s1 PARTITION OF p FOR VALUES FROM (10) TO (15);"
        " CREATE TABLE s2 PARTITION OF p FOR VALUES FROM (15) TO (20); INSERT INTO p VALUES (11), (16)",
        "ALTER TABLE p DETACH PARTITION p5; ALTER TABLE p ATTACH PARTITION p5 FOR VALUES FROM (50) TO (70)",
        "INSERT INTO p VALUES (65)",
        "ALTER TABLE plain RENAME TO plain0; CREATE TABLE plain (LIKE plain0) PARTITION BY RANGE (id);"
        " ALTER TABLE plain ATTACH PARTITION plain0 DEFAULT",
        "CREATE TABLE bare1 PARTITION OF bare DEFAULT; INSERT INTO bare VALUES (1, 2, 'c')",
    ),
    (
        "ALTER TABLE p DETACH PARTITION s1; ALTER TABLE p DETACH PARTITION middle",
        "ALTER TABLE p RENAME v TO w; ALTER TABLE p ADD n int DEFAULT 3; ALTER TABLE p ALTER w TYPE text",
        "UPDATE p SET n = 4 WHERE id = 16; ALTER TABLE p RENAME TO q",
        "DROP TABLE bare; CREATE TABLE bare (id int PRIMARY KEY); INSERT INTO bare VALUES (1)",
    ),
    ("DROP TABLE middle; INSERT INTO q VALUES (21)", "ALTER TABLE q DROP n", "UPDATE q SET w = 'z'"),
)


def start(replicat, *, is_premade, lines="ALLOW DROPTABLE\nALLOW DROPCOLUMN"):
    (replicat.on_both if is_premade else replicat.source.sql)(*EVENTS)
    replicat.source.sql(
        "INSERT INTO p VALUES (1), (12), (21), (22), (23), (99); INSERT INTO plain VALUES (1)"
    )
    replicat.extract.register(LOADED)
    replicat.configure(lines).sync()


@pytest.mark.parametrize("is_premade", [False, True])
def test_partitions_follow_every_migration(pg_replicat, is_premade):
    start(pg_replicat, is_premade=is_premade)
    assert_same_trees(pg_replicat)
    for statements in MIGRATIONS:
        pg_replicat.source.sql(*statements)
        pg_replicat.sync()
        assert_same_trees(pg_replicat)
    pg_replicat.run("compare")
    loaded = [record.layout.table for record in pg_replicat.extract.records("load_begin")]
    assert {"second", "plain0"}.isdisjoint(loaded)


def test_a_twin_has_the_same_dump_after_the_migrations(pg_replicat):
    start(pg_replicat, is_premade=False, lines="DDL INCLUDE ALL\nALLOW DROPTABLE\nALLOW DROPCOLUMN")
    for statements in MIGRATIONS:
        pg_replicat.source.sql(*statements)
        pg_replicat.sync()
        assert schema_dump(pg_replicat.target) == schema_dump(pg_replicat.source)


def test_each_statement_on_a_tree_may_be_the_last_before_a_crash(replicat_between):
    replicat = replicat_between(None, "2024.2")
    start(replicat, is_premade=False)
    for statements in MIGRATIONS[:2]:
        replicat.source.sql(*statements)
        catch_up_dying_around_each_ddl(replicat, spares_staging=True)
        assert_same_trees(replicat)


def test_a_running_pair_follows_the_migrations_through_kills(pg_replicat):
    replicat = pg_replicat
    start(replicat, is_premade=True)
    replicat.extract.start()
    for statements in MIGRATIONS:
        replicat.start()
        replicat.source.sql(*statements)
        replicat.wait_until(lambda: replicat.target.sql(TREE) == replicat.source.sql(TREE), "the same trees")
        replicat.kill()
    replicat.extract.stop()
    replicat.sync()
    assert_same_trees(replicat)


def test_nothing_is_dropped_unasked_and_the_dbas_partition_stays(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    start(replicat, is_premade=True, lines="")
    target.sql("CREATE TABLE archive PARTITION OF p FOR VALUES FROM (-9) TO (0); INSERT INTO p VALUES (-1)")
    source.sql(
        "DROP TABLE p1, mid; INSERT INTO p VALUES (1), (21)",
        "DROP TABLE plain; CREATE TABLE plain (id int PRIMARY KEY) PARTITION BY LIST (id)",
    )
    replicat.sync()
    assert target.sql("SELECT id FROM p ORDER BY 1") == [(-1,), *source.sql("SELECT id FROM p ORDER BY 1")]
    assert [len(target.rows(table)) for table in ("p1", "plain")] == [1, 0]
    assert target.value("SELECT count(*) FROM (TABLE m0 UNION TABLE m1) AS kept") == 3
    assert target.value("SELECT count(*) FROM pg_tables WHERE tablename ~ '^plain_old_'") == 1

    source.sql(
        "CREATE TABLE early PARTITION OF p FOR VALUES FROM (-5) TO (0); INSERT INTO p VALUES (-2), (13)"
    )
    assert "would overlap" in replicat.sync(expect=3).stderr
    replicat.assert_equal("early", "p2")
    target.sql("ALTER TABLE p DETACH PARTITION archive")
    replicat.sync()
    replicat.assert_equal("p")


def test_flat_tables_get_their_parent_unless_it_is_excluded(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(*EVENTS, "ALTER TABLE p ADD old int; INSERT INTO p VALUES (1), (21)")
    replicat.extract.register(LOADED)
    leaves = source.sql("SELECT relname FROM pg_class WHERE relkind = 'r' AND relispartition")
    apart = "".join(f"MAP public.{name}, TARGET public.*;\n" for [name] in leaves)
    replicat.configure(
        "MAPEXCLUDE public.p\nMAPEXCLUDE public.mid", f"{apart}MAP public.*, TARGET public.*;"
    ).sync()
    source.sql("ALTER TABLE p DROP old")
    replicat.sync()
    assert target.value("SELECT count(*) FROM pg_inherits") == 0
    replicat.configure().sync()
    source.sql("INSERT INTO p VALUES (2), (22)")
    replicat.sync()
    assert replicat.is_equal("p")
    assert replicat.is_equal("mid")


def test_a_detached_partition_gets_no_later_column_while_a_migration_holds_a_lock(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    start(replicat, is_premade=False)
    source.sql(
        "ALTER TABLE p DETACH PARTITION p1", "ALTER TABLE p ADD n int DEFAULT 3", "INSERT INTO p VALUES (13)"
    )
    source.sql("CREATE UNLOGGED TABLE busy (id int DEFAULT 1); CREATE VIEW shown AS TABLE busy")
    with source.connect(autocommit=False) as migration:
        migration.execute("LOCK busy")
        replicat.sync()
    assert replicat.columns("p1") == "id integer, v character varying(9)"
    replicat.assert_equal("p", "p1")


def test_a_partition_whose_columns_were_unclear_follows_the_renames_of_the_others(pg_replicat):
    start_with(pg_replicat, *PAIR)
    pg_replicat.source.sql(
        "ALTER TABLE p RENAME a TO renamed; ALTER TABLE p DROP b; ALTER TABLE p ADD b date",
        "UPDATE p1 SET renamed = '{1}', b = '2020-01-02'",
        "ALTER TABLE p ADD c int; ALTER TABLE p RENAME c TO d; ALTER TABLE p RENAME renamed TO c",
        "UPDATE p2 SET c = '{2}'",
    )
    said = pg_replicat.sync(seconds=30).stderr
    assert ("which column is which" in said, 'RENAME "a" TO "c"' in said) == (True, True)
    assert_same_trees(pg_replicat)


def test_a_table_is_attached_when_it_and_its_parent_each_have_a_kept_column(pg_replicat):
    start_with(pg_replicat, *PAIR, lines="")
    pg_replicat.source.sql(
        "ALTER TABLE p DETACH PARTITION p1; ALTER TABLE p1 ADD x int; ALTER TABLE p ADD y int"
    )
    pg_replicat.sync()
    pg_replicat.source.sql(
        "ALTER TABLE p1 DROP x; ALTER TABLE p DROP y; ALTER TABLE p ATTACH PARTITION p1 FOR VALUES IN (1)",
        "UPDATE p SET b = true",
    )
    pg_replicat.extract.run("reload", "public.p*")
    pg_replicat.sync(seconds=30)
    assert pg_replicat.is_equal("p")


def test_a_parent_with_no_partitions_follows_a_swap_of_names(pg_replicat):
    start_with(pg_replicat, PAIR[0], "CREATE TABLE other (id int PRIMARY KEY)")
    pg_replicat.source.sql(
        "ALTER TABLE p RENAME a TO x; ALTER TABLE p RENAME b TO a; ALTER TABLE p RENAME x TO b"
    )
    pg_replicat.sync()
    assert_same_trees(pg_replicat)


def test_a_new_partition_joins_once_its_parents_column_has_its_domain(pg_replicat):
    start_with(pg_replicat, *PAIR)
    pg_replicat.source.sql(
        "CREATE TABLE p0 PARTITION OF p FOR VALUES IN (0); INSERT INTO p VALUES (0)",
        "CREATE DOMAIN required AS int NOT NULL; ALTER TABLE p ADD n required DEFAULT 3",
    )
    pg_replicat.sync()
    assert_same_trees(pg_replicat)


def test_a_parent_that_went_while_there_was_no_slot_makes_way(pg_replicat):
    source, extract = pg_replicat.source, pg_replicat.extract
    start_with(pg_replicat, *EVENTS)
    extract.run("unregister", "--yes")
    source.sql("DROP TABLE mid; CREATE TABLE flat PARTITION OF p FOR VALUES FROM (20) TO (40)")
    source.sql("INSERT INTO p VALUES (21)")
    extract.register()
    pg_replicat.sync()
    pg_replicat.assert_equal("p")


def test_a_partition_takes_a_parents_name_while_there_is_no_slot(pg_replicat):
    source, extract = pg_replicat.source, pg_replicat.extract
    start_with(pg_replicat, *EVENTS, "INSERT INTO p VALUES (1), (21), (22)")
    extract.run("unregister", "--yes")
    source.sql("DROP TABLE m0, m1; ALTER TABLE mid RENAME TO middle; ALTER TABLE p1 RENAME TO mid")
    extract.register()
    pg_replicat.sync()
    pg_replicat.assert_equal("p", "mid", "middle")


def test_a_new_parent_joins_one_that_has_a_kept_column(pg_replicat):
    start_with(pg_replicat, *PAIR, lines="")
    pg_replicat.source.sql(
        "ALTER TABLE p DROP b; CREATE TABLE sub PARTITION OF p FOR VALUES IN (3) PARTITION BY LIST (id)",
        "CREATE TABLE p3 PARTITION OF sub DEFAULT; INSERT INTO p VALUES (3)",
    )
    pg_replicat.sync()
    assert pg_replicat.is_equal("p")


def test_a_twins_partition_takes_the_name_of_a_dropped_one(pg_replicat):
    start_with(pg_replicat, *PAIR, lines=TWIN)
    pg_replicat.source.sql("DROP TABLE p1; ALTER TABLE p2 RENAME TO p1")
    pg_replicat.sync()
    assert schema_dump(pg_replicat.target) == schema_dump(pg_replicat.source)


@pytest.mark.newer_target
def test_partitions_replace_a_generated_column_only_once(pg_replicat):
    start_with(pg_replicat, *PAIR, "ALTER TABLE p ADD g int GENERATED ALWAYS AS (id * 2) STORED", lines="")
    pg_replicat.source.sql("ALTER TABLE p DROP g; ALTER TABLE p ADD g bigint", "UPDATE p SET g = id + 6")
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT g FROM p ORDER BY id") == [(7,), (8,)]
    assert pg_replicat.columns("p").endswith("b boolean, g_old_4 integer, g bigint")


def test_a_detach_that_gives_a_written_table_triggers_is_no_change_by_somebody_else(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(
        "CREATE TABLE r (id int PRIMARY KEY)",
        "CREATE TABLE p (id int PRIMARY KEY REFERENCES r) PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2)",
    )
    replicat.extract.register(LOADED)
    replicat.configure("DDL INCLUDE ALL").sync()
    source.sql(
        "INSERT INTO r VALUES (2); DROP TABLE p1; ALTER TABLE p2 RENAME TO p1; INSERT INTO p VALUES (2)"
    )
    replicat.extract.catch_up()
    assert "a target table has changed" not in replicat.catch_up(seconds=20).output
    replicat.assert_equal("r", "p")


@pytest.mark.newer_target
@pytest.mark.parametrize(
    "changes",
    [
        ["DROP g", "ADD g int GENERATED ALWAYS AS (id * 3) STORED"],
        ["DROP a", "ADD a int GENERATED ALWAYS AS (id * 3) STORED"],
        ["RENAME g TO h", "ADD g int"],
        ["RENAME g TO h", "RENAME a TO g"],
        ["RENAME g TO x", "RENAME a TO g", "RENAME x TO a"],
        ["ALTER g DROP EXPRESSION"],
    ],
    ids=", ".join,
)
def test_a_parent_with_no_partitions_follows_its_generated_columns(pg_replicat, changes):
    replicat, source = pg_replicat, pg_replicat.source
    start_with(
        replicat,
        "CREATE TABLE p (id int PRIMARY KEY, a int, g int GENERATED ALWAYS AS (id * 2) STORED)"
        " PARTITION BY LIST (id)",
        "CREATE TABLE t (id int PRIMARY KEY)",
        lines=TWIN,
    )
    source.sql("; ".join(f"ALTER TABLE p {change}" for change in changes))
    replicat.sync()
    columns = """SELECT column_name, generation_expression FROM information_schema.columns
                 WHERE table_name = 'p' ORDER BY 1"""
    assert replicat.target.sql(columns) == source.sql(columns)


def test_a_parent_follows_the_columns_that_changed_as_its_last_partitions_went(pg_replicat):
    start_with(pg_replicat, *PAIR)
    pg_replicat.source.sql("DROP TABLE p1; ALTER TABLE p ADD c text; ALTER TABLE p DETACH PARTITION p2")
    pg_replicat.sync()
    assert_same_trees(pg_replicat)


@pytest.mark.parametrize("columns", ["LIKE p INCLUDING ALL", "id int PRIMARY KEY, other text"])
def test_a_parent_makes_way_for_a_load_that_is_ahead_of_the_structure(pg_replicat, columns):
    replicat, source = pg_replicat, pg_replicat.source
    start_with(replicat, *PAIR)
    source.sql(
        f"CREATE TABLE t ({columns}); INSERT INTO t VALUES (1), (7)",
        "ALTER TABLE p RENAME TO former; ALTER TABLE t RENAME TO p",
    )
    with source.connect(autocommit=False) as reader:
        reader.execute("LOCK pg_description")  # which only a reading of the structure needs
        replicat.extract.catch_up()
    replicat.sync()
    assert_same_trees(replicat)


@pytest.mark.newer_target
def test_a_parent_loses_an_expression_that_was_dropped_as_its_partitions_were_replaced(pg_replicat):
    start_with(
        pg_replicat,
        "CREATE TABLE p (id int PRIMARY KEY, g int GENERATED ALWAYS AS (id * 2) STORED)"
        " PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT",
        lines="",
    )
    pg_replicat.source.sql(
        "ALTER TABLE p ALTER g DROP EXPRESSION; CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2)",
        "DROP TABLE p1; INSERT INTO p VALUES (2, 7)",
    )
    pg_replicat.sync()
    pg_replicat.assert_equal("p")
