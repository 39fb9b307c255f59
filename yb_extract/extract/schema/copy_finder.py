"""Marks a listing's new tables that may hold what the parameter file leaves out of other tables."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.extract.schema.exclusions import Exclusions
from yb_extract.extract.schema.lookalike_tables import (
    CapturedShapes,
    Originals,
    Shape,
    perhaps_renamed,
    shape,
)
from yb_extract.model.names import TablePattern
from yb_extract.trail.state import TrackedTable

_MOST_DROPPED = 200


@dataclass(frozen=True)
class TrackedTables:
    """The tracked tables at two listings, by relation id."""

    before: dict[int, TrackedTable]
    now: dict[int, TrackedTable]
    gone: Collection[TrackedTable]
    undecided: Collection[int]
    """The tables that wait for an operator."""

    def in_every_form(self) -> list[TrackedTable]:
        """Return each table as it is, and as it was if its columns have changed."""
        pairs = ((self.before[id], table) for id, table in self.now.items() if id in self.before)
        altered = (
            replace(table, columns=was.columns, withheld=_withheld_then(was, table))
            for was, table in pairs
            if was.columns != table.columns
        )
        return [*self.gone, *self.now.values(), *altered]

    def that_lost_a_withheld_column(self) -> list[TrackedTable]:
        def left(was: TrackedTable) -> set[str]:
            columns = self.now[was.relation_id].columns if was.relation_id in self.now else ()
            return {old for old, new in zip(was.columns, columns, strict=False) if new}

        return [was for was in self.before.values() if not left(was).issuperset(was.withheld)]


def _withheld_then(was: TrackedTable, now: TrackedTable) -> tuple[str, ...]:
    """Return the earlier names of the columns that a table withheld then, or does now."""
    pairs = zip(was.columns, now.columns, strict=False)
    return *was.withheld, *(old for old, new in pairs if old and new in now.withheld)


class CopyFinder:
    """Remembers the columns of the captured tables, since a likeness to those is no sign of a copy."""

    def __init__(self, exclusions: Exclusions, dropped: tuple[TrackedTable, ...]) -> None:
        self._exclusions = exclusions
        self.dropped = dropped
        """The latest dropped tables that had something left out, one for each set of columns and lines."""
        self._captured = CapturedShapes()
        self._unfiltered = CapturedShapes()
        """The columns of the tables that are or were captured with all their rows."""

    def note_captured(self, table: TrackedTable) -> None:
        if table.is_partitioned:  # all its partitions may be excluded, and any other is noted itself
            return
        self._captured.add(table.columns, table.withheld)
        if not self._exclusions.filtering(table.was):
            self._unfiltered.add(table.columns, ())

    def note_dropped(self, tables: Iterable[TrackedTable]) -> None:
        latest: dict[tuple[Shape, frozenset[TablePattern]], TrackedTable] = {}
        for table in (*self.dropped, *tables):
            if table.columns and (
                found := self._exclusions.matching(table.was + table.child_of + table.copy_of)
            ):
                latest.setdefault((shape(table.columns), frozenset(found)), table)
        self.dropped = tuple(latest.values())[-_MOST_DROPPED:]

    def _originals(self, tables: Collection[TrackedTable]) -> tuple[Originals, Originals]:
        """Index the tables that are excluded or have withheld columns, and those that are filtered."""
        exclusions = self._exclusions
        chosen, lists_any = exclusions.selection.chosen, exclusions.projections.lists_any
        excluded = (t for t in tables if exclusions.excluded_among(t.was) and not chosen.get(t.name))
        return (
            Originals(excluded, (t for t in tables if t.withheld), self._captured, lists_any),
            Originals((t for t in tables if exclusions.filtering(t.was)), (), self._unfiltered, lists_any),
        )

    def marked(self, new: Iterable[tuple[TrackedTable, bool]], tables: TrackedTables) -> list[TrackedTable]:
        """Return the new tables that get a mark. Each is given with whether a query may have made it."""
        exclusions, result = self._exclusions, []
        originals, filtered = self._originals(tables.in_every_form())
        once_withheld, once_filtered = self._originals(self.dropped)
        bereft = tables.that_lost_a_withheld_column()
        undecided = (*tables.gone, *(tables.now[id] for id in tables.undecided))
        waiting = {name for table in undecided for name in table.suspect_columns}
        for plain, is_from_query in new:
            suspects = waiting.intersection(plain.columns).union(plain.suspect_columns)
            for old in bereft:
                suspects.update(perhaps_renamed(plain, old, is_dropped=old.relation_id not in tables.now))
            table = replace(plain, suspect_columns=tuple(sorted(suspects)))
            alike = filtered.of(table, is_from_query=is_from_query) or once_filtered.wholly_in(table)
            like = exclusions.filtering(name for original in alike for name in original.was)
            if like and not exclusions.filtering(table.was):
                table = replace(table, like_filtered=(like,))
            if found := originals.of(table, is_from_query=is_from_query) or once_withheld.wholly_in(table):
                names = {name for o in found for name in (*o.was, *o.child_of, *o.copy_of)}
                is_partial = any(not shape(table.columns) >= shape(original.columns) for original in found)
                table = replace(
                    table,
                    copy_of=tuple(sorted(names.union(table.copy_of))),
                    is_partial_copy=table.is_partial_copy or is_partial,
                )
            result += [table] * (table != plain)
        return result
