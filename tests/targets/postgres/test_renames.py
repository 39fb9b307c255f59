"""A renamed table is renamed on the target, with no load, and keeps all that depends on it."""

import pytest
from psycopg.errors import UndefinedTable

from tests.support.replicat import LOADED
from tests.support.trees import TWIN
from tests.support.workload import writers
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl

ASIDE = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relname ~ '_old_[0-9]+$'"


def fill(replicat, *tables, rows=3):
    for table in tables:
        replicat.source.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, v text)",
            f"INSERT INTO {table} SELECT generate_series(1, {rows}), '{table}'",
        )


def oid(server, table):
    return server.value(f"SELECT to_regclass('{table}')::oid")


def loads(replicat):
    return len(replicat.extract.records("load_begin"))


def test_a_renamed_table_keeps_its_rows_indexes_and_foreign_keys(replicat):
    source, target = replicat.source, replicat.target
    fill(replicat, "t", "quiet", rows=500)
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("CREATE INDEX by_v ON t (v); CREATE TABLE notes (id int REFERENCES t)")
    table, before = oid(target, "t"), loads(replicat)
    source.sql(
        "ALTER TABLE t RENAME TO t2; ALTER TABLE t2 ADD n int DEFAULT 4",
        "UPDATE t2 SET v = 'new' WHERE id < 9",
        "CREATE SCHEMA other; ALTER TABLE quiet SET SCHEMA other; ALTER TABLE other.quiet RENAME TO still",
    )

    def count(connection, _):
        query = "SELECT (xpath('//n/text()', query_to_xml('SELECT count(*) AS n FROM ' || %s::oid::regclass,"
        try:
            return connection.execute(query + " false, false, '')))[1]::text", [table]).fetchone()[0]
        except UndefinedTable:  # it was renamed between the two look-ups
            return "500"

    with writers(target, count, seed=0, count=1, pause_seconds=0.02) as seen:
        replicat.sync()
    assert set(seen) == {"500"}
    replicat.assert_equal("t2")
    replicat.assert_equal("still", schema="other")
    assert (oid(target, "t"), oid(target, "t2"), loads(replicat)) == (None, table, before)
    assert target.value("SELECT confrelid FROM pg_constraint WHERE conrelid = 'notes'::regclass") == table
    assert target.value("SELECT indrelid FROM pg_index WHERE indexrelid = 'by_v'::regclass") == table

    source.sql("DELETE FROM t2 WHERE id = 1")  # a merge would be held if the checksum had stayed behind
    replicat.extract.run("reload", "public.t2")
    replicat.sync()
    replicat.run("compare")


@pytest.mark.parametrize("release", [None, "2024.2"])
def test_swaps_and_taken_names_survive_a_crash_at_each_statement(replicat_between, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    source.sql("CREATE SCHEMA blue; CREATE SCHEMA green")
    fill(replicat, "a", "b", "gone", "heir", "blue.t", "green.t")
    replicat.extract.register(LOADED)
    replicat.sync()
    before = loads(replicat)
    source.sql(
        "UPDATE heir SET v = 'x' WHERE id = 1; ALTER TABLE a RENAME TO x; ALTER TABLE b RENAME TO a;"
        " ALTER TABLE x RENAME TO b; DELETE FROM a WHERE id = 1; DELETE FROM b WHERE id = 2",
        "DROP TABLE gone; ALTER TABLE heir RENAME TO gone",
        "ALTER SCHEMA blue RENAME TO x; ALTER SCHEMA green RENAME TO blue; ALTER SCHEMA x RENAME TO green",
    )
    if release:
        assert "in two parts" not in catch_up_dying_around_each_ddl(replicat, spares_staging=True)
    else:
        assert "public.gone is kept as public.gone_old_" in replicat.sync().stderr
    replicat.assert_equal("a", "b", "gone")
    replicat.assert_equal("t", schema="blue")
    replicat.assert_equal("t", schema="green")
    [[kept]] = target.sql(ASIDE)
    assert (target.sql(f"SELECT DISTINCT v FROM {kept}"), loads(replicat)) == ([("gone",)], before)


def test_what_the_maps_and_the_dba_have_decided_stands(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    fill(replicat, "same", "by_hand", "blocked", "leaving")
    replicat.extract.register(LOADED)
    maps = "MAP public.same, TARGET public.one;\nMAP public.same2, TARGET public.one;\nMAPEXCLUDE public.out"
    replicat.configure(maps=f"{maps}\nMAP *.*, TARGET *.*;").sync(expect=3)  # the trail lacks same2 so far
    before = loads(replicat)
    replicat.on_both("ALTER TABLE by_hand RENAME TO done")
    target.sql("CREATE TABLE theirs (id int PRIMARY KEY, v text)")
    theirs = oid(target, "theirs")
    source.sql(
        "ALTER TABLE same RENAME TO same2; ALTER TABLE blocked RENAME TO theirs",
        "ALTER TABLE leaving RENAME TO out; DELETE FROM same2 WHERE id = 1; DELETE FROM done WHERE id = 1",
    )
    assert "asked the Extract to load public.theirs\n" in replicat.sync(expect=3).stderr
    replicat.sync()
    replicat.assert_equal("done", "theirs")
    assert target.rows("one") == source.rows("same2")
    assert (oid(target, "theirs"), loads(replicat)) == (theirs, before + 1)
    assert [len(target.rows(table)) for table in ("blocked", "leaving")] == [3, 3]


def test_a_later_rename_does_not_explain_a_refused_row(pg_replicat):
    fill(pg_replicat, "t")
    pg_replicat.extract.register(LOADED)
    pg_replicat.sync()
    pg_replicat.target.sql("DELETE FROM t")
    pg_replicat.source.sql("UPDATE t SET v = 'new'", "ALTER TABLE t RENAME TO u")
    assert "YBX-7001" in pg_replicat.sync(expect=3).stderr
    pg_replicat.extract.run("reload", "public.u")
    pg_replicat.sync()
    pg_replicat.assert_equal("u")


def test_a_rename_waits_for_a_name_that_the_map_frees_later_in_the_trail(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    fill(replicat, "a", "b")
    replicat.extract.register(LOADED)
    replicat.configure(maps="MAP *.*, TARGET public.*;").sync()
    before, tables = loads(replicat), [oid(target, "a"), oid(target, "b")]
    source.sql(
        "CREATE SCHEMA other; ALTER TABLE b RENAME TO c; ALTER TABLE a RENAME TO b;"
        " ALTER TABLE b SET SCHEMA other",
        "DELETE FROM other.b WHERE id = 1",
        "DELETE FROM c WHERE id = 2",
    )
    replicat.sync()
    assert ([oid(target, "b"), oid(target, "c")], loads(replicat)) == (tables, before)
    assert [target.rows("b"), target.rows("c")] == [source.rows("b", "other"), source.rows("c")]


def test_two_tables_that_a_rename_maps_to_one_name_are_not_right(pg_replicat):
    fill(pg_replicat, "a", "b")
    pg_replicat.extract.register(LOADED)
    pg_replicat.configure(maps="MAP *.*, TARGET public.*;").sync()
    pg_replicat.source.sql(
        "CREATE SCHEMA other; ALTER TABLE a SET SCHEMA other; ALTER TABLE other.a RENAME TO b"
    )
    assert "public.b is another table" in pg_replicat.sync(expect=3).stderr
    pg_replicat.assert_equal("b")


@pytest.mark.parametrize("ddl", ["", "DDL INCLUDE ALL"])
@pytest.mark.parametrize("is_seen_at", [(), (1,), (3,), (0, 1, 2, 3, 4)], ids=str)
def test_a_parent_that_has_lent_its_name_loses_a_dropped_check(pg_replicat, ddl, is_seen_at):
    replicat, source = pg_replicat, pg_replicat.source
    replicat.on_both(
        "CREATE TABLE p (id int PRIMARY KEY, v int CONSTRAINT small CHECK (v < 9)) PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2)",
        "CREATE TABLE t (id int PRIMARY KEY)",
    )
    replicat.extract.register(LOADED)
    replicat.configure(f"{ddl}\nALLOW DROPTABLE").sync()
    steps = (
        "ALTER TABLE p RENAME TO x; ALTER TABLE p1 RENAME TO p; ALTER TABLE t RENAME TO p1;"
        " ALTER TABLE x RENAME TO t",
        "INSERT INTO p VALUES (1, 1)",
        "ALTER TABLE t DETACH PARTITION p2; CREATE TABLE p3 PARTITION OF t FOR VALUES IN (2); DROP TABLE p2",
        "DROP TABLE p",
        "ALTER TABLE t DROP CONSTRAINT small",
        "INSERT INTO t VALUES (2, 10)",
    )
    for number, step in enumerate(steps):
        source.sql(step)
        if number in is_seen_at:
            replicat.extract.catch_up()
    replicat.sync()
    replicat.assert_equal("t", "p3")


def test_a_kept_table_with_a_long_name_does_not_take_the_new_name_of_its_key(pg_replicat):
    replicat, name = pg_replicat, "t" * 58
    fill(replicat, name, "heir")
    replicat.extract.register(LOADED)
    replicat.sync()
    before = oid(replicat.target, "heir")
    replicat.source.sql(f"DROP TABLE {name}; ALTER TABLE heir RENAME TO {name}")
    replicat.sync()
    assert oid(replicat.target, name) == before
    [[kept]] = replicat.target.sql(ASIDE)
    assert replicat.target.sql(f"SELECT DISTINCT v FROM {kept}") == [(name,)]


@pytest.mark.parametrize("release", [None, "2025.2"])
def test_a_table_that_lost_its_name_for_a_while_is_loaded_into_its_own_copy(replicat_between, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    fill(replicat, "a", "b")
    source.sql("ALTER TABLE a ADD CONSTRAINT a_check CHECK (id > 0)")
    replicat.extract.register(LOADED)
    replicat.configure(TWIN).sync()
    target.sql("ALTER TABLE a ADD own int", "UPDATE a SET own = id")
    source.sql(
        "ALTER TABLE a RENAME TO x; ALTER TABLE b RENAME TO a; UPDATE a SET v = 'new'",
        "ALTER TABLE x RENAME v TO w; ALTER TABLE x DROP CONSTRAINT a_check; DELETE FROM x WHERE id = 1",
        "ALTER TABLE a RENAME TO c; ALTER TABLE x RENAME TO a",
    )
    assert "another table took its name" in replicat.sync().stderr
    assert target.sql(ASIDE) == []
    assert target.sql("SELECT id, w, own FROM a ORDER BY id") == [(2, "a", 2), (3, "a", 3)]
    replicat.assert_equal("c")
    rules = "SELECT conrelid::regclass::text, conname FROM pg_constraint WHERE conname ~ '^[ab]_' ORDER BY 2"
    assert target.sql(rules) == source.sql(rules)
