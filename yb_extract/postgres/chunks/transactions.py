"""The transactions in which chunks are read: how they are opened, and which commits they can see."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication import heartbeat_table

_DEFERRED_AFTER_A_RESTART = 8
# Grouping by a sort, or in a hash table that does not fit, writes every row to temporary files.
_GROUP_IN_MEMORY = "SET LOCAL enable_sort = off; SET LOCAL work_mem = '16MB'"
_XID_RANGE = 1 << 32
SNAPSHOT_QUERY = "SELECT txid_current_snapshot()"


class ChunkTransactions:
    """Wraps each read in a short transaction of its own.

    YugabyteDB fails a COPY with "restart read required" if it meets a row written within the clock skew of
    its read time, perhaps after it has sent other rows. A deferrable transaction avoids that, but first waits
    out the skew, half a second. So reads are deferrable only for a while after such a failure.

    Given an Extract's name, each transaction on YugabyteDB also reads its heartbeat row. A snapshot that sees
    one heartbeat and not the next lies between their commit times, whichever node's clock set its read time.
    """

    def __init__(self, dialect: Dialect, extract_name: str | None = None) -> None:
        self._dialect = dialect
        self._extract_name = extract_name
        self._deferred_left = 0
        self._was_deferred = False

    def around(self, copy: str) -> str:
        """Return the script for `Connection.copy_out`. After a `ServerError`, call `recover`."""
        self._was_deferred = self._deferred_left > 0
        self._deferred_left -= self._was_deferred
        level = "SERIALIZABLE, DEFERRABLE" if self._was_deferred else "REPEATABLE READ"
        statements = [f"BEGIN READ ONLY, ISOLATION LEVEL {level}", _GROUP_IN_MEMORY]
        if self._dialect.has_hash_keys:  # the planner may answer a wide range of hash codes with a full scan
            statements.append("SET LOCAL enable_seqscan = off")
        if self._extract_name and not self._dialect.has_transaction_ids:
            own_row = f"extract_name = {sql.literal(self._extract_name)}"
            statements.append(f"SELECT token FROM {heartbeat_table.QUALIFIED} WHERE {own_row}")
        return "; ".join([*statements, copy, "COMMIT"])

    async def recover(self, connection: Connection, error: ServerError) -> bool:
        """End the failed transaction. True if the read should be repeated at once, from its start."""
        if has_ended_connection(error):
            return False
        await connection.query("ROLLBACK")
        if self._was_deferred or "restart read required" not in error.primary.lower():
            return False
        self._deferred_left = _DEFERRED_AFTER_A_RESTART
        return True


def has_ended_connection(error: ServerError) -> bool:
    return error.sqlstate.startswith(("08", "57P"))


@dataclass(frozen=True)
class MvccSnapshot:
    """A PostgreSQL MVCC snapshot, with its transaction ids reduced to the 32 bits that the stream has.

    It is needed because, with a slow standby, a commit is streamed before queries can see it.
    """

    next_xid: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Self:
        _, next_xid, running = text.split(":")
        xids = frozenset(int(xid) % _XID_RANGE for xid in running.split(",") if xid)
        return cls(int(next_xid) % _XID_RANGE, xids)

    @property
    def oldest_xid(self) -> int:
        """The oldest transaction that it does not see."""
        return max((self.next_xid, *self.running), key=lambda xid: (self.next_xid - xid) % _XID_RANGE)

    def sees(self, xid: int) -> bool:
        """Return whether a committed transaction is visible."""
        return precedes(xid, self.next_xid) and xid not in self.running


def precedes(xid: int, other: int) -> bool:
    """Return whether one transaction id is older than another. They wrap around."""
    return 0 < (other - xid) % _XID_RANGE < _XID_RANGE // 2


async def take_snapshot(connection: Connection) -> MvccSnapshot:
    return MvccSnapshot.parse(await connection.value(SNAPSHOT_QUERY) or "")


async def read_writers(connection: Connection, relation_id: int) -> set[int]:
    """Return the open and prepared transactions that may have written to a table."""
    return {xid for _, xid in await read_table_writers(connection, [relation_id])}


async def read_table_writers(connection: Connection, relation_ids: Iterable[int]) -> set[tuple[int, int]]:
    """Return each pair of a table and an open or prepared transaction that may have written to it."""
    rows = await connection.query(
        f"""WITH locks AS (SELECT * FROM pg_locks WHERE granted)
            SELECT held.relation, own.transactionid
            FROM locks AS held JOIN locks AS own USING (virtualtransaction)
            WHERE held.relation = ANY({sql.oids(relation_ids)})
              AND held.mode NOT IN ('AccessShareLock', 'RowShareLock')
              AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
              AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'"""
    )
    return {(int(id), int(xid)) for id, xid in rows if id and xid}


async def is_being_altered(connection: Connection, relation_id: int) -> bool:
    """Return whether the table has the exclusive lock that DDL on its columns takes.

    DDL keeps that lock until its change is visible.
    """
    locks = f"SELECT 1 FROM pg_locks WHERE relation = {relation_id} AND granted"
    return bool(await connection.query(f"{locks} AND mode = 'AccessExclusiveLock'"))
