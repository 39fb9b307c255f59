"""The delivery loop's stage that adds the rows and events of derived tables to the trail's.

Each derived item comes just before the item that it is made from, so a position is reached only when every
copy has its record. A derived table goes by its source's name: a rename ends it, and starts another.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing

from msgspec.structs import replace

from yb_extract.errors import Code
from yb_extract.mapping.derived_table import DerivedTable
from yb_extract.mapping.errors import RowNotMapped
from yb_extract.mapping.expressions.terms import Transaction
from yb_extract.mapping.followed_columns import after_lost_renames, following
from yb_extract.model.causes import GapCause
from yb_extract.model.derived import Derivation, source_of
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.records import Boundary, micros_from_time
from yb_extract.model.refusals import Refusal, before_load
from yb_extract.model.row_batch import RowBatch, TrailItem
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.replicat.followed_renames import FollowedRenames, latest_sibling, without_renames
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.skipping import SkippedSpan
from yb_extract.replicat.table_condition import as_gap
from yb_extract.trail import Position, TableEvent, TrailReader
from yb_extract.trail.state import Table, TableState

log = logging.getLogger(__name__)


class MappingStage:
    """Derives one session's items.

    `stored` is what the target has of each derived table. `gaps` are those that the session begins with,
    because they explain failed rows. `spans` are the transactions that it leaves out.
    """

    def __init__(
        self,
        replicat: ReplicatGroup,
        stored: dict[Name, Derivation],
        gaps: list[TableEvent],
        spans: list[SkippedSpan],
    ) -> None:
        self._replicat, self._stored, self._spans = replicat, stored, spans
        self._tables: dict[Name, dict[Name, DerivedTable]] = {}
        """The derived tables of each source that has any."""
        self._renames = FollowedRenames(replicat, stored)
        self._loads: dict[Name, Transaction] = {}
        """The time at which each source's load began, which is the commit time of its rows."""
        self._transaction: Boundary | None = None
        self._skipped = {gap.layout.qualified_name: gap.position for gap in gaps}
        """The position of each table's failed row. No row may stop it again until the load that follows."""

    def resume(self, position: Position) -> list[TrailItem]:
        """Find the sources' layouts at the target's position. Return a gap for each new or changed MAP."""
        events = self._replicat.last_events(position).items()
        latest = {name: replace(event, position=position) for name, event in events}
        self._loads |= {name: Transaction(micros_from_time(event.time)) for name, event in events}
        gaps: list[TrailItem] = []
        for event in latest.values():
            if event.state != TableState.NOT_CAPTURED:
                tables = self._compile(event, is_resumed=True)
                gaps += (self._gap(table, event) for table in tables if table.gap_reason)
        return [*gaps, *self._unmapped(latest)]

    def _unmapped(self, latest: dict[Name, TableEvent]) -> Iterator[TableEvent]:
        """End the copies that a table's own wildcard made, if a parent's MAP has taken its rows since."""
        routes = self._replicat.routes
        for name, stored in self._stored.items():
            event, route = latest.get(source_of(name)), routes.route(name)
            if not (event and route) or route.parent or (stored.since and event.position < stored.since):
                continue
            if name not in routes.copies(source_of(name), event.partition_of):
                yield _ended(DerivedTable(route, event.layout, stored), event)

    def sources_to_load(self, stale: set[Name]) -> set[Name]:
        """Return the sources of these copies. No load helps one whose MAP does not fit."""
        return {source_of(n) for n in stale if not (n in self._stored and self._stored[n].problem)}

    def derive(self, items: Iterable[TrailItem]) -> list[TrailItem]:
        """Return the items, each after those that are derived from it."""
        result: list[TrailItem] = []
        for item in items:
            if type(item) is RowBatch:
                if tables := self._tables.get(item.table):
                    self._add_rows(item, tables, result)
            elif type(item) is Boundary:
                self._transaction = item
            elif type(item) is TableEvent:
                result += self._truncates(item) if item.op == "truncate" else self._events(item)
                if item.is_for_whole_rows and not self._replicat.settings.is_kafka:
                    result += [replace(item, is_optional=True)] * (item.op == "load_begin")
                    continue
            result.append(item)
        return result

    def _add_rows(self, batch: RowBatch, tables: dict[Name, DerivedTable], result: list[TrailItem]) -> None:
        commit = self._loads.get(batch.table) if batch.op == "load" else self._commit_of(batch.position)
        for name, table in tables.items():
            if not (table.problem or batch.is_partial or name in self._skipped):
                result += self._rows(table, batch, commit)
            elif table.keeps_rows and batch.op != "load" and not self._replicat.settings.is_kafka:
                result += self._rows_before_load(table, batch, commit)

    def _rows_before_load(
        self, table: DerivedTable, batch: RowBatch, commit: Transaction | Boundary | None
    ) -> list[RowBatch]:
        """Map changes that a copy could leave to its coming load, if it did not keep rows.

        Those that the copy cannot take are discarded, so that it does not turn green without them.
        """
        if not (table.derivation.fingerprint and table.route.rule_for(batch.op)):
            return []
        cause = table.problem
        if table.filters_by(batch.erased):
            cause = "its filter reads a value that was erased when its mask changed"
        elif table.route.is_history and table.name in self._skipped:
            cause = "it came between a row that the history could not take and a load"
        if cause:
            return [replace(batch, table=table.name, refusal=before_load(cause))]
        return self._rows(table, batch, commit)

    def _rows(
        self, table: DerivedTable, batch: RowBatch, commit: Transaction | Boundary | None
    ) -> list[RowBatch]:
        """Map a batch. A row without a result is marked as refused, if REPERROR or a skip covers it."""
        try:
            return table.rows(batch, commit)
        except RowNotMapped as error:
            if len(batch.rows) > 1:
                return [rows for one in batch.single_rows() for rows in self._rows(table, one, commit)]
            [change] = batch.changes()
            problem = RowProblem(error.code, error.message, error.fix, replace(change, layout=table.layout))
            span = next((span for span in self._spans if span.has(batch.position)), None)
            if span and batch.op != "load":
                refusal = span.refusal
            elif table.name in self._skipped:
                refusal = Refusal("discard file", error.sqlstate, error.cause)
            else:
                response = table.route.failures.response_to(error.sqlstate)
                refusal = problem.refusal_under(response, error.sqlstate, error.cause)
            return [replace(batch, table=table.name, refusal=refusal)]

    def _commit_of(self, position: Position) -> Boundary | None:
        """Return the open transaction. If the session began inside it, its commit record says the same."""
        if self._transaction is None:
            reader = TrailReader(self._replicat.trail.prefix, after=position, keys=self._replicat.keys)
            with closing(reader.items_by_block()) as blocks:
                self._transaction = next((i for items in blocks for i in items if type(i) is Boundary), None)
        return self._transaction

    def _truncates(self, event: TableEvent) -> Iterator[TrailItem]:
        for table in self._tables.get(event.layout.qualified_name, {}).values():
            if (table.problem and table.route.is_history) or not table.route.rule_for("truncate"):
                continue
            if table.route.is_history:
                yield table.marker(event.position, micros_from_time(event.time), is_load=False)
            elif table.route.takes_truncates:
                yield _derived(table, event)
            else:
                message = (
                    "%s %s was truncated, and under UPDATEDELETES no row of %s shows that; SOFTDELETE would"
                )
                log.warning(
                    message, Code.TARGET_CAVEAT.label, table.source.name, display_name(*table.route.target)
                )

    def _events(self, event: TableEvent) -> Iterator[TrailItem]:
        name = event.layout.qualified_name
        earlier, is_gone = self._tables.get(name, {}), bool(event.cause and event.cause.frees_name)
        if event.op == "load_begin":
            self._loads[name] = Transaction(micros_from_time(event.time))
        tables = self._compile(event)
        for table in earlier.values():
            has_left = table.name not in self._tables.get(name, ())
            if table.route.parent and (has_left or is_gone) and not table.problem:
                reason = f"it is no longer a partition of {display_name(*table.route.parent)}"
                empty_load = replace(event, reason=reason, cause=None, is_optional=False)
                yield from self._event(table, replace(empty_load, op="load_begin", state=TableState.LOADING))
                yield _derived(table, replace(empty_load, op="load_end", state=TableState.LIVE))
            if has_left:
                yield _ended(table, event)
        for table in tables:
            if is_gone:  # the next table of this name has had no renames
                self._stored[table.name] = forgotten = without_renames(table.derivation)
                table.layout = replace(table.layout, derivation=forgotten)
            yield from self._event(table, event)
        if is_gone:
            self._tables.pop(name, None)
            self._loads.pop(name, None)

    def _event(self, table: DerivedTable, event: TableEvent) -> Iterator[TrailItem]:
        if event.state != TableState.NOT_CAPTURED and table.gap_reason:
            yield self._gap(table, event)
            if table.problem:
                return
        yield _derived(table, event)
        if event.op == "load_begin":
            if self._skipped.get(table.name, event.position) < event.position:
                del self._skipped[table.name]
            if table.route.is_history and table.route.rule_for("load"):
                yield table.marker(event.position, micros_from_time(event.time), is_load=True)

    def _gap(self, table: DerivedTable, event: TableEvent) -> TableEvent:
        reason, table.gap_reason = table.gap_reason, table.problem
        return as_gap(_derived(table, event), reason)

    def _compile(self, event: TableEvent, *, is_resumed: bool = False) -> list[DerivedTable]:
        """Bring a source's derived tables to the event's layout, and return them."""
        source, position, tables = event.layout, event.position, {}
        earlier = self._tables.pop(source.qualified_name, {})
        for name, route in self._replicat.routes.copies(source.qualified_name, event.partition_of).items():
            stored, table = self._stored.get(name), earlier.get(name)
            if not route.is_derived or (stored and stored.since and position < stored.since):
                continue  # the latter has been committed with a later layout
            is_unannounced = table and table.source != source and not source.changes
            has_lost_renames = (
                is_unannounced
                and stored
                and stored.relation_id == event.relation_id
                and after_lost_renames(route, stored, source)
            )
            if not (table and table.source.columns) or has_lost_renames:
                table = self._renames.begin(route, stored, event, is_resumed=is_resumed)
            elif table.source != source:
                table = table.after(
                    source, position, self._renames.of_new_tree(route, table.derivation, source)
                )
            tables[name] = table
            self._renames.note(table)
        if tables:
            self._tables[source.qualified_name] = tables
        return list(tables.values())


def _derived(table: DerivedTable, event: TableEvent) -> TableEvent:
    derived = replace(event, partition_of=(), renamed_from=None, renamed_to=None, relation_id=0)
    return replace(derived, layout=table.layout, made_from=replace(event, layout=table.source))


def _ended(table: DerivedTable, event: TableEvent) -> TableEvent:
    gap = as_gap(_derived(table, event), "it has joined or left a partitioned table, and goes by another MAP")
    return replace(gap, state=TableState.NOT_CAPTURED, cause=GapCause.NOT_SELECTED)


def at_trail_end(replicat: ReplicatGroup, table: Table, stored: dict[Name, Derivation]) -> list[DerivedTable]:
    """Compile a table's derived copies for its last layout, which the target may not have reached."""
    found = []
    for name, route in replicat.routes.copies(table.name, table.partition_of).items():
        if not route.is_derived:
            continue
        derivation = stored.get(name)
        sibling = (
            None if derivation and not derivation.problem else latest_sibling(route, table.layout, stored)
        )
        derived = DerivedTable(route, table.layout, derivation, sibling)
        if derived.problem and derivation and (since := derivation.since):
            for event in TrailReader(replicat.settings.trail, keys=replicat.keys).table_events():
                if (
                    event.op == "layout"
                    and event.layout.qualified_name == table.name
                    and event.position > since
                ):
                    derivation = following(route, derivation, event.layout)
            derived = DerivedTable(route, table.layout, derivation)
        found.append(derived)
    return found
