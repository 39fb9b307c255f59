"""Compares the copies whose rows no query of the source can give: topics, and mapped or masked tables.

Every source row passes through this machine, where it becomes the line that the copy must have. From there on
it is matched and judged like the lines of a bucket that differs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from yb_extract.model.layout import Column
from yb_extract.model.names import Name
from yb_extract.model.records import Row
from yb_extract.pipeline.compare.facts import SourceFacts
from yb_extract.pipeline.compare.feeds import Feed, Values
from yb_extract.pipeline.compare.hashes import HashQueries, LineShape, differing_rows
from yb_extract.pipeline.compare.in_flight import DifferenceJudge, ObservedDifferences, now_micros
from yb_extract.pipeline.compare.members import Member, read_members
from yb_extract.pipeline.compare.plan import Explanations, printed_chars
from yb_extract.pipeline.compare.reader import HashReader
from yb_extract.pipeline.compare.results import AGAIN, ALTERED, Key, TableResult
from yb_extract.pipeline.compare.rows import noting_errors
from yb_extract.pipeline.compare.scratch import ConvertedLines, Scratch, StoredDifferences, StoredLines
from yb_extract.pipeline.compare.sessions import SessionPool
from yb_extract.postgres.chunks.queries import read_row_filters
from yb_extract.postgres.errors import ServerError

_BAD_VALUE = "22"


class LocalCopy(ABC):
    """A copy, as `LocalComparison` needs it."""

    shape: LineShape
    """The fields of its lines. `open` sets it."""
    unsent: Sequence[Column] = ()
    """The generated columns that the target computes for itself. They follow the feed's in each row."""
    updates_move_rows = False
    """Whether an update could have made `read` see a row twice, or not at all."""

    def __init__(self, facts: SourceFacts, result: TableResult, feed: Feed) -> None:
        self.result, self.feed, self._replicat = result, feed, facts.replicat
        self.explanations = Explanations.of(feed.table, keeps_rows=feed.keeps_rows)

    @abstractmethod
    async def open(self) -> None:
        """Get ready, or note in the result why the copy cannot be compared."""

    @abstractmethod
    async def close(self) -> None:
        """Note in the result if the copy is no longer as `open` found it."""

    @abstractmethod
    async def read(self, scratch: Scratch, lines: StoredLines) -> None:
        """Add a line for each row that the copy has."""

    @abstractmethod
    async def lines_for(self, rows: list[Values]) -> list[bytes]:
        """Return the lines that `read` would add if the copy had these rows of its feed."""

    @abstractmethod
    def key_of(self, row: Row) -> Key:
        """Return the values of the feed's key as a line would show them."""

    def present(self, lines: Iterable[bytes]) -> Iterable[bytes]:
        """Return those of the sorted lines that stand for the source's present rows."""
        return lines

    def note_new_map(self) -> None:
        self.result.not_compared = "its MAP has changed"
        self.result.fix = f"restart {self._replicat.name}, let it load the table, and {AGAIN}"


@dataclass
class LocalComparison:
    """Compares copies one at a time, and fills in their results."""

    facts: SourceFacts
    source: SessionPool
    scratch: Scratch
    judge: DifferenceJudge

    async def compare(self, copies: Iterable[LocalCopy]) -> None:
        for copy in copies:
            if obstacle := copy.feed.obstacle():
                copy.result.not_compared, copy.result.fix = obstacle.message, obstacle.fix
                continue
            with noting_errors([copy.result]):
                await copy.open()
                if not copy.result.not_compared:
                    await self._compare(copy)
            await self.judge.judge_if_due()
        await self.judge.judge()

    async def _compare(self, copy: LocalCopy) -> None:
        result, feed = copy.result, copy.feed
        members = await self._read_members(feed.table.name)
        if [member.oid for member in members[:1]] != [feed.table.relation_id]:
            result.not_compared, result.fix = ALTERED, AGAIN
            return
        position = await self.judge.read_position()
        expected, found = (StoredLines(self.scratch, table) for table in ("source_lines", "target_lines"))
        await copy.read(self.scratch, found)
        moves = await self._read_source(copy, members, expected) or copy.updates_move_rows
        read_micros = now_micros()
        await copy.close()
        if not result.not_compared and await self._read_members(feed.table.name) != members:
            result.not_compared, result.fix = ALTERED, AGAIN
        if result.not_compared:
            return
        rows, ours, theirs = StoredDifferences(self.scratch, copy.shape.key), _Counted(), _Counted()
        rows.add(differing_rows(copy.shape, ours.of(expected), theirs.of(copy.present(found))))
        result.source_rows, result.target_rows = ours.count, theirs.count
        result.columns_left_out = [n for n in feed.provable.left_out if n != feed.route.soft_delete]
        result.is_history = feed.route.is_history
        footprint = partial(feed.footprint, copy.key_of)
        self.judge.add(
            ObservedDifferences(result, copy.explanations, footprint, rows, position, read_micros, moves)
        )

    async def _read_members(self, name: Name) -> list[Member]:
        async with self.source.session() as session:
            return (await read_members(session.connection, [name]))[name]

    async def _read_source(self, copy: LocalCopy, members: list[Member], store: StoredLines) -> bool:
        """Store the lines that the copy must have. Return whether an update could have moved a row."""
        feed, table = copy.feed, copy.feed.table
        async with self.source.session() as session:
            filters = await read_row_filters(
                session.connection, self.source.dialect, [table.name], self.facts.publications
            )
        types = {c.name: self.facts.char_types.get(c.type_oid) for c in (*feed.source_columns, *copy.unsent)}
        queries = HashQueries(
            (*types,), table.layout.key, filters.get(table.name), printed=printed_chars(types)
        )
        reader = HashReader(self.source, members, queries)
        converted = ConvertedLines(store, lambda lines: copy.lines_for(feed.rows(lines, copy.unsent)))
        try:
            await reader.read_all(queries.values, converted)
        except ServerError as error:
            if table.layout.masks and error.sqlstate.startswith(_BAD_VALUE):  # its text may quote the value
                error.message = f"the source cannot send one of its values (SQLSTATE {error.sqlstate})"
            raise
        for failure in converted.failures[:1]:
            if isinstance(failure, ServerError):
                raise failure
            copy.result.not_compared, copy.result.fix = failure.message, failure.fix
        return reader.can_miss_moved_rows()


class _Counted:
    count = 0

    def of(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for self.count, line in enumerate(lines, 1):
            yield line
