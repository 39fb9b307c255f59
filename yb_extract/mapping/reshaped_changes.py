"""Reshapes changes for the copies that record them: a history, and SOFTDELETE."""

from collections.abc import Iterator

from msgspec import structs

from yb_extract.mapping.errors import RowIncomplete
from yb_extract.model.records import damaged_row
from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import (
    MALFORMED_ROW,
    RAW_NOT_SENT,
    RAW_NULL,
    ROW_PREFIX_BYTES,
    encode_values,
    split_message,
)


def with_nulls(delete: RowBatch) -> RowBatch:
    """Return a partial delete with NULL for each value that it lacks."""
    [message] = delete.rows
    old = split_message(message, len(delete.column_names))[0] or []
    values = encode_values(RAW_NULL if value is RAW_NOT_SENT else value for value in old)
    return structs.replace(delete, rows=[message[:ROW_PREFIX_BYTES] + b"O" + len(old).to_bytes(2) + values])


def split_at_key_changes(updates: RowBatch, key: tuple[str, ...]) -> Iterator[RowBatch]:
    """Yield the whole-row updates, with a delete and an insert for each that changes its key or has none."""
    places = [updates.column_names.index(name) for name in key]
    width, start = len(updates.column_names), 0
    for index, message in enumerate(updates.rows):
        try:
            old, new, new_start = split_message(message, width)
        except MALFORMED_ROW as error:
            raise damaged_row(updates.position_of(index), updates.layout, error) from error
        if not (old and new) or (places and all(old[place] == new[place] for place in places)):
            continue
        if start < index:
            yield updates.part(start, index)
        one, start = updates.part(index, index + 1), index + 1
        yield structs.replace(one, op="delete", rows=[b"D" + message[1:new_start]])
        if RAW_NOT_SENT in new:
            raise RowIncomplete("inserting the row under its new key", updates.layout)
        insert = b"I" + message[1:ROW_PREFIX_BYTES] + message[new_start:]
        yield structs.replace(one, op="insert", rows=[insert])
    if start < len(updates.rows):
        yield updates.part(start)
