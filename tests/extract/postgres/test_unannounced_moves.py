"""Rows stay out after DDL that moves their table without a word in the stream."""

import pytest


def sent(extract):
    return str([change.after for change in extract.records("insert", "load")])


@pytest.mark.parametrize(
    ("move", "keeps_earlier_rows"),
    [
        ("ALTER SCHEMA app RENAME TO vault", False),
        ("CREATE SCHEMA vault; ALTER TABLE app.o SET SCHEMA vault", True),
    ],
)
def test_a_backlog_in_an_excluded_schema(postgres, pg_extract, move, keeps_earlier_rows):
    postgres.sql(
        "CREATE TABLE k (id int PRIMARY KEY); CREATE SCHEMA app; CREATE TABLE app.k (id int PRIMARY KEY)"
    )
    postgres.sql("CREATE TABLE app.o (id int PRIMARY KEY, card text)")
    pg_extract.register("TABLE *.*;\nSCHEMAEXCLUDE vault").catch_up()
    postgres.sql("INSERT INTO app.o VALUES (1, 'earlier')", move, "INSERT INTO vault.o VALUES (2, 'secret')")
    pg_extract.catch_up()
    assert "secret" not in sent(pg_extract)
    assert ("earlier" in sent(pg_extract)) == keeps_earlier_rows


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
