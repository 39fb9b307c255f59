"""Builds the statements of a merge. Each covers a range of row ids, or a step through the target.

The work table `diff` gets a row for each difference. Where staged and target rows cannot be matched by id,
the work table `seen` first gets a row for each row of both. Filling them changes nothing that the target's
users see. In the statements `t` is the target table, `s` a staged row and `d` a difference.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.apply.destination import Destination, TargetField
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.load.staged_rows import (
    EXPANDED,
    ORIGIN,
    UNSENT,
    array_of,
    cells_of,
    former_id,
    hash_of,
    id_of,
)
from yb_extract.targets.postgres.load.unmerged import EARLY_CHANGE
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable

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
# An explicit cast to one of these cuts a long value short, where storing it fails.
_CUTTING_TYPES = ("character varying", "bpchar", "bit varying", '"bit"')


def within(span: Span, alias: str = "") -> str:
    """Build the condition that a row's id lies in the span."""
    bounds = (
        f"{alias}id {operator} '\\x{end}'" for operator, end in zip((">", "<="), span, strict=True) if end
    )
    return " AND ".join(bounds) or "true"


def _exact_cell(value: str, column: TargetColumn) -> str:
    """Build a value's text as bytes. `textsend` converts to the client's encoding, which is UTF-8."""
    return f"CASE WHEN {value} IS DISTINCT FROM NULL THEN textsend({column.printed(value)}) END"


def _as_cell(value: str, column: TargetColumn) -> str:
    """Build the bytes by which a value is compared."""
    return _exact_cell(column.comparable(value) if column.ignores_zeros else value, column)


def _own_cell(column: TargetColumn) -> str:
    return _as_cell(f"t.{sql.name(column.name)}", column)


def _id_under(key: list[ColumnBinding], table: TargetTable) -> str:
    """Build the id that a row of the target would have been staged under, had this been the key."""
    found: dict[int | str, str] = {c.attnum: _own_cell(c) for c in table.columns}
    found |= {column.name: _own_cell(column) for column in table.columns}
    return id_of(array_of(found.get(binding.attnum or binding.name, "NULL") for binding in key))


def _as_text(cell: str) -> str:
    return f"convert_from({cell}, 'UTF8')"


def _displaced_values(columns: Iterable[TargetColumn]) -> list[str]:
    return [TargetField(0, column).cast(_as_text(f"p.cells[{column.attnum}]")) for column in columns]


def move_displaced(work_table: str, span: Span, table: TargetTable, into: str) -> str:
    """Build the statement that moves a table's displaced rows, as they were, to a table with its columns."""
    values = _displaced_values(column for column in table.columns if not column.is_generated)
    return f"""WITH gone AS (DELETE FROM {work_table} WHERE {within(span)} RETURNING cells)
               INSERT INTO {into} ({", ".join(table.stored_names)}) OVERRIDING SYSTEM VALUE
               SELECT {", ".join(values)} FROM gone p"""


class MergeSql:
    """Builds the statements for one staged load and its target table."""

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
        self._own_key = array_of(_own_cell(field.column) for field in self._key)
        self._id = id_of if self._is_keyed else hash_of
        self._own_id = self._id(self._own_key)
        self._own_digest = self._digest([_own_cell(field.column) for field in self._fields])
        self._tombstone_ids = [
            former_id(number, _id_under(key, table)) for number, key in enumerate(copy.former_keys)
        ]
        """For each former key, the SQL for the id that a target row's tombstone would have."""

    def _digest(self, cells: list[str]) -> str:
        return hash_of(array_of(cells)) if self._is_keyed else "''::bytea"

    def _staged_rows(self, condition: str) -> str:
        return f"(SELECT id, copies, {EXPANDED} FROM {self.staging} WHERE {condition} OFFSET 0) s"

    def _as_stored(self, field: TargetField) -> str:
        """Build the staged cell as the target would print it. It fails if the type refuses the value."""
        text, column = self._cells[field.place], field.column
        checked = field.checked(_as_text(text))
        if column.char_type:  # each step names its input several times, so nested ones would multiply
            read = f"SELECT {field.cast('checked')}::{column.type_name} AS stored"
            row = f"({read} FROM (SELECT {checked} AS checked OFFSET 0) AS cell OFFSET 0) AS cell"
            return f"(SELECT {_as_cell('stored', column)} FROM {row})"
        value = field.cast(checked)
        stored = f"{value}::{column.type_name}"
        if not column.base_type.startswith(_CUTTING_TYPES):
            return _as_cell(stored, column)
        is_unchanged = f"{stored}::{column.base_type} OPERATOR(pg_catalog.=) {value}"
        return f"CASE WHEN {is_unchanged} THEN {_as_cell(stored, column)} ELSE {text} END"

    def complete(self, partial_rows: str) -> str:
        """Build the statement that completes those partial rows which the target has."""
        copy = self._copy
        names, staged = copy.layout.column_names, cells_of(copy.staged_columns, "s.cells")
        columns = {names[field.place]: field.column for field in (*self._fields, *self._computed)}
        own = {name: _exact_cell(f"t.{sql.name(column.name)}", column) for name, column in columns.items()}
        cells = array_of(
            f"CASE WHEN {staged[cell.name]} >= {UNSENT} THEN {own[cell.name]} ELSE {staged[cell.name]} END"
            if cell.name in own
            else "NULL"
            for cell in copy.staged_columns
        )
        origin = {name: _as_text(f"o.key[{number}]") for number, name in enumerate(copy.layout.key, 1)}
        keys = " AND ".join(
            f.equals(origin[names[f.place]]) for f in self._fields if names[f.place] in origin
        )
        origins = f"(SELECT s.id, {ORIGIN} AS key FROM {self.staging} s WHERE {partial_rows} OFFSET 0) o"
        rows = f"{origins}, {self._table.only_name} t WHERE s.id = o.id AND {keys}"
        return f"UPDATE {self.staging} s SET cells = {cells} FROM {rows}"

    def match_target(self, condition: str) -> Iterator[str]:
        """Build the query that looks target rows up among the staged ones, and records the differences.

        It counts each kind: `equal`, `change`, `remove` and `keep`. A second query is yielded as a fallback,
        for when the target's type refuses a value.
        """
        values = ", ".join(f"{field.name} AS c{field.place}" for field in self._fields)
        key = array_of(_as_cell(f"c{field.place}", field.column) for field in self._key)
        unstaged = "keep" if self._keeps_rows else "remove"
        for retyped in (self.retyped, []):
            tests = []
            for field in self._changeable:
                differs = f"{_as_cell(f'c{field.place}', field.column)} IS DISTINCT FROM"
                test = f"{differs} {self._cells[field.place]}"
                tests.append(f"{test} AND {differs} {self._as_stored(field)}" if field in retyped else test)
            yield f"""
                WITH pairs AS (
                    SELECT id, CASE WHEN copies IS NULL THEN '{unstaged}' WHEN copies = 0 THEN 'remove'
                                    WHEN {" OR ".join(tests) or "false"} THEN 'change'
                                    ELSE 'equal' END AS kind, key
                    FROM (SELECT t.*, s.copies, {EXPANDED}
                          FROM (SELECT *, {id_of("key")} AS id FROM (
                                    SELECT *, {key} AS key FROM (
                                        SELECT {values} FROM {self._table.only_name} WHERE {condition}) t
                                    OFFSET 0) t OFFSET 0) t
                          LEFT JOIN {self.staging} s ON s.id = t.id OFFSET 0) s
                ), found AS (
                    INSERT INTO {self.diff}
                    SELECT id, '', kind, (kind = 'remove')::int, (kind = 'change')::int, id, key FROM pairs
                    WHERE kind IN ('change', 'remove'))
                SELECT kind, count(*) FROM pairs GROUP BY kind"""

    def match_staged(self, span: Span) -> list[str]:
        """Build the statement that records the rows to add, and a fallback for a key the encoding lacks."""
        # A key that only compares equal, as 1.0 does with 1.00, is another row's.
        keys = " AND ".join(field.equals(_as_text(self._cells[field.place])) for field in self._key)
        is_there = f"EXISTS (SELECT FROM {self._table.only_name} t WHERE {keys} AND {self._own_id} = s.id)"
        return [
            f"""INSERT INTO {self.diff} SELECT id, '', 'add', 0, 1, id, NULL
                FROM {self._staged_rows(within(span))} WHERE s.copies > 0 AND {condition}"""
            for condition in (f"NOT {is_there}", "true")
        ]

    def _target_lines(self, condition: str) -> str:
        key = self._own_key if self.can_probe else "NULL::bytea[]"
        tombstones = (
            f"EXISTS (SELECT FROM {self.staging} s WHERE s.id = {id} AND s.copies = 0 OFFSET 0)"
            for id in self._tombstone_ids
        )
        gone = f"({' OR '.join(tombstones) or 'false'})::int"
        return f"""SELECT {self._own_id}, {self._own_digest}, 1, 0, {gone}, NULL::bytea[], {key}
                   FROM {self._table.only_name} t WHERE {condition}"""

    def _staged_lines(self, span: Span, retyped: Collection[TargetField]) -> str:
        def cell(field: TargetField) -> str:
            return self._as_stored(field) if field in retyped else self._cells[field.place]

        row_id, digest = "s.id", self._digest([cell(field) for field in self._fields])
        wanted, gone = "s.copies", "(s.copies = 0)::int"
        if not self._has_staged_key:  # an early insert adds to the target's rows, and not to the load's
            wanted = f"CASE WHEN {EARLY_CHANGE} THEN 0 ELSE s.copies END"
            gone = f"CASE WHEN {EARLY_CHANGE} THEN -s.copies ELSE greatest(-s.copies, 0) END"
        rows = self._staged_rows(f"{within(span)} AND cells IS NOT NULL")
        if not self.has_same_ids:  # an id names its key several times, and a key's SQL can be very long
            key = array_of(map(cell, self._key))
            rows = f"(SELECT s.id, s.copies, {key} AS key, {digest} AS digest FROM {rows} OFFSET 0) s"
            row_id, digest = self._id("s.key"), "s.digest"
        return f"SELECT {row_id}, {digest}, 0, {wanted}, {gone}, ARRAY[s.id], NULL::bytea[] FROM {rows}"

    def record_target(self, condition: str) -> str:
        """Build the statement that records the target's rows in `seen`."""
        return f"INSERT INTO {self.seen} {self._target_lines(condition)}"

    def record_staged(self, span: Span) -> list[str]:
        """Build the statement that records staged rows in `seen`, and fallbacks for a refused value."""
        choices = [self.retyped, [field for field in self.retyped if field in self._key], []]
        return [f"INSERT INTO {self.seen} {self._staged_lines(span, retyped)}" for retyped in choices]

    def compare(self, span: Span | None) -> str:
        """Build the query that fills `diff`, and counts each kind of difference and the `target` rows.

        Without a span it reads all of the target and staging tables, instead of `seen`.
        """
        if span:
            lines = f"SELECT id, digest, had, wanted, gone, staged, key FROM {self.seen} WHERE {within(span)}"
        else:
            staged = self._staged_lines(("", ""), self.retyped)
            lines = f"{self._target_lines(self._table.scope)} UNION ALL {staged}"
        # With a key, versions that both sides have are kept, as they show that an id has more than a pair.
        unsettled = "" if self._is_keyed else "WHERE had <> wanted"
        # A tombstone that matches no version in the target has only the key, so it counts for any version.
        gone = "gone + coalesce(sum(gone) FILTER (WHERE had = 0) OVER alike, 0)"
        wanted = f"greatest(wanted, had - ({gone}))" if self._keeps_rows else "wanted"
        early = "wanted"
        if self._copy.layout.keeps_rows and not self._has_staged_key:  # `gone` is negative for early inserts
            kept = f"{'had' if self._keeps_rows else 0} - gone"
            kept = "(sum(wanted) OVER (PARTITION BY id) = 0)::int" if self._is_keyed else kept
            early = f"greatest(wanted, CASE WHEN gone < 0 THEN {kept} END)"
        return f"""
            WITH sums AS (
                SELECT id, digest, sum(had)::bigint AS had, greatest(sum(wanted)::bigint, 0) AS wanted,
                       sum(gone)::bigint AS gone, max(staged) AS staged, max(key) AS key
                FROM ({lines}) AS lines(id, digest, had, wanted, gone, staged, key) GROUP BY id, digest
            ), versions AS (
                SELECT id, digest, had, {early} AS wanted, greatest(gone, 0) AS gone, staged, key FROM sums
            ), found AS (
                INSERT INTO {self.diff}
                SELECT id, digest, CASE WHEN is_pair THEN 'change' WHEN had < wanted THEN 'add'
                                        WHEN wanted = 0 THEN 'remove' ELSE 'thin' END,
                       had, wanted, staged[1], own_key
                FROM (SELECT id, digest, had, {wanted} AS wanted, staged,
                             max(key) OVER alike AS own_key,
                             sum(had) OVER alike = 1 AND sum(wanted) OVER alike = 1 AS is_pair
                      FROM versions {unsettled} WINDOW alike AS (PARTITION BY id)) AS paired
                WHERE had < wanted OR had > wanted AND NOT is_pair
                RETURNING kind, abs(had - wanted) AS rows)
            SELECT kind, sum(rows) FROM found GROUP BY kind
            UNION ALL SELECT 'target', sum(had) FROM versions"""

    def differences(self, kind: DifferenceKind, span: Span) -> str:
        return f"d.kind = '{kind}' AND {within(span, 'd.')}"

    def target_rows(self, kind: DifferenceKind, span: Span) -> tuple[str, str]:
        """Return what to join the table with, if anything, and the condition for these differences' rows."""
        condition = self.differences(kind, span)
        if self.can_probe:
            keys = (f.equals(_as_text(f"d.key[{n}]")) for n, f in enumerate(self._key, 1))
            return f"{self.diff} d", " AND ".join([condition, *keys])
        condition += f" AND d.id = {self._own_id}"
        condition += f" AND d.digest = {self._own_digest}" if kind != "change" else ""
        # OFFSET keeps it a look-up for each row, whatever the planner believes of the sizes.
        return "", f"EXISTS (SELECT FROM {self.diff} d WHERE {condition} OFFSET 0)"

    def from_target(self, kind: DifferenceKind, span: Span) -> str:
        """Build the FROM clause for the target's rows that have these differences."""
        joined, condition = self.target_rows(kind, span)
        return f"{self._table.only_name} t{joined and ', ' + joined} WHERE {condition}"

    def from_added(self, span: Span) -> tuple[str, dict[int, str]]:
        """Return the FROM clause for the rows that `add` inserts, and their keys' values as stored."""
        values = {f.column.attnum: f.comparable(_as_text(self._cells[f.place])) for f in self._key}
        return f"{self._added_rows} WHERE {self.differences('add', span)}", values

    def from_displaced(self, span: Span, *, is_restored: bool) -> tuple[str, dict[int, str]]:
        """Return the FROM clause for the rows that `restore` or `put_back` inserts, and their keys."""
        columns = [field.column for field in self._key]
        stored = zip(columns, _displaced_values(columns), strict=True)
        values = {c.attnum: c.comparable(f"{value}::{c.type_name}") for c, value in stored}
        if is_restored:
            return f"{self.displaced} p WHERE {self._is_restorable(span)}", values
        return f"{self.diff} d, LATERAL {self._displaced_row} WHERE {self.differences('add', span)}", values

    def save_removed(self, span: Span, removed: str) -> str:
        """Copy the rows that are about to be removed to the table `removed`."""
        return f"INSERT INTO {sql.name(SCHEMA, removed)} SELECT t.* FROM {self.from_target('remove', span)}"

    def soft_delete(self, span: Span, field: TargetField, time: str) -> str:
        """Give a time to the rows that the load lacks, unless they have one."""
        joined, condition = self.target_rows("remove", span)
        return f"""UPDATE {self._table.only_name} t SET {field.name} = {field.cast(sql.literal(time))}
                   {joined and "FROM " + joined} WHERE {condition} AND t.{field.name} IS NULL"""

    def thin(self, span: Span, removed: str) -> str:
        """Build the statement that removes some of several equal rows.

        YugabyteDB has no ctid, so all of them are deleted, and those that should stay are inserted again.
        """
        table, (_, condition) = self._table, self.target_rows("thin", span)
        surplus = "SELECT (old).* FROM ranked WHERE NOT stays"
        return f"""
            WITH gone AS (
                DELETE FROM {table.only_name} t WHERE {condition}
                RETURNING ROW(t.*)::{table.sql_name} AS old,
                          {self._own_id} AS id, {self._own_digest} AS digest
            ), ranked AS (
                SELECT old, row_number() OVER (PARTITION BY id, digest) <= wanted AS stays
                FROM gone JOIN {self.diff} USING (id, digest)
            ), back AS (
                {table.insert_into(table.stored_names)}
                SELECT {", ".join(f"(old).{name}" for name in table.stored_names)} FROM ranked WHERE stays)
            {f"INSERT INTO {sql.name(SCHEMA, removed)} {surplus}" if removed else surplus}"""

    def _values(self, fields: list[TargetField]) -> str:
        return ", ".join(field.cast(field.checked(_as_text(self._cells[field.place]))) for field in fields)

    @property
    def _with_staged_row(self) -> str:
        return f"{self.diff} d, LATERAL {self._staged_rows('id = d.staged')}"

    def change(self, span: Span) -> str:
        """Update the rows whose staged values differ."""
        fields, (_, condition) = self._changeable, self.target_rows("change", span)
        if self.can_probe:
            assignments = ", ".join(f"{field.name} = {self._values([field])}" for field in fields)
            return f"""UPDATE {self._table.only_name} t SET {assignments}
                       FROM {self._with_staged_row} WHERE {condition}"""
        return f"""UPDATE {self._table.only_name} t SET ({", ".join(field.name for field in fields)}) = (
                       SELECT {self._values(fields)} FROM {self._with_staged_row}
                       WHERE d.kind = 'change' AND d.id = {self._own_id}) WHERE {condition}"""

    def displace(self, span: Span) -> list[str]:
        """Copy rows that block each other to the work table, to be inserted again with the added rows."""
        old = {column.attnum: _exact_cell(f"t.{sql.name(column.name)}", column) for column in self._stored}
        old |= {f.column.attnum: _own_cell(f.column) for f in self._key if f.column.attnum in old}
        new = {column.attnum: f"p.cells[{column.attnum}]" for column in self._targets_own}
        new |= {field.column.attnum: self._cells[field.place] for field in self._fields}
        cells, changed = (array_of(row.get(n, "NULL") for n in range(1, max(row) + 1)) for row in (old, new))
        reading = f"SELECT {self._own_id}, {cells} FROM {self.from_target('change', span)}"
        return [
            f"INSERT INTO {self.displaced} {reading} ON CONFLICT (id) DO UPDATE SET cells = excluded.cells",
            f"""UPDATE {self.displaced} p SET changed = {changed} FROM {self._with_staged_row}
                WHERE p.id = d.id AND {self.differences("change", span)}""",
        ]

    def add_instead(self, span: Span) -> str:
        """Turn the changes of displaced rows into additions."""
        return f"UPDATE {self.diff} d SET kind = 'add' WHERE {self.differences('change', span)}"

    @property
    def _added_rows(self) -> str:
        return f"{self._with_staged_row}, generate_series(1, d.wanted - d.had)"

    @property
    def _displaced_row(self) -> str:
        return f"(SELECT {EXPANDED} FROM {self.displaced} WHERE id = d.id OFFSET 0) p"

    def add(self, span: Span) -> list[str]:
        """Insert the missing rows. A displaced row keeps its values in the target's own columns."""
        table, names, values = self._table, [f.name for f in self._fields], self._values(self._fields)
        rows, condition = self._added_rows, self.differences("add", span)
        if not self._targets_own:
            return [f"{table.insert_into(names)} SELECT {values} FROM {rows} WHERE {condition}"]
        own_names = [sql.name(column.name) for column in self._targets_own]
        return [
            f"""{table.insert_into(names)} SELECT {values} FROM {rows}
                WHERE {condition} AND NOT EXISTS (SELECT FROM {self._displaced_row})""",
            f"""{table.insert_into(names + own_names)}
                SELECT {values}, {", ".join(_displaced_values(self._targets_own))}
                FROM {rows}, LATERAL {self._displaced_row} WHERE {condition}""",
        ]

    def put_back(self, span: Span) -> str:
        """Insert the displaced rows as they were, because their change was discarded."""
        return f"""{self._table.insert_into(self._table.stored_names)}
                   SELECT {", ".join(_displaced_values(self._stored))}
                   FROM {self.from_displaced(span, is_restored=False)[0]}"""

    def forget_displaced(self, span: Span) -> str:
        return f"""DELETE FROM {self.displaced} p USING {self.diff} d
                   WHERE p.id = d.id AND {self.differences("add", span)}"""

    def _is_restorable(self, span: Span) -> str:
        """Build the condition that a displaced row has no tombstone, and that no other row has its key."""
        key = [f"p.cells[{field.column.attnum}]" for field in self._key]
        has_key = f"{self._own_id} = {self._id(array_of(key))}"
        if self.can_probe:
            has_key = " AND ".join(f.equals(_as_text(cell)) for f, cell in zip(self._key, key, strict=True))
        return f"""{within(span, "p.")} AND NOT EXISTS (SELECT FROM {self.staging} s WHERE s.id = p.id)
                   AND NOT EXISTS (SELECT FROM {self._table.only_name} t WHERE {has_key})"""

    def restore(self, span: Span) -> Iterator[list[str]]:
        """Yield two ways to put back displaced rows that this load lacks: with new values, and with old."""
        for version in ("changed", "cells"):
            yield [
                f"""WITH back AS (
                        DELETE FROM {self.displaced} p WHERE {self._is_restorable(span)}
                        RETURNING {version} AS cells)
                    {self._table.insert_into(self._table.stored_names)}
                    SELECT {", ".join(_displaced_values(self._stored))} FROM back p"""
            ]

    def staged_values(self, kind: DifferenceKind, span: Span) -> str:
        """Select the staged values of these differences, in hex."""
        cells = ", ".join(f"encode({cell}, 'hex')" for cell in self._cells)
        return f"SELECT {cells} FROM {self._with_staged_row} WHERE {self.differences(kind, span)}"
