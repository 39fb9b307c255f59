"""Builds SQL for the part of a value that stays the same while a composite type gains or loses attributes.

A sum over it holds before, between and after the statements of an ALTER TYPE, and still shows an edit.
"""

from dataclasses import dataclass

from msgspec import Struct

from yb_extract.postgres import sql
from yb_extract.postgres.catalog.type_parts import RANGE_SUBTYPE, with_type_parts
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.apply.row_checksum import TypeAlteration
from yb_extract.targets.postgres.target_table import TargetTable


class _Type(Struct, frozen=True):
    oid: int
    kind: str
    """Its `typtype`."""
    inner: int
    """An array's element type, a domain's base or a range's subtype; otherwise 0."""
    attributes: tuple[tuple[int, str, int], ...]
    """The number, the name and the type of each of a composite type's attributes."""


@dataclass(frozen=True)
class TableTypes:
    """The types of a table's columns, and all the types inside those."""

    _types: dict[int, _Type]
    _columns: dict[int, int]

    @classmethod
    async def read(cls, connection: Connection, table: TargetTable) -> "TableTypes":
        columns = f"FROM pg_attribute WHERE attrelid = {table.oid} AND attnum > 0 AND NOT attisdropped"
        types = await connection.fetch(
            f"""{with_type_parts(f"SELECT 0, atttypid, -1 {columns}")}
                SELECT t.oid::bigint AS oid, typtype::text AS kind,
                    coalesce(({RANGE_SUBTYPE}), nullif(typbasetype, 0), typelem)::bigint AS "inner",
                    (SELECT coalesce(json_agg(json_build_array(attnum, attname, atttypid::bigint)
                                              ORDER BY attnum), '[]')
                     FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                    ) AS attributes
                FROM pg_type t WHERE t.oid IN (SELECT type FROM parts)""",
            _Type,
        )
        rows = await connection.query(f"SELECT attnum, atttypid {columns}")
        return cls({one.oid: one for one in types}, {int(n or 0): int(oid or 0) for n, oid in rows})

    def attribute_numbers(self, type_oid: int) -> tuple[int, ...]:
        found = self._types.get(type_oid)
        return tuple(number for number, _, _ in found.attributes) if found else ()

    def lasting_columns(self, table: TargetTable, alteration: TypeAlteration) -> dict[int, str]:
        """Return the SQL for each column of the table `t` as it is summed meanwhile, by its number."""
        return {
            c.attnum: c.comparable(
                self._lasting(f"t.{sql.name(c.name)}", self._columns[c.attnum], alteration)
            )
            for c in table.columns
            if c.attnum in self._columns
        }

    def _holds(self, oid: int, wanted: int) -> bool:
        parts = (self._types[oid].inner, *(part for _, _, part in self._types[oid].attributes))
        return oid == wanted or any(self._holds(part, wanted) for part in parts if part)

    def _lasting(self, value: str, oid: int, alteration: TypeAlteration) -> str:
        """Build a value without the attributes that go, and with only a count of those that have come."""
        its = self._types[oid]
        if not self._holds(oid, alteration.type_oid):
            return value
        if its.kind == "d":
            return self._lasting(value, its.inner, alteration)
        if its.kind == "c":
            parts = self._attributes(value, its, alteration)
        elif its.kind == "r":
            parts = self._bounds(value, its, alteration)
        elif its.kind == "m":
            parts = [_each(value, f"ROW({', '.join(self._bounds('item', its, alteration))})")]
        else:
            parts = [f"array_dims({value})", _each(value, self._lasting("item", its.inner, alteration))]
        return f"ROW(num_nulls({value}), {', '.join(parts)})"

    def _attributes(self, value: str, composite: _Type, alteration: TypeAlteration) -> list[str]:
        parts, added, is_altered = [], ["NULL::int"], composite.oid == alteration.type_oid
        for number, name, oid in composite.attributes:
            attribute = f"({value}).{sql.name(name)}"
            if is_altered and number not in alteration.attributes:
                added.append(attribute)
            elif not (is_altered and number in alteration.dropped):
                parts.append(self._lasting(attribute, oid, alteration))
        return [*parts, f"num_nonnulls({', '.join(added)})"]

    def _bounds(self, value: str, ranges: _Type, alteration: TypeAlteration) -> list[str]:
        bounds = (self._lasting(f"{end}({value})", ranges.inner, alteration) for end in ("lower", "upper"))
        return [*bounds, *(f"{test}({value})" for test in ("lower_inc", "upper_inc", "isempty"))]


def _each(value: str, expression: str) -> str:
    """Build an array with an expression of each `item` of an array or a multirange."""
    return f"ARRAY(SELECT {expression} FROM (SELECT unnest({value}) AS item) AS items)"
