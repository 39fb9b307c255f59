"""Follows the trail's table events, and so decides which tables' rows the store knows.

| Event                                             | The table's rows                                    |
|---------------------------------------------------|-----------------------------------------------------|
| a first `layout` with `is_empty`                  | are known: there are none                           |
| `truncate`                                        | likewise, unless the trail has the table as stale   |
| `load_begin`                                      | are known as far as the load has brought them       |
| `gap`, or a `layout` that excludes a column       | are erased, and not known                           |
| a rename, or any other `layout`                   | stay, under their new name, columns and key         |

With `follows_stale`, a changed mask or exclusion costs only that column's values, since no change is missed.
"""

from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.records import TableEvent
from yb_extract.model.row_codec import RAW_NOT_SENT
from yb_extract.rowstore.rows import KeptRows, RowConverter, key_columns, masks_of, needs_stored_rows
from yb_extract.rowstore.store import RowStore

Wants = Callable[[Name, tuple[Name, ...]], bool]
"""Tells whether whole rows are wanted of a table, given with the tables that it is a partition of."""
_NO_LOAD = "the trail has no load of it before here"
_UNBROKEN = ("live", "loading")


class StoredTable(Struct):
    """What the store knows of one of the trail's tables."""

    state: str = field(name="state", default="live")
    """The table's state in the trail."""
    relation_id: int = field(name="relation_id", default=0)
    partition_of: tuple[Name, ...] = field(name="partition_of", default=())
    needs_rows: bool = field(name="needs_rows", default=False)
    rows: KeptRows | None = field(name="rows", default=None)
    why_unknown: str = field(name="why_unknown", default=_NO_LOAD)
    has_gap: bool = field(name="has_gap", default=False)
    """Whether the reader has been given a gap, and so knows that its copy is stale."""

    @property
    def known_rows(self) -> KeptRows | None:
        """Its rows, if it has all of them or a load is to bring the rest."""
        return None if self.rows and self.rows.is_unloaded else self.rows


class StoreState(Struct):
    """What commits together with the rows."""

    trail_id: str = field(name="trail_id", default="")
    position: Position | None = field(name="position", default=None)
    """The last record that the store has followed."""
    tables: dict[Name, StoredTable] = field(name="tables", default_factory=dict)
    renamed: dict[Name, StoredTable] = field(name="renamed", default_factory=dict)
    """The tables between the records of a rename, by their old names."""
    last_number: int = field(name="last_number", default=0)


class StoredTables:
    """The only writer of the tables' states, apart from `has_gap`."""

    def __init__(self, store: RowStore, state: StoreState, wants: Wants, *, follows_stale: bool) -> None:
        """With `follows_stale`, an inserted row is known also while the others are not."""
        self._store, self._state, self._wants = store, state, wants
        self._follows_stale = follows_stale
        for name, table in state.tables.items():
            if not self.wants(name):
                self.forget(table, "they were not kept for a while")

    def wants(self, name: Name) -> bool:
        table = self._state.tables.get(name)
        return self._wants(name, table.partition_of if table else ())

    def unknown(self) -> set[Name]:
        """Return the live tables whose rows are wanted, and that only a load can make known."""
        return {
            name
            for name, table in self._state.tables.items()
            if table.needs_rows and not table.known_rows and table.state == "live" and self.wants(name)
        }

    def forget(self, table: StoredTable, why: str) -> None:
        if table.rows:
            self._store.clear(table.rows.prefix)
            table.rows, table.why_unknown = None, why if table.known_rows else table.why_unknown

    def under(self, layout: Layout) -> StoredTable:
        """Return a table, with its stored rows brought to this layout."""
        name = layout.qualified_name
        table = self._state.tables.get(name) or self._state.tables.setdefault(name, StoredTable())
        table.needs_rows = needs_stored_rows(layout)
        if not (table.needs_rows and self.wants(name)):
            self.forget(table, "they were not kept under its earlier name, key or replica identity")
        if table.rows:
            self._follow_layout(table, table.rows, layout)
        if self._follows_stale and not table.rows:
            table.rows = self._new_rows(table, layout, is_loading=True, is_unloaded=True)
        return table

    def _follow_layout(self, table: StoredTable, kept: KeptRows, layout: Layout) -> None:
        shapes, before, now = len(kept.shapes), kept.masks, masks_of(layout)
        kept.follow_columns(layout)
        kept.masks = now
        remasked = {n for n, mask in now.items() if before.get(n, mask) != mask} if now != before else set()
        hides = remasked or (
            len(kept.shapes) > shapes and any(change.is_excluded for change in layout.changes)
        )
        if (hides and not self._follows_stale) or any(number in remasked for number, _ in kept.key):
            self.forget(table, "they were erased, since a column has another mask or is left out")
        elif hides or kept.key != key_columns(layout):
            kept.has_erased |= bool(remasked)
            self._rewrite(
                table, kept, layout, [place for place, number in enumerate(now) if number in remasked]
            )

    def follow(self, event: TableEvent) -> TableEvent:
        """Apply an event, and return it as the reader is to get it."""
        tables, name = self._state.tables, event.layout.qualified_name
        if event.op == "gap":
            self._follow_gap(event)
            return event
        if event.renamed_from:
            self.forget(tables.get(name) or StoredTable(), _NO_LOAD)
            tables[name] = self._state.renamed.pop(event.renamed_from, StoredTable())
        if event.op != "truncate":
            table = tables.setdefault(name, StoredTable())
            table.relation_id, table.partition_of = event.relation_id, event.partition_of
        table = self.under(event.layout)
        if event.op == "truncate":
            if (rows := table.known_rows) or table.state == "live":
                self._begin(table, event.layout, is_loading=bool(rows and rows.is_loading))
            else:
                self.forget(table, table.why_unknown)
            return event
        former_state, table.state = table.state, event.state
        if event.op == "load_begin":
            return self._begin_load(table, event, former_state)
        if event.op == "load_end" and (rows := table.known_rows):
            rows.is_loading = rows.has_erased = False
        elif event.is_empty:
            self._begin(table, event.layout, is_loading=False)
        return event

    def _follow_gap(self, event: TableEvent) -> None:
        tables, name = self._state.tables, event.layout.qualified_name
        if event.renamed_to:
            self._state.renamed[name] = tables.pop(name, StoredTable())
        elif not event.renamed_from:
            table = tables.setdefault(name, StoredTable())
            if not (self._follows_stale and event.cause is GapCause.COLUMNS_HIDDEN):
                self.forget(table, "the trail has a gap for it, and no whole load since")
            elif table.rows:
                table.rows.erase_unknown_values()
            if self._follows_stale and event.state == "stale" and (rows := self.under(event.layout).rows):
                rows.is_unloaded = False
            # A reader that starts inside a load gets a gap that is not in the trail, so others lack it.
            table.state, table.has_gap = event.state, event.state not in _UNBROKEN
            if event.state == "not captured":
                del tables[name]

    def _begin_load(self, table: StoredTable, event: TableEvent, former_state: str) -> TableEvent:
        """Begin a load. Known rows stay until it replaces them, so that no change need be left out."""
        table.has_gap = False
        if (rows := table.known_rows) and former_state == "live":
            rows.is_loading = not event.is_optional
            return event
        if table.rows and former_state in ("live", "stale"):
            table.rows.is_unloaded = False
        else:
            self._begin(table, event.layout, is_loading=True)
        # Changes will be left out, so no copy is right unless it takes this load.
        return replace(event, is_optional=False, is_for_whole_rows=event.is_optional) if table.rows else event

    def _begin(self, table: StoredTable, layout: Layout, *, is_loading: bool) -> None:
        self.forget(table, _NO_LOAD)
        table.has_gap = False
        table.rows = self._new_rows(table, layout, is_loading=is_loading)

    def _new_rows(
        self, table: StoredTable, layout: Layout, *, is_loading: bool, is_unloaded: bool = False
    ) -> KeptRows | None:
        if not (table.needs_rows and self.wants(layout.qualified_name)):
            return None
        rows = KeptRows(self._new_number(), key_columns(layout), masks=masks_of(layout))
        rows.is_loading, rows.is_unloaded = is_loading, is_unloaded
        rows.follow_columns(layout)
        return rows

    def _new_number(self) -> int:
        self._state.last_number += 1
        return self._state.last_number

    def _rewrite(self, table: StoredTable, old: KeptRows, layout: Layout, erased: list[int]) -> None:
        """Store the rows again under the layout's columns and key, without their values in some places."""
        table.rows = new = replace(old, number=self._new_number(), key=key_columns(layout))
        converter, count = RowConverter(new), 0
        for stored in self._store.values(old.prefix):
            count += 1
            if current := converter.current(stored):
                row = converter.unpack(current)
                for place in erased:
                    row[place] = RAW_NOT_SENT
                self._store.put(converter.key(row), converter.pack(row))
        self._store.clear(old.prefix)
        new.old_rows = {}
        if self._store.count(new.prefix) != count:
            self.forget(table, "its new key does not tell the stored rows apart")
