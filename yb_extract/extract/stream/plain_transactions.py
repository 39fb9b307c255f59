"""Copies a run of transactions whose rows all go to the trail unchanged, in one loop.

A small transaction's begin and commit cost more than its rows when `Capture` handles them one by one. Here
the recorder is told only of a run's last commit. The result is the same, since nothing is flushed in a run.
"""

import struct
from collections.abc import Iterator, Mapping

from yb_extract.extract.recorder import Recorder, RowCounter
from yb_extract.model.row_codec import ROW_PREFIX_BYTES
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication import pgoutput
from yb_extract.postgres.replication.pgoutput import BEGIN_FIELDS, COMMIT_FIELDS, XLOG_HEADER_BYTES
from yb_extract.trail import format as fmt

ROUTE = slice(XLOG_HEADER_BYTES, XLOG_HEADER_BYTES + ROW_PREFIX_BYTES)
"""The part of a row's message that has its kind and its table."""
_KIND = slice(XLOG_HEADER_BYTES, XLOG_HEADER_BYTES + 1)
_BODY = slice(XLOG_HEADER_BYTES, None)
_FIELDS_OFFSET = XLOG_HEADER_BYTES + 1
_BEGIN, _COMMIT = bytes([pgoutput.BEGIN]), bytes([pgoutput.COMMIT])
_FRAMED_TRANSACTION = struct.Struct(fmt.RECORD_LENGTH.format + fmt.TRANSACTION.format.lstrip(">"))


def copy_plain_transactions(
    messages: Iterator[bytes], recorder: Recorder, copied: Mapping[bytes, RowCounter], dialect: Dialect
) -> list[bytes]:
    """Copy whole transactions from just after a commit, for as long as `copied` has the route of every row.

    Returns the messages that were taken from `messages` and not copied. They are the start of a transaction
    that is incomplete or in any way unusual, and only the last of them can need more than copying.
    """
    records, progress = recorder.buffer.records, recorder.buffer.progress
    counter_of, length, frame = copied.get, fmt.RECORD_LENGTH.pack, _FRAMED_TRANSACTION.pack
    read_begin, read_commit = BEGIN_FIELDS.unpack_from, COMMIT_FIELDS.unpack_from
    to_micros, to_confirm, stamp_bytes = dialect.commit_micros, dialect.lsn_to_confirm, fmt.TRANSACTION.size
    first_micros, end_micros = fmt.TIMES_MICROS.start, fmt.TIMES_MICROS.stop
    last, resume_lsn, whole_bytes = recorder.transaction, progress.resume_lsn, len(records)
    note_xid = recorder.written_xids.append
    rows: list[bytes] = []
    left: list[bytes] = []
    for begin in messages:
        if begin[_KIND] != _BEGIN:
            left = [begin]
            break
        lsn, timestamp, xid = read_begin(begin, _FIELDS_OFFSET)
        micros = to_micros(timestamp)
        if lsn <= last[0] or lsn < resume_lsn or not first_micros <= micros < end_micros:
            left = [begin]
            break
        records += frame(stamp_bytes, fmt.BEGIN, lsn, micros, xid)
        for message in messages:
            if not (counter := counter_of(message[ROUTE])):
                break
            rows.append(message)
            size = len(row := message[_BODY])
            if not counter.rows:
                counter.touched.append(counter)
            counter.rows += 1
            counter.size_bytes += size
            records += length(size)
            records += row
        else:
            left = [begin, *rows]
            break
        commit_lsn, end_lsn = read_commit(message, _FIELDS_OFFSET) if message[_KIND] == _COMMIT else (0, 0)
        if commit_lsn != lsn:
            left = [begin, *rows, message]
            break
        if rows:
            records += frame(stamp_bytes, fmt.COMMIT, lsn, micros, xid)
            whole_bytes = len(records)
            rows.clear()
            note_xid(xid)
        else:
            del records[whole_bytes:]
        last, resume_lsn = (lsn, micros, xid), to_confirm(lsn, end_lsn)
    del records[whole_bytes:]
    for message in rows:
        counter = copied[message[ROUTE]]
        counter.rows -= 1
        counter.size_bytes -= len(message) - XLOG_HEADER_BYTES
    recorder.transaction, recorder.micros = last, last[1]
    recorder.commit(resume_lsn)
    return left
