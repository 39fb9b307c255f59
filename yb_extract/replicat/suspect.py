"""A row that the target would not take, and the search for a gap that explains it."""

import time
from dataclasses import dataclass

from yb_extract.errors import Code, YbxError
from yb_extract.replicat.feed import Feed
from yb_extract.trail import Change, Position, Record, TableEvent
from yb_extract.trail.location import TrailLocation

# An Extract that is running but cannot reach its source must not keep the stop from being reported.
_PATIENCE_SECONDS = 120


class RowProblem(YbxError):
    def __init__(self, code: Code, message: str, fix: str, record: Change | TableEvent) -> None:
        super().__init__(code, message, fix)
        self.position = record.position
        self.layout = record.layout


@dataclass
class Suspect:
    problem: RowProblem
    after: Position | None
    """What the target had committed when it met the problem."""
    gaps: list[TableEvent]
    """From further on in the trail, each under the position of the row that it explains."""

    def with_gaps(self, records: list[Record], *, is_first: bool) -> list[Record]:
        """A gap comes first, so that its table takes none of the transaction, and again before its row."""
        by_position = {gap.position: gap for gap in self.gaps}
        if not by_position or records[0].position > max(by_position):
            return records
        result: list[Record] = [*self.gaps] if is_first else []
        for record in records:
            result += [by_position[record.position], record] if record.position in by_position else [record]
        return result


async def find_later_gap(trail: TrailLocation, problem: RowProblem) -> TableEvent | None:
    """Reads on until the Extract has looked at the catalog, because a gap can be written after its cause."""
    noticed_micros, deadline = time.time_ns() // 1000, time.monotonic() + _PATIENCE_SECONDS
    async with Feed(trail, problem.position, notices_end=True) as feed:
        while True:
            batch = await feed.next()
            for record in batch.records:
                if not isinstance(record, TableEvent) or record.layout.name != problem.layout.name:
                    continue
                if record.op in ("gap", "load_begin"):
                    reason = record.reason or "it is about to be loaded again"
                    return TableEvent("gap", problem.position, problem.layout, record.time, reason, "stale")
            if batch.is_final or batch.look.local_micros >= noticed_micros:
                return None
            if not batch.records and time.monotonic() > deadline:
                return None
