"""Keeps rows out of the trail that were written after DDL which the stream does not announce.

A table may come under an exclusion, a column list or a Replicat's statement when its schema or a parent is
renamed, or when it begins to inherit. The next catalog reading would show that too late, since a row cannot
be taken back from a reader.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse

import msgspec
from msgspec import Struct

from yb_extract.daemon.supervisor import Restart
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.stream.barrier import Heartbeat
from yb_extract.model.layout import display_name
from yb_extract.model.names import PatternSet, TablePattern
from yb_extract.postgres.catalog import queries
from yb_extract.postgres.chunks.transactions import precedes, take_snapshot
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.source_server import SourceServer
from yb_extract.trail.state import Table

_REST_FACTOR = 3
_LONGEST_REST_SECONDS = 0.1
_VISIBILITY_WAIT_SECONDS = 10
_VISIBILITY_POLL_SECONDS = 0.01


class _Reading(Struct, frozen=True, array_like=True):
    """The answer to `queries.schemas_and_parents`."""

    names: list[tuple[int, tuple[str, ...], int]]
    inheritance: set[tuple[int, int]]


class UnseenRename(Restart):
    """A streamed commit that no query can see yet may have renamed these schemas or parents."""

    def __init__(self, ids: set[int]) -> None:
        super().__init__("a commit that waits for a standby may change what is left out")
        self.ids = ids


class NameGuard:
    """Looks for such DDL before each write to the trail. A new session judges the rows that it refuses."""

    def __init__(
        self,
        server: SourceServer,
        patterns: Iterable[TablePattern],
        heartbeat: Heartbeat,
        recorder: Recorder,
        lies_under: Callable[[Table, Collection[int]], bool],
    ) -> None:
        self._server = server
        self._patterns = PatternSet(patterns)
        self._lies_under = lies_under
        self._heartbeat = heartbeat
        self._recorder = recorder
        self._connection: Connection | None = None
        self._digest = ""
        self._last = _Reading([], set())
        self._captured: dict[int, Table] = {}
        """The tables at the last check. A later one has joined with its parents known."""
        self._after_beat = 0
        self._rests_until = 0.0

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def check(self) -> None:
        """End the session if it has missed such DDL. The first call must precede the catalog's reading.

        A backlog costs no query, since a reading covers all that precedes the heartbeat before it.
        """
        if not self._patterns.patterns:
            return
        self._connection = connection = self._connection or await self._server.connect("names")
        xids, self._recorder.written_xids = self._recorder.written_xids, deque()
        if self._heartbeat.arrived_beat >= self._after_beat:
            await self._read(connection)
        writers = {xid for _, _, xid in self._last.names if xid}
        # A savepoint writes under an id of its own, which is later than its transaction's.
        if renaming := {xid for writer in writers for xid in xids if not precedes(writer, xid)}:
            unseen = await _wait_until_visible(connection, renaming)
            await self._read(connection)
            ids = {id for id, _, by in self._last.names if by and not all(precedes(by, x) for x in unseen)}
            if ids and any(self._lies_under(table, ids) for table in self._captured.values()):
                raise UnseenRename(ids)
        self._captured = dict(self._recorder.state.tables)

    async def _read(self, connection: Connection) -> None:
        await asyncio.sleep(self._rests_until - time.monotonic())
        started, self._after_beat = time.monotonic(), self._heartbeat.committed_beat
        query = queries.unless_unchanged(queries.schemas_and_parents(self._server.dialect), self._digest)
        [(digest, document)] = await connection.query(query)
        now = time.monotonic()
        self._rests_until = now + min((now - started) * _REST_FACTOR, _LONGEST_REST_SECONDS)
        if digest and document:
            reading = msgspec.json.decode(document, type=_Reading)
            if change := self._change(reading):
                raise Restart(f"{change}, which may change what is left out")
            self._digest, self._last = digest, reading

    def _change(self, reading: _Reading) -> str | None:
        before, patterns_for = {id: name for id, name, _ in self._last.names}, self._patterns_for
        for id, name, _ in reading.names:
            if (was := before.get(id, name)) != name and patterns_for(was) != patterns_for(name):
                return f"{display_name(*was)} was renamed to {display_name(*name)}"
        children = {child for child, _ in reading.inheritance - self._last.inheritance}
        return "a table has begun to inherit" if children & (self._captured.keys() | before.keys()) else None

    def _patterns_for(self, name: tuple[str, ...]) -> set[TablePattern]:
        """Return the patterns that match a table's name, or tables of a schema."""
        if len(name) == 1:
            return {pattern for pattern in self._patterns.patterns if pattern.matches_schema(name[0])}
        return set(self._patterns.matching([(name[0], name[1])]))


async def _wait_until_visible(connection: Connection, xids: set[int]) -> set[int]:
    """Wait for streamed commits that wait for a standby, and return those that still do.

    It gives up, as the Extract may be that standby.
    """
    deadline = time.monotonic() + _VISIBILITY_WAIT_SECONDS
    while True:
        unseen = set(filterfalse((await take_snapshot(connection)).sees, xids))
        if not unseen or time.monotonic() > deadline:
            return unseen
        await asyncio.sleep(_VISIBILITY_POLL_SECONDS)
