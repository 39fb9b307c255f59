"""Runs loads and TRUNCATEs. An empty table is loaded in place; any other load is staged and then merged."""

import logging

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, YbxError
from yb_extract.mapping.map_rules import Route
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.replicat.table_condition import LIVE, stale
from yb_extract.targets.postgres.apply.conversion import refused_attnum
from yb_extract.targets.postgres.apply.destination import Destination, fields_of
from yb_extract.targets.postgres.apply.failures import changed_value
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.apply.value_checks import computed_check
from yb_extract.targets.postgres.columns.clearing import Clearing
from yb_extract.targets.postgres.load import checksum_checks, merge, staged_rows, staging, summing
from yb_extract.targets.postgres.load.reloads import MergeHeld, Reloads
from yb_extract.targets.postgres.load.unmerged import EARLY_CHANGE
from yb_extract.targets.postgres.schema import ddl_plan
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class Loads:
    """Begins and ends the loads of one session."""

    def __init__(self, transaction: TargetTransaction, tables: TargetTables) -> None:
        self._connection = transaction.connection
        self._transaction = transaction
        self._applier = transaction.applier
        self._tables = tables
        self._evolution = tables.evolution
        self._memory = transaction.memory
        self.reloads = Reloads(transaction, tables.evolution)
        self.clearing = Clearing(transaction, tables.evolution, self.reloads)
        self.retries: set[Name] = set()
        """The tables with a postponed merge that is worth another try before the next commit."""

    async def begin(self, copy: TableCopy, target: Name, event: TableEvent) -> None:
        """Start a load, unless it is optional and the copy is live."""
        if event.is_optional and copy.may_lack_rows:
            await self._tables.require_filled(copy, target)
        if event.is_optional and copy.state == TableState.LIVE:
            return
        await self._applier.begin()
        self._tables.fresh_loads.discard(copy.source)
        copy.enter(stale(event.reason))  # as DDL may commit this before the load can begin
        table = await self._tables.claim_table(copy, target)
        self._evolution.require_fit(copy, table)
        await self.clearing.before_load(copy)
        await self._applier.begin()
        table = self._evolution.tables[target]
        # A load tries each discarded row again, unless the source no longer has it and the copy should.
        if copy.discards and (copy.mirrors_source or await self.reloads.has_permit(copy)):
            await self._tables.forget_discards(copy, keeps_doubt=copy.mirrors_source)
        if copy.derivation.is_history:  # it records the load, and replaces nothing
            copy.state = TableState.LOADING
            self._tables.fresh_loads.add(copy.source)
            return
        if not (has_rows := await self._tables.creation.has_rows(copy.part_of(table))):
            copy.has_foreign_rows, self._applier.own_rows[copy.source] = False, RowChecksum()
        if copy.staging:  # an earlier load has left it
            await self._transaction.read_tables([(SCHEMA, copy.staging)])
        if (SCHEMA, copy.staging) not in self._evolution.tables:
            copy.drop_staging()
            # Only a merge takes care of displaced rows, and of the relatives' rows when a type changes.
            if has_rows or copy.displaced or (table.has_relatives and ddl_plan.plan(copy, table).retypes):
                await self._tables.begin_staging(copy, event.position)
            copy.drops_indexes = not (copy.staging or copy.derivation.may_share)
            self._tables.fresh_loads.add(copy.source)
        elif not (copy.layout.key or copy.former_keys):  # an unfinished load's rows would add to this one's
            async for step in staging.steps(self._transaction, copy):
                rows = f"{sql.name(SCHEMA, copy.staging)} s WHERE {step} AND NOT {EARLY_CHANGE}"
                await self._transaction.run([f"DELETE FROM {rows}"])
        elif not copy.layout.key:  # so would all that it has, and only tombstones are kept
            tombstones = f"SELECT * FROM {sql.name(SCHEMA, copy.staging)} WHERE cells IS NULL"
            former_keys = copy.former_keys
            copy.give_up_staging()
            await self._tables.begin_staging(copy, event.position)
            copy.former_keys = former_keys
            await self._transaction.run([f"INSERT INTO {sql.name(SCHEMA, copy.staging)} {tombstones}"])
        if copy.derivation.soft_delete:
            await self._mark_deleted(copy, event, marks_staged=not copy.layout.keeps_rows)
        copy.state = TableState.LOADING

    async def _mark_deleted(self, copy: TableCopy, event: TableEvent, *, marks_staged: bool) -> None:
        """Have SOFTDELETE give the event's time to each row that is alive, unless the row comes again."""
        time = event.time.isoformat(" ")
        copy.missed_at = copy.missed_at if copy.is_truncated else time
        if copy.staging and marks_staged:
            place = [cell.name for cell in copy.staged_columns].index(copy.derivation.soft_delete)
            marker, table = f"cells[{place + 1}]", sql.name(SCHEMA, copy.staging)
            marking = f"UPDATE {table} s SET {marker} = {sql.literal(time)} WHERE {marker} IS NULL"
            async for step in staging.steps(self._transaction, copy):
                await self._transaction.run([f"{marking} AND copies > 0 AND {step}"])

    async def end(self, copy: TableCopy, event: TableEvent) -> None:
        """Finish a load. One that was staged is merged now."""
        if not copy.staging:
            self._go_live(copy, "is loaded")
        elif refusal := await self._merge(copy, event.position):
            raise RowProblem(refusal.code, refusal.message, refusal.fix, event)
        copy.is_loaded = True

    async def truncate(self, copy: TableCopy, event: TableEvent) -> None:
        """Empty a table. Where a DELETE may not or cannot do that, it is a staged load of no rows."""
        destination = await self._tables.destination(copy.source)
        if not copy.derivation.keeps_old_rows:
            await self._tables.forget_discards(copy)
        if not destination and (copy.mirrors_source or copy.state != TableState.STALE):
            return
        may_delete = not copy.staging and copy.has_all_rows
        if destination and may_delete and await self._delete_all(copy, destination):
            return
        if copy.derivation.soft_delete:
            await self._mark_deleted(copy, event, marks_staged=True)
        if destination and not (copy.derivation.soft_delete and copy.staging):
            await self._tables.begin_staging(copy, event.position)
        self._memory.tried_merges.pop(copy.source, None)  # what held an earlier merge may not hold this one
        copy.is_truncated, copy.drops_indexes, copy.merge = True, False, None
        if copy.state == TableState.LIVE:
            copy.state, copy.reason, copy.is_load_staged = TableState.LOADING, "it was truncated", True
        self._tables.note(copy)

    async def _delete_all(self, copy: TableCopy, destination: Destination) -> bool:
        """Delete all rows if they are few enough and all ours. Return whether that was so."""
        await self._applier.begin()
        table, own = destination.table, self._applier.own_rows.get(copy.source)
        beyond = f"SELECT FROM {table.only_name} OFFSET {merge.MOST_ROWS_AT_ONCE} LIMIT 1"
        if self._transaction.dialect.expires_snapshots and await self._connection.query(beyond):
            return False
        await self._connection.query("SAVEPOINT emptying")
        rows, key_sum = await summing.delete_rows(self._transaction, table, own or RowChecksum())
        if rows and not (own and own.has_sum(key_sum) and rows == own.count):
            await self._connection.query("ROLLBACK TO emptying; RELEASE emptying")
            return False
        await self._connection.query("RELEASE emptying")
        self._applier.own_rows[copy.source] = RowChecksum()
        await checksum_checks.track_keys(self._transaction, copy, destination)
        self._transaction.note_rows(copy.source)
        log.info("%s is truncated; rows removed: %d", table.display_name, rows)
        return True

    async def merge_early(self, copy: TableCopy, position: Position) -> None:
        """Merge what a copy that keeps rows has staged so far, because its table is about to change.

        Those rows then go through the change like all its others. If they cannot be merged, they are saved.
        """
        is_due = copy.state == TableState.LOADING
        copy.enter(stale("it has changed during its load, so it needs another") if is_due else copy.condition)
        if copy.staging and not (copy.uncleared or copy.remasked_key):
            copy.is_merging_early = True
            outcome = await self._try_merge(copy, position)
            copy.is_merging_early = False
            if isinstance(outcome, str):
                log.info("%s has got its staged changes; %s", display_name(*copy.target or ()), outcome)
                copy.drop_staging()
                copy.is_truncated, copy.displaced = False, ""
            elif not isinstance(outcome, MergeHeld):
                raise Restart(f"the target refused the staged changes of {copy.layout.name}")
        copy.give_up_staging()
        copy.merge = None
        self._tables.note(copy)

    async def _merge(self, copy: TableCopy, position: Position) -> YbxError | None:
        """Merge a staged load, or postpone that if it may not run. Return the error for a refused row."""
        if copy.is_partly_counted:
            self._tables.mark_stale(copy, "its merge was cut short, and needs another load as it has no key")
            return None
        await self._applier.begin()
        if spending := self._transaction.take_spent_permits():
            await self._transaction.run(spending)
        outcome = await self._try_merge(copy, position)
        if isinstance(outcome, MergeHeld):
            self._tables.hold_merge(copy, f"{outcome.message}; {outcome.fix}")
        elif isinstance(outcome, YbxError):
            return outcome
        else:
            self._go_live(copy, f"is {'truncated' if copy.is_truncated else 'loaded'}; {outcome}")
            self._retry_relatives(self._evolution.tables[self._tables.route(copy).target])
        return None

    async def _try_merge(self, copy: TableCopy, position: Position) -> str | YbxError:
        """Return the merge's summary, or else why it is held, or the error for a refused row."""
        route = self._tables.route(copy)
        await self._applier.begin()
        self._transaction.forget_prepared()
        table = await self._tables.claim_table(copy, route.target)
        await self._tables.before_shared_ddl(copy)
        copy.state = copy.state if copy.is_merging_early else TableState.LOADING
        if copy.source not in self._memory.tried_merges:
            merge.forget_differences(copy)
        is_permitted = self._memory.tried_merges[copy.source] = await self.reloads.is_permitted(copy)
        try:
            if obstacle := await self.clearing.before_load(copy):
                raise obstacle
            await self._applier.begin()
            table = self._evolution.tables[route.target]
            await self._check_computed_columns(copy, table, route)
            return await self.reloads.merge(copy, table, route, position, is_permitted=is_permitted)
        except MergeHeld as held:
            return held
        except YbxError as error:
            if not (isinstance(error, RowProblem) or is_about_a_row(error)):
                raise
            message = f"the load of {copy.layout.name} does not fit {table.display_name}: {error.message}"
            self._memory.refused_merges[copy.source] = message
            fix = "see `yb-extract schema diff NAME`, and fix the target"
            return error if isinstance(error, RowProblem) else YbxError(Code.ROW_REFUSED, message, fix)

    def _retry_relatives(self, table: TargetTable) -> None:
        """Retry the postponed merges of relatives, which may have waited for this merge's type change."""
        for copy, _ in self._transaction.members(table) if table.has_relatives else ():
            if copy.is_load_staged and copy.owes_ddl:
                self._memory.tried_merges.pop(copy.source, None)
                self.retries.add(copy.source)

    async def _check_computed_columns(self, copy: TableCopy, table: TargetTable, route: Route) -> None:
        """Check the columns that the target generates, since a merge neither compares nor writes them."""
        fields, cells = fields_of(copy, table, route), staged_rows.cells_of(copy.staged_columns, "cells")
        texts = {field: f"convert_from({cells[name]}, 'UTF8')" for name, field in fields.items()}
        rows = f"{sql.name(SCHEMA, copy.staging)} s WHERE copies > 0 AND NOT {staged_rows.IS_PARTIAL}"
        for name, field in fields.items():
            if field.column.is_generated and name not in copy.once_generated:
                outcome = await self._transaction.attempt([computed_check(table, [field], texts, rows)])
                if isinstance(outcome, ServerError) and refused_attnum(outcome.verbatim):
                    failure = changed_value(table, field)
                    raise MergeHeld(failure.cause, failure.fix)

    def _go_live(self, copy: TableCopy, outcome: str) -> None:
        self._transaction.spent_permits.add(copy.source)
        copy.drop_staging()
        copy.enter(LIVE)
        copy.has_foreign_rows, copy.displaced = False, ""
        self._tables.note(copy)
        log.info("%s %s", display_name(*self._tables.route(copy).target), outcome)

    async def _is_merge_due(self, copy: TableCopy) -> bool:
        """Tell whether to merge now. A postponed merge is tried once per process, and once permitted."""
        was_permitted = self._memory.tried_merges.get(copy.source)
        if copy.state == TableState.LOADING or was_permitted is None:
            return True
        return not was_permitted and await self.reloads.is_permitted(copy)

    async def notice_permits(self) -> None:
        """Make the next commit run the postponed merges that have since been permitted."""
        for copy in self._tables.copies.values():
            if copy.is_load_staged and await self._is_merge_due(copy):
                self._tables.unsettled.add(copy.source)

    async def merge_if_due(self, copy: TableCopy) -> bool:
        """Merge a fully staged load if that is due, and return whether it was.

        Call it between source transactions. It is for merges that no `load_end` will start.
        """
        if not (copy.is_load_staged and await self._is_merge_due(copy)):
            return False
        if await self._merge(copy, self._transaction.reached or Position(0, 0, 0)):
            raise Restart(f"the target refused the merge of {copy.layout.name}")
        return True
