"""Without a DDL statement, a target gets the types that its rows need, and follows their changes."""

import pytest

from tests.support.replicat import LOADED
from yb_extract.model.structure import Kind, Member, SchemaObject
from yb_extract.targets.postgres.structure.members import with_former_members
from yb_extract.targets.postgres.structure.type_names import TypeNames
from yb_extract.trail import Column, Layout


def labels(server, name):
    return server.value(f"SELECT enum_range(NULL::{name})::text")


def column_type(server, table, column):
    return server.value(
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute"
        f" WHERE attrelid = '{table}'::regclass AND attname = '{column}'"
    )


def test_an_empty_target_gets_the_types_and_their_new_labels(replicat):
    source, target = replicat.source, replicat.target
    source.sql(
        "CREATE SCHEMA kinds; CREATE TYPE kinds.mood AS ENUM ('sad', 'glad')",
        "CREATE FUNCTION is_short(text) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT length($1) < 9'",
        "CREATE DOMAIN code AS text CHECK (is_short(VALUE))",
        "CREATE TYPE pair AS (m kinds.mood, c code); CREATE TYPE span AS RANGE (subtype = float8)",
        "CREATE TYPE unused AS ENUM ('x'); CREATE EXTENSION citext",
        "CREATE TABLE t (id int PRIMARY KEY, m kinds.mood[], c code, p pair, s span, e citext)",
        "INSERT INTO t VALUES (1, '{sad}', 'a', '(glad,b)', '[1,2)', 'Mail')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.assert_equal("t")
    assert target.value("SELECT to_regtype('unused')") is None

    source.sql(
        "ALTER TYPE kinds.mood ADD VALUE 'low' BEFORE 'sad'",
        "ALTER TYPE kinds.mood ADD VALUE 'fine' AFTER 'sad'",
        "INSERT INTO t VALUES (2, '{low,fine}')",
        "CREATE TYPE size AS ENUM ('big'); ALTER TABLE t ADD z size",
        "INSERT INTO t (id, z) VALUES (3, 'big')",
    )
    log = replicat.sync().stderr
    replicat.assert_equal("t")
    assert labels(target, "kinds.mood") == "{low,sad,fine,glad}"
    assert """ALTER TYPE "kinds"."mood" ADD VALUE IF NOT EXISTS 'low' BEFORE 'sad'""" in log


@pytest.mark.parametrize("is_premade", [False, True])
def test_labels_and_types_are_renamed_and_replaced(pg_replicat, is_premade):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    (replicat.on_both if is_premade else source.sql)(
        "CREATE TYPE mood AS ENUM ('a', 'b', 'c'); CREATE TYPE pair AS (x int, y int)",
        "CREATE TABLE t (id int PRIMARY KEY, m mood DEFAULT 'a', many mood[], p pair)",
    )
    source.sql("INSERT INTO t VALUES (1, 'a', '{a,b}', '(1,2)'), (2, 'b', '{b}', NULL)")
    replicat.extract.register(LOADED)
    replicat.sync()

    def migrate(*statements, name):
        source.sql(*statements)
        log = replicat.sync().stderr
        replicat.assert_equal("t")
        assert labels(target, name) == labels(source, name)
        assert [column_type(target, "t", c) for c in ("m", "many")] == [name, f"{name}[]"]
        return log

    rename = "ALTER TYPE mood RENAME VALUE '{}' TO '{}'".format
    migrate(
        *("INSERT INTO t VALUES (3, 'a')", rename("a", "x"), rename("b", "a"), rename("x", "b")),
        "ALTER TYPE pair ADD ATTRIBUTE z int; ALTER TYPE pair RENAME ATTRIBUTE x TO w",
        "INSERT INTO t VALUES (4, 'a', NULL, '(1,2,3)')",
        name="mood",
    )
    assert target.value("SELECT (p).w FROM t WHERE id = 4") == 1
    log = migrate(
        "CREATE SCHEMA kinds; ALTER TYPE mood RENAME TO feeling; ALTER TYPE feeling SET SCHEMA kinds",
        "ALTER TABLE t ADD n int; INSERT INTO t VALUES (5, 'b')",
        name="kinds.feeling",
    )
    assert "is loaded" not in log
    migrate(
        """ALTER TYPE kinds.feeling RENAME TO feeling_old; CREATE TYPE kinds.feeling AS ENUM ('d', 'b', 'a');
           ALTER TABLE t ALTER m DROP DEFAULT, ALTER m TYPE kinds.feeling USING m::text::kinds.feeling,
               ALTER m SET DEFAULT 'd', ALTER many TYPE kinds.feeling[] USING many::text::kinds.feeling[];
           DROP TYPE kinds.feeling_old""",
        "INSERT INTO t (id) VALUES (6)",
        name="kinds.feeling",
    )
    assert target.value("SELECT count(*) FROM pg_type WHERE typtype = 'e'") == 1
    if is_premade:
        assert target.value("INSERT INTO t (id) VALUES (7) RETURNING m::text") == "d"


def test_a_premade_type_follows_its_earlier_changes_once_a_table_uses_it(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both(
        "CREATE TYPE pair AS (x int, y int, z int); CREATE TABLE t (id int PRIMARY KEY)",
        "CREATE DOMAIN score AS int NOT NULL CHECK (VALUE >= 0); CREATE DOMAIN code AS int",
    )
    target.sql(
        "ALTER DOMAIN score ADD CONSTRAINT own CHECK (VALUE < 100)",
        "CREATE TABLE own AS SELECT '(1,2,3)'::pair AS p",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql(
        "ALTER TYPE pair DROP ATTRIBUTE y; ALTER TYPE pair RENAME ATTRIBUTE z TO w",
        "ALTER DOMAIN score DROP CONSTRAINT score_check; ALTER DOMAIN score DROP NOT NULL",
        "DROP DOMAIN code; CREATE DOMAIN code AS text",
    )
    replicat.sync()
    checks = "SELECT string_agg(conname, ' ' ORDER BY conname) FROM pg_constraint WHERE conname ~ '^(own|sc)'"
    assert target.value(checks) == "own score_check"

    source.sql(
        "ALTER TABLE t ADD p pair, ADD s score, ADD c code; INSERT INTO t VALUES (1, '(4,5)', -1, 'a')"
    )
    assert "public.own has rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert target.value("SELECT p::text FROM own") == "(1,2,3)"
    target.sql("DELETE FROM own")
    replicat.catch_up()
    replicat.assert_equal("t")
    assert target.sql(f"SELECT (p).w, ({checks}) FROM t") == [(5, "own")]


def test_members_that_changed_before_a_recover_are_renamed_and_added(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE pair AS (x int, y int)",
        "CREATE TABLE t (id int PRIMARY KEY, m mood, p pair); INSERT INTO t VALUES (1, 'a', '(1,2)')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("CREATE TABLE own AS TABLE t")
    source.sql(
        "ALTER TYPE mood RENAME VALUE 'a' TO 'c'; ALTER TYPE pair RENAME ATTRIBUTE y TO w",
        "ALTER TYPE pair ADD ATTRIBUTE z int; INSERT INTO t VALUES (2, 'c', '(3,4,5)')",
    )
    replicat.extract.run("recover", "--yes")
    replicat.sync()
    replicat.assert_equal("t")
    assert target.value("SELECT concat(m, (p).w) FROM own") == "c2"


@pytest.mark.parametrize(
    ("id", "now", "ids"),
    [
        ("pg_type:1", {2: "b", 3: "a"}, [2, 3]),  # a swap of names
        ("pg_type:1", {1: "a", 2: "b"}, [1, 2]),  # a restore that happens to give the same OID
        ("pg_type:9", {1: "a", 2: "c"}, [1, 2]),
        ("pg_type:9", {1: "b"}, [-1, 1]),
    ],
)
def test_attributes_are_recognized_after_a_recover_or_a_restore(id, now, ids):
    def composite(id, names):
        return SchemaObject(id, Kind.COMPOSITE, members=tuple(Member(*one, "int") for one in names.items()))

    former = with_former_members(composite(id, now), composite("pg_type:1", {2: "a", 3: "b"}))
    assert [(member.id, member.name) for member in former.members] == list(zip(ids, "ab", strict=True))


def test_an_array_of_a_type_that_the_target_lacks_is_not_taken_for_its_namesakes():
    mood = (("public", "mood"),)
    names = TypeNames([(100, "public.mood_old_1", mood), (200, "", mood)])
    columns = (Column("old", 99, -1, "public.mood[]"), Column("new", 199, -1, "public.mood[]"))
    translated = names.translated(Layout("public", "t", 1, columns, (), "f"))
    assert [column.type_name for column in translated.columns] == ["public.mood_old_1[]", "public.mood[]"]
