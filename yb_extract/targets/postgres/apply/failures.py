"""Says why one change could not be applied, and writes the discard file for those that REPERROR covers."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from yb_extract.errors import Code, YbxError, privacy
from yb_extract.fs import PRIVATE_FILE, make_folder, sync_folder
from yb_extract.model.derived import source_of
from yb_extract.model.layout import display_name
from yb_extract.postgres.errors import ServerError
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.targets.postgres.apply.conversion import refused_attnum
from yb_extract.targets.postgres.apply.destination import Destination, TargetField
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail import Change

_DUPLICATE, _NO_DATA, _NULL_NOT_ALLOWED = "23505", "02000", "22004"
_CHANGED, _TOO_LONG = "22000", "22001"
_LONGEST_VALUE = 100


class Miscount(Exception):
    """A statement's row count differs from the one that the trail's changes imply."""

    def __init__(self, expected: int) -> None:
        self.expected = expected


@dataclass(frozen=True)
class RowFailure:
    """Why a row failed, with the SQLSTATE that REPERROR matches."""

    code: Code
    sqlstate: str
    cause: str
    fix: str = ""
    verbatim_cause: str = ""
    """The cause with the values that a message may not show. Only the row itself is kept with it."""

    @property
    def full_cause(self) -> str:
        return self.verbatim_cause or self.cause

    def as_problem(self, change: Change, destination: Destination) -> RowProblem:
        message = (
            f"the {change.op} of {change.layout.name} {_key_text(change, destination)} at {change.position} "
            f"cannot be applied to {destination.table.display_name}: {self.cause}"
        )
        fix = "see `yb-extract schema diff NAME` and fix the target, or add REPERROR (DEFAULT, DISCARD)"
        if self.code == Code.COLLISION:
            fix = f"reload {change.layout.name} at its Extract, or add HANDLECOLLISIONS"
            if self.sqlstate == _DUPLICATE:  # a load would not replace such a row unasked
                fix = f"if somebody else wrote the target's row, delete it and start again; otherwise {fix}"
        return RowProblem(self.code, message, self.fix or fix, change)


def diagnose(error: Exception, destination: Destination) -> RowFailure:
    """Explain the error that a single row has caused."""
    duplicate = RowFailure(Code.COLLISION, _DUPLICATE, "a row with that key is there already")
    if isinstance(error, Miscount):
        if error.expected == 0:
            return duplicate
        is_unique = destination.is_key_unique or not destination.key
        cause = "the row is missing" if is_unique else "the row is missing, or several have that key"
        return RowFailure(Code.COLLISION, _NO_DATA, cause)
    if not isinstance(error, ServerError):
        return RowFailure(
            Code.ROW_REFUSED, _NULL_NOT_ALLOWED, "the source did not send a value that it takes"
        )
    attnum = refused_attnum(error.verbatim)
    for field in (*destination.fields, *destination.computed):
        if field.column.attnum == attnum:
            return changed_value(destination.table, field)
    # An index on a part of the key refuses other rows too, and the source may have dropped it.
    key = {field.column.attnum for field in destination.key}
    indexes = (index for index in destination.table.unique_indexes if index.attnums == key)
    if error.sqlstate == _DUPLICATE and any(f'"{index.name}"' in error.primary for index in indexes):
        return duplicate
    cause, verbatim = (f"{text} ({error.sqlstate})" for text in (error.primary, error.verbatim))
    return RowFailure(Code.ROW_REFUSED, error.sqlstate, cause, verbatim_cause=verbatim)


def changed_value(table: TargetTable, field: TargetField) -> RowFailure:
    """Explain that the target would hold another value than the source's."""
    column, conversion, shown = field.column, field.conversion, display_name(field.column.name)
    if column.is_generated:
        fix = f"make it a plain column: {table.alter(column)} ALTER {field.name} DROP EXPRESSION"
        cause = f"the target generates another value for column {shown} than the source has"
        return RowFailure(Code.ROW_REFUSED, _CHANGED, cause, fix)
    fix = "give the column the source's type, as `yb-extract schema diff NAME` shows"
    if conversion and not conversion.may_change_values:
        fix = f"define {column.plain_type.removesuffix('[]')} and the types in it as the source does"
    if conversion and conversion.is_char:
        fix = "give the target the source's encoding, or make the column text there"
        return RowFailure(Code.ROW_REFUSED, _CHANGED, f"column {shown} has room for only one byte", fix)
    if conversion and conversion.cuts:
        cause = f"value too long for column {shown}, which is {column.type_name}, or it ends in blanks"
        return RowFailure(Code.ROW_REFUSED, _TOO_LONG, cause, f"{fix}; ALLOW ROUNDING lets it lose blanks")
    cause = f"column {shown} is {column.type_name}, which would change the value"
    return RowFailure(Code.ROW_REFUSED, _CHANGED, cause, f"{fix}, or add ALLOW ROUNDING")


def _key_text(change: Change, destination: Destination) -> str:
    row = (change.after or {}) | (change.before or {})
    names = [change.layout.columns[field.place].name for field in destination.key] or list(row)[:3]
    values = (row.get(name) for name in names)
    texts = (privacy.shown("NULL" if value is None else repr(value[:_LONGEST_VALUE])) for value in values)
    return f"({', '.join(f'{display_name(name)}={value}' for name, value in zip(names, texts, strict=True))})"


def discard_line(change: Change, sqlstate: str, cause: str) -> bytes:
    """Encode a row as one line of JSON for the discard file."""
    schema, table = source_of(change.layout.qualified_name)
    entry = {
        "time": datetime.now(UTC).isoformat(),
        "pos": str(change.position),
        "op": change.op,
        "schema": schema,
        "table": table,
        "before": change.before,
        "after": change.after,
        "sqlstate": sqlstate,
        "cause": cause,
    }
    return msgspec.json.encode(entry) + b"\n"


def append_discards(path: Path, lines: bytes) -> None:
    """Append lines to the discard file, and sync it.

    This happens before the commit, so a crash can repeat a line but never lose one.
    """
    try:
        make_folder(path.parent)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE)) as file:
            size = file.tell()
            is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * is_torn + lines)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)
    except OSError as error:
        message = f"cannot write the discard file {path}: {error.strerror}"
        raise YbxError(Code.LOCAL_FILE, message, "make room, or correct DISCARDFILE") from error
