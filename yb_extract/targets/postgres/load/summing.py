"""Reads rows from the target, and sums their keys in the ways that `RowChecksum` defines."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.apply.row_checksum import (
    RowChecksum,
    hash_by_server,
    sum_by_server,
    sum_of_keys,
)
from yb_extract.targets.postgres.load import paging
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction

_COPY_BYTES = 1 << 20


class KeySum(NamedTuple):
    """One sum to take: the SQL for the values of a row's key, and which side hashes them."""

    values: list[str]
    by_server: bool


def key_sum(own: RowChecksum, values: Mapping[int, str]) -> KeySum:
    """Describe the sum that `own` keeps. `values` has the SQL for each column, by its number."""
    masked = {n: _without_labels(values.get(n, "NULL"), own.masked_labels) for n in own.masked_attnums}
    return KeySum([masked.get(n) or values.get(n, "NULL") for n in own.attnums or (0,)], own.by_server)


def columns_of(table: TargetTable) -> dict[int, str]:
    """Return the SQL for each column of the table `t` as it is summed, by its number."""
    return {column.attnum: column.comparable(f"t.{sql.name(column.name)}") for column in table.columns}


def _without_labels(value: str, labels: Sequence[str]) -> str:
    """Build a value's text with one mark in place of any of these enum labels.

    Quotes are left out, because an array, range or composite may quote one label and not the other.
    """
    bare = sorted((re.sub(r'["\\]', "", label) for label in labels), key=len, reverse=True)
    choices = "|".join(re.sub(r"([.^$*+?()[\]{}|])", r"\\\1", label) for label in bare)
    pattern, quotes = sql.literal(rf"(?<![^({{[,])(?:{choices})(?![^])}},])"), sql.literal('"\\')
    return f"""regexp_replace(translate({value}::text, {quotes}, '') COLLATE "C", {pattern}, '"', 'g')"""


async def sum_rows(connection: Connection, rows: str, sums: Sequence[KeySum]) -> list[int]:
    """Return the number of `rows`, which is a FROM clause, and then each sum.

    One statement takes them all, so they are sums of the very same rows.
    """
    if all(one.by_server for one in sums):
        totals = ", ".join(sum_by_server(one.values) for one in sums)
        [found] = await connection.query(f"SELECT count(*), {totals} FROM {rows}")
        return [int(value or 0) for value in found]
    wanted = [[hash_by_server(one.values)] if one.by_server else one.values for one in sums]
    places = {value: place for place, value in enumerate(dict.fromkeys(v for one in wanted for v in one))}
    results = [0] * (len(sums) + 1)
    copying = f"COPY (SELECT {', '.join(places)} FROM {rows}) TO STDOUT"
    async for lines in connection.copy_out(copying, _COPY_BYTES):
        results[0] += len(lines)
        for number, (one, values) in enumerate(zip(sums, wanted, strict=True), 1):
            key = [places[value] for value in values]
            if one.by_server:
                results[number] += sum(int(line.split(b"\t")[key[0]]) for line in lines)
            else:
                results[number] += sum_of_keys(b"".join(lines), () if values == [*places] else key)
    return results


async def sum_table(transaction: TargetTransaction, table: TargetTable, sums: Sequence[KeySum]) -> list[int]:
    """Take each sum over the whole table, a step at a time."""
    await transaction.applier.wait()
    totals = [0] * len(sums)
    async for condition, _ in paging.steps(transaction.server, table):
        _, *found = await sum_rows(transaction.connection, f"{table.only_name} t WHERE {condition}", sums)
        totals = [total + more for total, more in zip(totals, found, strict=True)]
    return totals


async def delete_rows(
    transaction: TargetTransaction,
    table: TargetTable,
    own: RowChecksum,
    joined: str = "",
    condition: str = "true",
) -> list[int]:
    """Delete the rows of `t` that meet the condition, and return their number and the sum of their keys."""
    connection, rows, keys = transaction.connection, f"{table.only_name} t", key_sum(own, columns_of(table))
    reading = f"{rows}{joined and ', ' + joined} WHERE {condition}"
    deleting = f"DELETE FROM {rows}{joined and ' USING ' + joined} WHERE {condition}"
    await transaction.applier.begin()
    if table.has_replica_triggers:  # a rule may allow no RETURNING
        _, total = await sum_rows(connection, reading, [keys])
        return [*await transaction.run([deleting]), total]
    # Keys that we hash ourselves are read first. If other rows are deleted, the server's sums differ.
    read = expected = 0
    if not keys.by_server:
        _, read, expected = await sum_rows(connection, reading, [keys, KeySum(keys.values, True)])
    [[count, deleted]] = await connection.query(
        f"""WITH gone AS ({deleting} RETURNING {hash_by_server(keys.values)} AS hash)
            SELECT count(*), sum(hash) FROM gone"""
    )
    return [int(count or 0), read + int(deleted or 0) - expected]
