"""Decides whether a topic's earlier messages still fit its table after a change."""

from zlib import crc32

import msgspec

from yb_extract.formats.messages import Format
from yb_extract.model.derived import UNDERIVED, source_of
from yb_extract.trail import Layout


def changes_key(layout: Layout, key_columns: tuple[str, ...]) -> bool:
    """Tell whether the layout gives the same rows other message keys than before."""
    key = key_columns or layout.key
    types = {column.name: column.type_name for column in layout.columns if column.name in key}
    return any(
        (change.kind == "key" and not key_columns)
        or (change.kind == "rename" and change.column in key)
        or (
            change.kind == "retype"
            and change.column in key
            and not _shows_same_text(change.was, types[change.column])
        )
        for change in layout.changes
    )


def rescales_key(layout: Layout, key_columns: tuple[str, ...]) -> bool:
    """Tell whether the layout has given the numbers in a key other decimals, which `keying` cannot see."""
    types = {c.name: c.type_name for c in layout.columns if c.name in (key_columns or layout.key)}
    retyped = ((c.was, types[c.column]) for c in layout.changes if c.kind == "retype" and c.column in types)
    return any(_are_alike(was, now) and not _shows_same_text(was, now) for was, now in retyped)


def _shows_same_text(was: str, now: str) -> bool:
    scales = [name.partition(",")[2] for name in (was, now)]
    return _are_alike(was, now) and scales[1] in ("", scales[0])


def _are_alike(*type_names: str) -> bool:
    """Tell whether all these types appear as the server's text in every format, whatever their length."""
    return all(name.partition("(")[0] in ("text", "character varying", "numeric") for name in type_names)


def outdates_rows(layout: Layout, former_columns: list[str]) -> str | None:
    """Return a column that the layout adds or renames, and whose values the earlier messages lack.

    A consumer takes a column that a message lacks as NULL, unless an earlier column of that name has left it
    a value. So `former_columns` collects the names that have gone.
    """
    gone = (c.was if c.kind == "rename" else c.column for c in layout.changes if c.kind in ("rename", "drop"))
    former_columns += [name for name in gone if name not in former_columns]
    for change in layout.changes:
        has_values = change.old_rows is not None or change.old_rows_unknown or change.column in former_columns
        if change.kind == "rename" or (change.kind == "add" and has_values):
            return change.column
    return None


def changes_unit(layout: Layout, form: Format) -> str | None:
    """Return a column whose times the format shows otherwise from now on, as it goes by their precision."""
    retyped = {change.column for change in layout.changes if change.kind == "retype"}
    times = (c for c in layout.columns if c.name in retyped and c.type_name.startswith("time"))
    return next((column.name for column in times if form.column_type(column).convert), None)


def keying(layout: Layout, key_columns: tuple[str, ...], partitions: int) -> int:
    """Return a checksum of all that decides under which key, and in which partition, a row's messages go."""
    key = (column for column in layout.columns if column.name in (key_columns or layout.key))
    derivation = layout.derivation or UNDERIVED
    formulas: dict[str, object] = dict((*derivation.formulas, *derivation.scope))
    parts = [
        (c.name, "" if _are_alike(c.type_name) else c.type_name, c.mask, formulas.get(c.name)) for c in key
    ]
    return crc32(msgspec.json.encode([source_of(layout.qualified_name), parts, partitions]))
