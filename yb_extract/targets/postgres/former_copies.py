"""Remembers what unregistered Replicats have left in the target's tables, for the next one that writes there.

Otherwise a later mask would miss their values, and a table without a key would get the same changes twice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import are_siblings, source_of
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.postgres.catalog import TargetTable
from yb_extract.targets.postgres.checkpoint import FORMER_COPIES, CheckpointStore
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position
from yb_extract.trail.state import TableState


class FormerCopy(Struct):
    """The stored state of an unregistered Replicat's copy."""

    copy: TableCopy = field(name="copy")
    trail_id: str = field(name="trail_id")
    position: Position = field(name="position")
    replicat: str = field(name="replicat", default="")

    @property
    def id(self) -> str:
        return sql.literal(json.dumps([self.copy.provenance.table, self.copy.source]))

    @property
    def table_keys(self) -> tuple[Name | None, int]:
        return self.copy.provenance.table, self.copy.provenance.table_oid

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


async def remember(connection: Connection, replicat: str, copies: Iterable[TableCopy]) -> None:
    """Store the copies of a Replicat that is being unregistered."""
    store = CheckpointStore(connection, replicat)
    if not (stored := await store.read_position()):
        return
    rows = {}
    for copy in copies:
        copy.forget_target()
        if copy.provenance.table:
            former = FormerCopy(copy, stored.trail_id, stored.position, replicat)
            rows[former.id] = f"({former.id}, {sql.literal(msgspec.json.encode(former).decode())})"
    if rows:
        await store.create([FORMER_COPIES])
        upsert = "ON CONFLICT (id) DO UPDATE SET state = excluded.state"
        await connection.query(f"INSERT INTO {FORMER_COPIES} VALUES {', '.join(rows.values())} {upsert}")


class FormerCopies:
    """The former copies that no copy has succeeded yet."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._by_table: defaultdict[Name | int | None, dict[str, FormerCopy]] = defaultdict(dict)
        """By the names of their target tables, and also by the OIDs, since a DBA may rename one."""

    async def read(self) -> None:
        transaction = self._transaction
        if await transaction.store.has_table(FORMER_COPIES):
            for [state] in await transaction.connection.query(f"SELECT state FROM {FORMER_COPIES}"):
                former = msgspec.json.decode(state or "", type=FormerCopy)
                for table in former.table_keys:
                    self._by_table[table][former.id] = former

    async def succeed(self, copy: TableCopy, table: TargetTable) -> None:
        """Give a copy what was known of its rows in this table, and of any that no other will claim."""
        transaction = self._transaction
        found = self._by_table.get(table.name, {}) | self._by_table.get(table.oid, {})
        for former in [one for one in found.values() if self._is_heir(copy, one.copy)]:
            committed = transaction.store.committed_position
            position = transaction.reached or (Position.parse(committed) if committed else Position(0, 0, 0))
            start = StoredPosition(transaction.trail_id, position)
            if copy.has_foreign_rows and (obstacle := former.obstacle(copy, table, start)):
                raise obstacle
            for key in former.table_keys:
                del self._by_table[key][former.id]
            await transaction.run([former.deletion])
            exceptions = ExceptionStore(transaction.connection, transaction.store)
            await exceptions.adopt(former.replicat, former.copy.source, copy.source)
            _inherit(copy, former.copy, table)

    def _is_heir(self, copy: TableCopy, former: TableCopy) -> bool:
        source = source_of(former.source)
        if source == source_of(copy.source) or not former.derivation.is_apart_from(copy.derivation):
            return True
        return are_siblings(copy.source, former.source) and source not in self._partitions

    @cached_property
    def _partitions(self) -> set[Name]:
        """The captured partitions at the trail's end, each of which will claim its own rows."""
        tables = self._transaction.replicat.trail_tables()
        return {t.name for t in tables if t.partition_of and t.state != TableState.NOT_CAPTURED}


def _inherit(copy: TableCopy, former: TableCopy, table: TargetTable) -> None:
    """Take over a former copy's values and saved rows, under the source's present names and masks."""
    provenance = copy.provenance
    renamed, changed = former.provenance.catch_up_with(provenance)
    for load in former.unmerged:
        load.exclude({name for name, shows_less in changed.items() if shows_less}, copy.derivation)
        for cell in load.staged_columns:
            cell.name = renamed.get(cell.name, cell.name)
    if copy.has_foreign_rows and former.discards.rows and former.provenance.table_oid == table.oid:
        rows = copy.discards.rows + former.discards.rows
        copy.discards = replace(copy.discards, rows=rows, last=copy.discards.last or former.discards.last)
    former.provenance.move_to(table)
    provenance.inherit(former.provenance)
    provenance.newly_hidden |= {*provenance.masks, *provenance.withheld}
    copy.former_removals |= former.former_removals
    copy.unmerged += former.unmerged
