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


@pytest.mark.parametrize("statement", ["DROP TABLE other.named", "ALTER TABLE other.named RENAME TO x"])
def test_a_key_that_is_deleted_under_its_new_name_leaves_no_row_behind(pg_replicat, statement):
    pg_extract, postgres = pg_replicat.extract, pg_replicat.source
    pg_replicat.target.sql("CREATE TABLE t (v text PRIMARY KEY)")
    postgres.sql(OBJECTS, "CREATE TABLE t (v regclass PRIMARY KEY); INSERT INTO t VALUES ('other.named')")
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    pg_extract.start()

    def wait_for_a_reading(table):
        postgres.sql(f"CREATE TABLE {table} (id int PRIMARY KEY)")
        pg_extract.wait_until(lambda: pg_extract.table_status(table).get("state") == "live")

    for table in "abc":  # the check then no longer goes back to the load
        wait_for_a_reading(table)
    postgres.sql(f"{statement}; DELETE FROM t")
    wait_for_a_reading("d")
    pg_extract.stop()
    pg_replicat.sync()
    pg_replicat.assert_equal("t")


def test_a_filter_follows_a_name_in_a_column_that_is_left_out(pg_extract, postgres):
    postgres.sql(
        OBJECTS, "CREATE TABLE t (id int PRIMARY KEY, v regclass); ALTER TABLE t REPLICA IDENTITY FULL"
    )
    postgres.sql("INSERT INTO t VALUES (1, 'other.named'), (2, 'other.unnamed')")
    pg_extract.register("INITIALLOAD\nTABLE public.t, COLS (id), FILTER (@STRCAT(v, '') = 'other.named');")
    pg_extract.catch_up()
    postgres.sql("ALTER TABLE other.named RENAME TO x; ALTER TABLE other.unnamed RENAME TO named")
    pg_extract.catch_up()
    assert pg_extract.copies()["public", "t"].rows() == [{"id": "2"}]


def test_a_filter_follows_a_label_that_is_made_used_and_renamed_and_needs_no_load_for_text(
    pg_extract, postgres
):
    postgres.sql("CREATE TYPE st AS ENUM ('new'); CREATE TABLE t (id int PRIMARY KEY, s st, v varchar(5))")
    postgres.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    pg_extract.register("TABLE public.t, WHERE (s = 'done' AND v = 'EU');").catch_up()
    postgres.sql("ALTER TABLE t ALTER v TYPE text")
    pg_extract.catch_up()
    assert not pg_extract.records("gap")
    postgres.sql("ALTER TYPE st ADD VALUE 'dnoe'", "INSERT INTO t VALUES (1, 'dnoe', 'EU')")
    postgres.sql("ALTER TYPE st RENAME VALUE 'dnoe' TO 'done'")
    pg_extract.catch_up()
    pg_extract.assert_equal("t")
