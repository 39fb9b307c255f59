"""One fenced session with the brokers: records in, transactions out. It blocks, so it has its own thread."""

import time

from msgspec.structs import replace

from yb_extract.formats.choice import choose_format, newest_header
from yb_extract.formats.messages import Message, encode
from yb_extract.formats.plain import plain_document
from yb_extract.params.names import Name
from yb_extract.replicat.kafka import position
from yb_extract.replicat.kafka.link import Link
from yb_extract.replicat.kafka.outlets import Outlet, Outlets
from yb_extract.replicat.kafka.position import Saved
from yb_extract.replicat.kafka.sender import Sender
from yb_extract.replicat.kafka.topics import COMPACTED, Topics
from yb_extract.replicat.target import Stored
from yb_extract.trail import Change, Position, Record, TableEvent


class Session:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._config = config = link.config
        self._sender = Sender(link)
        self._topics = Topics(link)
        self._form = choose_format(config.message_format, config.prefix, newest_header(config.settings.trail))
        self.outlets = Outlets(config.settings, self._topics, self._sender, self._form)
        self.not_live: dict[Name, tuple[str, str]] = {}
        """Each such table's state and the reason for it."""

    def open(self) -> Stored | None:
        self._topics.create(self._config.position_topic, position.TOPIC_CONFIG, partitions=1)
        self._topics.create(self._config.schema_topic, COMPACTED, partitions=1)
        position.require_lasting(self._topics, self._config.position_topic)
        self._sender.fence()
        saved = position.read_saved(self._link, self._topics)
        self._sender.prepare(self._config.position_topic)
        self._sender.prepare(self._config.schema_topic)
        if saved is None:
            return None
        self.not_live = {(schema, table): (state, reason) for schema, table, state, reason in saved.not_live}
        return Stored(saved.trail_id, Position.parse(saved.position))

    def deliver(self, records: list[Record]) -> None:
        self._form.set_clock(time.time_ns() // 1000)
        with self._sender.in_transaction():
            for record in records:
                if isinstance(record, Change):
                    self._row(record)
                elif isinstance(record, TableEvent):
                    self._event(record)
                elif record.op == "begin":
                    self._form.enter(record)

    def _row(self, change: Change) -> None:
        layout = change.layout
        outlet = self.outlets.by_name.get((layout.schema, layout.table)) or self.outlets.find(layout)
        if not outlet:
            return
        if (form := outlet.format) is None or form.layout is not layout:
            form = self.outlets.format_for(outlet, layout)
        counts = outlet.counts
        for message in form.messages(change):
            if message.is_partial and not outlet.takes_partial_rows:
                self.outlets.admit_partial_rows(outlet, layout)
            self._sender.send(outlet.topic, message, outlet.partition)
            counts["bytes"] += len(message.value or b"")
        counts[change.op] += 1

    def _event(self, event: TableEvent) -> None:
        layout = event.layout
        had_rows = event.op == "layout" and event.state == "live" and bool(layout.changes)
        if not (outlet := self.outlets.find(layout, is_announced=not had_rows)):
            return
        outlet.takes_partial_rows = False  # compaction is often turned back on around a reload
        if event.op in ("truncate", "load_begin"):
            message = self.outlets.format_for(outlet, layout).cleared(event)
            for partition in range(self._topics.partition_count(outlet.topic)):
                self._sender.send(outlet.topic, message, partition)
            for kind in ("incomplete", "key"):
                self.outlets.warnings.pop((outlet.topic, kind), None)
        if event.op == "truncate":
            outlet.counts["truncate"] += 1
            return
        if had_rows and _changes_key(event, outlet):
            why = f"the key of {layout.name} changed, so its new messages do not replace its earlier ones"
            self.outlets.warn(outlet, "key", why, f"`yb-extract reload` {layout.name} at the Extract")
        if event.op == "load_begin":  # a table that is mapped late has had no layout yet
            self._publish(outlet, replace(event, op="layout"))
        self._publish(outlet, event)
        name = layout.schema, layout.table
        if event.state == "live" or event.is_drop:
            self.not_live.pop(name, None)
        elif event.op != "layout" or name not in self.not_live:
            self.not_live[name] = str(event.state), event.reason

    def _publish(self, outlet: Outlet, event: TableEvent) -> None:
        """Compaction keeps each of a table's layouts, and the last of its other events."""
        key = {"topic": outlet.topic, "layout": event.layout.number if event.op == "layout" else None}
        value = plain_document(event) | {"topic": outlet.topic, "state": event.state}
        self._sender.send(self._config.schema_topic, Message(encode(key), encode(value)), 0)

    def commit(self, stored: Stored) -> dict[Name, dict[str, int]]:
        """Returns what the transaction held."""
        not_live = [(*name, *standing) for name, standing in self.not_live.items()]
        saved = Saved(stored.trail_id, str(stored.position), self._config.message_format, not_live)
        with self._sender.in_transaction():
            self._sender.send(self._config.position_topic, Message(position.KEY, encode(saved)), 0)
        self._sender.commit()
        counts = {}
        for name, outlet in self.outlets.by_name.items():
            if outlet and outlet.counts:
                counts[name] = dict(outlet.counts)
                outlet.counts.clear()
        return counts

    def rest(self) -> None:
        self._sender.rest()
        self._topics.poll(0)

    def close(self) -> None:
        self._sender.abandon()


def _changes_key(event: TableEvent, outlet: Outlet) -> bool:
    key = outlet.key_columns or event.layout.key
    return any(
        (change.kind == "key" and not outlet.key_columns)
        or (change.kind == "rename" and change.column in key)
        for change in event.layout.changes
    )
