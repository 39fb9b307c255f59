"""A topic gets no row that was written after its table's schema took an excluded name."""

import pytest

pytestmark = pytest.mark.xdist_group("kafka")


@pytest.mark.parametrize("lines", ["", "PARTIALROWS"])
def test_a_backlog_in_a_renamed_schema(postgres, pg_extract, replicat, lines):
    postgres.sql("CREATE SCHEMA app CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE k (id int PRIMARY KEY)")
    pg_extract.register("TABLE *.*;")
    postgres.sql("INSERT INTO app.t VALUES (0)")
    pg_extract.catch_up()
    replicat.configure(lines, maps="MAPEXCLUDE vault.*;\nMAP *.*, TARGET public.*;").catch_up()
    postgres.sql("INSERT INTO app.t VALUES (1)", "ALTER SCHEMA app RENAME TO vault")
    postgres.sql("INSERT INTO vault.t SELECT generate_series(2, 200000)", "INSERT INTO k VALUES (1)")
    pg_extract.catch_up()
    replicat.catch_up()
    assert (replicat.ids("t"), replicat.ids("k")) == ([0], [1])
