"""Runs the capture over one connection, as concurrent tasks that all end when one does.

Each session starts from what the disk holds, so a reconnect and a restart after `kill -9` take the same
path, and nothing from a broken transaction can linger in memory.
"""

import asyncio
import logging
import math
from collections.abc import Collection, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Problems
from yb_extract.extract.choices_backup import ChoicesBackup
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.load.scheduler import LoadScheduler
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.request_handler import OperatorRequests, ReaderRequests
from yb_extract.extract.schema import drift
from yb_extract.extract.schema.catalog_poller import CatalogPoller
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.enum_labels import LabelChecker
from yb_extract.extract.schema.name_guard import NameGuard
from yb_extract.extract.schema.publication import Publisher
from yb_extract.extract.schema.relation_cache import RelationCache
from yb_extract.extract.slot import refresh_windows, resume_checks
from yb_extract.extract.slot.handover import SlotHandover
from yb_extract.extract.stream.barrier import Barrier, Heartbeat, HeartbeatFailed
from yb_extract.extract.stream.before_images.reader import RowReader
from yb_extract.extract.stream.before_images.repair import ImageRepair
from yb_extract.extract.stream.capture import Capture
from yb_extract.extract.stream.flusher import Flusher
from yb_extract.extract.stream.receiver import Receiver
from yb_extract.extract.stream.stream_checks import StreamChecks
from yb_extract.extract.table_states import TableStates
from yb_extract.model.layout import display_name
from yb_extract.postgres.dialects import gflags
from yb_extract.postgres.dialects.gflags import ClusterFlags
from yb_extract.postgres.replication.heartbeat_table import Token
from yb_extract.postgres.replication.publications import heartbeat_publication
from yb_extract.postgres.replication.slots import Slot, read_retained_bytes, read_slot
from yb_extract.postgres.replication.stream import ReplicationStream
from yb_extract.postgres.source_server import SourceServer
from yb_extract.trail import format as fmt
from yb_extract.trail.state import window_end_micros
from yb_extract.trail.withheld_tables import read_withheld

log = logging.getLogger(__name__)

_CAUGHT_UP_POLL_SECONDS = 0.02
_CATCH_UP_BEAT_SECONDS = 1
_CATALOG_POLL_BEATS = 2
_FLAG_POLL_SECONDS = 30
_RETAINED_POLL_SECONDS = 15
_LAST_CONFIRM_SECONDS = 1


class Session:
    """Builds the tasks of one session, runs them, and knows when the Extract has caught up."""

    def __init__(
        self,
        group: ExtractGroup,
        server: SourceServer,
        stream: ReplicationStream,
        recorder: Recorder,
        flusher: Flusher,
        claimed: Token,
        heartbeat_oid: int,
    ) -> None:
        settings, dialect = group.settings, server.dialect
        self.settings, self.server, self.recorder, self.flusher = settings, server, recorder, flusher
        self._stream = stream
        self.retained_bytes: int | None = None
        self._first_tables = dict(recorder.state.tables)
        self._states = states = TableStates(recorder)
        self.heartbeat = Heartbeat(server, group.name, claimed)
        self._barrier = barrier = Barrier(self.heartbeat, recorder, flusher)

        self.eligibility = eligibility = Eligibility(settings, dialect, recorder.state)
        self.publisher = Publisher(recorder, eligibility, server)
        self._trail = group.trail
        self._withheld = withheld = read_withheld(group.trail)
        eligibility.tracker.moves.guard_for_readers(withheld)
        self._relations = relations = RelationCache(states, eligibility, self.publisher.why_unpublished)
        catalog = eligibility.open_catalog()
        self.poller = poller = CatalogPoller(
            server, catalog, recorder, relations, self.publisher, barrier, eligibility
        )
        self._name_guard = NameGuard(
            server,
            [*eligibility.exclusions.patterns, *withheld],
            self.heartbeat,
            recorder,
            eligibility.tracker.moves.lies_under,
        )
        self._label_checker = LabelChecker(group.trail, states, barrier, poller)

        self._checks = checks = StreamChecks(recorder, group.name, heartbeat_oid, claimed)
        self._images = images = ImageRepair(states, eligibility.skips_changes)
        capture = Capture(
            states, relations, checks, dialect, None if dialect.has_reliable_old_tuples else images
        )
        row_reader = RowReader(images, poller)
        self.receiver = Receiver(stream, server, states, capture, barrier, flusher, poller, row_reader)

        self.loads = LoadScheduler(settings, server, states, capture, barrier, poller)
        handover = SlotHandover(server, eligibility, states, barrier, self.receiver, poller)
        queue = group.folder.requests
        self._operator_requests = OperatorRequests(queue, eligibility, states, barrier, poller, handover)
        self._backup = ChoicesBackup(
            server, group.name, self.heartbeat, flusher, self._operator_requests, eligibility
        )
        self._reader_requests = ReaderRequests(group.trail, states, barrier, poller)

    @property
    def has_made_progress(self) -> bool:
        return self.flusher.durable.commit_lsn != self.recorder.resumed.commit_lsn

    @property
    def is_healthy(self) -> bool:
        stalled_seconds = max(self._stream.silent_seconds, self.flusher.busy_seconds)
        return self.receiver.is_streaming and stalled_seconds < self.settings.timeout_seconds / 2

    def close(self) -> None:
        self.poller.close()
        self._name_guard.close()
        self._images.close()
        if self.recorder.spill:
            self.recorder.spill.close()

    def table_names(self) -> dict[int, str]:
        """Return the name of every table that this session has seen, by relation id."""
        known = {**self._first_tables, **self._states.tables}
        announced = {id: display_name(r.schema, r.table) for id, r in self._relations.announced.items()}
        return announced | {id: table.layout.name for id, table in known.items()} | self._states.retired

    async def start(self, slot: Slot, unseen_renames: Collection[int]) -> None:
        """Apply what has changed since the last session, and open the stream. See `UnseenRename`."""
        dialect, progress = self.server.dialect, self.recorder.resumed
        self._relations.retire_unselected()
        await self._name_guard.check()
        if dialect.has_gflags:
            self._apply_flags(await self._read_flags())
        catalog = await self.poller.read()
        self._relations.retire_newly_excluded()
        if unseen_renames:
            self._relations.retire_under(unseen_renames)
            await self._name_guard.check()
        drift.check_skipped_tables(self._states.tables, catalog, self._operator_requests.tables_to_reload())
        self.poller.withdraw_structure()
        self.recorder.buffer.mark_boundary(progress)
        self._checks.expects_last_commit = dialect.resends_last_commit(progress, slot)
        names = (*self.recorder.registration.publications, heartbeat_publication(self.settings.group))
        await self._stream.start(self.server, slot.slot_name, dialect.start_lsn(progress, slot), names)

    async def run(self, interrupted: asyncio.Event, *, until_caught_up: bool) -> None:
        """Run the tasks until one fails, the Extract is interrupted, or it has caught up if that is asked."""
        interval_seconds = self.settings.heartbeat_seconds
        # A refresh window ends only at a heartbeat, so `--until-caught-up` writes them more often.
        beat_seconds = min(interval_seconds, _CATCH_UP_BEAT_SECONDS) if until_caught_up else interval_seconds
        await _until_first_ends(
            self.receiver.run(self._check_slot),
            self.receiver.send_status(),
            self.flusher.run(self._name_guard.check),
            self.receiver.send_heartbeats(beat_seconds),
            self.poller.run(interval_seconds * _CATALOG_POLL_BEATS, self._note_catalog_reading),
            self._operator_requests.run(),
            self._reader_requests.run(self._note_catalog_reading),
            self._label_checker.run(),
            self._backup.run(),
            *([self.flusher.archiver.watch()] if self.flusher.archiver else []),
            *([self._poll_flags()] if self.server.dialect.has_gflags else []),
            *([self._poll_retained_log()] if self.server.dialect.has_wal_positions else []),
            *(self.loads.run_worker() for _ in range(self.settings.load_connections)),
            self._stop_when(interrupted),
            *([self._stop_when_caught_up()] if until_caught_up else []),
        )

    async def _stop_when(self, interrupted: asyncio.Event) -> None:
        await interrupted.wait()
        await self._confirm_all()

    async def _stop_when_caught_up(self) -> None:
        await self.poller.has_caught_up.wait()
        if self.flusher.archiver:  # by then it has fetched the requests that waited in the archive
            await self.flusher.archiver.flush()
        while self._owes_loads():
            await asyncio.sleep(_CAUGHT_UP_POLL_SECONDS)
        await self.flusher.flush_to_archive()
        await self._backup.save()
        await self._confirm_all()
        if self.loads.failures:
            raise Problems(list(self.loads.failures.values()))
        log.info("%s has caught up", self.settings.group)

    def _owes_loads(self) -> bool:
        """Whether a load is due, or a request, a label check or a refresh may yet make one due."""
        return (
            not self._operator_requests.are_served
            or self._reader_requests.has_unserved_loads
            or any(
                self.loads.is_owed(table)
                or self._label_checker.is_owed(table)
                or window_end_micros(table, self.recorder.registration)
                for table in self._states.tables.values()
            )
        )

    def _note_catalog_reading(self, local_micros: int) -> None:
        """Tell readers that the trail now reflects a catalog reading that began at this time.

        A Replicat with new statements waits for that, and from then on counts on unannounced names.
        """
        if read_withheld(self._trail) != self._withheld:
            raise Restart("a Replicat has changed what it leaves out")
        self.recorder.buffer.append(fmt.CATALOG_READING.pack(fmt.READING, local_micros, self._owes_loads()))

    async def _confirm_all(self) -> None:
        """Try to confirm all that is written, so that the server can free its log. Failing loses no rows."""
        with suppress(TimeoutError, HeartbeatFailed):
            async with asyncio.timeout(_LAST_CONFIRM_SECONDS):
                await self.flusher.flush_to_archive()
                if not self.server.dialect.has_wal_positions:
                    await self.receiver.beat_and_confirm()
                self.receiver.confirm()
                sent = self.receiver.confirmed_lsn
                while (slot := await self._read_slot()) and slot.confirmed_lsn < sent:
                    await asyncio.sleep(_CAUGHT_UP_POLL_SECONDS / 4)

    async def _read_slot(self) -> Slot | None:
        async with self.poller.connected() as connection:
            return await read_slot(connection, self.recorder.registration.slot.name)

    async def _check_slot(self) -> None:
        slot = await self._read_slot()
        resume_checks.check_slot(self.recorder.registration, self.recorder.resumed, slot, self.server.dialect)

    async def _poll_retained_log(self) -> None:
        while True:
            async with self.poller.connected() as connection:
                slot = self.recorder.registration.slot.name
                self.retained_bytes = await read_retained_bytes(connection, slot)
            await asyncio.sleep(_RETAINED_POLL_SECONDS)

    async def _poll_flags(self) -> None:
        while True:
            # Poll often enough to see every refresh interval that comes into force, however briefly.
            interval_seconds = self.recorder.registration.refresh_seconds or math.inf
            await asyncio.sleep(min(_FLAG_POLL_SECONDS, interval_seconds / 2))
            await self._barrier.between_transactions(partial(self._apply_flags, await self._read_flags()))

    async def _read_flags(self) -> ClusterFlags:
        async with self.poller.connected() as connection:
            hosts = await gflags.read_hosts(connection)
        ports = self.settings.tserver_http_port, self.settings.master_http_port
        self.publisher.flags = await gflags.read_flags(hosts, *ports)
        return self.publisher.flags

    def _apply_flags(self, flags: ClusterFlags) -> None:
        refresh_windows.follow_flags(self._states, flags, self.settings.refresh_seconds)
        self._images.follow_flags(flags)


async def _until_first_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    try:
        # If one task returned normally, ignore the others' errors: it may have interrupted their statements.
        if all(task.exception() for task in done):
            min(done, key=tasks.index).result()
    except HeartbeatFailed as failure:
        raise failure.args[0] from None
