"""`cutover` says that the application may start only if that is true, and its seal holds."""

import asyncio
import json
import os
import shlex
import signal
from pathlib import Path
from tempfile import TemporaryFile

import pytest

from tests.support.processes import PROJECT, start_module
from tests.support.replicat import LOADED, Replicat
from tests.support.servers import login_role
from tests.support.workload import writers
from yb_extract.config.home import Home
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres.commands import diff

QUICK = ("--yes", "--quiet-seconds", "0")
TRIGGERS = "SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'yb_extract%'"


def cut_over(replicat, *arguments, expect=0):
    """Return the JSON report. The text that a person sees must fit a terminal."""
    done = replicat.run("cutover", *QUICK, *arguments, "--json", expect=expect)
    assert max(map(len, done.stderr.splitlines()), default=0) <= 80, done.stderr
    return json.loads(done.stdout)


def said(report):
    return "\n".join(f"{error['code']} {error['message']}" for error in report["errors"])


def interrupted(replicat, after, *arguments, then=None):
    """Run a cut-over that is killed after a moment, or in which `then`, a server and SQL, runs there."""
    env = {"AFTER": after} | ({"THEN_URL": then[0].url, "THEN_SQL": then[1]} if then else {})
    arguments = ["cutover", replicat.name, *QUICK, *arguments, "--home", replicat.home]
    with TemporaryFile("w+") as out, Path(os.devnull).open() as nothing:
        program = "tests.support.interrupted_cutover"
        process = start_module(
            program, arguments, stdin=nothing, stdout=out, stderr=out, env=env, cwd=PROJECT
        )
        status = process.wait(timeout=120)
        out.seek(0)
        text = " ".join(out.read().split())
    assert status == (3 if then else -signal.SIGKILL), f"{after}: {text}"
    assert "may start" not in text
    return text


def with_tables(replicat, *names, rows=3):
    replicat.on_both(*(f"CREATE TABLE {name} (id serial PRIMARY KEY, v int)" for name in names))
    replicat.source.sql(*(f"INSERT INTO {name} (v) SELECT generate_series(1, {rows})" for name in names))
    replicat.extract.register(LOADED)
    return replicat


@pytest.mark.newer_target(from_yugabyte=True)
def test_a_structure_that_the_extract_cannot_read_is_named_as_the_cause(replicat):
    source = with_tables(replicat, "t").source
    source.sql(  # only the Extract reads with this lock_timeout
        "ALTER FUNCTION pg_get_userbyid RENAME TO role_name",
        """CREATE FUNCTION pg_catalog.pg_get_userbyid(oid) RETURNS name LANGUAGE plpgsql AS $$BEGIN
           IF current_setting('lock_timeout') = '100ms' THEN RAISE query_canceled; END IF;
           RETURN role_name($1); END$$""",
        "CREATE INDEX ON t (v)",
    )
    report = cut_over(replicat, expect=3)
    [error] = report["errors"]
    assert "does not know the source's structure: reading it timed out" in error["message"]
    replicat.target.sql(*report["sql"])
    assert cut_over(replicat)["may_start"]


def test_a_stopped_pair_is_run_sealed_and_then_only_reports(replicat):
    source, target = with_tables(replicat, "t").source, replicat.target
    replicat.run("cutover", expect=2)
    assert target.sql("SELECT FROM pg_namespace WHERE nspname = 'yb_extract'") in ([], None), "not confirmed"

    lines = replicat.run("cutover", *QUICK).stdout.splitlines()
    assert lines[-1] == "The application may start on the target."
    assert any("--prepare" in line for line in lines)
    assert max(map(len, lines)) <= 80
    replicat.assert_equal("t")
    assert target.value("INSERT INTO t (v) VALUES (40) RETURNING id") == 4
    assert target.value(TRIGGERS) == 0
    assert "Sealed" in replicat.run("info").stdout
    assert not replicat.extract.info()["pid"]
    assert cut_over(replicat)["may_start"]

    kept = target.rows("t")
    source.sql("INSERT INTO t (v) VALUES (5), (6)", "DELETE FROM t WHERE id = 1", "ALTER TABLE t ADD w int")
    report = cut_over(replicat, expect=3)
    assert report["stray_writes"] == {"public.t": {"insert": 2, "delete": 1, "schema change": 1}}
    assert not report["may_start"]
    replicat.extract.run("reload", "public.t")
    replicat.extract.catch_up()
    assert "YBX-8005 public.t: 1 delete, 2 inserts" in replicat.catch_up(expect=3).stderr
    assert "YBX-8004" in replicat.run("compare", "--repair", expect=3).stderr
    assert "YBX-8004" in Replicat(replicat.extract, target, "REP2").catch_up(expect=3).stderr
    assert "sealed without a way back" in said(cut_over(replicat, "--fallback", expect=3))
    assert replicat.report("unregister", "--yes")["sealed"]
    assert "YBX-8005" in replicat.catch_up(expect=3).stderr
    assert target.rows("t") == kept

    target.sql("DROP TABLE t")
    replicat.run("unregister", "--yes", "--unseal")
    replicat.catch_up()
    replicat.assert_equal("t")


def test_it_refuses_while_the_source_is_written_and_then_fences_a_running_replicat(pg_replicat):
    replicat, source, target = with_tables(pg_replicat, "t", "u"), pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE scratch (id int PRIMARY KEY)")
    replicat.extract.start()
    replicat.configure("MAPEXCLUDE public.scratch").start()

    def write(connection, _):
        connection.execute("UPDATE t SET v = v + 1 WHERE id = 1")
        connection.execute("SELECT nextval('u_id_seq')")

    with writers(source, write, seed=1, count=1):
        report = cut_over(replicat, "--quiet-seconds", "0.5", expect=3)
    assert "YBX-8001 the source is still being written: public.t (" in said(report)
    assert "these sequences still move: public.u_id_seq" in said(report)
    assert report["not_copied"] == ["public.scratch"]

    with source.connect(autocommit=False) as open_one:
        open_one.execute("DELETE FROM t WHERE id = 2")
        source.sql("BEGIN; DELETE FROM u WHERE id = 2; PREPARE TRANSACTION 'cutover'")
        try:
            refusal = said(cut_over(replicat, expect=3))
        finally:
            source.sql("COMMIT PREPARED 'cutover'")
        assert f"process {open_one.info.backend_pid} has written to public.t" in refusal
        assert "a prepared transaction has written to public.u" in refusal

    late = "UPDATE u SET v = 0 WHERE id = 1"
    assert "still being written: public.u (1 update)" in interrupted(
        replicat, "Sequences", then=(source, late)
    )
    foreign = "UPDATE t SET v = -1 WHERE id = 3"
    assert "somebody else has changed public.t" in interrupted(replicat, "Rows", then=(target, foreign))
    assert "public.t differs in 1 row" in said(cut_over(replicat, expect=3))
    target.sql("UPDATE t SET v = 3 WHERE id = 3")

    assert cut_over(replicat)["may_start"]
    source.sql("INSERT INTO scratch VALUES (1)", "DELETE FROM u")
    replicat.wait_until(lambda: replicat.table_status("u").get("problem"))
    assert replicat.status()["sealed_at"]
    assert not replicat.status()["healthy"]
    assert "YBX-8005 public.u: 2 deletes reached the old source" in replicat.stop()
    assert target.value("SELECT count(*) FROM u") == 2


def test_every_sequence_moves_forward_and_each_refusal_has_its_sql(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE SEQUENCE down INCREMENT -2; CREATE SEQUENCE fresh START 7; CREATE SEQUENCE reset",
        "CREATE SEQUENCE ring MAXVALUE 3 CYCLE; CREATE SEQUENCE ahead; CREATE SEQUENCE wide INCREMENT 50",
        """CREATE SEQUENCE "it's"; CREATE SEQUENCE cached; CREATE SEQUENCE unwanted""",
        """CREATE TABLE t (id serial PRIMARY KEY, n bigint GENERATED ALWAYS AS IDENTITY,
                           code text DEFAULT 'A-' || nextval('"it''s"'), flag bool DEFAULT true)""",
        "CREATE TABLE other (id serial PRIMARY KEY)",
        "INSERT INTO t SELECT FROM generate_series(1, 5)",
        "SELECT nextval(s) FROM generate_series(1, 4), unnest('{down,ring,ahead,wide}'::regclass[]) s",
        "SELECT setval('reset', 90, false), setval('cached', 500)",
    )
    role, url = login_role(target)
    target.sql(
        f"CREATE SCHEMA app AUTHORIZATION {role}; CREATE SEQUENCE app.ahead START 100",
        f"SET ROLE {role}; CREATE SEQUENCE app.ring MAXVALUE 3 START 3 CYCLE; CREATE SEQUENCE app.wide",
        "CREATE SEQUENCE app.cached CACHE 20; RESET ROLE; SELECT nextval('app.cached')",
    )
    reader, source_url = login_role(source, "REPLICATION")
    source.sql(f"ALTER TABLE t OWNER TO {reader}")
    replicat.extract.register("INITIALLOAD\nTABLE public.t;", url=source_url)
    maps = "MAP public.t, TARGET app.orders;\nMAPEXCLUDE public.unwanted"
    replicat.configure(maps=maps, url=url).sync()

    report = cut_over(replicat, "--dry-run", expect=3)
    for words in (
        "sequence app.down is missing",
        "may not read the sequence public.ring",
        "set the sequence app.ahead",
    ):
        assert words in said(report)
    assert report["not_copied"] == ["public.other", "public.other_id_seq", "public.unwanted"]
    assert target.value(TRIGGERS) == 0
    assert said(cut_over(replicat, expect=3)) == said(report)
    target.sql(f"SET ROLE {role}", (replicat.home / "dirrpt" / "REP1-cutover.sql").read_text(), "RESET ROLE")
    for error in report["errors"]:
        if error["code"] != "YBX-8002":
            (source if "on the source" in error["message"] else target).sql(error["fix"])
    assert not cut_over(replicat, "--dry-run")["may_start"]

    assert cut_over(replicat)["may_start"]
    insert = "INSERT INTO {} DEFAULT VALUES RETURNING id, n, code, flag"
    assert target.sql(insert.format("app.orders")) == source.sql(insert.format("t")) == [(6, 6, "A-6", True)]
    following = {"down": -9, "fresh": 7, "reset": 90, "ring": 2, "ahead": 100, "wide": 201, "cached": 501}
    assert {name: target.value(f"SELECT nextval('app.{name}')") for name in following} == following


@pytest.mark.newer_target
def test_what_the_application_would_miss_refuses_and_the_rest_is_shown(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    role, _ = login_role(source)
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n bigint DEFAULT 1 CHECK (n > 0), v varchar(9), w int)",
        "CREATE TABLE secret (id int PRIMARY KEY); ALTER TABLE t ADD FOREIGN KEY (w) REFERENCES secret",
        "CREATE FUNCTION f() RETURNS bigint LANGUAGE sql SECURITY DEFINER"
        " AS 'SELECT count(*) -- all\nFROM secret'",
        f"ALTER FUNCTION f OWNER TO {role}; REVOKE EXECUTE ON FUNCTION f FROM PUBLIC",
        f"ALTER TABLE t OWNER TO {role}; GRANT SELECT ON t TO pg_monitor; COMMENT ON TABLE t IS 'x'",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (n = 1)",
        "CREATE INDEX ON t (v)",
        "INSERT INTO t VALUES (1); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM t",
    )
    target.sql("CREATE TABLE t (id int PRIMARY KEY, n int, v text CHECK (v <> ''), w int, mine int)")
    replicat.extract.register(
        f"{LOADED}\nTABLEEXCLUDE public.secret\nDDL INCLUDE ALL EXCLUDE OBJTYPE 'index'"
    )
    replicat.sync()
    target.sql("ALTER TABLE t ADD kept int NOT NULL DEFAULT 0; ALTER TABLE t ALTER kept DROP DEFAULT")

    report = cut_over(replicat, expect=3)
    for words in (
        "function public.f() is missing",  # which the trail leaves out
        "default of column n of table public.t is missing",
        "check t_n_check of table public.t is missing",
        "column n of table public.t is integer, and bigint at the source",
        "table public.t has other row security",
        "policy own of table public.t is missing",
        "grant pg_monitor of table public.t is missing",
        "materialized view public.total is missing",
        "check t_v_check of table public.t is only on the target, and would refuse writes",
        "column kept of table public.t is only on the target, and would refuse writes",
    ):
        assert words in said(report)
    assert "DDL INCLUDE ALL" in report["errors"][-1]["fix"]
    script = replicat.home / "dirrpt" / "REP1-cutover.sql"
    assert all(statement in script.read_text() for statement in report["sql"])
    target.sql(script.read_text())

    report = cut_over(replicat)
    assert report["may_start"]
    assert not script.exists()
    for words in (
        "t_v_idx",
        "t_w_fkey",
        "column mine",
        "column kept",
        "comment of",
        "column v",
        "other owners",
    ):
        assert words in " ".join(report["notes"])
    assert target.value("SELECT * FROM total") == 1
    assert target.sql("SELECT proowner::regrole::text, proacl::text FROM pg_proc WHERE proname = 'f'") == [
        (role, f"{{{role}=X/{role}}}")
    ]
    target.sql(script.with_name("REP1-after-seal.sql").read_text(), f"SET ROLE {role}")
    assert target.value("INSERT INTO t (id, v) VALUES (2, '') RETURNING n") == 1


@pytest.mark.parametrize("target_release", [None, "2024.2"])
def test_after_prepare_only_what_has_changed_is_compared(replicat_between, target_release):
    replicat = replicat_between(None, target_release)
    source, target = replicat.source, replicat.target
    replicat.on_both(
        "CREATE TABLE keyless (v int); ALTER TABLE keyless REPLICA IDENTITY FULL",
        "CREATE TABLE ev (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)",
        "CREATE TABLE ev1 PARTITION OF ev DEFAULT",
    )
    source.sql("INSERT INTO ev VALUES (1, 1)")
    with_tables(replicat, "busy", "idle", "altered", "reloaded", "restored", "disabled", rows=50)
    replicat.on_both("CREATE MATERIALIZED VIEW total AS SELECT sum(v) FROM idle WITH NO DATA")
    source.sql("REFRESH MATERIALIZED VIEW total")
    replicat.extract.start()
    replicat.start()
    with writers(source, lambda c, _: c.execute("UPDATE busy SET v = v + 1 WHERE id = 1"), seed=1, count=1):
        assert len(cut_over(replicat, "--prepare")["compared_in_full"]) == 8
    assert target.value("SELECT * FROM total") == 1275
    assert (replicat.home / "dirdat" / "ext1.readers" / "REP1-cutover").exists()

    source.sql(
        "UPDATE busy SET id = 60 WHERE id = 2",
        "DELETE FROM busy WHERE id = 3",
        "UPDATE busy SET v = 0 WHERE id = 1",
    )
    source.sql("ALTER TABLE altered ADD w int", "INSERT INTO keyless VALUES (1)")
    replicat.extract.run("reload", "public.reloaded")
    target.sql(
        "SET session_replication_role = replica; UPDATE restored SET v = 0 WHERE id = 9",
        "RESET session_replication_role",
        "UPDATE ev SET v = 2",
        "ALTER TABLE disabled DISABLE TRIGGER ALL",
        "DELETE FROM disabled WHERE id = 9",
        "ALTER TABLE disabled ENABLE TRIGGER ALL",
    )
    report = cut_over(replicat, expect=3)
    voided = ["public.disabled", "public.ev1", "public.restored"]
    assert [error["message"].split()[0] for error in report["errors"]] == voided
    assert set(report["compared_in_full"]) == {*voided, "public.altered", "public.keyless", "public.reloaded"}
    assert report["compared_keys"] == 4

    # A write that the triggers take for the Replicat's own stands for a change that it applied wrongly.
    target.sql(
        "UPDATE ev SET v = 1", "UPDATE restored SET v = 9 WHERE id = 9", "INSERT INTO disabled VALUES (9, 9)"
    )
    source.sql("UPDATE busy SET v = -1 WHERE id = 7")
    replicat.wait_until_equal("busy")
    target.sql(
        "SET application_name = 'yb-extract REP1 x'",
        "UPDATE busy SET v = 7 WHERE id = 7",
        "RESET application_name",
    )
    report = cut_over(replicat, expect=3)
    assert said(report) == "YBX-8002 public.busy differs in 1 row, such as: different (id='7')"
    assert report["compared_in_full"] == voided

    target.sql("UPDATE busy SET v = -1 WHERE id = 7")
    report = cut_over(replicat)
    assert (report["may_start"], report["compared_in_full"]) == (True, ["public.busy"])
    assert not (replicat.home / "dirdat" / "ext1.readers" / "REP1-cutover").exists()


def test_a_proof_holds_the_trail_until_it_is_released_or_cancelled(pg_replicat):
    replicat, source, extract = pg_replicat, pg_replicat.source, pg_replicat.extract
    extract.configure(LOADED, trail_options="MEGABYTES 1")
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY, v text)", "CREATE TABLE u (id int PRIMARY KEY)")
    extract.register()
    cut_over(replicat, "--prepare")
    pairs = asyncio.run(diff(ReplicatGroup.load(Home(replicat.home), "REP1"))).tables.values()
    assert [pair.table.has_replica_triggers for pair in pairs] == [False, False], "rows still go in sets"
    first = extract.files()[-1]
    noise = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 90000) n)"
    source.sql(*(f"INSERT INTO t VALUES ({number}, {noise})" for number in range(3)))
    replicat.sync()
    extract.run("trail purge", "--yes")
    assert first.exists()

    extract.run("trail release", "REP1-cutover", "--yes")
    extract.run("trail purge", "--yes")
    assert not first.exists()
    assert cut_over(replicat, "--prepare")["compared_in_full"] == ["public.t", "public.u"]

    replicat.run("cutover", "--cancel")
    assert replicat.target.value(TRIGGERS) == 0
    assert [path.name for path in (replicat.home / "dirdat" / "ext1.readers").iterdir()] == ["REP1"]


def test_ddl_on_either_side_before_the_seal_refuses(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both("CREATE VIEW one AS SELECT 1")
    with_tables(replicat, "t").extract.start()
    replicat.start()
    refusal = interrupted(replicat, "Sequences", then=(source, "CREATE INDEX i ON t (v)"))
    assert "still being written: public.t (1 schema change)" in refusal
    target.sql("CREATE INDEX i ON t (v)")
    assert "view public.one is missing" in interrupted(replicat, "Sequences", then=(target, "DROP VIEW one"))
    target.sql("CREATE VIEW one AS SELECT 1")

    assert cut_over(replicat)["may_start"]
    source.sql("ALTER TABLE t ALTER id DROP DEFAULT", "GRANT SELECT ON one TO PUBLIC")
    assert cut_over(replicat, expect=3)["stray_writes"]["public.t"]["schema change"]
    replicat.wait_until(lambda: replicat.table_status("t").get("problem"))
    assert target.value("INSERT INTO t DEFAULT VALUES RETURNING id") == 4


def test_a_view_that_the_source_has_refreshed_since_prepare_is_refreshed_again(pg_replicat):
    replicat, source, target = with_tables(pg_replicat, "t"), pg_replicat.source, pg_replicat.target
    replicat.on_both(
        "CREATE VIEW between_them AS SELECT 0::bigint AS v",
        "CREATE MATERIALIZED VIEW above AS SELECT v FROM between_them",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS v FROM t; CREATE UNIQUE INDEX ON total (v)",
        "CREATE OR REPLACE VIEW between_them AS SELECT v FROM total",
        "CREATE MATERIALIZED VIEW untouched AS SELECT sum(v) FROM t",
    )
    cut_over(replicat, "--prepare")
    source.sql("INSERT INTO t (v) VALUES (10)", "REFRESH MATERIALIZED VIEW CONCURRENTLY total")
    source.sql("REFRESH MATERIALIZED VIEW above")
    assert cut_over(replicat)["may_start"]
    assert target.sql("SELECT * FROM total, above, untouched") == [(16, 16, 6)]


@pytest.mark.newer_target
def test_what_only_a_dba_can_judge_refuses_until_it_is_accepted(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    role, url = login_role(target)
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v int)", "SELECT lo_create(0)")
    source.sql("CREATE OPERATOR === (FUNCTION = int4eq, LEFTARG = int, RIGHTARG = int)")
    target.sql("CREATE TABLE t (id int PRIMARY KEY, v int CHECK (v > 0))", f"ALTER TABLE t OWNER TO {role}")
    replicat.on_both("CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM t")
    replicat.extract.register(LOADED)
    report = cut_over(replicat.configure(url=url), expect=3)
    offers = ("".join(error["fix"].partition("--accept")[1:]) for error in report["errors"])
    options = shlex.split(" ".join(offers))
    operator = "public.===(integer,integer)"
    assert set(options) == {"--accept", "public.total", "pg_largeobject", "public.t.t_v_check", operator}

    report = cut_over(replicat, *options)
    assert report["may_start"]
    assert any(note.startswith("Accepted: ") and "t_v_check" in note for note in report["notes"])
