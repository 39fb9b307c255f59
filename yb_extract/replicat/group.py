"""A Replicat's group, as its process and its commands use it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from yb_extract.config.loader import REPLICAT
from yb_extract.config.settings.replicat import ReplicatSettings
from yb_extract.daemon.group import Group
from yb_extract.errors import Code, YbxError
from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.names import Name
from yb_extract.trail import Position, TableEvent, TrailReader
from yb_extract.trail.recovery import find_end
from yb_extract.trail.state import Table, TrailState


@dataclass(frozen=True)
class ReplicatGroup(Group):
    """A Replicat's settings, its MAP statements, and the trail that it reads."""

    kind = REPLICAT
    settings: ReplicatSettings

    @cached_property
    def routes(self) -> TableMap:
        return self.settings.table_map()

    @property
    def uses_row_store(self) -> bool:
        """Whether `needs_whole_rows` may hold for any table."""
        return self._sends_whole_rows or self.routes.may_need_whole_rows

    @property
    def _sends_whole_rows(self) -> bool:
        return self.settings.is_kafka and not self.settings.partial_rows

    def needs_whole_rows(self, name: Name, partition_of: tuple[Name, ...] = ()) -> bool:
        """Tell whether a source table's updates and deletes must be delivered with whole rows."""
        if self._sends_whole_rows:
            return bool(self.routes.copies(name, partition_of))
        return self.routes.needs_whole_rows(name, partition_of)

    @property
    def discard_file(self) -> Path:
        return self.settings.discard_file or self.home.path / "dirrpt" / f"{self.name}.dsc"

    def require_database(self) -> None:
        if self.settings.is_kafka:
            raise YbxError(Code.USAGE, f"{self.name} delivers to Kafka, and this command is for a database")

    def trail_tables(self) -> list[Table]:
        """Return the tables as they are at the trail's end."""
        return list(self.trail_state().tables.values())

    def trail_state(self) -> TrailState:
        end = find_end(self.trail)
        if end is None:
            message = f"there is no trail {self.settings.trail}"
            raise YbxError(Code.TRAIL_FILE_MISSING, message, "register its Extract, or correct EXTTRAIL")
        return end.state

    def loads_in_trail(self) -> set[Name]:
        """Return the tables that have a `load_begin` in the trail."""
        events = TrailReader(self.settings.trail, keys=self.keys).table_events()
        return {event.layout.qualified_name for event in events if event.op == "load_begin"}

    def events_until(self, position: Position) -> Iterator[TableEvent]:
        """Yield the table events of a position's file up to there, other than truncates."""
        events = TrailReader(self.trail.file(position.sequence), keys=self.keys).table_events()
        return (e for e in takewhile(lambda e: e.position <= position, events) if e.op != "truncate")

    def events_after(self, position: Position | None) -> Iterator[TableEvent]:
        """Yield the table events from there to the trail's end, other than truncates."""
        sequences = (n for n in sorted(self.trail.sequences()) if not position or n >= position.sequence)
        events = (
            e for n in sequences for e in TrailReader(self.trail.file(n), keys=self.keys).table_events()
        )
        return (e for e in events if e.op != "truncate" and (not position or e.position > position))

    def last_events(self, position: Position) -> dict[Name, TableEvent]:
        return {event.layout.qualified_name: event for event in self.events_until(position)}
