"""The WHERE, FILTER, COLMAP and COLMATCH rules of one statement, whatever the table's layout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from yb_extract.mapping.expressions.parser import parse_expression
from yb_extract.mapping.expressions.tree import Node, spelled_column
from yb_extract.model.layout import Layout, display_name

OPERATIONS = ("insert", "update", "delete")


def _at(clause: str, place: str) -> str:
    return f"{clause} at {place}" if place else clause


@dataclass(frozen=True)
class Filter:
    """A WHERE or a FILTER."""

    test: Node
    operations: tuple[str, ...] = OPERATIONS
    """The operations that are tested. The others pass."""
    error_number: int | None = None
    keyword: str = field(default="FILTER", compare=False)
    place: str = field(default="", compare=False)
    """The file and the line."""

    @property
    def clause(self) -> str:
        return _at(self.keyword, self.place)

    def __str__(self) -> str:
        options = [f"ON {op.upper()}" for op in self.operations if self.operations != OPERATIONS]
        options += [] if self.error_number is None else [f"RAISEERROR {self.error_number}"]
        return f"FILTER ({', '.join([*options, str(self.test)])})"


@dataclass(frozen=True)
class Assignment:
    """One `target = expression` of a COLMAP."""

    target: str
    value: Node
    place: str = field(default="", compare=False)

    @property
    def clause(self) -> str:
        return _at(f"COLMAP of {display_name(self.target)}", self.place)


@dataclass(frozen=True)
class ColumnMap:
    """A COLMAP."""

    uses_defaults: bool = True
    assignments: tuple[Assignment, ...] = ()

    def __str__(self) -> str:
        entries = [f"{spelled_column(each.target)} = {each.value}" for each in self.assignments]
        return f"COLMAP ({', '.join(['USEDEFAULTS'] * self.uses_defaults + entries)})"


@dataclass(frozen=True)
class ColumnMatch:
    """A COLMATCH: a source column's name and its target's, or a prefix or a suffix that does not count."""

    kind: Literal["NAMES", "PREFIX", "SUFFIX"]
    text: str
    target: str = ""

    def __str__(self) -> str:
        return f"COLMATCH {self.kind} {' = '.join(map(display_name, filter(None, (self.target, self.text))))}"


@dataclass(frozen=True)
class RowRules:
    """What a statement does to rows. Its `str` changes only when the rules do, so it can be stored."""

    filters: tuple[Filter, ...] = ()
    column_map: ColumnMap | None = None
    column_matches: tuple[ColumnMatch, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.filters or self.column_map or self.column_matches)

    def __str__(self) -> str:
        return ", ".join(map(str, filter(None, (*self.filters, self.column_map, *self.column_matches))))

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return self.column_map.assignments if self.column_map else ()

    @property
    def columns(self) -> set[str]:
        """The source columns that the expressions read, as the file names them."""
        nodes = [each.test for each in self.filters] + [each.value for each in self.assignments]
        return {name for node in nodes for name in node.columns}

    @property
    def may_hash_key(self) -> bool:
        """Whether another key may give other results, as it does for an @RANGE that names no columns."""
        return "@RANGE" in str(self)

    def may_withhold(self, columns: Collection[str]) -> bool:
        """Tell whether the rules may keep back rows or values of a table that has these columns."""
        lists_columns = self.column_map is not None and not self.column_map.uses_defaults
        return bool(self.filters) or lists_columns or any(each.target in columns for each in self.assignments)

    def assigning(self, target: str, expression: str) -> Self:
        """Return the rules with one more entry in their COLMAP, in the place of any for the same column."""
        by_target = {each.target: each for each in self.assignments}
        assignments = tuple((by_target | {target: Assignment(target, parse_expression(expression))}).values())
        return replace(self, column_map=replace(self.column_map or ColumnMap(), assignments=assignments))


NO_RULES = RowRules()


def withholds_more(theirs: set[RowRules], ours: set[RowRules], columns: Collection[str]) -> bool:
    """Tell whether all of one table's copies keep something back, and another's would not do the same."""
    return bool(theirs) and not ours <= theirs and all(each.may_withhold(columns) for each in theirs)


def follow_renames(
    rules: RowRules, renames: Mapping[str, str], layout: Layout, key_columns: Collection[str] = ()
) -> dict[str, str]:
    """Return the present name of each renamed column that the rules mention, given those before `layout`.

    Call it once for each new layout. An assigned name is followed too: the source's column of that name is
    replaced by the assignment, and must not come through USEDEFAULTS under a new name. A rule whose column
    is dropped waits for a column of the name that it last had.
    """
    mentioned = {*rules.columns, *key_columns, *(each.target for each in rules.assignments)}
    mentioned |= {match.text for match in rules.column_matches if match.kind == "NAMES"}
    renamed = {change.was: change.column for change in layout.changes if change.kind == "rename"}
    before = {name: renames.get(name, name) for name in sorted(mentioned)}
    after = {name: renamed.get(was, was) for name, was in before.items()}
    return {name: now for name, now in after.items() if now != name}
