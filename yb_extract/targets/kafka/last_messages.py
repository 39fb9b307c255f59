"""Finds each key's last message in a topic, in a temporary file, so that memory does not grow with it."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from confluent_kafka import Message

from yb_extract.cipher import temporary_cipher
from yb_extract.errors import Code, TransientError
from yb_extract.formats.messages import is_truncate_key

_TABLES = """
    CREATE TABLE last (key, part, offset, has_row, encrypted, PRIMARY KEY (key, part)) WITHOUT ROWID;
    CREATE TABLE truncates (part INTEGER PRIMARY KEY, offset)"""
_TRUNCATED = """
    SELECT encrypted, part FROM last AS old JOIN truncates USING (part)
    WHERE has_row AND old.offset < truncates.offset"""
_LIVING = """
    SELECT 1 FROM last AS new LEFT JOIN truncates AS cut USING (part)
    WHERE new.key = {} AND new.has_row AND new.offset > coalesce(cut.offset, -1)"""


@contextmanager
def scratch_file(topic: str) -> Iterator[sqlite3.Connection]:
    """Open a database that becomes a temporary file once it outgrows its cache."""
    try:
        with closing(sqlite3.connect("")) as scratch:
            yield scratch
    except sqlite3.OperationalError as error:
        message = f"cannot keep the keys of topic {topic} in a temporary file: {error}"
        raise TransientError(Code.DISK_FULL, message, "free some space in TMPDIR, or in /var/tmp") from error


class LastMessages:
    """The last message of each key in each partition. Only keys that begin with `key_start` count."""

    def __init__(
        self, scratch: sqlite3.Connection, messages: Iterable[Message], key_start: bytes = b""
    ) -> None:
        self._scratch, self._key_start, self._cipher = scratch, key_start, temporary_cipher()
        self.truncates: dict[int, int] = {}
        """The offset of each partition's last truncate."""
        scratch.executescript(_TABLES)
        scratch.executemany("REPLACE INTO last VALUES (?, ?, ?, ?, ?)", self._rows(messages))
        scratch.executemany("INSERT INTO truncates VALUES (?, ?)", self.truncates.items())

    def _rows(self, messages: Iterable[Message]) -> Iterator[tuple[object, ...]]:
        cipher, key_start = self._cipher, self._key_start
        for message in messages:
            key, partition, offset = message.key() or b"", message.partition() or 0, message.offset() or 0
            if is_truncate_key(key):
                self.truncates[partition] = offset
            elif key and key.startswith(key_start):
                rest = key[len(key_start) :]
                yield cipher.digest(rest), partition, offset, len(message) > 0, cipher.encrypt(rest)

    def vanished_keys(self) -> Iterator[tuple[bytes, int]]:
        """Yield each key, with its partition, whose last message is a row from before the last truncate.

        A key that has moved to a new partition is spared, because its tombstone could overtake its row there.
        """
        found = self._scratch.execute(f"{_TRUNCATED} AND NOT EXISTS ({_LIVING.format('old.key')})")
        return ((self._key_start + self._cipher.decrypt(rest), partition) for rest, partition in found)

    def has_spared_keys(self) -> bool:
        query = f"{_TRUNCATED} AND EXISTS ({_LIVING.format('old.key')}) LIMIT 1"
        return bool(self._scratch.execute(query).fetchone())

    def is_last_row(self, message: Message) -> bool:
        """Tell whether a message has a row, and is its key's last in its partition."""
        query = "SELECT 1 FROM last WHERE key = ? AND part = ? AND offset = ? AND has_row"
        place = self._digest(message.key() or b""), message.partition() or 0, message.offset() or 0
        return bool(self._scratch.execute(query, place).fetchone())

    def is_truncated(self, message: Message) -> bool:
        return (message.offset() or 0) < self.truncates.get(message.partition() or 0, 0)

    def lives_on(self, key: bytes) -> bool:
        """Tell whether any partition has a row for the key since its last truncate."""
        return bool(self._scratch.execute(_LIVING.format("?"), [self._digest(key)]).fetchone())

    def _digest(self, key: bytes) -> bytes:
        return self._cipher.digest(key[len(self._key_start) :])
