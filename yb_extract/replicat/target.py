"""The contract between the delivery loop and a target. tests/targets/test_contract.py holds each to it.

A `Target` is one session. The loop calls `open` once; then `deliver`, `commit` and `idle`, one at a time;
and at last `close`, whatever happened. `describe` may be called at any moment.

**Order.** `deliver` gets every record after the stored position once, in the trail's order, unmapped tables
included. A target may reorder or combine changes only if each commit shows what the trail's order would.

**Atomicity.** `commit` makes all that was delivered durable and visible together with the position, or none
of it. So after any crash the target alone says where to go on, and the loop keeps no state that matters. The
loop commits only between source transactions, when `commit_policy` says so. A target may also commit by
itself, with the position that it has reached, where its server cannot do otherwise: YugabyteDB's DDL, long
merges, and many new tables. Only then can a stored position lie inside a source transaction. With
APPLY_PARALLELISM it commits load rows by itself too.

**Fencing.** Of two processes with one name, the one that first opened later wins. Once its `open` has
returned, the older one can commit nothing, and that one's next `open` raises `Code.OTHER_REPLICAT`.
`ProcessMemory` tells a process that reconnects from one that is new.

**Retries.** A target never repeats a write. After any exception the session is closed, and a new one starts
from the stored position, which also settles a commit whose answer was lost. The exception says when:

- `Restart`: at once, because the session's knowledge is out of date.
- `TransientError`: after a pause.
- `RowProblem`: at once, to commit all before that row's transaction. If the row fails again, and neither a
  later structure nor a later gap explains it, the Replicat stops.
- `NeedsLaterStructure`: once the trail's next structure is in `ProcessMemory`. Without one, it stops.
- `Sealed`: never. A cut-over has ended the delivery, and the process goes on only to watch the old source.
- Any other `YbxError` stops the Replicat.

An error may come from a later call than the one that delivered its cause, at the latest from `commit`.

**Gaps.** A target keeps a `TableCondition` for each mapped table, moves it by that class's rule, and
commits it with the position. It may skip a stale table's rows, and must not report that table as live. A
load replaces the table's rows. The loop may add gaps that the trail lacks. Such a gap has the position of a
record that is still to come, so that position must not be stored as reached.

**Refused rows.** A `RowBatch` with a `refusal` is not applied. It is kept where the refusal says, and its
table is not right from then on. Only a target that `KeepsRefusedRows` gets any.

**Derived tables.** Their items come just before the record that they are made from, and have its position,
which only that record reaches. A target that commits in between must not take their rows a second time.
"""

import logging
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from msgspec import Struct

from yb_extract.daemon.monitoring.status import Status
from yb_extract.daemon.state_folder import Proof, Retry
from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import Derivation
from yb_extract.model.names import Name
from yb_extract.model.row_batch import TrailItem
from yb_extract.replicat.escapes import Escapes
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.replicat.later_structure import LookAhead
from yb_extract.replicat.skipping import SkippedSpan
from yb_extract.trail import Position

log = logging.getLogger(__name__)


class Sealed(YbxError):
    """A cut-over has sealed this Replicat, so it may never write to its target again."""

    def __init__(self, replicat: str) -> None:
        message = f"{replicat} was sealed by a cut-over, so nothing from the old source may reach its target"
        super().__init__(
            Code.SEALED, message, "if that was a rehearsal, `yb-extract unregister NAME --unseal`"
        )


class StoredPosition(Struct, frozen=True):
    """The last record that a target has committed."""

    trail_id: str
    position: Position


class CommitPolicy(Struct, frozen=True):
    """When a target wants a commit. It also gets one on both sides of a table event."""

    most_records: int
    isolates_transactions: bool
    """Whether a source transaction that spans blocks, or holds a failed row, gets a commit of its own."""
    groups_table_events: bool = False
    """Whether table events and load rows share a commit when no source transaction lies between them."""
    most_seconds: float = 1


class RowCounts:
    """Counts rows by table and operation. What is rolled back is never counted."""

    def __init__(self) -> None:
        self.committed: defaultdict[Name, Counter[str]] = defaultdict(Counter)
        self._pending: defaultdict[Name, Counter[str]] = defaultdict(Counter)

    def add(self, table: Name, what: str, count: int = 1) -> None:
        """Add to the open transaction's count. `what` is an operation, collision, discard or bytes."""
        if count:
            self._pending[table][what] += count

    def commit(self) -> None:
        for table, counts in self._pending.items():
            self.committed[table].update(counts)
        self._pending.clear()

    def roll_back(self) -> None:
        self._pending.clear()


@dataclass
class ProcessMemory:
    """What passes from one session of a process to the next. A target may add fields in a subclass."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies this process in its claim on the target."""
    has_claimed: bool = False
    counts: RowCounts = field(default_factory=RowCounts)
    warned: set[str] = field(default_factory=set)
    look_ahead: LookAhead = field(default_factory=LookAhead)
    refused_transaction: SkippedSpan | None = None
    """The last transaction that REPERROR has left out."""
    escapes: Escapes | None = None

    def warn_once(self, warning: YbxError) -> None:
        """Log a warning, unless an earlier session has."""
        if warning.message not in self.warned:
            self.warned.add(warning.message)
            log.warning("%s", warning)


class Target(Protocol):
    """One session with a target. It is made from the Replicat and the last session's `memory`, if any."""

    commit_policy: CommitPolicy

    @property
    def memory(self) -> ProcessMemory: ...

    async def open(self) -> StoredPosition | None:
        """Connect, fence off every older process of this Replicat, and return the stored position."""

    async def deliver(self, items: list[TrailItem]) -> None:
        """Add items to the open transaction, and begin one if need be."""

    async def commit(self, stored: StoredPosition) -> None:
        """Commit all that was delivered, with its position."""

    async def idle(self) -> None:
        """Do any upkeep. It is called several times a second while there is nothing to deliver or commit."""

    def missing_loads(self) -> set[Name]:
        """Return the mapped tables that only a load can make whole."""

    def derivations(self) -> dict[Name, Derivation]:
        """Return what is stored of each mapped derived table: the `derivation` of its last event's layout."""

    async def close(self) -> None:
        """Abandon what is not committed, and disconnect."""

    def describe(self, status: Status) -> None:
        """Fill in `target`, `tables`, `waiting_for` and `warnings`."""


@runtime_checkable
class FollowsStructure(Protocol):
    """A target that is also delivered the trail's `StructureEvent`s."""

    async def finish_structure(self) -> None:
        """Build all that is still due, before `--until-caught-up` ends."""

    def lifts_constraint(self, problem: RowProblem) -> bool:
        """Tell whether the next session will drop a constraint of the source that has refused this row."""


@runtime_checkable
class KeepsRefusedRows(Protocol):
    """A target that counts the changes which each copy lacks."""

    async def serve(self, request: Retry | Proof) -> None:
        """Carry out a request, and commit. It is called only while nothing else is uncommitted."""
