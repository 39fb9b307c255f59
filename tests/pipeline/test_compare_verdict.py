"""`compare` is green only if all that the files ask for is right, and each way out that it gives works."""

import shutil
from contextlib import closing

import pytest

from tests.pipeline.test_compare import differences
from tests.support.replicat import LOADED, Replicat
from tests.support.servers import fresh_database
from tests.support.sources import Source


def unequal(report):
    """What is said of each table that is not equal."""
    return {
        table["table"]: " ".join([table["not_compared"], *(p["message"] for p in table["problems"])]).strip()
        for table in report["tables"]
        if table["not_compared"] or table["problems"] or table["differing_rows"]
    }


def assert_said(report, **words):
    found = unequal(report)
    assert found.keys() == words.keys(), found
    assert all(text in found[table] for table, text in words.items()), found


def run_fixes(replicat, report):
    replicat.target.sql(*(p["sql"] for table in report["tables"] for p in table["problems"] if p["sql"]))


def create(server, *tables):
    server.sql(*(f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)" for t in tables))


def test_a_table_that_no_longer_arrives_is_a_difference_unless_that_was_meant(pg_replicat):
    replicat, source, extract = pg_replicat, pg_replicat.source, pg_replicat.extract
    create(source, "t", "added", "again", "removed", "retired", "dropped", "unlisted", "never")
    lines = "INITIALLOAD\nTABLE public.t;\nTABLE public.dropped;\nTABLE public.retired;"
    extract.register(f"{lines}\nTABLE public.unlisted;")
    extract.run("table add", "public.added", "public.again", "public.removed")
    replicat.sync()
    extract.run("table remove", "public.removed", "public.retired", "--yes")
    extract.catch_up()
    source.sql("DROP TABLE dropped, retired")
    extract.configure(lines).catch_up()
    assert replicat.report("compare")["ok"], "the Replicat has yet to hear that they left"
    replicat.catch_up()
    assert replicat.report("compare")["ok"]

    source.sql("DROP TABLE again")
    create(source, "again")
    replicat.sync()
    extract.configure(f"{lines}\nTABLE public.tt;")
    complaint = extract.catch_up(expect=3).stderr
    assert "the source has no such table" in complaint
    assert "table remove" not in complaint, "it would find no table to remove"
    replicat.configure(maps="MAP *.*, TARGET *.*;\nMAP public.never, TARGET *.*;\nMAP public.no, TARGET *.*;")
    assert_said(
        replicat.report("compare", expect=1),
        again="it was delivered, and EXT1 does not capture it",
        never="a MAP statement names it, and EXT1 does not capture it",
        no="a MAP statement names it, and the source has no such table",
        tt="a TABLE statement names it, and the source has no such table",
    )

    extract.configure("INITIALLOAD\nTABLE public.t;\nTABLEEXCLUDE public.removed").run("unregister", "--yes")
    shutil.rmtree(extract.trail.parent)
    extract.register().catch_up()
    replicat.configure("MAPEXCLUDE public.unlisted\nMAPEXCLUDE public.again\nALLOW REPLACEROWS")
    assert "from another trail" in replicat.run("compare", expect=3).stderr
    replicat.run("unregister", "--yes")
    replicat.catch_up()
    replicat.target.sql("DELETE FROM added")
    report = replicat.report("compare", "--repair", expect=1)
    assert_said(report, added="the target has its table, and EXT1 does not capture it")
    assert report["queued"] == []
    assert "`yb-extract table add EXT1 public.added`" in report["tables"][0]["fix"]
    extract.run("table add", "public.added")
    replicat.sync()
    assert len(replicat.report("compare")["tables"]) == 2

    source.sql(f"SELECT pg_drop_replication_slot('{extract.info()['slot']}')")
    assert_said(replicat.report("compare", expect=1), added="lost its slot", t="lost its slot")


def test_a_table_that_a_new_slot_cannot_take_turns_the_replicat_red(pg_replicat):
    replicat, source, extract = pg_replicat, pg_replicat.source, pg_replicat.extract
    create(source, "t", "dropped", "unfit")
    extract.register("INITIALLOAD\nTABLE public.*;")
    replicat.sync()
    extract.run("unregister", "--yes")
    source.sql("DROP TABLE dropped; ALTER TABLE unfit SET UNLOGGED")
    extract.run("register", "--yes")
    extract.catch_up(expect=3)
    said = replicat.run("start", "--until-caught-up", expect=3).stderr.splitlines()
    [error] = [line for line in said if "its copy no longer follows the source" in line]
    assert "public.unfit" in error
    assert "it is unlogged" in error


def test_parents_return_the_same_rows_on_both_ends(replicat):
    source, target = replicat.source, replicat.target
    source.sql(
        "CREATE TABLE ev (id int, m int, PRIMARY KEY (id, m)) PARTITION BY LIST (m)",
        *(f"CREATE TABLE ev{m} PARTITION OF ev FOR VALUES IN ({m})" for m in (1, 2, 3, 5)),
        "CREATE TABLE ev4 PARTITION OF ev FOR VALUES IN (4) PARTITION BY RANGE (id)",
        "CREATE TABLE ev4a PARTITION OF ev4 DEFAULT",
        "INSERT INTO ev SELECT 1, generate_series(1, 5)",
    )
    replicat.extract.register(LOADED)
    apart = "MAP public.ev?, TARGET public.*;\nMAP public.ev4a, TARGET public.*;"
    replicat.configure("MAPEXCLUDE public.ev5\nMAPEXCLUDE public.ev\nMAPEXCLUDE public.ev4", apart).sync()
    replicat.configure("MAPEXCLUDE public.ev5")
    report = replicat.report("compare", "--repair", expect=1)
    assert_said(report, ev="the target has no table public.ev", ev4="the target has no table public.ev4")
    assert report["queued"] == []
    run_fixes(replicat, report)
    assert len(replicat.report("compare", "public.ev")["tables"]) == 4

    source.sql("ALTER TABLE ev DETACH PARTITION ev2")
    target.sql(
        "ALTER TABLE ev DETACH PARTITION ev1; ALTER TABLE ev1 ADD mine text; ALTER TABLE ev ADD its int",
        "CREATE TABLE ev5 PARTITION OF ev FOR VALUES IN (5); INSERT INTO ev VALUES (1, 5)",
        "CREATE TABLE spare PARTITION OF ev DEFAULT",
    )
    report = replicat.report("compare", expect=1)
    assert [problem["message"] for problem in report["tables"][0]["problems"]] == [
        "on the target it also returns the rows of public.ev2, which is no partition of it at the source",
        "on the target it lacks the partitions public.ev1",
    ]
    run_fixes(replicat, report)
    replicat.run("compare")
    assert target.sql("SELECT id, m FROM ev2") == source.sql("TABLE ev2")
    query = "SELECT id, m FROM ev ORDER BY m"
    assert target.sql(query) == source.sql(query)


def test_children_and_dropped_partitions(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    create(source, "t", "base")
    replicat.on_both(
        "CREATE TABLE ev (m int PRIMARY KEY) PARTITION BY LIST (m)",
        "CREATE TABLE ev1 PARTITION OF ev FOR VALUES IN (1)",
    )
    source.sql(
        "CREATE TABLE kid () INHERITS (base); ALTER TABLE kid REPLICA IDENTITY FULL",
        "CREATE TABLE overlooked (PRIMARY KEY (id)) INHERITS (base)",
        "CREATE TABLE flat (m int PRIMARY KEY) PARTITION BY LIST (m)",
        "INSERT INTO kid VALUES (2); INSERT INTO ev VALUES (1)",
    )
    target.sql("CREATE TABLE flat (m int)")
    lines = "INITIALLOAD\n" + "".join(f"TABLE public.{t};\n" for t in ("t", "base", "kid", "ev", "flat"))
    replicat.extract.register(lines)
    replicat.sync()
    source.sql("DROP TABLE ev1")
    target.sql("CREATE TABLE ours () INHERITS (t); INSERT INTO ours VALUES (9)")
    replicat.sync()
    target.sql("ALTER TABLE kid NO INHERIT base; ALTER TABLE ev ATTACH PARTITION ev1 FOR VALUES IN (1)")

    report = replicat.report("compare", expect=1)
    assert_said(
        report,
        base="public.overlooked, and EXT1 does not capture it on the target public.kid does not inherit",
        ev="also returns the rows of public.ev1",
        flat="is not partitioned on the target",
        t="also returns the rows of public.ours",
    )
    run_fixes(replicat, report)
    replicat.extract.configure(f"{lines}TABLEEXCLUDE public.overlooked")
    replicat.run("compare")
    assert target.sql("SELECT id FROM base ORDER BY id") == [(1,), (2,)]
    assert target.sql("SELECT * FROM ours, ev1") == [(9, 1)]


def test_compare_is_not_green_while_the_replicat_reports_a_problem(pg_replicat):
    replicat = pg_replicat
    replicat.on_both(
        "CREATE TABLE ev (m int PRIMARY KEY) PARTITION BY LIST (m)",
        *(f"CREATE TABLE ev{m} PARTITION OF ev FOR VALUES IN ({m})" for m in (1, 2)),
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.source.sql("DROP TABLE ev1")
    replicat.target.sql("CREATE VIEW theirs AS TABLE ev1")
    replicat.configure("ALLOW DROPTABLE").sync(expect=3)

    report = replicat.report("compare", "public.ev", expect=1)
    assert_said(report, ev1="it was dropped at the source, and cannot be here")
    replicat.target.sql("DROP VIEW theirs")
    replicat.sync()
    replicat.run("compare")
    assert replicat.target.value("SELECT to_regclass('ev1')") is None


def test_generated_columns(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    if int(target.value("SHOW server_version_num")) < 130000:
        pytest.skip("the target cannot generate a column")
    table, twice = (
        "CREATE TABLE {} (id int PRIMARY KEY, n int, g int {})",
        "GENERATED ALWAYS AS (n * 2) STORED",
    )
    ends = {
        "lacking": (twice, None),
        "listed": (twice, None),
        "secret": (twice, None),
        "same": (twice, twice),
        "other": (twice, twice.replace("2", "3")),
        "plain": (twice, ""),
        "theirs": ("", ""),
    }
    for name, (ours, theirs) in ends.items():
        source.sql(table.format(name, ours), f"INSERT INTO {name} VALUES (1, 5)")
        if theirs is not None:
            target.sql(table.format(name, theirs))
    replicat.extract.register(
        f"{LOADED}\nTABLE public.listed, COLS (id, n);\nTABLE public.secret, COLSEXCEPT (n);"
    )
    replicat.sync(expect=3)
    target.sql(f"ALTER TABLE theirs DROP g, ADD g int {twice}; ALTER TABLE lacking DROP g")
    source.sql("UPDATE same SET n = 6")
    replicat.extract.catch_up()

    report = replicat.report("compare", "--repair", expect=1)
    assert_said(
        report,
        lacking="the target lacks the generated column g",
        other="the target generates other values in g",
        plain="the source generates g and does not send it",
        theirs="the target generates g itself",
    )
    assert report["queued"] == []
    run_fixes(replicat, report)
    target.sql("UPDATE other SET n = 0")
    report = replicat.report("compare", "--repair", expect=1)
    assert (unequal(report), report["queued"]) == (
        {"other": "", "theirs": ""},
        ["public.other", "public.theirs"],
    )
    replicat.sync()
    replicat.run("compare")
    replicat.assert_equal("lacking", "same", "theirs")
    assert all(map(replicat.is_equal, ("other", "plain")))


def test_money_is_compared_as_an_amount(extract_on, yen_postgres):
    source = yen_postgres
    source.sql(
        "CREATE DATABASE copy",
        "CREATE TABLE t (id int PRIMARY KEY, price money); INSERT INTO t VALUES (1, 1234), (2, 0)",
        "CREATE TABLE many (id int PRIMARY KEY, prices money[]); INSERT INTO many VALUES (1, '{5}')",
    )
    with closing(Source(f"{source.url.rpartition('/')[0]}/copy")) as target:
        replicat = Replicat(extract_on(source).register(LOADED), target)
        replicat.sync()
        target.sql("ALTER DATABASE copy SET lc_monetary = 'C'")
        report = replicat.report("compare", "--repair", expect=1)
        assert_said(report, t="other amounts of money", many="other amounts of money")
        assert (differences(report), report["queued"]) == ([("t", "different", "1", "price")], [])
        run_fixes(replicat, report)
        replicat.run("compare")


def test_a_type_that_changes_values_is_named_and_not_reloaded(pg_replicat):
    replicat = pg_replicat
    replicat.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, f float8, n numeric(10, 4), wider int)",
        "INSERT INTO t VALUES (1, 0.5, 1.25, 1)",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.source.sql("UPDATE t SET f = 0.1, n = 1.2345")
    replicat.sync()
    replicat.target.sql(
        "ALTER TABLE t ALTER f TYPE real, ALTER n TYPE numeric(10, 2), ALTER wider TYPE bigint"
    )

    report = replicat.report("compare", "--repair", expect=1)
    assert (differences(report), report["queued"]) == ([("t", "different", "1", "f", "n")], [])
    run_fixes(replicat, report)
    assert replicat.report("compare", "--repair", expect=1)["queued"] == ["public.t"]
    replicat.sync()
    replicat.run("compare")


def test_values_of_another_type_are_compared_as_a_correct_copy_holds_them(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE t (id numeric PRIMARY KEY, n numeric, f float8, at timestamp, s text, b bool)",
        "INSERT INTO t VALUES (1.5, 1.25, 0.5, '2020-01-01', 'abc', true), (2, NULL, NULL, NULL, NULL, NULL)",
        "CREATE TABLE log (n numeric); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO log VALUES (1), (1.0), (2)",
    )
    target.sql(
        "CREATE DOMAIN fixed AS numeric(10, 4); CREATE TABLE log (n fixed)",
        "CREATE TABLE t (id numeric(5, 2) PRIMARY KEY, n fixed, f real, at date, s varchar(3), b varchar(5))",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.run("compare")

    source.sql("UPDATE t SET n = 1.23456, f = 0.1, at = '2020-01-01 12:00', s = 'abc ' WHERE id = 1.5")
    replicat.extract.catch_up()
    assert replicat.report("compare")["tables"][1]["rows_in_flight"] == 1
    replicat.configure("ALLOW ROUNDING").catch_up()
    assert replicat.report("compare")["tables"][1]["rows_in_flight"] == 0
    report = replicat.configure().report("compare", expect=1)
    assert differences(report) == [("t", "different", "1.5", "n", "f", "at", "s")]

    source.sql("UPDATE t SET s = 'abcd' WHERE id = 1.5; INSERT INTO log VALUES (1e9)")
    target.sql("UPDATE t SET n = n + 0.0001")
    report = replicat.configure("ALLOW ROUNDING").report("compare", expect=1)
    assert differences(report) == [("t", "different", "1.5", "n", "s")]
    assert_said(report, t="", log="numeric field overflow")
    assert report["tables"][1]["needs_reload"]


def test_postgres_11_prints_floats_its_own_way_and_takes_the_fixes(pg_extract, postgres_11_url):
    with fresh_database(postgres_11_url) as url, closing(Source(url)) as target:
        replicat = Replicat(pg_extract, target)
        replicat.source.sql(
            "CREATE TABLE ev (id int PRIMARY KEY, f float8, fs real[]) PARTITION BY LIST (id)",
            "CREATE TABLE ev1 PARTITION OF ev DEFAULT",
            "INSERT INTO ev VALUES (1, 0.1, '{0.1,NULL}'), (2, 'inf'::float8 - 'inf', '{}'), (3, NULL, NULL)",
        )
        pg_extract.register(LOADED)
        replicat.configure("MAPEXCLUDE public.ev", "MAP public.ev1, TARGET public.*;").sync()
        run_fixes(replicat, replicat.configure().report("compare", expect=1))
        replicat.run("compare")
        target.sql("UPDATE ev SET f = 0.10000000000000002 WHERE id = 1; UPDATE ev SET fs = NULL WHERE id = 2")
        assert differences(replicat.report("compare", expect=1)) == [
            ("ev1", "different", "1", "f"),
            ("ev1", "different", "2", "fs"),
        ]


def test_switches_account_for_kept_rows_and_for_nothing_else(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    for table in ("archive", "frozen", "plain"):
        source.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v int)")
        source.sql(f"INSERT INTO {table} SELECT generate_series(1, 100), 0")
    replicat.extract.register(
        "INITIALLOAD\nTABLE public.plain;\nIGNOREDELETES\nTABLE public.archive;\n"
        "GETDELETES\nIGNOREUPDATES\nTABLE public.frozen;"
    )
    replicat.sync()
    source.sql("DELETE FROM archive WHERE id > 1")
    replicat.sync()
    kept = "apart from 99 that only the target keeps, under IGNOREDELETES or IGNORETRUNCATES"
    assert replicat.run("compare", "--repair").stdout.splitlines() == [
        f"3 tables are equal: 201 rows, {kept}",
        f"REP1: source and target are equal, {kept}.",
    ]

    source.sql("UPDATE frozen SET v = 1 WHERE id = 7")
    target.sql("UPDATE archive SET v = 1 WHERE id = 1")
    assert replicat.run("compare", "--repair", expect=1).stdout.splitlines()[:7] == [
        f"public.archive: 1 rows, 1 DIFFER, {kept}",
        "  different  (id='1') in v",
        "  fix: --repair reloads it",
        "public.frozen: 100 rows, 1 DIFFER",
        "  different  (id='7') in v",
        "  fix: --repair reloads it, but it may differ by design: IGNOREUPDATES leaves out changes",
        "1 table is equal: 100 rows",
    ]
    replicat.sync()
    assert [table["rows_kept"] for table in replicat.report("compare")["tables"]] == [99, 0, 0]


def test_repair_lets_one_load_replace_rows_that_are_not_ours(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    create(replicat.source, "t")
    replicat.extract.register(LOADED).start()
    replicat.start().wait_until_equal("t")
    target.sql("INSERT INTO t VALUES (2)")
    assert replicat.report("compare", "--repair", expect=1)["queued"] == ["public.t"]
    replicat.wait_until_equal("t")

    target.sql("INSERT INTO t VALUES (3)")
    replicat.extract.run("reload", "public.t")
    replicat.wait_until(lambda: replicat.table_status("t").get("state") == "stale")
    report = replicat.report("compare", "--repair", expect=1)
    assert (report["queued"], report["released"]) == ([], ["public.t"])
    replicat.wait_until_equal("t")
    replicat.run("compare")


def test_a_change_in_flight_excuses_only_what_it_will_put_right(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    create(source, "t", "unpublished")
    source.sql(
        "CREATE TABLE log (note text); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO log VALUES ('a'), ('a')",
        "CREATE TABLE twins (id int PRIMARY KEY, k int); ALTER TABLE twins REPLICA IDENTITY FULL",
        "INSERT INTO twins VALUES (1, 1)",
        "CREATE PUBLICATION p FOR TABLE t, unpublished, log, twins",
    )
    replicat.extract.register(f"PUBLICATION p\n{LOADED}")
    replicat.configure(maps="MAP *.*, TARGET *.*;\nMAP public.twins, TARGET *.*, KEYCOLS (k);").sync()
    target.sql("DELETE FROM log; UPDATE twins SET id = 7; ALTER TABLE t ADD CHECK (id < 2)")
    source.sql("INSERT INTO t VALUES (2)", "INSERT INTO log VALUES ('a'); INSERT INTO twins VALUES (2, 1)")
    replicat.sync(expect=3)
    source.sql("ALTER PUBLICATION p DROP TABLE unpublished")

    report = replicat.report("compare", expect=1)
    assert_said(report, t="REP1 has stopped on an error", unpublished="no longer published", log="", twins="")
    assert differences(report) == [
        *[("log", "missing", "a")] * 2,
        ("twins", "extra", "7"),
        ("twins", "missing", "1"),
    ]
