"""Runs the DDL that removes or rebuilds something, after the commit that calls for it.

Each step is worked out from the stored state, so a crash at any point only leaves it for the next session.
"""

import logging
from dataclasses import dataclass, field

from yb_extract.model.names import Name
from yb_extract.model.structure import Kind
from yb_extract.postgres import sql
from yb_extract.targets.postgres.apply.destination import key_names
from yb_extract.targets.postgres.columns.clearing import Clearing
from yb_extract.targets.postgres.connection import Unalterable
from yb_extract.targets.postgres.load import staging
from yb_extract.targets.postgres.schema import ddl_plan
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.schema.evolution import SchemaEvolution
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


@dataclass
class DeferredDdl:
    """Runs one session's deferred DDL."""

    _transaction: TargetTransaction
    _evolution: SchemaEvolution
    _clearing: Clearing
    is_due: bool = field(default=False, init=False)
    """Whether the source's structure has changed since `run_due` last ran."""

    def __post_init__(self) -> None:
        self._transaction.before_loosening.append(self._follow_structure)

    async def _follow_structure(self) -> None:
        self.is_due = True
        self._evolution.obstacles.source.note_former_objects()
        for copy in list(self._transaction.copies.values()):
            await self._evolution.upkeep.follow_structure(copy, only_loosens=True)

    async def run_due(self, unsettled: set[Name]) -> set[Name]:
        """Run all that is due, outside any transaction. Return the copies that it has changed."""
        transaction, evolution = self._transaction, self._evolution
        replicat, indexes, copies = transaction.replicat, evolution.indexes, transaction.copies.values()
        for copy in (transaction.copies[name] for name in sorted(unsettled)):
            await self._clearing.run_due(copy)
        changed = {copy.source for copy in copies if copy.unmerged}
        for source in changed:
            await staging.keep_unmerged(transaction.connection, transaction.copies[source])
        in_use = {name for copy in copies for name in (copy.staging, copy.displaced)}
        await staging.drop_unused(transaction.connection, replicat.name, in_use)
        loading = {copy.target for copy in copies if copy.is_loading_in_place}
        rebuilt = await indexes.rebuild_due(lambda table: table not in loading, transaction.workers)
        due = [
            (copy, evolution.tables[copy.target])
            for copy in copies
            if copy.drops_indexes or copy.owes_key or copy.owes_not_null or copy.target in rebuilt
            if copy.target in evolution.tables
        ]
        indexed = await indexes.with_secondary_indexes([table for copy, table in due if copy.drops_indexes])
        for copy, known in due:
            table = evolution.tables.get(known.name)  # a relative's DDL may have changed it
            route = replicat.routes.route(copy.source)
            if not (table and route):
                continue
            is_live = copy.state == TableState.LIVE
            owes_rules = not copy.owes_ddl and (copy.owes_key or (is_live and copy.owes_not_null))
            if copy.drops_indexes and table.oid in indexed and transaction.dialect.prints_whole_indexes:
                bound = bound_columns(copy, table)
                key = [bound[name].attnum for name in key_names(copy.layout, route) if name in bound]
                await indexes.drop_for_load(table, index.name if (index := table.index_for(key)) else "")
            if owes_rules:
                await self._add_rules(copy, table)
            if copy.drops_indexes or owes_rules or table.name in rebuilt:
                copy.drops_indexes = False
                changed.add(copy.source)
            if owes_rules:
                await evolution.reread(table)
            elif table.oid in indexed or table.name in rebuilt:  # its indexes are not its relatives'
                await transaction.read_tables([table.name])
        return changed | await self._settle_columns(unsettled)

    async def _settle_columns(self, unsettled: set[Name]) -> set[Name]:
        """Run the DDL for columns that has waited for rows or a structure. Return the copies concerned."""
        transaction, evolution = self._transaction, self._evolution
        evolution.obstacles.source.note_former_objects()
        may_drop = "DROPCOLUMN" in transaction.replicat.settings.allowed
        concerned: set[Name] = set()
        dropping: list[tuple[TableCopy, TargetTable]] = []
        for name, copy in transaction.copies.items():
            if self.is_due or name in unsettled:
                await evolution.upkeep.follow_structure(copy)
            if self.is_due and (copy.layout.generated or copy.columns.generated):
                concerned.add(name)
            table = evolution.tables.get(copy.target) if copy.target else None
            if not (table and copy.state == TableState.LIVE):
                continue
            if any(binding.awaits_domain for binding in copy.bindings):
                await evolution.upkeep.restore_domains(copy, table)
            drops_kept = copy.kept and may_drop and not copy.derivation.keeps_old_rows
            if copy.columns.kept_because or drops_kept:
                copy.columns.kept_because = ""
                concerned.add(name)
            if drops_kept:
                dropping.append((copy, table))
        for copy, table in sorted(dropping, key=lambda pair: len(pair[1].ancestors)):  # parents come first
            await self._drop_kept(copy, table.name)
        for name, copy in transaction.copies.items():
            is_to_resume = copy.owes_ddl and copy.staging and copy.state == TableState.LOADING
            if copy.columns.set_aside and not is_to_resume:  # its merge would set them aside again
                await evolution.obstacles.put_back(copy)
                await evolution.upkeep.follow_structure(copy)  # a column that was set aside was skipped above
                concerned.add(name)
        self.is_due = False
        return concerned | transaction.changed

    async def _drop_kept(self, copy: TableCopy, name: Name) -> None:
        tables = self._evolution.tables
        for attnum in sorted(copy.kept, reverse=True):
            # A column that is also a child's own outlasts its parent's, and takes a second statement.
            for _ in range(len(tables[name].ancestors) + 1):
                column = next((column for column in tables[name].columns if column.attnum == attnum), None)
                if not column:
                    break
                sharers = self._sharers(tables[name], column)
                if sharers and not self._stays_in_children(copy, tables[name], column, sharers):
                    break
                if not await self._evolution.upkeep.drop_kept(copy, tables[name], column, only=bool(sharers)):
                    break
            if all(column.attnum != attnum for column in tables[name].columns):
                del copy.kept[attnum]

    def _sharers(self, table: TargetTable, column: TargetColumn) -> list[TableCopy]:
        """Return the copies that still write this column, and would lose it with the table."""
        return [
            copy
            for copy, member in self._transaction.members(table)
            if copy.state != TableState.NOT_CAPTURED or copy.misplaced
            for other in bound_columns(copy, member).values()
            if other.name == column.name and member.alter(other) == table.alter(column)
        ]

    def _stays_in_children(
        self, copy: TableCopy, table: TargetTable, column: TargetColumn, children: list[TableCopy]
    ) -> bool:
        """Tell whether the source has dropped a parent's column, and these children have kept theirs."""
        structure = self._transaction.structures.reached

        def has_column(one: TableCopy) -> bool:
            source = structure.tables.get(one.source)
            return source is not None and any(
                c.name == column.name for c in structure.parts(source, Kind.COLUMN)
            )

        is_top = not (column.is_inherited or table.is_partitioned) and copy.source in structure.tables
        is_kept = all(child.target != table.name and has_column(child) for child in children)
        return is_top and is_kept and not has_column(copy)

    async def _add_rules(self, copy: TableCopy, table: TargetTable) -> None:
        """Add the pending key and NOT NULLs. The rows are right without them, so a refusal only warns."""
        statements = [statement] if copy.owes_key and (statement := ddl_plan.add_key(copy, table)) else []
        copy.owes_key = False
        if copy.state == TableState.LIVE:
            names = [sql.name(column.name) for column in table.columns if column.attnum in copy.owes_not_null]
            statements += [f"ALTER TABLE {table.sql_name} ALTER {name} SET NOT NULL" for name in names]
            copy.owes_not_null = ()
        for statement in statements:
            try:
                await self._evolution.run([statement], table)
            except Unalterable as error:
                log.warning("%s", error)
