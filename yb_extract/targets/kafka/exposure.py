"""Tracks which columns of a topic's earlier messages have values that the Extract has since come to hide.

Those messages have the names and the MAP of their own time. So a column goes by its name in a message, and
counts as hidden if any message may have had a hidden column's values under that name.
"""

from collections.abc import Callable

from msgspec import Struct, field

from yb_extract.model.mask import exposure
from yb_extract.model.names import Name
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.state import TableState

_EXCLUDED = -1
"""An `exposure` below any mask's."""


class TopicEnd(Struct, frozen=True):
    """Where a topic's partitions ended at some moment."""

    topic_id: str = field(name="topic_id")
    offsets: tuple[int, ...] = field(name="offsets")

    def is_after(self, partition: int, offset: int) -> bool:
        """Tell whether a message was in the topic by then."""
        return partition < len(self.offsets) and offset < self.offsets[partition]


class Hiding(Struct, frozen=True):
    """A new mask or exclusion. A message from before it may keep only the values under the `shown` names."""

    since: Position = field(name="since")
    """The position that the replacing messages get. It orders nothing, as a topic can outlast its trail."""
    shown: frozenset[str] = field(name="shown")
    exposed: frozenset[str] = field(name="exposed")
    """The names that are known to have had the hidden values."""
    end: TopicEnd = field(name="end")


class TopicExposure(Struct, omit_defaults=True):
    """What one topic's messages show of their table. It is stored with the position."""

    table: Name = field(name="table")
    source_number: int = field(name="source_number", default=0)
    """The source's last layout that was followed."""
    relation_id: int = field(name="relation_id", default=0)
    attnums: dict[str, int] = field(name="attnums", default_factory=dict)
    """The source's number for each of that table's columns. It shows the renames that no layout has told."""
    limits: dict[str, int] = field(name="limits", default_factory=dict)
    """The `exposure` of each source column that is masked or left out."""
    inputs: dict[str, set[str]] = field(name="inputs", default_factory=dict)
    """For a name in the messages, the source columns whose values it has had, by their present names."""
    has_copies: bool = field(name="has_copies", default=True)
    """Whether any name may also have had the values of the source column of that name."""
    names: set[str] | None = field(name="names", default=None)
    """All the names that the messages have had, or None if unknown or if the chain of layouts was broken.

    Every commit stores them, so they are tracked only for a table that keeps rows.
    """
    hidings: list[Hiding] = field(name="hidings", default_factory=list)
    """Those that a key's last message may not yet obey."""
    key_start: str = field(name="key_start", default="")
    """How the keys begin. It is set only while a load or a truncate has come after all the `hidings`."""
    keys_left: int = field(name="keys_left", default=0)
    """The number of keys from which the hidden values could not be withdrawn."""

    @property
    def is_due(self) -> bool:
        """Whether values are to be withdrawn as soon as the table is live."""
        return bool(self.hidings and self.key_start)

    @property
    def is_plain(self) -> bool:
        """Whether there is nothing to remember, unless the table keeps rows."""
        return not (self.limits or self.inputs or self.names or self.hidings)

    def follow(self, event: TableEvent, find_end: Callable[[], TopicEnd]) -> set[str]:
        """Take a table event, and return the source columns that it hides more of."""
        source, derivation = event.made_from or event, event.layout.derivation
        self.table = event.layout.qualified_name
        if event.op == "gap":
            self.key_start = ""
        if self._is_break(source):
            self.names = None  # a column may have had any of them
        if event.op == "truncate" or not source.layout.columns:
            return set()
        changes = source.layout.changes if source.layout.number != self.source_number else ()
        self.source_number = source.layout.number
        self._follow_names(source, {c.was: c.column for c in changes if c.kind == "rename"})
        earlier, present = self.limits, source.layout.column_names
        withheld = {change.column for change in changes if change.is_excluded}
        absent = {name: limit for name, limit in earlier.items() if name not in present}
        self.limits = absent | dict.fromkeys(withheld.difference(present), _EXCLUDED) | limits_of(source)
        hidden = {name for name, limit in self.limits.items() if limit < earlier.get(name, exposure(None))}
        exposed = {name for name, sources in self.inputs.items() if not hidden.isdisjoint(sources)}
        exposed |= hidden if self.has_copies else set()
        may_be_shown = exposed if self.names is None else exposed & self.names
        if may_be_shown and any((end := find_end()).offsets):
            shown = {*self.inputs, *event.layout.column_names} - exposed
            self.hidings.append(Hiding(event.position, frozenset(shown), frozenset(exposed), end))
            self.key_start = ""
        self.note_names(event.layout)
        self.has_copies |= not derivation
        if derivation:
            for name in event.layout.column_names:
                self.inputs.setdefault(name, set()).update(derivation.inputs_of(name))
        return hidden

    def note_names(self, layout: Layout) -> None:
        """Note that messages may be sent under a layout."""
        if self.names is not None:
            self.names.update(layout.column_names)

    def _is_break(self, source: TableEvent) -> bool:
        """Tell whether the table may change, or may have changed, with no layout that says how."""
        if source.state == TableState.NOT_CAPTURED:
            return True
        if source.op == "truncate" or not (self.source_number and source.layout.columns):
            return False
        is_next = source.layout.number - self.source_number in (0, 1)
        return not is_next or source.relation_id != self.relation_id

    def _follow_names(self, source: TableEvent, told: dict[str, str]) -> None:
        """Follow the renames that the columns' numbers show, and the `told` ones of the other columns."""
        known = self.attnums if source.relation_id == self.relation_id else {}
        now = {c.attnum: c.name for c in (*source.layout.columns, *source.withheld) if c.attnum}
        names = told | {was: now[attnum] for was, attnum in known.items() if attnum in now}
        self._rename({was: name for was, name in names.items() if was != name})
        self.relation_id = source.relation_id
        self.attnums = {names.get(was, was): attnum for was, attnum in known.items()}
        self.attnums |= {name: attnum for attnum, name in now.items()}

    def _rename(self, renamed: dict[str, str]) -> None:
        for name in renamed if self.has_copies else ():
            self.inputs.setdefault(name, set()).add(name)
        self.inputs = {name: {renamed.get(n, n) for n in sources} for name, sources in self.inputs.items()}
        taken = set(renamed.values()).difference(renamed)  # from dropped columns
        self.limits = {renamed.get(n, n): limit for n, limit in self.limits.items() if n not in taken}

    def problem(self, topic: str) -> tuple[str, str] | None:
        """Return what is wrong and its fix, if some values could not be withdrawn."""
        if not self.keys_left:
            return None
        message = (
            f"topic {topic} has values that are now masked or left out, under {self.keys_left} keys from "
            "before its keys or partitions changed, where a tombstone could delete a present row"
        )
        return message, "delete the topic, and it is loaded again without them"


def limits_of(event: TableEvent) -> dict[str, int]:
    """Return the `exposure` of each column that a source's table has masked or left out."""
    masked = {name: exposure(mask) for name, mask in event.layout.masks.items()}
    return dict.fromkeys((column.name for column in event.withheld), _EXCLUDED) | masked
