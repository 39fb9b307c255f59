"""Tracks each table's layout at the current stream position, and decides whether DDL made it miss changes.

It learns in two ways. A Relation message gives the exact shape of the rows after it (`reconcile`). A catalog
reading shows everything else, and goes to the `ReadingReconciler` in `readings`.
`CatalogPoller` makes both calls, and `TableStates` writes the outcome.
"""

import dataclasses
from collections.abc import Callable, Collection

from msgspec.structs import replace

from yb_extract.extract.schema import column_matching, layouts, projection
from yb_extract.extract.schema.definition_writer import (
    JOINED,
    NOT_SELECTED,
    DefinitionWriter,
    renumbered,
    successor,
)
from yb_extract.extract.schema.eligibility import NO_COLUMNS, Eligibility
from yb_extract.extract.schema.lookalike_parents import rewritten_columns
from yb_extract.extract.schema.padding import padding_of
from yb_extract.extract.schema.reading_reconciler import ReadingReconciler
from yb_extract.extract.schema.renames import Lineage, Renames
from yb_extract.extract.schema.row_rules import RowRule
from yb_extract.extract.table_states import TableStates
from yb_extract.mapping.masks import RowMasks
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout
from yb_extract.model.records import UnannouncedNames
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.replication.pgoutput import KINDS, Relation
from yb_extract.trail.state import Fingerprint, Table, TableUpdate

_SHORT_LIVED = GapCause.SHORT_LIVED, "it was gone before the catalog could show what to leave out of it"
_UNSEEN_RENAME = GapCause.INELIGIBLE, "a commit that waits for a standby may rename its schema or parent"


class RelationCache:
    """Decides each table's layout, and whether DDL made it miss changes. It does no I/O."""

    def __init__(
        self, states: TableStates, eligibility: Eligibility, why_unpublished: Callable[[CatalogTable], str]
    ) -> None:
        self._states = states
        self._eligibility = eligibility
        self._dialect = eligibility.dialect
        self._selection = eligibility.selection
        self._projections = eligibility.projections
        self._tracker = eligibility.tracker
        self._muted: set[int] = set()
        self._described: set[int] = set()
        """The relations that the stream has described in this session. It does so again after DDL."""
        self._lists: dict[int, projection.ColumnLists | None] = {}
        """The lists by which a relation was reconciled, until `row_rule` takes them."""
        self.is_filter: dict[int, bool] = {}
        """For each reconciled relation, whether FILTERTABLE names it."""
        self.announced: dict[int, Relation] = {}
        self._renames = Renames(states, eligibility, self.announced)
        self._writer = DefinitionWriter(states, eligibility, self._renames)
        self.readings = ReadingReconciler(states, eligibility, self.announced, why_unpublished)
        self._writer.store_choices()
        for table in list(states.tables.values()):  # the file's switches may have been edited
            if self._selection.wants(table.lineage):  # one that is about to leave has no statement now
                self._writer.update(table)
        states.listeners.append(self._on_update)

    def is_name_taken(self, wire: Relation) -> bool:
        """Whether the trail has another table under this name. A new listing shows where that one went."""
        known, name = self._states.tables.get(wire.relation_id), (wire.schema, wire.table)
        return not (known and known.name == name) and self._states.named(name) is not None

    def may_have_had_parent(self, relation_id: int, ahead: CatalogTable | None) -> bool:
        """Whether a captured table may have joined a parent and left it. Only a new listing has a new one."""
        known = self._states.tables.get(relation_id) if self._tracker.moves.is_guarding else None
        return bool(known and (not ahead or rewritten_columns(known, ahead)))

    def reconcile(self, wire: Relation, ahead: CatalogTable | None, xid: int, *, is_trusted: bool) -> None:
        """Update a table to the layout of a Relation message, which is that of `xid`'s rows after it."""
        known = self._states.tables.get(wire.relation_id)
        lineage = ((wire.schema, wire.table), *(ahead.lineage[1:] if ahead else ()))
        sent = projection.as_sent(known) if known else None
        found = layouts.wire_layout(wire, sent, ahead, self._dialect, is_trusted=is_trusted)
        self._muted.discard(wire.relation_id)
        self.is_filter[wire.relation_id] = self._eligibility.filters(lineage)
        if ahead and self._tracker.note_streamed_name(ahead, lineage[0]):
            self._writer.store_choices()
        later = self._tracker.moves.names(known, found, ahead) if known else UnannouncedNames()
        if ahead and self._tracker.note_possible_names(ahead, later):
            self._writer.store_choices()
        is_renamed = known and known.name != lineage[0]
        if known and is_renamed and not self._renames.can_follow(known, lineage):
            self._writer.leave_renamed(known, lineage)
        elif known and ahead and self._has_joined_the_excluded(ahead, later):
            self._writer.leave(known, *NOT_SELECTED)
        elif known:
            if is_renamed:
                self._take_streamed_name(known.relation_id, (lineage[0], *known.partition_of))
            self._reconcile_known(self._tell_readers(known.relation_id, later), found, ahead, later, xid)
        elif self._selection.wants(lineage):
            self._reconcile_new(Table(wire.relation_id, found, 0, Fingerprint(), lineage[1:]), ahead)
        self._writer.store_aliases()
        self._described.add(wire.relation_id)
        table_now = self._states.tables.get(wire.relation_id)
        if table_now and wire.replica_identity == "n" and not self._dialect.refuses_updates_without_identity:
            reason = "this slot has it under replica identity NOTHING, which sends no usable updates"
            self._states.mark_stale(table_now, reason, load_due="")
        if self._states.tables.get(wire.relation_id) is not known:
            self.readings.moved_by_stream.add(wire.relation_id)

    def _take_streamed_name(self, relation_id: int, lineage: Lineage) -> None:
        self.readings.moved_by_stream.update(
            self._renames.give_name(relation_id, lineage, self._tracker.listed_lineage)
        )

    def _has_joined_the_excluded(self, ahead: CatalogTable, later: UnannouncedNames) -> bool:
        """Whether the table is now excluded, by its parent or schema. The stream does not show since when."""
        if self._selection.excludes([name for name in ahead.lineage if name in later.all]):
            return not self._selection.wants(ahead.lineage)
        return self._tracker.bars(ahead.relation_id)

    def _tell_readers(self, relation_id: int, later: UnannouncedNames) -> Table:
        """Write the table's unannounced names, if a reader keeps something back under one of them."""
        names = later if self._tracker.moves.withheld_by_readers.matching(later.all) else None
        table = self._states.tables[relation_id]
        if names == table.unannounced:
            return table
        return self._states.update_definition(
            replace(table, layout=renumbered(table.layout), unannounced=names)
        )

    def _reconcile_new(self, table: Table, ahead: CatalogTable | None) -> None:
        """Add a table that the stream shows before a catalog reading, unless it may have excluded data."""
        exclusions, has_lists = self._eligibility.exclusions, self._projections.lists(table.lineage)
        if not ahead and (has_lists or exclusions.may_hold_for_any(table.layout.column_names)):
            self._take_streamed_name(table.relation_id, table.lineage)
            self._states.retire(self._writer.add(table), *_SHORT_LIVED)
        elif ahead and (has_lists or exclusions.is_used or False in self._selection.chosen.values()):
            pass  # it joins at the next catalog reading, which shows what it is and tells its columns apart
        elif not (ahead and self._eligibility.obstacle(ahead)):
            self._take_streamed_name(table.relation_id, table.lineage)
            self._states.await_publication(self._writer.add(table), JOINED, is_joining=True)

    def _reconcile_known(
        self, known: Table, source: Layout, ahead: CatalogTable | None, later: UnannouncedNames, xid: int
    ) -> None:
        """Write the layout of a captured table's next rows, with a gap if it casts doubt on the old ones."""
        lineage = ((source.schema, source.table), *(ahead.lineage[1:] if ahead else known.partition_of))
        if ahead:
            self._projections.learn(known, layouts.catalog_layout(ahead), ahead.lineage, is_current=True)
        self._projections.learn(known, source, lineage, is_current=ahead is None)
        if ahead:
            self._projections.foresee(source, layouts.catalog_layout(ahead), lineage)
        self._writer.store_aliases()
        lists = self._projections.lists((*lineage, *(ahead.lineage if ahead else ())))
        if not ahead and self._eligibility.exclusions.may_withhold_dropped(known, source.column_names, later):
            self._mute(
                known, "it is dropped, and its last rows may have been written under a restricted name"
            )
            return
        if (lists or known.source) and not column_matching.is_numbered(source):
            self._mute(known, layouts.AMBIGUOUS)
            return
        lists = self._with_removed_masks(lists, known, source) or lists
        # Old rows may have another column under a listed name, so only a catalog reading lets one back in.
        narrowed = (lists or projection.NO_LISTS).narrow(source, projection.withheld_attnums(known))
        if lists and ahead and not lists.has_unique_key(layouts.catalog_layout(ahead)):
            narrowed = replace(narrowed, key=source.key)  # the index may be gone before these rows
        if misfit := self._misfit(lists or projection.NO_LISTS, source, narrowed, ahead):
            self._writer.leave(known, GapCause.INELIGIBLE, misfit)
            return
        masked = {column.attnum for column in known.layout.columns if column.mask}
        if any(column.attnum in masked and not column.mask for column in narrowed.columns):
            self._mute(known, "a mask was removed, and cannot be applied to its backlog")
            return
        self._lists[known.relation_id] = lists
        layout = successor(known, narrowed, lists, ahead)
        last_attnum = max([known.last_attnum, *(column.attnum or 0 for column in source.columns)])
        table = projection.projected(
            replace(known, last_attnum=last_attnum), source, layout, has_lists=bool(lists)
        )
        foreseen = self._foreseen_doubt(known, layout, ahead, xid) if ahead else None
        self._writer.update(
            table, projection.doubt(known, table) or layouts.layout_doubt(known, layout) or foreseen
        )

    def _mute(self, table: Table, reason: str) -> None:
        """Give a table a gap in place of its rows, until the stream describes it again."""
        self._muted.add(table.relation_id)
        self._states.mark_stale(table, reason)

    def _with_removed_masks(
        self, lists: projection.ColumnLists | None, known: Table, source: Layout
    ) -> projection.ColumnLists | None:
        """Add the masks that the table has had, if they still fit. Only a catalog reading lifts one.

        The backlog may have values that were erased at the source before their mask was removed.
        """
        lists = lists or projection.NO_LISTS
        had = {c.attnum: c.mask for c in known.layout.columns if c.mask}
        hidden = lists.hidden(source.column_names) if had else ()
        removed = tuple(
            (c.name, had[c.attnum]) for c in source.columns if c.attnum in had and c.name not in hidden
        )
        if not removed:
            return None
        lists = dataclasses.replace(lists, removed_masks=removed, secret=self._projections.secret)
        return None if lists.misfit(source, lists.narrow(source), self._dialect) else lists

    def _misfit(
        self, lists: projection.ColumnLists, source: Layout, narrowed: Layout, ahead: CatalogTable | None
    ) -> str | None:
        """Return why the table cannot be captured with the columns that the lists leave, if it cannot."""
        if ahead and (found := self._eligibility.column_obstacle(ahead)):
            return found.reason
        if not narrowed.columns:
            return NO_COLUMNS
        misfit = None if ahead else lists.misspelling(source)
        if not misfit and (narrowed != source or lists.key):
            misfit = lists.misfit(source, narrowed, self._dialect)
        return misfit.reason if misfit else None

    def row_rule(self, relation_id: int) -> RowRule:
        """Return what to do with the rows after the Relation message that was reconciled last."""
        lists = self._lists.pop(relation_id, None)
        if not (table := self._states.tables.get(relation_id)):
            return RowRule()
        rule, names = self._eligibility.rule(table.lineage), set(table.layout.column_names)
        captured = tuple(name in names for name in projection.as_sent(table).layout.column_names)
        ignored = frozenset(KINDS[operation] for operation in (rule.ignored if rule else ()))
        wire = self.announced.get(relation_id)
        padding = padding_of(wire.columns) if wire and not self._dialect.streams_padding else {}
        if relation_id in self._muted:
            return RowRule(ignored, is_muted=True)
        lists = lists or self.lists_of(table)
        masks = RowMasks(table.layout.columns, lists.secret) if table.layout.masks else None
        row_filter = lists.row_filter.mapping(projection.as_sent(table).layout) if lists.row_filter else None
        return RowRule(ignored, () if all(captured) else captured, False, padding, masks, row_filter)

    def lists_of(self, table: Table) -> projection.ColumnLists:
        return self._projections.lists(table.lineage) or projection.NO_LISTS

    def _foreseen_doubt(self, known: Table, layout: Layout, ahead: CatalogTable, xid: int) -> str | None:
        """Return the reason for a gap that the next reading would find, to write it before the rows."""
        found = self._eligibility.obstacle(ahead)
        if found and found.loses_changes:
            return found.reason
        was, now = known.fingerprint, ahead.fingerprint
        may_be_past = known.relation_id in self._described or layouts.has_older_writer(xid, was, now)
        is_altered = may_be_past and was.value_versions not in ("", now.value_versions)
        is_as_it_was = layout.number == known.layout.number and not is_altered
        may_lie_ahead = self._dialect.streams_truncate and is_as_it_was
        if layouts.may_be_rewritten(known.fingerprint, ahead) and not may_lie_ahead:
            return layouts.REWRITTEN
        return projection.key_doubt(known, layout, ahead)

    def note_truncate(self, table: Table, xid: int) -> None:
        """Note that a streamed TRUNCATE explains whatever storage this transaction gave the table."""
        self.readings.moved_by_stream.add(table.relation_id)
        fingerprint = replace(table.fingerprint, storage=None, truncated_by=xid)
        self._writer.update(replace(table, fingerprint=fingerprint))

    def retire_unselected(self) -> None:
        """Retire the tables that the parameter file no longer selects, even for changes not yet streamed."""
        for table in list(self._states.tables.values()):
            if not self._selection.wants(table.lineage):
                self._writer.leave(table, *NOT_SELECTED)
        self._writer.store_aliases()

    def retire_newly_excluded(self) -> None:
        """Retire the tables that a new exclusion knows by a name which their backlog does not have yet.

        A table whose old name lives on keeps its backlog, since the file asks for that name's changes.
        """
        for table in list(self._states.tables.values()):
            if self._tracker.is_newly_excluded(table) and self._tracker.is_gone(table.name):
                self._writer.leave(table, *NOT_SELECTED)

    def retire_under(self, ids: Collection[int]) -> None:
        """Retire the tables of these schemas and parents. They join again at a catalog reading."""
        for table in list(self._states.tables.values()):
            if self._tracker.moves.lies_under(table, ids):
                self._writer.leave(table, *_UNSEEN_RENAME)
        self._writer.store_aliases()

    def _on_update(self, update: TableUpdate) -> None:
        if update.op == "forget":
            self._described.discard(update.table.relation_id)
        if update.table.cause is GapCause.REPLACED:  # a reading may still show it under that name
            self.readings.moved_by_stream.add(update.table.relation_id)
