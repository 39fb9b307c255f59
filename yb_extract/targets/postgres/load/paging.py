"""Divides a target table into steps of a bounded size, each a range that its primary key's index can read."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from yb_extract.postgres import sql
from yb_extract.postgres.chunks import queries
from yb_extract.postgres.chunks.queries import HASH_CODES, MOST_HASH_KEYS, ChunkQueries, KeyColumn
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.load.merge_progress import PageBookmark
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail.state import Key

STEP_ROWS = 10_000
_COPY_BYTES = 1 << 20


Step = tuple[str, PageBookmark]
"""A condition on the table's columns, and where to go on after its rows."""
_END = PageBookmark(HASH_CODES)


async def read_key(connection: Connection, table: TargetTable) -> tuple[KeyColumn, ...]:
    """Read the primary key, if the table can be walked by it."""
    primary = f"SELECT indexrelid FROM pg_index WHERE indrelid = {table.oid:d} AND indisprimary"
    key = await queries.read_key(connection, int(await connection.value(primary) or 0))
    return key if all(column.can_page for column in key) else ()


async def steps(
    server: TargetServer, table: TargetTable, start: PageBookmark | None = None
) -> AsyncIterator[Step]:
    """Yield the steps through the table's `scope`, from `start` on. Without a usable key there is just one.

    The caller may change a step's rows before it asks for the next step.
    """
    connection, start = server.connection, start or PageBookmark()
    if start == _END:
        return
    if not (key := await read_key(connection, table)):
        yield table.scope, _END
        return
    hash_columns = await queries.count_hash_columns(connection, server.dialect, table.oid)
    chunks = ChunkQueries(table.sql_name, (), key, hash_columns, None, table.is_partitioned)
    walk = _Walk(connection, table.only_name, chunks)
    async for condition, bookmark in walk.by_hash(start) if hash_columns else walk.by_key((), start):
        yield condition if table.scope == "true" else f"{condition} AND {table.scope}", bookmark


async def count_rows(server: TargetServer, table: TargetTable) -> int:
    """Count the table's rows, a step at a time."""
    counting = f"SELECT count(*) FROM {table.only_name} WHERE "
    counts = [await server.connection.value(counting + step) async for step, _ in steps(server, table)]
    return sum(int(count or 0) for count in counts)


def _all(conditions: Sequence[str]) -> str:
    return " AND ".join(conditions) or "true"


@dataclass
class _Walk:
    """Finds the steps through one table's rows, by hash code or in key order."""

    _connection: Connection
    _rows: str
    _queries: ChunkQueries

    async def by_hash(self, start: PageBookmark) -> AsyncIterator[Step]:
        queries, first, width = self._queries, start.hash_code, HASH_CODES
        can_be_crowded = queries.hash_columns < len(queries.key)
        while first < HASH_CODES:
            is_resumed = first == start.hash_code and bool(start.key)
            end = first + 1 if is_resumed else min(first + width, HASH_CODES)
            condition = _all(queries.in_hash_range(first, end))
            sample = f"SELECT FROM {self._rows} WHERE {condition} LIMIT {STEP_ROWS + 1}"
            rows = int(await self._connection.value(f"SELECT count(*) FROM ({sample}) AS sample") or 0)
            if rows > STEP_ROWS and end > first + 1:
                width = max(1, (end - first) // 4)
                continue
            if is_resumed or (rows > STEP_ROWS and can_be_crowded):
                async for step in self._by_hash_key(start if is_resumed else PageBookmark(first)):
                    yield step
            else:
                yield condition, PageBookmark(end)
            first, width = end, width * 2 if rows < STEP_ROWS // 2 else width

    async def _by_hash_key(self, start: PageBookmark) -> AsyncIterator[Step]:
        after = start.key[: self._queries.hash_columns]
        if after and (start.key != after or start.is_entered):
            async for step in self.by_key(after, start):
                yield step
        while True:
            query = self._queries.hash_keys(start.hash_code, after or None, MOST_HASH_KEYS)
            lines = [line async for batch in self._connection.copy_out(query, _COPY_BYTES) for line in batch]
            for line in lines:
                after = self._queries.key_in(line)
                async for step in self.by_key(after, PageBookmark(start.hash_code)):
                    yield step
            if len(lines) < MOST_HASH_KEYS:
                return

    async def by_key(self, prefix: Key, start: PageBookmark) -> AsyncIterator[Step]:
        """Yield the steps through the rows whose key starts with `prefix`.

        The value of the next key column at which a step ends may have many rows, so it gets steps of its own.
        """
        queries, depth, code = self._queries, len(prefix), start.hash_code
        column, is_last = queries.key[depth], depth + 1 == len(queries.key)
        after = start.key[: depth + 1] if len(start.key) > depth else ()
        if after and (start.key != after or start.is_entered):
            async for step in self.by_key(after, start):
                yield step
        while True:
            rest = queries.past(after, depth) if after else queries.equal(prefix)
            bound = await self._connection.query(
                f"""SELECT {column.printed("bound")} FROM (
                        SELECT {sql.name(column.name)} FROM {self._rows} WHERE {_all(rest)}
                        ORDER BY {column.order} OFFSET {STEP_ROWS - 1} LIMIT 1) AS step(bound)"""
            )
            if not bound:
                yield _all(rest), PageBookmark(code, prefix) if prefix else _END
                return
            after = (*prefix, value := bound[0][0] or "")
            operator = (">" if column.direction else "<") + "=" * is_last
            yield _all([*rest, column.compare(operator, value)]), PageBookmark(code, after, not is_last)
            if not is_last:
                async for step in self.by_key(after, PageBookmark(code)):
                    yield step
