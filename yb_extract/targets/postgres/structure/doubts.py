"""Finds the changes of the source's structure that may have left a copy with values which no load corrects.

A structure comes later than the rows that were written under it, and the stream does not show which.
"""

from collections.abc import Iterator

from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import ROUTINES, Kind, SchemaObject, Structure


def recomputed_tables(was: Structure, now: Structure) -> Iterator[tuple[Name, str]]:
    """Yield each table with a generated column whose function was replaced, and a text that says so."""
    for old, new in _changed(was, now):
        if old.kind in ROUTINES and _body(old) != _body(new):
            for user in now.dependents([new.id]):
                if user.kind is Kind.GENERATED and user.table and was.successor(now, user):
                    yield user.table, f"{now.describe(new)}, which generates a column, was replaced"


def relabelled_tables(was: Structure, now: Structure) -> Iterator[tuple[Name, str]]:
    """Yield each table with an enum in which one label has taken another's name, and a text that says so."""
    for old, new in _changed(was, now):
        ids = {member.name: member.id for member in old.members}
        is_comparable = old.kind is Kind.ENUM and was.generation == now.generation
        if is_comparable and any(ids.get(member.name, member.id) != member.id for member in new.members):
            for user in now.dependents([new.id]):
                if user.kind is Kind.COLUMN and user.table:
                    yield user.table, f"a label of {display_name(*new.qualified_name)} took another's name"


def _changed(was: Structure, now: Structure) -> Iterator[tuple[SchemaObject, SchemaObject]]:
    for old in was:
        if (old.kind in ROUTINES or old.kind is Kind.ENUM) and (new := now.successor(was, old)):
            yield old, new


def _body(routine: SchemaObject) -> str:
    """Return a routine's definition without the line that has its name."""
    return routine.definition.partition("\n")[2]
