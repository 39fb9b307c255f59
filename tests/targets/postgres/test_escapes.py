"""What a Replicat's file leaves out of a table does not come through a wildcard under another name."""

import pytest

from tests.support.replicat import LOADED

TABLES = "CREATE TABLE k (id int PRIMARY KEY); CREATE TABLE o (id int PRIMARY KEY, card text)"
ROW, RENAME = "INSERT INTO o VALUES (1, 'secret')", "ALTER TABLE o RENAME TO z"
REST = "\nMAP public.*, TARGET public.*;"
HIDING = "MAP public.{}, TARGET public.*, COLMAP (USEDEFAULTS, card = 'x');"
STATEMENTS = ["MAPEXCLUDE public.{};", HIDING, "MAP public.{}, TARGET public.*, WHERE (id > 1);"]


def everything(replicat):
    names = replicat.target.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return str([replicat.target.sql(f"TABLE {name}") for [name] in names])


def start(replicat, maps, *statements):
    replicat.source.sql(*statements)
    replicat.extract.register(LOADED)
    replicat.configure(maps=maps + REST).sync()


def stops_until(replicat, name, maps):
    for _ in range(2):
        assert f"public.{name} would escape the MAP" in replicat.sync(expect=3).output
    replicat.configure(maps=maps + REST).sync(expect=(0, 3))
    replicat.sync()
    assert "secret" not in everything(replicat)


@pytest.mark.parametrize("statement", STATEMENTS)
def test_after_a_rename(pg_replicat, statement):
    start(pg_replicat, statement.format("o"), TABLES, ROW)
    pg_replicat.source.sql(RENAME)
    stops_until(pg_replicat, "z", statement.format("z"))


@pytest.mark.parametrize("where", ["in another schema", "while unregistered"])
def test_after_a_rename_that_the_trail_lacks(pg_replicat, where):
    replicat, source = pg_replicat, pg_replicat.source
    start(replicat, "MAPEXCLUDE public.o;", TABLES, ROW)
    if where == "in another schema":
        source.sql("CREATE SCHEMA w; ALTER TABLE o SET SCHEMA w")
        replicat.sync()
        source.sql("ALTER TABLE w.o RENAME TO z; ALTER TABLE w.z SET SCHEMA public")
    else:
        replicat.extract.run("unregister", "--yes")
        source.sql(RENAME)
        replicat.extract.run("register")
    stops_until(replicat, "z", "MAPEXCLUDE public.o;\nMAPEXCLUDE public.z;")


@pytest.mark.parametrize("statement", STATEMENTS[:2])
def test_under_its_earlier_name_at_a_new_replicat(pg_replicat, statement):
    pg_replicat.source.sql(TABLES, ROW)
    pg_replicat.extract.register(LOADED).catch_up()
    pg_replicat.source.sql(RENAME)
    pg_replicat.configure(maps=statement.format("z") + REST)
    stops_until(pg_replicat, "o", f"MAPEXCLUDE public.o;\n{statement.format('z')}")


def test_after_a_partition_is_detached(pg_replicat):
    partitioned = f"{TABLES} PARTITION BY LIST (id); CREATE TABLE o1 PARTITION OF o DEFAULT"
    start(pg_replicat, HIDING.format("o"), partitioned, ROW)
    pg_replicat.source.sql("ALTER TABLE o DETACH PARTITION o1")
    stops_until(pg_replicat, "o1", HIDING.format("o*"))
    assert pg_replicat.target.sql("TABLE o1") == [(1, "x")]


def test_a_map_that_only_adds_a_column_holds_up_no_rename(pg_replicat):
    start(pg_replicat, "MAP public.o*, TARGET public.*, COLMAP (USEDEFAULTS, site = 'eu');", TABLES, ROW)
    pg_replicat.source.sql(RENAME)
    pg_replicat.sync(expect=(0, 3))
    pg_replicat.sync()
    pg_replicat.assert_equal("z")


def test_a_finished_swap_does_not_stop_a_new_replicat(pg_replicat):
    pg_replicat.source.sql(TABLES, ROW)
    pg_replicat.extract.register(LOADED).catch_up()
    pg_replicat.source.sql("ALTER TABLE o RENAME TO o_old; CREATE TABLE o (LIKE o_old INCLUDING ALL)", ROW)
    pg_replicat.configure(maps=f"MAPEXCLUDE public.*_old;{REST}").sync(expect=(0, 3))
    pg_replicat.sync()
    pg_replicat.assert_equal("o")


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("is_in_trail", [True, False])
def test_under_its_earlier_name_after_an_edit(pg_replicat, statement, is_in_trail):
    replicat, source = pg_replicat, pg_replicat.source
    start(replicat, statement.format("o*"), "CREATE TABLE first (id int PRIMARY KEY)")
    source.sql(TABLES, ROW)
    replicat.extract.catch_up()
    source.sql(RENAME)
    if is_in_trail:
        replicat.extract.catch_up()
    replicat.configure(maps=statement.format("z") + REST)
    for _ in range(2):
        assert "table public.o " in replicat.catch_up(expect=3).output
    replicat.configure(maps=f"MAPEXCLUDE public.o;\n{statement.format('z')}{REST}").sync(expect=(0, 3))
    replicat.sync()
    assert "secret" not in everything(replicat)


def test_an_old_exclusion_does_not_stop_a_backlog_that_ends_in_it(pg_replicat):
    start(pg_replicat, "MAPEXCLUDE public.z;", "CREATE TABLE first (id int PRIMARY KEY)")
    pg_replicat.source.sql(TABLES, ROW)
    pg_replicat.extract.catch_up()
    pg_replicat.source.sql(RENAME)
    pg_replicat.configure(maps=f"MAPEXCLUDE public.z;\nMAPEXCLUDE public.other;{REST}").sync()
    pg_replicat.assert_equal("k")


def test_after_a_stay_in_an_unmapped_schema_that_outlasts_a_trail_file(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(TABLES, ROW, "CREATE SCHEMA w; CREATE TABLE w.filler (id int PRIMARY KEY, body text)")
    replicat.extract.register(f"{LOADED}\nTABLE w.*;", trail_options=", MEGABYTES 1")
    replicat.configure(maps="MAPEXCLUDE public.o;" + REST).sync()
    source.sql("ALTER TABLE o SET SCHEMA w")
    replicat.sync()
    files = len(replicat.extract.files())
    noise = "SELECT string_agg(md5(n || '-' || m), '') FROM generate_series(1, 40) m"
    source.sql(
        f"INSERT INTO w.filler SELECT n, ({noise}) FROM generate_series(1, 2500) n", "TRUNCATE w.filler"
    )
    replicat.sync()
    assert len(replicat.extract.files()) > files
    source.sql("ALTER TABLE w.o RENAME TO z; ALTER TABLE w.z SET SCHEMA public")
    stops_until(replicat, "z", "MAPEXCLUDE public.o;\nMAPEXCLUDE public.z;")


@pytest.mark.parametrize(
    "tables",
    [
        f"{TABLES} PARTITION BY LIST (id); CREATE TABLE o1 PARTITION OF o DEFAULT",
        f"{TABLES}; CREATE TABLE o1 (PRIMARY KEY (id)) INHERITS (o)",
        f"{TABLES}; CREATE TABLE o1 (LIKE o INCLUDING ALL); CREATE SCHEMA w;"
        "CREATE TABLE w.mid (PRIMARY KEY (id)) INHERITS (o); ALTER TABLE o1 INHERIT w.mid",
    ],
)
def test_through_a_partition_or_a_child(pg_replicat, tables):
    pg_replicat.source.sql(tables, "INSERT INTO o1 VALUES (1, 'secret')")
    pg_replicat.extract.register(f"{LOADED}\nTABLE *.*;")
    pg_replicat.configure(maps="MAPEXCLUDE public.o;" + REST)
    stops_until(pg_replicat, "o1", "MAPEXCLUDE public.o*;")
    pg_replicat.configure(maps="MAPEXCLUDE public.o;\nMAP public.o?, TARGET public.*;" + REST)
    pg_replicat.sync(expect=(0, 3))
    pg_replicat.sync()
    pg_replicat.assert_equal("o1")


@pytest.mark.parametrize("statement", STATEMENTS[1:])
def test_through_a_child_of_a_table_with_rules(pg_replicat, statement):
    start(pg_replicat, statement.format("o"), TABLES)
    pg_replicat.source.sql(
        "CREATE TABLE o1 (PRIMARY KEY (id)) INHERITS (o); INSERT INTO o1 VALUES (1, 'secret')"
    )
    stops_until(pg_replicat, "o1", statement.format("o*"))


@pytest.mark.parametrize("value", ["'x'", "@IF (id > 0, 'x', 'y')"])
def test_a_map_that_is_given_a_columns_new_name_early_waits_for_the_rename(pg_replicat, value):
    replicat, source, hiding = pg_replicat, pg_replicat.source, HIDING.format("o").replace("'x'", value)
    start(replicat, hiding, TABLES)
    source.sql(ROW)
    replicat.extract.run("reload", "public.o")
    replicat.extract.catch_up()
    source.sql("ALTER TABLE o RENAME card TO pan")
    replicat.configure(maps=hiding.replace("card", "pan") + REST)
    for _ in range(2):
        assert "lets card through" in replicat.catch_up(expect=3).output
    assert "secret" not in everything(replicat)
    replicat.sync(expect=(0, 3))
    replicat.sync()
    assert replicat.target.sql("SELECT id, pan FROM o") == [(1, "x")]
    assert "secret" not in everything(replicat)


@pytest.mark.parametrize("statement", STATEMENTS[:2])
def test_after_an_edit_that_keeps_the_pattern(pg_replicat, statement):
    adding = "MAP public.z*, TARGET public.*, COLMAP (USEDEFAULTS, site = 'eu');"
    start(pg_replicat, adding, "CREATE TABLE first (id int PRIMARY KEY)")
    for change in (f"{TABLES}; {ROW}", RENAME):
        pg_replicat.source.sql(change)
        pg_replicat.extract.catch_up()
    pg_replicat.configure(maps=statement.format("z*") + REST)
    stops_until(pg_replicat, "o", statement.format("o") + statement.format("z*"))


@pytest.mark.parametrize("statement", STATEMENTS[:2])
@pytest.mark.parametrize(
    "changes",
    [
        "CREATE TABLE p2 PARTITION OF o DEFAULT; {}; ALTER TABLE o DETACH PARTITION p2",
        "CREATE TABLE p2 PARTITION OF o DEFAULT; {}; ALTER TABLE o DETACH PARTITION p2;"
        "ALTER TABLE p2 ADD n int",
        "CREATE TABLE p2 (LIKE o INCLUDING ALL); INSERT INTO p2 VALUES (1, 'secret')",
        "CREATE TABLE p2 PARTITION OF o DEFAULT; {}; ALTER TABLE o DETACH PARTITION p2;"
        "CREATE TABLE pa (LIKE o) PARTITION BY LIST (id); ALTER TABLE pa ATTACH PARTITION p2 DEFAULT",
    ],
)
def test_through_a_table_that_was_or_is_to_be_a_partition(pg_replicat, statement, changes):
    tables = f"{TABLES} PARTITION BY LIST (id); CREATE TABLE o1 PARTITION OF o FOR VALUES IN (0)"
    start(pg_replicat, statement.format("o*"), tables)
    pg_replicat.source.sql(changes.format(ROW))
    # The target may have the new parent by then, which is unfit to be a derived table.
    own_target = statement.format("p?").replace("TARGET public.*", "TARGET public.hidden_*")
    stops_until(pg_replicat, "p2", statement.format("o*") + own_target)


PARTITIONED = f"{TABLES} PARTITION BY LIST (id); CREATE TABLE o1 PARTITION OF o FOR VALUES IN (0)"


@pytest.mark.parametrize(
    ("edit", "change"),
    [
        ("o*", f"CREATE TABLE p2 PARTITION OF o DEFAULT; {ROW}; ALTER TABLE o DETACH PARTITION p2"),
        ("z*", "INSERT INTO o VALUES (0, 'secret')"),
    ],
)
def test_through_a_wildcard_with_rules_of_its_own(pg_replicat, edit, change):
    maps = "MAPEXCLUDE public.{};\nMAP public.*, TARGET public.*, COLMAP (USEDEFAULTS, site = 'eu');"
    pg_replicat.source.sql(PARTITIONED)
    pg_replicat.extract.register(LOADED)
    pg_replicat.configure(maps=maps.format("o*")).sync()
    pg_replicat.source.sql(change)
    assert "YBX-7003" in pg_replicat.configure(maps=maps.format(edit)).sync(expect=3).output
    assert "secret" not in everything(pg_replicat)


def test_another_schemas_partitions_are_not_taken_for_excluded_ones(pg_replicat):
    pg_replicat.source.sql(PARTITIONED, f"CREATE SCHEMA w; SET search_path = w; {PARTITIONED}; RESET ALL")
    pg_replicat.extract.register(f"{LOADED}\nTABLE w.*;")
    pg_replicat.configure(maps=f"MAPEXCLUDE w.*;{REST}").sync()
    pg_replicat.assert_equal("o")


@pytest.mark.parametrize(
    ("at_extract", "at_replicat"), [("", "IGNOREDELETES"), ("", "INSERTALLRECORDS"), ("IGNOREDELETES", "")]
)
def test_into_a_copy_that_keeps_rows_after_an_edit(pg_replicat, at_extract, at_replicat):
    replicat, maps = pg_replicat, f"{at_replicat}\nMAPEXCLUDE public.{{}};{REST}"
    replicat.source.sql(TABLES)
    replicat.extract.register(f"{at_extract}\n{LOADED}")
    replicat.configure(maps=maps.format("o")).sync()
    replicat.source.sql(ROW, RENAME)
    replicat.configure(maps=maps.format("z"))
    stops_until(replicat, "o", f"{at_replicat}\nMAPEXCLUDE public.o;\nMAPEXCLUDE public.z;")


@pytest.mark.parametrize("statement", STATEMENTS[:2])
@pytest.mark.parametrize(
    ("table", "first", "then"),
    [
        ("z", RENAME, "CREATE TABLE z1 PARTITION OF z DEFAULT; INSERT INTO z VALUES (1, 'secret')"),
        ("z1", "SELECT", f"CREATE TABLE z1 PARTITION OF o DEFAULT; {ROW}; ALTER TABLE o DETACH PARTITION z1"),
    ],
)
def test_from_a_parent_that_has_no_partition(pg_replicat, statement, table, first, then):
    start(pg_replicat, statement.format("o*"), f"{TABLES} PARTITION BY LIST (id)")
    pg_replicat.source.sql(first)
    pg_replicat.extract.catch_up()
    pg_replicat.source.sql(then)
    stops_until(pg_replicat, table, statement.format("o*") + statement.format("z*"))


def test_check_says_that_a_derived_child_does_not_inherit(pg_replicat):
    start(pg_replicat, "IGNOREDELETES", TABLES, "CREATE TABLE c (PRIMARY KEY (id)) INHERITS (o)")
    assert "public.c is a derived copy, so it does not inherit" in pg_replicat.run("check").output


def test_a_table_with_other_types_is_no_partition(pg_replicat):
    start(
        pg_replicat, "MAPEXCLUDE public.o*;", PARTITIONED, "CREATE TABLE t (id int PRIMARY KEY, card bytea)"
    )
    pg_replicat.assert_equal("t")
