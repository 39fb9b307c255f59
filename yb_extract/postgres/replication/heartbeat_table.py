"""The heartbeat table: one row for each Extract, which names the slot's owner and stores its heartbeat.

Everything that the stream must show us is in `token`. It changes with every write, so it is sent even
under YugabyteDB's replica identity CHANGE. A second row, `NAME choices`, may have a document in `token`.
"""

import re
import uuid
from typing import Self

from msgspec import Struct

from yb_extract.errors import Code, YbxError
from yb_extract.model.row_codec import decode_images
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import NEW_SLOT
from yb_extract.postgres.replication.pgoutput import Relation

SCHEMA = "yb_extract"
TABLE = "heartbeat"
QUALIFIED = f"{SCHEMA}.{TABLE}"
CREATE_SCHEMA = f"CREATE SCHEMA {SCHEMA}"
CREATE_TABLE = f"""CREATE TABLE {QUALIFIED} (
    extract_name text PRIMARY KEY,
    trail_id text NOT NULL,
    run_place text,
    claim bigint NOT NULL DEFAULT 0,
    token text NOT NULL DEFAULT '',
    written_at timestamptz NOT NULL DEFAULT now()
)"""

DROP_IF_UNUSED = f"""DO $$ BEGIN
    LOCK TABLE {QUALIFIED};
    IF NOT EXISTS (SELECT FROM {QUALIFIED})
       AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = '{QUALIFIED}'::regclass) THEN
        DROP TABLE {QUALIFIED};
        DROP SCHEMA {SCHEMA};
    END IF;
EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege OR lock_not_available THEN NULL;
END $$"""

_TOKEN = re.compile(r"([0-9]+):([^:]*):([0-9]+)(?::([0-9]+))?")


class Token(Struct, frozen=True):
    """The value of one heartbeat: the claim and session that wrote it, and two counters.

    `beat` counts within that session, and `serial` over the row's whole life.
    """

    claim: int
    session: str
    beat: int
    serial: int = 0
    """A count of all writes, across sessions, so it falls only if the database is restored."""

    def __str__(self) -> str:
        return f"{self.claim}:{self.session}:{self.beat}:{self.serial}"

    def next(self) -> "Token":
        return Token(self.claim, self.session, self.beat + 1, self.serial + 1)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _TOKEN.fullmatch(text)
        return cls(int(match[1]), match[2], int(match[3]), int(match[4] or 0)) if match else None


def token_in(relation: Relation, row: bytes, group: str) -> Token | None:
    """Return the token in a streamed change of the heartbeat table, if that is this Extract's row."""
    values = dict(
        zip((column.name for column in relation.columns), decode_images(row)[1] or (), strict=False)
    )
    text = values.get("token")
    return Token.parse(text) if values.get("extract_name") == group and isinstance(text, str) else None


class Owner(Struct, frozen=True):
    """An Extract's heartbeat row: the trail and the run that own its slot."""

    trail_id: str
    run_place: str | None
    """The host and trail of the run that holds the claim; None after a clean stop."""
    claim: int
    token: str
    written_at: str


class HeartbeatObjects(Struct, frozen=True):
    """Whether the heartbeat's schema and table exist, and what our role may do with them."""

    has_schema: bool
    table_oid: int | None
    replica_identity: str | None
    is_owned: bool | None
    is_writable: bool | None


async def read_objects(connection: Connection) -> HeartbeatObjects:
    [objects] = await connection.fetch(
        f"""SELECT n.oid IS NOT NULL AS has_schema, c.oid::bigint AS table_oid,
                   c.relreplident AS replica_identity, pg_has_role(c.relowner, 'USAGE') AS is_owned,
                   has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
                       AND has_table_privilege(c.oid, 'UPDATE') AS is_writable
            FROM (SELECT 1) AS one
            LEFT JOIN pg_namespace n ON n.nspname = '{SCHEMA}'
            LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = '{TABLE}'""",
        HeartbeatObjects,
    )
    return objects


async def require_published(connection: Connection, publication: str) -> None:
    """Raise if heartbeats are no longer streamed, since no catalog reading or load could then take effect."""
    listed = await connection.query(
        f"""SELECT 1 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
            WHERE p.pubname = {sql.literal(publication)} AND p.pubupdate
              AND r.prrelid = to_regclass('{QUALIFIED}')"""
    )
    if not listed:
        message = f"publication {publication} no longer publishes the updates of {QUALIFIED}"
        raise YbxError(Code.STREAM_UNUSABLE, message, f"undo that change, or {NEW_SLOT}")


class HeartbeatRow:
    """Reads and writes one Extract's row. Each update succeeds only if nobody else has written since."""

    def __init__(self, group: str) -> None:
        self._name = sql.literal(group)
        self._choices_name = sql.literal(f"{group} choices")
        self._is_ours = f"extract_name = {self._name}"

    def insert_sql(self, trail_id: str) -> str:
        values = f"{self._name}, {sql.literal(trail_id)}"
        return f"INSERT INTO {QUALIFIED} (extract_name, trail_id) VALUES ({values})"

    def delete_sql(self) -> str:
        return f"DELETE FROM {QUALIFIED} WHERE extract_name IN ({self._name}, {self._choices_name})"

    async def read_choices(self, connection: Connection) -> str | None:
        return await connection.value(
            f"SELECT (SELECT token FROM {QUALIFIED} WHERE extract_name = {self._choices_name})"
        )

    async def write_choices(self, connection: Connection, claim: int | None, text: str) -> None:
        """Store the document, unless a `claim` is given and another run has claimed the slot."""
        await connection.query(
            f"""INSERT INTO {QUALIFIED} (extract_name, trail_id, token)
                SELECT {self._choices_name}, trail_id, {sql.literal(text)} FROM {QUALIFIED}
                WHERE {self._is_ours} AND claim = {"claim" if claim is None else claim}
                ON CONFLICT (extract_name) DO UPDATE SET token = excluded.token, written_at = now()"""
        )

    async def read(self, connection: Connection) -> Owner | None:
        if (await read_objects(connection)).table_oid is None:
            return None
        found = await connection.fetch(f"SELECT * FROM {QUALIFIED} WHERE {self._is_ours}", Owner)
        return found[0] if found else None

    async def claim(self, connection: Connection, seen: Owner, claim: int, place: str | None) -> Token | None:
        """Write a new session's first heartbeat. None if the slot was claimed since `seen` was read."""
        serial = "coalesce(nullif(split_part(token, ':', 4), '')::bigint, 0) + 1"
        changes = (
            f"claim = {claim}, run_place = {sql.literal(place) if place else 'NULL'},"
            f" token = '{claim}:{uuid.uuid4().hex}:1:' || ({serial})::text"
        )
        return await self._update(connection, changes, f"claim = {seen.claim}")

    async def give_to(self, connection: Connection, seen: Owner, trail_id: str) -> bool:
        """Name another trail, and displace every run. Return False if the row has changed since `seen`."""
        changes = f"trail_id = {sql.literal(trail_id)}, claim = claim + 1, run_place = NULL"
        condition = f"{self._is_ours} AND claim = {seen.claim} AND token = {sql.literal(seen.token)}"
        return bool(await connection.query(f"UPDATE {QUALIFIED} SET {changes} WHERE {condition} RETURNING 1"))

    async def beat(self, connection: Connection, last: Token) -> bool:
        """Write the next heartbeat after `last`. Return False if the row's token is no longer `last`."""
        return bool(await self._update(connection, f"token = '{last.next()}'", f"token = '{last}'"))

    async def release(self, connection: Connection, claim: int) -> None:
        await self._update(connection, "run_place = NULL", f"claim = {claim}")

    async def _update(self, connection: Connection, changes: str, condition: str) -> Token | None:
        statement = f"UPDATE {QUALIFIED} SET {changes}, written_at = now() WHERE {self._is_ours}"
        return Token.parse(await connection.value(f"{statement} AND {condition} RETURNING token") or "")
