"""Remembers a row that the target refused, and searches the trail for a gap that explains it."""

import time
from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import source_of
from yb_extract.model.refusals import Refusal, Response
from yb_extract.model.row_batch import RowBatch, TrailItem, last_position
from yb_extract.replicat.later_structure import RESTART_SECONDS, SEARCH_SECONDS
from yb_extract.replicat.prefetch import Prefetcher
from yb_extract.replicat.table_condition import as_gap
from yb_extract.trail import Change, Position, TableEvent
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.reader_requests import CatalogReadingWait


class RowProblem(YbxError):
    """An error that one record is to blame for, and that a reload of its table would get around."""

    is_discardable = False
    """Whether REPERROR discards the row, once it is known that no later structure explains it."""
    transaction_refusal: Refusal | None = None
    """Set once REPERROR is to leave out the row's whole transaction."""

    def __init__(self, code: Code, message: str, fix: str, record: Change | TableEvent) -> None:
        super().__init__(code, message, fix)
        self.position = record.position
        self.layout = record.layout
        self._is_loaded = record.op == "load"

    def refusal_under(self, response: Response, sqlstate: str, cause: str) -> Refusal:
        """Return how REPERROR keeps the row. Raise the problem if it takes more than the row.

        A loaded row belongs to no transaction, so it is always left out alone.
        """
        if response == "ABEND":
            raise self
        refusal = Refusal.under(response, sqlstate, cause)
        if response.startswith("TRANS") and not self._is_loaded:
            self.transaction_refusal = refusal
            raise self
        return refusal


def is_text(change: Change) -> bool:
    """Tell whether all values are UTF-8. Before PostgreSQL 15, for one, a "char" comes as its raw byte."""
    try:
        change.in_column_order()
    except YbxError as error:
        return not isinstance(error.__cause__, UnicodeDecodeError)
    return True


def not_text(change: Change) -> RowProblem:
    """Build the error for a row that fails `is_text`."""
    name = change.layout.name
    message = f"the {change.op} of {name} at {change.position} holds a value that is not UTF-8"
    return RowProblem(Code.ROW_REFUSED, message, f"fix the value at the source, and reload {name}", change)


@dataclass
class FailedRow:
    """A row that failed in an earlier session, and the gaps that were found to explain such rows."""

    position: Position
    """The row's position. Its error is not kept, since the traceback would keep its whole session."""
    after: Position | None
    """The position that the target had committed when the row failed."""
    gaps: list[TableEvent]
    """Gaps from later in the trail, each moved to the position of the row that it explains."""

    def knows(self, gap: TableEvent) -> bool:
        """Tell whether the gap has been tried. Each copy of a table may need one for the same row."""
        place = gap.position, gap.layout.qualified_name
        return any((known.position, known.layout.qualified_name) == place for known in self.gaps)

    def with_gaps(self, items: list[TrailItem], *, is_first: bool) -> list[TrailItem]:
        """Return the items with each gap inserted before the row that it explains.

        If these are the session's first items, the gaps also go at the very start, so that their tables get
        none of the transaction's rows.
        """
        by_position: defaultdict[Position, list[TrailItem]] = defaultdict(list)
        for gap in self.gaps:
            by_position[gap.position].append(gap)
        if not by_position or items[0].position > max(by_position):
            return items
        result: list[TrailItem] = [*self.gaps] if is_first else []
        for item in items:
            has_gap_inside = any(item.position < at <= last_position(item) for at in by_position)
            for part in item.single_rows() if has_gap_inside and isinstance(item, RowBatch) else [item]:
                result += [*by_position.get(part.position, ()), part]
        return result


async def find_later_gap(
    trail: TrailLocation, problem: RowProblem, *, awaits_restart: bool
) -> TableEvent | None:
    """Find a later gap or load of the row's table, and return it as a gap at the row's position.

    The search ends at the first catalog reading that the Extract makes from now on.
    """
    barrier = CatalogReadingWait(
        time.time_ns() // 1000, restart_seconds=RESTART_SECONDS if awaits_restart else 0
    )
    deadline = time.monotonic() + SEARCH_SECONDS
    name, is_renamed = source_of(problem.layout.qualified_name), False
    async with Prefetcher(trail, problem.position, barrier) as blocks:
        async for block in blocks:
            for item in block.items:
                if not isinstance(item, TableEvent):
                    continue
                if item.op == "layout" and item.renamed_from == name and is_renamed:
                    name, is_renamed = item.layout.qualified_name, False
                if item.layout.qualified_name != name or item.renamed_from:
                    continue
                if item.renamed_to:  # a rename explains nothing
                    is_renamed = True
                elif item.op in ("gap", "load_begin"):
                    moved = replace(item, position=problem.position, layout=problem.layout)
                    return as_gap(moved, item.reason or "it is about to be loaded again")
            if not block.items and time.monotonic() > deadline:
                break
    return None
