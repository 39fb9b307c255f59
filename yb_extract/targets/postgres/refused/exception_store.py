"""Reads and writes the exceptions table, which gets its rows in the transaction that holds the position."""

import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass

from yb_extract.model.derived import source_of
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.refusals import Refusal
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.checkpoint import EXCEPTIONS, CheckpointStore
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail import Change, Position

_COLUMNS = (
    "id, replicat, state, refused_at, source_schema, source_table, target, op, before, after, sqlstate,"
    " cause, position, transaction, copy, layout, number, record"
)
_CLEARED = "it was refused before a mask or an exclusion, and has lost the values that those hide"


@dataclass(frozen=True)
class WaitingRow:
    """A row of the exceptions table that is still to be applied, without its values."""

    id: str
    copy: Name
    op: str
    position: Position
    transaction: str | None
    layout: int | None
    """The number of its record's layout. If its MAP had no result, it has neither."""
    cause: str


class ExceptionStore:
    """One Replicat's rows in the exceptions table. A row's `state` is waiting, applied or superseded."""

    def __init__(self, connection: Connection, store: CheckpointStore) -> None:
        self._connection, self._store = connection, store
        self._is_waiting = f"{store.is_ours} AND state = 'waiting'"

    def write(self, copy: TableCopy, change: Change, record: bytes, refusal: Refusal, number: int) -> str:
        """Build the statement that adds a row. `number` orders a copy's rows that share a position.

        The JSON is ASCII, so the table also takes a value that the target's encoding lacks.
        """
        is_mapped = change.layout.qualified_name == copy.source
        before, after = (None if row is None else json.dumps(row) for row in (change.before, change.after))
        texts = (
            *source_of(copy.source),
            copy.target and display_name(*copy.target),
            change.op,
            before,
            after,
            refusal.sqlstate,
            refusal.cause,
            str(change.position),
            str(refusal.transaction) if refusal.transaction else None,
            json.dumps(copy.source),
            str(change.layout.number) if is_mapped else None,
            str(number),
            f"\\x{record.hex()}" if is_mapped else None,
        )
        values = ", ".join("NULL" if text is None else sql.literal(text) for text in texts)
        first = f"'{uuid.uuid4()}', {self._store.name}, 'waiting', now()"
        return f"INSERT INTO {EXCEPTIONS} ({_COLUMNS}) VALUES ({first}, {values})"

    async def waiting(self) -> list[WaitingRow]:
        """Return the waiting rows in the trail's order."""
        if not await self._store.has_table(EXCEPTIONS):
            return []
        rows = await self._connection.query(
            f"""SELECT id, copy, op, position, cause, transaction, layout FROM {EXCEPTIONS}
                WHERE {self._is_waiting} ORDER BY position COLLATE "C", number"""
        )
        return [
            WaitingRow(
                id,
                tuple(json.loads(copy)),
                op,
                Position.parse(at),
                whole,
                int(number) if number else None,
                cause,
            )
            for *texts, whole, number in rows
            for id, copy, op, at, cause in [map(str, texts)]
        ]

    async def record(self, row: WaitingRow) -> bytes | None:
        """Return a row's bytes as the trail had them, unless it has ceased to wait."""
        found = await self._connection.value(
            f"SELECT encode(record, 'hex') FROM {EXCEPTIONS} WHERE {self._is_waiting} AND {_is_among([row])}"
        )
        return None if found is None else bytes.fromhex(found)

    def write_applied(self, rows: Collection[WaitingRow]) -> str:
        return f"UPDATE {EXCEPTIONS} SET state = 'applied' WHERE {_is_among(rows)}"

    def write_cause(self, rows: Collection[WaitingRow], cause: str) -> str:
        return f"UPDATE {EXCEPTIONS} SET cause = {sql.literal(cause)} WHERE {_is_among(rows)}"

    async def keep_only(self, copy: TableCopy, columns: Collection[str], since: Position | None) -> None:
        """Remove the other columns' values from the copy's rows that are older than a mask, or settled."""
        rows = f"{self._store.is_ours} AND copy = {sql.literal(json.dumps(copy.source))}"
        rows += f""" AND (position COLLATE "C" < {sql.literal(str(since))} OR NOT ({self._is_waiting}))"""
        after, has_table = uuid.UUID(int=0), await self._store.has_table(EXCEPTIONS)
        reading = f"SELECT id, before, after FROM {EXCEPTIONS} WHERE {rows} AND id > "
        while has_table and (
            page := await self._connection.query(f"{reading}'{after}' ORDER BY id LIMIT 100")
        ):
            updates = []
            for id, *images in page:
                old, new = (_only(image, columns) for image in images)
                values = f"before = {old}, after = {new}, record = NULL, cause = {sql.literal(_CLEARED)}"
                after = uuid.UUID(id)
                updates.append(f"UPDATE {EXCEPTIONS} SET {values} WHERE id = '{after}'")
            await self._connection.query(";".join(updates))

    async def rename(self, names: dict[Name, Name]) -> None:
        """Have the rows go with their copies to new names."""
        pairs = (", ".join(sql.literal(json.dumps(name)) for name in pair) for pair in names.items())
        if await self._store.has_table(EXCEPTIONS):
            await self._connection.query(
                f"UPDATE {EXCEPTIONS} SET copy = new FROM (VALUES ({'), ('.join(pairs)})) AS names (old, new)"
                f" WHERE {self._store.is_ours} AND copy = old"
            )

    async def adopt(self, replicat: str, former: Name, copy: Name) -> None:
        """Give a copy the settled rows of an unregistered Replicat's, so that its masks reach them."""
        old, new = (sql.literal(json.dumps(name)) for name in (former, copy))
        if await self._store.has_table(EXCEPTIONS):
            await self._connection.query(
                f"UPDATE {EXCEPTIONS} SET replicat = {self._store.name}, copy = {new}"
                f" WHERE replicat = {sql.literal(replicat)} AND copy = {old} AND state <> 'waiting'"
            )

    async def supersede(self, copy: Name | None = None) -> None:
        """End the wait of one copy's rows, or of all."""
        only = f" AND copy = {sql.literal(json.dumps(copy))}" if copy else ""
        if await self._store.has_table(EXCEPTIONS):
            await self._connection.query(
                f"UPDATE {EXCEPTIONS} SET state = 'superseded' WHERE {self._is_waiting}{only}"
            )


def _only(image: str | None, columns: Collection[str]) -> str:
    if image is None:
        return "NULL"
    return sql.literal(
        json.dumps({name: value for name, value in json.loads(image).items() if name in columns})
    )


def _is_among(rows: Collection[WaitingRow]) -> str:
    return f"id = ANY({sql.literals(row.id for row in rows)}::uuid[])"
