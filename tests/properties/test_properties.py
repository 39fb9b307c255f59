"""A few seeds of `python -m tests.properties`, and the oracle's own ability to fail."""

import pytest

from tests.properties.catalog import SECRET
from tests.properties.runs import run
from tests.support.servers import skip_before_postgres_15

SEEDS = (502, 600, 601)

_REPLICAT = ["file", "REP1", "REPLICAT REP1", "TARGETDB ?TARGET", "EXTTRAIL ea", "MAP *.*, TARGET *.*;"]
_START = [
    ["servers", "postgres", "postgres", "*"],
    ["source", "CREATE TABLE t (id int PRIMARY KEY, tag text); INSERT INTO t VALUES (1, 'row1')"],
    ["file", "EXT1", "EXTRACT EXT1", "SOURCEDB ?SOURCE", "EXTTRAIL ea", "INITIALLOAD", "TABLE public.*;"],
    _REPLICAT,
    ["command", "register", "EXT1"],
    ["settle", "move"],
]
_TWIN = [*_REPLICAT, "DDL INCLUDE ALL", "ALLOW DROPTABLE", "ALLOW DROPCOLUMN"]
_T = ["public", "t"]
_OWN_ROW = ["own_row", _T, "own1", "INSERT INTO t VALUES (2, 'own1')"]
_LONG_SECRET = f"INSERT INTO t VALUES (2, repeat('TOP', 900) || '{SECRET[3:]}')"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_keeps_the_guarantees_and_ends_green(shared_postgres, tmp_path, seed):
    skip_before_postgres_15(shared_postgres.url, "the double cannot run on it")
    outcome = run(shared_postgres.url, tmp_path / "home", seed=seed)
    assert not outcome.failure, f"{outcome.script}{outcome.failure}"


@pytest.mark.parametrize(
    ("steps", "finding"),
    [
        ([["target", "UPDATE t SET tag = 'other'"]], "equal: --until-caught-up is green"),
        ([_OWN_ROW, ["target", "DELETE FROM t WHERE id = 2"]], "kept: the target's own row"),
        ([["own_values", _T], ["target", "UPDATE t SET mine = NULL"]], "kept: the target's own column"),
        ([["source", _LONG_SECRET]], "withheld: an excluded value is in ea00000000"),
        ([["target", f"CREATE TABLE u AS SELECT '{SECRET}'::bytea"]], 'is in the target\'s "public"."u"'),
        (
            [["own_object", _T, "index", "own2"], ["target", "DROP INDEX own2"]],
            "kept: the target's own index",
        ),
        ([_TWIN, ["target", "CREATE INDEX ON t (tag)"]], "twin: --until-caught-up is green"),
        ([["target", "ALTER TABLE t ADD CHECK (id < 2)"], ["source", "INSERT INTO t VALUES (2)"]], "red: "),
    ],
    ids=["row", "own row", "own column", "trail", "target", "own index", "structure", "stop"],
)
def test_the_oracle_notices_sabotage(shared_postgres, tmp_path, steps, finding):
    outcome = run(shared_postgres.url, tmp_path / "home", steps=[*_START, *steps, ["settle", "move"]])
    assert finding in str(outcome.failure)
    assert len(outcome.steps) > len(_START)


def test_a_twin_need_not_have_an_index_on_an_excluded_column_at_any_depth(shared_postgres, tmp_path):
    tree = (
        "CREATE TABLE t (id int PRIMARY KEY, tag text, ssn text) PARTITION BY HASH (id);"
        " CREATE TABLE middle PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0) PARTITION BY LIST (id);"
        " CREATE TABLE leaf PARTITION OF middle DEFAULT; CREATE INDEX hidden1 ON t (id) WHERE ssn <> ''"
    )
    extract = [*_START[2][:-1], "TABLE public.*, COLSEXCEPT (ssn);"]
    steps = [_START[0], ["source", tree], extract, _TWIN, *_START[4:]]
    outcome = run(shared_postgres.url, tmp_path / "home", steps=steps)
    assert not outcome.failure
    assert outcome.counts["equal dumps"] == 1
