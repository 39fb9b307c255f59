"""A Replicat that was ahead of the archive meets the lost part's DDL again after a take-over."""

import shutil

import pytest

from tests.support.minio import StoreProxy

SWAP = "ALTER TABLE t RENAME v TO q; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME q TO w"
TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text, w text)"


def lose_the_machine_after(replicat, minio, migration, option="", lines="", expect=0):
    source = replicat.source
    source.sql(
        f"{TABLE}; INSERT INTO t VALUES (1, 'a', 'x'), (2, 'b', 'y'); CREATE TABLE mark (id int PRIMARY KEY)",
        "CREATE TABLE u (LIKE t INCLUDING ALL)",
    )
    extract = replicat.extract.register(f"ARCHIVETRAIL {minio.new_archive()}\nINITIALLOAD\nTABLE public.*;")
    replicat.configure(
        lines, f"MAP public.t, TARGET public.t{option};\nMAP public.*, TARGET public.*;"
    ).sync()
    source.sql("DELETE FROM t WHERE id = 2")
    replicat.sync()
    with StoreProxy(minio) as proxy:
        extract.start(env=proxy.env)
        proxy.is_down = True
        source.sql(migration)
        extract.wait_until(lambda: len(extract.records("layout", table="t")) > 1)
        source.sql("INSERT INTO t VALUES (3, 'c', 'z')", "INSERT INTO mark VALUES (1)")
        replicat.start().wait_until(lambda: replicat.target.value("SELECT count(*) FROM mark"))
        replicat.stop()
        extract.kill()
    shutil.rmtree(extract.home / "dirdat")
    shutil.rmtree(extract.home / "dirchk" / "EXT1")
    extract.start("--take-over")
    said = replicat.catch_up(expect=expect).output
    replicat.run("compare", expect=min(expect, 1))
    return said


@pytest.mark.parametrize(
    ("migration", "kept"),
    [(SWAP, "w, v"), ("ALTER TABLE t RENAME v TO v0; ALTER TABLE t ADD v text", "v0, w")],
    ids=["swap", "new column under an old name"],
)
def test_kept_rows_keep_their_values_in_the_right_columns(pg_replicat, minio, migration, kept):
    lose_the_machine_after(pg_replicat, minio, migration, ", SOFTDELETE (gone)")
    assert pg_replicat.target.sql(f"SELECT {kept} FROM t WHERE id = 2") == [("b", "y")]


def test_a_rotated_table_is_renamed_again(pg_replicat, minio):
    lose_the_machine_after(pg_replicat, minio, f"ALTER TABLE t RENAME TO t_old; {TABLE}")
    pg_replicat.assert_equal("t", "t_old")


def test_a_map_goes_on_reading_the_column_that_it_meant(pg_replicat, minio):
    lose_the_machine_after(pg_replicat, minio, SWAP, ", COLMAP (id = id, shown = v)")
    assert pg_replicat.target.sql("SELECT shown FROM t ORDER BY id") == [("a",), ("c",)]

    pg_replicat.extract.stop()
    shutil.move(pg_replicat.trail.parent, pg_replicat.home / "lost")
    pg_replicat.source.sql("ALTER TABLE t RENAME w TO w0; ALTER TABLE t ADD w text DEFAULT 'new'")
    pg_replicat.extract.configure("INITIALLOAD\nTABLE public.*;").run("recover", "--yes")
    pg_replicat.sync()
    assert pg_replicat.target.sql("SELECT shown FROM t ORDER BY id") == [("a",), ("c",)]


def test_swapped_tables_that_keep_rows_are_not_green(pg_replicat, minio):
    swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u"
    said = lose_the_machine_after(pg_replicat, minio, swap, lines="IGNOREDELETES", expect=3)
    assert "may have another table's rows" in said
