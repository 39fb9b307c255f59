"""Finds the tables whose rows a statement for their parent would miss.

The trail has a partition's or an inheritance child's rows under its own name. It shows an ATTACH only at the
next catalog reading, and nothing of a parent that a table has left before that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.row_rules import RowRules, withholds_more
from yb_extract.model.layout import Layout, display_name
from yb_extract.model.names import Name
from yb_extract.model.records import UnannouncedNames
from yb_extract.replicat.group import ReplicatGroup

_Shape = frozenset[tuple[str, str]]
"""A table's plain columns and their types, which a partition shares with its parent."""


class _Guard(NamedTuple):
    """A parent whose statements keep something back of its partitions in one schema."""

    parent: Name
    schema: str
    rules: frozenset[RowRules]
    """There are none under a MAPEXCLUDE."""


class Relatives:
    """Judges the captured tables one by one, in any order."""

    def __init__(self, replicat: ReplicatGroup) -> None:
        self._routes, self._is_kafka = replicat.routes, replicat.settings.is_kafka
        self._inherits: dict[Name, tuple[Name, ...]] = {}
        self._columns: dict[Name, tuple[str, ...]] = {}
        self._children = defaultdict[Name, set[Name]](set)
        self._guards: dict[_Shape, list[_Guard]] = {}
        self._by_wildcard: dict[_Shape, dict[Name, tuple[Name, ...]]] = {}
        """The tables that only a wildcard delivers, each with its parents."""
        self._shapes: dict[Name, _Shape] = {}

    def forget(self, name: Name) -> None:
        self._columns.pop(name, None)
        for parent in self._inherits.pop(name, ()):
            self._children[parent].discard(name)
        if shape := self._shapes.pop(name, None):
            del self._by_wildcard[shape][name]
            if not self._by_wildcard[shape]:
                del self._by_wildcard[shape]

    def judge(
        self, layout: Layout, parents: tuple[Name, ...], unannounced: UnannouncedNames | None
    ) -> YbxError | None:
        """Note a table. Return an error if it, or one that it explains, must wait for a statement."""
        self.forget(name := layout.qualified_name)
        if layout.inherits:
            self._inherits[name] = layout.inherits
        for parent in layout.inherits:
            self._children[parent].add(name)
        later, self._columns[name] = unannounced or UnannouncedNames(), layout.column_names
        found = [self._partition(name, parents), self._lookalike(layout, parents)]
        found += self._descendants(name, set(), self._ancestors(name))
        found += (self._excluded("table", name, above) for above in later.parents)
        found += (self._child(name, above) for above in later.ancestors)
        return next(filter(None, found), None)

    def _ancestors(self, name: Name) -> set[Name]:
        found = list(self._inherits.get(name, ()))
        for parent in found:
            found += (above for above in self._inherits.get(parent, ()) if above not in found)
        return set(found)

    def _descendants(self, name: Name, seen: set[Name], ancestors: set[Name]) -> Iterator[YbxError]:
        seen.add(name)
        yield from filter(None, (self._child(name, above) for above in sorted(ancestors)))
        for child in sorted(self._children.get(name, set()) - seen) if ancestors else ():
            yield from self._descendants(child, seen, ancestors)

    def _child(self, name: Name, above: Name) -> YbxError | None:
        routes = self._routes
        hides = withholds_more(routes.row_rules(above), routes.row_rules(name), self._columns.get(name, ()))
        if hides and not routes.tells_apart(name, above):
            fix = "give it a MAP with the same filters and COLMAP; or, to deliver it whole, one with its name"
            return escape("child", name, "MAP", above, fix)
        return self._excluded("child", name, above)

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

    def judge_parent(self, name: Name, columns: Iterable[tuple[str, str]]) -> YbxError | None:
        """Note a partitioned table, which may have no partition. Return an error if another must wait."""
        return self._guard(frozenset(columns), name, name[0])

    def _guard(self, shape: _Shape, parent: Name, schema: str) -> YbxError | None:
        guard = _Guard(parent, schema, frozenset(self._routes.row_rules(parent)))
        withholds = guard.rules and all(each.may_withhold(dict(shape)) for each in guard.rules)
        if not (withholds or self._routes.excludes(parent)) or guard in self._guards.get(shape, ()):
            return None
        self._guards.setdefault(shape, []).append(guard)
        tables = (
            (name, parents)
            for columns, found in self._by_wildcard.items()
            for name, parents in found.items()
            if _may_have_had(shape, columns, parents)
        )
        return next(filter(None, (self._escape(name, parents, guard) for name, parents in tables)), None)

    def _lookalike(self, layout: Layout, parents: tuple[Name, ...]) -> YbxError | None:
        routes, name = self._routes, layout.qualified_name
        shape = frozenset((column.name, column.type_name) for column in layout.columns)
        found = [self._guard(shape, parent, name[0]) for parent in parents]
        if shape and routes.copies(name, parents) and not any(map(routes.is_chosen, (name, *parents))):
            self._shapes[name], self._by_wildcard.setdefault(shape, {})[name] = shape, parents
            alike = (guards for its, guards in self._guards.items() if _may_have_had(its, shape, parents))
            found += (self._escape(name, parents, guard) for guards in alike for guard in guards)
        return next(filter(None, found), None)

    def _escape(self, name: Name, parents: tuple[Name, ...], guard: _Guard) -> YbxError | None:
        """Judge a table with the columns of a guarded partition. Another schema's partition is unrelated."""
        routes, keyword = self._routes, "MAP" if guard.rules else "MAPEXCLUDE"
        if routes.row_rules(name, parents) <= guard.rules or (parents and name[0] != guard.schema):
            return None
        if guard.parent in parents or any(
            routes.tells_apart(each, guard.parent) for each in (name, *parents)
        ):
            return None
        fix = (
            f"it has that one's columns, and may have been or become its partition: write such a {keyword} "
            f"for it too; or, to deliver it, a MAP that names {display_name(*(name, *parents)[-1])}"
        )
        return escape("table", name, keyword, guard.parent, fix)


def _may_have_had(shape: _Shape, columns: _Shape, parents: tuple[Name, ...]) -> bool:
    """Whether a table has the columns `shape`. One that is no partition may have gained more since DETACH."""
    return columns == shape or (len(shape) > 1 and not parents and columns > shape)


def escape(what: str, name: Name, keyword: str, other: Name, fix: str) -> YbxError:
    message = f"the {what} {display_name(*name)} would escape the {keyword} of {display_name(*other)}"
    return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
