"""An Extract's status, from a running engine or from the trail alone. No I/O."""

import time

from yb_extract.extract import refresh
from yb_extract.extract.engine import Engine
from yb_extract.params.settings import ExtractSettings
from yb_extract.service.status import Status, TableStatus
from yb_extract.trail.position import Position
from yb_extract.trail.records import format_lsn
from yb_extract.trail.recovery import TrailEnd
from yb_extract.trail.state import Progress, Table, TableState, TrailState


def describe_trail(status: Status, end: TrailEnd) -> None:
    """What the running process alone can know, such as tables that are not captured, is kept."""
    uncaptured = [table for table in status.tables if table.state == TableState.NOT_CAPTURED]
    _describe(status, end.state, end.progress, (end.header.sequence, end.whole_offset))
    captured = {(table.schema, table.table) for table in status.tables}
    status.tables += [table for table in uncaptured if (table.schema, table.table) not in captured]
    age_seconds = round(max(0, time.time() - end.progress.commit_micros / 1e6), 3)
    status.lag_seconds = age_seconds if end.state.registration else None


def describe_engine(status: Status, engine: Engine, settings: ExtractSettings) -> None:
    state, progress, loader = engine.sink.written_state, engine.sink.durable, engine.loader
    _describe(status, state, progress, engine.sink.durable_place)
    status.node = engine.server.control.node
    status.confirmed_lsn = (
        format_lsn(engine.pump.confirmed_lsn) if engine.pump.confirmed_lsn else status.confirmed_lsn
    )
    # Between two heartbeats nothing is outstanding, so that time is no lag.
    behind = engine.server.seconds_since(progress.commit_micros) - settings.heartbeat_seconds
    status.lag_seconds = round(max(behind, engine.clock.round_trip_seconds), 3)
    for table, shown in zip(state.tables.values(), status.tables, strict=True):
        if table.load:
            shown.percent, shown.seconds_left = loader.estimate(table)
        failure = loader.failures.get(table.relation_id)
        detail = loader.too_big.get(table.relation_id) or engine.load_obstacles.get(table.relation_id)
        if failure:
            shown.reason = f"{failure.message}; {failure.fix}"
        elif detail:
            shown.reason = f"{shown.reason}; {detail}" if shown.reason else detail
    for entry in engine.watcher.reading.tables.values():
        if entry.relation_id not in state.tables and engine.scope.selection.wants(entry.lineage):
            found = engine.scope.obstacle(entry)
            shown_state = TableState.NOT_CAPTURED if found else TableState.WAITING
            status.tables.append(TableStatus(*entry.name, shown_state, str(found or "it is about to join")))


def _describe(status: Status, state: TrailState, progress: Progress, place: tuple[int, int]) -> None:
    registration = state.registration
    status.source = str(registration.source) if registration else None
    status.slot = registration.slot.name if registration else None
    status.position = str(Position(*place, 0))
    status.durable_lsn = format_lsn(progress.resume_lsn)
    status.tables = [_table_status(table, state) for table in state.tables.values()]


def _table_status(table: Table, state: TrailState) -> TableStatus:
    layout, registration = table.layout, state.registration
    shown = TableStatus(
        layout.schema, layout.table, table.state, table.reason, layout.number, table.partition_of
    )
    shown.loaded_rows = table.load.rows if table.load else None
    if registration is None:
        shown.state, shown.reason = TableState.STALE, "the Extract is not registered"
    elif closes := refresh.window_end_micros(table, registration):
        shown.reason += "; it waits for YugabyteDB's next publication refresh"
        shown.seconds_left = round(max(0, closes / 1e6 - time.time()), 1)
    elif table.published_micros:
        shown.reason += "; it waits for cdcsdk_enable_dynamic_table_support to be turned on"
    return shown
