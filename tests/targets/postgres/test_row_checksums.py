"""The checksum of a table's keys covers just our rows, whenever somebody else writes and whatever we do."""

import asyncio
from functools import partial

import pytest

from tests.support.replicat import LOADED, Replicat
from tests.support.workload import churn, writers
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl
from tests.targets.postgres.test_merge_safety import KEYED, KEYLESS, saved_rows
from tests.targets.postgres.test_merges import HUNDRED, count, reload, states, unseen
from yb_extract.config.home import Home
from yb_extract.postgres import sql
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres.load.checksum_checks import around_type_change
from yb_extract.targets.postgres.target import DatabaseTarget

# Replaces a row of each table in `swaps`, in the very transaction that ends the table's load or merge.
SWAPPING = """
    CREATE TABLE swaps (name text);
    CREATE FUNCTION swap() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        DELETE FROM public.swaps WHERE name = NEW.source_table AND NEW.state::json ->> 'state' = 'live'
            AND (NEW.state::json ->> 'is_loaded')::bool;
        IF FOUND THEN
            EXECUTE format('UPDATE public.%I SET id = 999 WHERE v = %L', NEW.source_table, 50);
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER swap AFTER INSERT OR UPDATE ON yb_extract.replicat_tables
        FOR EACH ROW EXECUTE PROCEDURE swap();
    ALTER TABLE yb_extract.replicat_tables ENABLE ALWAYS TRIGGER swap"""


def assert_a_truncate_empties_only(replicat, ours, tables):
    saved = saved_rows(replicat.target)
    replicat.source.sql(f"TRUNCATE {', '.join(tables)}")
    replicat.sync(expect=0 if set(ours) == set(tables) else 3)
    assert {table for table in tables if not count(replicat.target, table)} == set(ours)
    assert {table for table in tables if states(replicat)[table] == "live"} == set(ours)
    assert saved_rows(replicat.target) == saved


@pytest.mark.parametrize("target_release", [None, "2024.2"])
def test_a_row_that_is_replaced_during_a_load_a_merge_or_a_new_type_is_noticed(
    replicat_between, target_release
):
    replicat = replicat_between(None, target_release)
    source, target = replicat.source, replicat.target
    kinds = {
        "loaded": KEYED.replace("int", "real"),
        "merged": KEYED,
        "keyless": KEYLESS,
        "retyped": KEYED,
        "emptied": KEYLESS.replace("v text", "v text, w text DEFAULT 'word'"),
    }
    tables = {f"{kind}_{whose}": create for kind, create in kinds.items() for whose in ("ours", "theirs")}

    def on_both(kind, statement):
        return [statement.format(f"{kind}_{whose}") for whose in ("ours", "theirs")]

    for table, create in tables.items():
        source.sql(create.format(table))
        if not table.startswith("loaded"):
            source.sql(HUNDRED.format(table))
    source.sql(*on_both("keyless", "INSERT INTO {} VALUES (7, '7'), (7, '7')"))
    replicat.extract.register(LOADED)
    replicat.sync()
    changes = "DELETE FROM {0} WHERE id < 3; INSERT INTO {0} VALUES (101, E'\\t'), (102, NULL)"
    unseen(
        replicat,
        *on_both("loaded", HUNDRED),
        *on_both("merged", changes + "; UPDATE {0} SET v = 'new' WHERE id = 9"),
        *on_both("keyless", changes + "; DELETE FROM {0} WHERE id = 7; INSERT INTO {0} VALUES (7, '7')"),
    )
    target.sql(SWAPPING, *(f"INSERT INTO swaps VALUES ('{kind}_theirs')" for kind in kinds))
    source.sql(*on_both("retyped", "ALTER TABLE {} ALTER id TYPE numeric(9, 2)"))
    source.sql(*on_both("emptied", "ALTER TABLE {} ALTER w DROP DEFAULT, ALTER w TYPE int USING length(w)"))
    reload(replicat, *(table for table in tables if table.startswith(("loaded", "merged", "keyless"))))

    assert {table for table in tables if count(target, f"{table} WHERE id = 999")} == {
        f"{kind}_theirs" for kind in kinds
    }
    assert_a_truncate_empties_only(replicat, [f"{kind}_ours" for kind in kinds], tables)


def test_a_key_s_new_type_needs_no_help_whichever_ddl_the_replicat_dies_at(replicat_between):
    replicat = replicat_between(None, "2024.2")
    replicat.source.sql(KEYED.format("t"), HUNDRED.format("t"))
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.source.sql("ALTER TABLE t ALTER id TYPE numeric(9, 2) USING id + 50")
    catch_up_dying_around_each_ddl(replicat)
    replicat.target.double.ddl.cuts_around_each = False
    replicat.assert_equal("t")
    assert_a_truncate_empties_only(replicat, ["t"], ["t"])


def test_a_load_that_meets_the_stream_leaves_the_right_sum(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    columns = "id {} PRIMARY KEY, bal int, note text, body text"
    source.sql(f"CREATE TABLE acct ({columns.format('int')})")
    source.sql("INSERT INTO acct SELECT 2 * g, 0, 'a', repeat('b', 100) FROM generate_series(0, 299) g")
    replicat.extract.register(f"LOADOPTIONS CHUNKKILOBYTES 4, ROWSPERSECOND 300\n{LOADED}")
    with writers(source, partial(churn, accounts=300), seed=1):
        replicat.extract.catch_up()
    replicat.extract.catch_up()
    ops = [record.op for record in replicat.extract.records(table="acct")]
    assert "update" in ops[ops.index("load_begin") : ops.index("load_end")]
    source.sql("TRUNCATE acct")
    replicat.extract.catch_up()

    for schema, key, own in (
        ("plain", "int", ""),
        ("hashed", "numeric(9, 2)", ""),
        ("wider", "int", ", own int"),
    ):
        target.sql(f"CREATE SCHEMA {schema}")
        target.sql(f"CREATE TABLE {schema}.acct ({columns.format(key)}{own})")
        other = Replicat(replicat.extract, target, schema.upper())
        said = other.configure(maps=f"MAP public.*, TARGET {schema}.*;").catch_up().stderr
        assert "is truncated; rows removed" in said
        assert count(target, f"{schema}.acct") == 0


def test_a_run_of_keys_that_somebody_has_moved_is_noticed(pg_replicat):
    """Sums of plain CRCs are equal for these two runs."""
    pg_replicat.source.sql(KEYED.format("t"), "INSERT INTO t SELECT generate_series(10000, 19999)")
    pg_replicat.extract.register(LOADED)
    pg_replicat.sync()
    pg_replicat.target.sql("UPDATE t SET id = id + 10000")
    assert_a_truncate_empties_only(pg_replicat, [], ["t"])


def test_changes_to_keyless_rows_that_are_not_loaded_yet_leave_the_right_sum(pg_replicat):
    source, tables = pg_replicat.source, ["plain", "hashed", "wider"]
    for table in tables:
        source.sql(KEYLESS.format(table), f"INSERT INTO {table} VALUES (1, 'a'), (1, 'a'), (2, NULL)")
    pg_replicat.target.sql(
        "CREATE TABLE hashed (id numeric(9, 2), v text); CREATE TABLE wider (id int, v text, own int)"
    )
    pg_replicat.extract.register(LOADED)
    for table in tables:
        source.sql(f"INSERT INTO {table} VALUES (1, 'a'); UPDATE {table} SET id = id + 2")
        source.sql(f"TRUNCATE {table}; INSERT INTO {table} VALUES (5, 'b')")
    pg_replicat.sync()
    assert [count(pg_replicat.target, table) for table in tables] == [1, 1, 1]


def test_xml_that_prints_differently_on_the_target_is_still_ours(pg_replicat):
    pg_replicat.source.sql(KEYLESS.replace("text", "xml").format("t"))
    pg_replicat.extract.register()
    pg_replicat.source.sql("""INSERT INTO t VALUES (1, E'<?xml version="1.0"?>\\n\\n<a/>')""")
    pg_replicat.sync()
    assert_a_truncate_empties_only(pg_replicat, ["t"], ["t"])


def change_type(replicat, name, statement, label=None, *, dropped=(), meanwhile=(), dies=False):
    """Alter a type on the target as the Replicat does, with some statements of others in the middle."""

    async def change():
        session = DatabaseTarget(ReplicatGroup.load(Home(replicat.home), replicat.name))
        await session.open()
        transaction = session._transaction
        try:
            async with around_type_change(transaction, name, label, dropped):
                replicat.on_both(statement)
                replicat.target.sql("SELECT", *meanwhile)
                if dies:
                    raise InterruptedError
        except InterruptedError:
            pass
        finally:
            await session.close()

    asyncio.run(change())


def rename_label(replicat, old, new, **options):
    statement = f"ALTER TYPE mood RENAME VALUE {sql.literal(old)} TO {sql.literal(new)}"
    change_type(replicat, "public.mood", statement, (old, new), **options)


@pytest.mark.parametrize("target_release", [None, "2024.2"])
def test_the_sums_outlive_a_renamed_label_wherever_the_enum_is(replicat_between, target_release):
    replicat = replicat_between(None, target_release)
    replicat.on_both(
        "CREATE TYPE mood AS ENUM ('sad', 'sadder'); CREATE TYPE pair AS (a text, b mood[])",
        "CREATE TYPE moods AS RANGE (subtype = mood); CREATE DOMAIN feeling AS mood",
    )
    values = {"mood": "sad", "feeling": "sad", "pair": '(sad,"{sad,sadder}")', "moods": "[sad,sadder)"}
    tables = {f"{kind}_{whose}": kind for kind in values for whose in ("ours", "theirs")}
    for table, kind in tables.items():
        replicat.source.sql(
            f"CREATE TABLE {table} (id int, v {kind}); ALTER TABLE {table} REPLICA IDENTITY FULL",
            f"INSERT INTO {table} VALUES (1, '{values[kind]}'), (2, NULL)",
        )
    replicat.extract.register(LOADED)
    replicat.sync()

    odd = 'a "b", (c\\)*'
    rename_label(replicat, "sad", odd, dies=True)
    rename_label(replicat, odd, "blue", meanwhile=[f"UPDATE {kind}_theirs SET id = 9" for kind in values])
    rename_label(replicat, "sadder", "sad", dies=True)
    assert_a_truncate_empties_only(replicat, [f"{kind}_ours" for kind in values], tables)


@pytest.mark.parametrize("target_release", [None, "2024.2"])
def test_the_sums_outlive_a_composite_types_new_attribute(replicat_between, target_release):
    replicat = replicat_between(None, target_release)
    replicat.source.sql("CREATE TYPE pair AS (a int, b int)")
    for table in ("ours", "theirs"):
        replicat.source.sql(
            KEYLESS.replace("text", "pair").format(table), f"INSERT INTO {table} VALUES (1, '(1,2)')"
        )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.target.sql("UPDATE theirs SET v = '(3,4)'")
    replicat.source.sql("ALTER TYPE pair ADD ATTRIBUTE c int; UPDATE ours SET id = 2")
    replicat.sync(expect=3)
    assert states(replicat) == {"ours": "live", "theirs": "stale"}
    replicat.assert_equal("ours")
    assert replicat.target.value("SELECT v::text FROM theirs") == "(3,4,)"


def test_the_sums_cover_a_composite_type_again_after_a_crash_while_it_is_altered(pg_replicat):
    replicat, tables = pg_replicat, ["ours", "theirs", "keyed"]
    replicat.source.sql(
        "CREATE TYPE pair AS (a int, b int); CREATE TABLE keyed (id int, v pair PRIMARY KEY)",
        *(KEYLESS.replace("text", "pair").format(table) for table in ("ours", "theirs")),
        *(f"INSERT INTO {table} VALUES (1, '(1,2)')" for table in tables),
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    change_type(replicat, "public.pair", "ALTER TYPE pair ADD ATTRIBUTE c int", dies=True)
    replicat.sync()
    replicat.target.sql("UPDATE theirs SET v.a = 7; UPDATE keyed SET v.a = 7")
    assert_a_truncate_empties_only(replicat, ["ours"], tables)
