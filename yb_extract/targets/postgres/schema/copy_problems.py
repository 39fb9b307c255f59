"""Finds why a live table may give other query results on the target than at the source.

The causes include discarded rows, a missing or former parent, and misnamed or missing columns.
"""

from itertools import takewhile

from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.targets.postgres.checkpoint import EXCEPTIONS
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable

LACKS_CHANGES = "changes that were discarded or skipped"
_IN_DOUBT = "its values are in doubt"
SETTLED_BY_COMPARE = (LACKS_CHANGES, _IN_DOUBT)
"""The beginnings of the problems that end when `compare` finds the table equal."""


def problem(copy: TableCopy, table: TargetTable | None, routes: TableMap) -> str:
    """Describe the copy's first such problem and its fix, for `info`. Return "" if there is none."""
    if copy.discards.rows and copy.is_written:
        return f"{LACKS_CHANGES}: {copy.discards.rows:,}; {_fix_for_discards(copy)}"
    if copy.discards.doubt and copy.is_written:
        fix = "run `yb-extract compare`, and at the source write the inputs of the rows that differ anew"
        fix += " (a long text only by an expression, such as body || '')"
        if not copy.mirrors_source:
            fix = "check the rows that it got at that time, and then run `yb-extract compare --repair`"
        return f"{_IN_DOUBT}, since {copy.discards.doubt}; {fix}"
    if copy.unmerged:
        return copy.unmerged[0].problem
    if copy.renamed_from:
        return "its table is yet to get its new name, which another has; let the Extract read the catalog"
    if table is None:
        return ""
    if copy.misplaced and table.oid == copy.table_oid:
        return copy.misplaced
    if copy.columns.problem:
        return copy.columns.problem
    if not copy.is_written or copy.owes_ddl:
        return ""
    attnums = copy.uncleared
    if uncleared := [display_name(c.name) for c in table.columns if c.attnum in attnums]:
        return (
            f"the excluded or masked values of {', '.join(uncleared)} are still there, and the log says why; "
            "if that is for rows which the Replicat did not write, `yb-extract compare --repair` clears them"
        )
    if parent := _missing_parent(copy, table, routes):
        shown = display_name(*parent)
        fix = f"if that lasts, see the Replicat's log, or write MAPEXCLUDE {shown} and a MAP for this table"
        return f"a query of {shown} does not find its rows yet; {fix}"
    names = {column.name for column in table.columns}
    for name, column in bound_columns(copy, table).items():
        if column.name != name and name in names:
            aside, alter = sql.name(f"replaced_{column.attnum}"), table.alter(column)
            return (
                f"its column {display_name(name)} is written to {display_name(column.name)}, and another has "
                f"that name; {alter} RENAME {sql.name(name)} TO {aside}; "
                f"{alter} RENAME {sql.name(column.name)} TO {sql.name(name)}"
            )
    computed = {column.name for column in table.columns if column.is_generated}
    if missing := [display_name(name) for name in copy.layout.generated if name not in computed]:
        return (
            f"{table.display_name} does not compute the generated column {', '.join(missing)}; "
            "add it as at the source, or leave it out with the Extract's COLSEXCEPT"
        )
    return ""


def _fix_for_discards(copy: TableCopy) -> str:
    otherwise = "`yb-extract reload` it at its Extract, or correct it by hand and run `yb-extract compare`"
    if not copy.mirrors_source:
        otherwise = "apply the discard file's lines by hand, and then run `yb-extract compare --repair`"
    if copy.discards.exceptions:
        return f"fix the causes in {EXCEPTIONS}, and run `yb-extract retry`; or {otherwise}"
    return otherwise


def _missing_parent(copy: TableCopy, table: TargetTable, routes: TableMap) -> Name | None:
    """Return a mapped parent, or a parent of that, which the table does not lie under on the target."""
    for name in (*takewhile(routes.route, copy.partition_of), *copy.layout.inherits):
        if (route := routes.route(name)) and route.target not in table.ancestors:
            return name
    return None
