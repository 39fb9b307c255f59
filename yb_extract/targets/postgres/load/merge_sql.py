"""Builds the statements by which a merge applies the differences that it has found."""

from collections.abc import Iterable, Iterator

from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.apply.destination import TargetField
from yb_extract.targets.postgres.load.merge_terms import (
    DifferenceKind,
    MergeTerms,
    Span,
    as_text,
    exact_cell,
    own_cell,
    within,
)
from yb_extract.targets.postgres.load.staged_rows import (
    EXPANDED,
    array_of,
)
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable


def _displaced_values(columns: Iterable[TargetColumn]) -> list[str]:
    return [TargetField(0, column).cast(as_text(f"p.cells[{column.attnum}]")) for column in columns]


def move_displaced(work_table: str, span: Span, table: TargetTable, into: str) -> str:
    """Build the statement that moves a table's displaced rows, as they were, to a table with its columns."""
    values = _displaced_values(column for column in table.columns if not column.is_generated)
    return f"""WITH gone AS (DELETE FROM {work_table} WHERE {within(span)} RETURNING cells)
               INSERT INTO {into} ({", ".join(table.stored_names)}) OVERRIDING SYSTEM VALUE
               SELECT {", ".join(values)} FROM gone p"""


class MergeSql(MergeTerms):
    """Changes the target table for one staged load."""

    def differences(self, kind: DifferenceKind, span: Span) -> str:
        return f"d.kind = '{kind}' AND {within(span, 'd.')}"

    def target_rows(self, kind: DifferenceKind, span: Span) -> tuple[str, str]:
        """Return what to join the table with, if anything, and the condition for these differences' rows."""
        condition = self.differences(kind, span)
        if self.can_probe:
            keys = (f.equals(as_text(f"d.key[{n}]")) for n, f in enumerate(self._key, 1))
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
        values = {f.column.attnum: f.comparable(as_text(self._cells[f.place])) for f in self._key}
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
        return ", ".join(field.cast(field.checked(as_text(self._cells[field.place]))) for field in fields)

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
        old = {column.attnum: exact_cell(f"t.{sql.name(column.name)}", column) for column in self._stored}
        old |= {f.column.attnum: own_cell(f.column) for f in self._key if f.column.attnum in old}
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
            has_key = " AND ".join(f.equals(as_text(cell)) for f, cell in zip(self._key, key, strict=True))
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
