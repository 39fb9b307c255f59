"""The records that a trail's reader gets: transaction boundaries, table events and changed rows."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, final

from msgspec import Struct, field

from yb_extract.errors import Code, YbxError, privacy
from yb_extract.model.causes import GapCause
from yb_extract.model.chars import decode_line, decode_message
from yb_extract.model.layout import Column, Layout
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.row_codec import (
    MALFORMED_ROW,
    NOT_SENT,
    Value,
    decode_short_texts,
)
from yb_extract.model.structure import Structure

Row = dict[str, str | None]
ChangeOp = Literal["insert", "update", "delete", "load"]
EventOp = Literal["truncate", "layout", "gap", "load_begin", "load_end"]
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def time_from_micros(unix_micros: int) -> datetime:
    return _UNIX_EPOCH + timedelta(microseconds=unix_micros)


def micros_from_time(time: datetime) -> int:
    return (time - _UNIX_EPOCH) // timedelta(microseconds=1)


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def damaged_row(position: Position, layout: Layout, cause: object) -> YbxError:
    """Build the error for a row whose bytes do not fit its layout."""
    seen = privacy.shown(str(cause))  # a failed conversion quotes its value
    message = f"the row at {position} does not fit layout {layout.number} of {layout.name}: {seen}"
    return YbxError(Code.TRAIL_DAMAGED, message)


class Boundary(Struct, frozen=True, gc=False):
    """The start or the end of a source transaction."""

    op: Literal["begin", "commit"]
    position: Position
    commit_lsn: int
    commit_micros: int
    xid: int

    @property
    def time(self) -> datetime:
        return time_from_micros(self.commit_micros)


class UnannouncedNames(Struct, frozen=True, omit_defaults=True):
    """Names that a table may already be under, though the stream has not shown the DDL."""

    own: tuple[Name, ...] = field(name="own", default=())
    """Its name in a schema that was renamed."""
    parents: tuple[Name, ...] = field(name="parents", default=())
    """The tables that it may be a partition of."""
    ancestors: tuple[Name, ...] = field(name="ancestors", default=())
    """The tables that it may inherit from."""

    @property
    def all(self) -> tuple[Name, ...]:
        return *self.own, *self.parents, *self.ancestors

    def __or__(self, other: "UnannouncedNames") -> "UnannouncedNames":
        return UnannouncedNames(
            self.own + other.own, self.parents + other.parents, self.ancestors + other.ancestors
        )


@final
class TableEvent(Struct, frozen=True):
    """Something that happened to a whole table."""

    op: EventOp
    position: Position
    layout: Layout
    time: datetime
    reason: str = ""
    state: str = "live"
    """The table's state from here on."""
    partition_of: tuple[tuple[str, str], ...] = ()
    is_empty: bool = False
    """For a table's first layout: the table is known to have no rows at this position."""
    is_optional: bool = False
    """For `load_begin`: a reader asked for this load.

    A reader whose copy is complete may skip the load's rows, and go on applying changes.
    """
    cause: GapCause | None = None
    """For `gap`: what it means for a copy."""
    renamed_from: tuple[str, str] | None = None
    """For the events that introduce a renamed table's new name: its name until here."""
    renamed_to: tuple[str, str] | None = None
    """For the `gap` that ends a renamed table's old name: its name from here on."""
    relation_id: int = 0
    """The table's OID at the source. It is 0 for a `truncate`."""
    is_for_whole_rows: bool = False
    """Whether the row store has added this `gap`, or made this load compulsory. No plain copy needs it."""
    withheld: tuple[Column, ...] = ()
    """The table's columns that the Extract leaves out."""
    made_from: "TableEvent | None" = None
    """For a Replicat's derived table: its source's event."""
    unannounced: UnannouncedNames | None = None
    """For a Replicat that keeps something back under one of these names."""

    @property
    def is_drop(self) -> bool:
        return self.cause is GapCause.DROPPED


@final
class StructureEvent(Struct, frozen=True):
    """The source's structure from here on. It is for a Replicat, and the public reader does not show it."""

    op: Literal["structure"]
    position: Position
    time: datetime
    structure: Structure


class CatalogReading(Struct, frozen=True):
    """A time at which the Extract read the source's catalog.

    All that the source had committed by then, and every gap that it causes, lies earlier in the trail.
    """

    local_micros: int = 0
    """The time of the reading, by the clock of the Extract's machine."""
    owes_loads: bool = True
    """Whether the Extract still had loads to write at that time."""


class Change(Struct, eq=False, gc=False):
    """One row. Its values are the server's text or None, and a column that was not sent is left out."""

    op: ChangeOp
    position: Position
    layout: Layout
    _names: tuple[str, ...]
    _encoded: bytes
    _images: tuple[Row | None, Row | None] | None = None

    @property
    def before(self) -> Row | None:
        return (self._images or self._decode())[0]

    @property
    def after(self) -> Row | None:
        return (self._images or self._decode())[1]

    def in_column_order(self) -> tuple[list[Value] | None, list[Value] | None]:
        """Return the old and the new row as new lists, with `NOT_SENT` for a column that was not sent."""
        after: list[Value] | None
        try:
            if self.op == "load":
                before, after = None, list(decode_line(self._encoded, self.layout.columns))
            else:
                before, after = decode_message(self._encoded, self.layout)
            count = len(self._names)
            if (before is not None and len(before) != count) or (after is not None and len(after) != count):
                raise ValueError(f"it does not have {count} columns")
        except MALFORMED_ROW as error:
            raise damaged_row(self.position, self.layout, error) from error
        return before, after

    def _decode(self) -> tuple[Row | None, Row | None]:
        values = None if self.op == "load" else decode_short_texts(self._encoded)
        if values and len(values) == len(self._names):
            self._images = None, dict(zip(self._names, values))  # noqa: B905
        else:
            before, after = self.in_column_order()
            self._images = self._named(before), self._named(after)
        return self._images

    def _named(self, values: Sequence[Value] | None) -> Row | None:
        if values is None:
            return None
        return {name: value for name, value in zip(self._names, values, strict=True) if value is not NOT_SENT}

    def __repr__(self) -> str:
        return f"Change({self.op} {self.layout.name} at {self.position})"


Record = Boundary | TableEvent | Change
