"""Finds the rows whose hidden values a message has replaced since they were hidden.

Under PARTIALROWS an update may lack a column, so a row's last message does not tell whether a consumer has
the old value or its mask. The keys are kept in a temporary file, so that memory does not grow with them.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from confluent_kafka import Message

from yb_extract.cipher import temporary_cipher
from yb_extract.targets.kafka.blanking import ReadMessage
from yb_extract.targets.kafka.exposure import Hiding

_TABLES = """
    CREATE TABLE renewed (key PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE moves (new, old, PRIMARY KEY (new, old)) WITHOUT ROWID"""
_IS_RENEWED = """
    WITH RECURSIVE origins (key) AS (SELECT ? UNION SELECT old FROM moves JOIN origins ON new = key)
    SELECT 1 FROM origins JOIN renewed USING (key)"""


class RenewedRows:
    """The keys whose rows have inherited no hidden value, also through a change of key."""

    def __init__(self, scratch: sqlite3.Connection, hidings: Sequence[Hiding]) -> None:
        self._scratch, self._hidings, self._digest = scratch, hidings, temporary_cipher().digest
        scratch.executescript(_TABLES)

    def noting(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Pass the messages on, and note those that came after the last hiding."""
        end = self._hidings[-1].end
        for message in messages:
            is_earlier = end.is_after(message.partition() or 0, message.offset() or 0)
            if not is_earlier and (read := ReadMessage.of(message)) and read.has_row():
                self._note(read)
            yield message

    def _note(self, message: ReadMessage) -> None:
        key = self._digest(message.key)
        if not message.inherited(self._hidings):
            self._scratch.execute("REPLACE INTO renewed VALUES (?)", [key])
        elif message.old_key:
            self._scratch.execute("REPLACE INTO moves VALUES (?, ?)", [key, self._digest(message.old_key)])

    def __contains__(self, key: bytes) -> bool:
        return bool(self._scratch.execute(_IS_RENEWED, [self._digest(key)]).fetchone())
