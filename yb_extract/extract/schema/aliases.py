"""Keeps column lists, masks and filters applying through renames of tables and columns.

A rename must never expose a hidden column. So a listed name stands for every name that its column has had,
and a table keeps the lists of every name that it has had. Those aliases are stored in the trail.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import product
from typing import TypeVar

from yb_extract.extract.schema import column_matching
from yb_extract.extract.schema.former_names import FormerNames, Pair
from yb_extract.extract.schema.projection import (
    ABSENT,
    NO_LISTS,
    ColumnLists,
    as_sent,
    folded,
    generated_key,
    withheld_attnums,
)
from yb_extract.extract.schema.row_filter import alias_key
from yb_extract.mapping.masks import Secret
from yb_extract.mapping.table_rules import TableRule, TableRules, key_columns
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.trail.state import Aliases, Table

T = TypeVar("T")


class Projections:
    """Finds the column lists that apply to a table, and records renames so that the lists still apply."""

    def __init__(self, rules: Iterable[TableRule], aliases: Aliases, secret: Secret) -> None:
        self.secret = secret
        listing = [rule for rule in rules if rule.listed_columns or rule.filters or rule.tokens]
        self._rules = TableRules(listing) if listing else None
        self._listed = {name for rule in listing for name in rule.filtering_columns}
        self.hidden_column_names = {name for rule in listing for name in rule.hidden_columns}
        self._tables: defaultdict[Name, set[Name]] = defaultdict(set)
        self._columns: defaultdict[Name, set[tuple[str, str]]] = defaultdict(set)
        for name, former in aliases.tables:
            self._tables[name].add(former)
        for name, listed, alias in aliases.columns:
            self._columns[name].add((listed, alias))
        self._barred: defaultdict[Name, set[tuple[str, str]]] = defaultdict(set)
        for name, hidden, taken in aliases.barred:
            self._barred[name].add((hidden, taken))
        self._former = FormerNames(aliases)
        self._last_captured = {name: (number, names) for name, number, names in aliases.last_captured}
        self._aliases: Aliases | None = aliases
        self.lenders: dict[Name, set[Name]] = {}
        """For a copy or an inheritance child, the names whose lists it gets."""

    @property
    def aliases(self) -> Aliases:
        self._aliases = self._aliases or Aliases(
            tuple(sorted((name, former) for name, formers in self._tables.items() for former in formers)),
            tuple(sorted((name, *pair) for name, pairs in self._columns.items() for pair in pairs)),
            tuple(sorted((name, *pair) for name, pairs in self._barred.items() for pair in pairs)),
            self._former.stored_marks(),
            self._former.stored_taken(),
            tuple(sorted((name, *last) for name, last in self._last_captured.items())),
        )
        return self._aliases

    def lists(self, lineage: Sequence[Name], ancestors: Iterable[Name] = ()) -> ColumnLists | None:
        """Return what applies to a table. It borrows the lists of `ancestors`, as well as its known ones."""
        if not self._rules:
            return None
        family = self._family(lineage)
        lenders = self._lenders(family, ancestors)
        rules = self._rules.matching(family)
        borrowed = [r for r in self._rules.matching(lenders) if r.filtering_columns and r not in rules]
        if not (rules or borrowed):
            return None
        family += lenders
        aliases: defaultdict[str, set[str]] = defaultdict(set)
        taken = self._former.taken_in(lineage) & self._former.among(family, self._columns)
        for listed, alias in {pair for name in family for pair in self._columns.get(name, ())} - taken:
            aliases[listed].add(alias)
        barred = {pair for name in family for pair in self._barred.get(name, ())}
        former = [rule for rule in rules if not any(map(rule.pattern.matches, lineage))]
        return ColumnLists(rules, key_columns(rules), aliases, barred, borrowed, self.secret, (), former)

    def _lenders(self, family: Sequence[Name], ancestors: Iterable[Name] = ()) -> list[Name]:
        return self._family(sorted({*ancestors, *(n for name in family for n in self.lenders.get(name, ()))}))

    def _former_names(self, lineage: Sequence[Name]) -> set[Pair]:
        family = self._family(lineage)
        return self._former.among([*family, *self._lenders(family)], self._columns)

    def _family(self, names: Sequence[Name]) -> list[Name]:
        family = list(names)
        for name in family:
            family += sorted(self._tables.get(name, set()).difference(family))
        return family

    def lists_any(self, names: Iterable[str]) -> bool:
        """Whether a list for any table has one of these columns, as it would for a partition's parent."""
        aliases = {alias for pairs in self._columns.values() for old, alias in pairs if old in self._listed}
        return not folded(self._listed | aliases).isdisjoint(folded(names))

    def note_departure(self, table: Table) -> None:
        self._last_captured[table.name] = table.layout.number, table.layout.column_names
        self._aliases = None

    def take_last_captured(self, name: Name) -> tuple[int, tuple[str, ...]]:
        """Return and forget the layout number and columns that readers had of a table that returns."""
        if name in self._last_captured:
            self._aliases = None
        return self._last_captured.pop(name, (0, ()))

    def forget_departed(self, is_gone: Callable[[Name], bool]) -> None:
        if self._former.forget(lambda name, *_: is_gone(name)):
            self._aliases = None
        for name in [name for name in self._last_captured if is_gone(name)]:
            self.take_last_captured(name)

    def follow_table(self, name: Name, formers: Iterable[Name]) -> None:
        """Make the column lists of the names in `formers` apply to the table `name` too."""
        if (others := sorted(set(formers) - {name})) and self.lists(others):
            self._note(self._tables[name], set(others))

    def follow_columns(
        self, lineage: Sequence[Name], renames: dict[str, str], hidden: Collection[str]
    ) -> None:
        """Record column renames, so that the lists still apply. `hidden` are the hidden old names."""
        if not (lists := self.lists(lineage)):
            return
        hidden = set(hidden).difference(lists.masks(hidden))  # a masked column is captured, like any other
        row_filter, former = lists.row_filter, self._former_names(lineage)
        # Under the root's name, so that a partition that is made later shares them.
        noted, barred = self._columns[lineage[-1]], self._barred[lineage[-1]]
        for old, new in renames.items():
            self._follow_generated(lineage, old, new)
            for rule in lists.all_rules:
                for listed in rule.hidden_columns if old in hidden else rule.listed_columns:
                    if lists.finds(rule, listed, (old, new)) and listed not in dict(lists.barred):
                        was_listed = lists.finds(rule, listed, [old]) and (listed, old) not in former
                        self._note_direction(lineage[-1], listed, old, new, was_listed=was_listed)
                        self._note(noted, {(listed, name) for name in {old, new} - {listed}})
            for listed in row_filter.rules.columns if row_filter else ():
                if row_filter and not row_filter.names(listed).isdisjoint((old, new)):
                    self._note(noted, {(alias_key(listed), name) for name in {old, new} - {listed}})
        lists = self.lists(lineage) or lists
        for old, new in renames.items():
            if old in hidden and any(new in lists.names(*rule.columns) for rule in lists.all_rules):
                formers = {former for former, name in lists.barred if name == old} or {old}
                self._note(barred, {(former, new) for former in formers})

    def _note_direction(self, root: Name, listed: str, old: str, new: str, *, was_listed: bool) -> None:
        """Note whether a rename takes a column to a listed name, or a listed column to another."""
        marked = self._former.marked[root]
        if not was_listed and (listed, old) not in self._columns[root]:
            self._note(marked, {(listed, old)})
            self._former.forget(lambda name, pair, _: (name, pair) == (root, (listed, old)))
        elif (listed, new) in marked:
            marked.remove((listed, new))
            self._aliases = None

    def free_former_names(self, entry: CatalogTable) -> None:
        """Stop hiding a listed column's former name, if another column has it. The stream must be as far."""
        if not (former := self._former_names(entry.lineage) if self._rules else ()):
            return
        taken = [pair for pair in former if {column.name for column in entry.columns}.issuperset(pair)]
        for name, id in zip(entry.lineage, (entry.relation_id, *entry.fingerprint.parent_ids), strict=True):
            if self._former.take(name, id, taken):
                self._aliases = None

    def follow_former_names(self, relation_id: int, old: Name, new: Name) -> None:
        if self._former.follow_table(relation_id, old, new):
            self._aliases = None

    def learn(self, known: Table, source: Layout, lineage: Sequence[Name], *, is_current: bool) -> None:
        """Record the table and column renames between `known` and the later layout `source`.

        With `is_current`, `source` is the newest layout, so listed columns that it lacks are recorded as
        absent.
        """
        before = known.lineage
        if tuple(lineage) != before and self.lists(before):
            moves = [(lineage[0], name) for name in before if name not in lineage]
            moves += zip(lineage, before, strict=True) if len(lineage) == len(before) else ()
            for name, former in moves:
                self._note(self._tables[name], {former} - {name})
        if not (lists := self.lists(lineage)):
            return
        noted, hidden = self._columns[lineage[-1]], withheld_attnums(known)
        was = {column.attnum: column.name for column in as_sent(known).layout.columns if column.attnum}
        renames = {
            was[c.attnum]: c.name for c in source.columns if c.attnum in was and was[c.attnum] != c.name
        }
        self.follow_columns(lineage, renames, [name for attnum, name in was.items() if attnum in hidden])
        sent = as_sent(known).layout
        self.note_generated(sent, lineage)
        self.note_generated(source, lineage)
        # A layout has no numbers for generated columns, so any that has appeared may be one that has gone.
        gone = set(sent.generated) - {*source.generated, *source.column_names}
        for old, new in product(gone, column_matching.revealed(sent, known.last_attnum, source)):
            self._follow_generated(lineage, old, new)
        lists = self.lists(lineage) or lists
        # A misspelt edit must not expose a column that the old list withheld or masked.
        hidden |= {column.attnum for column in known.layout.columns if column.mask}
        if is_current and not any(lists.lets_through(c.name) for c in source.columns if c.attnum in hidden):
            self._note(noted, {(listed, ABSENT) for listed in lists.lacking(source)})

    def foresee(self, source: Layout, later: Layout, lineage: Sequence[Name]) -> None:
        """Hide already each column that has a hidden name in the later layout, having replaced another."""
        if lists := self.lists(lineage):
            hiding = folded(lists.names(*(name for rule in lists.all_rules for name in rule.hidden_columns)))
            names = {c.attnum: c.name for c in later.columns if c.name.casefold() in hiding}
            renames = {
                c.name: names[c.attnum] for c in source.columns if names.get(c.attnum, c.name) != c.name
            }
            self.follow_columns(
                lineage, {old: new for old, new in renames.items() if lists.lets_through(old)}, ()
            )

    def note_generated(self, source: Layout, lineage: Sequence[Name]) -> None:
        """Record the columns that are generated from hidden ones.

        They stay out also where they are plain columns: in a copy of the table, and after DROP EXPRESSION.
        """
        if not (source.generated and (lists := self.lists(lineage))):
            return
        for name, attnums in zip(source.generated, source.generated_from, strict=False):
            inputs = [column.name for column in source.columns if column.attnum in attnums]
            for rule in lists.all_rules:
                hiding = (listed for listed in rule.hidden_columns if lists.finds(rule, listed, inputs))
                self._note(self._columns[lineage[-1]], {(generated_key(listed), name) for listed in hiding})

    def _follow_generated(self, lineage: Sequence[Name], old: str, new: str) -> None:
        lists = self.lists(lineage) or NO_LISTS
        keys = (key for key in lists.generated_keys if old in lists.aliases.get(key, ()))
        self._note(self._columns[lineage[-1]], {(key, new) for key in keys})

    def _note(self, known: set[T], found: set[T]) -> None:
        if not found <= known:
            known |= found
            self._aliases = None
