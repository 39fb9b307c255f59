"""The delivery loop with a row store that crashes, or is lost, damaged or out of step, without a server."""

import asyncio
import shutil
import time
from contextlib import suppress

import pytest

from tests.rowstore.model import ModelSource
from tests.support import commit_crashes
from yb_extract.config.home import Home
from yb_extract.errors import TransientError
from yb_extract.model.row_batch import as_records
from yb_extract.replicat.delivery import Delivery
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.target import CommitPolicy, ProcessMemory
from yb_extract.trail import Change
from yb_extract.trail.reader_checkpoints import read_reader_checkpoint
from yb_extract.trail.reader_requests import read_requests
from yb_extract.trail.retention import KeepRules, purge


class Crash(Exception):
    pass


def crash():
    raise Crash


class ListTarget:
    """The least that keeps the target's contract: a list of records, which commits with its position."""

    commit_policy = CommitPolicy(15, isolates_transactions=True)

    def __init__(self, commits):
        self.commits, self.memory, self._open = commits, ProcessMemory(), []

    async def open(self):
        return self.commits[-1][0] if self.commits else None

    async def deliver(self, items):
        self._open += as_records(items)

    async def commit(self, stored):
        self.commits.append((stored, self._open))
        self._open = []

    async def idle(self):
        pass

    def missing_loads(self):
        return set()

    def derivations(self):
        return {}

    def describe(self, status):
        pass


class WholeRowGroup(ReplicatGroup):
    uses_row_store = True

    def needs_whole_rows(self, name, partition_of=()):
        return True


class Site:
    def __init__(self, folder, seed=0, **options):
        for name in ("params", "dirdat"):
            (folder / name).mkdir(parents=True)
        lines = "REPLICAT REP1\nTARGETDB kafka://127.0.0.1:1\nEXTTRAIL ./dirdat/ea\nMAP *.*, TARGET *.*;\n"
        (folder / "params" / "REP1.prm").write_text(lines)
        self.source = ModelSource(folder / "dirdat" / "ea", seed, 6000, **options)
        self.group, self.commits = WholeRowGroup.load(Home(folder), "REP1"), []
        self.store = self.group.folder.row_store

    def deliver(self):
        delivery = Delivery(self.group, ListTarget(self.commits), None)
        asyncio.run(delivery.run(asyncio.Event(), time.time_ns() // 1000))

    def purge(self):
        return purge(self.group.trail, KeepRules(), {}).free

    def records(self, *ops):
        return [record for _, records in self.commits for record in records if not ops or record.op in ops]

    def changes(self):
        return [(r.op, r.position, r.before, r.after) for r in self.records() if isinstance(r, Change)]

    def requested(self):
        return {name for request in read_requests(self.group.trail).values() for _, name in request.loads}


@pytest.mark.parametrize("seed", range(2))
def test_crashes_and_power_cuts_change_no_row(tmp_path, seed, caplog):
    calm, rough = (Site(tmp_path / name, seed, with_gaps=seed > 0) for name in ("calm", "rough"))
    for site in (calm, rough):
        site.source.write(500)
    calm.deliver()
    points = rough.source.random.sample(commit_crashes.POINTS * 2, 2 * len(commit_crashes.POINTS))
    for number, point in enumerate(points):
        with pytest.MonkeyPatch.context() as patch:
            commit_crashes.arm(patch.setattr, rough.store, point, 100 * seed + number, crash)
            with pytest.raises(Crash):
                rough.deliver()
        rough.purge()  # which must leave what the store needs to catch up
    rough.deliver()
    assert rough.changes() == calm.changes()
    assert {gap.position for gap in rough.records("gap")} >= {gap.position for gap in calm.records("gap")}
    assert seed or not rough.records("gap")
    assert rough.group.trail.sequences()[0] > 0
    assert "row store" not in caplog.text


def lose(site):
    site.store.unlink()


def garble(site):
    site.store.write_bytes(b"no database" * 1000)


def alter_rows(site):
    content = site.store.read_bytes()
    assert b".50\xc4" in content
    site.store.write_bytes(content.replace(b".50\xc4", b".51\xc4"))


def take_from_another_trail(site):
    other = Site(site.group.home.path / "other", seed=5)
    other.source.write(10)
    other.deliver()
    shutil.copy(other.store, site.store)


def restore_the_target(site):
    del site.commits[-1]


MISHAPS = [lose, garble, alter_rows, take_from_another_trail, restore_the_target]


def deliver_after(mishap, site):
    mishap(site)
    site.source.write(60)
    with suppress(TransientError):
        site.deliver()
    site.deliver()


@pytest.fixture
def sites(tmp_path):
    """Two that have delivered the same, of which the first has gone on undisturbed."""
    made = [Site(tmp_path / name, with_gaps=False) for name in ("calm", "rough")]
    for site in made:
        site.source.write(150)
        site.deliver()
    deliver_after(lambda _: None, made[0])
    return made


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_unfit_store_is_built_again_from_the_trail(sites, mishap):
    calm, rough = sites
    deliver_after(mishap, rough)
    assert rough.changes() == calm.changes()
    assert not rough.records("gap")
    assert not rough.requested()
    saved = read_reader_checkpoint(rough.group.trail, "REP1").position
    assert saved.sequence == rough.commits[-1][0].position.sequence


def damage_an_early_file(site):
    lose(site)
    first = site.group.trail.file(site.group.trail.sequences()[0])
    first.write_bytes(first.read_bytes()[:-500])


@pytest.mark.parametrize("mishap", [lose, alter_rows, damage_an_early_file])
def test_without_the_earlier_files_it_gives_gaps_and_asks_for_loads(tmp_path, mishap):
    site = Site(tmp_path, with_gaps=False)
    site.source.reloads = False
    site.source.write(150)
    site.deliver()
    assert mishap is damage_an_early_file or site.purge()
    delivered = len(site.records())
    deliver_after(mishap, site)
    later = site.records()[delivered:]
    assert sorted(record.layout.table for record in later if record.op == "gap") == ["t1", "t2"]
    assert site.requested() == {"t1", "t2"}
    assert {record.layout.table for record in later if record.op == "update"} >= {"t3"}
    assert all((r.op, r.before, r.after) in site.source.changes for r in later if isinstance(r, Change))
