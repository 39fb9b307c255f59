"""Finds the tables that must leave their parents before a column's name goes to a new column. It does no I/O.

The old column is renamed aside, which the server does in the whole family. But at the source a relative may
have kept it, as a child does that has it as its own too.
"""

from yb_extract.model.structure import Structure
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable

Member = tuple[TableCopy, TargetTable]


def to_separate(
    structure: Structure, copy: TableCopy, table: TargetTable, family: list[Member]
) -> list[Member]:
    """Return the members that leave before the copy's DDL. `structure` is the source's after that DDL."""
    bound = bound_columns(copy, table)
    in_use = {column.attnum for column in bound.values()}
    replaced = [
        column
        for column in table.columns
        if column.attnum not in in_use and column.name not in bound
        if _source_has(structure, copy, column.name)
    ]
    keepers = {
        member.name: (other, member)
        for column in replaced
        for other, member in family
        if (theirs := bound_columns(other, member).get(column.name)) and theirs.name == column.name
        if member.alter(theirs) == table.alter(column) and _source_has(structure, other, column.name)
    }
    if keepers and (table.is_partition or not keepers.keys().isdisjoint(table.ancestors)):
        return [(copy, table)]
    return [
        (other, member) for other, member in keepers.values() if keepers.keys().isdisjoint(member.parents)
    ]


def _source_has(structure: Structure, copy: TableCopy, name: str) -> bool:
    """Tell whether the source's table has the very column that the copy's layout calls so."""
    table = structure.tables.get(copy.source)
    attnums = (column.attnum for column in copy.layout.columns if column.name == name)
    return table is not None and any(f"{table.id}.{attnum}" in structure.objects for attnum in attnums)
