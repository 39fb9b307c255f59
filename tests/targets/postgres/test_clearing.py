"""What a copy keeps beyond the source's rows loses the values that come to be masked or excluded."""

import re

import pytest

from tests.support.masks import KEYED, OTHER_KEY
from tests.support.replicat import LOADED
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl
from tests.targets.postgres.test_derived_tables import sync

pytestmark = pytest.mark.usefixtures("mask_key")
COLMAP = "COLMAP (USEDEFAULTS, loud = @STRUP (email), twice = 2 * n)"
HISTORY = f"MAP public.t, TARGET public.history, INSERTALLRECORDS, {COLMAP};"
SOFT = f"MAP public.t, TARGET public.soft, SOFTDELETE (gone), {COLMAP};"
ARCHIVE = "IGNOREDELETES\nMAP public.t, TARGET public.archive;"
ALL = f"{HISTORY}\n{SOFT}\n{ARCHIVE}"


def begin(replicat, maps=ALL, lines=LOADED):
    """Leave row 1 only in the copies, and row 2 at the source too."""
    replicat.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, email text NOT NULL, n int)",
        "INSERT INTO t VALUES (1, 'secret1', 1), (2, 'secret2', 2)",
    )
    replicat.extract.register(lines)
    replicat.configure(maps=maps).sync()
    replicat.source.sql("DELETE FROM t WHERE id = 1")
    replicat.sync()
    assert "secret1" in everything(replicat.target)


def mask(replicat, masks, switches=""):
    replicat.extract.kill()
    clause = f", MASK ({masks})" if masks else ""
    replicat.extract.configure(f"INITIALLOAD\n{KEYED}\n{switches}\nTABLE public.t{clause};").catch_up()


def everything(target):
    tables = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('public', 'yb_extract')"
    return str([target.sql(f'TABLE {schema}."{name}"') for schema, name in target.sql(tables)]).lower()


def history(target, columns="id, email"):
    return target.sql(f"SELECT {columns} FROM history WHERE id IS NOT NULL ORDER BY trail_position")


@pytest.mark.parametrize("release", [None, "2024.2"])
def test_kept_rows_lose_what_a_new_mask_hides_wherever_the_replicat_dies(replicat_between, release):
    replicat = replicat_between(None, release)
    begin(replicat)
    mask(replicat, "email = LAST 1")
    replicat.source.sql("INSERT INTO t VALUES (3, 'secret3', 3)", "DELETE FROM t WHERE id = 3")
    replicat.extract.catch_up()
    (catch_up_dying_around_each_ddl if release else sync)(replicat)
    target, kept = replicat.target, [(1, None, 1), (2, "******2", 2), (3, "******3", 3)]
    assert "secret" not in everything(target)
    assert target.sql("SELECT id, email, n FROM archive ORDER BY id") == kept
    assert target.sql("SELECT id, loud, twice / 2 FROM soft ORDER BY id") == kept
    assert history(target, "id, loud, n") == [kept[0], (2, None, 2), kept[0], kept[1], kept[2], kept[2]]
    replicat.run("compare")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [("NOT NULL", "it is NOT NULL"), ("CHECK (email IS NOT NULL)", "a constraint refuses NULL (23514)")],
)
def test_rows_that_the_extract_kept_hold_the_copy_while_it_refuses_null(pg_replicat, rule, cause):
    replicat, target = pg_replicat, pg_replicat.target
    target.sql(f"CREATE TABLE t (id int PRIMARY KEY, email text CONSTRAINT rule {rule}, n int)")
    begin(replicat, "MAP public.t, TARGET public.t;", "INITIALLOAD\nIGNOREDELETES\nTABLE public.t;")
    mask(replicat, "email = 'hidden'", "IGNOREDELETES")
    assert f"cannot be cleared, as {cause}" in sync(replicat, expect=3).output
    target.sql("ALTER TABLE t DROP CONSTRAINT IF EXISTS rule, ALTER email DROP NOT NULL")
    sync(replicat)
    assert target.sql("SELECT id, email FROM t ORDER BY id") == [(1, None), (2, "hidden")]


def test_only_a_mask_that_hides_more_clears_a_history(pg_replicat, monkeypatch):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    begin(replicat, HISTORY)

    def values_after(masks):
        mask(replicat, masks)
        sync(replicat)
        return sum(email is not None for _, email in history(target))

    assert [values_after(masks) for masks in ("email = LAST 3", "email = LAST 4", "email = LAST 2")] == [
        1,
        2,
        1,
    ]
    assert values_after("email = HASH") == 1
    monkeypatch.setenv("MASK_KEY", OTHER_KEY)
    assert values_after("email = HASH") == 2
    replicat.configure(maps=HISTORY.replace("2 * n", "@STRLEN (email)"))
    source.sql("ALTER TABLE t RENAME email TO address", "UPDATE t SET n = 3")
    sync(replicat)
    assert target.sql("SELECT count(address), count(loud), count(twice) FROM history") == [(4, 4, 10)]


def test_a_held_copy_is_cleared_too(pg_replicat):
    begin(pg_replicat, f"{HISTORY}\n{SOFT}")
    pg_replicat.source.sql("ALTER TABLE t DROP n")
    pg_replicat.sync(expect=3)
    mask(pg_replicat, "email = HASH")
    sync(pg_replicat, expect=3)
    assert "secret" not in everything(pg_replicat.target)
    assert history(pg_replicat.target, "n") == [(1,), (2,), (1,)]


@pytest.mark.parametrize("clause", ["MASK (email = NULL)", "COLSEXCEPT (email)"])
def test_values_that_a_change_of_type_left_behind_are_cleared(pg_replicat, clause):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, "MAP public.t, TARGET public.history, INSERTALLRECORDS;")
    replicat.source.sql("ALTER TABLE t ALTER email TYPE int USING 7, ALTER email DROP NOT NULL")
    sync(replicat)
    assert history(target, "email_old_2")[0] == ("secret1",)
    replicat.extract.kill()
    replicat.extract.configure(f"INITIALLOAD\nTABLE public.t, {clause};")
    sync(replicat)
    assert set(history(target, "email_old_2, email")) == {(None, None)}


@pytest.mark.parametrize("way_out", ["delete", "unmask"])
def test_a_copy_that_keeps_rows_is_held_when_their_key_is_masked(pg_replicat, way_out):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, f"{HISTORY}\n{SOFT}")
    mask(replicat, "id = HASH, email = HASH")
    assert 'DELETE FROM ONLY "public"."soft" WHERE true, and start' in sync(replicat, expect=3).output
    assert target.sql("SELECT id, email FROM soft ORDER BY id") == [(1, None), (2, None)]
    [(hashed,)] = history(target, "id")
    assert hashed != 2
    if way_out == "delete":
        target.sql("DELETE FROM soft")
    else:
        mask(replicat, "email = HASH")
        target.sql(*set(re.findall("DROP TABLE .*", sync(replicat, expect=3).output)))  # the held load's
    sync(replicat)
    expected = [(hashed, True)] if way_out == "delete" else [(1, False), (2, True)]
    assert target.sql("SELECT id, email IS NOT NULL FROM soft ORDER BY id") == expected
    replicat.run("compare")


@pytest.mark.parametrize("clause", ["MASK (email = LAST 1)", "COLSEXCEPT (email)"])
@pytest.mark.parametrize("kind", ["history", "soft", "archive"])
def test_a_table_with_rows_of_others_is_not_green_until_it_may_be_cleared(pg_replicat, kind, clause):
    replicat, target = pg_replicat, pg_replicat.target
    maps = {"history": HISTORY, "soft": SOFT, "archive": ARCHIVE}[kind]
    begin(replicat, maps.replace("loud = @STRUP (email), ", ""))
    target.sql(f"INSERT INTO {kind} (id, email) VALUES (9, 'theirs')")
    replicat.extract.configure(f"INITIALLOAD\nTABLE public.t, {clause};")
    assert "--repair" in sync(replicat, expect=3).output
    replicat.source.sql("UPDATE t SET n = 5")
    sync(replicat, expect=3)
    assert target.sql(f"SELECT email FROM {kind} WHERE id = 9") == [("theirs",)]

    replicat.run("compare", "--repair", expect=1)
    sync(replicat)
    assert "secret" not in everything(target)
    shown = "******2" if "MASK" in clause else None
    assert set(target.sql(f"SELECT email FROM {kind} WHERE n = 5")) == {(shown,)}


def test_sources_share_a_history_only_with_constants_so_that_each_can_be_cleared(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    for name in "ab":
        replicat.source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, v text, w text)")
        replicat.source.sql(f"INSERT INTO {name} VALUES (1, 'v', 'w')")
    replicat.extract.register(LOADED).catch_up()
    shared = "MAP public.*, TARGET public.history, INSERTALLRECORDS"
    assert "both mapped" in replicat.configure(maps=f"{shared};").run("check", expect=1).output
    replicat.configure(maps=f"{shared}, COLMAP (USEDEFAULTS, origin = @GETENV ('GGHEADER', 'TABLENAME'));")
    replicat.sync()
    replicat.extract.configure(
        "INITIALLOAD\nTABLE public.a, COLSEXCEPT (v), MASK (w = 'x');\nTABLE public.b;"
    )
    sync(replicat)
    assert history(target, "right(origin, 1), v, w") == [("a", None, None), ("b", "v", "w"), ("a", None, "x")]
    replicat.run("compare")


def test_a_copy_that_keeps_rows_is_held_when_their_key_is_computed_otherwise(pg_replicat):
    replicat = pg_replicat
    maps = "IGNOREDELETES\nMAP public.t, TARGET public.t, COLMAP (id = id + {}, v = v + {});"
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1), (2, 2)")
    replicat.extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.configure(maps=maps.format(100, 0)).sync()
    replicat.source.sql("DELETE FROM t WHERE id = 2")
    replicat.configure(maps=maps.format(200, 0)).sync(expect=3)
    assert "it is in their key" in replicat.sync(expect=3).output
    replicat.configure(maps=maps.format(100, 10).replace("id + 100", "@COMPUTE (id + 100)")).sync(
        expect=(0, 3)
    )
    advice = replicat.sync(expect=3).output  # the held load may have had rows that are gone since
    replicat.target.sql(advice[advice.index("DROP TABLE") :].splitlines()[0])
    replicat.sync()
    assert replicat.target.sql("SELECT id, v FROM t ORDER BY id") == [(101, 11), (102, 2)]
