"""A composite type's attributes come and go without harm to what the DBA has written in a copy."""

import pytest

from tests.support.replicat import LOADED, Replicat
from tests.targets.postgres.test_merge_safety import KEYLESS
from tests.targets.postgres.test_row_checksums import assert_a_truncate_empties_only, change_type

PAIR = "CREATE TYPE pair AS (x int, y int)"
TABLE = "CREATE TABLE {0} (id int PRIMARY KEY, p pair); INSERT INTO {0} VALUES (1, '(1,2)')".format
DROP = "ALTER TYPE pair DROP ATTRIBUTE y"
ALL = "MAP public.*, TARGET public.*;"
SHARED = "MAP public.t, TARGET public.t, COLMAP (USEDEFAULTS, origin = 'eu'), KEYCOLS (origin, id);"


def start(replicat, *tables, lines="DDL INCLUDE ALL", maps=ALL):
    replicat.source.sql(PAIR, *map(TABLE, tables))
    replicat.extract.register(LOADED)
    replicat.configure(lines, maps).sync()


def pairs(server, table="t"):
    return [text for [text] in server.sql(f"SELECT p::text FROM {table} ORDER BY id")]


@pytest.mark.parametrize(
    ("maps", "own"),
    [
        (ALL, "INSERT INTO t VALUES (9, '(8,9)')"),
        (ALL, "UPDATE t SET id = 9, p = '(8,9)'"),
        (SHARED, "INSERT INTO t (id, p, origin) VALUES (9, '(8,9)', 'own')"),
    ],
    ids=["added", "replaced", "beside a scope"],
)
@pytest.mark.parametrize("lines", ["", "DDL INCLUDE ALL"])
def test_an_attribute_is_not_dropped_from_the_dbas_rows_unless_allowed(pg_replicat, lines, maps, own):
    replicat = pg_replicat
    start(replicat, "t", lines=lines, maps=maps)
    replicat.target.sql(own)
    replicat.source.sql(DROP)
    said = replicat.sync(expect=3).stderr
    assert pairs(replicat.target)[-1] == "(8,9)"
    assert "public.t may have rows that the Replicat did not write" in said
    replicat.configure(f"{lines}\nALLOW REPLACEROWS", maps).sync()
    assert pairs(replicat.target)[0] == "(1)"


@pytest.mark.parametrize("release", [None, "2024.2"])
def test_an_attribute_is_dropped_once_the_dbas_rows_are_moved(replicat_between, release):
    replicat = replicat_between(None, release)
    start(replicat, "t", maps=f"{ALL}\nMAP public.*, TARGET log.*, INSERTALLRECORDS;")
    replicat.target.sql("INSERT INTO t VALUES (9, '(8,9)')")
    replicat.source.sql(DROP)
    replicat.sync(expect=3)
    assert replicat.target.value("DELETE FROM t WHERE id = 9 RETURNING p::text") == "(8,9)"
    replicat.sync()
    assert pairs(replicat.target) == ["(1)"]


def test_an_unmapped_table_is_the_dbas_unless_another_replicat_writes_it(pg_replicat):
    replicat = pg_replicat
    start(replicat, "t", "other", "own", maps="MAP public.t, TARGET public.t;")
    other = Replicat(replicat.extract, replicat.target, "REP2")
    other.configure(maps="MAP public.other, TARGET public.other;").catch_up()
    replicat.target.sql(TABLE("own"))
    replicat.source.sql(DROP)
    assert "public.own has rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    replicat.target.sql("DROP TABLE own; INSERT INTO other VALUES (9, '(8,9)')")
    assert "public.other may have rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert replicat.target.value("DELETE FROM other WHERE id = 9 RETURNING p::text") == "(8,9)"
    replicat.sync()
    assert pairs(replicat.target, "other") == ["(1)"]


HOLDERS = {
    "pair": "'({},2)'",
    "pairs": "ARRAY['({},2)'::pair, NULL]",
    "nest": "ROW('a,)', ARRAY['({},2)'::pair])",
    "span": "span('({},2)', '(9,2)')",
}


@pytest.mark.parametrize(
    ("change", "dropped"),
    [
        ("ADD ATTRIBUTE z int", ()),
        ("DROP ATTRIBUTE y", (2,)),
        ("DROP ATTRIBUTE y, ADD ATTRIBUTE y text", (2,)),
    ],
)
def test_an_edit_after_a_crash_in_alter_type_does_not_pass_for_ours(pg_replicat, change, dropped):
    replicat, tables = pg_replicat, [f"{kind}_{whose}" for kind in HOLDERS for whose in ("ours", "theirs")]
    replicat.source.sql(
        f"{PAIR}; CREATE DOMAIN pairs AS pair[]; CREATE TYPE nest AS (a text, b pairs)",
        "CREATE TYPE span AS RANGE (subtype = pair)",
    )
    for table in tables:
        kind = table.partition("_")[0]
        replicat.source.sql(KEYLESS.replace("text", kind).format(table))
        replicat.source.sql(f"INSERT INTO {table} VALUES (1, {HOLDERS[kind].format(1)}), (2, NULL)")
    replicat.extract.register(LOADED)
    replicat.sync()
    change_type(replicat, "public.pair", f"ALTER TYPE pair {change}", dropped=dropped, dies=True)
    for kind in HOLDERS:
        replicat.target.sql(f"UPDATE {kind}_theirs SET v = replace(v::text, '(1', '(7')::{kind}")
    assert_a_truncate_empties_only(replicat, [f"{kind}_ours" for kind in HOLDERS], tables)


@pytest.mark.parametrize(
    ("statement", "dropped", "edited"),
    [("ALTER TYPE pair ADD ATTRIBUTE z int", (), "z"), ("SELECT", (2,), "y")],
)
def test_nor_does_an_edit_of_the_attribute_that_comes_or_is_yet_to_go(
    pg_replicat, statement, dropped, edited
):
    replicat, tables = pg_replicat, ["ours", "theirs"]
    replicat.source.sql(PAIR, *(KEYLESS.replace("text", "pair").format(table) for table in tables))
    replicat.source.sql(*(f"INSERT INTO {table} VALUES (1, '(1,2)')" for table in tables))
    replicat.extract.register(LOADED)
    replicat.sync()
    change_type(replicat, "public.pair", statement, dropped=dropped, dies=True)
    replicat.target.sql(f"UPDATE theirs SET v.{edited} = 7")
    assert_a_truncate_empties_only(replicat, ["ours"], tables)


@pytest.mark.newer_target
def test_nor_does_an_edit_inside_a_multirange(pg_replicat):
    replicat, tables = pg_replicat, ["ours", "theirs"]
    replicat.source.sql(PAIR, "CREATE TYPE span AS RANGE (subtype = pair, multirange_type_name = spans)")
    for table in tables:
        replicat.source.sql(KEYLESS.replace("text", "spans").format(table))
        replicat.source.sql(f"INSERT INTO {table} VALUES (1, spans(span('(1,2)', '(9,2)')))")
    replicat.extract.register(LOADED)
    replicat.sync()
    change_type(replicat, "public.pair", DROP, dropped=(2,), dies=True)
    replicat.target.sql("UPDATE theirs SET v = spans(span('(7)', '(9)'))")
    assert_a_truncate_empties_only(replicat, ["ours"], tables)


@pytest.mark.parametrize("lines", ["", "DDL INCLUDE ALL"])
def test_an_attribute_is_not_dropped_from_the_dbas_materialized_view(pg_replicat, lines):
    replicat = pg_replicat
    start(replicat, "t", lines=lines)
    replicat.target.sql("CREATE MATERIALIZED VIEW m AS TABLE t")
    replicat.source.sql(DROP)
    assert "public.m has rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert pairs(replicat.target, "m") == ["(1,2)"]
    replicat.target.sql("REFRESH MATERIALIZED VIEW m WITH NO DATA")
    replicat.sync()
    assert pairs(replicat.target) == ["(1)"]


@pytest.mark.parametrize("lines", ["", "DDL INCLUDE ALL"])
def test_the_sources_materialized_view_loses_an_attribute_as_it_does_there(pg_replicat, lines):
    replicat, view = pg_replicat, "CREATE MATERIALIZED VIEW m AS TABLE t"
    start(replicat, "t", lines=lines)
    replicat.source.sql(view)
    replicat.sync()
    replicat.target.sql("REFRESH MATERIALIZED VIEW m" if lines else view)
    replicat.source.sql(DROP)
    replicat.sync()
    assert pairs(replicat.target, "m") == ["(1)"]


@pytest.mark.parametrize(("whose", "row"), [("source", "(1)"), ("target", '(1,"(1,2)")')])
def test_a_dropped_column_stays_only_for_the_dbas_materialized_view_of_whole_rows(pg_replicat, whose, row):
    replicat = pg_replicat
    start(replicat, "t", lines="DDL INCLUDE ALL\nALLOW DROPCOLUMN")
    getattr(replicat, whose).sql("CREATE MATERIALIZED VIEW m AS SELECT id, t AS p FROM t")
    replicat.sync()
    replicat.target.sql("REFRESH MATERIALIZED VIEW m")
    replicat.source.sql("ALTER TABLE t DROP p", "INSERT INTO t VALUES (2)")
    replicat.sync(expect=0 if whose == "source" else 3)
    assert pairs(replicat.target, "m") == [row]


GENERATED = "ALTER TABLE t ADD g int GENERATED ALWAYS AS ((p).y) STORED"
VIEW = "CREATE VIEW v AS SELECT (p).y FROM t"
TYPED = "CREATE TABLE typed OF pair (PRIMARY KEY (x))"


def newer(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.newer_target)


@pytest.mark.parametrize(
    ("shared", "own", "shown", "removal"),
    [
        newer("SELECT", GENERATED, "column g of table public.t", "ALTER TABLE t DROP g", id="generated"),
        pytest.param("SELECT", "CREATE INDEX i ON t (((p).y))", "index public.i", "DROP INDEX i", id="index"),
        pytest.param(
            "SELECT",
            "CREATE TABLE own (q pair, n int, CONSTRAINT c CHECK (n > 0 AND (q).y IS NULL))",
            "constraint c on table public.own",
            "ALTER TABLE own DROP CONSTRAINT c",
            id="check",
        ),
        pytest.param(
            "ALTER TABLE t ADD CONSTRAINT c CHECK ((p).y > 0)",
            "ALTER TABLE t DROP CONSTRAINT IF EXISTS c, ADD CONSTRAINT c CHECK ((p).y > 0 AND id > 0)",
            "constraint c on table public.t",
            "ALTER TABLE t DROP CONSTRAINT c",
            id="under the source's name",
        ),
        pytest.param(
            VIEW, f"{VIEW}; CREATE VIEW w AS TABLE v", "view public.w", "DROP VIEW w", id="on the source's"
        ),
        pytest.param(
            "SELECT",
            f"{TYPED}; CREATE VIEW v AS SELECT y FROM typed",
            "view public.v",
            "DROP VIEW v",
            id="on a typed table",
        ),
        pytest.param(
            "SELECT",
            f"{TYPED}; CREATE TABLE heir () INHERITS (typed); INSERT INTO heir VALUES (1, 2)",
            "column y of table public.heir",
            "DROP TABLE heir",
            id="a typed table's child",
        ),
    ],
)
def test_an_attribute_is_not_dropped_while_an_object_of_the_dbas_needs_it(
    pg_replicat, shared, own, shown, removal
):
    replicat = pg_replicat
    replicat.source.sql(PAIR, TABLE("t"), shared)
    replicat.extract.register(LOADED)
    replicat.configure().sync()
    replicat.target.sql(own)
    replicat.source.sql(f"{DROP} CASCADE", "INSERT INTO t VALUES (2, '(3)')")
    assert f"{shown} uses the attribute" in replicat.sync(expect=3).stderr
    replicat.target.sql(removal)
    replicat.sync()
    assert pairs(replicat.target) == ["(1)", "(3)"]


USERS = (
    "CREATE INDEX i ON t (((p).y)); CREATE UNIQUE INDEX u ON t (id, ((p).y));"
    "ALTER TABLE t ADD CONSTRAINT c CHECK ((p).y > 0), ADD CONSTRAINT e EXCLUDE (((p).y) WITH =);"
    f"{VIEW}; CREATE VIEW w AS TABLE v"
)


@pytest.mark.parametrize("lines", ["", "DDL INCLUDE ALL"])
@pytest.mark.parametrize(
    ("shared", "users"),
    [
        pytest.param("SELECT", USERS, id="direct"),
        newer(f"{GENERATED} NOT NULL", "CREATE INDEX i ON t (g)", id="generated"),
        pytest.param(TYPED, "CREATE INDEX i ON typed (y)", id="typed"),
    ],
)
def test_the_sources_objects_go_with_an_attribute(pg_replicat, lines, shared, users):
    replicat = pg_replicat
    replicat.source.sql(PAIR, TABLE("t"), shared, users)
    replicat.extract.register(LOADED)
    replicat.configure(lines).sync()
    replicat.target.sql("SELECT" if lines else users)
    assert replicat.target.value("SELECT to_regclass('i')::text") == "i"
    replicat.source.sql(f"{DROP} CASCADE", "INSERT INTO t VALUES (2, '(3)')")
    replicat.sync()
    assert pairs(replicat.target) == ["(1)", "(3)"]
    assert replicat.target.value("SELECT to_regclass('i')::text") is None


def test_an_attribute_gets_no_type_that_changes_the_dbas_values(pg_replicat):
    replicat = pg_replicat
    replicat.source.sql("CREATE TYPE pair AS (x int, y numeric)", TYPED)
    replicat.extract.register(LOADED)
    replicat.configure("DDL INCLUDE ALL").sync()
    replicat.target.sql("CREATE TABLE own OF pair; INSERT INTO own VALUES (1, 2.5), (2, 7)")
    replicat.source.sql("ALTER TYPE pair ALTER ATTRIBUTE y TYPE int CASCADE")
    assert "public.own has rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert replicat.target.value("DELETE FROM own WHERE x = 1 RETURNING y::text") == "2.5"
    replicat.sync()
    assert replicat.target.value("SELECT pg_typeof(y)::text FROM own") == "integer"


@pytest.mark.parametrize("columns", ["", "y numeric"])
def test_an_attribute_gets_no_type_that_changes_values_in_a_typed_tables_descendant(pg_replicat, columns):
    replicat = pg_replicat
    replicat.source.sql("CREATE TYPE pair AS (x int, y numeric)", TYPED)
    replicat.extract.register(LOADED)
    replicat.configure("DDL INCLUDE ALL").sync()
    replicat.target.sql(
        "CREATE TABLE own OF pair; CREATE TABLE child () INHERITS (own)",
        f"CREATE TABLE heir ({columns}) INHERITS (child); INSERT INTO heir VALUES (1, 2.5), (2, 7)",
    )
    replicat.source.sql("ALTER TYPE pair ALTER ATTRIBUTE y TYPE int CASCADE")
    assert "public.heir has rows that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert replicat.target.value("DELETE FROM heir WHERE x = 1 RETURNING y::text") == "2.5"
    replicat.sync()
    assert replicat.target.value("SELECT pg_typeof(y)::text FROM heir") == "integer"


def test_an_attribute_is_dropped_if_a_descendant_keeps_the_column_as_its_own(pg_replicat):
    replicat = pg_replicat
    replicat.source.sql("CREATE TYPE pair AS (x int, y numeric)")
    replicat.extract.register(LOADED)
    replicat.configure("DDL INCLUDE ALL\nALLOW DROPCOLUMN").sync()
    replicat.target.sql(
        "CREATE TABLE own OF pair; CREATE TABLE heir (y numeric) INHERITS (own)",
        "INSERT INTO heir VALUES (1, 2.5)",
    )
    replicat.source.sql("ALTER TYPE pair DROP ATTRIBUTE y")
    replicat.sync()
    assert replicat.columns("own") == "x integer"
    assert replicat.target.value("SELECT y::text FROM heir") == "2.5"
