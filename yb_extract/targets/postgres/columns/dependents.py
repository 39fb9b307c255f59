"""Finds the objects of a target that are in the way of DDL on a column or a key. It does no I/O."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from yb_extract.model.structure import CONSTRAINTS, INDEXED, ROUTINES, Kind, SchemaObject, Structure
from yb_extract.targets.postgres.columns.state import SetAside
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable

VIEWS = frozenset({Kind.VIEW, Kind.MATERIALIZED_VIEW})
BLOCKING = VIEWS | ROUTINES | {Kind.RULE, Kind.TRIGGER, Kind.POLICY, Kind.GENERATED}
"""The kinds under which the server neither changes a column's type nor drops it."""
CONVERTED = (CONSTRAINTS - {Kind.PRIMARY_KEY}) | {Kind.DEFAULT, Kind.INDEX, Kind.STATISTICS}
"""The kinds that the server converts to a column's new type by itself, if it can."""
_REMOVABLE = BLOCKING | CONVERTED | {Kind.PRIMARY_KEY, Kind.IDENTITY}


def family_columns(structure: Structure, table: TargetTable, column: TargetColumn) -> list[SchemaObject]:
    """Return the column in each table that an ALTER of it reaches."""
    top = structure.tables.get(column.defined_in or (table.root if column.is_inherited else table.name))
    family = [top] if top else []
    for member in family:
        links = (o for o in structure.dependents([member.id]) if o.kind is Kind.ATTACHMENT)
        family += (structure.objects[o.parent] for o in links if o.references == member.qualified_name)
    return [c for member in family for c in structure.parts(member, Kind.COLUMN) if c.name == column.name]


def family_keys(structure: Structure, table: Collection[str], constraint: str) -> list[SchemaObject]:
    """Return a table's key of this name, and the keys that its partitions have from it."""
    keys = [o for o in structure if o.kind in INDEXED and o.table == table and o.name == constraint]
    for key in keys:
        keys += (o for o in structure if o.origin == key.id)
    return keys


def users(structure: Structure, used: Iterable[SchemaObject], kinds: Collection[Kind]) -> list[SchemaObject]:
    """Return the objects of these kinds that directly need one of `used`, except a column's expression."""
    ids = {subject.id for subject in used}
    found = (o for o in structure.dependents(ids) if o.kind in kinds and not ids.isdisjoint(o.needs))
    return [o for o in found if not (o.kind is Kind.GENERATED and o.parent in ids)]


def is_restrictive(subject: SchemaObject) -> bool:
    return subject.kind is Kind.POLICY and subject.definition.startswith("AS RESTRICTIVE")


def is_permissive(subject: SchemaObject) -> bool:
    return subject.kind is Kind.POLICY and not is_restrictive(subject)


def to_set_aside(structure: Structure, roots: Iterable[SchemaObject]) -> list[SetAside]:
    """Return these objects and all that needs them, in the order in which they can be created.

    A generated expression stands for its column. A restrictive policy takes its table's permissive ones
    along. They are dropped before it and created after it, so that nobody can read more in between.
    """
    found: dict[str, SchemaObject] = {}
    pending = list(roots)
    while pending:
        batch = [o for o in [*pending, *structure.dependents(o.id for o in pending)] if o.id not in found]
        found |= {subject.id: subject for subject in batch}
        pending = [structure.objects[o.parent] for o in batch if o.kind is Kind.GENERATED]
        for policy in filter(is_restrictive, batch):
            pending += filter(is_permissive, structure.parts(structure.objects[policy.parent]))
    wholes = [
        subject
        for subject in structure.ordered(found.values())
        if subject.parent not in found
        if subject.kind in _REMOVABLE or structure.parts(subject, Kind.GENERATED)
        if subject.kind in INDEXED or not subject.is_inherited  # the others come back with their parent's
    ]
    return [_with_parts(structure, subject) for subject in sorted(wholes, key=is_permissive)]


def parts_of(structure: Structure, whole: SchemaObject) -> list[SchemaObject]:
    """Return an object with its parts, and their parts."""
    found = [whole]
    for subject in found:
        found += structure.parts(subject)
    return found


def _with_parts(structure: Structure, whole: SchemaObject) -> SetAside:
    parts = parts_of(structure, whole)
    kept = {o.id: o for o in [*parts, *(o for o in structure.with_needs(parts) if o.kind is Kind.TABLE)]}
    above = whole
    while above.parent:
        above = structure.objects[above.parent]
        kept[above.id] = above
    objects = {id: replace(o, needs=tuple(n for n in o.needs if n in kept)) for id, o in kept.items()}
    return SetAside(whole.id, objects)
