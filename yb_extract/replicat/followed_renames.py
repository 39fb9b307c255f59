"""Finds which columns a MAP's names mean in a table that it meets anew.

A MAP follows its columns through renames. So it must carry them over to a renamed table, a new partition, and
a trail that has lost its records of them.
"""

from collections.abc import Collection
from operator import attrgetter

from msgspec.structs import replace

from yb_extract.mapping.derived_table import DerivedTable, fingerprint_of
from yb_extract.mapping.followed_columns import LaterName, after_lost_renames, joined
from yb_extract.mapping.map_rules import Route
from yb_extract.model.derived import Derivation, derived_name, ended_name, has_ended, source_of
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.later_names import LaterNames
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


class FollowedRenames:
    """Shares a `MappingStage`'s stored derivations."""

    def __init__(self, replicat: ReplicatGroup, stored: dict[Name, Derivation]) -> None:
        self._replicat, self._stored = replicat, stored
        self._later_names: LaterNames | None = None
        self._by_relation: dict[tuple[int, str], Derivation] = {}
        """What each MAP last knew of each source table and each topmost parent, whatever their names."""
        for each in sorted((each for each in stored.values() if each.since), key=attrgetter("since")):
            self._index(_with_renames(each))

    def _later_names_of(self, event: TableEvent) -> dict[str, LaterName]:
        """Read ahead only once. Whatever the trail gains after that is newer than the MAPs."""
        if self._later_names is None:
            self._later_names = LaterNames(self._replicat.events_after(event.position))
        return self._later_names.of(event)

    def _index(self, derivation: Derivation) -> None:
        for relation_id in filter(None, (derivation.relation_id, derivation.root_id)):
            self._by_relation[relation_id, derivation.fingerprint] = derivation

    def note(self, table: DerivedTable) -> None:
        """Remember what a copy has followed."""
        self._stored[table.name] = table.derivation
        self._index(table.derivation)

    def begin(
        self, route: Route, stored: Derivation | None, event: TableEvent, *, is_resumed: bool
    ) -> DerivedTable:
        """Compile a copy for a layout that does not follow from the one before, as a table's first."""
        source, sibling = event.layout, self._of_same_table(route, stored, event)
        is_same_table = sibling is not None
        if tree := self.of_new_tree(route, sibling, source):
            sibling = joined(sibling, tree) if sibling else tree
        name = derived_name(source.qualified_name, route.target, route.parent)
        former = stored or self._stored.get(ended_name(name))
        if former and source.columns and former.relation_id not in (0, event.relation_id):
            former = _with_renames(former)
            sibling = sibling or (former if _is_rebuilt(route, former, source) else None)
            if stored:  # its table's drop may have been lost
                stored = self._stored[name] = replace(without_renames(former), source_columns=(), awaited=())
        if not (sibling or (is_resumed and stored and not stored.problem)):
            names = {source.qualified_name, *filter(None, [event.renamed_from])}
            sibling = latest_sibling(route, source, self._stored, names)
        if sibling and not is_same_table:
            sibling = replace(sibling, source_columns=())
        if stored and event.state != TableState.NOT_CAPTURED:
            stored = replace(stored, last_renamed=())
        table = DerivedTable(route, source, stored, sibling, lambda: self._later_names_of(event))
        table.starting_at(event.position, event.relation_id)
        if not (stored or is_resumed):  # a table's first event says itself whether rows are missing
            table.gap_reason = table.problem
        return table

    def _of_same_table(self, route: Route, stored: Derivation | None, event: TableEvent) -> Derivation | None:
        """Return what this MAP has followed of the table under any name, with the renames that were lost."""
        key = event.relation_id, fingerprint_of(route, event.layout)
        is_own = stored and (stored.relation_id, stored.fingerprint) == key and not stored.last_renamed
        known = stored if is_own and event.relation_id else self._by_relation.get(key)
        return known and (after_lost_renames(route, known, event.layout) or known)

    def of_new_tree(self, route: Route, own: Derivation | None, source: Layout) -> Derivation | None:
        """Return what this MAP has followed in the partitioned table that a source has joined since `own`."""
        if not source.root_id or (own and own.root_id == source.root_id):
            return None
        known = self._by_relation.get((source.root_id, fingerprint_of(route, source)))
        return known and (after_lost_renames(route, known, source, by_root=True) or known)


def latest_sibling(
    route: Route, source: Layout, stored: dict[Name, Derivation], names: Collection[Name] = ()
) -> Derivation | None:
    """Return the latest copy, by this or an ended MAP, that has followed renames to this table's names.

    It is a copy of a fellow partition, of a table with one of the `names`, or of a partition whose parent has
    this table's very columns, as when it is filled before it is attached.
    """
    present, root_id, found = set(source.column_names), source.root_id, []
    fingerprint = fingerprint_of(route, source)
    for name, each in stored.items():
        if not ((renamed := each.renamed or each.last_renamed) and (since := each.since)):
            continue
        derivation = replace(each, renamed=renamed)
        is_partition = route.parent and name == derived_name(source_of(name), route.target, route.parent)
        if is_partition and root_id and each.root_id not in (0, root_id):
            is_partition = _is_rebuilt(route, derivation, source)
        is_same_map = each.fingerprint == fingerprint
        is_like = is_same_map and source.column_names == tuple(dict(each.root_columns).values())
        is_relative = is_like or source_of(name) in names or 0 != each.root_id == root_id
        is_relative = is_relative and present.isdisjoint(dict(renamed)) and (is_same_map or has_ended(name))
        if (is_partition or is_relative) and not each.problem and present.issuperset(dict(renamed).values()):
            found.append((since, derivation))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _is_rebuilt(route: Route, former: Derivation, source: Layout) -> bool:
    """Tell whether a new table has the names that the former one's renames involve, and in the same order.

    A column that an assignment has hidden counts wherever it stands, so that a doubt never reveals it.
    """
    rules = [rule.rows for rule in route.rules if rule.rows.column_map and rule.rows.column_map.uses_defaults]
    assigned = {each.target for rows in rules for each in rows.assignments}
    if any(was in assigned and now in source.column_names for was, now in former.renamed):
        return True
    involved = {name for pair in former.renamed for name in pair}
    before, now = (
        [name for _, name in columns if name in involved]
        for columns in (
            former.root_columns or former.source_columns,
            source.root_columns or source.numbered_columns,
        )
    )
    return bool(involved) and before == now


def _with_renames(derivation: Derivation) -> Derivation:
    return replace(derivation, renamed=derivation.renamed or derivation.last_renamed, last_renamed=())


def without_renames(derivation: Derivation) -> Derivation:
    return replace(derivation, renamed=(), last_renamed=derivation.renamed)
