"""Machines are lost, with and without an archive."""

import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.archives import RemoteReplicat, archived
from tests.support.minio import FAULTS, StoreProxy
from tests.support.processes import PROJECT
from tests.support.replicat import Replicat
from tests.support.workload import churn, writers
from yb_extract.config.home import Home
from yb_extract.config.loader import EXTRACT, review_group
from yb_extract.daemon.state_folder import Handover, StateFolder
from yb_extract.trail import TrailReader
from yb_extract.trail.location import locate
from yb_extract.trail.recovery import find_end

pytestmark = pytest.mark.xdist_group("minio")
TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text)"
ACCOUNTS = 1500


def insert(source, first, last):
    source.sql(*(f"INSERT INTO t VALUES ({n}, 'row {n}')" for n in range(first, last + 1)))


def wait_for_beats(extract, count):
    beat = "SELECT token FROM yb_extract.heartbeat"
    for _ in range(count):
        last = extract.source.value(beat)
        extract.wait_until(lambda last=last: extract.source.value(beat) != last)


def scanned_keys(url, table):
    """The keys that the load's scan gave, without the load record that follows each change of a key."""
    records = archived(url, "load_begin", "load", "insert", "update", "delete")
    return [
        int(record.after["id"])
        for previous, record in pairwise(r for r in records if r.layout.table == table)
        if record.op == "load"
        if not (previous.op == "update" and previous.before and previous.after["id"] == record.after["id"])
    ]


@pytest.mark.timeout(3600)
def test_a_far_replicat_gets_each_transaction_once_while_homes_are_lost(
    pg_replicat, extract_on, minio, request
):
    seed, losses = request.config.option.fuzz_seed, request.config.option.lost_homes
    chance, source, url = random.Random(seed), pg_replicat.source, minio.new_archive()
    source.sql(
        "CREATE TABLE acct (id int PRIMARY KEY, bal int, note text, body text)",
        f"INSERT INTO acct SELECT g * 2, 100, 'n', repeat('b', 250) FROM generate_series(1, {ACCOUNTS}) g",
        "CREATE TABLE ledger (id bigserial PRIMARY KEY, noise text)",
        "ANALYZE",
    )
    slowly = f"LOADOPTIONS ROWSPERSECOND {ACCOUNTS * 3 // losses}, CHUNKKILOBYTES 8"
    lines = f"ARCHIVETRAIL {url}\nINITIALLOAD\n{slowly}\nLOADOPTIONS CONNECTIONS 2\nTABLE public.*;"

    def transaction(connection, generator):
        churn(connection, generator, ACCOUNTS)
        noise = generator.randbytes(generator.choice([10, 10, 10, 20_000])).hex()
        return connection.execute("INSERT INTO ledger (noise) VALUES (%s) RETURNING id", [noise]).fetchone()[
            0
        ]

    extract = pg_replicat.extract.register(lines, trail_options="MEGABYTES 1").start()
    replicat = RemoteReplicat(extract, pg_replicat.target, url)
    request.addfinalizer(replicat.kill)
    replicat.start().wait_until(lambda: replicat.table_status("ledger").get("state") == "live")
    losses_under_load = 0
    with (
        StoreProxy(minio, seed, share=0.2) as proxy,
        writers(source, transaction, seed, 1, 0.05) as committed,
    ):
        for loss in range(losses):
            old, fate = extract, chance.choice(["killed", "killed", "alive", "frozen"])
            losses_under_load += old.table_status("acct").get("state") == "loading"
            if fate == "killed":
                old.kill()
                shutil.rmtree(old.home)
            elif fate == "frozen":
                old.process.send_signal(signal.SIGSTOP)
            extract = extract_on(source, home=f"home{loss}").configure(lines, trail_options="MEGABYTES 1")
            extract.start("--take-over", env=proxy.env)
            if fate != "killed":
                old.process.send_signal(signal.SIGCONT)
                assert "YBX-4007" in old.wait_for_exit(3)
                shutil.rmtree(old.home)
            time.sleep(chance.uniform(0, 1.2))
    extract.kill()
    extract.catch_up()
    replicat.stop()
    replicat.catch_up()

    replicat.assert_equal("acct", "ledger")
    assert [
        int(record.after["id"]) for record in archived(url, "insert") if record.layout.table == "ledger"
    ] == (committed)
    assert all(earlier.commit_lsn < later.commit_lsn for earlier, later in pairwise(archived(url, "commit")))
    assert sorted(event.layout.table for event in archived(url, "load_begin")) == ["acct", "ledger"]
    scanned = scanned_keys(url, "acct")
    assert len(scanned) > ACCOUNTS / 2
    assert scanned == sorted(set(scanned))
    assert "asked the Extract to load" not in replicat.log
    assert losses_under_load >= 2
    assert set(proxy.faults) == set(FAULTS)
    replicat.run("trail verify")


def test_a_take_over_gets_what_was_not_archived_from_the_slot(extract, extract_on, minio):
    source, url = extract.source, minio.new_archive()
    source.sql(TABLE)
    extract.register(lines := f"ARCHIVETRAIL {url}\nTABLE public.*;")
    insert(source, 1, 3)
    extract.run("recover", "--yes")
    with StoreProxy(minio) as proxy:
        extract.start(env=proxy.env)
        insert(source, 4, 6)
        extract.wait_until(lambda: len(archived(url, "insert")) == 6)
        proxy.is_down = True
        insert(source, 7, 9)
        extract.wait_for_records(9, "insert")
        wait_for_beats(extract, 4)  # time for the slot to be told, if it wrongly were
        extract.kill()
    new = extract_on(source, home="new").configure(lines)
    assert "--take-over" in new.catch_up(expect=3).output
    assert "--take-over" in new.run("register", expect=3).output
    new.run("start", "--take-over", "--until-caught-up")
    assert [int(record.after["id"]) for record in archived(url, "insert")] == list(range(1, 10))
    assert not archived(url, "gap", "load_begin")
    for command in (
        ("start",),
        ("recover", "--yes"),
        ("unregister", "--yes"),
        ("alter", "--begin", "now", "--yes"),
    ):
        assert "YBX-4006" in extract.run(*command, expect=3).output
    assert len(source.slots()) == 1


def test_a_local_replicat_that_was_ahead_of_the_archive_is_loaded_again(pg_replicat, extract_on, minio):
    replicat, extract, source, url = pg_replicat, pg_replicat.extract, pg_replicat.source, minio.new_archive()
    source.sql(TABLE, "CREATE TABLE log (v text)", "ALTER TABLE log REPLICA IDENTITY FULL")
    extract.register(lines := f"ARCHIVETRAIL {url}\nTABLE public.*;")
    with StoreProxy(minio) as proxy:
        extract.start(env=proxy.env)
        replicat.start()
        insert(source, 1, 3)
        extract.wait_until(lambda: len(archived(url, "insert")) == 3)
        proxy.is_down = True
        insert(source, 4, 6)
        source.sql("INSERT INTO log VALUES ('once')", "ALTER TABLE t ADD w int", "UPDATE t SET w = id")
        source.sql("ALTER TABLE t RENAME v TO renamed", "UPDATE t SET renamed = 'new' WHERE id = 1")
        source.sql("CREATE TABLE late (id int PRIMARY KEY)", "INSERT INTO late VALUES (1)")
        source.sql("CREATE TABLE brief (id int PRIMARY KEY)", "INSERT INTO brief VALUES (1)")
        replicat.wait_until_equal("t", "log", "late", "brief")
        extract.kill()
        replicat.kill()
    source.sql("DELETE FROM t WHERE id = 5", "DELETE FROM late", "ALTER TABLE brief RENAME TO lasting")
    new = extract_on(source, home="new").configure(lines).start("--take-over")
    moved = Replicat(new, replicat.target)
    assert "asked the Extract to load" in moved.catch_up(expect=3).output
    moved.assert_equal("t", "log", "late", "lasting")
    assert [t["table"] for t in moved.info()["tables"] if t["state"] == "not captured"] == ["brief"]
    moved.configure("MAPEXCLUDE public.brief").catch_up()


def test_a_take_over_in_a_handover_that_the_archive_lacks_has_no_gap(extract, extract_on, minio):
    source, url = extract.source, minio.new_archive()
    source.sql(TABLE)
    extract.register(lines := f"ARCHIVETRAIL {url}\nTABLE public.*;")
    with StoreProxy(minio) as proxy:
        extract.start(env=proxy.env)
        insert(source, 1, 3)
        proxy.draw_fault = lambda _: ("cut" if len(source.slots()) > 1 else "", 0)
        created_micros = find_end(locate(extract.trail)[0]).state.registration.created_micros
        StateFolder(extract.home / "dirchk" / extract.name).requests.submit(Handover(created_micros))
        extract.wait_until(lambda: "it has moved to slot" in extract.log)
        insert(source, 4, 6)
        extract.wait_for_records(6, "insert")
        extract.kill()
    extract_on(source, home="new").configure(lines).run("start", "--take-over", "--until-caught-up")
    assert [int(record.after["id"]) for record in archived(url, "insert")] == list(range(1, 7))
    assert not archived(url, "gap", "load_begin")
    assert len(source.slots()) == 1


def test_table_remove_is_not_served_until_a_take_over_would_keep_it(pg_extract, extract_on, minio):
    extract, source, url = pg_extract, pg_extract.source, minio.new_archive()
    source.sql(TABLE)
    extract.register(lines := f"ARCHIVETRAIL {url}\nTABLE public.*;")
    with StoreProxy(minio) as proxy, ThreadPoolExecutor() as pool:
        extract.start(env=proxy.env)
        proxy.is_down = True
        removal = pool.submit(extract.run, "table remove", "public.t", "--yes")
        extract.wait_until(
            lambda: not source.value("SELECT count(*) FROM pg_publication_tables WHERE tablename = 't'")
        )
        wait_for_beats(extract, 10)
        was_early, proxy.is_down = removal.done(), False
        removal.result()
        extract.kill()
    assert not was_early
    insert(source, 1, 1)
    extract_on(source, home="new").configure(lines).run("start", "--take-over", "--until-caught-up")
    assert not archived(url, "insert", "load")


def test_without_an_archive_recover_begins_again_and_the_replicat_follows(pg_replicat, extract_on):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql(TABLE, "CREATE TABLE secret (id int PRIMARY KEY)", "CREATE TABLE gone (id int PRIMARY KEY)")
    extract.register().start()
    extract.run("table remove", "public.secret", "--yes")
    insert(source, 1, 3)
    replicat.start().wait_until_equal("t")
    lost_position = extract.records()[-1].position
    elsewhere = extract_on(source, home="typo")
    assert "is running at" in elsewhere.run("recover", "--yes", expect=3).output

    source.sql("INSERT INTO secret VALUES (1)")
    for turn in (1, 2):
        extract.kill()
        shutil.move(extract.trail.parent, kept := extract.home / f"lost{turn}")
        source.sql(f"DELETE FROM t WHERE id = {turn}", f"ALTER TABLE t ADD c{turn} int DEFAULT {turn}")
        source.sql("DROP TABLE IF EXISTS gone")
        assert "recover" in extract.catch_up(expect=3).output
        extract.run("recover", "--yes")
        replicat.wait_until_equal("t")
    replicat.wait_until(lambda: replicat.table_status("gone")["state"] == "not captured")
    assert not extract.records(table="secret")
    named = TrailReader(extract.trail, name="audit", after=lost_position)
    assert [record.op for record in named][:2] == ["layout", "gap"]
    assert len(source.slots()) == 1
    replicat.stop()

    shutil.copytree(kept, elsewhere.trail.parent, dirs_exist_ok=True)
    assert "YBX-4006" in elsewhere.run("start", "--take-over", expect=3).output
    other = extract_on(source, name="EXT2").register()
    assert "YBX-5003" in Replicat(other, replicat.target).catch_up(expect=3).output


@pytest.mark.parametrize("kind", ["", "UNLOGGED"])
def test_a_table_that_is_made_anew_while_the_trail_is_lost_is_not_green(pg_replicat, kind):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql(*(f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)" for t in "tu"))
    extract.register("INITIALLOAD\nTABLE public.*;")
    replicat.sync()
    shutil.move(extract.trail.parent, extract.home / "lost")
    source.sql("DROP TABLE t", f"CREATE {kind} TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (9)")
    extract.run("recover", "--yes")
    why = "while the trail was lost" if kind else "only the lost trail knew whether it was removed"
    assert why in replicat.catch_up(expect=3).output
    replicat.run("compare", expect=1)
    if kind:
        source.sql("ALTER TABLE t SET LOGGED")
    else:
        assert "table add" in extract.catch_up(expect=3).output
        extract.run("table add", "public.t")
    replicat.sync()
    replicat.assert_equal("t", "u")


@pytest.mark.parametrize("publication", ["", "PUBLICATION everything"])
def test_what_was_left_out_stays_out_when_the_trail_is_lost(postgres, pg_extract, publication):
    columns = "(id int PRIMARY KEY, ssn text)"
    postgres.sql(
        f"CREATE TABLE users {columns}; CREATE TABLE excluded (n int, pin text)",
        "CREATE TABLE removed (k int PRIMARY KEY, card text) PARTITION BY LIST (k)",
        "CREATE TABLE r1 PARTITION OF removed FOR VALUES IN (1); ALTER TABLE excluded REPLICA IDENTITY FULL",
        *["CREATE PUBLICATION everything FOR ALL TABLES"] * bool(publication),
    )
    tables = "TABLE public.u*, COLSEXCEPT (ssn);\nTABLE public.*;\nTABLEEXCLUDE public.excluded;"
    pg_extract.register(f"{publication}\nINITIALLOAD\n{tables}")
    postgres.sql("ALTER TABLE users RENAME TO people; ALTER TABLE excluded RENAME TO other")
    if publication:
        pg_extract.catch_up()
    pg_extract.run("table remove", "public.removed", "--yes")
    shutil.rmtree(pg_extract.home / "dirchk")
    shutil.move(pg_extract.trail.parent, pg_extract.home / "lost")
    if not publication:  # it waits for a decision
        postgres.sql("CREATE TABLE new (a int PRIMARY KEY); INSERT INTO new VALUES (1)")
    postgres.sql("CREATE TABLE r2 PARTITION OF removed FOR VALUES IN (2)")
    postgres.sql(*(f"INSERT INTO {name} VALUES (2, 'secret')" for name in ("people", "other", "removed")))
    postgres.sql("CREATE TABLE backup AS TABLE other; ALTER TABLE backup REPLICA IDENTITY FULL")
    for turn in (1, 2):
        pg_extract.run("recover", "--yes")
        pg_extract.catch_up(expect=0 if publication else 3)
        assert [(r.layout.table, r.after) for r in pg_extract.records("load")] == [("people", {"id": "2"})]
        if turn == 1:
            shutil.move(pg_extract.trail.parent, pg_extract.home / "lost again")
    pg_extract.run("unregister", "--yes")
    assert not postgres.value("SELECT to_regclass('yb_extract.heartbeat')")


@pytest.mark.parametrize("then", ["rename", "add", "register"])
def test_a_choice_that_was_only_queued_outlasts_the_machine(postgres, pg_extract, then):
    postgres.sql(*(f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)" for t in "tuv"))
    pg_extract.register()
    for name in "uv":
        pg_extract.run("table remove", f"public.{name}", "--yes")
    if then == "rename":
        postgres.sql("ALTER TABLE u RENAME TO w")
    elif then == "add":
        pg_extract.run("table add", "public.u")
    else:
        pg_extract.run("unregister", "--yes")
        pg_extract.register()
    for folder in ("dirdat", "dirchk"):
        shutil.rmtree(pg_extract.home / folder)
    pg_extract.run("recover", "--yes")
    assert {row.layout.table for row in pg_extract.records("load")} == {"t", *"u" * (then == "add")}


def test_an_old_copy_that_moves_in_while_the_trail_is_lost_is_judged(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE users (id int PRIMARY KEY, ssn text); INSERT INTO users VALUES (1, 'secret')",
        "CREATE SCHEMA attic; CREATE TABLE attic.bak AS TABLE users",
        "ALTER TABLE attic.bak ADD PRIMARY KEY (id)",
        "CREATE PUBLICATION p FOR ALL TABLES",
    )
    pg_extract.register("PUBLICATION p\nTABLE public.users, COLSEXCEPT (ssn);\nTABLE public.*;")
    postgres.sql("ALTER TABLE attic.bak SET SCHEMA public")
    shutil.rmtree(pg_extract.trail.parent)
    pg_extract.run("recover", "--yes")
    assert [row.after for row in pg_extract.records("load")] == [{"id": "1"}] * 2


def test_only_new_tables_are_taken_for_copies_after_a_lost_trail(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE users (id int PRIMARY KEY, email text); CREATE PUBLICATION p FOR ALL TABLES",
        "CREATE TABLE shops (id int PRIMARY KEY, email text) PARTITION BY LIST (id)",
        "CREATE TABLE shop PARTITION OF shops DEFAULT; INSERT INTO shops VALUES (1, 'open')",
    )
    lines = "TABLE public.users, COLSEXCEPT (email);\nTABLE public.*;\nTABLEEXCLUDE public.secret*;"
    pg_extract.register(f"PUBLICATION p\n{lines}")
    postgres.sql("CREATE TABLE secrets AS SELECT 'hush' AS pin, 1 AS n; CREATE TABLE bak AS TABLE secrets")
    postgres.sql("ALTER TABLE bak ADD PRIMARY KEY (n)")
    shutil.rmtree(pg_extract.trail.parent)
    pg_extract.run("recover", "--yes")
    assert [row.after for row in pg_extract.records("load")] == [{"id": "1", "email": "open"}]


def test_mapped_copies_follow_the_recovery_of_a_lost_trail(pg_replicat):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql(TABLE)
    extract.register()
    insert(source, 1, 3)
    maps = """MAP public.t, TARGET public.history, INSERTALLRECORDS;
              MAP public.t, TARGET public.some, FILTER (id > 1), COLMAP (id = id, loud = @STRUP (v));"""
    replicat.configure(maps=maps).sync()
    shutil.rmtree(extract.trail.parent)
    source.sql("DELETE FROM t WHERE id = 2")
    extract.run("recover", "--yes")
    source.sql("UPDATE t SET v = 'new' WHERE id = 3")
    replicat.sync()
    assert replicat.target.rows("some") == [{"id": "3", "loud": "NEW"}]
    operations = "SELECT string_agg(left(trail_operation, 1), '' ORDER BY trail_position) FROM history"
    assert replicat.target.value(operations) == "IIILIIU"


def test_recover_takes_the_archive_when_the_slot_is_lost_too(pg_extract, extract_on, minio):
    source, url = pg_extract.source, minio.new_archive()
    source.sql(TABLE)
    pg_extract.register(lines := f"ARCHIVETRAIL {url}\nTABLE public.*;").catch_up()
    insert(source, 1, 3)
    source.sql(f"SELECT pg_drop_replication_slot('{source.slots()[0]['slot_name']}')")
    new, before = extract_on(source, home="new").configure(lines), minio.objects(url)
    assert "YBX-4001" in new.run("start", "--take-over", expect=3).output
    assert minio.objects(url) == before
    new.run("recover", "--yes")
    assert len(archived(url, "load")) == 3


def test_the_variables_in_compose_yaml_give_its_extract_an_archive(monkeypatch):
    text = (PROJECT / "compose.yaml").read_text()
    for name, value in re.findall(r"^ +(SOURCE_URL|YB_EXTRACT_\w+): (.+)$", text, re.MULTILINE):
        monkeypatch.setenv(name, value)
    archive = review_group(Home(PROJECT), "EXT2", EXTRACT).settings.archive
    assert f"mkdir -p /data/{archive.parts[1]} " in text


@pytest.mark.parametrize("choice", ["add", "remove"])
def test_a_replicat_is_not_green_while_a_new_table_waits_for_a_decision(pg_replicat, choice):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    extract.register()
    replicat.sync()
    shutil.move(extract.trail.parent, extract.home / "lost")
    source.sql("CREATE TABLE new (a int PRIMARY KEY); INSERT INTO new VALUES (1)")
    extract.run("recover", "--yes")
    for group in (extract, replicat):
        assert "public.new is not captured" in group.catch_up(expect=3).output
    extract.run(f"table {choice}", "public.new", *["--yes"] * (choice == "remove"))
    replicat.sync()
    assert replicat.is_equal("new") == (choice == "add")
