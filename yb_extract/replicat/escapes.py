"""Finds the tables whose rows would slip past a MAP or a MAPEXCLUDE, because they come under another name."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.row_rules import NO_RULES, RowRules
from yb_extract.model.derived import Derivation
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import TrailItem
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.state import TableState


class _Place(NamedTuple):
    """All that decides which statements take a table."""

    name: Name
    parents: tuple[Name, ...]


class Escapes:
    """Follows each table by its id, and raises when one must wait until the parameter file decides on it."""

    def __init__(self, replicat: ReplicatGroup, stored: Collection[Derivation]) -> None:
        self.replicat = replicat
        self._places: dict[int, tuple[Position, _Place]] = {}
        self._columns = defaultdict[int, set[str]](set)
        """The names that each table's columns have had."""
        self._renamed_columns = {was for each in stored for was, _ in each.renamed or each.last_renamed}
        self._once_derived = {each.relation_id for each in stored}

    def start(self, position: Position | None) -> None:
        """Check the statements against the tables at the target's position, or against the whole trail."""
        replicat, last = self.replicat, {}
        for event in replicat.events_until(position) if position else ():
            self._note(event)
            last[event.layout.qualified_name] = event
        for event in last.values():
            self._refuse_partition(event)
        if position:  # an edit may have moved a table's MAP to a name that it has yet to get
            places = ((id, place) for id, (_, place) in self._places.items() if id in self._once_derived)
            if ids := {id for id, place in places if NO_RULES in self._row_rules(place)}:
                self._check_earlier_names(position, ids)
        elif replicat.settings.excluded_maps or replicat.routes.has_derived:
            self._check_earlier_names(None, ())

    def _check_earlier_names(self, after: Position | None, only: Collection[int]) -> None:
        """Refuse a table that would be delivered under a name from before the file was written."""
        kept, places = dict(self._places), defaultdict[int, dict[_Place, None]](dict)
        replicat = self.replicat
        for relation_id in only if replicat.settings.is_kafka else ():  # a stale topic still gets changes
            places[relation_id][kept[relation_id][1]] = None
        with suppress(YbxError):  # the delivery stops at the damage, and says why
            for event in replicat.events_after(after):
                is_due = not after or event.relation_id in only
                if is_due and event.state != TableState.NOT_CAPTURED:
                    self._note(event)
                    places[event.relation_id][_place_of(event)] = None
        last, self._places = self._places, kept
        in_use = {place.name: id for id, (_, place) in sorted(last.items(), key=itemgetter(1))}
        for relation_id, (_, place) in last.items():
            for earlier in places[relation_id]:
                is_swapped = in_use.get(earlier.name, relation_id) != relation_id
                if not (is_swapped and replicat.routes.excludes(place.name)):  # the file wants that name
                    self._refuse_move(relation_id, place, earlier)

    def check(self, items: Iterable[TrailItem]) -> None:
        """Check items that are about to be delivered. A new session may deliver some again."""
        for event in items:
            if type(event) is not TableEvent or event.op == "truncate":
                continue
            self._refuse_partition(event)
            since, was = self._places.get(event.relation_id, (None, None))
            if since and event.position <= since:
                continue
            if not was and event.renamed_from:
                was = _Place(event.renamed_from, event.partition_of)
            if was and event.state != TableState.NOT_CAPTURED:
                self._refuse_move(event.relation_id, was, _place_of(event))
            self._note(event)

    def _note(self, event: TableEvent) -> None:
        """Note a table's place, unless no statement takes it there: it may come back from that."""
        routes, place = self.replicat.routes, _place_of(event)
        is_taken = routes.excludes(place.name) or bool(routes.copies(*place))
        is_new = event.state != TableState.NOT_CAPTURED or event.relation_id not in self._places
        if event.relation_id and is_taken and is_new:
            self._places[event.relation_id] = event.position, place
        if self.replicat.routes.has_derived:
            self._columns[event.relation_id].update(event.layout.column_names)

    def _refuse_partition(self, event: TableEvent) -> None:
        problem = unmapped_partition(self.replicat, *_place_of(event))
        if problem and event.state != TableState.NOT_CAPTURED:
            raise problem

    def _refuse_move(self, relation_id: int, was: _Place, now: _Place) -> None:
        """Raise if a wildcard would deliver at one place what the statements for another leave out."""
        routes, shown = self.replicat.routes, display_name(*now.name)
        for old, new in zip(was.parents, now.parents, strict=False):
            self._refuse_move(0, _Place(old, ()), _Place(new, ()))
        if was == now or routes.is_chosen(now.name) or not (rules := self._row_rules(now)):
            return
        if was.parents and any(routes.is_chosen(p) and not routes.excludes(p) for p in now.parents):
            return
        fix = f"add MAPEXCLUDE {shown}; or a MAP that names it in full, to deliver it"
        if routes.excludes(was.name):
            raise _escape("renamed table", now.name, "MAPEXCLUDE", was.name, fix)
        earlier, columns = self._row_rules(was), self._columns[relation_id] | self._renamed_columns
        if earlier and not rules <= earlier and all(each.may_withhold(columns) for each in earlier):
            owner = next((name for name in (*was.parents[::-1], was.name) if routes.rules(name)), was.name)
            others = "" if was.parents else f"; or {fix} otherwise"
            fix = f"give it a MAP with the same filters and COLMAP{others}"
            raise _escape("table", now.name, "MAP", owner, fix)

    def _row_rules(self, place: _Place) -> set[RowRules]:
        routes = self.replicat.routes.copies(*place).values()
        return {rows for route in routes for rows in [rule.rows for rule in route.rules] or [NO_RULES]}


def _place_of(event: TableEvent) -> _Place:
    return _Place(event.layout.qualified_name, event.partition_of)


def unmapped_partition(replicat: ReplicatGroup, name: Name, parents: tuple[Name, ...]) -> YbxError | None:
    """Return an error if a statement takes a partition's parent and not the partition.

    The trail has a partition's rows under its own name, so that statement would miss them.
    """
    routes = replicat.routes
    is_free = replicat.settings.is_kafka and not routes.is_chosen(name)
    for above in parents if is_free else ():
        is_derived = any(route.is_derived for route in routes.copies(above).values())
        if is_derived and routes.rules(name) != routes.rules(above):
            fix = "a topic takes one table: give the MAP a wildcard that matches the partitions too"
            return _escape("partition", name, "MAP", above, fix)
        if routes.excludes(above) and routes.rules(name):
            fix = "give it a wildcard that matches the partitions too; or remove it, to send them"
            return _escape("partition", name, "MAPEXCLUDE", above, fix)
    parent = next(filter(routes.route, parents), None)
    if parent is None or routes.mentions(name):
        return None
    return YbxError(
        Code.TARGET_TABLE_UNSUITABLE,
        f"{display_name(*parent)} is mapped, but its rows come from its partition {display_name(*name)}",
        f"add a MAP or a MAPEXCLUDE that matches {display_name(*name)}",
    )


def _escape(what: str, name: Name, keyword: str, other: Name, fix: str) -> YbxError:
    message = f"the {what} {display_name(*name)} would escape the {keyword} of {display_name(*other)}"
    return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
