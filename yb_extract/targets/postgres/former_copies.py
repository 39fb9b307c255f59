"""Remembers what unregistered Replicats have left in the target's tables, for the next one that writes there.

Otherwise a later mask would miss their values, and a table without a key would get the same changes twice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import source_of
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

_Claim = tuple[str, Name | int]


class FormerCopy(Struct):
    """The stored state of an unregistered Replicat's copy, for as long as a later copy may need it."""

    id: str = field(name="id")
    replicat: str = field(name="replicat")
    copy: TableCopy = field(name="copy")
    trail_id: str = field(name="trail_id")
    position: Position = field(name="position")
    settled: set[str] = field(name="settled", default_factory=set)
    """The kinds of `claims` that a later copy has made."""

    @property
    def claims(self) -> list[_Claim]:
        """The open ways to this record.

        Its table's rows may be under the name or under the OID, as a DBA may rename or rebuild the table. So
        each leads here once. Its saved rows go to the first copy that comes by any way.
        """
        provenance = self.copy.provenance
        claims: list[_Claim] = [("name", provenance.table or ("", "")), ("oid", provenance.table_oid)]
        claims += ("source", source_of(self.copy.source)), ("source", provenance.relation_id or -1)
        return [claim for claim in claims if claim[0] not in self.settled]

    @property
    def statement(self) -> str:
        """The SQL that stores the record, or deletes it once nothing leads to it."""
        if not self.claims:
            return f"DELETE FROM {FORMER_COPIES} WHERE id = {sql.literal(self.id)}"
        row = ", ".join(map(sql.literal, (self.id, msgspec.json.encode(self).decode())))
        upsert = "ON CONFLICT (id) DO UPDATE SET state = excluded.state"
        return f"INSERT INTO {FORMER_COPIES} VALUES ({row}) {upsert}"

    def obstacle(self, copy: TableCopy, table: TargetTable, start: StoredPosition) -> YbxError | None:
        """Return an error if `copy`, which finds rows in the table, would repeat or disorder these."""
        is_history, is_same_trail = copy.derivation.is_history, self.trail_id == start.trail_id
        if self.copy.derivation.scope != copy.derivation.scope:
            return None
        is_replaced = copy.mirrors_source and copy.state != TableState.LIVE  # by the load that it waits for
        only_adds = is_history or not (copy.layout.key or is_replaced)
        if is_same_trail and only_adds and start.position < self.position:
            problem = f"has this trail's changes up to {self.position} already, and would get them twice"
        elif is_history and not is_same_trail:
            problem = "is the history of another trail, whose positions would mix with this one's"
        else:
            return None
        fix = "rename that table, so that a new one is made; or empty it"
        return YbxError(Code.TARGET_TABLE_UNSUITABLE, f"{table.display_name} {problem}", fix)


async def remember(connection: Connection, replicat: str, copies: Iterable[TableCopy]) -> None:
    """Store the copies of a Replicat that is being unregistered."""
    store = CheckpointStore(connection, replicat)
    if not (stored := await store.read_position()):
        return
    statements = []
    for copy in copies:
        copy.forget_target()
        if copy.provenance.table:
            id = json.dumps([copy.provenance.table, copy.provenance.table_oid, copy.source])
            statements.append(FormerCopy(id, replicat, copy, stored.trail_id, stored.position).statement)
    if statements:
        await store.create([FORMER_COPIES])
        await connection.query(";".join(statements))


class FormerCopies:
    """Hands the former copies on to the copies of one session."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._by_claim: defaultdict[_Claim, list[FormerCopy]] = defaultdict(list)

    async def read(self) -> None:
        transaction = self._transaction
        if await transaction.store.has_table(FORMER_COPIES):
            for [state] in await transaction.connection.query(f"SELECT state FROM {FORMER_COPIES}"):
                former = msgspec.json.decode(state or "", type=FormerCopy)
                for claim in former.claims:
                    self._by_claim[claim].append(former)

    async def succeed(self, copy: TableCopy, table: TargetTable) -> None:
        """Give a copy what was known of its source's saved rows, and of the rows in its table."""
        transaction = self._transaction
        claims: list[_Claim] = [("name", table.name), ("oid", table.oid)]
        claims += ("source", source_of(copy.source)), ("source", copy.provenance.relation_id)
        for former in {one.id: one for claim in claims for one in self._by_claim.get(claim, ())}.values():
            made = {claim[0] for claim in former.claims if claim in claims}
            if made - {"source"} and self._has_another_heir(copy, former.copy, table):
                continue
            if made - {"source"}:
                self._require_room(copy, former, table)
            known = deepcopy(former.copy)
            renamed, changed = known.provenance.catch_up_with(copy.provenance)
            if made - {"source"}:
                _inherit_table(copy, known, table)
            if made and "source" not in former.settled:
                _inherit_saved_rows(copy, known, renamed, changed)
                exceptions = ExceptionStore(transaction.connection, transaction.store)
                await exceptions.adopt(former.replicat, known.source, copy.source)
            if made:
                former.settled |= {*made, "source"}
                await transaction.run([former.statement])

    def _require_room(self, copy: TableCopy, former: FormerCopy, table: TargetTable) -> None:
        transaction = self._transaction
        committed = transaction.store.committed_position
        position = transaction.reached or (Position.parse(committed) if committed else Position(0, 0, 0))
        start = StoredPosition(transaction.trail_id, position)
        if copy.has_foreign_rows and (obstacle := former.obstacle(copy, table, start)):
            raise obstacle

    def _has_another_heir(self, copy: TableCopy, former: TableCopy, table: TargetTable) -> bool:
        """Tell whether a former copy's rows in a shared table are of a source that still goes there."""
        source = source_of(former.source)
        if source == source_of(copy.source) or not former.derivation.is_apart_from(copy.derivation):
            return False
        return (source, table.name) in self._mapped

    @cached_property
    def _mapped(self) -> set[tuple[Name, Name]]:
        """Each source that is captured at the trail's end, with each of its targets."""
        replicat = self._transaction.replicat
        return {
            (table.name, route.target)
            for table in replicat.trail_tables()
            if table.state != TableState.NOT_CAPTURED
            for route in replicat.routes.copies(table.name, table.partition_of).values()
        }


def _inherit_table(copy: TableCopy, former: TableCopy, table: TargetTable) -> None:
    """Take over which values the table has, and which changes it lacks."""
    is_kept = former.provenance.table_oid == table.oid and not copy.mirrors_source
    if former.discards.rows and (copy.has_foreign_rows or is_kept):
        rows = copy.discards.rows + former.discards.rows
        copy.discards = replace(copy.discards, rows=rows, last=copy.discards.last or former.discards.last)
    former.provenance.move_to(table)
    copy.provenance.inherit(former.provenance)


def _inherit_saved_rows(
    copy: TableCopy, former: TableCopy, renamed: dict[str, str], changed: dict[str, bool]
) -> None:
    """Take over the rows in our own tables, and have them lose what the present masks hide."""
    provenance = copy.provenance
    provenance.freed_names |= former.provenance.freed_names
    provenance.newly_hidden |= {*provenance.masks, *provenance.withheld}
    for load in former.unmerged:
        load.exclude(changed, copy.derivation, provenance.freed_names)
        for cell in load.staged_columns:
            cell.name = renamed.get(cell.name, cell.name)
    copy.former_removals |= former.former_removals
    copy.unmerged += former.unmerged
