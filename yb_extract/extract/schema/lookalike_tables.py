"""Guesses from column names whether a new table is a copy of one that is excluded or has withheld columns.

Capturing such a copy would leak the data that the parameter file leaves out. The other table is called the
original.

A copy may have only some of the original's columns, and more of its own, and the original may have been
altered since. One shared column is enough if a query may have created the table, as CREATE TABLE AS does. A
table with declared columns needs more, since unrelated tables share column names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from yb_extract.trail.state import TrackedTable

Shape = frozenset[str]
"""A table's column names, in folded case."""

_EVERYDAY = re.compile(
    r"(.*_)?(id|uuid|at|on|by)|(created|updated|modified|deleted).*"
    r"|name|title|description|notes?|comment|status|state|type|kind|version|date|time|timestamp"
)
"""Column names that unrelated tables often share."""
_BOOKKEEPING = re.compile(r"id|uuid|(created|updated|modified|deleted|inserted)(_at|_on)?")
"""Column names that nearly every table has, and that carry none of its real data."""


def shape(columns: Iterable[str]) -> Shape:
    return frozenset(name.casefold() for name in columns if name)


def has_data(columns: Shape) -> bool:
    return not all(map(_BOOKKEEPING.fullmatch, columns))


@dataclass
class CapturedShapes:
    """The column names of the captured tables. A likeness that these share too is no sign of a copy."""

    shapes: set[Shape] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)
    """The column names that are captured in at least one table."""

    def add(self, columns: Collection[str], withheld: Iterable[str]) -> None:
        self.shapes.add(shape(columns))
        self.columns |= shape(columns) - shape(withheld)


class Originals:
    """The tables that are excluded or have withheld columns, indexed for comparing thousands of new ones."""

    def __init__(
        self,
        excluded: Iterable[TrackedTable],
        listed: Iterable[TrackedTable],
        captured: CapturedShapes,
        lists_any: Callable[[Iterable[str]], bool],
    ) -> None:
        self._captured = captured
        self._excluded: defaultdict[Shape, list[TrackedTable]] = defaultdict(list)
        for table in excluded:
            self._excluded[shape(table.columns)].append(table)
        counts = Counter(name for columns in self._excluded for name in columns)
        self._by_column: defaultdict[str, list[Shape]] = defaultdict(list)
        for columns in filter(None, self._excluded):
            for name in _distinctive(columns) or [min(columns, key=counts.__getitem__)]:
                self._by_column[name].append(columns)
        self._by_withheld_column: defaultdict[str, dict[Shape, TrackedTable]] = defaultdict(dict)
        for table in listed:
            for name in shape(table.withheld):
                self._by_withheld_column[name].setdefault(shape(table.columns), table)
        self._secrets = {name for name in _distinctive(shape(self._by_withheld_column)) if lists_any([name])}
        """The withheld columns that the file names, unlike those that COLS merely omits."""

    def of(self, table: TrackedTable, *, is_from_query: bool) -> list[TrackedTable]:
        """Return the tables that `table` may be a copy of.

        These are at most one excluded table and, for each column that would be captured, at most one table
        that withholds it.
        """
        columns = shape(table.columns)
        found = [self._excluded_original(table, columns)]
        if is_from_query and not found[0]:
            found = [next((t[0] for s, t in self._excluded.items() if self._may_select(columns, s)), None)]
        let_out = sorted(columns - shape(table.withheld))
        found += [self._lender(table, columns, name, is_from_query=is_from_query) for name in let_out]
        return [original for original in found if original and original.relation_id != table.relation_id]

    def wholly_in(self, table: TrackedTable) -> list[TrackedTable]:
        """Return those of the tables that it may be a copy of whose columns it has, every one."""
        found = self.of(table, is_from_query=False)
        return [original for original in found if shape(original.columns) <= shape(table.columns)]

    def _may_select(self, columns: Shape, theirs: Shape) -> bool:
        """Whether a query may have selected `columns` from a table with the columns `theirs`.

        An exact match of a captured table's columns counts only if `theirs` has all of them.
        """
        return has_data(columns & theirs) and (columns <= theirs or columns not in self._captured.shapes)

    def _lender(
        self, table: TrackedTable, columns: Shape, name: str, *, is_from_query: bool
    ) -> TrackedTable | None:
        is_telling = name not in self._captured.columns and not _EVERYDAY.fullmatch(name)
        lenders = self._by_withheld_column.get(name, {})
        for theirs, original in sorted(lenders.items(), key=lambda lender: not columns >= lender[0]):
            if (
                columns >= theirs
                or columns <= theirs
                or (is_from_query and self._may_select(columns, theirs))
                or (name in self._secrets and len(columns & theirs) > 1)
                or (_overlap(columns, theirs) and (is_telling or _is_named_after(table, original)))
            ):
                return original
        return None

    def _excluded_original(self, table: TrackedTable, columns: Shape) -> TrackedTable | None:
        for theirs in dict.fromkeys(s for name in sorted(columns) for s in self._by_column.get(name, ())):
            # Columns that a captured table also has are no evidence, unless the table's name is similar too.
            if columns >= theirs:
                is_common = columns in self._captured.shapes or (
                    columns > theirs and any(other >= theirs for other in self._captured.shapes)
                )
            elif shared := _overlap(columns, theirs):
                is_common = shared <= self._captured.columns
            else:
                continue
            for original in self._excluded[theirs]:
                is_other = original.relation_id != table.relation_id
                if is_other and (not is_common or _is_named_after(table, original)):
                    return original
        return None


def perhaps_renamed(table: TrackedTable, original: TrackedTable, *, is_dropped: bool) -> list[str]:
    """Return the new columns of a likely copy, if one may be a withheld column that the original has lost.

    That column may have been renamed first. A copy has it in the same place, unless others were dropped.
    Everyday columns are evidence only if the original is dropped too.
    """
    ours, theirs = ([name for name in each.columns if name] for each in (table, original))
    new, captured = [name for name in ours if name not in theirs], shape(theirs) - shape(original.withheld)
    is_replaced = any(was in original.withheld and now in new for was, now in zip(theirs, ours, strict=False))
    most_added = 1 if {*theirs} <= {*ours} else 0  # a column may have taken the renamed one's name
    has_same_form = captured <= shape(ours) and len(ours) - len(theirs) <= most_added
    is_alike = (is_dropped and has_same_form) or bool(_overlap(shape(ours), captured))
    return new if captured and is_alike and (is_replaced or not {*ours} >= {*original.withheld}) else []


@lru_cache(1 << 14)
def _distinctive(columns: Shape) -> Shape:
    return frozenset(name for name in columns if not _EVERYDAY.fullmatch(name))


def _overlap(one: Shape, other: Shape) -> Shape:
    """Return the distinctive columns that two tables share, if those are at least half of either's."""
    ours, theirs = _distinctive(one), _distinctive(other)
    shared = ours & theirs
    return shared if 2 * len(shared) >= min(len(ours), len(theirs)) else frozenset()


def _is_named_after(table: TrackedTable, original: TrackedTable) -> bool:
    stem = original.name[1]
    names = (name for _, name in table.was if stem in name)
    return any(re.search(rf"(?<![a-z]){re.escape(stem)}(?![a-z])", name) for name in names)
