"""Plans the changes to an enum's labels and to a composite type's attributes.

A new label can come early. A rename or a changed attribute would break the rows before it, so it waits until
the Replicat has reached its structure.
"""

from msgspec.structs import replace

from yb_extract.model.structure import Kind, Member, SchemaObject, Structure
from yb_extract.model.structure_text import is_same_sql
from yb_extract.postgres import sql

_TEMPORARY = "yb_extract_"


def as_due(newest: SchemaObject, reached: Structure, generation: int) -> SchemaObject:
    """Return a type with only those changes to its members that the target may have by now."""
    if reached.generation == generation:
        earlier = reached.objects.get(newest.id)
    elif earlier := reached.by_key.get(reached.key(newest)):
        earlier = with_former_members(newest, earlier)
    if earlier is None or earlier.kind is not newest.kind or not newest.members:
        return newest
    if newest.kind is Kind.COMPOSITE:
        is_same = [m.id for m in earlier.members] == [m.id for m in newest.members]
        return newest if is_same else replace(newest, members=earlier.members)
    known, taken = {m.id: m for m in earlier.members}, {m.name for m in earlier.members}
    members = (known.get(m.id, m) for m in newest.members if m.id in known or m.name not in taken)
    return replace(newest, members=tuple(members))


def with_former_members(new: SchemaObject, old: SchemaObject) -> SchemaObject:
    """Return a type with the members that it had before `recover`, under the ids that they have now.

    The ids still hold unless a restore has changed them. Then members are matched by name, and an attribute
    whose name is gone by its place and its type. A member with no match gets a negative id.
    """
    if new.kind not in (Kind.ENUM, Kind.COMPOSITE):
        return new
    ids, old_ids = {m.name: m.id for m in new.members}, [m.id for m in old.members]
    kept = [id for id in ids.values() if id in old_ids]
    if old.id == new.id and kept == [m.id for m in old.members if m.id in kept or m.name in ids]:
        return replace(new, members=old.members)
    names = {member.name for member in old.members}
    for was, now in zip(old.members, new.members, strict=False) if new.kind is Kind.COMPOSITE else ():
        if now.name not in names and now.definition == was.definition:
            ids.setdefault(was.name, now.id)
    members = (replace(m, id=ids.get(m.name, -place)) for place, m in enumerate(old.members, 1))
    return replace(new, members=tuple(members))


def with_names_of(subject: SchemaObject, other: SchemaObject) -> SchemaObject:
    """Return a type whose members have the names that they have in another form of it."""
    names = {member.id: member.name for member in other.members}
    return replace(subject, members=tuple(replace(m, name=names.get(m.id, m.name)) for m in subject.members))


def member_renames(old: SchemaObject, new: SchemaObject, found: SchemaObject) -> list[tuple[str, str]]:
    """Return the renames, in order, that the target's type still needs. `old` and `new` are the source's.

    Members never change places, so if the target has just the old ones, they are matched by place. That holds
    also halfway through a swap of two names.
    """
    names, present = {member.id: member.name for member in new.members}, [m.name for m in found.members]
    pairs = [(member, names.get(member.id, member.name)) for member in old.members]
    is_aligned = len(present) == len(pairs) and all(
        name in (member.name, wanted, _temporary(member))
        for name, (member, wanted) in zip(present, pairs, strict=True)
    )
    if not is_aligned:
        return [(m.name, wanted) for m, wanted in pairs if m.name in present and wanted not in present]
    pending = [(name, m, wanted) for name, (m, wanted) in zip(present, pairs, strict=True) if name != wanted]
    staying = set(present).difference(name for name, _, _ in pending)
    if found.kind is Kind.ENUM and any(wanted in staying for _, _, wanted in pending):
        return []  # a crash has left the target one structure ahead, in which a new label has that name
    aside = {name: _temporary(m) for name, m, _ in pending if name in (wanted for _, _, wanted in pending)}
    return [*aside.items(), *((aside.get(name, name), wanted) for name, _, wanted in pending)]


def dropped_attributes(found: SchemaObject, wanted: SchemaObject) -> dict[str, int]:
    """Return the attributes that the target's type loses when it becomes `wanted`, with their numbers."""
    kept = {member.name for member in wanted.members}
    return {member.name: member.id for member in found.members if member.name not in kept}


def retyped_attributes(found: SchemaObject, wanted: SchemaObject) -> dict[str, tuple[str, str]]:
    """Return the attributes that get another type or collation, with the old definition and the new one."""
    new = {member.name: member.definition for member in wanted.members}
    changed = (m for m in found.members if not is_same_sql(m.definition, new.get(m.name, m.definition)))
    return {member.name: (member.definition, new[member.name]) for member in changed}


def own_attributes(source: SchemaObject, found: SchemaObject) -> set[str]:
    """Return the attributes that only the target's type has. One in a missing one's place was renamed."""
    theirs, present = ([member.name for member in one.members] for one in (source, found))
    renamed = (now for was, now in zip(theirs, present, strict=False) if was not in present)
    return set(present).difference(theirs, renamed)


def _temporary(member: Member) -> str:
    return f"{_TEMPORARY}{member.id}"


def rename_member(found: SchemaObject, old: str, new: str) -> str:
    it = f"ALTER TYPE {sql.name(*found.qualified_name)} RENAME"
    if found.kind is Kind.ENUM:
        return f"{it} VALUE {sql.literal(old)} TO {sql.literal(new)}"
    return f"{it} ATTRIBUTE {sql.name(old)} TO {sql.name(new)} CASCADE"


def add_labels(old: SchemaObject, new: SchemaObject, found: SchemaObject) -> list[str]:
    """Return the statements that add the missing labels at their places. The DBA's labels stay.

    If the target has just as many labels as `old`, one that it lacks was renamed there ahead of the trail.
    """
    present, renamed = {m.name for m in found.members}, {}
    if len(found.members) == len(old.members) and not present <= {m.name for m in new.members}:
        renamed = {ours.id: theirs.name for ours, theirs in zip(old.members, found.members, strict=True)}
    labels = [renamed.get(m.id, m.name) for m in new.members]
    first = next((label for label in labels if label in present), None)
    statements = []
    for index, label in enumerate(labels):
        if label not in present:
            place = f" BEFORE {sql.literal(first)}" if first is not None else ""
            place = f" AFTER {sql.literal(labels[index - 1])}" if index else place
            it = sql.name(*found.qualified_name)
            statements.append(f"ALTER TYPE {it} ADD VALUE IF NOT EXISTS {sql.literal(label)}{place}")
    return statements
