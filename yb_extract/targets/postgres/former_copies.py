"""Remembers what unregistered Replicats have left in the target's tables, for the next one that writes there.

Otherwise a later mask would miss their values, and a table without a key would get the same changes twice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Struct, field

from yb_extract.errors import Code, YbxError
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.postgres.catalog import TargetTable
from yb_extract.targets.postgres.checkpoint import FORMER_COPIES, CheckpointStore
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position
from yb_extract.trail.state import TableState


class FormerCopy(Struct):
    """The stored state of an unregistered Replicat's copy."""

    copy: TableCopy = field(name="copy")
    trail_id: str = field(name="trail_id")
    position: Position = field(name="position")

    @property
    def id(self) -> str:
        return sql.literal(json.dumps([self.copy.provenance.table, self.copy.source]))

    @property
    def deletion(self) -> str:
        return f"DELETE FROM {FORMER_COPIES} WHERE id = {self.id}"

    def obstacle(self, copy: TableCopy, table: TargetTable, start: StoredPosition) -> YbxError | None:
        """Return an error if `copy`, which finds rows in the table, would repeat or disorder these."""
        is_history, is_same_trail = copy.derivation.is_history, self.trail_id == start.trail_id
        if self.copy.provenance.table_oid != table.oid or self.copy.derivation.scope != copy.derivation.scope:
            return None
        is_replaced = copy.mirrors_source and copy.state != TableState.LIVE  # by the load that it waits for
        only_adds = is_history or not (copy.layout.key or is_replaced)
        if is_same_trail and only_adds and start.position < self.position:
            problem = f"has this trail's changes up to {self.position} already, and would get them twice"
        elif is_history and not is_same_trail:
            problem = "is the history of another trail, whose positions would mix with this one's"
        else:
            return None
        return YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"{table.display_name} {problem}",
            f"rename that table, so that a new one is made; or to append to it anyway, run {self.deletion}",
        )


async def remember(connection: Connection, store: CheckpointStore, copies: Iterable[TableCopy]) -> None:
    """Store the copies of a Replicat that is being unregistered."""
    if not (stored := await store.read_position()):
        return
    rows = {}
    for copy in copies:
        copy.forget_target()
        if copy.provenance.table:
            former = FormerCopy(copy, stored.trail_id, stored.position)
            rows[former.id] = f"({former.id}, {sql.literal(msgspec.json.encode(former).decode())})"
    if rows:
        await store.create([FORMER_COPIES])
        upsert = "ON CONFLICT (id) DO UPDATE SET state = excluded.state"
        await connection.query(f"INSERT INTO {FORMER_COPIES} VALUES {', '.join(rows.values())} {upsert}")


async def read(connection: Connection, store: CheckpointStore) -> dict[Name | None, list[FormerCopy]]:
    """Return all former copies, by their target tables."""
    found: defaultdict[Name | None, list[FormerCopy]] = defaultdict(list)
    if await store.has_table(FORMER_COPIES):
        for [state] in await connection.query(f"SELECT state FROM {FORMER_COPIES}"):
            former = msgspec.json.decode(state or "", type=FormerCopy)
            found[former.copy.provenance.table].append(former)
    return found


async def succeed(
    transaction: TargetTransaction, formers: list[FormerCopy], copy: TableCopy, table: TargetTable
) -> None:
    """Give a copy what was known of its rows in this table, and take those records out of `formers`."""
    committed = transaction.store.committed_position
    position = transaction.reached or (Position.parse(committed) if committed else Position(0, 0, 0))
    start, provenance = StoredPosition(transaction.trail_id, position), copy.provenance
    for former in [one for one in formers if not one.copy.derivation.is_apart_from(copy.derivation)]:
        if copy.has_foreign_rows and (obstacle := former.obstacle(copy, table, start)):
            raise obstacle
        former.copy.provenance.move_to(table)
        provenance.inherit(former.copy.provenance)
        provenance.newly_hidden |= {*provenance.masks, *provenance.withheld}
        copy.former_removals |= former.copy.former_removals
        formers.remove(former)
        await transaction.run([former.deletion])
