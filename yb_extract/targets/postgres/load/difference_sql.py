"""Builds the statements by which a merge finds its differences. They change nothing that a user sees."""

from collections.abc import Collection, Iterator

from yb_extract.postgres import sql
from yb_extract.targets.postgres.apply.destination import TargetField
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.load.merge_terms import (
    MergeTerms,
    Span,
    as_cell,
    as_text,
    exact_cell,
    own_cell,
    within,
)
from yb_extract.targets.postgres.load.staged_rows import (
    EXPANDED,
    ORIGIN,
    UNSENT,
    array_of,
    cells_of,
    former_id,
    id_of,
)
from yb_extract.targets.postgres.load.unmerged import EARLY_CHANGE
from yb_extract.targets.postgres.target_table import TargetTable

# An explicit cast to one of these cuts a long value short, where storing it fails.
_CUTTING_TYPES = ("character varying", "bpchar", "bit varying", '"bit"')


def _id_under(key: list[ColumnBinding], table: TargetTable) -> str:
    """Build the id that a row of the target would have been staged under, had this been the key."""
    found: dict[int | str, str] = {c.attnum: own_cell(c) for c in table.columns}
    found |= {column.name: own_cell(column) for column in table.columns}
    return id_of(array_of(found.get(binding.attnum or binding.name, "NULL") for binding in key))


class DifferenceSql(MergeTerms):
    """Fills the work tables for one staged load."""

    def _as_stored(self, field: TargetField) -> str:
        """Build the staged cell as the target would print it. It fails if the type refuses the value."""
        text, column = self._cells[field.place], field.column
        checked = field.checked(as_text(text))
        if column.char_type:  # each step names its input several times, so nested ones would multiply
            read = f"SELECT {field.cast('checked')}::{column.type_name} AS stored"
            row = f"({read} FROM (SELECT {checked} AS checked OFFSET 0) AS cell OFFSET 0) AS cell"
            return f"(SELECT {as_cell('stored', column)} FROM {row})"
        value = field.cast(checked)
        stored = f"{value}::{column.type_name}"
        if not column.base_type.startswith(_CUTTING_TYPES):
            return as_cell(stored, column)
        is_unchanged = f"{stored}::{column.base_type} OPERATOR(pg_catalog.=) {value}"
        return f"CASE WHEN {is_unchanged} THEN {as_cell(stored, column)} ELSE {text} END"

    def complete(self, partial_rows: str) -> str:
        """Build the statement that completes those partial rows which the target has."""
        copy = self._copy
        names, staged = copy.layout.column_names, cells_of(copy.staged_columns, "s.cells")
        columns = {names[field.place]: field.column for field in (*self._fields, *self._computed)}
        own = {name: exact_cell(f"t.{sql.name(column.name)}", column) for name, column in columns.items()}
        cells = array_of(
            f"CASE WHEN {staged[cell.name]} >= {UNSENT} THEN {own[cell.name]} ELSE {staged[cell.name]} END"
            if cell.name in own
            else "NULL"
            for cell in copy.staged_columns
        )
        origin = {name: as_text(f"o.key[{number}]") for number, name in enumerate(copy.layout.key, 1)}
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
        key = array_of(as_cell(f"c{field.place}", field.column) for field in self._key)
        unstaged = "keep" if self._keeps_rows else "remove"
        for retyped in (self.retyped, []):
            tests = []
            for field in self._changeable:
                differs = f"{as_cell(f'c{field.place}', field.column)} IS DISTINCT FROM"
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
        keys = " AND ".join(field.equals(as_text(self._cells[field.place])) for field in self._key)
        is_there = f"EXISTS (SELECT FROM {self._table.only_name} t WHERE {keys} AND {self._own_id} = s.id)"
        return [
            f"""INSERT INTO {self.diff} SELECT id, '', 'add', 0, 1, id, NULL
                FROM {self._staged_rows(within(span))} WHERE s.copies > 0 AND {condition}"""
            for condition in (f"NOT {is_there}", "true")
        ]

    def _target_lines(self, condition: str) -> str:
        key = self._own_key if self.can_probe else "NULL::bytea[]"
        ids = (
            former_id(n, _id_under(former, self._table)) for n, former in enumerate(self._copy.former_keys)
        )
        tombstones = (
            f"EXISTS (SELECT FROM {self.staging} s WHERE s.id = {id} AND s.copies = 0 OFFSET 0)" for id in ids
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
