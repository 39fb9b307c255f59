"""Following the source's structure destroys nothing that the Replicat did not write."""

import pytest

from tests.support.extract import Extract
from tests.support.replicat import LOADED, Replicat
from tests.support.servers import login_role

TWIN = "DDL INCLUDE ALL\nALLOW DROPCOLUMN, DROPTABLE"


def contents(server, *tables):
    def rows(table):
        exists = server.value(f"SELECT to_regclass('{table}')")
        return exists and server.value(f"SELECT string_agg(t::text, ' ') FROM {table} t")

    return {table: rows(table) for table in tables}


def test_rows_that_no_trail_brought_outlast_the_sources_drops(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE EXTENSION citext",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1, 'theirs')",
        *(f"CREATE UNLOGGED TABLE {name} (id int, v numeric)" for name in ("gone", "cut", "cast_", "empty")),
    )
    replicat.extract.register(LOADED)
    replicat.configure(TWIN).sync()
    target.sql(
        "CREATE TABLE own PARTITION OF p FOR VALUES IN (2); INSERT INTO own VALUES (2, 'mine')",
        "CREATE TABLE settings AS SELECT 1; ALTER EXTENSION citext ADD TABLE settings",
        *(f"INSERT INTO {name} VALUES (1, 1.5)" for name in ("gone", "cut", "cast_")),
    )
    before = contents(target, "own", "gone", "cut", "cast_", "settings")
    source.sql(
        "DROP TABLE p, gone, empty; DROP EXTENSION citext",
        "ALTER TABLE cut DROP v; ALTER TABLE cast_ ALTER v TYPE int",
    )
    replicat.extract.catch_up()
    log = replicat.catch_up(expect=3).stderr
    assert contents(target, *before, "empty", "p1") == before | {"empty": None, "p1": None}
    assert "public.gone has rows that the Replicat did not write" in log


def test_an_attribute_is_not_dropped_from_the_targets_own_values(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TYPE pair AS (x int, y int); CREATE TABLE t (id int PRIMARY KEY, p pair)",
        "INSERT INTO t VALUES (1, '(1,2)')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("CREATE TABLE own AS SELECT ARRAY[p] FROM t; CREATE VIEW seen AS SELECT (p).y FROM t")
    before = contents(target, "own", "seen")
    source.sql("ALTER TYPE pair DROP ATTRIBUTE y", "INSERT INTO t VALUES (2, '(3)')")
    log = replicat.sync(expect=3).stderr
    assert contents(target, *before) == before
    assert "view public.seen uses the attribute" in log
    target.sql("DROP VIEW seen")
    assert "public.own has rows that the Replicat did not write" in replicat.catch_up(expect=3).stderr
    target.sql("DELETE FROM own")
    replicat.catch_up()
    replicat.assert_equal("t")


@pytest.mark.parametrize(
    ("own", "change", "removal"),
    [
        ("ALTER TYPE pair ADD ATTRIBUTE own int; UPDATE t SET p.own = 9", "ADD ATTRIBUTE z int", "p.own"),
        ("ALTER TABLE t ADD own pair; UPDATE t SET own = '(8,9)'", "DROP ATTRIBUTE y", "own.y"),
        ("ALTER TABLE t ADD own pair[]; UPDATE t SET own[1] = '(8,9)'", "DROP ATTRIBUTE y", "own"),
    ],
    ids=["attribute", "column", "array"],
)
def test_an_attribute_is_not_dropped_from_the_targets_own_values_in_a_copy(pg_replicat, own, change, removal):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TYPE pair AS (x int, y int); CREATE TABLE t (id int PRIMARY KEY, p pair)",
        "INSERT INTO t VALUES (1, '(1,2)')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql(own)
    before = contents(target, "t")
    source.sql(f"ALTER TYPE pair {change}")
    assert "public.t has values that the Replicat did not write" in replicat.sync(expect=3).stderr
    assert contents(target, "t") == before
    target.sql(f"UPDATE t SET {removal} = NULL")
    replicat.catch_up()
    assert target.sql("SELECT p::text FROM t") == source.sql("SELECT p::text FROM t")


def test_a_replaced_view_keeps_what_the_dba_gave_it(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    owner, reader = login_role(target)[0], login_role(target)[0]
    objects = """CREATE VIEW v AS SELECT {0} FROM t; CREATE VIEW w AS SELECT id FROM v;
                 CREATE MATERIALIZED VIEW m AS SELECT {0} FROM t;
                 CREATE FUNCTION f() RETURNS {1} LANGUAGE sql AS 'SELECT 1::{1}'""".format
    source.sql("CREATE TABLE t (id int PRIMARY KEY, a int)", objects("id, a", "int"))
    replicat.extract.register(LOADED)
    replicat.configure(TWIN).sync()
    target.sql(
        f"ALTER VIEW v OWNER TO {owner}; GRANT SELECT ON v, w TO {reader}; CREATE INDEX own ON m (a)",
        "REVOKE EXECUTE ON FUNCTION f FROM PUBLIC",
    )
    query = """SELECT relname::text, relowner::regrole::text, relacl::text FROM pg_class
               WHERE relname IN ('v', 'w', 'own')
               UNION SELECT proname, '', proacl::text FROM pg_proc WHERE proname = 'f' ORDER BY 1"""
    before = target.sql(query)
    source.sql(f"DROP VIEW w, v; DROP MATERIALIZED VIEW m; DROP FUNCTION f; {objects('a, id', 'bigint')}")
    log = replicat.sync(expect=3).stderr
    assert target.sql(query) == before
    assert replicat.columns("v") == "a integer, id integer"
    assert "the target's own index own of materialized view public.m needs it" in log


def test_a_name_is_never_run_as_sql(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    target.sql("CREATE TABLE own AS SELECT 1")
    source.sql(
        'CREATE TABLE t (id int PRIMARY KEY, "a ON public.t b" int)',
        'CREATE INDEX "public.t USING btree (id) ; DELETE FROM public.own; --" ON t (id DESC)',
        'CREATE RULE "a TO public.t b" AS ON DELETE TO t DO ALSO NOTIFY gone',
        """CREATE TRIGGER "c ON public.t d" BEFORE UPDATE OF "a ON public.t b" ON t
           FOR EACH ROW EXECUTE PROCEDURE suppress_redundant_updates_trigger()""",
        'CREATE STATISTICS "e ON f FROM public.t" ON id, "a ON public.t b" FROM t',
    )
    replicat.extract.register(LOADED)
    replicat.configure(TWIN).sync(expect=0)
    assert contents(target, "own") == {"own": "(1)"}
    query = """SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = 't'::regclass
               UNION SELECT definition FROM pg_rules WHERE tablename = 't'
               UNION SELECT replace(pg_get_triggerdef(oid), 'PROCEDURE', 'FUNCTION') FROM pg_trigger
                     WHERE tgrelid = 't'::regclass
               UNION SELECT stxname FROM pg_statistic_ext ORDER BY 1"""
    assert target.sql(query) == source.sql(query)


def test_what_another_source_has_too_is_not_changed_under_it(pg_replicat, postgres):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    objects = """CREATE TYPE state AS ENUM ('open'); CREATE TABLE {0} (id int PRIMARY KEY, s state);
        INSERT INTO {0} VALUES (1, 'open'); CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION g() RETURNS int LANGUAGE sql AS 'SELECT 1'""".format
    other = Replicat(Extract(replicat.home, postgres, "EXT2"), target, "REP2")
    for one, table in ((replicat, "t"), (other, "u")):
        one.source.sql(objects(table))
        one.extract.register(LOADED)
        one.configure(TWIN).sync()
    source.sql("DROP FUNCTION f; CREATE OR REPLACE FUNCTION g() RETURNS int LANGUAGE sql AS 'SELECT 2'")
    log = replicat.sync(expect=3).stderr
    assert target.sql("SELECT f(), g()") == [(1, 1)]
    assert "REP2 has it for another source" in log
    source.sql("ALTER TYPE state RENAME VALUE 'open' TO 'closed'")
    assert "RENAME VALUE 'open' TO 'closed'" in replicat.sync(expect=3).stderr
    other.assert_equal("u")
