"""What an unregistered Replicat has left on the target stays known to the next one, whatever is renamed."""

import re
import shutil

import pytest

from tests.support.masks import KEYED
from tests.support.replicat import LOADED, Replicat
from tests.targets.postgres.test_clearing import ARCHIVE, begin, everything
from tests.targets.postgres.test_derived_tables import sync
from tests.targets.postgres.test_kept_rows import RETYPE, WAITING, wait
from tests.targets.postgres.test_provenance import HISTORY, SOFT, assert_cleared, capture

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
