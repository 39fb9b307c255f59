"""A Replicat's own tables on the target: who may apply, the position, and the state of each copy."""

import logging
import socket
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, YbxError
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.target import ProcessMemory, Sealed, StoredPosition
from yb_extract.targets.postgres import catalog, time_zone
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail import Position

log = logging.getLogger(__name__)

VERSION = 1
REPLICATS, TABLES = f"{SCHEMA}.replicats", f"{SCHEMA}.replicat_tables"
INDEXES, ROWS = f"{SCHEMA}.replicat_indexes", f"{SCHEMA}.replicat_rows"
PARENTS = f"{SCHEMA}.replicat_parents"
STRUCTURE = f"{SCHEMA}.replicat_structure"
RECEIPTS = f"{SCHEMA}.replicat_receipts"
EXCEPTIONS = f"{SCHEMA}.exceptions"
FORMER_COPIES = f"{SCHEMA}.former_copies"
_OPTIONAL = {RECEIPTS, EXCEPTIONS, FORMER_COPIES}
_DEFINITIONS = {
    FORMER_COPIES: "id text PRIMARY KEY, state text NOT NULL",
    EXCEPTIONS: "id uuid PRIMARY KEY, replicat text NOT NULL, state text NOT NULL, refused_at timestamptz,"
    " source_schema text, source_table text, target text, op text, before json, after json, sqlstate text,"
    " cause text, position text, transaction text, copy text, layout bigint, number bigint, record bytea",
    RECEIPTS: "replicat text, position text, state text NOT NULL, PRIMARY KEY (replicat, position)",
    STRUCTURE: "replicat text, id text, state text NOT NULL, PRIMARY KEY (replicat, id)",
    PARENTS: "replicat text PRIMARY KEY, state text NOT NULL",
    REPLICATS: "replicat text PRIMARY KEY, version int NOT NULL, run text NOT NULL, host text NOT NULL,"
    " trail_id text, position text",
    TABLES: "replicat text, source_schema text, source_table text, state text NOT NULL,"
    " PRIMARY KEY (replicat, source_schema, source_table)",
    INDEXES: "replicat text, table_schema text, table_name text, index_name text, statements text NOT NULL,"
    " PRIMARY KEY (replicat, table_schema, index_name)",
    ROWS: "replicat text, source_schema text, source_table text, written text, may_replace bool,"
    " PRIMARY KEY (replicat, source_schema, source_table)",
}
SEALED, AWAITING_CUTOVER = "sealed", "awaiting cutover"
"""Values that `cutover` stores in place of a claim. No process may claim a row that has one."""
_MADE_MEANWHILE = ("23505", "42P06", "42P07", "42710", "42723")


@dataclass
class DatabaseMemory(ProcessMemory):
    """What passes from one session with a database to the next."""

    claim: str = ""
    """This process's claim as the target stores it: the time when it was made, and `run`."""
    sessions: int = 0
    """How many sessions have begun. Each tries another of TARGETDB's hosts first."""
    bisects_until: float = 0
    """The monotonic time until which scripts have savepoints, so that a failing row can be found."""
    refused_merges: dict[Name, str] = field(default_factory=dict)
    """Why the last session's merge of a table failed."""
    tried_merges: dict[Name, bool] = field(default_factory=dict)
    """Whether the last merge of each table had permission to replace rows."""
    loosened_for: object = None
    """The settings under which the target was last loosened. None has the next session do that first."""
    needed_objects: set[str] = field(default_factory=set)
    """The ids of the source's types and functions that tables have asked for."""
    blamed_links: set[str] = field(default_factory=set)
    """The constraints from the source that the next session drops for a while, since they refused a row."""
    tried_lifts: set[tuple[Position | None, frozenset[str]]] = field(default_factory=set)
    hindrances: list[YbxError] = field(default_factory=list)
    """What the last tightening has left undone."""


def _claimed_micros(claim: str) -> int:
    """Return when a claim was made. One of release 0.1.0 has no time."""
    micros, has_time, _ = claim.partition(":")
    return int(micros) if has_time and micros.isdecimal() else 0


def _as_json(state: TableCopy | RowChecksum) -> str:
    return sql.literal(msgspec.json.encode(state).decode())


class CheckpointStore:
    """Reads the Replicat's own tables, and builds the statements that write them."""

    def __init__(self, connection: Connection, replicat: str) -> None:
        self._connection = connection
        self._replicat = replicat
        self.name = sql.literal(replicat)
        self.is_ours = f"replicat = {self.name}"
        self._was_absent = False
        self._committed = self._written = ""
        """The position, as this session last committed it and as its open transaction has it."""

    @property
    def committed_position(self) -> str:
        return self._committed

    async def has_receipts(self) -> bool:
        """Tell whether workers have committed load rows beyond the position. Ask only after `claim`."""
        if not await self.has_table(RECEIPTS):
            return False
        return bool(await self._connection.query(f"SELECT FROM {RECEIPTS} WHERE {self.is_ours} LIMIT 1"))

    async def has_table(self, name: str) -> bool:
        return name not in await self._absent_tables()

    async def missing_tables(self) -> list[str]:
        """Return the absent ones among the tables that every release makes."""
        return [name for name in await self._absent_tables() if name in (REPLICATS, TABLES, INDEXES)]

    async def _absent_tables(self) -> list[str]:
        found = await self._connection.query(
            f"""SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                WHERE nspname = '{SCHEMA}'"""
        )
        return [name for name in _DEFINITIONS if [name] not in found]

    async def create(self, optional: Collection[str] = ()) -> None:
        """Create what our schema lacks. It looks first, as IF NOT EXISTS needs the privilege too."""
        statements = [] if await catalog.has_schema(self._connection, SCHEMA) else [f"CREATE SCHEMA {SCHEMA}"]
        absent = await self._absent_tables()
        self._was_absent = REPLICATS in absent
        absent = [name for name in absent if name in optional or name not in _OPTIONAL]
        statements += [f"CREATE TABLE {name} ({_DEFINITIONS[name]})" for name in absent]
        for name, definition in time_zone.FUNCTIONS.items() if self._connection.leaves_utc else ():
            if not await self._connection.value(f"SELECT to_regproc('{name}')"):
                statements += f"CREATE FUNCTION {name}{definition}", f"GRANT ALL ON FUNCTION {name} TO PUBLIC"
        for statement in statements:
            try:
                await self._connection.query(statement)
            except ServerError as error:
                if error.sqlstate not in _MADE_MEANWHILE:  # by another Replicat
                    raise

    async def claim(self, memory: DatabaseMemory) -> None:
        """Claim the right to apply, which the newest process has.

        The row's lock makes this wait for the older process's last transaction. A claim records when it was
        made, so if a restore of the target brings back an older claim, this process claims again.
        """
        await self.read_position()
        now = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint"
        [[found, now_micros]] = await self._connection.query(
            f"SELECT (SELECT run FROM {REPLICATS} WHERE {self.is_ours}), {now}"
        )
        if found == SEALED:
            raise Sealed(self._replicat)
        if found == AWAITING_CUTOVER:
            message = f"{self._replicat} is the way back of a cut-over that has not ended"
            raise YbxError(Code.SEALED, message, "run that `yb-extract cutover` again, or give it --cancel")
        if not memory.has_claimed:
            memory.claim = f"{max(int(now_micros or 0), _claimed_micros(found or '') + 1)}:{memory.run}"
        elif found != memory.claim:
            is_restored = (
                _claimed_micros(found) < _claimed_micros(memory.claim) if found else self._was_absent
            )
            if not is_restored:
                message = (
                    f"another copy of {self._replicat} has started on this target, or it was unregistered"
                )
                raise YbxError(Code.OTHER_REPLICAT, message, "run one copy of it")
            log.warning("the target has gone back to a state from before this process started")
        rows = await self._connection.query(
            f"""INSERT INTO {REPLICATS} AS stored (replicat, version, run, host)
                VALUES ({self.name}, {VERSION}, '{memory.claim}', {sql.literal(socket.gethostname())})
                ON CONFLICT (replicat) DO UPDATE SET run = excluded.run, host = excluded.host
                WHERE stored.run IN (excluded.run, {sql.literal(found or "")}) RETURNING position"""
        )
        if not rows:
            raise self.claim_changed()
        memory.has_claimed = True
        self._committed = self._written = rows[0][0] or ""

    def write_claim(self, claim: str) -> str:
        """Build the statement that replaces any process's claim, and so stops its next commit.

        `SEALED` and `AWAITING_CUTOVER` get a higher version, which also stops a release that has no seals.
        """
        version = VERSION + (claim in (SEALED, AWAITING_CUTOVER))
        return f"""INSERT INTO {REPLICATS} (replicat, version, run, host)
                   VALUES ({self.name}, {version}, {sql.literal(claim)}, {sql.literal(socket.gethostname())})
                   ON CONFLICT (replicat) DO UPDATE SET run = excluded.run, version = excluded.version"""

    def lock_claim(self) -> str:
        """Build the statement that waits for the Replicat's open transaction, and holds up its next one."""
        return f"SELECT FROM {REPLICATS} WHERE {self.is_ours} FOR UPDATE"

    async def read_claim(self) -> str | None:
        if not await self.has_table(REPLICATS):
            return None
        return await self._connection.value(f"SELECT run FROM {REPLICATS} WHERE {self.is_ours}")

    def hold_claim(self, memory: DatabaseMemory) -> str:
        """Build each transaction's first statement, which locks the Replicat's row.

        It updates no row if the claim or the position has changed since our last commit.
        """
        return f"UPDATE {REPLICATS} SET version = {VERSION} WHERE {self._is_as_we_left_it(memory)}"

    def check_claim(self, memory: DatabaseMemory) -> str:
        return f"SELECT FROM {REPLICATS} WHERE {self._is_as_we_left_it(memory)}"

    def _is_as_we_left_it(self, memory: DatabaseMemory) -> str:
        """Build the condition that our row still has our claim and our last committed position.

        The position is compared too, because a restore of the target could otherwise go unnoticed.
        """
        position = sql.literal(self._committed)
        return f"{self.is_ours} AND run = '{memory.claim}' AND coalesce(position, '') = {position}"

    def has_right_to_apply(self, memory: DatabaseMemory) -> str:
        """Build a condition that holds unless a newer process has displaced this one."""
        is_claimed = f"EXISTS (SELECT FROM {REPLICATS} WHERE {self.is_ours} AND run = '{memory.claim}')"
        return is_claimed if memory.has_claimed else "true"

    def note_commit(self) -> None:
        self._committed = self._written

    def claim_changed(self) -> Restart:
        """Build the restart after which we learn whether the target was restored, or we were displaced."""
        return Restart("the position or the claim on the target has changed")

    async def read_position(self) -> StoredPosition | None:
        rows = await self._connection.query(
            f"SELECT version, trail_id, position, run FROM {REPLICATS} WHERE {self.is_ours}"
        )
        version, trail_id, position, run = rows[0] if rows else (None, None, None, None)
        if int(version or 0) > VERSION and run not in (SEALED, AWAITING_CUTOVER):
            message = f"{self._replicat}'s state on the target has version {version}"
            raise YbxError(Code.TRAIL_TOO_NEW, message, "run a newer yb-extract")
        return StoredPosition(trail_id, Position.parse(position)) if trail_id and position else None

    def write_position(self, stored: StoredPosition) -> str:
        self._written = str(stored.position)
        values = f"trail_id = {sql.literal(stored.trail_id)}, position = '{stored.position}'"
        return f"UPDATE {REPLICATS} SET {values} WHERE {self.is_ours}"

    async def read_copies(self, sources: Iterable[Name] = ()) -> dict[Name, TableCopy]:
        """Return the stored state of these source tables, or of all if none is named."""
        named = ", ".join(f"({sql.literal(schema)}, {sql.literal(table)})" for schema, table in sources)
        only = f" AND (source_schema, source_table) IN (VALUES {named})" if named else ""
        rows = await self._connection.query(f"SELECT state FROM {TABLES} WHERE {self.is_ours}{only}")
        copies = (msgspec.json.decode(state or "", type=TableCopy) for [state] in rows)
        return {copy.source: copy for copy in copies}

    async def read_others_copies(self) -> list[tuple[TableCopy, RowChecksum | None]]:
        """Return the copies of the database's other Replicats, each with the rows that its Replicat wrote."""
        rows = await self._connection.query(
            f"""SELECT state, written FROM {TABLES}
                LEFT JOIN {ROWS} USING (replicat, source_schema, source_table) WHERE NOT {self.is_ours}"""
        )
        decode = msgspec.json.decode
        return [
            (decode(state or "", type=TableCopy), decode(written, type=RowChecksum) if written else None)
            for state, written in rows
        ]

    def write_copies(self, copies: Iterable[TableCopy]) -> str:
        return self._write(TABLES, "state", {copy.source: _as_json(copy) for copy in copies})

    def _is_about(self, source: Name) -> str:
        schema, table = map(sql.literal, source)
        return f"{self.is_ours} AND source_schema = {schema} AND source_table = {table}"

    async def read_own_rows(self) -> dict[Name, RowChecksum]:
        rows = await self._connection.query(
            f"SELECT source_schema, source_table, written FROM {ROWS} WHERE {self.is_ours}"
        )
        return {
            (schema or "", table or ""): msgspec.json.decode(written, type=RowChecksum)
            for schema, table, written in rows
            if written
        }

    def write_own_rows(self, records: Mapping[Name, RowChecksum | None]) -> str:
        values = {name: _as_json(own) if own else "NULL" for name, own in records.items()}
        return self._write(ROWS, "written", values)

    def write_permits(self, sources: Iterable[Name], *, may_replace: bool) -> str:
        """Build the statement that lets, or no longer lets, the tables' next loads replace others' rows."""
        return self._write(ROWS, "may_replace", dict.fromkeys(sources, str(may_replace)))

    async def has_permit(self, source: Name) -> bool:
        query = f"SELECT FROM {ROWS} WHERE {self._is_about(source)} AND may_replace"
        return bool(await self._connection.query(query))

    def _write(self, table: str, column: str, values: dict[Name, str]) -> str:
        """Build the statement that sets one column in the row of each source table."""
        rows = (
            f"({self.name}, {', '.join(map(sql.literal, name))}, {value})" for name, value in values.items()
        )
        key = "replicat, source_schema, source_table"
        return f"""INSERT INTO {table} ({key}, {column}) VALUES {", ".join(rows)}
                   ON CONFLICT ({key}) DO UPDATE SET {column} = excluded.{column}"""

    async def forget(self) -> None:
        """Delete the Replicat's state. A sealed one keeps its row, so that it stays sealed."""
        tables = {REPLICATS, TABLES, ROWS, PARENTS, STRUCTURE, RECEIPTS} - set(await self._absent_tables())
        unsealed = {REPLICATS: f" AND run <> '{SEALED}'"}
        await self._connection.query(
            "; ".join(
                f"DELETE FROM {table} WHERE {self.is_ours}{unsealed.get(table, '')}"
                for table in sorted(tables, reverse=True)
            )
        )
