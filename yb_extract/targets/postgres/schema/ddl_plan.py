"""Plans the DDL that brings a target table in line with a layout.

It is worked out from what the table is now, so it is right also after a try that got only part of the way:
YugabyteDB's DDL is not part of a transaction.
"""

import re
from dataclasses import dataclass, field

from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.catalog import LONGEST_NAME_BYTES
from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.schema.column_binding import bound_columns, needs_retype, type_of
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.trail import Column, Layout
from yb_extract.trail.state import TableState

_IDENTITY_INDEX = "i"


def create_table(target: Name, layout: Layout, parent: Name | None = None) -> str:
    """Build a CREATE TABLE. Only the key is NOT NULL, as the stream does not say when that is dropped."""
    if parent:
        return f"CREATE TABLE {sql.name(*target)} PARTITION OF {sql.name(*parent)} {layout.partition_bound}"
    parts = [f"{sql.name(column.name)} {type_of(column)}" for column in layout.columns]
    parts += [f"PRIMARY KEY ({sql.names(layout.key)})"] if layout.key else []
    return f"CREATE TABLE {sql.name(*target)} ({', '.join(parts)})"


def finish_table(target: Name, layout: Layout) -> list[str]:
    """Build the statements that must follow CREATE TABLE.

    A table without a key gets REPLICA IDENTITY FULL, or a publication on the target would refuse its deletes.
    """
    return [] if layout.key else [f"ALTER TABLE {sql.name(*target)} REPLICA IDENTITY FULL"]


def add_key(copy: TableCopy, table: TargetTable) -> str | None:
    """Build the statement that gives the table its key, unless an index backs that already."""
    bound = bound_columns(copy, table)
    key = [bound[name] for name in copy.layout.key]
    if not key or table.index_for(column.attnum for column in key):
        return None
    kind = "UNIQUE" if any(index.is_primary for index in table.unique_indexes) else "PRIMARY KEY"
    return f"ALTER TABLE {table.sql_name} ADD {kind} ({sql.names(column.name for column in key)})"


@dataclass(frozen=True)
class Retype:
    """A change of a column's type, and the ways to make it."""

    alter_column: str
    name: str
    was: TargetColumn
    type_name: str
    guard: str = ""
    """A function that tells whether a text can be cast. With one, the other values become NULL."""

    @property
    def casts(self) -> str:
        """The casts that give a value as `by_cast` leaves it."""
        old, new = (re.sub(r"\(.*\)", "", text) for text in (self.was.type_name, self.type_name))
        needs_cast = old != new and new not in ("text", "character varying")
        return "::text" * needs_cast + f"::{self.type_name}"

    def converted(self, value: str) -> str:
        """Build what a value of the old type becomes."""
        cast = f"{value}{self.casts}"
        return f"CASE WHEN {self.guard}({value}::text) THEN {cast} END" if self.guard else cast

    @property
    def by_cast(self) -> str:
        return self.casting("")

    def casting(self, collate: str) -> str:
        """Build the statement that casts the values. Without USING, a wider length costs no rewrite."""
        using = f" USING {self.name}{self.casts}" if self.casts != f"::{self.type_name}" else ""
        return f"{self.alter_column} TYPE {self.type_name}{collate}{using}"

    def emptying(self, collate: str) -> str:
        """Build the statement that sets all values to NULL, or with a `guard` those that it refuses."""
        new_type, value = f"{self.type_name}{collate}", self.converted(self.name) if self.guard else "NULL"
        return f"{self.alter_column} DROP NOT NULL, ALTER {self.name} TYPE {new_type} USING {value}"


@dataclass(frozen=True)
class Addition:
    """A column that the source has added, and that the target lacks."""

    alter_table: str
    column: Column
    old_rows: str | None

    @property
    def has_default(self) -> bool:
        """As a default, the old rows' value costs no rewrite. NULL must override a domain's own default."""
        return self.old_rows is not None or self.column.type_oid >= FIRST_USER_OID

    def statement(self, type_name: str) -> str:
        value = "NULL" if self.old_rows is None else sql.literal(self.old_rows)
        default = f" DEFAULT {value}" if self.has_default else ""
        return f"{self.alter_table} ADD {sql.name(self.column.name)} {type_name}{default}"


@dataclass(frozen=True)
class Adoption:
    """A column that the source has added, and that the target has already."""

    conversion: Conversion
    value: str
    """The SQL for the value that the source's existing rows got in the column."""
    stored: str
    """That value as the target's column is given it."""
    differs: str
    """The SQL condition for the target's rows that have another value."""


@dataclass
class DdlPlan:
    """The DDL that makes a target table match its layout."""

    old_key: str = ""
    """The name of the primary key that must be dropped first, if there is one."""
    columns: list[str] = field(default_factory=list)
    additions: list[Addition] = field(default_factory=list)
    dropped: list[TargetColumn] = field(default_factory=list)
    """The columns that the source has just dropped."""
    owed: list[str] = field(default_factory=list)
    """The statements that must run after `additions`. They are stored in `TableCopy.owed`."""
    retypes: list[Retype] = field(default_factory=list)
    adoptions: list[Adoption] = field(default_factory=list)
    changes_key: bool = False

    @property
    def alters_table(self) -> bool:
        return bool(self.old_key or self.columns or self.additions or self.retypes)


def plan(copy: TableCopy, table: TargetTable) -> DdlPlan:
    """Work out the DDL from the table as it is now."""
    bound, bindings = bound_columns(copy, table), {binding.name: binding for binding in copy.bindings}
    in_use = {column.attnum for column in bound.values()}
    was_bound = {binding.attnum for binding in copy.bindings}
    dropped = [column for column in table.columns if column.attnum in was_bound - in_use]
    key = {bound[name].attnum if name in bound else -1 for name in copy.layout.key}
    result = DdlPlan(changes_key=bool(copy.applied_key or any(was_bound)) and key != set(copy.applied_key))
    result.dropped = dropped
    freed: list[TargetColumn] = []
    if result.changes_key:
        result.old_key, freed = _drop_old_key(copy, table, key, {c.attnum for c in dropped})
    # An identity column cannot take NULL, and fills itself until the structure drops its identity.
    required = [column for column in dropped if column.not_null and not column.is_identity]
    result.columns += [f"{table.alter(c)} ALTER {sql.name(c.name)} DROP NOT NULL" for c in required]
    names = {column.attnum: column.name for column in table.columns}
    for renamed, name in _renames(copy, table, bound, in_use | was_bound | set(copy.kept)):
        old, names[renamed.attnum] = names[renamed.attnum], name
        result.columns.append(f"{table.alter(renamed)} RENAME {sql.name(old)} TO {sql.name(name)}")
    if freed:  # these may be refused, as for a column of the target's replica identity
        result.owed += finish_table(table.name, copy.layout)
        result.owed += [f"{table.alter(c)} ALTER {sql.name(names[c.attnum])} DROP NOT NULL" for c in freed]
    for column in copy.layout.columns:
        binding, there = bindings.get(column.name, ColumnBinding(column.name)), bound.get(column.name)
        name = sql.name(there.name if there and not _is_renamed(binding) else column.name)
        value = "NULL" if binding.old_rows is None else sql.literal(binding.old_rows)
        # A formerly generated column looks like a new one, and is treated as new unless a load comes with it.
        was_generated = column.name in copy.once_generated
        if was_generated and there and there.is_generated:
            result.columns.append(f"{table.alter(there)} ALTER {name} DROP EXPRESSION")
        # When a table takes over another's name, its extra columns are new but not marked as added.
        is_new = binding.is_added or (any(was_bound) and not binding.attnum)
        if there is None:
            result.additions.append(addition := Addition(table.alter(), column, binding.old_rows))
            if addition.has_default:
                result.owed.append(f"{table.alter()} ALTER {name} DROP DEFAULT")
        elif is_new and copy.derivation.may_share:
            continue  # another source has added it, and its values are that one's
        elif is_new and (copy.state == TableState.LIVE or not (was_generated or there.is_generated)):
            conversion = Conversion(column, there)
            stored = f"{conversion.readable(value)}::{there.base_type}" if conversion.adds_offset else value
            has, wanted = there.comparable(name), there.comparable(f"{stored}::{there.plain_type}")
            differs = f"{has}::text IS DISTINCT FROM {wanted}::text"
            result.adoptions.append(Adoption(conversion, value, stored, differs))
        elif needs_retype(binding, column, there):
            result.retypes.append(Retype(f"{table.alter(there)} ALTER {name}", name, there, column.type_name))
    return result


def _is_renamed(binding: ColumnBinding) -> bool:
    return bool(binding.attnum) and binding.name != binding.applied_name


def _renames(
    copy: TableCopy, table: TargetTable, bound: dict[str, TargetColumn], ours: set[int]
) -> list[tuple[TargetColumn, str]]:
    """List the renames in order. A column whose name is needed is renamed aside first, so two can swap."""
    moving = {
        bound[binding.name]: binding.name
        for binding in copy.bindings
        if binding.name in bound and _is_renamed(binding) and bound[binding.name].name != binding.name
    }
    wanted = {*moving.values(), *(name for name in copy.layout.column_names if name not in bound)}
    movable = ours - {column.attnum for column in bound.values() if column not in moving}
    in_the_way = [column for column in table.columns if column.name in wanted and column.attnum in movable]
    return [*((column, name_aside(column.name, column.attnum)) for column in in_the_way), *moving.items()]


def name_aside(name: str, attnum: int) -> str:
    """Return the name for a column whose own name is needed for another."""
    suffix = f"_old_{attnum}"
    return name.encode()[: LONGEST_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _drop_old_key(
    copy: TableCopy, table: TargetTable, key: set[int], dropped: set[int]
) -> tuple[str, list[TargetColumn]]:
    """Return the primary key's name and the columns that it frees, if the source no longer has that key."""
    primary = next((index for index in table.unique_indexes if index.is_primary), None)
    old = set(copy.applied_key)
    if primary and primary.attnums != old:
        return "", []
    if copy.layout.replica_identity == _IDENTITY_INDEX and not old & dropped:
        return "", []
    return (primary and primary.constraint) or "", [
        column
        for column in table.columns
        if column.attnum in old - key - dropped and column.not_null and not column.is_always_identity
    ]
