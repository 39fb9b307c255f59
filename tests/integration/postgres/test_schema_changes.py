"""DDL while the Extract is stopped, so that the catalog is ahead of the stream."""

import pytest

INSERT = "INSERT INTO t (id) SELECT max(id) + 1 FROM t"
SETTLED = {
    "a default that changes later": [
        "ALTER TABLE t ADD tier int DEFAULT 5",
        "ALTER TABLE t ALTER tier SET DEFAULT 9",
        INSERT,
    ],
    "an array default": ["ALTER TABLE t ADD tags text[] DEFAULT '{a,\"b c\"}'", INSERT],
    "two renames": ["ALTER TABLE t RENAME a TO b", INSERT, "ALTER TABLE t RENAME b TO c"],
    "swapped names": [
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME n TO a; ALTER TABLE t RENAME x TO n",
        INSERT,
    ],
    "a drop and then an add": ["ALTER TABLE t DROP a", INSERT, "ALTER TABLE t ADD a text", INSERT],
    "a drop and an add with no rows": ["ALTER TABLE t DROP a, ADD a text"],
    "a longer varchar": ["ALTER TABLE t ALTER a TYPE varchar(20)", INSERT],
    "a new key": ["ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n, id)", "UPDATE t SET n = 7"],
    "a new enum label": ["ALTER TYPE mood ADD VALUE 'glad'", "UPDATE t SET m = 'glad'"],
    "a truncate": ["TRUNCATE t", "INSERT INTO t (id) VALUES (5)"],
}
IN_DOUBT = {
    "a drop and an add": [
        "ALTER TABLE t DROP m, ADD b text",
        "INSERT INTO t (id, b) VALUES (2, 'x')",
        "ALTER TABLE t RENAME b TO c",
    ],
    "a column made again": ["ALTER TABLE t DROP m, ADD m mood", "INSERT INTO t (id, m) VALUES (2, 'ok')"],
    "a volatile default": ["ALTER TABLE t ADD token float8 DEFAULT random()", INSERT],
    "a rewrite in place": ["ALTER TABLE t ALTER n TYPE int USING n + 1"],
    "a truncate and a rewrite": [
        "TRUNCATE t; INSERT INTO t VALUES (1); ALTER TABLE t ALTER n TYPE int USING 8"
    ],
    "a type change": ["ALTER TABLE t ALTER n TYPE numeric(6, 2)", INSERT],
    "a renamed enum label": ["ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'"],
    "leaving the publication for a moment": [
        "ALTER PUBLICATION ybx_ext1_tables DROP TABLE t",
        INSERT,
        "ALTER PUBLICATION ybx_ext1_tables ADD TABLE t",
    ],
    "a table made again": ["DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (8)"],
    "a table swapped in": [
        "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (8)",
        "ALTER TABLE t RENAME TO retired; ALTER TABLE u RENAME TO t",
        "INSERT INTO retired (id) VALUES (9)",
    ],
}


@pytest.fixture
def extract(postgres, pg_extract):
    postgres.sql(
        "CREATE TYPE mood AS ENUM ('ok')",
        "CREATE TABLE t (id int PRIMARY KEY, a varchar(10), n int DEFAULT 0, m mood)",
    )
    return pg_extract.register()


def alter_behind_the_stream(extract, statements):
    extract.source.sql("INSERT INTO t VALUES (1, 'keep', 1, 'ok')")
    extract.catch_up()
    extract.source.sql(*statements)
    extract.catch_up()


@pytest.mark.parametrize("case", SETTLED)
def test_what_the_column_numbers_settle_needs_no_load(extract, case):
    alter_behind_the_stream(extract, SETTLED[case])
    assert extract.records("gap", "load_begin") == []
    extract.assert_equal("t")


@pytest.mark.parametrize("case", IN_DOUBT)
def test_what_cannot_be_known_is_a_gap_and_a_load(extract, case):
    alter_behind_the_stream(extract, IN_DOUBT[case])
    assert extract.records("gap", table="t")
    extract.assert_equal("t")


@pytest.mark.parametrize("line", ["NOAUTORELOAD", "AUTORELOAD MEGABYTES 0"])
def test_a_table_over_the_limit_stays_stale_until_it_is_reloaded(extract, line):
    extract.configure(f"{line}\nTABLE public.t;")
    alter_behind_the_stream(extract, IN_DOUBT["a rewrite in place"])
    assert [table["state"] for table in extract.info()["tables"]] == ["stale"]
    assert extract.records("load_begin") == []

    extract.run("reload", "public.t")
    extract.catch_up()
    extract.assert_equal("t")
