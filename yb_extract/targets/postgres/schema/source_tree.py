"""Says where the source has a table in its tree of partitions or inheritance. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import is_same_sql

Links = dict[str, str]
"""The ids of a table's parents, each with the table's bound, which is empty for inheritance."""


@dataclass(frozen=True)
class SourceTree:
    """The structure at the Replicat's position, and the later ones that it has read ahead to."""

    reached: Structure
    later: tuple[Structure, ...] = ()
    recent: Structure | None = None
    """One of them that shows a column's latest DDL. Its links count even if it is not current."""

    def links(self, name: Name) -> list[Links]:
        """Return the table's links in each current structure, from the first that has a table of its name."""
        for index, structure in enumerate(structures := self._current()):
            if table := structure.tables.get(name):
                return [_links(one, table.id) for one in structures[index:]]
        return []

    def links_of_parent(self, id: str) -> list[Links]:
        return [_links(structure, id) for structure in self._current()] if id in self.reached.objects else []

    def column_names(self, id: str) -> list[str]:
        return [column.name for column in self.reached.parts(self.reached.objects[id], Kind.COLUMN)]

    def _current(self) -> list[Structure]:
        structures = (s for s in (self.reached, *self.later) if s.is_current or s is self.recent)
        return [s for s in structures if s.generation == self.reached.generation]

    def lost_parents(self, name: Name) -> Iterator[Name]:
        """Yield the parents that the table has now, and lacks in a later structure."""
        now, *later = self.links(name) or [{}]
        for id in now.keys() & self.reached.objects.keys():
            if any(id not in links for links in later):
                yield self.reached.objects[id].qualified_name


def _links(structure: Structure, id: str) -> Links:
    parts = structure.parts(structure.objects[id], Kind.ATTACHMENT) if id in structure.objects else []
    parents = ((structure.tables.get(part.references or ("", "")), part) for part in parts)
    return {parent.id: part.definition for parent, part in parents if parent}


def is_same_bound(one: str, other: str) -> bool:
    """Tell whether two bounds are the same. A number is quoted or not, by its type and the release."""
    return one == other or is_same_sql(one.replace("'", ""), other.replace("'", ""))


def has_columns_of(structure: Structure, table: SchemaObject | None, layout: Layout) -> bool:
    """Tell whether a structure's table has just the layout's columns and key, and so is no older."""
    if not table:
        return False
    found = {(c.columns[0], c.name, c.definition) for c in structure.parts(table, Kind.COLUMN)}
    sent = {column for column in found if column[1] not in layout.generated}
    keys = [key.column_names for key in structure.parts(table, Kind.PRIMARY_KEY)] or [()]
    has_key = layout.key in keys or layout.replica_identity == "i"
    return has_key and sent == {(c.attnum, c.name, c.type_name) for c in layout.columns}
