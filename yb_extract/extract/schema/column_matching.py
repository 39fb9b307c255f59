"""Decides which column is which, from one layout to the next.

A Relation message has names but no column numbers, and any name can be a rename. The catalog has the numbers
but is ahead of the stream. So we list every numbering that some history of DDL could explain, and accept one
only if no other fits.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from yb_extract.model.layout import Column, ColumnChange, Layout, Money
from yb_extract.postgres.catalog.tables import CatalogColumn, CatalogTable
from yb_extract.postgres.replication.pgoutput import WireColumn

_TEXT, _VARCHAR = 25, 1043
_UNKNOWN = False, None, None


def is_numbered(layout: Layout) -> bool:
    return all(column.attnum is not None for column in layout.columns)


def shape(columns: Sequence[Column | WireColumn | CatalogColumn]) -> list[tuple[str, int, int]]:
    return [(column.name, column.type_oid, column.type_modifier) for column in columns]


def type_facts(columns: Sequence[Column]) -> list[tuple[str, Money | None]]:
    """Return the facts about the columns' types that the catalog has and a Relation message lacks."""
    return [(column.plain_type, column.money) for column in columns]


def number_columns(before: Layout, last_attnum: int, count: int, ahead: CatalogTable) -> list[int] | None:
    """Return the attnums of a layout with `count` columns, or None unless exactly one numbering fits.

    The layout is later than `before`, and no later than the catalog's `ahead`.
    """
    if not is_numbered(before):
        return None
    found: list[int] | None = None
    for numbering in _numberings(before, last_attnum, count, ahead):
        if found is not None and numbering != found:
            return None
        found = numbering
    return found


def _numberings(before: Layout, last_attnum: int, count: int, ahead: CatalogTable) -> Iterator[list[int]]:
    alive = {column.attnum for column in ahead.columns}
    old = [column.attnum or 0 for column in before.columns]
    new = [n for n in range(last_attnum + 1, ahead.last_attnum + 1) if n not in ahead.unsent_attnums]
    for added in range(len(new) + 1):
        existed = old + new[:added]
        # A column that is alive today was there all along; a dropped one may have gone already.
        certain = [attnum for attnum in existed if attnum in alive]
        if len(certain) > count:
            return
        doubtful = [attnum for attnum in existed if attnum not in alive]
        for still_there in combinations(doubtful, count - len(certain)):
            yield sorted([*certain, *still_there])


def from_wire(
    wire: Sequence[WireColumn],
    attnums: Sequence[int | None],
    before: Sequence[Column],
    ahead: Sequence[Column],
) -> tuple[Column, ...]:
    """Build columns with the stream's names and types, and other details from `before` or the catalog."""
    by_attnum = {column.attnum: column for column in (*ahead, *before) if column.attnum}
    type_names = {(column.type_oid, column.type_modifier): column.type_name for column in (*ahead, *before)}
    by_type = {column.type_oid: (column.plain_type, column.money) for column in (*before, *ahead)}
    columns = []
    for column, attnum in zip(wire, attnums, strict=True):
        known = by_attnum.get(attnum or 0)
        type_name = type_names.get((column.type_oid, column.type_modifier), "")
        not_null, default, in_root = (known.not_null, known.default, known.in_root) if known else _UNKNOWN
        facts = type_name, attnum, not_null, default, *by_type.get(column.type_oid, ("", None))
        columns.append(Column(column.name, column.type_oid, column.type_modifier, *facts, in_root=in_root))
    return tuple(columns)


def differences(before: Layout, after: Layout, ahead: CatalogTable | None) -> tuple[ColumnChange, ...]:
    """List the changes in an order that can be applied: drops first, so that their names are free."""
    if not (ahead and is_numbered(before) and is_numbered(after)):
        return ()
    old, new = ({column.attnum: column for column in layout.columns} for layout in (before, after))
    old_rows = {column.attnum: column.old_rows for column in ahead.columns}
    changes = [ColumnChange("drop", column.name) for attnum, column in old.items() if attnum not in new]
    for attnum, column in new.items():
        if attnum not in old:
            is_gone = attnum not in old_rows  # dropped since, and its default with it
            changes.append(ColumnChange("add", column.name, "", old_rows.get(attnum or 0), is_gone))
            continue
        was = old[attnum]
        if was.name != column.name:
            changes.append(ColumnChange("rename", column.name, was.name))
        if (was.type_oid, was.type_modifier) != (column.type_oid, column.type_modifier):
            changes.append(ColumnChange("retype", column.name, was.type_name))
    if key_attnums(before) != key_attnums(after):
        changes.append(ColumnChange("key", was=", ".join(before.key)))
    return tuple(changes)


def key_attnums(layout: Layout) -> list[int | None]:
    by_name = {column.name: column.attnum for column in layout.columns}
    return [by_name[name] for name in layout.key]


def revealed(before: Layout, last_attnum: int, after: Layout) -> list[str]:
    """Return the columns that the table has had for a while, and that readers get only from now on."""
    if not (is_numbered(before) and is_numbered(after)):
        return []
    old = {column.attnum for column in before.columns}
    return [c.name for c in after.columns if c.attnum not in old and (c.attnum or 0) <= last_attnum]


def unexplained_values(before: Layout, after: Layout) -> str | None:
    """Return why rows that nobody wrote may read differently under `after`, even with no rewrite."""
    old = {column.attnum: column for column in before.columns}
    for column in after.columns:
        was = old.get(column.attnum)
        if was and was.type_oid != column.type_oid and {was.type_oid, column.type_oid} != {_TEXT, _VARCHAR}:
            return f"column {column.name} changed its type"
        if was and was.money_decimals != column.money_decimals:
            return f"the money in column {column.name} has {column.money_decimals} decimals now"
    return None
