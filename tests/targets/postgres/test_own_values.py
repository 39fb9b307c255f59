"""Values that the DBA keeps on the target outlast the source's migrations."""

import re

import pytest

from tests.support.replicat import LOADED


@pytest.fixture
def copied(pg_replicat):
    pg_replicat.source.sql("CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'a')")
    pg_replicat.extract.register(LOADED)
    pg_replicat.configure("ALLOW DROPCOLUMN").sync()
    return pg_replicat


@pytest.mark.parametrize(
    "migration",
    [
        "ADD n serial, DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)",
        "ADD n int DEFAULT 1, DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n, id), ALTER a TYPE text USING 'b'",
    ],
)
def test_a_load_under_a_new_key_is_held(copied, migration):
    copied.target.sql("ALTER TABLE t ADD own int; UPDATE t SET own = 42")
    copied.source.sql(f"ALTER TABLE t {migration}")
    assert "has values in own that the Replicat did not write" in copied.sync(expect=3).output
    assert copied.target.sql("SELECT id, own FROM t") == [(1, 42)]
    copied.configure("ALLOW REPLACEROWS").sync()
    assert copied.target.sql("SELECT id, n FROM t") == [(1, 1)]


def test_a_column_is_kept_while_another_table_holds_whole_rows(copied):
    copied.target.sql("CREATE TABLE mine AS SELECT ARRAY[t] AS saved FROM t")
    copied.source.sql("ALTER TABLE t DROP a")
    assert "column saved of table" in copied.sync(expect=(0, 3)).output
    assert copied.target.value("SELECT saved[1]::text FROM mine") == "(1,a)"
    copied.target.sql("DROP TABLE mine")
    copied.sync()
    assert copied.columns("t") == "id integer"


@pytest.mark.parametrize("release", [None, "2025.2"])
def test_rows_without_a_key_keep_them_if_a_new_type_leaves_the_rows_equal(replicat_between, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    source.sql(
        "CREATE TABLE t (id int, a text NOT NULL); ALTER TABLE t REPLICA IDENTITY FULL",
        "INSERT INTO t VALUES (1, '7'), (2, 'many')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("ALTER TABLE t ADD own int", "UPDATE t SET own = id * 10")
    source.sql("ALTER TABLE t ALTER a TYPE int USING replace(a, 'many', '99')::int")
    replicat.sync()
    assert target.sql("SELECT id, a, own FROM t ORDER BY id") == [(1, 7, 10), (2, 99, None)]


@pytest.mark.parametrize("release", [None, "2025.2"])
def test_a_row_whose_value_is_refused_is_not_taken_for_one_with_null(replicat_between, release):
    replicat = replicat_between(None, release)
    source, target = replicat.source, replicat.target
    source.sql(
        "CREATE TABLE t (id int, a text); ALTER TABLE t REPLICA IDENTITY FULL",
        "INSERT INTO t VALUES (1, 'many'), (1, NULL), (2, NULL), (2, 'many'), (3, '7')",
    )
    replicat.extract.register(LOADED)
    replicat.sync()
    target.sql("ALTER TABLE t ADD own text", "UPDATE t SET own = id || coalesce(a, 'none')")
    source.sql("ALTER TABLE t ALTER a TYPE int USING replace(a, 'many', '99')::int")
    output = replicat.sync().output
    assert target.sql("SELECT id, a, own FROM t ORDER BY id, a") == [
        (1, 99, None),
        (1, None, "1none"),
        (2, 99, None),
        (2, None, "2none"),
        (3, 7, "37"),
    ]
    [saved] = re.findall(r"rows removed, because a cannot take its new type: 2; they are in ([\w.]+)", output)
    assert target.sql(f"SELECT * FROM {saved} ORDER BY id") == [(1, "many", "1many"), (2, "many", "2many")]


def test_refused_rows_are_removed_from_every_partition(pg_replicat):
    source, target = pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE t (id int, a text) PARTITION BY LIST (id); ALTER TABLE t REPLICA IDENTITY FULL")
    for n in (1, 2):
        source.sql(
            f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n}); ALTER TABLE t{n} REPLICA IDENTITY FULL",
            f"INSERT INTO t VALUES ({n}, 'many'), ({n}, NULL)",
        )
    pg_replicat.extract.register(LOADED)
    pg_replicat.sync()
    target.sql("ALTER TABLE t ADD own text", "UPDATE t SET own = coalesce(a, 'none')")
    source.sql("ALTER TABLE t ALTER a TYPE int USING replace(a, 'many', '99')::int")
    output = pg_replicat.sync().output
    assert target.sql("SELECT a, own FROM t ORDER BY id, a") == [(99, None), (None, "none")] * 2
    assert sum(map(int, re.findall(r"a cannot take its new type: (\d+)", output))) == 2
