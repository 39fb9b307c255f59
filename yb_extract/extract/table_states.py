"""The state machine of a captured table. `TableStates` is its only writer.

Three rules keep readers' copies right, and `TRANSITIONS` enforces them:

- A table that may have missed a change becomes live again only by a load.
- A table is not loaded while it is waiting, because its changes are not streamed yet.
- Readers are shown every change of state, except from waiting to stale, which are the same to them.

The gap under a renamed table's new name is only for readers that go by name. The table keeps its state.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from yb_extract.errors import Code
from yb_extract.extract.recorder import Recorder
from yb_extract.model.causes import GapCause
from yb_extract.model.names import Name
from yb_extract.trail.state import LoadDue, LoadProgress, Table, TableOp, TableState, TableUpdate

log = logging.getLogger(__name__)

_WAITING, _STALE, _LOADING, _LIVE = TableState.WAITING, TableState.STALE, TableState.LOADING, TableState.LIVE
_OUT = TableState.NOT_CAPTURED
_UNCHANGED = {(state, state) for state in (_WAITING, _STALE, _LOADING, _LIVE)}

TRANSITIONS: dict[TableOp, set[tuple[TableState, TableState]]] = {
    "layout": _UNCHANGED | set(product([_OUT], [_WAITING, _STALE, _LOADING, _LIVE])),
    "gap": {(_OUT, _OUT), *product([_WAITING, _STALE, _LOADING, _LIVE], [_WAITING, _STALE, _OUT])},
    "load_begin": set(product([_STALE, _LOADING, _LIVE], [_LOADING])),
    "load_end": {(_LOADING, _LIVE)},
    "note": _UNCHANGED | {(_WAITING, _STALE)},
}
"""The moves from one state to another that each kind of record may make. States belong to a table's name."""

_state_fields = attrgetter("state", "cause", "reason", "load_due", "load", "published_micros")
_RETIRED_NAMES = 20
REPLACED = GapCause.REPLACED, "another table took its name"


class TableStates:
    """Moves tables from state to state, and writes each move to the trail.

    Each method takes a table as `tables` has it now. A caller may have changed its definition (layout,
    fingerprint and so on), but never the fields that make up its state.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tables: Mapping[int, Table] = recorder.state.tables
        self.retired: dict[int, str] = {}
        """The names of the last few retired tables, in case a server error refers to one by its id."""
        self.listeners: list[Callable[[TableUpdate], None]] = []
        self.can_readers_ask: Callable[[], bool] = lambda: False
        """Whether every reader of the trail asks for the loads that it needs."""

    def named(self, name: Name) -> Table | None:
        """Return the captured table that has this name."""
        schema, table = name
        found = (t for t in self.tables.values() if t.layout.table == table and t.layout.schema == schema)
        return next(found, None)

    def add(self, table: Table, *, is_empty: bool = False) -> Table:
        """Write a table's first layout. It starts live, so the caller must add a gap if it missed rows."""
        if last_number := self._free_name(table):
            number = max(table.layout.number, last_number + 1)
            table = replace(table, layout=replace(table.layout, number=number))
        return self._write("layout", table, is_empty=is_empty)

    def update_definition(self, table: Table) -> Table:
        """Write what DDL or the catalog has changed, apart from the table's name."""
        known, layout = self.tables[table.relation_id], table.layout
        assert table.name == known.name, "only `rename` changes a name"
        if layout.number == known.layout.number:
            return known if table == known else self._write("note", table)
        changes = ", ".join(map(str, layout.changes))
        log.info("%s has layout %d%s", layout.name, layout.number, changes and f": {changes}")
        return self._write("layout", table)

    def rename(self, moves: Sequence[tuple[Table, tuple[Name, ...]]]) -> None:
        """Give tables new names, each followed by its parents' names. Several tables must form a cycle.

        First each old name gets its last gap. Then each new name gets a layout with the same columns, and a
        gap for readers that go by name. A load under way starts again, as they would have only its end.
        """
        tables = [
            self.mark_stale(table, "it was renamed during its load") if table.load else table
            for table, _ in moves
        ]
        renamed = [self._with_lineage(table, move[1]) for table, move in zip(tables, moves, strict=True)]
        for old, new in zip(tables, renamed, strict=True):
            log.info("%s is renamed to %s", old.layout.name, new.layout.name)
            ended = replace(old, state=_OUT, cause=GapCause.RENAMED, reason=renamed_to(new.layout.name))
            self._append(TableUpdate("gap", ended, self.recorder.micros, renamed_to=new.name))
        for old, new in zip(tables, renamed, strict=True):
            self._begin_name(new, old)

    def _with_lineage(self, table: Table, lineage: tuple[Name, ...]) -> Table:
        """Return the table under new names. Its layout's number is above those that both names have had."""
        schema, name = lineage[0]
        layout = replace(table.layout, schema=schema, table=name, changes=())
        earlier = self.named(lineage[0]) or self.recorder.state.departed.get(layout.name) or table
        layout = replace(layout, number=max(layout.number, earlier.layout.number) + 1)
        source = table.source and replace(table.source, schema=schema, table=name)
        fingerprint = (
            table.fingerprint if schema == table.name[0] else replace(table.fingerprint, schema_id=0)
        )
        return replace(table, layout=layout, source=source, partition_of=lineage[1:], fingerprint=fingerprint)

    def _begin_name(self, table: Table, old: Table) -> None:
        """Write the records of a table's new name. The note at the end restores its state after the gap."""
        micros, reason = self.recorder.micros, f"it was renamed from {old.layout.name}"
        state = _WAITING if table.state == _WAITING else _STALE
        by_name = replace(table, state=state, cause=GapCause.NEW_NAME, reason=reason)
        self._append(TableUpdate("layout", table, micros, renamed_from=old.name))
        self._append(TableUpdate("gap", by_name, micros, renamed_from=old.name))
        if table.state == _LIVE and not table.load_due and not self.can_readers_ask():
            table = replace(table, load_due="automatic", reason=reason)
        self._append(TableUpdate("note", table, micros))

    def mark_stale(
        self,
        table: Table,
        reason: str,
        load_due: LoadDue = "automatic",
        cause: GapCause = GapCause.MISSED_CHANGES,
    ) -> Table:
        """Tell readers that their copies need a load. One that is waiting goes on waiting."""
        return self._gap(table, _WAITING if table.state == _WAITING else _STALE, reason, load_due, cause)

    def await_publication(
        self, table: Table, reason: str, load_due: LoadDue = "automatic", *, is_joining: bool = False
    ) -> None:
        """Make a table wait until a catalog reading shows it in the publication."""
        self._gap(table, _WAITING, reason, load_due, is_joining=is_joining, published_micros=None)

    def explain_wait(self, table: Table, reason: str) -> None:
        if reason != table.reason:
            self._write("note", table, reason=reason)

    def mark_published(self, table: Table, reason: str, *, is_joining: bool = False) -> None:
        """Make a newly published table due for a load, after the next refresh where the slot needs one."""
        is_prompt = self.recorder.registration.refresh_seconds is None
        state, published = (_STALE, None) if is_prompt else (_WAITING, self.recorder.micros)
        self._gap(table, state, reason, "automatic", is_joining=is_joining, published_micros=published)

    def awaiting_refresh(self) -> list[Table]:
        return [table for table in self.tables.values() if table.published_micros]

    def restart_refresh_wait(self, table: Table) -> None:
        self._write("note", table, published_micros=self.recorder.micros)

    def end_refresh_wait(self, table: Table) -> None:
        """Let a table be loaded, now that the slot certainly streams it."""
        state = _STALE if table.state == _WAITING else table.state
        self._write("note", table, state=state, published_micros=None)

    def request_load(self, table: Table, reason: str, load_due: LoadDue) -> None:
        """Make a load due. The table keeps its state until the load begins."""
        self._write("note", table, load_due=load_due, reason=table.reason or reason)

    def begin_load(self, table: Table, *, is_optional: bool = False) -> Table:
        load = LoadProgress(requested=_is_load_requested(table))
        return self._write(
            "load_begin", table, is_optional=is_optional, state=_LOADING, load_due="", load=load
        )

    def begin_initial_load(self, table: Table) -> None:
        self._write(
            "load_begin", table, state=_LOADING, reason="initial load", load=LoadProgress(requested=True)
        )

    def advance_load(self, table: Table, load: LoadProgress) -> None:
        self._write("note", table, load=load)

    def finish_load(self, table: Table, rows: int) -> None:
        log.info("%s is live: loaded %d rows", table.layout.name, rows)
        self._write("load_end", table, state=_LIVE, cause=None, reason="", load=None)

    def retire(self, table: Table, cause: GapCause, reason: str) -> None:
        """Tell readers that a table is no longer captured, and forget it."""
        self.retired = dict([*self.retired.items(), (table.relation_id, table.layout.name)][-_RETIRED_NAMES:])
        self.forget(self._gap(table, _OUT, reason, "", cause))

    def announce_missing(self, table: Table, reason: str) -> None:
        """Tell readers of a table that cannot be captured. Like any other, it begins with a layout."""
        table = replace(table, reason=reason, cause=GapCause.INELIGIBLE)
        self._append(TableUpdate("layout", table, self.recorder.micros))
        self.retire(table, GapCause.INELIGIBLE, reason)

    def forget(self, table: Table) -> None:
        """Forget a relation id without telling readers, as for a table that a new slot adds again at once."""
        self._append(TableUpdate("forget", table, self.recorder.micros))

    def _free_name(self, table: Table) -> int:
        """Retire any other table of this name. Return its last layout number, or a renamed one's, or 0.

        Readers identify tables by name, so only one table may have it.
        """
        if (other := self.named(table.name)) and other.relation_id != table.relation_id:
            self.retire(other, *REPLACED)
            return other.layout.number
        departed = self.recorder.state.departed.get(table.layout.name)
        is_renamed = departed and departed.cause is GapCause.RENAMED
        return departed.layout.number if departed and is_renamed else 0

    def _gap(
        self,
        table: Table,
        state: TableState,
        reason: str,
        load_due: LoadDue,
        cause: GapCause = GapCause.MISSED_CHANGES,
        *,
        is_joining: bool = False,
        **more: Any,
    ) -> Table:
        if is_joining:
            log.info("%s joins, and is %s: %s", table.layout.name, state, reason)
        else:
            log.warning("%s %s is %s: %s", Code.TABLE_STALE.label, table.layout.name, state, reason)
        due = "requested" if load_due and _is_load_requested(table) else load_due
        return self._write(
            "gap", table, state=state, cause=cause, reason=reason, load_due=due, load=None, **more
        )

    def _write(
        self,
        op: TableOp,
        table: Table,
        *,
        is_empty: bool = False,
        is_optional: bool = False,
        **changes: object,
    ) -> Table:
        """Check one transition, and write it."""
        known, after = self.tables.get(table.relation_id), replace(table, **changes)
        before = _OUT
        if known and known.name == table.name:
            assert _state_fields(table) == _state_fields(known), f"outdated state of {table.layout.name}"
            before = known.state
        assert (before, after.state) in TRANSITIONS[op], f"{op} cannot make a {before} table {after.state}"
        assert (after.load is not None) == (after.state == _LOADING), "only a loading table has load progress"
        self._append(TableUpdate(op, after, self.recorder.micros, is_empty, is_optional))
        return after

    def _append(self, update: TableUpdate) -> None:
        self.recorder.write_state(update)
        for listener in self.listeners:
            listener(update)


def renamed_to(name: str) -> str:
    return f"it was renamed to {name}"


def _is_load_requested(table: Table) -> bool:
    """Whether an operator asked for the load. A gap keeps the request, so AUTORELOAD cannot refuse it."""
    return table.load_due == "requested" or bool(table.load and table.load.requested)
