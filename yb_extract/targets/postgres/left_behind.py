"""Keeps later masks and exclusions reaching the copies that have ended and kept their tables."""

from collections import defaultdict
from collections.abc import Iterable

from yb_extract.model.causes import GapCause
from yb_extract.model.names import Name
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


class LeftBehindCopies:
    """Finds such copies by their sources' ids, and by the names that they lost."""

    def __init__(self, copies: Iterable[TableCopy]) -> None:
        self._by_source: defaultdict[int | Name | None, dict[int, TableCopy]] = defaultdict(dict)
        for copy in copies:
            self.add(copy)

    def add(self, copy: TableCopy) -> None:
        """Note a copy, if it is left behind."""
        for source in (copy.provenance.relation_id, copy.lost_name) if _is_left_behind(copy) else ():
            self._by_source[source][id(copy)] = copy

    def replaced_copy(self, event: TableEvent) -> TableCopy | None:
        """Return the plain copy that the event's table had until another table took its name."""
        for copy in self._by_source.get(event.relation_id, {}).values():
            is_its = copy.departed_as and copy.departed_as[1] == f"pg_class:{event.relation_id}"
            is_plain = copy.mirrors_source and not (copy.layout.derivation or event.layout.derivation)
            if is_its and is_plain and copy.is_replaced and _is_left_behind(copy):
                return copy
        return None

    def follow(self, event: TableEvent) -> list[TableCopy]:
        """Pass a table's masks and exclusions to the copies that it or its name has left. Return them."""
        name = event.layout.qualified_name
        sources = (event.relation_id, name) if event.relation_id else ()
        known = (copy for source in sources for copy in self._by_source.get(source, {}).values())
        copies = [copy for copy in known if _is_left_behind(copy) and copy.source != name]
        for copy in copies:
            copy.begin_provenance()
            copy.provenance.follow(event)
        return copies


def _is_left_behind(copy: TableCopy) -> bool:
    """Tell whether a copy has ended and kept its table, while its source or its name may go on without it."""
    goes_on = copy.lost_name is not None or copy.cause is not GapCause.DROPPED
    return copy.state == TableState.NOT_CAPTURED and bool(copy.table_oid) and goes_on
