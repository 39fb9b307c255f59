"""Creates, renames, alters and drops the target's parent tables, as the source's structure says."""

import logging
from collections.abc import Collection

from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import SchemaObject, Structure
from yb_extract.model.structure_text import as_written, is_same_sql
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.renames import TableRenames, is_waiting
from yb_extract.targets.postgres.schema import attempts, parent_columns, table_definition
from yb_extract.targets.postgres.schema.parents import ParentTable, ParentTables
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class ParentDdl:
    """Gives each mapped parent of the source its table on the target. A refusal is only noted."""

    def __init__(
        self,
        transaction: TargetTransaction,
        tables: TargetTables,
        parents: ParentTables,
        renames: TableRenames,
    ) -> None:
        self._transaction = transaction
        self._routes = transaction.replicat.routes
        self._allowed = transaction.replicat.settings.allowed
        self._tables = tables
        self._parents = parents
        self._renames = renames
        self._former: dict[int, ParentTable] = {}
        """The forgotten records. A parent that is found again after `recover` may have missed DDL."""
        self.refusals: dict[Name, str] = {}
        """Why the target lacks a parent, or has it in the wrong place, by its name at the source."""

    def note_refusal(self, source: Name, refusal: str) -> None:
        if refusal and refusal != self.refusals.get(source):
            log.warning("the parent table %s cannot follow its source: %s", display_name(*source), refusal)
        self.refusals[source] = refusal

    async def locate(self) -> None:
        """Find the recorded tables by their OIDs, or by their names if a restore has changed the OIDs."""
        transaction, records = self._transaction, list(self._parents.by_oid.values())
        names = await catalog.names_of(transaction.connection, self._parents.by_oid)
        await transaction.read_tables([*{*names.values(), *(record.target for record in records)}])
        self._parents.by_oid = {}
        for record in records:
            namesake = transaction.tables.get(record.target)
            if record.oid in names and (not namesake or namesake.oid in names):
                record.target = names[record.oid]
            elif namesake and namesake.is_partitioned and not record.is_dropped:
                record.oid = namesake.oid
            else:
                continue
            self._parents.by_oid[record.oid] = record

    async def follow(self, structure: Structure) -> None:
        """Rename the parents that the source has renamed, and find or create its other partitioned tables."""
        await self.locate()
        for record in list(self._parents.by_oid.values()):
            if not self._is_still_a_parent(record, structure):
                await self._make_way_for_derived_table(record)
                self._former[record.oid] = self._parents.by_oid.pop(record.oid)
        await self._parents.save()
        for record in sorted(self._parents.by_oid.values(), key=lambda record: is_waiting(record.target)):
            if table := structure.objects.get(record.id):
                await self._follow_name(record, table.qualified_name)
            if self._has_lost_its_name(record) and self._has_writer(record.target):
                await self._renames.vacate(record.target)
        known = {record.id for record in self._parents.by_oid.values()}
        missing = {
            table.id: route.target
            for table in structure.tables.values()
            if table.definition
            and table.id not in known
            and (route := self._routes.route(table.qualified_name))
        }
        await self._transaction.read_tables(list(missing.values()))
        for id, target in missing.items():
            await self.provide(structure, structure.objects[id], target)

    def _is_still_a_parent(self, record: ParentTable, structure: Structure) -> bool:
        """Update a record for the structure. Return False if it is to be forgotten."""
        route, table = self._routes.route(record.source), self._transaction.tables[record.target]
        if not route or route.target != record.mapped_to or self._tables.owner_of(table):
            return False
        if record.generation != structure.generation:  # its id may mean another table now
            record.id, namesake = "", structure.tables.get(record.source)
            if record.generation and table.is_partitioned and namesake and not namesake.definition:
                record.is_dropped = True  # its name has gone to a table that takes rows
        if record.id and record.id not in structure.objects and record.id not in structure.unrecorded:
            record.id, record.is_dropped, record.owes_drop = "", True, "DROPTABLE" in self._allowed
        return bool(record.id) or record.is_dropped or record.source not in structure.tables

    async def _make_way_for_derived_table(self, record: ParentTable) -> None:
        """Rename a partitioned table aside, with its partitions, if its MAP now makes a derived table there.

        That one must take the rows of any partition, also of those that the source creates later.
        """
        name, routes = record.target, self._routes.copies(record.source).values()
        is_needed = any(route.is_derived and route.target == name for route in routes)
        if is_needed and self._transaction.tables[name].is_partitioned:
            self.note_refusal(record.source, refusal := await self._renames.vacate(name))
            if not refusal:
                message = "%s is kept as %s, with its partitions and views, since its MAP now derives a table"
                log.warning(message, display_name(*name), display_name(*record.target))

    def _has_lost_its_name(self, record: ParentTable) -> bool:
        """Tell whether a parent is dropped, or is partitioned and a new table with rows has its name.

        That table's load may come ahead of the structure that shows where the parent went.
        """
        copy, table = self._tables.copies.get(record.source), self._transaction.tables.get(record.target)
        is_taken = copy and copy.state != TableState.NOT_CAPTURED and not copy.table_oid
        return record.is_dropped or bool(is_taken and record.id and table and table.is_partitioned)

    def _has_writer(self, target: Name) -> bool:
        return any(copy.state != TableState.NOT_CAPTURED for copy in self._tables.copies_at(target))

    async def _follow_name(self, record: ParentTable, source: Name) -> None:
        """Rename a parent. If that cannot be done, forget it, so that a new one takes its children."""
        route = self._routes.route(source)
        is_aside = record.target[1] == catalog.aside_name(record.target[1], record.oid)
        if route and (route.target != record.mapped_to or is_aside or is_waiting(record.target)):
            if self._has_writer(route.target):  # the trail has yet to show where that table went
                return
            if refusal := await self._renames.rename(record.oid, record.target, route.target):
                self.note_refusal(source, refusal)
                route = None
        if route:
            record.source, record.mapped_to = source, route.target
        else:
            record.id, record.is_dropped = "", True

    async def provide(self, structure: Structure, source: SchemaObject, target: Name) -> None:
        """Take the target's table of this name as the parent if it can be one, or else create the parent."""
        table, record = self._transaction.tables.get(target), self._parents.at(target)
        if self._has_writer(target):
            return
        is_alike = table and is_same_sql(table.partition_key, source.definition)
        is_in_the_way = record and (record.id or record.owes_drop or not is_alike)
        refusal = ""
        if not table or is_in_the_way or (source.definition and not table.is_partitioned):
            refusal = await self._renames.vacate(target) or await self._create(structure, source, target)
        self.note_refusal(source.qualified_name, refusal)
        if not refusal:
            record = self._record(source.qualified_name, self._transaction.tables[target])
            record.id, record.generation = source.id, structure.generation
            record.columns = record.columns or parent_columns.of_source(structure, source)
            await self._parents.save()

    async def _create(self, structure: Structure, source: SchemaObject, target: Name) -> str:
        transaction = self._transaction
        definition = table_definition.of_parent(
            source, structure, transaction.dialect, keeps_sharding=self._tables.creation.keeps_sharding
        )
        await self._tables.creation.provide_needs(definition.needs)
        key = f" PARTITION BY {as_written(source.definition)}" * bool(source.definition)
        schemas = await attempts.schema_creations(transaction, [target])
        refusal = await attempts.attempt(transaction, [*schemas, definition.standalone(target) + key])
        await transaction.read_tables([target])
        return refusal

    def _record(self, source: Name, table: TargetTable) -> ParentTable:
        earlier = self._parents.by_oid.get(table.oid) or self._former.pop(table.oid, None)
        record = self._parents.by_oid[table.oid] = ParentTable(table.oid, source, table.name, table.name)
        record.columns = earlier.columns if earlier else {}
        return record

    async def adopt(self, sources: Collection[Name]) -> None:
        """Record the target's partitioned tables for these parents, which only layouts name."""
        targets = {source: route.target for source in sources if (route := self._routes.route(source))}
        await self._transaction.read_tables(list(targets.values()))
        for source, target in targets.items():
            table = self._transaction.tables.get(target)
            if table and table.is_partitioned and table.oid not in self._parents.by_oid:
                self._record(source, table)

    async def drop_emptied(self) -> None:
        """Drop the parents that owe it, once nothing lies under them. A partition of the DBA's keeps one."""
        for record in [record for record in self._parents.by_oid.values() if record.owes_drop]:
            await self._transaction.read_tables([record.target])
            table = self._transaction.tables.get(record.target)
            if table and table.oid == record.oid and not table.has_children:
                if not table.is_partitioned and await catalog.has_rows(self._transaction.connection, table):
                    continue
                refusal = await attempts.attempt(self._transaction, [f"DROP TABLE {table.sql_name}"])
                self.note_refusal(record.source, refusal)
                if not refusal:
                    del self._parents.by_oid[record.oid], self._transaction.tables[record.target]

    async def follow_columns(self, structure: Structure) -> None:
        """Alter the columns of each top parent that has no captured table under it, whose DDL would."""
        transaction, tables = self._transaction, self._transaction.tables
        captured = (copy for copy in transaction.copies.values() if copy.state != TableState.NOT_CAPTURED)
        in_use = {
            name for copy in captured if copy.target in tables for name in tables[copy.target].ancestors
        }
        for record in self._parents.by_oid.values():
            source, table = structure.objects.get(record.id), tables.get(record.target)
            if not (source and table) or table.is_partition or record.target in in_use:
                continue
            if record.columns == (wanted := parent_columns.of_source(structure, source)):
                continue
            await transaction.read_tables([record.target])
            definition = table_definition.of_parent(
                source, structure, transaction.dialect, keeps_sharding=False
            )
            await self._tables.creation.provide_needs(definition.needs)
            may_drop, table = "DROPCOLUMN" in self._allowed, tables[record.target]
            any_row = f"SELECT FROM {table.sql_name} LIMIT 1"
            is_empty = (
                table.is_partitioned and table.is_writable and not await transaction.connection.query(any_row)
            )
            changes = parent_columns.changes(
                table, record.columns, wanted, definition, is_empty=is_empty, may_drop=may_drop
            )
            refusal = await attempts.attempt(transaction, changes) if changes else ""
            self.note_refusal(record.source, refusal)
            record.columns = record.columns if refusal else wanted
            await self._tables.reread(attempts.with_descendants(transaction, record.target))
