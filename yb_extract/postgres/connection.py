"""Drives one libpq connection with asyncio, with a deadline on every wait.

psycopg has no replication API, and its cursors answer a cancellation by waiting for the server, which a
frozen one never answers. So psycopg connects, and we drive its `pgconn` from there.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Self, TypeVar

import msgspec
import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.postgres import errors, session_settings, sql
from yb_extract.postgres.address import Address
from yb_extract.postgres.session_settings import PINNED, SessionSettings, names_a_table

T = TypeVar("T")
Rows = list[list[str | None]]

_TIMEOUTS_SINCE_VERSION = {"idle_session_timeout": 14_0000, "transaction_timeout": 17_0000}
# Older replication grammars, such as YugabyteDB 2024.2's, may take only one statement at a time.
_STREAM_TAKES_SCRIPTS_SINCE_VERSION = 15_0000
_COPY_BATCH_BYTES = 512 * 1024
_COPY_MESSAGE_BYTES = 4 << 20
_RETRY_SEND_SECONDS = 0.1
_MOST_TLS_READS = 32
_TLS_READ_AHEAD_BYTES = 8192


class Connection:
    """Runs scripts under our settings, straight on a server or through a pooler."""

    def __init__(self, driver: psycopg.AsyncConnection, address: Address, name: str) -> None:
        self._driver = driver  # libpq's notices reach us only while it lives
        self._pgconn = pgconn = driver.pgconn
        self._socket = pgconn.socket
        self._waits: set[asyncio.Future[bool]] = set()
        self._settings = SessionSettings()
        self._fatal_error: YbxError | None = None
        self._is_tls_stream = False
        self.opened_at = time.monotonic()
        self.seen_working_at = 0.0
        """When the server was last seen working on our statement.

        A monitor sets it to extend the deadline.
        """
        self._heard_at = self.opened_at
        self.name = name
        """The application name, by which its backend is found. A pooler does not tell the backend's PID."""
        self.timeout_seconds = address.timeout_seconds
        self.host = pgconn.host.decode()
        self.node = f"{self.host}:{pgconn.port.decode()}"
        reached = {"host": self.host, "hostaddr": pgconn.hostaddr.decode(), "port": pgconn.port.decode()}
        self.address = replace(address, options=address.options | reached)
        """The address of the node that this connection reached, even if several hosts were listed."""
        driver.add_notice_handler(self._note_fatal_error)

    @classmethod
    async def open(
        cls, address: Address, purpose: str = "", *, replication: bool = False, in_usual_zone: bool = False
    ) -> Self:
        """Connect, and put our settings in force. `purpose` becomes part of the application name.

        With `in_usual_zone`, statements on users' tables run in the time zone that the server gave us.
        """
        name = " ".join(filter(None, (address.application, purpose, secrets.token_hex(4))))
        options = address.libpq_options(name, replication=replication)
        try:
            driver = await psycopg.AsyncConnection.connect(
                psycopg.conninfo.make_conninfo("", **options), autocommit=True, prepare_threshold=None
            )
        except (psycopg.Error, UnicodeError) as error:
            if replication and "unsupported startup parameter: replication" in str(error):
                raise _pooled_stream() from None
            raise errors.connection_error(str(error)) from None
        connection = cls(driver, address, name)
        try:
            await (connection._prepare_to_stream() if replication else connection._prepare(in_usual_zone))
        except BaseException:
            connection.close()
            raise
        return connection

    @property
    def _pinned(self) -> dict[str, str]:
        version = self._pgconn.server_version
        return PINNED | {name: "0" for name, since in _TIMEOUTS_SINCE_VERSION.items() if version >= since}

    async def _prepare(self, in_usual_zone: bool) -> None:
        [defaults] = await self.query(session_settings.defaults_query(self._pgconn.backend_pid))
        settings = SessionSettings.of(defaults, in_usual_zone=in_usual_zone)
        if settings.is_pooled and self._pgconn.parameter_status(b"standard_conforming_strings") != b"on":
            # A message is parsed before any of it runs. Poolers keep this setting for each client.
            await self.query("SET standard_conforming_strings = on")
        self._settings = settings
        await self.set(self._pinned | ({"application_name": self.name} if self.is_pooled else {}))

    async def _prepare_to_stream(self) -> None:
        self._is_tls_stream = self._pgconn.ssl_in_use
        if b"-YB-" not in (self._pgconn.parameter_status(b"server_version") or b""):
            is_walsender = "pg_catalog.pg_backend_pid() IN (SELECT pid FROM pg_catalog.pg_stat_replication)"
            is_pooled = session_settings.pooler_query(self._pgconn.backend_pid)
            if await self.query(f"{is_pooled}, {is_walsender}") == [["t", "f"]]:
                raise _pooled_stream()
        if self._pgconn.server_version >= _STREAM_TAKES_SCRIPTS_SINCE_VERSION:
            await self.set(self._pinned)
            return
        for name, text in self._pinned.items():
            await self.set({name: text})

    @property
    def is_pooled(self) -> bool:
        """Whether the next transaction may get another backend."""
        return self._settings.is_pooled

    @property
    def leaves_utc(self) -> bool:
        """Whether statements on users' tables run in another time zone than UTC."""
        return bool(self._settings.usual_zone)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection at once, and cancel whoever waits for it."""
        if self._waits:  # the descriptor's number may be reused before the waiter runs again
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._socket)
            loop.remove_writer(self._socket)
            for wait in self._waits:
                wait.cancel()
        self._socket = -1
        self._pgconn.finish()

    @property
    def waited_seconds(self) -> float:
        """For how long the server has left a statement of ours unanswered."""
        is_busy = self._socket >= 0 and self._pgconn.transaction_status == pq.TransactionStatus.ACTIVE
        return time.monotonic() - self._heard_at if is_busy else 0

    async def set(self, settings: dict[str, str]) -> None:
        """Change settings for all that we send from now on. Call it outside a transaction.

        It uses SET, because YugabyteDB lets yb_db_admin change some settings in no other way.
        """
        verb = "SET LOCAL" if self.is_pooled else "SET"
        await self.query("; ".join(f"{verb} {name} = {sql.literal(text)}" for name, text in settings.items()))
        if self.is_pooled:
            self._settings.local |= settings

    async def query(self, statement: str) -> Rows:
        """Run SQL, and return the rows of its last statement that gave any."""
        rows: Rows = []
        for result in await self._run(statement.encode(), reads_tables=names_a_table(statement)):
            if result.status == pq.ExecStatus.TUPLES_OK:
                rows = [_row(result, number) for number in range(result.ntuples)]
        return rows

    async def value(self, statement: str) -> str | None:
        """Run SQL, and return the first value of its first row, or None."""
        rows = await self.query(statement)
        return rows[0][0] if rows else None

    async def fetch(self, statement: str, shape: type[T]) -> list[T]:
        """Run a query, and return its rows as `shape`, matched by column name."""
        rows = await self.query(f"SELECT row_to_json(found) FROM ({statement}) AS found")
        decoder = msgspec.json.Decoder(shape, strict=False)
        return [decoder.decode(row[0] or "null") for row in rows]

    async def start_copy(self, statement: str) -> None:
        """Start a COPY TO STDOUT or a replication stream, to be read with `read_copy`."""
        script = self._settings.printing_full_names(statement)
        await self._run(script.encode(), reads_tables=True)

    async def execute(self, script: bytes) -> list[int | None]:
        """Run a script on users' tables, and return each statement's row count."""
        return [result.command_tuples for result in await self._run(script, reads_tables=True)]

    async def execute_for_values(
        self, script: bytes, copies: Iterable[bytes], *, reads_tables: bool
    ) -> list[tuple[int, bytes | None]]:
        """Run a script, and return each statement's row count and its first value, if it has one.

        Each COPY FROM STDIN in the script takes the next of `copies`. A script that reads or writes users'
        tables runs under the application's search path.
        """
        results = await self._run(script, copies, reads_tables=reads_tables)
        return [
            (r.command_tuples or 0, r.get_value(0, 0) if r.ntuples and r.nfields else None) for r in results
        ]

    async def copy_out(self, statement: str, most_bytes: int) -> AsyncGenerator[list[bytes], None]:
        """Yield the lines of a COPY TO STDOUT in batches. Read it to its end, or close the connection."""
        await self.start_copy(statement)
        async with aclosing(self.copied_lines(most_bytes)) as batches:
            async for batch in batches:
                yield batch

    async def copied_lines(self, most_bytes: int = _COPY_BATCH_BYTES) -> AsyncGenerator[list[bytes], None]:
        """Yield the lines of the COPY under way in batches, and go on to the script's next COPY or its end.

        Only the last line of a batch can be huge.
        """
        batch_bytes = min(most_bytes, _COPY_BATCH_BYTES)
        batch: list[bytes] = []
        bytes_left, has_ended = batch_bytes, False
        while not has_ended:
            lines, size, has_ended = self.read_copy(bytes_left)
            batch += lines
            del lines  # a huge row must not stay in memory while the next is read
            bytes_left -= size
            if has_ended:
                await self.finish_copy()
            elif bytes_left > 0:
                await self._wait_for_answer()
                continue
            if batch:
                yield batch
                await asyncio.sleep(0)
            batch, bytes_left = [], batch_bytes

    def read_copy(self, most_bytes: int) -> tuple[list[bytes], int, bool]:
        """Return the messages that have arrived, their size, and whether the copy has ended."""
        messages: list[bytes] = []
        take, consume, keep = self._pgconn.get_copy_data, self._pgconn.consume_input, messages.append
        size = empty_reads = 0
        try:
            while size < most_bytes:
                length, data = take(1)
                if length > 0:
                    keep(data.tobytes())
                    size += length
                    empty_reads = 0
                elif length < 0:
                    return messages, size, True
                elif empty_reads == 2:  # under TLS, bytes can wait in the library while the socket is quiet
                    break
                else:
                    empty_reads += 1
                    for _ in range(self._reads_at_once(len(messages), size)):
                        consume()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        return messages, size, False

    def _reads_at_once(self, messages: int, size_bytes: int) -> int:
        """Under TLS a read gives one of a stream's messages, so a flow of small ones is read ahead."""
        if messages < _MOST_TLS_READS or not self._is_tls_stream:
            return 1
        return max(1, min(_MOST_TLS_READS, _TLS_READ_AHEAD_BYTES * messages // size_bytes))

    async def finish_copy(self) -> None:
        """Raise the error that ended a copy, if one did."""
        await self._results(iter(()))

    def send_copy_message(self, message: bytes) -> None:
        try:
            self._pgconn.put_copy_data(message)
            self._pgconn.flush()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None

    async def wait_readable(self, seconds: float | None) -> bool:
        """Wait for the server to send something. Return False if the time runs out."""
        return await self._wait(seconds)

    async def _run(
        self, script: bytes, copies: Iterable[bytes] = (), *, reads_tables: bool
    ) -> list[PGresult]:
        added: list[int] = []
        try:
            if (status := self._pgconn.transaction_status) != pq.TransactionStatus.INERROR:
                is_first = status == pq.TransactionStatus.IDLE
                script, added = self._settings.wrap(script, is_first=is_first, reads_tables=reads_tables)
            self._pgconn.send_query(script)
            await self._flush()
            results = await self._results(iter(copies))
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        for place in reversed(added):
            del results[place]
        return results

    async def _copy_in(self, data: bytes) -> None:
        for start in range(0, len(data), _COPY_MESSAGE_BYTES):
            while not self._pgconn.put_copy_data(memoryview(data)[start : start + _COPY_MESSAGE_BYTES]):
                await self._flush()
            await self._flush()
        while not self._pgconn.put_copy_end():
            await self._flush()
        await self._flush()

    async def _flush(self) -> None:
        self._heard_at = time.monotonic()
        # Each try also reads, so a server that is stuck sending notices gets going again.
        while self._pgconn.flush():
            if await self._wait(_RETRY_SEND_SECONDS, to_write=True):
                self._heard_at = time.monotonic()
            elif time.monotonic() - max(self._heard_at, self.seen_working_at) > self.timeout_seconds:
                raise self._timed_out()

    async def _results(self, copies: Iterator[bytes]) -> list[PGresult]:
        results: list[PGresult] = []
        refusal: YbxError | None = None
        try:
            while True:
                while self._pgconn.is_busy():
                    self._pgconn.consume_input()
                    if self._pgconn.is_busy():
                        await self._wait_for_answer()
                if (result := self._pgconn.get_result()) is None:
                    break
                if result.status == pq.ExecStatus.COPY_IN:
                    await self._copy_in(next(copies))
                    continue
                results.append(result)
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    refusal = refusal or self._refusal(result)
                elif result.status in (pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH):
                    break
        except psycopg.OperationalError as error:
            raise refusal or self._lost(error) from None
        if refusal:
            raise refusal
        return results

    async def _wait_for_answer(self) -> None:
        self._heard_at = time.monotonic()
        while not await self.wait_readable(self.timeout_seconds):
            if time.monotonic() - self.seen_working_at > self.timeout_seconds:
                raise self._timed_out()

    async def _wait(self, seconds: float | None, *, to_write: bool = False) -> bool:
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[bool] = loop.create_future()

        def wake(is_ready: bool) -> None:
            if not ready.done():
                ready.set_result(is_ready)

        (loop.add_writer if to_write else loop.add_reader)(self._socket, wake, True)
        self._waits.add(ready)
        timer = None if seconds is None else loop.call_later(seconds, wake, False)
        try:
            return await ready
        finally:
            self._waits.discard(ready)
            if self._socket >= 0:
                (loop.remove_writer if to_write else loop.remove_reader)(self._socket)
            if timer:
                timer.cancel()

    def _note_fatal_error(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "FATAL" and notice.sqlstate:
            self._fatal_error = errors.classify(notice.sqlstate, notice.message_primary or "")

    def _refusal(self, result: PGresult) -> YbxError:
        sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE)
        primary = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        text = primary.decode(errors="replace")
        is_raised = result.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"exec_stmt_raise"
        return errors.classify(sqlstate.decode(), text, is_raised=is_raised) if sqlstate else self._lost(text)

    def _lost(self, cause: object) -> YbxError:
        first_line = str(cause).strip().partition("\n")[0]
        return self._fatal_error or TransientError(Code.CONNECTION_LOST, f"lost {self.node}: {first_line}")

    def _timed_out(self) -> YbxError:
        message = f"{self.node} gave no answer in {self.timeout_seconds:g} s"
        return TransientError(Code.CONNECTION_LOST, message)


def _pooled_stream() -> YbxError:
    message = "SOURCEDB leads to a connection pooler, which does not pass replication connections on"
    return YbxError(Code.LOGIN_REFUSED, message, "give SOURCEDB the server's own host and port")


def _row(result: PGresult, number: int) -> list[str | None]:
    values = (result.get_value(number, column) for column in range(result.nfields))
    return [None if value is None else value.decode() for value in values]
