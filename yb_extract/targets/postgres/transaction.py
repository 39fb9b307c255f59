"""Manages the target's transaction: the state that commits with the rows, and extra commits around DDL.

YugabyteDB's DDL commits at once, does not see uncommitted rows, and aborts the transactions that wrote its
table. So there, no DDL runs inside a transaction. All that led to it is committed first, with the position,
and the DDL is worked out from that state and the catalog. After a crash it is worked out again.
"""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

from yb_extract.daemon.supervisor import Restart
from yb_extract.model.names import Name
from yb_extract.model.row_batch import RowBatch, TrailItem, last_position
from yb_extract.model.structure import SchemaObject, Structure
from yb_extract.postgres.dialects import YugabyteDialect
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.replicat.later_structure import SourceStructures
from yb_extract.replicat.target import StoredPosition
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.applier import Applier
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.workers import WorkerPool
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.file import newest_header

log = logging.getLogger(__name__)

TABLE_CHANGED = "a target table has changed, so the catalog is read again"


class DdlMustComeFirst(Exception):
    """DDL would split a source transaction into two commits, but can run before all of it instead."""


class EarlyLayouts:
    """Finds the layouts in a source transaction whose DDL may run before any of the transaction's rows.

    Such a layout comes before every other record of its table in the transaction, and is followed by a row
    and not by a gap. DDL on a table also changes its partitions and children, so they count as one table:
    `family` gives them all the same name. But a partition may gain columns that its relatives' rows had.
    """

    def __init__(self, family: Callable[[Name], Name], copies: dict[Name, TableCopy]) -> None:
        self._family, self._copies = family, copies
        self._used: defaultdict[Name, dict[Name, Layout | None]] = defaultdict(dict)
        """For each family, the layout of each table's rows, or None if the table had another event."""
        self._waiting: defaultdict[Name, list[TableEvent]] = defaultdict(list)
        self.found: dict[Name, list[TableEvent]] = {}

    def take_event(self, event: TableEvent, copy: TableCopy) -> None:
        name = copy.source
        is_in_place = copy.is_written and not copy.staging
        if event.op == "truncate":
            self.take_row(name)
        elif event.op == "layout" and is_in_place and self._precedes_rows(name, event.layout):
            self._waiting[name].append(event)
        else:
            self._waiting.pop(name, None)
            self._used[self._family(name)][name] = None

    def _precedes_rows(self, name: Name, layout: Layout) -> bool:
        """Tell whether the layout's DDL had run at the source before all of the family's rows so far."""
        if not (used := self._used[self._family(name)]):
            return True
        if name in used or any(change.kind != "add" for change in layout.changes):
            return False
        return all(other and _columns(other) == _columns(layout) for other in used.values())

    def take_row(self, name: Name) -> None:
        if layouts := self._waiting.pop(name, None):
            self.found[name] = layouts
        if name not in (used := self._used[self._family(name)]):
            latest = layouts[-1] if layouts else self._copies.get(name)
            used[name] = latest.layout if latest else None


def _columns(layout: Layout) -> set[tuple[str, str]]:
    return {(column.name, column.type_name) for column in layout.columns}


class TargetTransaction:
    """Commits the position, the copies and the row counts together with the rows."""

    def __init__(self, server: TargetServer, applier: Applier, copies: dict[Name, TableCopy]) -> None:
        self.server, self.connection = server, server.connection
        self.replicat, self.store, self.memory = applier.replicat, applier.store, applier.memory
        header = newest_header(self.replicat.settings.trail)
        self.trail_id = header.trail_id
        self.source_trims_numerics = bool(header.source and header.source.product == YugabyteDialect.product)
        self._stored_counts: dict[Name, RowChecksum | None] = dict(applier.own_rows)
        self._is_indivisible = False
        self.applier = applier
        self.dialect = server.dialect
        self.copies = copies
        self.workers: WorkerPool | None = None
        """The connections of APPLY_PARALLELISM, if that is over 1."""
        self.tables: dict[Name, TargetTable] = {}
        """The target's catalog, as it was last read."""
        self.prepared: set[Name] = set()
        """The target tables that were read together for this transaction, and need not be read again."""
        self.found_empty: set[Name] = set()
        """Those of `prepared` that had no rows, and that we have not begun to write since."""
        self.spent_permits: set[Name] = set()
        """The copies whose finished load has used up any permission to replace rows, until that is stored."""
        self.send_rows: Callable[[], Awaitable[None]] = applier.wait
        """Sends the rows that the target has gathered. They must precede any DDL and any commit."""
        self.changed: set[Name] = set()
        """The copies whose state is yet to be stored."""
        self.touched: set[Name] = set()
        """The source tables that have rows in the transaction."""
        self.reached: Position | None = None
        """The position of the last record in the transaction."""
        self.derived_rows: dict[Name, RowBatch] = {}
        """Each derived table's last rows in the transaction. They come before the record that they are from.

        So a commit may have them, and yet not be able to store their position.
        """
        self.is_inside_source_transaction = False
        self.early = EarlyLayouts(self._family, copies)
        self.before_shared_ddl: Callable[[TableCopy, TargetTable], Awaitable[bool]] | None = None
        """Detaches a table's former relatives before its columns change. It says if the table has changed."""
        self.shared_ddl_structure = Structure()
        """The structure that `before_shared_ddl` found for that change. It may lie beyond `newest`."""
        self.structures = SourceStructures()
        self.before_loosening: list[Callable[[], Awaitable[None]]] = []
        """Callbacks that run between source transactions, whenever `structures.newest` has changed."""
        self.provide: Callable[[Iterable[SchemaObject]], Awaitable[None]]
        """Has the target get these objects of `structures.newest`. The `StructureFollower` sets it."""
        self.provide_types: Callable[[Name, Iterable[str]], Awaitable[None]]
        """Does the same for columns' types, or raises `NeedsLaterStructure`."""
        self.linked_source: Callable[[str], SchemaObject | None]
        """Returns the source's object that the target's object of this id is linked to."""

    def _family(self, name: Name) -> Name:
        copy = self.copies.get(name)
        if copy and copy.target in self.tables:
            return self.tables[copy.target].root
        return name

    async def read_tables(self, names: list[Name]) -> None:
        """Read these tables from the catalog again."""
        found = await catalog.read_tables(
            self.connection, self.dialect, names, source_trims_numerics=self.source_trims_numerics
        )
        for name in names:
            self.tables.pop(name, None)
        self.tables |= found

    def forget_prepared(self) -> None:
        self.prepared, self.found_empty = set(), set()

    def take_spent_permits(self) -> list[str]:
        """Build the statement, if one is needed, that stores `spent_permits`."""
        spent, self.spent_permits = self.spent_permits, set()
        return [self.store.write_permits(spent, may_replace=False)] if spent else []

    def members(self, table: TargetTable) -> list[tuple[TableCopy, TargetTable]]:
        """Return the copies, with their tables, that share this table's root. Its own is among them."""
        tables = (
            (copy, self.tables[copy.target]) for copy in self.copies.values() if copy.target in self.tables
        )
        return [(copy, member) for copy, member in tables if member.root == table.root]

    @property
    def _would_split(self) -> bool:
        return self.is_inside_source_transaction and bool(self.touched)

    async def before_ddl(self, copy: TableCopy) -> None:
        """Prepare for one DDL statement, by a commit if the server's DDL is not transactional.

        The copy must already contain all that a retry of the statement needs to know.
        """
        self.changed.add(copy.source)
        if self.dialect.has_transactional_ddl:
            await self.send_rows()
            await self.applier.begin()
            return
        if self._would_split:
            if copy.source in self.early.found:
                raise DdlMustComeFirst
            log.warning("a source transaction is committed in two parts, around DDL for %s", copy.layout.name)
        await self.commit()

    async def before_scan(self) -> None:
        """Commit where snapshots expire, so that each step of a scan has one of its own."""
        if self.dialect.expires_snapshots and not self._would_split:
            await self.commit()

    def reach(self, item: TrailItem | None) -> None:
        """Note the last item that has been applied, so that the next commit stores its position."""
        if item is not None:
            self.reached = last_position(item)

    def note_rows(self, name: Name) -> None:
        self.touched.add(name)
        self.early.take_row(name)

    async def run(self, statements: list[str]) -> list[int]:
        """Run statements in the transaction, and return their row counts."""
        await self.applier.begin()
        return [count or 0 for count in await self.connection.execute(";\n".join(statements).encode())]

    async def attempt(self, statements: list[str]) -> list[int] | ServerError:
        """Like `run`, but if a row is refused, undo the statements and return the error."""
        try:
            return (await self.run(["SAVEPOINT attempt", *statements, "RELEASE attempt"]))[1:-1]
        except ServerError as error:
            if not is_about_a_row(error):
                raise
            await self.connection.query("ROLLBACK TO attempt; RELEASE attempt")
            return error

    def forbid_step_commits(self) -> None:
        """On PostgreSQL, keep `step` from committing until the delivery loop has."""
        self._is_indivisible = self.dialect.has_transactional_ddl

    async def step(self, copy: TableCopy) -> None:
        """Save the progress of a long job, and open the transaction for its next step."""
        self.changed.add(copy.source)
        if self.dialect.expires_snapshots or not (self._is_indivisible or self._would_split):
            await self.commit()
        await self.applier.begin()

    async def commit(self) -> None:
        """Commit the rows with the position and the changed copies. Raise `Restart` if a table has changed.

        The tables are checked last, when our own locks keep their indexes as they are.
        """
        await self.send_rows()
        await self.applier.wait()
        store, own_rows = self.store, self.applier.own_rows
        reached = self.reached and StoredPosition(self.trail_id, self.reached)
        statements = [store.write_position(reached)] if reached else []
        statements += self.take_spent_permits()
        for name, batch in self.derived_rows.items():
            if self.reached is None or self.reached < last_position(batch):
                self.copies[name].taken_until = last_position(batch)
                self.changed.add(name)
        if self.changed:
            statements.append(store.write_copies(self.copies[name] for name in self.changed))
        counts = {
            name: own_rows.get(name)
            for name in self.changed | self.touched
            if own_rows.get(name) != self._stored_counts.get(name)
        }
        if counts:
            statements.append(store.write_own_rows(counts))
        targets = (self.copies[name].target for name in self.touched if not self.copies[name].staging)
        written = [self.tables[target] for target in targets if target in self.tables]
        unchanged = (catalog.count_unchanged(written), len(written)) if written else None
        if not await self.applier.commit(statements, unchanged):
            raise Restart(TABLE_CHANGED)
        self._stored_counts |= counts
        self.changed.clear()
        self.touched.clear()
        self.derived_rows.clear()
        self.forget_prepared()
        self.reached, self._is_indivisible = None, False
        self.early = EarlyLayouts(self._family, self.copies)
