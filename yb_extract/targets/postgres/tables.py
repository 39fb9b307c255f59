"""Keeps each table's state, and prepares its target table for rows."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code
from yb_extract.mapping.map_rules import Route
from yb_extract.model.derived import are_siblings
from yb_extract.model.names import Name
from yb_extract.model.refusals import Discards, Refusal
from yb_extract.model.row_batch import RowBatch, last_position
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.table_condition import TableCondition
from yb_extract.targets.postgres.apply.destination import CollisionMode, Destination, destination_of
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.doubts import Doubts
from yb_extract.targets.postgres.former_copies import FormerCopies
from yb_extract.targets.postgres.heirs import find_heirs
from yb_extract.targets.postgres.left_behind import LeftBehindCopies
from yb_extract.targets.postgres.load import checksum_checks, merge, staging
from yb_extract.targets.postgres.load.staged_rows import StagingDestination
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore
from yb_extract.targets.postgres.schema import column_binding, pending_columns
from yb_extract.targets.postgres.schema.creation import TableCreation, UpcomingTable
from yb_extract.targets.postgres.schema.differences import shared_target
from yb_extract.targets.postgres.schema.evolution import RefusedOldRows, SchemaEvolution
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class TargetTables:
    """The copies of one session, and the destination of each that is being written."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._replicat = transaction.replicat
        self._connection = transaction.connection
        self._transaction = transaction
        self._applier = transaction.applier
        self.evolution = SchemaEvolution(transaction)
        self.creation = TableCreation(transaction)
        self.copies = transaction.copies
        self._by_target: defaultdict[Name | None, list[TableCopy]] = defaultdict(list)
        self._rerouted: list[TableCopy] = []
        """The copies that have left rows in a table which their MAP no longer names."""
        self.former = FormerCopies(transaction)
        self.left_behind = LeftBehindCopies(self.copies.values())
        self.doubts = Doubts(transaction, self.note_discards)
        self.unsettled = set(self.copies)
        """The copies for which something may be due at the next commit."""
        self.unplaced: set[Name] = set()
        """The copies whose place in a tree may have changed."""
        self.destinations: dict[Name, Destination] = {}
        self.fresh_loads: set[Name] = set()
        """The tables whose load has begun, and that have had no row since."""
        self._applier.on_refusal = self._count_refused

    def _count_refused(self, batch: RowBatch, refusal: Refusal) -> TableCopy:
        copy = self.copies[batch.table]
        self.note_discards(copy, copy.discards.plus(len(batch.rows), refusal, last_position(batch)))
        return copy

    def note_discards(self, copy: TableCopy, discards: Discards) -> None:
        """Note which changes the copy lacks. That commits with the rows."""
        if copy.discards != discards:
            copy.discards = discards
            self._transaction.changed.add(copy.source)
            self.unsettled.add(copy.source)

    async def forget_discards(self, copy: TableCopy, *, keeps_doubt: bool = False) -> None:
        """Note that the changes which the copy lacks no longer matter, so that `retry` never applies them."""
        if copy.discards.exceptions:
            await self._applier.begin()
            await ExceptionStore(self._connection, self._transaction.store).supersede(copy.source)
        self.note_discards(copy, Discards(doubt=copy.discards.doubt if keeps_doubt else ""))

    def note(self, copy: TableCopy) -> None:
        """Note that a copy has changed, so that it is stored and its destination is worked out again."""
        self._transaction.changed.add(copy.source)
        self.unsettled.add(copy.source)
        self.unplaced.add(copy.source)
        self.destinations.pop(copy.source, None)

    def copies_at(self, target: Name) -> list[TableCopy]:
        return list(self._by_target[target])

    def owner_of(self, table: TargetTable) -> TableCopy | None:
        """Return the copy that has written this very table."""
        return next((copy for copy in self._by_target[table.name] if copy.table_oid == table.oid), None)

    def retarget(self, copy: TableCopy, target: Name) -> None:
        """Note the new name of the copy's table."""
        self._unlist(copy)
        copy.target = target
        copy.provenance.table = copy.provenance.table and target
        self._by_target[target].append(copy)
        self.note(copy)

    def _unlist(self, copy: TableCopy) -> None:
        self._by_target[copy.target] = [other for other in self._by_target[copy.target] if other is not copy]

    def release(self, copy: TableCopy, ending: TableCondition) -> RowChecksum | None:
        """Take a copy and its checksum from their source name, which is left as a departed table's."""
        own = self._applier.own_rows.get(copy.source)
        route = self._replicat.routes.route(copy.source, copy.partition_of)
        departed = TableCopy(copy.layout, route.target if route else None, partition_of=copy.partition_of)
        departed.awaits_first_load = True
        departed.enter(ending)
        self.put(departed, None)
        return own

    def put(self, copy: TableCopy, own: RowChecksum | None) -> None:
        """Make this the copy of its source name, in place of any other."""
        name, transaction = copy.source, self._transaction
        if other := self.copies.get(name):
            self._unlist(other)
        self.copies[name] = copy
        self._by_target[copy.target].append(copy)
        self._applier.own_rows.pop(name, None)
        self._applier.own_rows |= {name: own} if own else {}
        self.fresh_loads.discard(name)
        transaction.memory.tried_merges.pop(name, None)
        transaction.spent_permits.add(name)
        self.note(copy)

    async def reread(self, targets: Iterable[Name]) -> None:
        """Read tables again after DDL that has changed their names or their places in a tree."""
        await self._transaction.send_rows()
        await self._applier.wait()
        await self._transaction.read_tables(names := list(set(targets)))
        for copy in (copy for name in names for copy in self._by_target[name]):
            self.destinations.pop(copy.source, None)
            self.unsettled.add(copy.source)

    def route(self, copy: TableCopy) -> Route:
        route = self._replicat.routes.route(copy.source)
        assert route, "only a mapped table is written"
        return replace(route, target=copy.target) if copy.target and copy.target != route.target else route

    async def follow_routes(self) -> None:
        """Give each stored copy the target that its MAP names now."""
        await self.former.read()
        heirs = find_heirs(self.copies, self._replicat.routes)
        own_rows = dict(self._applier.own_rows)
        for name, copy in self.copies.items():
            route = self._replicat.routes.route(name, copy.partition_of)
            is_elsewhere = route and (copy.renamed_from or copy.keeps_target)
            if copy.target != (target := route.target if route else None) and not is_elsewhere:
                await merge.return_displaced_rows(self._transaction.server, self._replicat.name, copy)
                copy.reroute(target)
                self.note(copy)
            self._by_target[copy.target].append(copy)
            self._rerouted += [copy] if copy.provenance.table not in (None, copy.target) else []
        for former, heir in heirs:
            self.put(heir, own_rows.get(former))

    def copy_of(self, event: TableEvent) -> TableCopy:
        """Return the copy of the event's table, which is new at its first event."""
        name = event.layout.qualified_name
        if name not in self.copies:
            copy = self.copies[name] = self._new_copy(event)
            self._by_target[copy.target].append(copy)
        return self.copies[name]

    def preview(self, event: TableEvent) -> TableCopy:
        """Return the copy of the event's table, or else the one that this event is going to start."""
        if copy := self.copies.get(event.layout.qualified_name):
            return copy
        copy = self._new_copy(event)
        copy.partition_of = event.partition_of
        return copy

    def _new_copy(self, first: TableEvent) -> TableCopy:
        route = self._replicat.routes.route(first.layout.qualified_name, first.partition_of)
        copy = TableCopy(first.layout, route.target if route else None, may_lack_rows=not first.is_empty)
        copy.awaits_first_load = copy.may_lack_rows or first.op == "gap"
        return copy

    def after_early_layouts(self, stored: dict[Name, TableCopy]) -> list[TableCopy]:
        """Return the stored copies that have early layouts in the open transaction, with those applied."""
        copies = []
        for name, events in self._transaction.early.found.items():
            copy = stored.get(name) or self._new_copy(events[0])
            for event in events:
                copy.follow(event)
                copy.partition_of, copy.taken_early = event.partition_of, event.position
            copies.append(copy)
        return copies

    def hold(self, copy: TableCopy, condition: TableCondition, *, is_own_finding: bool = False) -> None:
        """Stop writing the table, which keeps its rows. A gap of one that was never written is no news."""
        if copy.target and (copy.table_oid or is_own_finding):
            log.warning(
                "%s %s is %s: %s", Code.TABLE_STALE.label, copy.layout.name, condition.state, condition.reason
            )
        copy.enter(condition)
        self.note(copy)
        self.left_behind.add(copy)

    def mark_stale(self, copy: TableCopy, reason: str) -> None:
        """Mark a table stale and stop writing it, when the Replicat itself finds that it needs a load."""
        copy.give_up_staging()
        self.hold(copy, copy.condition.after_losing_rows(reason), is_own_finding=True)

    def hold_merge(self, copy: TableCopy, reason: str) -> None:
        """Postpone a merge. Unlike after a gap, the staging table stays and gets further changes."""
        log.warning("%s %s is held: %s", Code.NOT_ALLOWED.label, copy.layout.name, reason)
        copy.state, copy.reason, copy.is_load_staged, copy.merge = TableState.STALE, reason, True, None
        self.note(copy)

    async def bind_before_change(self, copy: TableCopy, later: Layout) -> None:
        """Bind a copy that has had no row yet to a DBA's table, so that the table follows the source's DDL.

        A table that was made after that DDL is left to be found by its names when its rows come. One in
        which the same source has kept rows under an earlier name is known to be older.
        """
        is_bound = any(binding.attnum for binding in copy.bindings)
        if is_bound or not copy.target or copy.state == TableState.NOT_CAPTURED:
            return
        await self._applier.begin()
        table = await self.creation.find(copy.target)
        others = [other for other in self._by_target[copy.target] if other is not copy and other.table_oid]
        is_heir = not copy.mirrors_source and any(c.kind == "rename" for c in later.changes)
        is_heir &= any(0 != other.provenance.relation_id == copy.provenance.relation_id for other in others)
        if table and (is_heir or (not others and column_binding.predates_change(table, copy.layout, later))):
            column_binding.settle(copy, await self.claim_table(copy, copy.target), {})
            copy.owes_ddl = True

    async def claim_table(self, copy: TableCopy, target: Name) -> TargetTable:
        """Find or create the copy's target table. Raise if another captured table is written to it."""
        for other in self._by_target[target]:
            if other is not copy and other.table_oid and not other.derivation.is_apart_from(copy.derivation):
                if other.state != TableState.NOT_CAPTURED:
                    raise shared_target(other, copy, target)
                if other.displaced:
                    await self._transaction.before_ddl(other)
                    await merge.return_displaced_rows(self._transaction.server, self._replicat.name, other)
                other.forget_target()
                self.note(other)
        self._transaction.changed.add(copy.source)
        for parent in filter(None, map(self.copies.get, () if copy.table_oid else copy.layout.inherits)):
            is_wanted = parent.state != TableState.NOT_CAPTURED and copy.source not in parent.parents
            if is_wanted and parent.target and not parent.table_oid:
                await self._claim_parent(parent, parent.target)
        self.unplaced.add(copy.source)
        is_new = not copy.table_oid
        if is_new:
            await self._follow_siblings(copy, target)
        table = await self.creation.find_or_create(copy, target)
        known = [*self._rerouted, *self._by_target[target]] if is_new else []
        for other in copy.departed_from_its_table(known):
            other.begin_provenance()
            if other.provenance.columns:
                other.provenance.move_to(table)
                copy.provenance.inherit(other.provenance)
                self._transaction.changed.add(other.source)
        await self.former.succeed(copy, table)
        return table

    async def _claim_parent(self, parent: TableCopy, target: Name) -> None:
        """Give a parent its table ahead of its child's. A new one is bound, as the child's DDL changes it.

        One that shares its own parent's pending DDL is bound already, and leaves that DDL to the load.
        """
        if not await self.creation.find(target):
            if parent.may_lack_rows and parent.is_written:
                await self.require_filled(parent, target)
            table = await self.claim_table(parent, target)
            if not pending_columns.awaits_ddl(parent, table):
                await self.evolution.follow(parent, table, may_empty=False)
        elif not parent.may_lack_rows:
            await self.claim_table(parent, target)

    async def _follow_siblings(self, copy: TableCopy, target: Name) -> None:
        """Run the DDL that other partitions owe their shared table, since a new one finds columns by name."""
        for other in self._by_target[target]:
            is_due = other.owes_ddl and other.table_oid and other.state != TableState.NOT_CAPTURED
            is_free = not (other.merge or other.derivation.problem) and target in self.evolution.tables
            if is_due and is_free and are_siblings(copy.source, other.source):
                await self.before_shared_ddl(other)
                await self.evolution.follow(other, self.evolution.tables[target], may_empty=False)
                self.note(other)

    async def before_shared_ddl(self, copy: TableCopy) -> None:
        """Have the other copies in the copy's table look at it again, if its DDL is about to change that."""
        if copy.owes_ddl and copy.derivation.may_share and len(sharers := self._by_target[copy.target]) > 1:
            await self._transaction.send_rows()
            await self._applier.wait()
            for other in sharers:
                self.destinations.pop(other.source, None)
                self.unsettled.add(other.source)

    def follow_parents(self, copy: TableCopy, parents: tuple[Name, ...]) -> None:
        """Note what the copy is a partition of. A parent's MAP may take its rows, or give them back."""
        routes, earlier, copy.partition_of = self._replicat.routes, copy.partition_of, parents
        if (route := routes.route(copy.source, parents)) != routes.route(copy.source, earlier):
            self._unlist(copy)
            copy.reroute(route.target if route else None)
            self._by_target[copy.target].append(copy)

    async def prepare_together(self, copies: list[TableCopy], *, for_loads: bool) -> None:
        """Prepare the target tables of several copies at once, which commits. See `TableCreation.prepare`."""
        claims = Counter(copy.target for copy in copies)
        upcoming = [
            UpcomingTable(
                copy.target,
                copy,
                may_create=not copy.table_oid and (for_loads or not copy.may_lack_rows),
            )
            for copy in copies
            if copy.target and claims[copy.target] == 1
            if all(other is copy for other in self._by_target[copy.target])
        ]
        if len(upcoming) > 1:
            await self.creation.prepare(upcoming)

    async def destination(self, name: Name) -> Destination | None:
        """Return where the table's rows go now, if anywhere, after running the DDL that is due."""
        copy = self.copies[name]
        if copy.may_lack_rows and copy.is_written:
            await self.require_filled(copy, self.route(copy).target)
        if name not in self.destinations and (copy.is_written or (copy.staging and copy.stages_before_load)):
            try:
                destination = self.destinations[name] = await self._prepare(copy, self.route(copy))
            except RefusedOldRows:
                structures = self._transaction.structures
                if structures.newest is structures.reached or copy.state != TableState.LIVE:
                    raise
                self.mark_stale(
                    copy, "its new column needs a change of a type that the trail shows only later"
                )
                return None
            destination.takes_plain_loads = name in self.fresh_loads and copy.state == TableState.LOADING
            self.fresh_loads.discard(name)
        return self.destinations.get(name)

    async def begin_staging(self, copy: TableCopy, position: Position) -> None:
        # A table's derived copies share its positions.
        seed = (position, copy.source) if copy.layout.derivation else position
        await staging.begin(self._transaction, copy, staging.name_for(self._replicat.name, seed))
        self.note(copy)

    async def require_filled(self, copy: TableCopy, target: Name) -> None:
        """Mark a table stale if its target is missing or empty, though it had rows when its capture began."""
        await self._applier.begin()
        table = await self.creation.find(target)
        if table is None or (table.is_writable and not await self.creation.has_rows(copy.part_of(table))):
            self.mark_stale(copy, "its target lacks the rows that it had when its capture began")
        else:
            copy.awaits_first_load = False
        copy.may_lack_rows = False

    async def _prepare(self, copy: TableCopy, route: Route) -> Destination:
        if copy.staging:
            await self._applier.wait()
            await self._transaction.read_tables([name := (SCHEMA, copy.staging)])
            if name not in self.evolution.tables:
                raise Restart(f"the table that gathers the load of {copy.layout.name} is gone")
            copy.has_staged_changes |= not copy.mirrors_source
            self._transaction.changed.add(copy.source)
            table, width = self.evolution.tables[name], len(copy.layout.columns)
            return StagingDestination(copy.source, table, width, [], [], CollisionMode.LOADING, copy=copy)
        if copy.owes_ddl:
            await self._applier.begin()
            table = await self.claim_table(copy, route.target)
            await self.before_shared_ddl(copy)
            may_empty = copy.state == TableState.LOADING and copy.has_all_rows and not table.has_relatives
            await self.evolution.follow(copy, table, may_empty=may_empty)
            self.unsettled.add(copy.source)
            self.unplaced.add(copy.source)
        self._transaction.found_empty.discard(route.target)
        table = self.evolution.tables[route.target]
        self.evolution.require_fit(copy, table)
        mode = CollisionMode.RESOLVING if route.failures.handles_collisions else CollisionMode.STRICT
        mode = CollisionMode.LOADING if copy.state != TableState.LIVE else mode
        mode = CollisionMode.STRICT if route.is_history else mode  # no row may replace another
        destination = destination_of(copy, table, route, mode)
        await checksum_checks.track_keys(self._transaction, copy, destination)
        if copy.source in self._transaction.changed:
            self.unsettled.add(copy.source)
        return destination
