"""Decides whether an exclusion or a column list, such as MASK, applies to a table that it does not name.

A table stays excluded under a new name, and so do its former partitions and its inheritance children. If it
is unclear whether the parameter file means a table, as with a copy or a misspelt line, the table is not
captured until an operator decides.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from shlex import quote

from yb_extract.extract.schema.aliases import Projections
from yb_extract.extract.schema.projection import NO_LISTS, ColumnLists, Obstacle, as_sent
from yb_extract.mapping.table_rules import TableRule
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name, PatternSet, Selection, TablePattern, is_misspelling
from yb_extract.model.records import UnannouncedNames
from yb_extract.trail.state import Table, TrackedTable

_REMEMBERED_NAMES = 1 << 15


class Exclusions:
    """Applies these rules to one table at a time. `TableTracker` supplies each table's history."""

    def __init__(
        self, group: str, selection: Selection, projections: Projections, rules: Iterable[TableRule]
    ) -> None:
        self._group = group
        self.selection = selection
        self.projections = projections
        self._excluded = selection.excluded
        self._rules = [rule for rule in rules if rule.filtering_columns or rule.filters]
        self._restricting = PatternSet([*self._excluded.patterns, *(rule.pattern for rule in self._rules)])
        self.patterns = self._restricting.patterns
        self._filtered = PatternSet(rule.pattern for rule in self._rules if rule.filters)
        self.is_used = bool(self._restricting.patterns)
        self.proven: set[str] = set()
        """The patterns and listed columns that have matched something."""
        self._unproven: list[TablePattern] = []
        self._resembling = lru_cache(_REMEMBERED_NAMES)(self._find_resembling)

    def is_restricted(self, name: Name) -> bool:
        """Whether an exclusion or a column list matches this name."""
        return self._restricting.matches(name)

    def matching(self, names: Sequence[Name]) -> list[TablePattern]:
        return self._restricting.matching(names)

    def idle_exclusions(self) -> list[TablePattern]:
        """Return the exclusions of a single table that have never matched it."""
        return [pattern for pattern in self._unproven if pattern.exact and pattern in self._excluded.patterns]

    def excluded_among(self, names: Iterable[Name]) -> Name | None:
        return next(filter(self._excluded.matches, names), None)

    def filtering(self, names: Iterable[Name]) -> Name | None:
        """Return the first of these names that has a filter."""
        return next(filter(self._filtered.matches, names), None)

    def may_hold_for_any(self, columns: Iterable[str]) -> bool:
        """Whether an exclusion or a column list may apply to a table of which only the columns are known."""
        return bool(self._excluded.patterns) or self.projections.lists_any(columns)

    def prove(self, tables: Iterable[tuple[TrackedTable, ColumnLists | None]]) -> None:
        """Note which of the file's names have matched something, and so are no typing errors."""
        for table, lists in tables:
            for name in table.was:
                self.proven |= {
                    str(p) for p in self._restricting.matching_in_any_case(name) if p.matches(name)
                }
            for rule, listed in self._unproven_columns(lists):
                if lists and lists.finds(rule, listed, [name for name in table.columns if name]):
                    self.proven.add(_proof(rule, listed))
        columns = (_proof(rule, listed) for rule in self._rules for listed in rule.filtering_columns)
        self.proven &= {*map(str, self._restricting.patterns), *columns}
        unproven = [pattern for pattern in self._restricting.patterns if str(pattern) not in self.proven]
        if unproven != self._unproven:
            self._unproven = unproven
            self._resembling.cache_clear()

    def _unproven_columns(self, lists: ColumnLists | None) -> list[tuple[TableRule, str]]:
        listed = ((rule, name) for rule in (lists.rules if lists else ()) for name in rule.filtering_columns)
        return [(rule, name) for rule, name in listed if _proof(rule, name) not in self.proven]

    def barred_as(self, table: TrackedTable, lineage: Sequence[Name]) -> Name | None:
        """Return an excluded earlier name or parent's name that certainly excludes this table too."""
        selection = self.selection
        if selection.choice(lineage) is not None or selection.names(lineage) or self.excluded_among(lineage):
            return None
        may_be_meant_to_join = len(lineage) > 1 or table.may_have_readers
        named = () if may_be_meant_to_join else (name for name in table.was if name in self._excluded.exact)
        return self.excluded_among((*named, *table.child_of))

    def lenders(self, table: TrackedTable, lineage: Sequence[Name]) -> set[Name]:
        """Return the table's inheritance parents and likely originals, whose column lists apply to it too.

        A table that a TABLE statement names has none.
        """
        return set() if self.selection.names(lineage) else {*table.child_of, *table.copy_of}

    def doubts(
        self, table: TrackedTable, lineage: Sequence[Name], lists: ColumnLists | None
    ) -> Iterator[Obstacle]:
        """Yield each reason not to capture a selected table until an operator decides."""
        is_added, is_named = self.selection.choice(lineage), self.selection.names(lineage)
        name_it = "name the table in a TABLE statement"
        if not is_added and (former := self.excluded_among((*table.was, *table.perhaps_under))):
            fix = f"exclude it under this name too, or {self.release(table.name)}"
            reason = f"it was {display_name(*former)}, which is excluded, or may have been a partition of it"
            yield Obstacle(f"{reason} or its child", fix)
        for name in () if is_added else table.perhaps_under:
            if _withholds_more(self.projections.lists([name]), lists, [c for c in table.columns if c]):
                reason = (
                    f"it may have been {display_name(*name)} or a part of it, which has a list or a filter"
                )
                yield Obstacle(
                    reason, f"give it the same in a TABLE statement, or {self.release(table.name)}"
                )
        if not (is_added or is_named) and (original := self.excluded_among(table.copy_of)):
            reason = f"it may be a copy of {display_name(*original)}, which is excluded"
            yield Obstacle(reason, f"exclude it too, or {name_it}")
        is_decided = is_added or is_named or self.filtering(table.was)
        if not is_decided and (one := self.filtering(table.like_filtered)):
            reason = f"it may have been a partition or be a copy of {display_name(*one)}, which is filtered"
            yield Obstacle(reason, f"exclude it, or {name_it}, with a filter of its own if it needs one")
        if table.is_partial_copy and lists and lists.borrowed:  # too uncertain to apply the borrowed list
            reason = f"it may hold values that the column list of {lists.borrowed[0].pattern} leaves out"
            yield Obstacle(reason, f"exclude it, or {name_it}, with a list of its own if it needs one")
        is_released = is_added or (is_named and not lists)
        suspects = [] if is_released else [name for name in table.suspect_columns if name in table.columns]
        if suspects := [name for name in suspects if not lists or lists.lets_through(name)]:
            shown = " or ".join(map(display_name, suspects))
            reason = f"it resembles a table that has lost a withheld column, which {shown} may be"
            yield Obstacle(reason, f"put that into a column list for it, or {self.release(table.name)}")
        for pattern in () if is_named else self._near_misses(table):
            fix = f"correct that line, or {name_it}"
            if not is_added and pattern in self._excluded.patterns:
                yield Obstacle(f"the exclusion {pattern} may be meant for it", fix, is_in_the_file=True)
            if any(rule.pattern == pattern and _would_withhold(rule, table, lists) for rule in self._rules):
                yield Obstacle(f"the column list of {pattern} may be meant for it", fix, is_in_the_file=True)
        yield from self._misspelt_columns(table, lists)

    def _near_misses(self, table: TrackedTable) -> Iterator[TablePattern]:
        for name in table.was:
            yield from (p for p in self._resembling(name) if not any(map(p.matches, table.was)))

    def _find_resembling(self, name: Name) -> list[TablePattern]:
        return [p for p in self._unproven if p.resembles(name)] + self._restricting.matching_in_any_case(name)

    def _misspelt_columns(self, table: TrackedTable, lists: ColumnLists | None) -> Iterator[Obstacle]:
        """Yield an obstacle for each listed column that has never matched and looks misspelt.

        One sign is a column in `table.withheld`, left out until now, that the edited list would capture.
        """
        unproven = self._unproven_columns(lists)
        hidden = lists.hidden(table.columns) if lists and unproven else ()
        for rule, listed in unproven:
            for name in (name for name in table.columns if name and name not in hidden):
                if name in table.withheld or (listed in rule.hidden_columns and is_misspelling(listed, name)):
                    yield Obstacle(
                        f"the parameter file lists {display_name(listed)}, which no table has, "
                        f"and lets {display_name(name)} through",
                        f"correct the list of TABLE {rule.pattern}",
                        is_in_the_file=True,
                    )

    def may_withhold_dropped(self, known: Table, columns: Sequence[str], later: UnannouncedNames) -> bool:
        """Whether a dropped table's last rows may have been written under a stricter name than its own."""
        names = *later.own, *later.parents
        ancestors = () if self.selection.names(known.lineage) else later.ancestors
        if self.selection.excludes((*names, *ancestors)) and not self.selection.choice(known.lineage):
            return True
        clear = {column.name for column in known.layout.columns if not column.mask}
        hidden = set(as_sent(known).layout.column_names) - clear
        theirs, ours = self.projections.lists(names, ancestors), self.projections.lists(known.lineage)
        return _withholds_more(theirs, ours, [name for name in columns if name not in hidden])

    def release(self, name: Name) -> str:
        return f"capture it with `yb-extract table add {self._group} {quote(display_name(*name))}`"


def _proof(rule: TableRule, listed: str) -> str:
    return f"{rule.pattern} {display_name(listed)}"


def _withholds_more(theirs: ColumnLists | None, ours: ColumnLists | None, columns: list[str]) -> bool:
    theirs, ours = theirs or NO_LISTS, ours or NO_LISTS
    return bool(theirs.row_filter and not ours.row_filter) or any(
        map(ours.lets_through, theirs.hidden(columns))
    )


def _would_withhold(rule: TableRule, table: TrackedTable, lists: ColumnLists | None) -> bool:
    names = ColumnLists([rule], (), {}).hidden([name for name in table.columns if name])
    would_filter = bool(rule.filters) and not (lists and rule in lists.rules)
    return would_filter or any(not lists or lists.lets_through(name) for name in names)
