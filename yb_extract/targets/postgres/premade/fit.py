"""Finds the point in a trail's history at which the source was most like a target. It does no I/O.

A table's records from before its last change up to that point are of no use: its old layouts would take the
target's table backwards, and its old rows may not fit. All other records are delivered as usual.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.records import StructureEvent, TableEvent
from yb_extract.model.structure import TYPES, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import differs, moved
from yb_extract.targets.postgres.schema.source_tree import has_columns_of
from yb_extract.targets.postgres.structure.wanted import is_unique, target_names
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail import Position
from yb_extract.trail.state import TableState

_REFUSE_ROWS = (Kind.CHECK, Kind.NOT_NULL, Kind.EXCLUSION, Kind.ATTACHMENT, Kind.DOMAIN_CHECK)
"""With unique keys, the kinds that can refuse an old row. Foreign keys do not fire for a Replicat."""


class Distance(NamedTuple):
    """How unlike the target the source is at one point. An earlier field outweighs the later ones."""

    lacking_columns: int
    """The source's columns that the target's tables lack."""
    unmatched_columns: int
    """The target's tables, columns and columns' types that the layouts do not have."""
    unmatched_objects: int
    """The target's objects that the structure does not have."""
    lacks_tables: bool
    lacking_objects: int
    """The structure's objects that the target lacks. They count only if it has every table."""

    @property
    def has_same_tables(self) -> bool:
        return not (self.lacking_columns or self.unmatched_columns or self.lacks_tables)


@dataclass
class Fit:
    """The point of the history that fits best, and where each table's delivery begins."""

    distance: Distance
    structure: Position | None = None
    """The position of the structure at that point, unless it is the trail's first."""
    first: dict[Name, TableEvent] = field(default_factory=dict)
    """The first event of each table that is delivered from its start."""
    skipped: dict[Name, tuple[Position, TableEvent]] = field(default_factory=dict)
    """For each other table: the last position that is skipped, and the table's latest event there."""


class History:
    """Takes the events of a trail in order, and remembers the newest point that fits best.

    A point that fits only as well as an earlier one replaces it if a premade table has changed in between.
    That waits until a structure has the change, since it may show that the target is older.
    """

    def __init__(self, routes: TableMap, tables: Mapping[Name, TargetTable], found: Structure) -> None:
        """`tables` and `found` are what the target has under the names that the history ever maps to."""
        self._routes, self._tables, self._found = routes, tables, found
        self._latest: dict[Name, TableEvent] = {}
        self._firsts: list[TableEvent] = []
        self._changes: list[tuple[Position, TableEvent]] = []
        self._with_rows: set[Name] = set()
        self._structure = Structure()
        self._structure_position: Position | None = None
        self._counts = Counter(unmatched=sum(map(_size, tables.values())))
        self._unmatched_objects, self._lacking_objects = len(found.objects), 0
        self._open_renames = 0
        self._has_new_change = False
        self._best: tuple[Distance, int, int, Position | None] = self._distance(), 0, 0, None
        """The best distance, the lengths of `_firsts` and `_changes` then, and the structure's position."""

    def fit(self, events: Iterable[TableEvent | StructureEvent]) -> Fit:
        for event in events:
            if isinstance(event, StructureEvent):
                self._take_structure(event)
                is_settled = True
            else:
                is_pending = self._has_new_change  # another table's event cannot settle that change
                self._take_event(event)
                is_settled = self._is_in_structure(event) and (not is_pending or bool(event.renamed_from))
            self._judge(settles_ties=is_settled)
        self._judge(settles_ties=True)
        distance, firsts, changes, structure = self._best
        skipped = {change[1].layout.qualified_name: change for change in self._changes[:changes]}
        first = {event.layout.qualified_name: event for event in self._firsts[:firsts]}
        return Fit(distance, structure, {name: first[name] for name in first if name not in skipped}, skipped)

    def _is_in_structure(self, event: TableEvent) -> bool:
        """Tell whether the last structure already shows the event, or the trail has none that could."""
        table = self._structure.tables.get(event.layout.qualified_name)
        has_name = table is not None and table.relation_id == event.relation_id
        if event.state == TableState.NOT_CAPTURED or not self._structure.generation:
            return not has_name
        return has_name and has_columns_of(self._structure, table, event.layout)

    def _distance(self) -> Distance:
        counts, lacks_tables = self._counts, self._counts["missing"] > 0
        lacking_objects = 0 if lacks_tables else self._lacking_objects
        return Distance(
            counts["lacking"], counts["unmatched"], self._unmatched_objects, lacks_tables, lacking_objects
        )

    def _judge(self, *, settles_ties: bool) -> None:
        if self._open_renames:
            return
        distance, best = self._distance(), self._best[0]
        if distance < best or (distance == best and settles_ties and self._has_new_change):
            self._best = distance, len(self._firsts), len(self._changes), self._structure_position
        self._has_new_change &= not settles_ties

    def _table(self, name: Name) -> TargetTable | None:
        route = self._routes.route(name)
        return self._tables.get(route.target) if route else None

    def _note_change(self, position: Position, name: Name) -> None:
        self._changes.append((position, self._latest[name]))
        self._has_new_change |= self._table(name) is not None

    def _take_event(self, event: TableEvent) -> None:
        name = event.layout.qualified_name
        earlier, table = self._latest.get(name), self._table(name)
        self._latest[name] = event
        self._open_renames += bool(event.renamed_to) - (event.cause is GapCause.NEW_NAME)
        if not earlier:
            self._firsts.append(event)
        if self._routes.route(name):
            self._counts.subtract(_counts(earlier, table) if earlier else {})
            self._counts.update(_counts(event, table))
        has_left = event.state == TableState.NOT_CAPTURED
        if has_left or event.renamed_from or (earlier and _is_redefined(earlier, event, table)):
            self._note_change(event.position, name)
        elif event.op == "gap" and name in self._with_rows and not event.layout.keeps_rows:
            self._changes.append((event.position, event))  # a load replaces the earlier rows anyway
        if event.is_empty or event.op == "load_begin":
            self._with_rows.add(name)

    def _take_structure(self, event: StructureEvent) -> None:
        earlier, source = self._structure, event.structure
        self._structure = source
        self._structure_position = event.position if earlier.generation else None
        mapped, there = moved(source, target_names(source, self._routes), {}), self._found.by_key
        shared = {o.id for key, o in mapped.by_key.items() if key in there and not differs(o, there[key])}
        self._unmatched_objects = len(there) - len(shared)
        self._lacking_objects = len(source.objects) - len(shared)
        present = (
            source.objects[o.id]
            for key, o in mapped.by_key.items()
            if key in there and o.id in source.objects
        )
        changed = {name for o in present if _is_stricter(earlier, o) for name in _tables_under(source, o)}
        for name in (changed | set(self._with_unrecorded_keys(earlier))) & self._latest.keys():
            self._note_change(event.position, name)

    def _with_unrecorded_keys(self, earlier: Structure) -> Iterator[Name]:
        """Yield the tables that are new to the structure, and have a unique key which their layout lacks."""
        for name, table in self._structure.tables.items():
            if table.id not in earlier.objects and (event := self._latest.get(name)):
                keys = sum(map(is_unique, self._structure.parts(table)))
                if _has_more_keys(event.layout, keys, self._table(name)):
                    yield name


def _size(table: TargetTable) -> int:
    """Count what a layout can match. A partitioned table has no layout, so the structure judges it."""
    return 0 if table.is_partitioned else 1 + 2 * len(table.columns)


def _counts(event: TableEvent, table: TargetTable | None) -> dict[str, int]:
    """Return what a mapped table adds to the distance, as of this event."""
    if event.state == TableState.NOT_CAPTURED:
        return {}
    if not table:
        return {"missing": 1}
    layout, types = event.layout, {column.name: column.type_name for column in table.columns}
    matches = [1 + (types[c.name] == c.type_name) for c in layout.columns if c.name in types]
    matched = 1 + sum(matches) + 2 * len(types.keys() & layout.generated)
    return {"lacking": len(layout.columns) - len(matches), "unmatched": -min(matched, _size(table))}


def _has_more_keys(layout: Layout, keys: int, table: TargetTable | None) -> bool:
    """Tell whether the source's `keys` unique keys, and the target's, are more than the layout has."""
    return min(keys, len(table.unique_indexes) if table else 0) > _keys(layout)


def _keys(layout: Layout) -> int:
    return len(layout.unique_keys) + bool(layout.key)


def _is_redefined(earlier: TableEvent, event: TableEvent, table: TargetTable | None) -> bool:
    """Tell whether a table has changed so that its earlier rows may not fit, or may read otherwise.

    A new column is no such change if the target leaves it NULL in the earlier rows.
    """
    old, new = earlier.layout, event.layout
    columns = table.columns if table else ()
    filled = {c.name for c in columns if c.not_null or c.has_default or c.plain_type != c.type_name}
    changes = new.changes if new.number != old.number else ()
    return (
        earlier.state == TableState.NOT_CAPTURED
        or any(change.kind != "add" or change.column in filled for change in changes)
        or (earlier.partition_of, old.partition_bound) != (event.partition_of, new.partition_bound)
        or (old.inherits, old.generated) != (new.inherits, new.generated)
        or _has_more_keys(old, _keys(new), table)
    )


def _is_stricter(earlier: Structure, subject: SchemaObject) -> bool:
    """Tell whether an object is new or changed since `earlier`, in a way that can refuse older rows."""
    old = earlier.objects.get(subject.id)
    if subject.kind in TYPES and old:
        has_members = set(old.members) <= set(subject.members) and subject.kind is Kind.ENUM
        same = (old.qualified_name, old.options) == (subject.qualified_name, subject.options)
        return not (same and (has_members or old.members == subject.members))
    if subject.kind in _REFUSE_ROWS or is_unique(subject):
        return subject.parent in earlier.objects and not (old and old.definition == subject.definition)
    return False


def _tables_under(structure: Structure, subject: SchemaObject) -> set[Name]:
    """Return the tables whose rows a constraint or a type applies to."""
    if subject.table:
        return {subject.table}
    users = structure.dependents([subject.parent or subject.id])
    return {user.table for user in users if user.kind is Kind.COLUMN and user.table}
