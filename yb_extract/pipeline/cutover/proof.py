"""Proves that the target has the source's rows, and keeps that proof for the next run.

A proof says that some tables were equal, apart from the rows that the trail changes after its position. So
the next run compares only those rows, by key. A table is compared in full again if the trail has any event
for it, or if its fingerprint has changed, as it does when somebody else writes to the target.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError, privacy
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import RowBatch
from yb_extract.pipeline.compare import coverage
from yb_extract.pipeline.compare.comparison import compare_tables
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.compare.plan import images
from yb_extract.pipeline.compare.progress import CompareProgress
from yb_extract.pipeline.compare.results import Key, TableResult
from yb_extract.pipeline.compare.scratch import Scratch, open_scratch
from yb_extract.pipeline.cutover.barrier import read_position
from yb_extract.pipeline.cutover.steps import counted
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.source_server import SourceServer
from yb_extract.targets.postgres.checkpoint import REPLICATS, CheckpointStore
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.cutover_state import Proof, ProvenTable
from yb_extract.targets.postgres.mapped_tables import MappedTable, read_mapped_tables
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.write_watch import WriteWatch
from yb_extract.trail import Position, TableEvent, TrailReader
from yb_extract.trail.file import newest_header

_KEYS_IN_A_LOOK_UP = 200
# A look-up by key costs about as much as this many rows of a scan.
_ROWS_FOR_A_KEY = 25
_FEW_KEYS = 1000
_GROWTH = {"insert": 1, "delete": -1}
_MOST_LISTED = 3


class ChangedKeys:
    """The keys of the rows that the trail has changed since a proof. They are kept on disk."""

    def __init__(self, scratch: Scratch, proven: dict[Name, ProvenTable]) -> None:
        self._scratch, self._database = scratch, scratch.database
        self._numbers = {name: number for number, name in enumerate(proven)}
        self.proven = proven
        """The tables whose proof still holds."""
        self.counts: Counter[Name] = Counter()
        self.growth: Counter[Name] = Counter()
        """How many rows each table has gained since it was counted."""
        self._database.execute(
            "CREATE TABLE changed (owner INTEGER, id BLOB, key BLOB, PRIMARY KEY (owner, id)) WITHOUT ROWID"
        )

    async def read(self, facts: PipelineFacts, after: Position, until: Position) -> None:
        """Read a part of the trail. If it is no longer there, no proof holds."""
        try:
            with closing(
                TrailReader(
                    facts.replicat.settings.trail, after=after, keys=facts.replicat.keys
                ).items_by_block()
            ) as blocks:
                for item in (item for items in blocks for item in items):
                    if item.position > until or not self.proven:
                        return
                    if isinstance(item, TableEvent):
                        self.proven.pop(item.layout.qualified_name, None)
                    elif isinstance(item, RowBatch) and item.table in self.proven:
                        self._add(facts, item, until)
                        await asyncio.sleep(0)
        except YbxError as error:
            if error.code not in (Code.TRAIL_FILE_MISSING, Code.POSITION_INVALID):
                raise
            self.proven.clear()

    def _add(self, facts: PipelineFacts, batch: RowBatch, until: Position) -> None:
        name, proven = batch.table, self.proven[batch.table]
        route = facts.replicat.routes.route(name)
        columns, keys = route.mapping(batch.layout).key if route else (), set()
        for change in batch.changes():
            keys |= {tuple(map(row.get, columns)) for row in images(change)}
            if proven.counted_at and proven.counted_at < change.position <= until:
                self.growth[name] += _GROWTH.get(batch.op, 0)
        rows = (
            (self._numbers[name], self._scratch.key_id(key), self._scratch.sealed_key(key)) for key in keys
        )
        self.counts[name] += self._database.executemany(
            "INSERT OR IGNORE INTO changed VALUES (?, ?, ?)", rows
        ).rowcount
        is_scan_quicker = (
            proven.rows is not None and self.counts[name] > _FEW_KEYS + proven.rows / _ROWS_FOR_A_KEY
        )
        if is_scan_quicker or not columns or any(None in key for key in keys):
            del self.proven[name]

    def batches(self, name: Name) -> Iterator[list[Key]] | None:
        """Return the table's changed keys, or None if all its rows must be compared."""
        if name not in self.proven:
            return None
        found = self._database.execute("SELECT key FROM changed WHERE owner = ?", [self._numbers[name]])
        batches = iter(lambda: found.fetchmany(_KEYS_IN_A_LOOK_UP), [])
        return ([self._scratch.opened_key(key) for [key] in batch] for batch in batches)


@dataclass
class RowProof:
    """One comparison of all copied tables, which uses an earlier proof where that holds."""

    facts: PipelineFacts
    source: SourceServer
    target: TargetServer
    results: list[TableResult] = field(default_factory=list)
    tables: dict[Name, TargetTable] = field(default_factory=dict)
    """The target table of each source table."""
    rows: dict[Name, int] = field(default_factory=dict)
    """The row counts that are known without a scan. They hold while the source is quiet."""
    compared_keys: int = 0
    new_proof: Proof | None = None

    def __post_init__(self) -> None:
        self._watch = WriteWatch(self.target, self.facts.replicat.name)
        self._pairs: list[MappedTable] = []
        self._fingerprints: dict[Name, str] = {}

    @property
    def compared_in_full(self) -> list[TableResult]:
        return [result for result in self.results if result.source_rows is not None]

    async def read_tables(self) -> None:
        self._pairs = await read_mapped_tables(
            self.facts.replicat, self.target, coverage.comparable_tables(self.facts)
        )
        self.tables = {pair.source.name: pair.table for pair in self._pairs if pair.table}

    async def watch_target(self) -> dict[Name, ServerError]:
        """Start recording others' writes to the target. Return the tables for which that is not possible."""
        return await self._watch.add(table.oid for table in self.tables.values())

    async def _read_fingerprints(self) -> dict[Name, str]:
        watched = await self._watch.read_fingerprints(table.oid for table in self.tables.values())
        return {
            pair.source.name: hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
            for pair in self._pairs
            if pair.table and pair.table.oid in watched
            for parts in [
                (watched[pair.table.oid], pair.source.relation_id, pair.source.layout.number, pair.route)
            ]
        }

    async def find_target_writes(self) -> list[YbxError]:
        """Return an error if somebody else has changed a target table since the comparison began."""
        now = await self._read_fingerprints()
        names = (
            self.tables[name].display_name for name, was in self._fingerprints.items() if now.get(name) != was
        )
        if not (changed := ", ".join(names)):
            return []
        message = f"somebody else has changed {changed} on the target during the cut-over"
        return [
            YbxError(Code.TARGET_NOT_READY, message, "keep other clients off the target, and run this again")
        ]

    async def compare(self, earlier: Proof | None, progress: CompareProgress, *, counts_rows: bool) -> None:
        """Compare the tables. `counts_rows` spends a scan on the row counts, which a fall-back needs."""
        facts, trail_id = self.facts, newest_header(self.facts.replicat.settings.trail).trail_id
        self._fingerprints = await self._read_fingerprints()
        # A table whose changes the Extract may skip can differ without a trace in the trail.
        provable = {p.source.name for p in self._pairs if not facts.eligibility.skips_changes(p.source)}
        position = await read_position(facts.replicat, self.target)
        proven = {
            table.source: table
            for table in (earlier.tables if earlier and earlier.trail_id == trail_id else ())
            if table.source in provable and table.fingerprint == self._fingerprints.get(table.source)
        }
        with open_scratch() as scratch:
            keys = ChangedKeys(scratch, proven if position else {})
            if earlier and position and proven:
                await keys.read(facts, earlier.position, position)
            self.results = await compare_tables(
                facts, self.source, self.target, lambda _: True, _MOST_LISTED, progress, keys.batches
            )
        if position is None:
            return
        has_stood_still, tables = await read_position(facts.replicat, self.target) == position, []
        for result in (result for result in self.results if result.is_equal and result.name in self.tables):
            table = ProvenTable(result.name, self._fingerprints.get(result.name, ""))
            if result.target_rows is None:
                self.compared_keys += keys.counts[result.name]
                was = keys.proven[result.name]
                if was.rows is not None and was.counted_at:
                    rows = was.rows + keys.growth[result.name]
                    table = replace(table, rows=rows, counted_at=max(was.counted_at, position))
            elif has_stood_still:
                table = replace(table, rows=result.target_rows, counted_at=position)
            elif counts_rows:
                table = await self._counted(table)
            if (rows_now := table.rows if result.target_rows is None else result.target_rows) is not None:
                self.rows[result.name] = rows_now
            tables += [table] if table.fingerprint and result.name in provable else []
        self.new_proof = Proof(trail_id, position, tuple(tables))

    async def _counted(self, table: ProvenTable) -> ProvenTable:
        """Count the rows in the same snapshot as the Replicat's position."""
        is_ours = CheckpointStore(self.target.connection, self.facts.replicat.name).is_ours
        query = f"SELECT (SELECT position FROM {REPLICATS} WHERE {is_ours}), count(*)"
        with suppress(ServerError):  # on YugabyteDB the snapshot may expire
            [[position, rows]] = await self.target.connection.query(
                f"{query} FROM {self.tables[table.source].only_name}"
            )
            return replace(table, rows=int(rows or 0), counted_at=Position.parse(position or ""))
        return table

    def problems(self) -> list[YbxError]:
        """Return an error for each table that `compare` would not call equal."""
        errors, compare = [], f"`yb-extract compare {self.facts.replicat.name}"
        for result in self.results:
            name = display_name(*result.name)
            fix = result.fix.replace("--repair", f"{compare} --repair`").replace(
                "compare again", "run this again"
            )
            if result.not_compared:
                errors.append((f"{name} was not compared, because {result.not_compared}", fix))
            elif result.differing_rows:
                first = "; ".join(
                    f"{row.kind} {privacy.shown(_shown(row.key))}" for row in result.differences
                )
                errors.append(
                    (f"{name} differs in {counted(result.differing_rows, 'row')}, such as: {first}", fix)
                )
            errors += [
                (f"{name}: {problem.message}", problem.sql or problem.fix) for problem in result.problems
            ]
        return [YbxError(Code.TARGET_NOT_READY, message, fix or f"see {compare}`") for message, fix in errors]


def _shown(key: dict[str, str | None]) -> str:
    return f"({', '.join(f'{display_name(name)}={value and value[:40]!r}' for name, value in key.items())})"
