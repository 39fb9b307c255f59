"""Where a Replicat sends each table. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from yb_extract.params.names import Name, TablePattern


@dataclass(frozen=True)
class MapRule:
    source: TablePattern
    target: TablePattern
    key_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Route:
    target: Name
    key_columns: tuple[str, ...] = ()
    """Empty where the source's own key serves."""


class TableMap:
    def __init__(self, rules: Iterable[MapRule], excluded: Iterable[TablePattern]) -> None:
        self._rules = sorted(rules, key=lambda rule: rule.source.exact is None)
        self._excluded = list(excluded)

    def mentions(self, name: Name) -> bool:
        return any(pattern.matches(name) for pattern in [*(r.source for r in self._rules), *self._excluded])

    def route(self, name: Name) -> Route | None:
        """A rule that names the table beats any wildcard, and among wildcards the first wins."""
        rule = next((rule for rule in self._rules if rule.source.matches(name)), None)
        if rule is None or any(pattern.matches(name) for pattern in self._excluded):
            return None
        return Route(rule.target.filled_with(name), rule.key_columns)
