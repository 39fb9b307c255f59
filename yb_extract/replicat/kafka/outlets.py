"""Each mapped table's topic, and what may be done to its messages there."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from yb_extract.errors import Code, YbxError
from yb_extract.formats.messages import Format, TableFormat
from yb_extract.formats.names import topic_name
from yb_extract.params.mapping import Route, TableMap
from yb_extract.params.names import Name
from yb_extract.replicat.kafka.config import KafkaConfig
from yb_extract.replicat.kafka.sender import BY_KEY, Sender
from yb_extract.replicat.kafka.standings import Standings
from yb_extract.replicat.kafka.topics import COMPACTED, KEPT_WHOLE, Topics
from yb_extract.replicat.keys import key_caveats
from yb_extract.trail import Layout
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Table, TableState

log = logging.getLogger(__name__)
_FULL, _CHANGE = "f", "c"


@dataclass(slots=True)
class Outlet:
    topic: str
    key_columns: tuple[str, ...]
    format: TableFormat | None = None
    """Made when the layout's first message is due."""
    partition: int = BY_KEY
    takes_partial_rows: bool = False
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    """In the open transaction."""


def message_key(layout: Layout, key_columns: tuple[str, ...]) -> tuple[str, ...]:
    """A key is of use only if the source sends its old value with every update and delete."""
    sent = layout.column_names if layout.replica_identity == _FULL else layout.key
    if lacking := [name for name in key_columns if name not in sent]:
        raise YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"KEYCOLS names {display_name(lacking[0])}, which a delete from {layout.name} does not have",
            "name columns of the table's key, or of a table with REPLICA IDENTITY FULL",
        )
    return key_columns or layout.key


def changes_key(layout: Layout, key_columns: tuple[str, ...]) -> bool:
    """Whether the layout's messages may have other keys than before, for the same rows."""
    key = key_columns or layout.key
    types = {column.name: column.type_name for column in layout.columns if column.name in key}
    return any(
        (change.kind == "key" and not key_columns)
        or (change.kind == "rename" and change.column in key)
        or (
            change.kind == "retype"
            and change.column in key
            and not _are_alike(change.was, types[change.column])
        )
        for change in layout.changes
    )


def _are_alike(*type_names: str) -> bool:
    """These are the server's text in every format, whatever their length. A timestamp's unit is not."""
    return all(name.partition("(")[0] in ("text", "character varying", "numeric") for name in type_names)


class Owners:
    """A topic has one table, since another's truncate would remove its rows."""

    def __init__(self, table_map: TableMap, prefix: str) -> None:
        self._table_map, self._prefix = table_map, prefix
        self._by_target: dict[Name, Name] = {}

    def admit(self, name: Name) -> Route | None:
        route = self._table_map.route(name)
        if route and (owner := self._by_target.setdefault(route.target, name)) != name:
            topic = topic_name(self._prefix, route.target)
            message = f"{display_name(*owner)} and {display_name(*name)} are both mapped to topic {topic}"
            raise YbxError(Code.TARGET_TABLE_UNSUITABLE, message, "give each table a TARGET of its own")
        return route

    def admit_live(self, tables: list[Table]) -> None:
        """An idle table owns its topic too."""
        for table in tables:
            if table.state == TableState.LIVE:
                self.admit(table.name)


class Outlets:
    def __init__(
        self, config: KafkaConfig, topics: Topics, sender: Sender, form: Format, standings: Standings
    ) -> None:
        self._standings = standings
        self._settings = config.settings
        self._topics = topics
        self._sender = sender
        self._form = form
        self.owners = Owners(config.settings.table_map(), config.prefix)
        self.by_name: dict[Name, Outlet | None] = {}
        """None for a table that is not mapped."""
        self.warnings: dict[str, YbxError] = {}

    def find(self, layout: Layout, *, is_announced: bool = False) -> Outlet | None:
        """Creates the topic if need be. `is_announced` says that no earlier row is missing from a new one."""
        name = layout.schema, layout.table
        if name in self.by_name:
            return self.by_name[name]
        if not (route := self.owners.admit(name)):
            return self.by_name.setdefault(name, None)
        outlet = Outlet(self._topics.name_for(route.target), route.key_columns)
        if outlet.topic not in self._topics:
            self._create(outlet, layout)
            if not is_announced:
                message = f"topic {outlet.topic} is new, and lacks the earlier rows of {layout.name}"
                self._standings.ask_for_reload(name, message)
        self._sender.prepare(outlet.topic)
        return self.by_name.setdefault(name, outlet)

    def _create(self, outlet: Outlet, layout: Layout) -> None:
        has_key = bool(outlet.key_columns or layout.key)
        is_compacted = has_key and (layout.replica_identity != _CHANGE or self._settings.keep_compaction)
        self._topics.create(outlet.topic, COMPACTED if is_compacted else KEPT_WHOLE, None if has_key else 1)

    def format_for(self, outlet: Outlet, layout: Layout) -> TableFormat:
        if outlet.format is None or outlet.format.layout is not layout:
            key = message_key(layout, outlet.key_columns)
            outlet.format = TableFormat(self._form, layout, key, outlet.topic)
            outlet.partition = BY_KEY if key else 0  # without a key, only one partition keeps the order
            for caveat in key_caveats(layout, outlet.key_columns):
                self.warnings[caveat.message] = caveat
                log.warning("%s", caveat)
            if not key:
                self._end_compaction(outlet, f"{layout.name} has no key", "give the table a key")
        return outlet.format

    def admit_partial_rows(self, outlet: Outlet, layout: Layout) -> None:
        """Compaction would keep the partial row, and drop the message that has its other values."""
        if not self._settings.keep_compaction:
            identity = "DEFAULT" if layout.replica_identity == _CHANGE else "FULL"
            why = f"an update of {layout.name} lacks values that only earlier messages have"
            self._end_compaction(outlet, why, f"give the table REPLICA IDENTITY {identity}")
        outlet.takes_partial_rows = True

    def _end_compaction(self, outlet: Outlet, why: str, fix: str) -> None:
        if self._topics.end_compaction(outlet.topic):
            message = f"topic {outlet.topic} is no longer compacted, since {why}"
            fix = f"{fix}, reload it, and turn compaction on again"
            self.warnings[outlet.topic] = YbxError(Code.TARGET_CAVEAT, message, fix)
            log.warning("%s", self.warnings[outlet.topic])
