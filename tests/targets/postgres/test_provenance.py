"""Hidden values are found by where they came from, whatever has happened to the table and its MAP since."""

import shutil

import pytest

from tests.support.masks import KEYED, OTHER_KEY
from tests.support.replicat import LOADED
from tests.targets.postgres.test_clearing import ARCHIVE, begin, everything, history, mask
from tests.targets.postgres.test_derived_tables import sync

pytestmark = pytest.mark.usefixtures("mask_key")
HISTORY = "MAP public.t, TARGET public.history, INSERTALLRECORDS;"
SOFT = "MAP public.t, TARGET public.soft, SOFTDELETE (gone);"
PLAIN = "MAP public.*, TARGET public.*;"
ALL = f"{HISTORY}\n{SOFT}\n{ARCHIVE}"
either_clause = pytest.mark.parametrize("clause", ["MASK (email = HASH)", "COLSEXCEPT (email)"])


def with_colmap(maps, columns):
    return maps.replace(";", f", COLMAP ({columns});")


def capture(replicat, lines, **options):
    replicat.extract.kill()
    replicat.extract.configure(f"INITIALLOAD\n{KEYED}\n{lines}").catch_up(**options)


def assert_cleared(replicat, *, needs_repair=False):
    if needs_repair:
        assert "--repair" in sync(replicat, expect=3).output
        replicat.run("compare", "--repair", expect=1)
    sync(replicat)
    replicat.run("compare")
    assert "secret" not in everything(replicat.target)


@either_clause
def test_a_history_that_has_gained_a_constant(pg_replicat, clause):
    begin(pg_replicat, HISTORY)
    sync(pg_replicat.configure(maps=with_colmap(HISTORY, "USEDEFAULTS, origin = 'eu'")))
    capture(pg_replicat, f"TABLE public.t, {clause};")
    assert_cleared(pg_replicat, needs_repair=True)


def test_a_mask_that_moves_to_another_input_of_a_column(pg_replicat):
    maps = with_colmap(HISTORY, "id = id, joined = @STRCAT (email, n)")
    begin(pg_replicat, maps, "INITIALLOAD\nTABLE public.t, MASK (n = 0);")
    mask(pg_replicat, "email = HASH")
    assert_cleared(pg_replicat)


def test_a_mask_that_comes_with_an_edit_of_the_map(pg_replicat):
    begin(pg_replicat, with_colmap(f"{HISTORY}\n{SOFT}", "id = id, mail = email, was = @STRUP (email)"))
    pg_replicat.source.sql("ALTER TABLE t ADD m int")
    mask(pg_replicat, "email = HASH")
    pg_replicat.configure(maps=with_colmap(f"{HISTORY}\n{SOFT}", "id = id, mail = @STRCAT ('m', m)"))
    assert_cleared(pg_replicat)


def test_a_column_that_was_renamed_while_the_copy_was_held(pg_replicat):
    begin(pg_replicat, with_colmap(HISTORY, "USEDEFAULTS, twice = 2 * n"))
    for change in ("DROP n", "RENAME email TO address"):
        pg_replicat.source.sql(f"ALTER TABLE t {change}")
        pg_replicat.sync(expect=3)
    mask(pg_replicat, "address = HASH")
    assert_cleared(pg_replicat.configure(maps=HISTORY))


def test_a_column_that_was_dropped_and_added_again(pg_replicat):
    begin(pg_replicat, HISTORY)
    pg_replicat.source.sql("ALTER TABLE t DROP email, ADD email text")
    sync(pg_replicat)
    mask(pg_replicat, "email = HASH")
    assert_cleared(pg_replicat)


@pytest.mark.parametrize(
    "columns", ["USEDEFAULTS", "USEDEFAULTS, origin = @GETENV ('GGHEADER', 'TABLENAME')"]
)
def test_a_table_that_is_renamed_and_masked_at_once(pg_replicat, columns):
    begin(pg_replicat, maps := with_colmap(HISTORY, columns))
    pg_replicat.source.sql("ALTER TABLE t RENAME TO u")
    capture(pg_replicat, "TABLE public.u, MASK (email = HASH);")
    assert_cleared(pg_replicat.configure(maps=maps.replace("public.t,", "public.u,")), needs_repair=True)


@pytest.mark.parametrize("break_", ["lost trail", "not captured"])
def test_an_exclusion_that_no_layout_shows_as_a_change(pg_replicat, break_):
    pg_replicat.source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    begin(pg_replicat, ALL)
    lines = "TABLE public.other;\nTABLE public.t, COLSEXCEPT (email);"
    if break_ == "lost trail":
        shutil.rmtree(pg_replicat.home / "dirdat")
        pg_replicat.extract.configure(f"INITIALLOAD\n{lines}").run("recover", "--yes")
    else:
        capture(pg_replicat, "TABLE public.other;")
        sync(pg_replicat)
        capture(pg_replicat, lines)
    assert_cleared(pg_replicat)


def test_refused_rows_lose_the_masked_values_and_keep_the_others(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, f"REPERROR (DEFAULT, EXCEPTION)\n{HISTORY}")
    target.sql("ALTER TABLE history ADD CHECK (n < 9)")
    replicat.source.sql("INSERT INTO t VALUES (9, 'secret9', 9)", "DELETE FROM t WHERE id = 9")
    replicat.sync(expect=3)
    mask(replicat, "email = HASH")
    sync(replicat, expect=3)
    assert "secret" not in everything(target)
    assert target.sql("SELECT after->>'n', record FROM yb_extract.exceptions") == [("9", None)] * 2


def test_a_typo_in_a_map_and_a_dropped_column_clear_nothing(pg_replicat):
    replicat = pg_replicat
    begin(replicat, maps := with_colmap(HISTORY, "USEDEFAULTS, twice = 2 * id"))
    mask(replicat, "email = HASH")
    sync(replicat)
    sync(replicat.configure(maps=maps.replace("2 * id", "@STRLEN (email) * typo")), expect=3)
    sync(replicat.configure(maps=maps))
    replicat.source.sql("ALTER TABLE t DROP n")
    capture(replicat, "TABLE public.t, COLSEXCEPT (email);")
    assert_cleared(replicat)
    assert history(replicat.target, "n, twice")[:3] == [(1, 2), (2, 4), (1, 2)]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t RENAME email TO x; ALTER TABLE t RENAME n TO email; ALTER TABLE t RENAME x TO n",
        "ALTER TABLE t DROP n; ALTER TABLE t RENAME email TO n",
    ],
)
def test_a_masked_column_that_takes_anothers_name_clears_nothing_of_its_own(pg_replicat, change):
    replicat = pg_replicat
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n text)")
    replicat.source.sql("INSERT INTO t VALUES (1, 'secret1', 'plain')")
    replicat.extract.register("INITIALLOAD\nTABLE public.t, MASK (email = LAST 1);")
    replicat.configure(maps=HISTORY).sync()
    replicat.source.sql(change)
    assert_cleared(replicat)
    assert history(replicat.target, "n")[0] == ("******1",)
    assert "DROP" not in change or history(replicat.target, "n_old_3")[0] == ("plain",)


@pytest.mark.parametrize("cause", ["MAP", "MASK (email = HASH)", "COLSEXCEPT (email)"])
def test_a_row_that_comes_and_goes_while_the_copies_wait_for_a_load_is_kept(pg_replicat, cause):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, ALL)
    replicat.source.sql(
        "INSERT INTO t VALUES (3, 'x', 3)", "UPDATE t SET n = 4 WHERE id = 3", "DELETE FROM t WHERE id = 3"
    )
    if cause == "MAP":
        replicat.extract.catch_up()
        replicat.configure(maps=with_colmap(ALL, "USEDEFAULTS, twice = 2 * n"))
    else:
        capture(replicat, f"TABLE public.t, {cause};")
    sync(replicat)
    replicat.run("compare")
    assert [n for key, n in history(target, "id, n") if key == 3] == [3, 4, 4]
    assert target.sql("SELECT n, gone IS NULL FROM soft WHERE id = 3") == [(4, False)]
    assert target.sql("SELECT n FROM archive WHERE id = 3") == [(4,)]
    assert ("secret" in everything(target)) == (cause == "MAP")


@pytest.mark.parametrize("maps", [SOFT, ARCHIVE])
def test_a_new_maskkey_for_a_hashed_key_doubles_no_row(pg_replicat, monkeypatch, maps):
    replicat, table = pg_replicat, "soft" if maps == SOFT else "archive"
    begin(replicat, maps, f"INITIALLOAD\n{KEYED}\nTABLE public.t, MASK (id = HASH);")
    before = replicat.target.rows(table)
    monkeypatch.setenv("MASK_KEY", OTHER_KEY)
    mask(replicat, "id = HASH")
    assert "it is in their key" in sync(replicat, expect=3).output
    assert replicat.target.rows(table) == before
    replicat.target.sql(f"DELETE FROM {table}")
    sync(replicat)
    replicat.run("compare")


def test_a_mask_that_is_taken_back_leaves_no_row_with_a_hashed_key(pg_replicat):
    begin(pg_replicat, ARCHIVE)
    mask(pg_replicat, "id = HASH")
    sync(pg_replicat, expect=3)
    mask(pg_replicat, "")
    assert "a load was given up" in sync(pg_replicat, expect=3).output
    assert pg_replicat.target.sql("SELECT id FROM archive ORDER BY 1") == [(1,), (2,)]


@either_clause
def test_a_load_that_is_held_is_given_up_for_the_next(pg_replicat, clause):
    replicat, target = pg_replicat, pg_replicat.target
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'secret')")
    replicat.extract.register(LOADED)
    replicat.configure().sync()
    target.sql("INSERT INTO t VALUES (9, 'theirs')")
    replicat.extract.start().run("reload", "public.t")
    assert "  Fix: move such rows away" in sync(replicat, expect=3).output
    capture(replicat, f"TABLE public.t, {clause};")
    assert_cleared(replicat, needs_repair=True)


def test_partitions_that_have_left_go_by_their_parents_mask(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    partition = (
        "CREATE TABLE t{0} PARTITION OF t FOR VALUES IN ({0}); INSERT INTO t VALUES ({0}, 'secret{0}')"
    )
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text) PARTITION BY LIST (id)")
    source.sql(*map(partition.format, (1, 2, 3)))
    replicat.extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.configure(maps=f"{HISTORY}\n{SOFT}").sync()
    source.sql("DROP TABLE t1")
    sync(replicat)
    mask(replicat, "email = LAST 1")
    assert_cleared(replicat)
    source.sql("DROP TABLE t2", partition.format(4))
    assert_cleared(replicat)
    kept = [(1, None), (2, "******2"), (3, "******3"), (4, "******4")]
    assert replicat.target.sql("SELECT id, email FROM soft ORDER BY 1") == kept


def begin_plainly(replicat, maps=PLAIN, lines="", rule=""):
    replicat.source.sql(
        "CREATE TABLE other (id int PRIMARY KEY)",
        f"CREATE TABLE t (id int PRIMARY KEY, email text, n int {rule})",
        "INSERT INTO t VALUES (1, 'secret1', 1)",
    )
    replicat.extract.register(LOADED)
    replicat.configure(lines, maps).sync()


def test_a_table_that_is_made_anew_has_its_own_columns_cleared(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE u (id int PRIMARY KEY, n int, email text)")
    source.sql("INSERT INTO u VALUES (1, 1, 'secret'), (2, 2, 'secret')")
    begin(replicat, SOFT)
    replicat.target.sql("DROP TABLE soft")
    sync(replicat.configure(maps=SOFT.replace("public.t,", "public.u,")))
    source.sql("DELETE FROM u WHERE id = 1")
    sync(replicat)
    capture(replicat, "TABLE public.t;\nTABLE public.u, COLSEXCEPT (email);")
    assert_cleared(replicat)
    assert replicat.target.sql("SELECT id, n FROM soft ORDER BY 1") == [(1, 1), (2, 2)]


def test_a_history_that_the_dba_has_renamed(pg_replicat):
    begin(pg_replicat, HISTORY)
    pg_replicat.target.sql("ALTER TABLE history RENAME TO past")
    sync(pg_replicat.configure(maps=with_colmap(HISTORY.replace("history", "past"), "id = id")))
    mask(pg_replicat, "email = HASH")
    assert_cleared(pg_replicat, needs_repair=True)


def test_a_computed_column_of_a_copy_that_has_become_plain(pg_replicat):
    plain = "MAP public.t, TARGET public.t;"
    begin_plainly(pg_replicat, with_colmap(plain, "USEDEFAULTS, loud = @STRUP (email)"))
    sync(pg_replicat.configure(maps=plain))
    capture(pg_replicat, "TABLE public.t, COLSEXCEPT (email);")
    assert_cleared(pg_replicat)


@pytest.mark.parametrize("name", ["t", "u"])
def test_renames_that_the_copy_has_missed(pg_replicat, name):
    begin_plainly(pg_replicat)
    capture(pg_replicat, "TABLE public.other;")
    sync(pg_replicat)
    pg_replicat.source.sql("ALTER TABLE t RENAME email TO address")
    pg_replicat.source.sql("ALTER TABLE t RENAME TO u" if name == "u" else "SELECT")
    capture(pg_replicat, f"TABLE public.other;\nTABLE public.{name}, COLSEXCEPT (address);")
    assert_cleared(pg_replicat)
    assert pg_replicat.target.sql("SELECT id, n FROM t") == [(1, 1)]


def test_refused_rows_go_with_a_renamed_table(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    begin_plainly(replicat, lines="REPERROR (DEFAULT, EXCEPTION)")
    target.sql("ALTER TABLE t ADD CONSTRAINT small CHECK (n < 9)")
    replicat.source.sql("INSERT INTO t VALUES (9, 'secret9', 9)", "ALTER TABLE t RENAME TO u")
    replicat.sync(expect=3)
    target.sql("ALTER TABLE u DROP CONSTRAINT small")
    capture(replicat, "TABLE public.other;\nTABLE public.u, MASK (email = HASH);")
    assert_cleared(replicat)
    assert target.sql("SELECT state FROM yb_extract.exceptions") == [("superseded",)]


def test_a_twin_drops_the_checks_of_an_excluded_column(pg_replicat):
    begin_plainly(pg_replicat, lines="DDL INCLUDE ALL", rule=", CHECK (email IS NOT NULL OR n > 5)")
    capture(pg_replicat, "TABLE public.other;\nTABLE public.t, COLSEXCEPT (email);")
    pg_replicat.source.sql("INSERT INTO t VALUES (2, 'secret2', 2)")
    assert_cleared(pg_replicat)


def test_a_truncate_while_the_copies_wait_for_a_load_loses_no_later_row(pg_replicat):
    begin(pg_replicat, ALL)
    pg_replicat.source.sql("TRUNCATE t", "INSERT INTO t VALUES (3, 'x', 3)", "DELETE FROM t WHERE id = 3")
    pg_replicat.extract.catch_up()
    sync(pg_replicat.configure(maps=with_colmap(ALL, "USEDEFAULTS, twice = 2 * n")))
    pg_replicat.run("compare")
    assert pg_replicat.target.sql("SELECT id FROM soft WHERE gone IS NOT NULL ORDER BY 1") == [
        (1,),
        (2,),
        (3,),
    ]
    assert pg_replicat.target.sql("SELECT id, twice FROM archive") == [(3, 6)]


def test_an_edited_map_doubles_no_kept_row_that_has_no_key(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    replicat.source.sql(
        "CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)"
    )
    replicat.extract.register(LOADED)
    replicat.configure(maps=ARCHIVE).sync()
    replicat.configure(maps=with_colmap(ARCHIVE, "USEDEFAULTS, twice = 2 * n"))
    assert "DELETE FROM" in sync(replicat, expect=3).output
    assert target.sql("TABLE archive") == [(1,)]
    target.sql("DELETE FROM archive")
    sync(replicat)
    assert target.sql("TABLE archive") == [(1, 2)]


@either_clause
def test_a_refused_row_loses_a_column_that_its_map_does_not_write(pg_replicat, clause):
    replicat = pg_replicat
    refusing = "REPERROR (DEFAULT, EXCEPTION)\nMAP public.t, TARGET public.c, COLMAP (id = id, q = 10 / n);"
    begin(replicat, f"{ARCHIVE}\n{refusing}")
    replicat.source.sql("INSERT INTO t VALUES (3, 'secret3', 0)")
    replicat.sync(expect=3)
    capture(replicat, f"TABLE public.t, {clause};")
    sync(replicat, expect=3)
    assert "secret" not in everything(replicat.target)
    assert replicat.target.value("SELECT min(after ->> 'n') FROM yb_extract.exceptions") == "0"


@pytest.mark.parametrize("target", ["c", "another"])
def test_the_removed_rows_of_a_dropped_target_lose_the_masked_values(pg_replicat, target):
    replicat, maps = pg_replicat, "MAP public.t, TARGET public.{}, WHERE (n > {});"
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int)")
    replicat.source.sql("INSERT INTO t VALUES (1, 'secret1', 1), (2, 'secret2', 2)")
    replicat.extract.register(LOADED)
    for least in (0, 1):
        sync(replicat.configure(maps=maps.format("c", least)))
    replicat.target.sql("DROP TABLE c")
    sync(replicat.configure(maps=maps.format(target, 1)))
    removed = replicat.target.value("SELECT tablename FROM pg_tables WHERE tablename ~ '^rep1_removed'")
    capture(replicat, "TABLE public.t, MASK (email = HASH);")
    assert_cleared(replicat)
    assert replicat.target.sql(f"TABLE yb_extract.{removed}") == [(1, 1)]


def test_a_derived_copy_that_a_rename_has_ended(pg_replicat):
    begin(pg_replicat, f"IGNOREDELETES\n{PLAIN}")
    pg_replicat.source.sql("ALTER TABLE t RENAME TO u")
    sync(pg_replicat)
    capture(pg_replicat, "TABLE public.u, MASK (email = HASH);")
    assert_cleared(pg_replicat)


@pytest.mark.parametrize("break_", ["unregister", "swap"])
def test_saved_rows_outlive_their_copy_but_not_a_mask(pg_replicat, break_):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'secret1')")
    replicat.extract.register(LOADED)
    replicat.configure("ALLOW REPLACEROWS").sync()
    source.sql("ALTER TABLE t ALTER id TYPE bigint USING id + 10")
    sync(replicat)
    if break_ == "unregister":
        replicat.run("unregister", "--yes")
    else:
        source.sql("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t")
        sync(replicat)
        source.sql("DROP TABLE t; ALTER TABLE u RENAME TO t")
    sync(replicat)
    capture(replicat, "TABLE public.t, MASK (email = HASH);")
    assert_cleared(replicat)


def test_a_refused_row_loses_a_hidden_value_whose_former_name_another_column_has_taken(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    begin(replicat, f"REPERROR (DEFAULT, EXCEPTION)\n{PLAIN.replace('*;', '*, SOFTDELETE (gone);')}")
    target.sql("ALTER TABLE t ADD CONSTRAINT picky CHECK (n < 9)")
    source.sql("INSERT INTO t VALUES (9, 'secret9', 9)")
    replicat.sync(expect=3)
    target.sql("ALTER TABLE t DROP CONSTRAINT picky")
    replicat.run("retry")
    source.sql("ALTER TABLE t RENAME email TO address", "ALTER TABLE t ADD email text")
    sync(replicat)
    capture(replicat, "TABLE public.t, COLSEXCEPT (address);")
    assert_cleared(replicat)
