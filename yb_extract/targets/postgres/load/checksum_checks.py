"""Checks that a target table has only the keys that the Replicat wrote, by the sum in its `RowChecksum`.

The sum is updated from the rows that we write. A reading of the table replaces it only if the same statement
has also found the old sum, so a row that somebody else has put there is never taken for ours. That is how the
sum moves to other columns, and outlives DDL that changes how values print. A table that fails such a check is
in doubt until a load replaces its rows.
"""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from yb_extract.model.layout import Column
from yb_extract.postgres import numerics, sql
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.errors import ServerError
from yb_extract.targets.postgres.apply.destination import Destination, TargetField
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum, TypeAlteration
from yb_extract.targets.postgres.catalog import retyped
from yb_extract.targets.postgres.load import paging
from yb_extract.targets.postgres.load.lasting_values import TableTypes
from yb_extract.targets.postgres.load.summing import KeySum, columns_of, key_sum, sum_table
from yb_extract.targets.postgres.schema.ddl_plan import Retype
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.time_zone import printed_in_utc
from yb_extract.targets.postgres.transaction import TargetTransaction

_INTEGERS = {"smallint", "integer", "bigint"}
_STRINGS = re.compile(r"text|character varying(\(\d+\))?")
# `xml` is among them because each printing drops a leading line break.
_PRINTED_BY_DATABASE = re.compile(r"money\b|aclitem\b|reg[a-z]+\b|xml\b")
_HOLDING_FLOATS = re.compile(r"\b(real|double precision|point|line|lseg|box|path|polygon|circle|cube)\b")


def _prints_as_sent(transaction: TargetTransaction, copy: TableCopy, field: TargetField) -> bool:
    """Tell whether the target prints a field's values as the source did, so that we can hash them."""
    column = copy.layout.columns[field.place]
    sent, stored = column.plain_type or column.type_name, field.column.plain_type
    if field.conversion or field.column.ignores_zeros:
        return False
    if _STRINGS.fullmatch(stored) or {sent, stored} <= _INTEGERS:
        return True
    if sent != stored or _PRINTED_BY_DATABASE.match(stored):
        return False
    # YugabyteDB 2024.2 prints floats with more digits. No table without a key comes from there.
    has_short_floats = not copy.layout.key and transaction.dialect.prints_shortest_floats
    return has_short_floats or not _HOLDING_FLOATS.search(stored)


def summed_fields(
    transaction: TargetTransaction, copy: TableCopy, destination: Destination
) -> tuple[list[TargetField], RowChecksum]:
    """Return the fields that a destination's sum should cover, and an empty checksum of that form."""
    own = transaction.applier.own_rows.get(copy.source)
    fields, written = destination.key or destination.fields, {f.column.attnum: f for f in destination.fields}
    covered = own.full_attnums or own.attnums if own else ()
    if not destination.key and own and own.key_sum and written.keys() >= set(covered):
        fields = [written[attnum] for attnum in covered]  # so a new column costs no scan
    by_server = not all(_prints_as_sent(transaction, copy, field) for field in fields)
    return fields, RowChecksum(attnums=tuple(field.column.attnum for field in fields), by_server=by_server)


async def has_our_keys(transaction: TargetTransaction, copy: TableCopy, table: TargetTable) -> bool:
    """Tell whether the table's keys are the ones that we wrote. The caller compares the counts."""
    return await _has_keys(transaction, transaction.applier.own_rows[copy.source], copy, table)


async def _has_keys(
    transaction: TargetTransaction, own: RowChecksum, copy: TableCopy, table: TargetTable
) -> bool:
    if own.is_in_doubt or not own.attnums:
        return not own.is_in_doubt
    current = await _sum_of(transaction, own, table)
    return own.has_sum(*await sum_table(transaction, copy.part_of(table), [current]))


async def _sum_of(transaction: TargetTransaction, own: RowChecksum, table: TargetTable) -> KeySum:
    """Describe the sum that a checksum keeps of the table as it is now."""
    if not own.alteration:
        return key_sum(own, columns_of(table))
    await transaction.applier.wait()
    types = await TableTypes.read(transaction.connection, table)
    return key_sum(own, types.lasting_columns(table, own.alteration))


class CheckedRows(NamedTuple):
    """How many rows a copy's table has, and whether they are just the ones that we wrote."""

    number: int
    are_ours: bool


async def check_rows(
    transaction: TargetTransaction, own: RowChecksum | None, copy: TableCopy, table: TargetTable
) -> CheckedRows:
    """Count and sum the copy's part of a table, and compare that with what its Replicat has written."""
    await transaction.before_scan()
    rows = await paging.count_rows(transaction.server, copy.part_of(table))
    return CheckedRows(
        rows, bool(own and rows in own.counts and await _has_keys(transaction, own, copy, table))
    )


async def _check_and_sum(
    transaction: TargetTransaction, copy: TableCopy, table: TargetTable, sums: list[KeySum]
) -> list[int]:
    """Return the table's current sum and then these others, or nothing if its keys are not all ours."""
    own = transaction.applier.own_rows[copy.source]
    if own.is_in_doubt:
        return []
    if own.key_sum == 0 and own.counts == (0, 0):  # we have no rows there
        return [0] * (len(sums) + 1)
    await transaction.before_scan()
    current = await _sum_of(transaction, own, table)
    found = await sum_table(transaction, copy.part_of(table), [current, *sums])
    return found if own.has_sum(found[0]) else []


async def change_form(
    transaction: TargetTransaction, copy: TableCopy, table: TargetTable, form: RowChecksum
) -> None:
    """Make the table's sum cover the columns that `form` does, hashed in the same way."""
    records = transaction.applier.own_rows
    if (own := records.get(copy.source)) and (new := own.in_form_of(form)) != own:
        found = await _check_and_sum(transaction, copy, table, [await _sum_of(transaction, new, table)])
        records[copy.source] = replace(new, key_sum=found[1] if found else None, shifts=())
        transaction.changed.add(copy.source)


async def track_keys(transaction: TargetTransaction, copy: TableCopy, destination: Destination) -> None:
    """Choose the columns that the sum of keys covers, and make the destination update that sum."""
    fields, form = summed_fields(transaction, copy, destination)
    await change_form(transaction, copy, destination.table, form)
    if own := transaction.applier.own_rows.get(copy.source):
        destination.summed, destination.sums_by_server = [] if own.is_in_doubt else fields, form.by_server


def _summing(
    transaction: TargetTransaction, table: TargetTable, names: Collection[str]
) -> list[tuple[TableCopy, TargetTable, set[int]]]:
    """Find the table and those of its relatives whose sums cover some of these columns, and the columns."""
    found = []
    for copy, member in transaction.members(table):
        own = transaction.applier.own_rows.get(copy.source)
        attnums = {column.attnum for column in member.columns if column.name in names}
        if own and member.is_writable and attnums.intersection(own.attnums):
            found.append((copy, member, attnums))
    return found


async def before_clearing(transaction: TargetTransaction, table: TargetTable, names: Collection[str]) -> None:
    """Move the sums off columns that are about to be cleared or dropped, also in the table's relatives.

    The new sums are committed, so call it outside any transaction.
    """
    for copy, member, attnums in _summing(transaction, table, names):
        own = transaction.applier.own_rows[copy.source]
        others = [binding.attnum for binding in copy.bindings if binding.name and binding.attnum]
        left = [n for n in own.attnums if n not in attnums] or [n for n in others if n not in attnums]
        await change_form(transaction, copy, member, RowChecksum(attnums=(*left,) or (0,), by_server=True))
        await transaction.commit()


async def before_retyping(transaction: TargetTransaction, table: TargetTable, retype: Retype) -> None:
    """Work out what each sum will be once a column has its new type, by a cast or by being emptied.

    Each outcome is stored as a possible shift of the sum, so it does not matter when the process dies.
    """
    names = [
        column.name for column in transaction.tables[table.name].columns if column.attnum == retype.was.attnum
    ]
    for copy, member, [attnum] in _summing(transaction, table, names):
        own, values = transaction.applier.own_rows[copy.source], columns_of(member)
        outcomes = ["NULL::text"]
        if await _can_compute(transaction, member, cast := retype.converted(f"t.{sql.name(names[0])}")):
            outcomes += [cast, printed_in_utc(cast)] if transaction.connection.leaves_utc else [cast]
            if await _may_ignore_zeros(transaction, retype):
                outcomes.append(numerics.trimmed_sql(cast))
        sums = [key_sum(own, values | {attnum: outcome}) for outcome in outcomes]
        found = await _check_and_sum(transaction, copy, member, sums)
        shifts = tuple(total - found[0] for total in found[1:])
        transaction.applier.own_rows[copy.source] = replace(
            own, key_sum=found[0] if found else None, shifts=shifts
        )
        transaction.changed.add(copy.source)


async def _may_ignore_zeros(transaction: TargetTransaction, retype: Retype) -> bool:
    """Tell whether the column may be summed without its trailing zeros once it has its new type."""
    if not (transaction.source_trims_numerics or transaction.dialect.trims_numerics):
        return False
    column = await retyped(transaction.connection, retype.was, Column("", 0, -1, retype.type_name))
    return column.base_type == "numeric"


async def _can_compute(transaction: TargetTransaction, table: TargetTable, value: str) -> bool:
    await transaction.applier.wait()
    async for step, _ in paging.steps(transaction.server, table):
        outcome = await transaction.attempt([f"SELECT count({value}) FROM {table.only_name} t WHERE {step}"])
        await transaction.before_scan()
        if isinstance(outcome, ServerError):
            return False
    return True


def _summed_tables(transaction: TargetTransaction) -> list[tuple[TableCopy, TargetTable]]:
    return [
        (copy, table)
        for copy in transaction.copies.values()
        if copy.source in transaction.applier.own_rows
        if copy.target and (table := transaction.tables.get(copy.target))
        if table.oid == copy.table_oid and table.is_writable
    ]


async def finish_type_change(transaction: TargetTransaction) -> None:
    """Give the sums their full form again after `around_type_change`, or after a crash inside it.

    This cannot wait for a table's next row, since no row can be added to a sum of that form.
    """
    for copy, table in _summed_tables(transaction):
        own = transaction.applier.own_rows[copy.source]
        if not (own.full_attnums or own.masked_attnums or own.alteration):
            continue
        before = own.alteration
        form = RowChecksum(attnums=own.full_attnums or own.attnums, by_server=(before or own).by_server)
        if before and await _is_unaltered(transaction, table, before):  # so what is to be dropped counts too
            restored = replace(own.in_form_of(form), key_sum=before.key_sum, shifts=before.shifts)
            transaction.applier.own_rows[copy.source] = restored
            transaction.changed.add(copy.source)
        else:
            await change_form(transaction, copy, table, form)
        await transaction.commit()


async def _is_unaltered(transaction: TargetTransaction, table: TargetTable, before: TypeAlteration) -> bool:
    await transaction.applier.wait()
    types = await TableTypes.read(transaction.connection, table)
    return types.attribute_numbers(before.type_oid) == before.attributes


@asynccontextmanager
async def around_type_change(
    transaction: TargetTransaction,
    type_name: str,
    label: tuple[str, str] | None,
    dropped: Collection[int] = (),
) -> AsyncIterator[None]:
    """Keep every table's sum valid while the block changes how a type prints. `type_name` is SQL for it.

    Meanwhile the sums treat a `label`'s old and new name as one, or else leave out a composite type's
    new attributes and those with the numbers in `dropped`. So they hold whether or not the DDL has run, also
    after a crash. Call it outside any transaction. The block must write no rows, and must let any error end
    the session.
    """
    records = transaction.applier.own_rows
    tables = {table.oid: (copy, table) for copy, table in _summed_tables(transaction)}
    columns = f"""SELECT concat(attrelid, ' ', attnum), atttypid, atttypmod FROM pg_attribute
                  WHERE attrelid = ANY(ARRAY{[*tables]}::oid[]) AND attnum > 0 AND NOT attisdropped"""
    await transaction.applier.wait()
    type_oid = int(
        await transaction.connection.value(f"SELECT to_regtype({sql.literal(type_name)})::oid") or 0
    )
    affected: defaultdict[int, list[int]] = defaultdict(list)
    for [column] in await transaction.connection.query(
        f"""{with_type_parts(columns)}
            SELECT DISTINCT whole FROM parts WHERE type = {type_oid}::oid ORDER BY 1"""
    ):
        oid, attnum = map(int, (column or "").split())
        if attnum in records[tables[oid][0].source].attnums:
            affected[oid].append(attnum)
    for oid, attnums in affected.items():
        copy, table = tables[oid]
        own = records[copy.source]
        if label:
            interim = replace(own, masked_attnums=tuple(attnums), masked_labels=label)
        else:
            numbers = (await TableTypes.read(transaction.connection, table)).attribute_numbers(type_oid)
            alteration = TypeAlteration(
                type_oid, numbers, (*dropped,), own.key_sum, own.shifts, own.by_server
            )
            interim = replace(own, by_server=True, alteration=alteration)
        await change_form(transaction, copy, table, interim)
    await transaction.commit()
    yield
    await finish_type_change(transaction)
