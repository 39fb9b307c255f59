"""A load into a table that has rows: gathered aside as text, then merged in one transaction.

The staging table's columns are named by the source's column numbers, so renames and drops pass it by.
"""

import hashlib
import re
from collections.abc import Collection

from yb_extract.errors import Code, YbxError
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.destination import Destination, Field, Mode
from yb_extract.replicat.database.statements import join_methods, replace_rows
from yb_extract.source import sql
from yb_extract.source.connection import Connection
from yb_extract.source.faults import ServerError
from yb_extract.source.heartbeat import SCHEMA
from yb_extract.trail import Column, Layout, Position

_IN_EACH_OTHERS_WAY = ("23505", "23P01")


class FoldedRows(YbxError):
    def __init__(self) -> None:
        super().__init__(Code.ROW_REFUSED, "the target's key takes some of its rows for one and the same")


def name_for(replicat: str, load_begin: Position) -> str:
    return f"{replicat.lower()}_load_{hashlib.sha256(str(load_begin).encode()).hexdigest()[:16]}"


def _name(column: Column) -> str:
    return f"c{column.attnum}"


async def create(connection: Connection, name: str, layout: Layout) -> None:
    table = sql.name(SCHEMA, name)
    parts = [f"{_name(column)} text" for column in layout.columns]
    key = [_name(column) for name in layout.key for column in layout.columns if column.name == name]
    parts += [f"PRIMARY KEY ({', '.join(key)})"] if key else []
    await connection.query(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({', '.join(parts)})")
    if not key:  # a publication of all tables would otherwise refuse our deletes
        await connection.query(f"ALTER TABLE {table} REPLICA IDENTITY FULL")


async def follow(connection: Connection, name: str, layout: Layout) -> None:
    by_name = {column.name: column for column in layout.columns}
    for change in layout.changes:
        if change.kind == "add":
            value = "NULL" if change.old_rows is None else sql.literal(change.old_rows)
            column = _name(by_name[change.column])
            await connection.query(
                f"ALTER TABLE {sql.name(SCHEMA, name)} ADD IF NOT EXISTS {column} text DEFAULT {value}"
            )


def destination_of(layout: Layout, table: TargetTable) -> Destination:
    columns = {column.name: column for column in table.columns}
    fields = {c.name: Field(place, columns[_name(c)]) for place, c in enumerate(layout.columns)}
    key = [fields[name] for name in layout.key]
    return Destination(layout.qualified_name, table, len(fields), list(fields.values()), key, Mode.LOADING)


async def merge(connection: Connection, name: str, layout: Layout, destination: Destination) -> None:
    """Rows that are right already stay untouched, and so do the columns that only the target has."""
    table, staged = destination.table, f"{sql.name(SCHEMA, name)} s"
    values = {f.name: f.cast(f"s.{_name(layout.columns[f.place])}") for f in destination.fields}
    insert = f"{table.insert_into(values)} SELECT {', '.join(values.values())} FROM {staged}"
    await connection.query(f"ANALYZE {sql.name(SCHEMA, name)}; {join_methods(scans=True)}")
    key = {layout.columns[field.place].name for field in destination.key}
    if key and key == set(layout.key) and destination.is_key_unique:
        match = " AND ".join(f.equals(f"s.{_name(layout.columns[f.place])}") for f in destination.key)
        is_gone = f"NOT EXISTS (SELECT FROM {staged} WHERE {match})"
        await connection.query(f"DELETE FROM {table.own_rows} t WHERE {is_gone}")
        theirs, ours = ", ".join(f"t.{name}" for name in values), ", ".join(values.values())
        differing = f"{staged} WHERE {match} AND ROW({theirs})::text <> ROW({ours})::text"
        await _correct(connection, destination, values, differing)
        await connection.query(f"{insert} WHERE NOT EXISTS (SELECT FROM {table.own_rows} t WHERE {match})")
        is_short = f"SELECT (SELECT count(*) FROM {table.own_rows}) < (SELECT count(*) FROM {staged})"
        if not table.has_replica_triggers and await connection.value(is_short) == "t":
            raise FoldedRows
    else:
        await connection.query(f"DELETE FROM {table.own_rows}; {insert}")
    await connection.query(join_methods(scans=False))


async def _correct(
    connection: Connection, destination: Destination, values: dict[str, str], rows: str
) -> None:
    """One UPDATE can neither set an identity column, nor let two rows swap a unique value."""
    table = destination.table
    if not any(field.column.is_always_identity for field in destination.fields):
        assignments = ", ".join(f"{name} = {value}" for name, value in values.items())
        try:
            await connection.query(
                f"SAVEPOINT merge; UPDATE {table.own_rows} t SET {assignments} FROM {rows}"
            )
        except ServerError as error:
            if error.sqlstate not in _IN_EACH_OTHERS_WAY:
                raise
            await connection.query("ROLLBACK TO merge")
        else:
            return
    await connection.query(replace_rows(table, values, rows))


async def drop_unused(connection: Connection, replicat: str, in_use: Collection[str]) -> None:
    rows = await connection.query(f"SELECT tablename FROM pg_tables WHERE schemaname = '{SCHEMA}'")
    for [name] in rows:
        if name and name not in in_use and re.fullmatch(f"{replicat.lower()}_load_[0-9a-f]{{16}}", name):
            await connection.query(f"DROP TABLE IF EXISTS {sql.name(SCHEMA, name)}")
