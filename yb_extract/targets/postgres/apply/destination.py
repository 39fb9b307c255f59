"""Describes a target table as the statements that write it need to see it."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from yb_extract.mapping.keys import require_usable_key
from yb_extract.mapping.map_rules import Route
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.trail import Layout

# Every release prints these alike. PostgreSQL 11 prints a float, for one, with more digits than 12 does.
_STABLE_TYPES = re.compile(
    r"(smallint|integer|bigint|numeric|boolean|text|character|uuid|bytea|date|time|timestamp|jsonb?)\b"
)
_EQUAL_BY_TEXT = re.compile(
    r"smallint|integer|bigint|numeric|real|double precision|money|oid|boolean|text|bpchar|name|.*\.citext"
    r'|uuid|bytea|date|time(stamp)? with(out)? time zone|interval|jsonb|inet|macaddr8?|"bit"|bit varying'
)


class CollisionMode(Enum):
    """What a duplicate insert, or a change to a missing row, means."""

    STRICT = auto()
    RESOLVING = auto()
    """The collision is resolved by the key, and counted."""
    LOADING = auto()
    """The collision is expected, because the load has not reached that row yet or has just written it."""


@dataclass(frozen=True)
class TargetField:
    """A source column together with the target column that it is written to."""

    place: int
    """The column's index in the source's rows."""
    column: TargetColumn
    conversion: Conversion | None = None
    """How values are converted, or None if the column stores every value of the source's type exactly."""
    allows_rounding: bool = False

    @property
    def is_checked(self) -> bool:
        return self.conversion is not None and not self.allows_rounding

    def checked(self, text: str) -> str:
        """Return the same text, or SQL that fails if the column would change the value."""
        return self.conversion.checked(text) if self.conversion and self.is_checked else text

    @property
    def name(self) -> str:
        return sql.name(self.column.name)

    def has_source_text(self, layout: Layout) -> bool:
        """Tell whether the target prints each value just as the source sent it."""
        type_name = self.column.type_name
        is_stable = bool(_STABLE_TYPES.match(type_name)) and not self.column.ignores_zeros
        return is_stable and type_name == layout.columns[self.place].type_name

    def cast(self, text: str) -> str:
        # The cast from text takes only a table's name, and not the number that a dropped table leaves.
        detour = "::bpchar" if self.column.base_type == "regclass" else ""
        detour += self.conversion.detour if self.conversion else ""
        return f"{(self.conversion or self.column).readable(text)}{detour}::{self.column.base_type}"

    def comparable(self, text: str) -> str:
        """Build the value that the column would store for this text, in the form of `own_comparable`."""
        return self.column.comparable(f"{self.cast(text)}::{self.column.type_name}")

    @property
    def own_comparable(self) -> str:
        """The SQL for the value in the table `t`, in the form whose text is compared or hashed."""
        return self.column.comparable(f"t.{self.name}")

    @property
    def has_safe_equality(self) -> bool:
        """Whether two values with the same text are surely equal, and comparing them cannot fail.

        Two `tsquery` values can print alike and yet differ, and the equality of `json[]` fails.
        """
        column = self.column
        if not column.equality or column.inner_types or column.base_type.endswith("[]"):
            return False
        operand_type = column.equality.operand_type  # an enum or a built-in range has none
        return not operand_type or bool(_EQUAL_BY_TEXT.fullmatch(operand_type))

    def equals(self, text: str, *, as_stored: bool = False) -> str:
        """Build the condition that the table `t` has this value. `as_stored` also cuts it to length."""
        column, conversion, own, value = self.column, self.conversion, f"t.{self.name}", self.cast(text)
        if as_stored or (conversion and not conversion.cuts):
            value += f"::{column.plain_type}"  # a domain's collation could conflict with the column's
        is_same_text = f'{self.own_comparable}::text = {column.comparable(value)}::text COLLATE "C"'
        if not (equality := column.equality):
            return is_same_text
        operand_type = equality.operand_type or column.base_type
        operator = f"OPERATOR({sql.name(equality.schema)}.{equality.operator})"
        is_equal = f"{own}::{operand_type} {operator} {value}::{operand_type}"
        return f"({is_equal} AND {is_same_text})" if conversion and conversion.is_from_string else is_equal


@dataclass
class Destination:
    """Where a source table's rows go under one layout, and what a collision means there."""

    source: Name
    table: TargetTable
    width: int
    fields: list[TargetField]
    """The fields that are written, which are all but the target's generated columns."""
    key: list[TargetField]
    mode: CollisionMode
    takes_plain_loads: bool = False
    """Whether load rows can simply be inserted, because no change has come since the load began."""
    summed: list[TargetField] = field(default_factory=list)
    """The fields that `RowChecksum.key_sum` covers. It is empty while that sum is not kept."""
    sums_by_server: bool = False
    computed: list[TargetField] = field(default_factory=list)
    """The fields that the source sends and the target generates. The two values must be equal."""
    soft_delete: TargetField | None = None
    reusable: str = ""
    """The condition for a row of `t` that a MAP has kept after its delete, and that an insert replaces."""

    @property
    def is_key_unique(self) -> bool:
        return self.table.index_for(field.column.attnum for field in self.key) is not None

    @property
    def refuses_duplicates(self) -> bool:
        """Whether a unique index finds duplicates for us. Otherwise we must search for them."""
        return self.mode == CollisionMode.STRICT and self.is_key_unique

    @property
    def has_own_columns(self) -> bool:
        """Whether the target has columns that the source does not send. Replacing a row would lose them."""
        return len(self.table.stored_names) > len(self.fields)

    @property
    def takes_copy(self) -> bool:
        conversions = (field.conversion for field in self.fields if field.conversion)
        return not any(conversion.detour or conversion.adds_offset for conversion in conversions)


def key_names(layout: Layout, route: Route) -> tuple[str, ...]:
    """Return the columns that rows are matched by, or raise if KEYCOLS cannot serve."""
    require_usable_key(layout, route.key_columns, sql.name(*layout.qualified_name))
    return route.mapping(layout).key


def fields_of(copy: TableCopy, table: TargetTable, route: Route) -> dict[str, TargetField]:
    """Return the fields that the table has columns for, by the source's names."""
    bound, fields = bound_columns(copy, table), {}
    for place, column in enumerate(copy.layout.columns):
        if there := bound.get(column.name):
            conversion = Conversion(column, there)
            needed = conversion if conversion.needs_check else None
            fields[column.name] = TargetField(place, there, needed, route.allows_rounding)
    return fields


def destination_of(copy: TableCopy, table: TargetTable, route: Route, mode: CollisionMode) -> Destination:
    """Build the destination of a table whose DDL for the current layout has run."""
    fields = fields_of(copy, table, route)
    computed = [field for field in fields.values() if field.column.is_generated]
    written = [field for field in fields.values() if not field.column.is_generated]
    key = [fields[name] for name in key_names(copy.layout, route)]
    found = Destination(copy.source, table, len(copy.layout.columns), written, key, mode, computed=computed)
    if marker := fields.get(copy.derivation.soft_delete):
        found.soft_delete, found.reusable = marker, f"t.{marker.name} IS NOT NULL"
    if route.is_derived and copy.layout.keeps_rows and not route.is_history:
        found.reusable = "true"
    return found
