"""A table that only may have been under a column list loses nothing that its copy has."""

import pytest

from tests.support.replicat import LOADED

TABLES = (
    "CREATE TABLE totals (karma int PRIMARY KEY); CREATE TABLE scores (id int PRIMARY KEY, karma int)",
    "CREATE TABLE contact (id int PRIMARY KEY, email text)",
    "CREATE TABLE lead (PRIMARY KEY (id)) INHERITS (contact)",
    "CREATE TABLE tree (id int PRIMARY KEY, email text, day int) PARTITION BY RANGE (id)",
    "CREATE TABLE users (id int PRIMARY KEY, email text, karma int); INSERT INTO users VALUES (1, 'a')",
    "CREATE TABLE twin (LIKE tree INCLUDING ALL); INSERT INTO twin VALUES (1, 'a')",
)
LISTS = "TABLE public.contact, COLSEXCEPT (email);\nTABLE public.tree, MASK (email = NULL);"
BOTH = [(1, "a"), (2, "b")]


def start(replicat, table, ddl, lines=""):
    replicat.source.sql(*TABLES)
    replicat.extract.register(f"{LOADED}\n{LISTS}\n{lines}")
    replicat.configure().sync()
    replicat.source.sql(f"INSERT INTO {table} VALUES (2, 'b')", ddl)


def emails(replicat, table):
    return replicat.target.sql(f"SELECT id, email FROM {table} ORDER BY id")


@pytest.mark.parametrize(
    ("table", "ddl", "lines"),
    [
        ("users", "GRANT SELECT (id, email) ON users TO PUBLIC", ""),
        ("users", "ALTER TABLE users ALTER karma SET DEFAULT 1", "TABLEEXCLUDE public.totals;"),
        (
            "users",
            "ALTER TABLE users ALTER id SET DEFAULT 0, ALTER karma SET DEFAULT 1",
            "TABLEEXCLUDE public.scores;",
        ),
        ("users", "DROP TABLE users", ""),
        ("twin", "DROP TABLE twin", "TABLE public.twin;"),
    ],
)
def test_ordinary_work_is_not_suspected(pg_replicat, table, ddl, lines):
    start(pg_replicat, table, ddl, lines)
    pg_replicat.extract.catch_up(expect=(0, 3))
    pg_replicat.catch_up(expect=(0, 3))
    assert emails(pg_replicat, table) == BOTH


@pytest.mark.parametrize(("table", "columns"), [("users", "id email"), ("twin", "id email day")])
def test_a_suspected_table_waits_until_it_is_added(pg_replicat, table, columns):
    changes = ", ".join(f"ALTER {column} SET STATISTICS 50" for column in columns.split())
    start(pg_replicat, table, f"ALTER TABLE {table} {changes}")
    assert f"table add EXT1 public.{table}" in pg_replicat.extract.catch_up(expect=3).output
    pg_replicat.catch_up(expect=3)
    assert emails(pg_replicat, table) == BOTH[:1]
    pg_replicat.extract.run("table add", f"public.{table}")
    pg_replicat.sync()
    assert emails(pg_replicat, table) == BOTH


def test_a_suspected_table_that_is_dropped_gets_a_gap(pg_replicat):
    start(pg_replicat, "twin", "DROP TABLE twin")
    assert "may have been written under a restricted name" in pg_replicat.sync().output
    assert emails(pg_replicat, "twin") == BOTH[:1]
