"""Defines the form of a staged row, and builds the statements that write it.

A row is one array of cells, each a value's UTF-8 bytes, under an id of a bounded length. So a staging table
takes any width, key and character, needs no DDL for a new layout, and can be read in even steps.

Where a merge keeps the rows that the load lacks, a key that the stream removed stays as a tombstone: a row of
no copies. Without a key, a negative number of copies says the same.

A copy that keeps rows also stages the changes of rows that no load has brought, since the source may delete
those first. In place of each value that such an update did not send, a partial row has `UNSENT` followed by
the key under which the target has the row. The merge takes the values from there.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby, repeat
from uuid import uuid4

from yb_extract.errors import YbxError
from yb_extract.model.records import damaged_row
from yb_extract.model.row_batch import RowBatch, all_rows, raw_images
from yb_extract.model.row_codec import RAW_NOT_SENT, RAW_NULL, RawRow, new_row_message
from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.failed_row import is_text
from yb_extract.targets.postgres.apply.compaction import RawKey, keyed_effects, keyless_effect
from yb_extract.targets.postgres.apply.destination import Destination
from yb_extract.targets.postgres.apply.large_values import PLACEHOLDER, large_value_sql
from yb_extract.targets.postgres.apply.statements import ApplyStatement
from yb_extract.targets.postgres.apply.values import UnusableValue
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.table_state import TableCopy

# A subscript walks a flat array from its start, so reading all cells takes quadratic time. `array_append`
# returns the server's expanded form, which has a pointer to each. Here it puts the last cell back.
EXPANDED = """CASE WHEN cardinality(cells) > 0
    THEN array_append(cells[:cardinality(cells) - 1], cells[cardinality(cells)]) ELSE '{}' END AS cells"""
UNSENT = f"'\\x{RAW_NOT_SENT.hex()}'::bytea"
"""No text in UTF-8 sorts at or after this."""
IS_PARTIAL = f"({UNSENT} <= ANY(s.cells)) IS TRUE"
ORIGIN = f"""(SELECT convert_from(substr(cell, 2), 'UTF8')::bytea[]
              FROM unnest(s.cells) AS cell WHERE cell >= {UNSENT} LIMIT 1)"""
_ID_BYTES = 64
_INT32 = struct.Struct(">i").pack
_ARRAY_HEADER = struct.Struct(">5i")
_BYTEA_OID = 17
_NULL_LENGTH = _INT32(-1)
_COPY_START, _COPY_END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_THREE_FIELDS, _ONE_COPY = struct.pack(">h", 3), struct.pack(">iq", 8, 1)


def array_of(cells: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(cells)}]::bytea[]"


def hash_of(array: str) -> str:
    return f"sha256(array_send({array}))"


def id_of(key: str) -> str:
    """Build the SQL for a row's id, which is its key's bytes. A long key is shortened and ends in its hash.

    A load in key order thus fills the index in order.
    """
    sent = f"array_send({key})"
    start = _ARRAY_HEADER.size + 1
    return f"""CASE WHEN length({sent}) < {_ARRAY_HEADER.size + _ID_BYTES} THEN substr({sent}, {start})
                    ELSE substr({sent}, {start}, {_ID_BYTES // 2}) || sha256(substr({sent}, {start})) END"""


def _ids(key: Sequence[Sequence[bytes]]) -> list[bytes]:
    """Return the ids that `id_of` would give on the server, for the rows of these columns."""
    keys = _joined(*_binary_cells(key))
    return [k if len(k) < _ID_BYTES else k[: _ID_BYTES // 2] + sha256(k).digest() for k in keys]


def _lengths(values: Iterable[bytes]) -> Iterator[bytes]:
    return map(_INT32, map(len, values))


def _binary_cells(columns: Iterable[Sequence[bytes]]) -> Iterator[Iterable[bytes]]:
    """Yield each column's lengths, and then its values."""
    for column in columns:
        if RAW_NULL in column:
            yield [_NULL_LENGTH if value == RAW_NULL else _INT32(len(value)) for value in column]
            yield [b"" if value == RAW_NULL else value for value in column]
        else:
            yield from (_lengths(column), column)


def _joined(*columns: Iterable[bytes]) -> list[bytes]:
    return list(map(b"".join, zip(*columns, strict=False)))


def cells_of(cells: list[ColumnBinding], array: str) -> dict[str, str]:
    """Build the SQL for each column's value in a staged row, which may be older than the column."""
    found = {}
    for number, cell in enumerate(cells, 1):
        found[cell.name] = f"{array}[{number}]"
        if cell.old_rows is not None:
            value = f"'\\x{cell.old_rows.encode().hex()}'::bytea"
            found[cell.name] = (
                f"CASE WHEN cardinality({array}) < {number} THEN {value} ELSE {array}[{number}] END"
            )
    return found


def staged_id(copy: TableCopy, array: str) -> str:
    """Build the SQL for a staged row's id.

    Without a key, the id is a hash of all cells, even those of dropped columns. Rows staged under two layouts
    could otherwise get the same id.
    """
    cells = cells_of(copy.staged_columns, array)
    if copy.layout.key:
        return id_of(array_of(cells[name] for name in copy.layout.key))
    return hash_of(array) + " || '\\x00'::bytea" * copy.stages_before_load  # see `EARLY_CHANGE`


def as_update(hex_cells: Sequence[str | None]) -> bytes:
    """Return the pgoutput message that says as much as a partial row's cells do."""
    cells = (RAW_NULL if cell is None else bytes.fromhex(cell) for cell in hex_cells)
    row = [RAW_NOT_SENT if cell.startswith(RAW_NOT_SENT) else cell for cell in cells]
    return new_row_message(b"U", row)


def former_id(number: int, row_id: str) -> str:
    """Build the id of a tombstone that was made under `TableCopy.former_keys[number]`. It has no cells."""
    return f"('\\x81{number:08x}'::bytea || sha256({row_id}))"


def rekey(copy: TableCopy, *, was_keyed: bool) -> list[str]:
    """Build the statements that give the staged rows the ids of a new key.

    Without a key, several staged rows can stand for one, and those cancel out only as a sum. A deleted one
    becomes a tombstone, unless another row has its new key. No row may be partial.
    """
    table = sql.name(SCHEMA, copy.staging)
    former = former_id(max(len(copy.former_keys) - 1, 0), "id")
    tombstones = f"UPDATE {table} SET id = {former}, cells = NULL WHERE copies = 0 AND cells IS NOT NULL"
    if was_keyed and copy.layout.key:
        # A row's new id may be another's old one. None starts with this byte.
        ids = ("'\\x80' || id", staged_id(copy, "cells"))
        return [tombstones, *(f"UPDATE {table} SET id = {new} WHERE copies > 0" for new in ids)]
    values = cells_of(copy.staged_columns, "cells")
    cells = array_of(values[cell.name] if cell.name else "NULL" for cell in copy.staged_columns)
    row_id = staged_id(copy, "cells")
    copies = "(copies > 0)::int" if copy.layout.key else "greatest(copies, 0)"
    return [tombstones] * was_keyed + [
        f"""WITH gone AS (DELETE FROM {table} WHERE cells IS NOT NULL RETURNING copies, {cells} AS cells)
            INSERT INTO {table} SELECT id, {copies}, cells FROM (
                SELECT {row_id} AS id, sum(copies) AS copies, cells,
                       row_number() OVER (PARTITION BY {row_id} ORDER BY sum(copies) DESC) AS rank
                FROM gone GROUP BY cells HAVING sum(copies) > 0 OR {copy.keeps_rows} AND min(copies) < 0
            ) AS sums WHERE copies > 0 OR rank = 1"""
    ]


@dataclass
class StagingDestination(Destination):
    """A destination that writes a table's rows to its staging table instead of the table itself."""

    copy: TableCopy = field(kw_only=True)

    def statements(self, batches: Sequence[RowBatch], *, is_large: bool = False) -> list[ApplyStatement]:
        """Build the statements that stage these rows. If `is_large`, it is one row with placeholders."""
        writer = _StagingStatements(self.copy)
        script: list[ApplyStatement] = []
        try:
            for is_load, run in groupby(batches, lambda batch: batch.op == "load"):
                self.takes_plain_loads &= is_load
                if is_load and is_large:
                    script.append(ApplyStatement(writer.load_large(batches).encode()))
                elif is_load:
                    script += writer.load(list(run), may_be_there=not self.takes_plain_loads)
                else:
                    script += [ApplyStatement(text.encode()) for text in writer.statements(list(run))]
        except YbxError:
            if all(is_text(change) for batch in batches for change in batch.changes()):
                raise
            raise UnusableValue from None
        return script


_HAS_KEY = f"s.id = {id_of('v.key')}"
_REPLACING = "copies = 1, cells = excluded.cells"
_ADDING = "copies = s.copies + excluded.copies"


def _literal(values: Sequence[bytes]) -> str:
    """Build an array of cells, of which some may be placeholders for large values."""
    if PLACEHOLDER not in b"".join(values):
        return _plain_literal(values)
    large = [large_value_sql(value, as_bytes=True) for value in values]
    cells = zip(large, values, strict=True)
    return array_of(query.decode() if query else f"({_plain_literal([value])})[1]" for query, value in cells)


def _plain_literal(values: Iterable[bytes]) -> str:
    return f"'{_array_text(values)}'::bytea[]"


def _array_text(values: Iterable[bytes]) -> str:
    cells = ["NULL" if value is RAW_NULL else f'"\\\\x{value.hex()}"' for value in values]
    return f"{{{','.join(cells)}}}"


class _StagingStatements:
    """Builds one staging table's statements. In them `s` is that table and `v` the values."""

    def __init__(self, copy: TableCopy) -> None:
        self._copy = copy
        self._table = sql.name(SCHEMA, copy.staging)
        places = {name: place for place, name in enumerate(copy.layout.column_names)}
        self._places = [places.get(cell.name) for cell in copy.staged_columns]
        self._key = [places[name] for name in copy.layout.key]
        self._width = len(places)

    def load(self, batches: Sequence[RowBatch], *, may_be_there: bool) -> Iterator[ApplyStatement]:
        """Build a binary COPY, which needs no escapes and is not converted to the server's encoding.

        It is put together a column at a time, which keeps the loops out of the interpreter.
        """
        lines = all_rows(batches)
        columns = self._columns(batches, lines)
        if self._key:
            ids = _ids([columns[place] for place in self._key])
        else:  # any id will do, because the merge adds up equal rows
            ids = _joined(repeat(uuid4().bytes), map(_INT32, range(len(lines))))
        header = _ARRAY_HEADER.pack(1, 0, _BYTEA_OID, len(self._places), 1)
        cells = _binary_cells(
            [RAW_NULL] * len(ids) if place is None else columns[place] for place in self._places
        )
        rows = dict(zip(ids, _joined([header] * len(ids), *cells), strict=True))
        if self._key and may_be_there:
            yield ApplyStatement(f"DELETE FROM {self._table} WHERE id = ANY({_plain_literal(rows)})".encode())
        fields = _lengths(rows), rows, repeat(_ONE_COPY), _lengths(rows.values()), rows.values()
        data = b"".join([_COPY_START, *_joined(repeat(_THREE_FIELDS), *fields), _COPY_END])
        yield ApplyStatement(f"COPY {self._table} FROM STDIN (FORMAT binary)".encode(), copy_data=data)

    def load_large(self, batches: Sequence[RowBatch]) -> str:
        """Build the insert of a loaded row with placeholders, which a COPY could not resolve."""
        [(_, _, row)] = raw_images(batches)
        if not row or len(row) != self._width:
            raise damaged_row(batches[0].position, self._copy.layout, "it has another width")
        return self._insert([(row, 1)], _REPLACING if self._key else _ADDING)

    def _columns(self, batches: Sequence[RowBatch], lines: list[bytes]) -> list[list[bytes]]:
        text = b"\t".join(lines).replace(b"\\N", RAW_NULL)
        if b"\\" in text:  # there are other escapes
            values = [value for _, _, row in raw_images(batches) for value in row or ()]
        else:
            values = text.split(b"\t")
        if self._width and len(values) != self._width * len(lines):
            raise damaged_row(batches[0].position, self._copy.layout, "it or a later one has another width")
        return [values[place :: self._width] for place in range(self._width)]

    def statements(self, batches: Sequence[RowBatch]) -> Iterator[str]:
        if not self._key:
            # A count may end below zero, where a row came under another layout. The merge adds them up.
            gone, new = keyless_effect(batches)
            new.subtract(gone)
            if rows := [(row, copies) for row, copies in new.items() if copies]:
                yield self._insert(rows, _ADDING)
            return
        for effect in keyed_effects(batches, self._key):
            keys = [*effect.deletes, *effect.absent]
            if keys and self._copy.keeps_rows:
                yield self._tombstones(keys)
            elif keys:
                values = ", ".join(f"({_literal(key)})" for key in keys)
                yield f"DELETE FROM {self._table} s USING (VALUES {values}) v(key) WHERE {_HAS_KEY}"
            if (effect.moves or effect.updates) and not self._copy.mirrors_source:
                olds = [(self._stand_in(key, row), 1) for key, row in (effect.moves | effect.updates).items()]
                yield self._insert(olds, f"{_REPLACING} WHERE s.copies = 0")
            for values, cells in self._overlays(effect.moves):
                yield f"""
                    WITH moved AS (
                        DELETE FROM {self._table} s USING {values} WHERE {_HAS_KEY} AND s.copies > 0
                        RETURNING {cells} AS cells)
                    INSERT INTO {self._table} SELECT {staged_id(self._copy, "cells")}, 1, cells FROM moved
                    ON CONFLICT (id) DO UPDATE SET {_REPLACING}"""
            if effect.moves and self._copy.keeps_rows:
                yield self._tombstones(effect.moves)
            for values, cells in self._overlays(effect.updates):
                yield f"UPDATE {self._table} s SET cells = {cells} FROM {values} WHERE {_HAS_KEY}"
            if effect.inserts:
                yield self._insert([(row, 1) for row in effect.inserts.values()], _REPLACING)

    def _stand_in(self, key: RawKey, row: RawRow) -> RawRow:
        """Return the row that an update changes if none is staged under its key."""
        unsent, known = RAW_NOT_SENT + _array_text(key).encode(), dict(zip(self._key, key, strict=True))
        return [
            known.get(place, unsent if value is RAW_NOT_SENT else value) for place, value in enumerate(row)
        ]

    def _tombstones(self, keys: Iterable[RawKey]) -> str:
        known = (dict(zip(self._key, key, strict=True)) for key in keys)
        rows = [([values.get(place, RAW_NULL) for place in range(self._width)], 0) for values in known]
        return self._insert(rows, "copies = 0")

    def _cells(self, row: Sequence[bytes]) -> str:
        return _literal([RAW_NULL if place is None else row[place] for place in self._places])

    def _insert(self, rows: Sequence[tuple[Sequence[bytes], int]], on_conflict: str) -> str:
        if any(RAW_NOT_SENT in row for row, _ in rows):
            raise UnusableValue
        values = ", ".join([f"({copies}, {self._cells(row)})" for row, copies in rows])
        return f"""INSERT INTO {self._table} AS s SELECT {staged_id(self._copy, "v.cells")}, v.*
                   FROM (VALUES {values} OFFSET 0) v(copies, cells)
                   ON CONFLICT (id) DO UPDATE SET {on_conflict}"""

    def _overlays(self, updates: dict[RawKey, RawRow]) -> Iterator[tuple[str, str]]:
        """For each set of unsent columns, yield the sent values and the staged row as they change it."""
        by_unsent: defaultdict[tuple[bool, ...], list[str]] = defaultdict(list)
        for key, row in updates.items():
            unsent = tuple([place is not None and row[place] is RAW_NOT_SENT for place in self._places])
            by_unsent[unsent].append(f"({_literal(key)}, {self._cells(row)})")
        old = cells_of(self._copy.staged_columns, "o.cells")
        for unsent, rows in by_unsent.items():
            cells = array_of(
                old[cell.name] if is_unsent else f"v.cells[{number}]"
                for number, (cell, is_unsent) in enumerate(
                    zip(self._copy.staged_columns, unsent, strict=True), 1
                )
            )
            overlay = (
                f"(SELECT {cells} FROM (SELECT {EXPANDED} FROM (SELECT s.cells) s OFFSET 0) o)"
                if any(unsent)
                else "v.cells"
            )
            yield f"(VALUES {', '.join(rows)}) v(key, cells)", overlay
