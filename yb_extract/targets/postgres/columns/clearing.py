"""Clears the values that a target table got before their column was excluded or masked.

A load replaces the values of the rows that the source still has. So for a new mask, only a copy that keeps
other rows is cleared. Each step is safe to repeat, and the copy's `Provenance` says what is left to do.
"""

import logging
from collections.abc import Collection

from msgspec.structs import replace

from yb_extract.model.derived import Scope, are_siblings, source_of
from yb_extract.model.layout import display_name
from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.columns.retyping import run_in_steps
from yb_extract.targets.postgres.connection import Unalterable
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.load.reloads import MergeHeld, Reloads, deletion_advice
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore
from yb_extract.targets.postgres.schema.evolution import SchemaEvolution
from yb_extract.targets.postgres.table_state import TableCopy, scope_condition
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class Clearing:
    """Clears columns for one session. Its methods commit, so call them between source transactions."""

    def __init__(self, transaction: TargetTransaction, evolution: SchemaEvolution, reloads: Reloads) -> None:
        self._transaction, self._evolution, self._reloads = transaction, evolution, reloads

    async def run_due(self, copy: TableCopy) -> None:
        """Clear what can be cleared now."""
        if copy.provenance.newly_hidden:
            await self._clear_outside_tables(copy)
        if not (copy.provenance.columns and copy.table_oid and copy.target in self._transaction.tables):
            return
        exposed = copy.provenance.exposed - copy.uncleared
        if copy.state == TableState.LIVE and (replaced := exposed | copy.remasked_key):  # by the last load
            await self._clear_own_tables(copy, exposed)
            await self._note_cleared(copy, replaced)
        if copy.uncleared and (obstacle := await self._clear(copy)):
            log.warning("%s waits to be cleared: %s", copy.layout.name, obstacle.message)

    async def before_load(self, copy: TableCopy) -> MergeHeld | None:
        """Clear a copy that keeps rows. Return why that was not possible, in which case no merge may run.

        After a merge, nothing would tell the values that a mask hides from the masked ones.
        """
        if not (copy.keeps_earlier_rows and (copy.uncleared or copy.remasked_key)):
            return None
        obstacle = await self._clear(copy)
        return obstacle if copy.remasked_key or not copy.uncleared.isdisjoint(copy.written_columns) else None

    def _table(self, copy: TableCopy) -> TargetTable:
        return self._transaction.tables[copy.target or ("", "")]

    async def _clear(self, copy: TableCopy) -> MergeHeld | None:
        """Clear the columns that can be, and return what stands in the way of the others."""
        transaction, table, written = self._transaction, self._table(copy), copy.written_columns
        await self._note_cleared(copy, ())
        await self._clear_own_tables(copy, copy.uncleared)
        departed = copy.departed_from_its_table(transaction.copies.values())
        own_rows, has_own = transaction.applier.own_rows, await self._has_rows(copy, copy.derivation.scope)
        former = [scope for scope in self._former_scopes(copy, departed) if await self._has_rows(copy, scope)]
        if not (has_own or copy.is_written_in_place):
            own_rows[copy.source] = RowChecksum()
        if not (has_own or former):
            await self._note_cleared(copy, copy.uncleared | copy.remasked_key, departed)
            return None
        if copy.uncleared and (objection := await self._objection(copy, departed, former, has_own=has_own)):
            return objection
        scopes = [copy.derivation.scope, *former]
        rows = " OR ".join(scope_condition(scope, table, copy.derivation.scope) for scope in scopes)
        primary = {attnum for index in table.unique_indexes if index.is_primary for attnum in index.attnums}
        obstacle, remasked_key, uncleared = None, copy.remasked_key, copy.uncleared
        for column in table.columns:
            cause = "it is in their key" if column.attnum in remasked_key else ""
            if column.attnum in uncleared and not cause:
                if column.attnum in primary - written.keys():
                    continue  # the load gives the table its new key
                if not (cause := await self._clear_column(copy, column, rows)):
                    await self._note_cleared(copy, [column.attnum], departed)
            obstacle = obstacle or (_unclearable(table, column, cause, rows) if cause else None)
        return obstacle

    def _former_scopes(self, copy: TableCopy, departed: list[TableCopy]) -> list[Scope]:
        """Return the scopes of the table's rows that no MAP writes any more."""
        copies = (other for other in self._transaction.copies.values() if other.target == copy.target)
        in_use = {other.derivation.scope for other in copies if other.state != TableState.NOT_CAPTURED}
        scopes = {
            scope for one in (copy, *departed) for scope in (one.derivation.scope, *one.provenance.scopes)
        }
        return sorted(scopes - in_use - {copy.derivation.scope})

    async def _has_rows(self, copy: TableCopy, scope: Scope) -> bool:
        rows = scope_condition(scope, table := self._table(copy), copy.derivation.scope)
        return await catalog.has_rows(self._transaction.connection, replace(table, scope=rows))

    async def _objection(
        self, copy: TableCopy, departed: list[TableCopy], former: list[Scope], *, has_own: bool
    ) -> MergeHeld | None:
        """Return an error if clearing would reach others' rows without permission."""
        table = self._table(copy)
        partitions = {other.derivation.scope for other in departed if are_siblings(copy.source, other.source)}
        if not (partitions.issuperset(former) or await self._reloads.is_permitted(copy)):
            return MergeHeld(f"{table.display_name} has rows of an earlier MAP or source")
        is_checked = has_own and copy.source in self._transaction.applier.own_rows
        return await self._reloads.objection(copy, table) if is_checked else None

    async def _note_cleared(
        self, copy: TableCopy, attnums: Collection[int], departed: Collection[TableCopy] = ()
    ) -> None:
        """Commit that these columns have no values from before their present masks."""
        for one in (copy, *departed):
            one.begin_provenance()
            one.provenance.columns = {n: c for n, c in one.provenance.columns.items() if n not in attnums}
            self._transaction.changed.add(one.source)
        copy.record_sources(attnums)
        await self._transaction.commit()

    async def _clear_outside_tables(self, copy: TableCopy) -> None:
        """Clear the saved rows that no target column accounts for, also those of a MAP that is gone.

        They are known only by their source columns' names, so a column that was renamed since is cleared too.
        """
        transaction, provenance, source = self._transaction, copy.provenance, source_of(copy.source)
        shown = provenance.safe_names
        ended = (c for c in transaction.copies.values() if not c.target and source_of(c.source) == source)
        exceptions = ExceptionStore(transaction.connection, transaction.store)
        for one in (copy, *ended):
            safe = {
                name for name in one.layout.column_names if shown.issuperset(one.derivation.inputs_of(name))
            }
            await exceptions.keep_only(one, safe | shown - set(one.layout.column_names), provenance.since)
            hidden = dict.fromkeys(provenance.newly_hidden | provenance.freed_names, True)
            for load in () if one is copy else one.unmerged:  # it gets no events of its own
                load.exclude(hidden, one.derivation, provenance.freed_names)
            for table, columns in one.former_removals.items():
                for name in (name for name, sources in columns.items() if not shown.issuperset(sources)):
                    dropping = (
                        f"ALTER TABLE IF EXISTS {sql.name(SCHEMA, table)} DROP IF EXISTS {sql.name(name)}"
                    )
                    await transaction.connection.query(dropping)
        provenance.newly_hidden = set()
        transaction.changed.add(copy.source)
        await transaction.commit()

    async def _clear_own_tables(self, copy: TableCopy, attnums: set[int]) -> None:
        """Clear some columns in the rows that were refused, or that merges have removed or displaced.

        Generated columns are cleared too, since they may show those values and are never restored.
        """
        if not attnums:
            return
        connection, table = self._transaction.connection, self._table(copy)
        safe = [name for attnum, name in copy.written_columns.items() if attnum not in attnums]
        shown = {*safe, *(source for name in safe for source in copy.derivation.inputs_of(name))}
        await ExceptionStore(connection, self._transaction.store).keep_only(
            copy, shown, copy.provenance.since
        )
        cleared = attnums | {column.attnum for column in table.columns if column.is_generated}
        types = {column.attnum: column.base_type for column in table.columns}
        for name, columns in copy.removals.items():
            for attnum in columns.keys() & cleared:
                # The column is added again, since the logged statement that restores the rows names it.
                saved = sql.name(columns[attnum])
                emptying = f"DROP IF EXISTS {saved}, ADD {saved} {types.get(attnum, 'text')}"
                await connection.query(f"ALTER TABLE IF EXISTS {sql.name(SCHEMA, name)} {emptying}")
        for attnum in cleared if copy.displaced else ():
            nulls = f"cells[{attnum}] = NULL, changed[{attnum}] = NULL"
            await connection.query(f"UPDATE {sql.name(SCHEMA, copy.displaced)} SET {nulls}")

    async def _clear_column(self, copy: TableCopy, column: TargetColumn, rows: str) -> str:
        """Set a column to NULL in the rows that meet a condition. Return why that is refused, if it is."""
        if column.is_generated:
            return ""
        name, table, transaction = sql.name(column.name), self._table(copy), self._transaction
        is_written = column.attnum in copy.written_columns and copy.state != TableState.NOT_CAPTURED
        if column.not_null and is_written:
            return "it is NOT NULL"
        await checksum_checks.before_clearing(transaction, table, [column.name])
        if column.not_null:
            rules = ["IDENTITY"] * column.is_identity + ["NOT NULL"]
            await self._evolution.run([f"{table.alter(column)} ALTER {name} DROP {r}" for r in rules], table)
            await self._evolution.reread(table)
        clearing = f"UPDATE {table.only_name} SET {name} = NULL WHERE num_nulls({name}) = 0 AND ({rows})"
        clearing += f" AND {_before_mask(copy, table, column)}"
        try:
            count = await run_in_steps(transaction, copy, table, lambda step: f"{clearing} AND {step}")
        except Unalterable as refusal:
            if not refusal.is_about_a_row:
                raise
            await transaction.applier.roll_back()
            return f"a constraint refuses NULL ({refusal.sqlstate})"
        await transaction.commit()
        log.info("%s: values cleared from %s: %d", table.display_name, display_name(column.name), count)
        return ""


def _before_mask(copy: TableCopy, table: TargetTable, column: TargetColumn) -> str:
    """Build the condition for the rows that are older than a column's mask. Only a history has newer ones."""
    written, since = copy.written_columns, copy.provenance.since
    positions = [c.name for c in table.columns if written.get(c.attnum) == copy.derivation.position_column]
    if not (positions and since and column.attnum in written):
        return "true"
    return f'({sql.name(positions[0])}::text COLLATE "C" >= {sql.literal(str(since))}) IS NOT TRUE'


def _unclearable(table: TargetTable, column: TargetColumn, cause: str, rows: str) -> MergeHeld:
    return MergeHeld(
        f"{table.display_name} keeps rows from before its masks, exclusions or MAP changed, and their "
        f"{display_name(column.name)} cannot be cleared, as {cause}",
        f"undo the change; or {deletion_advice(table, rows)}",
    )
