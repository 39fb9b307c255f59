"""The terms that a merge's statements share. Each covers a range of row ids, or a step through the target.

The work table `diff` gets a row for each difference. Where staged and target rows cannot be matched by id,
the work table `seen` first gets a row for each row of both. In the statements `t` is the target table, `s` a
staged row and `d` a difference.
"""

from typing import Literal

from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.apply.destination import Destination
from yb_extract.targets.postgres.load.staged_rows import (
    EXPANDED,
    array_of,
    cells_of,
    hash_of,
    id_of,
)
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn

DifferenceKind = Literal["remove", "thin", "change", "add"]
"""What a merge does about a difference. `thin` removes some of several equal rows."""
Span = tuple[str, str]
"""A range of row ids in hex, which excludes its start and includes its end. An empty bound is open."""
SEEN_COLUMNS = (
    "digest bytea, had bigint, wanted bigint, gone bigint, staged bytea[], key bytea[], n bigserial"
)
DIFF_COLUMNS = "digest bytea, kind text, had bigint, wanted bigint, staged bytea, key bytea[]"
DISPLACED_COLUMNS = "cells bytea[], changed bytea[]"
"""The columns for a displaced row: its old and its new values, indexed by the target's column numbers."""


def within(span: Span, alias: str = "") -> str:
    """Build the condition that a row's id lies in the span."""
    bounds = (
        f"{alias}id {operator} '\\x{end}'" for operator, end in zip((">", "<="), span, strict=True) if end
    )
    return " AND ".join(bounds) or "true"


def exact_cell(value: str, column: TargetColumn) -> str:
    """Build a value's text as bytes. `textsend` converts to the client's encoding, which is UTF-8."""
    return f"CASE WHEN {value} IS DISTINCT FROM NULL THEN textsend({column.printed(value)}) END"


def as_cell(value: str, column: TargetColumn) -> str:
    """Build the bytes by which a value is compared."""
    return exact_cell(column.comparable(value) if column.ignores_zeros else value, column)


def own_cell(column: TargetColumn) -> str:
    return as_cell(f"t.{sql.name(column.name)}", column)


def as_text(cell: str) -> str:
    return f"convert_from({cell}, 'UTF8')"


class MergeTerms:
    """Names the tables, keys and cells of one staged load and its target table."""

    def __init__(self, copy: TableCopy, destination: Destination) -> None:
        self._copy, self._computed = copy, destination.computed
        self._table = table = destination.table
        self._fields, self._key = destination.fields, destination.key or destination.fields
        self._is_keyed = bool(destination.key)
        self._keeps_rows, self._has_staged_key = copy.keeps_rows, bool(copy.layout.key)
        columns, cells = copy.layout.columns, cells_of(copy.staged_columns, "s.cells")
        self._cells = [cells[column.name] for column in columns]
        self.staging, self.seen, self.diff, self.displaced = (
            sql.name(SCHEMA, name)
            for name in (copy.staging, f"{copy.staging}_seen", f"{copy.staging}_diff", copy.displaced)
        )
        self.retyped = [field for field in self._fields if not field.has_source_text(copy.layout)]
        """The fields whose text may differ between the two servers for one and the same value."""
        is_same_key = copy.layout.key == tuple(columns[f.place].name for f in destination.key)
        self.has_same_ids = self._is_keyed and is_same_key and not set(self.retyped) & set(self._key)
        self.has_same_ids &= not copy.former_keys
        """Whether a staged row and a target row with the same key have the same id."""
        self.can_probe = self._is_keyed and destination.is_key_unique
        self.can_probe &= all(field.column.not_null for field in self._key)
        """Whether an index can find each difference's row. If not, one scan must serve all differences."""
        self._changeable = [field for field in self._fields if field not in self._key]
        self.can_update = not any(field.column.is_always_identity for field in self._changeable)
        written = {field.column.attnum for field in self._fields}
        self._stored = [column for column in table.columns if not column.is_generated]
        self._targets_own = [column for column in self._stored if column.attnum not in written]
        self._own_key = array_of(own_cell(field.column) for field in self._key)
        self._id = id_of if self._is_keyed else hash_of
        self._own_id = self._id(self._own_key)
        self._own_digest = self._digest([own_cell(field.column) for field in self._fields])

    def _digest(self, cells: list[str]) -> str:
        return hash_of(array_of(cells)) if self._is_keyed else "''::bytea"

    def _staged_rows(self, condition: str) -> str:
        return f"(SELECT id, copies, {EXPANDED} FROM {self.staging} WHERE {condition} OFFSET 0) s"
