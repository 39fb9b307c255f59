"""Decides which target column each source column is written to."""

from collections.abc import Iterable

from msgspec.structs import replace

from yb_extract.targets.postgres.columns.bindings import ColumnBinding
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.trail import Column, Layout


def type_of(column: Column) -> str:
    """Return the column's type, or `text` if the column was gone before the Extract could look it up."""
    return column.type_name or "text"


def bound_columns(copy: TableCopy, table: TargetTable) -> dict[str, TargetColumn]:
    """Return the target column of each of the layout's columns that has one."""
    by_attnum = {column.attnum: column for column in table.columns}
    bindings = [binding for binding in copy.bindings if binding.attnum in by_attnum]
    found = {binding.name: by_attnum[binding.attnum] for binding in bindings}
    taken = {binding.attnum for binding in bindings} | set(copy.kept)
    free = {column.name: column for column in table.columns if column.attnum not in taken}
    return {
        name: column for name in copy.layout.column_names if (column := found.get(name) or free.get(name))
    }


def predates_change(table: TargetTable, layout: Layout, later: Layout) -> bool:
    """Tell whether a table has a layout's columns, and none of the names or types that a later one brings."""
    sent = [c for c in table.columns if not (c.is_generated and c.name in layout.generated)]
    there, old = ({c.name: c.type_name for c in columns} for columns in (sent, layout.columns))
    new = {c.name: c.type_name for c in later.columns if old.get(c.name) != c.type_name}
    has_new = any(name in there and (name not in old or there[name] == new[name]) for name in new)
    return old.keys() <= there.keys() and not (has_new or table.is_partitioned)


def renumber(copy: TableCopy, table: TargetTable) -> None:
    """Bind the columns by name to a table that was made anew, as by a restore."""
    attnums = {column.name: column.attnum for column in table.columns}
    renumbered = {
        binding.attnum: attnums.get(binding.applied_name, -1) for binding in copy.bindings if binding.attnum
    }
    copy.bindings = [replace(binding, attnum=renumbered.get(binding.attnum, 0)) for binding in copy.bindings]
    copy.applied_key = tuple(renumbered.get(attnum, -1) for attnum in copy.applied_key)
    copy.kept = {attnums[name]: name for name in copy.kept.values() if name in attnums}
    copy.provenance.move_to(table)
    copy.table_oid = table.oid


def settle(copy: TableCopy, table: TargetTable, old_types: dict[int, str], added: Iterable[str] = ()) -> None:
    """Record in the copy that the layout's DDL has run, except for columns that still have `old_types`."""
    made = {*added, *(binding.name for binding in copy.bindings if binding.is_made)}
    bound = bound_columns(copy, table)
    in_use = {column.attnum for column in bound.values()}
    retired = ({binding.attnum for binding in copy.bindings} | set(copy.kept)) - in_use
    copy.kept = {column.attnum: column.name for column in table.columns if column.attnum in retired}
    earlier = {binding.name: binding for binding in copy.bindings}
    copy.bindings = [
        ColumnBinding(name, attnum, name, old_types.get(attnum, type_of(column)), is_made=name in made)
        for column in copy.layout.columns
        for name, attnum in [(column.name, bound[column.name].attnum)]
    ]
    for binding in copy.bindings:
        if old := earlier.get(binding.name):
            binding.awaits_domain, binding.collation = old.awaits_domain, old.collation
            binding.is_unfilled = old.is_unfilled
    copy.applied_key = tuple(bound[name].attnum for name in copy.layout.key)
    copy.once_generated = tuple(name for name in copy.once_generated if name not in bound)
    copy.owes_ddl = bool(old_types)
    if copy.provenance.table:
        for attnum, name in copy.kept.items():  # it may have been renamed aside
            copy.provenance.record(attnum, name, ())
        copy.record_sources()


def leave_behind(copy: TableCopy, attnum: int, type_name: str) -> bool:
    """Give a source column a new target column, if the old one has values that no load brings back.

    Return whether that was done. It needs a load to fill the new column, unless the copy only appends.
    """
    binding = next(binding for binding in copy.bindings if binding.attnum == attnum)
    is_filled = copy.derivation.is_history or bool(copy.staging)
    if copy.has_all_rows or not is_filled or binding.name in copy.layout.key:
        return False
    copy.begin_provenance()
    copy.bindings.append(ColumnBinding(binding.name, applied_type=type_name, is_added=True))
    binding.name = ""
    return True


def needs_retype(binding: ColumnBinding, column: Column, there: TargetColumn) -> bool:
    """Tell whether the target's column is to get a new type. It keeps one that the DBA has given it."""
    is_ours = there.type_name == binding.applied_type or binding.awaits_domain
    return is_ours and column.type_name not in ("", there.type_name, binding.applied_type)


def lost_columns(copy: TableCopy, table: TargetTable) -> list[Column]:
    """Return the layout's columns that the target table lacks although they are not new.

    They are not simply added, since that would hide that their values are missing.
    """
    bound = bound_columns(copy, table)
    known = {binding.name for binding in copy.bindings if binding.attnum}
    return [c for c in copy.layout.columns if c.name not in bound and (c.name in known or not copy.bindings)]
