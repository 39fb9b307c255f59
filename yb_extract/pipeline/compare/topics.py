"""Gives a comparison a Kafka Replicat's state, and the rows of its topics.

It only reads: it joins no consumer group, commits no offset, and leaves the transactional id alone.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from confluent_kafka import Message
from msgspec import DecodeError

from yb_extract.errors import TransientError
from yb_extract.formats import choose_format
from yb_extract.formats.messages import TableFormat
from yb_extract.mapping.keys import absent_column
from yb_extract.model.names import Name
from yb_extract.model.records import Row
from yb_extract.pipeline.compare.copy_states import catch_up_fix, note_state
from yb_extract.pipeline.compare.facts import Delivered, SourceFacts
from yb_extract.pipeline.compare.feeds import Feed, Values
from yb_extract.pipeline.compare.hashes import LineShape
from yb_extract.pipeline.compare.local import LocalCopy
from yb_extract.pipeline.compare.messages import Cells, MessageReader, TopicLayout, decode_layout, shown_cell
from yb_extract.pipeline.compare.replay import Replay, Tombstones
from yb_extract.pipeline.compare.results import Key, TableResult
from yb_extract.pipeline.compare.scratch import Scratch, StoredLines
from yb_extract.replicat.derived_tables import at_trail_end
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.table_condition import LIVE
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.kafka import position
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.config import KafkaConfig
from yb_extract.targets.kafka.reader import read_committed
from yb_extract.targets.kafka.topics import Topics
from yb_extract.trail import Position
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import Table, TableState

_BATCH_BYTES = 1 << 19
_NOT_DELIVERED = "it has not been delivered yet"


class Cluster:
    """The topics of one Replicat, and its position and its tables' states as they were last read."""

    def __init__(self, replicat: ReplicatGroup, client: KafkaClient) -> None:
        self.replicat, self._client, self.config = replicat, client, client.config
        self.topics = Topics(client)
        self.saved: position.SavedPosition | None = None
        self.stored: StoredPosition | None = None
        self.states = position.TopicStates()
        self.layouts: defaultdict[str, dict[int, TopicLayout]] = defaultdict(dict)
        """Each topic's layouts, with the one that was published last at the end."""

    def read_state(self) -> None:
        position.require_not_deleted(self.replicat, self.config, self.topics)
        self.saved = saved = self._read_saved(self._client)
        self.states, self.stored = position.TopicStates(warns=False), None
        if saved and saved.position:
            position.require_format(saved, self.config.message_format)
            self.states.restore(saved)
            self.stored = StoredPosition(saved.trail_id, Position.parse(saved.position))

    def _read_saved(self, client: KafkaClient) -> position.SavedPosition | None:
        has_topic = client.config.position_topic in self.topics
        return position.read_saved(client, self.topics) if has_topic else None

    def read_layouts(self) -> None:
        for message in self._messages(self.config.schema_topic):
            with suppress(DecodeError, UnicodeDecodeError):
                if (found := decode_layout(message.value() or b"")).op == "layout":
                    self.layouts[found.topic].pop(found.layout, None)
                    self.layouts[found.topic][found.layout] = found

    def _messages(self, topic: str) -> Iterator[Message]:
        if topic in self.topics:
            yield from read_committed(self._client, self.topics, topic)

    async def read(self, topic: str) -> AsyncIterator[list[Message]]:
        messages = self._messages(topic)
        while batch := await asyncio.to_thread(_some, messages):
            yield batch

    async def read_position(self) -> Position:
        """Return the position as it was last read. The topics have at least got that far."""
        assert self.stored, "without a position no copy opens"
        return self.stored.position

    def feeds(self, facts: SourceFacts, table: Table) -> Iterator[Feed]:
        """Yield the feed of each of a table's topics."""
        lists = facts.column_lists(table.name)
        if route := self.replicat.routes.route(table.name):
            yield Feed(table, lists, route)
        for derived in at_trail_end(self.replicat, table, self.states.derivations):
            yield Feed(table, lists, derived.route, derived)

    def awaits_cleanup(self, topic: str) -> bool:
        """Tell whether tombstones, or rows without their hidden values, are yet to follow a load."""
        assert self.saved
        exposure = (self.saved.exposures or {}).get(topic)
        return bool(exposure and exposure.is_due) or any(each.topic == topic for each in self.saved.cleared)

    def hidden_values(self, table: Name) -> tuple[str, str] | None:
        """Return the problem and its fix, if a table's topic has values that could not be withdrawn."""
        exposures = (self.saved and self.saved.exposures) or {}
        problems = (e.problem(t) for t, e in exposures.items() if e.table == table and t in self.topics)
        return next(filter(None, problems), None)

    def last_layout(self, topic: str) -> TopicLayout | None:
        return next(reversed(self.layouts[topic].values()), None)

    def delivered(self) -> dict[Name, Delivered]:
        written = self.saved.partitions if self.saved else ()
        live = {(last.schema, last.table): LIVE for last in map(self.last_layout, written) if last}
        return {name: Delivered(condition) for name, condition in (live | self.states.not_live).items()}

    async def unclaimed(self, tables: set[Name]) -> set[Name]:
        """Return those of the tables that have a topic, which no Replicat with this prefix writes to."""
        present = {topic: table for table in tables if (topic := self.topics.name_for(table)) in self.topics}
        start = f"{self.config.prefix}-position-"
        for topic in [topic for topic in self.topics if present and topic.startswith(start)]:
            settings = self.config.settings.model_copy(update={"group": topic.removeprefix(start)})
            client = KafkaClient(replace(self.config, settings=settings))
            client.is_closing = self._client.is_closing
            if saved := await asyncio.to_thread(self._read_saved, client):
                present = {name: table for name, table in present.items() if name not in saved.partitions}
        return set(present.values())


def _some(messages: Iterator[Message]) -> list[Message]:
    batch, size = [], 0
    while size < _BATCH_BYTES and (message := next(messages, None)) is not None:
        batch.append(message)
        size += 100 + len(message)
    return batch


@asynccontextmanager
async def open_cluster(replicat: ReplicatGroup) -> AsyncIterator[Cluster]:
    client = KafkaClient(KafkaConfig.load(replicat.settings))
    try:
        cluster = await asyncio.to_thread(Cluster, replicat, client)
        await asyncio.to_thread(cluster.read_state)
        await asyncio.to_thread(cluster.read_layouts)
        yield cluster
    except TransientError as error:
        if error.message.startswith("cannot read") and not replicat.is_running:
            error.fix += f"; if {replicat.name} was killed, start it, which ends its open transaction"
        raise
    finally:
        client.is_closing.set()


class TopicCopy(LocalCopy):
    """A copy's topic."""

    def __init__(self, facts: SourceFacts, result: TableResult, feed: Feed, cluster: Cluster) -> None:
        super().__init__(facts, result, feed)
        self._trims_numerics, self._cluster = facts.eligibility.dialect.trims_numerics, cluster
        result.target = self._topic = cluster.topics.name_for(feed.route.target)

    async def open(self) -> None:
        self._check()
        if self.result.not_compared:
            return
        feed, config = self.feed, self._cluster.config
        self.shape = LineShape(feed.columns, feed.key)
        form = choose_format(config.message_format, config.prefix, newest_header(config.settings.trail))
        self._form = form
        self._cells = Cells(form, feed.layout, self.shape, trims_numerics=self._trims_numerics)

    async def close(self) -> None:
        await asyncio.to_thread(self._cluster.read_state)
        self._check()

    def _check(self) -> None:
        cluster, result, feed, layout = self._cluster, self.result, self.feed, self.feed.layout
        condition, catch_up = cluster.states[feed.name], catch_up_fix(cluster.replicat)
        last, topic = cluster.last_layout(self._topic), self._topic
        if feed.route.is_history or feed.route.soft_delete:
            result.not_compared = "a topic is not compared under INSERTALLRECORDS or SOFTDELETE"
            result.fix = "remove that option, since a topic has every change anyway"
        elif feed.table.state != TableState.LIVE:
            note_state(result, feed.table.state, feed.table.reason)
        elif not (cluster.stored and cluster.saved):
            result.not_compared, result.fix = _NOT_DELIVERED, catch_up
        elif self._has_new_map(cluster.saved):
            self.note_new_map()
        elif condition.state != TableState.LIVE:
            note_state(result, condition.state, condition.reason)
        elif topic not in cluster.saved.partitions:
            result.not_compared, result.fix = _NOT_DELIVERED, f"{catch_up}, or else reload it"
        elif topic not in cluster.topics:
            note_state(result, TableState.STALE, f"topic {topic} was deleted")
        elif not last:
            note_state(result, TableState.STALE, f"topic {cluster.config.schema_topic} has lost its layouts")
        elif [(c.name, c.type) for c in last.columns] != [(c.name, c.type_name) for c in layout.columns]:
            result.not_compared, result.fix = "its topic does not have its present columns", catch_up
        elif absent := absent_column(layout, feed.route.key_columns):
            result.not_compared, result.fix = f"KEYCOLS names {absent}, which it lacks", "correct the MAP"
        elif cluster.awaits_cleanup(topic) and not cluster.replicat.is_running:
            result.not_compared, result.fix = "its topic still has messages that are to be replaced", catch_up
        elif problem := cluster.hidden_values(feed.name):
            result.not_compared, result.fix = problem

    def _has_new_map(self, saved: position.SavedPosition) -> bool:
        feed = self.feed
        if feed.derived:
            return bool(feed.derived.gap_reason) and feed.name in self._cluster.states.derivations
        return saved.maps.table_map().route(feed.name) != feed.route

    async def read(self, scratch: Scratch, lines: StoredLines) -> None:
        cluster, feed = self._cluster, self.feed
        *_, last = (layouts := cluster.layouts[self._topic]).values()
        # Higher numbers are those of a table that had the topic before.
        own = {number: layout for number, layout in layouts.items() if number <= last.layout}
        key, reader = feed.route.key_columns or feed.layout.key, MessageReader(cluster.config.message_format)
        is_bag, is_whole = not feed.provable.key, bool(cluster.saved and cluster.saved.has_whole_rows)
        replay = Replay(
            scratch,
            reader,
            own,
            self._cells,
            key,
            is_bag=is_bag,
            has_whole_rows=is_whole,
            tombstones=self._tombstones(key) if is_whole else None,
        )
        async for messages in cluster.read(self._topic):
            for message in messages:
                headers = dict(message.headers() or ())
                replay.take(message.partition() or 0, message.key(), message.value(), headers)
        await lines.add(replay.lines())

    def _tombstones(self, key: tuple[str, ...]) -> Tombstones | None:
        """Return the tombstones that a topic of whole rows must have, as of the last reading of the state."""
        cluster, feed = self._cluster, self.feed
        if not (key and cluster.stored) or feed.layout.keeps_rows or cluster.awaits_cleanup(self._topic):
            return None
        key_start = TableFormat(self._form, feed.layout, key, self._topic).key_start
        return Tombstones(cluster.stored.position, key_start)

    async def lines_for(self, rows: list[Values]) -> list[bytes]:
        cells = self._cells
        return [cells.line(list(map(cells.of_text, range(len(row)), row))) for row in rows]

    def key_of(self, row: Row) -> Key:
        cells = self._cells
        return tuple(shown_cell(cells.of_text(place, row[cells.names[place]])) for place in cells.key_places)
