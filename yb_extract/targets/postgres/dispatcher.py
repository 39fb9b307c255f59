"""Passes the trail's items on: rows to the applier in scripts, and events to whatever follows them."""

import time
from collections import Counter
from dataclasses import replace

from yb_extract.daemon.supervisor import Restart
from yb_extract.model.derived import source_of
from yb_extract.model.names import Name
from yb_extract.model.records import StructureEvent
from yb_extract.model.refusals import Refusal
from yb_extract.model.row_batch import RowBatch, TrailItem, halves
from yb_extract.replicat.batching import is_between_transactions
from yb_extract.targets.postgres.apply.destination import Destination
from yb_extract.targets.postgres.events import TableEvents
from yb_extract.targets.postgres.loop_guard import LoopGuard
from yb_extract.targets.postgres.structure.follower import StructureFollower
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.transaction import DdlMustComeFirst, TargetTransaction
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.state import TableState

_SCRIPT_ROWS = 5000
_FEWEST_SCRIPT_ROWS = 1000
_SCRIPT_BYTES = 2 << 20
_FEWEST_ROWS_TO_COPY = 200
"""A plain load uses COPY, which costs each table a round trip. Smaller loads share one script instead."""
_LOOK_AHEAD_ITEMS = 1000


class Dispatcher:
    """Takes one session's items in the trail's order, and gathers their rows into scripts."""

    def __init__(
        self,
        transaction: TargetTransaction,
        tables: TargetTables,
        events: TableEvents,
        follower: StructureFollower,
        loop_guard: LoopGuard | None,
    ) -> None:
        self._transaction, self._applier = transaction, transaction.applier
        self._tables, self._events, self._follower = tables, events, follower
        self._loop_guard = loop_guard
        self._pending: list[RowBatch] = []
        self._pending_rows = self._pending_bytes = 0
        self._ended_loads: dict[Name, Destination] = {}
        """The destinations of pending rows whose load has ended since."""
        self._held: list[TrailItem] = []
        """Table events and load rows that wait for more of their kind, so that tables can share work."""
        self._held_bytes = 0
        self.is_reading_ahead = False
        """Whether the source transaction was rolled back, and is now only read to find its early layouts."""
        self.flushed_at = time.monotonic()

    async def take(self, items: list[TrailItem]) -> None:
        """Add items to the open transaction. Some may wait here until `send_all`."""
        if TableEvent in map(type, items):
            items = list(map(self._follower.translated, items))
        if items and self._may_hold(items):
            self._held += items
            self._held_bytes += sum(sum(map(len, item.rows)) for item in items if type(item) is RowBatch)
            if len(self._held) < _LOOK_AHEAD_ITEMS and self._held_bytes < _SCRIPT_BYTES:
                return
            items = []
        await self._apply_held()
        if not self.is_reading_ahead:
            items = await self.apply(items)
        if self.is_reading_ahead:
            await self._read_ahead(items)
            return
        if self._pending_rows >= _FEWEST_SCRIPT_ROWS and not self._applier.is_busy:
            await self.flush()  # an idle server need not wait for a full script
        if time.monotonic() - self.flushed_at > self._transaction.replicat.settings.timeout_seconds / 4:
            # A long run of unmapped rows must not look like a client that has frozen.
            await self.flush()
            await self._applier.begin()
            await self._transaction.connection.query("SELECT")

    async def send_all(self) -> None:
        """Send all the items that wait here."""
        await self._apply_held()
        await self.flush()

    def _may_hold(self, items: list[TrailItem]) -> bool:
        if self.is_reading_ahead or self._transaction.is_inside_source_transaction:
            return False
        if type(items[-1]) is StructureEvent:  # it may rename the types of the layouts after it
            return False
        return is_between_transactions(items) and (bool(self._held) or TableEvent in map(type, items))

    async def _apply_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held:
            self._refuse_loops(held)  # before any of their tables is created
            await self.flush()
            await self.apply(held, shares_work=True)
            await self.flush()

    async def flush(self) -> None:
        """Send the pending rows."""
        batches, rows, size, ended = self._pending, self._pending_rows, self._pending_bytes, self._ended_loads
        self._pending, self._pending_rows, self._pending_bytes, self._ended_loads = [], 0, 0, {}
        self.flushed_at = time.monotonic()
        if batches:
            names = {batch.table for batch in batches}
            destinations = {name: ended.get(name) or self._tables.destinations[name] for name in names}
            for name in _small_loads(batches) if len(names) > 1 else ():
                # Only this script does without COPY, since the load may go on with many rows.
                destinations[name] = replace(destinations[name], takes_plain_loads=False)
            await self._send(batches, destinations, rows, size)

    async def _send(
        self, batches: list[RowBatch], destinations: dict[Name, Destination], rows: int, size: int
    ) -> None:
        """Send the rows in one script, or in several where one batch has made them far too many."""
        if (rows >= 2 * _SCRIPT_ROWS or size >= 2 * _SCRIPT_BYTES) and (parts := halves(batches)):
            for half in parts:
                await self._send(half, destinations, rows // 2, size // 2)
        else:
            await self._applier.apply(batches, destinations)

    async def apply(self, items: list[TrailItem], *, shares_work: bool = False) -> list[TrailItem]:
        """Apply the items. If the transaction had to be rolled back, return those that are left.

        `shares_work` says that no item belongs to a source transaction. Then loads that begin near each other
        share catalog queries, DDL and scripts.
        """
        transaction, destinations, copies = self._transaction, self._tables.destinations, self._tables.copies
        touched, index, prepared_until = transaction.touched, 0, 0
        done: TrailItem | None = None
        try:
            for index, item in enumerate(items):
                if shares_work and index >= prepared_until and self._events.needs_its_table(item):
                    transaction.reach(done)
                    prepared_until = await self._events.prepare_loads(items, index)
                if type(item) is RowBatch:
                    name, rows = item.table, item.rows
                    if item.op == "load" and copies[name].state != TableState.LOADING:
                        continue  # an optional load, or one whose start the copy has missed
                    is_derived = not name[0]  # the quick test; see `derived_name`
                    if is_derived and _was_taken(item, copies[name].taken_until):
                        continue
                    if item.refusal:
                        await self._leave_out(item, item.refusal)
                        done = done if is_derived else item
                        continue
                    if name not in touched or name not in destinations:
                        if not (copies[name].is_written or copies[name].stages_before_load):
                            continue
                        transaction.reach(done)
                        if not await self._prepare_for_rows(item, shares_work=shares_work):
                            continue
                    self._pending.append(item)
                    self._pending_rows += len(rows)
                    self._pending_bytes += len(rows[0]) if len(rows) == 1 else sum(map(len, rows))
                    if self._pending_bytes > _SCRIPT_BYTES or self._pending_rows >= _SCRIPT_ROWS:
                        await self.flush()
                    if is_derived:
                        transaction.derived_rows[name] = item
                        continue
                elif type(item) is TableEvent:
                    transaction.reach(done)
                    await self._take(item, shares_work=shares_work)
                    if item.layout.derivation or self._events.is_inside_rename:
                        continue
                    if item.op == "gap" and _is_out_of_place(items, index):
                        continue
                elif type(item) is StructureEvent:
                    transaction.reach(done)
                    await self._follower.take(item)
                else:
                    transaction.is_inside_source_transaction = item.op == "begin"
                done = item
        except DdlMustComeFirst:
            await self._applier.roll_back()
            self.is_reading_ahead = True
            return items[index:]
        transaction.reach(done)
        return []

    async def _leave_out(self, batch: RowBatch, refusal: Refusal) -> None:
        if self._tables.copies[batch.table].misses(refusal):
            await self._applier.wait()
            self._applier.leave_out(batch, refusal)
            await self._applier.write_refused()
            if source_of(batch.table) != batch.table:
                self._transaction.derived_rows[batch.table] = batch

    async def _prepare_for_rows(self, first: RowBatch, *, shares_work: bool) -> bool:
        """Prepare the table's destination. Return False if its rows are not to be written."""
        name = first.table
        self._transaction.is_inside_source_transaction |= first.op != "load"
        if name not in self._tables.destinations:
            self._transaction.early.take_row(name)
            if not (shares_work and name in self._tables.fresh_loads):
                await self.flush()
            copy, destination = self._tables.copies[name], await self._tables.destination(name)
            if not destination and copy.stages_before_load:
                await self._tables.begin_staging(copy, first.position)
                destination = await self._tables.destination(name)
            if not destination:
                return False
        self._transaction.note_rows(name)
        return True

    def _refuse_loops(self, items: list[TrailItem]) -> None:
        for item in items:
            if self._loop_guard and type(item) is TableEvent and item.state != TableState.NOT_CAPTURED:
                self._loop_guard.admit((item.layout.qualified_name, *item.partition_of))

    async def _take(self, event: TableEvent, *, shares_work: bool) -> None:
        self._refuse_loops([event])
        name = event.layout.qualified_name
        if not (shares_work and self._events.is_independent(event)):
            await self.flush()
        elif event.op == "load_end" and name in self._tables.destinations:
            self._ended_loads[name] = self._tables.destinations[name]
        await self._events.take(event)
        if event.op == "truncate" and self._tables.copy_of(event).is_written:
            self._transaction.memory.counts.add(event.layout.qualified_name, "truncate")

    async def _read_ahead(self, items: list[TrailItem]) -> None:
        """Read to the transaction's end and store its early layouts. The next session runs their DDL."""
        early, store = self._transaction.early, self._transaction.store
        for item in items:
            if type(item) is RowBatch:
                early.take_row(item.table)
            elif type(item) is TableEvent:
                if not (copy := self._tables.copy_of(item)).has_taken(item):
                    early.take_event(item, copy)
            elif item.op == "commit":
                copies = self._tables.after_early_layouts(await store.read_copies())
                await self._applier.commit([store.write_copies(copies)], None)
                raise Restart("a source transaction needs DDL before its first row")


def _small_loads(batches: list[RowBatch]) -> set[Name]:
    """Return the tables that have only load rows in these batches, and too few for a COPY."""
    counts: Counter[Name] = Counter()
    for batch in batches:
        if batch.op == "load":
            counts[batch.table] += len(batch.rows)
    small = {name for name, count in counts.items() if count < _FEWEST_ROWS_TO_COPY}
    return small and small - {batch.table for batch in batches if batch.op != "load"}


def _was_taken(batch: RowBatch, taken_until: Position | None) -> bool:
    """Tell whether a derived table has these rows already. No commit falls among those of one batch."""
    return taken_until is not None and batch.position <= taken_until


def _is_out_of_place(items: list[TrailItem], index: int) -> bool:
    """Tell whether a gap was inserted ahead of its own position, to explain a refused row."""
    gap, later = items[index], (items[place] for place in range(index + 1, len(items)))
    for item in later:
        if item.position <= gap.position:
            return True
        if item.op != "gap":  # only gaps are ever inserted, so the rest of the items are further on
            break
    return False
