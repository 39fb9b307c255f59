"""Applies a TABLE statement's options, which turn the streamed layout into the one that readers get.

A column is *withheld* if readers do not get it, and *hidden* if it is withheld or masked. A listed name
stands for each of its aliases. COLSEXCEPT and MASK ignore letter case.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.errors import YbxError
from yb_extract.extract.schema import column_matching
from yb_extract.extract.schema.row_filter import RowFilter
from yb_extract.mapping.keys import absent_column, may_be_shared
from yb_extract.mapping.masks import Secret, UnfitMask, key_fingerprint, masking, strictness
from yb_extract.mapping.row_rules import RowRules
from yb_extract.mapping.table_mapping import TableMapping
from yb_extract.mapping.table_rules import TableRule
from yb_extract.model.layout import ColumnChange, Layout, display_name
from yb_extract.model.mask import Mask
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.dialects import Dialect
from yb_extract.trail.state import Table

ABSENT = ""
"""The alias of a listed column that was dropped, or is yet to be added."""


@dataclass(frozen=True)
class Obstacle:
    """Why a table that the parameter file asks for cannot be captured or loses columns, and the fix."""

    reason: str
    fix: str
    loses_changes: bool = True
    """False if the server refuses the writes that it cannot stream. A captured table may then stay."""
    needs_only_a_new_slot: bool = False
    is_in_the_file: bool = False
    """Whether the cause is probably a mistake in the parameter file."""

    def __str__(self) -> str:
        return f"{self.reason}; {self.fix}"


def unfit_mask(column: str, mask: Mask, why: str) -> Obstacle:
    reason = f"{display_name(column)} cannot have the mask {mask}: {why}"
    fix = "choose a mask that suits it, or leave the column out with COLSEXCEPT"
    return Obstacle(reason, fix, is_in_the_file=True)


def generated_key(listed: str) -> str:
    """Return the name under which a hidden column has, as its aliases, the columns generated from it."""
    return f"\t{listed}"


def _no_secret() -> bytes:
    raise AssertionError("a parameter file with HASH has a MASKKEY")


def as_sent(table: Table) -> Table:
    """Return the table with the layout that the stream sends, before any column list applies."""
    return replace(table, layout=table.source) if table.source else table


def withheld_attnums(table: Table) -> set[int | None]:
    sent = {column.attnum for column in as_sent(table).layout.columns}
    return sent - {column.attnum for column in table.layout.columns}


def has_substitute_key(table: Table) -> bool:
    """Whether readers get KEYCOLS in place of the table's own key."""
    return table.layout.key != as_sent(table).layout.key


def with_exclusions(layout: Layout, before: Sequence[str], lists: "ColumnLists | None") -> Layout:
    """Add a drop, marked as excluded, for each column in `before` that the lists now leave out."""
    if not lists:
        return layout
    excluded = lists.withheld(before)
    others = [c for c in layout.changes if not (c.kind == "drop" and c.column in excluded)]
    return replace(layout, changes=(*(ColumnChange("drop", n, is_excluded=True) for n in excluded), *others))


def hiding(before: Table, after: Table) -> str | None:
    """Return how the masks or exclusions have changed, if they have."""
    hidden = withheld_attnums(after)
    if names := [display_name(column.name) for column in before.layout.columns if column.attnum in hidden]:
        return f"the parameter file now leaves out {', '.join(names)}"
    if names := column_matching.revealed(before.layout, before.last_attnum, after.layout):
        return f"column {names[0]} is sent now and was not before"
    was = {column.attnum: column.mask for column in before.layout.columns}
    for column in after.layout.columns:
        if (old := was.get(column.attnum, column.mask)) != column.mask:
            is_rekeyed = str(old) == str(column.mask)
            return "MASKKEY changed" if is_rekeyed else f"the mask of {display_name(column.name)} changed"
    return None


def doubt(before: Table, after: Table) -> str | None:
    """Return why readers' copies have other rows than they should, although the source's are as they were."""
    if before.layout.row_filter != after.layout.row_filter:
        return "its WHERE or FILTER changed"
    keys = [
        [column_matching.key_attnums(t.layout) for t in (table, as_sent(table))] for table in (before, after)
    ]
    if keys[0] != keys[1] and (has_substitute_key(before) or has_substitute_key(after)):
        return "its KEYCOLS or its own key changed"
    return None


def key_doubt(known: Table, layout: Layout, entry: CatalogTable) -> str | None:
    """Return why rows may have shared their key for a while, although an index forbids that now.

    Only under identity FULL does the server take updates and deletes meanwhile. `layout` is the table's next.
    """
    if "f" not in (known.layout.replica_identity, layout.replica_identity):
        return None
    key = set(column_matching.key_attnums(known.layout))
    if entry.replica_identity == "f" and key != set(entry.key) and not has_substitute_key(known):
        return None  # another key gets its own gap, after its layout
    backing = {id for id, attnums in known.fingerprint.unique_indexes.items() if key.issuperset(attnums)}
    is_replaced = backing and backing.isdisjoint(entry.fingerprint.unique_indexes)
    return (
        f"the unique index on its {'KEYCOLS' if has_substitute_key(known) else 'key'} was dropped"
        if is_replaced
        else None
    )


@dataclass(frozen=True)
class ColumnLists:
    """The column lists, masks, filters and KEYCOLS of a table. Every list must allow a captured column."""

    rules: Sequence[TableRule]
    key: tuple[str, ...]
    aliases: dict[str, set[str]]
    barred: Collection[tuple[str, str]] = ()
    """(old, new) names of withheld columns renamed to a name in COLS. Only listing `old` captures one."""
    borrowed: Sequence[TableRule] = ()
    """The statements for the tables that this one inherits from, or may be a copy of."""
    secret: Secret = _no_secret
    removed_masks: tuple[tuple[str, Mask], ...] = ()
    """The masks that the statements no longer have, and that still hold for these columns."""
    by_former_name: Sequence[TableRule] = ()
    """Those of `rules` that match only a name that the table had earlier."""

    @property
    def all_rules(self) -> tuple[TableRule, ...]:
        return (*self.rules, *self.borrowed)

    @property
    def row_filter(self) -> RowFilter | None:
        filters = tuple(dict.fromkeys(each for rule in self.rules for each in rule.filters))
        return RowFilter(RowRules(filters), self.aliases) if filters else None

    @property
    def generated_keys(self) -> list[str]:
        return [generated_key(listed) for rule in self.all_rules for listed in rule.hidden_columns]

    def names(self, *listed: str) -> set[str]:
        return {*listed, *(alias for name in listed for alias in self.aliases.get(name, ()))}

    def finds(self, rule: TableRule, listed: str, present: Collection[str]) -> bool:
        """Whether a name in this statement's list stands for one of the columns."""
        if rule.columns and listed not in rule.hidden_columns:
            return not self.names(listed).isdisjoint(present) or listed in dict(self.barred)
        return not folded(self.names(listed)).isdisjoint(folded(present))

    def lets_through(self, name: str) -> bool:
        return not self.hidden([name])

    def hidden(self, names: Collection[str]) -> list[str]:
        found = {*self.withheld(names), *self.masks(names)}
        return [name for name in names if name in found]

    def masks(self, names: Collection[str]) -> dict[str, Mask]:
        """Return the masks of those columns that are captured. Of several for one, the strictest holds."""
        listed = sorted((pair for r in self.all_rules for pair in r.masks), key=lambda p: strictness(p[1]))
        by_name = {alias: mask for name, mask in reversed(listed) for alias in folded(self.names(name))}
        found = {name: by_name[name.casefold()] for name in names if name.casefold() in by_name}
        found |= {name: mask for name, mask in self.removed_masks if name in names and name not in found}
        for name in self.withheld(found):
            del found[name]
        return found

    def withheld(self, names: Collection[str]) -> list[str]:
        made = folded(name for key in self.generated_keys for name in self.aliases.get(key, ()))
        made -= folded(self.names(*(name for rule in self.all_rules for name, _ in rule.masks)))
        kept = {name for name in names if name.casefold() not in made}
        for rule in self.all_rules:
            excluded = folded(self.names(*rule.excluded_columns))
            kept = {name for name in kept if name.casefold() not in excluded}
            if rule.columns:
                kept &= self.names(*rule.columns)
                kept -= {name for former, name in self.barred if former not in rule.columns}
        return [name for name in names if name not in kept]

    def lacking(self, source: Layout) -> list[str]:
        """Return the names that a statement for this very table lists, and the table lacks.

        One for a former name counts only if there is no other, since it may be meant for another table now.
        """
        present = {ABSENT, *source.column_names, *source.generated}
        exact = [rule for rule in self.rules if rule.pattern.exact]
        exact = [rule for rule in exact if rule not in self.by_former_name] or exact
        return [
            name for rule in exact for name in rule.filtering_columns if not self.finds(rule, name, present)
        ]

    def misspelling(self, source: Layout) -> Obstacle | None:
        if not (names := ", ".join(map(display_name, self.lacking(source)))):
            return None
        fix = "correct its TABLE statement; list a future column only once the table is captured"
        return Obstacle(f"the parameter file lists {names}, and the stream sends no such column", fix)

    def narrow(self, source: Layout, withheld: Collection[int | None] = ()) -> Layout:
        """Return the layout that readers get. The columns numbered in `withheld` stay out in any case."""
        left_out = {column.name for column in source.columns if column.attnum in withheld}
        left_out.update(self.withheld(source.column_names), self.hidden(source.generated))
        masks = self.masks(source.column_names)
        masked = {column.attnum for column in source.columns if column.name in masks}
        inputs = zip(source.generated, source.generated_from, strict=False)
        left_out.update(name for name, attnums in inputs if not masked.isdisjoint(attnums))
        mapping = TableMapping(source, self._asked_key(source), left_out)
        columns = tuple(
            replace(column, default=None, mask=self._keyed(masks[column.name]))
            if column.name in masks
            else column
            for column in mapping.output.columns
        )
        digest = self.row_filter.digest(source) if self.row_filter else ""
        tokens = sorted(dict(token for rule in reversed(self.rules) for token in rule.tokens).items())
        return replace(mapping.output, key=mapping.key, columns=columns, row_filter=digest, tokens=(*tokens,))

    def _keyed(self, mask: Mask) -> Mask:
        return Mask("HASH", key_fingerprint(self.secret())) if mask.kind == "HASH" else mask

    def is_in_force(self, table: Table) -> bool:
        """Whether the trail has the table under these masks and filters, and under this MASKKEY."""
        narrowed, layout = self.narrow(as_sent(table).layout, withheld_attnums(table)), table.layout
        return (narrowed.masks, narrowed.row_filter) == (layout.masks, layout.row_filter)

    def _asked_key(self, source: Layout) -> tuple[str, ...]:
        """Return KEYCOLS under their present names, or the table's own key if that has the same columns."""
        present = source.column_names
        key = tuple(next((n for n in (k, *sorted(self.names(k))) if n in present), k) for k in self.key)
        return key if key and set(key) != set(source.key) else source.key

    def has_unique_key(self, source: Layout) -> bool:
        """Whether the key is unique. If rows could share their KEYCOLS, a reader would keep only one."""
        return not may_be_shared(source, self._asked_key(source))

    def misfit(self, source: Layout, narrowed: Layout, dialect: Dialect) -> Obstacle | None:
        """Return why the table cannot be captured as `narrowed`, and the fix."""
        remedy, key = "correct its TABLE statement", self._asked_key(source)
        if lost := absent_column(narrowed, source.key):
            return Obstacle(f"the parameter file leaves out its key column {lost}", remedy)
        if lost := absent_column(narrowed, key):
            return Obstacle(f"KEYCOLS names {lost}, which is not among its captured columns", remedy)
        if not narrowed.columns:
            return Obstacle("the parameter file leaves out all its columns", remedy)
        if key != source.key and not dialect.has_reliable_old_tuples:
            return Obstacle(f"{dialect.product} identifies rows only by the primary key", "remove KEYCOLS")
        if key != source.key and source.replica_identity != "f":
            fix = f"ALTER TABLE {sql.name(source.schema, source.table)} REPLICA IDENTITY FULL"
            return Obstacle("its updates and deletes would lack the old values of KEYCOLS", fix)
        return self._mask_misfit(narrowed, (*source.key, *key)) or self._filter_misfit(source, dialect)

    def _filter_misfit(self, source: Layout, dialect: Dialect) -> Obstacle | None:
        try:
            if row_filter := self.row_filter:
                row_filter.require_decidable(source, dialect)
        except YbxError as error:
            return Obstacle(error.message, error.fix, is_in_the_file=True)
        return None

    def _mask_misfit(self, narrowed: Layout, key: Collection[str]) -> Obstacle | None:
        for column in narrowed.columns:
            if not column.mask:
                continue
            if column.name in key and column.mask.kind != "HASH":
                return unfit_mask(
                    column.name, column.mask, "it is in the key, and only HASH keeps rows apart"
                )
            try:
                masking(column, column.mask, self.secret)
            except UnfitMask as error:
                return unfit_mask(column.name, column.mask, str(error))
        return None

    def with_masked_old_rows(self, layout: Layout) -> Layout:
        """Mask the value that each new column has in the rows that are older than it."""
        columns, changes = {column.name: column for column in layout.columns}, []
        for change in layout.changes:
            if change.old_rows is not None and (mask := columns[change.column].mask):
                value = masking(columns[change.column], mask, self.secret)(change.old_rows.encode())
                changes.append(replace(change, old_rows=None if value is None else value.decode()))
            else:
                changes.append(change)
        return replace(layout, changes=tuple(changes))


NO_LISTS = ColumnLists((), (), {})


def folded(names: Iterable[str]) -> set[str]:
    return {name.casefold() for name in names}


def projected(table: Table, source: Layout, narrowed: Layout, *, has_lists: bool) -> Table:
    """Return the table with `narrowed` as its layout, and `source` as the layout that the stream sends.

    A hidden column's default is removed, since it would reveal a value.
    """
    if not has_lists and narrowed.columns == source.columns:
        return replace(table, layout=narrowed, source=None)
    clear = {column.name for column in narrowed.columns if not column.mask}
    blanked = tuple(c if c.name in clear else replace(c, default=None) for c in source.columns)
    return replace(table, layout=narrowed, source=replace(source, columns=blanked))
