"""A column that a MAP overwrites, or a table that it excludes, reaches no topic, whatever DDL comes."""

import pytest

from tests.targets.kafka.consumer import table_by_key

pytestmark = pytest.mark.xdist_group("kafka")

HIDING = "MAP public.o*, TARGET public.*, COLMAP (USEDEFAULTS, card = 'x');"
TABLE = "CREATE TABLE o (id int PRIMARY KEY, card text)"
PARTITIONED = f"{TABLE} PARTITION BY LIST (id); CREATE TABLE o1 PARTITION OF o FOR VALUES IN (1, 3)"
ROW = "INSERT INTO o VALUES ({}, 'secret')"
RENAME = "ALTER TABLE o RENAME card TO pan"
PARTITION = "CREATE TABLE o2 PARTITION OF o DEFAULT"


def follow(postgres, extract, replicat, maps, *steps, expect=0):
    """Deliver each step by itself, with the loads that it brings, and return the last run's output."""
    postgres.sql(steps[0])
    extract.register("INITIALLOAD\nTABLE public.*;")
    replicat.configure(maps=maps)
    for step in ("SELECT", *steps[1:]):
        postgres.sql(step)
        extract.catch_up()
        replicat.catch_up(expect=(0, 3))
    extract.catch_up()
    return replicat.catch_up(expect=expect).output


def sent(replicat):
    topics = replicat.broker.topics(f"{replicat.prefix}.")
    return str([message.value for topic in topics for message in replicat.broker.read(topic)])


@pytest.mark.parametrize(
    "steps",
    [
        [RENAME, "DROP TABLE o1", PARTITION],
        [f"{RENAME}; DROP TABLE o1; {PARTITION}"],
        [RENAME, "CREATE TABLE o2 (LIKE o INCLUDING ALL)", "ALTER TABLE o ATTACH PARTITION o2 DEFAULT"],
    ],
    ids=["after the last was dropped", "all at once", "attached"],
)
def test_in_a_later_partition(postgres, pg_extract, replicat, steps):
    follow(postgres, pg_extract, replicat, HIDING, f"{PARTITIONED}; {ROW.format(1)}", *steps, ROW.format(2))
    assert [set(row.values()) for row in table_by_key(replicat.read("o2"))] == [{"2", "x"}]
    assert "secret" not in sent(replicat)


def test_in_a_table_that_is_filled_before_it_is_attached(postgres, pg_extract, replicat):
    filled = "CREATE TABLE o2 (LIKE o INCLUDING ALL); INSERT INTO o2 VALUES (2, 'secret')"
    steps = PARTITIONED, RENAME, filled, "ALTER TABLE o ATTACH PARTITION o2 DEFAULT"
    follow(postgres, pg_extract, replicat, HIDING, *steps)
    assert [set(row.values()) for row in table_by_key(replicat.read("o2"))] == [{"2", "x"}]
    assert "secret" not in sent(replicat)


def test_another_table_keeps_its_column_of_the_new_name(postgres, pg_extract, replicat):
    other = "CREATE TABLE o2 (id int PRIMARY KEY, pan text); INSERT INTO o2 VALUES (2, 'iron')"
    follow(postgres, pg_extract, replicat, HIDING, TABLE, RENAME, other)
    assert table_by_key(replicat.read("o2")) == [{"id": "2", "pan": "iron", "card": "x"}]


@pytest.mark.parametrize("has_delivered", [True, False])
def test_in_a_backlog_when_the_map_has_the_new_name(postgres, pg_extract, replicat, has_delivered):
    postgres.sql(TABLE, ROW.format(1))
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    if has_delivered:
        replicat.configure(maps=HIDING).catch_up()
    postgres.sql(ROW.format(2), RENAME)
    pg_extract.catch_up()
    replicat.configure(maps=HIDING.replace("card", "pan")).catch_up(expect=(0, 3))
    pg_extract.catch_up()
    replicat.catch_up()
    assert table_by_key(replicat.read("o")) == [{"id": "1", "pan": "x"}, {"id": "2", "pan": "x"}]
    assert "secret" not in sent(replicat)


def test_under_a_new_table_name(postgres, pg_extract, replicat):
    first, both = f"{TABLE}; {ROW.format(1)}", f"{RENAME}; ALTER TABLE o RENAME TO o9"
    follow(postgres, pg_extract, replicat, HIDING, first, both)
    assert [set(row.values()) for row in table_by_key(replicat.read("o9"))] == [{"1", "x"}]


@pytest.mark.parametrize("how", ["ADD card text; ALTER TABLE o DROP tmp", "RENAME tmp TO card"])
def test_when_the_column_came_after_the_map(postgres, pg_extract, replicat, how):
    steps = "CREATE TABLE o (id int PRIMARY KEY, tmp text)", f"ALTER TABLE o {how}", RENAME, ROW.format(1)
    follow(postgres, pg_extract, replicat, HIDING, *steps)
    assert [set(row.values()) for row in table_by_key(replicat.read("o"))] == [{"1", "x"}]


def test_a_rebuild_in_another_order_is_held(postgres, pg_extract, replicat):
    rebuild = (
        "CREATE TABLE n (id int PRIMARY KEY, card text, pan text); INSERT INTO n SELECT id, card, pan FROM o;"
        " DROP TABLE o; ALTER TABLE n RENAME TO o"
    )
    steps = f"{TABLE}; {ROW.format(1)}", f"{RENAME}; ALTER TABLE o ADD card text", rebuild
    assert "two columns the name card" in follow(postgres, pg_extract, replicat, HIDING, *steps, expect=3)
    assert "secret" not in sent(replicat)


def test_all_partitions_are_filtered_by_one_column_after_its_name_is_reused(postgres, pg_extract, replicat):
    reuse = f"{RENAME}; ALTER TABLE o ADD card text"
    rows = "INSERT INTO o VALUES (1, 'a', 'b'), (2, 'a', 'b'), (3, 'b', 'a'), (4, 'b', 'a')"
    maps = "MAP public.o*, TARGET public.*, WHERE (card = 'a');"
    follow(postgres, pg_extract, replicat, maps, PARTITIONED, reuse, PARTITION, rows)
    assert [row["id"] for name in ("o1", "o2") for row in table_by_key(replicat.read(name))] == ["1", "2"]


def test_the_exclusion_of_a_parent_must_match_its_partitions(postgres, pg_extract, replicat):
    maps = "MAPEXCLUDE public.{};\nMAP public.*, TARGET public.*;"
    tables = f"{PARTITIONED}; {ROW.format(1)}; CREATE TABLE k (id int PRIMARY KEY); INSERT INTO k VALUES (1)"
    stop = follow(postgres, pg_extract, replicat, maps.format("o"), tables, expect=3)
    assert "public.o1 would escape the MAPEXCLUDE of public.o" in stop
    replicat.configure(maps=maps.format("o*")).catch_up()
    assert table_by_key(replicat.read("k")) == [{"id": "1"}]
    assert "secret" not in sent(replicat)


def test_so_must_an_exclusion_that_is_added_later(postgres, pg_extract, replicat):
    follow(postgres, pg_extract, replicat, "MAP public.*, TARGET public.*;", PARTITIONED)
    postgres.sql(ROW.format(1))
    pg_extract.catch_up()
    replicat.configure(maps="MAPEXCLUDE public.o;\nMAP public.*, TARGET public.*;")
    assert "public.o1 would escape the MAPEXCLUDE of public.o" in replicat.catch_up(expect=3).output
    assert "secret" not in sent(replicat)


@pytest.mark.parametrize("answer", ["MAPEXCLUDE public.o9;", "MAP public.o9, TARGET public.o9;"])
def test_an_excluded_table_waits_when_it_is_renamed(postgres, pg_extract, replicat, answer):
    maps = "MAPEXCLUDE public.o;\nMAP public.*, TARGET public.*;"
    steps = f"{TABLE}; {ROW.format(1)}; CREATE TABLE k (id int PRIMARY KEY)", "ALTER TABLE o RENAME TO o9"
    postgres.sql(steps[0])
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    replicat.configure(maps=maps).catch_up()
    postgres.sql(steps[1], "INSERT INTO o9 VALUES (2, 'secret')")
    pg_extract.catch_up()
    assert "public.o9 would escape the MAPEXCLUDE of public.o" in replicat.catch_up(expect=3).output
    assert "secret" not in sent(replicat)
    replicat.configure(maps=f"{maps}\n{answer}").catch_up(expect=(0, 3))
    pg_extract.catch_up()
    replicat.catch_up()
    assert ("secret" in sent(replicat)) == answer.startswith("MAP ")


def test_in_a_partition_that_was_dropped_before_the_rename(postgres, pg_extract, replicat):
    postgres.sql(PARTITIONED, PARTITION, ROW.format(1), ROW.format(2))
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    for step in ("DROP TABLE o1", RENAME):
        postgres.sql(step)
        pg_extract.catch_up()
    replicat.configure(maps=HIDING.replace("card", "pan")).catch_up(expect=(0, 3))
    assert [message.value["after"] for message in replicat.read("o1")][-1] == {"id": 1, "pan": "x"}
    assert "secret" not in sent(replicat)


ADD = "ALTER TABLE o ADD card text"
BARE = "CREATE TABLE o (id int PRIMARY KEY)"


@pytest.mark.parametrize(
    ("assignment", "before", "after"),
    [
        ("pan = 'x'", [BARE, ADD, ROW.format(1), RENAME], "SELECT"),
        ("pan = 'x'", [TABLE, ROW.format(1), RENAME, "ALTER TABLE o RENAME pan TO num"], "SELECT"),
        (
            "pan = 'x'",
            [TABLE, ROW.format(1), RENAME, f"DROP TABLE o; {TABLE.replace('card', 'pan')}"],
            "SELECT",
        ),
        ("card = @STRCAT ('user', id)", [BARE, ADD, ROW.format(1)], RENAME),
    ],
    ids=["added and renamed", "renamed twice", "rebuilt", "computed"],
)
def test_in_the_past_of_a_new_replicat(postgres, pg_extract, replicat, assignment, before, after):
    postgres.sql(before[0])
    pg_extract.register("INITIALLOAD\nTABLE public.*;")
    for step in before[1:]:
        postgres.sql(step)
        pg_extract.catch_up()
    replicat.configure(maps=HIDING.replace("card = 'x'", assignment)).catch_up(expect=(0, 3))
    postgres.sql(after, ROW.format(2))
    for expect in ((0, 3), 0):
        pg_extract.catch_up()
        replicat.catch_up(expect=expect)
    assert table_by_key(replicat.read("o"))[-1]["id"] == "2"
    assert "secret" not in sent(replicat)


def test_the_rename_of_an_excluded_parent_waits(postgres, pg_extract, replicat):
    maps = "MAPEXCLUDE public.o*;\nMAP public.*, TARGET public.*;"
    steps = "ALTER TABLE o RENAME TO z; CREATE TABLE z2 PARTITION OF z DEFAULT"
    postgres.sql(PARTITIONED, "CREATE TABLE k (id int PRIMARY KEY)")
    pg_extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    replicat.configure(maps=maps).catch_up()
    postgres.sql(steps, "INSERT INTO z VALUES (2, 'secret')")
    pg_extract.catch_up()
    assert "public.z would escape the MAPEXCLUDE of public.o" in replicat.catch_up(expect=3).output
    replicat.configure(maps=f"MAPEXCLUDE public.z*;\n{maps}").catch_up()
    assert "secret" not in sent(replicat)


def test_in_a_backlog_when_the_map_has_the_table_s_new_name(postgres, pg_extract, replicat):
    maps = HIDING.replace("o*", "{}") + "\nMAP public.*, TARGET public.*;"
    follow(postgres, pg_extract, replicat, maps.format("o"), TABLE)
    postgres.sql(ROW.format(1))
    pg_extract.catch_up()
    postgres.sql("ALTER TABLE o RENAME TO z")
    pg_extract.catch_up()
    stop = replicat.configure(maps=maps.format("z")).catch_up(expect=3).output
    assert "public.o would escape the MAP of public.z" in stop
    assert "secret" not in sent(replicat)
