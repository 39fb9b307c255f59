"""A target table gets its source's collations, generated columns and kind of key."""

import pytest

from tests.support.replicat import LOADED
from tests.support.trees import assert_same_trees, start_with

GENERATED = "CREATE TABLE t (id int PRIMARY KEY, secret text, n int, g int GENERATED ALWAYS AS ({}) STORED)"


@pytest.mark.newer_target
def test_a_new_table_has_the_collations_and_generated_columns_of_its_source(pg_replicat):
    replicat = pg_replicat
    columns = """id int PRIMARY KEY, g text GENERATED ALWAYS AS (v || '!') STORED, v text COLLATE "C\""""
    replicat.source.sql(
        f"CREATE TABLE t ({columns}); CREATE TABLE p ({columns}) PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO t (id, v) VALUES (1, 'a')",
        "INSERT INTO p (id, v) VALUES (1, 'b')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    assert_same_trees(replicat)
    query = """SELECT table_name, column_name, collation_name, generation_expression
               FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, ordinal_position"""
    assert replicat.target.sql(query) == replicat.source.sql(query)


def test_hash_and_range_keys_are_kept_between_two_clusters(replicat_between):
    replicat = replicat_between("2025.2", "2025.2")
    replicat.source.sql(
        "CREATE TABLE ranged (a int, b int, PRIMARY KEY (a ASC, b ASC))",
        "CREATE TABLE hashed (a int, b int, PRIMARY KEY ((a, b) HASH))",
    )
    replicat.extract.register(LOADED)
    replicat.configure("DDL INCLUDE ALL").sync()
    keys = """SELECT pg_get_indexdef(oid) FROM pg_class WHERE relname IN ('ranged_pkey', 'hashed_pkey')
              ORDER BY relname"""
    assert replicat.target.sql(keys) == replicat.source.sql(keys)


@pytest.mark.newer_target
def test_a_generated_column_that_was_left_out_for_a_while_gets_its_new_expression(pg_replicat):
    lines = "INITIALLOAD\nTABLE public.t, COLSEXCEPT (secret);"
    start_with(
        pg_replicat, GENERATED.format("n * 2"), "INSERT INTO t VALUES (1, 'x', 1)", extract_lines=lines
    )
    pg_replicat.source.sql(
        "ALTER TABLE t DROP g; ALTER TABLE t ALTER n TYPE bigint;"
        " ALTER TABLE t ADD g int GENERATED ALWAYS AS (n * 3) STORED",
        "INSERT INTO t VALUES (2, 'x', 2)",
    )
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT g FROM t ORDER BY id") == [(3,), (6,)]


@pytest.mark.newer_target
def test_a_premade_generated_column_with_another_expression_is_not_right(pg_replicat):
    source, target = pg_replicat.source, pg_replicat.target
    source.sql(GENERATED.format("n * 2"), "INSERT INTO t VALUES (1, 'x', 1)")
    target.sql(GENERATED.format("n * 3"))
    pg_replicat.extract.register(LOADED)
    assert "has another expression at the source" in pg_replicat.sync(expect=3).stderr
    target.sql("ALTER TABLE t DROP g; ALTER TABLE t ADD g bigint GENERATED ALWAYS AS (n * 2) STORED")
    pg_replicat.sync()
    assert target.sql("SELECT g FROM t") == [(2,)]


def change_expression_before_the_first_load(replicat, premade, changes):
    """The trail has the first expression, but no row is loaded until the source has another."""
    replicat.source.sql(GENERATED.format("n * 2"), "INSERT INTO t VALUES (1, 'x', 1)")
    replicat.target.sql(GENERATED.format(premade))
    replicat.extract.register("INITIALLOAD\nTABLE public.t, COLSEXCEPT (secret);")
    replicat.source.sql(
        f"ALTER TABLE t DROP g; {changes} ALTER TABLE t ADD g int GENERATED ALWAYS AS (n * 3) STORED"
    )


@pytest.mark.newer_target
@pytest.mark.parametrize("changes", ["", "ALTER TABLE t ALTER n TYPE bigint;"], ids=["alone", "with a type"])
def test_a_premade_generated_column_follows_a_change_before_its_first_load(pg_replicat, changes):
    change_expression_before_the_first_load(pg_replicat, "n * 2", changes)
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT g FROM t") == [(3,)]


@pytest.mark.newer_target
def test_an_expression_that_the_source_never_had_is_not_replaced_by_such_a_change(pg_replicat):
    change_expression_before_the_first_load(pg_replicat, "n * 5", "")
    assert "has another expression at the source" in pg_replicat.sync(expect=3).stderr
    assert pg_replicat.target.sql("SELECT g FROM t") == [(5,)]
