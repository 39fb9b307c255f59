"""Keeps back the rows of a table that may already be under a stricter statement than the trail's names show.

The trail gets a renamed schema or parent, an ATTACH and an INHERIT only at the next catalog reading.
Until then the table's events carry the names that it may have, and its copies get a gap in place of its rows.
An excluded parent is a stop instead, in `Relatives`.
"""

from collections.abc import Iterable
from functools import partial

from yb_extract.mapping.map_rules import TableMap
from yb_extract.mapping.row_rules import withholds_more
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import RowBatch, TrailItem
from yb_extract.replicat.table_condition import as_gap
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


class MovingTables:
    """Filters one session's items. `last_events` has each table's last event before the first of them."""

    def __init__(self, routes: TableMap, last_events: Iterable[TableEvent]) -> None:
        self._routes = routes
        self._held = {event.layout.qualified_name for event in last_events if self._stricter_name(event)}

    def without_their_rows(self, items: list[TrailItem]) -> list[TrailItem]:
        if not self._held and TableEvent not in map(type, items):
            return items
        result: list[TrailItem] = []
        for item in items:
            if type(item) is TableEvent and item.op != "truncate":
                result += self._follow(item)
            elif not (isinstance(item, RowBatch | TableEvent) and item.layout.qualified_name in self._held):
                result.append(item)
        return result

    def _follow(self, event: TableEvent) -> list[TableEvent]:
        """Return what a table's copies get for an event. A load without its rows must not make them live."""
        if not (name := self._stricter_name(event)):
            self._held.discard(event.layout.qualified_name)
            return [event]
        self._held.add(event.layout.qualified_name)
        gap = as_gap(event, f"its rows may be those of {display_name(*name)} already, so they are kept back")
        return {"layout": [event, gap], "gap": [event]}.get(event.op, [gap])

    def _stricter_name(self, event: TableEvent) -> Name | None:
        """Return an unannounced name whose statement would keep back what the present ones deliver."""
        routes, name, later = self._routes, event.layout.qualified_name, event.unannounced
        if not later or event.state == TableState.NOT_CAPTURED:
            return None
        if not (rules := routes.row_rules(name, event.partition_of)):
            return None
        is_stricter = partial(withholds_more, ours=rules, columns=event.layout.column_names)
        found = [
            own
            for own in later.own
            if routes.excludes(own) or is_stricter(routes.row_rules(own, event.partition_of))
        ]
        if not routes.is_chosen(name):
            found += (parent for parent in later.parents if is_stricter(routes.row_rules(parent)))
        return next(iter(found), None)
