"""Works out the names that a captured table may have come under without a word in the stream.

The server announces neither the rename of a schema or a parent, nor ATTACH PARTITION or INHERIT. By the time
that its rows are read, the table may have moved on again, or been dropped.
"""

from collections.abc import Collection, Iterable

from yb_extract.extract.schema.exclusions import Exclusions
from yb_extract.extract.schema.lookalike_parents import LookalikeParents
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name, PatternSet, TablePattern
from yb_extract.model.records import UnannouncedNames
from yb_extract.postgres.catalog.tables import CatalogListing, CatalogTable, ListedTable
from yb_extract.trail.state import Table, TrackedTable


class UnannouncedMoves:
    """Answers by the last catalog listing. `TableTracker` supplies that, and the tables' histories."""

    def __init__(self, exclusions: Exclusions, captured: Collection[TrackedTable]) -> None:
        self._exclusions, self._first_tables = exclusions, captured
        self._listing = CatalogListing()
        self._parents = LookalikeParents()
        self.withheld_by_readers = PatternSet(())
        self.schemas: Collection[tuple[int, str]] = ()
        """The past and present names of each schema."""

    @property
    def is_guarding(self) -> bool:
        """Whether the Extract or a Replicat leaves anything out."""
        return self._exclusions.is_used or bool(self.withheld_by_readers.patterns)

    def guard_for_readers(self, patterns: Iterable[TablePattern]) -> None:
        """Take the patterns under which a Replicat keeps something back. Call it before the first listing."""
        self.withheld_by_readers = PatternSet(patterns)
        self._note_readers_parents(self._first_tables)

    def follow(self, listing: CatalogListing) -> None:
        self._listing = listing
        self._note_readers_parents(listing.tables.values())

    def _note_readers_parents(self, tables: Iterable[TrackedTable | ListedTable]) -> None:
        for table in tables if self.withheld_by_readers.patterns else ():
            self._parents.note(table, [table.name] * self.withheld_by_readers.matches(table.name))

    def note_history(self, table: TrackedTable) -> None:
        self._parents.note(table, list(filter(self._exclusions.is_restricted, table.was + table.child_of)))

    def names(self, known: Table, streamed: Layout, ahead: CatalogTable | None) -> UnannouncedNames:
        """Return the names that a table's next rows may have been written under."""
        names = self._by_oid(known, streamed.qualified_name, ahead)
        if ahead:
            return names | self.unseen_parents(known, ahead)
        if self._exclusions.selection.names(known.lineage):
            return names
        return names | self._parents.of_dropped(known, streamed, self._listing)

    def unseen_parents(self, known: Table, entry: CatalogTable) -> UnannouncedNames:
        return self._parents.of_existing(known, entry, self._listing)

    def _by_oid(self, known: Table, streamed: Name, ahead: CatalogTable | None) -> UnannouncedNames:
        """Return the new names of the schemas and parents that a table had at its last reading, or has."""
        listing, was, schema_id = self._listing, streamed[0], known.fingerprint.schema_id
        if schema_id and was == known.name[0]:
            later = [listing.schema_names.get(schema_id, was)]
        else:  # the stream has moved it, perhaps to a schema that no listing has had under that name
            later = [listing.schema_names.get(id, was) for id, name in self.schemas if name == was]
            if ahead and was in listing.schemas:
                later = [name for name in later if name == ahead.name[0]]
            elif ahead:
                later.append(ahead.name[0])
        parent_ids = filter(listing.tables.__contains__, known.fingerprint.parent_ids)
        parents = [
            *(ahead.lineage[1:] if ahead else ()),
            *(n for id in parent_ids for n in listing.lineage(id)),
        ]
        inherited_ids = (
            *known.fingerprint.inherited_ids,
            *(ahead.fingerprint.inherited_ids if ahead else ()),
        )
        ancestors = [listing.tables[id].name for id in listing.with_ancestors(inherited_ids)]
        return UnannouncedNames(
            _others([(schema, streamed[1]) for schema in later], [streamed]),
            _others(parents, known.partition_of),
            _others(ancestors, ()),
        )

    def lies_under(self, table: Table, ids: Collection[int]) -> bool:
        """Whether one of these OIDs is that of the table's schema, of a parent, or of a parent's schema."""
        listing = self._listing
        above = set(listing.with_ancestors([table.relation_id]))
        schema_ids = {listing.schemas.get(listing.tables[id].schema) for id in above}
        return not {*above, *schema_ids, table.fingerprint.schema_id}.isdisjoint(ids)


def _others(names: Iterable[Name], known: Collection[Name]) -> tuple[Name, ...]:
    return tuple(sorted(set(names).difference(known)))
