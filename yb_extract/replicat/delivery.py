"""One session of the delivery loop, which runs from the target's stored position until an error or a stop."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import TypeGuard

from yb_extract.daemon.monitoring.status import Status
from yb_extract.daemon.state_folder import Proof, Request, Retry, Skip
from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.fs import file_errors
from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.derived import source_of
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.refusals import Refusal
from yb_extract.model.row_batch import TrailItem, last_position
from yb_extract.model.structure import Structure
from yb_extract.replicat.batching import Batcher, DeliveryBatch, is_between_transactions
from yb_extract.replicat.derived_tables import MappingStage
from yb_extract.replicat.escapes import Escapes
from yb_extract.replicat.failed_row import FailedRow
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.later_blocks import await_catalog_reading
from yb_extract.replicat.prefetch import PrefetchedBlock, Prefetcher
from yb_extract.replicat.skipping import SkippedSpan, without_skipped
from yb_extract.replicat.table_condition import as_gap
from yb_extract.replicat.target import FollowsStructure, KeepsRefusedRows, StoredPosition, Target
from yb_extract.replicat.unannounced_moves import MovingTables
from yb_extract.replicat.whole_rows import WholeRowStage
from yb_extract.rowstore.store import remove_store
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.file import TrailFile, newest_header
from yb_extract.trail.reader_checkpoints import read_reader_checkpoint, save_reader_checkpoint
from yb_extract.trail.reader_requests import CatalogReadingWait, ask_for_loads
from yb_extract.trail.state import TableState
from yb_extract.trail.withheld_tables import save_withheld

log = logging.getLogger(__name__)

_REVIEW_SECONDS = 1
_REPEAT_REQUEST_SECONDS = 30


class Delivery:
    """Reads the trail, hands it to a target, and decides when to commit. target.py has the contract."""

    def __init__(self, replicat: ReplicatGroup, target: Target, failed_row: FailedRow | None) -> None:
        self._replicat = replicat
        self._failed_row = failed_row
        self._batcher = Batcher(failed_row.position if failed_row else None)
        self._review_at = self._repeat_request_at = self._opened_at = 0.0
        self._requested_loads: set[Name] = set()
        self._reviewed_names: frozenset[Name] | None = None
        self._has_new_items = True
        self._trail_id = ""
        self._checkpointed: Position | None = None
        self._stale_announcement: Position | None = None
        self._delivered: Position | None = None
        self._is_whole = True
        self._has_grouped_events = False
        self._open_records = self._delivered_micros = 0
        self._whole_rows: WholeRowStage | None = None
        self._mapping: MappingStage | None = None
        self._moving: MovingTables | None = None
        self._spans: list[SkippedSpan] = []
        self.target = target
        self.committed: Position | None = None
        self.committed_micros = 0
        """The source's commit time up to which the target is complete."""
        self.reading_since: float | None = None
        self.is_open = False
        self.waiting_for: str | None = None
        self.has_made_progress = False
        self.unmatched_maps: list[Name] = []
        """The tables that a MAP names and the trail lacks. They are known once the trail's end is reached."""
        self.vanished: dict[Name, TableState] = {}
        """The target's tables that only a lost part of the trail had, with their true state."""

    async def run(self, interrupted: asyncio.Event, catch_up_to_micros: int | None) -> None:
        """Deliver until interrupted, or until the target has every commit up to `catch_up_to_micros`."""
        try:
            await self._open()
            await self._open_escapes(interrupted)
            if not interrupted.is_set() and await self._open_row_store(interrupted):
                await self._serve_requests()
                await self._open_mapping()
                await self._advance_checkpoint()
                self.is_open = True
                log.info(
                    "%s delivers from %s", self._replicat.name, self.committed or "the start of the trail"
                )
                await self._deliver_trail(interrupted, catch_up_to_micros)
        finally:
            if self._whole_rows:
                await self._whole_rows.close()

    async def _deliver_trail(self, interrupted: asyncio.Event, catch_up_to_micros: int | None) -> None:
        barrier = None if catch_up_to_micros is None else CatalogReadingWait(catch_up_to_micros)
        trail, follower = (
            self._replicat.trail,
            self.target if isinstance(self.target, FollowsStructure) else None,
        )
        async with Prefetcher(trail, self.committed, barrier, with_structure=bool(follower)) as blocks:
            while not interrupted.is_set():
                self.reading_since = time.monotonic()
                block = await blocks.next()
                self.reading_since = None
                await self._take(block)
                if not self._is_whole:
                    continue
                await self._commit_row_store(is_last=False)
                has_passed = blocks.has_passed_barrier()
                if has_passed or (not block.items and time.monotonic() >= self._review_at):
                    await self._commit()
                    await self._serve_requests()
                    await self._request_loads(self._missing_loads() - block.not_live, barrier)
                    if has_passed or self._has_new_items:
                        self._find_unmatched_maps(blocks.reader.table_names, block.structure)
                    self._review_at = time.monotonic() + _REVIEW_SECONDS
                if has_passed and blocks.has_passed_barrier():  # a request for a load moves the barrier
                    if follower:
                        await follower.finish_structure()
                    break
            if self._is_whole:
                await self._commit()
                await self._commit_row_store(is_last=True)

    async def _serve_requests(self) -> None:
        """Serve the operator's requests. One to skip stays until the target has passed what it covers."""
        refused, target = self.target.memory.refused_transaction, self.target
        spans = [refused] if refused and not self._has_passed(refused.last) else []
        for path, request in self._replicat.folder.requests.pending().items():
            if isinstance(target, KeepsRefusedRows) and isinstance(request, Retry | Proof):
                await target.serve(request)
            elif isinstance(target, KeepsRefusedRows) and self._is_to_skip(request):
                refusal = Refusal("discard file" if request.first else "trail", "", "an operator skipped it")
                spans.append(SkippedSpan(request.first, request.last, refusal))
                continue
            with file_errors("remove", path):
                path.unlink(missing_ok=True)
        self._spans[:] = spans

    def _is_to_skip(self, request: Request) -> TypeGuard[Skip]:
        if not isinstance(request, Skip):
            return False
        return request.trail_id == self._trail_id and not self._has_passed(request.last)

    def _has_passed(self, position: Position) -> bool:
        return self.committed is not None and position <= self.committed

    async def _request_loads(self, tables: set[Name], barrier: CatalogReadingWait | None) -> None:
        """Ask the Extract to load these tables.

        Call it only at the trail's end, since the unread part of the trail may contain the loads already.
        """
        new, self._requested_loads = tables - self._requested_loads, tables
        if new or (tables and time.monotonic() > self._repeat_request_at):
            self._repeat_request_at = time.monotonic() + _REPEAT_REQUEST_SECONDS
            with suppress(TransientError):  # a full disk must not stop the delivery that frees it
                await asyncio.to_thread(ask_for_loads, self._replicat.trail, self._replicat.name, tables)
        if new:
            log.info("asked the Extract to load %s", ", ".join(display_name(*name) for name in sorted(new)))
            if barrier:
                barrier.local_micros = max(barrier.local_micros, time.time_ns() // 1000)

    def _find_unmatched_maps(self, names: frozenset[Name], structure: Structure) -> None:
        """Find the MAPs without a table, and the tables that only a lost part of the trail had.

        A partitioned table has no events of its own, so only the structure tells that its name is gone.
        """
        self._has_new_items, routes = False, self._replicat.routes
        gone = routes.named_for_derived_copies - structure.tables.keys() if structure.is_current else set()
        if (present := names - gone) != self._reviewed_names:
            self._reviewed_names, self.unmatched_maps = present, routes.unmatched(present)
            self.target.describe(shown := Status(self._replicat.name))
            captured = (t for t in shown.tables if t.state != TableState.NOT_CAPTURED)
            copied = {source_of((table.schema, table.table)) for table in captured}
            state = TableState.NOT_CAPTURED if names else TableState.STALE  # `recover` has not finished
            self.vanished = {name: state for name in copied if name not in names}

    async def _open(self) -> None:
        replicat = self._replicat
        self._trail_id = newest_header(replicat.settings.trail).trail_id
        checkpoint = read_reader_checkpoint(replicat.trail, replicat.name)
        if not checkpoint:  # stops purging now, since the target may be down for long
            await self._save_checkpoint(None)
        stored = await self.target.open()
        if stored and stored.trail_id != self._trail_id:
            raise YbxError(
                Code.TRAIL_FOREIGN,
                f"{replicat.name}'s position on the target is not from the trail {replicat.trail.prefix}",
                "correct EXTTRAIL, or forget the position with `yb-extract unregister NAME`",
            )
        self.committed = stored.position if stored else None
        if checkpoint and checkpoint.position:
            self._checkpointed = checkpoint.position
            if checkpoint.trail_id != self._trail_id or not stored or stored.position < checkpoint.position:
                await self._save_checkpoint(self.committed)
        if not stored and (oldest := min(replicat.trail.sequences(), default=0)):
            fix = "`yb-extract reload` on its Extract brings whole tables"
            log.warning("%s starts on a purged trail, and gets no earlier rows; %s", replicat.name, fix)
            with TrailFile(replicat.trail, oldest) as file:
                self._stale_announcement = Position(oldest, file.first_offset, 0)

    async def _open_escapes(self, interrupted: asyncio.Event) -> None:
        """Begin to follow the tables' names, unless an earlier session with the same file has.

        A new statement may have a name that is not in the trail yet, so it waits for a catalog reading.
        """
        memory, replicat, position = self.target.memory, self._replicat, self.committed
        is_known = memory.escapes and memory.escapes.replicat is replicat
        escapes = (is_known and memory.escapes) or Escapes(replicat, self.target.derivations().values())
        await asyncio.to_thread(save_withheld, replicat.trail, replicat.name, escapes.guards.patterns)
        if not is_known:
            if escapes.has_new_statements(position):
                self.waiting_for = "the Extract's next catalog reading, to check its new statements"
                await await_catalog_reading(replicat.trail, interrupted)
                self.waiting_for = None
            if interrupted.is_set():
                return
            await asyncio.to_thread(escapes.start, position)
            memory.escapes = escapes
        if escapes.guards.patterns:
            last_events = await asyncio.to_thread(replicat.last_events, position) if position else {}
            self._moving = MovingTables(replicat.routes, last_events.values())

    async def _open_row_store(self, interrupted: asyncio.Event) -> bool:
        """Bring the row store, if one is needed, to the target's position. Return False if interrupted."""
        if not self._replicat.uses_row_store:
            remove_store(self._replicat.folder.row_store)
            return True
        self._whole_rows = WholeRowStage(self._replicat, self._trail_id)
        self.waiting_for = "its row store to catch up with the target"
        is_ready = await self._whole_rows.open(self.committed, interrupted)
        self.waiting_for = self._checkpointed = None  # the store may have moved the checkpoint back
        return is_ready

    async def _open_mapping(self) -> None:
        """Start the stage of derived tables, if there are any, and commit what changed MAPs mean for them."""
        if not self._replicat.routes.has_derived:
            return
        failed = self._failed_row
        explaining = failed.gaps if failed and failed.after == self.committed else []
        self._mapping = MappingStage(self._replicat, self.target.derivations(), explaining, self._spans)
        if self.committed and (gaps := await asyncio.to_thread(self._mapping.resume, self.committed)):
            await self.target.deliver(gaps)
            await self.target.commit(StoredPosition(self._trail_id, self.committed))

    def _missing_loads(self) -> set[Name]:
        """Return the source tables that a copy, or the row store, needs a load of."""
        stale = self.target.missing_loads()
        unknown = self._whole_rows.missing_loads() if self._whole_rows else set()
        return (self._mapping.sources_to_load(stale) if self._mapping else stale) | unknown

    async def _commit_row_store(self, *, is_last: bool) -> None:
        """Commit the row store if that is due. It must not be ahead of the target, so that commits first."""
        if (stage := self._whole_rows) and (is_last or stage.is_commit_due):
            await self._commit()
            await stage.commit(self.committed)
            await self._advance_checkpoint()

    async def _take(self, block: PrefetchedBlock) -> None:
        if not block.items:
            self._is_whole, self._delivered_micros = True, block.commit_micros
            await self._commit()
            await self.target.idle()
            return
        self._has_new_items = True
        if escapes := self.target.memory.escapes:
            escapes.check_structure(block.structure)
        if self._whole_rows:
            async for items in self._whole_rows.complete(block.items):
                await self._deliver_items(items)
        else:
            await self._deliver_items(block.items)
        if self._is_whole:
            self._delivered_micros = block.commit_micros
            if self._is_commit_due():
                await self._commit()

    async def _deliver_items(self, items: list[TrailItem]) -> None:
        for batch in self._batcher.split(items):
            await self._deliver(batch)

    def _is_commit_due(self) -> bool:
        is_full = self._open_records >= self.target.commit_policy.most_records
        is_old = time.monotonic() - self._opened_at > self.target.commit_policy.most_seconds
        return is_full or is_old or not self._open_records

    def _needs_own_commit(self, batch: DeliveryBatch) -> bool:
        isolates = self.target.commit_policy.isolates_transactions
        return batch.stands_alone and (
            isolates or self._is_commit_due() or TableEvent in map(type, batch.items)
        )

    def _joins_event_group(self, batch: DeliveryBatch) -> bool:
        """Tell whether the batch may share a commit with the table events and load rows around it."""
        may_group = self.target.commit_policy.groups_table_events and not self._failed_row
        is_due = self._has_grouped_events or (self._is_whole and batch.stands_alone)
        return may_group and is_due and is_between_transactions(batch.items)

    async def _deliver(self, batch: DeliveryBatch) -> None:
        items = batch.items
        first, last = items[0].position, last_position(items[-1])
        if batch.stands_alone and (escapes := self.target.memory.escapes):
            escapes.check(items)
        if first == self._stale_announcement:
            items = _with_gaps_for_purged_rows(items, self._replicat.routes)
        is_grouped = self._joins_event_group(batch)
        needs_own_commit = not is_grouped and self._needs_own_commit(batch)
        if self._is_whole and (needs_own_commit or is_grouped != self._has_grouped_events):
            await self._commit()
        self._has_grouped_events = is_grouped
        if self._moving:
            items = self._moving.without_their_rows(items)
        if self._mapping:  # in a thread, since the target's last script may need the loop
            items = await asyncio.to_thread(self._mapping.derive, items)
        if self._failed_row:
            is_first = self._delivered is None and self.committed == self._failed_row.after
            items = self._failed_row.with_gaps(items, is_first=is_first)
        if self._spans:
            items = without_skipped(items, self._spans)
        if not self._open_records:
            self._opened_at = time.monotonic()
        await self.target.deliver(items)
        self._open_records += last.index - first.index + 1
        self._delivered, self._is_whole = last, batch.ends_at_boundary
        if batch.ends_at_boundary and not is_grouped and self._needs_own_commit(batch):
            await self._commit()

    async def _commit(self) -> None:
        if self._open_records and (position := self._delivered):
            await self.target.commit(StoredPosition(self._trail_id, position))
            self.target.memory.counts.commit()
            self.committed, self._open_records, self.has_made_progress = position, 0, True
        self._has_grouped_events = False
        self.committed_micros = self._delivered_micros
        await self._advance_checkpoint()

    async def _advance_checkpoint(self) -> None:
        """Advance the reader checkpoint, so that the trail's earlier files may be purged.

        It never passes the row store, which must be able to catch up. A checkpoint that lags only keeps more
        files on disk, so a full disk must not stop the delivery.
        """
        position, saved = self._whole_rows.durable if self._whole_rows else self.committed, self._checkpointed
        if position and (saved is None or saved.sequence < position.sequence):
            with suppress(TransientError):
                await self._save_checkpoint(position)

    async def _save_checkpoint(self, position: Position | None) -> None:
        await asyncio.to_thread(save_reader_checkpoint, self._replicat.trail, self._replicat.name, position)
        self._checkpointed = position


def _with_gaps_for_purged_rows(announcement: list[TrailItem], routes: TableMap) -> list[TrailItem]:
    reason = "its earlier rows were purged before this Replicat began, so it needs a load"
    gaps = [
        as_gap(event, reason)
        for event in announcement
        if isinstance(event, TableEvent) and event.state == TableState.LIVE
        for copies in [routes.copies(event.layout.qualified_name, event.partition_of).values()]
        if not (
            copies and all(route.failures.handles_collisions for route in copies)
        )  # a DBA has filled those
    ]
    return sorted([*announcement, *gaps], key=lambda item: item.position)
