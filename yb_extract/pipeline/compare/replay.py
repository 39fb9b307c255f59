"""Rebuilds a table from its topic in the scratch file, by the rule that docs/kafka.md gives to consumers.

The rule must give the same rows at whatever pace a consumer reads each partition. So rows are kept by
partition, and a key that two partitions speak of is never right. A message that a consumer could not follow
leaves a row that equals no other, until a later message replaces it.

Most consumers go only by keys and tombstones. So a row that a truncate has removed still counts, as one that
equals no other, until it gets the tombstone that the Replicat promises.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from msgspec import msgpack

from yb_extract.pipeline.compare.messages import (
    NULL,
    UNKNOWN,
    Cells,
    Event,
    Image,
    MessageReader,
    TopicLayout,
    upgrade,
)
from yb_extract.pipeline.compare.scratch import Scratch
from yb_extract.targets.kafka.blanking import position_digits
from yb_extract.trail import Position

_SCHEMA = """
    DROP TABLE IF EXISTS replayed; DROP TABLE IF EXISTS moved;
    DROP TABLE IF EXISTS truncated; DROP TABLE IF EXISTS other_keys;
    CREATE TABLE replayed (part INTEGER, id BLOB, copies INTEGER, row BLOB, PRIMARY KEY (part, id));
    CREATE TABLE moved (position BLOB PRIMARY KEY, row BLOB);
    CREATE TABLE truncated (part INTEGER, owner BLOB, row BLOB, PRIMARY KEY (part, owner));
    CREATE TABLE other_keys (owner BLOB PRIMARY KEY)"""
_ID_BYTES = 16
_TRUNCATE = f"""
    INSERT OR REPLACE INTO truncated SELECT part, substr(id, 1, {_ID_BYTES}) AS owner, row FROM replayed
    WHERE part = ? AND copies AND owner NOT IN other_keys"""
# A key that has come back gets no tombstone, in whichever partition it is.
_WITHOUT_TOMBSTONE = f"""
    SELECT row FROM truncated WHERE owner NOT IN (SELECT substr(id, 1, {_ID_BYTES}) FROM replayed)
    GROUP BY owner"""
_MOVED = b"@"
"""With a position after it, the cell of a value that the row which was deleted at that position has."""
_Row = list[bytes]
_decode_row = msgpack.Decoder(_Row).decode


class Tombstones(NamedTuple):
    """The tombstones that a topic must have by now."""

    until: Position
    """The position up to which each truncate has had its own."""
    key_start: bytes
    """How the keys begin that get one. Those with an earlier schema do not."""


class Replay:
    """Takes a topic's messages, each partition's in order, and then gives the lines of its rows."""

    def __init__(
        self,
        scratch: Scratch,
        reader: MessageReader,
        layouts: Mapping[int, TopicLayout],
        cells: Cells,
        message_key: tuple[str, ...],
        *,
        is_bag: bool,
        has_whole_rows: bool = False,
        tombstones: Tombstones | None = None,
    ) -> None:
        """In a bag several rows may be equal. Otherwise they differ in the key of `cells`.

        Consumers of whole rows do not keep a column that a message lacks, and neither does compaction.
        """
        self._unsent = UNKNOWN if has_whole_rows else b""
        self._tombstones = tombstones
        self._database, self._cipher = scratch.database, scratch.cipher
        self._reader, self._cells, self._is_bag = reader, cells, is_bag
        self._origins = cache(partial(upgrade, layouts, cells=cells))
        self._names = {number: {c.name for c in found.columns} for number, found in layouts.items()}
        self._message_key = {name: cells.names.index(name) for name in message_key}
        is_enough = not is_bag and set(cells.key_places) <= set(self._message_key.values())
        self._own_key = [] if is_enough else cells.key_places
        """The places of the cells that tell apart the rows which share a message key."""
        self._just_deleted: dict[int, bytes] = {}
        self._database.executescript(_SCHEMA)

    def take(self, partition: int, key: bytes | None, value: bytes | None, headers: Collection[str]) -> None:
        known = self._known_cells(key)
        owner = self._id((key or b"",) if known is None else tuple(known.values()))
        follows_delete = self._just_deleted.pop(partition, b"") == owner
        if self._tombstones and not (key or b"").startswith(self._tombstones.key_start):
            self._database.execute("INSERT OR IGNORE INTO other_keys VALUES (?)", [owner])
        if value is None:
            self._database.execute("DELETE FROM truncated WHERE part = ? AND owner = ?", [partition, owner])
            if not follows_delete:
                self._remove_all(partition, owner)
            return
        event = self._reader.event(value)
        if event and event.op == "t":
            self._truncate(partition, event)
        elif not (event and known is not None and self._follow(partition, owner, known, event, headers)):
            shown = known or dict.fromkeys(self._cells.key_places, NULL)
            self._put(partition, owner, 1, [shown.get(p, UNKNOWN) for p in range(len(self._cells.names))])

    def _truncate(self, partition: int, event: Event) -> None:
        if self._tombstones and position_digits(event.position) > position_digits(self._tombstones.until):
            self._tombstones = None  # the Replicat has gone on since, and may be sending them now
        if self._tombstones:
            self._database.execute(_TRUNCATE, [partition])
        self._database.execute("DELETE FROM replayed WHERE part = ?", [partition])

    def _known_cells(self, key: bytes | None) -> dict[int, bytes] | None:
        """Return a message key's cells by their places, or None if it is no key of this table."""
        image = self._reader.key(key)
        if image is None or image.keys() != self._message_key.keys():
            return None
        return {p: self._cells.of_json(p, bytes(image[name])) for name, p in self._message_key.items()}

    def _follow(
        self, partition: int, owner: bytes, known: dict[int, bytes], event: Event, headers: Collection[str]
    ) -> bool:
        """Apply a change of one row. Return False if the message makes no sense."""
        removed = None
        if event.op == "d" or (event.op == "u" and event.before and self._own_key):
            before = self._row(event, event.before or {}, ()) if self._own_key else []
            if before is None:
                return False
            removed = self._remove_one(partition, self._row_id(owner, before))
        if event.op == "d":
            self._just_deleted[partition] = owner
            if removed and "__debezium.newkey" in headers:
                insert = "INSERT OR REPLACE INTO moved VALUES (?, ?)"
                self._database.execute(insert, [event.position.encode(), self._sealed(removed)])
            return True
        row = self._row(event, event.after, event.unsent) if event.after is not None else None
        if event.op not in ("c", "r", "u") or row is None or any(row[p] != known[p] for p in known):
            return False
        row_id, copies = self._row_id(owner, row), 0
        if self._is_bag:
            copies, _ = self._get(partition, row_id)
        if b"" in row:
            if "__debezium.oldkey" in headers:
                removed = [_MOVED + event.position.encode()] * len(row)
            earlier = removed or self._get(partition, row_id)[1] or [UNKNOWN] * len(row)
            row = [new or old for new, old in zip(row, earlier, strict=True)]
        self._put(partition, row_id, copies + 1, row)
        return True

    def _row(self, event: Event, image: Image, unsent: Collection[str] | None) -> _Row | None:
        """Return an image's cells under the last layout. One that keeps its value is empty."""
        if (origins := self._origins(event.layout)) is None:
            return None
        row, of_json, absent = [], self._cells.of_json, self._unsent if unsent is None else UNKNOWN
        for place, origin in enumerate(origins):
            if isinstance(origin, bytes):
                row.append(origin)
            elif unsent and origin in unsent:
                row.append(self._unsent)
            else:
                row.append(of_json(place, bytes(image[origin])) if origin in image else absent)
        return row if self._names[event.layout].issuperset(image) else None

    def _id(self, cells: tuple[bytes, ...]) -> bytes:
        return blake2b(self._cipher.digest(b"\0".join(cells)), digest_size=_ID_BYTES).digest()

    def _row_id(self, owner: bytes, row: _Row) -> bytes:
        return owner + self._id(tuple(row[place] for place in self._own_key)) if self._own_key else owner

    def _sealed(self, row: _Row) -> bytes:
        return self._cipher.encrypt(msgpack.encode(row))

    def _opened(self, sealed: bytes) -> _Row:
        return _decode_row(self._cipher.decrypt(sealed))

    def _get(self, partition: int, row_id: bytes) -> tuple[int, _Row | None]:
        query = "SELECT copies, row FROM replayed WHERE part = ? AND id = ? AND copies"
        found = self._database.execute(query, [partition, row_id]).fetchone()
        return (found[0], self._opened(found[1])) if found else (0, None)

    def _put(self, partition: int, row_id: bytes, copies: int, row: _Row) -> None:
        """Store a row. With no copies, it records that this partition has spoken of the key."""
        values = partition, row_id, copies, self._sealed(row) if copies else None
        self._database.execute("INSERT OR REPLACE INTO replayed VALUES (?, ?, ?, ?)", values)

    def _remove_one(self, partition: int, row_id: bytes) -> _Row | None:
        copies, row = self._get(partition, row_id)
        self._put(partition, row_id, max(copies - 1, 0), row or [])
        return row

    def _remove_all(self, partition: int, owner: bytes) -> None:
        delete = "DELETE FROM replayed WHERE part = ? AND id BETWEEN ? AND ?"
        self._database.execute(delete, [partition, owner, owner + b"\xff" * len(owner)])
        self._put(partition, owner, 0, [])

    def lines(self) -> Iterator[bytes]:
        found = self._database.execute("SELECT id, copies, row FROM replayed ORDER BY id")
        for _, group in groupby(found, itemgetter(0)):
            stored = list(group)
            if all(copies for _, copies, _ in stored):  # another partition's delete may come last
                for _, copies, sealed in stored:
                    line = self._cells.line(self._completed(self._opened(sealed)))
                    yield from (line for _ in range(copies))
        for [sealed] in self._database.execute(_WITHOUT_TOMBSTONE) if self._tombstones else ():
            cells, places = enumerate(self._opened(sealed)), self._message_key.values()
            yield self._cells.line([cell if place in places else UNKNOWN for place, cell in cells])

    def _completed(self, row: _Row) -> _Row:
        """Fill in the values that a row took along when it changed its key, perhaps several times."""
        for place, cell in enumerate(row):
            while cell.startswith(_MOVED):
                query = "SELECT row FROM moved WHERE position = ?"
                found = self._database.execute(query, [cell[len(_MOVED) :]]).fetchone()
                earlier = self._opened(found[0])[place] if found else UNKNOWN
                row[place] = cell = UNKNOWN if earlier.startswith(_MOVED) and earlier >= cell else earlier
        return row
