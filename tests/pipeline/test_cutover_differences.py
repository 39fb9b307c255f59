"""A cut-over finds the differences that neither the trail nor `compare` shows."""

import shlex
from dataclasses import replace

import pytest

from tests.pipeline.test_cutover import cut_over, said
from tests.support.replicat import LOADED
from yb_extract.pipeline.cutover.columns import holds_all


@pytest.mark.parametrize(
    "tampering",
    [
        "ALTER TYPE place DROP ATTRIBUTE zip; ALTER TYPE place ADD ATTRIBUTE zip text",
        "CREATE RULE r AS ON INSERT TO log DO ALSO DELETE FROM t; ALTER TABLE log ENABLE ALWAYS RULE r",
    ],
)
def test_no_proof_outlasts_a_change_of_rows_that_fires_no_trigger_of_ours(pg_replicat, tampering):
    replicat = pg_replicat
    replicat.on_both(
        "CREATE TYPE place AS (street text, zip text)",
        "CREATE TABLE t (id int PRIMARY KEY, places place[]); CREATE TABLE log (id int PRIMARY KEY)",
    )
    replicat.source.sql("INSERT INTO t VALUES (1, ARRAY[('x', '123')::place])")
    replicat.extract.register(LOADED)
    replicat.configure().sync()
    is_rule = "RULE" in tampering
    replicat.target.sql(tampering if is_rule else "SELECT")
    cut_over(replicat, "--prepare")
    replicat.target.sql("SELECT" if is_rule else tampering)
    replicat.source.sql("INSERT INTO log VALUES (1)")
    assert "public.t" in said(cut_over(replicat, expect=3))


@pytest.mark.parametrize(
    ("published", "lines"),
    [
        ("t WHERE (id < 2)", "TABLE public.t;"),
        ("t (id)", "TABLE public.t;"),
        ("t", "TABLE public.t, COLSEXCEPT (v);"),
        ("t", "TABLE public.t, COLSEXCEPT (g);"),
        ("t", "IGNOREDELETES\nTABLE public.t;"),
    ],
)
def test_a_table_that_is_captured_in_part_must_be_accepted(pg_replicat, published, lines):
    replicat = pg_replicat
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY, v text)")
    replicat.source.sql(
        "ALTER TABLE t ADD g int GENERATED ALWAYS AS (id) STORED" if "(g)" in lines else "SELECT"
    )
    replicat.source.sql(
        "INSERT INTO t VALUES (1, 'a'), (2, 'b')", f"CREATE PUBLICATION p FOR TABLE {published}"
    )
    replicat.extract.register(f"PUBLICATION p\nINITIALLOAD\n{lines}")
    assert "would not find public.t as it is" in said(cut_over(replicat, expect=3))
    assert cut_over(replicat, "--accept", "public.t")["may_start"]


@pytest.mark.parametrize("when", ["between the runs", "until a restart", "only in the file"])
def test_it_goes_by_the_switches_that_were_in_force(pg_replicat, when):
    replicat, extract = pg_replicat, pg_replicat.extract
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY, v text)")
    replicat.source.sql("INSERT INTO t VALUES (1, 'a')")
    extract.register("IGNOREUPDATES\n" * (when == "until a restart") + LOADED)
    if when != "between the runs":
        extract.start()
        extract.configure("IGNOREDELETES\n" * (when == "only in the file") + LOADED)
    cut_over(replicat, "--prepare")
    if when == "between the runs":
        extract.configure(f"IGNOREUPDATES\n{LOADED}")
        replicat.source.sql("UPDATE t SET v = 'b'")
        extract.catch_up()
        extract.configure(LOADED)
    elif when == "until a restart":
        replicat.source.sql("UPDATE t SET v = 'b'")
    else:
        replicat.target.sql("INSERT INTO t VALUES (7, 'stray')")
    assert "public.t differs in 1 row" in said(cut_over(replicat, expect=3))


def test_a_domains_sequence_is_moved_and_a_view_that_a_rehearsal_has_refreshed_is_refreshed(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both(
        "CREATE SCHEMA ids; CREATE SEQUENCE ids.s; CREATE DOMAIN ident AS bigint DEFAULT nextval('ids.s')",
        "CREATE TABLE t (id ident PRIMARY KEY); CREATE MATERIALIZED VIEW m AS SELECT count(*) FROM t",
    )
    source.sql("INSERT INTO t DEFAULT VALUES", "REFRESH MATERIALIZED VIEW m")
    replicat.extract.register(LOADED)
    cut_over(replicat.configure(maps="MAP public.*, TARGET public.*;"), "--prepare")
    target.sql("INSERT INTO t VALUES (9)", "REFRESH MATERIALIZED VIEW m", "DELETE FROM t WHERE id = 9")
    cut_over(replicat)
    assert target.sql("SELECT count, nextval('ids.s') FROM m") == [(1, 2)]


def test_a_view_is_refreshed_in_the_databases_time_zone_and_after_a_concurrent_refresh(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both(
        "CREATE TABLE t (at timestamptz PRIMARY KEY); CREATE MATERIALIZED VIEW m AS SELECT at::date FROM t",
        "CREATE UNIQUE INDEX ON m (at)",
    )
    source.sql(f"ALTER DATABASE {source.value('SELECT current_database()')} SET timezone = 'Asia/Tokyo'")
    source.sql("INSERT INTO t VALUES ('2026-03-01 20:00Z')", "REFRESH MATERIALIZED VIEW m")
    source.sql("INSERT INTO t VALUES ('2026-04-01Z')")
    replicat.extract.register(LOADED)
    [refusal] = cut_over(replicat, "--prepare", expect=3)["errors"]
    target.sql(refusal["fix"].partition("; or add --accept timezone")[0])
    cut_over(replicat, "--prepare")
    source.sql("DELETE FROM t WHERE at = '2026-04-01Z'", "REFRESH MATERIALIZED VIEW CONCURRENTLY m")
    cut_over(replicat)
    assert target.sql("SELECT at::text FROM m") == [("2026-03-02",)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("ALTER TABLE t DISABLE TRIGGER ALL", "check the constraints of public.t are disabled"),
        ("CREATE POLICY nothing ON t AS RESTRICTIVE USING (false)", "nothing"),
    ],
)
def test_checks_that_the_target_lacks_or_adds_unseen_are_refused(pg_replicat, change, cause):
    pg_replicat.on_both("CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t)")
    pg_replicat.extract.register(LOADED)
    pg_replicat.target.sql(change)
    assert cause in said(cut_over(pg_replicat, expect=3))


def test_an_array_a_time_or_a_float_that_would_round_the_application_s_values_refuses(pg_replicat):
    replicat, table = pg_replicat, "CREATE TABLE t (id int PRIMARY KEY, a {}[], b {}, c {}, wide {})"
    replicat.source.sql(table.format("numeric(9, 4)", "timestamptz", "float8", "time(3)"))
    replicat.target.sql(table.format("numeric(9, 2)", "timestamptz(0)", "real", "time"))
    replicat.extract.register(LOADED)
    replicat.sync()
    refusals = str(cut_over(replicat, expect=3)["errors"])
    assert [name for name in ("a", "b", "c", "wide") if f"column {name} " in refusals] == ["a", "b", "c"], (
        refusals
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "holds"),
    [
        ("date", "timestamp without time zone", False),
        ("timestamp without time zone", "timestamp with time zone", False),
        ("interval day", "interval", False),
        ("real", "numeric", False),
        ("name", "text", False),
        ("character(9)", "character varying(5)", False),
        ("text", "integer", False),
        ("text[]", "text", False),
        ("numeric(9,2)", "numeric(9,1)", False),
        ("numeric(10,2)", "numeric(9,1)", False),
        ("numeric", "numeric(9,1)", False),
        ("numeric", "integer", False),
        ("character(5)", "character(3)", False),
        ("numeric(10,1)", "numeric(9,1)", True),
        ("text", "character varying(5)", True),
        ("bigint[]", "integer[]", True),
        ("public.mood", "public.mood", True),
    ],
)
def test_only_a_wider_type_of_the_same_kind_stands_in_for_another(ours, theirs, holds):
    assert holds_all(ours, theirs) == holds


def test_another_collation_or_isolation_level_refuses(pg_replicat):
    source = pg_replicat.source
    source.sql('CREATE TABLE t (id int PRIMARY KEY, a varchar(9) COLLATE "POSIX")')
    pg_replicat.target.sql("CREATE TABLE t (id int PRIMARY KEY, a text)")
    database = source.value("SELECT current_database()")
    source.sql(f"ALTER DATABASE {database} SET default_transaction_isolation = 'repeatable read'")
    pg_replicat.extract.register(LOADED)
    refusals = str(cut_over(pg_replicat, expect=3)["errors"])
    assert "column a " in refusals
    assert "default_transaction_isolation is repeatable read" in refusals


def test_a_database_with_another_locale_must_be_accepted(pg_replicat):
    replicat, usual = pg_replicat, pg_replicat.target
    was, ctype = usual.sql("SELECT datname, datctype FROM pg_database WHERE datname = current_database()")[0]
    locale = "C.UTF-8" if ctype == "C" else "C"
    usual.sql(f"CREATE DATABASE {was}_c TEMPLATE template0 LC_COLLATE '{locale}' LC_CTYPE '{locale}'")
    try:
        replicat.target = replace(usual, url=usual.url.replace(was, f"{was}_c"), _connection=None)
        replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
        replicat.extract.register(LOADED)
        assert f"by LC_COLLATE {locale} and" in str(cut_over(replicat.configure(), expect=3)["errors"])
        assert cut_over(replicat, "--accept", "locale", "--accept", "timezone")["may_start"]
    finally:
        replicat.target = usual
        usual.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{was}_c'")
        usual.sql(f"DROP DATABASE {was}_c")


def test_columns_in_another_order_must_be_accepted(pg_replicat):
    pg_replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, a text, b text)")
    pg_replicat.target.sql("CREATE TABLE t (id int PRIMARY KEY, b text, a text)")
    pg_replicat.extract.register(LOADED)
    [refusal] = cut_over(pg_replicat, expect=3)["errors"]
    assert refusal["message"] == "column 2 of public.t is b, and a at the source"
    assert cut_over(pg_replicat, *refusal["fix"].split()[-2:])["may_start"]


def test_a_view_that_reads_another_through_a_function_is_filled_after_it(pg_replicat):
    pg_replicat.on_both(
        "CREATE TABLE t (id int PRIMARY KEY); SET check_function_bodies = off",
        "CREATE FUNCTION c() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM public.z'",
        "CREATE VIEW z AS TABLE t; CREATE MATERIALIZED VIEW a AS SELECT c()",
        "DROP VIEW z; CREATE MATERIALIZED VIEW z AS TABLE t",
    )
    pg_replicat.source.sql(
        "INSERT INTO t VALUES (1); REFRESH MATERIALIZED VIEW z; REFRESH MATERIALIZED VIEW a"
    )
    pg_replicat.extract.register(LOADED)
    cut_over(pg_replicat)
    assert pg_replicat.target.value("TABLE a") == 1


@pytest.mark.parametrize(
    "setting", ["timezone = 'Asia/Tokyo'", "search_path = other", "default_text_search_config = german"]
)
def test_a_setting_that_only_the_target_has_refuses_until_its_fix_is_run(pg_replicat, setting):
    replicat, target = pg_replicat, pg_replicat.target
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    target.sql(f"ALTER DATABASE {target.value('SELECT current_database()')} SET {setting}")
    replicat.extract.register(LOADED)
    [refusal] = cut_over(replicat, expect=3)["errors"]
    target.sql(refusal["fix"].partition("; or add --accept")[0])
    cut_over(replicat)


@pytest.fixture
def role(pg_replicat):
    """A role of the application, which both servers have."""
    name = f"App {pg_replicat.source.value('SELECT current_database()')}"
    servers = pg_replicat.source, pg_replicat.target
    exists = f"SELECT 1 FROM pg_roles WHERE rolname = '{name}'"
    for server in servers:
        server.sql("SELECT" if server.sql(exists) else f'CREATE ROLE "{name}" LOGIN')
    yield f'"{name}"'
    for server in servers:
        server.sql(f'DROP ROLE IF EXISTS "{name}"')


def set_for(role, server, *settings):
    database = server.value("SELECT current_database()")
    server.sql(*(f"ALTER ROLE {role} IN DATABASE {database} SET {setting}" for setting in settings))


def test_a_role_s_settings_refuse_until_their_fixes_are_run(pg_replicat, role):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    source.sql(f"ALTER ROLE {role} SET timezone = 'Asia/Tokyo'")
    set_for(role, source, "timezone = 'Asia/Seoul'", 'search_path = "My App", public', "app.key = 'secret'")
    set_for(role, target, "bytea_output = escape")
    replicat.extract.register(LOADED)
    refusals = cut_over(replicat, expect=3)["errors"]
    assert [refusal["message"].partition(" in the source")[0] for refusal in refusals] == [
        f"for role {role}, bytea_output is hex",
        f'for role {role}, search_path is "My App", public',
        f"for role {role}, timezone is Asia/Seoul",
    ]
    fixes = [refusal["fix"].split("; or add ") for refusal in refusals]
    target.sql(fixes[1][0], fixes[2][0])
    report = cut_over(replicat, *shlex.split(fixes[0][1]))
    assert f"role {role} has settings that it lacks on the target: app.key" in str(report["notes"])
    assert "secret" not in str(report)


def test_a_role_s_setting_that_the_target_s_database_has_is_no_difference(pg_replicat, role):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    for server in source, target:
        server.sql(f"ALTER DATABASE {server.value('SELECT current_database()')} SET timezone = 'Asia/Tokyo'")
    set_for(role, source, "timezone = 'Asia/Tokyo'")
    source.sql(f"ALTER ROLE {role} IN DATABASE template1 SET bytea_output = escape")
    replicat.extract.register(LOADED)
    assert cut_over(replicat)["may_start"]


def set_for_all(server, *settings):
    database = server.value("SELECT current_database()")
    server.sql(*(f"ALTER DATABASE {database} SET {setting}" for setting in settings))


def run_as(replicat, role, rights="SUPERUSER"):
    """Let the Replicat log in as the role."""
    target = replicat.target
    database = target.value("SELECT current_database()")
    target.sql(f"ALTER ROLE {role} {rights}", f"GRANT ALL ON DATABASE {database} TO {role}")
    target.sql(f"GRANT ALL ON SCHEMA public TO {role}")
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    replicat.extract.register(LOADED)
    login = role.strip('"').replace(" ", "%20")
    replicat.configure(url=target.url.replace("postgres@", f"{login}@")).sync()


@pytest.fixture
def our_role(pg_replicat, role):
    yield role
    pg_replicat.target.sql(f"DROP OWNED BY {role} CASCADE")


@pytest.mark.parametrize(
    ("rights", "theirs"), [("SUPERUSER", "hex in the target's"), ("NOSUPERUSER", "hidden in the target's")]
)
def test_our_role_s_setting_does_not_pass_for_the_database_s(pg_replicat, our_role, rights, theirs):
    replicat = pg_replicat
    set_for_all(replicat.source, "bytea_output = escape")
    set_for(our_role, replicat.target, "bytea_output = escape", "search_path = public")
    run_as(replicat, our_role, rights)
    [refusal] = cut_over(replicat, expect=3)["errors"]
    assert f"bytea_output is escape in the source's database, and {theirs}" in refusal["message"]
    replicat.target.sql(refusal["fix"].partition(";")[0])
    assert cut_over(replicat)["may_start"]


def test_nor_does_our_client_s(pg_replicat):
    replicat = pg_replicat
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    set_for_all(replicat.source, "bytea_output = escape")
    replicat.extract.register(LOADED)
    url = replicat.target.url
    replicat.configure(url=f"{url}{'&' if '?' in url else '?'}options=-cbytea_output%3Descape")
    assert "bytea_output is escape in the source's database, and hex" in said(cut_over(replicat, expect=3))


@pytest.mark.parametrize("whose", ["role", "database"])
def test_a_target_that_would_refuse_writes_or_skip_triggers(pg_replicat, role, whose):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    replicat.extract.register(LOADED)
    settings = (
        "session_replication_role = replica",
        "default_transaction_read_only = true",
        "app.own = secret",
    )
    set_for("CURRENT_USER", target, "default_transaction_read_only = off")
    set_for(role, target, *settings) if whose == "role" else set_for_all(target, *settings)
    set_for_all(source, "app.tenant = secret", "default_transaction_read_only = on")
    refusals = cut_over(replicat, expect=3)["errors"]
    start = f"for role {role}, " * (whose == "role")
    assert [refusal["message"].partition(" in the target")[0] for refusal in refusals] == [
        f"{start}default_transaction_read_only is true",
        f"{start}session_replication_role is replica",
    ]
    fixes = [refusal["fix"].split("; or add ") for refusal in refusals]
    target.sql(fixes[0][0])
    report = cut_over(replicat, *shlex.split(fixes[1][1]))
    notes = "\n".join(report["notes"])
    assert "The database has settings that it lacks on the target: app.tenant" in notes
    assert f"{role if whose == 'role' else 'database'} has settings only on the target: app.own" in notes
    assert "secret" not in str(report)


def test_our_own_role_and_a_role_that_only_ever_reads_refuse_nothing(pg_replicat, role):
    replicat = pg_replicat
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY)")
    replicat.extract.register(LOADED)
    set_for("CURRENT_USER", replicat.target, "session_replication_role = replica")
    for server in replicat.source, replicat.target:
        set_for(role, server, "default_transaction_read_only = on")
    report = cut_over(replicat)
    assert report["may_start"]
    assert "only on the target: session_replication_role" in str(report["notes"])
    assert f"role {role} is read-only on both servers" in str(report["notes"])
