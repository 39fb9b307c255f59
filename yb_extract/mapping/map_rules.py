"""Says which copies a Replicat makes of each table.

The MAPs that name a table apply to it. If there are none, those with the first matching wildcard do. The
first of them that changes nothing gives the plain copy, and every other target is a derived table.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from yb_extract.mapping.row_rules import NO_RULES, RowRules
from yb_extract.mapping.table_mapping import TableMapping
from yb_extract.model.derived import derived_name, is_derived, mapped_parents, source_of
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name, PatternIndex, PatternSet, TablePattern
from yb_extract.model.records import ChangeOp
from yb_extract.model.refusals import Response

_CACHED_TABLES = 100_000


@dataclass(frozen=True)
class FailurePolicy:
    """What HANDLECOLLISIONS and REPERROR say for one MAP."""

    handles_collisions: bool = False
    responses: tuple[tuple[str, Response], ...] = ()
    """Each SQLSTATE or DEFAULT, with its response. A later one wins."""

    def response_to(self, sqlstate: str) -> Response:
        """Say what becomes of a row that fails with this SQLSTATE, or this number of RAISEERROR."""
        responses = dict(self.responses)
        return responses.get(sqlstate, responses.get("DEFAULT", "ABEND"))

    @property
    def keeps_exceptions(self) -> bool:
        return any(response.endswith("EXCEPTION") for _, response in self.responses)


@dataclass(frozen=True)
class MapRule:
    """One MAP statement, with the switches that were in force for it."""

    source: TablePattern
    target: TablePattern
    key_columns: tuple[str, ...] = ()
    rows: RowRules = field(default_factory=RowRules)
    ignored: frozenset[str] = frozenset()
    """The operations that are left out: any of insert, update, delete and truncate."""
    converts: tuple[tuple[ChangeOp, ChangeOp], ...] = ()
    """Each operation that is written as another."""
    soft_delete: str = ""
    inserts_missing_updates: bool = False
    failures: FailurePolicy = FailurePolicy()
    omits_children: bool = False
    """Whether NOINHERIT says that a derived table need not return the rows of inheritance children."""

    @property
    def transforms(self) -> bool:
        """Whether its target gets anything other than the source's rows and changes."""
        return bool(
            self.rows or self.ignored or self.converts or self.soft_delete or self.inserts_missing_updates
        )

    @property
    def needs_whole_rows(self) -> bool:
        """Whether a derived table needs the whole old and new row of each change."""
        reads_rows = self.rows.filters or self.rows.columns or self.key_columns
        return bool(reads_rows or self.converts or self.soft_delete or self.inserts_missing_updates)

    @property
    def is_history(self) -> bool:
        return "insert" in dict(self.converts).values()


@dataclass(frozen=True)
class Route:
    """What the MAP statements say of one copy of a table, whatever its layout."""

    target: Name
    key_columns: tuple[str, ...] = ()
    """A plain copy's KEYCOLS. Empty if the layout's own key is used, as a derived table's always is."""
    allows_rounding: bool = False
    failures: FailurePolicy = field(default=FailurePolicy(), compare=False)
    rules: tuple[MapRule, ...] = ()
    """A derived table's MAP. Under ALLOWDUPTARGETMAP there may be several, each for other operations."""
    parent: Name | None = None
    """The partitioned table whose MAP this is, if that gathers its partitions in one target."""

    @property
    def is_derived(self) -> bool:
        return bool(self.rules)

    @property
    def is_history(self) -> bool:
        return any(rule.is_history for rule in self.rules)

    @property
    def soft_delete(self) -> str:
        return next((rule.soft_delete for rule in self.rules if rule.soft_delete), "")

    @property
    def omits_children(self) -> bool:
        return any(rule.omits_children for rule in self.rules)

    @property
    def selects_events(self) -> bool:
        """Whether switches make the copy depend on what happened to the source, and not only on its rows."""
        return any(rule.ignored or rule.converts for rule in self.rules)

    @property
    def takes_truncates(self) -> bool:
        """Whether a TRUNCATE reaches the target. UPDATEDELETES has no rows to make its updates from."""
        converts_deletes = any(dict(rule.converts).get("delete") == "update" for rule in self.rules)
        return self.rule_for("truncate") is not None and not converts_deletes

    def rule_for(self, operation: str) -> MapRule | None:
        """Return the derived table's MAP that takes an operation.

        Loaded rows count as inserts. Only a history can do without them, since a load replaces other rows.
        """
        if operation == "load":
            return self.rule_for("insert") or (None if self.is_history else self.rules[0])
        return next((rule for rule in self.rules if operation not in rule.ignored), None)

    def mapping(self, layout: Layout) -> TableMapping:
        """Return the key of a layout as the target gets it."""
        return TableMapping(layout, self.key_columns)


class TableMap:
    """Finds the routes of a table's copies.

    With `gathers_partitions`, the partitions of a table with a derived copy all go to that copy's target.
    """

    def __init__(
        self,
        rules: Iterable[MapRule],
        excluded: Iterable[TablePattern],
        *,
        allows_rounding: bool = False,
        gathers_partitions: bool = True,
    ) -> None:
        rules = list(dict.fromkeys(rules))
        self._allows_rounding, self._gathers_partitions = allows_rounding, gathers_partitions
        self._rules = PatternIndex((rule.source, rule) for rule in rules)
        self.excludes = PatternSet(excluded).matches
        patterns = {rule.source.exact or rule.source.sample for rule in rules}
        self.has_derived = len(patterns) < len(rules) or any(rule.transforms for rule in rules)
        """Whether any table may have a derived copy."""
        self.may_need_whole_rows = self.has_derived and any(rule.needs_whole_rows for rule in rules)
        self.copies = lru_cache(_CACHED_TABLES)(self._copies)

    @cached_property
    def named_for_derived_copies(self) -> set[Name]:
        """The source tables that a MAP names exactly, and that have a derived copy."""
        return {name for name in self._rules.exact if any(map(is_derived, self._own_copies(name)))}

    def mentions(self, name: Name) -> bool:
        return self._rules.matches(name) or self.excludes(name)

    def is_chosen(self, name: Name) -> bool:
        """Tell whether a MAP names this very table, or a MAPEXCLUDE matches it."""
        return name in self._rules.exact or self.excludes(name)

    def tells_apart(self, name: Name, parent: Name) -> bool:
        """Tell whether a MAP matches a table by more than a wildcard that its parent's name fits too."""
        sources = (rule.source for rule in self._rules.matching([name]))
        return any(source.exact or not source.matches((name[0], parent[1])) for source in sources)

    def unmatched(self, names: Collection[Name]) -> list[Name]:
        """Return the source names in MAP statements that match none of these tables.

        Wildcard MAPs are returned only if no MAP or MAPEXCLUDE matches any of the tables, and no exact name
        is missing.
        """
        missing = [name for name in self._rules.exact if name not in names and not self.excludes(name)]
        if missing or not names or any(map(self.mentions, names)):
            return missing
        return [(source.schema.spelling, source.table.spelling) for source, _ in self._rules.wild]

    def rules(self, name: Name) -> Sequence[MapRule]:
        """Return the MAPs that apply to a table by its own name."""
        found = [] if self.excludes(name) else self._rules.exact.get(name) or self._rules.matching([name])
        return [rule for rule in found if rule.source.sample == found[0].source.sample]

    def route(self, name: Name, parents: tuple[Name, ...] = ()) -> Route | None:
        """Return the route of a source table's plain copy, or of a derived table."""
        if is_derived(name):
            return self.copies(source_of(name), mapped_parents(name)).get(name)
        return self.copies(name, parents).get(name)

    def row_rules(self, name: Name, parents: tuple[Name, ...] = ()) -> set[RowRules]:
        """Return what each of a table's copies does to rows. It is `NO_RULES` for a plain one."""
        routes = self.copies(name, parents).values()
        return {rows for route in routes for rows in [rule.rows for rule in route.rules] or [NO_RULES]}

    def needs_whole_rows(self, name: Name, parents: tuple[Name, ...] = ()) -> bool:
        routes = self.copies(name, parents).values()
        return any(rule.needs_whole_rows for route in routes for rule in route.rules)

    def _copies(self, name: Name, parents: tuple[Name, ...] = ()) -> dict[Name, Route]:
        """Return the route of each of a table's copies, by the copy's name. The plain one has the table's.

        `parents` are the tables that it is a partition of, the nearest first. Where their derived copies take
        its rows, a wildcard gives it a plain copy only if they have one too.
        """
        own = self._own_copies(name)
        if not (parents and self.has_derived and self._gathers_partitions) or self.excludes(name):
            return own
        mapped = [parent for parent in parents if self.rules(parent)]
        owners = [parent for parent in mapped if parent in self._rules.exact or parent == mapped[-1]]
        inherited = {
            derived_name(name, route.target, owner): replace(route, parent=owner)
            for owner in owners
            for route in self.copies(owner).values()
            if route.is_derived
        }
        if inherited and name not in self._rules.exact:
            own = {name: own[name]} if name in own and any(map(self.route, owners)) else {}
        return own | inherited

    def _own_copies(self, name: Name) -> dict[Name, Route]:
        by_target: defaultdict[Name, list[MapRule]] = defaultdict(list)
        for rule in self.rules(name):
            by_target[rule.target.filled_with(name)].append(rule)
        copies: dict[Name, Route] = {}
        for target, rules in by_target.items():
            route = Route(target, (), self._allows_rounding, rules[0].failures)
            if name in copies or any(rule.transforms for rule in rules):
                copies[derived_name(name, target)] = replace(route, rules=tuple(rules))
            else:
                copies[name] = replace(route, key_columns=rules[0].key_columns)
        return copies
