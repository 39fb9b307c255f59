"""Works out what a target should have, from the source's structure and a Replicat's file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from yb_extract.config.settings.replicat import ReplicatSettings
from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.names import Name
from yb_extract.model.structure import CONSTRAINTS, RELATIONS, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import moved
from yb_extract.targets.postgres.structure.value_changes import called_routines

TABLE_FRAME = frozenset({Kind.TABLE, Kind.COLUMN, Kind.GENERATED, Kind.ATTACHMENT})
"""The kinds that the trail's layouts keep in step, for a table whose rows are streamed."""
ROW_RULES = CONSTRAINTS | {Kind.NOT_NULL, Kind.DEFAULT, Kind.IDENTITY, Kind.DOMAIN_CHECK}
"""The kinds whose drops and changes are followed without a DDL statement. So are a unique index's."""
_USERS_OF_COLUMNS = frozenset(
    {Kind.INDEX, Kind.VIEW, Kind.MATERIALIZED_VIEW, Kind.TRIGGER, Kind.RULE, Kind.STATISTICS, Kind.POLICY}
)


def is_unique(subject: SchemaObject) -> bool:
    return subject.kind in (Kind.PRIMARY_KEY, Kind.UNIQUE) or "unique" in subject.options


def is_row_rule(subject: SchemaObject) -> bool:
    return subject.kind in ROW_RULES or is_unique(subject)


@dataclass(frozen=True)
class WantedStructure:
    """The source's structure as one Replicat's target should have it. The ids are the source's."""

    source: Structure
    structure: Structure
    """The objects that need no unmapped table, under the target's names.

    Tables, views and sequences are named by the MAPs. Types and routines keep their names, because the bodies
    of functions use them.
    """
    created: frozenset[str]
    """The ids of the objects that the DDL statement asks for."""
    watched: frozenset[str]
    """Those, and the ids of the objects that are followed to some extent if the target has them."""
    excluded_kinds: frozenset[Kind]
    """The kinds that an EXCLUDE names. Such an object is created only if rows need it."""

    def lineage(self, table: Name) -> set[Name]:
        """Return a table's name, and the names of all the tables above it."""
        return {table}.union(*map(self.lineage, self._parents.get(table, ())))

    @cached_property
    def _parents(self) -> dict[Name | None, list[Name]]:
        parents = defaultdict(list)
        for link in self.structure:
            if link.kind is Kind.ATTACHMENT and link.references:
                parents[link.table].append(link.references)
        return dict(parents)


def target_names(source: Structure, routes: TableMap) -> dict[Name, Name]:
    """Return the target's name for each table, view and sequence that the MAPs give another one."""
    names = (o.qualified_name for o in source if o.kind in RELATIONS or o.kind is Kind.SEQUENCE)
    return {name: route.target for name in names if (route := routes.route(name)) and route.target != name}


def wanted_structure(
    source: Structure, routes: TableMap, settings: ReplicatSettings, *, shares_database: bool = False
) -> WantedStructure:
    """Return what the target should have.

    If it `shares_database` with the source, an object that keeps its name is the source's own, and is left
    alone.
    """
    names, mapped, barred = target_names(source, routes), set(), set()
    for subject in (o for o in source if not o.parent):
        name = (subject.name, "") if subject.kind is Kind.SCHEMA else subject.qualified_name
        if routes.route(name):
            mapped.add(subject.id)
        elif subject.kind is Kind.TABLE or (subject.kind in RELATIONS and routes.mentions(name)):
            barred.add(subject.id)
    barred |= {user.id for user in source.dependents(barred)}
    kept = replace(source, objects={o.id: o for o in source if o.id not in barred})
    structure = moved(kept, names, {})

    # An owned sequence comes with its column, and a schema that the MAPs empty does not come at all.
    owned = {o.parent for o in source if o.kind is Kind.OWNED_BY}
    vacated = {old[0] for old, new in names.items() if old[0] != new[0]}
    scopes = {kind: settings.follows(kind) for kind in Kind}
    excluded = frozenset(kind for clause in settings.ddl if not clause.includes for kind in clause.kinds)
    tables = [*structure.tables.values()]
    chosen = [
        o
        for o in structure
        if o.kind is Kind.OWNED_BY or not (o.parent or o.id in owned)
        if scopes[o.kind] == "ALL" or (scopes[o.kind] and (o.id in mapped or o.parent))
        if not (o.kind is Kind.SCHEMA and o.name in vacated)
    ]
    asked = _closure(structure, [*tables, *chosen], {kind for kind in Kind if scopes[kind]}, excluded)
    created = {id for id in asked if scopes[structure.objects[id].kind]}
    for_rows = _closure(
        structure,
        [*tables, *_derived_needs(source, structure, routes), *all_generating_routines(structure)],
        ROW_RULES | {Kind.INDEX},
        frozenset(),
    )
    watched = created | {id for id in for_rows | asked if structure.objects[id].kind not in TABLE_FRAME}
    watched |= {o.id for o in structure if o.kind in _USERS_OF_COLUMNS}
    if shares_database:
        watched = {id for id in watched if not _is_the_sources(source, structure, id)}
    return WantedStructure(source, structure, frozenset(created & watched), frozenset(watched), excluded)


def all_generating_routines(structure: Structure) -> list[SchemaObject]:
    return called_routines(structure, (rule for rule in structure if rule.kind is Kind.GENERATED))


def _derived_needs(source: Structure, structure: Structure, routes: TableMap) -> Iterator[SchemaObject]:
    """Yield the types of the tables that have derived copies. Those get nothing else of the structure."""
    for name, table in source.tables.items() if routes.has_derived else ():
        if any(route.is_derived for route in routes.copies(name).values()):
            needs = (id for column in source.parts(table, Kind.COLUMN) for id in column.needs)
            yield from (one for id in needs if (one := structure.objects.get(id)) and not one.table)


def _closure(
    structure: Structure, roots: Iterable[SchemaObject], parts: Iterable[Kind], excluded: frozenset[Kind]
) -> set[str]:
    """Return the ids of the roots, of their parts of these kinds, and of all that any of them needs."""
    found: set[str] = set()
    pending, kinds = list(roots), TABLE_FRAME.union(parts)
    while pending:
        subject = pending.pop()
        if subject.id not in found and subject.kind not in excluded:
            found.add(subject.id)
            pending += (structure.objects[id] for id in subject.needs)
            pending += structure.parts(subject, *kinds)
    return found


def _is_the_sources(source: Structure, structure: Structure, id: str) -> bool:
    subject = structure.objects[id]
    return id in source.objects and source.key(source.objects[id]) == structure.key(subject)
