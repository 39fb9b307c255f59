"""Writes a table's definition and its departure, for both the stream and the catalog readings."""

from msgspec.structs import replace

from yb_extract.extract.schema import column_matching, layouts, projection
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.renames import Lineage, Renames
from yb_extract.extract.table_states import TableStates, renamed_to
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import ColumnChange, Layout, display_name
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.trail.state import Table

NOT_SELECTED = GapCause.NOT_SELECTED, "it is no longer among the tables to capture"
JOINED = "it is new to the capture, and may have rows already"


class DefinitionWriter:
    """Writes through `TableStates`, and keeps the stored column lists and exclusions in step."""

    def __init__(self, states: TableStates, eligibility: Eligibility, renames: Renames) -> None:
        self._states = states
        self._recorder = states.recorder
        self._eligibility = eligibility
        self._projections = eligibility.projections
        self._tracker = eligibility.tracker
        self._renames = renames

    def store_aliases(self) -> None:
        self._recorder.set_choices(replace(self._recorder.state.choices, aliases=self._projections.aliases))

    def store_choices(self) -> None:
        self._recorder.set_choices(self._tracker.stored(self._recorder.state.choices))

    def leave(self, table: Table, cause: GapCause, reason: str) -> None:
        """Retire a table, and remember its columns in case it returns with fewer.

        The caller must then call `store_aliases`.
        """
        self._projections.note_departure(table)
        eligibility = self._eligibility
        is_removed = cause is GapCause.NOT_SELECTED and eligibility.selection.choice(table.lineage) is False
        awaits_drop = is_removed and not eligibility.dialect.drops_published_tables
        self._states.retire(replace(table, awaits_drop=awaits_drop), cause, reason)

    def leave_renamed(self, table: Table, lineage: Lineage) -> None:
        """Retire a table whose rename cannot be followed. If it is still selected, it joins again as new."""
        self._renames.keep_column_lists(table, lineage)
        self.leave(table, GapCause.RENAMED, renamed_to(display_name(*lineage[0])))

    def update(self, table: Table, doubt: str | None = None) -> Table:
        """Write a table's new definition, and then a gap if readers' copies no longer fit."""
        known = self._states.tables[table.relation_id]
        table = self._with_switches(table)
        if table.skipped != known.skipped and table.layout.number == known.layout.number:
            table = replace(table, layout=renumbered(table.layout))
        table = self._states.update_definition(table)
        if not (reason := projection.hiding(known, table) or doubt):
            return table
        has_missed = doubt or known.cause not in (None, GapCause.COLUMNS_HIDDEN)
        cause = GapCause.MISSED_CHANGES if has_missed else GapCause.COLUMNS_HIDDEN
        return self._states.mark_stale(table, reason, cause=cause)

    def add(self, table: Table, *, is_empty: bool = False) -> Table:
        return self._states.add(self._with_switches(table), is_empty=is_empty)

    def _with_switches(self, table: Table) -> Table:
        """Record which of the table's changes are left out, since the file does not say what was in force."""
        rule = self._eligibility.rule(table.lineage)
        skipped = (
            *sorted(rule.ignored if rule else ()),
            *["transaction"] * bool(self._eligibility.filter_tables),
        )
        keeps_rows = "delete" in skipped or "truncate" in skipped
        if (skipped, keeps_rows) == (table.skipped, table.layout.keeps_rows):
            return table
        return replace(table, skipped=skipped, layout=replace(table.layout, keeps_rows=keeps_rows))


def renumbered(layout: Layout) -> Layout:
    """Return the same layout under its next number. Readers see no update of a table that lacks one."""
    return replace(layout, number=layout.number + 1, changes=())


def _with_unknown_old_rows(layout: Layout) -> Layout:
    """Mark the new columns that a rewrite has filled, after which the catalog has no value for old rows."""
    filled = {column.name for column in layout.columns if column.default or column.not_null}
    changes = (
        replace(c, old_rows_unknown=True)
        if (c.kind, c.old_rows) == ("add", None) and c.column in filled
        else c
        for c in layout.changes
    )
    return replace(layout, changes=tuple(changes))


def successor(
    known: Table, narrowed: Layout, lists: projection.ColumnLists | None, ahead: CatalogTable | None
) -> Layout:
    layout = layouts.successor(known.layout, narrowed, ahead)
    if layout.number == known.layout.number:
        return layout
    if ahead and layouts.may_be_rewritten(known.fingerprint, ahead):
        layout = _with_unknown_old_rows(layout)
    if revealed := column_matching.revealed(known.layout, known.last_attnum, layout):
        unknown = {name: ColumnChange("add", name, old_rows_unknown=True) for name in revealed}
        changes = (unknown.get(c.column, c) if c.kind == "add" else c for c in layout.changes)
        layout = replace(layout, changes=tuple(changes))
    captured = {column.attnum for column in layout.columns}
    lost = [column.name for column in known.layout.columns if column.attnum not in captured]
    return projection.with_exclusions(lists.with_masked_old_rows(layout) if lists else layout, lost, lists)
