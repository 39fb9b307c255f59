"""What an Extract must remember. It all lives in the trail, so it commits together with the rows."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from yb_extract.trail.layout import Layout

Key = tuple[str, ...]
TableOp = Literal["layout", "gap", "load_begin", "load_end", "note", "forget"]


class Progress(Struct, frozen=True, gc=False):
    """How far the source has been read."""

    resume_lsn: int = 0
    """What the server may be told once this is durable."""
    commit_lsn: int = 0
    commit_micros: int = 0


class SourceIdentity(Struct, frozen=True):
    product: str
    system_id: str
    database: str
    database_oid: int

    def is_same(self, other: "SourceIdentity") -> bool:
        """A database may be renamed and stay the same one."""
        mine = (self.product, self.system_id, self.database_oid)
        return mine == (other.product, other.system_id, other.database_oid)

    def __str__(self) -> str:
        system = f", system {self.system_id}" if self.system_id else ""
        return f"{self.product} database {self.database} (OID {self.database_oid}{system})"


class SlotIdentity(Struct, frozen=True):
    name: str
    plugin: str
    stream_id: str = ""
    lsn_type: str = ""


class Registration(Struct, frozen=True):
    source: SourceIdentity
    slot: SlotIdentity
    publications: tuple[str, ...]
    owns_publication: bool
    created_micros: int
    refresh_seconds: float | None = None
    """The longest publication refresh interval seen, or None where a change applies at its commit."""
    admits_new_tables: bool = True
    untracked_at_risk: tuple[int, ...] = ()
    """Tables that were outside the publication when the slot was made; YugabyteDB stops tracking them."""


class TableState(StrEnum):
    WAITING = "waiting"
    LOADING = "loading"
    LIVE = "live"
    STALE = "stale"
    NOT_CAPTURED = "not captured"


class LoadProgress(Struct, frozen=True):
    """Everything up to here has been written to the trail."""

    key_index: int | None = None
    """The index in whose order `after_key` holds."""
    after_key: Key | None = None
    hash_code: int = 0
    scanned: bool = False
    moved_keys: tuple[Key, ...] = ()
    """Rows that changed their key during the load, and must be fetched under the new one."""
    rows: int = 0
    requested: bool = False


class Fingerprint(Struct, frozen=True):
    """Catalog facts whose change means that rows changed, or went unsent, behind the stream's back."""

    storage: int | None = None
    """None from a streamed TRUNCATE until the catalog is next read."""
    column_versions: str = ""
    membership: str = ""
    type_facts: dict[str, str] = field(default_factory=dict)


class Table(Struct, frozen=True):
    relation_id: int
    layout: Layout
    last_attnum: int
    fingerprint: Fingerprint
    partition_of: tuple[tuple[str, str], ...] = ()
    state: TableState = TableState.LIVE
    reason: str = ""
    load_due: Literal["", "automatic", "requested"] = ""
    published_micros: int | None = None
    """While waiting for a refresh: a commit time at which the table was in the publication."""
    load: LoadProgress | None = None


class TableUpdate(Struct, frozen=True, tag="table"):
    """`note` and `forget` are the Extract's own; readers are shown the others."""

    op: TableOp
    table: Table
    micros: int


class RegistrationUpdate(Struct, frozen=True, tag="registration"):
    registration: Registration | None


StateUpdate = TableUpdate | RegistrationUpdate


class TrailState(Struct):
    registration: Registration | None = None
    tables: dict[int, Table] = field(default_factory=dict)

    def apply(self, update: StateUpdate) -> None:
        if isinstance(update, RegistrationUpdate):
            self.registration = update.registration
        elif update.op == "forget":
            self.tables.pop(update.table.relation_id, None)
        else:
            self.tables[update.table.relation_id] = update.table

    def copy(self) -> "TrailState":
        return TrailState(self.registration, dict(self.tables))
