"""Decides whether an application can use a target table's columns as it has used the source's."""

import re
from collections.abc import Iterator

from yb_extract.model.layout import display_name
from yb_extract.model.structure import Kind, SchemaObject
from yb_extract.postgres.structure.comparison import Comparison

_WIDTHS = (("smallint", "integer", "bigint"), ("real", "double precision"))
_DECIMALS = re.compile(r"\((\d)\)")
_LIMITED = re.compile(r"(character varying|text|numeric|bit varying)(?:\((\d+)(?:,(-?\d+))?\))?")
_FAMILIES = {"text": "character varying"}


def holds_all(ours: str, theirs: str) -> bool:
    """Tell whether the type `ours` is one like `theirs` that keeps and shows each of its values alike."""
    if ours.endswith("[]") != theirs.endswith("[]"):
        return False
    ours, theirs = ours.removesuffix("[]"), theirs.removesuffix("[]")
    for widths in _WIDTHS:
        if ours in widths and theirs in widths:
            return widths.index(ours) >= widths.index(theirs)
    if ours.startswith(("time", "interval")) and _DECIMALS.sub("", ours) == _DECIMALS.sub("", theirs):
        has, had = (int(match[1]) if (match := _DECIMALS.search(name)) else 6 for name in (ours, theirs))
        return has >= had
    one, other = _LIMITED.fullmatch(ours), _LIMITED.fullmatch(theirs)
    if not (one and other) or _FAMILIES.get(one[1], one[1]) != _FAMILIES.get(other[1], other[1]):
        return ours == theirs
    if not (one[2] and other[2]):
        return not (one[2] or other[3])  # a numeric without a scale would not round as the source's does
    (size, scale), (other_size, other_scale) = ((int(m[2]), int(m[3] or 0)) for m in (one, other))
    return scale == other_scale and size >= other_size


def misplaced_columns(comparison: Comparison) -> Iterator[tuple[SchemaObject, str]]:
    """Yield each table in which a statement without a column list would meet another column, and say which.

    A partition is left out, since statements name its parent. So is a table that lacks a column, which is
    a difference of its own.
    """
    wanted, found, pairs = comparison.wanted, comparison.found, comparison.pairs
    for table in wanted.tables.values():
        theirs = wanted.parts(table, Kind.COLUMN)
        is_partition = any(link.definition for link in wanted.parts(table, Kind.ATTACHMENT))
        if is_partition or not all(subject.id in pairs for subject in (table, *theirs)):
            continue
        ours = found.parts(pairs[table.id], Kind.COLUMN)
        for place, (column, there) in enumerate(zip(theirs, ours, strict=False), 1):
            if pairs[column.id].id != there.id:
                names = f"{display_name(there.name)}, and {display_name(column.name)} at the source"
                yield table, f"column {place} of {display_name(*table.qualified_name)} is {names}"
                break
