"""COLS, COLSEXCEPT and KEYCOLS: from the layout that the stream sends to the one that readers get. No I/O.

A rename must never let a column out. So a listed name stands for every name that its column has had, and a
table stays under the lists of every name that it has had. Those aliases are kept in the trail.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from yb_extract.extract import columns
from yb_extract.params.rules import TableRule, TableRules, key_columns
from yb_extract.source import sql
from yb_extract.source.dialect import Dialect
from yb_extract.trail.layout import Layout, display_name
from yb_extract.trail.state import Aliases, Name, Table

T = TypeVar("T")
_ABSENT = ""
"""The alias of a listed column that was dropped, or is yet to be added."""


def as_sent(table: Table) -> Table:
    return replace(table, layout=table.source) if table.source else table


def withheld_attnums(table: Table) -> set[int | None]:
    sent = {column.attnum for column in as_sent(table).layout.columns}
    return sent - {column.attnum for column in table.layout.columns}


def has_substitute_key(table: Table) -> bool:
    return table.layout.key != as_sent(table).layout.key


def doubt(before: Table, after: Table) -> str | None:
    """Why readers' copies no longer fit, although the source's rows are as they were."""
    hidden = withheld_attnums(after)
    if names := [display_name(column.name) for column in before.layout.columns if column.attnum in hidden]:
        return f"the parameter file now leaves out {', '.join(names)}"
    keys = [[columns.key_attnums(t.layout) for t in (table, as_sent(table))] for table in (before, after)]
    if keys[0] != keys[1] and (has_substitute_key(before) or has_substitute_key(after)):
        return "its KEYCOLS or its own key changed"
    return None


@dataclass(frozen=True)
class ColumnLists:
    """All that the file lists for one table. A column is captured only if every list lets it through."""

    rules: Sequence[TableRule]
    key: tuple[str, ...]
    aliases: dict[str, set[str]]

    def names(self, *listed: str) -> set[str]:
        return {*listed, *(alias for name in listed for alias in self.aliases.get(name, ()))}

    def lacking(self, source: Layout) -> list[str]:
        """Names in a statement for this very table that may be misspelt."""
        present = {_ABSENT, *source.column_names}
        listed = (n for r in self.rules if r.pattern.exact for n in (*r.columns, *r.excluded_columns))
        return [name for name in listed if not self.names(name) & present]

    def misspelling(self, source: Layout) -> tuple[str, str] | None:
        if not (names := ", ".join(map(display_name, self.lacking(source)))):
            return None
        fix = "correct its TABLE statement; list a future column only once the table is captured"
        return f"the parameter file lists {names}, and the stream sends no such column", fix

    def narrow(self, source: Layout, withheld: Collection[int | None] = ()) -> Layout:
        names = {column.name for column in source.columns if column.attnum not in withheld}
        for rule in self.rules:
            names -= self.names(*rule.excluded_columns)
            names &= self.names(*rule.columns) if rule.columns else names
        key = tuple(self._present(name, source) for name in self.key)
        kept = tuple(column for column in source.columns if column.name in names)
        return replace(source, columns=kept, key=key if key and set(key) != set(source.key) else source.key)

    def _present(self, listed: str, source: Layout) -> str:
        return next(
            (name for name in (listed, *sorted(self.names(listed))) if name in source.column_names), listed
        )

    def misfit(self, source: Layout, narrowed: Layout, dialect: Dialect) -> tuple[str, str] | None:
        """Why the table cannot be captured as `narrowed`, and the fix."""
        mend, captured = "correct its TABLE statement", narrowed.column_names
        if lost := [name for name in source.key if name not in captured]:
            return f"the parameter file leaves out its key column {display_name(lost[0])}", mend
        if lost := [name for name in narrowed.key if name not in captured]:
            return f"KEYCOLS names {display_name(lost[0])}, which is not among its captured columns", mend
        if not captured:
            return "the parameter file leaves out all its columns", mend
        if narrowed.key != source.key and not dialect.has_reliable_old_tuples:
            return f"{dialect.product} identifies rows only by the primary key", "remove KEYCOLS"
        if narrowed.key != source.key and source.replica_identity != "f":
            fix = f"ALTER TABLE {sql.name(source.schema, source.table)} REPLICA IDENTITY FULL"
            return "its updates and deletes would lack the old values of KEYCOLS", fix
        return None


NO_LISTS = ColumnLists((), (), {})


class Shaper:
    def __init__(self, rules: Iterable[TableRule], aliases: Aliases) -> None:
        listing = [rule for rule in rules if rule.listed_columns]
        self._rules = TableRules(listing) if listing else None
        self._listed = {name for rule in listing for name in (*rule.columns, *rule.excluded_columns)}
        self._tables: defaultdict[Name, set[Name]] = defaultdict(set)
        self._columns: defaultdict[Name, set[tuple[str, str]]] = defaultdict(set)
        for name, former in aliases.tables:
            self._tables[name].add(former)
        for name, listed, alias in aliases.columns:
            self._columns[name].add((listed, alias))
        self._aliases: Aliases | None = aliases

    @property
    def aliases(self) -> Aliases:
        self._aliases = self._aliases or Aliases(
            tuple(sorted((name, former) for name, formers in self._tables.items() for former in formers)),
            tuple(sorted((name, *pair) for name, pairs in self._columns.items() for pair in pairs)),
        )
        return self._aliases

    def lists(self, lineage: Sequence[Name]) -> ColumnLists | None:
        if not self._rules:
            return None
        family = list(lineage)
        for name in family:
            family += sorted(self._tables.get(name, set()).difference(family))
        if not (rules := self._rules.matching(family)):
            return None
        aliases: defaultdict[str, set[str]] = defaultdict(set)
        for listed, alias in (pair for name in family for pair in self._columns.get(name, ())):
            aliases[listed].add(alias)
        return ColumnLists(rules, key_columns(rules), aliases)

    def lists_any(self, names: Iterable[str]) -> bool:
        """Whether a list for any table has one of these columns, as it would for a partition's parent."""
        aliases = {alias for pairs in self._columns.values() for old, alias in pairs if old in self._listed}
        return not (self._listed | aliases).isdisjoint(names)

    def learn(self, known: Table, source: Layout, lineage: Sequence[Name], *, is_current: bool) -> None:
        """Follow a table to a later layout. Only the current one can show that a listed column is absent."""
        before = (known.name, *known.partition_of)
        if tuple(lineage) != before and self.lists(before):
            moves = [(lineage[0], name) for name in before if name not in lineage]
            moves += zip(lineage, before, strict=True) if len(lineage) == len(before) else ()
            for name, former in moves:
                self._note(self._tables[name], {former} - {name})
        if not (lists := self.lists(lineage)):
            return
        # Under the root's name, so that a partition that is made later shares them.
        noted, hidden = self._columns[lineage[-1]], withheld_attnums(known)
        was = {column.attnum: column.name for column in as_sent(known).layout.columns if column.attnum}
        for column in source.columns:
            if len(names := {column.name, was.get(column.attnum or 0, column.name)}) == 1:
                continue
            for rule in lists.rules:
                for listed in rule.excluded_columns if column.attnum in hidden else rule.listed_columns:
                    if names & lists.names(listed):
                        self._note(noted, {(listed, name) for name in names - {listed}})
        lists = self.lists(lineage) or lists
        # A misspelt edit must not let out what the old line held back.
        if is_current and not any(column.attnum in hidden for column in lists.narrow(source).columns):
            self._note(noted, {(listed, _ABSENT) for listed in lists.lacking(source)})

    def _note(self, known: set[T], found: set[T]) -> None:
        if not found <= known:
            known |= found
            self._aliases = None


def shaped(table: Table, source: Layout, narrowed: Layout, *, has_lists: bool) -> Table:
    """A default is a value too, so that of a withheld column is not kept."""
    if not has_lists and narrowed.columns == source.columns:
        return replace(table, layout=narrowed, source=None)
    captured = set(narrowed.column_names)
    blanked = tuple(c if c.name in captured else replace(c, default=None) for c in source.columns)
    return replace(table, layout=narrowed, source=replace(source, columns=blanked))
