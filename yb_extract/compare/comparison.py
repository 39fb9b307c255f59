"""`compare`: each mapped table, under one snapshot on either server."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from yb_extract.compare.in_flight import Sighting, discount_changes
from yb_extract.compare.queries import Side
from yb_extract.compare.results import TableResult
from yb_extract.compare.rows import differing_rows
from yb_extract.compare.unseen import read_unseen
from yb_extract.errors import Code, YbxError
from yb_extract.extract.group import Group
from yb_extract.replicat.database.links import linked_columns
from yb_extract.replicat.database.monitor import Monitor
from yb_extract.replicat.database.pairs import Pair, read_pairs
from yb_extract.replicat.database.server import TargetServer
from yb_extract.replicat.database.store import Store
from yb_extract.replicat.group import Replicat
from yb_extract.source import chunks, sql
from yb_extract.source.connection import Connection
from yb_extract.source.dialect import Dialect, YugabyteDialect
from yb_extract.source.faults import ServerError
from yb_extract.source.server import Server, reach
from yb_extract.trail.file import newest_header
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name, Registration, TableState

_BATCH_BYTES = 1 << 19
_MOST_UNJUDGED_ROWS = 100_000


def find_extract(replicat: Replicat) -> Group:
    replicat.require_database()
    name = newest_header(replicat.settings.trail).group
    group = Group.load(replicat.home, name) if name in replicat.home.groups() else None
    if group is None or group.settings.trail.resolve() != replicat.settings.trail.resolve():
        message = f"{name} writes the trail {replicat.settings.trail}, and is not in {replicat.home.path}"
        raise YbxError(Code.NOT_COMPARABLE, message, "put both parameter files in one home")
    return group


async def compare(
    replicat: Replicat, extract: Group, wants: Callable[[Name], bool], most_listed: int
) -> list[TableResult]:
    end, registration = extract.registered_trail()
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(reach(extract.address))
        if not source.identity.is_same(registration.source):
            message = f"the trail comes from {registration.source}, and SOURCEDB leads to {source.identity}"
            raise YbxError(Code.OTHER_SERVER, message, "correct SOURCEDB")
        target = stack.enter_context(await TargetServer.reach(replicat, "compare"))
        await target.connection.set({"idle_in_transaction_session_timeout": "0"})
        for connection in (source.control, target.connection):
            await connection.set({"lock_timeout": "0"})
            stack.callback(asyncio.create_task(Monitor(connection).run()).cancel)
        unseen = await read_unseen(source, extract.settings, end.state)
        results = [
            TableResult(*name, display_name(*route.target), not_compared=why)
            for name, why in unseen.items()
            if wants(name) and (route := replicat.routes.route(name))
        ]
        known = [
            table for table in end.state.tables.values() if wants(table.name) and table.name not in unseen
        ]
        pairs = await read_pairs(replicat, target, known)
        if not (pairs or results):
            raise YbxError(
                Code.USAGE, f"{replicat.name} maps no such table", "`yb-extract check NAME` lists them"
            )
        comparison = _Comparison(replicat, source, target, registration, most_listed)
        results += [await comparison.compare(pair) for pair in pairs]
        await comparison.judge()
        return sorted(results, key=lambda result: (result.schema, result.table))


class _Comparison:
    def __init__(
        self,
        replicat: Replicat,
        source: Server,
        target: TargetServer,
        registration: Registration,
        most_listed: int,
    ) -> None:
        self._trail = replicat.trail
        self._source = source
        self._target = target
        self._store = Store(target.connection, replicat.name)
        self._publications = registration.publications
        self._most_listed = most_listed
        self._sightings: list[Sighting] = []
        self._unjudged_rows = 0

    async def compare(self, pair: Pair) -> TableResult:
        result = TableResult(*pair.source.name, display_name(*pair.route.target))
        try:
            async with (
                _snapshot(self._target.connection, self._target.dialect),
                _snapshot(self._source.control, self._source.dialect),
            ):
                await self._compare_snapshots(pair, result)
        except ServerError as error:
            if self._source.control.waited_seconds or self._target.connection.waited_seconds:
                raise  # the other server is in the middle of its answer
            result.not_compared = error.message
        return result

    async def _compare_snapshots(self, pair: Pair, result: TableResult) -> None:
        source, target, layout = self._source.control, self._target.connection, pair.copy.layout
        stored = None if await self._store.missing_tables() else await self._store.read_position()
        copy = await self._store.read_copy(pair.source.name) if stored else None
        linked = linked_columns(pair.copy, pair.table) if pair.table else {}
        if pair.source.state != TableState.LIVE:
            result.not_compared = _unsettled(pair.source.state, pair.source.reason)
        elif copy and (held := next((c for c in (copy, pair.copy) if c.state != TableState.LIVE), None)):
            result.not_compared = _unsettled(held.state, held.reason)
            result.needs_reload = held.state == TableState.STALE
        elif not (stored and copy and pair.table):
            result.not_compared = "it has not been delivered yet"
        elif copy.layout.number != layout.number or len(linked) < len(layout.columns):
            result.not_compared = f"the target does not have layout {layout.number}"
        else:
            key = pair.route.key_columns or layout.key or layout.column_names
            condition = await chunks.row_filter(
                source, self._source.dialect, pair.source.name, self._publications
            )
            ours = Side(f"ONLY {sql.name(*pair.source.name)}", layout.column_names, key, condition)
            their_columns = tuple(linked[name].name for name in layout.column_names)
            theirs = Side(pair.table.own_rows, their_columns, tuple(linked[name].name for name in key))
            await source.query(f"SELECT FROM {ours.table} LIMIT 1")  # takes the snapshot
            sighting = Sighting(result, key, stored.position, time.time_ns() // 1000)
            digests = await _both(_digests(source, ours), _digests(target, theirs))
            result.source_rows, result.target_rows = (sum(map(_row_count, found)) for found in digests)
            if ranges := {line.split(b"\t")[0].decode() for line in digests[0] ^ digests[1]}:
                lines = source.copy_out(ours.rows_in(ranges), _BATCH_BYTES)
                their_lines = target.copy_out(theirs.rows_in(ranges), _BATCH_BYTES)
                async for difference in differing_rows(ours, lines, their_lines):
                    if not sighting.rows:
                        self._sightings.append(sighting)
                    sighting.add(difference)
                    self._unjudged_rows += 1
                    if self._unjudged_rows >= _MOST_UNJUDGED_ROWS:
                        await self.judge()

    async def judge(self) -> None:
        """Many tables at a time, because each judgement waits for the Extract's next look."""
        sightings, self._sightings, self._unjudged_rows = self._sightings, [], 0
        if sightings:
            await discount_changes(self._trail, sightings)
        for sighting in sightings:
            found, result = sighting.differences(), sighting.result
            result.rows_in_flight += sighting.count - len(found)
            result.differing_rows += len(found)
            result.needs_reload |= bool(found)
            result.differences += found[: self._most_listed - len(result.differences)]
            sighting.clear()


def _unsettled(state: TableState, reason: str) -> str:
    return f"it is {state}: {reason}" if reason else f"it is {state}"


@asynccontextmanager
async def _snapshot(connection: Connection, dialect: Dialect) -> AsyncIterator[None]:
    """It is taken by the first query. On YugabyteDB, only a deferrable one is spared read restarts."""
    is_yugabyte = isinstance(dialect, YugabyteDialect)
    level = "SERIALIZABLE, DEFERRABLE" if is_yugabyte else "REPEATABLE READ"
    await connection.query(f"BEGIN READ ONLY, ISOLATION LEVEL {level}")
    try:
        yield
    finally:
        if not connection.waited_seconds:
            await connection.query("ROLLBACK")


async def _digests(connection: Connection, side: Side) -> set[bytes]:
    return {line async for lines in connection.copy_out(side.range_digests(), _BATCH_BYTES) for line in lines}


def _row_count(digest: bytes) -> int:
    return int(digest.split(b"\t")[1])


async def _both(*reads: Awaitable[set[bytes]]) -> list[set[bytes]]:
    """Side by side. A failure of one waits for the other, so that both connections stay usable."""
    outcomes = await asyncio.gather(*reads, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [outcome for outcome in outcomes if isinstance(outcome, set)]
