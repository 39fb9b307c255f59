"""A database as the delivery loop's target."""

import asyncio
import time

from yb_extract.daemon.monitoring.status import Status
from yb_extract.daemon.state_folder import Proof, Retry
from yb_extract.daemon.supervisor import Restart
from yb_extract.model.derived import Derivation, ended_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import TrailItem
from yb_extract.postgres import sql
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.target import CommitPolicy, StoredPosition
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.applier import Applier
from yb_extract.targets.postgres.backend_monitor import BackendMonitor
from yb_extract.targets.postgres.checkpoint import EXCEPTIONS, RECEIPTS, CheckpointStore, DatabaseMemory
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.cutover_state import CutoverStore
from yb_extract.targets.postgres.dispatcher import Dispatcher
from yb_extract.targets.postgres.events import TableEvents
from yb_extract.targets.postgres.load.loads import Loads
from yb_extract.targets.postgres.load.parallel import ParallelLoad, redeem_receipts, suits_workers
from yb_extract.targets.postgres.loop_guard import LoopGuard
from yb_extract.targets.postgres.premade.first_start import choose_start
from yb_extract.targets.postgres.refused.retries import Retries
from yb_extract.targets.postgres.reports import TableReports
from yb_extract.targets.postgres.resumption import resume
from yb_extract.targets.postgres.schema import deferred_ddl
from yb_extract.targets.postgres.structure.follower import StructureFollower
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TABLE_CHANGED, TargetTransaction
from yb_extract.targets.postgres.workers import WorkerPool
from yb_extract.targets.postgres.write_watch import WriteWatch
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import TableState

_CHECK_SECONDS = 2
_WORKERS_POLICY = CommitPolicy(
    most_records=1 << 62, isolates_transactions=True, groups_table_events=True, most_seconds=10
)
"""While workers commit the rows, a commit of the position only makes them wait for each other."""


class DatabaseTarget:
    """Implements `Target` for YugabyteDB and PostgreSQL. It opens a session, and orders its commits."""

    def __init__(self, replicat: ReplicatGroup, memory: DatabaseMemory | None = None) -> None:
        self.commit_policy = self._usual_policy = CommitPolicy(
            replicat.settings.group_rows, isolates_transactions=True, groups_table_events=True
        )
        self.memory = memory or DatabaseMemory()
        self._replicat = replicat
        self._server: TargetServer | None = None
        self._monitor: BackendMonitor | None = None
        self._monitoring: asyncio.Task[None] | None = None
        self._workers: WorkerPool | None = None
        self._parallel: ParallelLoad | None = None
        self._is_open = False
        self._fingerprint = ""
        """The catalog's fingerprint when the target tables were last found unchanged."""
        self._checked_at = time.monotonic()

    async def open(self) -> StoredPosition | None:
        replicat, memory = self._replicat, self.memory
        memory.sessions += 1
        self._server = server = await TargetServer.reach(
            replicat, host_turns=memory.sessions - 1, in_usual_zone=True
        )
        self._connection = connection = server.connection
        self._loop_guard = await LoopGuard.of(replicat, server)
        self._store = store = CheckpointStore(connection, replicat.name)
        self._monitor = BackendMonitor(connection, server.nodes, self._is_orphan)
        self._monitoring = asyncio.create_task(self._monitor.run())
        if replicat.settings.apply_parallelism > 1:
            self._workers = WorkerPool(replicat, server, memory.sessions - 1)
        keeps_exceptions = any(rule.failures.keeps_exceptions for rule in replicat.settings.maps)
        await store.create([RECEIPTS] * bool(self._workers) + [EXCEPTIONS] * keeps_exceptions)
        await store.claim(memory)
        self._applier = Applier(connection, replicat, store, memory)
        if not ((copies := await store.read_copies()) or await store.read_position()):
            await choose_start(server, self._applier)
            copies = await store.read_copies()
        self._applier.own_rows |= await store.read_own_rows()
        self._transaction = TargetTransaction(server, self._applier, copies)
        self._transaction.workers = self._workers
        self._parallel = ParallelLoad(self._transaction, self._workers) if self._workers else None
        self._tables = TargetTables(self._transaction)
        self._loads = Loads(self._transaction, self._tables)
        self._events = TableEvents(self._transaction, self._tables, self._loads)
        self._deferred_ddl = deferred_ddl.DeferredDdl(
            self._transaction, self._tables.evolution, self._loads.clearing
        )
        self._follower = StructureFollower(
            self._transaction, self._tables, shares_database=self._loop_guard is not None
        )
        self._dispatcher = Dispatcher(
            self._transaction, self._tables, self._events, self._follower, self._loop_guard
        )
        self._transaction.send_rows = self._dispatcher.flush
        self._reports = TableReports(self._transaction)
        self._is_way_back = (await CutoverStore(connection, replicat.name).read()).is_way_back
        self._watched: set[int] = set()
        self._is_open = True
        stored, refused_merges = await store.read_position(), dict(memory.refused_merges)
        if stored and stored.trail_id != newest_header(replicat.settings.trail).trail_id:
            return stored
        if await store.has_receipts():
            await redeem_receipts(self._transaction)
            stored = await store.read_position()
        await self._follower.open(stored.position if stored else None)
        await resume(self._transaction, self._tables)
        await self._follower.resume(refused_merges)
        await self._finish(is_first=True)
        return await store.read_position()

    def _is_orphan(self) -> str:
        """Build the condition under which another backend of this Replicat may be ended."""
        workers = sql.literals(self._workers.names if self._workers else [])
        return f"{self._store.has_right_to_apply(self.memory)} AND application_name <> ALL({workers})"

    async def deliver(self, items: list[TrailItem]) -> None:
        self._reports.note_busy()
        items = self._follower.start.unskipped(items)
        if items and self._parallel and await self._give_to_workers(self._parallel, items):
            return
        await self._wait_for_workers()
        await self._dispatcher.take(items)

    async def _give_to_workers(self, parallel: ParallelLoad, items: list[TrailItem]) -> bool:
        """Have a worker write the items, if they are load rows that allow it. Return whether one does."""
        transaction, tables = self._transaction, self._tables
        if self._dispatcher.is_reading_ahead or transaction.is_inside_source_transaction:
            return False
        if not (run := parallel.as_run(items)) or parallel.has_failed:
            return False
        name = run[0].table
        if not (parallel.is_active and name in tables.destinations):
            await self._wait_for_workers()
            await self._dispatcher.send_all()
            await self._applier.wait()
            is_loading = tables.copies[name].state == TableState.LOADING
            destination = await tables.destination(name) if is_loading else None
            if not (
                destination and suits_workers(destination) and self._workers and await self._workers.open()
            ):
                return False
            if self._applier.is_in_transaction or transaction.reached or transaction.changed:
                await self._finish()
            if self._applier.is_in_transaction:
                await transaction.commit()
        destination = tables.destinations.get(name)
        if not (
            destination and tables.copies[name].state == TableState.LOADING and suits_workers(destination)
        ):
            return False
        await parallel.start(run, destination)
        self.commit_policy = _WORKERS_POLICY
        return True

    async def _wait_for_workers(self) -> None:
        """Let the workers finish, and apply the rows that they could not in the usual way."""
        if self._parallel and self._parallel.is_active:
            self.commit_policy = self._usual_policy
            await self._dispatcher.apply(await self._parallel.finish())

    async def commit(self, stored: StoredPosition) -> None:
        await self._wait_for_workers()
        await self._dispatcher.send_all()
        self._transaction.reached = stored.position
        await self._finish()
        await self._tighten(is_at_end=False)

    async def serve(self, request: Retry | Proof) -> None:
        if isinstance(request, Retry):
            await Retries(self._transaction, self._tables).run(set(request.tables))
        elif (copy := self._tables.copies.get(request.copy)) and copy.discards == request.discards:
            await self._tables.forget_discards(copy)
        await self._finish()

    async def _tighten(self, *, is_at_end: bool, is_last_chance: bool = False) -> None:
        if await self._follower.tighten_if_due(is_at_end=is_at_end, is_last_chance=is_last_chance):
            self._reports.review_warnings()
            self._fingerprint = ""

    async def finish_structure(self) -> None:
        await self._tighten(is_at_end=True, is_last_chance=True)

    def lifts_constraint(self, problem: RowProblem) -> bool:
        return self._follower.lifts(problem.layout.qualified_name, problem.message, problem.position)

    async def _finish(self, *, is_first: bool = False) -> None:
        """Commit between two source transactions, with the DDL and merges that are due before and after."""
        tables = self._tables
        self._reports.note_busy()
        self._transaction.is_inside_source_transaction = False
        await self._events.settle()
        unsettled, tables.unsettled = tables.unsettled, set()
        if unsettled:
            await self._follower.note_table_changes(unsettled)
        await self._transaction.commit()
        if not (unsettled or is_first or self._deferred_ddl.is_due):
            return
        self._fingerprint = ""
        changed = await self._deferred_ddl.run_due(unsettled)
        self._transaction.changed |= changed
        if changed and (outside := {name for name, copy in tables.copies.items() if copy.misplaced}):
            tables.unplaced |= outside  # that DDL may have made their columns and their parents' agree
            await self._events.settle()
        for destination in tables.destinations.values():
            destination.table = self._transaction.tables[destination.table.name]
        if changed:
            await self._transaction.commit()
        self._reports.review(unsettled | changed)
        if self._is_way_back:
            await self._watch_new_tables()

    async def _watch_new_tables(self) -> None:
        """Give the tables that we have created at an old source the triggers that count stray writes."""
        if oids := {copy.table_oid for copy in self._tables.copies.values()} - {0} - self._watched:
            watch = WriteWatch(self._transaction.server, self._replicat.name)
            if not await watch.add(oids):
                self._watched |= oids

    async def idle(self) -> None:
        await self._tighten(is_at_end=True)
        self._dispatcher.flushed_at = time.monotonic()
        self._reports.note_idle()
        if time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        if not await self._connection.query(self._store.check_claim(self.memory)):
            raise self._store.claim_changed()
        await self._require_unchanged_tables()
        if self._workers:
            await self._workers.close_if_unused()
        await self._loads.notice_permits()
        troubled = (self._tables.copies[name] for name in self._reports.problems)
        self._tables.unsettled |= {copy.source for copy in troubled if copy.unmerged or copy.columns.problem}
        if self._tables.unsettled:
            await self._finish()

    async def _require_unchanged_tables(self) -> None:
        """Raise `Restart` if a target table has changed. Each is checked only after the catalog has."""
        fingerprint = await catalog.read_fingerprint(self._connection)
        tables = self._target_tables() if fingerprint != self._fingerprint else []
        if tables and len(await self._connection.query(catalog.count_unchanged(tables))) != len(tables):
            raise Restart(TABLE_CHANGED)
        self._fingerprint = fingerprint

    def _target_tables(self) -> list[TargetTable]:
        problems = self._reports.problems
        copies = (c for c in self._tables.copies.values() if c.is_written or problems.get(c.source))
        targets = (copy.target for copy in copies if copy.target)
        return [self._transaction.tables[target] for target in targets if target in self._transaction.tables]

    def missing_loads(self) -> set[Name]:
        """Return the stale tables, except those whose load is staged and only waits for its merge."""
        copies, stale = self._tables.copies.values(), TableState.STALE
        return {c.source for c in copies if c.state == stale and c.target and not c.is_load_staged}

    def derivations(self) -> dict[Name, Derivation]:
        return {
            name if copy.target else ended_name(name): copy.derivation
            for name, copy in self._tables.copies.items()
            if copy.layout.derivation
        }

    async def close(self) -> None:
        if self._is_open:
            await self._applier.abandon()
        if self._parallel:
            await self._parallel.abandon()
        if self._workers:
            await self._workers.close()
        if self._monitoring:
            self._monitoring.cancel()
            await asyncio.gather(self._monitoring, return_exceptions=True)
        if self._server:
            self._server.connection.close()

    def describe(self, status: Status) -> None:
        if self._server and self._monitor:
            status.target, status.node = str(self._server), self._server.connection.node
            status.waiting_for = self._monitor.waiting_for or (
                self._workers.waiting_for if self._workers else None
            )
        if self._is_open:
            tables, warnings = self._reports.current()
            faults, caveats = self._follower.report()
            status.tables, status.warnings = list(tables), [*warnings, *(c.as_json() for c in caveats)]
            status.structure_problems = [fault.as_json() for fault in faults]
