"""Makes a table equal to its staged load, in steps whose size does not depend on the table's.

First the differences are found, in committed steps that change nothing visible. Then they are applied: in one
transaction, or on YugabyteDB in committed steps if they are many. `TableCopy.merge` says how far it is.

Changed rows that block each other, as when two swap a unique value, are displaced: they move to a work table,
and are inserted again with the added rows.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import get_args

from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import encode_copy_field
from yb_extract.postgres import sql
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.destination import Destination
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.load import checksum_checks, merge_sql, merge_terms, paging, staging, summing
from yb_extract.targets.postgres.load.difference_sql import DifferenceSql
from yb_extract.targets.postgres.load.merge_progress import MergeProgress
from yb_extract.targets.postgres.load.merge_sql import MergeSql
from yb_extract.targets.postgres.load.merge_terms import DifferenceKind, Span, within
from yb_extract.targets.postgres.load.staged_rows import IS_PARTIAL
from yb_extract.targets.postgres.load.unmerged import EARLY_CHANGE
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position

log = logging.getLogger(__name__)

MOST_ROWS_AT_ONCE = 50_000
"""The most rows that one YugabyteDB transaction may change, so that it ends before its snapshot expires."""
_IN_EACH_OTHERS_WAY = ("23505", "23P01")
_OUT_OF_ROOM = ("53100", "53400")
_PREPARING, _READING_TARGET, _READING_STAGED, _COMPARING, _FOUND, _APPLYING = range(-1, 5)
_KINDS: tuple[DifferenceKind, ...] = get_args(DifferenceKind)


async def prepare(transaction: TargetTransaction, copy: TableCopy) -> None:
    """Create the work tables and restart the search for differences. The counts of applied rows are kept."""
    old = copy.merge or MergeProgress()
    copy.merge = progress = MergeProgress(
        phase=_PREPARING, done=old.done, saves_removed_rows=old.saves_removed_rows, removed=old.removed
    )
    create = staging.create_work_table
    await create(transaction, copy, f"{copy.staging}_seen", merge_terms.SEEN_COLUMNS, "n")
    await create(transaction, copy, f"{copy.staging}_diff", merge_terms.DIFF_COLUMNS, "digest")
    if not copy.displaced:  # it outlives a merge that is given up, because it may hold rows
        name = staging.name_for(transaction.replicat.name, copy.source)
        await create(transaction, copy, name, merge_terms.DISPLACED_COLUMNS)
        copy.displaced = name
    progress.phase = _READING_TARGET
    await transaction.step(copy)


async def return_displaced_rows(server: TargetServer, replicat: str, copy: TableCopy) -> None:
    """Put back the rows that an abandoned merge has displaced. If the table refuses them, save them aside.

    Only a merge in committed steps leaves such rows. On a server that merges in that way, call this outside
    any transaction.
    """
    connection, work_table = server.connection, (SCHEMA, copy.displaced)
    if not (copy.displaced and copy.target):
        return
    tables = await catalog.read_tables(connection, server.dialect, [copy.target, work_table])
    if work_table not in tables or not (table := tables.get(copy.target)) or table.oid != copy.table_oid:
        return
    move = partial(merge_sql.move_displaced, sql.name(*work_table), ("", ""), table)
    try:
        await connection.query(move(table.sql_name))
    except ServerError as error:
        if not is_about_a_row(error):
            raise
        name, creation = staging.plan_removed_rows(replicat, copy, table)
        await connection.query(creation)
        [rows] = await connection.execute(move(sql.name(SCHEMA, name)).encode())
        message = "%s: rows removed by a merge that is given up: %d; %s"
        log.warning(message, table.display_name, rows, staging.restore_advice(table, name))


def forget_differences(copy: TableCopy) -> None:
    """Make the merge find its differences again, since those of another process may be out of date."""
    if copy.merge:
        copy.merge.phase = _PREPARING


def is_finding_differences(copy: TableCopy) -> bool:
    """Tell whether this process has begun to find the differences, and has not found them all."""
    return copy.merge is not None and _READING_TARGET <= copy.merge.phase < _FOUND


def table_digest(destination: Destination) -> str:
    """Return a digest of the table's definition and key. If it changes, the differences are found again."""
    table = destination.table
    columns = [(column.attnum, column.type_name, column.not_null) for column in table.columns]
    return staging.name_for("", (table.digest, columns, [field.place for field in destination.key]))


class Merge:
    """Merges one staged load into its table."""

    def __init__(
        self, transaction: TargetTransaction, copy: TableCopy, destination: Destination, position: Position
    ) -> None:
        assert copy.merge, "it has been prepared"
        self._connection = transaction.connection
        self._transaction = transaction
        self._run, self._attempt = transaction.run, transaction.attempt
        self._copy = copy
        self._destination = destination
        self._position = position
        self._finding, self._sql = DifferenceSql(copy, destination), MergeSql(copy, destination)
        self.progress = copy.merge
        _, self.form = checksum_checks.summed_fields(transaction, copy, destination)
        """An empty checksum, which says how the merge sums the keys that it adds and removes."""

    @property
    def rows_to_remove(self) -> int:
        return self.progress.found.get("remove", 0) + self.progress.found.get("thin", 0)

    async def find_differences(self) -> None:
        """Fill the table of differences, by the quickest way that the two keys allow."""
        if self._copy.has_staged_changes and self._copy.layout.key:
            await self._complete_partial_rows()
        if self.progress.key_sum is None and not self._copy.keeps_rows:
            # Summed first, so that a row which comes too late for the differences is not in the sum either.
            table = self._destination.table
            await self._transaction.before_scan()
            keys = summing.key_sum(self.form, summing.columns_of(table))
            [self.progress.key_sum] = await summing.sum_table(self._transaction, table, [keys])
            await self._transaction.applier.begin()
        can_look_up = self._finding.has_same_ids and self._finding.can_probe
        if can_look_up and await paging.read_key(self._connection, self._destination.table):
            await self._match_by_key()
        elif not await self._match_at_once():
            await self._match_by_sorting()

    async def _complete_partial_rows(self) -> None:
        """Give the staged updates that no loaded row has replaced their other values, from the target."""
        copy = self._copy
        async for step in staging.steps(self._transaction, copy):
            rows = f"{step} AND {IS_PARTIAL}"
            if await self._connection.query(f"SELECT FROM {self._finding.staging} s WHERE {rows} LIMIT 1"):
                if copy.derivation.soft_delete or not copy.is_truncated:
                    await self._run([self._finding.complete(rows)])
                await staging.discard_partial_rows(self._transaction, copy, self._position, step)

    async def _match_by_key(self) -> None:
        """Look each row of the target up among the staged ones, and then find those that it lacks."""
        progress, statements = self.progress, self._finding
        async for condition in self._target_steps():
            exact, by_text = statements.match_target(condition)
            if (counts := await self._try_to_count(exact)) is None:
                counts = await self._count_kinds(by_text)
            progress.target_rows += counts.total()
            progress.matched_rows += counts["equal"] + counts["change"]
            self._note({"change": counts["change"], "remove": counts["remove"]})
        if progress.phase == _READING_STAGED and not await self._has_more_staged_rows(progress.matched_rows):
            progress.phase += 1
        if progress.phase == _READING_STAGED:
            async for span in self._spans(statements.staging, commits=True):
                self._note({"add": await self._read_staged(statements.match_staged, span)})
        progress.phase = max(progress.phase, _FOUND)

    async def _match_at_once(self) -> bool:
        """Compare in one statement, which is faster than filling `seen`. Return False if steps are needed."""
        progress = self.progress
        has_begun = progress.phase != _READING_TARGET or progress.target_rows
        if has_begun or self._transaction.dialect.expires_snapshots:
            return False
        counts = await self._try_to_count(self._finding.compare(None))
        if counts is not None:
            progress.target_rows, progress.phase = counts.pop("target"), _FOUND
            self._note(counts)
        return counts is not None

    async def _match_by_sorting(self) -> None:
        """Record a checksum of each row of both sides in `seen`, and compare them in the order of ids."""
        progress, statements = self.progress, self._finding
        async for condition in self._target_steps():
            progress.target_rows += (await self._run([statements.record_target(condition)]))[0]
        if progress.phase == _READING_STAGED:
            async for span in self._spans(statements.staging, commits=True):
                await self._read_staged(statements.record_staged, span)
        if progress.phase == _COMPARING:
            async for span in self._spans(statements.seen, commits=True):
                counts = await self._count_kinds(statements.compare(span))
                del counts["target"]
                self._note(counts)

    async def _target_steps(self) -> AsyncIterator[str]:
        """Yield a condition for each remaining step through the target, and then end that phase."""
        progress, table = self.progress, self._destination.table
        if progress.phase == _READING_TARGET:
            async for condition, bookmark in paging.steps(self._transaction.server, table, progress.bookmark):
                yield condition
                progress.bookmark = bookmark
                await self._transaction.step(self._copy)
            progress.phase += 1

    async def _count_kinds(self, query: str) -> Counter[str]:
        await self._transaction.applier.begin()
        return Counter({kind or "": int(count or 0) for kind, count in await self._connection.query(query)})

    async def _try_to_count(self, query: str) -> Counter[str] | None:
        """Like `_count_kinds`, but undo the query and return None on a refused value or a full disk."""
        try:
            return await self._count_kinds(f"SAVEPOINT counting; {query}; RELEASE counting")
        except ServerError as error:
            if not (is_about_a_row(error) or error.sqlstate in _OUT_OF_ROOM):
                raise
            await self._connection.query("ROLLBACK TO counting; RELEASE counting")
            return None

    def _note(self, found: Mapping[str, int]) -> None:
        self.progress.found = dict(Counter(self.progress.found) + Counter(found))

    async def _has_more_staged_rows(self, rows: int) -> bool:
        """Tell whether more than `rows` rows are staged. On YugabyteDB each step gets its own snapshot."""
        if self._transaction.dialect.expires_snapshots:
            await self._transaction.commit()
        after, left = "", rows + 1
        while left:
            step = min(left, 10 * paging.STEP_ROWS)
            if not (after := await staging.id_after(self._connection, self._sql.staging, after, step)):
                return False
            left -= step
        return True

    async def _spans(self, table: str | None, *, commits: bool) -> AsyncIterator[Span]:
        """Yield ranges with a bounded number of the table's ids, and then end the current phase."""
        progress, phase = self.progress, self.progress.phase
        while progress.phase == phase:
            end = table and await staging.id_after(self._connection, table, progress.after, paging.STEP_ROWS)
            yield progress.after, end or ""
            progress.after, progress.phase = end or "", phase + (not end)
            if commits:
                await self._transaction.step(self._copy)

    async def _read_staged(self, statements: Callable[[Span], list[str]], span: Span) -> int:
        """Run the first of `statements` on a span, and return the row count.

        If it fails, the span is halved down to the row that is to blame, and the next statement is tried for
        that row.
        """
        *attempts, last = statements(span)
        for statement in attempts:
            if not isinstance(outcome := await self._attempt([statement]), ServerError):
                return outcome[0]
            if halves := await self._halves(self._sql.staging, within(span), span):
                return sum([await self._read_staged(statements, half) for half in halves])
        return (await self._run([last]))[0]

    async def apply(self) -> None:
        """Apply the differences that were found."""
        progress, copy, transaction = self.progress, self._copy, self._transaction
        table = self._destination.table
        await checksum_checks.change_form(transaction, copy, table, self.form)
        has_displaced_rows = bool(await staging.id_after(self._connection, self._sql.displaced, "", 1))
        if has_displaced_rows or (self.rows_to_remove and progress.saves_removed_rows):
            progress.removed = await staging.create_for_removed_rows(transaction, copy, table)
        progress.phase = _APPLYING
        await transaction.step(copy)
        commits = transaction.dialect.expires_snapshots and sum(progress.found.values()) > MOST_ROWS_AT_ONCE
        if commits:
            log.info("%s has many differences, so they are merged in steps", table.display_name)
            if copy.has_staged_changes and not copy.layout.key:
                early = f"SELECT FROM {self._sql.staging} WHERE {EARLY_CHANGE} LIMIT 1"
                copy.is_partly_counted = bool(await self._connection.query(early))
        for kind in filter(progress.found.get, _KINDS):
            is_paged = kind == "add" or self._sql.can_probe
            async for span in self._spans(self._sql.diff if is_paged else None, commits=commits):
                await self._apply(kind, span)
        if has_displaced_rows:  # an earlier merge stopped, and this load may lack some of them
            async for span in self._spans(self._sql.displaced, commits=transaction.dialect.expires_snapshots):
                if copy.keeps_rows:
                    await self._restore(span)
                [rows] = await self._run(
                    [
                        merge_sql.move_displaced(
                            self._sql.displaced, span, table, sql.name(SCHEMA, progress.removed)
                        )
                    ]
                )
                self._count("removed", rows, 0, 0)

    async def _restore(self, span: Span) -> None:
        """Put back the displaced rows that must be kept, with their new values unless those are refused."""
        changed, unchanged = self._sql.restore(span)
        key_sum = await self._sum(*self._sql.from_displaced(span, is_restored=True))
        if not isinstance(outcome := await self._attempt(changed), ServerError):
            self._count("added", outcome[0], 1, key_sum)
        elif halves := await self._halves(self._sql.displaced, within(span), span):
            for half in halves:
                await self._restore(half)
        else:
            self._count("added", (await self._run(unchanged))[0], 1, key_sum)

    async def _apply(self, kind: DifferenceKind, span: Span) -> None:
        """Apply one kind of difference in a range of ids, and halve the range to find a refused row."""
        statements = self._sql
        if kind == "remove" and (field := self._destination.soft_delete):
            [rows] = await self._run([statements.soft_delete(span, field, self._copy.missed_at)])
            self._count("marked", rows, 0, 0)
        elif kind == "remove":
            if self.progress.removed:
                await self._run([statements.save_removed(span, self.progress.removed)])
            await self._delete("removed", kind, span)
        elif kind == "thin":
            equal_rows = statements.from_target(kind, span), summing.columns_of(self._destination.table)
            before = await self._sum(*equal_rows)
            [rows] = await self._run([statements.thin(span, self.progress.removed)])
            self._count("removed", rows, -1, before - await self._sum(*equal_rows))
        elif kind == "change" and not statements.can_update:
            await self._displace(span)
        else:
            outcome = await self._attempt(
                [statements.change(span)] if kind == "change" else statements.add(span)
            )
            if not isinstance(outcome, ServerError) and kind == "add":
                self._count("added", sum(outcome), 1, await self._sum(*statements.from_added(span)))
            elif not isinstance(outcome, ServerError):
                self._count("changed", sum(outcome), 0, 0)
            elif kind == "change" and outcome.sqlstate in _IN_EACH_OTHERS_WAY:
                await self._displace(span)
            elif halves := await self._halves(
                f"{statements.diff} d", statements.differences(kind, span), span
            ):
                for half in halves:
                    await self._apply(kind, half)
            else:
                await self._discard(kind, span, outcome)
            if kind == "add":
                await self._run([statements.forget_displaced(span)])

    async def _displace(self, span: Span) -> None:
        await self._run(self._sql.displace(span))
        rows = await self._delete("parked", "change", span)
        await self._run([self._sql.add_instead(span)])
        self.progress.found["add"] = self.progress.found.get("add", 0) + rows

    async def _discard(self, kind: DifferenceKind, span: Span, error: ServerError) -> None:
        """Discard a refused row and keep its old version. If that cannot be put back, the merge fails."""
        layout, applier = self._copy.layout, self._transaction.applier
        for cells in await self._connection.query(self._sql.staged_values(kind, span)):
            values = (cell and bytes.fromhex(cell).decode(errors="replace") for cell in cells)
            line = b"\t".join(map(encode_copy_field, values))
            row = RowBatch("load", self._position, layout, self._copy.source, layout.column_names, [line])
            applier.discard(row, self._destination, error)
        await applier.write_refused()
        if kind == "add":
            [rows] = await self._run([self._sql.put_back(span)])
            key_sum = await self._sum(*self._sql.from_displaced(span, is_restored=False))
            self._count("parked", -rows, -1, -key_sum)

    async def _delete(self, what: str, kind: DifferenceKind, span: Span) -> int:
        """Delete the target's rows that have these differences, count them as `what`, and return how many."""
        rows, key_sum = await summing.delete_rows(
            self._transaction, self._destination.table, self.form, *self._sql.target_rows(kind, span)
        )
        self._count(what, rows, -1, key_sum)
        return rows

    async def _sum(self, rows: str, values: Mapping[int, str]) -> int:
        await self._transaction.applier.begin()
        return (await summing.sum_rows(self._connection, rows, [summing.key_sum(self.form, values)]))[1]

    def _count(self, what: str, rows: int, sign: int, key_sum: int) -> None:
        """Count rows and the sum of their keys. `sign` is 1 if they joined the table, -1 if they left."""
        self.progress.done[what] = self.progress.done.get(what, 0) + rows
        self.progress.growth += sign * rows
        self.progress.key_sum = (self.progress.key_sum or 0) + sign * key_sum
        self._transaction.applier.count_rows(self._copy.source, sign * rows, sign * key_sum)

    def report(self) -> str:
        """Say for the log what the merge did."""
        done, table = self.progress.done, self._destination.table
        displaced, gone = done.get("parked", 0), done.get("removed", 0)
        text = (
            f"rows added: {done.get('added', 0) - displaced}, changed: {done.get('changed', 0) + displaced}"
        )
        text += f", removed: {gone}"
        text += f", marked as deleted: {done['marked']}" if "marked" in done else ""
        if gone and self.progress.removed:
            text += f"; {staging.restore_advice(table, self.progress.removed)}"
        return text

    async def _halves(self, rows: str, condition: str, span: Span) -> list[Span]:
        """Divide a span in two. One with a single id gives no halves."""
        ids = f"SELECT DISTINCT id FROM {rows} WHERE {condition}"
        middle = await self._connection.value(
            f"""SELECT encode(id, 'hex') FROM (
                    SELECT id, row_number() OVER (ORDER BY id) AS n, count(*) OVER () AS total
                    FROM ({ids}) AS ids
                ) AS ranked WHERE n = total / 2"""
        )
        return [(span[0], middle), (middle, span[1])] if middle else []
