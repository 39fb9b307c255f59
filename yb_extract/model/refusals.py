"""Says why changes are left out of a copy, and counts those that a copy lacks."""

from typing import Literal

from msgspec import Struct, field

from yb_extract.model.position import Position

Response = Literal["ABEND", "DISCARD", "EXCEPTION", "TRANSDISCARD", "TRANSEXCEPTION"]
"""What REPERROR does with a row that cannot be applied."""


class Refusal(Struct, frozen=True):
    """Why a row is not applied, and where it is kept instead."""

    kept_in: Literal["discard file", "exceptions table", "trail"]
    sqlstate: str
    cause: str
    transaction: Position | None = None
    """The end of the row's source transaction, if all of that is left out."""

    @classmethod
    def under(cls, response: Response, sqlstate: str, cause: str) -> "Refusal":
        return cls("exceptions table" if response.endswith("EXCEPTION") else "discard file", sqlstate, cause)


_NOT_READY = "55000"
"""The SQLSTATE for an object that is not in the state that an operation needs."""


def before_load(cause: str) -> Refusal:
    """Return the refusal of a change that a copy cannot take until it is loaded."""
    return Refusal("discard file", _NOT_READY, cause)


INCOMPLETE = before_load("it lacks values that the copy needs, and no load had brought its row yet")
"""Before a copy's first load such a change is no loss, since the copy begins with what that load brings."""


class Discards(Struct, frozen=True):
    """The changes that a copy lacks, since it was last loaded, emptied or compared."""

    rows: int = field(name="rows", default=0)
    exceptions: int = field(name="exceptions", default=0)
    """How many of the `rows` wait in the exceptions table."""
    last: Position | None = field(name="last", default=None)
    """The latest one's position. It tells a comparison's proof from one that a later discard has outdated."""
    doubt: str = field(name="doubt", default="")
    """Why it may have wrong values which no load corrects, although no change was left out."""

    def __bool__(self) -> bool:
        return bool(self.rows or self.doubt)

    def plus(self, rows: int, refusal: Refusal, last: Position) -> "Discards":
        waiting = rows if refusal.kept_in == "exceptions table" else 0
        return Discards(self.rows + rows, self.exceptions + waiting, last, self.doubt)

    def doubted(self, why: str, position: Position | None) -> "Discards":
        return Discards(self.rows, self.exceptions, position or self.last, why)

    def after_retry(self) -> "Discards":
        """Return the count after one row of the exceptions table has been applied."""
        return Discards(self.rows - 1, self.exceptions - 1, self.last, self.doubt)
