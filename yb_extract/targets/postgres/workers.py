"""The further connections that APPLY_PARALLELISM gives a Replicat, for loads and index builds.

They work only while the session's own connection has no transaction, so neither waits for the other's locks.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from yb_extract.errors import YbxError
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres.backend_monitor import WORKER, BackendMonitor
from yb_extract.targets.postgres.connection import TargetServer

log = logging.getLogger(__name__)

T = TypeVar("T")
_UNUSED_SECONDS = 30


class WorkerPool:
    """Opens one session's worker connections when there is work for them, and lends them out."""

    def __init__(self, replicat: ReplicatGroup, server: TargetServer, host_turns: int) -> None:
        self._replicat, self._dialect, self._host_turns = replicat, server.dialect, host_turns
        self._leaves_utc = server.connection.leaves_utc
        self._connections: list[Connection] = []
        self._monitors: dict[BackendMonitor, asyncio.Task[None]] = {}
        self._free: asyncio.Queue[Connection] = asyncio.Queue()
        self._used_at: float | None = None

    @property
    def names(self) -> list[str]:
        return [connection.name for connection in self._connections]

    @property
    def waiting_for(self) -> str | None:
        return next((monitor.waiting_for for monitor in self._monitors if monitor.waiting_for), None)

    async def open(self) -> bool:
        """Connect if need be, and return whether there is a worker. The server may allow only some."""
        is_first, self._used_at = self._used_at is None, time.monotonic()
        if is_first:
            await asyncio.gather(*map(self._connect, range(self._replicat.settings.apply_parallelism)))
        return bool(self._connections)

    async def _connect(self, number: int) -> None:
        turns = self._host_turns + number * self._dialect.shares_locks_across_hosts
        try:
            connection = (
                await TargetServer.reach(self._replicat, WORKER, turns, in_usual_zone=self._leaves_utc)
            ).connection
        except YbxError as error:
            log.warning("APPLY_PARALLELISM goes on with one connection less: %s", error.message)
            return
        self._connections.append(connection)
        self._free.put_nowait(connection)
        monitor = BackendMonitor(connection)
        self._monitors[monitor] = asyncio.create_task(monitor.run())

    async def take(self) -> Connection:
        """Wait for a free connection."""
        return await self._free.get()

    def give_back(self, connection: Connection) -> None:
        self._used_at = time.monotonic()
        self._free.put_nowait(connection)

    @asynccontextmanager
    async def _borrowed(self) -> AsyncIterator[Connection]:
        connection = await self.take()
        try:
            yield connection
        finally:
            self.give_back(connection)

    async def build_indexes(
        self, indexes: Sequence[T], build: Callable[[Connection, T], Awaitable[object]]
    ) -> list[T]:
        """Build indexes side by side, and return those that are done. The caller sees to the others.

        YugabyteDB gets none this way: its DDL statements conflict, and each build uses all nodes anyway.
        """
        if len(indexes) < 2 or not self._dialect.has_transactional_ddl or not await self.open():
            return []

        async def build_one(index: T) -> None:
            async with self._borrowed() as connection:
                await build(connection, index)

        errors = await asyncio.gather(*map(build_one, indexes), return_exceptions=True)
        for error in errors:
            if error and not isinstance(error, ServerError):
                raise error
        return [index for index, error in zip(indexes, errors, strict=True) if not error]

    async def close_if_unused(self) -> None:
        if self._used_at is not None and time.monotonic() - self._used_at > _UNUSED_SECONDS:
            await self.close()

    async def close(self) -> None:
        monitoring, self._monitors = self._monitors.values(), {}
        for task in monitoring:
            task.cancel()
        for connection in self._connections:
            connection.close()
        self._connections, self._free, self._used_at = [], asyncio.Queue(), None
        await asyncio.gather(*monitoring, return_exceptions=True)
