"""Keeps a twin's tables in step while only a structure has shown them, as it does unlogged ones.

No layout follows such a table. Copies and parents find their tables and columns by name, so it must be in
step before they look: otherwise it is made a second time, is in the way of the table that has taken its
name, or does not fit its first load.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.targets.postgres.structure.links import Link, Links
from yb_extract.targets.postgres.structure.removals import rename_step
from yb_extract.targets.postgres.structure.steps import Step
from yb_extract.targets.postgres.structure.wanted import WantedStructure
from yb_extract.targets.postgres.table_state import TableCopy


@dataclass(frozen=True)
class UnwrittenTables:
    """The linked tables that no copy or parent has, in one reading of the target."""

    links: Links
    wanted: WantedStructure
    actual: Structure
    copies: Collection[TableCopy]
    parent_oids: Collection[int]

    def _tables(self) -> Iterator[tuple[Link, SchemaObject, SchemaObject]]:
        """Yield each one's link, the source's table and the target's."""
        structure, claimed = self.wanted.structure, {*self.parent_oids, *(c.table_oid for c in self.copies)}
        for subject in structure.tables.values():
            link = self.links.get(subject.id) if subject.id in self.wanted.created else None
            if link and link.target and link.generation == structure.generation:
                found = self.actual.objects.get(link.target.id)
                if found and found.relation_id not in claimed:
                    yield link, subject, found

    def renames(self) -> Iterator[Step]:
        """Yield the renames to free names. A table stays while its own copy is about to look for it."""
        awaited = {(copy.target, copy.provenance.relation_id) for copy in self.copies}
        for _, subject, found in self._tables():
            if subject.table not in self.actual.tables and (found.table, subject.relation_id) not in awaited:
                renamed = replace(found, schema=subject.schema, name=subject.name)
                yield rename_step(self.actual, subject.id, found, renamed)

    def alterable(self) -> set[Name]:
        """Return those that we have made and that have their names, unless they share columns in a tree."""
        links = (o for o in (*self.wanted.structure, *self.actual) if o.kind is Kind.ATTACHMENT)
        related = {name for link in links for name in (link.table, link.references)}
        return {
            found.qualified_name
            for link, subject, found in self._tables()
            if link.is_made and found.table == subject.table and found.table not in related
        }
