"""Batches of rows that are still encoded as bytes, which is how rows pass from the trail to a target."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import final

from msgspec import Struct

from yb_extract.model.layout import Layout
from yb_extract.model.position import Position
from yb_extract.model.records import (
    Boundary,
    Change,
    ChangeOp,
    Record,
    StructureEvent,
    TableEvent,
    damaged_row,
)
from yb_extract.model.refusals import Refusal
from yb_extract.model.row_codec import MALFORMED_ROW, RawRow, split_copy_line, split_images


@final
class RowBatch(Struct, eq=False, gc=False):
    """Consecutive rows of one trail block that share their table, layout and operation. It is never empty.

    `position` is that of the first row; `rows[n]` has the same position with its index raised by `n`.
    """

    op: ChangeOp
    position: Position
    layout: Layout
    table: tuple[str, str]
    column_names: tuple[str, ...]
    """The layout's column names. They and `table` are stored here to avoid computing them for each batch."""
    rows: Sequence[bytes]
    """For a load, lines of COPY text without their line breaks. Otherwise pgoutput messages."""
    is_partial: bool = False
    """Whether the row store could not make these rows whole. A batch then has just one."""
    erased: tuple[str, ...] = ()
    """The columns that are NULL only because their mask has changed, in a row that is otherwise whole."""
    refusal: Refusal | None = None
    """Set if the rows are not to be applied. Those that a MAP cannot map keep their source's layout."""

    def position_of(self, index: int) -> Position:
        first = self.position
        return Position(first.sequence, first.offset, first.index + index)

    def part(self, start: int, stop: int | None = None) -> "RowBatch":
        """Return the batch of `rows[start:stop]`."""
        rows = self.rows[start:stop]
        return RowBatch(self.op, self.position_of(start), self.layout, self.table, self.column_names, rows)

    def single_rows(self) -> list["RowBatch"]:
        """Return a batch for each row."""
        return [self.part(index, index + 1) for index in range(len(self.rows))]

    def changes(self) -> Iterable[Change]:
        """Make an object for each row, which decodes its values to text on demand."""
        first, rows = self.position, self.rows
        if len(rows) == 1:
            return (Change(self.op, first, self.layout, self.column_names, rows[0]),)
        positions = map(Position, repeat(first.sequence), repeat(first.offset), count(first.index))
        return map(Change, repeat(self.op), positions, repeat(self.layout), repeat(self.column_names), rows)


TrailItem = Boundary | TableEvent | RowBatch | StructureEvent
"""What a block decodes to. A `Record` is the same, but with a `Change` for each row and no structure."""


def last_position(item: TrailItem) -> Position:
    """Return the position of the item's last record."""
    return item.position_of(len(item.rows) - 1) if isinstance(item, RowBatch) else item.position


def as_records(items: Iterable[TrailItem]) -> list[Record]:
    """Replace each batch with its changes, and leave out the structure."""
    records: list[Record] = []
    for item in items:
        if type(item) is not RowBatch:
            if type(item) is not StructureEvent:
                records.append(item)
        elif len(rows := item.rows) == 1:  # usual in small transactions; inlined for speed
            records.append(Change(item.op, item.position, item.layout, item.column_names, rows[0]))
        else:
            records += item.changes()
    return records


def all_rows(batches: Iterable[RowBatch]) -> list[bytes]:
    """Return the rows of several batches as one list."""
    rows: list[bytes] = []
    for batch in batches:
        rows += batch.rows
    return rows


def halves(batches: Sequence[RowBatch]) -> list[list[RowBatch]]:
    """Divide the rows into an earlier and a later half. A single row gives no halves."""
    if not (left := sum(len(batch.rows) for batch in batches) // 2):
        return []
    middle = 0
    while left >= len(batches[middle].rows):
        left, middle = left - len(batches[middle].rows), middle + 1
    head = [batches[middle].part(0, left)] if left else []
    return [[*batches[:middle], *head], [batches[middle].part(left), *batches[middle + 1 :]]]


def raw_images(batches: Iterable[RowBatch]) -> Iterator[tuple[ChangeOp, RawRow | None, RawRow | None]]:
    """Yield each row's operation, with its old and its new values as bytes."""
    for batch in batches:
        op, width = batch.op, len(batch.column_names)
        for row in batch.rows:
            try:
                before, after = (None, split_copy_line(row)) if op == "load" else split_images(row, width)
            except MALFORMED_ROW as error:
                raise damaged_row(batch.position_of(batch.rows.index(row)), batch.layout, error) from error
            yield op, before, after
