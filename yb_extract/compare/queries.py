"""The two queries that each server answers for a table. No I/O.

Ranges are those of the key's hash, which are the same on both servers whatever their collations or
sharding. Values are compared as text.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from yb_extract.source import sql

_RANGE_DIGITS = 4
_HASH_CHARACTERS = 32


def _hash(text: str) -> str:
    return f"md5(convert_to({text}, 'UTF8'))"


@dataclass(frozen=True)
class Side:
    table: str
    """As SQL."""
    columns: tuple[str, ...]
    key: tuple[str, ...]
    condition: str | None = None

    def range_digests(self) -> str:
        """Each range that has rows, with their number and the sum of their hashes."""
        number = f"('x' || left({_hash(f'ROW({sql.names(self.columns)})::text')}, 15))::bit(60)::bigint"
        return f"""COPY (SELECT {self._range}, count(*), sum({number}) FROM {self.table}
                         WHERE {self.condition or "true"} GROUP BY 1) TO STDOUT"""

    def rows_in(self, ranges: Iterable[str]) -> str:
        """In the order of the key's hash: that hash, the key, and each value or, if long, its hash."""
        values = ", ".join(map(_short_text, map(sql.name, self.columns)))
        return f"""COPY (SELECT {self._key_hash} COLLATE "C", {sql.names(self.key)}, {values}
                         FROM {self.table} WHERE ({self.condition or "true"})
                           AND {self._range} IN (SELECT unnest({sql.literals(ranges)}))
                         ORDER BY 1) TO STDOUT"""

    @property
    def _key_hash(self) -> str:
        return _hash(f"ROW({sql.names(self.key)})::text")

    @property
    def _range(self) -> str:
        return f"left({self._key_hash}, {_RANGE_DIGITS})"


def _short_text(column: str) -> str:
    text = f"ROW({column})::text"
    return f"CASE WHEN length({text}) < {_HASH_CHARACTERS} THEN {text} ELSE {_hash(text)} END"
