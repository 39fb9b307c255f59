"""Reads table definitions from the source's catalog.

They may be newer than the stream, so the Extract applies them through `Barrier`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from yb_extract.model.layout import Money, display_name
from yb_extract.model.names import Name
from yb_extract.postgres.catalog import object_names, queries
from yb_extract.postgres.catalog.money import read_money
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication import heartbeat_table
from yb_extract.postgres.replication.publications import Publication
from yb_extract.trail.state import Fingerprint


class CatalogColumn(Struct, frozen=True, array_like=True):
    """A column as the catalog has it now."""

    attnum: int
    name: str
    type_oid: int
    type_modifier: int
    type_name: str
    not_null: bool
    generation: str
    """Empty, or `s` for a stored and `v` for a virtual generated column."""
    default: str | None
    old_rows: str | None
    """The value that the column has in rows that are older than it."""
    plain_type: str = ""
    money: Money | None = None
    inputs: tuple[int, ...] = ()
    """The numbers of the columns that a generated one is computed from."""
    writer: str = ""
    """On PostgreSQL, the transaction that last wrote its catalog row, unless that may be a GRANT."""
    in_root: tuple[int, int] | None = None


class _TableFacts(Struct, frozen=True):
    """The fields that a `CatalogTable` copies unchanged from the query's answer."""

    relation_id: int
    last_attnum: int
    key: tuple[int, ...]
    key_index: int | None
    replica_identity: str
    has_identity_index: bool
    is_logged: bool
    is_foreign: bool
    is_owned: bool
    version: str
    """On PostgreSQL, the xid that last changed the table's own catalog row."""
    was_truncated_last: bool
    """Whether its file numbers show that TRUNCATE gave it its current storage."""
    partition_bound: str
    inherits: tuple[Name, ...]


class CatalogTable(_TableFacts, frozen=True):
    """A table as the catalog has it now, seen through the Extract's publications."""

    lineage: tuple[Name, ...]
    columns: tuple[CatalogColumn, ...]
    """The columns that the stream sends."""
    unsent_attnums: frozenset[int]
    listed_in: tuple[str, ...]
    """The publications that list the table itself, rather than a parent or its schema."""
    is_published_as_root: bool
    fingerprint: Fingerprint
    unique_keys: tuple[tuple[int, ...], ...] = ()
    labelled_attnums: frozenset[int] = frozenset()
    """The columns that have an enum or a composite type in them, or that name objects."""
    named_kinds: dict[int, list[str]] = {}
    """The `reg*` types in each column that has any, by its number. Only a full reading has them."""
    bound_columns: tuple[str, ...] = ()
    """The columns whose values `partition_bound` may show."""
    generated: tuple[str, ...] = ()
    """The generated columns that are not sent."""
    generated_from: tuple[tuple[int, ...], ...] = ()
    routing_columns: frozenset[str] = frozenset()
    """The columns by which any of its parents chooses a partition."""
    distinct_attnums: dict[int, bool] = {}
    """The columns of its unique and exclusion indexes, each with whether even its NULLs can collide."""

    @property
    def name(self) -> Name:
        return self.lineage[0]

    @property
    def display_name(self) -> str:
        return display_name(*self.name)

    @property
    def is_published(self) -> bool:
        return bool(self.fingerprint.membership)


class ListedTable(Struct, frozen=True, array_like=True):
    """The few facts that are read about every table, captured or not."""

    relation_id: int
    schema: str
    table: str
    is_partitioned: bool
    replica_identity: str
    is_partition: bool
    parent_ids: tuple[int, ...]
    """A partition's parent, or the tables that it inherits from."""
    columns: tuple[str, ...] = ()
    """The column names in order of column number, if they were asked for. A dropped column's is empty."""
    may_be_from_query: bool = False
    """Nothing shows that its columns were declared, so CREATE TABLE AS or SELECT INTO may have made it."""
    may_have_children: bool = False
    """The server clears this some time after the last child has gone."""

    @property
    def name(self) -> Name:
        return self.schema, self.table


_ListingBody = tuple[str, dict[str, int], list[ListedTable]]


class _Table(_TableFacts, frozen=True):
    schema: str
    name: str
    is_partitioned: bool
    parent_id: int | None
    inherited_ids: tuple[int, ...]
    schema_id: int
    attachment: str
    residence: str
    storage: int
    columns: tuple[CatalogColumn, ...]
    column_versions: str
    column_writers: tuple[str, ...]
    unique_indexes: dict[int, tuple[int, ...]]
    distinct_columns: tuple[tuple[tuple[int, ...], bool], ...]
    partition_key: tuple[int, ...]
    """A partitioned table's column numbers; 0 stands for an expression, whose columns come last."""
    value_versions: str
    toast_id: int


class _Member(Struct, frozen=True):
    id: int
    publication_id: int
    member_id: int
    is_schema: bool
    attnums: tuple[int, ...] | None
    has_row_filter: bool


class _Details(Struct, frozen=True):
    tables: list[_Table]
    members: list[_Member]
    type_facts: list[tuple[int, str, str]]
    publications: list[Publication]


@dataclass(frozen=True)
class CatalogListing:
    """Every user table of the database, whether it is captured or not."""

    database: str = ""
    """Identifies the database, since one relation id means different tables in different databases."""
    tables: dict[int, ListedTable] = field(default_factory=dict)
    """The tables by relation id, including partitioned tables."""
    schemas: dict[str, int] = field(default_factory=dict)

    @cached_property
    def lineages(self) -> dict[int, tuple[Name, ...]]:
        """For each table that can have rows: its name, and those of the tables that it is a partition of."""
        return {id: tuple(_lineage(self.tables, id)) for id, t in self.tables.items() if not t.is_partitioned}

    @cached_property
    def schema_names(self) -> dict[int, str]:
        return {id: name for name, id in self.schemas.items()}

    @cached_property
    def ids(self) -> dict[Name, int]:
        return {table.name: relation_id for relation_id, table in self.tables.items()}

    @cached_property
    def possible_parent_ids(self) -> set[int]:
        return {id for id, table in self.tables.items() if table.may_have_children}

    @cached_property
    def former_parent_ids(self) -> set[int]:
        """The tables whose last child or partition has gone lately."""
        return self.possible_parent_ids - {id for table in self.tables.values() for id in table.parent_ids}

    @cached_property
    def _under_roots(self) -> dict[int, set[int]]:
        under: defaultdict[int, set[int]] = defaultdict(set)
        for relation_id in self.tables:
            for root in self._roots(relation_id):
                under[root] |= {root, relation_id}
        return under

    def _roots(self, relation_id: int) -> set[int]:
        above = self.with_ancestors(self.tables[relation_id].parent_ids if relation_id in self.tables else ())
        return {id for id in above if self.tables.keys().isdisjoint(self.tables[id].parent_ids)}

    def with_ancestors(self, relation_ids: Iterable[int]) -> Iterator[int]:
        """Yield those of the tables that exist, each followed by all that it is a partition or a child of."""
        for relation_id in filter(self.tables.__contains__, relation_ids):
            yield relation_id
            yield from self.with_ancestors(self.tables[relation_id].parent_ids)

    def trees(self, relation_id: int) -> list[set[int]]:
        """Return each topmost parent of a partition or an inheritance child, with all the tables under it."""
        return [self._under_roots[root] for root in self._roots(relation_id)]

    def ids_under(self, names: Collection[Name]) -> list[int]:
        """Return the tables that have one of these names, or are partitions of one that has."""
        return [id for id, lineage in self.lineages.items() if not set(lineage).isdisjoint(names)]

    def lineage(self, relation_id: int) -> tuple[Name, ...]:
        return self.lineages.get(relation_id) or tuple(_lineage(self.tables, relation_id))


@dataclass
class Catalog:
    """Reads the catalog with a fixed number of queries, however many tables there are."""

    dialect: Dialect
    publications: Collection[str]
    wants: Callable[[tuple[Name, ...]], bool]
    own_publication: str = ""
    streamed_partitions: Container[int] | None = None
    """If given, the only partitions that count as published through a parent."""
    also_listed: Collection[Name] = ()
    on_listing: Callable[[CatalogListing], None] = lambda _: None
    """Called with each new listing, before `wants` is asked about its tables."""
    lists_columns: bool = False

    def __post_init__(self) -> None:
        own_tables = (name for schema, name in self.also_listed if schema == heartbeat_table.SCHEMA)
        self._listing_query = queries.listing(self.dialect, own_tables, with_columns=self.lists_columns)
        self._listing_digest = self._details_digest = self._names_digest = ""
        self._named_kinds: dict[int, list[str]] = {}
        self._type_parts: dict[str, str] = {}
        self._wanted: set[int] = set()
        self._tables: dict[int, CatalogTable] = {}
        self.type_facts: dict[str, str] = {}
        self.listing = CatalogListing()

    async def read(self, connection: Connection, also: Collection[int] = ()) -> dict[int, CatalogTable]:
        """Read the wanted tables, those in our own publication, and those in `also`.

        If nothing changed since the last call, the same dict object is returned.
        """
        query = queries.unless_unchanged(self._listing_query, self._listing_digest)
        [[digest, body]] = await connection.query(query)
        if body:
            database, schemas, listed = msgspec.json.decode(body, type=_ListingBody)
            self.listing = CatalogListing(database, {table.relation_id: table for table in listed}, schemas)
            self.on_listing(self.listing)
            self._tables = dict(self._tables)
            self._wanted = {id for id, lineage in self.listing.lineages.items() if self.wants(lineage)}
            self._listing_digest = digest or ""
        relation_ids = sorted({*self._wanted, *also})
        details = queries.details(self.dialect, relation_ids, self.publications, self.own_publication)
        [[digest, body]] = await connection.query(queries.unless_unchanged(details, self._details_digest))
        if body:
            found = await _read_details(connection, body)
            types = {c.type_oid: c.type_name for table in found.tables for c in table.columns}
            self._named_kinds = await object_names.read_kinds(connection, types)
            self._tables = _tables(found, self.dialect, self.streamed_partitions, self._named_kinds)
            self.type_facts = self._type_parts = {n: fact for root, n, fact in found.type_facts if not root}
            self._details_digest, self._names_digest = digest or "", ""
        if self._named_kinds:
            await self._read_object_names(connection)
        return self._tables

    async def _read_object_names(self, connection: Connection) -> None:
        query = object_names.names_query({kind for kinds in self._named_kinds.values() for kind in kinds})
        [[digest, body]] = await connection.query(queries.unless_unchanged(query, self._names_digest))
        if body:
            self.type_facts = self._type_parts | msgspec.json.decode(body, type=dict[str, str])
            self._tables, self._names_digest = dict(self._tables), digest or ""

    async def read_digest(self, connection: Connection, relation_id: int) -> str | None:
        """Return a cheap digest of a table's shape. If two are equal, no DDL came between them."""
        return (await self.read_digests(connection, [relation_id])).get(relation_id)

    async def read_digests(self, connection: Connection, relation_ids: list[int]) -> dict[int, str]:
        rows = await connection.query(queries.shape_digests(self.dialect, relation_ids))
        return {int(id): digest for id, digest in rows if id and digest}

    async def read_one(self, connection: Connection, relation_id: int) -> CatalogTable | None:
        return (await self.read_some(connection, [relation_id])).get(relation_id)

    async def read_some(self, connection: Connection, relation_ids: list[int]) -> dict[int, CatalogTable]:
        body = await connection.value(queries.details(self.dialect, relation_ids, self.publications))
        found = await _read_details(connection, body or "")
        return _tables(found, self.dialect, self.streamed_partitions, {})


async def _read_details(connection: Connection, body: str) -> _Details:
    found = msgspec.json.decode(body, type=_Details)
    if money := await read_money(connection, (c.type_oid for table in found.tables for c in table.columns)):
        found.tables[:] = [
            replace(table, columns=tuple(replace(c, money=money.get(c.type_oid)) for c in table.columns))
            for table in found.tables
        ]
    return found


def _lineage(tables: dict[int, ListedTable], relation_id: int) -> Iterator[Name]:
    table = tables.get(relation_id)
    while table:
        yield table.name
        table = tables.get(table.parent_ids[0]) if table.is_partition and table.parent_ids else None


def _tables(
    details: _Details,
    dialect: Dialect,
    streamed_partitions: Container[int] | None,
    named_kinds: Mapping[int, list[str]],
) -> dict[int, CatalogTable]:
    by_id = {table.relation_id: table for table in details.tables}
    members: defaultdict[tuple[int, bool, int], list[_Member]] = defaultdict(list)
    for member in details.members:
        members[member.publication_id, member.is_schema, member.member_id].append(member)
    type_facts: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for type_oid, name, fact in details.type_facts:
        type_facts[type_oid][name] = fact
    complete = [publication for publication in details.publications if not publication.withheld(dialect)]

    def describe(table: _Table) -> CatalogTable:
        family = [table]
        while parent := by_id.get(family[-1].parent_id or 0):
            family.append(parent)
        memberships = [held for p in complete if (held := _membership(p, family, members, dialect))]
        as_root = any(membership.as_root for membership in memberships)
        if streamed_partitions is not None and table.relation_id not in streamed_partitions:
            memberships = [held for held in memberships if held.entry or held.publication.puballtables]
        sent = tuple(c for c in table.columns if _is_sent(c, memberships))
        return CatalogTable(
            **{name: getattr(table, name) for name in _TableFacts.__struct_fields__},
            lineage=tuple((member.schema, member.name) for member in family),
            columns=_numbered_in(family[-1], sent) if family[1:] else sent,
            unsent_attnums=frozenset(c.attnum for c in table.columns) - {c.attnum for c in sent},
            unique_keys=tuple(sorted(set(table.unique_indexes.values()) - {table.key})),
            generated=tuple(c.name for c in table.columns if c.generation and c not in sent),
            generated_from=tuple(c.inputs for c in table.columns if c.generation and c not in sent),
            listed_in=tuple(membership.publication.pubname for membership in memberships if membership.entry),
            is_published_as_root=as_root,
            bound_columns=_key_columns(family[1]) if family[1:] else (),
            routing_columns=frozenset(
                c.name for parent in family[1:] for c in parent.columns if c.attnum in parent.partition_key
            ),
            distinct_attnums=dict(
                sorted((n, collide) for attnums, collide in table.distinct_columns for n in attnums)
            ),
            labelled_attnums=frozenset(
                c.attnum for c in sent if type_facts[c.type_oid] or c.type_oid in named_kinds
            ),
            named_kinds={c.attnum: named_kinds[c.type_oid] for c in sent if c.type_oid in named_kinds},
            fingerprint=Fingerprint(
                storage=table.storage,
                column_versions=table.column_versions,
                column_writers=table.column_writers,
                value_versions=table.value_versions,
                has_row_filter=any(h.entry and h.entry.has_row_filter for h in memberships),
                membership=" ".join(h.stamp for h in memberships) if table.is_logged and not as_root else "",
                type_facts={name: fact for c in sent for name, fact in type_facts[c.type_oid].items()},
                witnesses=tuple(_witnesses(table, memberships)) if dialect.streams_truncate else (),
                unique_indexes=table.unique_indexes,
                schema_id=table.schema_id,
                parent_ids=tuple(parent.relation_id for parent in family[1:]),
                inherited_ids=table.inherited_ids,
            ),
        )

    return {table.relation_id: describe(table) for table in details.tables if not table.is_partitioned}


@dataclass(frozen=True)
class _Membership:
    """How one table belongs to one publication."""

    publication: Publication
    stamp: str
    """A text that differs between two readings if the table may have left the publication in between."""
    entry: _Member | None
    as_root: bool


def _membership(
    publication: Publication,
    family: list[_Table],
    members: defaultdict[tuple[int, bool, int], list[_Member]],
    dialect: Dialect,
) -> _Membership | None:
    own = members[publication.id, False, family[0].relation_id]
    by_parent = [m for parent in family[1:] for m in members[publication.id, False, parent.relation_id]]
    by_schema = [m for table in family for m in members[publication.id, True, table.schema_id]]
    indirect = by_parent + (by_schema if dialect.streams_schema_members else [])
    if not (publication.puballtables or own or indirect):
        return None
    route = [str(member.id) for member in own or indirect]
    if not (publication.puballtables or own):
        route += [f"{table.relation_id}@{table.attachment}@{table.residence}" for table in family]
    as_root = publication.pubviaroot and len(family) > 1 and bool(publication.puballtables or indirect)
    stamp = f"{publication.id}@{publication.version}/{','.join(route)}"
    return _Membership(publication, stamp, own[0] if own else None, as_root)


def _numbered_in(root: _Table, columns: tuple[CatalogColumn, ...]) -> tuple[CatalogColumn, ...]:
    numbers = {column.name: (root.relation_id, column.attnum) for column in root.columns}
    return tuple(replace(column, in_root=numbers.get(column.name)) for column in columns)


def _key_columns(parent: _Table) -> tuple[str, ...]:
    key = parent.partition_key
    return tuple(column.name for column in parent.columns if column.attnum in key or 0 in key)


def _witnesses(table: _Table, memberships: list[_Membership]) -> Iterator[str]:
    """Yield the facts for `Fingerprint.witnesses`.

    If the table gets new storage and any of these facts is unchanged, the stream missed no row. Each also
    covers the number of columns, since VACUUM FULL erases a new column's value for old rows.
    """
    # VACUUM FULL, CLUSTER and SET TABLESPACE keep the TOAST table, and every other rewrite makes a new one.
    if table.toast_id:
        yield f"toast {table.toast_id} {table.last_attnum}"
    # A table that a publication names cannot become unlogged. A change of type replaces the column's row,
    # and its default's too, which VACUUM FULL never touches.
    for membership in memberships:
        if membership.entry:
            yield f"named {membership.entry.id} {table.value_versions}"


def _is_sent(column: CatalogColumn, memberships: list[_Membership]) -> bool:
    for membership in memberships:
        if membership.entry and membership.entry.attnums is not None:
            return column.attnum in membership.entry.attnums
    return not column.generation or any(h.publication.pubgencols == column.generation for h in memberships)
