"""Brings the captured tables in line with a catalog reading, which shows the DDL that the stream does not.

A reading applies only from a heartbeat that was written after it. A table that the stream has changed since
the reading began is left for the next one.
"""

import logging
from collections.abc import Callable, Collection
from itertools import takewhile

from msgspec.structs import replace

from yb_extract.errors import Code
from yb_extract.extract.schema import layouts, projection
from yb_extract.extract.schema.definition_writer import (
    JOINED,
    NOT_SELECTED,
    DefinitionWriter,
    renumbered,
    successor,
)
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.renames import Lineage, Renames, lineage_at_rename
from yb_extract.extract.table_states import TableStates
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout
from yb_extract.postgres.catalog.object_names import changed_ids, with_names_of
from yb_extract.postgres.catalog.queries import VERSION
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.chunks.transactions import MvccSnapshot
from yb_extract.postgres.replication.pgoutput import Relation
from yb_extract.trail.state import Fingerprint, Table, TableState

log = logging.getLogger(__name__)

_TYPES_READ_STEP_MICROS = 300_000_000
_GONE = GapCause.GONE, "it was dropped or renamed while it was not captured"
_UNASKED = NOT_SELECTED[0], "it cannot be captured, and is no longer asked for by name"
_DROPPED = GapCause.DROPPED, "it was dropped"


class ReadingReconciler:
    """Decides which tables a reading adds, renames, changes or retires. It does no I/O."""

    def __init__(
        self,
        states: TableStates,
        eligibility: Eligibility,
        announced: dict[int, Relation],
        why_unpublished: Callable[[CatalogTable], str],
    ) -> None:
        self._states = states
        self._recorder = states.recorder
        self._eligibility = eligibility
        self._dialect = eligibility.dialect
        self._selection = eligibility.selection
        self._projections = eligibility.projections
        self._tracker = eligibility.tracker
        self._why_unpublished = why_unpublished
        self._announced = announced
        self._renames = Renames(states, eligibility, announced)
        self._writer = DefinitionWriter(states, eligibility, self._renames)
        self.moved_by_stream: set[int] = set()
        """The tables that the stream has changed since the last reading began."""
        self._remarked = set(self._tracker.remarks())
        self._types_read_micros = 0
        self._earlier = {table.name: table.layout.column_names for table in states.tables.values()}
        """Each table's captured columns at the start, for tables that a new slot adds again."""

    def begin_reading(self) -> bool:
        """Note that a catalog reading begins, so that what the stream says from now on may be newer.

        Returns whether the stream has changed any table since the last reading began.
        """
        moved, self.moved_by_stream = self.moved_by_stream, set()
        return bool(moved)

    def end_reading(self, began_micros: int, snapshot: MvccSnapshot | None) -> None:
        """Note that the trail reflects a reading that began at this commit time, and with this snapshot."""
        self._types_read_micros, registration = began_micros, self._recorder.registration
        # A restart needs only a lower bound for this time, so it is seldom written.
        is_due = began_micros - self._stored_types_read_micros() > _TYPES_READ_STEP_MICROS
        if is_due or (snapshot and not registration.read_xid):
            xid = snapshot.oldest_xid if snapshot else None
            self._recorder.set_registration(
                replace(registration, types_read_micros=began_micros, read_xid=xid)
            )

    def _stored_types_read_micros(self) -> int:
        return max(self._recorder.registration.types_read_micros, self._recorder.registration.created_micros)

    def apply_reading(
        self, catalog: dict[int, CatalogTable], type_facts: dict[str, str], moved: Collection[int]
    ) -> bool:
        """Apply a catalog reading at its heartbeat. Returns False if the stream has outdated part of it.

        `moved` are the tables whose new storage is known to hold the same rows.
        """
        for relation_id in catalog.keys() & self._states.tables.keys():
            self._tracker.note_unseen_parents(self._states.tables[relation_id], catalog[relation_id])
        self._projections.forget_departed(self._tracker.is_gone)
        self._writer.store_choices()
        self._log_remarks()
        wanted = {entry.name: entry for entry in catalog.values() if self._wants(entry)}
        for table in list(self._states.tables.values()):
            if table.relation_id not in self.moved_by_stream:
                self._retire_if_due(table, catalog.get(table.relation_id), wanted.get(table.name))
        self._apply_names(catalog)
        for entry in catalog.values():
            self._projections.free_former_names(entry)
        for entry in catalog.values():
            if entry.relation_id in self.moved_by_stream or not self._wants(entry):
                continue
            if known := self._states.tables.get(entry.relation_id):
                self._apply_to_known(known, entry, type_facts, has_same_rows=entry.relation_id in moved)
            elif self._tracker.has_listed(entry.relation_id):
                self._apply_to_new(entry)
        for table in list(self._recorder.state.departed.values()):
            if why := self._new_cause(table, wanted.get(table.name)):
                # Its relation id may be in use under another name.
                self._states.retire(replace(table, relation_id=0, awaits_drop=False), *why)
        self._writer.store_aliases()
        self._store_facts(type_facts, [catalog[id] for id in self.moved_by_stream if id in catalog])
        return not self.moved_by_stream

    def _store_facts(self, type_facts: dict[str, str], left: list[CatalogTable]) -> None:
        """Store a reading's type facts, but keep the earlier ones that the tables `left` still need."""
        registration = self._recorder.registration
        if not any(entry.named_kinds for entry in left):
            facts = with_names_of(registration.type_facts, type_facts) if self.moved_by_stream else type_facts
            self._recorder.set_registration(replace(registration, type_facts=facts))

    def _apply_names(self, catalog: dict[int, CatalogTable]) -> None:
        """Rename the tables that a reading shows under other names.

        If the stream has just changed a table that is in the way, the reading may be older than that table's
        name. Then the table that wants the name waits for the next reading.
        """

        def later(table: Table) -> Lineage | None:
            entry = catalog.get(table.relation_id)
            return entry.lineage if entry else None

        for relation_id, entry in catalog.items():
            known = self._states.tables.get(relation_id)
            is_settled = known.name == entry.name if known else not self._wants(entry)
            if is_settled or relation_id in self.moved_by_stream:
                continue
            in_the_way = self._renames.tables_in_the_way(relation_id, entry.name, later)
            if any(table.relation_id in self.moved_by_stream for table in in_the_way):
                self.moved_by_stream.add(relation_id)
            elif known:
                self._renames.give_name(relation_id, lineage_at_rename(known, entry), later)

    def _retire_if_due(self, table: Table, entry: CatalogTable | None, namesake: CatalogTable | None) -> None:
        """Retire a table that the catalog shows to be dropped, no longer wanted, or unfit for capture."""
        if entry is None:
            obstacle = self._eligibility.obstacle(namesake) if namesake else None
            self._states.retire(table, *((GapCause.INELIGIBLE, obstacle.reason) if obstacle else _DROPPED))
            self._announced.pop(table.relation_id, None)
            return
        self._projections.learn(table, layouts.catalog_layout(entry), entry.lineage, is_current=True)
        is_wanted, is_renamed = self._wants(entry), entry.name != table.name
        if is_wanted and (found := self._eligibility.obstacle(entry)) and found.loses_changes:
            self._writer.leave(table, GapCause.INELIGIBLE, found.reason)
        elif is_renamed and not (is_wanted and self._renames.can_follow(table, entry.lineage)):
            self._writer.leave_renamed(table, entry.lineage)
        elif not is_wanted:
            self._writer.leave(
                replace(table, partition_of=self._remaining_parents(table, entry)), *NOT_SELECTED
            )

    def _remaining_parents(self, table: Table, entry: CatalogTable) -> Lineage:
        """Return the parents that the table still lies under, by the names that readers know."""
        kept = tuple(takewhile(entry.lineage.__contains__, table.partition_of))
        lost = table.partition_of[len(kept) :]
        is_parent_renamed = (
            lost and len(entry.lineage) == len(table.lineage) and self._tracker.is_gone(lost[0])
        )
        return table.partition_of if is_parent_renamed else kept

    def _new_cause(self, departed: Table, namesake: CatalogTable | None) -> tuple[GapCause, str] | None:
        """Return a departed table's new cause, if any. Readers judge their copy by a name's last gap."""
        if {departed.relation_id, namesake and namesake.relation_id} & self.moved_by_stream:
            return None
        if departed.awaits_drop and self._tracker.is_dropped(departed):
            return _DROPPED
        if namesake and not (
            departed.layout.columns or self._is_counted_on(namesake)
        ):  # it was never captured
            return _UNASKED if departed.cause is GapCause.INELIGIBLE else None
        if departed.cause is not GapCause.INELIGIBLE:
            obstacle = self._eligibility.obstacle(namesake) if namesake else None
            return (GapCause.INELIGIBLE, obstacle.reason) if obstacle else None
        if namesake:
            return None
        return _GONE if self._tracker.lacks_table(departed.name) else NOT_SELECTED

    def _wants(self, entry: CatalogTable) -> bool:
        return self._selection.wants(entry.lineage) and not self._tracker.bars(entry.relation_id)

    def _log_remarks(self) -> None:
        remarks = self._tracker.remarks()
        for remark in remarks:
            if remark not in self._remarked:
                log.warning("%s %s; %s", Code.TABLE_OPTION_CAVEAT.label, remark.reason, remark.fix)
        self._remarked = set(remarks)

    def introduce(self, entry: CatalogTable, last_number: int = 0, *, is_empty: bool = False) -> Table:
        """Write a table's first layout. It starts live, so the caller must set any other state next."""
        lists = self._projections.lists(entry.lineage)
        source = _catalog_layout(entry, lists)
        self._projections.note_generated(source, entry.lineage)
        number, before = self._projections.take_last_captured(entry.name)
        if last_number:
            number, before = last_number, self._earlier.pop(entry.name, ())
        # Readers heed a layout's changes only under a new number.
        layout = replace(lists.narrow(source) if lists else source, number=number + 1)
        layout = projection.with_exclusions(layout, before, lists)
        table = Table(entry.relation_id, layout, entry.last_attnum, entry.fingerprint, entry.lineage[1:])
        self._writer.store_aliases()
        return self._writer.add(
            projection.projected(table, source, layout, has_lists=bool(lists)), is_empty=is_empty
        )

    def _admit(self, table: Table, entry: CatalogTable, reason: str) -> None:
        """Give a gap to a table that is new, or whose membership of the publication has changed."""
        if entry.is_published:
            self._states.mark_published(table, reason, is_joining=reason == JOINED)
        else:
            self._states.await_publication(table, self._why_unpublished(entry), is_joining=reason == JOINED)

    def _apply_to_new(self, entry: CatalogTable) -> None:
        """Start capturing a new table. If it cannot be captured, tell readers that may count on it."""
        if not (obstacle := self._eligibility.obstacle(entry)):
            self._admit(self.introduce(entry), entry, JOINED)
        elif self._is_counted_on(entry) and entry.display_name not in self._recorder.state.departed:
            layout = Layout(*entry.name, 1, (), (), entry.replica_identity)
            table = Table(0, layout, 0, Fingerprint(), entry.lineage[1:], TableState.NOT_CAPTURED)
            self._states.announce_missing(table, obstacle.reason)

    def _is_counted_on(self, entry: CatalogTable) -> bool:
        """Whether readers may have an old copy of a table, or the Extract is not green without it."""
        return self._recorder.state.has_evicted(entry.name) or bool(self._eligibility.why_needed(entry))

    def _apply_to_known(
        self, known: Table, entry: CatalogTable, new_facts: dict[str, str], *, has_same_rows: bool
    ) -> None:
        """Write what the catalog says of a captured table, with a gap if its rows may have changed unseen."""
        if has_same_rows:
            known = replace(known, fingerprint=replace(known.fingerprint, storage=entry.fingerprint.storage))
        if (lasting := layouts.lasting_unique_keys(known, entry)) != known.layout.unique_keys:
            without = replace(renumbered(known.layout), unique_keys=lasting)
            known = self._states.update_definition(replace(known, layout=without))
        lists = self._projections.lists(entry.lineage)
        found = _catalog_layout(entry, lists)
        if self._dialect.freezes_replica_identity:
            found = replace(found, replica_identity=known.layout.replica_identity)
        layout = successor(known, lists.narrow(found) if lists else found, lists, entry)
        has_moved = known.unannounced or entry.lineage[1:] != known.partition_of
        if has_moved and layout.number == known.layout.number:
            layout = renumbered(layout)
        table = replace(
            projection.projected(known, found, layout, has_lists=bool(lists)),
            last_attnum=entry.last_attnum,
            fingerprint=entry.fingerprint,
            partition_of=entry.lineage[1:],
            skipped_micros=None,
            unannounced=None,
        )
        type_facts = self._recorder.registration.type_facts
        new_types = entry.fingerprint.type_facts.keys() - type_facts.keys() - {*known.fingerprint.type_facts}
        ids = {int(name.split()[1]) for name in new_types if not name.startswith(VERSION)}
        if kinds := {kind for kinds in entry.named_kinds.values() for kind in kinds}:
            ids |= changed_ids(type_facts, new_facts, kinds)
        if ids:
            since = known.unchecked_micros or self._types_read_micros or self._stored_types_read_micros()
            table = replace(table, unchecked_micros=since, unchecked_ids=(*known.unchecked_ids, *sorted(ids)))
        doubt = projection.doubt(known, table) or layouts.layout_doubt(known, layout)
        if ids and lists and lists.row_filter and lists.row_filter.attnums(found) & entry.labelled_attnums:
            doubt = doubt or "its filter may have seen a label or an object under an earlier name"
        if known.last_attnum:  # otherwise this is its first catalog reading
            doubt = doubt or layouts.catalog_doubt(known, layout, entry, self._dialect, type_facts)
        table = self._writer.update(table, doubt or projection.key_doubt(known, layout, entry))
        if known.fingerprint.membership != entry.fingerprint.membership:
            was_in = known.fingerprint.membership
            self._admit(table, entry, "its place in the publication changed" if was_in else JOINED)
        elif not entry.is_published:
            self._states.explain_wait(table, self._why_unpublished(entry))


def _catalog_layout(entry: CatalogTable, lists: projection.ColumnLists | None) -> Layout:
    """Return the catalog's layout, without the partition bound if that shows a withheld column's values."""
    layout = layouts.catalog_layout(entry)
    return replace(layout, partition_bound="") if lists and lists.withheld(entry.bound_columns) else layout
