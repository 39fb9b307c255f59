"""Finds the tables whose rows a statement for their parent would miss.

The trail has a partition's or an inheritance child's rows under its own name. It shows an ATTACH only at the
next catalog reading, and nothing of a parent that a table has left before that.
"""

from collections import defaultdict
from collections.abc import Iterator

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.row_rules import NO_RULES
from yb_extract.model.layout import Layout, display_name
from yb_extract.model.names import Name
from yb_extract.replicat.group import ReplicatGroup

_Shape = frozenset[tuple[str, str]]
"""A table's columns and their types, which a partition shares with its parent."""


class Relatives:
    """Judges the captured tables one by one, in any order."""

    def __init__(self, replicat: ReplicatGroup) -> None:
        self._routes, self._is_kafka = replicat.routes, replicat.settings.is_kafka
        self._inherits: dict[Name, tuple[Name, ...]] = {}
        self._children = defaultdict[Name, set[Name]](set)
        self._guarded: dict[_Shape, tuple[str, Name]] = {}
        """The keyword and the parent of a statement that keeps back something of partitions of each shape."""
        self._unguarded = defaultdict[_Shape, set[Name]](set)
        """The tables that a wildcard delivers as they are, and that are no partitions."""
        self._shapes: dict[Name, _Shape] = {}

    def forget(self, name: Name) -> None:
        for parent in self._inherits.pop(name, ()):
            self._children[parent].discard(name)
        if shape := self._shapes.pop(name, None):
            self._unguarded[shape].discard(name)

    def judge(self, layout: Layout, parents: tuple[Name, ...]) -> YbxError | None:
        """Note a table. Return an error if it, or one that it explains, must wait for a statement."""
        self.forget(name := layout.qualified_name)
        if layout.inherits:
            self._inherits[name] = layout.inherits
        for parent in layout.inherits:
            self._children[parent].add(name)
        found = self._partition(name, parents) or self._lookalike(layout, parents)
        return found or next(self._descendants(name, set(), self._ancestors(name)), None)

    def _ancestors(self, name: Name) -> set[Name]:
        found = list(self._inherits.get(name, ()))
        for parent in found:
            found += (above for above in self._inherits.get(parent, ()) if above not in found)
        return set(found)

    def _descendants(self, name: Name, seen: set[Name], ancestors: set[Name]) -> Iterator[YbxError]:
        seen.add(name)
        yield from filter(None, (self._excluded("child", name, above) for above in sorted(ancestors)))
        for child in sorted(self._children.get(name, set()) - seen) if ancestors else ():
            yield from self._descendants(child, seen, ancestors)

    def _excluded(self, what: str, name: Name, above: Name) -> YbxError | None:
        routes = self._routes
        if not (routes.excludes(above) and routes.rules(name)) or routes.tells_apart(name, above):
            return None
        fix = (
            "add a MAPEXCLUDE that matches it; or, to deliver it, a MAP with its name or a narrower wildcard"
        )
        return escape(what, name, "MAPEXCLUDE", above, fix)

    def _partition(self, name: Name, parents: tuple[Name, ...]) -> YbxError | None:
        routes = self._routes
        for above in parents:
            if problem := self._excluded("partition", name, above):
                return problem
        for above in parents if self._is_kafka and not routes.is_chosen(name) else ():
            is_derived = any(route.is_derived for route in routes.copies(above).values())
            if is_derived and routes.rules(name) != routes.rules(above):
                fix = "a topic takes one table: give the MAP a wildcard that matches the partitions too"
                return escape("partition", name, "MAP", above, fix)
        parent = next(filter(routes.route, parents), None)
        if parent is None or routes.mentions(name):
            return None
        return YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"{display_name(*parent)} is mapped, but its rows come from its partition {display_name(*name)}",
            f"add a MAP or a MAPEXCLUDE that matches {display_name(*name)}",
        )

    def _lookalike(self, layout: Layout, parents: tuple[Name, ...]) -> YbxError | None:
        routes, name = self._routes, layout.qualified_name
        shape = frozenset((column.name, column.type_name) for column in layout.columns)
        is_whole = NO_RULES in routes.row_rules(name, parents)
        for parent in () if is_whole else parents:
            rules = routes.row_rules(parent)
            if routes.excludes(parent) or (rules and all(r.may_withhold(layout.column_names) for r in rules)):
                self._guarded[shape] = "MAP" if rules else "MAPEXCLUDE", parent
        if is_whole and shape and not (parents or routes.is_chosen(name)):
            self._shapes[name] = shape
            self._unguarded[shape].add(name)
        if not (guard := self._guarded.get(shape)):
            return None
        for table in sorted(self._unguarded.get(shape, ())):
            if not routes.tells_apart(table, guard[1]):
                fix = (
                    f"it may be or become a partition of that: give the {guard[0]} a wildcard that matches it"
                )
                return escape("table", table, *guard, f"{fix}; or add a MAP that names it, to deliver it")
        return None


def escape(what: str, name: Name, keyword: str, other: Name, fix: str) -> YbxError:
    message = f"the {what} {display_name(*name)} would escape the {keyword} of {display_name(*other)}"
    return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
