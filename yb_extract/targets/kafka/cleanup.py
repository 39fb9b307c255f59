"""Sends tombstones for the keys that a truncate or a load has removed from a topic's table.

Most consumers ignore a truncate message, and so does compaction. The keys are read back from the topic, since
only it knows what consumers were given, also after a gap, a lost row store or an upgrade. That is done after
the truncate or the load is committed, so a row that is still there never goes missing from a consumer's copy.
The work that is due is stored with the position, and may be repeated.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.formats.messages import Message
from yb_extract.model.names import Name
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.last_messages import LastMessages, scratch_file
from yb_extract.targets.kafka.position import ClearedTopic, TopicStates
from yb_extract.targets.kafka.producer import TransactionalProducer
from yb_extract.targets.kafka.reader import read_offsets
from yb_extract.targets.kafka.topics import Topics
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)
_MESSAGES_PER_COMMIT = 20_000
_BYTES_PER_COMMIT = 8 << 20


def send_in_batches(
    producer: TransactionalProducer, topic: str, messages: Iterable[tuple[Message, int]]
) -> int:
    """Send messages to their partitions, in transactions of their own. Return how many there were."""
    producer.prepare(topic)
    count, left = 0, iter(messages)
    while some := _next_batch(left):
        with producer.in_transaction():
            for message, partition in some:
                producer.send(topic, message, partition)
        producer.commit()
        count += len(some)
    return count


def _next_batch(messages: Iterator[tuple[Message, int]]) -> list[tuple[Message, int]]:
    """Gather a transaction's messages before it begins, since finding them may take longer than it may."""
    batch, size = [], 0
    for message, partition in islice(messages, _MESSAGES_PER_COMMIT):
        batch.append((message, partition))
        if (size := size + len(message.value or b"")) > _BYTES_PER_COMMIT:
            break
    return batch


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
        topic = cleared.topic
        facts = self.topics.facts(topic)
        starts, extents = self._clean_up_to.get(facts.id, {}), self.topics.extents(topic, facts.partitions)
        unread = [range(max(e.start, starts.get(number, 0)), e.stop) for number, e in enumerate(extents)]
        messages = read_offsets(self.client, topic, unread, f"find the removed rows in topic {topic}")
        with scratch_file(topic) as scratch:
            last = LastMessages(scratch, messages, cleared.key_start.encode())
            tombstones = ((Message(key, None), partition) for key, partition in last.vanished_keys())
            count = send_in_batches(self.producer, topic, tombstones)
            if not last.has_spared_keys():  # these need a tombstone when their rows have gone
                self._clean_up_to[facts.id] = last.truncates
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
