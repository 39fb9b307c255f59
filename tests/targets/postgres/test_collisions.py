"""Rows that the target does not expect, or will not take."""

import json
import re

import pytest

from tests.support.processes import FRESH
from tests.support.replicat import LOADED


def loaded(replicat, rows="(1, 'a'), (2, 'b'), (3, 'c')"):
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, v text)", f"INSERT INTO t VALUES {rows}")
    replicat.extract.register(LOADED)
    replicat.sync()
    return replicat.source, replicat.target


def counts(replicat):
    return replicat.info()["tables"][0]["counts"]


def test_a_collision_stops_after_the_last_good_transaction(replicat):
    source, target = loaded(replicat)
    target.sql("INSERT INTO t VALUES (5, 'ours')", "DELETE FROM t WHERE id = 2")
    source.sql(
        "INSERT INTO t VALUES (4, 'd')",
        "INSERT INTO t VALUES (6, 'f'), (5, 'e')",
        "UPDATE t SET v = 'B' WHERE id = 2",
    )
    said = replicat.sync(expect=3).stderr
    position = replicat.extract.records("insert")[-1].position
    assert f"YBX-7001 the insert of public.t (id='5') at {position}" in said
    assert "there already" in said
    assert target.sql("SELECT id FROM t ORDER BY id") == [(1,), (3,), (4,), (5,)]
    assert replicat.info()["status"] == "ABENDED"

    target.sql("DELETE FROM t WHERE id = 5")
    said = replicat.catch_up(expect=3).stderr
    assert "the update of public.t (id='2')" in said
    assert "the row is missing" in said

    replicat.extract.run("reload", "public.t")
    replicat.sync()
    replicat.assert_equal("t")


@pytest.mark.parametrize("has_index", [True, False])
def test_one_duplicate_among_many_inserts_is_named_or_resolved(pg_replicat, has_index):
    source, target = loaded(pg_replicat)
    if not has_index:
        target.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    target.sql("INSERT INTO t VALUES (700, 'ours')")
    source.sql("INSERT INTO t SELECT g, 'theirs' FROM generate_series(10, 1000) g")
    assert "YBX-7001 the insert of public.t (id='700')" in pg_replicat.sync(expect=3).stderr
    assert target.value("SELECT count(*) FROM t") == 4

    pg_replicat.configure("HANDLECOLLISIONS").catch_up()
    pg_replicat.assert_equal("t")
    assert counts(pg_replicat)["collision"] == 1


def test_a_row_that_came_and_went_still_collides(pg_replicat):
    source, target = loaded(pg_replicat)
    target.sql("INSERT INTO t VALUES (9, 'ours')")
    source.sql("INSERT INTO t VALUES (9, 'x')", "DELETE FROM t WHERE id = 9")

    assert "the insert of public.t (id='9')" in pg_replicat.sync(expect=3).stderr


def test_a_silent_truncate_explains_its_collisions(replicat_between):
    replicat = replicat_between("2026.1")
    source, _ = loaded(replicat)
    replicat.extract.configure("HEARTBEATINTERVAL 1 SECONDS\nTABLE *.*;").start()
    source.sql("INSERT INTO t VALUES (4, 'd')")
    replicat.start().wait_until_equal("t")
    source.sql("BEGIN; TRUNCATE t; INSERT INTO t VALUES (1, 'again'); COMMIT")
    replicat.wait_until_equal("t")

    assert "the trail explains it further on" in replicat.log
    assert replicat.status()["status"] == "RUNNING"


def test_a_collision_waits_for_an_extract_that_is_restarting(pg_replicat):
    source, target = loaded(pg_replicat)
    target.sql("DELETE FROM t")
    source.sql("UPDATE t SET v = 'z'")
    pg_replicat.extract.catch_up()
    pg_replicat.launch().wait_until(
        lambda: "next catalog reading" in (pg_replicat.status().get("waiting_for") or "")
    )
    pg_replicat.extract.run("reload", "public.t")
    pg_replicat.extract.start()

    pg_replicat.wait_until_equal("t")


def test_handlecollisions_resolves_by_the_key_and_counts(replicat):
    source, target = loaded(replicat, "(1, 'a'), (2, 'b'), (3, 'c'), (4, 'd')")
    target.sql("INSERT INTO t VALUES (5, 'ours'), (40, 'ours')", "DELETE FROM t WHERE id IN (2, 3)")
    source.sql(
        "INSERT INTO t VALUES (5, 'e')",
        "UPDATE t SET v = 'B' WHERE id = 2",
        "DELETE FROM t WHERE id = 3",
        "UPDATE t SET id = 40 WHERE id = 4",
        "UPDATE t SET v = 'A' WHERE id = 1",
    )
    replicat.configure("HANDLECOLLISIONS").sync()

    replicat.assert_equal("t")
    assert counts(replicat)["collision"] == 4


def test_reperror_discards_only_the_bad_rows(pg_replicat):
    replicat = pg_replicat
    source, target = loaded(replicat)
    target.sql("ALTER TABLE t ALTER v TYPE varchar(3), ADD CHECK (id <> 700)")
    source.sql(
        "INSERT INTO t SELECT g, CASE g WHEN 50 THEN 'too long' ELSE 'v' END FROM generate_series(4, 900) g"
    )
    said = replicat.sync(expect=3).stderr
    assert "YBX-7002 the insert of public.t (id='50')" in said
    assert "value too long" in said

    replicat.configure("REPERROR (DEFAULT, DISCARD)\nREPERROR (23514, ABEND)\nDISCARDFILE other.dsc")
    assert "(id='700')" in replicat.catch_up(expect=3).stderr
    assert len(target.rows("t")) == 3

    replicat.configure("REPERROR (DEFAULT, DISCARD)").catch_up(expect=3)
    discards = replicat.home / "dirrpt" / "REP1.dsc"
    lines = [json.loads(line) for line in discards.read_text().splitlines()]
    assert [(line["after"], line["sqlstate"]) for line in lines] == [
        ({"id": "50", "v": "too long"}, "22001"),
        ({"id": "700", "v": "v"}, "23514"),
    ]
    assert discards.stat().st_mode & 0o077 == 0
    assert target.rows("t") == source.rows("t", where="id NOT IN (50, 700)")
    assert (counts(replicat)["insert"], counts(replicat)["discard"]) == (895, 2)

    assert "discarded or skipped: 2" in replicat.configure().catch_up(expect=3).stderr
    assert "discarded or skipped" in replicat.info()["tables"][0]["problem"]
    source.sql("TRUNCATE t")
    replicat.sync()


def test_index_changes_on_the_target_are_noticed_while_running(replicat):
    source, target = replicat.source, replicat.target
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text, code text UNIQUE)")
    target.sql("CREATE TABLE t (id int, v text, code text UNIQUE); CREATE UNIQUE INDEX by_id ON t (id)")
    replicat.extract.register(LOADED).start()
    source.sql("INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    replicat.start().wait_until_equal("t")

    def warnings():
        return " ".join(warning["message"] for warning in replicat.status()["warnings"])

    assert warnings() == ""
    target.sql("CREATE UNIQUE INDEX by_v ON t (v)")
    replicat.wait_until(lambda: "the source lacks the unique index by_v" in warnings())
    source.sql("CREATE UNIQUE INDEX ON t (v)")
    replicat.wait_until(lambda: warnings() == "")
    target.sql("DROP INDEX by_id")
    source.sql("UPDATE t SET v = v || v", "UPDATE t SET id = 3 WHERE id = 2")
    replicat.wait_until(lambda: "no unique index backs the key (id)" in warnings())
    replicat.wait_until_equal("t")

    target.sql("INSERT INTO t VALUES (7, 'ours')")
    source.sql("INSERT INTO t VALUES (7, 'theirs')")
    assert "(id='7')" in replicat.wait_for_exit(3)


def test_info_names_the_lock_that_holds_us_up(replicat):
    source, target = loaded(replicat)
    replicat.extract.start()
    replicat.configure("TARGETTIMEOUT 2 SECONDS").start()
    with target.connect() as dba, dba.transaction():
        dba.execute("CREATE INDEX ON t (v)")
        source.sql("INSERT INTO t VALUES (4, 'd')")
        replicat.wait_until(
            lambda: replicat.status()["waiting_for"] and replicat.status()["lag_seconds"] > 4.5
        )
        shown = replicat.run("info").stdout
    replicat.wait_until_equal("t")

    assert "a lock on public.t, held by process" in shown
    assert "CREATE INDEX" in shown
    assert replicat.status()["reconnects"] == 0


@pytest.mark.parametrize("lines", ["", "HANDLECOLLISIONS"])
@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    "taker",
    ["UPDATE t SET id = 1.00 WHERE id = 5", "INSERT INTO t VALUES (1.00); DELETE FROM t WHERE id = 1"],
)
def test_a_vacated_key_in_another_spelling_is_no_collision(pg_replicat, lines, has_index, taker):
    source, target = pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE t (id numeric PRIMARY KEY, v text); ALTER TABLE t ALTER v SET STORAGE EXTERNAL",
        "INSERT INTO t VALUES (1.0, repeat('not sent again', 1000)), (5, 'five')",
    )
    pg_replicat.extract.register(LOADED)
    pg_replicat.configure(lines).sync()
    if not has_index:
        target.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    source.sql("UPDATE t SET id = 2 WHERE id = 1", taker)
    pg_replicat.sync()
    pg_replicat.assert_equal("t")
    assert not counts(pg_replicat).get("collision")


def test_a_failed_row_keeps_no_earlier_session_in_memory(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(*(f"CREATE TABLE t{n} (id int PRIMARY KEY); INSERT INTO t{n} VALUES (1)" for n in range(4)))
    source.sql("CREATE PUBLICATION p FOR ALL TABLES")
    replicat.extract.register("PUBLICATION p\nINITIALLOAD\nTABLE public.*;")
    replicat.sync()
    for n in range(4):  # only a late gap explains each insert
        source.sql(f"ALTER TABLE t{n} SET UNLOGGED; DELETE FROM t{n}; ALTER TABLE t{n} SET LOGGED")
        source.sql(f"INSERT INTO t{n} VALUES (1)")
    replicat.extract.catch_up()
    replicat.launch("--until-caught-up", program="tests.support.counting_sessions", env=FRESH).wait_for_exit(
        0
    )
    held = [int(count) for count in re.findall(r"sessions held: (\d+)", replicat.log)]
    assert len(held) > 4
    assert max(held) <= 1
