"""Ties a copy's source columns to its target's, through the source's renames, drops and additions."""

from msgspec import Struct, field

from yb_extract.model.layout import ColumnChange, Layout


class ColumnBinding(Struct):
    """Ties a source column to a target column by number, so that renames on either side are harmless."""

    name: str = field(name="name")
    """The column's current name at the source."""
    attnum: int = field(name="attnum", default=0)
    """The column's number on the target, or 0 until it has been created or found there."""
    applied_name: str = field(name="applied_name", default="")
    applied_type: str = field(name="applied_type", default="")
    """The source's name and type when DDL last ran for the column, or when the column was added."""
    is_added: bool = field(name="is_added", default=False)
    old_rows: str | None = field(name="old_rows", default=None)
    is_unfilled: bool = field(name="is_unfilled", default=False)
    """Whether the column was added with values that only a load can bring, and that has yet to end."""
    awaits_domain: bool = field(name="awaits_domain", default=False)
    """Whether the column has its domain's base type until it is loaded, as the domain does not take NULL."""
    collation: str | None = field(name="collation", default=None)
    """The source column's own collation, when the target last followed it."""
    is_made: bool = field(name="is_made", default=False)
    """Whether we added the target's column, in which case all its values are ours."""


def rebind(bindings: list[ColumnBinding], layout: Layout) -> None:
    """Follow the changes that lead to a layout. A dropped column's binding stays, without a name."""
    renamed = {change.was: change.column for change in layout.changes if change.kind == "rename"}
    freed = {change.column for change in layout.changes if change.kind in ("drop", "add", "rename")}
    for binding in bindings:
        binding.name = renamed.get(binding.name, "" if binding.name in freed else binding.name)
    types = {column.name: column.type_name for column in layout.columns}
    bindings += [
        ColumnBinding(
            change.column,
            applied_type=types[change.column],
            is_added=True,
            old_rows=change.old_rows,
            is_unfilled=change.old_rows_unknown,
        )
        for change in layout.changes
        if change.kind == "add"
    ]


def unannounced_renames(old: Layout, new: Layout) -> tuple[ColumnChange, ...]:
    """Return the renames that only the column numbers show, as after a part of the trail was lost."""
    was, now = ({c.attnum: c.name for c in layout.columns if c.attnum} for layout in (old, new))
    numbers = [[column.attnum for column in layout.columns] for layout in (old, new)]
    moved = (n for n in was if now.get(n, was[n]) != was[n] and all(each.count(n) == 1 for each in numbers))
    return () if new.changes else tuple(ColumnChange("rename", now[n], was[n]) for n in moved)
