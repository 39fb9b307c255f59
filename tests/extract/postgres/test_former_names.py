"""The name that a column had before it got a listed one is hidden, until another column takes it."""

import pytest

TABLE = "CREATE TABLE o (id int PRIMARY KEY, card text)"
TREE = f"{TABLE} PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF o DEFAULT"
RENAME = "ALTER TABLE o RENAME card TO card_old"
ALL = "INITIALLOAD\nTABLE public.*;"
OPTIONS = ["MASK (card_old = NULL)", "COLSEXCEPT (card_old)"]


def migrate(postgres, extract, option, tables=TABLE, into="o", before="SELECT"):
    postgres.sql(tables)
    extract.register(ALL).catch_up()
    postgres.sql(f"INSERT INTO {into} VALUES (1, 'secret')", before)
    postgres.sql(f"{RENAME}; ALTER TABLE o ADD card text; UPDATE o SET card = 'wanted'")
    extract.configure(f"{ALL}\nTABLE public.o*, {option};").catch_up()


def cards(extract, table):
    assert "secret" not in str([change.after for change in extract.records("insert", "update", "load")])
    return sorted(row.get("card") or "" for row in extract.copies()["public", table].rows())


@pytest.mark.parametrize("option", OPTIONS)
def test_the_new_column_is_captured_until_the_listed_one_takes_its_name_back(postgres, pg_extract, option):
    migrate(postgres, pg_extract, option)
    assert cards(pg_extract, "o") == ["wanted"]
    postgres.sql("ALTER TABLE o RENAME TO o2; INSERT INTO o2 VALUES (2, 'secret', 'also')")
    pg_extract.catch_up()
    assert cards(pg_extract, "o2") == ["also", "wanted"]
    postgres.sql("ALTER TABLE o2 DROP card; ALTER TABLE o2 RENAME card_old TO card; UPDATE o2 SET id = -id")
    pg_extract.catch_up()
    assert cards(pg_extract, "o2") == ["", ""]


@pytest.mark.parametrize(
    ("tables", "then"),
    [
        (TREE, "ALTER TABLE o DETACH PARTITION part"),
        (f"{TABLE}; CREATE TABLE part (PRIMARY KEY (id)) INHERITS (o)", "SELECT"),
        (TREE, "ALTER TABLE o DROP card_old; ALTER TABLE o ADD card_old text"),
    ],
)
def test_it_stays_captured_in_a_partition_or_a_child(postgres, pg_extract, tables, then):
    migrate(postgres, pg_extract, OPTIONS[1], tables, "part")
    postgres.sql(then, "INSERT INTO part (id, card_old, card) VALUES (2, 'secret', 'also')")
    pg_extract.catch_up()
    assert cards(pg_extract, "part") == ["also", "wanted"]


BACKUP = "CREATE TABLE {0} (LIKE o INCLUDING ALL); INSERT INTO {0} TABLE o".format


@pytest.mark.parametrize("option", OPTIONS)
def test_a_backup_that_takes_the_tables_place_does_not_show_it(postgres, pg_extract, option):
    migrate(postgres, pg_extract, option, before=f"CREATE SCHEMA attic; {BACKUP('attic.o')}")
    postgres.sql("DROP TABLE o; ALTER TABLE attic.o SET SCHEMA public")
    pg_extract.catch_up()
    assert cards(pg_extract, "o") == [""]


@pytest.mark.parametrize("option", OPTIONS)
def test_a_copy_from_just_before_the_rename_does_not_show_it(postgres, pg_extract, option):
    migrate(postgres, pg_extract, option, before=BACKUP("backup"))
    assert cards(pg_extract, "backup") == [""]
