"""An Extract as the supervisor runs it: one process, which opens one session after another."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from functools import partial

from yb_extract.daemon.monitoring.offline_status import describe_trail
from yb_extract.daemon.monitoring.status import Status, read_status
from yb_extract.daemon.reconfigure_checks import require_no_new_errors
from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, Retry, TransientError, YbxError
from yb_extract.extract import checks
from yb_extract.extract.archive.archiver import Archiver, Offer
from yb_extract.extract.archive.opening import start_archiver
from yb_extract.extract.commands.check import read_drifts
from yb_extract.extract.commands.prompter import Prompter
from yb_extract.extract.commands.register import replace_slot
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema.name_guard import UnseenRename
from yb_extract.extract.session import Session
from yb_extract.extract.slot import resume_checks
from yb_extract.extract.status import Totals, absent_tables, describe_session
from yb_extract.extract.stream.flusher import Flusher, require_disk_reserve_to_resume
from yb_extract.fs import SpillFile
from yb_extract.model.records import format_lsn
from yb_extract.postgres import errors
from yb_extract.postgres.replication import heartbeat_table
from yb_extract.postgres.replication.heartbeat_table import HeartbeatRow, Owner, Token
from yb_extract.postgres.replication.slots import read_slot
from yb_extract.postgres.replication.stream import PURPOSE, ReplicationStream, end_stale_walsenders
from yb_extract.postgres.source_server import SourceServer, reach
from yb_extract.trail.recovery import TrailEnd
from yb_extract.trail.state import Progress, Registration, TableState
from yb_extract.trail.writer import TrailWriter

log = logging.getLogger(__name__)

# Table drops can break several new slots in a row, so AUTORECOVER retries. A lasting fault needs a limit.
_MOST_FRUITLESS_SLOTS = 5
_MOST_EXTRA_SESSIONS = 3
_RELEASE_SECONDS = 2
_SPILL_IN_MEMORY_BYTES = 8 << 20


class ExtractProcess:
    """Checks and claims the slot for each session, and keeps what lasts from one session to the next."""

    def __init__(self, read: Callable[[], ExtractGroup], *, take_over: bool, until_caught_up: bool) -> None:
        self._read = read
        self._take_over = take_over
        self._until_caught_up = until_caught_up
        self._group = read()
        self.folder = self._group.folder
        self._checked: ExtractGroup | None = None
        """The version of the parameter file that was last checked against the server."""
        self._claim: int | None = None
        self._failovers = self._fruitless_slots = self._extra_sessions = 0
        self._totals = Totals()
        self._recovered: TrailEnd | None = None
        self._session: Session | None = None
        """The latest session that opened the stream. The status is read from it."""
        self._waiting_for: str | None = None
        self._archiver: Archiver | None = None
        self._unseen_renames: set[int] = set()

    def first_status(self) -> Status:
        last = read_status(self.folder.status) or Status(self._group.name)
        return Status(
            self._group.name,
            trail=str(self._group.settings.trail),
            archive=str(self._group.settings.archive or "") or None,
            slot_read_at=last.slot_read_at,
            slot_retention_seconds=last.slot_retention_seconds,
            catalog_history_seconds=last.catalog_history_seconds,
        )

    def locked(self) -> AbstractContextManager[None]:
        return self._group.locked()

    async def run_session(self, interrupted: asyncio.Event) -> None:
        """Run one session. Afterwards record a restore, replace a lost slot or restart, if that is needed."""
        await self._open_archive()
        try:
            try:
                await self._stream(self._group, interrupted)
            finally:
                if self._session and self._session.has_made_progress:
                    self._fruitless_slots = 0
        except resume_checks.SourceRestored as error:
            await asyncio.to_thread(_record_restore, self._group, error.message)
            await self._offer_trail()
            raise
        except YbxError as error:
            is_unusable = error.code in (Code.SLOT_MISSING, Code.STREAM_UNUSABLE)
            if not (is_unusable and error.retry == Retry.NEVER and self._group.settings.autorecover):
                raise
            await self._replace_slot(error)
            raise Restart("AUTORECOVER has replaced the slot") from error
        if not interrupted.is_set() and self._has_new_work() and self._extra_sessions < _MOST_EXTRA_SESSIONS:
            self._extra_sessions += 1
            raise Restart("a table changed just as it caught up")

    async def _open_archive(self) -> None:
        """Start the archiver, once for the process, so that a displaced run never takes the archive back."""
        if not self._archiver:
            self._waiting_for = "the archive" if self._group.settings.archive else None
            try:
                self._archiver = await start_archiver(self._group, take_over=self._take_over)
            finally:
                self._waiting_for = None
        if self._archiver:
            self._archiver.require_not_displaced()
            if self._take_over and self._claim is None:  # only the archive's writer may displace a run
                await self._archiver.flush()

    async def _offer_trail(self) -> None:
        """Have the archiver upload what was written between two sessions."""
        if self._archiver:
            end, _ = await asyncio.to_thread(self._group.registered_trail)
            self._archiver.offer(Offer(end.marked_place, Progress()), has_news=True)

    async def _stream(self, group: ExtractGroup, interrupted: asyncio.Event) -> None:
        end, registration = await asyncio.to_thread(group.registered_trail)
        self._recovered = end
        await asyncio.to_thread(require_disk_reserve_to_resume, end)
        async with AsyncExitStack() as closed_last, AsyncExitStack() as connections:
            server = await connections.enter_async_context(reach(group.address.rotated(self._failovers)))
            token = await self._claim_slot(server, await self._verify(server, end, registration))
            await end_stale_walsenders(server.control)
            # Read again, because the walsender that just ended may have moved the slot.
            slot = await resume_checks.verify_slot(server, end, registration)

            settings = group.settings
            spill = SpillFile(settings.trail, _SPILL_IN_MEMORY_BYTES) if settings.filter_tables else None
            recorder = Recorder(end.state, end.progress, spill)
            writer = await asyncio.to_thread(TrailWriter, end, settings.trail_file_bytes)
            flusher = Flusher(writer, recorder.buffer, end.state.copy(), self._archiver)
            # Connections close before the writer does, so that a stalled disk cannot block the server.
            closed_last.push_async_callback(flusher.close)
            connection = connections.enter_context(await server.connect(PURPOSE, replication=True))
            stream = ReplicationStream(connection, settings.timeout_seconds)
            heartbeat_oid = (await heartbeat_table.read_objects(server.control)).table_oid or 0
            session = Session(group, server, stream, recorder, flusher, token, heartbeat_oid)
            connections.callback(session.close)
            self._totals.begin_session(recorder, writer)
            try:
                await session.start(slot, self._unseen_renames)
                self._session, self._unseen_renames = session, set()
                source = f"{server.dialect} at {server.control.node}"
                start = format_lsn(end.progress.resume_lsn)
                log.info("%s streams slot %s of %s, from %s", group.name, slot.slot_name, source, start)
                await session.run(interrupted, until_caught_up=self._until_caught_up)
            except UnseenRename as unseen:
                self._unseen_renames = unseen.ids
                raise
            except YbxError as error:
                if errors.is_about_dropped_table(error):
                    raise await resume_checks.explain_dropped_table(
                        error, server, session.table_names()
                    ) from error
                raise

    async def _verify(self, server: SourceServer, end: TrailEnd, registration: Registration) -> Owner:
        """Check that the trail can be resumed, and check the parameter file if it is new to this process."""
        try:
            found = await self._verify_owner(self._group, server, end, registration)
            await resume_checks.verify_slot(server, end, registration)
        except YbxError as error:
            if error.code in (Code.SLOT_MOVED, Code.OTHER_SERVER):
                drifts = await read_drifts(server, self._group.settings, end.state)
                error.message += "".join(f"; also, {drift}" for drift in drifts[:3])
            raise
        owner = await resume_checks.verify_heartbeat(server, self._group.name, found)
        if self._checked is not (group := self._group):
            findings = checks.findings(await checks.survey(server, group.settings, end.state))
            if self._checked is None:  # an edit must not stop the tables that it does not concern
                checks.require_no_errors(findings)
            for finding in findings:
                if finding.severity != "note":
                    finding.problem.name_group(group.name)
                    log.warning("%s", finding.problem)
            self._checked = group
        return owner

    async def _verify_owner(
        self, group: ExtractGroup, server: SourceServer, end: TrailEnd, registration: Registration
    ) -> Owner | None:
        if owner := await resume_checks.verify_owner(server, end, registration):
            resume_checks.check_run(owner, group.place, self._claim, take_over=self._take_over)
        return owner

    async def _claim_slot(self, server: SourceServer, owner: Owner) -> Token:
        """Claim the slot in the heartbeat row.

        A reconnect reuses its claim number, so it never outranks a run that displaced it.
        """
        claim = owner.claim if owner.claim == self._claim else owner.claim + 1
        token = await HeartbeatRow(self._group.name).claim(server.control, owner, claim, self._group.place)
        if not token:
            raise TransientError(Code.OTHER_OWNER, "another run claimed the slot at the same moment")
        self._claim = claim
        return token

    def _has_new_work(self) -> bool:
        """Whether last-moment DDL has left a table about to join the capture, or due for a load.

        Another session resolves both, so they must not make `--until-caught-up` fail.
        """
        session = self._session
        assert session, "only a session that streamed can catch up"
        is_joining = any(obstacle is None for _, obstacle in absent_tables(session))
        return is_joining or any(map(session.loads.is_owed, session.flusher.written_state.tables.values()))

    async def _replace_slot(self, error: YbxError) -> None:
        if self._fruitless_slots >= _MOST_FRUITLESS_SLOTS:
            error.message += f"; AUTORECOVER gave up after {_MOST_FRUITLESS_SLOTS} new slots brought nothing"
            raise error
        log.warning("%s %s; AUTORECOVER makes a new slot", error.code.label, error.message)
        self._session, self._waiting_for = None, "a new slot, which open transactions can hold up"
        try:
            if self._archiver:  # the slot may be gone because another machine has taken over
                await self._archiver.flush()
            await replace_slot(self._group, Prompter(), "automatic", because=error, unasked=True)
            await self._offer_trail()
        finally:
            self._waiting_for = None
        self._fruitless_slots += 1

    def reset_after_error(self) -> bool:
        session, self._session = self._session, None
        self._failovers += 1
        return session is not None and session.has_made_progress

    async def check_new_settings(self) -> Callable[[], None]:
        group = self._read()
        old, new = self._group.settings, group.settings
        new.require_known_login()
        for keyword, is_changed in (
            ("EXTTRAIL", new.trail != old.trail),
            ("ARCHIVETRAIL", new.archive != old.archive),
            ("PUBLICATION", new.publications != old.publications),
            ("FILTERTABLE", new.filter_tables != old.filter_tables),
        ):
            if is_changed:
                raise YbxError(Code.PARAMETER_INVALID, f"{keyword} cannot change while running")
        await require_no_new_errors(self._group, group, self._errors_on_server)
        return partial(setattr, self, "_group", group)

    async def _errors_on_server(self, group: ExtractGroup) -> list[YbxError]:
        """Return the errors that would stop a start with these settings. It leaves the slot untouched."""
        end, registration = await asyncio.to_thread(group.registered_trail)
        async with reach(group.address.rotated(self._failovers)) as server:
            await self._verify_owner(group, server, end, registration)
            if group.settings.connection_options() != self._group.settings.connection_options():
                slot = await read_slot(server.control, registration.slot.name)
                # Read after the slot, because the running session moves both.
                end, _ = await asyncio.to_thread(group.registered_trail)
                resume_checks.check_slot(registration, end.progress, slot, server.dialect)
                (await server.connect("check", replication=True)).close()
            findings = checks.findings(await checks.survey(server, group.settings, end.state))
        return [finding.problem for finding in findings if finding.stops]

    def describe(self, status: Status) -> bool:
        status.waiting_for = self._waiting_for
        if self._archiver:
            self._archiver.describe(status)
        if self._session:
            describe_session(status, self._session)
            self._totals.describe(status)
            return self._session.receiver.is_streaming
        if self._recovered and status.position is None:
            describe_trail(status, self._recovered)
        return False

    async def finish(self) -> None:
        """Release the claim if the server answers, so that a run elsewhere can start without --take-over."""
        if self._archiver:
            await self._archiver.close()
        if self._claim is not None:
            address = self._group.address.rotated(self._failovers)
            with suppress(YbxError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS), reach(address) as server:
                    await HeartbeatRow(self._group.name).release(server.control, self._claim)


def _record_restore(group: ExtractGroup, reason: str) -> None:
    """Give every table a gap, so that readers stop trusting their copies without waiting for `recover`."""
    end, _ = group.registered_trail()
    with group.appending(end, end.progress) as states:
        for table in end.state.tables.values():
            if table.state != TableState.WAITING and table.reason != reason:
                states.mark_stale(table, reason, load_due="")
