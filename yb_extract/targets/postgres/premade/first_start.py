"""Decides, before a Replicat's first record, where its premade, empty tables enter the trail's history.

The decision is committed at once, together with a copy for each table that is bound to the target's columns.
So later DDL is followed even while a table still waits for its load.
"""

import asyncio
import logging
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout, display_name
from yb_extract.model.names import Name
from yb_extract.model.records import StructureEvent, TableEvent
from yb_extract.model.structure import RELATIONS, Kind
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.postgres.structure.reader import read_structure
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.later_blocks import find_block
from yb_extract.replicat.table_condition import stale
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.applier import Applier
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.premade.fit import Fit, History
from yb_extract.targets.postgres.premade.start_point import StartPoint
from yb_extract.targets.postgres.schema import column_binding
from yb_extract.targets.postgres.schema.creation import MOST_TABLES_AT_ONCE
from yb_extract.targets.postgres.structure.links import LinkStore
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail import Position, TrailReader
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

_TABLES = f"""
    SELECT nspname, relname, has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p') AND relpersistence <> 't'
      AND nspname <> '{SCHEMA}'"""


class TrailOutline:
    """What one pass over a trail's events shows, before the target is read."""

    def __init__(self, replicat: ReplicatGroup) -> None:
        layouts: dict[Name, Layout] = {}
        names, structures = set[Name](), 0
        self.has_changes = False
        self.last: Position | None = None
        for event in TrailReader(replicat.settings.trail, keys=replicat.keys).history():
            self.last = event.position
            if isinstance(event, StructureEvent):
                kinds = (*RELATIONS, Kind.SEQUENCE)
                names |= {o.qualified_name for o in event.structure if o.kind in kinds}
                structures += 1
            else:
                is_same = layouts.setdefault(event.layout.qualified_name, event.layout) == event.layout
                self.has_changes |= not is_same or event.state == TableState.NOT_CAPTURED
        self.has_changes |= structures > 1
        self.targets = _targets(replicat, names | layouts.keys())
        """The target's name for each mapped table, view and sequence that the source has ever had."""


async def choose_start(server: TargetServer, applier: Applier) -> None:
    """Store a `StartPoint` and the copies, if the target's tables are empty and the source has changed."""
    replicat, connection = applier.replicat, server.connection
    rows = await connection.query(_TABLES)
    readable = {(schema or "", name or ""): may == "t" for schema, name, may in rows}
    probed = await asyncio.to_thread(_recent_targets, replicat) if readable else set()
    if probed.isdisjoint(readable) or await _may_have_rows(connection, readable, probed):
        return
    for may_wait in (True, False):
        outline = await asyncio.to_thread(TrailOutline, replicat)
        premade = outline.targets & readable.keys()
        if not premade or await _may_have_rows(connection, readable, premade - probed):
            return
        tables = await catalog.read_tables(connection, server.dialect, premade)
        history = History(
            replicat.routes, tables, await read_structure(connection, server.dialect, outline.targets)
        )
        fit = await asyncio.to_thread(
            history.fit, TrailReader(replicat.settings.trail, keys=replicat.keys).history()
        )
        if fit.distance.has_same_tables or not may_wait:
            break
        # The target may be newer than the trail's end.
        await find_block(replicat.trail, outline.last, replicat.settings.timeout_seconds / 2, lambda _: False)
    if outline.has_changes or fit.skipped:
        await _store(applier, connection, fit, tables)


def _recent_targets(replicat: ReplicatGroup) -> set[Name]:
    """Return the targets of the tables in the trail's last file, which costs far less than all its files."""
    events = TrailReader(
        replicat.trail.file(max(replicat.trail.sequences())), keys=replicat.keys
    ).table_events()
    return _targets(replicat, {event.layout.qualified_name for event in events})


def _targets(replicat: ReplicatGroup, sources: Collection[Name]) -> set[Name]:
    return {route.target for name in sources if (route := replicat.routes.route(name))}


async def _may_have_rows(connection: Connection, readable: dict[Name, bool], targets: set[Name]) -> bool:
    """Tell whether one of these tables has a row, or may not be read."""
    names = sorted(targets & readable.keys())
    if not all(map(readable.get, names)):
        return True
    for start in range(0, len(names), MOST_TABLES_AT_ONCE):
        some = names[start : start + MOST_TABLES_AT_ONCE]
        tests = " OR ".join(f"EXISTS (SELECT FROM {sql.name(*name)})" for name in some)
        if await connection.query(f"SELECT WHERE {tests}"):
            return True
    return False


async def _store(applier: Applier, connection: Connection, fit: Fit, tables: dict[Name, TargetTable]) -> None:
    store, copies = applier.store, list(_copies(applier.replicat, fit, tables))
    held = [copy for copy in copies if copy.source in fit.skipped and copy.state == TableState.STALE]
    if kept := next((copy for copy in held if copy.target and copy.layout.keeps_rows), None):
        reason = "the Extract ignores its deletes or truncates, so a load would not bring all its rows"
        log.warning(
            "the trail is applied from its oldest layouts, because of %s: %s", kept.layout.name, reason
        )
        return
    links = LinkStore(connection, store)
    _, progress = await links.read()
    start = StartPoint(fit.structure, tuple((name, position) for name, (position, _) in fit.skipped.items()))
    statements = links.write({}, replace(progress, start=start))
    statements += [store.write_copies(copies)] if copies else []
    if counts := {copy.source: RowChecksum() for copy in copies if copy.table_oid}:
        statements.append(store.write_own_rows(counts))
    await applier.commit(statements, None)
    if names := sorted(display_name(*copy.source) for copy in held if copy.target):
        log.info("the target is newer than the trail's start, so these wait for a load: %s", ", ".join(names))


def _copies(replicat: ReplicatGroup, fit: Fit, tables: dict[Name, TargetTable]) -> Iterator[TableCopy]:
    """Yield the copies of the premade tables, and of the others whose first records are skipped."""
    events: dict[Name, TableEvent] = fit.first | {name: event for name, (_, event) in fit.skipped.items()}
    for name, event in events.items():
        route, is_skipped = replicat.routes.route(name, event.partition_of), name in fit.skipped
        table = tables.get(route.target) if route else None
        copy = TableCopy(event.layout, route.target if route else None, partition_of=event.partition_of)
        if event.state == TableState.NOT_CAPTURED:
            if event.cause in (GapCause.INELIGIBLE, GapCause.NOT_SELECTED):
                copy.enter(copy.condition.after(event))
                yield copy
            continue
        if is_skipped:
            copy.enter(stale("its target is newer than its earlier rows in the trail, so it needs a load"))
        elif not event.is_empty:
            copy.enter(stale("its target lacks the rows that it had when its capture began"))
        is_bound = table is not None and not column_binding.lost_columns(copy, table)
        if table and is_bound:
            column_binding.settle(copy, table, {})
            copy.table_oid, copy.owes_ddl = table.oid, True
        if is_skipped or is_bound:
            yield copy
