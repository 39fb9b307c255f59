"""The target's inheritance follows the source's, and children share their parents' changes of columns."""

import pytest

from tests.support.replicat import LOADED
from tests.support.structures import schema_dump
from tests.support.trees import TWIN, assert_same_trees, start_with

FAMILY = (
    "CREATE TABLE town (id int PRIMARY KEY, a bool, b text, c text)",
    "INSERT INTO town VALUES (1, true, 'b', 'c')",
)
CHILD = "CREATE TABLE port (depth int, PRIMARY KEY (id)) INHERITS (town)"
OWN_COLUMNS = (
    "SELECT attname FROM pg_attribute WHERE attrelid = 'port'::regclass AND attnum > 0 AND attislocal"
)


@pytest.mark.parametrize("release", [None, "2024.2", "2025.2"])
def test_inheritance_is_followed_where_the_target_has_it(replicat_between, release):
    replicat = replicat_between(None, release)
    source = replicat.source
    source.sql(
        "CREATE TABLE town (id int PRIMARY KEY, a text); CREATE TABLE port (depth int)",
        "ALTER TABLE port REPLICA IDENTITY FULL",
        "CREATE TABLE capital (seat text, PRIMARY KEY (id)) INHERITS (town)",
        "CREATE TABLE both_ (PRIMARY KEY (id)) INHERITS (capital, port)",
        "CREATE TABLE loner (a text, id int PRIMARY KEY)",
        *(f"INSERT INTO {t} (id) VALUES ({n})" for n, t in enumerate(("town", "capital", "both_", "loner"))),
    )
    replicat.extract.register(LOADED)
    if release == "2024.2":
        assert "a query of public.town does not find its rows" in replicat.sync(expect=3).stderr
        replicat.assert_equal("both_", "loner")
        return
    replicat.sync()
    assert_same_trees(replicat)
    for statements in (
        "ALTER TABLE loner INHERIT town; ALTER TABLE capital RENAME seat TO house;"
        " ALTER TABLE port RENAME depth TO fathoms; UPDATE both_ SET a = 'b'",
        "ALTER TABLE capital NO INHERIT town; ALTER TABLE town RENAME a TO z;"
        " ALTER TABLE town RENAME TO city; UPDATE city SET z = 'z'; ALTER TABLE port RENAME TO harbour",
    ):
        source.sql(statements)
        replicat.sync()
        assert_same_trees(replicat)
    source.sql("DROP TABLE city CASCADE")
    replicat.configure("ALLOW DROPTABLE").sync()
    assert_same_trees(replicat)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE town RENAME b TO x; ALTER TABLE town RENAME c TO b; ALTER TABLE town RENAME x TO c",
        "ALTER TABLE town DROP b; ALTER TABLE town ADD b text DEFAULT 'new'",
        "ALTER TABLE town DROP c",
    ],
)
def test_a_new_child_shares_the_changes_that_its_held_parent_awaits(pg_replicat, change):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    start_with(replicat, *FAMILY)
    target.sql("INSERT INTO town VALUES (9, false)")
    source.sql(change, "ALTER TABLE town ALTER a TYPE date USING '2020-01-02'")
    source.sql(CHILD, "INSERT INTO port (id, a, b) VALUES (2, '2021-03-04', 'port')")
    assert "did not write" in replicat.sync(expect=3).stderr
    assert target.value("DELETE FROM town WHERE id = 9 RETURNING a") is False
    replicat.sync()
    assert_same_trees(replicat)
    assert target.sql(OWN_COLUMNS) == [("depth",)]


def test_an_empty_child_is_created_under_a_parent_that_awaits_its_first_load(pg_replicat):
    source = pg_replicat.source
    source.sql(*FAMILY, CHILD)
    pg_replicat.extract.register()
    pg_replicat.configure(TWIN).sync(expect=3)
    source.sql("ALTER TABLE town RENAME b TO d; ALTER TABLE town ALTER a TYPE text")
    pg_replicat.sync()
    assert_same_trees(pg_replicat)
    assert pg_replicat.target.sql(OWN_COLUMNS) == [("depth",)]


@pytest.mark.newer_target
def test_a_new_child_gets_a_generated_column_from_its_parent(pg_replicat):
    start_with(pg_replicat, *FAMILY)
    add = "ALTER TABLE town ADD g int GENERATED ALWAYS AS (id * {}) STORED".format
    pg_replicat.source.sql(CHILD, add(2), "INSERT INTO port (id) VALUES (2)")
    pg_replicat.sync()
    assert pg_replicat.target.sql(OWN_COLUMNS) == [("depth",)]
    pg_replicat.source.sql(f"ALTER TABLE town DROP g; {add(3)}")
    pg_replicat.sync()
    assert_same_trees(pg_replicat)


@pytest.mark.newer_target
def test_a_twins_parent_has_another_key_than_its_child(pg_replicat):
    start_with(pg_replicat, *FAMILY, CHILD.replace("port", "village"), lines=TWIN)
    pg_replicat.source.sql(
        "ALTER TABLE town ALTER b SET NOT NULL; CREATE UNIQUE INDEX by_b ON town (b, id)",
        "ALTER TABLE town REPLICA IDENTITY USING INDEX by_b; ALTER TABLE town DROP CONSTRAINT town_pkey",
    )
    pg_replicat.sync()
    assert schema_dump(pg_replicat.target) == schema_dump(pg_replicat.source)


def test_a_new_grandchild_leaves_a_change_of_type_to_the_load(pg_replicat):
    start_with(pg_replicat, *FAMILY)
    pg_replicat.source.sql(
        "ALTER TABLE town ALTER a TYPE date USING '2020-01-02'",
        f"{CHILD}; INSERT INTO port (id) VALUES (2)",
        "CREATE TABLE dock (PRIMARY KEY (id)) INHERITS (port)",
    )
    pg_replicat.sync()
    assert_same_trees(pg_replicat)
    assert pg_replicat.target.sql(OWN_COLUMNS) == [("depth",)]
