"""Keeps a copy from being green after a change that may have left it values which no load corrects."""

from collections.abc import Callable, Iterable

from yb_extract.model.derived import source_of
from yb_extract.model.names import Name
from yb_extract.model.refusals import Discards
from yb_extract.model.structure import Structure
from yb_extract.targets.postgres.structure.value_changes import generating_routines, relabelled_tables
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


class Doubts:
    """Notes each doubt with the copy's discards, so that `compare` settles both in the same way."""

    def __init__(
        self, transaction: TargetTransaction, note_discards: Callable[[TableCopy, Discards], None]
    ) -> None:
        self._transaction, self._note_discards = transaction, note_discards
        self._relation_ids = {copy.provenance.relation_id for copy in transaction.copies.values()} - {0}
        """The source tables that had copies when the session began."""

    def _doubt(self, copy: TableCopy, why: str) -> None:
        """Note that a copy which has a table may have wrong values that no load corrects."""
        if copy.table_oid:
            self._note_discards(copy, copy.discards.doubted(why, self._transaction.reached))

    def check_name(self, copy: TableCopy, event: TableEvent) -> None:
        """Doubt a copy that keeps rows if a lost rename has given its name to another copy's table."""
        now = (event.made_from or event).relation_id
        is_other = now != copy.provenance.relation_id and now in self._relation_ids
        if is_other and copy.state != TableState.NOT_CAPTURED and not copy.mirrors_source:
            self._doubt(copy, "a rename was lost with the trail, so it may have another table's rows")

    def check_labels(self, earlier: Structure) -> None:
        relabelled = dict(relabelled_tables(earlier, self._transaction.structures.reached))
        for copy in self._transaction.copies.values() if relabelled else ():
            if not copy.mirrors_source and (why := relabelled.get(source_of(copy.source))):
                self._doubt(copy, why)

    def check_generated(self, names: Iterable[Name]) -> None:
        """Store the routines behind these copies' generated columns, and doubt a copy if one has changed."""
        structure = self._transaction.structures.reached
        for copy in filter(None, map(self._transaction.copies.get, names)):
            if copy.layout.generated and copy.source in structure.tables:
                was, now = copy.columns.routines, generating_routines(structure, copy.source)
                for shown, _ in (now[key] for key in was.keys() & now.keys() if was[key][1] != now[key][1]):
                    self._doubt(copy, f"{shown}, which generates a column, was replaced or overloaded")
                if was != now:
                    copy.columns.routines = now
                    self._transaction.changed.add(copy.source)
