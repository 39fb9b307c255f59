"""A delivered table that comes under a Replicat's MAPEXCLUDE or hiding MAP without a word in the stream."""

import pytest

from tests.support.replicat import LOADED

TABLES = (
    "CREATE SCHEMA app; CREATE SCHEMA logs; CREATE TABLE marks (id int PRIMARY KEY)",
    "CREATE TABLE app.t (id int PRIMARY KEY, card text)",
    "CREATE TABLE logs.o (id int PRIMARY KEY, card text, day int) PARTITION BY RANGE (id)",
    "CREATE TABLE o1 PARTITION OF logs.o DEFAULT",
)
EXCLUDING = "MAPEXCLUDE vault.*;"
HIDING = "MAP vault.*, TARGET hidden.*, COLMAP (USEDEFAULTS, card = 'x');"
REST = "\nMAP *.*, TARGET *.*;"
RENAME = "ALTER SCHEMA app RENAME TO vault"
MOVES = {
    "schema": (RENAME, "app.t", "vault.t"),
    "parent": ("CREATE SCHEMA vault; ALTER TABLE logs.o SET SCHEMA vault", "o1", "o1"),
    "attach": (
        "CREATE SCHEMA vault; CREATE TABLE vault.p (LIKE app.t) PARTITION BY RANGE (id);"
        "ALTER TABLE vault.p ATTACH PARTITION app.t DEFAULT",
        "app.t",
        "app.t",
    ),
}


def everything(replicat):
    query = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid > 16383"
    return str([replicat.target.sql(f"TABLE {name}") for [name] in replicat.target.sql(query)])


def start(replicat, statement, lines=""):
    replicat.source.sql(*TABLES)
    replicat.extract.register(f"{lines}\n{LOADED}")
    replicat.configure(maps=statement + REST).sync()


@pytest.mark.parametrize("statement", [EXCLUDING, HIDING])
@pytest.mark.parametrize("move", ["schema", "parent"])
@pytest.mark.parametrize("is_dropped", [False, True])
def test_in_a_backlog(pg_replicat, statement, move, is_dropped):
    (ddl, before, after), source = MOVES[move], pg_replicat.source
    start(pg_replicat, statement)
    source.sql(
        f"INSERT INTO {before} VALUES (1, 'earlier')", ddl, f"INSERT INTO {after} VALUES (2, 'secret')"
    )
    source.sql(f"DROP TABLE {after}" if is_dropped else "SELECT")
    for _ in range(2):
        pg_replicat.sync(expect=(0, 3))
    assert "secret" not in everything(pg_replicat)


@pytest.mark.parametrize("move", MOVES)
def test_while_both_run(pg_replicat, move):
    (ddl, before, after), replicat, source = MOVES[move], pg_replicat, pg_replicat.source
    start(replicat, HIDING, "HEARTBEATINTERVAL 1H")
    replicat.extract.start()
    replicat.start()
    source.sql(f"INSERT INTO {before} VALUES (1, 'earlier')")
    replicat.wait_until(lambda: "earlier" in everything(replicat))
    source.sql(ddl, f"INSERT INTO {after} VALUES (2, 'secret')", "INSERT INTO marks VALUES (1)")
    replicat.wait_until(lambda: replicat.is_equal("marks"))
    assert "secret" not in everything(replicat)


def test_a_running_extract_learns_of_a_new_replicat(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(*TABLES)
    replicat.extract.register(f"HEARTBEATINTERVAL 1H\n{LOADED}").catch_up()
    replicat.extract.start()
    replicat.configure(maps=EXCLUDING + REST).catch_up()
    source.sql("INSERT INTO app.t VALUES (1, 'earlier')")
    replicat.catch_up()
    source.sql(RENAME, "INSERT INTO vault.t VALUES (2, 'secret')")
    replicat.catch_up(expect=(0, 3))
    assert replicat.target.sql("TABLE app.t") == [(1, "earlier")]


def test_a_new_statement_waits_for_a_rename_that_the_running_extract_has_not_read(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(*TABLES, "INSERT INTO app.t VALUES (1, 'secret')")
    replicat.extract.register(f"HEARTBEATINTERVAL 1H\n{LOADED}").catch_up()
    replicat.extract.start()
    replicat.configure(maps=EXCLUDING + REST)
    source.sql("INSERT INTO marks VALUES (1)")
    replicat.extract.wait_for_records(1, "insert")
    source.sql(RENAME)
    assert "app.t would escape the MAPEXCLUDE of vault.t" in replicat.catch_up(expect=3).output
    assert "secret" not in everything(replicat)


def test_a_schema_that_gets_its_name_back_is_loaded_again(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    start(replicat, EXCLUDING)
    source.sql("INSERT INTO app.t VALUES (1, 'a')", RENAME, "INSERT INTO vault.t VALUES (2, 'b')")
    assert "may be those of vault.t already" in replicat.sync(expect=(0, 3)).output
    source.sql("ALTER SCHEMA vault RENAME TO app")
    replicat.configure(maps=f"{EXCLUDING}\nMAP app.t, TARGET app.t;{REST}").sync(expect=(0, 3))
    replicat.sync()
    replicat.assert_equal("t", schema="app")


def test_a_move_that_no_statement_concerns_costs_nothing(pg_replicat):
    start(pg_replicat, EXCLUDING)
    loads = len(pg_replicat.extract.records("load_begin"))
    pg_replicat.source.sql("INSERT INTO app.t VALUES (1, 'a')", "ALTER SCHEMA app RENAME TO shop")
    pg_replicat.source.sql("INSERT INTO shop.t VALUES (2, 'b')")
    pg_replicat.sync()
    pg_replicat.assert_equal("t", schema="shop")
    assert len(pg_replicat.extract.records("load_begin")) == loads


INHERIT = (
    "CREATE SCHEMA vault; CREATE TABLE vault.p (LIKE app.t INCLUDING ALL); ALTER TABLE app.t INHERIT vault.p"
)
SECRET = "INSERT INTO app.t VALUES (2, 'secret')"


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(
    ("move", "then"),
    [
        (INHERIT, "ALTER TABLE app.t NO INHERIT vault.p"),
        (INHERIT, "DROP TABLE app.t"),
        (MOVES["attach"][0], "ALTER TABLE vault.p DETACH PARTITION app.t"),
    ],
)
def test_a_table_that_has_left_an_excluded_parent_again_is_a_stop(pg_replicat, move, then, is_running):
    replicat, source = pg_replicat, pg_replicat.source
    start(replicat, EXCLUDING, "HEARTBEATINTERVAL 1H")
    if is_running:
        replicat.extract.start()
        replicat.catch_up()
    source.sql(f"{move}; {SECRET}; {then}")
    assert "app.t would escape" in (replicat.catch_up if is_running else replicat.sync)(expect=3).output
    assert "secret" not in everything(replicat)


def test_a_former_parent_counts_with_the_columns_that_it_had(pg_replicat):
    parent, _, inherit = INHERIT.rpartition(";")
    pg_replicat.source.sql(*TABLES, parent)
    pg_replicat.extract.register(LOADED)
    pg_replicat.configure(maps=EXCLUDING + REST).sync()
    pg_replicat.source.sql(
        inherit, SECRET, "ALTER TABLE app.t NO INHERIT vault.p; ALTER TABLE vault.p ADD n int"
    )
    assert "app.t would escape" in pg_replicat.sync(expect=3).output
    assert "secret" not in everything(pg_replicat)


def test_a_new_replicat_stops_before_the_rows_of_a_table_that_begins_to_inherit(pg_replicat):
    pg_replicat.source.sql(*TABLES)
    pg_replicat.extract.register(LOADED).catch_up()
    pg_replicat.source.sql(INHERIT, SECRET)
    assert "app.t would escape" in pg_replicat.configure(maps=EXCLUDING + REST).sync(expect=3).output
    assert "secret" not in everything(pg_replicat)
