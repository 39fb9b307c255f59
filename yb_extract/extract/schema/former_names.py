"""Remembers the names that columns had before they got a listed one, and where another column has taken one.

A former name is hidden too, for the backlog and for copies made before the rename. But a migration may give
it to a new column, which the file does not list.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from yb_extract.model.names import Name
from yb_extract.trail.state import Aliases

Pair = tuple[str, str]
"""A listed column, and another name of it."""


class FormerNames:
    """Marks some of the aliases in `Projections`. A method that may change it says whether it has."""

    def __init__(self, aliases: Aliases) -> None:
        self.marked = defaultdict[Name, set[Pair]](set)
        """The aliases that are only former names, under the table that has the alias."""
        for name, listed, alias in aliases.former:
            self.marked[name].add((listed, alias))
        self._taken = defaultdict[Name, dict[Pair, int]](dict)
        """The former names that another column of a table has, each with that table's relation id."""
        for name, listed, alias, relation_id in aliases.taken:
            self._taken[name][listed, alias] = relation_id

    def stored_marks(self) -> tuple[tuple[Name, str, str], ...]:
        return tuple(sorted((name, *pair) for name, pairs in self.marked.items() for pair in pairs))

    def stored_taken(self) -> tuple[tuple[Name, str, str, int], ...]:
        return tuple(sorted((n, *pair, id) for n, pairs in self._taken.items() for pair, id in pairs.items()))

    def among(self, family: Collection[Name], aliases: Mapping[Name, set[Pair]]) -> set[Pair]:
        """Return the aliases of these tables that are nothing but former names in all of them."""
        marked = {pair for name in family for pair in self.marked.get(name, ())}
        others = (aliases.get(name, set()) - self.marked.get(name, set()) for name in family if marked)
        return marked.difference(*others)

    def taken_in(self, lineage: Iterable[Name]) -> set[Pair]:
        return {pair for name in lineage for pair in self._taken.get(name, ())}

    def take(self, name: Name, relation_id: int, pairs: Iterable[Pair]) -> bool:
        new = {pair: relation_id for pair in pairs if pair not in self._taken.get(name, ())}
        if new:
            self._taken[name] |= new
        return bool(new)

    def follow_table(self, relation_id: int, old: Name, new: Name) -> bool:
        """Keep what is taken with the table that has the name `new`, and away from any other of that name."""
        has_others = any(id != relation_id for id in self._taken.get(new, {}).values())
        has_forgotten = has_others and self.forget(lambda name, _, id: name == new and id != relation_id)
        own = [pair for pair, id in self._taken.get(old, {}).items() if id == relation_id]
        return self.take(new, relation_id, own) or has_forgotten

    def forget(self, is_over: Callable[[Name, Pair, int], bool]) -> bool:
        over = [
            (n, pair)
            for n, pairs in self._taken.items()
            for pair, id in pairs.items()
            if is_over(n, pair, id)
        ]
        for name, pair in over:
            del self._taken[name][pair]
        return bool(over)
