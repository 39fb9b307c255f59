"""Finds each mapped table's topic, and keeps the topic's settings safe for the table's messages."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.config.settings.replicat import ReplicatSettings
from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, YbxError
from yb_extract.formats import topic_name
from yb_extract.formats.messages import Format, TableFormat
from yb_extract.mapping.keys import key_caveats, may_be_shared, require_usable_key
from yb_extract.model.derived import source_of
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import RowBatch
from yb_extract.postgres import sql
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.kafka.earlier_messages import keying, outdates_rows, rescales_key
from yb_extract.targets.kafka.position import SavedPosition, TopicStates
from yb_extract.targets.kafka.producer import BY_KEY, TransactionalProducer
from yb_extract.targets.kafka.topics import COMPACTED, KEPT_WHOLE, TopicFacts, Topics, TopicSpec
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.state import Table, TableState

log = logging.getLogger(__name__)
_AND_RELOAD = ", reload it, and turn compaction on again"
_CHANGE, _FULL = "c", "f"


@dataclass(slots=True)
class TopicRoute:
    """Where one table's messages go, and how they are written."""

    topic: str
    key_columns: tuple[str, ...]
    counts: defaultdict[str, int]
    """The table's rows by operation, and its bytes, in the open transaction."""
    format: TableFormat | None = None
    """The format for the current layout. It is made when that layout's first message is sent."""
    partition: int = BY_KEY
    takes_partial_rows: bool = False


def topic_spec(layout: Layout, key_columns: tuple[str, ...], settings: ReplicatSettings) -> TopicSpec:
    """Choose a new topic's settings.

    The topic is compacted if each key's last message is enough to rebuild its row, or if the settings ask to
    keep compaction.
    """
    if not (key_columns or layout.key):
        return TopicSpec(KEPT_WHOLE, partitions=1)
    is_partial = settings.partial_rows and layout.replica_identity == _CHANGE
    is_safe = not is_partial and not may_be_shared(layout, key_columns)
    return TopicSpec(COMPACTED if is_safe or settings.keep_compaction else KEPT_WHOLE)


class TopicOwners:
    """Gives each topic to one table at a time, since a load of one table would remove another's rows.

    Another table takes over once the owner is dropped, moved or no longer captured.
    """

    def __init__(self, replicat: ReplicatGroup, prefix: str) -> None:
        self._replicat, self._prefix = replicat, prefix
        self._by_target: dict[Name, Name] = {}
        self._states: dict[Name, str] | None = None
        """Each table's state at the record being delivered. It is read only once two tables want a topic."""

    def admit_live(self, tables: list[Table]) -> None:
        """Make each live table the owner of its topic, even if it is idle. Raise if two share a topic."""
        for table in tables:
            copies = self._replicat.routes.copies(table.name) if table.state == TableState.LIVE else {}
            for name, route in copies.items():
                if self._by_target.setdefault(route.target, name) != name:
                    raise self._conflict(route.target, name)

    def follow(self, event: TableEvent) -> None:
        if self._states is not None and event.op != "truncate":
            self._states[source_of(event.layout.qualified_name)] = event.state

    def claim(self, target: Name, record: RowBatch | TableEvent) -> Name:
        """Return the topic's owner, which is the record's table unless that one must wait.

        A new table can appear in the trail before the drop of the one that it replaces. It may wait for the
        topic while it has no valid rows to send, because its load will send all of its rows later.
        """
        name = record.layout.qualified_name
        if (owner := self._by_target.setdefault(target, name)) == name:
            return name
        states = self._states_at(record.position)
        if states.get(source_of(owner), TableState.NOT_CAPTURED) == TableState.NOT_CAPTURED:
            self._by_target[target] = name
            return name
        if record.op != "layout" and states.get(source_of(name)) in (TableState.LIVE, TableState.LOADING):
            raise self._conflict(target, name)
        return owner

    def _states_at(self, position: Position) -> dict[Name, str]:
        if self._states is None:
            self._states = {name: event.state for name, event in self._replicat.last_events(position).items()}
        return self._states

    def _conflict(self, target: Name, name: Name) -> YbxError:
        both = f"{display_name(*self._by_target[target])} and {display_name(*name)}"
        message = f"{both} are both mapped to topic {topic_name(self._prefix, target)}"
        return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, "give each table a TARGET of its own")


@dataclass
class Router:
    """Keeps the route of each table that a session has met."""

    replicat: ReplicatGroup
    owners: TopicOwners
    topics: Topics
    producer: TransactionalProducer
    form: Format
    states: TopicStates

    def __post_init__(self) -> None:
        self.by_name: dict[Name, TopicRoute | None] = {}
        """Each table's route, or None if it is not mapped."""
        self.counts: defaultdict[Name, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        """Each table's `TopicRoute.counts`."""
        self.partitions: dict[str, int] = {}
        """The number of partitions over which each topic's keys are spread."""
        self.topic_ids: dict[str, str] = {}
        """The ID that each of those topics had when it got its first message."""
        self.former_columns: dict[str, list[str]] = {}
        self.keyings: dict[str, int | None] = {}
        """The `keying` of each topic's rows since its last truncate message, or None if it is the table's."""
        self.warnings: dict[str, YbxError] = {}

    def resume(self, saved: SavedPosition, schema_topic: str) -> bool:
        """Take the saved topics. Mark the tables of deleted ones stale, and return whether there were any."""
        written = [*saved.partitions, schema_topic]
        if not saved.topic_ids:  # release 0.1.0 stored neither
            written += (
                topic for _, topics in self._topics_of(self.replicat.trail_tables()) for topic in topics
            )
        found, known = self.topics.describe({t for t in written if t in self.topics}), set(saved.topic_ids)
        self.topic_ids = {topic: facts.id for topic, facts in found.items() if facts.id in known or not known}
        kept = self.topic_ids.keys() - {schema_topic}
        self.partitions = {topic: saved.partitions.get(topic, found[topic].partitions) for topic in kept}
        self.keyings = dict.fromkeys(kept) | saved.keyings
        lost = {*saved.partitions, schema_topic} - self.topic_ids.keys()
        for name, topics in self._topics_of(self.replicat.trail_tables() if lost else []):
            for topic in sorted(lost.intersection((*topics, schema_topic))):
                self.states.mark_stale(name, f"topic {topic} was deleted, with what it had of the table")
        return bool(lost)

    def begin(self, tables: list[Table]) -> None:
        """Mark the tables stale whose topics have messages, although no position says of what."""
        for name, topics in self._topics_of(tables):
            for topic in filter(self._has_offsets, filter(self.topics.__contains__, topics)):
                self.states.mark_stale(name, f"topic {topic} has messages from before this Replicat began")

    def _topics_of(self, tables: list[Table]) -> Iterator[tuple[Name, set[str]]]:
        """Yield each captured table's copies, with the names that their topics may have had."""
        for table in tables:
            for name, route in self.replicat.routes.copies(table.name, table.partition_of).items():
                if table.state != TableState.NOT_CAPTURED:
                    yield name, set(self.topics.spellings(route.target))

    def require_same_topics(self, names: Collection[str]) -> dict[str, TopicFacts]:
        """Describe some of our topics. If one has been deleted, start a new session, which finds that too."""
        found = self.topics.describe(names)
        for topic in names:
            if topic not in found or found[topic].id != self.topic_ids[topic]:
                raise Restart(f"topic {topic} was deleted")
        return found

    def find(self, record: RowBatch | TableEvent, *, is_announced: bool = False) -> TopicRoute | None:
        """Return the table's route, and create its topic if need be.

        Returns None if the table is not mapped, or if another table still owns its topic. `is_announced` says
        that the table has no earlier rows that a newly created topic would lack.
        """
        layout, name = record.layout, record.layout.qualified_name
        if name in self.by_name:
            return self.by_name[name]
        if not (route := self.replicat.routes.route(name)):
            return self.by_name.setdefault(name, None)
        topic = self.topics.name_for(route.target)
        if (owner := self.owners.claim(route.target, record)) != name:
            why = f"topic {topic} holds the rows of {display_name(*owner)}, not of {layout.name}"
            self.states.mark_stale(name, why)
            return None
        if topic not in self.topics:
            self.topics.create(topic, topic_spec(layout, route.key_columns, self.replicat.settings))
            self.partitions.pop(topic, None)
            self.former_columns.pop(topic, None)
            if not is_announced:
                message = f"topic {topic} is new, and lacks the earlier rows of {layout.name}"
                self.states.mark_stale(name, message)
        if topic not in self.partitions:
            self.topic_ids[topic], self.partitions[topic] = self.topics.facts(topic)
        self.producer.prepare(topic)
        return self.by_name.setdefault(name, TopicRoute(topic, route.key_columns, self.counts[name]))

    def release(self, gap: TableEvent) -> None:
        """Forget a table that is no longer captured, so that another may have its topic."""
        if destination := self.by_name.pop(gap.layout.qualified_name, None):
            if not gap.layout.keeps_rows or (gap.cause and gap.cause.frees_name):
                self.keyings.pop(destination.topic, None)
            self.partitions.pop(destination.topic, None)
            self.topic_ids.pop(destination.topic, None)

    def has_messages(self, destination: TopicRoute) -> bool:
        return bool(destination.counts) or self._has_offsets(destination.topic)

    def _has_offsets(self, topic: str) -> bool:
        return any(self.topics.extents(topic, self.topics.partition_count(topic)))

    def follow_columns(self, destination: TopicRoute, layout: Layout) -> None:
        """Mark the table stale if its earlier messages lack a column's values, so that a load sends them."""
        former = self.former_columns.pop(destination.topic, [])
        if (column := outdates_rows(layout, former)) and self.has_messages(destination):
            why = f"the earlier messages of {layout.name} lack the values of column {display_name(column)}"
            self.states.mark_stale(layout.qualified_name, why)
        if former:
            self.former_columns[destination.topic] = former

    def note_keying(self, destination: TopicRoute, event: TableEvent) -> None:
        """Note how a topic's rows are keyed, at its table's first event. An earlier table's may be there."""
        layout, topic = event.layout, destination.topic
        if event.op == "layout" and rescales_key(layout, destination.key_columns):
            self.keyings[topic] = 0
        elif self.keyings.get(topic) is None:
            is_foreign = topic not in self.keyings and layout.keeps_rows and self.has_messages(destination)
            now = keying(layout, destination.key_columns, self.partitions[topic])
            self.keyings[topic] = 0 if is_foreign else now

    def has_same_keys(self, destination: TopicRoute, layout: Layout) -> bool:
        """Tell whether a loaded row would replace each earlier message of that row."""
        now = keying(layout, destination.key_columns, self.topics.partition_count(destination.topic))
        return destination.partition == BY_KEY and self.keyings[destination.topic] == now

    def clear(self, destination: TopicRoute, event: TableEvent) -> None:
        """Send a truncate to every partition, and store how many partitions there are now.

        No key has a row after a truncate, so keys may safely move to other partitions.
        """
        message = self.format_for(destination, event.layout).cleared(event)
        self.partitions[destination.topic] = count = self.topics.partition_count(destination.topic)
        self.keyings[destination.topic] = keying(event.layout, destination.key_columns, count)
        self.producer.prepare(destination.topic)
        for partition in range(count):
            self.producer.send(destination.topic, message, partition)

    def repartitioned(self) -> list[tuple[TopicRoute, Layout]]:
        """Mark stale, and return, the open transaction's tables whose topics have gained partitions.

        The producer silently moves keys to the new partitions whenever it learns of them.
        """
        written = [
            (destination, destination.format.layout)
            for destination in self.by_name.values()
            if destination and destination.counts and destination.format and destination.partition == BY_KEY
        ]
        found = self.require_same_topics({destination.topic for destination, _ in written})
        counts = {topic: facts.partitions for topic, facts in found.items()}
        grown = [pair for pair in written if counts[pair[0].topic] > self.partitions[pair[0].topic]]
        for destination, layout in grown:
            now, before = counts[destination.topic], self.partitions[destination.topic]
            why = f"topic {destination.topic} has {now} partitions, and had {before}, so its keys have moved"
            self.states.mark_stale(layout.qualified_name, why)
            self.partitions[destination.topic] = now
        return grown

    def format_for(self, destination: TopicRoute, layout: Layout) -> TableFormat:
        """Return the table's format for this layout. End compaction if the key is missing or not unique."""
        if destination.format is None or destination.format.layout is not layout:
            as_sent = (
                layout if self.replicat.settings.partial_rows else replace(layout, replica_identity=_FULL)
            )
            require_usable_key(as_sent, destination.key_columns, sql.name(*layout.qualified_name))
            key = destination.key_columns or layout.key  # messages may share a key, so these need no index
            destination.format = TableFormat(self.form, layout, key, destination.topic)
            destination.partition = BY_KEY if key else 0  # without a key, only one partition keeps the order
            for caveat in key_caveats(layout, destination.key_columns):
                self.warnings[caveat.message] = caveat
                log.warning("%s", caveat)
                if not self.replicat.settings.keep_compaction:
                    why = f"rows of {layout.name} may share their KEYCOLS"
                    self._end_compaction(destination, why, f"give those columns a unique index{_AND_RELOAD}")
            if not key:
                self._end_compaction(
                    destination, f"{layout.name} has no key", f"give the table a key{_AND_RELOAD}"
                )
        return destination.format

    def admit_partial_rows(self, destination: TopicRoute, layout: Layout) -> None:
        """Prepare the topic for partial rows by turning compaction off, unless the settings keep it.

        Compaction would keep a partial row and drop the message that has its other values.
        """
        if not self.replicat.settings.keep_compaction:
            why = f"an update of {layout.name} lacks values that only earlier messages have"
            self._end_compaction(destination, why, "for a compacted topic, remove PARTIALROWS")
        destination.takes_partial_rows = True

    def _end_compaction(self, destination: TopicRoute, why: str, fix: str) -> None:
        if self.topics.end_compaction(destination.topic):
            message = f"topic {destination.topic} is no longer compacted, since {why}"
            self.warnings[destination.topic] = YbxError(Code.TARGET_CAVEAT, message, fix)
            log.warning("%s", self.warnings[destination.topic])
