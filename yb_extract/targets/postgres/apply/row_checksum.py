"""Records what the Replicat has put into each table: how many rows, and a checksum of their keys.

The count and the checksum show whether anybody else has added or removed a row. A list of the rows would show
that too, but would double every write.

Without a key, the whole row is summed. Where the target prints values as the source does, we sum the source's
text, which costs the server nothing. Otherwise the server sums the values as it stores them.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import replace

# COPY TO escapes these, and our own COPY text does not.
_ESCAPES = ((b"\b", b"\\b"), (b"\f", b"\\f"), (b"\v", b"\\v"))


class TypeAlteration(Struct, frozen=True):
    """An ALTER TYPE of a composite type that may be under way, and a table's sum from before it."""

    type_oid: int = field(name="type_oid")
    attributes: tuple[int, ...] = field(name="attributes")
    """The numbers of the attributes that the type had."""
    dropped: tuple[int, ...] = field(name="dropped")
    key_sum: int | None = field(name="key_sum")
    shifts: tuple[int, ...] = field(name="shifts")
    by_server: bool = field(name="by_server")


class RowChecksum(Struct, frozen=True):
    """The count and the checksum of the rows that we have written to one table."""

    count: int = field(name="count", default=0)
    key_sum: int | None = field(name="key_sum", default=0)
    """The sum of the keys' hashes, or None once the table has failed the check that a new sum needs."""
    attnums: tuple[int, ...] = field(name="attnums", default=())
    """The target's columns that the sum covers. There are none until the first row."""
    by_server: bool = field(name="by_server", default=False)
    shifts: tuple[int, ...] = field(name="shifts", default=())
    """What the last new type of a summed column may have added to the sum, by a cast or by emptying."""
    masked_attnums: tuple[int, ...] = field(name="masked_attnums", default=())
    masked_labels: tuple[str, ...] = field(name="masked_labels", default=())
    """An enum label's old and new name. While it is renamed, they count as equal in `masked_attnums`."""
    full_attnums: tuple[int, ...] = field(name="full_attnums", default=())
    """What `attnums` must become again, if release 0.2.0 died while it left out an altered type's columns."""
    alteration: TypeAlteration | None = field(name="alteration", default=None)
    """Set while the sum covers only what that leaves as it is. See `lasting_values`."""
    collided: int = field(name="collided", default=0)
    """The correction to `count` if our collisions were with rows that somebody else added or removed."""

    @property
    def counts(self) -> tuple[int, int]:
        """The counts that the table may have, unless it holds rows that are not ours."""
        return self.count, self.count + self.collided

    @property
    def is_in_doubt(self) -> bool:
        """Whether the table has failed a check against an earlier sum, and so may have rows of others."""
        return self.key_sum is None

    def has_sum(self, found: int) -> bool:
        """Tell whether a table whose keys have this sum has just the keys that we wrote."""
        return self.key_sum is not None and found - self.key_sum in (0, *self.shifts)

    def in_form_of(self, other: "RowChecksum") -> "RowChecksum":
        """Return this checksum with the other's columns and way of hashing. Its sum is yet to be replaced."""
        return replace(
            other, count=self.count, key_sum=self.key_sum, shifts=self.shifts, collided=self.collided
        )

    def plus(self, rows: int, key_sum: int, collided: int = 0) -> "RowChecksum":
        """Return the checksum with these rows added.

        The count stops at zero, since the source may delete rows that somebody else wrote. The sum includes
        each of the source's changes, whether or not it collided.
        """
        count, resolved = max(self.count + rows, 0), self.count + self.collided + rows + collided
        total = None if self.key_sum is None else (self.key_sum + key_sum) * (resolved >= 0)
        return replace(self, count=count, key_sum=total, collided=max(resolved, 0) - count)


def hash_by_server(values: Iterable[str]) -> str:
    """Build the hash of a key with these values."""
    return f"""hashtext(ROW({", ".join(values)})::text COLLATE "C")"""


def sum_by_server(values: Iterable[str]) -> str:
    """Build the aggregate that sums the keys with these values."""
    return f"coalesce(sum({hash_by_server(values)}), 0)"


def _lines(copy_text: bytes) -> list[bytes]:
    for plain, escaped in _ESCAPES:
        copy_text = copy_text.replace(plain, escaped)
    return copy_text.split(b"\n")[:-1]


def hashes_of_crcs(crcs: Iterable[int]) -> Iterator[int]:
    """Return the hashes of the keys that have these CRCs. Each is the CRC of the CRC's decimal digits.

    A CRC alone is linear in its input's bits, so that the keys from 10000 to 19999, for one, would have the
    same sum as those from 20000 to 29999.
    """
    numbers = tuple(crcs)
    return map(crc32, (b"%d " * len(numbers) % numbers).split())


def hashes_of_keys(copy_text: bytes) -> Iterator[int]:
    """Return the hash of the key in each line of COPY text."""
    return hashes_of_crcs(map(crc32, _lines(copy_text)))


def sum_of_keys(copy_text: bytes, places: Sequence[int] = ()) -> int:
    """Sum the keys in lines of COPY text. The key is the columns at `places`, or else the whole line."""
    if not places:
        return sum(hashes_of_keys(copy_text))
    lines, splits = _lines(copy_text), max(places) + 1
    keys: Iterable[bytes]
    if len(places) == 1:
        keys = [line.split(b"\t", splits)[places[0]] for line in lines]
    else:
        pick = itemgetter(*places)
        keys = [b"\t".join(pick(line.split(b"\t", splits))) for line in lines]
    return sum(hashes_of_crcs(map(crc32, keys)))
