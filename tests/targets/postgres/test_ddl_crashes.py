"""YugabyteDB's DDL commits at once, so a Replicat can die between it and its position."""

import pytest

from tests.support.replicat import LOADED
from tests.support.waiting import wait_for
from tests.support.workload import writers


def catch_up_dying_around_each_ddl(replicat, *, spares_staging=False):
    """`spares_staging` leaves out the DDL of staging tables, which is the same for every reload and slow."""
    ddl = replicat.target.double.ddl
    ddl.cuts_around_each, ddl.uncut_text = True, '"yb_extract"."rep1_load_' if spares_staging else None
    replicat.extract.catch_up()
    while True:
        cuts = ddl.cuts
        replicat.launch("--until-caught-up")
        wait_for(lambda cuts=cuts: ddl.cuts > cuts or replicat.process.poll() is not None, "a cut or the end")
        if ddl.cuts == cuts:
            return replicat.wait_for_exit(0)
        replicat.kill()


def test_each_ddl_may_be_the_last_thing_that_a_replicat_does(replicat_between):
    replicat = replicat_between(None, "2024.2")
    source, target, extract = replicat.source, replicat.target, replicat.extract
    replicat.on_both("CREATE TABLE t (id int PRIMARY KEY, a text, z text, k int NOT NULL, w text NOT NULL)")
    source.sql(
        "CREATE TABLE log (note text); ALTER TABLE log REPLICA IDENTITY FULL",
        "CREATE TABLE gone (id int PRIMARY KEY)",
        "INSERT INTO t VALUES (1, 'a', 'z', 1, 'one')",
    )
    target.sql("CREATE INDEX by_a ON t (a); COMMENT ON INDEX by_a IS 'ours'; ALTER TABLE t ADD early int")
    extract.register(LOADED)
    replicat.configure("ALLOW DROPTABLE")
    catch_up_dying_around_each_ddl(replicat)

    steps = (
        "ALTER TABLE t ADD b int DEFAULT 5",
        "ALTER TABLE t RENAME b TO c",
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME z TO a; ALTER TABLE t RENAME x TO z",
        "ALTER TABLE t ADD early int DEFAULT 6",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (k), ALTER id DROP NOT NULL",
    )
    rows = "INSERT INTO log VALUES ('{0}'); INSERT INTO t VALUES ({0}, 'a{0}', 'z{0}', {0}, 'w')"
    source.sql("; ".join(f"{rows.format(number)}; {step}" for number, step in enumerate(steps, 2)))
    source.sql("UPDATE t SET id = NULL WHERE k = 2")
    catch_up_dying_around_each_ddl(replicat)
    assert len(extract.records("load_begin", table="t")) == 1
    assert replicat.is_equal("t")

    source.sql(
        "ALTER TABLE t DROP c; UPDATE t SET z = 'Z'; ALTER TABLE t ADD c text DEFAULT 'new';"
        " UPDATE t SET a = 'A'",
        "DROP TABLE gone",
    )
    catch_up_dying_around_each_ddl(replicat)
    source.sql("ALTER TABLE t ALTER w TYPE int USING length(w)", "DELETE FROM t WHERE k = 3")
    log = catch_up_dying_around_each_ddl(replicat)

    replicat.assert_equal("log")
    assert replicat.is_equal("t")
    assert target.sql("SELECT DISTINCT c_old_7 FROM t") == [(5,)]
    assert target.sql(
        """SELECT obj_description('by_a'::regclass), to_regclass('gone'),
                  (SELECT count(*) FROM pg_attrdef WHERE adrelid = 't'::regclass),
                  (SELECT attnotnull FROM pg_attribute WHERE attrelid = 't'::regclass AND attname = 'w'),
                  (SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 't_pkey')"""
    ) == [("ours", None, 0, True, "PRIMARY KEY (k)")]
    assert "Traceback" not in log
    assert target.double.ddl.cuts > 50


def test_a_transaction_stays_whole_when_a_later_table_of_it_has_a_new_layout(replicat_between):
    replicat = replicat_between(None, "2025.2")
    source, target, extract = replicat.source, replicat.target, replicat.extract
    source.sql(
        *(f"CREATE TABLE {t} (id int PRIMARY KEY, n int); INSERT INTO {t} VALUES (1, 0)" for t in "abc")
    )
    extract.register(LOADED)
    replicat.sync()
    source.sql(
        "UPDATE a SET n = 2; ALTER TABLE b ADD x int DEFAULT 1; ALTER TABLE c ADD y int;"
        " UPDATE b SET n = -1; INSERT INTO a SELECT g, 0 FROM generate_series(2, 20000) g;"
        " UPDATE c SET n = -1"
    )

    def total(connection, _):
        parts = " + ".join(f"(SELECT n FROM {table} WHERE id = 1)" for table in "abc")
        return connection.execute(f"SELECT {parts}").fetchone()[0]

    with writers(target, total, seed=0, count=1, pause_seconds=0.01) as seen:
        catch_up_dying_around_each_ddl(replicat)

    assert set(seen) == {0}
    assert "in two parts" not in replicat.log
    replicat.assert_equal("a", "b", "c")


def test_a_transaction_stays_whole_when_its_partitions_have_a_new_column(replicat_between):
    replicat = replicat_between(None, "2025.2")
    replicat.source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY LIST (id)",
        *(f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n}, -{n})" for n in (1, 2, 3)),
        "INSERT INTO p SELECT g, 0 FROM generate_series(-3, 3) g WHERE g <> 0",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.source.sql("ALTER TABLE p ADD x int DEFAULT 7", "UPDATE p SET n = 1, x = id WHERE id > 0")
    assert "in two parts" not in replicat.sync().stderr
    replicat.assert_equal("p")


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ("mood RENAME VALUE 'sad' TO 'blue'", "'blue', '(3,4)'"),
        ("pair ADD ATTRIBUTE c int", "'sad', '(3,4,5)'"),
    ],
    ids=["label", "attribute"],
)
def test_a_types_change_that_is_undone_after_a_crash_is_made_again(replicat_between, change, row):
    replicat = replicat_between(None, "2024.2")
    replicat.source.sql(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, b int)",
        "CREATE TABLE t (id int PRIMARY KEY, m mood, p pair); INSERT INTO t VALUES (1, 'sad', '(1,2)')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    replicat.source.sql(f"ALTER TYPE {change}")
    catch_up_dying_around_each_ddl(replicat)
    replicat.source.sql(f"INSERT INTO t VALUES (2, {row})")
    replicat.sync()
    replicat.assert_equal("t")
