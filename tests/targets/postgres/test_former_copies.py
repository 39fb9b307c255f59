"""What an unregistered Replicat has left on the target stays known to the next one, whatever is renamed."""

import re
import shutil

import pytest

from tests.support.masks import KEYED, OTHER_KEY
from tests.support.replicat import LOADED, Replicat
from tests.targets.postgres.test_clearing import ARCHIVE, begin, everything
from tests.targets.postgres.test_derived_tables import sync
from tests.targets.postgres.test_kept_rows import RETYPE, WAITING, wait
from tests.targets.postgres.test_provenance import HISTORY, SOFT, assert_cleared, capture, with_colmap

pytestmark = pytest.mark.usefixtures("mask_key")
EXCLUDING = "TABLE public.t, COLSEXCEPT (email);"


def start_afresh(replicat, table="TABLE public.t;"):
    replicat.extract.kill()
    for group in (replicat, replicat.extract):
        group.run("unregister", "--yes")
    for folder in ("dirdat", "dirchk"):
        shutil.rmtree(replicat.home / folder)
    replicat.extract.register(f"INITIALLOAD\n{KEYED}\n{table}")


def test_a_fresh_start_with_an_exclusion_clears_what_the_former_replicat_wrote(pg_replicat):
    begin(pg_replicat, ARCHIVE)
    start_afresh(pg_replicat, EXCLUDING)
    assert_cleared(pg_replicat, needs_repair=True)


def test_a_column_that_was_renamed_meanwhile_is_cleared(pg_replicat):
    begin(pg_replicat, ARCHIVE)
    pg_replicat.source.sql("ALTER TABLE t RENAME email TO address")
    pg_replicat.target.sql("ALTER TABLE archive RENAME email TO address")
    start_afresh(pg_replicat, "TABLE public.t, COLSEXCEPT (address);")
    assert_cleared(pg_replicat, needs_repair=True)


def test_a_target_that_was_renamed_meanwhile_is_cleared(pg_replicat):
    begin(pg_replicat, ARCHIVE)
    start_afresh(pg_replicat, "TABLE public.t, MASK (email = HASH);")
    pg_replicat.target.sql("ALTER TABLE archive RENAME TO past")
    assert_cleared(pg_replicat.configure(maps=ARCHIVE.replace("archive", "past")), needs_repair=True)


def test_a_renamed_history_gets_no_change_twice(pg_replicat):
    begin(pg_replicat, HISTORY)
    pg_replicat.run("unregister", "--yes")
    pg_replicat.target.sql("ALTER TABLE history RENAME TO past")
    pg_replicat.configure(maps=HISTORY.replace("public.history", "public.past"))
    assert "would get them twice" in pg_replicat.catch_up(expect=3).output


def test_the_kept_rows_of_a_dropped_partition_are_cleared(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text) PARTITION BY LIST (id)")
    source.sql(*(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n})" for n in (1, 2, 3)))
    source.sql("INSERT INTO t SELECT g, 'secret' || g FROM generate_series(1, 3) g")
    replicat.extract.register("INITIALLOAD\nTABLE public.t;")
    replicat.configure(maps=SOFT).sync()
    source.sql("DROP TABLE t1", "DELETE FROM t3")
    sync(replicat)
    start_afresh(replicat, EXCLUDING)
    assert_cleared(replicat, needs_repair=True)
    assert replicat.target.sql("SELECT id FROM soft ORDER BY id") == [(1,), (2,), (3,)]


def test_the_kept_rows_of_a_former_constant_are_cleared(pg_replicat):
    replicat = pg_replicat
    begin(replicat, maps := SOFT.replace(";", ", COLMAP (USEDEFAULTS, origin = 'eu'), KEYCOLS (origin, id);"))
    start_afresh(replicat, EXCLUDING)
    replicat.target.sql("DELETE FROM soft WHERE gone IS NULL")
    assert_cleared(replicat.configure(maps=maps.replace("'eu'", "'europe'")), needs_repair=True)


def test_rows_that_unregister_has_saved_are_reported_and_cleared(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, f"ALLOW REPLACEROWS\n{ARCHIVE}", f"{WAITING}TABLE public.t;")
    replicat.source.sql(RETYPE, "INSERT INTO t VALUES (3, 'secret3', 3)", "DELETE FROM t WHERE id = 3")
    wait(replicat)
    start_afresh(replicat, EXCLUDING)
    saved = re.findall(r'given up.*DROP TABLE ("\w+"\."\w+")', sync(replicat, expect=3).output)[0]
    assert target.sql(f"SELECT id, n FROM {saved}") == [("3", "3")]
    assert "secret" not in everything(target)
    target.sql(f"DROP TABLE {saved}")
    sync(replicat)


def test_removed_rows_are_cleared_after_a_start_on_an_empty_table(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'secret1')")
    replicat.extract.register(LOADED)
    replicat.configure().sync()
    source.sql("ALTER TABLE t ALTER id TYPE bigint USING id + 10")
    sync(replicat)
    start_afresh(replicat, EXCLUDING)
    replicat.target.sql("TRUNCATE t")
    assert "secret1" in everything(replicat.target)
    assert_cleared(replicat)


def test_a_replicat_of_another_name_knows_of_refused_rows_and_clears_them(pg_replicat):
    replicat, target = pg_replicat, pg_replicat.target
    begin(replicat, f"REPERROR (DEFAULT, EXCEPTION)\n{ARCHIVE}")
    target.sql("ALTER TABLE archive ADD CHECK (n < 9)")
    replicat.source.sql("INSERT INTO t VALUES (9, 'secret9', 9)", "DELETE FROM t WHERE id = 9")
    replicat.sync(expect=3)
    start_afresh(replicat)
    heir = Replicat(replicat.extract, target, "REP2").configure(maps=ARCHIVE)
    assert "discarded or skipped: 1" in sync(heir, expect=3).output
    capture(heir, EXCLUDING)
    assert_cleared(heir, needs_repair=True)


@pytest.mark.parametrize("change", ["mask", "MASKKEY", "MAP"])
def test_a_load_that_would_double_the_former_rows_is_held(pg_replicat, monkeypatch, change):
    replicat, maps = pg_replicat, f"ALLOW REPLACEROWS\n{ARCHIVE}"
    masked, plain = "TABLE public.t, MASK (email = HASH);", "TABLE public.t;"
    key = "" if change == "MAP" else "PRIMARY KEY"
    replicat.source.sql(f"CREATE TABLE t (email text {key}, n int); ALTER TABLE t REPLICA IDENTITY FULL")
    replicat.source.sql("INSERT INTO t VALUES ('secret1', 1)")
    replicat.extract.register(f"INITIALLOAD\n{KEYED}\n{masked if change == 'MASKKEY' else plain}")
    replicat.configure(maps=maps).sync()
    monkeypatch.setenv("MASK_KEY", OTHER_KEY)
    start_afresh(replicat, plain if change == "MAP" else masked)
    replicat.configure(maps=with_colmap(maps, "USEDEFAULTS, n = 2 * n") if change == "MAP" else maps)
    [deletion] = set(re.findall("DELETE FROM .*? WHERE true", sync(replicat, expect=3).output))
    assert replicat.target.sql("SELECT n FROM archive") == [(1,)]
    replicat.target.sql(deletion)
    sync(replicat)
    replicat.run("compare")


def test_the_kept_rows_of_a_source_that_no_longer_goes_to_the_table_are_cleared(pg_replicat):
    replicat, origin = pg_replicat, "origin = @GETENV ('GGHEADER', 'TABLENAME')"
    begin(replicat, maps := SOFT.replace(";", f", COLMAP (USEDEFAULTS, {origin}), KEYCOLS (origin, id);"))
    replicat.source.sql("ALTER TABLE t RENAME TO u")
    start_afresh(replicat, EXCLUDING.replace(".t", ".u"))
    replicat.target.sql("DELETE FROM soft WHERE gone IS NULL")
    assert_cleared(replicat.configure(maps=maps.replace(".t,", ".u,")), needs_repair=True)


def test_a_new_table_under_the_old_name_does_not_hide_the_renamed_one(pg_replicat):
    begin(pg_replicat, ARCHIVE)
    start_afresh(pg_replicat, EXCLUDING)
    pg_replicat.target.sql("ALTER TABLE archive RENAME TO past")
    assert_cleared(
        pg_replicat.configure(maps=f"{ARCHIVE}\nMAP public.t, TARGET public.past;"), needs_repair=True
    )


def test_a_rebuilt_history_gets_no_change_twice(pg_replicat):
    begin(pg_replicat, HISTORY)
    pg_replicat.run("unregister", "--yes")
    pg_replicat.target.sql(
        "CREATE TABLE h AS TABLE history; DROP TABLE history; ALTER TABLE h RENAME TO history"
    )
    assert "would get them twice" in pg_replicat.catch_up(expect=3).output
    pg_replicat.target.sql("TRUNCATE history")
    sync(pg_replicat)
    pg_replicat.run("compare")


@pytest.mark.parametrize("target_name", ["archive", "other"])
def test_refused_rows_go_with_their_source_and_their_lack_with_its_table(pg_replicat, target_name):
    replicat, target = pg_replicat, pg_replicat.target
    replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, email text, n int)")
    target.sql("CREATE TABLE archive (id int PRIMARY KEY, email text, n int CHECK (n < 9))")
    replicat.extract.register(LOADED)
    replicat.source.sql("INSERT INTO t VALUES (9, 'secret9', 9)", "DELETE FROM t")
    replicat.configure(maps=f"REPERROR (DEFAULT, EXCEPTION)\n{ARCHIVE}").sync(expect=3)
    start_afresh(replicat, EXCLUDING)
    sync(
        replicat.configure(maps=ARCHIVE.replace("archive", target_name)),
        expect=3 * (target_name == "archive"),
    )
    assert "secret" not in everything(target)


def two_tables(replicat):
    for name in ("t", "u"):
        replicat.source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, email text, n int)")
    replicat.extract.register(LOADED)


@pytest.mark.parametrize("excluded", ["t", "u"])
def test_a_neighbour_in_a_shared_table_neither_takes_nor_clears_the_others_rows(pg_replicat, excluded):
    def maps(name):
        options = f"SOFTDELETE (gone), COLMAP (USEDEFAULTS, origin = '{name}'), KEYCOLS (origin, id)"
        return f"ALLOW REPLACEROWS\nMAP public.{name}, TARGET public.soft, {options};"

    replicat = pg_replicat
    two_tables(replicat)
    replicat.source.sql(*(f"INSERT INTO {name} VALUES (1, 'x', 1); DELETE FROM {name}" for name in "tu"))
    neighbour = Replicat(replicat.extract, replicat.target, "REP2").configure(maps=maps("t"))
    for one in (neighbour, replicat.configure(maps=maps("u"))):
        one.sync()
    neighbour.run("unregister", "--yes")
    start_afresh(replicat, f"TABLE public.{excluded}, COLSEXCEPT (email);\nTABLE public.*;")
    for one in (neighbour, replicat):
        sync(one)
    assert replicat.target.sql("SELECT origin FROM soft WHERE email IS NULL") == [(excluded,)]


@pytest.mark.parametrize(
    ("unregisters", "more"), [(False, ""), (True, ""), (True, "MAP public.u, TARGET public.other;")]
)
def test_refused_rows_follow_their_sources_masks_wherever_it_goes(pg_replicat, unregisters, more):
    replicat, excluding = pg_replicat, "TABLE public.u, COLSEXCEPT (email);\nTABLE public.*;"
    two_tables(replicat)
    replicat.target.sql("CREATE TABLE archive (id int PRIMARY KEY, email text, n int CHECK (n < 9))")
    replicat.source.sql("INSERT INTO u VALUES (9, 'secret9', 9)")
    replicat.configure("REPERROR (DEFAULT, EXCEPTION)", ARCHIVE.replace(".t,", ".u,")).sync(expect=3)
    (start_afresh if unregisters else capture)(replicat, excluding)
    sync(replicat.configure(maps=f"MAP public.t, TARGET public.archive;\n{more}"))
    assert "secret" not in everything(replicat.target)
