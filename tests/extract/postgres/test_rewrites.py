"""New storage for a table: what changes no row needs no load, and everything else gets one."""

import pytest

from tests.support.servers import major_version, quick_postgres
from tests.support.sources import Source
from tests.support.workload import writers

REWRITE = "ALTER TABLE {t} ALTER n TYPE int USING n + 1"
IDENTITY = "ALTER TABLE t REPLICA IDENTITY"
SPELL = "ALTER TABLE {t} SET UNLOGGED; INSERT INTO {t} (id) VALUES (7); ALTER TABLE {t} SET LOGGED"
VACUUM = "VACUUM FULL {t}"
KEEP_ROWS = {
    "vacuum": [VACUUM],
    "cluster": ["CLUSTER {t} USING {t}_pkey"],
    "truncate_vacuum": ["TRUNCATE {t}", VACUUM],
}
CHANGE_ROWS = {
    "retype": [REWRITE],
    "retype_vacuum": [REWRITE, VACUUM],
    "retype_default": ["ALTER TABLE {t} ALTER late TYPE int USING 4", VACUUM],
    "volatile_vacuum": ["ALTER TABLE {t} ADD r float8 DEFAULT random()", VACUUM],
    "add_vacuum": ["ALTER TABLE {t} ADD d int DEFAULT 5", VACUUM],
    "add_insert_vacuum": ["ALTER TABLE {t} ADD d int DEFAULT 5", "INSERT INTO {t} VALUES (8)", VACUUM],
    "truncate_retype": ["TRUNCATE {t}; INSERT INTO {t} VALUES (1, 1);" + REWRITE, VACUUM],
}
UNLOGGED = {
    "spell": [SPELL],
    "spell_vacuum": [SPELL, VACUUM],
    "truncate_spell": ["TRUNCATE {t};" + SPELL],
    "truncate_spell_reindex": ["TRUNCATE {t};" + SPELL + "; REINDEX TABLE {t}"],
    "unlogged_truncate": ["ALTER TABLE {t} SET UNLOGGED; TRUNCATE {t}; ALTER TABLE {t} SET LOGGED", VACUUM],
}
UNPUBLISHED = {
    "unstreamed_truncate": [
        "ALTER PUBLICATION ybx_ext1_tables DROP TABLE {t}; TRUNCATE {t}",
        "ALTER PUBLICATION ybx_ext1_tables ADD TABLE {t}",
        VACUUM,
    ]
}


def reloaded(extract, cases, publication=""):
    """Runs each case on a table with a TOAST table and on one without. Returns those that got a gap."""
    source = extract.source
    tables = {f"{case}_{kind}": (kind, steps) for case, steps in cases.items() for kind in ("text", "int")}
    for table, (kind, _) in tables.items():
        source.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, n int, v {kind}); INSERT INTO {table} VALUES (1, 1)",
            f"ALTER TABLE {table} ADD late int DEFAULT 3",
        )
    if publication:
        source.sql(f"CREATE PUBLICATION p FOR {publication}")
    extract.register(f"{publication and 'PUBLICATION p'}\nINITIALLOAD\nTABLE public.*;").catch_up()
    for table, (_, steps) in tables.items():
        writes = (f"INSERT INTO {table} VALUES ({number}, 1)" for number in (2, 3))
        source.sql(next(writes), *(step.format(t=table) for step in steps), next(writes))
    source.sql("VACUUM FULL pg_attribute, pg_class, pg_attrdef")
    extract.catch_up()
    extract.assert_equal(*tables, gaps_come_late=True)
    return {gap.layout.table for gap in extract.records("gap")}


def both(cases):
    return {f"{case}_{kind}" for case in cases for kind in ("text", "int")}


def test_in_a_publication_that_names_the_table_only_a_change_of_rows_brings_a_load(pg_extract):
    cases = {"truncate": ["TRUNCATE {t}"], **KEEP_ROWS, **CHANGE_ROWS, **UNPUBLISHED}
    assert reloaded(pg_extract, cases) == both(CHANGE_ROWS | UNPUBLISHED)


def test_under_for_all_tables_a_spell_as_an_unlogged_table_brings_a_load_too(pg_extract):
    cases = {"truncate": ["TRUNCATE {t}"], **KEEP_ROWS, **CHANGE_ROWS, **UNLOGGED}
    in_doubt = {
        "truncate_vacuum_int"
    }  # it has no TOAST table, and no row that is older than the last reading
    assert reloaded(pg_extract, cases, "ALL TABLES") == both(CHANGE_ROWS | UNLOGGED) | in_doubt


def test_transactions_of_two_tables_stay_whole_while_one_is_vacuumed_and_clustered(postgres, pg_extract):
    def write_both(connection, generator):
        key = generator.getrandbits(60)
        connection.execute(f"INSERT INTO t VALUES ({key}); INSERT INTO s VALUES ({key})")

    def assert_whole(copies):
        assert copies["public", "t"].column("id") == copies["public", "s"].column("id")

    postgres.sql("CREATE TABLE t (id bigint PRIMARY KEY); CREATE TABLE s (id bigint PRIMARY KEY)")
    extract = pg_extract.register().start()
    with writers(postgres, write_both, seed=1, count=2, pause_seconds=0.01):
        for statement in ["VACUUM FULL t", "CLUSTER t USING t_pkey"] * 2:
            postgres.sql(statement)
            extract.wait_for_records(len(extract.records("insert")) + 10, "insert")
    extract.stop()
    extract.catch_up()
    assert extract.records("gap", "load_begin") == []
    extract.assert_equal("t", "s", on_commit=assert_whole)


def test_a_move_to_another_tablespace_needs_no_load_and_hides_none(extract_on):
    move = "ALTER TABLE {t} SET TABLESPACE other"
    hiding = {
        "retype_move": [REWRITE, move],
        "truncate_spell_move": [f"TRUNCATE {{t}}; {SPELL}; {move}; REINDEX TABLE {{t}}"],
    }
    with quick_postgres() as server:
        if major_version(server.url) < 15:
            pytest.skip("a tablespace needs a folder of its own before PostgreSQL 15")
        source = Source(server.url)
        source.sql("SET allow_in_place_tablespaces = on", "CREATE TABLESPACE other LOCATION ''")
        assert reloaded(extract_on(source), {"move": [move], **hiding}, "ALL TABLES") == both(hiding)
        source.close()


def test_vacuum_full_does_not_restart_a_load(pg_extract, postgres):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t SELECT generate_series(1, 400)")
    pg_extract.register("INITIALLOAD\nLOADOPTIONS ROWSPERSECOND 200\nTABLE public.t;").start()
    pg_extract.wait_for_records(1, "load")
    postgres.sql("VACUUM FULL t")
    pg_extract.wait_for_records(1, "load_end")
    assert [len(pg_extract.records(op)) for op in ("gap", "load_begin", "load")] == [0, 1, 400]
    pg_extract.assert_equal("t")


@pytest.mark.parametrize(
    ("change", "is_gap"),
    [
        (
            "ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET id = id + 1;"
            "ALTER TABLE t ADD PRIMARY KEY (id)",
            True,
        ),
        ("ALTER TYPE mood RENAME VALUE 'low' TO 'bottom'", True),
        (f"{IDENTITY} DEFAULT", False),
        ("ALTER TABLE t ALTER id TYPE numeric(9)", False),
        ("REINDEX INDEX CONCURRENTLY t_pkey", False),
    ],
)
def test_a_key_that_was_gone_for_a_while_and_a_label_in_a_multirange_are_gaps(
    postgres, pg_extract, change, is_gap
):
    postgres.sql(
        "CREATE TYPE mood AS ENUM ('low', 'high'); CREATE TYPE moodrange AS RANGE (subtype = mood)",
        "CREATE TABLE t (id numeric(5) PRIMARY KEY, v moodmultirange); ALTER TABLE t REPLICA IDENTITY FULL",
        "INSERT INTO t SELECT generate_series(1, 3), '{[low,high)}'",
    )
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    postgres.sql(change)
    pg_extract.catch_up()
    assert bool(pg_extract.records("gap")) == is_gap
    pg_extract.assert_equal("t")


def test_a_key_that_was_gone_under_a_brief_identity_full_is_a_gap(postgres, pg_extract):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)")
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    postgres.sql(
        f"{IDENTITY} FULL; ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (1, 9);"
        f"DELETE FROM t WHERE v = 9; ALTER TABLE t ADD PRIMARY KEY (id); {IDENTITY} DEFAULT"
    )
    pg_extract.catch_up()
    pg_extract.assert_equal("t")


@pytest.mark.parametrize("around", ["BEGIN; {}", "BEGIN; SAVEPOINT s; {}; RELEASE s"])
def test_a_rewrite_to_the_same_type_gets_its_gap_before_the_next_row(postgres, pg_extract, around):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)")
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    postgres.sql(
        "UPDATE t SET n = 3", around.format(REWRITE.format(t="t")), "DELETE FROM t WHERE id = 1; COMMIT"
    )
    pg_extract.catch_up()
    ops = [record.op for record in pg_extract.records("update", "gap", "delete")]
    assert ops[:4] == ["update", "update", "gap", "delete"]
    pg_extract.assert_equal("t")
