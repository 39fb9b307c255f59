"""Reads ahead for the names that a table's columns come to have.

A MAP is written for the tables as they are, while a Replicat may begin with their past.
"""

from collections import defaultdict
from collections.abc import Iterable

from yb_extract.mapping.followed_columns import LaterName
from yb_extract.trail import TableEvent


class LaterNames:
    """The names of each table's columns in some events. A partition also has those of its fellows."""

    def __init__(self, events: Iterable[TableEvent]) -> None:
        self._numbers = defaultdict[int, dict[str, int]](dict)
        """For each table and topmost parent, the number of the column that had each name last."""
        self._last_names: dict[int, set[str]] = {}
        self._roots: dict[int, tuple[int, dict[int, int]]] = {}
        """Each partition's topmost parent, and the partition's number for each of that one's."""
        for event in events:
            layout = event.layout
            if event.op != "layout" or not layout.numbered_columns:
                continue
            self._note(event.relation_id, layout.numbered_columns)
            if layout.root_id:
                self._note(layout.root_id, layout.root_columns)
                own = {name: number for number, name in layout.numbered_columns}
                self._roots[event.relation_id] = layout.root_id, {n: own[c] for n, c in layout.root_columns}

    def _note(self, relation_id: int, columns: tuple[tuple[int, str], ...]) -> None:
        self._numbers[relation_id] |= {name: number for number, name in columns}
        self._last_names[relation_id] = {name for _, name in columns}

    def of(self, event: TableEvent) -> dict[str, LaterName]:
        """Return the column of the event's table that each name means."""
        layout, relation_id = event.layout, event.relation_id
        own = {name: number for number, name in layout.numbered_columns}
        now = layout.root_id, {number: own[name] for number, name in layout.root_columns}
        root_id, from_root = self._roots.get(relation_id, now)
        numbers = {name: from_root[n] for name, n in self._numbers[root_id].items() if n in from_root}
        last = self._last_names.get(relation_id, set()) | self._last_names.get(root_id, set())
        return {
            name: LaterName(n, name in last) for name, n in (numbers | self._numbers[relation_id]).items()
        }
