"""The running Extract: session after session, until it is stopped or needs an operator."""

import asyncio
import logging
import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from yb_extract.errors import Code, Retry, YbxError
from yb_extract.extract import report
from yb_extract.extract.dialogue import LoggedDialogue
from yb_extract.extract.group import Group
from yb_extract.extract.parts import Restart
from yb_extract.extract.register import replace_slot
from yb_extract.extract.session import Run, release_claim, run_session
from yb_extract.service.status import Status, write_status

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10
_MOST_UNKNOWN_ERRORS = 5
_STATUS_SECONDS = 0.5
_STOP_GRACE_SECONDS = 1.5


class _Backoff:
    def __init__(self) -> None:
        self._seconds = _FIRST_BACKOFF_SECONDS
        self._unknown_errors = 0

    def seconds_after(self, error: YbxError) -> float:
        """Raises the error if it is not to be retried."""
        self._unknown_errors += error.retry == Retry.A_FEW_TIMES
        if error.retry == Retry.NEVER or self._unknown_errors > _MOST_UNKNOWN_ERRORS:
            raise error
        seconds, self._seconds = self._seconds, min(self._seconds * 2, _LONGEST_BACKOFF_SECONDS)
        return seconds * random.uniform(0.75, 1)


class Daemon:
    def __init__(
        self, group: Group, on_status: Callable[[Status], None], reread: Callable[[], Group] | None = None
    ) -> None:
        self._group = group
        self._on_status = on_status
        self._reread = reread
        self._stop_requested = asyncio.Event()
        trail = str(group.settings.trail)
        self._status = Status(group.name, "STARTING", pid=os.getpid(), started_at=time.time(), trail=trail)
        self._fault: YbxError | None = None
        self._may_recover = True
        self._has_caught_up = False

    async def run(self, *, take_over: bool, until_caught_up: bool) -> None:
        run = Run(self._group, take_over, until_caught_up, asyncio.Event())
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, self._stop, run)
        loop.add_signal_handler(signal.SIGHUP, self._take_new_settings, run)
        with self._group.locked():
            write_status(self._group.folder.status, self._snapshot(run))
            has_ended = asyncio.Event()
            reporting = asyncio.create_task(self._report(run, has_ended))
            try:
                await self._run_until_stopped(run)
                self._fault, self._status.status = None, "STOPPED"
                log.info("%s stopped", self._group.name)
            except YbxError as error:
                error.name_group(self._group.name)
                self._fault, self._status.status = error, "ABENDED"
                raise
            finally:
                await release_claim(run)
                has_ended.set()
                await reporting
                # A thread that waits for the disk cannot be cancelled, and must not outlast the lock.
                await loop.shutdown_default_executor()
        if until_caught_up and not self._has_caught_up:
            message = f"{self._group.name} was stopped before it had caught up"
            raise YbxError(Code.INTERRUPTED, message, "run the command again; it goes on where it stopped")

    def _stop(self, run: Run) -> None:
        self._stop_requested.set()
        run.interrupted.set()

    def _take_new_settings(self, run: Run) -> None:
        """A mistake in the file must not stop a healthy Extract."""
        try:
            group = self._reread() if self._reread else run.group
            old, new = run.group.settings, group.settings
            if (new.trail, new.publications) != (old.trail, old.publications):
                raise YbxError(Code.PARAMETER_INVALID, "EXTTRAIL and PUBLICATION cannot change while running")
        except YbxError as error:
            log.error("%s keeps its settings: %s", self._group.name, error)
            return
        log.info("%s has read its parameter file again", group.name)
        run.group = self._group = group
        run.interrupted.set()

    async def _run_until_stopped(self, run: Run) -> None:
        """A streaming session winds itself down. One that is stuck connecting is cut short."""
        sessions = asyncio.create_task(self._run_sessions(run))
        stopping = asyncio.create_task(self._stop_requested.wait())
        await asyncio.wait([sessions, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        await asyncio.wait([sessions], timeout=_STOP_GRACE_SECONDS)
        sessions.cancel()
        with suppress(asyncio.CancelledError):
            await sessions

    async def _run_sessions(self, run: Run) -> None:
        backoff = _Backoff()
        while not self._stop_requested.is_set():
            run.interrupted.clear()
            try:
                await self._run_or_recover(run)
            except Restart:
                continue
            except YbxError as error:
                if run.engine and run.engine.has_made_progress:
                    backoff = _Backoff()
                await self._pause(run, error, backoff.seconds_after(error))
                continue
            if not run.interrupted.is_set():
                self._has_caught_up = True
                return

    async def _run_or_recover(self, run: Run) -> None:
        try:
            await run_session(run)
        except YbxError as error:
            # A new slot that fails before its first heartbeat would only be followed by another.
            self._may_recover |= bool(run.engine and run.engine.has_made_progress)
            is_unusable = (
                error.code in (Code.SLOT_MISSING, Code.STREAM_UNUSABLE) and error.retry == Retry.NEVER
            )
            if not (is_unusable and run.group.settings.autorecover and self._may_recover):
                raise
            log.warning("%s %s; AUTORECOVER makes a new slot", error.code.label, error.message)
            run.engine = None
            await replace_slot(run.group, LoggedDialogue(), "automatic", because=error, unasked=True)
            self._may_recover = False
            raise Restart from error

    async def _pause(self, run: Run, error: YbxError, seconds: float) -> None:
        error.name_group(self._group.name)
        self._snapshot(run)
        self._fault, run.engine = error, None
        run.host_turns += 1
        self._status.reconnects += 1
        log.warning("%s %s; trying again in %.1f s", error.code.label, error.message, seconds)
        with suppress(TimeoutError):
            await asyncio.wait_for(run.interrupted.wait(), seconds)

    async def _report(self, run: Run, has_ended: asyncio.Event) -> None:
        while True:
            is_last = has_ended.is_set()
            status = copy(self._snapshot(run))
            self._on_status(status)
            await asyncio.to_thread(write_status, self._group.folder.status, status)
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), _STATUS_SECONDS)

    def _snapshot(self, run: Run) -> Status:
        status, engine, settings = self._status, run.engine, self._group.settings
        is_running = status.status in ("STARTING", "RUNNING")
        if engine:
            report.describe_engine(status, engine, settings)
        elif run.recovered and status.position is None:
            report.describe_trail(status, run.recovered)
        elif status.lag_seconds is not None and status.updated_at:
            status.lag_seconds = round(status.lag_seconds + time.time() - status.updated_at, 3)
        if is_running and engine and engine.pump.is_streaming:
            status.status, self._fault = "RUNNING", None
        status.healthy = is_running and engine is not None and engine.is_healthy
        status.error = self._fault.as_json() if self._fault else None
        status.pid = os.getpid() if is_running else None
        status.updated_at = time.time()
        return status
