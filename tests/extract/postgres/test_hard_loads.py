"""The ways in which a chunk and the stream can both miss a row."""

import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from tests.support.servers import quick_postgres
from tests.support.sources import Source
from tests.support.waiting import wait_for
from tests.support.workload import writers

SLOW = "LOADOPTIONS ROWSPERSECOND 200\nTABLE public.*;"


@pytest.fixture
def lagging():
    """A server whose synchronous standby never answers. A commit that waits for it shows once cancelled."""
    with quick_postgres(synchronous_standby_names="absent", synchronous_commit="local") as server:
        source = Source(server.url)
        source.sql(
            "CREATE TABLE t (id int PRIMARY KEY, v text)",
            "INSERT INTO t SELECT g, 'old' FROM generate_series(1, 400) g",
        )
        yield source
        source.close()


@contextmanager
def invisible_commit(source, statement):
    with source.connect() as held:
        committing = threading.Thread(target=held.execute, args=[f"SET synchronous_commit = on; {statement}"])
        waits = (
            f"SELECT 1 FROM pg_stat_activity WHERE pid = {held.info.backend_pid} AND wait_event = 'SyncRep'"
        )
        cancel = f"SELECT pg_cancel_backend({held.info.backend_pid})"
        committing.start()
        try:
            wait_for(lambda: source.sql(waits))
            yield
        finally:
            source.sql(cancel)
            committing.join()


def test_a_commit_that_is_streamed_before_it_is_visible_is_not_overwritten(lagging, extract_on):
    extract = extract_on(lagging).register(f"INITIALLOAD\n{SLOW}").start()
    extract.wait_for_records(1, "load")
    with invisible_commit(lagging, "UPDATE t SET v = 'new' WHERE id = 400"):
        extract.wait_for_records(1, "update")
        assert lagging.value("SELECT v FROM t WHERE id = 400") == "old"
        extract.wait_until(
            lambda: "open transaction" in extract.table_status("t")["reason"] or extract.records("load_end")
        )

    extract.wait_for_records(1, "load_end")
    extract.assert_equal("t")


def test_a_load_ends_although_some_commit_is_always_invisible(lagging, extract_on):
    extract = extract_on(lagging).register(f"INITIALLOAD\n{SLOW}").start()
    deadline = time.monotonic() + 60
    with ExitStack() as older:
        for turn in count():
            assert time.monotonic() < deadline, extract.log
            with ExitStack() as newer:
                newer.enter_context(
                    invisible_commit(lagging, f"UPDATE t SET v = '{turn}' WHERE id = {turn % 400 + 1}")
                )
                older.close()
                older.push(newer.pop_all())
            if extract.records("load_end"):
                break
    extract.wait_for_records(turn + 1, "update")
    extract.assert_equal("t")


def test_ddl_that_is_streamed_before_it_is_visible_is_not_guessed_at(lagging, extract_on):
    extract = extract_on(lagging).register().start()
    with invisible_commit(lagging, "ALTER TABLE t DROP v, ADD v text; INSERT INTO t VALUES (0, 'kept')"):
        extract.wait_for_records(1, "insert")
    extract.wait_for_records(1, "load_end")
    extract.assert_equal("t")


@pytest.mark.parametrize("rows_moved", [3, 2500])
def test_rows_that_move_into_the_finished_range_are_fetched_after_a_crash(postgres, pg_extract, rows_moved):
    postgres.sql(
        "CREATE TABLE t (id int PRIMARY KEY, body text)",
        "ALTER TABLE t ALTER body SET STORAGE EXTERNAL",
        "INSERT INTO t SELECT g, repeat(md5(g::text), 80) FROM generate_series(1, 3000) g",
    )
    pg_extract.register(f"INITIALLOAD\n{SLOW}").start().wait_for_records(1, "load")
    pg_extract.kill()
    postgres.sql(f"UPDATE t SET id = -id WHERE id > {3000 - rows_moved}")
    pg_extract.launch().wait_for_records(rows_moved, "update")
    pg_extract.kill()
    pg_extract.configure().catch_up()

    assert "body" not in pg_extract.records("update")[0].after
    pg_extract.assert_equal("t")


def test_a_rewrite_during_a_load_starts_it_again(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int)",
        "INSERT INTO t SELECT g, g FROM generate_series(1, 300) g",
    )
    pg_extract.register(f"INITIALLOAD\n{SLOW}").start().wait_for_records(1, "load")
    postgres.sql("SET lock_timeout = '5s'", "ALTER TABLE t ALTER n TYPE int USING n * 2")

    pg_extract.wait_for_records(2, "load_begin")
    pg_extract.wait_until(lambda: pg_extract.records()[-1].op == "load_end")
    pg_extract.assert_equal("t")


def test_a_keyless_table_is_cut_exactly(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE log (n int, note text); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO log SELECT g % 400, repeat('x', 40) FROM generate_series(1, 1200) g",
    )
    pg_extract.register("INITIALLOAD\nLOADOPTIONS ROWSPERSECOND 800, CHUNKKILOBYTES 4\nTABLE public.log;")

    def transaction(connection, generator):
        statement = generator.choice(
            [
                "INSERT INTO log VALUES (%(n)s, 'twin'), (%(n)s, 'twin')",
                "UPDATE log SET note = 'changed' WHERE n = %(n)s",
                "DELETE FROM log WHERE n = %(n)s",
            ]
        )
        connection.execute(statement, {"n": generator.randrange(400)})

    with writers(postgres, transaction, seed=9, pause_seconds=0.02):
        pg_extract.launch().wait_for_records(1, "load")
        pg_extract.kill()
        pg_extract.launch().wait_for_records(1, "load_end")
    pg_extract.stop()
    pg_extract.catch_up()
    pg_extract.assert_equal("log")


@pytest.mark.postgres_15
def test_a_load_gives_the_rows_and_columns_that_the_stream_would(postgres, pg_extract):
    postgres.sql(
        "CREATE EXTENSION citext",
        "CREATE TABLE part (id int PRIMARY KEY, shown text, secret text)",
        "CREATE TABLE made (twice int GENERATED ALWAYS AS (id * 2) STORED, id int PRIMARY KEY)",
        "CREATE TABLE heir () INHERITS (made)",
        "CREATE TABLE folded (name citext PRIMARY KEY)",
        "INSERT INTO part SELECT g, 'shown', 'secret' FROM generate_series(1, 10) g",
        "INSERT INTO made (id) VALUES (1); INSERT INTO heir (id) VALUES (2)",
        "INSERT INTO folded SELECT chr(65 + g % 26 + 32 * (g % 2)) || md5(g::text)"
        " FROM generate_series(1, 900) g",
        "CREATE PUBLICATION p FOR TABLE part (id, shown) WHERE (id % 2 = 0), ONLY made, folded",
    )
    pg_extract.register(
        "PUBLICATION p\nINITIALLOAD\nLOADOPTIONS CHUNKKILOBYTES 2\nTABLE public.*;\nTABLEEXCLUDE public.heir"
    ).catch_up()
    postgres.sql("INSERT INTO part VALUES (11, 'a', 'b'), (12, 'a', 'b')", "INSERT INTO made (id) VALUES (3)")
    pg_extract.catch_up()

    copies = pg_extract.copies()
    assert copies["public", "part"].rows() == postgres.rows("part", columns="id, shown", where="id % 2 = 0")
    assert copies["public", "made"].rows() == [{"id": "1"}, {"id": "3"}]
    assert len(pg_extract.records("load", table="folded")) == 900
    pg_extract.assert_equal("folded")


def test_a_load_that_cannot_see_everything_says_why_and_is_not_done(postgres, pg_extract):
    role = f"cdc_{uuid.uuid4().hex[:8]}"
    tables = ("open", "policed", "closed")
    postgres.sql(*(f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1), (2)" for t in tables))
    postgres.sql(
        f"CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON open, policed, closed TO {role}",
        f"GRANT CREATE ON DATABASE {postgres.value('SELECT current_database()')} TO {role}",
        "CREATE PUBLICATION p FOR TABLE open, policed, closed",
    )
    pg_extract.register(
        "PUBLICATION p\nINITIALLOAD\nTABLE public.*;", url=postgres.url.replace("postgres@", f"{role}@")
    )
    postgres.sql(
        f"REVOKE SELECT ON closed FROM {role}",
        "ALTER TABLE policed ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON policed USING (id = 1)",
    )

    stop = pg_extract.catch_up(expect=3).stderr
    assert "YBX-6002 cannot load public.policed" in stop
    assert "YBX-6002 cannot load public.closed" in stop
    states = {table["table"]: table["state"] for table in pg_extract.info()["tables"]}
    assert states == {"open": "live", "policed": "stale", "closed": "stale"}

    postgres.sql(f"ALTER ROLE {role} BYPASSRLS", f"GRANT SELECT ON closed TO {role}")
    pg_extract.catch_up()
    pg_extract.assert_equal(*tables)


@pytest.mark.parametrize(("statement", "connections"), [("LOCK TABLE a", 2), ("INSERT INTO a VALUES (2)", 1)])
def test_a_busy_table_does_not_hold_up_the_others(postgres, pg_extract, statement, connections):
    postgres.sql(*(f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)" for t in "abc"))
    pg_extract.register(f"INITIALLOAD\nLOADOPTIONS CONNECTIONS {connections}\nTABLE public.*;")
    with postgres.connect() as busy, busy.transaction():
        busy.execute(statement)
        pg_extract.launch().wait_for_records(2, "load_end")
    pg_extract.wait_for_records(3, "load_end")
    pg_extract.assert_equal("a", "b", "c")


@pytest.mark.postgres_15
def test_a_row_that_enters_a_row_filter_without_its_big_value_is_loaded(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE t (id int PRIMARY KEY, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL",
        "CREATE PUBLICATION p FOR TABLE t WHERE (id > 0)",
    )
    pg_extract.register("PUBLICATION p\nTABLE public.t;")
    postgres.sql(
        "INSERT INTO t VALUES (1, 'small'), (-2, repeat('x', 9000))", "UPDATE t SET id = 2 WHERE id = -2"
    )
    pg_extract.catch_up()

    assert pg_extract.records("insert")[-1].after == {"id": "2"}
    pg_extract.assert_equal("t")


@pytest.mark.postgres_15
def test_a_copy_that_always_fails_near_its_end_is_given_up(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE log (n int, v text); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO log SELECT g, repeat('v', 100) FROM generate_series(1, 500) g",
        "CREATE PUBLICATION p FOR TABLE log WHERE (1000 / (500 - n) > 0)",
    )
    pg_extract.register("PUBLICATION p\nINITIALLOAD\nLOADOPTIONS CHUNKKILOBYTES 8\nTABLE public.log;").start()
    pg_extract.wait_until(lambda: pg_extract.records("gap") or len(pg_extract.records("load_begin")) > 6)

    assert "division by zero" in pg_extract.records("gap")[-1].reason
    assert pg_extract.records("load")
