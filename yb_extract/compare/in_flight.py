"""Tells differences from changes in flight.

The target's snapshot holds its position, and the source's is taken later. So whatever lies between the two
is in the trail, from that position to the Extract's first look at the catalog after the second snapshot.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from yb_extract.compare.results import Key, RowDifference, TableResult
from yb_extract.errors import Code, YbxError
from yb_extract.replicat.feed import Feed
from yb_extract.trail import Boundary, Change, Position, TableEvent
from yb_extract.trail.location import TrailLocation

_PATIENCE_SECONDS = 120


@dataclass
class Sighting:
    """Rows of one table that differed between the two snapshots."""

    result: TableResult
    key: tuple[str, ...]
    position: Position
    local_micros: int
    rows: defaultdict[Key, list[RowDifference]] = field(default_factory=lambda: defaultdict(list))
    count: int = 0

    def add(self, difference: RowDifference) -> None:
        self.rows[tuple(difference.key.values())].append(difference)
        self.count += 1

    def clear(self) -> None:
        self.rows.clear()
        self.count = 0

    def discount(self, record: Change | TableEvent) -> None:
        """A row is not judged on what a change in flight replaces."""
        if record.position <= self.position:
            return
        if isinstance(record, TableEvent):
            self.result.not_compared = f"a {record.op} record of it is on its way to the target"
            self.rows.clear()
            return
        before, after = record.before or {}, record.after or {}
        old_key, new_key = (tuple(map(row.get, self.key)) for row in (after | before, before | after))
        if record.op != "update" or old_key != new_key:
            self.rows.pop(old_key, None)
            self.rows.pop(new_key, None)
            return
        for difference in self.rows.get(new_key, ()):
            difference.columns = [name for name in difference.columns if name not in after]

    def differences(self) -> list[RowDifference]:
        return [row for rows in self.rows.values() for row in rows if row.columns or row.kind != "different"]


async def discount_changes(trail: TrailLocation, sightings: list[Sighting]) -> None:
    waiting = {(sighting.result.schema, sighting.result.table): sighting for sighting in sightings}
    start = min(sighting.position for sighting in sightings)
    moved_at, reached = time.monotonic(), 0
    async with Feed(trail, start, notices_end=True) as feed:
        while waiting:
            batch = await feed.next()
            for record in batch.records:
                if not isinstance(record, Boundary) and (found := waiting.get(record.layout.qualified_name)):
                    found.discount(record)
            if batch.is_final:
                return
            waiting = {name: s for name, s in waiting.items() if s.local_micros > batch.look.local_micros}
            if batch.commit_micros != reached:
                moved_at, reached = time.monotonic(), batch.commit_micros
            elif time.monotonic() - moved_at > _PATIENCE_SECONDS:
                message = "the Extract is running, but its trail stands still"
                raise YbxError(Code.NOT_COMPARABLE, message, "see what `yb-extract info` says of it")
