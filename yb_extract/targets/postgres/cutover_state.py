"""Stores what a cut-over keeps on the target: the proof that the rows are equal, and the seal."""

import msgspec
from msgspec import Struct, field

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres.checkpoint import AWAITING_CUTOVER, REPLICATS, SEALED, CheckpointStore
from yb_extract.trail import Position
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import SourceIdentity

CUTOVERS = f"{SCHEMA}.replicat_cutovers"


class ProvenTable(Struct, frozen=True):
    """A table whose rows were equal, apart from those that the trail changes after the proof's position."""

    source: Name = field(name="source")
    fingerprint: str = field(name="fingerprint")
    """Changes with the table's definition on either side, and with each write of others to the target."""
    rows: int | None = field(name="rows", default=None)
    counted_at: Position | None = field(name="counted_at", default=None)
    """The Replicat's position when the target had that many rows."""


class Proof(Struct, frozen=True):
    """The tables that a comparison found equal, and the Replicat's position before it read any row."""

    trail_id: str = field(name="trail_id")
    position: Position = field(name="position")
    tables: tuple[ProvenTable, ...] = field(name="tables", default=())


class SealedTable(Struct, frozen=True):
    """A table that the application has taken over."""

    source: Name = field(name="source")
    target: Name = field(name="target")
    rows: int | None = field(name="rows", default=None)


class SealedObject(Struct, frozen=True):
    """A table, view, routine or type, with a digest of its definition on each side at the seal."""

    name: Name = field(name="name")
    at_source: str = field(name="at_source", default="")
    on_target: str = field(name="on_target", default="")


class Seal(Struct, frozen=True):
    """The record of a finished cut-over."""

    sealed_at: float = field(name="sealed_at")
    source: SourceIdentity = field(name="source")
    trail_id: str = field(name="trail_id")
    position: Position = field(name="position")
    """The last record that the cut-over covers. A later change is on the old source only."""
    tables: tuple[SealedTable, ...] = field(name="tables", default=())
    reverse_replicat: str = field(name="reverse_replicat", default="")
    is_reversed: bool = field(name="is_reversed", default=False)
    """Whether a later cut-over has taken the application back to the old source."""
    objects: tuple[SealedObject, ...] = field(name="objects", default=())
    """Only with a way back, where they show DDL at the old source."""


class CutoverState(Struct, frozen=True):
    """All that the target stores about one Replicat's cut-over."""

    proof: Proof | None = field(name="proof", default=None)
    view_stamps: dict[int, str] = field(name="view_stamps", default_factory=dict)
    """For each materialized view that we refreshed: digests of the source's rows before, and ours after."""
    is_way_back: bool = field(name="is_way_back", default=False)
    """Whether this Replicat writes to an old source, whose tables are watched for stray writes."""
    has_begun_fallback: bool = field(name="has_begun_fallback", default=False)
    """Whether a run has begun to register the reverse groups. Unless it sealed, the next run undoes that."""
    seal: Seal | None = field(name="seal", default=None)


class CutoverStore:
    """Reads and writes `CutoverState`. Its table exists only where a cut-over was begun."""

    def __init__(self, connection: Connection, replicat: str) -> None:
        self._connection = connection
        self._replicat = replicat
        self._is_ours = f"replicat = {sql.literal(replicat)}"

    async def _exists(self) -> bool:
        return await has_own_table(self._connection, CUTOVERS)

    async def read_all(self) -> dict[str, CutoverState]:
        """Return the state of every Replicat of this database that has one, by name."""
        query = f"SELECT replicat, state FROM {CUTOVERS}"
        rows = await self._connection.query(query) if await self._exists() else []
        return {name or "": msgspec.json.decode(state or "", type=CutoverState) for name, state in rows}

    async def read(self) -> CutoverState:
        return (await self.read_all()).get(self._replicat, CutoverState())

    async def write(self, state: CutoverState) -> None:
        if not await self._exists():
            # Every Replicat reads the seals, also one with another role.
            await self._connection.query(
                f"CREATE TABLE {CUTOVERS} (replicat text PRIMARY KEY, state text NOT NULL);"
                f" GRANT SELECT ON {CUTOVERS} TO PUBLIC"
            )
        values = ", ".join(map(sql.literal, (self._replicat, msgspec.json.encode(state).decode())))
        await self._connection.query(
            f"""INSERT INTO {CUTOVERS} VALUES ({values})
                ON CONFLICT (replicat) DO UPDATE SET state = excluded.state"""
        )

    async def forget(self) -> None:
        """Delete the state, and with it the seal if there is one."""
        if await self._exists():
            await self._connection.query(
                f"DELETE FROM {CUTOVERS} WHERE {self._is_ours};"
                f" DELETE FROM {REPLICATS} WHERE {self._is_ours} AND run = '{SEALED}'"
            )


async def has_own_table(connection: Connection, name: str) -> bool:
    """Tell whether one of our tables exists, in a schema that we may use."""
    query = f"""SELECT FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                WHERE nspname = '{SCHEMA}' AND relname = '{name.partition(".")[2]}'
                  AND has_schema_privilege(n.oid, 'USAGE')"""
    return bool(await connection.query(query))


def proof_reader(replicat: str) -> str:
    """Return the name of the reader checkpoint that keeps the trail from the proof's position on."""
    return f"{replicat}-cutover"


async def refuse_sealed_tables(replicat: ReplicatGroup, connection: Connection) -> None:
    """Raise if this Replicat would write to tables that another one's cut-over has taken from its source."""
    states = await CutoverStore(connection, replicat.name).read_all()
    if states and await CheckpointStore(connection, replicat.name).read_claim() in (SEALED, AWAITING_CUTOVER):
        return  # its own claim is refused
    for name, seal in ((name, state.seal) for name, state in states.items() if state.seal):
        header = newest_header(replicat.settings.trail)
        # YugabyteDB has no system id, and two clusters may well give a database the same OID.
        source = header.source
        is_same = source and source.is_same(seal.source) and (source.system_id or source == seal.source)
        if header.trail_id != seal.trail_id and (seal.is_reversed or not is_same):
            continue
        routes = (replicat.routes.route(table.name) for table in replicat.trail_tables())
        if taken := {route.target for route in routes if route} & {table.target for table in seal.tables}:
            raise YbxError(
                Code.SEALED,
                f"the cut-over of {name} has sealed {display_name(*min(taken))} against this source",
                f"correct TARGETDB or the MAP; after a rehearsal, `yb-extract unregister {name} --unseal`",
            )
