"""What a release has stored, every later one must open whole."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.releases.documents import DOCUMENTS
from tests.releases.record import KEYS
from tests.releases.stored_names import stored_names
from tests.support.extract import run_command
from tests.support.sources import in_order
from yb_extract import __version__
from yb_extract.daemon.state_folder import Reload, StateFolder
from yb_extract.trail import GapCause, TrailReader
from yb_extract.trail import format as fmt
from yb_extract.trail.file import TrailFile
from yb_extract.trail.location import TrailLocation

SETS = {"freed_names", "newly_hidden"}
"""The stored lists whose order means nothing."""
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


def test_each_name_that_it_stored_is_still_read_with_the_same_default(release):
    """An unknown name is ignored, so a renamed field would read back as its default, with no error."""
    then, now = json.loads((release / "names.json").read_text()), stored_names(DOCUMENTS)
    assert {name: now.get(name) for name in then} == then
    added = [name for name in now.keys() - then.keys() if name.rpartition(".")[0] in holders(then)]
    assert [name for name in added if now[name] == "required"] == []


def holders(names):
    return {name.rpartition(".")[0] for name in names}


def documents_of(release):
    """Each JSON document in the release's trail, target tables, Kafka position and queued requests."""
    location = TrailLocation(release / "home" / "dirdat" / "ext1")
    yield "checkpoint", location.checkpoint.read_bytes().split()[0]
    for sequence in location.sequences():
        with TrailFile(location, sequence) as file:
            yield "file header", file.read(0, file.first_offset)[fmt.FILE_PREFIX.size : -fmt.CHECKSUM.size]
            for block in filter(None, (block for block, _ in file.walk(file.first_offset))):
                if block.flags & fmt.SNAPSHOT:
                    yield "trail state", file.content(block)
                else:
                    records = fmt.split_records(file.content(block))
                    yield from (("state update", record[1:]) for record in records if record[0] == fmt.STATE)
    dump = (release / "target.sql").read_text("utf-8")
    for state in re.findall(r"INSERT INTO yb_extract.replicat_tables VALUES .*?, '({.*?})'[,)]", dump):
        yield "target table", state.replace("''", "'")
    yield "kafka position", (release / "kafka-position.json").read_bytes()
    for request in release.glob("home/dirchk/*/requests/*.json"):
        yield "operator request", request.read_bytes()


def cut_to(then, now):
    """`now` without the fields that a later release has added."""
    if isinstance(then, dict):
        is_same_set = {name for name in SETS & then.keys() if sorted(then[name]) == sorted(now[name])}
        return {
            name: value if name in is_same_set else cut_to(value, now[name]) for name, value in then.items()
        }
    if isinstance(then, list):
        return [cut_to(*pair) for pair in zip(then, now, strict=True)]
    return now


def test_each_document_that_it_stored_is_written_back_the_same(release):
    kinds = set()
    for kind, stored in documents_of(release):
        again = msgspec.json.encode(msgspec.json.decode(stored, type=DOCUMENTS[kind]))
        assert cut_to(json.loads(stored), json.loads(again)) == json.loads(stored)
        kinds.add(kind)
    assert len(kinds) == 7


@pytest.mark.parametrize(
    ("state", "reason", "cause"),
    [
        ("not captured", "it was dropped", GapCause.DROPPED),
        ("not captured", "it was dropped, or is no longer captured", GapCause.GONE),
        ("not captured", "it was renamed to public.b", GapCause.RENAMED),
        ("not captured", "another table took its name", GapCause.REPLACED),
        ("not captured", "it is no longer among the tables to capture", GapCause.NOT_SELECTED),
        ("not captured", "it is unlogged", GapCause.INELIGIBLE),
        ("stale", "it was renamed from public.a", GapCause.MISSED_CHANGES),
    ],
)
def test_a_gap_that_0_1_0_stored_as_a_sentence_has_its_cause(state, reason, cause):
    stored = {kind: json.loads(document) for kind, document in documents_of(RELEASES[0])}
    table, gap = next(iter(stored["trail state"]["tables"].values())), {"state": state, "reason": reason}
    update = json.dumps({"type": "table", "op": "gap", "table": table | gap, "micros": 0})
    assert fmt.decode_state_update(update).table.cause is cause
    copy = json.dumps(stored["target table"] | gap)
    assert msgspec.json.decode(copy, type=DOCUMENTS["target table"]).cause is cause


def test_its_replicat_goes_on_in_the_middle_of_two_loads(release, home, postgres):
    postgres.sql((release / "target.sql").read_text("utf-8"))
    assert postgres.value("SELECT to_regclass('by_name')") is None

    run_command("start", "REP1", "--until-caught-up", "--home", home, env={"TARGET": postgres.url})

    for table, rows in json.loads((release / "rows.json").read_text("utf-8")).items():
        assert postgres.rows(table, columns=", ".join(rows[0])) == in_order(rows)
    assert postgres.value("SELECT to_regclass('by_name')") == "by_name"


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_its_twin_and_derived_copies_go_on_from_an_encrypted_trail(release, tmp_path, postgres):
    home = shutil.copytree(release / "features" / "home", tmp_path / "home")
    postgres.sql((release / "features" / "target.sql").read_text("utf-8"))
    expected = json.loads((release / "features" / "rows.json").read_text("utf-8"))
    assert all(postgres.rows(table) != in_order(rows) for table, rows in expected.items())

    run_command("start", "REP1", "--until-caught-up", "--home", home, env={"TARGET": postgres.url, **KEYS})

    for table, rows in expected.items():
        assert postgres.rows(table) == in_order(rows)
