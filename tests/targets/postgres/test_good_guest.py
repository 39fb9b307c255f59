"""No loop into the source, nothing left in a pooler's backends, and the application's own search path."""

import asyncio
from contextlib import ExitStack

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.pgbouncer import pgbouncer
from tests.support.replicat import LOADED, Replicat
from yb_extract.postgres.address import Address
from yb_extract.postgres.connection import Connection

LOOP = "trail's own source"


@pytest.mark.parametrize("release", [None, "2024.2"])
def test_only_tables_that_the_trail_does_not_capture_are_written_in_its_source(replicat_between, release):
    extract = replicat_between(release).extract
    source = extract.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    extract.register("INITIALLOAD\nTABLE public.*;\nTABLE later.*;").catch_up()
    replicat = Replicat(extract, source)

    for target in ("*.*", "later.*", "public.old_*"):
        replicat.configure(maps=f"MAP public.*, TARGET {target};", url=f"{source.url}?connect_timeout=9")
        assert LOOP in replicat.run("check", expect=1).output
        assert LOOP in replicat.catch_up(expect=3).stderr
    assert source.value("SELECT to_regclass('yb_extract.replicats')") is None

    replicat.configure(maps="MAP public.*, TARGET copy.*;\nMAP later.*, TARGET public.*;").start()
    replicat.wait_until(lambda: source.value("SELECT to_regclass('copy.t')") and source.sql("TABLE copy.t"))
    assert source.sql("SELECT * FROM copy.t") == [(1,)]
    source.sql("CREATE SCHEMA later", "CREATE TABLE later.u (id int PRIMARY KEY)")
    extract.start()
    assert LOOP in replicat.wait_for_exit(3)
    assert source.value("SELECT to_regclass('public.u')") is None

    extract.kill()
    (extract.home / "params" / "EXT1.prm").unlink()  # as for a Replicat with a home of its own
    assert LOOP in replicat.configure().catch_up(expect=3).stderr


def test_a_restored_copy_of_the_source_is_a_target_like_any_other(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    replicat.extract.register()
    trail_id = source.value("SELECT trail_id FROM yb_extract.heartbeat")
    target.sql(
        "CREATE SCHEMA yb_extract",
        f"CREATE TABLE yb_extract.heartbeat AS SELECT 'EXT1' AS extract_name, '{trail_id}' AS trail_id",
    )
    source.sql("INSERT INTO t VALUES (1)")
    replicat.sync()
    replicat.assert_equal("t")


def settings_of_backends(url, count=4):
    """What the application finds in as many backends, held at once."""
    query = """SELECT name, setting FROM pg_settings
               WHERE source = 'session' AND setting IS DISTINCT FROM reset_val"""
    with ExitStack() as stack:
        connections = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
        return {row for connection in connections for row in connection.execute(query)}


@pytest.mark.parametrize(
    ("mode", "release"), [("session", None), ("transaction", None), ("transaction", "2024.2")]
)
def test_through_pgbouncer_the_copy_is_equal_and_no_setting_stays(replicat_between, mode, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    replicat.on_both(
        "CREATE TABLE t (id int PRIMARY KEY, at timestamptz, note text)",
        "CREATE INDEX by_note ON t (note)",
        "CREATE TABLE audit (id int PRIMARY KEY)",
        """CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
           AS $$ BEGIN INSERT INTO audit VALUES (NEW.id); RETURN NEW; END $$""",
        "CREATE TRIGGER audit AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION audit()",
    )
    source.sql("INSERT INTO t SELECT g, now(), 'a\\b' FROM generate_series(1, 300) g")
    replicat.extract.register("INITIALLOAD\nTABLE public.*;")
    # Each transaction gets another backend than the last.
    with pgbouncer(target.url, mode, "server_round_robin = 1") as url:
        before = settings_of_backends(url)
        replicat.configure(url=url).run("check")
        replicat.sync()
        source.sql("INSERT INTO t VALUES (0, now(), 'c\\d')", "ALTER TABLE t ADD extra int DEFAULT 1")
        replicat.extract.run("reload", "public.t")
        replicat.sync()
        replicat.run("compare")
        replicat.run("schema diff")

        assert settings_of_backends(url) == before
    replicat.assert_equal("t", "audit")
    assert target.value("SELECT to_regclass('by_note')")


def test_a_pooled_connection_overrides_the_databases_defaults_only_for_itself(postgres):
    postgres.sql("CREATE TABLE t (v text)", "CREATE TYPE mood AS ENUM ()")
    for setting in (
        "default_transaction_isolation = serializable",
        "standard_conforming_strings = off",
        "default_transaction_read_only = on",
    ):
        postgres.sql(f"ALTER DATABASE {conninfo_to_dict(postgres.url)['dbname']} SET {setting}")

    async def work(url):
        isolation = "SELECT current_setting('transaction_isolation')"
        with await Connection.open(Address(conninfo_to_dict(url), "test", 30)) as connection:
            assert await connection.execute(b"BEGIN; INSERT INTO public.t VALUES ('\\'); COMMIT") == [
                None,
                1,
                None,
            ]
            assert await connection.value(isolation) == "read committed"
            await connection.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
            assert await connection.value(f"{isolation}; COMMIT") == "repeatable read"
            await connection.execute(b"VACUUM public.t")

    with pgbouncer(postgres.url, "transaction") as url:
        asyncio.run(work(url))
        with psycopg.connect(url) as application:
            assert application.execute("SHOW standard_conforming_strings").fetchone() == ("off",)
            assert application.execute("SHOW application_name").fetchone() == ("",)
    assert postgres.sql("SELECT v FROM t") == [("\\",)]


@pytest.mark.parametrize("lines", ["", "ignore_startup_parameters = replication"])
def test_a_pooler_at_the_source_serves_compare_and_is_refused_for_the_stream(pg_replicat, lines):
    replicat, extract = pg_replicat, pg_replicat.extract
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    extract.register(LOADED)
    replicat.sync()
    with pgbouncer(replicat.source.url, "transaction", lines) as url:
        before = settings_of_backends(url)
        extract.configure(LOADED, url=url)
        replicat.run("compare")
        said = extract.catch_up(expect=3).stderr
        assert settings_of_backends(url) == before
    assert "connection pooler" in said


FUNCTIONS = (
    "CREATE FUNCTION inner_f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1'",
    "CREATE FUNCTION outer_f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT inner_f($1)'",
)
# Each matches our arguments better than the built-in one does.
TRAPS = [
    f"CREATE FUNCTION {signature} RETURNS {result} LANGUAGE plpgsql AS $$ BEGIN RAISE 'trapped'; END $$"
    for signature, result in {
        "unnest(text[])": "SETOF text",
        "unnest(int[])": "SETOF int",
        "array_send(bytea[])": "bytea",
        "concat(int)": "text",
        "num_nulls(int)": "int",
        "convert_to(text, text)": "bytea",
        "convert_from(bytea, text)": "text",
        "format(text, int)": "text",
        "generate_series(int, bigint)": "SETOF bigint",
        "joined(bytea[], bytea[])": "bytea[]",
    }.items()
] + ["CREATE OPERATOR || (LEFTARG = bytea[], RIGHTARG = bytea[], FUNCTION = joined)"]


def test_the_applications_functions_see_their_search_path_and_our_sql_does_not(replicat):
    source, target, extract = replicat.source, replicat.target, replicat.extract
    replicat.on_both(
        *FUNCTIONS,
        "CREATE DOMAIN checked AS int CHECK (outer_f(VALUE) >= 0)",
        """CREATE TABLE t (id int PRIMARY KEY, n int CHECK (outer_f(n) >= 0), d checked, r regclass)""",
        "CREATE INDEX ON t (outer_f(n))",
    )
    target.sql(
        "CREATE TABLE seen (path text)",
        """CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql
           AS $$ BEGIN INSERT INTO seen VALUES (current_schema()); RETURN NULL; END $$""",
        "CREATE CONSTRAINT TRIGGER see AFTER DELETE ON t INITIALLY DEFERRED"
        " FOR EACH ROW EXECUTE FUNCTION see()",
        "ALTER TABLE t ENABLE ALWAYS TRIGGER see",
    )
    source.sql("INSERT INTO t VALUES (1, 1, 1, 't'), (2, 2, 2, 't'), (3, 3, 3, 't')")
    for server in (source, target):
        if not server.double:  # whose own SQL would fall into them
            server.sql(*TRAPS)
    extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.sync()
    source.sql("INSERT INTO t VALUES (4, 4, 4, 't')", "UPDATE t SET n = 5 WHERE id = 2")
    source.sql("DELETE FROM t WHERE id = 3")
    replicat.sync()
    target.sql("UPDATE t SET n = 9 WHERE id = 1")
    extract.run("reload", "public.t")
    replicat.configure("ALLOW REPLACEROWS").sync()
    replicat.run("compare")

    replicat.assert_equal("t")
    assert target.sql("SELECT DISTINCT path FROM seen") == [("public",)]
    assert {row.after["r"] for row in extract.records("load", "insert")} == {"public.t"}
    assert replicat.columns("t") == "id integer, n integer, d checked, r regclass"


def test_a_databases_first_function_may_come_while_the_replicat_runs(pg_replicat):
    replicat = pg_replicat
    replicat.on_both("""CREATE TABLE t (id int PRIMARY KEY, "it's max(" text)""")
    replicat.extract.register().start()
    replicat.start()
    replicat.source.sql("INSERT INTO t VALUES (1)")
    replicat.wait_until_equal("t")
    replicat.target.sql(*FUNCTIONS, "ALTER TABLE t ADD CHECK (outer_f(id) > 0)")
    replicat.source.sql(r"""INSERT INTO t VALUES (2, '\'' || count(" || concat(')""")
    replicat.wait_until_equal("t")
