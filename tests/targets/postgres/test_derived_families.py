"""Derived copies of tables that have partitions or inheritance children."""

import re

import pytest

from tests.pipeline.test_compare_mapped import found_in
from tests.support.replicat import LOADED
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl
from tests.targets.postgres.test_derived_tables import sync

FAMILY = (
    "CREATE TABLE town (id int PRIMARY KEY, v int); INSERT INTO town VALUES (1, 1)",
    "CREATE TABLE port (PRIMARY KEY (id)) INHERITS (town); INSERT INTO port VALUES (2, 2)",
)
PARTITIONED = (
    "CREATE TABLE town (id int PRIMARY KEY, v int) PARTITION BY LIST (id)",
    "CREATE TABLE port PARTITION OF town FOR VALUES IN (2); CREATE TABLE rest PARTITION OF town DEFAULT",
    "INSERT INTO town VALUES (1, 1), (2, 2)",
)
ALL = "MAP public.*, TARGET public.*{};".format
CHILD = "MAP public.port, TARGET public.port;"
FILTER = ", WHERE (v > 0)"
APART = f"{FILTER}, NOINHERIT"
LACKING = "at the source it also returns the rows of public.port, and its derived copy does not"


def start(replicat, maps, statements=FAMILY):
    replicat.source.sql(*statements)
    replicat.extract.register(LOADED)
    sync(replicat.configure(maps=maps))


@pytest.mark.parametrize(
    "maps",
    [
        "IGNOREDELETES\nMAP public.*, TARGET public.*{};",
        "MAP public.town, TARGET public.town, WHERE (v > 0){};\nMAP public.port, TARGET public.port;",
        "MAP public.*, TARGET plain.*;\nMAP public.*, TARGET public.*, INSERTALLRECORDS{};",
    ],
    ids=["both", "parent", "further"],
)
def test_a_parents_copy_that_lacks_its_childs_rows_is_equal_only_if_the_map_says_so(pg_replicat, maps):
    start(pg_replicat, maps.format(""))
    assert pg_replicat.target.sql("SELECT id FROM town WHERE id > 0") == [(1,)]
    assert found_in(pg_replicat.report("compare", expect=1)) == {"public.town": [LACKING]}
    pg_replicat.configure(maps=maps.format(", NOINHERIT"))
    assert found_in(pg_replicat.report("compare")) == {}


def test_a_family_in_one_table_is_equal_until_a_grandchild_goes_elsewhere(pg_replicat):
    gathering = "MAP public.{0}, TARGET public.places, COLMAP (USEDEFAULTS, o = '{0}'), KEYCOLS (o, id);\n"
    start(pg_replicat, gathering.format("town") + gathering.format("port") + ALL(""))
    assert found_in(pg_replicat.report("compare")) == {}
    pg_replicat.source.sql("CREATE TABLE dock (PRIMARY KEY (id)) INHERITS (port)")
    sync(pg_replicat)
    lacking = [LACKING.replace("port", "dock")]
    assert found_in(pg_replicat.report("compare", expect=1)) == {"public.places": lacking}


@pytest.mark.parametrize("maps", [f"{FILTER};\nMAPEXCLUDE public.port", f"{FILTER}, NOINHERIT"])
def test_a_parent_may_be_copied_without_its_child(pg_replicat, maps):
    start(pg_replicat, f"MAP public.town, TARGET public.town{maps};")
    assert found_in(pg_replicat.report("compare")) == {}


def test_another_copy_that_inherits_from_a_derived_one_is_found(pg_replicat):
    maps = f"MAP public.town, TARGET public.town{FILTER}, NOINHERIT;\n{CHILD}"
    start(pg_replicat, maps)
    pg_replicat.target.sql("ALTER TABLE port INHERIT town")
    extra = ["on the target it also returns the rows of public.port"]
    assert found_in(pg_replicat.report("compare", expect=1)) == {"public.town": extra}


def assert_follows_as_derived(replicat):
    replicat.source.sql("UPDATE town SET v = 0 WHERE id = 2; ALTER TABLE town RENAME id TO n")
    replicat.source.sql("UPDATE town SET v = v * 2")
    sync(replicat)
    assert replicat.target.sql("SELECT n, v FROM town") == [(1, 2)]
    assert found_in(replicat.report("compare")) == {}


@pytest.mark.parametrize("tables", [FAMILY, PARTITIONED], ids=["inherited", "partitioned"])
@pytest.mark.parametrize(
    "maps", [ALL(APART), f"MAP public.town, TARGET public.town{APART};\n{CHILD}"], ids=["all", "named"]
)
def test_a_plain_parent_becomes_a_derived_table(pg_replicat, tables, maps):
    start(pg_replicat, ALL(""), tables)
    sync(pg_replicat.configure(maps=maps))
    assert pg_replicat.target.sql("SELECT id FROM port") == [(2,)]
    assert_follows_as_derived(pg_replicat)


def test_a_partitioned_parent_becomes_a_derived_table_wherever_the_replicat_dies(replicat_between):
    replicat = replicat_between(None, "2024.2")
    start(replicat, ALL(""), PARTITIONED)
    replicat.extract.stop()
    replicat.extract.run("reload", "public.*")
    catch_up_dying_around_each_ddl(replicat.configure(maps=ALL(FILTER)), spares_staging=True)
    replicat.target.double.ddl.cuts_around_each = False
    assert_follows_as_derived(replicat)


def test_a_partitioned_table_of_the_dbas_is_left_for_them_to_rename(pg_replicat):
    replicat = pg_replicat
    replicat.on_both(*PARTITIONED[:2])
    replicat.source.sql(PARTITIONED[2])
    replicat.extract.register(LOADED)
    said = sync(replicat.configure(maps=ALL(FILTER)), expect=3).stderr
    [renaming] = set(re.findall(r'ALTER TABLE \S+ RENAME TO "\w+"', said))
    replicat.target.sql(renaming)
    assert_follows_as_derived(replicat)
