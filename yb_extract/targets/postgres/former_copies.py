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
from yb_extract.model.derived import are_siblings, source_of
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.postgres.checkpoint import FORMER_COPIES, CheckpointStore
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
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
        each leads here once. Its saved rows go by their source, or with the table if that source is gone.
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
        """Give a copy what was known of the rows in its table, and its source's saved rows."""
        for former, made in self._found(("name", table.name), ("oid", table.oid)):
            if self._is_heir(copy, former.copy, table):
                self._require_room(copy, former, table)
                _inherit_table(copy, deepcopy(former.copy), table)
                self._transaction.changed.add(copy.source)  # so that both commit together
                former.settled |= made
                await self._transaction.run([former.statement])
                if _is_same_source(copy, former.copy) or source_of(former.copy.source) not in self._targets:
                    await self._hand_on_saved_rows(copy, former)
        await self._adopt_saved_rows(copy)

    async def adopt_unmapped(self, copy: TableCopy) -> None:
        """Give the saved rows of a source without any MAP to its plain copy, which follows its masks."""
        if self._by_claim and not self._transaction.replicat.routes.copies(copy.source, copy.partition_of):
            await self._adopt_saved_rows(copy)

    def _found(self, *claims: _Claim) -> list[tuple[FormerCopy, set[str]]]:
        """Return the records to which these claims still lead, each with the kinds that do."""
        formers = {one.id: one for claim in claims for one in self._by_claim.get(claim, ())}
        made = ((one, {claim[0] for claim in one.claims if claim in claims}) for one in formers.values())
        return [(one, kinds) for one, kinds in made if kinds]

    async def _adopt_saved_rows(self, copy: TableCopy) -> None:
        """Another Replicat may be another database's, so its source must have both this name and this OID."""
        source, relation_id = source_of(copy.source), copy.provenance.relation_id
        for former, _ in self._found(("source", source), ("source", relation_id)):
            is_certain = (source_of(former.copy.source), former.copy.provenance.relation_id) == (
                source,
                relation_id,
            )
            if is_certain or former.replicat == self._transaction.replicat.name:
                await self._hand_on_saved_rows(copy, former)

    async def _hand_on_saved_rows(self, copy: TableCopy, former: FormerCopy) -> None:
        transaction = self._transaction
        if "source" not in former.settled:
            former.settled.add("source")
            await transaction.run([former.statement])
            _inherit_saved_rows(copy, deepcopy(former.copy))
            transaction.changed.add(copy.source)
            exceptions = ExceptionStore(transaction.connection, transaction.store)
            await exceptions.adopt(former.replicat, former.copy.source, copy.source)

    def _require_room(self, copy: TableCopy, former: FormerCopy, table: TargetTable) -> None:
        transaction = self._transaction
        committed = transaction.store.committed_position
        position = transaction.reached or (Position.parse(committed) if committed else Position(0, 0, 0))
        start = StoredPosition(transaction.trail_id, position)
        if copy.has_foreign_rows and (obstacle := former.obstacle(copy, table, start)):
            raise obstacle

    def _is_heir(self, copy: TableCopy, former: TableCopy, table: TargetTable) -> bool:
        """Tell whether a former copy's rows in a table are this copy's, or of a partition that has left."""
        if _is_same_source(copy, former) or not former.derivation.is_apart_from(copy.derivation):
            return True
        is_sibling = are_siblings(copy.source, former.source)
        return is_sibling and table.name not in self._targets.get(source_of(former.source), ())

    @cached_property
    def _targets(self) -> dict[Name, set[Name]]:
        """The targets of each source that is captured at the trail's end."""
        replicat = self._transaction.replicat
        return {
            table.name: {
                route.target for route in replicat.routes.copies(table.name, table.partition_of).values()
            }
            for table in replicat.trail_tables()
            if table.state != TableState.NOT_CAPTURED
        }


def _is_same_source(copy: TableCopy, former: TableCopy) -> bool:
    is_same_oid = 0 != copy.provenance.relation_id == former.provenance.relation_id
    return is_same_oid or source_of(copy.source) == source_of(former.source)


def _inherit_table(copy: TableCopy, former: TableCopy, table: TargetTable) -> None:
    """Take over which values the table has, and which changes it lacks."""
    is_kept = former.provenance.table_oid == table.oid and not copy.mirrors_source
    if former.discards and (copy.has_foreign_rows or is_kept):
        rows = copy.discards.rows + former.discards.rows
        last, doubt = copy.discards.last or former.discards.last, copy.discards.doubt or former.discards.doubt
        copy.discards = replace(copy.discards, rows=rows, last=last, doubt=doubt)
    former.provenance.catch_up_with(copy.provenance)
    former.provenance.move_to(table)
    copy.provenance.inherit(former.provenance)


def _inherit_saved_rows(copy: TableCopy, former: TableCopy) -> None:
    """Take over the rows in our own tables, and have them lose what the present masks hide."""
    provenance = copy.provenance
    renamed, changed = former.provenance.catch_up_with(provenance)
    provenance.freed_names |= former.provenance.freed_names
    if former.derivation.inputs != copy.derivation.inputs:  # its MAP has put other values under these names
        provenance.freed_names.update(dict(former.derivation.inputs))
    provenance.newly_hidden |= {*provenance.masks, *provenance.withheld}
    for load in former.unmerged:
        load.exclude(changed, copy.derivation, provenance.freed_names)
        for cell in load.staged_columns:
            cell.name = renamed.get(cell.name, cell.name)
    copy.former_removals |= former.former_removals
    copy.unmerged += former.unmerged
