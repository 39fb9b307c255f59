"""Drops a table's indexes for a load, and afterwards rebuilds them exactly as the target had them."""

import logging
from collections.abc import Callable

import msgspec
from msgspec import Struct

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.replicat.later_structure import NeedsLaterStructure
from yb_extract.targets.postgres.checkpoint import INDEXES, CheckpointStore
from yb_extract.targets.postgres.connection import Unalterable, run_ddl
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.workers import WorkerPool

log = logging.getLogger(__name__)


class _Definition(Struct):
    name: str
    statements: list[str]


class _Saved(Struct):
    table_schema: str
    table_name: str
    index_name: str
    statements: str

    @property
    def table(self) -> Name:
        return self.table_schema, self.table_name


def _definitions(table: TargetTable, key_index: str) -> str:
    """Build the query for the statements that recreate each droppable index, as fully as `pg_dump` does."""
    return f"""
        SELECT i.relname AS name, array_remove(ARRAY[
            format('SET default_tablespace = %L', coalesce(s.spcname, '')), pg_get_indexdef(i.oid),
            'RESET default_tablespace',
            'COMMENT ON INDEX ' || i.oid::regclass::text || ' IS '
                || quote_literal(obj_description(i.oid, 'pg_class')),
            CASE WHEN x.indisclustered
                THEN format('ALTER TABLE %s CLUSTER ON %I', x.indrelid::regclass, i.relname) END
        ] || ARRAY(
            SELECT format('ALTER INDEX %s ALTER %s SET STATISTICS %s', i.oid::regclass, attnum, attstattarget)
            FROM pg_attribute WHERE attrelid = i.oid AND attstattarget >= 0 ORDER BY attnum
        ), NULL) AS statements
        FROM pg_index x JOIN pg_class i ON i.oid = x.indexrelid
        LEFT JOIN pg_tablespace s ON s.oid = i.reltablespace
        WHERE x.indrelid = {table.oid:d} AND x.indisvalid AND NOT x.indisreplident AND NOT i.relispartition
          AND i.relname <> {sql.literal(key_index)}
          AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = i.oid)
          AND has_schema_privilege(i.relnamespace, 'CREATE')
          AND (i.reltablespace = 0 OR has_tablespace_privilege(i.reltablespace, 'CREATE'))"""


class DeferredIndexes:
    """The indexes that one Replicat has dropped for a load, as stored on the target."""

    def __init__(self, connection: Connection, store: CheckpointStore) -> None:
        self._connection = connection
        self._store = store

    async def with_secondary_indexes(self, tables: list[TargetTable]) -> set[int]:
        """Return the OIDs of those tables that have an index beside their primary key, with one query."""
        if not tables:
            return set()
        oids = sql.oids(table.oid for table in tables)
        query = f"SELECT indrelid FROM pg_index WHERE indrelid = ANY({oids}) AND NOT indisprimary"
        return {int(oid or 0) for [oid] in await self._connection.query(query)}

    async def drop_for_load(self, table: TargetTable, key_index: str) -> None:
        """Store and drop the indexes. Call it outside any transaction, so that each is stored first."""
        if table.is_partitioned or not table.is_owned:
            return
        query = _definitions(table, key_index)
        for index in await self._connection.fetch(query, _Definition):
            values = (*table.name, index.name, msgspec.json.encode(index.statements).decode())
            await self._connection.query(
                f"""INSERT INTO {INDEXES} VALUES ({self._store.name}, {", ".join(map(sql.literal, values))})
                    ON CONFLICT (replicat, table_schema, index_name)
                    DO UPDATE SET statements = excluded.statements"""
            )
            if index in await self._connection.fetch(query, _Definition):
                await self._connection.query(f"DROP INDEX IF EXISTS {sql.name(table.name[0], index.name)}")
                log.info(
                    "index %s is set aside until %s is loaded", display_name(index.name), table.display_name
                )
            else:  # a DBA is changing it, so it stays theirs
                await self._connection.query(self._forgetting(table.name[0], index.name))

    async def rebuild_due(
        self, is_due: Callable[[Name], bool], workers: WorkerPool | None = None
    ) -> set[Name]:
        """Rebuild the indexes of the tables that are due, and return the tables that had any."""
        query = f"SELECT * FROM {INDEXES} WHERE {self._store.is_ours} ORDER BY index_name"
        due = [saved for saved in await self._connection.fetch(query, _Saved) if is_due(saved.table)]
        built = await workers.build_indexes(due, self._try_to_rebuild) if workers else []
        for saved in due:
            if saved not in built:
                await self._rebuild(saved)
            await self._connection.query(self._forgetting(saved.table_schema, saved.index_name))
        return {saved.table for saved in due}

    async def _try_to_rebuild(self, connection: Connection, saved: _Saved) -> None:
        """Build an index in one transaction, so that a refusal leaves the worker's settings as they are."""
        if statements := await self._statements(connection, saved):
            await connection.execute("; ".join(statements).encode())

    async def _statements(self, connection: Connection, saved: _Saved) -> list[str]:
        """Return what builds an index again, unless a DBA has made one of its name in the meantime."""
        index, table = (sql.name(saved.table_schema, name) for name in (saved.index_name, saved.table_name))
        statements = msgspec.json.decode(saved.statements, type=list[str])
        [[has_table, is_valid, definition]] = await connection.query(
            f"""SELECT to_regclass({sql.literal(table)}), indisvalid, pg_get_indexdef(indexrelid)
                FROM (SELECT) AS one LEFT JOIN pg_index ON indexrelid = to_regclass({sql.literal(index)})"""
        )
        if is_valid == "f":
            statements.insert(0, f"DROP INDEX {index}")
        elif definition in statements:  # we were interrupted right after making it
            statements.remove(definition)
        elif definition or not has_table:
            return []
        log.info("building index %s", display_name(saved.table_schema, saved.index_name))
        # Behind a pooler, a SET and its RESET must share a transaction.
        return ["; ".join(statements)] if connection.is_pooled else statements

    async def _rebuild(self, saved: _Saved) -> None:
        shown = display_name(saved.table_schema, saved.index_name)
        try:
            for statement in await self._statements(self._connection, saved):
                await run_ddl(self._connection, statement, shown, "cannot be built again")
        except Unalterable as error:
            give_up = self._forgetting(saved.table_schema, saved.index_name)
            fix = f"{error.fix}; or do without it: {give_up}"
            raise NeedsLaterStructure(YbxError(Code.TARGET_TABLE_UNSUITABLE, error.message, fix)) from None

    async def forget(self, schema: str, index: str) -> None:
        """Give up an index that is set aside, if it is."""
        await self._connection.query(self._forgetting(schema, index))

    def _forgetting(self, schema: str, index: str) -> str:
        which = f"table_schema = {sql.literal(schema)} AND index_name = {sql.literal(index)}"
        return f"DELETE FROM {INDEXES} WHERE {self._store.is_ours} AND {which}"
