"""Kafka as the delivery loop's target: turns the trail's items into Kafka transactions."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from yb_extract.daemon.monitoring.status import Status
from yb_extract.errors import YbxError
from yb_extract.formats import choose_format, topic_name
from yb_extract.formats.messages import Message, encode
from yb_extract.formats.plain import plain_document
from yb_extract.mapping.keys import may_be_shared
from yb_extract.model.derived import Derivation, is_derived
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import TrailItem
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.table_condition import LIVE, as_gap
from yb_extract.replicat.target import CommitPolicy, ProcessMemory, StoredPosition
from yb_extract.targets.kafka import errors, position
from yb_extract.targets.kafka.cleanup import Cleanup
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.config import KafkaConfig
from yb_extract.targets.kafka.earlier_messages import changes_key, changes_unit
from yb_extract.targets.kafka.position import ClearedTopic, SavedMaps, SavedPosition, TopicStates, out_of_step
from yb_extract.targets.kafka.producer import BY_KEY, TransactionalProducer
from yb_extract.targets.kafka.router import Router, TopicOwners, TopicRoute, topic_spec
from yb_extract.targets.kafka.rows import RowSender
from yb_extract.targets.kafka.topics import COMPACTED, SCHEMA_TOPIC, Topics
from yb_extract.targets.kafka.withdrawal import Withdrawal
from yb_extract.trail import GapCause, Layout, Position, TableEvent
from yb_extract.trail.file import newest_header
from yb_extract.trail.state import TableState

T = TypeVar("T")
# An open transaction locks nothing in Kafka, and sending pauses for each commit.
_RECORDS_PER_COMMIT = 500_000
_TOPIC_CHECK_SECONDS = 30


class KafkaSession:
    """The blocking half of `KafkaTarget`, with the same methods."""

    def __init__(self, client: KafkaClient, replicat: ReplicatGroup, memory: ProcessMemory) -> None:
        self._client = client
        self._replicat = replicat
        self._memory = memory
        self._config = config = client.config
        self._producer = TransactionalProducer(client)
        self._topics = Topics(client)
        self._header = newest_header(config.settings.trail)
        self._form = choose_format(config.message_format, config.prefix, self._header)
        self._maps = SavedMaps.of(config.settings)
        self._owners = TopicOwners(replicat, config.prefix)
        self.states = TopicStates()
        self.router = Router(replicat, self._owners, self._topics, self._producer, self._form, self.states)
        self.cleanup = Cleanup(client, self._topics, self._producer, self.states)
        self.withdrawal = Withdrawal(client, self.router)
        self._rows = RowSender(self.router, self._begin_layout)
        self._has_whole_rows = not config.settings.partial_rows
        self._unique_keycols: dict[str, bool] = {}
        self._checked_at = time.monotonic()

    def open(self) -> StoredPosition | None:
        for idle in self._config.idle_keywords():
            self._memory.warn_once(idle)
        tables = []
        with suppress(YbxError):  # what lies before damage at the trail's end can still be delivered
            tables = self._replicat.trail_tables()
        self._owners.admit_live(tables)
        position.require_not_deleted(self._replicat, self._config, self._topics)
        self._topics.create(self._config.position_topic, position.TOPIC)
        self._topics.create(self._config.schema_topic, SCHEMA_TOPIC)
        position.require_lasting(self._topics, self._config.position_topic)
        self._producer.fence()
        saved = position.read_saved(self._client, self._topics)
        if self._memory.has_claimed and (saved is None or saved.run != self._memory.run):
            raise errors.displaced(self._config.url)
        self._producer.prepare(self._config.position_topic)
        self._producer.prepare(self._config.schema_topic)
        stored = None
        if saved and saved.position:
            stored = StoredPosition(saved.trail_id, Position.parse(saved.position))
        if stored and stored.trail_id != self._header.trail_id:
            return stored  # the loop refuses it; saving nothing lets the position's owner go on
        has_lost_topics = False
        if saved and stored:
            self._resume(saved)
            has_lost_topics = self.router.resume(saved, self._config.schema_topic)
            self.withdrawal.resume(saved, stored.position)
        elif saved:
            self.states.restore(saved)
        else:
            self.router.begin(tables)
        if (schemas := self._config.schema_topic) not in self.router.topic_ids:
            self.router.topic_ids[schemas] = self._topics.facts(schemas).id
        if has_lost_topics or not self._memory.has_claimed:
            self._save(stored.position if stored else None)
            self._memory.has_claimed = True
        if stored:
            self._clean_up(stored.position)
        return stored

    def _clean_up(self, at: Position) -> None:
        """Do what the committed loads and truncates have left to do, and store that it is done."""
        if self.cleanup.run() | self.withdrawal.run():
            self._save(at)

    def _resume(self, saved: SavedPosition) -> None:
        position.require_format(saved, self._config.message_format)
        self.states.restore(saved)
        self._unique_keycols = dict(saved.unique_keycols)
        if saved.maps != self._maps:
            tables = [table.name for table in self._replicat.trail_tables()]
            self.states.follow_maps(saved.maps.table_map(), self._replicat.routes, tables)
        if self._has_whole_rows:
            self.router.former_columns = dict(saved.former_columns)
            self.cleanup.cleared = {cleared.table: cleared for cleared in saved.cleared}
            self.cleanup.to_compact = set(saved.to_compact)
            if not saved.has_whole_rows:
                self._leave_partial_rows()

    def _leave_partial_rows(self) -> None:
        """Ask for a load into each topic that has keys, since it lacks tombstones and may lack values."""
        for table in self._replicat.trail_tables():
            for name, route in self._replicat.routes.copies(table.name).items():
                topic = self._topics.name_for(route.target)
                spec = topic_spec(table.layout, route.key_columns, self._config.settings)
                if spec.required == COMPACTED and topic in self._topics and not route.is_history:
                    self.states.mark_stale(name, f"topic {topic} needs a load to have whole rows")
                    if self._topics.is_kept_whole(topic):
                        self.cleanup.to_compact.add(topic)

    def deliver(self, items: list[TrailItem]) -> None:
        self._form.set_clock(time.time_ns() // 1000)
        with self._producer.in_transaction():
            self._rows.send(items, self._event)

    def _event(self, event: TableEvent) -> None:
        name = event.layout.qualified_name
        had_rows = event.op == "layout" and event.state == "live" and bool(event.layout.changes)
        self._owners.follow(event)
        if not event.layout.columns:  # there is nothing to make a topic for
            self._hold(event)
        elif destination := self.router.find(event, is_announced=not had_rows and event.op != "load_end"):
            self._send_event(destination, event, had_rows=had_rows)
        elif self._replicat.routes.route(name):
            self.states.follow(event)
        if event.state == TableState.NOT_CAPTURED:
            self.router.release(event)
            self.cleanup.cleared.pop(name, None)

    def _hold(self, gap: TableEvent) -> None:
        """Follow the gap of a table that cannot be captured or mapped, and publish it if there is a topic."""
        if not (route := self._replicat.routes.route(gap.layout.qualified_name)):
            return
        if self._topics.name_for(route.target) in self._topics and (destination := self.router.find(gap)):
            self.withdrawal.follow(destination, gap)
            self._publish(destination, gap)
        self.states.follow(gap)

    def _send_event(self, destination: TopicRoute, event: TableEvent, *, had_rows: bool) -> None:
        layout, name = event.layout, event.layout.qualified_name
        destination.takes_partial_rows = False  # compaction is often turned back on around a reload
        self.router.note_keying(destination, event)
        self.withdrawal.follow(destination, event)
        if event.op in ("truncate", "load_begin"):
            self._clear(destination, event)
        was_stale = self.states[name] != LIVE
        self.states.follow(event)
        if event.op == "truncate":
            destination.counts["truncate"] += 1
            if was_stale and self.states[name] == LIVE:
                self._publish(destination, replace(event, op="layout"))
                self._publish(destination, replace(event, op="load_end"))
            return
        is_in_a_load = event.op == "layout" and self.states[name].state == TableState.LOADING
        if (had_rows or is_in_a_load) and changes_key(layout, destination.key_columns):
            why = f"the key of {layout.name} changed, so its new messages do not replace its earlier ones"
            self.states.mark_stale(name, why)
        column = changes_unit(layout, self._form) if had_rows or is_in_a_load else None
        if column and self.router.has_messages(destination):
            why = f"the earlier messages of {layout.name} show {display_name(column)} in another precision"
            self.states.mark_stale(name, why)
        if self._has_whole_rows and event.op == "layout" and (destination.key_columns or layout.key):
            self.router.follow_columns(destination, layout)
        is_described = event.op in ("layout", "load_begin") and event.state != TableState.NOT_CAPTURED
        if is_described and destination.key_columns:
            self._follow_keycols(destination, layout)
        if event.op == "load_begin":  # a table that is mapped late has had no layout yet
            self._publish(destination, replace(event, op="layout"))
        if event.op == "layout" and self.states[name].cause is GapCause.NEW_NAME:
            event = replace(event, state=TableState.STALE)  # the table may be live, but this topic is not
        self._publish(destination, event)
        self._publish_staleness(destination, layout, event.position)

    def _follow_keycols(self, destination: TopicRoute, layout: Layout) -> None:
        """Mark the table stale when its KEYCOLS cease to be unique, as rows may have replaced each other.

        If they are unique again before its load, the topic gets its compaction back after that.
        """
        name, topic, known = layout.qualified_name, destination.topic, self._unique_keycols
        if topic not in known and "compact" in self._topics.cleanup_policy(topic):
            known[topic] = True
        if topic not in known or self._config.settings.keep_compaction:
            return
        is_unique = not may_be_shared(layout, destination.key_columns)
        if known[topic] and not is_unique:
            known[topic] = False
            self.router.format_for(destination, layout)  # which ends compaction, with a warning
            if self.router.has_messages(destination):
                self.states.mark_stale(name, f"the KEYCOLS of {layout.name} are no longer unique")
        elif is_unique and not known[topic] and self._has_whole_rows and self.states[name] != LIVE:
            known[topic] = True
            self.router.warnings.pop(topic, None)
            self.cleanup.to_compact.add(topic)

    def _clear(self, destination: TopicRoute, event: TableEvent) -> None:
        """Send the truncate messages, and note that the topic's earlier rows are to get tombstones."""
        name, topic = event.layout.qualified_name, destination.topic
        form = self.router.format_for(destination, event.layout)
        gets_tombstones = self._has_whole_rows and destination.partition == BY_KEY
        if event.op == "load_begin" and event.layout.keeps_rows:
            if self.router.has_same_keys(destination, event.layout):
                return  # each loaded row replaces its earlier version, and the others are to stay
            gets_tombstones = False
        if gets_tombstones and (topic in self.cleanup.to_compact or self.router.has_messages(destination)):
            self.cleanup.cleared[name] = ClearedTopic(name, topic, form.key_start.decode())
        self.router.clear(destination, event)

    def _begin_layout(self, destination: TopicRoute, layout: Layout, at: Position) -> None:
        self.withdrawal.note_names(destination, layout)
        self._publish_staleness(destination, layout, at)

    def _publish_staleness(self, destination: TopicRoute, layout: Layout, at: Position) -> None:
        """Publish a gap to the schema topic if the table is stale although the trail has no gap."""
        if (condition := self.states[layout.qualified_name]).gets_changes:
            gap = as_gap(TableEvent("gap", at, layout, datetime.now(UTC)), condition.reason)
            self._publish(destination, replace(gap, op="layout"))
            self._publish(destination, gap)

    def _publish(self, destination: TopicRoute, event: TableEvent) -> None:
        """Write an event to the schema topic. Compaction keeps each layout, and the last other event."""
        key = {"topic": destination.topic, "layout": event.layout.number if event.op == "layout" else None}
        value = plain_document(event) | {"topic": destination.topic, "state": event.state}
        self._producer.send(self._config.schema_topic, Message(encode(key), encode(value)), 0)

    def commit(self, stored: StoredPosition) -> None:
        with self._producer.in_transaction():
            for destination, layout in self.router.repartitioned():
                self._publish_staleness(destination, layout, stored.position)
        self._save(stored.position)
        for name, counts in self.router.counts.items():
            while counts:
                self._memory.counts.add(name, *counts.popitem())
        self._clean_up(stored.position)
        self._check_all_topics()

    def _save(self, at: Position | None) -> None:
        saved = SavedPosition(
            self._header.trail_id,
            str(at) if at else None,
            self._config.message_format,
            self._memory.run,
            self._maps,
            partitions=self.router.partitions,
            topic_ids=list(self.router.topic_ids.values()),
            has_whole_rows=self._has_whole_rows,
            cleared=list(self.cleanup.cleared.values()),
            to_compact=sorted(self.cleanup.to_compact),
            former_columns=self.router.former_columns,
            unique_keycols=self._unique_keycols,
            keyings=self.router.keyings,
            exposures=self.withdrawal.exposures,
        )
        self.states.store(saved)
        with self._producer.in_transaction():
            self._producer.send(self._config.position_topic, Message(position.KEY, encode(saved)), 0)
        self._producer.commit()

    def idle(self) -> None:
        self._producer.poll()
        self._topics.poll(0)
        self._check_all_topics()

    def _check_all_topics(self) -> None:
        """Now and then, also look for the deleted topics of tables that get no changes."""
        if time.monotonic() > self._checked_at + _TOPIC_CHECK_SECONDS:
            self.router.require_same_topics(self.router.topic_ids)
            self._checked_at = time.monotonic()

    def close(self) -> None:
        self._producer.abandon()


class KafkaTarget:
    """Implements `Target`. The client library blocks, so each call goes to a `KafkaSession` on a thread."""

    def __init__(self, replicat: ReplicatGroup, memory: ProcessMemory | None = None) -> None:
        settings = replicat.settings
        most_records = (
            settings.group_rows if "group_rows" in settings.model_fields_set else _RECORDS_PER_COMMIT
        )
        self.commit_policy = CommitPolicy(most_records, isolates_transactions=False)
        self.memory = memory or ProcessMemory()
        self._replicat = replicat
        self._client = KafkaClient(KafkaConfig.load(settings))
        self._thread = ThreadPoolExecutor(1, "kafka")
        self._session: KafkaSession | None = None

    async def _run(self, call: Callable[[KafkaSession], T]) -> T:
        def in_thread() -> T:
            self._session = self._session or KafkaSession(self._client, self._replicat, self.memory)
            return call(self._session)

        return await asyncio.wrap_future(self._thread.submit(in_thread))

    async def open(self) -> StoredPosition | None:
        return await self._run(KafkaSession.open)

    async def deliver(self, items: list[TrailItem]) -> None:
        await self._run(lambda session: session.deliver(items))

    async def commit(self, stored: StoredPosition) -> None:
        await self._run(lambda session: session.commit(stored))

    async def idle(self) -> None:
        await self._run(KafkaSession.idle)

    def missing_loads(self) -> set[Name]:
        not_live = self._session.states.not_live if self._session else {}
        return {name for name, condition in not_live.items() if condition.state == TableState.STALE}

    def derivations(self) -> dict[Name, Derivation]:
        return dict(self._session.states.derivations) if self._session else {}

    async def close(self) -> None:
        if self._client.is_closing.is_set():
            return
        self._client.is_closing.set()
        closed = self._thread.submit(self._end_session)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)

    def _end_session(self) -> None:
        if self._session:
            self._session.close()

    def describe(self, status: Status) -> None:
        status.target, status.waiting_for = self._client.config.url, self._client.waiting_for
        if not (session := self._session):
            return
        # Each is copied in one step, since the session's thread may be changing it.
        routes, not_live = dict(session.router.by_name), dict(session.states.not_live)
        topics = {name: route.topic for name, route in routes.items() if route}
        warnings = [
            out_of_step(name, condition) for name, condition in not_live.items() if condition.gets_changes
        ]
        warnings += [*session.router.warnings.values(), *session.cleanup.warnings]
        status.warnings = [warning.as_json() for warning in warnings]
        for name in filter(is_derived, not_live.keys() - topics.keys()):
            if route := self._replicat.routes.route(name):
                topics[name] = topic_name(self._client.config.prefix, route.target)
        problems = {}
        for topic, exposure in dict(session.withdrawal.exposures).items():
            if problem := exposure.problem(topic):
                problems[exposure.table] = "; ".join(problem)
        status.tables = [
            not_live.get(name, LIVE).status(name, topics.get(name), problem=problems.get(name, ""))
            for name in sorted({*topics, *not_live, *problems, *self.memory.counts.committed})
        ]
