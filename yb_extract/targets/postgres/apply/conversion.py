"""Builds the SQL that converts a value to a target column's type, and checks that it stays the same.

The server does the check: a value stays the same if it is unchanged after a cast to the target's type and
back.
"""

import re
from dataclasses import dataclass

from yb_extract.postgres import sql
from yb_extract.targets.postgres.target_table import TargetColumn
from yb_extract.targets.postgres.time_zone import is_zoned, with_utc_offset
from yb_extract.trail import Column

_INTEGERS = ("smallint", "integer", "bigint")
_FLOATS = ("real", "double precision")
_NUMBERS = (*_INTEGERS, *_FLOATS, "numeric")
_STRINGS = ("text", "character varying")
_PADDED = ("character", "bpchar")
_ALL_BUT_JSON_COLONS = sql.literal(r'"(?:[^"\\]|\\.)*"|[^:"]+')
_HOLDING_FLOATS = {"float4", "float8", "path", "polygon", "circle"}
_NUMERAL, _PUNCTUATION = "'^-?(0|[1-9][0-9]*)([.][0-9]+)?(e[-+][0-9]+)?$'", """'[][(){}<>,"\\\\]'"""
_REFUSAL = "yb-extract refuses column "


def refusal(attnum: int, text: str) -> str:
    """Build an expression that fails, since SQL has no RAISE. `text` keeps the planner from folding it."""
    return f"concat('{_REFUSAL}{attnum:d}', left({text}, 0))::integer::text"


def refused_attnum(error_message: str) -> int | None:
    """Return the target column whose `refusal` caused this error, if one did."""
    match = re.search(rf"{_REFUSAL}(\d+)", error_message)
    return int(match[1]) if match else None


def _family(type_name: str) -> str:
    """The type, or that of its elements, with no length or precision."""
    return re.sub(r"\(.*\)", "", type_name).removesuffix("[]")


def _modifier(type_name: str) -> int | None:
    """The length, or the number of decimals."""
    if not (match := re.search(r"\((?:\d+,)?(-?\d+)\)", type_name)):
        return None
    return int(match[1])


def _keeps_every_value(source: str, target: str) -> bool:
    """Tell whether the type names show that `target` stores each `source` value exactly, or refuses it."""
    ours, theirs = _family(source), _family(target)
    had, has = _modifier(source), _modifier(target)
    if source == target or target in _STRINGS:
        return True
    if ours == theirs or {ours, theirs} <= {*_STRINGS}:
        return has is None or (had is not None and had <= has)
    if ours in _INTEGERS:
        return theirs in _INTEGERS or (theirs == "numeric" and (has or 0) >= 0)
    return ours in _FLOATS and (theirs == "double precision" or (theirs == "numeric" and has is None))


def _same_but_for_floats(printed: str, text: str) -> str:
    """Build the condition that two texts are equal once floats are rounded to the digits in `text`.

    PostgreSQL 11 prints a float with more digits than its successors do.
    """
    digits = "length(btrim(regexp_replace(b, 'e.*|[-.]', '', 'g'), '0'))"
    as_double, as_real = (
        f"a::{kind} = b::{kind} AND b::numeric ="
        f" to_char(a::{kind}::float8, concat('9.', repeat('9', {digits} - 1), 'EEEE'))::numeric"
        for kind in ("float8", "float4")
    )
    words = ", ".join(f"regexp_split_to_array({one}, {_PUNCTUATION})" for one in (printed, text))
    return f"""(SELECT every(CASE WHEN a = b THEN true WHEN (a ~ {_NUMERAL} AND b ~ {_NUMERAL}) IS NOT TRUE
                             THEN false WHEN {as_double} THEN true ELSE {as_real} END)
                FROM unnest({words}) AS words(a, b))"""


@dataclass(frozen=True)
class Conversion:
    """Converts one source column's values to one target column. Its methods take and return SQL."""

    source: Column
    target: TargetColumn

    @property
    def _source_type(self) -> str:
        return self.source.plain_type or self.source.type_name

    @property
    def _families(self) -> tuple[str, str]:
        return _family(self._source_type), _family(self.target.plain_type)

    @property
    def _brackets(self) -> str:
        return "[]" * self.target.plain_type.endswith("[]")

    @property
    def needs_check(self) -> bool:
        """Whether each value must be checked, as in a composite or range, whose name hides its parts."""
        return self.may_change_values or bool(self.target.inner_types) or self.is_char

    @property
    def is_char(self) -> bool:
        """Whether both types are "char", or arrays of it.

        Before PostgreSQL 15, a source that is not in UTF-8 sends one above 127 as its encoding's character.
        """
        return self._families == ('"char"', '"char"')

    @property
    def may_change_values(self) -> bool:
        """Whether the names of the two types show that a value may change."""
        # Two domains of one name can differ, but only a trail that has their definition shows it.
        if not self.source.plain_type and self.source.type_name in ("", self.target.type_name):
            return False
        return not _keeps_every_value(self._source_type, self.target.plain_type)

    @property
    def cuts(self) -> bool:
        """Whether a cast to the target's type silently shortens a long value, which storing would refuse."""
        return self._families[1] in (*_PADDED, "character varying", "bit", "bit varying")

    @property
    def detour(self) -> str:
        """A cast that must come first, because an integer's input takes no decimal point."""
        ours, theirs = self._families
        return f"::numeric{self._brackets}" if ours in (*_FLOATS, "numeric") and theirs in _INTEGERS else ""

    @property
    def adds_offset(self) -> bool:
        """Whether a time without a zone goes into a type with one, which would read it as local time."""
        ours, theirs = self._families
        return self.target.prints_local_time and is_zoned(theirs) and not is_zoned(ours)

    def readable(self, text: str) -> str:
        """Build the text that the target reads as the value which the trail has as `text`."""
        return (
            with_utc_offset(text, self.target.base_type) if self.adds_offset else self.target.readable(text)
        )

    @property
    def is_from_string(self) -> bool:
        """Whether a string goes into another type, which may treat two different spellings as equal."""
        ours, theirs = self._families
        return ours in _STRINGS and theirs not in _STRINGS

    def changes(self, text: str) -> str:
        """Build the condition that the column would store another value."""
        return f"CASE WHEN {text} IS NULL THEN false ELSE NOT ({self._keeps(text)}) END"

    def _keeps(self, text: str) -> str:
        source, (ours, theirs), brackets = self._source_type, self._families, self._brackets
        target = self.target
        stored = f"{self.readable(text)}{self.detour}::{target.base_type}::{target.type_name}"
        printed, as_number = target.printed(stored), f"{text}::numeric{brackets}"
        if self.is_char:  # it would keep only a character's first byte
            return f"octet_length({text}) = length({text})"
        if theirs == "jsonb":  # jsonb loses only the spelling and duplicate keys, so the keys are counted
            return f"{self._json_colons(text)} = {self._json_colons(printed)}"
        if theirs in _PADDED and ours in _PADDED and not brackets:
            return f"{stored}::text = {text}::bpchar::text"
        if theirs in _PADDED and not brackets:
            return f"{text} IN ({printed}, {stored}::text)"
        if ours in _NUMBERS and theirs in _NUMBERS:
            # A float's cast to numeric keeps fewer digits than it prints.
            prints_same = f" OR {printed}::numeric{brackets} = {as_number}" * (ours == "numeric")
            return f"{stored}::{source} = {text}::{source}{prints_same}"
        if ours in _NUMBERS and theirs == "boolean":
            return f"{stored}::boolean{brackets}::integer{brackets}::numeric{brackets} = {as_number}"
        # The target may lack a type that has a schema. A zone would come back only in a session at UTC.
        if "." in source or not source or (is_zoned(ours) and not is_zoned(theirs)):
            has_floats = not _HOLDING_FLOATS.isdisjoint(self.target.inner_types)
            return f"{printed} = {text}" + f" OR {_same_but_for_floats(printed, text)}" * has_floats
        return f"{printed}::{source}::text = {text}::{source}::text"

    def _json_colons(self, text: str) -> str:
        documents = f"array_to_string({text}::text[], ' ')" if self._brackets else text
        return f"regexp_replace({documents}, {_ALL_BUT_JSON_COLONS}, '', 'g')"

    def checked(self, text: str) -> str:
        """Return the same text, or a `refusal` if the column would change it."""
        return f"(CASE WHEN {self.changes(text)} THEN {refusal(self.target.attnum, text)} ELSE {text} END)"
