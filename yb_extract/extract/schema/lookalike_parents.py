"""Guesses from its columns which parents a table has joined and left again between two catalog readings."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from yb_extract.extract.schema.lookalike_tables import Shape, has_data, shape
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.records import UnannouncedNames
from yb_extract.postgres.catalog.tables import CatalogListing, CatalogTable, ListedTable
from yb_extract.trail.state import Table, TrackedTable


class LookalikeParents:
    """The tables with something left out, by their columns, as any may take a partition or a child.

    A partition has the very columns of its parent, and an inheritance child has all of them.
    """

    def __init__(self) -> None:
        self._partitioned = defaultdict[Shape, set[Name]](set)
        self._plain = defaultdict[int, set[tuple[Shape, Name]]](set)

    def note(self, table: TrackedTable | ListedTable, names: Collection[Name]) -> None:
        """Note a table under those of its names that something is left out of."""
        if names and table.is_partitioned:
            self._partitioned[shape(table.columns)].update(names)
        elif names and has_data(columns := shape(table.columns)):
            self._plain[table.relation_id].update((columns, name) for name in names)

    def of_existing(self, known: Table, entry: CatalogTable, listing: CatalogListing) -> UnannouncedNames:
        """Return the parents that a table may have joined and left since its last reading.

        Each of those steps writes the catalog rows of all the columns that it has in common with the parent.
        An ordinary ALTER may write some too, so an inheritance parent must also show that it has had a child.
        """
        writers = set(known.fingerprint.column_writers)
        if not writers or entry.lineage[1:] != known.partition_of:
            return UnannouncedNames()
        now = shape([*(column.name for column in entry.columns), *entry.generated])
        is_all_written = writers.isdisjoint(entry.fingerprint.column_writers)
        parents = self._partitioned_like([_columns(known), now] if is_all_written else [])
        written = rewritten_columns(known, entry)
        has_other_parents = entry.fingerprint.inherited_ids != known.fingerprint.inherited_ids
        if not written or known.partition_of or has_other_parents:
            return UnannouncedNames(parents=parents)
        ids = listing.possible_parent_ids - {known.relation_id}
        return UnannouncedNames((), parents, self._plain_within([written | shape(entry.generated)], ids))

    def of_dropped(self, known: Table, streamed: Layout, listing: CatalogListing) -> UnannouncedNames:
        """Return the parents that a table may have joined before it was dropped.

        A partition is taken to have stayed one, since dropping those is routine.
        """
        if known.partition_of:
            return UnannouncedNames()
        shapes = [_columns(known), shape([*streamed.column_names, *known.layout.generated])]
        ancestors = self._plain_within(shapes, listing.former_parent_ids)
        return UnannouncedNames((), self._partitioned_like(shapes), ancestors)

    def _partitioned_like(self, shapes: list[Shape]) -> tuple[Name, ...]:
        return tuple(sorted({name for columns in shapes for name in self._partitioned.get(columns, ())}))

    def _plain_within(self, shapes: list[Shape], ids: Iterable[int]) -> tuple[Name, ...]:
        forms = (form for id in ids for form in self._plain.get(id, ()))
        return tuple(sorted({name for columns, name in forms if any(map(columns.issubset, shapes))}))


def rewritten_columns(known: Table, entry: CatalogTable) -> Shape:
    """Return the columns that a table had at its last reading, and whose catalog rows were written since."""
    old = {"", *known.fingerprint.column_writers}
    return _columns(known) & shape(column.name for column in entry.columns if column.writer not in old)


def _columns(known: Table) -> Shape:
    return shape([*(known.source or known.layout).column_names, *known.layout.generated])
