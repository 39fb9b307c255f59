"""A database as the delivery loop's target."""

import asyncio
import logging
import time

from yb_extract.errors import YbxError
from yb_extract.replicat.database import catalog, housekeeping
from yb_extract.replicat.database.applier import Applier
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.differences import caveats
from yb_extract.replicat.database.indexes import IndexShelf
from yb_extract.replicat.database.monitor import Monitor
from yb_extract.replicat.database.server import TargetServer
from yb_extract.replicat.database.shaper import Shaper
from yb_extract.replicat.database.store import Store
from yb_extract.replicat.database.tables import Tables
from yb_extract.replicat.group import Replicat
from yb_extract.replicat.tally import Tally
from yb_extract.replicat.target import Memory, Stored
from yb_extract.service.daemon import Restart
from yb_extract.service.status import Status, TableStatus
from yb_extract.trail import Boundary, Change, Record
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name

log = logging.getLogger(__name__)

_SCRIPT_ROWS = 5000
_FEWEST_SCRIPT_ROWS = 1000
_SCRIPT_BYTES = 2 << 20
_LOOK_SECONDS = 2


class DatabaseTarget:
    def __init__(self, replicat: Replicat, tally: Tally, memory: Memory) -> None:
        self._replicat = replicat
        self._tally = tally
        self._memory = memory
        self._server: TargetServer | None = None
        self._monitor: Monitor | None = None
        self._monitoring: asyncio.Task[None] | None = None
        self._is_open = False
        self._pending: list[Change] = []
        self._pending_bytes = 0
        self._touched: set[Name] = set()
        self._flushed_at = self._looked_at = time.monotonic()
        self._caveats: dict[Name, list[YbxError]] = {}

    async def open(self) -> Stored | None:
        replicat, memory = self._replicat, self._memory
        memory.host_turns += 1
        self._server = server = await TargetServer.reach(replicat, host_turns=memory.host_turns - 1)
        self._connection = connection = server.connection
        self._monitor = Monitor(connection)
        self._monitoring = asyncio.create_task(self._monitor.run())
        self._store = store = Store(connection, replicat.name)
        await store.create()
        await store.claim(memory)
        self._applier = Applier(replicat, connection, store, self._tally, memory)
        self._shelf = IndexShelf(connection, store)
        self._shaper = Shaper(
            server, self._shelf, may_replace_rows="REPLACEROWS" in replicat.settings.allowed
        )
        self._tables = Tables(replicat, server, self._applier, self._shaper, await store.read_copies())
        self._is_open = True
        await self._tables.take_stock()
        await self._commit([])
        await self._tidy()
        self._note_caveats(set(self._tables.copies))
        return await store.read_position()

    async def deliver(self, records: list[Record]) -> None:
        destinations, touched = self._tables.destinations, self._touched
        for record in records:
            if type(record) is Change:
                name = record.layout.schema, record.layout.table
                if name not in destinations and not await self._tables.destination(name):
                    continue
                touched.add(name)
                self._pending.append(record)
                self._pending_bytes += len(record._encoded)
                if self._pending_bytes > _SCRIPT_BYTES or len(self._pending) >= _SCRIPT_ROWS:
                    await self._flush()
            elif not isinstance(record, Boundary | Change):
                await self._flush()
                await self._tables.take(record)
                name = record.layout.qualified_name
                self._tally.add(name, "truncate", record.op == "truncate" and name in destinations)
        if len(self._pending) >= _FEWEST_SCRIPT_ROWS and not self._applier.is_busy:
            await self._flush()  # an idle server need not wait for a full script
        if time.monotonic() - self._flushed_at > self._replicat.settings.timeout_seconds / 4:
            # A long run of unmapped rows must not look like a client that has frozen.
            await self._flush()
            await self._applier.begin()
            await self._connection.query("SELECT")

    async def _flush(self) -> None:
        changes, self._pending, self._pending_bytes = self._pending, [], 0
        self._flushed_at = time.monotonic()
        if changes:
            await self._applier.apply(changes, self._tables.destinations)

    async def commit(self, stored: Stored) -> None:
        await self._flush()
        await self._tables.catch_up_with_layouts()
        changed = set(self._tables.changed)
        await self._commit([self._store.write_position(stored)])
        if changed:
            self._note_caveats(changed | await self._tidy())

    async def _commit(self, statements: list[str]) -> None:
        """The tables are looked at last, when our own locks keep their indexes as they are."""
        tables, store = self._tables, self._store
        if tables.changed:
            statements.append(store.write_copies(tables.copies[name] for name in tables.changed))
        written = [
            self._shaper.tables[tables.destinations[name].table.name]
            for name in self._touched & tables.destinations.keys()
        ]
        unchanged = (catalog.count_unchanged(written), len(written)) if written else None
        if not await self._applier.commit(statements, unchanged):
            raise _table_changed()
        tables.changed.clear()
        self._touched.clear()

    async def _tidy(self) -> set[Name]:
        tables = self._tables
        copies = list(tables.copies.values())
        changed = await housekeeping.tidy(self._replicat, self._connection, self._shaper, self._shelf, copies)
        tables.changed.update(copy.source for copy in changed)
        for destination in tables.destinations.values():
            destination.table = self._shaper.tables[destination.table.name]
        if changed:
            await self._commit([])
        return {copy.source for copy in changed}

    async def rest(self) -> None:
        self._flushed_at = time.monotonic()
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        if not await self._connection.query(self._store.look_at_claim(self._memory)):
            raise self._store.displaced()
        tables = self._target_tables()
        if tables and len(await self._connection.query(catalog.count_unchanged(tables))) != len(tables):
            raise _table_changed()

    def _target_tables(self) -> list[TargetTable]:
        targets = (copy.target for copy in self._tables.copies.values() if copy.is_written and copy.target)
        return [self._shaper.tables[target] for target in targets if target in self._shaper.tables]

    def _note_caveats(self, names: set[Name]) -> None:
        for name in names:
            copy, route = self._tables.copies[name], self._replicat.routes.route(name)
            table = self._shaper.tables.get(route.target) if route else None
            is_settled = copy.is_written and not copy.is_behind
            self._caveats[name] = caveats(copy, table, route) if table and route and is_settled else []
            for caveat in self._caveats[name]:
                if caveat.message not in self._memory.reported:
                    self._memory.reported.add(caveat.message)
                    log.warning("%s", caveat)

    async def close(self) -> None:
        if self._is_open:
            await self._applier.abandon()
        if self._monitoring:
            self._monitoring.cancel()
            await asyncio.gather(self._monitoring, return_exceptions=True)
        if self._server:
            self._server.connection.close()

    def describe(self, status: Status) -> None:
        if self._server and self._monitor:
            status.target, status.node = str(self._server), self._server.connection.node
            status.waiting_for = self._monitor.waiting_for
        if self._is_open:
            status.warnings = [caveat.as_json() for found in self._caveats.values() for caveat in found]
            status.tables = [
                TableStatus(
                    *name, copy.state, copy.reason, copy.layout.number, target=display_name(*copy.target)
                )
                for name, copy in self._tables.copies.items()
                if copy.target
            ]


def _table_changed() -> Restart:
    log.info("a target table has changed, so the catalog is read again")
    return Restart()
