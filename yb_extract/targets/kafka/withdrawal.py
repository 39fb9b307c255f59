"""Takes the values that a new mask or exclusion hides out of each key's last message.

The load replaces the messages of the rows that the source still has. After it, each row that was kept is sent
again without those values, and a key that a truncate message has removed gets a tombstone. The work that is
due is stored with the position, and may be repeated.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import confluent_kafka

from yb_extract.formats.messages import Message
from yb_extract.model.derived import UNDERIVED
from yb_extract.targets.kafka.blanking import ReadMessage
from yb_extract.targets.kafka.cleanup import send_in_batches
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.exposure import TopicEnd, TopicExposure, limits_of
from yb_extract.targets.kafka.last_messages import LastMessages, scratch_file
from yb_extract.targets.kafka.position import SavedPosition
from yb_extract.targets.kafka.reader import read_offsets
from yb_extract.targets.kafka.renewed_rows import RenewedRows
from yb_extract.targets.kafka.router import Router, TopicRoute
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


@dataclass
class Withdrawal:
    """Follows what each topic's messages show, and withdraws what they may no longer."""

    client: KafkaClient
    router: Router
    exposures: dict[str, TopicExposure] = field(default_factory=dict)
    """By topic. A plain copy that never had masks, exclusions, renamed columns or kept rows has none."""

    def resume(self, saved: SavedPosition, position: Position) -> None:
        """Take what was saved of the topics that are still there. Call it after `Router.resume`."""
        router = self.router
        lost = saved.partitions.keys() - router.partitions.keys()
        known = self._from_trail(position) if saved.exposures is None else saved.exposures
        self.exposures = {t: each for t, each in known.items() if t in router.topics and t not in lost}

    def _from_trail(self, position: Position) -> dict[str, TopicExposure]:
        """Return the masks in force, for a position that an earlier release has stored without them."""
        replicat, found = self.router.replicat, {}
        for source, event in replicat.last_events(position).items():
            copies = replicat.routes.copies(source, event.partition_of)
            for name, route in copies.items() if event.state != TableState.NOT_CAPTURED else ():
                derivation = self.router.states.derivations.get(name, UNDERIVED)
                inputs = {column: set(sources) for column, sources in derivation.inputs}
                exposure = TopicExposure(name, event.layout.number, limits=limits_of(event), inputs=inputs)
                if not exposure.is_plain:
                    found[self.router.topics.name_for(route.target)] = exposure
        return found

    def follow(self, destination: TopicRoute, event: TableEvent) -> None:
        """Take a table event, before any message is sent for it."""
        router, layout, topic = self.router, event.layout, destination.topic
        has_messages = cache(partial(router.has_messages, destination))
        exposure = self.exposures.get(topic) or TopicExposure(
            layout.qualified_name,
            has_copies=not layout.derivation or has_messages(),
            names=set() if layout.keeps_rows and not has_messages() else None,
        )
        hidden = exposure.follow(event, partial(self._end_of, topic))
        derivation = layout.derivation or UNDERIVED
        key = destination.key_columns or layout.key
        if any(not hidden.isdisjoint(derivation.inputs_of(column)) for column in key) and has_messages():
            router.keyings[topic] = 0  # the load gives the rows other keys, and so must clear the topic
        if exposure.hidings and event.op in ("truncate", "load_begin"):
            exposure.key_start = router.format_for(destination, layout).key_start.decode()
        is_gone = event.cause and event.cause.frees_name and not (layout.keeps_rows or exposure.hidings)
        is_needed = topic in self.exposures or layout.keeps_rows or not exposure.is_plain
        if is_gone or not is_needed:
            self.exposures.pop(topic, None)
        else:
            self.exposures[topic] = exposure

    def note_names(self, destination: TopicRoute, layout: Layout) -> None:
        """Take the layout of the next rows, whose event may have come while the table was not mapped."""
        if exposure := self.exposures.get(destination.topic):
            exposure.note_names(layout)

    def _end_of(self, topic: str) -> TopicEnd:
        """Return the offsets that follow all messages so far, including those of the open transaction."""
        self.router.producer.flush()
        facts = self.router.topics.facts(topic)
        extents = self.router.topics.extents(topic, facts.partitions)
        return TopicEnd(facts.id, tuple(extent.stop for extent in extents))

    def run(self) -> bool:
        """Between transactions, see to each topic whose load is over. Return whether there was one."""
        states = self.router.states
        due = {
            t: e for t, e in self.exposures.items() if e.is_due and states[e.table].state == TableState.LIVE
        }
        for topic, exposure in due.items():
            exposure.keys_left = self._withdraw(topic, exposure) if topic in self.router.topics else 0
            exposure.key_start = ""
            if problem := exposure.problem(topic):
                log.warning("%s; %s", *problem)
            else:
                exposure.hidings = []
        return bool(due)

    def _withdraw(self, topic: str, exposure: TopicExposure) -> int:
        """Replace the last messages that have hidden values. Return how many could not be."""
        topics, key_start, keys_left = self.router.topics, exposure.key_start.encode(), 0
        facts = topics.facts(topic)
        if not (hidings := [each for each in exposure.hidings if each.end.topic_id == facts.id]):
            return 0  # the topic was deleted since, and its offsets have begun again
        extents = topics.extents(topic, facts.partitions)
        read = partial(read_offsets, self.client, topic, extents, f"find the hidden values in topic {topic}")

        def replacements(messages: Iterable[confluent_kafka.Message]) -> Iterator[tuple[Message, int]]:
            nonlocal keys_left
            for message in filter(last.is_last_row, messages):
                if not (row := ReadMessage.of(message)):
                    continue
                key, partition, hidden = row.key, message.partition() or 0, row.hidden(hidings)
                if (inherited := row.inherited(hidings)) and (
                    row.is_before(hidings[-1]) or key not in renewed
                ):
                    hidden |= inherited
                is_kept = not last.is_truncated(message)
                if not (hidden := row.outside_key(hidden) if is_kept else hidden):
                    continue
                if is_kept:
                    yield Message(key, row.blanked(hidden, hidings[-1])), partition
                elif key.startswith(key_start) and not last.lives_on(key):
                    yield Message(key, None), partition
                else:
                    keys_left += 1

        with scratch_file(topic) as scratch:
            renewed = RenewedRows(scratch, hidings)
            last = LastMessages(scratch, renewed.noting(read()))
            count = send_in_batches(self.router.producer, topic, replacements(read()))
        log.info("withdrew the values that are now hidden from %d keys of topic %s", count, topic)
        return keys_left
