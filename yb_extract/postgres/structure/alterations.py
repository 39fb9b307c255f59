"""Builds the statements that rename an object, or change it in place.

In each function `old` is the object as the database has it, and `new` belongs to `structure`.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from yb_extract.model.structure import CONSTRAINTS, Kind, Member, SchemaObject, Structure
from yb_extract.model.structure_text import as_written, differs, is_same_sql
from yb_extract.postgres import sql
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.structure.clauses import (
    SETTABLE_OPTIONS,
    address,
    alter_column,
    alter_table,
    column_type,
    option_changes,
    sequence_options,
)
from yb_extract.postgres.structure.portability import adapted
from yb_extract.postgres.structure.statements import create, drop

_DEFERRAL = re.compile(r"( DEFERRABLE( INITIALLY DEFERRED)?)?\Z")


def rename(structure: Structure, old: SchemaObject, new: SchemaObject) -> list[str]:
    """Return the statements that give an object its new name and schema.

    Its table, and the types of its arguments, must have their new names already. So rename schemas first,
    and read the database again: an object whose schema was renamed needs no statement.
    """
    kind, name, statements = new.kind, sql.name(new.name), []
    if kind in (Kind.OTHER, Kind.GRANT, Kind.DEFAULT_PRIVILEGES):
        return []
    if old.schema != new.schema and (not new.parent or kind is Kind.STATISTICS):
        before = replace(new, schema=old.schema, name=old.name)
        statements.append(f"ALTER {address(structure, before)} SET SCHEMA {sql.name(new.schema)}")
    if old.name == new.name or not (old.name and new.name):
        return statements
    if kind in CONSTRAINTS or kind in (Kind.DOMAIN_CHECK, Kind.NOT_NULL, Kind.COLUMN):
        if old.is_inherited and kind in (Kind.COLUMN, Kind.CHECK, Kind.NOT_NULL):
            return []  # it is renamed with its parent's
        word = "COLUMN" if kind is Kind.COLUMN else "CONSTRAINT"
        whole = alter_table(new) if new.table else f"ALTER {address(structure, new, of_parent=True)}"
        return [f"{whole} RENAME {word} {sql.name(old.name)} TO {name}"]
    return [*statements, f"ALTER {address(structure, replace(new, name=old.name))} RENAME TO {name}"]


def rename_members(structure: Structure, old: SchemaObject, new: SchemaObject) -> list[str]:
    """Return the statements that rename an enum's labels, a type's attributes or a view's columns.

    Members are matched by id, so here both objects must come from one database. A name that another member
    still has is reached through a temporary one.
    """
    wanted = {member.id: member.name for member in new.members}
    names = {member.id: member.name for member in old.members}
    pending = [id for id, name in names.items() if wanted.get(id, name) != name]
    quote = sql.literal if new.kind is Kind.ENUM else sql.name
    word = {Kind.ENUM: "VALUE", Kind.COMPOSITE: "ATTRIBUTE"}.get(new.kind, "COLUMN")
    whole = alter_table(new) if new.table else f"ALTER {address(structure, new)}"
    clashing = [id for id in names if names[id] != wanted.get(id) and names[id] in map(wanted.get, pending)]
    statements = []
    for id, name in [*((id, f"yb_extract_{id}") for id in clashing), *((id, wanted[id]) for id in pending)]:
        statements.append(f"{whole} RENAME {word} {quote(names[id])} TO {quote(name)}")
        names[id] = name
    return statements


def alter(structure: Structure, old: SchemaObject, new: SchemaObject, dialect: Dialect) -> list[str] | None:
    """Return the statements that change an object in place, or None if it must be dropped and created.

    The object and its members must have their new names already. A column's values are cast to its new type.
    """
    old, new = adapted(old, dialect), adapted(new, dialect)
    if not differs(old, new):
        return []
    settings = {option: value for option, value in new.options.items() if option in SETTABLE_OPTIONS}
    others = {option: value for option, value in old.options.items() if option not in SETTABLE_OPTIONS}
    tuned = replace(old, options=others | settings, parameters=new.parameters)
    statements = _redefine(structure, tuned, new, dialect) if differs(tuned, new) else []
    return None if statements is None else [*statements, *option_changes(structure, old, new, dialect)]


def _redefine(
    structure: Structure, old: SchemaObject, new: SchemaObject, dialect: Dialect
) -> list[str] | None:
    it = address(structure, new)
    match new.kind:
        case Kind.ENUM:
            return _add_labels(it, old.members, new.members)
        case Kind.COMPOSITE:
            return _change_attributes(it, old.members, new.members)
        case Kind.FUNCTION | Kind.PROCEDURE:
            keeps_defaults = int(old.options.get("defaults", 0)) <= int(new.options.get("defaults", 0))
            is_compatible = keeps_defaults and is_same_sql(old.options["signature"], new.options["signature"])
            return create(structure, new, dialect) if is_compatible else None
        case Kind.VIEW:
            is_compatible = not differs(old, replace(old, members=new.members[: len(old.members)]))
            return create(structure, new, dialect) if is_compatible else None
        case Kind.SEQUENCE | Kind.IDENTITY:
            return list(_change_sequence(it, old, new))
        case Kind.COLUMN:
            change = f"TYPE {column_type(new)} USING {sql.name(new.name)}::{new.definition}"
            if structure.parts(new, Kind.GENERATED):
                change = f"TYPE {column_type(new)}"
            return [] if new.is_inherited else [f"{alter_column(new)} {change}"]
        case Kind.GENERATED if dialect.major >= 17 and old.options == new.options:
            return [f"{alter_column(new)} SET EXPRESSION AS ({as_written(new.definition)})"]
        case Kind.DEFAULT | Kind.OWNED_BY | Kind.COMMENT | Kind.OWNER | Kind.RULE:
            return create(structure, new, dialect)
        case Kind.GRANT | Kind.DEFAULT_PRIVILEGES:
            return [
                *drop(structure, replace(new, options=old.options), dialect),
                *create(structure, new, dialect),
            ]
        case Kind.FOREIGN_KEY if dialect.has_hash_keys and not is_same_sql(old.definition, new.definition):
            return None  # YugabyteDB has no ALTER CONSTRAINT
        case Kind.CHECK | Kind.FOREIGN_KEY | Kind.DOMAIN_CHECK | Kind.NOT_NULL:
            return _change_constraint(structure, old, new)
    return None


def _add_labels(it: str, old: tuple[Member, ...], new: tuple[Member, ...]) -> list[str] | None:
    """Add each new label at its place. No server can remove a label, or move one."""
    present, labels = [member.name for member in old], [member.name for member in new]
    if [label for label in labels if label in present] != present:
        return None
    statements = []
    for index, label in enumerate(labels):
        if label not in present:
            place = f" BEFORE {sql.literal(present[0])}" if present else ""
            place = f" AFTER {sql.literal(labels[index - 1])}" if index else place
            statements.append(f"ALTER {it} ADD VALUE IF NOT EXISTS {sql.literal(label)}{place}")
    return statements


def _change_attributes(it: str, old: tuple[Member, ...], new: tuple[Member, ...]) -> list[str] | None:
    """Drop, retype and add attributes. Values go by position, and a new attribute can only come last."""
    before, after = ({member.name: member.definition for member in members} for members in (old, new))
    kept = [name for name in before if name in after]
    if kept != list(after)[: len(kept)]:
        return None
    changes = [f"DROP ATTRIBUTE {sql.name(name)}" for name in before if name not in after]
    for name, definition in after.items():
        if name not in before:
            changes.append(f"ADD ATTRIBUTE {sql.name(name)} {definition}")
        elif not is_same_sql(before[name], definition):
            changes.append(f"ALTER ATTRIBUTE {sql.name(name)} TYPE {definition}")
    return [f"ALTER {it} {change} CASCADE" for change in changes]  # CASCADE alters its typed tables too


def _change_sequence(it: str, old: SchemaObject, new: SchemaObject) -> Iterator[str]:
    if old.definition != new.definition:
        yield f"{alter_column(new)} SET GENERATED {new.definition}"
    if old.options != new.options:
        yield f"ALTER {it} AS {new.options['type']} {sequence_options(new)}"


def _change_constraint(structure: Structure, old: SchemaObject, new: SchemaObject) -> list[str] | None:
    """Validate a constraint, or change when a foreign key is checked."""
    texts = [_DEFERRAL.sub("", constraint.definition) for constraint in (old, new)]
    if not is_same_sql(*texts) or (old.is_valid and not new.is_valid):
        return None
    if new.is_inherited and new.kind is not Kind.CHECK:  # a child's check can be valid before its parent's
        return []
    whole = alter_table(new) if new.table else f"ALTER {address(structure, new, of_parent=True)}"
    name, statements = sql.name(new.name), []
    if (deferral := new.definition.removeprefix(texts[1])) != old.definition.removeprefix(texts[0]):
        statements.append(f"{whole} ALTER CONSTRAINT {name}{deferral or ' NOT DEFERRABLE'}")
    if new.is_valid and not old.is_valid:
        statements.append(f"{whole} VALIDATE CONSTRAINT {name}")
    return statements
