"""How much one session has captured of each table. No I/O."""

from collections import defaultdict
from dataclasses import dataclass

from yb_extract.trail import format as fmt
from yb_extract.trail.state import Name

_OPERATIONS = {
    fmt.INSERT: "insert",
    fmt.UPDATE: "update",
    fmt.DELETE: "delete",
    fmt.TRUNCATE: "truncate",
    fmt.LOAD: "load",
}


@dataclass(slots=True)
class Tally:
    rows: int = 0
    size_bytes: int = 0

    def add(self, rows: int, size_bytes: int) -> None:
        self.rows += rows
        self.size_bytes += size_bytes


class Counts:
    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[Name, int], Tally] = defaultdict(Tally)

    def tally(self, table: Name, kind: int) -> Tally:
        """`kind` is the first byte of the records to count."""
        return self._tallies[table, kind]

    def by_table(self) -> dict[Name, dict[str, int]]:
        found: dict[Name, dict[str, int]] = {}
        for (table, kind), tally in self._tallies.items():
            counts = found.setdefault(table, dict.fromkeys([*_OPERATIONS.values(), "bytes"], 0))
            counts[_OPERATIONS[kind]] = tally.rows
            counts["bytes"] += tally.size_bytes
        return found
