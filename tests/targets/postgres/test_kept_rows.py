"""A copy that keeps rows misses none that come and go while it waits for a load, whatever the cause."""

import json
import re

import pytest

from tests.support.masks import KEYED
from tests.targets.postgres.test_clearing import ARCHIVE, begin, everything, history, mask
from tests.targets.postgres.test_ddl_crashes import catch_up_dying_around_each_ddl
from tests.targets.postgres.test_derived_tables import sync
from tests.targets.postgres.test_merges import SMALL_STEPS
from tests.targets.postgres.test_provenance import ALL, HISTORY, SOFT, with_colmap

pytestmark = pytest.mark.usefixtures("mask_key")
WAITING = f"INITIALLOAD\nNOAUTORELOAD\n{KEYED}\n"
RETYPE = "ALTER TABLE t ALTER n TYPE bigint"


def passing(key):
    """The life of a row, whose `n` ends as its key plus 100."""
    return (
        f"INSERT INTO t VALUES ({key}, 'x', {key})",
        f"UPDATE t SET n = n + 100 WHERE id = {key}",
        f"DELETE FROM t WHERE id = {key}",
    )


def load(replicat, **options):
    replicat.extract.run("reload", "public.t")
    return replicat.sync(**options)


def wait(replicat):
    """Take the changes to the Replicat, while no load begins."""
    replicat.extract.catch_up(expect=3)
    return replicat.catch_up(expect=3)


def lacking(run):
    """Return how many changes each copy lacks, by a command's report."""
    counts = re.findall(r"in public.(\w+) is live, but not right: .* skipped: (\d)", run.output)
    return {table: int(count) for table, count in counts}


def soft(target):
    return target.sql("SELECT id, n, gone IS NULL FROM soft ORDER BY id")


def archive(target):
    return target.sql("SELECT id, n FROM archive ORDER BY id")


@pytest.mark.parametrize("release", [None, "2024.2"])
def test_rows_outlast_two_gaps_and_a_new_key_wherever_the_replicat_dies(replicat_between, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    begin(replicat, f"{SOFT}\n{ARCHIVE}", f"{WAITING}TABLE public.t;")
    source.sql(RETYPE, *passing(3), "INSERT INTO t VALUES (4, 'x', 4)")
    replicat.extract.catch_up(expect=3)
    source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, email)", *passing(5))
    replicat.extract.catch_up(expect=3)
    source.sql("ALTER TABLE t ALTER n TYPE numeric", *passing(6))
    replicat.extract.run("reload", "public.t")
    (catch_up_dying_around_each_ddl if release else sync)(replicat)
    rows = [(1, 1), (2, 2), (3, 103), (4, 4), (5, 105), (6, 106)]
    assert archive(target) == rows
    assert soft(target) == [(key, n, key in (2, 4)) for key, n in rows]
    replicat.run("compare")


def test_a_staged_row_that_vanishes_unseen_or_is_truncated_gets_its_time(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    begin(replicat, SOFT, f"{WAITING}TABLE public.t;")
    source.sql(RETYPE, "INSERT INTO t VALUES (3, 'x', 3)", "TRUNCATE t", "INSERT INTO t VALUES (4, 'x', 4)")
    wait(replicat)
    between = source.value("SELECT now()")
    source.sql("ALTER TABLE t ALTER id TYPE bigint USING id + 1")
    replicat.extract.catch_up(expect=3)
    load(replicat)
    times = target.sql(f"SELECT id, gone < '{between}' FROM soft ORDER BY id")
    assert times == [(1, True), (2, True), (3, True), (4, False), (5, None)]


def test_a_row_between_two_truncates_of_one_transaction_is_kept(pg_replicat):
    begin(pg_replicat, SOFT)
    pg_replicat.source.sql("TRUNCATE t; INSERT INTO t VALUES (3, 'x', 3); TRUNCATE t")
    pg_replicat.sync()
    assert soft(pg_replicat.target) == [(1, 1, False), (2, 2, False), (3, 3, False)]


@pytest.mark.parametrize("cause", ["mask", "exclusion", "MAP"])
def test_partial_updates_of_older_rows_are_kept_when_no_change_was_missed(replicat_between, cause):
    replicat = replicat_between("2025.2")
    source, target, extract = replicat.source, replicat.target, replicat.extract
    begin(replicat, ALL, f"{WAITING}TABLE public.t;")
    clause = {"mask": ", MASK (email = HASH)", "exclusion": ", COLSEXCEPT (email)", "MAP": ""}[cause]
    extract.configure(f"{WAITING}TABLE public.t{clause};")
    replicat.configure(maps=ALL if clause else with_colmap(ALL, "USEDEFAULTS, one = 1"))
    source.sql(*passing(2)[1:])
    extract.catch_up(expect=3 if clause else 0)
    load(replicat)
    email = None if clause else "secret2"
    assert history(target, "trail_operation, id, email, n")[-2:] == [
        ("UPDATE", 2, email, 102),
        ("DELETE", 2, email, 102),
    ]
    for table in ("soft", "archive"):
        assert target.sql(f"SELECT email, n FROM {table} WHERE id = 2") == [(email, 102)]
    files = b"".join(path.read_bytes() for path in (replicat.home / "dirchk" / "REP1").glob("rows.db*"))
    assert not (clause and ("secret" in everything(target) or b"secret" in files))


def test_after_a_gap_a_copy_takes_what_each_change_tells_and_makes_nothing_up(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    before = with_colmap(HISTORY.replace("public.history", "public.before"), "USEDEFAULTS, was = @BEFORE (n)")
    begin(replicat, f"{before}\n{ALL}", f"{WAITING}TABLE public.t;")
    source.sql("INSERT INTO t VALUES (3, 'x', 3)", RETYPE, *passing(2)[1:], "DELETE FROM t WHERE id = 3")
    wait(replicat)
    between = source.value("SELECT now()")
    assert lacking(load(replicat, expect=3)) == {"before": 1}
    assert history(target, "trail_operation, id, n")[-3:] == [
        ("UPDATE", 2, 102),
        ("DELETE", 2, 102),
        ("DELETE", 3, None),
    ]
    assert target.sql("SELECT trail_operation, was FROM before WHERE n = 102") == [("DELETE", 102)]
    assert archive(target) == [(1, 1), (2, 102), (3, 3)]
    kept = target.sql(f"SELECT id, email, n, gone < '{between}' FROM soft WHERE id > 1 ORDER BY id")
    assert kept == [(2, "secret2", 102, True), (3, "x", 3, True)]


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("release", [None, "2024.2"])
def test_rows_without_a_key_are_neither_lost_nor_doubled(replicat_between, release, truncates):
    replicat = replicat_between(None, release)
    source = replicat.source
    source.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2)")
    replicat.extract.register(f"{WAITING}TABLE public.t;")
    replicat.configure(maps=ARCHIVE).sync()
    source.sql(RETYPE, *["TRUNCATE t", "INSERT INTO t VALUES (2)"] * truncates)
    source.sql("INSERT INTO t VALUES (1), (3), (3), (4)", "UPDATE t SET n = 5 WHERE n = 2")
    source.sql("DELETE FROM t WHERE n < 4", "INSERT INTO t VALUES (3)")
    wait(replicat)
    load(replicat)
    kept = [1] * (not truncates) + [1, 3, 3, 3, 4, 5]
    assert [n for (n,) in replicat.target.sql("SELECT n FROM archive ORDER BY n")] == kept


def test_a_merge_in_steps_that_is_cut_short_doubles_no_row_without_a_key(replicat_between):
    replicat = replicat_between(None, "2024.2")
    source, target = replicat.source, replicat.target
    source.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    replicat.extract.register(f"{WAITING}TABLE public.t;")
    replicat.configure(maps=ARCHIVE).sync()
    target.sql("ALTER TABLE archive ADD CONSTRAINT no_two CHECK (n <> 2)")
    source.sql(RETYPE, "INSERT INTO t SELECT generate_series(2, 1200)")
    wait(replicat)
    replicat.extract.run("reload", "public.t")
    replicat.extract.catch_up()
    replicat.launch("--until-caught-up", program=SMALL_STEPS).wait_for_exit(3)
    assert 1 < target.value("SELECT count(*) FROM archive") < 1200
    target.sql("ALTER TABLE archive DROP CONSTRAINT no_two")
    replicat.catch_up(expect=3)
    assert "a load was given up" in load(replicat, expect=3).output
    assert target.sql("SELECT count(*), count(DISTINCT n) FROM archive") == [(1200, 1200)]


@pytest.mark.parametrize(("maps", "has_key"), [(SOFT, True), (ARCHIVE, True), (ARCHIVE, False)])
def test_a_new_serial_column_that_tells_rows_apart_doubles_none(pg_replicat, maps, has_key):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(f"CREATE TABLE t (id int {'PRIMARY KEY' * has_key}); ALTER TABLE t REPLICA IDENTITY FULL")
    source.sql("INSERT INTO t VALUES (7)")
    replicat.extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.configure(maps=maps).sync()
    source.sql("ALTER TABLE t ADD k serial" + ", DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (k)" * has_key)
    [deletion] = set(re.findall("DELETE FROM .*? WHERE true", replicat.sync(expect=3).output))
    table = "soft" if maps == SOFT else "archive"
    assert target.sql(f"SELECT id FROM {table}") == [(7,)]
    target.sql(deletion)
    replicat.sync()
    assert target.sql(f"SELECT id, k FROM {table}") == [(7, 1)]


def test_a_gap_explains_a_row_that_two_copies_refuse(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, m mood, n int)")
    replicat.extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.configure(maps=f"{SOFT}\n{ARCHIVE}").sync()
    source.sql("ALTER TYPE mood RENAME VALUE 'a' TO 'b'", "INSERT INTO t VALUES (1, 'b', 1)", "DELETE FROM t")
    replicat.sync()
    assert (soft(replicat.target), archive(replicat.target)) == ([(1, 1, False)], [(1, 1)])


def test_staged_rows_follow_a_rename_before_the_first_load(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int); INSERT INTO t VALUES (1, 'x', 1)")
    replicat.extract.register("NOAUTORELOAD\nIGNOREDELETES\nTABLE public.*;")
    source.sql(*passing(3), "ALTER TABLE t RENAME TO u")
    replicat.extract.catch_up()
    replicat.extract.run("reload", "public.u")
    replicat.sync()
    assert replicat.target.sql("SELECT id, n FROM u ORDER BY id") == [(1, 1), (3, 103)]


@pytest.mark.parametrize("maps", [HISTORY, ARCHIVE, "MAP public.t, TARGET public.archive;"])
def test_a_replicat_that_starts_again_after_unregister_doubles_no_row(pg_replicat, maps):
    replicat, target, table = pg_replicat, pg_replicat.target, "history" if maps == HISTORY else "archive"
    replicat.source.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    replicat.extract.register()
    replicat.source.sql("INSERT INTO t VALUES (1)")
    replicat.configure(maps=maps).sync()
    replicat.run("unregister", "--yes")
    assert "would get them twice" in replicat.catch_up(expect=3).output
    target.sql(f"ALTER TABLE {table} RENAME TO earlier")
    replicat.catch_up()
    assert target.sql(f"SELECT n FROM {table} UNION ALL SELECT n FROM earlier") == [(1,), (1,)]


def test_rows_are_kept_while_a_mask_cannot_be_cleared(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    target.sql("CREATE TABLE archive (id int PRIMARY KEY, email text NOT NULL, n int)")
    begin(replicat, ARCHIVE)
    replicat.source.sql(*passing(3))
    mask(replicat, "email = 'hidden'")
    sync(replicat, expect=3)
    target.sql("ALTER TABLE archive ALTER email DROP NOT NULL")
    sync(replicat)
    assert target.sql("TABLE archive ORDER BY id") == [(1, None, 1), (2, "hidden", 2), (3, "hidden", 103)]


def test_changes_that_come_while_a_map_does_not_fit_are_discarded_and_not_green(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    begin(replicat, with_colmap(ALL, "USEDEFAULTS, twice = 2 * n"))
    source.sql("ALTER TABLE t DROP n", "INSERT INTO t VALUES (3, 'x')", "DELETE FROM t WHERE id = 3")
    sync(replicat, expect=3)
    assert lacking(sync(replicat.configure(maps=ALL), expect=3)) == {"history": 2, "soft": 2, "archive": 1}
    lines = [json.loads(line) for line in replicat.run("discards").stdout.splitlines()]
    assert [line["op"] for line in lines] == ["insert"] * 3 + ["delete"] * 2
    assert lines[0]["after"] == {"id": "3", "email": "x"}
    replicat.run("compare", "--repair", expect=1)
    sync(replicat)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t ALTER id TYPE numeric(10, 2)",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)",
        "ALTER TABLE t DROP email; INSERT INTO t VALUES (4, 4) ON CONFLICT (id) DO UPDATE SET n = 4",
        "MAP",
        "MASK",
    ],
)
def test_staged_rows_go_through_a_further_change_like_all_other_kept_rows(pg_replicat, change):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    begin(replicat, maps := f"{SOFT}\n{ARCHIVE}", f"{WAITING}TABLE public.t;")
    source.sql(RETYPE, passing(2)[1], *passing(3), "INSERT INTO t VALUES (4, 'x', 4)")
    wait(replicat)
    if change == "MAP":
        replicat.configure(maps=with_colmap(maps, "USEDEFAULTS, twice = 2 * n"))
    elif change == "MASK":
        replicat.extract.configure(f"{WAITING}TABLE public.t, MASK (email = HASH);")
    else:
        source.sql(change)
    wait(replicat)
    source.sql("DELETE FROM t WHERE id = 4")
    load(replicat)
    replicat.run("compare")
    rows = [(1, 1), (2, 102), (3, 103), (4, 4)]
    assert (archive(target), soft(target)) == (rows, [(key, n, key == 2) for key, n in rows])
    assert target.value("SELECT email FROM archive WHERE id = 3") == (None if change == "MASK" else "x")


def test_a_new_type_doubles_no_staged_row_that_has_no_key(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    replicat.extract.register(f"{WAITING}TABLE public.t;")
    replicat.configure(maps=ARCHIVE).sync()
    source.sql(RETYPE, "INSERT INTO t VALUES (2)", "ALTER TABLE t ALTER n TYPE numeric(10, 2)")
    wait(replicat)
    load(replicat)
    assert replicat.target.sql("SELECT n FROM archive ORDER BY n") == [(1,), (2,)]


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_staged_rows_of_a_dropped_table_are_merged_or_else_saved(pg_replicat, is_refused):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, "MAP public.*, TARGET public.*, SOFTDELETE (gone);", f"{WAITING}TABLE public.*;")
    target.sql(f"ALTER TABLE t ADD CHECK (id < {4 if is_refused else 5})")
    replicat.source.sql(RETYPE, "INSERT INTO t VALUES (4, 'x', 4)")
    wait(replicat)
    replicat.source.sql("DROP TABLE t")
    said = replicat.sync(expect=3 if is_refused else 0).output
    table = re.findall(r'given up.*DROP TABLE ("\w+"\."\w+")', said)[0] if is_refused else "t"
    assert target.sql(f"SELECT id::int, email FROM {table} WHERE id::int > 2") == [(4, "x")]


@pytest.mark.parametrize("new_key", [1, 7])
def test_a_row_that_changes_its_key_keeps_the_big_value_that_was_not_sent(pg_replicat, new_key):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    begin(replicat, ALL, f"{WAITING}TABLE public.t;")
    source.sql("ALTER TABLE t ALTER email SET STORAGE EXTERNAL", "UPDATE t SET email = repeat('z', 9000)")
    replicat.sync()
    source.sql(RETYPE, "UPDATE t SET n = 22")
    wait(replicat)
    source.sql(f"UPDATE t SET id = {new_key}", "DELETE FROM t")
    assert lacking(load(replicat, expect=3)) == {"history": 2, "soft": 1 if new_key == 1 else 2}
    assert target.sql("SELECT id, length(email) FROM archive WHERE n = 22") == [(new_key, 9000)]
    assert target.sql("SELECT n, length(email), gone IS NULL FROM soft WHERE id = 2") == [(22, 9000, False)]


def test_a_history_with_its_default_columns_records_a_change_of_key(pg_replicat):
    begin(pg_replicat, HISTORY)
    pg_replicat.source.sql("UPDATE t SET id = 7")
    pg_replicat.sync()
    last = history(pg_replicat.target, "trail_operation, id, trail_position LIKE '%+'")[-2:]
    assert last == [("DELETE", 2, False), ("INSERT", 7, True)]


def test_a_history_has_what_is_known_of_a_partial_change_of_key(pg_replicat):
    begin(pg_replicat, HISTORY, f"{WAITING}TABLE public.t;")
    pg_replicat.source.sql(RETYPE, "UPDATE t SET id = 7", "DELETE FROM t")
    wait(pg_replicat)
    last = history(pg_replicat.target, "trail_operation, id, n")[-3:]
    assert last == [("DELETE", 2, None), ("INSERT", 7, 2), ("DELETE", 7, 2)]


@pytest.mark.parametrize("masks", [("", ", MASK (n = HASH)"), (", MASK (n = '5')", ", MASK (n = HASH)")])
def test_a_change_that_a_filter_cannot_judge_after_another_mask_is_discarded(pg_replicat, masks):
    replicat = pg_replicat
    begin(replicat, HISTORY.replace(";", ", WHERE (n <> 0);"), f"{WAITING}TABLE public.t{masks[0]};")
    replicat.extract.configure(f"{WAITING}TABLE public.t{masks[1]};")
    wait(replicat)
    replicat.source.sql("DELETE FROM t")
    wait(replicat)
    assert "discarded or skipped: 1" in load(replicat, expect=3).output


def discarded(replicat):
    lines = map(json.loads, replicat.run("discards").stdout.splitlines())
    return [(line["op"], line.get("after")) for line in lines]


@pytest.mark.parametrize("maps", [HISTORY, SOFT, ARCHIVE])
def test_a_change_that_lacks_what_a_gap_has_lost_is_discarded_and_not_green(pg_replicat, maps):
    replicat, source = pg_replicat, pg_replicat.source
    begin(replicat, maps.replace(";", ", WHERE (n > 0);"), f"{WAITING}TABLE public.t;")
    source.sql(RETYPE, *passing(2)[1:])
    wait(replicat)
    assert "discarded or skipped: 1" in load(replicat, expect=3).output
    assert discarded(replicat) == [("update", {"id": "2", "email": "secret2", "n": "102"})]
    replicat.run("compare", "--repair", expect=1)
    sync(replicat)


def test_a_partial_change_before_the_first_load_is_no_loss(replicat_between):
    replicat = replicat_between("2025.2")
    source = replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int)")
    source.sql("INSERT INTO t VALUES (1, 'x', 1), (2, 'x', 2)")
    replicat.extract.register("NOAUTORELOAD\nTABLE public.t;")
    source.sql("UPDATE t SET n = 5", "DELETE FROM t WHERE id = 1")
    replicat.configure(maps=ALL)
    load(replicat)
    assert history(replicat.target, "trail_operation, id, n")[-1] == ("INSERT", 2, 5)
    assert (archive(replicat.target), discarded(replicat)) == ([(2, 5)], [])


def with_big_email(replicat, maps):
    begin(replicat, maps, f"{WAITING}TABLE public.t;")
    source = replicat.source
    source.sql("ALTER TABLE t ALTER email SET STORAGE EXTERNAL", "UPDATE t SET email = repeat('z', 9000)")
    replicat.sync()


def test_a_partial_change_of_a_row_that_the_target_never_had_is_discarded(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    with_big_email(replicat, ARCHIVE)
    source.sql("ALTER TABLE t ALTER n TYPE bigint USING n + 1")
    replicat.target.sql("DELETE FROM archive WHERE id = 2")
    source.sql(*passing(2)[1:])
    wait(replicat)
    assert "discarded or skipped: 1" in load(replicat, expect=3).output
    assert discarded(replicat) == [("update", {"id": "2", "n": "103"})]


def test_a_partial_row_that_a_new_key_finds_in_a_held_load_is_discarded(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    with_big_email(replicat, ARCHIVE)
    source.sql("ALTER TABLE t ALTER n TYPE text USING 'no number ' || n", "UPDATE t SET n = 'last'")
    source.sql("DELETE FROM t")
    target.sql("CREATE VIEW in_the_way AS SELECT n FROM archive", "INSERT INTO archive VALUES (9, 'dba', 9)")
    wait(replicat)
    assert "is held" in load(replicat, expect=3).output
    source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)")
    replicat.sync(expect=3)
    assert discarded(replicat) == [("update", {"id": "2", "n": "last"})]


@pytest.mark.parametrize("clause", ["COLSEXCEPT (email)", "MASK (email = HASH)", "MASK (email = LAST 1)"])
def test_no_change_is_missed_when_a_mask_or_an_exclusion_is_lifted(replicat_between, clause):
    replicat = replicat_between("2025.2")
    source, target, extract = replicat.source, replicat.target, replicat.extract
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int)")
    source.sql("INSERT INTO t VALUES (1, 'secret1', 1), (2, 'secret2', 2)")
    extract.register(f"{WAITING}TABLE public.t, {clause};")
    replicat.configure(maps=HISTORY.replace(";", ", WHERE (n > 0);")).sync()
    source.sql("UPDATE t SET n = 11, email = 'secret' WHERE id = 1", "UPDATE t SET email = 'x' WHERE id = 1")
    extract.configure(f"{WAITING}TABLE public.t;").catch_up(expect=3)
    source.sql(*passing(2)[1:])
    load(replicat)
    changes = [row for row in history(target, "trail_operation, id, n") if row[0] in ("UPDATE", "DELETE")]
    assert changes == [("UPDATE", 1, 11), ("UPDATE", 1, 11), ("UPDATE", 2, 102), ("DELETE", 2, 102)]
    assert "secret" not in everything(target)
    replicat.run("compare")


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_row_is_followed_from_its_insert_before_the_first_load(pg_replicat, has_gap):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int)", "INSERT INTO t VALUES (1, 'x', 1)")
    replicat.extract.register("NOAUTORELOAD\nTABLE public.t;")
    insert, *rest = passing(4)
    source.sql("UPDATE t SET n = 2", insert, *[RETYPE] * has_gap, *rest)
    replicat.configure(maps=ALL.replace(";", ", WHERE (n > 0);"))
    said = load(replicat, expect=3 if has_gap else 0)
    if has_gap:
        assert lacking(said) == {"history": 1, "soft": 1, "archive": 1}
    else:
        assert history(replicat.target, "id, n") == [(4, 4), (4, 104), (4, 104), (1, 2)]
        assert archive(replicat.target) == [(1, 2), (4, 104)]
