"""Decides whether a staged load may replace its table's rows, and runs its merge.

If a table does not match its `RowChecksum`, somebody else has written to it. A merge that could remove or
overwrite their rows then waits for permission.
"""

from dataclasses import replace

from msgspec import structs

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.map_rules import Route
from yb_extract.model.layout import display_name
from yb_extract.postgres import sql
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.destination import CollisionMode, Destination, destination_of
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.columns.retyping import WouldLoseValues
from yb_extract.targets.postgres.load import checksum_checks, merge
from yb_extract.targets.postgres.load.merge import Merge
from yb_extract.targets.postgres.schema import ddl_plan
from yb_extract.targets.postgres.schema.evolution import SchemaEvolution
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Position
from yb_extract.trail.state import TableState

_PERMIT = "let the load replace them, with `yb-extract compare NAME --repair` or ALLOW REPLACEROWS"
_WAYS_OUT = f"move such rows away and start the Replicat again; or {_PERMIT}"


class MergeHeld(YbxError):
    """A merge must be postponed; messages to the user call its table "held".

    The table keeps its rows, and the trail's changes go to its staged load until the merge may run.
    """

    def __init__(self, message: str, fix: str = _WAYS_OUT) -> None:
        super().__init__(Code.NOT_ALLOWED, message, fix)


def deletion_advice(table: TargetTable, rows: str) -> str:
    """Say how to release a merge that the kept rows which meet a condition are holding."""
    deletion = f"DELETE FROM {table.only_name} WHERE {rows}"
    return f"copy what you need of those rows elsewhere, run {deletion}, and start the Replicat again"


def _foreign_rows(table: TargetTable, rows: int, own: RowChecksum | None) -> MergeHeld:
    """Build the error for a table that does not match its `RowChecksum`. `rows` is its row count."""
    perhaps = f"{table.display_name} may hold rows that the Replicat did not write"
    if own is None:
        return MergeHeld(f"{perhaps}, as an earlier release kept no count")
    written = max(own.counts)
    if rows > written:
        return MergeHeld(f"{table.display_name} holds {rows - written} rows that the Replicat did not write")
    cause = "or DDL on the target has changed how its keys print"
    if own.is_in_doubt:
        fix = f"copy any such rows elsewhere, and {_PERMIT}"
        return MergeHeld(f"{perhaps}, as an earlier check found, {cause}", fix)
    if rows in own.counts:
        message = "holds rows that the Replicat did not write, in place of as many that it did"
        return MergeHeld(f"{table.display_name} {message}, {cause}")
    return MergeHeld(f"{perhaps}: it has {rows}, and {written} were written")


def _awaits_a_load(copy: TableCopy) -> bool:
    """Tell whether a pending load will write each of the copy's rows again."""
    return (copy.state == TableState.STALE or bool(copy.staging)) and not copy.keeps_rows


class Reloads:
    """Runs the merges of one session."""

    def __init__(self, transaction: TargetTransaction, evolution: SchemaEvolution) -> None:
        self._own_rows = transaction.applier.own_rows
        self._server = transaction.server
        self._transaction = transaction
        self._evolution = evolution

    async def is_permitted(self, copy: TableCopy) -> bool:
        """Tell whether the table's load may replace rows that are not ours."""
        is_allowed = copy.is_admitted or "REPLACEROWS" in self._transaction.replicat.settings.allowed
        return is_allowed or await self.has_permit(copy)

    async def has_permit(self, copy: TableCopy) -> bool:
        """Tell whether `compare --repair` has asked for the table's load."""
        await self._transaction.applier.wait()
        return await self._transaction.store.has_permit(copy.source)

    async def merge(
        self, copy: TableCopy, table: TargetTable, route: Route, position: Position, *, is_permitted: bool
    ) -> str:
        """Merge the staged load, and return a summary for the log. `MergeHeld` comes before any row changes.

        Differences that were found before an interruption are found again, as the table may have changed.
        """
        transaction = self._transaction
        await self._require_matching_rows(copy, table)
        if not (is_permitted or copy.is_truncated):
            await self._require_no_own_values(copy, table)
        if not merge.is_finding_differences(copy):
            await merge.prepare(transaction, copy)
        if copy.owes_ddl:
            await self._follow(copy, table, is_permitted=is_permitted)
        if copy.keeps_rows and copy.layout.key:  # tombstones have no other key, and KEYCOLS may have changed
            route = replace(route, key_columns=())
        table = copy.part_of(self._evolution.tables[route.target])
        destination = destination_of(copy, table, route, CollisionMode.LOADING)
        shape = merge.table_digest(destination)
        if copy.merge and copy.merge.shape not in ("", shape):
            await merge.prepare(transaction, copy)
        job = Merge(transaction, copy, destination, position)
        job.progress.shape = shape
        await job.find_differences()
        await self._judge(copy, destination, job, is_permitted=is_permitted)
        await job.apply()
        if not copy.keeps_rows:  # what the merge leaves is the source's
            rows = job.progress.target_rows + job.progress.growth
            self._own_rows[copy.source] = job.form.plus(rows, job.progress.key_sum or 0)
        if transaction.dialect.has_transactional_ddl:  # so that readers find them together with the rows
            for other in list(transaction.copies.values()) if self._evolution.obstacles.is_used else ():
                await self._evolution.obstacles.put_back(other, is_merged=other is copy)
        return job.report()

    async def _require_matching_rows(self, copy: TableCopy, table: TargetTable) -> None:
        """Raise `MergeHeld` if a copy that keeps rows lacks the values by which the load would find them."""
        key, rows = copy.layout.key or copy.layout.column_names, copy.part_of(table)
        unfilled = [binding.name for binding in copy.bindings if binding.is_unfilled and binding.name in key]
        if not (unfilled and copy.keeps_earlier_rows):
            return
        if await catalog.has_rows(self._server.connection, rows):
            raise MergeHeld(
                f"{table.display_name} keeps rows from before {display_name(unfilled[0])} was added, which "
                "now tells rows apart, so the load would double them",
                deletion_advice(table, rows.scope),
            )
        self._own_rows[copy.source] = RowChecksum()

    async def _require_no_own_values(self, copy: TableCopy, table: TargetTable) -> None:
        """Raise `MergeHeld` if a new key would make the load replace rows with values of the target's own."""
        unfilled = [b.name for b in copy.bindings if b.is_unfilled and b.name in copy.layout.key]
        bound, rows = {binding.attnum for binding in copy.bindings}, copy.part_of(table)
        for column in table.columns if unfilled else ():
            if column.attnum in bound or column.is_generated or column.name in copy.layout.column_names:
                continue
            scope = f"({rows.scope}) AND num_nulls({sql.name(column.name)}) = 0"
            if await catalog.has_rows(self._server.connection, structs.replace(rows, scope=scope)):
                raise MergeHeld(
                    f"{table.display_name} has values in {display_name(column.name)} that the Replicat did "
                    f"not write, and the load cannot find their rows by the new {display_name(unfilled[0])}",
                    f"copy those values elsewhere with the old key, to put them back later, and {_PERMIT}",
                )

    async def _judge(
        self, copy: TableCopy, destination: Destination, job: Merge, *, is_permitted: bool
    ) -> None:
        """Raise `MergeHeld` if others' rows are at risk, or else decide whether to save removed rows."""
        progress, own = job.progress, self._own_rows.get(copy.source)
        rows = progress.target_rows
        is_all_ours = own is not None and rows in own.counts
        if is_all_ours and job.rows_to_remove and (copy.is_truncated or not is_permitted):
            await self._transaction.before_scan()
            is_all_ours = await checksum_checks.has_our_keys(self._transaction, copy, destination.table)
        # With `keeps_rows`, only the source's own deletes remove rows. A TRUNCATE of a table that has no
        # `RowChecksum` also counts as asked for.
        removes_unasked = job.rows_to_remove and not (copy.keeps_rows or (copy.is_truncated and own is None))
        may_overwrite = own is not None and rows > max(own.counts) and progress.found.get("change")
        if (removes_unasked or may_overwrite) and not (is_all_ours or is_permitted):
            raise _foreign_rows(destination.table, rows, own)
        is_certain = is_all_ours and own is not None and not own.collided
        progress.saves_removed_rows |= not ((copy.is_truncated and is_certain) or copy.derivation.soft_delete)

    async def _follow(self, copy: TableCopy, table: TargetTable, *, is_permitted: bool) -> None:
        """Run the layout's DDL. A change of type rewrites every row, so it needs the merge's permission."""
        plan, own = ddl_plan.plan(copy, table), self._own_rows.get(copy.source)
        if plan.alters_table or plan.adoptions:
            self._transaction.forbid_step_commits()
        objection, lasting = None, ""
        if plan.retypes and table.is_owned and self._transaction.dialect.has_transactional_ddl:
            # Nobody may add a row between the check and the DDL, which may empty its column.
            is_shared = any(retype.was.is_inherited for retype in plan.retypes)
            locked = sql.name(*(table.root if is_shared else table.name))
            await self._transaction.run([f"LOCK TABLE {locked} IN SHARE ROW EXCLUSIVE MODE"])
        if plan.retypes and await catalog.has_rows(self._server.connection, table):
            lasting = "the rows that it keeps" * (copy.keeps_rows or not copy.has_all_rows)
            if not is_permitted:
                rows, objection = await self._check_ownership(copy, table)
                if objection and own and rows > max(own.counts):
                    raise objection
        if plan.retypes and not (objection or lasting):
            objection, lasting = await self._judge_relatives(table, [retype.was for retype in plan.retypes])
        try:
            await self._evolution.follow(copy, table, may_empty=not (objection or lasting))
        except WouldLoseValues as error:
            await self._evolution.obstacles.put_back(copy, is_merged=True)
            if objection and not lasting:
                raise objection from None
            raise MergeHeld(f"{error.message}, and the load cannot bring back {lasting}", error.fix) from None

    async def objection(self, copy: TableCopy, table: TargetTable) -> MergeHeld | None:
        """Return an error if the table may have rows that others wrote, unless changing them is permitted."""
        return None if await self.is_permitted(copy) else (await self._check_ownership(copy, table))[1]

    async def _check_ownership(self, copy: TableCopy, table: TargetTable) -> tuple[int, MergeHeld | None]:
        own = self._transaction.applier.own_rows.get(copy.source)
        rows, are_ours = await checksum_checks.check_rows(self._transaction, own, copy, table)
        return rows, None if are_ours else _foreign_rows(table, rows, self._own_rows.get(copy.source))

    async def _judge_relatives(
        self, table: TargetTable, columns: list[TargetColumn]
    ) -> tuple[MergeHeld | None, str]:
        """Check whether these columns may be set to NULL in the other tables that share them.

        Return an error if one of those tables may have rows that others wrote, or else a description of the
        rows that no load will write again. If there is neither, the columns may be emptied.
        """
        copies = {c.target: c for c in self._transaction.copies.values() if c.target and c.table_oid}
        loaded = []
        for relative in await catalog.relatives_with_rows(self._server, table, columns, copies.keys()):
            copy = copies.get(relative.name)
            if not (copy and _awaits_a_load(copy) and copy.table_oid == relative.oid):
                return None, f"the rows of {relative.display_name}, which has the column too"
            loaded.append((copy, relative))
        for copy, relative in loaded:
            if objection := await self.objection(copy, relative):
                return objection, ""
        return None, ""
