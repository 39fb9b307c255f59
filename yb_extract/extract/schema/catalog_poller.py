"""Reads the catalog for the relation cache: all of it on a timer, and one table when the stream asks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema import layouts
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.publication import Publisher
from yb_extract.extract.schema.relation_cache import RelationCache
from yb_extract.extract.schema.structure_poller import StructurePoller
from yb_extract.extract.stream.barrier import Barrier
from yb_extract.postgres.catalog import queries
from yb_extract.postgres.catalog.tables import Catalog, CatalogTable
from yb_extract.postgres.chunks.transactions import MvccSnapshot, is_being_altered, take_snapshot
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.pgoutput import Relation
from yb_extract.postgres.source_server import SourceServer

# A big catalog is read less often, so that polling takes a small, fixed share of one server process.
_REST_FACTOR = 30
_LONGEST_REST_SECONDS = 30
# A table that is truncated or altered without pause outdates every reading, and must not block the others.
_MOST_READINGS = 3
_VISIBILITY_WAIT_SECONDS = 2
_VISIBILITY_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class PolledCatalog:
    """One catalog reading, with the heartbeat and snapshot that locate it in the stream."""

    tables: dict[int, CatalogTable]
    after_beat: int
    """The last heartbeat that had committed when the reading began. All before it in the stream is older."""
    snapshot: MvccSnapshot | None
    type_facts: dict[str, str]


@dataclass
class CatalogPoller:
    """Polls the catalog, and applies each reading at a heartbeat that was written after it."""

    server: SourceServer
    catalog: Catalog
    recorder: Recorder
    relations: RelationCache
    publisher: Publisher
    barrier: Barrier
    eligibility: Eligibility

    def __post_init__(self) -> None:
        self._connection: Connection | None = None
        self._using_connection = asyncio.Lock()
        self.polling = asyncio.Lock()
        """Held during a poll. While it is held elsewhere, no table joins and the publication stays as is."""
        self._applied: dict[int, CatalogTable] | None = None
        self._read_seconds = 0.0
        self._structure = StructurePoller(self.eligibility)
        self.reading = PolledCatalog({}, 0, None, {})
        self.has_caught_up = asyncio.Event()
        """Set once the trail reflects this session's first reading."""

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def run(self, interval_seconds: float, note_catalog_reading: Callable[[int], None]) -> None:
        while True:
            started_micros = time.time_ns() // 1000
            await self.poll()
            self.barrier.defer(partial(note_catalog_reading, started_micros))
            self.has_caught_up.set()
            rest_seconds = (self._read_seconds + self._structure.digest_seconds) * _REST_FACTOR
            await asyncio.sleep(max(interval_seconds, min(rest_seconds, _LONGEST_REST_SECONDS)))

    async def poll(self, *, is_requested: bool = False) -> None:
        """Read the catalog and the structure, and update the publication. On return, the trail has them.

        `is_requested` says that a reader waits for it, which shortens the pause after a failed reading.
        """
        async with self.polling:
            for _ in range(_MOST_READINGS):
                if self.relations.readings.begin_reading():
                    self._applied = None
                began_micros, tables = self.recorder.micros, await self.read()
                end_reading = partial(
                    self.relations.readings.end_reading, began_micros, self.reading.snapshot
                )
                is_ours = self.recorder.registration.owns_publication  # a DBA's is left alone
                async with self.connected() as connection:
                    has_changed = is_ours and await self.publisher.alter(connection, [*tables.values()])
                if has_changed:
                    tables = await self.read()
                self._judge_structure()
                async with self.connected() as connection:
                    has_structure = await self._structure.read(connection, is_requested=is_requested)
                if has_structure and self.eligibility.exclusions.is_used:
                    tables = await self.read()  # what is left out must be known for the structure's names
                if tables is self._applied:
                    if has_structure:
                        await self.barrier.after_heartbeat(self._record_structure)
                    self.barrier.defer(end_reading)
                    return
                reading = self.reading
                moved = await self._find_moved(reading.tables)
                apply = partial(self._apply, reading, moved, end_reading, has_structure=has_structure)
                if await self.barrier.after_heartbeat(apply):
                    return

    def _judge_structure(self) -> None:
        self._structure.judge(self.catalog.listing, self.reading.tables, self.recorder.state.choices)

    def withdraw_structure(self) -> None:
        """Take out of the trail's structure what the last `read` shows to be excluded."""
        self._judge_structure()
        self._structure.withdraw(self.recorder)

    def _record_structure(self) -> None:
        self._judge_structure()
        self._structure.record(self.recorder)

    def _apply(
        self, reading: PolledCatalog, moved: set[int], end_reading: Callable[[], None], *, has_structure: bool
    ) -> bool:
        if has_structure:  # it comes before the layouts, so it cannot leave this check to them
            known, tracker = self.recorder.state.tables, self.eligibility.tracker
            for id in reading.tables.keys() & known.keys():
                if tracker.note_unseen_parents(known[id], reading.tables[id]):
                    self.recorder.set_choices(tracker.stored(self.recorder.state.choices))
            self._record_structure()
        if is_complete := self.relations.readings.apply_reading(reading.tables, reading.type_facts, moved):
            end_reading()
        self._applied = reading.tables if is_complete else None
        return is_complete

    async def _find_moved(self, tables: dict[int, CatalogTable]) -> set[int]:
        """Return the tables that look rewritten in the catalog, but have an old row that proves otherwise.

        VACUUM FULL, CLUSTER and SET TABLESPACE keep each row's transaction id. Any other rewrite, such as SET
        UNLOGGED, gives every row its own. VACUUM FULL also erases a new column's value for old rows.
        """
        moved, xid = set(), self.recorder.registration.read_xid
        for known in list(self.recorder.state.tables.values()):
            entry = tables.get(known.relation_id)
            if not (xid and entry and entry.last_attnum == known.last_attnum):
                continue
            if layouts.may_be_rewritten(known.fingerprint, entry):
                async with self.connected() as connection:
                    with suppress(ServerError):  # it is locked or gone, or we may not read it
                        if await connection.query(queries.has_older_row(entry.name, entry.relation_id, xid)):
                            moved.add(entry.relation_id)
        return moved

    async def read(self) -> dict[int, CatalogTable]:
        """Read the catalog, without applying it."""
        async with self.connected() as connection:
            started, after_beat = time.monotonic(), self.barrier.heartbeat.committed_beat
            snapshot = await self._snapshot(connection)
            tables = await self.catalog.read(connection, also=self.recorder.state.tables)
            self._read_seconds = time.monotonic() - started
            self.reading = PolledCatalog(tables, after_beat, snapshot, self.catalog.type_facts)
        return tables

    async def reconcile(self, relation: Relation, xid: int) -> None:
        """Update a table's layout for a Relation message of transaction `xid`. The stream waits meanwhile."""
        entry, is_trusted = await self._look_up(relation.relation_id, xid)
        may_have_moved = not self._has_newer_reading(xid) and self.relations.may_have_had_parent(
            relation.relation_id, entry
        )
        if may_have_moved or self.relations.is_name_taken(relation):
            async with self.connected() as connection:
                await self.catalog.read(connection, also=self.recorder.state.tables)
        self.relations.reconcile(relation, entry, xid, is_trusted=is_trusted)

    def _has_newer_reading(self, xid: int) -> bool:
        reading = self.reading
        is_newer = self.barrier.heartbeat.arrived_beat < reading.after_beat
        return is_newer and (reading.snapshot is None or reading.snapshot.sees(xid))

    async def _look_up(self, relation_id: int, xid: int) -> tuple[CatalogTable | None, bool]:
        """Return a table from the catalog, and whether that is certainly no older than transaction `xid`."""
        if self._has_newer_reading(xid):
            return self.reading.tables.get(relation_id), True
        deadline = time.monotonic() + _VISIBILITY_WAIT_SECONDS
        async with self.connected() as connection:
            while True:
                snapshot = await self._snapshot(connection)
                is_visible = snapshot is None or snapshot.sees(xid)
                is_trusted = is_visible or not await is_being_altered(connection, relation_id)
                if is_trusted or time.monotonic() > deadline:
                    return await self.catalog.read_one(connection, relation_id), is_trusted
                await asyncio.sleep(_VISIBILITY_POLL_SECONDS)

    async def _snapshot(self, connection: Connection) -> MvccSnapshot | None:
        return await take_snapshot(connection) if self.server.dialect.has_transaction_ids else None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Connection]:
        """Lend the catalog connection. It is not the heartbeat's, so a slow catalog does not show as lag."""
        async with self._using_connection:
            self._connection = self._connection or await self.server.connect("catalog")
            yield self._connection
