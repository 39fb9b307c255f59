"""Finds which columns a MAP's names mean in a table that it meets anew.

A MAP follows its columns through renames. So it must carry them over to a renamed table, a new partition, and
a trail that has lost its records of them.
"""

from collections import defaultdict
from collections.abc import Collection
from operator import attrgetter

from msgspec.structs import replace

from yb_extract.mapping.derived_table import (
    DerivedTable,
    after_lost_renames,
    fingerprint_of,
    is_rebuilt,
    numbering_table,
)
from yb_extract.mapping.map_rules import Route
from yb_extract.model.derived import Derivation, derived_name, ended_name, has_ended, source_of
from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


class FollowedRenames:
    """Shares a `MappingStage`'s stored derivations."""

    def __init__(self, stored: dict[Name, Derivation]) -> None:
        self._stored = stored
        in_order = sorted((each for each in stored.values() if each.since), key=attrgetter("since"))
        self._by_relation = {(each.relation_id, each.fingerprint): _with_renames(each) for each in in_order}
        """What each MAP last knew of each source table, whatever its name and its TARGET were."""
        self._partitions: defaultdict[Name, set[Name]] = defaultdict(set)
        """The partitions that have been seen under each root."""

    def meet(self, event: TableEvent) -> None:
        if event.partition_of:
            self._partitions[event.partition_of[-1]].add(event.layout.qualified_name)

    def note(self, table: DerivedTable) -> None:
        """Remember what a copy has followed."""
        self._stored[table.name] = derivation = table.derivation
        self._by_relation[derivation.relation_id, derivation.fingerprint] = derivation

    def begin(
        self, route: Route, stored: Derivation | None, event: TableEvent, *, is_resumed: bool
    ) -> DerivedTable:
        """Compile a copy for a layout that does not follow from the one before, as a table's first."""
        source, relation_id = event.layout, numbering_table(route, event.layout, event.relation_id)
        sibling = self._of_same_table(route, stored, source, relation_id)
        name = derived_name(source.qualified_name, route.target, route.parent)
        former = stored or self._stored.get(ended_name(name))
        if former and source.columns and relation_id and former.relation_id not in (0, relation_id):
            former = _with_renames(former)
            sibling = sibling or (former if is_rebuilt(route, former, source) else None)
            if stored:  # its table's drop may have been lost
                stored = self._stored[name] = without_renames(former)
        if not (sibling or (is_resumed and stored and not stored.problem)):
            sibling = latest_sibling(route, source, self._stored, self._relatives(event))
        if stored and event.state != TableState.NOT_CAPTURED:
            stored = replace(stored, last_renamed=())
        table = DerivedTable(route, source, stored, sibling).starting_at(event.position, event.relation_id)
        if not (stored or is_resumed):  # a table's first event says itself whether rows are missing
            table.gap_reason = table.problem
        return table

    def _of_same_table(
        self, route: Route, stored: Derivation | None, source: Layout, relation_id: int
    ) -> Derivation | None:
        """Return what this MAP has followed of the table under any name, with the renames that were lost."""
        key = relation_id, fingerprint_of(route, source)
        is_own = stored and (stored.relation_id, stored.fingerprint) == key and not stored.last_renamed
        known = stored if is_own else self._by_relation.get(key)
        return (after_lost_renames(route, known, source) or known) if known and relation_id else None

    def _relatives(self, event: TableEvent) -> set[Name]:
        """Return the sources that have had the same columns as the event's table, itself included."""
        partitions = self._partitions[event.partition_of[-1]] if event.partition_of else ()
        return {event.layout.qualified_name, *filter(None, [event.renamed_from]), *partitions}


def latest_sibling(
    route: Route, source: Layout, stored: dict[Name, Derivation], relatives: Collection[Name] = ()
) -> Derivation | None:
    """Return the latest copy, by this or an ended MAP, that has followed renames to this table's names."""
    present, found = set(source.column_names), []
    root = numbering_table(route, source, 0)
    for name, each in stored.items():
        if not ((renamed := each.renamed or each.last_renamed) and (since := each.since)):
            continue
        derivation = replace(each, renamed=renamed)
        is_partition = route.parent and name == derived_name(source_of(name), route.target, route.parent)
        if is_partition and root and derivation.relation_id not in (0, root):
            is_partition = is_rebuilt(route, derivation, source)
        is_relative = source_of(name) in relatives and present.isdisjoint(dict(renamed))
        is_relative = is_relative and (
            has_ended(name) or derivation.fingerprint == fingerprint_of(route, source)
        )
        if (
            (is_partition or is_relative)
            and not derivation.problem
            and present.issuperset(dict(renamed).values())
        ):
            found.append((since, derivation))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _with_renames(derivation: Derivation) -> Derivation:
    return replace(derivation, renamed=derivation.renamed or derivation.last_renamed, last_renamed=())


def without_renames(derivation: Derivation) -> Derivation:
    return replace(derivation, renamed=(), last_renamed=derivation.renamed)
