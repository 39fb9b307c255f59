"""Runs the DDL that makes the columns of a copy's target table match the layout."""

import logging
from dataclasses import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.structure import Kind
from yb_extract.postgres import sql
from yb_extract.replicat.later_structure import NeedsLaterStructure
from yb_extract.targets.postgres.apply.destination import TargetField
from yb_extract.targets.postgres.apply.failures import changed_value
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.columns.generated import GeneratedColumns
from yb_extract.targets.postgres.columns.obstacles import Obstacles
from yb_extract.targets.postgres.columns.retyping import Retyping, WouldLoseValues, has_row, run_in_steps
from yb_extract.targets.postgres.columns.upkeep import ColumnUpkeep
from yb_extract.targets.postgres.connection import run_ddl
from yb_extract.targets.postgres.load.indexes import DeferredIndexes
from yb_extract.targets.postgres.schema import column_binding, ddl_plan
from yb_extract.targets.postgres.schema.ddl_plan import Addition, Adoption
from yb_extract.targets.postgres.schema.differences import obstacle
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class RefusedOldRows(NeedsLaterStructure):
    """A new column's type refuses the value of the old rows, as it may refuse a row that is ahead of it."""


class SchemaEvolution:
    """Runs the DDL that a table needs before it can take rows."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._replicat = transaction.replicat
        self._server = transaction.server
        self._connection = transaction.connection
        self.indexes = DeferredIndexes(transaction.connection, transaction.store)
        self.tables = transaction.tables
        self.obstacles = Obstacles(transaction)
        self._retyping = Retyping(transaction, self.obstacles)
        self.upkeep = ColumnUpkeep(transaction, self.obstacles, self._retyping)

    def require_fit(self, copy: TableCopy, table: TargetTable) -> None:
        if problem := obstacle(self._server, copy, table):
            raise problem

    async def follow(self, copy: TableCopy, table: TargetTable, *, may_empty: bool) -> None:
        """Run the DDL that makes the table match the layout.

        `may_empty` says that a column may be emptied to change its type, because a load will write every
        value again.
        """
        self.require_fit(copy, table)
        await GeneratedColumns(self._transaction, self.obstacles, copy, table).make_way()
        plan = ddl_plan.plan(copy, table := self.tables[table.name])
        detach_former_relatives = self._transaction.before_shared_ddl
        is_shared = table.has_relatives and plan.alters_table
        if is_shared and detach_former_relatives and await detach_former_relatives(copy, table):
            plan = ddl_plan.plan(copy, table := self.tables[table.name])
        new_types = [column_binding.type_of(addition.column) for addition in plan.additions]
        if new_types := new_types + [retype.type_name for retype in plan.retypes]:
            await self._transaction.provide_types(table.name, new_types)
        if plan.additions and table.parents and not table.is_partition:
            self._add_through_ancestors(copy, table, plan)
        copy.owed += plan.owed
        if plan.changes_key and copy.applied_key and copy.applied_key not in copy.columns.spare_keys:
            copy.columns.spare_keys.append(copy.applied_key)
        if plan.alters_table or copy.owed:
            await self._transaction.before_ddl(copy)
            # The stored indexes name the columns as they are now.
            await self.indexes.rebuild_due(table.name.__eq__)
            if plan.old_key:
                await self.upkeep.drop_key(copy, table, plan.old_key)
            await self.run(plan.columns, table)
            for addition in plan.additions:
                await self._add(copy, table, addition)
            for statement in copy.owed:  # a DBA may have changed the table since a crash
                await self.obstacles.attempt(copy, statement, table.display_name)
            copy.owed = []
            await self.reread(table)
        dropped = {column.attnum for column in plan.dropped}
        for column in (column for column in self.tables[table.name].columns if column.attnum in dropped):
            await self._retyping.to_base_type(copy, table, column)
        for adoption in plan.adoptions:
            await self._adopt(copy, self.tables[table.name], adoption)
        copy.owes_key |= plan.changes_key
        old_types = {retype.was.attnum: retype.was.type_name for retype in plan.retypes}
        added = [addition.column.name for addition in plan.additions]
        column_binding.settle(copy, self.tables[table.name], old_types, added)
        for retype in plan.retypes:
            try:
                await self._retyping.retype(copy, table, retype, may_empty=may_empty)
            except WouldLoseValues:
                if not column_binding.leave_behind(copy, retype.was.attnum, retype.type_name):
                    raise
                await self.reread(table)
                await self.follow(copy, self.tables[table.name], may_empty=may_empty)
                return
            await self.reread(table)
        # What needs the old key waits for the new one, which comes after the commit.
        await self.obstacles.put_back(copy, may_stop=plan.alters_table and not plan.changes_key)
        column_binding.settle(copy, self.tables[table.name], {})
        self._transaction.changed.add(copy.source)
        await self.upkeep.follow_structure(copy)
        self.require_fit(copy, self.tables[table.name])

    def _add_through_ancestors(self, copy: TableCopy, table: TargetTable, plan: ddl_plan.DdlPlan) -> None:
        """Add a child's inherited columns where the source defines them, or they would stay its own."""
        structure, theirs = self.obstacles.source.with_shared_ddl(copy)
        inherited = (
            {c.name for c in structure.parts(theirs, Kind.COLUMN) if c.is_inherited} if theirs else set()
        )
        above = [structure.tables[name] for name in table.ancestors if name in structure.tables]
        owners = {
            c.name: c.table for one in above for c in structure.parts(one, Kind.COLUMN) if not c.is_inherited
        }
        renamed_aside = {column.name for column in table.columns if column.is_inherited}
        for index, addition in enumerate(plan.additions):
            name = addition.column.name
            owner = self.tables.get(owners.get(name) or ("", ""))
            taken = {column.name for column in owner.columns} - renamed_aside if owner else set()
            if name in inherited and owner and name not in taken:
                plan.additions[index] = replace(addition, alter_table=owner.alter())
                plan.owed += [f"{owner.alter()} ALTER {sql.name(name)} DROP DEFAULT"] * addition.has_default

    async def _add(self, copy: TableCopy, table: TargetTable, addition: Addition) -> None:
        """Add a column. If its domain refuses the old rows' NULL, it has the base type until it is loaded."""
        column, subject = addition.column, table.display_name
        statement = addition.statement(column_binding.type_of(column))
        refusal = await self.obstacles.attempt(copy, statement, subject)
        if refusal and refusal.is_about_a_row and addition.old_rows is None and column.plain_type:
            if not any(binding.name == column.name for binding in copy.bindings):
                copy.bindings.append(ColumnBinding(column.name))
            next(binding for binding in copy.bindings if binding.name == column.name).awaits_domain = True
            refusal = await self.obstacles.attempt(copy, addition.statement(column.plain_type), subject)
        if refusal and refusal.is_about_a_row and addition.old_rows is not None:
            if copy.state == TableState.LIVE or not copy.mirrors_source:
                raise RefusedOldRows(refusal)
            await self._add(copy, table, replace(addition, old_rows=None))  # the load brings the value
        elif refusal:
            raise refusal

    async def reread(self, table: TargetTable) -> None:
        await self.obstacles.reread(table)

    async def run(self, statements: list[str], table: TargetTable) -> None:
        for statement in statements:
            await run_ddl(self._connection, statement, table.display_name)
            log.info("%s", statement)

    async def _adopt(self, copy: TableCopy, table: TargetTable, adoption: Adoption) -> None:
        conversion, allowed = adoption.conversion, self._replicat.settings.allowed
        column = column_binding.bound_columns(copy, table)[conversion.source.name]
        name, old_rows = sql.name(column.name), f"{adoption.value}::text"
        gained = f"{copy.layout.name} has gained the column {display_name(column.name)}"
        is_shared = column.is_inherited or table.has_children
        if copy.state != TableState.LIVE and is_shared and self._has_made(table, column.name):
            return  # its old rows' value is not known after a gap, and the load brings it
        if column.is_generated:
            if await has_row(self._transaction, copy, table, adoption.differs):
                failure = changed_value(table, TargetField(0, column))
                raise YbxError(failure.code, f"{gained}, and {failure.cause}", failure.fix)
            return
        is_checked = conversion.needs_check and "ROUNDING" not in allowed
        if is_checked and await has_row(self._transaction, copy, table, conversion.changes(old_rows)):
            failure = changed_value(table, TargetField(0, column, conversion))
            raise YbxError(failure.code, f"{gained}, and for its old rows {failure.cause}", failure.fix)
        has_own_value = f"{adoption.differs} AND {name}::text IS NOT NULL"
        if "REPLACEROWS" not in allowed and await has_row(self._transaction, copy, table, has_own_value):
            raise YbxError(
                Code.NOT_ALLOWED,
                f"{gained}, and {table.display_name} has one of that name with other values",
                "rename or empty the target's column, or add ALLOW REPLACEROWS",
            )
        await self._transaction.before_ddl(copy)
        fill = f"UPDATE {table.only_name} SET {name} = {adoption.stored} WHERE {adoption.differs}"
        await run_in_steps(self._transaction, copy, table, lambda step: f"{fill} AND {step}")

    def _has_made(self, table: TargetTable, name: str) -> bool:
        """Whether we added the column to the table's whole family, for one of its relatives."""
        return any(
            binding.is_made and binding.applied_name == name
            for other, _ in self._transaction.members(table)
            for binding in other.bindings
        )
