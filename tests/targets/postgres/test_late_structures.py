"""Rows and layouts written under a change of a type or a function that the trail shows only later."""

import shutil

import pytest

from tests.support.replicat import LOADED

TABLE = "CREATE TYPE st AS ENUM ('new', 'old'); CREATE TABLE t (id int PRIMARY KEY, s st)"
TIMES = "CREATE OR REPLACE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * {}'"
ADD_LABEL, ADD_COLUMN = "ALTER TYPE st ADD VALUE 'done'", "ALTER TABLE t ADD z st DEFAULT 'done'"
ROW = "INSERT INTO t VALUES (5, 'new')"


@pytest.mark.parametrize(
    "steps",
    [
        [ADD_LABEL, ADD_COLUMN, ROW],
        ["ALTER TYPE st RENAME VALUE 'old' TO 'done'", ADD_COLUMN, ROW],
        [ADD_LABEL, ADD_COLUMN, ROW, "ALTER TYPE st RENAME VALUE 'done' TO 'over'"],
        ["ALTER TYPE pair ADD ATTRIBUTE b int", "ALTER TABLE t ADD z pair DEFAULT '(1,2)'", ROW],
        ["ALTER DOMAIN small DROP CONSTRAINT c", "ALTER TABLE t ADD z small DEFAULT 50", ROW],
    ],
    ids=["label", "renamed before", "renamed after", "attribute", "domain"],
)
def test_a_new_column_s_default_may_need_a_change_of_its_type(pg_replicat, steps):
    pg_replicat.source.sql(
        f"{TABLE}; INSERT INTO t VALUES (1, 'new'), (2, 'old')",
        "CREATE TYPE pair AS (a int); CREATE DOMAIN small AS int CONSTRAINT c CHECK (VALUE < 10)",
        "CREATE TABLE other (id int PRIMARY KEY, p pair, d small)",
    )
    pg_replicat.extract.register(LOADED)
    pg_replicat.sync()
    pg_replicat.source.sql(*steps)
    pg_replicat.sync()
    pg_replicat.assert_equal("t")


@pytest.mark.newer_target
def test_a_table_whose_generating_function_is_replaced_is_in_doubt_until_it_compares_equal(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(
        TIMES.format(2), "CREATE TABLE t (id int PRIMARY KEY, n int, g int GENERATED ALWAYS AS (f(n)) STORED)"
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql(TIMES.format(3), "INSERT INTO t VALUES (1, 1)")
    assert "which generates a column, was replaced" in replicat.sync(expect=3).output
    replicat.run("compare", expect=1)
    replicat.extract.run("reload", "public.t")
    replicat.sync(expect=3)

    source.sql("UPDATE t SET n = n")
    replicat.sync(expect=3)
    replicat.run("compare")
    source.sql("ALTER FUNCTION f PARALLEL SAFE COST 5; ALTER FUNCTION f RENAME TO triple")
    replicat.sync()
    replicat.assert_equal("t")


@pytest.mark.newer_target
@pytest.mark.parametrize("first", ["SELECT", "DROP FUNCTION f", "ALTER FUNCTION f RENAME TO f_old"])
def test_a_function_that_a_generating_one_calls_is_followed(pg_replicat, first):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(
        TIMES.format(2),
        "CREATE FUNCTION h(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN public.f($1); END'",
        "CREATE TABLE t (id int PRIMARY KEY, n int, g int GENERATED ALWAYS AS (h(n)) STORED)",
        "INSERT INTO t VALUES (1, 1)",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql(f"{first}; {TIMES.format(3)}")
    replicat.sync(expect=3)
    replicat.run("compare")
    source.sql("INSERT INTO t VALUES (2, 1)")
    replicat.sync()
    assert replicat.target.sql("SELECT g FROM t ORDER BY id") == [(2,), (3,)]


@pytest.mark.newer_target
def test_the_advice_settles_a_doubt_about_a_long_input(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    length = (
        "CREATE OR REPLACE FUNCTION f(text) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT length($1) * {}'"
    )
    source.sql(
        length.format(2),
        "CREATE TABLE t (id int PRIMARY KEY, body text, g int GENERATED ALWAYS AS (f(body)) STORED)",
        "INSERT INTO t SELECT 1, string_agg(md5(n::text), '') FROM generate_series(1, 500) n",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql(length.format(3), "UPDATE t SET body = body")
    assert "body || ''" in replicat.sync(expect=3).output
    replicat.run("compare", expect=1)
    source.sql("UPDATE t SET body = body || ''")
    replicat.sync(expect=3)
    replicat.run("compare")
    replicat.sync()


@pytest.mark.parametrize("option", ["INSERTALLRECORDS", "SOFTDELETE (gone)"])
def test_kept_rows_are_in_doubt_when_a_label_takes_another_s_name(pg_replicat, option):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(TABLE)
    replicat.extract.register(LOADED)
    replicat.configure(maps=f"MAP public.t, TARGET public.t, {option};").sync()
    source.sql("ALTER TYPE st RENAME VALUE 'old' TO 'legacy'", "ALTER TYPE st ADD VALUE 'old'")
    source.sql("INSERT INTO t VALUES (5, 'old')", "DELETE FROM t")
    assert "took another's name" in replicat.sync(expect=3).output
    replicat.run("compare", "--repair", expect=1)
    replicat.sync()
    replicat.run("compare")


@pytest.mark.newer_target
@pytest.mark.parametrize("how", ["helper", "added again", "lost trail"])
def test_that_doubt_covers_a_helper_a_column_that_is_added_again_and_a_lost_trail(pg_replicat, how):
    replicat, source, extract = pg_replicat, pg_replicat.source, pg_replicat.extract
    adding = "ALTER TABLE t ADD g int GENERATED ALWAYS AS ({}(n)) STORED".format(
        "h" if how == "helper" else "f"
    )
    source.sql(
        TIMES.format(2),
        "CREATE FUNCTION h(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN public.f($1); END'",
        f"CREATE TABLE t (id int PRIMARY KEY, n int); {adding}; INSERT INTO t VALUES (1, 1)",
    )
    extract.register(LOADED)
    replicat.sync()
    source.sql(
        TIMES.format(3), f"ALTER TABLE t DROP g; {adding}" if how == "added again" else "UPDATE t SET n = n"
    )
    if how == "lost trail":
        shutil.move(extract.trail.parent, extract.home / "lost")
        extract.run("recover", "--yes")
    assert "f(integer), which generates a column, was replaced" in replicat.sync(expect=3).output


@pytest.mark.newer_target
@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("d(n)", "d(n int, k int DEFAULT 3)"),
        ("caller(n)", "wide(n int, k int DEFAULT 3)"),
        ("n ### 2", "d(n int, k int DEFAULT 2)"),
        ("by_operator(n)", "d(n int, k int DEFAULT 1)"),
        ("by_odd_name(n)", '"odd-name"(n int, k int DEFAULT 3)'),
    ],
    ids=["default", "overload", "operator", "operator in a body", "quoted name"],
)
def test_and_a_new_default_a_new_overload_and_an_operator_s_function(pg_replicat, expression, change):
    function = (
        "CREATE OR REPLACE FUNCTION {} RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN {}; END'"
    )
    pg_replicat.on_both(
        function.format("d(n int, k int DEFAULT 2)", "n * k"),
        function.format("wide(n bigint, k int DEFAULT 2)", "n * k"),
        function.format("caller(n int)", "public.wide(n)"),
        "CREATE OPERATOR ### (leftarg = int, rightarg = int, function = d)",
        function.format("by_operator(n int)", "n OPERATOR(public.###) 2"),
        function.format('"odd-name"(n int, k int DEFAULT 2)', "n * k"),
        function.format("by_odd_name(n int)", 'public."odd-name"(n)'),
    )
    source = pg_replicat.source
    source.sql(f"CREATE TABLE t (n int PRIMARY KEY, g int GENERATED ALWAYS AS ({expression}) STORED)")
    pg_replicat.extract.register(LOADED)
    pg_replicat.sync()
    source.sql(
        function.format(change, "n + k" if "###" in expression else "n * k"), "INSERT INTO t VALUES (1)"
    )
    assert "which generates a column, was replaced" in pg_replicat.sync(expect=3).output
