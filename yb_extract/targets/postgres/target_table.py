"""Describes a table of the target, its columns and its unique indexes. catalog.py reads them."""

from collections.abc import Iterable

from msgspec import Struct

from yb_extract.model.layout import Money, display_name
from yb_extract.model.names import Name
from yb_extract.postgres import numerics, sql
from yb_extract.postgres.catalog.char_types import CharType
from yb_extract.targets.postgres import time_zone


class Equality(Struct, frozen=True):
    """The operator by which a unique index, or else the type's default operator class, finds a value."""

    schema: str
    operator: str
    operand_type: str | None
    """The type to cast both operands to, so that no other operator can be chosen. None if polymorphic."""


class TargetColumn(Struct, frozen=True):
    """A column of a target table."""

    attnum: int
    name: str
    type_name: str
    base_type: str
    """The type without its length or domain.

    A cast to either would silently shorten a long value, which storing it would refuse.
    """
    plain_type: str
    """The type with its length or precision, and with each domain resolved."""
    type_oid: int
    equality: Equality | None
    """The equality operator, or None for a type that no index can compare."""
    not_null: bool
    has_default: bool
    is_generated: bool
    is_always_identity: bool
    is_inherited: bool
    expression: str | None
    """What a generated column is computed by."""
    defined_in: Name | None = None
    """For a column that a table other than a partition inherits: the ancestor that it comes from."""
    collation: str | None = None
    """Its collation's full name, unless that is its type's."""
    is_identity: bool = False
    money: Money | None = None
    inner_types: tuple[str, ...] = ()
    """The names of all the types that this one is built from, if one is a user's composite or range type."""
    char_type: CharType | None = None
    """Where the type has a "char", if the server reads and prints that as a raw byte."""
    ignores_zeros: bool = False
    """Whether it is a `numeric` whose trailing zeros do not count, because one of the servers drops them."""
    prints_local_time: bool = False
    """Whether its text depends on the time zone, and our statements do not run in UTC."""

    @property
    def is_zoned(self) -> bool:
        return any(map(time_zone.is_zoned, (self.plain_type, *self.inner_types)))

    def comparable(self, value: str) -> str:
        """Build a value of this column in the form whose text is compared or hashed."""
        if self.prints_local_time:
            return time_zone.printed_in_utc(value)
        return numerics.trimmed_sql(value) if self.ignores_zeros else value

    def printed(self, value: str) -> str:
        """Build the text of a value of this column that is not NULL, as the trail would have it."""
        if not self.prints_local_time:
            return self.char_type.printed(value) if self.char_type else f"concat({value})"
        in_utc = time_zone.printed_in_utc
        return self.char_type.printed(value, in_utc) if self.char_type else in_utc(value)

    def readable(self, text: str) -> str:
        """Build the text that the server reads as the value which the trail has as `text`."""
        return self.char_type.readable(text) if self.char_type else text


class UniqueIndex(Struct, frozen=True):
    """A unique index of a target table."""

    name: str
    attnums: frozenset[int]
    """The indexed columns' numbers. 0 stands for an expression or a condition."""
    constraint: str | None
    is_primary: bool
    is_enforced: bool


class TargetTable(Struct, frozen=True):
    """A target table, as the catalog last showed it."""

    oid: int
    name: Name
    is_partitioned: bool
    is_partition: bool
    root: Name
    """The top of its tree of partitions or inheritance, which may be the table itself."""
    parents: tuple[Name, ...]
    """The tables that it is a direct partition or child of."""
    ancestors: tuple[Name, ...]
    """Its parents, their parents, and so on."""
    partition_key: str
    partition_bound: str
    has_children: bool
    root_key: str | None
    """The name of the root's primary key, if this table is a partition."""
    has_relatives: bool
    is_writable: bool
    is_owned: bool
    unlogged: tuple[Name, ...]
    """The unlogged tables among itself and its partitions. A crash of the server would empty them."""
    columns: tuple[TargetColumn, ...]
    unique_indexes: tuple[UniqueIndex, ...]
    has_source_triggers: bool
    """Whether it has ordinary triggers, rules or foreign keys, whose work the source has done already."""
    has_replica_triggers: bool
    """Whether it has triggers or rules that a DBA has enabled for replicated rows."""
    digest: str
    scope: str = "true"
    """The condition for one copy's rows, where several share the table. See `TableCopy.part_of`."""

    @property
    def display_name(self) -> str:
        return display_name(*self.name)

    @property
    def sql_name(self) -> str:
        return sql.name(*self.name)

    @property
    def only_name(self) -> str:
        """The table's name as UPDATE and DELETE need it, to leave tables that inherit from it alone."""
        return self.sql_name if self.is_partitioned else f"ONLY {self.sql_name}"

    @property
    def stored_names(self) -> list[str]:
        return [sql.name(column.name) for column in self.columns if not column.is_generated]

    def bound_clause(self, bound: str) -> str:
        """Return a source's partition bound as this parent must be given it, to route rows alike."""
        zoned = {name for c in self.columns if c.prints_local_time for name in (c.name, sql.name(c.name))}
        keys = self.partition_key.partition("(")[2][:-1].split(", ")
        return time_zone.bound_in_utc(bound, [key in zoned for key in keys])

    def insert_into(self, names: Iterable[str]) -> str:
        return f"INSERT INTO {self.sql_name} ({', '.join(names)}) OVERRIDING SYSTEM VALUE"

    def alter(self, column: TargetColumn | None = None) -> str:
        """Return the start of a statement that changes this column, or adds one."""
        if column and column.defined_in:
            return f"ALTER TABLE {sql.name(*column.defined_in)}"
        is_the_roots = column.is_inherited if column else self.is_partition
        return f"ALTER TABLE {sql.name(*(self.root if is_the_roots else self.name))}"

    def index_for(self, key: Iterable[int]) -> UniqueIndex | None:
        """Find an index that lets at most one row have each value of the key."""
        attnums = set(key)
        return next((i for i in self.unique_indexes if i.is_enforced and i.attnums <= attnums), None)
