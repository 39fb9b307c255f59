"""A `reg*` value prints an object's name, which changes while no row does."""

import pytest

from tests.support.replicat import LOADED

OBJECTS = """CREATE SCHEMA other; CREATE TABLE other.named (); CREATE TABLE other.unnamed ();
    CREATE TYPE other.mood AS ENUM (); CREATE TYPE pair AS (n int, what regclass);
    CREATE DOMAIN relation AS regclass; CREATE FUNCTION other.f(other.mood)
    RETURNS int LANGUAGE sql AS 'SELECT 1'"""
LINES = LOADED.replace("*.*", "public.t")


def capture(extract, column_type, value):
    extract.source.sql(
        OBJECTS,
        f"CREATE TABLE t (id int PRIMARY KEY, v {column_type}); INSERT INTO t VALUES (1, {value}), (2, NULL)",
    )
    extract.register(LINES).catch_up()
    return len(extract.records("load_begin"))


@pytest.mark.parametrize(
    ("column_type", "value", "statement"),
    [
        ("regclass", "'other.named'", "ALTER TABLE other.named RENAME TO x; CREATE TABLE other.named ()"),
        ("relation", "'other.named'::regclass", "DROP TABLE other.named"),
        ("regclass[]", "'{other.named}'", "ALTER SCHEMA other RENAME TO another"),
        ("pair", "'(1,other.named)'", "ALTER TABLE other.named RENAME TO x"),
        ("regprocedure", "'other.f(other.mood)'", "ALTER TYPE other.mood RENAME TO temper"),
    ],
)
def test_a_table_is_loaded_when_an_object_that_it_names_changes(pg_extract, column_type, value, statement):
    loads = capture(pg_extract, column_type, value)
    pg_extract.source.sql(statement)
    pg_extract.catch_up()
    pg_extract.catch_up()
    pg_extract.assert_equal("t")
    assert len(pg_extract.records("load_begin")) == loads + 1


@pytest.mark.parametrize(("column_type", "form"), [("regclass", "'{}'"), ("regclass[]", "'{{{}}}'")])
def test_other_objects_cost_no_load_unless_a_row_had_an_earlier_name(pg_extract, column_type, form):
    source, gaps = pg_extract.source, lambda: len(pg_extract.records("gap"))
    capture(pg_extract, column_type, form.format("other.named"))
    before = gaps()
    source.sql(
        "DROP TABLE other.unnamed; CREATE TABLE other.new ()",
        f"INSERT INTO t VALUES (3, {form.format('other.new')}), (4, {form.format('999999')})",
    )
    pg_extract.catch_up()
    assert gaps() == before

    source.sql("CREATE TABLE other.brief ()", f"INSERT INTO t VALUES (5, {form.format('other.brief')})")
    source.sql("ALTER TABLE other.brief RENAME TO lasting")
    pg_extract.catch_up()
    pg_extract.assert_equal("t")
