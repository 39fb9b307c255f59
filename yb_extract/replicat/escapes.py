"""Finds the tables whose rows would slip past a MAP or a MAPEXCLUDE, because they come under another name."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from operator import itemgetter
from zlib import crc32

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.row_rules import withholds_more
from yb_extract.model.causes import GapCause
from yb_extract.model.derived import Derivation
from yb_extract.model.layout import display_name
from yb_extract.model.names import PatternSet, TablePattern
from yb_extract.model.row_batch import TrailItem
from yb_extract.model.structure import Kind, Structure
from yb_extract.replicat.escape_memory import EscapeMemory, Place, read_memory, write_memory
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.later_structure import structure_at
from yb_extract.replicat.relatives import Relatives, escape
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.state import TableState


class Escapes:
    """Follows each table by its id, and raises when one must wait until the parameter file decides on it."""

    def __init__(self, replicat: ReplicatGroup, stored: Collection[Derivation]) -> None:
        self.replicat = replicat
        self._places: dict[int, tuple[Position, Place]] = {}
        self._columns = defaultdict[int, set[str]](set)
        """The names that each table's columns have had."""
        self._keeping: set[int] = set()
        """The tables whose deletes or truncates the Extract leaves out."""
        self._renamed_columns = {was for each in stored for was, _ in each.renamed or each.last_renamed}
        self._statements = [(pattern, 0) for pattern in replicat.settings.excluded_maps]
        """The statements that may keep something back, each with a checksum of its rules."""
        self._statements += (
            (m.source, crc32(str(m.rows).encode())) for m in replicat.settings.maps if m.rows
        )
        self.guards = PatternSet(pattern for pattern, _ in self._statements)
        self._structure = Structure()
        self._relatives = Relatives(replicat)
        self._memory = self._saved = EscapeMemory()

    def has_new_statements(self, position: Position | None) -> bool:
        saved = read_memory(self.replicat.folder.escapes).guards if position else ()
        return any((str(pattern), rules) not in saved for pattern, rules in self._statements)

    def start(self, position: Position | None) -> None:
        """Check the statements against the tables at the target's position, and new ones against the rest."""
        replicat, last = self.replicat, {}
        self._saved = read_memory(replicat.folder.escapes)
        saved = self._saved if position else EscapeMemory()
        self._places = {id: away for id, away in saved.away.items() if position and away[0] <= position}
        guards = tuple(sorted((str(pattern), rules) for pattern, rules in self._statements))
        self._memory = EscapeMemory(guards, dict(self._places))
        for event in replicat.events_until(position) if position else ():
            self._note(event)
            last[event.layout.qualified_name] = event
        for event in last.values():
            _raise(_judge(self._relatives, event))
        if position and self._statements:
            structure = Structure()
            with suppress(YbxError):  # the delivery stops at the damage, and says why
                structure = structure_at(replicat.trail, position)
            self.check_structure(structure)
        if new := [
            pattern for pattern, rules in self._statements if (str(pattern), rules) not in saved.guards
        ]:
            removed = map(TablePattern.parse, dict(saved.guards).keys() - dict(guards).keys())
            self._check_new_statements(position, PatternSet(new), PatternSet(filter(None, removed)))
        self._save()

    def _check_new_statements(self, after: Position | None, new: PatternSet, removed: PatternSet) -> None:
        """Refuse a table that would be delivered under a name from before these statements were written."""
        replicat, places = self.replicat, defaultdict[int, dict[Place, None]](dict)
        last, relatives, problem = dict(self._places), Relatives(replicat), None
        for relation_id, (_, place) in last.items():
            if removed.matching(place.lineage) and self._gets_changes_while_stale(relation_id, place):
                places[relation_id][place] = None
        with suppress(YbxError):  # the delivery stops at the damage, and says why
            for event in replicat.events_after(after):
                self._note_layout(event)
                problem = problem or _judge(relatives, event)
                if event.state != TableState.NOT_CAPTURED and self._is_taken(place := _place_of(event)):
                    last[event.relation_id] = event.position, place
                    places[event.relation_id][place] = None
        last.pop(0, None)
        in_use = {place.name: id for id, (_, place) in sorted(last.items(), key=itemgetter(1))}
        matched = {pattern for _, place in last.values() for pattern in new.matching(place.lineage)}
        idle = next((pattern for pattern in new.patterns if pattern not in matched), None)
        for relation_id, (_, place) in last.items():
            for earlier in places[relation_id] if new.matching(place.lineage) else ():
                is_swapped = in_use.get(earlier.name, relation_id) != relation_id
                if not (is_swapped and replicat.routes.excludes(place.name)):  # the file wants that name
                    self._refuse_move(relation_id, place, earlier)
            if idle and removed.matching(place.lineage) and not new.matching(place.lineage):
                self._refuse_release(place, idle)
        _raise(problem)

    def _gets_changes_while_stale(self, relation_id: int, place: Place) -> bool:
        routes = self.replicat.routes.copies(*place).values()
        keeps_rows = relation_id in self._keeping or any(r.selects_events or r.soft_delete for r in routes)
        return keeps_rows or self.replicat.settings.is_kafka

    def _refuse_release(self, place: Place, idle: TablePattern) -> None:
        """Raise if a wildcard gets a table whose statement may have been given a name that is yet to come."""
        routes = self.replicat.routes
        if routes.row_rules(*place) and not any(map(routes.is_chosen, place.lineage)):
            shown = display_name(*place.name)
            raise YbxError(
                Code.TARGET_TABLE_UNSUITABLE,
                f"the table {shown} has lost its statement, and the new one for {idle} matches no table",
                "if it was renamed, keep both statements until the Replicat has passed the rename; "
                f"or add a MAP that names {shown} in full, to deliver it",
            )

    def check(self, items: Iterable[TrailItem]) -> None:
        """Check items that are about to be delivered. A new session may deliver some again."""
        for event in items:
            if type(event) is not TableEvent or event.op == "truncate":
                continue
            _raise(_judge(self._relatives, event))
            since, was = self._places.get(event.relation_id, (None, None))
            if since and event.position <= since:
                continue
            if not was and event.renamed_from:
                was = Place(event.renamed_from, event.partition_of)
            if was and event.state != TableState.NOT_CAPTURED:
                self._refuse_move(event.relation_id, was, _place_of(event))
            self._note(event)
        self._save()

    def check_structure(self, structure: Structure) -> None:
        """Check the partitioned tables. They have no events, and may have no partition that has."""
        if structure is self._structure or not self._statements:
            return
        is_same_source = structure.generation == self._structure.generation
        for name, table in structure.tables.items():
            if not table.definition:
                continue
            plain = (c for c in structure.parts(table, Kind.COLUMN) if not structure.parts(c, Kind.GENERATED))
            types = {column.name: column.definition for column in plain}
            self._columns[table.relation_id].update(types)
            if was := is_same_source and self._structure.objects.get(table.id):
                self._refuse_move(table.relation_id, Place(was.qualified_name, ()), Place(name, ()))
            _raise(self._relatives.judge_parent(name, types.items()))
        self._structure = structure

    def _note(self, event: TableEvent) -> None:
        """Note a table's place, unless no statement takes it there: it may come back from that."""
        relation_id, place, away = event.relation_id, _place_of(event), self._memory.away
        is_captured, known = event.state != TableState.NOT_CAPTURED, self._places.get(relation_id)
        if relation_id and self._is_taken(place) and (is_captured or not known):
            self._places[relation_id] = event.position, place
            away.pop(relation_id, None)
        elif event.cause is GapCause.DROPPED:
            away.pop(relation_id, None)
        elif is_captured and known and self.guards.matching(known[1].lineage):
            away[relation_id] = known
        self._note_layout(event)

    def _note_layout(self, event: TableEvent) -> None:
        if event.layout.keeps_rows:
            self._keeping.add(event.relation_id)
        if self.replicat.routes.has_derived:
            self._columns[event.relation_id].update(event.layout.column_names)

    def _is_taken(self, place: Place) -> bool:
        return self.replicat.routes.excludes(place.name) or bool(self.replicat.routes.copies(*place))

    def _save(self) -> None:
        if self._memory != self._saved:
            write_memory(self.replicat.folder.escapes, self._memory)
            self._saved = replace(self._memory, away=dict(self._memory.away))

    def _refuse_move(self, relation_id: int, was: Place, now: Place) -> None:
        """Raise if a wildcard would deliver at one place what the statements for another leave out."""
        routes, shown = self.replicat.routes, display_name(*now.name)
        for old, new in zip(was.parents, now.parents, strict=False):
            self._refuse_move(0, Place(old, ()), Place(new, ()))
        if was == now or routes.is_chosen(now.name) or not (rules := routes.row_rules(*now)):
            return
        if was.parents and any(routes.is_chosen(p) and not routes.excludes(p) for p in now.parents):
            return
        fix = f"add MAPEXCLUDE {shown}; or a MAP that names it in full, to deliver it"
        if routes.excludes(was.name):
            raise escape("renamed table", now.name, "MAPEXCLUDE", was.name, fix)
        earlier, columns = routes.row_rules(*was), self._columns[relation_id] | self._renamed_columns
        if withholds_more(earlier, rules, columns):
            owner = next((name for name in (*was.parents[::-1], was.name) if routes.rules(name)), was.name)
            others = "" if was.parents else f"; or {fix} otherwise"
            fix = f"give it a MAP with the same filters and COLMAP{others}"
            raise escape("table", now.name, "MAP", owner, fix)


def _judge(relatives: Relatives, event: TableEvent) -> YbxError | None:
    if event.state == TableState.NOT_CAPTURED:
        relatives.forget(event.layout.qualified_name)
        return None
    return relatives.judge(event.layout, event.partition_of, event.unannounced)


def _raise(problem: YbxError | None) -> None:
    if problem:
        raise problem


def _place_of(event: TableEvent) -> Place:
    return Place(event.layout.qualified_name, event.partition_of)
