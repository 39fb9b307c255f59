"""Turns a block's bytes into records, keeping track of the layouts in force."""

from typing import Literal

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.records import (
    Boundary,
    CatalogReading,
    ChangeOp,
    EventOp,
    StructureEvent,
    TableEvent,
    time_from_micros,
)
from yb_extract.model.row_batch import RowBatch, TrailItem
from yb_extract.model.row_codec import ROW_PREFIX_BYTES
from yb_extract.trail import format as fmt
from yb_extract.trail.state import StructureUpdate, Table, TableState, TableUpdate, TrailState

_ROW_OPS: dict[int, ChangeOp] = {fmt.INSERT: "insert", fmt.UPDATE: "update", fmt.DELETE: "delete"}
_BATCH_OPS: dict[int, ChangeOp] = {**_ROW_OPS, fmt.LOAD: "load"}
_BOUNDARY_OPS: dict[int, Literal["begin", "commit"]] = {fmt.BEGIN: "begin", fmt.COMMIT: "commit"}
_unpack_boundary = fmt.TRANSACTION.unpack
_length_at, _LENGTH_BYTES = fmt.RECORD_LENGTH.unpack_from, fmt.RECORD_LENGTH.size
_SPLIT_BYTES = 1 << 20
_EARLIEST_MICROS, _LATEST_MICROS = fmt.TIMES_MICROS[0], fmt.TIMES_MICROS[-1]
_TRUNCATE_TIME = slice(ROW_PREFIX_BYTES, ROW_PREFIX_BYTES + 8)


def _lines(content: bytes, start: int, stop: int) -> list[bytes]:
    """Return the whole lines in a part of a block, without their line breaks. A long one is copied once."""
    lines: list[bytes] = []
    while (first_end := content.find(b"\n", start, stop)) >= 0:
        end = max(first_end, content.rfind(b"\n", start, min(start + _SPLIT_BYTES, stop)))
        lines += content[start:end].split(b"\n")  # of one line, `split` makes no second copy
        start = end + 1
    return lines


class BlockDecoder:
    """Decodes consecutive blocks, starting from the trail's state before the first of them."""

    def __init__(self, state: TrailState) -> None:
        self._openings: dict[bytes, tuple[ChangeOp, Layout, Name, tuple[str, ...]]] = {}
        """The operation, layout, table name and column names of a batch, by the prefix of its records."""
        self.catalog_reading: CatalogReading | None = None
        self.structure = state.structure
        self.names = {name for table in state.tables.values() for name in (table.name, *table.partition_of)}
        self.not_live = {table.name for table in state.tables.values() if table.state != TableState.LIVE}
        for table in state.tables.values():
            self._learn(table)

    def _learn(self, table: Table) -> None:
        layout = table.layout
        described = layout, table.name, layout.column_names
        for kind, op in _BATCH_OPS.items():
            self._openings[bytes([kind]) + table.relation_id.to_bytes(4)] = op, *described

    def decode_items(self, content: bytes, sequence: int, offset: int) -> list[TrailItem]:
        """Decode the block at this file number and offset, with its rows in batches."""
        items: list[TrailItem] = []
        rows: list[bytes] | None = None
        index, batch_prefix, openings = 0, b"", self._openings
        stop, size = 0, len(content)
        for _ in range(fmt.MOST_RECORDS + 1):  # as `split_records` does, but a load's record is not copied
            if stop == size:
                return items
            start = stop + _LENGTH_BYTES
            stop = start + _length_at(content, stop)[0]
            if not start < stop <= size:
                raise ValueError("a record's length does not fit its block")
            if (kind := content[start]) in _ROW_OPS:
                record = content[start:stop]
                prefix = record[:ROW_PREFIX_BYTES]  # the operation and the table
                if prefix != batch_prefix:
                    op, layout, name, columns = openings[prefix]
                    # Most batches of small transactions stay at one row, and a tuple costs less than a list.
                    batch = RowBatch(op, Position(sequence, offset, index), layout, name, columns, (record,))
                    items.append(batch)
                    batch_prefix, rows = prefix, None
                elif rows:
                    rows.append(record)
                else:
                    batch.rows = rows = [*batch.rows, record]
                index += 1
                continue
            position, batch_prefix = Position(sequence, offset, index), b""
            if kind in _BOUNDARY_OPS:
                _, lsn, micros, xid = _unpack_boundary(content[start:stop])
                if not _EARLIEST_MICROS <= micros <= _LATEST_MICROS:
                    raise ValueError("a commit's time is no date")
                items.append(Boundary(_BOUNDARY_OPS[kind], position, lsn, micros, xid))
                index += 1
            elif kind == fmt.LOAD:
                op, layout, name, columns = openings[content[start : min(start + ROW_PREFIX_BYTES, stop)]]
                if index + content.count(b"\n", start + ROW_PREFIX_BYTES, stop) > fmt.MOST_RECORDS:
                    raise ValueError("a block has too many rows")
                if lines := _lines(content, start + ROW_PREFIX_BYTES, stop):
                    items.append(RowBatch(op, position, layout, name, columns, lines))
                    index += len(lines)
            elif event := self._decode_other(content[start:stop], position):
                items.append(event)
                index += 1
        raise ValueError("a block has too many records")

    def _decode_other(self, record: bytes, position: Position) -> TableEvent | StructureEvent | None:
        """Decode a record that is neither a row nor a boundary. Some only update the decoder."""
        kind = record[0]
        if kind == fmt.TRUNCATE:
            time = time_from_micros(int.from_bytes(record[_TRUNCATE_TIME], signed=True))
            _, layout, _, _ = self._openings[bytes([fmt.LOAD]) + record[1:ROW_PREFIX_BYTES]]
            return TableEvent("truncate", position, layout, time)
        if kind in (fmt.STATE, fmt.STRUCTURE):
            update = fmt.decode_state_update(record[1:])
            if isinstance(update, StructureUpdate):
                self.structure = update.applied_to(self.structure)
                return StructureEvent("structure", position, time_from_micros(update.micros), self.structure)
            return self._table_event(update, position) if isinstance(update, TableUpdate) else None
        if kind == fmt.READING:
            self.catalog_reading = CatalogReading(*fmt.CATALOG_READING.unpack(record)[1:])
        elif not record[:1].islower():
            raise YbxError(
                Code.TRAIL_TOO_NEW,
                f"the record at {position} is of the unknown kind {record[:1]!r}",
                "read the trail with a newer yb-extract",
            )
        return None

    def _table_event(self, update: TableUpdate, position: Position) -> TableEvent | None:
        table = update.table
        if update.op == "forget":
            for kind in _BATCH_OPS:
                self._openings.pop(bytes([kind]) + table.relation_id.to_bytes(4), None)
            return None
        self._learn(table)
        self.names.update((table.name, *table.partition_of))
        (self.not_live.discard if table.state == TableState.LIVE else self.not_live.add)(table.name)
        if update.op == "note":
            return None
        reason = table.reason if update.op in ("gap", "load_begin") else ""
        event = _event(update.op, position, table, update.micros, reason)
        return replace(
            event,
            is_empty=update.is_empty,
            is_optional=update.is_optional,
            renamed_from=update.renamed_from,
            renamed_to=update.renamed_to,
        )


def _event(op: EventOp, position: Position, table: Table, micros: int, reason: str = "") -> TableEvent:
    time = time_from_micros(micros)
    event = TableEvent(op, position, table.layout, time, reason, table.state, table.partition_of)
    cause, captured = table.cause if op == "gap" else None, table.layout.column_names
    withheld = tuple(c for c in table.source.columns if c.name not in captured) if table.source else ()
    return replace(
        event, cause=cause, relation_id=table.relation_id, withheld=withheld, unannounced=table.unannounced
    )


def announce(state: TrailState, sequence: int, offset: int, micros: int, why: str = "") -> list[TrailItem]:
    """Return the layouts, gaps and structure that a reader must get first if it starts inside a trail.

    The structure comes last, so that the others have the same positions for a reader that does not know it.
    """
    records: list[TrailItem] = []
    for table in state.tables.values():
        records.append(_event("layout", Position(sequence, offset, len(records)), table, micros))
        if table.state != TableState.LIVE:
            reason = why or f"the table was {table.state} where this file begins"
            records.append(_event("gap", Position(sequence, offset, len(records)), table, micros, reason))
    if state.structure.generation:
        position = Position(sequence, offset, len(records))
        records.append(StructureEvent("structure", position, time_from_micros(micros), state.structure))
    return records
