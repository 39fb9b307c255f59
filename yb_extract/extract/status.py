"""Fills in the status of a running Extract."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from yb_extract.daemon.monitoring.offline_status import describe_state
from yb_extract.daemon.monitoring.status import Status, TableStatus
from yb_extract.daemon.monitoring.verdict import NO_SUCH_TABLE
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema.eligibility import IS_NAMED
from yb_extract.extract.schema.projection import Obstacle
from yb_extract.extract.session import Session
from yb_extract.model.causes import GapCause
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.records import format_lsn
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.trail.state import TableState
from yb_extract.trail.writer import TrailWriter

_WAS_CAPTURED = "it was captured before"


class Totals:
    """Adds up what a process has written to the trail, over all of its sessions."""

    def __init__(self) -> None:
        self._latest: tuple[Recorder, TrailWriter] | None = None
        self._earlier: defaultdict[Name, Counter[str]] = defaultdict(Counter)
        self._earlier_fsyncs, self._earlier_fsync_seconds = 0, 0.0

    def begin_session(self, recorder: Recorder, writer: TrailWriter) -> None:
        """Add the previous session's counts to the totals, and start counting this one.

        Only now is it known where that session ended, since a write that failed may have reached the disk.
        """
        if self._latest:
            last_recorder, last_writer = self._latest
            durable_lsn = max(last_writer.durable.commit_lsn, recorder.resumed.commit_lsn)
            for name, counts in last_recorder.durable_counts(durable_lsn).items():
                self._earlier[name].update(counts)
            self._earlier_fsyncs += last_writer.fsyncs
            self._earlier_fsync_seconds += last_writer.fsync_seconds
        self._latest = recorder, writer

    def describe(self, status: Status) -> None:
        assert self._latest, "a session has begun"
        recorder, writer = self._latest
        status.fsyncs = self._earlier_fsyncs + writer.fsyncs
        status.fsync_seconds = self._earlier_fsync_seconds + writer.fsync_seconds
        latest = recorder.durable_counts(writer.durable.commit_lsn)
        for table in status.tables:
            counts = latest.get(name := (table.schema, table.table), {})
            if earlier := self._earlier.get(name):
                counts = {what: count + counts.get(what, 0) for what, count in earlier.items()}
            table.counts = {what: count for what, count in counts.items() if what != "bytes"}
            table.bytes = counts.get("bytes", 0)


def describe_session(status: Status, session: Session) -> None:
    """Fill in the status from a running session. Tables are shown as the trail on disk has them."""
    # The trail lists the tables that left under this slot. Only the last status has those of an earlier slot.
    was_captured = {(t.schema, t.table) for t in status.tables if t.layout or t.problem == _WAS_CAPTURED}
    was_captured.update(entry[0] for entry in session.recorder.state.choices.aliases.last_captured)
    announced = {table.name: table for table in session.flusher.written_state.departed.values()}
    was_captured.update(name for name, table in announced.items() if table.layout.columns)
    missed = {name for name, table in announced.items() if table.cause is GapCause.INELIGIBLE}
    state, progress, loads = session.flusher.written_state, session.flusher.durable, session.loads
    if session.has_made_progress and status.position != str(Position(*session.flusher.durable_place, 0)):
        status.slot_read_at = time.time()
    flags = session.publisher.flags
    status.slot_retention_seconds = flags.log_retention_seconds or status.slot_retention_seconds
    status.catalog_history_seconds = flags.catalog_history_seconds or status.catalog_history_seconds
    describe_state(status, state, progress, session.flusher.durable_place)
    status.at_work = session.is_healthy
    status.slot_retained_bytes = session.retained_bytes
    status.node = session.server.control.node
    if session.receiver.confirmed_lsn:
        status.confirmed_lsn = format_lsn(session.receiver.confirmed_lsn)
    # Between two heartbeats nothing is outstanding, so that time is no lag.
    lag_seconds = session.server.seconds_since(progress.commit_micros) - session.settings.heartbeat_seconds
    status.lag_seconds = round(max(lag_seconds, session.heartbeat.round_trip_seconds), 3)
    for table, shown in zip(state.tables.values(), status.tables, strict=True):
        if table.load:
            shown.percent, shown.seconds_left = loads.estimate(table)
        failure = loads.failures.get(table.relation_id)
        detail = loads.too_big.get(table.relation_id) or loads.waiting_for.get(table.relation_id)
        if failure:
            shown.reason = f"{failure.message}; {failure.fix}"
        elif detail:
            shown.reason = f"{shown.reason}; {detail}" if shown.reason else detail
    for entry, obstacle in absent_tables(session):
        if obstacle is None:
            status.tables.append(TableStatus(*entry.name, TableState.WAITING, "it is about to join"))
            continue
        status.tables.append(absent := TableStatus(*entry.name, TableState.NOT_CAPTURED, str(obstacle)))
        absent.problem = session.eligibility.why_needed(entry)
        if entry.name in was_captured or (entry.name in missed and not absent.problem):
            absent.problem = _WAS_CAPTURED
    for name in _missing_tables(session):
        status.tables.append(TableStatus(*name, TableState.NOT_CAPTURED, NO_SUCH_TABLE, problem=IS_NAMED))


def _missing_tables(session: Session) -> list[Name]:
    """Return the tables that a TABLE statement names and the source lacks, except those it has dropped."""
    state, eligibility = session.flusher.written_state, session.eligibility
    named = {name for p in session.settings.tables if (name := p.exact) and eligibility.tracker.is_gone(name)}
    dropped = (table for table in state.departed.values() if table.cause is not GapCause.RENAMED)
    named -= {name for table in (*state.tables.values(), *dropped) for name in table.lineage}
    return sorted(name for name in named if eligibility.selection.wants([name]))


def absent_tables(session: Session) -> Iterator[tuple[CatalogTable, Obstacle | None]]:
    """Yield each table that the parameter file selects and the trail lacks, with its obstacle if any."""
    captured = session.flusher.written_state.tables
    for entry in session.poller.reading.tables.values():
        if entry.relation_id not in captured and session.eligibility.selection.wants(entry.lineage):
            yield entry, session.eligibility.obstacle(entry)
