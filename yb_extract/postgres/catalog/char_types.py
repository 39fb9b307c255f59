"""Builds the SQL by which a server before PostgreSQL 15 reads and prints a "char" above 127 as 15 does.

Such a server knows only the raw byte, which is not UTF-8, and so cannot be in any statement. It would read
`\\351` as a backslash. Arrays and composites are taken apart, since a text inside one may look the same.
"""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from yb_extract.model.chars import CHAR, CHAR_ARRAY
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.connection import Connection

ESCAPES_CHARS_SINCE = 15
_IS_ESCAPED = r"~ '^\\[23][0-7][0-7]$'"
_HIGH_CHARS = f"""'{{{",".join(map(str, range(-128, 0)))}}}'::integer[]::"char"[]"""
_FIELDS = """'([(,])("(?:[^"]|"")*"|[^,)"]*)'"""


class CharType(Struct, frozen=True):
    """A type that has a "char" in it: an array, a composite, or with neither field "char" itself."""

    element: "CharType | None" = None
    fields: "tuple[tuple[str, CharType | None], ...]" = ()

    def printed(self, value: str, as_text: Callable[[str], str] = "{}::text".format) -> str:
        """Build the text that PostgreSQL 15 would print for a value of this type. `as_text` prints a row."""
        if self.element:
            return _each_element(value, partial(self.element.printed, as_text=as_text))
        if self.fields:
            fields = ((f"({value}).{sql.name(name)}", inner) for name, inner in self.fields)
            row = ", ".join(inner.printed(field, as_text) if inner else field for field, inner in fields)
            return f"CASE WHEN ({value}) IS DISTINCT FROM NULL THEN {as_text(f'ROW({row})')} END"
        char = f'({value})::"char"'
        return f"CASE WHEN {char}::integer < 0 THEN encode(charsend({char}), 'escape') ELSE {char}::text END"

    def readable(self, text: str) -> str:
        """Build the text that the server reads as the value which PostgreSQL 15 prints as `text`.

        The raw bytes go in last, by `format`, since most text functions would stumble over them.
        """
        if not (self.element or self.fields):
            raw = f'(get_byte(({text})::bytea, 0) - 256)::"char"::text'
            return f"(CASE WHEN {text} {_IS_ESCAPED} THEN {raw} ELSE {text} END)"
        raw = f"""format({self._template(f"replace({text}, '%', '%%')")}, VARIADIC {_HIGH_CHARS})"""
        return f"(CASE WHEN strpos({text}, '\\') > 0 THEN {raw} ELSE {text} END)"

    def _template(self, text: str) -> str:
        """Build the same text, with a `format` specifier for each "char" above 127."""
        if self.element:
            return _each_element(f"({text})::text[]", self.element._template)
        if not self.fields:
            specifier = f"concat('%', get_byte(({text})::bytea, 0) - 127, '$s')"
            return f"CASE WHEN {text} {_IS_ESCAPED} THEN {specifier} ELSE {text} END"
        # Only a quoted field can have a backslash.
        unquoted = r"""regexp_replace(left(substr(found[2], 2), -1), '["\\](.)', '\1', 'g')"""
        cases = " ".join(
            f"WHEN {number} THEN {inner._template(unquoted)}"
            for number, (_, inner) in enumerate(self.fields, 1)
            if inner
        )
        quoted = rf"""'"' || regexp_replace(CASE number {cases} END, '(["\\])', '\1\1', 'g') || '"'"""
        field = f"""coalesce(CASE WHEN left(found[2], 1) = '"' THEN {quoted} END, found[2])"""
        return f"""(SELECT concat(string_agg(concat(found[1], {field}), '' ORDER BY number), ')')
                    FROM regexp_matches({text}, {_FIELDS}, 'g') WITH ORDINALITY AS fields(found, number)
                    HAVING count(*) > 0)"""


def _each_element(array: str, text_of: Callable[[str], str]) -> str:
    """Build the text of an array that has the same bounds as `array`, and `text_of` each of its elements."""
    lengths, starts = (
        f"ARRAY(SELECT array_{what}(whole, axis) FROM generate_series(1, array_ndims(whole)) AS axis)"
        for what in ("length", "lower")
    )
    frame = f"replace(array_fill('x'::text, {lengths}, {starts})::text, 'x', '%s')"
    elements = f"""ARRAY(SELECT left(substr(ARRAY[{text_of("element")}]::text, 2), -1)
                         FROM (SELECT unnest(whole) AS element) AS elements)"""
    return f"""(SELECT CASE WHEN cardinality(whole) > 0 THEN format({frame}, VARIADIC {elements})
                            WHEN cardinality(whole) = 0 THEN '{{}}' END
                FROM (SELECT {array} AS whole OFFSET 0) AS given)"""


class _TypePart(Struct):
    oid: int
    base: int
    element: int
    fields: list[tuple[str, int]]


async def read_char_types(connection: Connection, type_oids: Iterable[int]) -> dict[int, CharType]:
    """Find those of the types that have a "char" in them. Ask only a server before `ESCAPES_CHARS_SINCE`."""
    wanted, parts = set(type_oids), {}
    if users := [oid for oid in wanted if oid >= FIRST_USER_OID]:
        columns = """SELECT json_agg(json_build_array(attname, atttypid::bigint) ORDER BY attnum)
                     FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped"""
        found = await connection.fetch(
            f"""{with_type_parts(f"SELECT 0, oid, -1 FROM unnest({sql.oids(users)}) AS oid")}
                SELECT t.oid::bigint, t.typbasetype::bigint AS base,
                       (CASE WHEN t.typlen < 0 THEN t.typelem ELSE 0 END)::bigint AS element,
                       coalesce(({columns}), '[]') AS fields
                FROM pg_type t WHERE t.oid IN (SELECT type FROM parts)""",
            _TypePart,
        )
        parts = {part.oid: part for part in found}

    def char_type(oid: int) -> CharType | None:
        if oid in (CHAR, CHAR_ARRAY):
            return CharType(CharType() if oid == CHAR_ARRAY else None)
        if not (part := parts.get(oid)):
            return None
        if part.base:
            return char_type(part.base)
        element, fields = char_type(part.element), tuple((name, char_type(of)) for name, of in part.fields)
        return CharType(element, fields) if element or any(inner for _, inner in fields) else None

    return {oid: one for oid in wanted if (one := char_type(oid))}
