"""Makes a target table fit for its copy: finds or creates it, and has it follow the layout."""

import logging

from yb_extract.errors import Code, YbxError
from yb_extract.replicat.database import alteration, catalog
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.copies import Copy
from yb_extract.replicat.database.indexes import IndexShelf
from yb_extract.replicat.database.server import TargetServer, Unalterable, alter
from yb_extract.source import sql
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name

log = logging.getLogger(__name__)


def obstacle(server: TargetServer, copy: Copy, table: TargetTable) -> YbxError | None:
    if not table.is_writable:
        role = sql.name(server.role)
        grants = f"GRANT USAGE ON SCHEMA {sql.name(table.name[0])} TO {role}; "
        grants += f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table.sql_name} TO {role}"
        return YbxError(Code.PRIVILEGE_MISSING, f"{server.role} may not write {table.display_name}", grants)
    if table.has_source_triggers and not server.silences_triggers:
        message = (
            f"{table.display_name} has triggers or foreign keys, which would fire a second time: "
            f"{server.role} may not set session_replication_role"
        )
        return YbxError(Code.PRIVILEGE_MISSING, message, server.grant_to_silence_triggers)
    if lost := alteration.lost_columns(copy, table):
        names = ", ".join(display_name(column.name) for column in lost)
        additions = ", ".join(f"ADD {sql.name(column.name)} {alteration.type_of(column)}" for column in lost)
        return YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"{table.display_name} lacks the columns ({names}) of {copy.layout.name}",
            f"ALTER TABLE {table.sql_name} {additions}; and reload {copy.layout.name} to fill them",
        )
    return None


def missing_type(table: Name, names: list[str]) -> YbxError:
    message = f"{display_name(*table)} needs the type {', '.join(names)}, which the target does not have"
    return YbxError(
        Code.TARGET_TABLE_UNSUITABLE, message, "create it there; `pg_dump --schema-only` shows how"
    )


class Shaper:
    def __init__(self, server: TargetServer, shelf: IndexShelf) -> None:
        self._server = server
        self._connection = server.connection
        self._shelf = shelf
        self.tables: dict[Name, TargetTable] = {}

    async def read(self, names: list[Name]) -> None:
        for name in names:
            self.tables.pop(name, None)
        self.tables |= await catalog.read_tables(self._connection, self._server.dialect, names)

    async def find_or_create(self, copy: Copy, target: Name) -> TargetTable:
        await self.read([target])
        if target not in self.tables:
            await self._create(copy, target)
        table = self.tables[target]
        if not copy.table_oid:
            copy.table_oid = table.oid
            if table.is_writable:
                copy.has_foreign_rows = await catalog.has_rows(self._connection, table)
        elif copy.table_oid != table.oid:
            alteration.renumber(copy, table)
        return table

    async def _create(self, copy: Copy, target: Name) -> None:
        copy.forget_target()
        await self._require_types(target, [alteration.type_of(column) for column in copy.layout.columns])
        if not await catalog.has_schema(self._connection, target[0]):
            await alter(self._connection, f"CREATE SCHEMA {sql.name(target[0])}", display_name(*target))
        await alter(
            self._connection,
            alteration.create_table(target, copy.layout, copy.layout.key),
            display_name(*target),
        )
        log.info("created %s", display_name(*target))
        await self.read([target])

    async def _require_types(self, target: Name, type_names: list[str]) -> None:
        if type_names and (missing := await catalog.missing_types(self._connection, type_names)):
            raise missing_type(target, missing)

    def require_fit(self, copy: Copy, table: TargetTable) -> None:
        if problem := obstacle(self._server, copy, table):
            raise problem

    async def follow(self, copy: Copy, table: TargetTable, *, replaces_rows: bool = False) -> list[str]:
        """When the rows are about to be replaced, returns what must wait until they are."""
        self.require_fit(copy, table)
        plan = alteration.plan(copy, table)
        if plan.statements:
            await self._require_types(table.name, plan.new_types)
            await self._shelf.bring_back(table.name.__eq__)  # their definitions name the columns as they are
            await self.run(plan.columns, table)
            await (
                self._retype_anyhow(plan.retypes, table) if replaces_rows else self.run(plan.retypes, table)
            )
            await self.run([] if replaces_rows else [*plan.old_rows, *plan.key], table)
            await self.read([table.name])
        alteration.settle(copy, self.tables[table.name])
        return plan.key if replaces_rows else []

    async def run(self, statements: list[str], table: TargetTable) -> None:
        for statement in statements:
            await alter(self._connection, statement, table.display_name)
            log.info("%s", statement)

    async def _retype_anyhow(self, statements: list[str], table: TargetTable) -> None:
        """The source may have converted the values in a way that no cast can; then the old rows go first."""
        for statement in statements:
            await self._connection.query("SAVEPOINT retype")
            try:
                await self.run([statement], table)
            except Unalterable as error:
                if not error.is_about_rows:
                    raise
                await self._connection.query(f"ROLLBACK TO retype; DELETE FROM {table.own_rows}")
                await self.run([statement], table)
            await self._connection.query("RELEASE retype")
