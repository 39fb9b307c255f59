"""Defines the state that an Extract stores. It is all in the trail, so it commits together with the rows."""

from enum import StrEnum
from typing import Literal
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from yb_extract.model.causes import GapCause
from yb_extract.model.layout import Layout, display_name
from yb_extract.model.names import Name
from yb_extract.model.records import UnannouncedNames
from yb_extract.model.structure import SchemaObject, Structure

Key = tuple[str, ...]
LoadDue = Literal["", "automatic", "requested"]
"""The kind of load that a table awaits, if any. The AUTORELOAD size limits only an automatic one."""
TableOp = Literal["layout", "gap", "load_begin", "load_end", "note", "forget"]
_MOST_DEPARTED = 1000
"""How many departed tables are remembered.

Each trail file begins with all of them, and some applications drop tables all day.
"""
_NAME_HASHES = 1 << 16
# A publication refresh is timed by the commit times of all nodes, whose clocks may differ.
_REFRESH_MARGIN_SECONDS = 1.0


class Progress(Struct, frozen=True, gc=False):
    """How far the source has been read."""

    resume_lsn: int = 0
    """The LSN that may be confirmed to the server once this progress is durable."""
    commit_lsn: int = 0
    commit_micros: int = 0


class SourceIdentity(Struct, frozen=True):
    """Identifies the database that a trail is written from."""

    product: str = field(name="product")
    system_id: str = field(name="system_id")
    database: str = field(name="database")
    database_oid: int = field(name="database_oid")

    def is_same(self, other: "SourceIdentity") -> bool:
        """Whether both are one database, which may have been renamed."""
        mine = (self.product, self.system_id, self.database_oid)
        return mine == (other.product, other.system_id, other.database_oid)

    def __str__(self) -> str:
        system = f", system {self.system_id}" if self.system_id else ""
        return f"{self.product} database {self.database} (OID {self.database_oid}{system})"


class SlotIdentity(Struct, frozen=True):
    """Identifies a slot, so that one made again under the same name is noticed."""

    name: str = field(name="name")
    plugin: str = field(name="plugin")
    stream_id: str = field(name="stream_id", default="")
    lsn_type: str = field(name="lsn_type", default="")


class Skip(Struct, frozen=True):
    """Says how far the stream is to be ignored.

    That is up to the heartbeat with `token`, or up to the first commit at or after `lsn`.
    """

    token: str = field(name="token", default="")
    lsn: int = field(name="lsn", default=0)


class Registration(Struct, frozen=True):
    """The slot that a trail is written from, with the facts that stay true while that slot exists."""

    source: SourceIdentity = field(name="source")
    slot: SlotIdentity = field(name="slot")
    publications: tuple[str, ...] = field(name="publications")
    owns_publication: bool = field(name="owns_publication")
    created_micros: int = field(name="created_micros")
    refresh_seconds: float | None = field(name="refresh_seconds", default=None)
    """The longest publication refresh interval seen, or None where a change applies at its commit."""
    admits_new_tables: bool = field(name="admits_new_tables", default=True)
    follows_gap: bool = field(name="follows_gap", default=False)
    existing_tables: tuple[int, ...] = field(name="existing_tables", default=())
    """The relation ids of the tables that are older than the slot.

    YugabyteDB stops tracking such a table if it stays outside the publication.
    """
    published_tables: tuple[int, ...] = field(name="published_tables", default=())
    """The `existing_tables` that were in the publication when the slot was created."""
    type_facts: dict[str, str] = field(name="type_facts", default_factory=dict)
    """The labels and fields of every enum and composite type, by the fact's name.

    Unused types are included, since a column may start to use one between two catalog readings. If a column
    has a `reg*` type, there is also a hash of each name that it could print.
    """
    frozen_identities: dict[int, str] = field(name="frozen_identities", default_factory=dict)
    """YugabyteDB's replica identities when the slot was made, where they were not CHANGE."""
    skip: Skip | None = field(name="skip", default=None)
    has_trusted_images: bool = field(name="has_trusted_images", default=False)
    """Whether rows went unrepaired, because every T-Server had the gflag for exact before images."""
    types_read_micros: int = field(name="types_read_micros", default=0)
    """A commit time before which no row had a label or a type that `type_facts` lacks."""
    read_xid: int | None = field(name="read_xid", default=None)
    """On PostgreSQL, an xid such that all older transactions had ended before the fingerprints were read."""


class TableState(StrEnum):
    """Where a table stands in the capture. `extract/table_states.py` has the transitions."""

    WAITING = "waiting"
    LOADING = "loading"
    LIVE = "live"
    STALE = "stale"
    NOT_CAPTURED = "not captured"


class LoadProgress(Struct, frozen=True):
    """How far a load has been written to the trail."""

    key_index: int | None = field(name="key_index", default=None)
    """The OID of the index whose order `after_key` refers to."""
    after_key: Key | None = field(name="after_key", default=None)
    """The key after which the scan goes on. It is encrypted if a mask hides the table's key."""
    hash_code: int = field(name="hash_code", default=0)
    scanned: bool = field(name="scanned", default=False)
    moved_keys: tuple[Key, ...] = field(name="moved_keys", default=())
    """The new keys of rows whose key changed during the load. These rows must still be fetched."""
    rows: int = field(name="rows", default=0)
    requested: bool = field(name="requested", default=False)


class Fingerprint(Struct, frozen=True):
    """Catalog facts whose change means that rows changed, or went unsent, without the stream showing it."""

    storage: int | None = field(name="storage", default=None)
    """The table's relfilenode. It is None from a streamed TRUNCATE until the catalog is next read."""
    truncated_by: int | None = field(name="truncated_by", default=None)
    column_versions: str = field(name="column_versions", default="")
    membership: str = field(name="membership", default="")
    has_row_filter: bool = field(name="has_row_filter", default=False)
    type_facts: dict[str, str] = field(name="type_facts", default_factory=dict)
    witnesses: tuple[str, ...] = field(name="witnesses", default=())
    """Catalog facts that change if the rows' values are rewritten, or if the table is unlogged for a while.

    If any of them is unchanged, new storage does not mean that the stream missed rows.
    """
    unique_indexes: dict[int, tuple[int, ...]] = field(name="unique_indexes", default_factory=dict)
    """The columns of each unique index, by its OID, its file's and its constraint's.

    DDL that keeps an index in force throughout, as REINDEX and a wider type do, keeps one of those.
    """
    column_writers: tuple[str, ...] = field(name="column_writers", default=())
    """On PostgreSQL, the transactions that last wrote the catalog rows of its columns."""
    value_versions: str = field(name="value_versions", default="")
    """Like `column_versions`, but VACUUM FULL leaves it as it is. A change of type does not."""
    schema_id: int = field(name="schema_id", default=0)
    parent_ids: tuple[int, ...] = field(name="parent_ids", default=())
    inherited_ids: tuple[int, ...] = field(name="inherited_ids", default=())
    """The OIDs of its schema and of its partitioned and inheritance parents. They outlast renames."""


class Table(Struct, frozen=True):
    """A captured table: its definition, and its state."""

    relation_id: int = field(name="relation_id")
    layout: Layout = field(name="layout")
    last_attnum: int = field(name="last_attnum")
    fingerprint: Fingerprint = field(name="fingerprint")
    partition_of: tuple[Name, ...] = field(name="partition_of", default=())
    state: TableState = field(name="state", default=TableState.LIVE)
    reason: str = field(name="reason", default="")
    load_due: LoadDue = field(name="load_due", default="")
    published_micros: int | None = field(name="published_micros", default=None)
    """While waiting for a refresh: a commit time at which the table was in the publication."""
    load: LoadProgress | None = field(name="load", default=None)
    skipped_micros: int | None = field(name="skipped_micros", default=None)
    """The time at which an operator moved the position, so that DDL may have gone unseen.

    The next catalog reading clears it.
    """
    source: Layout | None = field(name="source", default=None)
    """The layout as the stream sends it. It is set only if the parameter file lists columns of the table."""
    unchecked_micros: int | None = field(name="unchecked_micros", default=None)
    """The commit time from which rows may have had a new enum label under an earlier name of that label."""
    cause: GapCause | None = field(name="cause", default=None)
    """The cause of the table's last gap; None while it is live."""
    unchecked_ids: tuple[int, ...] = field(name="unchecked_ids", default=())
    """The enum labels and composite types that are new since `unchecked_micros`, and the objects that its
    `reg*` values could name and that were renamed or dropped. 0 stands for a new object.
    """
    awaits_drop: bool = field(name="awaits_drop", default=False)
    """It left by `table remove`, on a server where that is the step before DROP TABLE."""
    skipped: tuple[str, ...] = field(name="skipped", default=())
    """The operations that the Extract's switches leave out, and `transaction` under FILTERTABLE."""
    unannounced: UnannouncedNames | None = field(name="unannounced", default=None)
    """It is set only if a reader keeps something back under one of them. A catalog reading clears it."""

    def __post_init__(self) -> None:
        if self.cause is None:
            force_setattr(self, "cause", GapCause.from_version_1(self.state, self.reason))

    @property
    def name(self) -> Name:
        return self.layout.schema, self.layout.table

    @property
    def lineage(self) -> tuple[Name, ...]:
        """Its name, followed by those of the tables that it is a partition of."""
        return self.name, *self.partition_of

    @property
    def is_unbroken(self) -> bool:
        """Whether readers rely on getting every change of it, as they do while it is live or loading."""
        return self.state in (TableState.LIVE, TableState.LOADING)


class TableUpdate(Struct, frozen=True, tag="table"):
    """A table's new definition or state. Readers are shown every `op` but `note` and `forget`."""

    op: TableOp = field(name="op")
    table: Table = field(name="table")
    micros: int = field(name="micros")
    is_empty: bool = field(name="is_empty", default=False)
    """For the layout that `register` writes: the table had no rows, so a copy needs no load."""
    is_optional: bool = field(name="is_optional", default=False)
    """For `load_begin`: a reader asked for this load. See `TableEvent.is_optional`."""
    renamed_from: Name | None = field(name="renamed_from", default=None)
    renamed_to: Name | None = field(name="renamed_to", default=None)
    """The table's other name, in the records of a rename. See `TableEvent.renamed_from`."""


class RegistrationUpdate(Struct, frozen=True, tag="registration"):
    """A new registration, or None after `unregister`."""

    registration: Registration | None = field(name="registration")


class Aliases(Struct, frozen=True):
    """Earlier names of tables and columns, so that COLS and COLSEXCEPT still apply after a rename."""

    tables: tuple[tuple[Name, Name], ...] = field(name="tables", default=())
    """Pairs of a table's current name and an earlier name."""
    columns: tuple[tuple[Name, str, str], ...] = field(name="columns", default=())
    """Triples of a table, a listed column, and another name of that column.

    The other name is empty if the column is known to be absent.
    """
    barred: tuple[tuple[Name, str, str], ...] = field(name="barred", default=())
    """Triples of a table, a column that COLS left out, and the listed name that the column was renamed to.

    The column stays out under its new name.
    """
    former: tuple[tuple[Name, str, str], ...] = field(name="former", default=())
    """Those of `columns` whose other name is only one that the column had before it got the listed one."""
    taken: tuple[tuple[Name, str, str, int], ...] = field(name="taken", default=())
    """The former names that another column of a table has, each with that table's relation id."""
    last_captured: tuple[tuple[Name, int, tuple[str, ...]], ...] = field(name="last_captured", default=())
    """The tables that left the capture and may return, each with its last layout's number and columns."""


class TrackedTable(Struct, frozen=True, omit_defaults=True):
    """A table that an exclusion, a column list, `table add` or `table remove` applies to.

    The fields are as the catalog last showed them.
    """

    relation_id: int = field(name="relation_id")
    name: Name = field(name="name")
    was: tuple[Name, ...] = field(name="was", default=())
    """Every name that it has had, and those of every table that it has been a partition of."""
    child_of: tuple[Name, ...] = field(name="child_of", default=())
    """Every past and present name of the tables that it has inherited from."""
    copy_of: tuple[Name, ...] = field(name="copy_of", default=())
    """Every past and present name of the tables whose columns it had when new, and so may be a copy of."""
    columns: tuple[str, ...] = field(name="columns", default=())
    """Its column names, in order of column number. A dropped column's name is empty."""
    withheld: tuple[str, ...] = field(name="withheld", default=())
    """The columns whose values readers do not get, because they are left out or masked."""
    may_have_readers: bool = field(name="took_captured_name", default=False)
    """Whether readers may have a copy under its current name.

    If so, an exclusion of an earlier name makes the table wait for an operator's decision.
    """
    is_partitioned: bool = field(name="is_partitioned", default=False)
    like_filtered: tuple[Name, ...] = field(name="like_filtered", default=())
    """The filtered table whose columns it had when it was new."""
    is_partial_copy: bool = field(name="is_partial_copy", default=False)
    """It had only some columns of a table in `copy_of`, so it may well be unrelated."""
    suspect_columns: tuple[str, ...] = field(name="suspect_columns", default=())
    """Any of these may be a withheld column of a table that this one has replaced, under a new name."""
    perhaps_under: tuple[Name, ...] = field(name="perhaps_under", default=())
    """Restricted names and parents that it may have had between two catalog readings."""


class TableTracking(Struct, frozen=True):
    """The state that keeps exclusions, `table add` and `table remove` applied to tables that are renamed.

    It covers tables that are not captured.
    """

    database: str = field(name="database", default="")
    """Identifies the database that the relation ids belong to."""
    tables: tuple[TrackedTable, ...] = field(name="tables", default=())
    proven: tuple[str, ...] = field(name="proven", default=())
    """The file's patterns and listed columns that have matched something, and so are not misspelt."""
    schemas: tuple[tuple[int, str], ...] = field(name="schemas", default=())
    """Pairs of a schema's OID and a past or present name of it, where an exclusion or list may need it."""
    exclusions: tuple[str, ...] = field(name="exclusions", default=())
    """The file's exclusions, so that a start can tell which are new."""
    dropped: tuple[TrackedTable, ...] = field(name="dropped", default=())
    """The latest dropped tables that had something left out. A dump may bring one back under any name."""


class Choices(Struct, frozen=True, tag="choices"):
    """The tables that operators chose with `table add` and `table remove`.

    These choices override the parameter file's patterns. The record also stores the renames that column lists
    and exclusions must survive.
    """

    added: tuple[Name, ...] = field(name="added", default=())
    removed: tuple[Name, ...] = field(name="removed", default=())
    aliases: Aliases = field(name="aliases", default=Aliases())
    following: TableTracking = field(name="following", default=TableTracking())
    undecided: tuple[int, ...] = field(name="undecided", default=())
    """The ids of the tables for which a lost trail may have had a choice. Each waits for a new one."""
    captured: dict[int, tuple[Name, ...]] | None = field(name="captured", default=None)
    """In their copy at the source: each captured table's lineage by its id, so that others count as new."""

    def after(self, names: tuple[Name, ...], *, add: bool) -> "Choices":
        added, removed = set(self.added) - set(names), set(self.removed) - set(names)
        (added if add else removed).update(names)
        return replace(self, added=tuple(sorted(added)), removed=tuple(sorted(removed)))


class StructureUpdate(Struct, frozen=True, tag="structure"):
    """How the source's structure differs from the one that the trail had until here."""

    changed: Structure = field(name="changed")
    """The new structure, with only those of its objects that are new or have changed."""
    removed: tuple[str, ...] = field(name="removed")
    micros: int = field(name="micros")

    def applied_to(self, structure: Structure) -> Structure:
        objects: dict[str, SchemaObject] = structure.objects | self.changed.objects
        for id in self.removed:
            del objects[id]
        return replace(self.changed, objects=objects)


StateUpdate = TableUpdate | RegistrationUpdate | Choices | StructureUpdate


class TrailState(Struct):
    """The Extract's state at one position in the trail: the result of all updates up to there."""

    registration: Registration | None = field(name="registration", default=None)
    tables: dict[int, Table] = field(name="tables", default_factory=dict)
    choices: Choices = field(name="choices", default=Choices())
    departed: dict[str, Table] = field(name="departed", default_factory=dict)
    """The tables that have left the capture, by name. Readers still have copies under these names."""
    forgotten: frozenset[int] = field(name="forgotten", default=frozenset())
    """Short hashes of the names for which `departed` has no more room."""
    structure: Structure = field(name="structure", default_factory=Structure)

    def apply(self, update: StateUpdate) -> None:
        if isinstance(update, RegistrationUpdate):
            self.registration = update.registration
        elif isinstance(update, Choices):
            self.choices = update
        elif isinstance(update, StructureUpdate):
            self.structure = update.applied_to(self.structure)
        elif update.op == "forget":
            self.tables.pop(update.table.relation_id, None)
        else:
            self.tables[update.table.relation_id] = update.table
            self.departed.pop(update.table.layout.name, None)
            if update.table.state == TableState.NOT_CAPTURED:
                self.departed[update.table.layout.name] = _without_values(update.table)
                if len(self.departed) > _MOST_DEPARTED:
                    self.forgotten |= {_short_hash(self.departed.pop(next(iter(self.departed))).name)}

    def may_have_forgotten(self, name: Name) -> bool:
        """Whether readers may have a copy under a name that was evicted from `departed`.

        A hash collision can give a false yes, but never a false no.
        """
        return self.has_evicted(name) and display_name(*name) not in self.departed

    def has_evicted(self, name: Name) -> bool:
        return _short_hash(name) in self.forgotten

    def copy(self) -> "TrailState":
        return replace(self, tables=dict(self.tables), departed=dict(self.departed))


def _short_hash(name: Name) -> int:
    return crc32(display_name(*name).encode()) % _NAME_HASHES


def _without_values(table: Table) -> Table:
    """Return a departed table without its column defaults and partition bound.

    These are values, and the table may be excluded now, so no new trail file may contain them.
    """
    columns = tuple(replace(column, default=None) for column in table.layout.columns)
    layout = replace(table.layout, columns=columns, changes=(), partition_bound="")
    return replace(table, layout=layout, source=None, fingerprint=Fingerprint())


def past_refresh_micros(changed_micros: int, registration: Registration) -> int:
    """Return a commit time by which the slot has surely seen a publication change at `changed_micros`."""
    return changed_micros + round(((registration.refresh_seconds or 0) + _REFRESH_MARGIN_SECONDS) * 1e6)


def window_end_micros(table: Table, registration: Registration) -> int | None:
    """Return the commit time at which a waiting table's refresh window ends.

    It is None if the table is not yet published, or if the slot admits no new tables.
    """
    if table.published_micros is None or not registration.admits_new_tables:
        return None
    return past_refresh_micros(table.published_micros, registration)
