"""Sends tombstones for the keys that a truncate or a load has removed from a topic's table.

Most consumers ignore a truncate message, and so does compaction. The keys are read back from the topic, since
only it knows what consumers were given, also after a gap, a lost row store or an upgrade. That is done after
the truncate or the load is committed, so a row that is still there never goes missing from a consumer's copy.
The work that is due is stored with the position, and may be repeated.
"""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import confluent_kafka

from yb_extract.cipher import temporary_cipher
from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.formats.messages import Message, is_truncate_key
from yb_extract.model.names import Name
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.position import ClearedTopic, TopicStates
from yb_extract.targets.kafka.producer import TransactionalProducer
from yb_extract.targets.kafka.reader import read_offsets
from yb_extract.targets.kafka.topics import Topics
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)
_TOMBSTONES_PER_COMMIT = 20_000
_TABLES = """
    CREATE TABLE last (key, part, offset, has_row, encrypted, PRIMARY KEY (key, part)) WITHOUT ROWID;
    CREATE TABLE truncates (part INTEGER PRIMARY KEY, offset)"""
# A key that has moved to a new partition is spared, because its tombstone could overtake its row there.
_VANISHED = """
    SELECT encrypted, part FROM last AS old JOIN truncates USING (part)
    WHERE has_row AND old.offset < truncates.offset AND NOT EXISTS (
        SELECT 1 FROM last AS new LEFT JOIN truncates AS cut USING (part)
        WHERE new.key = old.key AND new.has_row AND new.offset > coalesce(cut.offset, -1))"""


def vanished_keys(
    scratch: sqlite3.Connection, messages: Iterable[confluent_kafka.Message], key_start: bytes
) -> tuple[Iterator[tuple[bytes, int]], dict[int, int]]:
    """Find each key, with its partition, whose last message is a row from before the last truncate.

    Only keys that begin with `key_start` count. Also returns the offset of each partition's last truncate.
    """
    truncates: dict[int, int] = {}
    cipher = temporary_cipher()

    def rows() -> Iterator[tuple[object, ...]]:
        for message in messages:
            key, partition, offset = message.key() or b"", message.partition() or 0, message.offset() or 0
            if is_truncate_key(key):
                truncates[partition] = offset
            elif key.startswith(key_start):
                rest = key[len(key_start) :]
                yield cipher.digest(rest), partition, offset, len(message) > 0, cipher.encrypt(rest)

    scratch.executescript(_TABLES)
    scratch.executemany("REPLACE INTO last VALUES (?, ?, ?, ?, ?)", rows())
    scratch.executemany("INSERT INTO truncates VALUES (?, ?)", truncates.items())
    found = scratch.execute(_VANISHED)
    return ((key_start + cipher.decrypt(rest), partition) for rest, partition in found), truncates


@dataclass
class Cleanup:
    """The topics that were cleared and still hold earlier rows, and those that are to be compacted again."""

    client: KafkaClient
    topics: Topics
    producer: TransactionalProducer
    states: TopicStates
    cleared: dict[Name, ClearedTopic] = field(default_factory=dict)
    to_compact: set[str] = field(default_factory=set)
    warnings: list[YbxError] = field(default_factory=list)
    _clean_up_to: dict[str, dict[int, int]] = field(default_factory=dict)
    """By topic ID, the offset in each partition before which no row is left. The next search starts there."""

    def run(self) -> bool:
        """Between transactions, clean each topic whose load is over. Return whether there was one."""
        due = [
            name
            for name in self.cleared
            if self.states[name].state == TableState.LIVE or self.states[name].gets_changes
        ]
        for name in due:
            topic = self.cleared[name].topic
            if topic in self.topics:
                self._send_tombstones(self.cleared[name])
                self._compact_again(topic)
            del self.cleared[name]
        return bool(due)

    def _send_tombstones(self, cleared: ClearedTopic) -> None:
        topic, count = cleared.topic, 0
        facts = self.topics.facts(topic)
        starts, extents = self._clean_up_to.get(facts.id, {}), self.topics.extents(topic, facts.partitions)
        unread = [range(max(e.start, starts.get(number, 0)), e.stop) for number, e in enumerate(extents)]
        messages = read_offsets(self.client, topic, unread, f"find the removed rows in topic {topic}")
        try:
            with closing(sqlite3.connect("")) as scratch:  # a temporary file, once it outgrows its cache
                keys, truncates = vanished_keys(scratch, messages, cleared.key_start.encode())
                self.producer.prepare(topic)
                while some := list(islice(keys, _TOMBSTONES_PER_COMMIT)):
                    with self.producer.in_transaction():
                        for key, partition in some:
                            self.producer.send(topic, Message(key, None), partition)
                    self.producer.commit()
                    count += len(some)
        except sqlite3.OperationalError as error:
            message = f"cannot keep the keys of topic {topic} in a temporary file: {error}"
            raise TransientError(
                Code.DISK_FULL, message, "free some space in TMPDIR, or in /var/tmp"
            ) from error
        self._clean_up_to[facts.id] = truncates
        if count:
            log.info("sent %d tombstones to topic %s, for rows that its table no longer has", count, topic)

    def _compact_again(self, topic: str) -> None:
        """Give a topic its compaction back. A refusal loses nothing, so it is only a warning."""
        try:
            if topic in self.to_compact and self.topics.is_kept_whole(topic):
                self.topics.resume_compaction(topic)
                log.info("topic %s is compacted again, since it now has whole rows", topic)
        except TransientError:
            raise
        except YbxError as refusal:
            fix = "have an administrator set its cleanup.policy to compact"
            self.warnings.append(YbxError(Code.TARGET_CAVEAT, refusal.message, fix))
            log.warning("%s", self.warnings[-1])
        self.to_compact.discard(topic)
