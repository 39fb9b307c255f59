"""Gives a comparison the rows of a mapped or masked table in a database.

The rows that it must have are sent to the target in a query, which stores nothing. So the target converts and
prints both sides, by the same plan as for a plain copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from yb_extract.model.layout import Column, display_name
from yb_extract.model.names import Name
from yb_extract.model.records import Row
from yb_extract.pipeline.compare.copy_states import CopyStates
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.compare.feeds import Feed, Values
from yb_extract.pipeline.compare.hashes import Collector, LineShape
from yb_extract.pipeline.compare.history import History
from yb_extract.pipeline.compare.local import LocalCopy
from yb_extract.pipeline.compare.members import Member, read_members
from yb_extract.pipeline.compare.plan import plan_table
from yb_extract.pipeline.compare.reader import HashReader
from yb_extract.pipeline.compare.results import AGAIN, ALTERED, Key, Problem, TableResult
from yb_extract.pipeline.compare.scratch import ConvertedLines, Scratch, StoredLines
from yb_extract.pipeline.compare.sessions import SessionPool
from yb_extract.postgres import numerics, sql
from yb_extract.targets.postgres.mapped_tables import MappedTable
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable


class Database(NamedTuple):
    """What the copies in one target share."""

    pool: SessionPool
    states: CopyStates
    copies: defaultdict[Name | None, list[tuple[str, TableCopy]]]
    """The copies in each table, with their Replicats."""
    searched: set[Name]
    """The tables that have been searched for rows of no copy."""


class TableInDatabase(LocalCopy):
    """One copy's rows in a target table, which other copies may share."""

    def __init__(
        self, facts: PipelineFacts, result: TableResult, pair: MappedTable, database: Database
    ) -> None:
        lists = facts.column_lists(pair.source.name)
        super().__init__(facts, result, Feed(pair.source, lists, pair.route, pair.derived))
        self._facts, self._pair = facts, pair
        self._database, self._pool, self._states = database, database.pool, database.states
        own = facts.replicat.name, self.feed.name
        self._sharers = [c for name, c in database.copies[pair.route.target] if (name, c.source) != own]
        self._history = History(is_bag=not self.feed.provable.key) if pair.route.is_history else None

    async def open(self) -> None:
        pair, result = self._pair, self.result
        if pair.derived and pair.derived.gap_reason and self.feed.name in self._facts.copies:
            self.note_new_map()
            return
        await self._states.check([(pair, result)])
        if result.not_compared or not pair.table:
            return
        self._members = await self._read_members()
        if [member.oid for member in self._members[:1]] != [pair.table.oid]:
            result.not_compared, result.fix = ALTERED, AGAIN
        elif self._history and any(_is_mixed_with(pair.copy, other) for other in self._sharers):
            result.not_compared = "another table has its history there too, and no constant tells them apart"
            result.fix = "give each MAP a constant of its own, as in COLMAP (USEDEFAULTS, origin = 'eu')"
        else:
            self._plan_for(pair.table)

    def _plan_for(self, table: TargetTable) -> None:
        pair, feed, derived = self._pair, self.feed, self._pair.derived
        # The feed's values have the trail's text already.
        plan = plan_table(
            replace(self._facts, char_types={}), pair, table, None, feed.key, feed.provable.left_out
        )
        self._plan, self._table = plan, table
        self.result.problems += plan.problems
        self.explanations.unrepairable.update(plan.explanations.unrepairable)
        self.shape = LineShape(plan.source.columns, plan.source.key)
        generated = self._facts.generated.get(pair.source.relation_id, [])
        self.unsent = [
            Column(c.name, c.type_oid, -1, c.type_name)
            for c in generated
            if c.name in plan.unsent and c.name in plan.source.columns
        ]
        there = {name: sql.name(column.name) for name, column in bound_columns(pair.copy, table).items()}
        self._living = f"{there[pair.route.soft_delete]} IS NULL" if pair.route.soft_delete else "true"
        queries = replace(plan.target, condition=f"{pair.copy.part_of(table).scope} AND {self._living}")
        if derived and self._history:
            order = there[derived.position_column], there[derived.operation_column]
            queries = replace(queries, appended=order)
            self.explanations.caveats.append(
                "a history's records keep what the MAP and the columns were then"
            )
        self._reader = HashReader(self._pool, self._members, queries)

    async def close(self) -> None:
        await self._states.check([(self._pair, self.result)])
        if not self.result.not_compared and await self._read_members() != self._members:
            self.result.not_compared, self.result.fix = ALTERED, AGAIN

    async def _read_members(self) -> list[Member]:
        name = self._pair.route.target
        async with self._pool.session() as session:
            return (await read_members(session.connection, [name]))[name]

    async def read(self, scratch: Scratch, lines: StoredLines) -> None:
        collector = ConvertedLines(lines, self._history.without_markers) if self._history else lines
        await self._reader.read_all(self._reader.hashes.lines, collector)
        self.updates_move_rows = self._reader.can_miss_moved_rows()
        if self._pair.derived and self._table.name not in self._database.searched:
            self._database.searched.add(self._table.name)
            for rows, problem in self._strays():
                async with self._pool.session() as session:
                    found = Collector()
                    await session.copy(
                        f"COPY (SELECT 1 FROM {rows} LIMIT 1) TO STDOUT", found.add, found.discard
                    )
                self.result.problems += [problem] if found.lines else []

    def present(self, lines: Iterable[bytes]) -> Iterable[bytes]:
        return self._history.present(lines) if self._history else lines

    def _strays(self) -> Iterator[tuple[str, Problem]]:
        """Yield the SQL for rows that a query of the table returns and no MAP writes there, with why."""
        own, table = self._pair.copy, self._table
        if own.derivation.scope and not self._history:
            scopes = " OR ".join(f"({copy.part_of(table).scope})" for copy in (own, *self._sharers))
            rows = f"{table.only_name} WHERE {self._living} AND ({scopes}) IS NOT TRUE"
            columns = ", ".join(display_name(column) for column, _ in own.derivation.scope)
            message = f"{table.display_name} has rows whose ({columns}) no MAP writes"
            yield rows, Problem(message, f"move or delete what this finds: SELECT * FROM {rows}")
        for child in () if table.is_partitioned else self._facts.target_tree.children(table.name):
            message = f"on the target it also returns the rows of {display_name(*child)}"
            fix = f"ALTER TABLE {sql.name(*child)} NO INHERIT {table.sql_name};"
            yield sql.name(*child), Problem(message, "take that table out, which keeps its rows", fix)

    async def lines_for(self, rows: list[Values]) -> list[bytes]:
        if not rows:
            return []
        queries, columns = self._plan.source, (*self.feed.layout.columns, *self.unsent)
        given = [(c, texts) for c, *texts in zip(columns, *rows, strict=True) if c.name in queries.columns]
        names = sql.names(column.name for column, _ in given)
        arrays = ", ".join(_array(texts) for _, texts in given)
        values = ", ".join(self._typed(column) for column, _ in given)
        relation = f"(SELECT {values} FROM unnest({arrays}) AS texts({names})) AS given"
        return await replace(self._reader, hashes=queries).lines_of(relation)

    def _typed(self, column: Column) -> str:
        """Return SQL that gives a column's text its type, where more than that text is compared.

        The target may lack a type that has a schema, and may read a "char" otherwise.
        """
        name, kind = sql.name(column.name), column.plain_type or column.type_name
        needs_type = column.name in self._plan.source.expressions or self.feed.is_computed(column)
        is_known = kind and "." not in kind and '"char"' not in kind
        return f"{name}::{kind} AS {name}" if needs_type and is_known else name

    def key_of(self, row: Row) -> Key:
        trimmed = self._plan.trimmed_key
        return tuple(
            text and (numerics.trimmed_text(text) if n in trimmed else text) for n, text in row.items()
        )


def _array(texts: Values) -> str:
    quoted = ("NULL" if t is None else '"' + t.replace("\\", "\\\\").replace('"', '\\"') + '"' for t in texts)
    return sql.literal("{" + ",".join(quoted) + "}") + "::text[]"


def _is_mixed_with(history: TableCopy, other: TableCopy) -> bool:
    """Tell whether another table goes on adding records within a history's scope."""
    return other.is_written and not history.derivation.is_apart_from(other.derivation)
