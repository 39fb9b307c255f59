"""Converts between the trail's rows and the store's keys and values. It does no I/O.

A stored value is the number of the row's shape, followed by its raw values in MessagePack. A shape lists the
columns that the table had when the row was written. So, as in PostgreSQL, adding or dropping a column
rewrites no row.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter

from msgspec import Struct, field, msgpack

from yb_extract.model.chars import char_places, with_escaped_chars
from yb_extract.model.layout import Column, Layout
from yb_extract.model.mask import Mask
from yb_extract.model.records import damaged_row
from yb_extract.model.row_batch import RowBatch, all_rows
from yb_extract.model.row_codec import (
    MALFORMED_ROW,
    RAW_NOT_SENT,
    RAW_NULL,
    RawRow,
    split_images,
    split_new_rows,
    unescape_from_copy,
)
from yb_extract.rowstore.store import PREFIX_BYTES

Images = tuple[RawRow | None, RawRow | None]
KeyColumns = tuple[tuple[int, str], ...]
"""The number of each of the key's columns, and the kind of padding that its values may have."""
_SHAPE_BYTES = 2
_SHORT_VALUE, _SHORT_BYTES = b"\xc4", 256
_NULL_AS_TEXT = b"t\0\0\0\1" + RAW_NULL
_pack = msgpack.Encoder().encode
_unpack = msgpack.Decoder(list[bytes]).decode
# YugabyteDB's stream and its queries may pad one value differently.
_UNPADDED: dict[str, Callable[[bytes], bytes]] = {
    "numeric": lambda value: value.rstrip(b"0").removesuffix(b".") if b"." in value else value,
    "character": lambda value: value.rstrip(b" "),
}


def needs_stored_rows(layout: Layout) -> bool:
    """Tell whether the table's messages lack old rows. One without a key has those, or has only inserts."""
    return bool(layout.key) and layout.replica_identity != "f"


def _numbers(layout: Layout) -> tuple[int, ...]:
    return tuple(column.attnum or -place for place, column in enumerate(layout.columns))


def _padding(column: Column) -> str:
    name = (column.plain_type or column.type_name).partition("(")[0]
    return name if name in _UNPADDED else ""


def masks_of(layout: Layout) -> dict[int, Mask | None]:
    return {number: column.mask for number, column in zip(_numbers(layout), layout.columns, strict=True)}


def key_columns(layout: Layout) -> KeyColumns:
    numbered = zip(_numbers(layout), layout.columns, strict=True)
    return tuple((number, _padding(column)) for number, column in numbered if column.name in layout.key)


class KeptRows(Struct):
    """Says how one table's rows are stored."""

    number: int = field(name="number")
    key: KeyColumns = field(name="key")
    shapes: list[tuple[int, ...]] = field(name="shapes", default_factory=list)
    """The column numbers of each shape. The last is the current one."""
    old_rows: dict[int, bytes] = field(name="old_rows", default_factory=dict)
    """The value that rows of earlier shapes have in each added column, where it is known."""
    is_loading: bool = field(name="is_loading", default=False)
    """Whether a row that is not stored may be one that a load is still to bring."""
    is_unloaded: bool = field(name="is_unloaded", default=False)
    """Whether these are only the rows that the stream has brought, and no load is on its way."""
    masks: dict[int, Mask | None] = field(name="masks", default_factory=dict)
    """Each column's mask in the current shape."""
    has_erased: bool = field(name="has_erased", default=False)
    """Whether a row may have RAW_NOT_SENT where a mask or an exclusion has changed, until a load ends."""

    @property
    def prefix(self) -> bytes:
        return self.number.to_bytes(PREFIX_BYTES)

    def follow_columns(self, layout: Layout) -> None:
        """Make the layout's columns the current shape."""
        numbers = _numbers(layout)
        if self.shapes[-1:] == [numbers]:
            return
        self.shapes.append(numbers)
        self.old_rows = {number: value for number, value in self.old_rows.items() if number in numbers}
        for change in layout.changes:
            if change.kind == "add" and not change.old_rows_unknown and change.column in layout.column_names:
                number = numbers[layout.column_names.index(change.column)]
                self.old_rows[number] = RAW_NULL if change.old_rows is None else change.old_rows.encode()

    def erase_unknown_values(self) -> None:
        """Count as erased each value that a row of an earlier shape lacks, so that its others stay known."""
        added = {number for shape in self.shapes for number in self.shapes[-1] if number not in shape}
        if unknown := added - self.old_rows.keys():
            self.old_rows |= dict.fromkeys(unknown, RAW_NOT_SENT)
            self.has_erased = True


class RowConverter:
    """Makes the keys and values of one table's rows, in its current shape."""

    def __init__(self, kept: KeptRows) -> None:
        self._kept = kept
        shape = kept.shapes[-1]
        self._tag = (len(kept.shapes) - 1).to_bytes(_SHAPE_BYTES)
        self._width = len(shape)
        self._count = len(shape).to_bytes(2)
        self._first_value = _SHAPE_BYTES + len(_pack([0] * len(shape))) - len(shape)
        self.key = _key_maker(kept.prefix, [(shape.index(number), padding) for number, padding in kept.key])

    def pack(self, row: RawRow) -> bytes:
        return self._tag + _pack(row)

    def current(self, stored: bytes) -> bytes | None:
        """Return a stored value in the current shape, or None if its value in an added column is unknown."""
        if stored.startswith(self._tag):
            return stored
        shapes = self._kept.shapes
        shape = shapes[int.from_bytes(stored[:_SHAPE_BYTES])]
        values = self._kept.old_rows | dict(zip(shape, self.unpack(stored), strict=True))
        return self.pack([values[n] for n in shapes[-1]]) if values.keys() >= set(shapes[-1]) else None

    def unpack(self, stored: bytes) -> RawRow:
        return _unpack(stored[_SHAPE_BYTES:])

    def as_tuple(self, stored: bytes, row: RawRow) -> bytes:
        """Return a row as a pgoutput tuple. Short values differ from the stored ones only in a marker."""
        values = stored[self._first_value :]
        is_short = len(values) < _SHORT_BYTES or max(map(len, row)) < _SHORT_BYTES
        if is_short and values.count(_SHORT_VALUE) == self._width:
            return self._count + values.replace(_SHORT_VALUE, b"t\0\0\0").replace(_NULL_AS_TEXT, b"n")
        return encode_tuple(row)


def _key_maker(prefix: bytes, columns: list[tuple[int, str]]) -> Callable[[RawRow], bytes]:
    """Make the function that gives a row's key. The server's text has no NUL, so that parts its values."""
    places = [place for place, _ in columns]
    if any(padding for _, padding in columns):
        parts = [(place, _UNPADDED.get(padding, bytes)) for place, padding in columns]
        return lambda row: prefix + b"\0".join([unpadded(row[place]) for place, unpadded in parts])
    pick, first = itemgetter(*places), places[0]
    return (
        (lambda row: prefix + row[first]) if len(places) == 1 else lambda row: prefix + b"\0".join(pick(row))
    )


def encode_tuple(row: RawRow) -> bytes:
    """Return a whole raw row as a pgoutput tuple."""
    parts = [len(row).to_bytes(2)]
    for value in row:
        parts += (b"n",) if value == RAW_NULL else (b"t", len(value).to_bytes(4), value)
    return b"".join(parts)


def overlay(old: RawRow, new: RawRow) -> RawRow:
    """Return the new row, with the old value wherever it has none."""
    return [was if now is RAW_NOT_SENT else now for was, now in zip(old, new)]  # noqa: B905


def _split_line(line: bytes, width: int) -> Images:
    row = line.split(b"\t")
    if len(row) != width:
        raise ValueError(f"it does not have {width} columns")
    return None, [
        unescape_from_copy(value) if b"\\" in value else value for value in row
    ] if b"\\" in line else row


def split_rows(batches: Sequence[RowBatch]) -> list[Images]:
    """Return the old and the new raw rows of batches that share their layout and operation."""
    first, width = batches[0], len(batches[0].column_names)
    is_load = first.op == "load"
    rows = with_escaped_chars(all_rows(batches), char_places(first.layout.columns), is_line=is_load)
    if first.op in ("insert", "update") and (values := split_new_rows(rows, width)):
        return [(None, values[start : start + width]) for start in range(0, len(values), width + 1)]
    split = _split_line if is_load else split_images
    images: list[Images] = []
    try:
        for row in rows:
            images.append(split(row, width))
    except MALFORMED_ROW as error:
        positions = [batch.position_of(index) for batch in batches for index in range(len(batch.rows))]
        raise damaged_row(positions[len(images)], first.layout, error) from error
    return images
