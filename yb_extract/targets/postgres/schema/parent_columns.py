"""Plans the DDL for the columns of a parent that has no captured table under it. It does no I/O.

The record of its columns may be older than the table, since the DDL of former partitions has changed that
too. So a step is planned only if the table still needs it.
"""

from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import is_same_sql
from yb_extract.postgres import sql
from yb_extract.targets.postgres.schema.ddl_plan import name_aside
from yb_extract.targets.postgres.schema.parents import Columns
from yb_extract.targets.postgres.schema.table_definition import TableDefinition
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable

_NO_COLUMN = ("", "", ())
_EXPRESSION = "expression"
"""Stands among the needs of a column that the source generates, unlike one that only the DBA has so."""


def of_source(structure: Structure, table: SchemaObject) -> Columns:
    return {
        c.columns[0]: (
            c.name,
            c.definition,
            c.needs + (_EXPRESSION,) * len(structure.parts(c, Kind.GENERATED)),
        )
        for c in structure.parts(table, Kind.COLUMN)
    }


def changes(
    table: TargetTable,
    recorded: Columns,
    wanted: Columns,
    definition: TableDefinition,
    *,
    is_empty: bool,
    may_drop: bool,
) -> list[str]:
    """Build the DDL for the source's changes since the record. Only a table with no rows loses anything."""
    former = {name: recorded.get(number, _NO_COLUMN)[0] for number, (name, *_) in wanted.items()}
    lost = {name for number, (name, *_) in recorded.items() if number not in wanted} - former.keys()
    moves = {was: name for name, was in former.items() if was != name and (is_empty or was not in former)}
    columns, clauses = {column.name: column for column in table.columns}, []

    def rename(old: str, new: str) -> None:
        clauses.append(f"RENAME {sql.name(old)} TO {sql.name(new)}")
        columns[new] = columns.pop(old)

    for name, column in list(columns.items()) if is_empty else ():
        if former.get(name, name) != name and _is_computed_otherwise(column, definition):
            rename(name, aside := name_aside(name, column.attnum))
            if name in moves:
                moves[aside] = moves.pop(name)
            else:
                lost.add(aside)
    for name in sorted(lost & columns.keys()) if is_empty and may_drop else ():
        clauses.append(f"DROP {sql.name(name)}")
        del columns[name]
    while old := next((old for old, new in moves.items() if old in columns and new not in columns), ""):
        rename(old, moves.pop(old))
    for number, (name, type_name, needs) in wanted.items():
        is_now_plain = _EXPRESSION in recorded.get(number, _NO_COLUMN)[2] and _EXPRESSION not in needs
        if is_now_plain and name in columns and columns[name].is_generated:
            clauses.append(f"ALTER {sql.name(name)} DROP EXPRESSION")
        if name not in columns:
            if name in definition.columns and former[name] != name:
                clauses.append(f"ADD {sql.name(name)} {definition.columns[name]}")
        elif (
            is_empty
            and _differs(recorded.get(number), wanted[number])
            and columns[name].type_name != type_name
        ):
            clauses.append(f"ALTER {sql.name(name)} TYPE {type_name} USING NULL")
    return [f"ALTER TABLE {table.sql_name} {clause}" for clause in clauses]


def _differs(was: tuple[str, str, tuple[str, ...]] | None, now: tuple[str, str, tuple[str, ...]]) -> bool:
    """Tell whether a column has another name or type than in the record."""
    return not was or was[:2] != now[:2] or {*was[2], _EXPRESSION} != {*now[2], _EXPRESSION}


def _is_computed_otherwise(column: TargetColumn, definition: TableDefinition) -> bool:
    """Tell whether a column cannot stand for the source's of its name, as no ALTER gives it an expression."""
    ours = column.expression if column.is_generated else ""
    theirs = definition.expressions.get(column.name, "")
    return column.name in definition.columns and not is_same_sql(ours or "", theirs)
