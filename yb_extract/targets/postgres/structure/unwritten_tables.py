"""Plans the renames of a twin's tables that only a structure has shown, such as unlogged ones.

No copy follows such a table's name. Copies and parents find their tables by name, so it must be renamed
before they look: otherwise it is made a second time, or is in the way of the table that has taken its name.
"""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from yb_extract.model.structure import Structure
from yb_extract.targets.postgres.structure.links import Links
from yb_extract.targets.postgres.structure.removals import rename_step
from yb_extract.targets.postgres.structure.steps import Step
from yb_extract.targets.postgres.structure.wanted import WantedStructure
from yb_extract.targets.postgres.table_state import TableCopy


def due_renames(
    links: Links,
    wanted: WantedStructure,
    actual: Structure,
    copies: Collection[TableCopy],
    parent_oids: Collection[int],
) -> Iterator[Step]:
    """Yield the renames of the linked tables that no copy or parent has, if their new names are free."""
    claimed = {*parent_oids, *(copy.table_oid for copy in copies)}
    awaited = {(copy.target, copy.provenance.relation_id) for copy in copies}
    for name, subject in wanted.structure.tables.items():
        link = links.get(subject.id)
        if not (link and link.target and link.generation == wanted.structure.generation):
            continue
        found = actual.objects.get(link.target.id)
        if not found or name in actual.tables or subject.id not in wanted.created:
            continue
        if found.relation_id not in claimed and (found.table, subject.relation_id) not in awaited:
            yield rename_step(actual, subject.id, found, replace(found, schema=name[0], name=name[1]))
