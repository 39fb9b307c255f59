"""Applies the trail's table events to the copies, by the rule of `TableCondition`."""

from yb_extract.mapping.keys import may_be_shared
from yb_extract.model.causes import GapCause
from yb_extract.model.names import Name
from yb_extract.model.row_batch import RowBatch, TrailItem
from yb_extract.model.structure import Structure
from yb_extract.postgres.errors import ServerError
from yb_extract.replicat.table_condition import TableCondition
from yb_extract.targets.postgres.load import staged_rows, staging
from yb_extract.targets.postgres.load.loads import Loads
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore
from yb_extract.targets.postgres.renames import TableRenames
from yb_extract.targets.postgres.schema import attempts
from yb_extract.targets.postgres.schema.creation import MOST_TABLES_AT_ONCE
from yb_extract.targets.postgres.schema.parents import ParentTables
from yb_extract.targets.postgres.schema.trees import Trees
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.state import TableState


class TableEvents:
    """Applies layouts, gaps, loads and truncates to the target's tables.

    A layout's DDL runs only when the table is next written or committed, because a gap may follow the layout
    in the trail. An event that needs DDL or a merge counts as applied only once that is done. So after a
    crash any event may be delivered again, and must be safe to repeat.
    """

    def __init__(self, transaction: TargetTransaction, tables: TargetTables, loads: Loads) -> None:
        self._replicat = transaction.replicat
        self._transaction = transaction
        self._tables = tables
        self._loads = loads
        parents = ParentTables(transaction)
        self._renames = TableRenames(transaction, tables, parents)
        self._trees = Trees(transaction, tables, parents, self._renames)
        self._undropped = {name for name, copy in tables.copies.items() if copy.owes_drop}
        self._structure_at_drop = transaction.structures.reached
        self._watched_structure: Structure | None = None

    @property
    def is_inside_rename(self) -> bool:
        """Whether some records of a rename have been taken, and wait for the rest."""
        return self._renames.is_gathering

    async def take(self, event: TableEvent) -> None:
        """Apply one event. The rows before it must have been sent, unless it `is_independent`."""
        if event.renamed_to or event.renamed_from:
            if records := self._renames.gather(event):
                await self._take_rename(records)
        elif copy := self._renames.copy_to_take_back(event):
            await self._transaction.applier.wait()
            self._renames.take_back(copy, event)
            await self._take_by_name(event)
            await self._rename_tables(event)
        else:
            await self._take_by_name(event)

    async def _take_rename(self, records: list[TableEvent]) -> None:
        """Move the copies of a rename. For a table that cannot be followed, its records count by name."""
        transaction, tables, renames = self._transaction, self._tables, self._renames
        await transaction.applier.wait()  # the rows under way are counted by their table's old name
        gaps = [record for record in records if record.renamed_to]
        layouts = {record.renamed_from: record for record in records if record.op == "layout"}
        for gap in gaps:
            copy = tables.copy_of(gap)
            if copy.is_written and not copy.table_oid:  # the target may have it already, under its old name
                await tables.destination(copy.source)
            await tables.bind_before_change(copy, gap.layout)
            transaction.early.take_event(gap, copy)
        followed = [gap for gap in gaps if renames.can_follow(gap)]
        names = {gap.layout.qualified_name for gap in followed}
        for gap in gaps:
            if gap.layout.qualified_name not in names:
                await self._take_by_name(gap)
        renames.move_copies(followed, layouts)
        if moved := {old: layouts[old].layout.qualified_name for old in names}:
            await transaction.applier.begin()
            await ExceptionStore(transaction.connection, transaction.store).rename(moved)
        for record in records:
            if record.renamed_from and record.renamed_from not in names:
                await self._take_by_name(record)
        await self._rename_tables(records[-1])

    async def _rename_tables(self, last: TableEvent) -> None:
        """Rename the moved copies' tables after this event, unless that would split a source transaction."""
        transaction = self._transaction
        transaction.reach(last)
        is_amid_rows = transaction.is_inside_source_transaction and transaction.touched
        if transaction.dialect.has_transactional_ddl or not is_amid_rows:
            await self._renames.finish()

    async def _take_by_name(self, event: TableEvent) -> None:
        tables, copy = self._tables, self._tables.copy_of(event)
        if copy.has_taken(event):
            return
        self._transaction.early.take_event(event, copy)
        if event.op == "truncate":
            await self._loads.truncate(copy, event)
            return
        if copy.outdates_staged_rows(event):
            await self._loads.merge_early(copy, event.position)
        if event.layout != copy.layout or event.state == TableState.NOT_CAPTURED:
            await tables.bind_before_change(copy, event.layout)
        tables.note(copy)
        tables.doubts.check_name(copy, event)
        was_keyed = bool(copy.layout.key)
        old_key, had_unique_keycols = copy.staged_key, self._has_unique_keycols(copy)
        copy.follow(event)
        for left_behind in tables.left_behind.follow(event):
            tables.note(left_behind)
        tables.follow_parents(copy, event.partition_of)
        if copy.staging and copy.staged_key != old_key:
            await self._rekey(copy, event.position, was_keyed=was_keyed)
        due = copy.condition.after(event)
        if event.op == "gap":
            await self._end_first_load(copy, event)
            tables.hold(copy, due)
            may_drop = copy.has_all_rows and "DROPTABLE" in self._replicat.settings.allowed
            if event.is_drop and copy.target and may_drop:
                copy.owes_drop = True
                await self._drop(copy)
            elif event.state == TableState.NOT_CAPTURED and not event.is_drop:
                self._watch_for_drop(copy, f"pg_class:{event.relation_id}")
        elif event.op == "load_begin" and copy.target:
            await self._trees.loosen()
            await self._loads.begin(copy, copy.target, event)
            tables.note(copy)
            await self._trees.loosen()  # a table that was there already may have an old bound
        elif event.op == "load_end" and due.state != copy.state and not copy.is_load_staged:
            await self._trees.loosen()
            await self._loads.end(copy, event)
        elif event.op == "layout" and due.state != copy.state:
            copy.enter(due)
        elif event.op == "layout" and had_unique_keycols and self._may_have_replaced_rows(copy):
            tables.mark_stale(copy, "its KEYCOLS are no longer unique, so it needs a load")
        tables.note(copy)

    async def _end_first_load(self, copy: TableCopy, gap: TableEvent) -> None:
        """Note a gap after a copy's first rows. The row store forgets those, so their changes may be lost."""
        is_in_trail = gap.cause is GapCause.MISSED_CHANGES and not gap.is_for_whole_rows
        if copy.awaits_first_load and is_in_trail and not copy.mirrors_source:
            await self._transaction.applier.wait()
            own = self._transaction.applier.own_rows.get(copy.source)
            copy.awaits_first_load = not (copy.staging or (own and own.count))

    def needs_its_table(self, item: TrailItem) -> bool:
        """Tell whether the item begins a load, or has a load's first rows."""
        if type(item) is not RowBatch:
            return item.op == "load_begin"
        copy = self._tables.copies[item.table]
        return copy.is_loading_in_place and copy.owes_ddl

    async def prepare_loads(self, items: list[TrailItem], start: int) -> int:
        """Prepare the tables of the next loads together. Return the index at which to look ahead again.

        A table is left out if it gets rows or another layout between `start` and the item that needs it.
        """
        await self._trees.loosen()
        copies: dict[Name, TableCopy] = {}
        wanted: list[TableCopy] = []
        passed: set[Name] = set()
        index = start
        while index < len(items) and len(wanted) < MOST_TABLES_AT_ONCE:
            item, index = items[index], index + 1
            if type(item) is RowBatch:
                if (
                    item.table not in passed
                    and item.table in self._tables.copies
                    and self.needs_its_table(item)
                ):
                    wanted.append(self._tables.copies[item.table])
                passed.add(item.table)
            elif item.op == "structure" or (type(item) is TableEvent and self._moves_a_copy(item)):
                break  # what follows may need other tables than the target has now
            elif type(item) is TableEvent and item.op == "load_end" and self._tables.preview(item).staging:
                break  # its merge commits, and may take long
            elif type(item) is TableEvent and (name := item.layout.qualified_name) not in passed:
                copy = copies[name] = copies.get(name) or self._tables.preview(item)
                is_unchanged = (item.layout, item.partition_of) == (copy.layout, copy.partition_of)
                if is_unchanged and _begins_load(item, copy):
                    wanted.append(copy)
                if not is_unchanged or item.op not in ("layout", "gap"):
                    passed.add(name)
        await self._tables.prepare_together(wanted, for_loads=True)
        return index

    def _moves_a_copy(self, event: TableEvent) -> bool:
        may_come_back = event.cause is GapCause.REPLACED
        return bool(event.renamed_to or may_come_back or self._renames.copy_to_take_back(event))

    def is_independent(self, event: TableEvent) -> bool:
        """Tell whether the event may be applied while load rows that precede it are still unsent."""
        copy = self._tables.preview(event)
        if copy.staging or copy.displaced or event.layout != copy.layout:
            return False
        if event.op == "load_begin":
            return copy.target in self._transaction.found_empty
        return event.op == "load_end" and copy.state == TableState.LOADING

    def _has_unique_keycols(self, copy: TableCopy) -> bool:
        route = self._replicat.routes.route(copy.source)
        return route is not None and not may_be_shared(copy.layout, route.key_columns)

    def _may_have_replaced_rows(self, copy: TableCopy) -> bool:
        """Tell whether a row may have overwritten another before the trail showed KEYCOLS as non-unique."""
        if not copy.is_written or self._has_unique_keycols(copy):
            return False
        return self._tables.route(copy).failures.handles_collisions or copy.is_loading_in_place

    async def _rekey(self, copy: TableCopy, position: Position, *, was_keyed: bool) -> None:
        if copy.has_staged_changes:  # a partial row names its row in the target by the old key
            await staging.discard_partial_rows(self._transaction, copy, position)
        outcome = await self._transaction.attempt(staged_rows.rekey(copy, was_keyed=was_keyed))
        if isinstance(outcome, ServerError):
            self._tables.mark_stale(copy, "its load does not fit its new key, so it needs a reload")

    async def _drop(self, copy: TableCopy) -> None:
        """Drop a dropped table's copy. If something still depends on it, that is tried again later."""
        transaction = self._transaction
        await transaction.applier.begin()
        await transaction.read_tables([target := copy.target or ("", "")])
        table = transaction.tables.get(target)
        if table and table.oid == copy.table_oid:
            await transaction.before_ddl(copy)
            statement = f"DROP TABLE {table.sql_name}"
            if refusal := await attempts.attempt(transaction, [statement]):
                copy.misplaced = f"it was dropped at the source, and cannot be here: {refusal}; {statement}"
                self._undropped.add(copy.source)
                return
            del transaction.tables[target]
            transaction.forget_prepared()  # its partitions are gone too
        copy.owes_drop = False
        if target not in transaction.tables:
            copy.forget_target()

    def _watch_for_drop(self, copy: TableCopy, id: str) -> None:
        """Remember a table that has left the capture, since only a structure will show its drop."""
        reached = self._transaction.structures.reached
        if copy.table_oid and (id in reached.objects or id in reached.unrecorded):
            copy.departed_as, self._watched_structure = (reached.generation, id), None

    def _notice_drops(self) -> None:
        """Note the drops of tables that had left the capture. Only one that lost its name is dropped here."""
        newest = self._transaction.structures.newest
        if newest is self._watched_structure or not newest.is_current:
            return
        self._watched_structure = newest
        for copy in self._tables.copies.values():
            generation, id = copy.departed_as or (0, "")
            if generation != newest.generation or id in newest.objects or id in newest.unrecorded:
                continue
            cause = GapCause.DROPPED if copy.cause is GapCause.REPLACED else GapCause.GONE
            copy.enter(TableCondition(TableState.NOT_CAPTURED, "it was dropped", cause))
            self._tables.note(copy)
            if (
                cause is GapCause.DROPPED
                and copy.has_all_rows
                and "DROPTABLE" in self._replicat.settings.allowed
            ):
                copy.owes_drop = True
                self._undropped.add(copy.source)

    async def _retry_drops(self) -> None:
        """Try the refused drops again, for as long as one succeeds, since tables may depend on each other."""
        while names := self._undropped:
            self._undropped = set()
            for copy in [self._tables.copies[name] for name in sorted(names)]:
                if copy.owes_drop:
                    await self._drop(copy)
                    self._tables.note(copy)
            if len(self._undropped) == len(names):
                break

    async def settle(self) -> None:
        """Run the pending DDL of tables that got no rows, and the merges that are due, before a commit."""
        tables, applier = self._tables, self._transaction.applier
        await applier.wait()
        for copy in [tables.copies[name] for name in applier.tables_lacking_rows]:
            if copy.state == TableState.LIVE:
                tables.mark_stale(copy, "a partial update found no row, so it needs a load")
        await self._renames.finish()
        self._notice_drops()
        await self._trees.loosen()
        reached = self._transaction.structures.reached
        if tables.unsettled or reached is not self._structure_at_drop:
            self._structure_at_drop = reached
            await self._retry_drops()
        tables.unsettled |= self._loads.retries
        self._loads.retries = set()
        unsettled = [tables.copies[name] for name in sorted(tables.unsettled)]
        has_merges = any(copy.is_load_staged and copy.state == TableState.LOADING for copy in unsettled)
        for start in range(0, len(unsettled), MOST_TABLES_AT_ONCE):
            copies = unsettled[start : start + MOST_TABLES_AT_ONCE]
            new = [
                c
                for c in copies
                if c.owes_ddl and (c.is_loading_in_place or (c.is_written and not c.table_oid))
            ]
            if not has_merges:  # which may have to commit together with the rows
                await tables.prepare_together(new, for_loads=False)
            for copy in copies:
                if not copy.target:
                    await tables.former.adopt_unmapped(copy)
                if not await self._loads.merge_if_due(copy) and copy.owes_ddl and not copy.staging:
                    await tables.destination(copy.source)
        if self._loads.retries:
            await self.settle()
        await self._trees.tighten()


def _begins_load(event: TableEvent, copy: TableCopy) -> bool:
    is_skipped = event.is_optional and copy.state == TableState.LIVE and bool(copy.table_oid)
    return event.op == "load_begin" and not is_skipped
