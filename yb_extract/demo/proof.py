"""Rebuilds the demo's tables from the trail alone, and compares them with the server's."""

from collections import defaultdict
from pathlib import Path

import psycopg
from psycopg import sql

from yb_extract.trail import Change, TableEvent, TrailReader
from yb_extract.trail.records import Row

Rows = dict[str | None, Row]
"""By `id`, which is the key of every table in the demo."""


def replay(trail: Path) -> dict[str, Rows]:
    tables: dict[str, Rows] = defaultdict(dict)
    for record in TrailReader(trail):
        if isinstance(record, Change):
            rows = tables[record.layout.table]
            old = rows.pop((record.before or record.after or {})["id"], None)
            if record.after and (old or record.op != "update"):
                rows[record.after["id"]] = (old or {}) | record.after
        elif isinstance(record, TableEvent) and record.op == "load_begin":
            tables[record.layout.table].clear()
        elif isinstance(record, TableEvent) and record.op == "layout":
            added = {
                change.column: change.old_rows for change in record.layout.changes if change.kind == "add"
            }
            for row in tables[record.layout.table].values():
                row |= added
    return tables


def read_table(connection: psycopg.Connection, table: str) -> Rows:
    query = "SELECT (SELECT json_object_agg(key, value) FROM json_each_text(to_json(t))) FROM {} AS t"
    return {row["id"]: row for (row,) in connection.execute(sql.SQL(query).format(sql.Identifier(table)))}
