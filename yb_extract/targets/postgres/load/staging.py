"""Creates and drops our work tables: staging tables for loads, and tables for rows that merges remove."""

import hashlib
import logging
import re
from collections.abc import AsyncIterator, Collection
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from yb_extract.model.position import Position
from yb_extract.model.refusals import INCOMPLETE
from yb_extract.model.row_batch import RowBatch
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.load import paging
from yb_extract.targets.postgres.load.merge_terms import within
from yb_extract.targets.postgres.load.staged_rows import (
    IS_PARTIAL,
    UNSENT,
    array_of,
    as_update,
    cells_of,
    staged_id,
)
from yb_extract.targets.postgres.load.unmerged import UnmergedLoad
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction

log = logging.getLogger(__name__)

_COPIES = "yb_extract_copies"
KEPT_DAYS = 7


def name_for(replicat: str, seed: object) -> str:
    """Name a work table. The same seed gives the same name, so a retry finds it."""
    return f"{replicat.lower()}_load_{hashlib.sha256(str(seed).encode()).hexdigest()[:16]}"


async def create_work_table(
    transaction: TargetTransaction, copy: TableCopy, name: str, columns: str, *key: str
) -> None:
    """Create a work table anew, with an ordered primary key that starts with the column `id`."""
    connection = transaction.connection
    await transaction.before_ddl(copy)
    # YugabyteDB would hash the key. Only its own build has the grammar to say otherwise.
    hashes_keys = "-YB-" in (await connection.value("SHOW server_version") or "")
    table = sql.name(SCHEMA, name)
    primary = ", ".join(column + " ASC" * hashes_keys for column in ("id", *key))
    if await _exists(connection, table):
        await connection.query(f"DROP TABLE {table}")
    await connection.query(f"CREATE TABLE {table} (id bytea, {columns}, PRIMARY KEY ({primary}))")


async def _exists(connection: Connection, table: str) -> bool:
    return bool(await connection.value(f"SELECT to_regclass({sql.literal(table)})"))


async def begin(transaction: TargetTransaction, copy: TableCopy, name: str) -> None:
    """Give the copy an empty staging table."""
    await create_work_table(transaction, copy, name, "copies bigint, cells bytea[]")
    copy.drop_staging()
    copy.staging, copy.merge = name, None
    copy.staged_columns = [ColumnBinding(name) for name in copy.layout.column_names]
    transaction.changed.add(copy.source)


async def id_after(connection: Connection, table: str, after: str, rows: int) -> str:
    """Return the id that lies `rows` rows after the id `after` in a work table, or "" if there are fewer."""
    found = f"SELECT id FROM {table} WHERE {within((after, ''))} ORDER BY id OFFSET {rows - 1} LIMIT 1"
    return await connection.value(f"SELECT encode(({found}), 'hex')") or ""


async def steps(transaction: TargetTransaction, copy: TableCopy) -> AsyncIterator[str]:
    """Yield conditions that divide the staged rows `s` into steps, for work that is safe to repeat."""
    after, table = "", sql.name(SCHEMA, copy.staging)
    transaction.changed.add(copy.source)
    while True:
        await transaction.applier.begin()
        end = await id_after(transaction.connection, table, after, paging.STEP_ROWS)
        yield within((after, end), "s.")
        if not (after := end):
            return
        await transaction.before_scan()


async def discard_partial_rows(
    transaction: TargetTransaction, copy: TableCopy, position: Position, condition: str = "true"
) -> None:
    """Discard the partial rows `s` that nothing can complete, so that the copy is not green without them."""
    layout, applier = copy.layout, transaction.applier
    cells, names = cells_of(copy.staged_columns, "cells"), layout.column_names
    values = ", ".join(f"encode({cells[name]}, 'hex')" for name in names)
    rows = f"{sql.name(SCHEMA, copy.staging)} s WHERE {condition} AND {IS_PARTIAL}"
    await applier.begin()
    found = await transaction.connection.query(f"DELETE FROM {rows} RETURNING {values}")
    for update in map(as_update, found if copy.misses(INCOMPLETE) else ()):
        applier.leave_out(RowBatch("update", position, layout, copy.source, names, [update]), INCOMPLETE)
    await applier.write_refused()


async def convert(transaction: TargetTransaction, copy: TableCopy, name: str) -> None:
    """Convert a staging table of release 0.1.0, which had text columns.

    That release checked at a load's start that it may replace the rows, so the merge needs no permission.
    """
    old = sql.name(SCHEMA, copy.staging)
    await begin(transaction, copy, name)
    cells = array_of(f"convert_to(c{column.attnum}, 'UTF8')" for column in copy.layout.columns)
    rows = f"SELECT 1 AS copies, {cells} AS cells FROM {old}"
    if not copy.layout.key:
        rows = f"SELECT count(*) AS copies, {cells} AS cells FROM {old} GROUP BY 2"
    rows = f"SELECT {staged_id(copy, 'cells')}, copies, cells FROM ({rows}) AS old"
    await transaction.run([f"INSERT INTO {sql.name(SCHEMA, name)} {rows}"])
    copy.is_admitted = True


async def keep_unmerged(connection: Connection, copy: TableCopy) -> None:
    """Save each of `copy.unmerged` in a table for the DBA, and forget those whose table has been dropped.

    Call it outside any transaction, and before `drop_unused`.
    """
    for load in list(copy.unmerged):
        saved = sql.name(SCHEMA, "_unmerged_".join(load.staging.rsplit("_load_", 1)))
        if not load.problem:
            await _save_unmerged(connection, load, saved)
        if not await _exists(connection, saved):
            copy.unmerged.remove(load)
            continue
        while load.excluded:
            await connection.query(f"ALTER TABLE {saved} DROP IF EXISTS {sql.name(load.excluded.pop())}")
        if not load.problem:
            [[rows, deletes]] = await connection.query(
                f"SELECT sum(({_COPIES} > 0)::int), sum(({_COPIES} <= 0)::int) FROM {saved}"
            )
            load.problem = (
                f"a load was given up with kept rows or deletes that no other load brings (rows: {rows}, "
                f"deletes: {deletes}); apply those that the target lacks, and then DROP TABLE {saved}"
            )
            log.warning("%s: %s", copy.layout.name, load.problem)


async def _save_unmerged(connection: Connection, load: UnmergedLoad, saved: str) -> None:
    """Copy the staged rows to a table of text columns, or of bytes if the server's encoding lacks a value."""
    staged = sql.name(SCHEMA, load.staging)
    rows = f"FROM {staged} WHERE {load.rows}"
    if not (await _exists(connection, staged) and await connection.query(f"SELECT {rows} LIMIT 1")):
        return
    cells = cells_of([replace(cell, name=cell.applied_name) for cell in load.staged_columns], "cells")

    def creation(form: str) -> str:
        sent = {name: f"CASE WHEN {cell} < {UNSENT} THEN {cell} END" for name, cell in cells.items() if name}
        values = [f"{form.format(cell)} AS {sql.name(name)}" for name, cell in sent.items()]
        columns = ", ".join([f"copies AS {_COPIES}", *values])
        return f"CREATE TABLE IF NOT EXISTS {saved} AS SELECT {columns} {rows}"

    try:
        await connection.query(creation("convert_from({}, 'UTF8')"))
    except ServerError as error:
        if not is_about_a_row(error):
            raise
        await connection.query(creation("{}"))


async def drop_unused(connection: Connection, replicat: str, in_use: Collection[str]) -> None:
    """Drop the work tables that no copy names, and the removed rows that have expired."""
    rows = await connection.query(f"SELECT tablename FROM pg_tables WHERE schemaname = '{SCHEMA}'")
    for name in (name or "" for [name] in rows):
        # A merge's work tables bear the name of their staging table, and a suffix.
        work = re.fullmatch(f"({replicat.lower()}_load_[0-9a-f]{{16}})(?:_seen|_diff)?", name)
        removed = re.fullmatch(rf"{replicat.lower()}_removed_\d{{8}}_[0-9a-f]{{12}}", name)
        if (work and work[1] not in in_use) or (removed and is_expired(name)):
            await connection.query(f"DROP TABLE IF EXISTS {sql.name(SCHEMA, name)}")


def plan_removed_rows(replicat: str, copy: TableCopy, table: TargetTable) -> tuple[str, str]:
    """Return the name of a table for the rows that a merge removes, and the statement that creates it."""
    shape = [(column.name, column.type_name, column.not_null) for column in table.columns]
    # A retry finds the same name.
    digest = hashlib.sha256(repr((copy.staging, table.oid, shape)).encode()).hexdigest()
    name = f"{replicat.lower()}_removed_{datetime.now(UTC):%Y%m%d}_{digest[:12]}"
    return name, f"CREATE TABLE IF NOT EXISTS {sql.name(SCHEMA, name)} (LIKE {table.sql_name})"


async def create_for_removed_rows(transaction: TargetTransaction, copy: TableCopy, table: TargetTable) -> str:
    """Create the table for a merge's removed rows, note its columns in the copy, and return its name."""
    name, creation = plan_removed_rows(transaction.replicat.name, copy, table)
    copy.removals = {old: names for old, names in copy.removals.items() if not is_expired(old)}
    copy.former_removals = {old: names for old, names in copy.former_removals.items() if not is_expired(old)}
    copy.removals[name] = {column.attnum: column.name for column in table.columns}
    await transaction.before_ddl(copy)
    await transaction.connection.query(creation)
    return name


def is_expired(name: str) -> bool:
    """Tell whether a table of removed rows has been kept for long enough."""
    return name.split("_")[-2] < f"{datetime.now(UTC) - timedelta(days=KEPT_DAYS):%Y%m%d}"


def restore_advice(table: TargetTable, name: str) -> str:
    """Say for the log how to get the removed rows back."""
    names = table.stored_names
    statement = f"{table.insert_into(names)} SELECT {', '.join(names)} FROM {sql.name(SCHEMA, name)}"
    return f"for {KEPT_DAYS} days, this brings the removed ones back: {statement}"
