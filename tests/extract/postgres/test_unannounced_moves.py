"""Rows stay out after DDL that moves their table without a word in the stream."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.extract import Extract
from tests.support.servers import quick_postgres
from tests.support.sources import Source
from tests.support.waiting import wait_for


def sent(extract):
    return str([change.after for change in extract.records("insert", "load")])


RENAME = "ALTER SCHEMA app RENAME TO vault"


@pytest.mark.parametrize(
    ("move", "then"),
    [
        (RENAME, "SELECT"),
        (RENAME, "DROP TABLE vault.o"),
        (RENAME, "CREATE SCHEMA app"),
        ("CREATE SCHEMA vault; ALTER TABLE app.o SET SCHEMA vault", "SELECT"),
    ],
)
def test_a_backlog_in_an_excluded_schema(postgres, pg_extract, move, then):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE SCHEMA app")
    postgres.sql("CREATE TABLE app.o (id int PRIMARY KEY, card text)")
    pg_extract.register("TABLE *.*;\nSCHEMAEXCLUDE vault").catch_up()
    postgres.sql("INSERT INTO app.o VALUES (1, 'earlier')", move, "INSERT INTO vault.o VALUES (2, 'secret')")
    postgres.sql(then)
    pg_extract.catch_up()
    assert "secret" not in sent(pg_extract)
    assert ("earlier" in sent(pg_extract)) == (move != RENAME), "the stream shows when a table moves"


@pytest.mark.parametrize("line", ["TABLEEXCLUDE vault.*;", "TABLE vault.*, COLSEXCEPT (card);"])
@pytest.mark.parametrize(
    "move",
    [
        "ALTER SCHEMA vault RENAME TO old; ALTER SCHEMA app RENAME TO vault",
        "ALTER TABLE app.o SET SCHEMA vault",
        "ALTER TABLE app.child INHERIT vault.parent",
        "ALTER TABLE app.child INHERIT app.mid",
        "ALTER TABLE vault.parent SET SCHEMA app; ALTER TABLE app.child INHERIT app.parent",
        "ALTER TABLE vault.tree SET SCHEMA app; ALTER TABLE app.tree ATTACH PARTITION app.child DEFAULT",
    ],
)
def test_a_running_extract_writes_no_row_after_a_move_into_a_restricted_name(
    postgres, pg_extract, line, move
):
    postgres.sql(
        "CREATE SCHEMA app; CREATE SCHEMA vault; CREATE TABLE marks (id int PRIMARY KEY)",
        "CREATE TABLE vault.parent (id int PRIMARY KEY, card text)",
        "CREATE TABLE app.mid (PRIMARY KEY (id)) INHERITS (vault.parent)",
        "CREATE TABLE vault.tree (id int PRIMARY KEY, card text) PARTITION BY RANGE (id)",
        "CREATE TABLE app.child (id int PRIMARY KEY, card text)",
        "CREATE TABLE app.o (id int PRIMARY KEY, card text) PARTITION BY RANGE (id)",
        "CREATE TABLE o1 PARTITION OF app.o DEFAULT",
    )
    pg_extract.register(f"HEARTBEATINTERVAL 1H\nTABLE *.*;\n{line}").start()
    table = "app.child" if "child" in move else "o1"
    postgres.sql(f"INSERT INTO {table} VALUES (1, 'earlier')")
    pg_extract.wait_for_records(1, "insert")
    postgres.sql(move, f"INSERT INTO {table} VALUES (2, 'secret')", "INSERT INTO marks VALUES (1)")
    pg_extract.wait_for_records(1, "insert", table="marks")
    assert not any(b"secret" in file.read_bytes() for file in pg_extract.files())


def test_a_schema_that_takes_a_given_up_name_keeps_its_backlog(postgres, pg_extract):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE SCHEMA app")
    postgres.sql("CREATE TABLE app.o (id int PRIMARY KEY, card text)")
    pg_extract.register("INITIALLOAD\nTABLE *.*;\nSCHEMAEXCLUDE vault").catch_up()
    postgres.sql(RENAME, "CREATE SCHEMA app; CREATE TABLE app.jobs (n int PRIMARY KEY, what text)")
    pg_extract.catch_up()
    postgres.sql("INSERT INTO app.jobs VALUES (1, 'wanted')", "DROP SCHEMA app CASCADE")
    pg_extract.catch_up()
    assert "wanted" in sent(pg_extract)


@pytest.mark.parametrize("line", ["TABLEEXCLUDE vault.*;", "TABLE vault.*, COLSEXCEPT (card);"])
@pytest.mark.parametrize(
    ("move", "table"),
    [(RENAME, "vault.t"), ("CREATE SCHEMA vault; ALTER TABLE app.o SET SCHEMA vault", "o1")],
)
def test_the_backlog_of_a_table_that_is_dropped_after_such_a_move(postgres, pg_extract, line, move, table):
    postgres.sql(
        "CREATE SCHEMA app; CREATE TABLE k (id int PRIMARY KEY)",
        "CREATE TABLE app.t (id int PRIMARY KEY, card text)",
        "CREATE TABLE app.o (id int PRIMARY KEY, card text) PARTITION BY RANGE (id)",
        "CREATE TABLE o1 PARTITION OF app.o DEFAULT",
    )
    pg_extract.register(f"TABLE *.*;\n{line}").catch_up()
    postgres.sql(move, f"INSERT INTO {table} VALUES (1, 'secret')", f"DROP TABLE {table}")
    pg_extract.catch_up()
    assert "secret" not in sent(pg_extract)


@pytest.mark.parametrize("rename", [RENAME, f"SAVEPOINT s; {RENAME}; RELEASE s"])
def test_a_rename_that_is_streamed_before_a_query_can_see_it(tmp_path, rename):
    with quick_postgres(synchronous_standby_names="absent", synchronous_commit="local") as server:
        source = Source(server.url)
        source.sql("CREATE SCHEMA app; CREATE TABLE app.o (id int PRIMARY KEY, card text)")
        source.sql("CREATE TABLE marks (id int PRIMARY KEY)")
        extract = Extract(tmp_path, source).register("HEARTBEATINTERVAL 1H\nTABLE *.*;\nSCHEMAEXCLUDE vault")
        migration = (
            f"SET synchronous_commit = on; BEGIN; {rename}; INSERT INTO vault.o VALUES (2, 'secret'); END"
        )
        try:
            extract.start()
            source.sql("INSERT INTO app.o VALUES (1, 'earlier')")
            extract.wait_for_records(1, "insert")
            with psycopg.connect(source.url, autocommit=True) as session, ThreadPoolExecutor() as pool:
                pool.submit(session.execute, migration)
                try:
                    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
                    wait_for(lambda: source.value(waiting), "the commit to wait")
                    since = source.value("SELECT now()::text")
                    asked = f"SELECT count(*) FROM pg_stat_activity WHERE query_start > '{since}'"
                    extract.wait_until(lambda: source.value(f"{asked} AND application_name LIKE '%names%'"))
                finally:
                    session.cancel()
            source.sql("INSERT INTO marks VALUES (1)")
            extract.wait_for_records(1, "insert", table="marks")
            assert "secret" not in sent(extract)
        finally:
            extract.kill()
            source.close()


@pytest.mark.parametrize(
    ("before", "then", "keeps_backlog"),
    [("", "SELECT", False), ("TABLEEXCLUDE public.o_old;", "SELECT", True), ("", "CREATE TABLE o ()", True)],
)
def test_a_new_exclusion_reaches_the_backlog_under_a_former_name(
    postgres, pg_extract, before, then, keeps_backlog
):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE TABLE o (id int PRIMARY KEY, card text)")
    pg_extract.register(f"TABLE public.*;\n{before}").catch_up()
    postgres.sql("INSERT INTO o VALUES (1, 'backlog')", "ALTER TABLE o RENAME TO o_old", then)
    pg_extract.configure("TABLE public.*;\nTABLEEXCLUDE public.o_old;").catch_up(expect=(0, 3))
    assert ("backlog" in sent(pg_extract)) == keeps_backlog


@pytest.mark.parametrize(
    ("tables", "is_green"),
    [
        ("o (id int PRIMARY KEY); CREATE TABLE late () INHERITS (o)", False),
        (
            "o (id int PRIMARY KEY); CREATE SCHEMA w CREATE TABLE m ();"
            "CREATE TABLE late () INHERITS (w.m, o)",
            False,
        ),
        (
            "o (id int) PARTITION BY LIST (id); CREATE TABLE late PARTITION OF o DEFAULT;"
            "CREATE TABLE o1 PARTITION OF o (PRIMARY KEY (id)) FOR VALUES IN (1)",
            False,
        ),
        ("o (id int) PARTITION BY LIST (id); CREATE TABLE late PARTITION OF o DEFAULT", True),
    ],
)
def test_a_parent_that_is_captured_in_part_is_not_green(postgres, pg_extract, tables, is_green):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY)", f"CREATE TABLE {tables}")
    result = pg_extract.register("TABLE public.*;").catch_up(expect=0 if is_green else 3)
    assert "public.late" in result.output
    pg_extract.configure("TABLE public.*;\nTABLEEXCLUDE public.late;").catch_up()


@pytest.mark.parametrize("line", ["SCHEMAEXCLUDE vault", "TABLE vault.*, MASK (card = NULL);"])
@pytest.mark.parametrize(
    ("schema", "then"), [("old", "SELECT"), ("old", "DROP TABLE vault.o"), ("new", "SELECT")]
)
def test_a_table_that_moves_to_a_schema_which_is_then_renamed(postgres, pg_extract, line, schema, then):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE TABLE o (id int PRIMARY KEY, card text)")
    postgres.sql("CREATE SCHEMA old")
    pg_extract.register(f"TABLE *.*;\n{line}").catch_up()
    postgres.sql(
        f"CREATE SCHEMA new; ALTER TABLE o SET SCHEMA {schema}; INSERT INTO {schema}.o VALUES (1, 'earlier')",
        f"ALTER SCHEMA {schema} RENAME TO vault; INSERT INTO vault.o VALUES (2, 'secret')",
        then,
    )
    pg_extract.catch_up()
    assert "secret" not in sent(pg_extract)


def test_a_first_exclusion_reaches_a_dropped_table_of_a_renamed_schema(postgres, pg_extract):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE SCHEMA app")
    postgres.sql("CREATE TABLE app.o (id int PRIMARY KEY, card text)")
    pg_extract.register("TABLE *.*;").catch_up()
    postgres.sql(
        "INSERT INTO app.o VALUES (1, 'earlier')", RENAME, "INSERT INTO vault.o VALUES (2, 'secret')"
    )
    postgres.sql("DROP TABLE vault.o")
    pg_extract.configure("TABLE *.*;\nSCHEMAEXCLUDE vault").catch_up()
    assert "secret" not in sent(pg_extract)


TREES = (
    "CREATE SCHEMA app; CREATE TABLE app.t (id int PRIMARY KEY, card text, note text)",
    "CREATE TABLE o (id int PRIMARY KEY, card text, day int) PARTITION BY RANGE (id)",
    "CREATE TABLE o1 PARTITION OF o DEFAULT",
    "CREATE TABLE base (id int PRIMARY KEY, card text, kind int)",
    "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (base)",
    "CREATE TABLE vault_tree (LIKE app.t INCLUDING ALL) PARTITION BY RANGE (id)",
    "CREATE TABLE vault_base (id int PRIMARY KEY, card text)",
)
WRITE = "INSERT INTO {} VALUES (1, 'secret')"


@pytest.mark.parametrize("rule", ["TABLEEXCLUDE {};", "TABLE {}, COLSEXCEPT (card);"])
@pytest.mark.parametrize(
    ("move", "table", "then"),
    [
        ("ALTER TABLE o RENAME TO vault", "o1", "ALTER TABLE vault DETACH PARTITION o1"),
        ("ALTER TABLE base RENAME TO vault", "child", "DROP TABLE child"),
        ("ALTER TABLE base RENAME TO vault", "child", "ALTER TABLE child NO INHERIT vault"),
        ("ALTER TABLE vault_tree ATTACH PARTITION app.t DEFAULT", "app.t", "DROP TABLE app.t"),
        ("ALTER TABLE app.t INHERIT vault_base", "app.t", "DROP TABLE app.t"),
        ("ALTER TABLE app.t INHERIT vault_base", "app.t", "ALTER TABLE app.t NO INHERIT vault_base"),
        ("ALTER TABLE child INHERIT vault_base", "child", "ALTER TABLE child NO INHERIT vault_base"),
        (RENAME, "vault.t", "ALTER TABLE vault.t SET SCHEMA public"),
    ],
)
def test_the_backlog_of_a_table_that_has_moved_on(postgres, pg_extract, rule, move, table, then):
    postgres.sql(*TREES)
    lines = "\n".join(map(rule.format, ["vault.*", "public.vault*"]))
    pg_extract.register(f"INITIALLOAD\nTABLE *.*;\n{lines}").catch_up()
    postgres.sql("INSERT INTO app.t VALUES (0, 'earlier')", move, WRITE.format(table), then)
    for _ in range(2):
        pg_extract.catch_up(expect=(0, 3))
    assert "secret" not in sent(pg_extract)


def test_a_dropped_table_keeps_its_backlog_if_no_restricted_table_can_have_been_its_parent(
    postgres, pg_extract
):
    postgres.sql(*TREES, "CREATE TABLE vault_o (LIKE o) PARTITION BY RANGE (id)")
    pg_extract.register("TABLE *.*;\nTABLEEXCLUDE public.vault*;").catch_up()
    postgres.sql("INSERT INTO o VALUES (1, 'of o')", "INSERT INTO child VALUES (1, 'of child')")
    postgres.sql("DROP TABLE o1, child")
    pg_extract.catch_up()
    assert "of o" in sent(pg_extract)
    assert "of child" in sent(pg_extract)


@pytest.mark.parametrize("line", ["TABLEEXCLUDE public.vault;", "TABLE public.vault*, COLSEXCEPT (card);"])
def test_a_running_extract_finds_a_new_parent_that_a_table_has_left_again(postgres, pg_extract, line):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, card text); CREATE TABLE marks (id int PRIMARY KEY)")
    pg_extract.register(f"HEARTBEATINTERVAL 1H\nTABLE public.*;\n{line}").start()
    postgres.sql("INSERT INTO t VALUES (0, 'earlier')")
    pg_extract.wait_for_records(1, "insert")
    postgres.sql(
        "CREATE TABLE vault (LIKE t) PARTITION BY RANGE (id); ALTER TABLE vault ATTACH PARTITION t DEFAULT;"
        f"{WRITE.format('vault')}; ALTER TABLE vault DETACH PARTITION t; INSERT INTO marks VALUES (1)"
    )
    pg_extract.wait_for_records(1, "insert", table="marks")
    assert "secret" not in sent(pg_extract)


def test_a_rename_that_waits_for_the_extract_as_its_standby(tmp_path):
    with quick_postgres(synchronous_standby_names="*", synchronous_commit="local") as server:
        source = Source(server.url)
        source.sql("CREATE SCHEMA app; CREATE TABLE app.o (id int PRIMARY KEY, card text)")
        source.sql("CREATE TABLE marks (id int PRIMARY KEY)")
        extract = Extract(tmp_path, source).register("TABLE *.*;\nSCHEMAEXCLUDE vault")
        try:
            extract.start()
            source.sql("INSERT INTO app.o VALUES (1, 'earlier')")
            extract.wait_for_records(1, "insert")
            with psycopg.connect(source.url, autocommit=True) as session:
                rows = "INSERT INTO vault.o VALUES (2, 'secret'); INSERT INTO marks VALUES (1)"
                session.execute(f"SET synchronous_commit = on; BEGIN; {RENAME}; {rows}; END")
            extract.wait_for_records(1, "insert", table="marks")
            assert "secret" not in sent(extract)
        finally:
            extract.kill()
            source.close()
