"""Lets a new inheritance child share the DDL that its parent's columns have yet to get. It does no I/O.

A child that is created alone has all its columns as its own, and no statement undoes that. So it is created
under its parent as that is now, and is bound like a child that has been there all along.
"""

from msgspec.structs import replace

from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.schema import ddl_plan
from yb_extract.targets.postgres.schema.column_binding import bound_columns, type_of
from yb_extract.targets.postgres.schema.table_definition import TableDefinition
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail.state import TableState


def awaits_ddl(copy: TableCopy, table: TargetTable) -> bool:
    """Tell whether a table's columns must still change before they take the rows of its copy's layout."""
    if not (copy.owes_ddl and copy.bindings):
        return False
    plan = ddl_plan.plan(copy, table)
    drops_a_domain = any(column.type_name != column.plain_type for column in plan.dropped)
    return bool(plan.columns or plan.additions or plan.retypes or drops_a_domain)


def is_in_step(child: TableCopy, parent: TableCopy, table: TargetTable) -> bool:
    """Tell whether a child may run the DDL of its parent, which has this table.

    Its layout must show the same changes. A change of type may lose values, so it needs the child's load.
    """
    ours, theirs = ({(c.name, c.type_name) for c in copy.layout.columns} for copy in (child, parent))
    may_retype = child.state != TableState.LIVE or not ddl_plan.plan(parent, table).retypes
    return theirs <= ours and may_retype


def can_create(definition: TableDefinition, child: TableCopy, parent: TableCopy, table: TargetTable) -> bool:
    """Tell whether each column that the child's CREATE TABLE names means the same in its parent's table."""
    bound, taken = bound_columns(parent, table), {column.name for column in table.columns}
    named = {*child.layout.key, *(definition.columns.keys() - definition.inherited)}
    shared = named.intersection(parent.layout.column_names)
    is_alike = all(name in bound and bound[name].name == name for name in shared)
    return is_alike and taken.isdisjoint(named - shared - set(parent.layout.generated))


def bind_like_parent(child: TableCopy, table: TargetTable, parent: TableCopy, above: TargetTable) -> None:
    """Give an unbound child its parent's bindings, and bind its further columns by their names."""
    attnums = {column.name: column.attnum for column in table.columns}
    ours = {column.attnum: attnums[column.name] for column in above.columns}
    child.bindings = [replace(binding, attnum=ours.get(binding.attnum, 0)) for binding in parent.bindings]
    child.kept = {ours[attnum]: name for attnum, name in parent.kept.items() if attnum in ours}
    bound = bound_columns(child, table)
    child.bindings += [
        ColumnBinding(column.name, bound[column.name].attnum, column.name, type_of(column))
        for column in child.layout.columns
        if column.name in bound and column.name not in parent.layout.column_names
    ]
    child.applied_key = tuple(bound[name].attnum for name in child.layout.key if name in bound)
