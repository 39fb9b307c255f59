"""A Replicat as the daemon runs it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import is_
from typing import Protocol

from msgspec.structs import replace

from yb_extract.daemon.monitoring.status import Status, TableStatus, read_status
from yb_extract.daemon.reconfigure_checks import require_no_new_errors
from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import source_of
from yb_extract.model.position import Position
from yb_extract.model.refusals import Refusal
from yb_extract.replicat.delivery import Delivery
from yb_extract.replicat.failed_row import FailedRow, RowProblem, find_later_gap
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.later_structure import NeedsLaterStructure
from yb_extract.replicat.skipping import SkippedSpan, transaction_at
from yb_extract.replicat.target import FollowsStructure, ProcessMemory, Sealed, Target
from yb_extract.rowstore.store import store_bytes
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

_FREE_RESTARTS = 5
_LONGEST_PAUSE_SECONDS = 5
_FIXED_WHILE_RUNNING = {"EXTTRAIL": "trail", "TARGETDB": "targetdb", "TOPICPREFIX": "topic_prefix"}


class SealedSession(Protocol):
    """What a sealed Replicat runs in place of a delivery."""

    async def run(self, interrupted: asyncio.Event, catch_up_to_micros: int | None) -> None: ...

    def describe(self, status: Status) -> bool: ...


class ReplicatProcess:
    """Runs one delivery session after another, and keeps the state that passes between them."""

    def __init__(
        self,
        read: Callable[[], ReplicatGroup],
        make_target: Callable[[ReplicatGroup, ProcessMemory | None], Target],
        find_errors: Callable[[ReplicatGroup], Awaitable[list[YbxError]]],
        *,
        until_caught_up: bool,
        make_sealed_session: Callable[[ReplicatGroup], SealedSession] | None = None,
    ) -> None:
        self._make_sealed_session = make_sealed_session
        self._sealed_session: SealedSession | None = None
        self._read, self._make_target, self._find_errors = read, make_target, find_errors
        self._replicat = read()
        self._catch_up_to_micros = time.time_ns() // 1000 if until_caught_up else None
        self._memory: ProcessMemory | None = None
        self._delivery: Delivery | None = None
        self._failed_row: FailedRow | None = None
        self._stopped_by: Position | None = None
        self._is_searching = False
        self._idle_restarts = 0
        self.folder = self._replicat.folder

    def first_status(self) -> Status:
        last, trail = read_status(self.folder.status), str(self._replicat.settings.trail)
        return Status(
            self._replicat.name, "REPLICAT", trail=trail, sealed_at=last.sealed_at if last else None
        )

    def locked(self) -> AbstractContextManager[None]:
        return self._replicat.locked()

    async def run_session(self, interrupted: asyncio.Event) -> None:
        self._sealed_session = None
        await self._pace_restarts()
        try:
            await self._deliver(interrupted)
        except RowProblem as problem:
            await self._investigate(problem)
            raise Restart(problem.message) from problem
        except NeedsLaterStructure as need:
            if not await self._finds_later_structure():
                raise need.problem from None
            raise Restart(f"{need.message}; a later structure in the trail may change that") from need
        except Sealed:
            if not self._make_sealed_session:
                raise
            self._delivery, self._sealed_session = None, self._make_sealed_session(self._replicat)
            await self._sealed_session.run(interrupted, self._catch_up_to_micros)
        if not interrupted.is_set():
            log.info("%s has caught up", self._replicat.name)

    async def _pace_restarts(self) -> None:
        """Pause after several sessions without progress, as when a DBA's job keeps changing a table."""
        is_stuck = self._delivery is not None and not self._delivery.has_made_progress
        self._idle_restarts = self._idle_restarts + 1 if is_stuck else 0
        await asyncio.sleep(min(max(0, self._idle_restarts - _FREE_RESTARTS), _LONGEST_PAUSE_SECONDS))

    async def _deliver(self, interrupted: asyncio.Event) -> None:
        target = self._make_target(self._replicat, self._memory)
        self._memory = target.memory
        self._delivery = delivery = Delivery(self._replicat, target, self._failed_row)
        try:
            await delivery.run(interrupted, self._catch_up_to_micros)
        finally:
            await target.close()
            target.memory.counts.roll_back()

    async def _investigate(self, problem: RowProblem) -> None:
        """Prepare the next session after a failed row, or raise the problem.

        After the first failure, the next session commits everything before the row's transaction. If the row
        fails again, what may explain it is a constraint that was not in force then, a later structure, or a
        later gap.
        """
        failed, after = self._failed_row, self._delivery.committed if self._delivery else None
        if problem.transaction_refusal:
            await self._leave_out_transaction(problem, problem.transaction_refusal, after)
        is_new = failed is None or (failed.position, failed.after) != (problem.position, after)
        if failed is None or is_new or problem.transaction_refusal:
            known_gaps = failed.gaps if failed and failed.after == after else []
            self._failed_row = FailedRow(problem.position, after, known_gaps)
            return
        target, awaits_restart = self._delivery and self._delivery.target, not self._catch_up_to_micros
        if self._memory and isinstance(target, FollowsStructure) and problem.code == Code.ROW_REFUSED:
            if (
                target.lifts_constraint(problem)
                or await self._finds_later_structure()
                or problem.is_discardable
            ):
                self._idle_restarts = 0
                return
            awaits_restart &= not self._memory.look_ahead.has_met_stopped_extract
        with self._searching():
            gap = await find_later_gap(self._replicat.trail, problem, awaits_restart=awaits_restart)
        if gap is None or failed.knows(gap):
            self._stopped_by = problem.position
            raise problem
        log.warning("%s; the trail explains it further on: %s", problem.message, gap.reason)
        failed.gaps.append(gap)

    async def _leave_out_transaction(
        self, problem: RowProblem, refusal: Refusal, after: Position | None
    ) -> None:
        assert self._memory, "a session has run"
        if not (
            found := await asyncio.to_thread(transaction_at, self._replicat.trail, after, problem.position)
        ):
            raise problem
        last, cause = found.commit.position, f"the change at {problem.position}: {refusal.cause}"
        refusal = replace(refusal, cause=cause, transaction=last)
        self._memory.refused_transaction, self._idle_restarts = SkippedSpan(found.first, last, refusal), 0

    async def _finds_later_structure(self) -> bool:
        """Read on to the trail's next structure, for the next session. Tell whether there is one."""
        assert self._memory, "a session has run"
        self._idle_restarts = 0
        with self._searching():
            awaits_restart = not self._catch_up_to_micros
            return await self._memory.look_ahead.search(self._replicat.trail, awaits_restart=awaits_restart)

    @contextmanager
    def _searching(self) -> Iterator[None]:
        self._is_searching = True
        try:
            yield
        finally:
            self._is_searching = False

    def reset_after_error(self) -> bool:
        delivery, self._delivery, self._sealed_session = self._delivery, None, None
        return delivery is not None and delivery.has_made_progress

    async def check_new_settings(self) -> Callable[[], None]:
        replicat = self._read()
        replicat.settings.require_known_login()
        for keyword, name in _FIXED_WHILE_RUNNING.items():
            if getattr(replicat.settings, name) != getattr(self._replicat.settings, name):
                raise YbxError(Code.PARAMETER_INVALID, f"{keyword} cannot change while running")
        await require_no_new_errors(self._replicat, replicat, self._find_errors)
        return partial(setattr, self, "_replicat", replicat)

    def describe(self, status: Status) -> bool:
        delivery, status.waiting_for = self._delivery, None
        status.failed_position = str(self._stopped_by) if self._stopped_by else None
        status.row_store_bytes = store_bytes(self.folder.row_store)
        if delivery is None:
            return self._sealed_session is not None and self._sealed_session.describe(status)
        known_tables = status.tables
        delivery.target.describe(status)
        if not delivery.is_open:
            status.tables, status.waiting_for = known_tables, status.waiting_for or delivery.waiting_for
            return False
        status.sealed_at = None
        if self._is_searching:
            status.waiting_for = "the Extract's next catalog reading, which may explain a collision"
        reading_seconds = time.monotonic() - delivery.reading_since if delivery.reading_since else 0
        is_disk_silent = reading_seconds > self._replicat.settings.timeout_seconds / 2
        status.at_work = status.waiting_for is None and not is_disk_silent
        status.position = str(delivery.committed) if delivery.committed else None
        if delivery.committed_micros:
            status.lag_seconds = round(max(0, time.time() - delivery.committed_micros / 1e6), 3)
        is_same = len(known_tables) == len(status.tables) and all(map(is_, known_tables, status.tables))
        for table in () if is_same else status.tables:  # a target reuses them only while nothing commits
            table.counts = dict(delivery.target.memory.counts.committed.get((table.schema, table.table), {}))
            table.bytes = table.counts.pop("bytes", 0)
        if self._replicat.routes.has_derived:
            status.tables = list(map(_under_source_name, status.tables))
        if vanished := delivery.vanished:
            status.tables = [t for t in status.tables if (t.schema, t.table) not in vanished] + [
                TableStatus(*name, state, problem="it left the capture while the trail was lost")
                for name, state in vanished.items()
                if name not in delivery.unmatched_maps
            ]
        known = {(table.schema, table.table) for table in status.tables} if delivery.unmatched_maps else ()
        status.tables += [
            TableStatus(*name, TableState.NOT_CAPTURED, problem="a MAP asks for it, and the trail lacks it")
            for name in delivery.unmatched_maps
            if name not in known
        ]
        return True

    async def finish(self) -> None:
        """Do nothing, since each session closes its own target."""


def _under_source_name(status: TableStatus) -> TableStatus:
    schema, table = source = source_of(name := (status.schema, status.table))
    return status if source == name else replace(status, schema=schema, table=table, derived=True)
