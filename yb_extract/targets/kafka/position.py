"""Stores the position and the tables' states, as the last message of a compacted topic of its own.

A consumer group's offset would be simpler to keep, but it expires after a week of silence.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Self

import msgspec
from msgspec import Struct, field

from yb_extract.config.settings.replicat import ReplicatSettings
from yb_extract.errors import Code, YbxError
from yb_extract.mapping.map_rules import MapRule, TableMap
from yb_extract.model.derived import Derivation, ended_name, has_ended
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name, TablePattern
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.table_condition import LIVE, TableCondition, stale
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.config import KafkaConfig
from yb_extract.targets.kafka.exposure import TopicExposure
from yb_extract.targets.kafka.reader import read_offsets
from yb_extract.targets.kafka.topics import COMPACTED, Topics, TopicSpec
from yb_extract.trail import GapCause, TableEvent
from yb_extract.trail.reader_checkpoints import read_reader_checkpoint
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

# Small segments save disk, since only closed ones are compacted; 50 MiB is the least that Confluent Cloud
# allows. The position is read from the topic's end, so their size has no bearing on that.
TOPIC = TopicSpec(
    COMPACTED,
    partitions=1,
    preferred={"unclean.leader.election.enable": "false", "segment.bytes": str(50 << 20)},
)
KEY = b'"position"'
_FIRST_LOOK_BACK = 16
_MOST_DEPARTED = 100
"""How many dropped or renamed tables are remembered.

Every commit stores them all, and some applications drop tables all day.
"""
_START_OVER = "`yb-extract unregister NAME` forgets the position, so that the whole trail is sent again"


class SavedMaps(Struct, frozen=True):
    """The MAP and MAPEXCLUDE statements under which the topics were written."""

    rules: list[tuple[str, str, tuple[str, ...]]] = field(name="rules")
    excluded: list[str] = field(name="excluded")
    transforming: list[int] = field(name="transforming", default_factory=list)
    """The indexes of the rules that give no plain copy. Each derived table stores its own fingerprint."""

    @classmethod
    def of(cls, settings: ReplicatSettings) -> Self:
        rules = [(str(rule.source), str(rule.target), rule.key_columns) for rule in settings.maps]
        transforming = [index for index, rule in enumerate(settings.maps) if rule.transforms]
        return cls(rules, [str(pattern) for pattern in settings.excluded_maps], transforming)

    def table_map(self) -> TableMap:
        """Return a map with the same plain routes."""
        parse = TablePattern.from_argument
        rules = [MapRule(parse(source), parse(target), key) for source, target, key in self.rules]
        for index in self.transforming:
            rules[index] = dataclasses.replace(rules[index], ignored=frozenset({"truncate"}))
        return TableMap(rules, map(parse, self.excluded))


class ClearedTopic(Struct, frozen=True):
    """A topic that has had a truncate message, and may lack tombstones for the rows before that."""

    table: Name = field(name="table")
    topic: str = field(name="topic")
    key_start: str = field(name="key_start")
    """How its keys begin. Where keys have a schema, this includes their columns and types."""


class SavedPosition(Struct, frozen=True):
    """The message that each transaction writes to the position topic."""

    trail_id: str = field(name="trail_id")
    position: str | None = field(name="position")
    """The last committed record's position, or None until there is one."""
    format: str = field(name="format")
    run: str = field(name="run")
    """The process that started last, which alone may deliver."""
    maps: SavedMaps = field(name="maps")
    not_live: list[tuple[str, str, str, str]] = field(name="not_live", default_factory=list)
    """The schema, table, state and reason of each table that is not live, except those in `to_reload`."""
    to_reload: list[tuple[str, str, str]] = field(name="to_reload", default_factory=list)
    """The schema, table and reason of each stale table that has no gap in the trail."""
    partitions: dict[str, int] = field(name="partitions", default_factory=dict)
    """The number of partitions over which each topic's keys are spread."""
    topic_ids: list[str] = field(name="topic_ids", default_factory=list)
    """The IDs of those topics, and of the schema topic."""
    causes: list[tuple[str, str, GapCause | None]] = field(name="causes", default_factory=list)
    """The schema, table and cause of each table in `not_live`."""
    derivations: list[tuple[Name, Derivation]] = field(name="derivations", default_factory=list)
    has_whole_rows: bool = field(name="has_whole_rows", default=False)
    cleared: list[ClearedTopic] = field(name="cleared", default_factory=list)
    to_compact: list[str] = field(name="to_compact", default_factory=list)
    """The topics that lost their compaction to partial rows, and get it back after their next load."""
    former_columns: dict[str, list[str]] = field(name="former_columns", default_factory=dict)
    """The columns that each topic's messages once had, and that its table has dropped or renamed."""
    unique_keycols: dict[str, bool] = field(name="unique_keycols", default_factory=dict)
    """Whether the KEYCOLS are unique, for each topic that has been compacted under them.

    The broker cannot tell, since compaction ends before the position is committed.
    """
    keyings: dict[str, int | None] = field(name="keyings", default_factory=dict)
    """See `Router.keyings`."""
    exposures: dict[str, TopicExposure] | None = field(name="exposures", default=None)
    """See `Withdrawal.exposures`. Earlier releases did not store them."""


_decode_position: Callable[[bytes], SavedPosition | None] = msgspec.json.Decoder(SavedPosition | None).decode


class TopicStates:
    """Tracks the condition of each table that is not live. A stale table's topic still gets its changes."""

    def __init__(self, *, warns: bool = True) -> None:
        self.not_live: dict[Name, TableCondition] = {}
        self.derivations: dict[Name, Derivation] = {}
        self._warns = warns

    def __getitem__(self, name: Name) -> TableCondition:
        return self.not_live.get(name, LIVE)

    def _set(self, name: Name, condition: TableCondition) -> None:
        if self._warns and condition.gets_changes and not self[name].gets_changes:
            log.warning("%s", out_of_step(name, condition))
        self.not_live.pop(name, None)
        if condition.state != TableState.LIVE:
            self.not_live[name] = condition
        if len(self.not_live) > _MOST_DEPARTED and condition.state == TableState.NOT_CAPTURED:
            # Forgetting these is safe: a table that comes back gets a gap from the Extract.
            gone = [old for old, was in self.not_live.items() if was.cause and was.cause.frees_name]
            for old in gone[:-_MOST_DEPARTED]:
                del self.not_live[old]

    def follow(self, event: TableEvent) -> None:
        name = event.layout.qualified_name
        self._set(name, self[name].after(event))
        if event.layout.derivation:
            self.derivations[name] = event.layout.derivation
        if event.cause and event.cause.frees_name:
            self._end_derivation(name)

    def _end_derivation(self, name: Name) -> None:
        """Keep what a MAP knew of a table's columns, for the table's next name or its fellow partitions."""
        if not (derivation := self.derivations.pop(name, None)):
            return
        self.derivations.pop(ended_name(name), None)
        self.derivations[ended_name(name)] = derivation
        ended = {key: each for key, each in self.derivations.items() if has_ended(key)}
        latest = {
            (e.root_id or e.relation_id or key, e.fingerprint): key for key, e in ended.items()
        }.values()
        plain = [key for key in latest if not (ended[key].renamed or ended[key].last_renamed)]
        for key in (ended.keys() - latest).union(plain[:-_MOST_DEPARTED]):
            del self.derivations[key]

    def mark_stale(self, name: Name, reason: str) -> None:
        """Mark the table stale because its topic no longer matches it. A stale table keeps its reason."""
        if self[name].state != TableState.STALE:
            self._set(name, self[name].after_losing_rows(reason))

    def follow_maps(self, earlier: TableMap, now: TableMap, tables: Iterable[Name]) -> None:
        """Forget the tables that are no longer mapped, and mark those stale whose MAP has changed."""
        for name in {*tables, *self.not_live, *self.derivations}:
            if not (route := now.route(name)):
                self.not_live.pop(name, None)
                self._end_derivation(name)
            elif not route.is_derived and route != earlier.route(name):
                self._set(name, self[name].after_new_map(name))

    def restore(self, saved: SavedPosition) -> None:
        self.derivations = dict(saved.derivations)
        causes = {(schema, table): cause for schema, table, cause in saved.causes}
        for schema, table, state, reason in saved.not_live:
            cause = causes.get((schema, table)) or GapCause.from_version_1(state, reason)
            is_stale = state == TableState.WAITING  # as release 0.1.0 stored it
            self.not_live[schema, table] = (
                stale(reason) if is_stale else TableCondition(TableState(state), reason, cause)
            )
        for schema, table, reason in saved.to_reload:
            self.mark_stale((schema, table), reason)

    def store(self, saved: SavedPosition) -> None:
        saved.derivations.extend(self.derivations.items())
        for name, condition in self.not_live.items():
            if condition.gets_changes:
                saved.to_reload.append((*name, condition.reason))
            else:
                saved.not_live.append((*name, condition.state, condition.reason))
                saved.causes.append((*name, condition.cause))


def out_of_step(name: Name, condition: TableCondition) -> YbxError:
    """Build the warning for a topic that is stale although the trail has no gap."""
    fix = (
        f"its Extract is asked for a load; if that declines, `yb-extract reload` {display_name(*name)} there"
    )
    return YbxError(Code.TARGET_CAVEAT, condition.reason, fix)


def require_not_deleted(replicat: ReplicatGroup, config: KafkaConfig, topics: Topics) -> None:
    """Raise if the position topic was deleted, since every delivered message would then be sent again."""
    checkpoint = read_reader_checkpoint(replicat.trail, replicat.name)
    has_delivered = checkpoint and checkpoint.position and config.schema_topic in topics
    if has_delivered and config.position_topic not in topics:
        message = f"topic {config.position_topic}, which held the position, was deleted"
        raise YbxError(Code.POSITION_INVALID, message, _START_OVER)


def require_lasting(topics: Topics, name: str) -> None:
    """Raise if the position could expire."""
    if topics.cleanup_policy(name) != {"compact"}:
        raise YbxError(
            Code.BROKER_REFUSED,
            f"topic {name} holds the Replicat's position, and its cleanup.policy would let that expire",
            "set its cleanup.policy to compact",
        )


def read_saved(client: KafkaClient, topics: Topics) -> SavedPosition | None:
    """Read the last committed position. It is final only once older processes are fenced off."""
    name = client.config.position_topic
    [offsets] = topics.extents(name, 1)
    value, start, look_back = None, offsets.stop, _FIRST_LOOK_BACK
    while value is None and start > offsets.start:
        start, look_back = max(offsets.start, offsets.stop - look_back), look_back * _FIRST_LOOK_BACK
        for message in read_offsets(client, name, [range(start, offsets.stop)], "read the position"):
            value = (message.value() or b"") if message.key() == KEY else value
    if value is None and offsets.start > 0:
        raise YbxError(Code.POSITION_INVALID, f"the position in topic {name} was deleted", _START_OVER)
    try:
        return None if value is None else _decode_position(value)
    except ValueError:
        raise YbxError(Code.POSITION_INVALID, f"topic {name} ends in no position", _START_OVER) from None


def require_format(saved: SavedPosition, message_format: str) -> None:
    """Raise if the topics were written in another format."""
    if saved.position and saved.format != message_format:
        raise YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"the topics were written in the format {saved.format}, and FORMAT now names another",
            "put FORMAT back, or write new topics under another TOPICPREFIX",
        )
