"""Runs a group's process: one session after another, until it is stopped or an error needs an operator."""

import asyncio
import gc
import logging
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from copy import copy
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from yb_extract.daemon.monitoring import verdict
from yb_extract.daemon.monitoring.formatting import slot_outlook
from yb_extract.daemon.monitoring.status import (
    Reconfiguration,
    Status,
    describe_disk,
    read_status,
    write_status,
)
from yb_extract.daemon.state_folder import StateFolder
from yb_extract.errors import Code, Retry, YbxError

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10
_MOST_UNKNOWN_ERRORS = 5
_STATUS_SECONDS = 0.5
_LONGEST_STATUS_SECONDS = 4
_REPORTED_TABLES_A_SECOND = 1000
"""A status costs CPU for each table, so one with thousands is written less often."""
_STOP_GRACE_SECONDS = 1.5
_SETTINGS_CHECK_SECONDS = 60


class _Backoff:
    def __init__(self) -> None:
        self._seconds = _FIRST_BACKOFF_SECONDS
        self._unknown_errors = 0

    def seconds_after(self, error: YbxError) -> float:
        """Return how long to wait before the next attempt, or raise the error if it is not to be retried."""
        self._unknown_errors += error.retry == Retry.A_FEW_TIMES
        if error.retry == Retry.NEVER or self._unknown_errors > _MOST_UNKNOWN_ERRORS:
            raise error
        seconds, self._seconds = self._seconds, min(self._seconds * 2, _LONGEST_BACKOFF_SECONDS)
        return seconds * random.uniform(0.75, 1)


class Restart(Exception):
    """Ends a session so that the next begins at once. Its message says why, and goes to the log."""


class GroupProcess(Protocol):
    """The interface through which `Supervisor` runs an Extract or a Replicat."""

    @property
    def folder(self) -> StateFolder: ...

    def first_status(self) -> Status: ...

    def locked(self) -> AbstractContextManager[None]: ...

    async def run_session(self, interrupted: asyncio.Event) -> None:
        """Run one session. It returns when interrupted or caught up, and raises in every other case."""

    def reset_after_error(self) -> bool:
        """Drop the session that has just failed, and return whether it had made progress."""

    async def check_new_settings(self) -> Callable[[], None]:
        """Read the parameter file and check it against the server, changing nothing.

        Return a function that switches the process to the new settings.
        """

    def describe(self, status: Status) -> bool:
        """Fill in the status, and return whether a session has begun its work."""

    async def finish(self) -> None: ...


class BackgroundTasks:
    """The hooks through which `Supervisor` drives the watchdog, metrics, purging and systemd's messages.

    This base class does nothing, which suits a command that runs a group briefly. `yb-extract start` uses
    `GroupBackgroundTasks`.
    """

    def running(self, first: Status) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def observe(self, status: Status) -> None: ...

    def reload_settings(self) -> None: ...

    def stopping(self) -> None: ...


class Supervisor:
    """Runs a program's sessions, retries after transient errors, handles signals and writes the status."""

    def __init__(
        self,
        program: GroupProcess,
        on_status: Callable[[Status], None],
        background_tasks: BackgroundTasks | None = None,
    ) -> None:
        self._background_tasks = background_tasks or BackgroundTasks()
        self._program = program
        self._on_status = on_status
        self._stop_requested = asyncio.Event()
        self._interrupted = asyncio.Event()
        self._has_new_settings = asyncio.Event()
        self.status = status = program.first_status()
        status.status, status.pid, status.started_at = "STARTING", os.getpid(), time.time()
        self._name = status.group
        self._fault: YbxError | None = None
        self._has_caught_up = False

    async def run(self, *, until_caught_up: bool) -> None:
        """Run the group. Only the main thread gets signals, so in any other thread call `stop`."""
        loop = asyncio.get_running_loop()
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(signal_number, self.stop)
            loop.add_signal_handler(signal.SIGHUP, self._has_new_settings.set)
        with self._program.locked():
            self._recall_wrong_tables()
            write_status(self._program.folder.status, self._refresh_status())
            has_ended = asyncio.Event()
            reporting = asyncio.create_task(self._report(has_ended))
            try:
                async with self._background_tasks.running(copy(self.status)):
                    await self._run_until_stopped()
                self._fault, self.status.status = None, "STOPPED"
                log.info("%s stopped", self._name)
            except YbxError as error:
                error.name_group(self._name)
                self._fault, self.status.status = error, "ABENDED"
                raise
            finally:
                await self._program.finish()
                has_ended.set()
                await reporting
                # A thread that waits for the disk cannot be cancelled, and must not outlast the lock.
                await loop.shutdown_default_executor()
        if until_caught_up and not self._has_caught_up:
            message = f"{self._name} was stopped before it had caught up"
            raise YbxError(Code.INTERRUPTED, message, "run the command again; it goes on where it stopped")

    def _recall_wrong_tables(self) -> None:
        """Copy the tables that were not right from the last run's status.

        A restart fixes none of them, so their lag must not start again from zero.
        """
        if last := read_status(self._program.folder.status):
            self.status.tables = [replace(t, counts={}, bytes=0) for t in verdict.wrong_tables(last)]

    def stop(self) -> None:
        self._background_tasks.stopping()
        self._stop_requested.set()
        self._interrupted.set()

    async def _reconfigure_forever(self) -> None:
        """Reload the settings at each SIGHUP. A mistake in the file must not stop a healthy session."""
        while True:
            await self._has_new_settings.wait()
            self._has_new_settings.clear()
            began, errors = time.monotonic(), []
            try:
                await self._reload_settings()
            except YbxError as refusal:
                refusal.name_group(self._name)
                log.error("%s keeps its settings: %s", self._name, refusal)
                errors = [error.as_json() for error in refusal.each]
            self.status.reconfiguration = Reconfiguration(began, errors)

    async def _reload_settings(self) -> None:
        try:
            async with asyncio.timeout(_SETTINGS_CHECK_SECONDS):
                adopt = await self._program.check_new_settings()
        except TimeoutError:
            message = (
                f"the server did not answer the check of the new settings within {_SETTINGS_CHECK_SECONDS} s"
            )
            raise YbxError(Code.NO_ANSWER, message, "`yb-extract check NAME`") from None
        self._background_tasks.reload_settings()
        adopt()
        log.info("%s has read its parameter file again", self._name)
        self._interrupted.set()

    async def _run_until_stopped(self) -> None:
        """Run the sessions. At a stop, a working one ends by itself and a stuck one is cancelled."""
        sessions = asyncio.create_task(self._run_sessions())
        stopping = asyncio.create_task(self._stop_requested.wait())
        reconfiguring = asyncio.create_task(self._reconfigure_forever())
        await asyncio.wait([sessions, stopping, reconfiguring], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        reconfiguring.cancel()
        await asyncio.wait([sessions], timeout=_STOP_GRACE_SECONDS)
        sessions.cancel()
        for task in (sessions, reconfiguring):
            with suppress(asyncio.CancelledError):
                await task

    async def _run_sessions(self) -> None:
        backoff = _Backoff()
        for earlier_sessions in count():
            if self._stop_requested.is_set():
                return
            if earlier_sessions:  # their buffers lie in cycles, which a steady process seldom collects
                gc.collect()
            self._interrupted.clear()
            try:
                await self._program.run_session(self._interrupted)
            except Restart as restart:
                log.info("%s starts a new session: %s", self._name, restart)
                continue
            except YbxError as error:
                self._refresh_status()
                if self._program.reset_after_error():
                    backoff = _Backoff()
                await self._pause(error, backoff.seconds_after(error))
                continue
            if not self._interrupted.is_set():
                self._has_caught_up = True
                return

    async def _pause(self, error: YbxError, seconds: float) -> None:
        error.name_group(self._name)
        self._fault = error
        self.status.reconnects += 1
        is_urgent = self.status.slot_expires_at or error.code == Code.DISK_FULL
        seen = "; ".join(filter(None, (error.message, slot_outlook(self.status) if is_urgent else "")))
        log.warning("%s %s; trying again in %.1f s", error.code.label, seen, seconds)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._interrupted.wait(), seconds)

    async def _report(self, has_ended: asyncio.Event) -> None:
        while True:
            is_last = has_ended.is_set()
            status = copy(self._refresh_status())
            await asyncio.to_thread(self._record, status)
            self._background_tasks.observe(status)
            self._on_status(status)
            if is_last:
                return
            seconds = max(_STATUS_SECONDS, len(status.tables) / _REPORTED_TABLES_A_SECOND)
            with suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), min(seconds, _LONGEST_STATUS_SECONDS))

    def _record(self, status: Status) -> None:
        describe_disk(status)
        write_status(self._program.folder.status, status)

    def _refresh_status(self) -> Status:
        status, now = self.status, time.time()
        if status.lag_seconds is not None and status.updated_at:  # `describe` may overwrite this estimate
            status.lag_seconds = round(status.lag_seconds + now - status.updated_at, 3)
        status.at_work = False
        position, earlier = status.position, status.tables
        has_session = self._program.describe(status)
        if status.position != position:
            status.checkpoint_at = now
        is_running = status.status in ("STARTING", "RUNNING")
        if is_running and has_session:
            status.status, self._fault = "RUNNING", None
        status.at_work &= is_running
        verdict.judge(status, earlier, now)
        status.error = self._fault.as_json() if self._fault else None
        status.pid = os.getpid() if is_running else None
        status.updated_at = now
        return status
