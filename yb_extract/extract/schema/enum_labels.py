"""Detects rows in the trail that use a new enum label under a name that has since been changed.

The catalog keeps no trace of a rename, so a label that is made, used and renamed between two readings looks
like one that was only made. The same goes for a new composite type. So when a reading shows either, the rows
that the trail got since the reading before are read again, and the server checks that it accepts them.
That is done again for each transaction that was writing the table at the time, when it has ended.

A `reg*` value prints an object's name, so it is checked in the same way. Where an object was renamed or
dropped, the source is also searched for a row that names it.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from msgspec.structs import replace

from yb_extract.errors import Retry, YbxError
from yb_extract.extract.schema.catalog_poller import CatalogPoller
from yb_extract.extract.stream.barrier import Barrier
from yb_extract.extract.table_states import TableStates
from yb_extract.model.records import Change, Record, TableEvent
from yb_extract.model.row_batch import as_records
from yb_extract.postgres import sql
from yb_extract.postgres.catalog import object_names, queries
from yb_extract.postgres.catalog.tables import CatalogColumn, CatalogTable
from yb_extract.postgres.chunks.transactions import read_writers
from yb_extract.postgres.errors import ServerError
from yb_extract.trail import format as fmt
from yb_extract.trail.decoder import BlockDecoder
from yb_extract.trail.file import TrailFile
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.state import Table, TrailState

_RENAMED = "an enum label, a composite type or an object's name may have changed after its rows first used it"
_NAMES_CHANGED = "an object that its rows may name was renamed or dropped"
_SEARCH_TIMEOUT = "60s"
_UNQUOTED = str.maketrans("", "", '"\\')
_UNREADABLE = "it uses a new enum label or type, and the rows that may have an earlier name of it are gone"
_BATCH_CHARACTERS = 1 << 20
_POLL_SECONDS = 0.5
FileLine = tuple[int, int]
"""A trail file's number, and an offset in it."""
Values = defaultdict[int, set[str]]
"""The distinct values that were found, by column number."""
BlockFinding = Literal["rows", "fresh start", "rename"]
"""A load or a TRUNCATE is a fresh start. The rows before a rename have another name, and go unchecked."""


@dataclass
class LabelChecker:
    """Checks the tables that a catalog reading has flagged with `unchecked_micros`."""

    trail: TrailLocation
    states: TableStates
    barrier: Barrier
    poller: CatalogPoller
    _open: dict[int, tuple[tuple[int, ...], set[int]]] = field(default_factory=dict)
    """The checked ids and the open writers of each table to check again when those writers end."""

    def is_owed(self, table: Table) -> bool:
        """Whether the table needs a check that does not wait for an application's transaction."""
        ids, _ = self._open.get(table.relation_id, (None, None))
        return table.unchecked_micros is not None and ids != table.unchecked_ids

    async def run(self) -> None:
        """Check and unflag each flagged table. It gets a gap if the server no longer accepts its values."""
        await self.poller.has_caught_up.wait()
        while True:
            for table in [t for t in self.states.tables.values() if t.unchecked_micros is not None]:
                await self._check(table)
            await asyncio.sleep(_POLL_SECONDS)

    async def _check(self, table: Table) -> None:
        relation_id, doubt, writers = table.relation_id, None, set[int]()
        if (entry := self.poller.reading.tables.get(relation_id)) and table.is_unbroken:
            if self.poller.server.dialect.has_transaction_ids:
                async with self.poller.connected() as connection:
                    writers = await read_writers(connection, relation_id)
            if not self.is_owed(table):
                if writers >= (earlier := self._open[relation_id][1]):
                    return
                writers &= earlier
            doubt = await self._search(table, entry) or await self._doubt(table, entry)
        await self.barrier.between_transactions(partial(self._conclude, table, doubt, writers))

    def _conclude(self, checked: Table, doubt: str | None, writers: set[int]) -> None:
        self._open.pop(checked.relation_id, None)
        table = self.states.tables.get(checked.relation_id)
        if not table or table.name != checked.name:  # the check missed the rows under its new name
            return
        unflagged = replace(table, unchecked_micros=None, unchecked_ids=())
        if doubt and table.is_unbroken:
            self.states.mark_stale(unflagged, doubt)
        elif writers:
            self._open[table.relation_id] = checked.unchecked_ids, writers
        elif table.unchecked_ids == checked.unchecked_ids:
            self.states.update_definition(unflagged)

    async def _doubt(self, table: Table, entry: CatalogTable) -> str | None:
        await self.barrier.after_heartbeat(lambda: None)  # lets the latest commits reach the trail
        await self.barrier.flusher.flush()
        values: Values = defaultdict(set)
        is_taken = True
        blocks = _records_since(self.trail, table.unchecked_micros or 0, self.barrier.flusher.durable_place)
        gathering = _gather(blocks, table, entry, values)
        with closing(blocks):
            while True:
                try:
                    found_in_block = await _next_in_thread(gathering)
                except YbxError:
                    return _UNREADABLE
                if found_in_block in ("fresh start", "rename"):
                    is_taken = found_in_block == "fresh start"
                size = sum(len(value) for found in values.values() for value in found)
                if found_in_block is None or size > _BATCH_CHARACTERS:
                    is_taken = is_taken and await self._are_current(table, entry, values)
                    values.clear()
                if found_in_block is None:
                    return None if is_taken else _RENAMED

    async def _search(self, table: Table, entry: CatalogTable) -> str | None:
        """Look for a row that names a changed object. That may be a scan, so it has its own connection.

        A row that is gone by then has left its key in the trail, where `_doubt` looks next.
        """
        ids = set(table.unchecked_ids) - {0}
        shown = {column.attnum for column in table.layout.columns if not column.mask}
        columns = [c for c in entry.columns if c.attnum in shown and c.attnum in entry.named_kinds]
        if not (ids and columns):
            return None
        with await self.poller.server.connect("names") as connection:
            await connection.set({"statement_timeout": _SEARCH_TIMEOUT})
            for column in columns:
                is_named = _is_named(sql.name(column.name), column, ids)
                query = f"SELECT 1 FROM ONLY {sql.name(*entry.name)} WHERE {is_named} LIMIT 1"
                try:
                    if await connection.query(query):
                        return _NAMES_CHANGED
                except ServerError:
                    return _NAMES_CHANGED
        return None

    async def _are_current(self, table: Table, entry: CatalogTable, values: Values) -> bool:
        """Whether the server accepts these values, and none may have meant something else before."""
        # Arrays and composite values quote a label, so quotes are ignored.
        text = "\0".join(value for found in values.values() for value in found).translate(_UNQUOTED)
        changed = set(table.unchecked_ids) - {0}
        ambiguous = queries.ambiguous_texts(self.poller.server.dialect, table.unchecked_ids)
        try:
            async with self.poller.connected() as connection:
                parts = await connection.query(ambiguous)
                if any(_occurs((part or "").translate(_UNQUOTED), text) for [part] in parts):
                    return False
                for column in entry.columns:
                    if found := values.get(column.attnum):
                        value, rows = f"v::bpchar::{column.type_name}", f"unnest({sql.literals(found)}) AS v"
                        await connection.query(f"SELECT count({value}) FROM {rows}")
                        naming = f"SELECT 1 FROM {rows} WHERE {_is_named(value, column, changed)} LIMIT 1"
                        if changed and column.attnum in entry.named_kinds and await connection.query(naming):
                            return False
        except ServerError as error:
            if error.retry == Retry.ALWAYS:
                raise
            return False
        return True


def _is_named(value: str, column: CatalogColumn, ids: Collection[int]) -> str:
    return object_names.names_one_of(value, column.plain_type or column.type_name, ids)


def _occurs(label: str, text: str) -> bool:
    """Whether a label is a whole value or element of the text. An opening parenthesis counts anywhere."""
    whole = rf"(?<![^\0,{{(\[]){re.escape(label)}(?![^\0,}})\]])"
    return label in text and (label == "(" or bool(re.search(whole, text)))


async def _next_in_thread(gathering: Iterator[BlockFinding]) -> BlockFinding | None:
    """Advance `gathering` in a thread. If cancelled, wait for that, since its file is about to be closed."""
    step = asyncio.ensure_future(asyncio.to_thread(next, gathering, None))
    try:
        return await asyncio.shield(step)
    except asyncio.CancelledError:
        await asyncio.wait([step])
        raise


def _gather(
    blocks: Iterator[list[Record]], table: Table, entry: CatalogTable, values: Values
) -> Iterator[BlockFinding]:
    """Add each block's values to `values`, and yield what the block means for the earlier ones."""
    for records in blocks:
        finding: BlockFinding = "rows"
        for record in records:
            if not isinstance(record, Change | TableEvent) or record.layout.qualified_name != table.name:
                continue
            if record.op in ("load_begin", "truncate"):
                values.clear()
                finding = "fresh start"
            elif isinstance(record, TableEvent) and record.renamed_from:
                finding = "rename"
            if isinstance(record, Change):
                row = record.after or {}
            else:
                row = {c.column: c.old_rows for c in record.layout.changes if record.op == "layout"}
            for column in record.layout.columns:
                images = [row] * (column.attnum in entry.labelled_attnums)
                if column.attnum in entry.named_kinds and isinstance(record, Change):
                    images.append(record.before or {})
                for image in images:
                    if (value := image.get(column.name)) is not None:
                        values[column.attnum or 0].add(value)
        yield finding


def _records_since(
    location: TrailLocation, micros: int, end: FileLine
) -> Generator[list[Record], None, None]:
    """Yield the records from before commit time `micros` up to `end`, a block at a time."""
    start = _place_before(location, micros, end)
    for sequence in range(start[0], end[0] + 1):
        with TrailFile(location, sequence) as file:
            state, decoder = TrailState(), None
            for block in _blocks(file, end):
                if block.flags & fmt.SNAPSHOT or (sequence, block.offset) < start:
                    state, decoder = file.state_after(block, state), None
                    continue
                decoder = decoder or BlockDecoder(state)
                with file.decoding(block.offset):
                    items = decoder.decode_items(file.content(block), sequence, block.offset)
                yield as_records(items)


def _place_before(location: TrailLocation, micros: int, end: FileLine) -> FileLine:
    """Find the last block boundary between transactions before this commit time, from headers alone."""
    for sequence in range(end[0], -1, -1):
        with TrailFile(location, sequence) as file:
            whole = (block for block in _blocks(file, end) if block.flags & (fmt.ENDS_WHOLE | fmt.SNAPSHOT))
            if offset := max((b.end for b in whole if b.progress.commit_micros < micros), default=0):
                return sequence, offset
    return 0, 0


def _blocks(file: TrailFile, end: FileLine) -> Iterator[fmt.BlockHeader]:
    for block, offset in file.walk(file.first_offset):
        if (file.header.sequence, offset) > end:
            return
        if block:
            yield block
