"""Finds or creates target tables, one at a time or many in a few round trips."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.model.layout import Layout, display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.structure.statements import run_statement
from yb_extract.replicat.later_blocks import find_block
from yb_extract.replicat.prefetch import PrefetchedBlock
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.connection import is_lasting_refusal, run_ddl
from yb_extract.targets.postgres.schema import (
    attempts,
    column_binding,
    ddl_plan,
    pending_columns,
    table_definition,
)
from yb_extract.targets.postgres.schema.shared_columns import Member
from yb_extract.targets.postgres.schema.table_definition import TableDefinition
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

MOST_TABLES_AT_ONCE = 100
"""How many tables are prepared together. Each takes about five of PostgreSQL's few thousand locks."""


@dataclass(frozen=True)
class UpcomingTable:
    """A target table that is about to be used, and that gets no rows from us until then."""

    target: Name
    copy: TableCopy
    may_create: bool


class TableCreation:
    """Gives each copy its target table."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._connection = transaction.connection
        self._tables = transaction.tables
        settings, dialect = transaction.replicat.settings, transaction.dialect
        is_asked = dialect.has_hash_keys and settings.follows(Kind.PRIMARY_KEY)
        source = newest_header(settings.trail).source if is_asked else None
        self.keeps_sharding = bool(source and source.product == dialect.product)
        """Whether new tables get their source's hash or range keys."""

    async def find(self, target: Name) -> TargetTable | None:
        """Return the table as the catalog has it now, or had it when this transaction prepared it."""
        if target not in self._transaction.prepared:
            await self._transaction.read_tables([target])
        return self._tables.get(target)

    async def has_rows(self, table: TargetTable) -> bool:
        is_empty = table.name in self._transaction.found_empty
        return not is_empty and await catalog.has_rows(self._connection, table)

    async def find_or_create(self, copy: TableCopy, target: Name) -> TargetTable:
        table = await self.find(target) or await self._create(copy, target)
        if copy.table_oid != table.oid:
            records = self._transaction.applier.own_rows
            # A table that was replaced while we were writing it is assumed to be a restore.
            if table.is_writable and not (copy.table_oid and copy.is_written):
                copy.has_foreign_rows = await self.has_rows(copy.part_of(table))
                records[copy.source] = RowChecksum()
            old = [binding.attnum for binding in copy.bindings]
            column_binding.renumber(copy, table)
            if own := records.get(copy.source):
                new = dict(zip(old, (binding.attnum for binding in copy.bindings), strict=True))
                records[copy.source] = replace(own, attnums=tuple(new.get(n, 0) for n in own.attnums))
            parent = None if copy.bindings or copy.has_foreign_rows else self._changing_parent(copy)
            if parent and parent[1].name in table.parents:
                pending_columns.bind_like_parent(copy, table, *parent)
        return table

    def _parent_copies(self, copy: TableCopy) -> list[Member]:
        """Return those of the copies that a copy inherits from which are captured and have their tables."""
        parents = filter(None, map(self._transaction.copies.get, copy.layout.inherits))
        return [
            (parent, table)
            for parent in parents
            if parent.target and parent.state != TableState.NOT_CAPTURED
            if (table := self._tables.get(parent.target)) and table.oid == parent.table_oid
        ]

    def _changing_parent(self, copy: TableCopy) -> Member | None:
        """Return the copy's parent that awaits DDL, if there is just one and the copy may share that DDL."""
        changing = [parent for parent in self._parent_copies(copy) if pending_columns.awaits_ddl(*parent)]
        return changing[0] if len(changing) == 1 and pending_columns.is_in_step(copy, *changing[0]) else None

    async def _create(self, copy: TableCopy, target: Name) -> TargetTable:
        """Create the table under its parents if they can take it now, or else alone, to be attached later."""
        copy.forget_target()
        transaction, table = self._transaction, UpcomingTable(target, copy, may_create=True)
        types = [column_binding.type_of(column) for column in copy.layout.columns]
        await transaction.provide_types(target, types)
        [definition] = await self._define([copy.layout])
        copy.owed = ddl_plan.finish_table(target, copy.layout)
        await transaction.before_ddl(copy)
        for statement in await attempts.schema_creations(transaction, [target]):
            await run_ddl(self._connection, statement, display_name(*target))
        ready = await self._ready_parents([table])
        placed = self._under_parent_copies(table, definition) or self._placed(table, definition, ready)
        plain = ddl_plan.create_table(target, copy.layout)
        for statement in dict.fromkeys([placed, definition.standalone(target), plain]):
            if statement == plain:
                await run_ddl(self._connection, statement, display_name(*target))
                break
            if not (refusal := await attempts.attempt(transaction, [statement])):
                break
            log.info("%s cannot be created as at the source yet: %s", display_name(*target), refusal)
        log.info("created %s", display_name(*target))
        await transaction.read_tables([target, *self._parent_targets(copy)])
        return self._tables[target]

    async def find_block(self, is_wanted: Callable[[PrefetchedBlock], bool]) -> PrefetchedBlock | None:
        """Search the trail beyond the open transaction, for a time that the target will wait."""
        transaction = self._transaction
        await transaction.applier.wait()
        stored = None if transaction.reached else await transaction.store.read_position()
        after = stored.position if stored else transaction.reached
        seconds = transaction.replicat.settings.timeout_seconds / 2
        return await find_block(transaction.replicat.trail, after, seconds, is_wanted)

    async def _define(self, layouts: list[Layout]) -> list[TableDefinition]:
        """Define the tables, and create what they need. A hash or range key is for good, so it is awaited."""
        transaction, structure = self._transaction, self._transaction.structures.newest
        names = {layout.qualified_name for layout in layouts}
        if self.keeps_sharding and not names <= structure.tables.keys():
            block = await self.find_block(lambda block: names <= block.structure.tables.keys())
            structure = block.structure if block else structure
        definitions = [
            table_definition.of_layout(
                one, structure, transaction.dialect, keeps_sharding=self.keeps_sharding
            )
            for one in layouts
        ]
        await self.provide_needs([need for definition in definitions for need in definition.needs])
        return definitions

    async def provide_needs(self, needs: list[SchemaObject]) -> None:
        """Create these objects. If the target refuses one, the statement that needs it will say so."""
        known = self._transaction.structures.newest.objects
        if wanted := {need.id: known[need.id] for need in needs if need.id in known}:
            await self._transaction.provide(wanted.values())

    def _parent_targets(self, copy: TableCopy) -> list[Name]:
        return [
            route.target for name in copy.parents if (route := self._transaction.replicat.routes.route(name))
        ]

    async def _ready_parents(self, tables: Sequence[UpcomingTable]) -> dict[Name, TargetTable]:
        """Read the tables' parents. Those with a column's DDL still to come are left out."""
        transaction, names = self._transaction, {p for one in tables for p in self._parent_targets(one.copy)}
        found = await catalog.read_tables(self._connection, transaction.dialect, names)
        changing = {
            self._tables[copy.target].root
            for copy in (transaction.copies.values() if found else ())
            if copy.target in self._tables and pending_columns.awaits_ddl(copy, self._tables[copy.target])
        }
        return {name: parent for name, parent in found.items() if parent.root not in changing}

    def _under_parent_copies(self, table: UpcomingTable, definition: TableDefinition) -> str:
        """Build the CREATE TABLE of a child that shares its parent's pending DDL, or return ""."""
        copy, parents = table.copy, self._parent_copies(table.copy)
        changing = self._changing_parent(copy) if len(parents) == len(copy.layout.inherits) else None
        if not (changing and pending_columns.can_create(definition, copy, *changing)):
            return ""
        coming = *changing[0].layout.column_names, *copy.layout.generated
        return definition.standalone(table.target, [one for _, one in parents], coming)

    def _placed(
        self, table: UpcomingTable, definition: TableDefinition, found: dict[Name, TargetTable]
    ) -> str:
        """Build the CREATE TABLE, with the table's parents if they are ready and have its columns."""
        layout, wanted = table.copy.layout, self._parent_targets(table.copy)
        parents = tuple(found[name] for name in wanted if name in found)
        if not table.copy.partition_of:
            parents = parents if len(parents) == len(wanted) else ()
            # A parent's copy adds its generated columns once the structure shows them.
            are_copies = parents and len(self._parent_copies(table.copy)) == len(parents)
            return definition.standalone(table.target, parents, layout.generated if are_copies else ())
        for parent in parents:
            has_columns = {column.name for column in parent.columns}.issuperset(layout.column_names)
            if parent.is_partitioned and has_columns and layout.partition_bound and definition.is_like_parent:
                return definition.partition(table.target, parent, layout.partition_bound)
        return definition.standalone(table.target)

    async def prepare(self, upcoming: Sequence[UpcomingTable]) -> None:
        """Commit, then read these tables, create the missing ones, and find the empty ones, all together.

        Until the next commit, `find` and `has_rows` need no round trip for them. A table is created here only
        if no stored state has to go with it, so after a crash it is like an empty table that a DBA made.
        """
        transaction, targets = self._transaction, [one.target for one in upcoming]
        await transaction.commit()
        await transaction.read_tables(targets)
        if missing := [one for one in upcoming if one.may_create and one.target not in self._tables]:
            await self._create_together(missing)
            await transaction.read_tables([one.target for one in missing])
        found = [self._tables[target] for target in targets if target in self._tables]
        # A partitioned table gets rows whenever one of its partitions does.
        plain = [table for table in found if table.is_writable and not table.is_partitioned]
        transaction.prepared = set(targets)
        transaction.found_empty = await catalog.empty_tables(self._connection, plain)

    async def _create_together(self, missing: list[UpcomingTable]) -> None:
        """Create the tables. After a refusal, the rest is left to `_create`, which says what is wrong."""
        transaction, connection = self._transaction, self._connection
        is_atomic = transaction.dialect.has_transactional_ddl
        definitions = await self._define([one.copy.layout for one in missing])
        parents, scripts = await self._ready_parents(missing), {}
        for one, definition in zip(missing, definitions, strict=True):
            finish = ddl_plan.finish_table(one.target, one.copy.layout)
            if (is_atomic or not finish) and not one.copy.layout.inherits:  # its parents may be among these
                scripts[one.target] = ";\n".join([self._placed(one, definition, parents), *finish])
        if not scripts:
            return
        schemas = await attempts.schema_creations(transaction, scripts)
        steps = [*((statement, []) for statement in schemas), *((s, [name]) for name, s in scripts.items())]
        if is_atomic:
            await transaction.applier.begin()
            await connection.query("SAVEPOINT creation")
            steps = [(";\n".join([*schemas, *scripts.values(), "RELEASE creation"]), list(scripts))]
        else:
            await transaction.commit()
        try:
            for script, names in steps:
                await run_statement(connection, script)
                for name in names:
                    log.info("created %s", display_name(*name))
        except ServerError as error:
            if not is_lasting_refusal(error):
                raise
            if is_atomic:
                await connection.query("ROLLBACK TO creation; RELEASE creation")
