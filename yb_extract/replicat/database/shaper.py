"""Makes a target table fit for its copy: finds or creates it, and has it follow the layout."""

import logging

from yb_extract.errors import Code, YbxError
from yb_extract.replicat.database import alteration, catalog, links
from yb_extract.replicat.database.alteration import Adoption, Retype
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.copies import Copy, Link
from yb_extract.replicat.database.ddl import Unalterable, run_ddl
from yb_extract.replicat.database.indexes import IndexShelf
from yb_extract.replicat.database.obstacles import missing_type, obstacle
from yb_extract.replicat.database.server import TargetServer
from yb_extract.source import sql
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name, TableState

log = logging.getLogger(__name__)


class Shaper:
    def __init__(self, server: TargetServer, shelf: IndexShelf, *, may_replace_rows: bool) -> None:
        self._may_replace_rows = may_replace_rows
        self._server = server
        self._connection = server.connection
        self._shelf = shelf
        self.tables: dict[Name, TargetTable] = {}

    async def read(self, names: list[Name]) -> None:
        for name in names:
            self.tables.pop(name, None)
        self.tables |= await catalog.read_tables(self._connection, self._server.dialect, names)

    async def find_or_create(self, copy: Copy, target: Name, parents: list[Name]) -> TargetTable:
        """`parents` are the targets of the tables that the source is a partition of."""
        await self.read([target])
        if target not in self.tables:
            await self._create(copy, target, parents)
        table = self.tables[target]
        if copy.table_oid != table.oid:
            # One that was swapped in while we were writing is taken for a restore.
            if table.is_writable and not (copy.table_oid and copy.is_written):
                copy.has_foreign_rows = await catalog.has_rows(self._connection, table)
            links.renumber(copy, table)
        return table

    async def _create(self, copy: Copy, target: Name, parents: list[Name]) -> None:
        copy.forget_target()
        found = await catalog.read_tables(self._connection, self._server.dialect, parents)
        parent = next((name for name in parents if name in found and found[name].is_partitioned), None)
        if parent and (parent != parents[0] or not copy.layout.partition_bound):
            message = f"{display_name(*parent)} is partitioned, and has no place for {copy.layout.name}"
            raise YbxError(
                Code.TARGET_TABLE_UNSUITABLE, message, f"create the partition {display_name(*target)}"
            )
        await self._require_types(target, [links.type_of(column) for column in copy.layout.columns])
        if not await catalog.has_schema(self._connection, target[0]):
            await run_ddl(self._connection, f"CREATE SCHEMA {sql.name(target[0])}", display_name(*target))
        await run_ddl(
            self._connection, alteration.create_table(target, copy.layout, parent), display_name(*target)
        )
        log.info("created %s", display_name(*target))
        await self.read([target])
        # A partition has its parent's columns, and the parent may have yet to follow its source.
        copy.links = [Link(name) for name in copy.layout.column_names] if parent else []

    async def _require_types(self, target: Name, type_names: list[str]) -> None:
        if type_names and (missing := await catalog.missing_types(self._connection, type_names)):
            raise missing_type(target, missing)

    def require_fit(self, copy: Copy, table: TargetTable) -> None:
        if problem := obstacle(self._server, copy, table):
            raise problem

    async def follow(self, copy: Copy, table: TargetTable) -> None:
        self.require_fit(copy, table)
        plan = alteration.plan(copy, table)
        await self._require_types(table.name, plan.new_types)
        if plan.columns or plan.retypes:
            await self._shelf.bring_back(table.name.__eq__)  # their definitions name the columns as they are
            await self.run(plan.columns, table)
            for retype in plan.retypes:
                await self._retype(copy, table, retype)
            await self.reread(table)
        for adoption in plan.adoptions:
            await self._adopt(copy, table, adoption)
        copy.owes_key |= plan.changes_key
        links.settle(copy, self.tables[table.name])

    async def reread(self, table: TargetTable) -> None:
        """DDL on a table changes those that inherit from it too."""
        family = [
            name for name, known in self.tables.items() if table.has_relatives and known.root == table.root
        ]
        await self.read(family or [table.name])

    async def run(self, statements: list[str], table: TargetTable) -> None:
        for statement in statements:
            await run_ddl(self._connection, statement, table.display_name)
            log.info("%s", statement)

    async def _adopt(self, copy: Copy, table: TargetTable, adoption: Adoption) -> None:
        if not self._may_replace_rows and await self._connection.query(adoption.other_values):
            raise YbxError(
                Code.NOT_ALLOWED,
                f"{copy.layout.name} has gained the column {display_name(adoption.column.name)}, "
                f"and {table.display_name} has one of that name with other values",
                "rename or empty the target's column, or add ALLOW REPLACEROWS",
            )
        await run_ddl(self._connection, adoption.fill, table.display_name)

    async def _retype(self, copy: Copy, table: TargetTable, retype: Retype) -> None:
        """The source may have converted its values in a way that no cast can. A load then replaces them."""
        if copy.state != TableState.LOADING:
            await self.run([retype.by_cast], table)
        elif await self._succeeds([retype.by_cast], table):
            return
        elif await self._succeeds(retype.by_emptying, table):
            copy.owes_not_null += (retype.was.attnum,) * retype.was.not_null
        else:  # a key
            await self.run([f"DELETE FROM {table.own_rows}", retype.by_cast], table)

    async def _succeeds(self, statements: list[str], table: TargetTable) -> bool:
        await self._connection.query("SAVEPOINT retype")
        try:
            await self.run(statements, table)
        except Unalterable:
            await self._connection.query("ROLLBACK TO retype; RELEASE retype")
            return False
        await self._connection.query("RELEASE retype")
        return True
