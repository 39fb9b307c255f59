"""Whether a MAP's KEYCOLS tell a table's rows apart, whatever the target. No I/O."""

from yb_extract.errors import Code, YbxError
from yb_extract.trail import Layout


def key_caveats(layout: Layout, key_columns: tuple[str, ...]) -> list[YbxError]:
    if not key_columns or (layout.key and set(layout.key) <= set(key_columns)):
        return []
    attnums = {column.attnum for column in layout.columns if column.name in key_columns and column.not_null}
    if any(map(attnums.issuperset, layout.unique_keys)):
        return []
    message = f"at the source, no unique index on NOT NULL columns backs the KEYCOLS of {layout.name}"
    fix = "add one that is not deferrable: of rows that ever share a key, the target may keep only one"
    return [YbxError(Code.TARGET_CAVEAT, message, fix)]
