"""Follows what the source's structure says about a table's columns and key, and a layout does not.

That is its generated columns, its columns' collations, and the end of an earlier key. It also drops
kept columns. Each step is worked out from the stored state and the catalog, so it is safe to repeat.
"""

import logging

from yb_extract.model.layout import display_name
from yb_extract.model.structure import INDEXED, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import differs
from yb_extract.postgres import sql
from yb_extract.postgres.structure.clauses import column_type
from yb_extract.targets.postgres.columns import dependents, recreation
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.columns.generated import GeneratedColumns
from yb_extract.targets.postgres.columns.holders import find_holders
from yb_extract.targets.postgres.columns.obstacles import Obstacles
from yb_extract.targets.postgres.columns.retyping import Retyping
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class ColumnUpkeep:
    """Runs one session's DDL for columns and keys that no layout calls for."""

    def __init__(self, transaction: TargetTransaction, obstacles: Obstacles, retyping: Retyping) -> None:
        self._transaction, self._tables = transaction, transaction.tables
        self._obstacles, self._retyping = obstacles, retyping
        self._source = obstacles.source

    async def follow_structure(self, copy: TableCopy, *, only_loosens: bool = False) -> None:
        """Bring the copy's table in line with the newest structure. That costs no query if it is already.

        With `only_loosens`, only what could refuse a row is seen to, and no new function or type is needed.
        """
        table = self._tables.get(copy.target) if copy.target else None
        is_ours = table and table.is_owned and table.oid == copy.table_oid
        theirs = self._source.table(copy)
        if not (table and is_ours and theirs) or copy.state == TableState.NOT_CAPTURED:
            return
        may_build = not (only_loosens or copy.owes_ddl)
        if copy.layout.generated or copy.columns.generated:
            generated = GeneratedColumns(self._transaction, self._obstacles, copy, table)
            await generated.follow(may_build=may_build)
        for key in list(copy.columns.spare_keys):
            await self._drop_spare_key(copy, self._tables[table.name], theirs, key)
        attnums = {column.name: column.attnum for column in copy.layout.columns}
        for binding in copy.bindings if may_build else ():
            column = self._source.newest.objects.get(f"{theirs.id}.{attnums.get(binding.name)}")
            if column and column.options.get("collation") != binding.collation:
                await self._follow_collation(copy, self._tables[table.name], binding, column)

    async def _follow_collation(
        self, copy: TableCopy, table: TargetTable, binding: ColumnBinding, column: SchemaObject
    ) -> None:
        """Give a column the source's new collation, unless the DBA has given it another, or another type."""
        there = bound_columns(copy, table).get(binding.name)
        if not there or there.type_name != column.definition:
            return
        if column.is_inherited and table.parents and not there.is_inherited:
            return  # the parent has yet to add the column, which it could not under another collation
        if there.collation == binding.collation:
            await self._source.provide_for(column)
            await self._alter_type(copy, table, there, column_type(column))
        binding.collation = column.options.get("collation")
        self._transaction.changed.add(copy.source)

    async def _alter_type(self, copy: TableCopy, table: TargetTable, there: TargetColumn, new: str) -> None:
        """Make a change of type that leaves the values as they are. The rows are right without it."""
        statement = f"{table.alter(there)} ALTER {sql.name(there.name)} TYPE {new}"
        if refusal := await self._retyping.alter(copy, table, there, new, statement):
            log.warning("%s", refusal)
        await self._obstacles.reread(table)
        await self._obstacles.put_back(copy, may_stop=True)

    async def restore_domains(self, copy: TableCopy, table: TargetTable) -> None:
        """Give their domain to the columns that were added with its base type, once they are loaded."""
        members = self._transaction.members(table)
        if (
            any(other.state in (TableState.STALE, TableState.LOADING) for other, _ in members)
            or copy.owes_ddl
        ):
            return
        for binding in (binding for binding in copy.bindings if binding.awaits_domain):
            there = bound_columns(copy, self._tables[table.name]).get(binding.name)
            if there and there.type_name != binding.applied_type:
                collate = f" COLLATE {there.collation}" if there.collation else ""
                await self._alter_type(copy, table, there, binding.applied_type + collate)
            binding.awaits_domain = False
            self._transaction.changed.add(copy.source)

    async def _drop_spare_key(
        self, copy: TableCopy, table: TargetTable, theirs: SchemaObject, key: tuple[int, ...]
    ) -> None:
        """Drop the constraint of an earlier key, once the source no longer keeps those columns unique."""
        bound = bound_columns(copy, table)
        attnums = {c.attnum for c in copy.layout.columns if c.name in bound and bound[c.name].attnum in key}
        indexes = [i for i in table.unique_indexes if i.constraint and i.attnums == set(key)]
        if indexes and set(key) != set(copy.applied_key):
            if any(_keeps_unique(o, attnums) for o in self._source.newest.parts(theirs, *INDEXED)):
                return
            for index in indexes:
                await self.drop_key(copy, table, index.constraint or "")
            await self._obstacles.reread(table)
        copy.columns.spare_keys.remove(key)
        self._transaction.changed.add(copy.source)

    async def drop_key(self, copy: TableCopy, table: TargetTable, constraint: str) -> None:
        """Drop a primary key or a unique constraint, under the foreign keys and views that need it."""
        structure = await self._obstacles.read(table)
        for key in dependents.family_keys(structure, table.name, constraint)[:1]:
            while key.origin in structure.objects:
                key = structure.objects[key.origin]
            keys = dependents.family_keys(structure, key.table or (), key.name)
            users = dependents.users(structure, keys, dependents.BLOCKING | {Kind.FOREIGN_KEY})
            await self._obstacles.set_aside(copy, structure, users)
            statement = f"ALTER TABLE {sql.name(*key.table or ())} DROP CONSTRAINT {sql.name(key.name)}"
            if refusal := await self._obstacles.attempt(copy, statement, table.display_name):
                raise refusal

    async def drop_kept(
        self, copy: TableCopy, table: TargetTable, column: TargetColumn, *, only: bool
    ) -> bool:
        """Drop a kept column, unless an object needs it that the source has not dropped or changed.

        With `only`, the table's children keep the column. Returns whether the statement has run.
        """
        structure = await self._obstacles.read(table)
        columns = dependents.family_columns(structure, table, column)
        columns = [one for one in columns if not only or one.table == table.name]
        users = dependents.users(structure, columns, dependents.BLOCKING | dependents.CONVERTED)
        blocking = [user for user in users if _blocks_drop(user, column.name)]
        own = next((structure.describe(user) for user in blocking if not self._may_go(structure, user)), None)
        if own := own or await self._holder_of_rows(table):
            copy.columns.kept_because = (
                f"its column {display_name(column.name)} was dropped or excluded, and is kept because "
                f"{own} uses it; change or drop that"
            )
            return False
        await checksum_checks.before_clearing(self._transaction, table, [column.name])
        await self._obstacles.set_aside(copy, structure, blocking)
        alter = f"ALTER TABLE {table.only_name}" if only else table.alter(column)
        statement = f"{alter} DROP IF EXISTS {sql.name(column.name)}"
        if refusal := await self._obstacles.attempt(copy, statement, table.display_name):
            raise refusal
        ids = {user.id for user in users if user not in blocking}
        for item in dependents.to_set_aside(structure, (structure.objects[id] for id in ids)):
            if item.id in ids and not self._source.owns(item):
                definition = recreation.shown(item, self._transaction.dialect)
                log.warning("%s is dropped with its column; it was: %s", item.description, definition)
        await self._obstacles.reread(table)
        await self._obstacles.put_back(copy, may_stop=True)
        return True

    async def _holder_of_rows(self, table: TargetTable) -> str | None:
        """Describe a column that no copy has, and whose values are rows of this table at any depth."""
        row_type = f"(SELECT reltype FROM pg_class WHERE oid = {table.oid})"
        holders = await find_holders(self._transaction, row_type)
        copies = self._transaction.copies.values() if holders else ()
        copied = {(copy.table_oid, binding.attnum) for copy in copies for binding in copy.bindings}
        return next((one.description for one in holders if (one.table_oid, one.attnum) not in copied), None)

    def _may_go(self, structure: Structure, user: SchemaObject) -> bool:
        """Tell whether an object is a copy of one that the source has since dropped or changed."""
        id = user.parent if user.kind is Kind.GENERATED else user.id
        for item in dependents.to_set_aside(structure, [user]):
            if item.id == id:
                counterpart = self._source.counterpart(item)
                is_same = counterpart and not differs(item.subject, counterpart)
                return self._source.owns(item) and not is_same
        return True  # it is a part of a view, or a parent's, which decides


def _blocks_drop(user: SchemaObject, column: str) -> bool:
    """Tell whether the server refuses to drop a column under this object. The others go with the column."""
    if user.kind is Kind.FOREIGN_KEY:
        return user.references != user.table or column not in user.column_names
    return user.kind in dependents.BLOCKING


def _keeps_unique(index: SchemaObject, attnums: set[int | None]) -> bool:
    is_unique = index.kind in (Kind.PRIMARY_KEY, Kind.UNIQUE) or "unique" in index.options
    is_partial = " WHERE " in index.definition
    return is_unique and not is_partial and bool(index.columns) and attnums.issuperset(index.columns)
