"""Records which source columns each target column has values of, and under which masks they were written.

A column is exposed while it has values that the Extract would no longer show. That is judged from this record
alone, so it does not matter which MAP wrote the values, or which layouts the copy has missed since.
"""

from collections.abc import Iterable

from msgspec import Struct, field

from yb_extract.model.derived import Scope
from yb_extract.model.mask import Mask, exposure
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.records import TableEvent
from yb_extract.targets.postgres.target_table import TargetTable

_EXCLUDED = -1
"""An `exposure` below any mask's."""


class ColumnSources(Struct):
    """What one target column has values of."""

    name: str = field(name="name")
    masks: dict[str, Mask | None] = field(name="masks", default_factory=dict)
    """Each source column, by its present name, with the weakest mask that its values had."""


class Provenance(Struct, omit_defaults=True):
    """One copy's record. Until its table first changes, its layout says all, and `table` is None."""

    table: Name | None = field(name="table", default=None)
    table_oid: int = field(name="table_oid", default=0)
    columns: dict[int, ColumnSources] = field(name="columns", default_factory=dict)
    """By the target's column numbers."""
    scopes: list[Scope] = field(name="scopes", default_factory=list)
    """The scopes in which the copy has written rows."""
    fingerprint: str = field(name="fingerprint", default="")
    """The MAP under which the copy last wrote rows."""
    formulas: dict[str, int] = field(name="formulas", default_factory=dict)
    """That MAP's `Derivation.formulas`."""
    relation_id: int = field(name="relation_id", default=0)
    attnums: dict[str, int] = field(name="attnums", default_factory=dict)
    """The source's number for each of its columns, which shows the renames in layouts that were missed."""
    source_number: int = field(name="source_number", default=0)
    """The source's last layout that was followed."""
    masks: dict[str, Mask] = field(name="masks", default_factory=dict)
    withheld: set[str] = field(name="withheld", default_factory=set)
    """The source columns that the Extract leaves out. Like `masks`, it keeps those that were dropped."""
    since: Position | None = field(name="since", default=None)
    """The position from which the Extract has hidden as much as it does now."""
    newly_hidden: set[str] = field(name="newly_hidden", default_factory=set)
    """The source columns that show less than before, until the rows outside the table have lost them."""
    freed_names: set[str] = field(name="freed_names", default_factory=set)
    """The names that a column has given up, so that a row saved under one may have another column's value."""

    @property
    def safe_names(self) -> set[str]:
        """The names under which a saved row has nothing that is newly hidden."""
        return self.attnums.keys() - self.newly_hidden - self.withheld - self.freed_names

    def record(self, attnum: int, name: str, sources: Iterable[str]) -> None:
        """Note that a target column gets values of these source columns, under their present masks."""
        self._merge(attnum, name, {source: self.masks.get(source) for source in sources})

    def inherit(self, earlier: "Provenance") -> None:
        """Take over the record of another copy that has left rows in the same table."""
        self.table, self.table_oid = earlier.table, earlier.table_oid
        self.scopes = sorted({*self.scopes, *earlier.scopes})
        if not self.fingerprint:
            self.fingerprint, self.formulas = earlier.fingerprint, earlier.formulas
        for attnum, column in earlier.columns.items():
            self._merge(attnum, column.name, column.masks)

    def _merge(self, attnum: int, name: str, masks: dict[str, Mask | None]) -> None:
        column = self.columns.setdefault(attnum, ColumnSources(name))
        column.name = name
        for source, mask in masks.items():
            column.masks[source] = max(column.masks.get(source, mask), mask, key=exposure)

    def follow(self, event: TableEvent) -> dict[str, bool]:
        """Take the source's event. Return the columns with another mask, and whether each now shows less.

        They have their names from before the event.
        """
        source = event.layout
        changes = source.changes if source.number != self.source_number else ()
        renamed = {change.was: change.column for change in changes if change.kind == "rename"}
        attnums = {c.name: c.attnum for c in (*source.columns, *event.withheld) if c.attnum}
        self.source_number = source.number
        renamed = self._follow_names(event.relation_id, attnums, renamed)
        present = set(source.column_names)
        withheld = {c.name for c in event.withheld} | {c.column for c in changes if c.is_excluded} - present
        changed = self._follow_masks(present, source.masks, withheld, renamed)
        self.since = event.position if any(changed.values()) else self.since
        return changed

    def catch_up_with(self, later: "Provenance") -> tuple[dict[str, str], dict[str, bool]]:
        """Follow what a later copy knows of the source. Return the renames, and what `follow` would."""
        renamed = self._follow_names(later.relation_id, later.attnums, {})
        present = later.attnums.keys() - later.withheld
        return renamed, self._follow_masks(present, later.masks, later.withheld, renamed)

    def _follow_names(
        self, relation_id: int, attnums: dict[str, int], renamed: dict[str, str]
    ) -> dict[str, str]:
        """Follow and return the renames that the columns' numbers show, or else the given ones."""
        if attnums and self.attnums and relation_id == self.relation_id:
            now = {attnum: name for name, attnum in attnums.items()}
            renamed = {was: now[n] for was, n in self.attnums.items() if now.get(n, was) != was}
            self.freed_names |= {was for was, n in self.attnums.items() if n not in now}
        self.attnums = attnums or {renamed.get(name, name): n for name, n in self.attnums.items()}
        self.relation_id = relation_id or self.relation_id
        if renamed:
            self._rename(renamed)
        return renamed

    def _follow_masks(
        self, present: set[str], masks: dict[str, Mask], withheld: set[str], renamed: dict[str, str]
    ) -> dict[str, bool]:
        names = {*self.masks, *masks, *self.withheld, *withheld}
        before = {name: (self.masks.get(name), self._exposure(name)) for name in names}
        self.masks = {name: mask for name, mask in self.masks.items() if name not in present} | masks
        self.withheld = self.withheld - present | withheld
        former = {now: was for was, now in renamed.items()}
        changed = {
            former.get(name, name): self._exposure(name) < shown
            for name, (mask, shown) in before.items()
            if (mask, shown) != (self.masks.get(name), self._exposure(name))
        }
        self.newly_hidden |= {renamed.get(name, name) for name, shows_less in changed.items() if shows_less}
        return changed

    def _rename(self, renamed: dict[str, str]) -> None:
        """Follow renames. A dropped column whose name is taken in this way gets one that no column has."""
        known = {*self.masks, *(source for column in self.columns.values() for source in column.masks)}
        names = {
            now: f"\0{self.source_number} {now}" for was, now in renamed.items() if was in known
        } | renamed
        self.freed_names.update(renamed)
        self.masks = {names.get(name, name): mask for name, mask in self.masks.items()}
        self.withheld = {names.get(name, name) for name in self.withheld}
        for column in self.columns.values():
            column.masks = {names.get(name, name): mask for name, mask in column.masks.items()}

    def _exposure(self, source: str) -> int:
        return _EXCLUDED if source in self.withheld else exposure(self.masks.get(source))

    @property
    def exposed(self) -> set[int]:
        """The target columns that may have values which the Extract now hides."""
        return {
            attnum
            for attnum, column in (self.columns.items() if self.masks or self.withheld else ())
            if any(self._exposure(source) < exposure(mask) for source, mask in column.masks.items())
        }

    def is_remasked(self, attnum: int, sources: Iterable[str]) -> bool:
        """Tell whether a row's values of these source columns would differ from those in a target column."""
        masks = self.columns[attnum].masks if attnum in self.columns else {}
        return any(source in masks and masks[source] != self.masks.get(source) for source in sources)

    def move_to(self, table: TargetTable) -> None:
        """Carry the record to a table: the same one, one made anew under its name, or another."""
        if self.table and self.table_oid != table.oid:
            attnums = {column.name: column.attnum for column in table.columns if self.table == table.name}
            self.columns = {attnums[c.name]: c for c in self.columns.values() if c.name in attnums}
            self.scopes = self.scopes if attnums else []
        if self.table:
            self.table, self.table_oid = table.name, table.oid
        for column in table.columns:
            if column.attnum in self.columns:
                self.columns[column.attnum].name = column.name
