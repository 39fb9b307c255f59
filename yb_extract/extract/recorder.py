"""Appends an Extract's output to the trail's buffer: transactions, loaded rows and state.

Every change to the Extract's state is also a record in the trail, so the two can never disagree.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from yb_extract.fs import SpillFile
from yb_extract.model.names import Name
from yb_extract.model.structure import Structure
from yb_extract.postgres.replication import pgoutput
from yb_extract.trail import format as fmt
from yb_extract.trail.buffer import BLOCK_BYTES, TrailBuffer
from yb_extract.trail.state import (
    Choices,
    Progress,
    Registration,
    RegistrationUpdate,
    StateUpdate,
    StructureUpdate,
    Table,
    TableState,
    TrailState,
)

_FRAMED_TRANSACTION = fmt.RECORD_LENGTH.pack(fmt.TRANSACTION.size)
_NO_TRANSACTION = b"-"
"""`unwritten_begin` between transactions. Not empty, so a stray row reaches the check in `write_begin`."""
_KEPT, _MAY_BE_DROPPED = range(2)
"""What FILTERTABLE may do with a record in the spill file."""
_OPERATIONS = {
    fmt.INSERT: "insert",
    fmt.UPDATE: "update",
    fmt.DELETE: "delete",
    fmt.TRUNCATE: "truncate",
    fmt.LOAD: "load",
}


@dataclass(slots=True)
class RowCounter:
    """Counts one kind of record of one table. `rows` and `size_bytes` are those of the open transaction."""

    touched: list["RowCounter"] = field(repr=False, compare=False)
    """The counters of the open transaction, which this one joins at its first row."""
    rows: int = 0
    size_bytes: int = 0
    durable_rows: int = 0
    durable_bytes: int = 0


class Recorder:
    """Keeps the Extract's state, and writes it to the buffer in order with the rows.

    Only `TableStates` may give it an update of a table. With FILTERTABLE, a transaction's records wait in
    `spill` until its commit, since its very last change may be the one that drops it.
    """

    def __init__(self, state: TrailState, progress: Progress, spill: SpillFile | None = None) -> None:
        self.state = state.copy()
        self.buffer = TrailBuffer(progress)
        self.spill = spill
        self.is_filtered = False
        """Whether the open transaction has changed a FILTERTABLE table."""
        self.resumed = progress
        """The position at which the trail ended when this recorder was created."""
        self.micros = progress.commit_micros
        """The commit time that the stream has reached."""
        self.in_transaction = False
        self.transaction = (0, 0, 0)
        """The commit LSN, commit time and xid of the latest transaction that was new to the trail."""
        self.unwritten_begin = _NO_TRANSACTION
        """The open transaction's first record. It is empty once written."""
        self.written_xids = deque[int](maxlen=0)
        """Gets each transaction that has records. It keeps none, unless `NameGuard` replaces it."""
        self._counters: dict[tuple[Name, int], RowCounter] = {}
        self._touched: list[RowCounter] = []
        self._not_yet_durable: deque[tuple[int, RowCounter, int, int]] = deque()

    @property
    def registration(self) -> Registration:
        assert self.state.registration, "only a registered Extract runs"
        return self.state.registration

    def set_registration(self, registration: Registration | None) -> None:
        if registration != self.state.registration:
            self.write_state(RegistrationUpdate(registration))

    def set_choices(self, choices: Choices) -> None:
        if choices != self.state.choices:
            self.write_state(choices)

    def set_structure(self, structure: Structure) -> None:
        """Write how the structure has changed, if it has. No transaction may be open."""
        known = self.state.structure
        if structure != known:
            changed = {id: new for id, new in structure.objects.items() if known.objects.get(id) != new}
            removed = tuple(id for id in known.objects if id not in structure.objects)
            update = StructureUpdate(replace(structure, objects=changed), removed, self.micros)
            self.state.apply(update)
            self.buffer.update_alone(update)

    def write_state(self, update: StateUpdate) -> None:
        self.state.apply(update)
        if self.spill and not self.spill.is_empty:  # keeps it in order with the spilled rows
            self.spill.add(fmt.encode_state_update(update), _KEPT)
        else:
            self.buffer.update(update)

    def begin(self, lsn: int, micros: int, xid: int) -> bool:
        """Open a transaction. Returns False if the trail has it already, so that nothing is to be written."""
        self.in_transaction = True
        if self._touched:  # not at the commit, because a load writes its rows after its heartbeat's commit
            self._close_counts()
        if lsn <= self.buffer.progress.commit_lsn:
            return False
        self.transaction, self.micros = (lsn, micros, xid), micros
        self.unwritten_begin = _FRAMED_TRANSACTION + fmt.TRANSACTION.pack(fmt.BEGIN, lsn, micros, xid)
        return True

    def write_begin(self) -> None:
        """Write the begin record. It waits for the first row, so that an empty transaction leaves nothing."""
        if not self.in_transaction:
            raise pgoutput.violation("a row outside a transaction")
        if self.unwritten_begin:
            self.written_xids.append(self.transaction[2])
            self.buffer.records += self.unwritten_begin
            self.unwritten_begin = b""

    def write_change(self, table: Table, record: bytes | memoryview) -> RowCounter | None:
        """Write and count a change. With FILTERTABLE, spill it until the commit, and return None.

        A loading table's changes are never filtered, because the new copy would lack them for good.
        """
        if self.spill and table.state != TableState.LOADING:
            if not self.is_filtered:
                self.spill.add(bytes(record), _MAY_BE_DROPPED)
            return None
        self.write_records([record])
        return self.count_change(table, record)

    def write_records(self, records: Iterable[bytes | memoryview]) -> None:
        """Write records of the open transaction that FILTERTABLE must not drop."""
        for record in records:
            if self.spill and not self.spill.is_empty:
                self.spill.add(bytes(record), _KEPT)
            else:
                self.write_begin()
                self.buffer.append(record)

    def drain_spill(self) -> bool:
        """Move about one block of spilled records to the buffer. Returns whether the spill is now empty."""
        assert self.spill
        for record, may_be_dropped in self.spill.take(BLOCK_BYTES):
            if may_be_dropped and self.is_filtered:
                continue
            if record[0] == fmt.STATE:
                self.buffer.update(fmt.decode_state_update(record[1:]))
                continue
            self.write_begin()
            self.buffer.append(record)
            if may_be_dropped and (table := self.state.tables.get(pgoutput.relation_id(record))):
                self.count_change(table, record)
        if self.spill.is_empty:
            self.is_filtered = False
        return self.spill.is_empty

    def commit(self, resume_lsn: int) -> None:
        """Close the transaction. Once it is durable, the server may be told of `resume_lsn`."""
        lsn, micros, xid = self.transaction
        if not self.unwritten_begin:
            self.buffer.records += _FRAMED_TRANSACTION + fmt.TRANSACTION.pack(fmt.COMMIT, lsn, micros, xid)
        self.in_transaction, self.unwritten_begin = False, _NO_TRANSACTION
        self.buffer.mark_boundary(Progress(resume_lsn, lsn, micros))

    def pass_transaction(self) -> None:
        """Close a transaction that was resent or skipped, without advancing the trail's position."""
        self.in_transaction = False

    def advance_to(self, server_lsn: int) -> None:
        """Advance to a keepalive's LSN, if no transaction is open: then all before that LSN has arrived."""
        progress = self.buffer.progress
        if server_lsn > progress.resume_lsn and not self.in_transaction:
            self.buffer.mark_boundary(Progress(server_lsn, progress.commit_lsn, progress.commit_micros))

    def write_loaded(self, table: Table, payloads: list[fmt.Payload], rows: int) -> None:
        for payload in payloads:
            self.buffer.append_packed(payload)
        self._count(table, fmt.LOAD, rows, sum(payload.raw_bytes for payload in payloads))

    def count_change(self, table: Table, record: bytes | memoryview) -> RowCounter:
        return self._count(table, record[0], 1, 0 if record[0] == fmt.TRUNCATE else len(record))

    def durable_counts(self, durable_lsn: int) -> dict[Name, dict[str, int]]:
        """Return each table's rows by operation, and their bytes before compression, up to that commit.

        Rows count only once their transaction is durable, because the server sends any other one again.
        """
        if not self.in_transaction:
            self._close_counts()
        while self._not_yet_durable and self._not_yet_durable[0][0] <= durable_lsn:
            _, counter, rows, size_bytes = self._not_yet_durable.popleft()
            counter.durable_rows += rows
            counter.durable_bytes += size_bytes
        found: dict[Name, dict[str, int]] = {}
        for (table, kind), counter in self._counters.items():
            counts = found.setdefault(table, dict.fromkeys([*_OPERATIONS.values(), "bytes"], 0))
            counts[_OPERATIONS[kind]] = counter.durable_rows
            counts["bytes"] += counter.durable_bytes
        return found

    def _count(self, table: Table, kind: int, rows: int, size_bytes: int) -> RowCounter:
        if not (counter := self._counters.get((table.name, kind))):
            counter = self._counters[table.name, kind] = RowCounter(self._touched)
        if not counter.rows:
            self._touched.append(counter)
        counter.rows += rows
        counter.size_bytes += size_bytes
        return counter

    def _close_counts(self) -> None:
        commit_lsn = self.buffer.progress.commit_lsn
        while self._touched:
            counter = self._touched.pop()
            self._not_yet_durable.append((commit_lsn, counter, counter.rows, counter.size_bytes))
            counter.rows = counter.size_bytes = 0
