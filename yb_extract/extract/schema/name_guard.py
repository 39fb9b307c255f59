"""Keeps rows out of the trail that were written after a rename which the stream does not announce.

A table comes under an exclusion or a column list when its schema or its parent is renamed, or when it begins
to inherit. The next catalog reading would show that too late, since a row cannot be taken back from a reader.
"""

import asyncio
import time
from collections import defaultdict, deque

import msgspec

from yb_extract.daemon.supervisor import Restart
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema.exclusions import Exclusions
from yb_extract.extract.stream.barrier import Heartbeat
from yb_extract.model.layout import display_name
from yb_extract.postgres.catalog import queries
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.source_server import SourceServer

_REST_FACTOR = 3
_LONGEST_REST_SECONDS = 0.1
_VISIBILITY_WAIT_SECONDS = 10
_VISIBILITY_POLL_SECONDS = 0.01

_Names = dict[int, set[tuple[str, ...]]]
"""The name of each schema and parent, and the names of each inheritance child's parents, by OID."""


class NameGuard:
    """Reads those names before each write to the trail. A new session judges the rows that it refuses."""

    def __init__(
        self, server: SourceServer, exclusions: Exclusions, heartbeat: Heartbeat, recorder: Recorder
    ) -> None:
        self._server = server
        self._exclusions = exclusions
        self._heartbeat = heartbeat
        self._recorder = recorder
        self._connection: Connection | None = None
        self._digest = ""
        self._names: _Names | None = None
        self._writers: set[int] = set()
        self._after_beat = 0
        self._rests_until = 0.0

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def check(self) -> None:
        """End the session if a rename has restricted a table. The first call precedes the catalog's reading.

        A backlog costs no query, since a reading covers all that precedes the heartbeat before it. With a
        slow standby, a rename is streamed before a query can see it. The wait for that has an end, since the
        Extract itself may be that standby.
        """
        if not self._exclusions.is_used:
            return
        xids, self._recorder.written_xids = self._recorder.written_xids, deque()
        if self._heartbeat.arrived_beat >= self._after_beat:
            await self._read()
        deadline = time.monotonic() + _VISIBILITY_WAIT_SECONDS
        while self._writers and not self._writers.isdisjoint(xids) and time.monotonic() < deadline:
            await asyncio.sleep(_VISIBILITY_POLL_SECONDS)
            await self._read()

    async def _read(self) -> None:
        self._connection = self._connection or await self._server.connect("names")
        await asyncio.sleep(self._rests_until - time.monotonic())
        started, self._after_beat = time.monotonic(), self._heartbeat.committed_beat
        query = queries.unless_unchanged(queries.schemas_and_parents(self._server.dialect), self._digest)
        [(digest, document)] = await self._connection.query(query)
        now = time.monotonic()
        self._rests_until = now + min((now - started) * _REST_FACTOR, _LONGEST_REST_SECONDS)
        if digest and document:
            rows = msgspec.json.decode(document, type=list[tuple[int, tuple[str, ...], int]])
            names: _Names = defaultdict(set)
            for id, name, _ in rows:
                names[id].add(name)
            if found := self._newly_restricted(names):
                raise Restart(f"the parameter file restricts {display_name(*found)}, which has new tables")
            self._digest, self._names, self._writers = digest, names, {xid for *_, xid in rows if xid}

    def _newly_restricted(self, names: _Names) -> tuple[str, ...] | None:
        if self._names is None:
            return None
        for id in names.keys() & (self._names.keys() | self._recorder.state.tables.keys()):
            before = self._names.get(id, set())
            for name in names[id] - before:
                if self._exclusions.patterns_for(name).difference(
                    *map(self._exclusions.patterns_for, before)
                ):
                    return name
        return None
