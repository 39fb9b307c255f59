"""Rows stay out after DDL that moves their table without a word in the stream."""

import pytest


def sent(extract):
    return str([change.after for change in extract.records("insert", "load")])


RENAME = "ALTER SCHEMA app RENAME TO vault"


@pytest.mark.parametrize(
    ("move", "then"),
    [
        (RENAME, "SELECT"),
        (RENAME, "DROP TABLE vault.o"),
        (RENAME, "CREATE SCHEMA app"),
        ("CREATE SCHEMA vault; ALTER TABLE app.o SET SCHEMA vault", "SELECT"),
    ],
)
def test_a_backlog_in_an_excluded_schema(postgres, pg_extract, move, then):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE SCHEMA app")
    postgres.sql("CREATE TABLE app.o (id int PRIMARY KEY, card text)")
    pg_extract.register("TABLE *.*;\nSCHEMAEXCLUDE vault").catch_up()
    postgres.sql("INSERT INTO app.o VALUES (1, 'earlier')", move, "INSERT INTO vault.o VALUES (2, 'secret')")
    postgres.sql(then)
    pg_extract.catch_up()
    assert "secret" not in sent(pg_extract)
    assert ("earlier" in sent(pg_extract)) == (move != RENAME), "the stream shows when a table moves"


def test_a_table_that_is_captured_whole_may_be_rebuilt_beside_a_filtered_one(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, name text); CREATE TABLE tags (LIKE o INCLUDING ALL)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLE public.o, WHERE (id > 5);").catch_up()
    postgres.sql("CREATE TABLE n (LIKE tags INCLUDING ALL); INSERT INTO n VALUES (1, 'wanted')")
    postgres.sql("DROP TABLE tags; ALTER TABLE n RENAME TO tags")
    pg_extract.catch_up()
    assert "wanted" in sent(pg_extract)


def test_a_short_lived_partition_of_a_filtered_table_waits(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (region text, day int, PRIMARY KEY (region, day)) PARTITION BY LIST (day)")
    postgres.sql("CREATE TABLE o1 PARTITION OF o FOR VALUES IN (1)")
    lines = "INITIALLOAD\nTABLE public.*;\nTABLE public.o, WHERE (region = 'EU');"
    pg_extract.register(lines).catch_up()
    postgres.sql(
        "CREATE TABLE o2 PARTITION OF o FOR VALUES IN (2)",
        "INSERT INTO o VALUES ('secret', 2), ('EU', 2)",
        "ALTER TABLE o DETACH PARTITION o2",
    )
    assert "a copy of public.o, which is filtered" in pg_extract.catch_up().output
    pg_extract.configure(f"{lines}\nTABLE public.o2, WHERE (region = 'EU');").catch_up()
    assert "EU" in sent(pg_extract)
    assert "secret" not in sent(pg_extract)
