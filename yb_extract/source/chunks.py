"""The SQL that reads one chunk of a table, and the catalog facts that it needs."""

from dataclasses import dataclass

from msgspec import Struct

from yb_extract.source import catalog_sql, sql
from yb_extract.source.catalog import CatalogTable
from yb_extract.source.connection import Connection
from yb_extract.source.dialect import Dialect
from yb_extract.trail.state import Key, Name

HASH_CODES = 65536
_DESCENDING = 1
# A primary key always has. An identity index may name another operator class or collation.
_HAS_DEFAULT_ORDER = """x.indisprimary OR o.opcdefault AND x.indcollation[place] = a.attcollation
    AND NOT EXISTS (SELECT FROM pg_opclass own WHERE own.opcdefault AND own.opcmethod = o.opcmethod
                    AND own.opcintype = base.oid AND own.oid <> o.oid)"""
# Encodings such as EUC_JP have several codes for one of Unicode's characters.
_SURVIVES_UTF8 = """a.attlen > 0 AND a.attcollation = 0 OR getdatabaseencoding() = 'UTF8'
    OR pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding())) = 1"""


class KeyColumn(Struct, frozen=True):
    name: str
    base_type: str
    """With no domain, whose checks an old row need not pass."""
    is_domain: bool
    operator_schema: str
    """Where the index's own comparisons live; `citext`, for one, is not ordered by those in pg_catalog."""
    options: int
    can_page: bool
    """The index has ORDER BY's own order, and a value that we send back is the one that we read."""

    @property
    def order(self) -> str:
        return sql.name(self.name) + (" DESC" if self.options & _DESCENDING else "")

    def compare(self, operator: str, value: str) -> str:
        qualified = f"OPERATOR({sql.name(self.operator_schema)}.{operator})"
        own = f"{sql.name(self.name)}::{self.base_type}" if self.is_domain else sql.name(self.name)
        return f"{own} {qualified} {sql.literal(value)}::{self.base_type}"

    def follows(self, value: str) -> str:
        return self.compare("<" if self.options & _DESCENDING else ">", value)


class TableSize(Struct, frozen=True):
    relation_id: int
    bytes: int
    rows: int
    """The planner's estimate; 0 if there is none."""


@dataclass(frozen=True)
class ChunkQueries:
    table: str
    columns: tuple[str, ...]
    key: tuple[KeyColumn, ...]
    hash_columns: int
    row_filter: str | None

    @property
    def can_page(self) -> bool:
        return all(column.can_page for column in self.key)

    def probe(self) -> str:
        """Fails as a chunk would, for a missing grant or a row security policy."""
        return f"{self._select([])} LIMIT 0"

    def whole_table(self) -> str:
        return f"COPY ({self._select([])}) TO STDOUT"

    def hash_range(self, first: int, end: int, most_rows: int) -> str:
        select = self._select([f"{self._hash} >= {first}", f"{self._hash} < {end}"])
        return f"COPY ({select} LIMIT {most_rows}) TO STDOUT"

    def page(self, after: Key | None, rows: int, hash_code: int | None = None) -> str:
        """The next rows in key order, within one hash code if that is given."""
        within = [] if hash_code is None else [f"{self._hash} = {hash_code}"]
        tail = f"ORDER BY {', '.join(column.order for column in self.key)} LIMIT {rows}"
        # One index range for each key column: a row comparison cannot mix directions or operator schemas.
        ranges = [[]] if after is None else [self._range(after, depth) for depth in range(len(self.key))]
        selects = [f"{self._select(within + conditions)} {tail}" for conditions in ranges]
        if len(selects) == 1:
            return f"COPY ({selects[0]}) TO STDOUT"
        union = " UNION ALL ".join(f"({select})" for select in selects)
        return f"COPY (SELECT * FROM ({union}) AS ranges {tail}) TO STDOUT"

    def rows_with(self, keys: tuple[Key, ...]) -> str:
        matches = " OR ".join(f"({' AND '.join(self._equal(key))})" for key in keys) or "false"
        return f"COPY ({self._select([f'({matches})'])}) TO STDOUT"

    @property
    def _hash(self) -> str:
        return f"yb_hash_code({sql.names(column.name for column in self.key[: self.hash_columns])})"

    def _equal(self, values: Key) -> list[str]:
        return [column.compare("=", value) for column, value in zip(self.key, values, strict=False)]

    def _range(self, after: Key, depth: int) -> list[str]:
        return [*self._equal(after[:depth]), self.key[depth].follows(after[depth])]

    def _select(self, conditions: list[str]) -> str:
        where = " AND ".join(conditions + ([f"({self.row_filter})"] if self.row_filter else []))
        return f"SELECT {sql.names(self.columns)} FROM ONLY {self.table}" + (
            f" WHERE {where}" if where else ""
        )


async def plan_chunks(
    connection: Connection, dialect: Dialect, table: CatalogTable, publications: tuple[str, ...]
) -> ChunkQueries:
    key = await connection.fetch(
        f"""SELECT a.attname AS name, format_type(base.oid, -1) AS base_type,
                   base.oid <> a.atttypid AS is_domain, n.nspname AS operator_schema,
                   x.indoption[place] AS options, ({_HAS_DEFAULT_ORDER}) AND ({_SURVIVES_UTF8}) AS can_page
            FROM pg_index x CROSS JOIN generate_series(0, x.indnkeyatts - 1) AS place
            JOIN pg_attribute a ON a.attrelid = x.indrelid AND a.attnum = x.indkey[place]
            CROSS JOIN {catalog_sql.BASE_TYPE}
            JOIN pg_opclass o ON o.oid = x.indclass[place]
            JOIN pg_namespace n ON n.oid = o.opcnamespace
            WHERE x.indexrelid = {table.key_index or 0} ORDER BY place""",
        KeyColumn,
    )
    hash_columns = None
    if dialect.has_hash_keys:
        properties = f"yb_table_properties({table.relation_id}::oid)"
        hash_columns = await connection.value(f"SELECT num_hash_key_columns FROM {properties}")
    # From PostgreSQL 16 on, asking for a filter locks every published table.
    is_filtered = table.listed_in and table.fingerprint.has_row_filter
    return ChunkQueries(
        sql.name(*table.name),
        tuple(column.name for column in table.columns),
        tuple(key),
        int(hash_columns or 0),
        await row_filter(connection, dialect, table.name, publications) if is_filtered else None,
    )


async def row_filter(
    connection: Connection, dialect: Dialect, table: Name, publications: tuple[str, ...]
) -> str | None:
    """A row is streamed if any of the publications lets it through."""
    if dialect.major < 15:
        return None
    schema, name = map(sql.literal, table)
    rows = await connection.query(
        f"""SELECT rowfilter FROM pg_publication_tables
            WHERE schemaname = {schema} AND tablename = {name}
              AND pubname::text = ANY({sql.literals(publications)})"""
    )
    filters = [condition for [condition] in rows]
    return " OR ".join(f"({condition})" for condition in filters) if filters and all(filters) else None


async def read_size(connection: Connection, relation_ids: list[int]) -> dict[int, TableSize]:
    sizes = await connection.fetch(catalog_sql.sizes(relation_ids), TableSize)
    return {size.relation_id: size for size in sizes}
