"""What a release has stored, every later one must open whole."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.support.extract import run_command
from tests.support.sources import in_order
from yb_extract import __version__
from yb_extract.replicat.kafka.position import Saved
from yb_extract.service.folder import StateFolder
from yb_extract.service.requests import Reload
from yb_extract.trail import TrailReader

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def home(release, tmp_path):
    return shutil.copytree(release / "home", tmp_path / "home")


def test_this_version_has_been_recorded():
    assert __version__ in [folder.name for folder in RELEASES]


def test_its_trail_and_state_read_the_same(release, home):
    stored = [json.loads(line) for line in (release / "records.jsonl").read_text("utf-8").splitlines()]
    dump = run_command("trail", "dump", "EXT1", "--format", "json", "--home", home).stdout
    # Later versions may add fields.
    for then, now in zip(stored, map(json.loads, dump.splitlines()), strict=True):
        assert {name: now[name] for name in then} == then
    run_command("trail", "verify", "EXT1", "--home", home)

    shown = json.loads(run_command("info", "EXT1", "--json", "--home", home).stdout)
    assert sorted((t["table"], t["state"]) for t in shown["tables"]) == [
        ("accounts", "live"),
        ("items", "live"),
        ("log", "live"),
    ]
    assert list(StateFolder(home / "dirchk" / "EXT1").requests.pending().values()) == [
        Reload((("public", "log"),))
    ]
    first_commit = next(number for number, record in enumerate(stored) if record["op"] == "commit")
    resumed = next(iter(TrailReader(home / "dirdat" / "ext1", name="audit")))
    assert str(resumed.position) == stored[first_commit + 1]["pos"]


def test_its_kafka_position_reads_the_same(release):
    stored = (release / "kafka-position.json").read_bytes()
    now = json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=Saved)))
    assert now | json.loads(stored) == now


def test_its_replicat_goes_on_in_the_middle_of_two_loads(release, home, postgres):
    postgres.sql((release / "target.sql").read_text("utf-8"))
    assert postgres.value("SELECT to_regclass('by_name')") is None

    run_command("start", "REP1", "--until-caught-up", "--home", home, env={"TARGET": postgres.url})

    for table, rows in json.loads((release / "rows.json").read_text("utf-8")).items():
        assert postgres.rows(table, columns=", ".join(rows[0])) == in_order(rows)
    assert postgres.value("SELECT to_regclass('by_name')") == "by_name"
