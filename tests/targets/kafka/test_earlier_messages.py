"""What becomes of a topic's earlier messages when its table changes, or is loaded again."""

import pytest

from tests.targets.kafka.consumer import table_by_key, table_from
from tests.targets.kafka.test_whole_rows import load_as_asked

pytestmark = pytest.mark.xdist_group("kafka")


@pytest.mark.parametrize(("was", "now"), [("timestamp(3)", "timestamp(6)"), ("time(0)", "time")])
def test_times_come_in_one_unit_after_their_precision_has_grown(postgres, pg_extract, replicat, was, now):
    row = "INSERT INTO t VALUES ({}, '2020-01-01 01:02:03')"
    postgres.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {was})", row.format(1))
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    replicat.configure().catch_up()
    postgres.sql(f"ALTER TABLE t ALTER v TYPE {now}", row.format(2))
    pg_extract.catch_up()
    load_as_asked(pg_extract, replicat)
    rows = [m.value["after"] for m in replicat.read("t") if m.value and m.value["after"]]
    times = {row["id"]: row["v"] for row in rows}
    assert times[1] == times[2]


@pytest.mark.parametrize("ignored_by", ["Extract", "Replicat"])
def test_kept_rows_outlast_a_load_until_the_key_changes(postgres, pg_extract, replicat, ignored_by):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v int NOT NULL); INSERT INTO t VALUES (1, 7), (2, 8)")
    ignoring = {ignored_by: "IGNOREDELETES\n"}
    pg_extract.register(f"INITIALLOAD\n{ignoring.get('Extract', '')}TABLE public.t;").catch_up()
    replicat.configure(maps=f"{ignoring.get('Replicat', '')}MAP public.t, TARGET public.t;").catch_up()
    postgres.sql("DELETE FROM t WHERE id = 2", "ALTER TABLE t ADD z int DEFAULT 1")
    pg_extract.catch_up()
    load_as_asked(pg_extract, replicat)
    assert [(row["id"], row.get("z")) for row in table_from(replicat.read("t"))] == [("1", "1"), ("2", None)]
    assert len(table_by_key(replicat.read("t"))) == 2

    postgres.sql("ALTER TABLE t RENAME id TO n")
    pg_extract.catch_up()
    load_as_asked(pg_extract, replicat)
    assert table_from(replicat.read("t")) == [{"n": "1", "v": "7", "z": "1"}]


@pytest.mark.parametrize("change", ["decimals", "expression"])
def test_a_key_with_other_values_doubles_no_kept_row(postgres, pg_extract, replicat, change):
    postgres.sql("CREATE TABLE t (id numeric(8) PRIMARY KEY); INSERT INTO t VALUES (1)")
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    computed = ", COLMAP (id = id + 100)" * (change == "expression")
    maps = f"IGNOREDELETES\nMAP public.t, TARGET public.t{computed};"
    replicat.configure(maps=maps).catch_up()
    postgres.sql("ALTER TABLE t ALTER id TYPE numeric(10, 2)" if change == "decimals" else "SELECT")
    pg_extract.catch_up()
    replicat.configure(maps=maps.replace("100", "200")).catch_up(expect=(0, 3))
    pg_extract.catch_up()
    replicat.catch_up()
    assert table_from(replicat.read("t")) == [{"id": "201" if computed else "1.00"}]


def test_another_constant_in_the_key_doubles_no_kept_row(postgres, pg_extract, replicat):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    maps = "IGNOREDELETES\nMAP public.t, TARGET public.t, COLMAP (id = id, site = '{}'), KEYCOLS (site, id);"
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    replicat.configure(maps=maps.format("eu")).catch_up()
    load_as_asked(pg_extract, replicat.configure(maps=maps.format("emea")))
    assert table_from(replicat.read("t")) == [{"id": "1", "site": "emea"}]


def test_an_excluded_table_that_cannot_be_captured_holds_nothing_up(postgres, pg_extract, replicat):
    postgres.sql("CREATE TABLE k (id int PRIMARY KEY); CREATE TABLE t (id int)")
    pg_extract.register("INITIALLOAD\nTABLE public.k;")
    pg_extract.configure("INITIALLOAD\nTABLE public.k;\nTABLE public.t;").catch_up(expect=3)
    replicat.configure(maps="MAPEXCLUDE public.t;\nMAP public.*, TARGET public.*;").catch_up()
    postgres.sql("ALTER TABLE t ADD PRIMARY KEY (id); INSERT INTO k VALUES (1)")
    pg_extract.catch_up()
    replicat.catch_up()
    assert table_by_key(replicat.read("k")) == [{"id": "1"}]
