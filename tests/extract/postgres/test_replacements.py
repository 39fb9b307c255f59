"""A table that may be a copy or a replacement of one with something left out waits, or gets its list."""

import pytest

from tests.extract.postgres.test_unannounced_moves import sent
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.recovery import find_end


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


def test_a_waiting_partition_that_has_gained_a_column_is_not_taken_for_a_new_table(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (region text, day int, PRIMARY KEY (region, day)) PARTITION BY LIST (day)")
    postgres.sql("CREATE TABLE o1 PARTITION OF o FOR VALUES IN (1)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLE public.o, WHERE (region = 'EU');").catch_up()
    postgres.sql(
        "CREATE TABLE o2 PARTITION OF o FOR VALUES IN (2); INSERT INTO o VALUES ('secret', 2)",
        "ALTER TABLE o DETACH PARTITION o2; ALTER TABLE o2 ADD archived date",
    )
    assert "a copy of public.o, which is filtered" in pg_extract.catch_up().output
    assert "secret" not in sent(pg_extract)


def test_a_new_parent_that_takes_a_captured_tables_name_is_judged_as_a_copy(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, card text DEFAULT 'secret')")
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLE public.o, COLSEXCEPT (card);").catch_up()
    postgres.sql("CREATE TABLE t (LIKE o INCLUDING ALL)")
    pg_extract.catch_up()
    postgres.sql(
        "ALTER TABLE t RENAME TO t_old",
        "CREATE TABLE t (LIKE o INCLUDING DEFAULTS, PRIMARY KEY (id)) PARTITION BY RANGE (id)",
    )
    pg_extract.catch_up()
    structure = find_end(TrailLocation(pg_extract.trail)).state.structure
    assert ("public", "t") in structure.tables
    assert not any("secret" in subject.definition for subject in structure)


@pytest.mark.parametrize("name", ["o", "n"])
def test_a_replacement_with_a_withheld_column_under_a_new_name_waits(postgres, pg_extract, name):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, total int, card text)")
    lines = "INITIALLOAD\nTABLE public.*;\nTABLE public.{}, COLSEXCEPT ({});"
    pg_extract.register(lines.format("o", "card")).catch_up()
    postgres.sql(
        "INSERT INTO o VALUES (1, 2, 'secret'); ALTER TABLE o RENAME card TO pan",
        "ALTER TABLE o RENAME TO was",
        f"CREATE TABLE {name} (LIKE was INCLUDING ALL); INSERT INTO {name} TABLE was; DROP TABLE was",
    )
    assert f"public.{name} cannot be captured" in pg_extract.catch_up(expect=(0, 3)).output
    pg_extract.configure(lines.format(name, "pan")).catch_up()
    assert pg_extract.copies()["public", name].rows() == [{"id": "1", "total": "2"}]
    assert "secret" not in sent(pg_extract)


COPY = "CREATE TABLE {1} (LIKE {0} INCLUDING ALL); INSERT INTO {1} TABLE {0}"
REBUILD = f"{COPY}; DROP TABLE {{0}}"


@pytest.mark.parametrize(
    "steps",
    [
        [f"ALTER TABLE o ADD card text; {REBUILD.format('o', 'n')}; ALTER TABLE n RENAME TO o"],
        [f"ALTER TABLE o DROP fee; {REBUILD.format('o', 'n')}"],
        [f"{COPY.format('o', 'n')}; ALTER TABLE o DROP pan"],
        [REBUILD.format("o", "n"), REBUILD.format("n", "m")],
        [REBUILD.format("o", "n"), COPY.format("n", "m")],
        [REBUILD.format("o", "n"), "CREATE TABLE m (PRIMARY KEY (id)) INHERITS (n); INSERT INTO m TABLE n"],
    ],
)
def test_a_withheld_column_that_is_renamed_and_copied_unseen(postgres, pg_extract, steps):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY)")
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, total int, fee int, card text)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLE public.o, COLSEXCEPT (card);").catch_up()
    postgres.sql("INSERT INTO o VALUES (1, 2, 3, 'secret'); ALTER TABLE o RENAME card TO pan")
    for step in steps:
        postgres.sql(step)
        assert "which pan may be" in pg_extract.catch_up(expect=(0, 3)).output
    assert "secret" not in sent(pg_extract)


def test_a_table_statement_releases_a_replacement(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, total int, card text)")
    lines = "INITIALLOAD\nTABLE public.*;\nTABLE public.o, COLSEXCEPT (card);"
    pg_extract.register(lines).catch_up()
    postgres.sql("DROP TABLE o; CREATE TABLE n (id int PRIMARY KEY, total int, fee int)")
    assert "which fee may be" in pg_extract.catch_up().output
    pg_extract.configure(f"{lines}\nTABLE public.n;").catch_up()
    pg_extract.assert_equal("n")


def test_everyday_columns_make_no_table_a_dropped_ones_replacement(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, name text, card text)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLE public.o, COLSEXCEPT (card);").catch_up()
    postgres.sql("DROP TABLE o; CREATE TABLE p (id int PRIMARY KEY, name text, price int, sku text)")
    pg_extract.catch_up()
    pg_extract.assert_equal("p")


def test_listing_one_of_several_suspects_does_not_release_the_others(postgres, pg_extract):
    postgres.sql("CREATE TABLE o (id int PRIMARY KEY, total int, card text, pin text)")
    lines = "INITIALLOAD\nTABLE public.*;\nTABLE public.{}, COLSEXCEPT ({});"
    pg_extract.register(lines.format("o", "card, pin")).catch_up()
    postgres.sql("INSERT INTO o VALUES (1, 2, 'secret', 'secret')")
    postgres.sql(
        "ALTER TABLE o RENAME card TO pan; ALTER TABLE o RENAME pin TO code", REBUILD.format("o", "n")
    )
    assert "which code or pan may be" in pg_extract.catch_up(expect=(0, 3)).output
    assert "which code may be" in pg_extract.configure(lines.format("n", "pan")).catch_up(expect=3).output
    pg_extract.configure(lines.format("n", "pan, code")).catch_up()
    assert pg_extract.copies()["public", "n"].rows() == [{"id": "1", "total": "2"}]
    assert "secret" not in sent(pg_extract)


@pytest.mark.parametrize(
    "rule", ["TABLEEXCLUDE {};", "TABLE {}, COLSEXCEPT (card);", "TABLE {}, WHERE (id > 5);"]
)
def test_a_dropped_table_that_is_restored_later_under_another_name(postgres, pg_extract, rule):
    table = "CREATE TABLE {} (id int PRIMARY KEY, total int, card text)"
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY)", table.format("o"))
    pg_extract.register(f"INITIALLOAD\nTABLE public.*;\n{rule.format('public.o')}").catch_up()
    postgres.sql("DROP TABLE o")
    pg_extract.catch_up(expect=(0, 3))
    postgres.sql(table.format("restored"), "INSERT INTO restored VALUES (1, 2, 'secret')")
    postgres.sql("CREATE TABLE other (id int PRIMARY KEY, total int); INSERT INTO other VALUES (1, 2)")
    assert "public.restored" in pg_extract.catch_up(expect=(0, 3)).output
    assert "secret" not in sent(pg_extract)
    pg_extract.assert_equal("other")


def test_each_of_two_dropped_tables_with_the_same_columns_is_remembered(postgres, pg_extract):
    table = "CREATE TABLE {} (id int PRIMARY KEY, card text, pin text)"
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY)", table.format("a"), table.format("b"))
    lines = "TABLE public.a, COLSEXCEPT (card);\nTABLE public.b, COLSEXCEPT (card, pin);"
    pg_extract.register(f"INITIALLOAD\nTABLE public.*;\n{lines}").catch_up()
    for step in (
        "DROP TABLE a",
        "DROP TABLE b",
        f"{table.format('n')}; INSERT INTO n VALUES (1, '', 'secret')",
    ):
        postgres.sql(step)
        pg_extract.catch_up(expect=(0, 3))
    assert pg_extract.copies()["public", "n"].rows() == [{"id": "1"}]


def test_a_parent_that_moves_while_a_lookalike_is_dropped_is_not_new(postgres, pg_extract):
    postgres.sql(
        "CREATE SCHEMA app; CREATE TABLE o (id int PRIMARY KEY, total int, card text)",
        "CREATE TABLE p (id int PRIMARY KEY, total int, fee int) PARTITION BY RANGE (id)",
        "CREATE TABLE p1 PARTITION OF p DEFAULT",
    )
    pg_extract.register("INITIALLOAD\nTABLE *.*;\nTABLE public.o*, COLSEXCEPT (card);").catch_up()
    postgres.sql("DROP TABLE o; ALTER TABLE p SET SCHEMA app; INSERT INTO p1 VALUES (1, 2, 3)")
    for _ in range(2):
        pg_extract.catch_up()
    pg_extract.assert_equal("p1")


def test_tables_that_swap_names_need_not_have_each_others_listed_columns(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE a (id int PRIMARY KEY, card text); CREATE TABLE b (id int PRIMARY KEY, pin text)"
    )
    pg_extract.register("INITIALLOAD\nTABLE public.*;\nTABLEEXCLUDE public.other;").catch_up()
    pg_extract.run("table remove", "public.a", "--yes")
    pg_extract.catch_up()
    postgres.sql("ALTER TABLE a RENAME TO t; ALTER TABLE b RENAME TO a; ALTER TABLE t RENAME TO b")
    pg_extract.catch_up()
    postgres.sql("INSERT INTO b VALUES (2, 'secret')")
    pg_extract.configure("INITIALLOAD\nTABLE public.b, COLSEXCEPT (card);\nTABLE public.a, COLSEXCEPT (pin);")
    pg_extract.run("table add", "public.b")
    pg_extract.catch_up()
    assert pg_extract.copies()["public", "b"].rows() == [{"id": "2"}]


def test_a_parent_that_has_lost_its_partitions_is_not_new(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE k (id int PRIMARY KEY); CREATE TABLE o (id int PRIMARY KEY, total int, card text)",
        "CREATE TABLE p (id int PRIMARY KEY, total int, fee int, card text) PARTITION BY RANGE (id)",
        "CREATE TABLE p1 PARTITION OF p DEFAULT",
    )
    pg_extract.register("INITIALLOAD\nTABLE public.*, COLSEXCEPT (card);").catch_up()
    for step in ("DROP TABLE p1", "DROP TABLE o", "CREATE TABLE p2 PARTITION OF p DEFAULT"):
        postgres.sql(step)
        pg_extract.catch_up()
    postgres.sql("INSERT INTO p VALUES (1, 2, 3, 'secret')")
    pg_extract.catch_up()
    assert pg_extract.copies()["public", "p2"].rows() == [{"id": "1", "total": "2", "fee": "3"}]


def test_a_parent_with_only_excluded_partitions_does_not_vouch_for_a_copy(postgres, pg_extract):
    postgres.sql(
        "CREATE SCHEMA vault; CREATE TABLE k (id int PRIMARY KEY)",
        "CREATE TABLE pay (id int PRIMARY KEY, card text) PARTITION BY RANGE (id)",
        "CREATE TABLE vault.part PARTITION OF pay DEFAULT; INSERT INTO pay VALUES (1, 'secret')",
    )
    pg_extract.register("INITIALLOAD\nTABLE *.*;\nTABLEEXCLUDE vault.*;").catch_up()
    postgres.sql(COPY.format("pay", "b"))
    assert "may be a copy of vault.part" in pg_extract.catch_up().output
    assert "secret" not in sent(pg_extract)
