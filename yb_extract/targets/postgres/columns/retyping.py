"""Changes a column's type, under the objects that depend on it."""

import dataclasses
import logging
from collections.abc import Callable

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import Column, display_name
from yb_extract.model.structure import Kind
from yb_extract.postgres import sql
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.columns import dependents
from yb_extract.targets.postgres.columns.obstacles import Obstacles
from yb_extract.targets.postgres.connection import Unalterable, run_ddl
from yb_extract.targets.postgres.load import checksum_checks, paging, staging, summing
from yb_extract.targets.postgres.schema.ddl_plan import Retype
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction

log = logging.getLogger(__name__)

_INTEGERS = {"smallint": 2**15, "integer": 2**31, "bigint": 2**63}
"""The types that an identity can have, each with the first value that is too high for it."""
_IDENTITY = frozenset({Kind.IDENTITY})
_BAD_VALUE = "22"
_CAN_CAST = "pg_temp.yb_extract_can_cast"


class WouldLoseValues(YbxError):
    """Changing a column's type would lose values: no cast keeps them, and the column may not be emptied."""


async def has_row(
    transaction: TargetTransaction, copy: TableCopy, table: TargetTable, condition: str
) -> bool:
    """Tell whether a row meets the condition, or has a value on which it fails."""
    await transaction.before_ddl(copy)
    async for step, _ in paging.steps(transaction.server, table):
        query = f"SELECT FROM {table.only_name} WHERE {condition} AND {step} LIMIT 1"
        if await transaction.attempt([query]) != [0]:
            return True
        await transaction.before_ddl(copy)  # on YugabyteDB each step needs a snapshot of its own
    return False


async def run_in_steps(
    transaction: TargetTransaction, copy: TableCopy, table: TargetTable, statement: Callable[[str], str]
) -> int:
    """Run a statement that is safe to repeat on each step of the table, and return the row count."""
    rows = 0
    async for condition, _ in paging.steps(transaction.server, table):
        await transaction.applier.begin()
        rows += await run_ddl(transaction.connection, statement(condition), table.display_name)
        if transaction.dialect.expires_snapshots:
            transaction.changed.add(copy.source)
            await transaction.commit()
    return rows


def _narrow_identity(copy: TableCopy, retype: Retype) -> None:
    """Bring the bounds of the column's identity, if that is set aside, within those of its new type."""
    limit = _INTEGERS.get(retype.type_name, 0)
    for item in copy.columns.set_aside if limit else ():
        identity = item.subject
        if identity.kind is Kind.IDENTITY and item.objects[identity.parent].columns == (retype.was.attnum,):
            bounds = {
                name: str(min(max(int(identity.options[name]), -limit), limit - 1))
                for name in ("min", "max", "start")
            }
            item.objects[item.id] = replace(identity, options=identity.options | bounds)


def _has_own_columns_and_no_key(copy: TableCopy, table: TargetTable) -> bool:
    """Tell whether a table has values that outlast a load only in the rows that are still equal."""
    return not copy.layout.key and any(
        not column.is_generated and column.attnum not in copy.written_columns for column in table.columns
    )


class Retyping:
    """Runs one session's changes of type. The caller puts back what they have set aside."""

    def __init__(self, transaction: TargetTransaction, obstacles: Obstacles) -> None:
        self._transaction = transaction
        self._server, self._connection = transaction.server, transaction.connection
        self._obstacles = obstacles

    async def retype(self, copy: TableCopy, table: TargetTable, retype: Retype, *, may_empty: bool) -> None:
        """Change a column's type by a cast. If that fails and `may_empty` is set, empty it for the load."""
        if not may_empty and "ROUNDING" not in self._transaction.replicat.settings.allowed:
            await self._refuse_rounding(copy, table, retype)
        await checksum_checks.before_retyping(self._transaction, table, retype)
        collate = await self._collate(retype.was.collation, retype.type_name)
        refusal = await self.alter(copy, table, retype.was, retype.type_name, retype.casting(collate))
        if refusal is None:
            return
        if not may_empty:
            raise WouldLoseValues(refusal.code, refusal.message, refusal.fix)
        copy.owes_not_null += (retype.was.attnum,) * retype.was.not_null
        if retype.was.is_identity:  # which allows no NULL
            await self._set_aside(copy, table, retype.was, _IDENTITY)
        _narrow_identity(copy, retype)
        needs_equal_rows = any(_has_own_columns_and_no_key(*one) for one in self._transaction.members(table))
        if needs_equal_rows and await self._cast_some(copy, table, retype, collate, refusal):
            return
        if await self.alter(copy, table, retype.was, retype.type_name, retype.emptying(collate)) is None:
            return
        if not refusal.is_about_a_row:  # a partition key, say, which an empty table would have too
            raise refusal
        await self._remove_all_rows(copy, self._transaction.tables[table.name])
        copies = {c.target: c for c in self._transaction.copies.values() if c.target and c.table_oid}
        for relative in await catalog.relatives_with_rows(self._server, table, [retype.was], copies.keys()):
            if relative.name in copies:  # `may_empty` has been judged for each
                await self._remove_all_rows(copies[relative.name], relative)
        if refusal := await self.alter(copy, table, retype.was, retype.type_name, retype.casting(collate)):
            raise refusal

    async def _cast_some(
        self, copy: TableCopy, table: TargetTable, retype: Retype, collate: str, cause: Unalterable
    ) -> bool:
        """Cast the values that the new type takes, and return whether that worked.

        A table with no key and with columns of its own loses the other rows, since with a NULL the load could
        not tell them from rows that always had one. In its relatives the other values become NULL.
        `cause` is why the plain cast failed. Unless that is about a row, no row is removed.
        """
        body = (
            f"BEGIN PERFORM $1::{retype.type_name}; RETURN true; "
            "EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN RETURN false; END"
        )
        creation = (
            f"CREATE OR REPLACE FUNCTION {_CAN_CAST}(text) RETURNS boolean "
            f"LANGUAGE plpgsql AS {sql.literal(body)}"
        )
        if not (refusal := await self._obstacles.attempt(copy, creation, table.display_name)):
            if cause.is_about_a_row:
                for owner, member in await self._needing_equal_rows(table, retype.was):
                    await self._remove_refused_rows(owner, member, retype)
            retype = dataclasses.replace(retype, guard=_CAN_CAST)
            await checksum_checks.before_retyping(self._transaction, table, retype)
            refusal = await self.alter(copy, table, retype.was, retype.type_name, retype.emptying(collate))
        if refusal:
            message = "%s is emptied in all rows, so the load may replace them and their further values: %s"
            log.warning(message, display_name(retype.was.name), refusal.message)
        return not refusal

    async def _needing_equal_rows(
        self, table: TargetTable, column: TargetColumn
    ) -> list[tuple[TableCopy, TargetTable]]:
        """Find the copies that an ALTER of the column reaches, and that have own columns and no key."""
        members = self._transaction.members(table)
        targets = {member.name for copy, member in members if copy.table_oid}
        relatives = await catalog.relatives_with_rows(self._server, table, [column], targets)
        altered = {member.name for member in (table, *relatives)}
        return [
            (copy, copy.part_of(member))
            for copy, member in members
            if member.name in altered and _has_own_columns_and_no_key(copy, member)
        ]

    async def _remove_refused_rows(self, copy: TableCopy, table: TargetTable, retype: Retype) -> None:
        """Move the rows whose value the new type refuses to a table of removed rows, and out of the sum."""
        transaction, records = self._transaction, self._transaction.applier.own_rows
        refused = f"{retype.name}::text IS NOT NULL AND NOT {_CAN_CAST}({retype.name}::text)"
        if not await has_row(transaction, copy, table, refused):
            return
        name, total = await staging.create_for_removed_rows(transaction, copy, table), 0
        async for step, _ in paging.steps(self._server, table):
            await transaction.applier.begin()
            rows, own = f"{table.only_name} t WHERE {refused} AND {step}", records.get(copy.source)
            keys = summing.key_sum(own or RowChecksum(), summing.columns_of(table))
            _, key_sum = await summing.sum_rows(self._connection, rows, [keys])
            moving = f"""WITH gone AS (DELETE FROM {rows} RETURNING *)
                         INSERT INTO {sql.name(SCHEMA, name)} SELECT * FROM gone"""
            count = await run_ddl(self._connection, moving, table.display_name)
            total += count
            if own:
                records[copy.source] = own.plus(-count, -key_sum)
            transaction.changed.add(copy.source)
            if transaction.dialect.expires_snapshots:
                await transaction.commit()
        message = "%s: rows removed, because %s cannot take its new type: %d; they are in %s"
        column = display_name(retype.was.name)
        log.warning(message, table.display_name, column, total, display_name(SCHEMA, name))

    async def _collate(self, collation: str | None, type_name: str) -> str:
        """Build the clause that keeps a column's collation, which a change of type would reset."""
        takes_one = f"SELECT typcollation <> 0 FROM pg_type WHERE oid = to_regtype({sql.literal(type_name)})"
        return f" COLLATE {collation}" if collation and await self._connection.value(takes_one) == "t" else ""

    async def alter(
        self, copy: TableCopy, table: TargetTable, was: TargetColumn, type_name: str, statement: str
    ) -> Unalterable | None:
        """Run an ALTER that gives a column this type, and return the refusal if there is one.

        Indexes, constraints and defaults are set aside only if the server cannot convert them by itself. So
        a longer `varchar` rebuilds no index.
        """
        blocking = dependents.BLOCKING if type_name in _INTEGERS else dependents.BLOCKING | _IDENTITY
        await self._set_aside(copy, table, was, blocking)
        refusal = await self._obstacles.attempt(copy, statement, table.display_name)
        may_be_their_fault = refusal and not refusal.sqlstate.startswith(_BAD_VALUE)
        if may_be_their_fault and await self._set_aside(copy, table, was, dependents.CONVERTED):
            return await self._obstacles.attempt(copy, statement, table.display_name)
        return refusal

    async def _set_aside(
        self, copy: TableCopy, table: TargetTable, was: TargetColumn, kinds: frozenset[Kind]
    ) -> bool:
        table = self._transaction.tables[table.name]
        column = next(column for column in table.columns if column.attnum == was.attnum)  # by its new name
        structure = await self._obstacles.read(table)
        users = dependents.users(structure, dependents.family_columns(structure, table, column), kinds)
        return await self._obstacles.set_aside(copy, structure, users)

    async def refuses_null(self, type_name: str) -> bool:
        """Tell whether a type is a domain that does not take NULL."""
        return isinstance(await self._transaction.attempt([f"SELECT NULL::{type_name}"]), ServerError)

    async def to_base_type(self, copy: TableCopy, table: TargetTable, column: TargetColumn) -> None:
        """Give a column that we no longer write its domain's base type, if the domain does not take NULL."""
        if column.type_name != column.plain_type and await self.refuses_null(column.type_name):
            collate = await self._collate(column.collation, column.plain_type)
            statement = (
                f"{table.alter(column)} ALTER {sql.name(column.name)} TYPE {column.plain_type}{collate}"
            )
            if refusal := await self.alter(copy, table, column, column.plain_type, statement):
                raise refusal
            await self._obstacles.reread(table)

    async def _refuse_rounding(self, copy: TableCopy, table: TargetTable, retype: Retype) -> None:
        """Raise if the new type would change a value, since no load will write the value again."""
        was, source = retype.was, next(c for c in copy.layout.columns if c.type_name == retype.type_name)
        await self._transaction.before_ddl(copy)
        old = Column(was.name, was.type_oid, -1, was.plain_type)
        conversion = Conversion(old, await catalog.retyped(self._connection, was, source))
        changes = conversion.changes(f"{retype.name}::text")
        if was.is_zoned != conversion.target.is_zoned:
            changes = f"{retype.name}::text IS NOT NULL"  # the source may have cast it in any time zone
        elif not conversion.may_change_values:
            return
        for member in [table, *await catalog.relatives_with_rows(self._server, table, [was], ())]:
            if not await has_row(self._transaction, copy, member, changes):
                continue
            raise WouldLoseValues(
                Code.NOT_ALLOWED,
                f"{member.display_name} has values in {display_name(was.name)} "
                f"that its new type, {retype.type_name}, would change",
                f"convert them yourself, with a USING of your own in {retype.by_cast}; or add ALLOW ROUNDING",
            )

    async def _remove_all_rows(self, copy: TableCopy, table: TargetTable) -> None:
        """Move all rows to a table of removed rows, because their key cannot be converted to its new type."""
        name = await staging.create_for_removed_rows(self._transaction, copy, table)
        deleting = f"WITH gone AS (DELETE FROM {table.only_name} WHERE"
        saving = f"RETURNING *) INSERT INTO {sql.name(SCHEMA, name)} SELECT * FROM gone"
        rows = await run_in_steps(self._transaction, copy, table, lambda step: f"{deleting} {step} {saving}")
        self._transaction.applier.own_rows[copy.source] = RowChecksum()
        self._transaction.changed.add(copy.source)
        message = "%s: rows removed, because their key cannot take its new type: %d; they are in %s"
        log.warning(message, table.display_name, rows, display_name(SCHEMA, name))
