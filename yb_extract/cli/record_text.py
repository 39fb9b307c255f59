"""A trail record as one line of JSON, or of text for people."""

import json
from typing import Any

import msgspec

from yb_extract.service.logs import printable
from yb_extract.trail import Boundary, Change, Record
from yb_extract.trail.layout import display_name
from yb_extract.trail.records import Row, format_lsn

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S.%fZ"
_encode = msgspec.json.Encoder().encode
_UNICODE_LINE_BREAKS = ("\x85", "\u2028", "\u2029")


def as_json(record: Record) -> bytes:
    line = _encode(_document(record))
    if not line.isascii():  # valid in JSON as they are, but some readers split lines at them
        for character in _UNICODE_LINE_BREAKS:
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


def _document(record: Record) -> dict[str, Any]:
    document: dict[str, Any] = {"op": record.op, "pos": str(record.position)}
    if isinstance(record, Boundary):
        time = record.time.strftime(_TIME_FORMAT)
        return document | {"lsn": format_lsn(record.commit_lsn), "xid": record.xid, "time": time}
    layout = record.layout
    document |= {"schema": layout.schema, "table": layout.table, "layout": layout.number}
    if isinstance(record, Change):
        return document | {"before": record.before, "after": record.after}
    document["time"] = record.time.strftime(_TIME_FORMAT)
    if record.op == "layout":
        document["columns"] = [
            {
                "name": c.name,
                "type": c.type_name,
                "type_oid": c.type_oid,
                "not_null": c.not_null,
                "default": c.default,
            }
            for c in layout.columns
        ]
        document |= {
            "key": layout.key,
            "replica_identity": layout.replica_identity,
            "changes": layout.changes,
        }
    elif record.reason:
        document["reason"] = record.reason
    return document


def as_text(record: Record) -> bytes:
    return printable(f"{record.position}  {record.op.upper():<10}  {_details(record)}").encode()


def _details(record: Record) -> str:
    if isinstance(record, Boundary):
        return (
            f"{record.time:%Y-%m-%d %H:%M:%S.%f} UTC  lsn {format_lsn(record.commit_lsn)}  xid {record.xid}"
        )
    layout = record.layout
    if isinstance(record, Change):
        return f"{layout.name}  " + "  ->  ".join(
            _row(row) for row in (record.before, record.after) if row is not None
        )
    if record.op != "layout":
        return f"{layout.name}  {record.reason}".rstrip()
    columns = ", ".join(f"{display_name(column.name)} {column.type_name}" for column in layout.columns)
    key = f"key ({', '.join(map(display_name, layout.key))})" if layout.key else "no key"
    return (
        f"{layout.name}  #{layout.number} ({columns})  {key}  {'; '.join(map(str, layout.changes))}".rstrip()
    )


def _row(row: Row) -> str:
    return " ".join(
        f"{display_name(name)}={'NULL' if value is None else json.dumps(value, ensure_ascii=False)}"
        for name, value in row.items()
    )
