"""Stores which of the target's objects stand for which of the source's. The other objects are the DBA's."""

import msgspec
from msgspec import Struct, field

from yb_extract.model.names import Name
from yb_extract.model.structure import ObjectKey, SchemaObject
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.checkpoint import REPLICATS, SEALED, STRUCTURE, CheckpointStore
from yb_extract.targets.postgres.premade.start_point import StartPoint

_PROGRESS_ID = ""


class Link(Struct, frozen=True, omit_defaults=True):
    """Ties an object of the source to its counterpart on the target."""

    source: SchemaObject = field(name="source")
    """The source's object under the target's names, as it was when the target last followed it."""
    key: ObjectKey = field(name="key")
    generation: int = field(name="generation")
    target: SchemaObject | None = field(name="target", default=None)
    """The id and the names of the counterpart, when it was last seen."""
    target_key: ObjectKey = field(name="target_key", default=())
    is_owed: bool = field(name="is_owed", default=False)
    """Whether the counterpart is to be created, because the target had an earlier form of it."""
    is_made: bool = field(name="is_made", default=False)
    """Whether we created the counterpart."""
    is_retired: bool = field(name="is_retired", default=False)
    """Whether the source has dropped or replaced its object, while the target still has the counterpart."""
    accepted: str = field(name="accepted", default="")
    """A digest of the two definitions, if the target prints ours otherwise than the source does."""
    names: tuple[Name, ...] = field(name="names", default=())
    """For a type: every name that it has had, on either side."""
    access: tuple[str, ...] = field(name="access", default=())
    """The statements, yet to run, that give the counterpart the owner and grants of the one it replaces."""
    is_closed: bool = field(name="is_closed", default=False)
    """For a routine: whether we have revoked PUBLIC's right to call it."""


Links = dict[str, Link]
"""The links by the id of the source's object. A retired one, or an unused type's, has a key of its own."""


class StructureProgress(Struct, frozen=True):
    """How far the target has followed the trail's structures."""

    position: str = field(name="position", default="")
    """The position of the structure that the links are for. It may lie beyond the Replicat's own."""
    is_due: bool = field(name="is_due", default=False)
    """Whether objects may be waiting to be built."""
    catalog: str = field(name="catalog", default="")
    """Changes when a restore or an upgrade gives the target's objects other OIDs."""
    start: StartPoint = field(name="start", default_factory=StartPoint)


async def read_progress(connection: Connection, store: CheckpointStore) -> StructureProgress:
    """Return a Replicat's progress. One of an earlier release has none."""
    if not await connection.value(f"SELECT to_regclass('{STRUCTURE}')"):
        return StructureProgress()
    query = f"SELECT state FROM {STRUCTURE} WHERE {store.is_ours} AND id = '{_PROGRESS_ID}'"
    return msgspec.json.decode(await connection.value(query) or "{}", type=StructureProgress)


class LinkStore:
    """Reads one Replicat's links, and builds the statements that store what has changed in them."""

    def __init__(self, connection: Connection, store: CheckpointStore) -> None:
        self._connection = connection
        self._store = store
        self._stored: dict[str, Link | StructureProgress] = {}

    async def read(self) -> tuple[Links, StructureProgress]:
        """Return the links and the progress. If the OIDs have changed, counterparts are known only by key."""
        oids = (
            f"concat('{STRUCTURE}'::regclass::oid, ' ', current_setting('server_version_num')::int / 10000)"
        )
        rows = await self._connection.query(
            f"SELECT id, state FROM {STRUCTURE} WHERE {self._store.is_ours} UNION ALL SELECT NULL, {oids}"
        )
        states = {id: state or "" for id, state in rows}
        catalog, decode = states.pop(None), msgspec.json.Decoder(Link).decode
        progress = msgspec.json.decode(states.pop(_PROGRESS_ID, "{}"), type=StructureProgress)
        links = {id or "": decode(state) for id, state in states.items()}
        self._stored = {**links, _PROGRESS_ID: progress}
        if progress.catalog != catalog:
            for id, link in links.items():
                target = link.target and msgspec.structs.replace(link.target, id="", relation_id=0)
                links[id] = msgspec.structs.replace(link, target=target)
        return links, msgspec.structs.replace(progress, catalog=catalog)

    async def read_others(self) -> list[tuple[str, str, str]]:
        """Return the name, the target's id and the source's id for each link of the other Replicats.

        Links of parts are left out, and so are retired ones and those of a sealed Replicat.
        """
        rows = await self._connection.query(
            f"""SELECT replicat, link -> 'target' ->> 'id', link -> 'source' ->> 'id'
                FROM {STRUCTURE} JOIN {REPLICATS} USING (replicat), CAST(state AS json) AS link
                WHERE NOT {self._store.is_ours} AND run <> '{SEALED}' AND link -> 'is_retired' IS NULL
                  AND link -> 'target' IS NOT NULL AND link -> 'source' -> 'parent' IS NULL"""
        )
        return [(name or "", target or "", source or "") for name, target, source in rows]

    def write(self, links: Links, progress: StructureProgress) -> list[str]:
        """Build the statements that store the differences. The caller commits them, or ends its session."""
        states: dict[str, Link | StructureProgress] = {**links, _PROGRESS_ID: progress}
        gone, statements = self._stored.keys() - states.keys(), []
        rows = [
            f"({self._store.name}, {sql.literal(id)}, {sql.literal(msgspec.json.encode(state).decode())})"
            for id, state in states.items()
            if self._stored.get(id) != state
        ]
        if gone:
            which = f"id = ANY({sql.literals(sorted(gone))})"
            statements.append(f"DELETE FROM {STRUCTURE} WHERE {self._store.is_ours} AND {which}")
        if rows:
            statements.append(
                f"""INSERT INTO {STRUCTURE} (replicat, id, state) VALUES {", ".join(rows)}
                    ON CONFLICT (replicat, id) DO UPDATE SET state = excluded.state"""
            )
        self._stored = states
        return statements
