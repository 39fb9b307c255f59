"""Pairs each mapped table with what the target has of it, for `check`, `schema diff` and `compare`."""

from dataclasses import dataclass

from yb_extract.mapping.derived_table import DerivedTable
from yb_extract.mapping.map_rules import Route
from yb_extract.replicat.derived_tables import at_trail_end
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.checkpoint import CheckpointStore
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.heirs import find_heirs
from yb_extract.targets.postgres.schema import column_binding
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail.state import Table


@dataclass(frozen=True)
class MappedTable:
    """One copy of a table of the trail: its route, its stored state, and its target table if that exists."""

    source: Table
    route: Route
    copy: TableCopy
    table: TargetTable | None
    derived: DerivedTable | None = None


async def read_mapped_tables(
    replicat: ReplicatGroup, server: TargetServer, tables: list[Table]
) -> list[MappedTable]:
    """Read each mapped table's stored state and target table, and apply the trail's last layout in memory."""
    store = CheckpointStore(server.connection, replicat.name)
    copies = {} if await store.missing_tables() else await store.read_copies()
    stored = {name: copy.derivation for name, copy in copies.items() if copy.layout.derivation}
    routed: list[tuple[Table, Route, DerivedTable | None]] = []
    for source in tables:
        if route := replicat.routes.route(source.name, source.partition_of):
            routed.append((source, route, None))
        routed += ((source, derived.route, derived) for derived in at_trail_end(replicat, source, stored))
    found = await catalog.read_tables(
        server.connection, server.dialect, {route.target for _, route, _ in routed}
    )
    pairs = []
    copies |= {heir.source: heir for _, heir in find_heirs(copies, replicat.routes)}
    for source, route, derived in routed:
        layout, table = derived.layout if derived else source.layout, found.get(route.target)
        copy = copies.get(layout.qualified_name, TableCopy(layout, route.target))
        if derived and derived.gap_reason and layout.qualified_name in copies:
            copy.enter(copy.condition.after_losing_rows(derived.gap_reason))
        if copy.target != route.target:
            copy.reroute(route.target)
        if table and copy.table_oid not in (0, table.oid):
            column_binding.renumber(copy, table)
        copy.take_layout(layout)
        pairs.append(MappedTable(source, route, copy, table, derived))
    return sorted(pairs, key=lambda pair: pair.source.name)
