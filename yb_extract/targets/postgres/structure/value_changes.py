"""Finds the changes of the source's structure that may have left a copy with values which no load corrects.

A structure comes later than the rows that were written under it, and the stream does not show which.
"""

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256

from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import with_callees

_PLANNER_OPTIONS = re.compile(r"\s+(PARALLEL \w+|LEAKPROOF|COST [\d.]+)\b")


def called_routines(structure: Structure, rules: Iterable[SchemaObject]) -> list[SchemaObject]:
    """Return the routines that these generation expressions may call, also from the body of another."""
    needs = (structure.objects[id] for rule in rules for id in rule.needs)
    return with_callees(structure, structure.with_needs(o for o in needs if not o.table))


def generating_routines(structure: Structure, table: Name) -> dict[str, tuple[str, str]]:
    """Return the description and a hash of each routine that the table's generated columns may call.

    Each is there under its id and under its name, so that it is found again after a rename or a `recover`.
    """
    columns = structure.parts(structure.tables[table], Kind.COLUMN)
    rules = (rule for column in columns for rule in structure.parts(column, Kind.GENERATED))
    found, routines = {}, called_routines(structure, rules)
    for routine in routines:
        namesakes = sorted(other.arguments for other in routines if other.name == routine.name)
        body = _PLANNER_OPTIONS.sub("", routine.definition.partition("(")[2])
        shown, digest = structure.describe(routine), sha256(f"{namesakes} {body}".encode()).hexdigest()[:16]
        found[shown] = found[f"{structure.generation} {routine.id}"] = shown, digest
    return found


def relabelled_tables(was: Structure, now: Structure) -> Iterator[tuple[Name, str]]:
    """Yield each table with an enum in which one label has taken another's name, and a text that says so."""
    for old in was if was.generation == now.generation else ():
        if old.kind is Kind.ENUM and (new := now.objects.get(old.id)):
            ids = {member.name: member.id for member in old.members}
            if any(ids.get(member.name, member.id) != member.id for member in new.members):
                why = f"a label of {display_name(*new.qualified_name)} took another's name"
                yield from (
                    (o.table, why) for o in now.dependents([new.id]) if o.kind is Kind.COLUMN and o.table
                )
