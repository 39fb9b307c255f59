"""Parses the two row encodings that a trail keeps as the server sent them: pgoutput tuples and COPY text.

The `decode_` functions give each value as text. The `split_` functions leave it as bytes, for code that
only passes values on. The four highest bytes never occur in UTF-8, so in such a raw row they stand for NULL,
an unsent value and the separators, and many rows can be escaped at once.

A tuple is nearly MessagePack: both put a big-endian length before each value, and the letters for NULL and
for an unsent value read as small integers. So after one `replace`, msgspec's compiled decoder walks it.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any, Final

from msgspec import UNSET, DecodeError, UnsetType, ValidationError, msgpack

NOT_SENT: Final = UNSET
Value = str | None | UnsetType
RAW_MARKERS = RAW_NULL, RAW_NOT_SENT, NEXT_VALUE, NEXT_ROW = b"\xff", b"\xfe", b"\xfd", b"\xfc"
RawRow = list[bytes]
MALFORMED_ROW = (ValueError, IndexError, struct.error)
"""The exceptions that the functions here raise for bytes that are not a valid row."""
ROW_PREFIX_BYTES = 5
"""The size of a row message's prefix, which is its kind and its relation's OID."""

_LENGTH = struct.Struct(">I").unpack_from
_TUPLE_HEADER = struct.Struct(">BH")
_TEXT, _NULL, _UNCHANGED = b"tnu"
_OLD_KEY, _OLD_ROW, _NEW_ROW = b"KON"
_OLD_TUPLES = _OLD_KEY, _OLD_ROW
_COUNT, _FIRST_COLUMN = ROW_PREFIX_BYTES + 1, ROW_PREFIX_BYTES + 3
# The server's text never contains a NUL, so this start of a value under 64 KB cannot occur inside another.
_SHORT_TEXT = b"t\0\0"
_PACKED_BYTES, _PACKED_TEXT, _PACKED_TUPLE, _PACKED_LONG_LIST = b"\xc6\0\0", b"\xda", b"\xdc", b"\xdd"
_PACKED_SHORT_BYTES, _TEXT_HEADER = b"\xc5", struct.Struct(">BI").pack
_PACKED_NEXT_ROW = msgpack.encode(NEXT_ROW)
_SHORT_ROW_BYTES = 1 << 16
_FIRST_NOT_SMALL = 128
_WITHOUT_PREFIX = itemgetter(slice(ROW_PREFIX_BYTES, None))


class _NoValue(IntEnum):
    NULL = _NULL
    UNCHANGED = _UNCHANGED


_unpack_texts = msgpack.Decoder(list[str | _NoValue]).decode
_unpack_any = msgpack.Decoder(list[str | int]).decode
_unpack_only_bytes = msgpack.Decoder(list[bytes]).decode
_unpack_bytes = msgpack.Decoder(list[bytes | _NoValue]).decode


def is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def decode_tuple(data: bytes, offset: int, is_raw: bool = False) -> tuple[list[Any], int]:
    """Return the values of the pgoutput tuple at `offset`, and the offset after it."""
    count = data[offset] << 8 | data[offset + 1]
    offset += 2
    values: list[Any] = []
    for _ in range(count):
        kind = data[offset]
        if kind == _TEXT:
            start = offset + 5
            offset = start + _LENGTH(data, offset + 1)[0]
            if is_raw:
                values.append(data[start:offset])
            elif offset - start < _SHORT_ROW_BYTES:
                values.append(data[start:offset].decode())
            else:  # a slice would be one more copy
                values.append(str(memoryview(data)[start:offset], "utf-8"))
        elif kind == _NULL:
            values.append(RAW_NULL if is_raw else None)
            offset += 1
        elif kind == _UNCHANGED:
            values.append(RAW_NOT_SENT if is_raw else NOT_SENT)
            offset += 1
        else:
            raise ValueError(f"unknown kind of value {kind:#x}")
    if offset > len(data):
        raise ValueError("a value is cut short")
    return values, offset


def _walk_images(message: bytes, is_raw: bool) -> tuple[list[Any] | None, list[Any] | None]:
    before = after = None
    offset = ROW_PREFIX_BYTES
    kind = message[offset]
    if kind in _OLD_TUPLES:
        before, offset = decode_tuple(message, offset + 1, is_raw)
        if kind == _OLD_KEY:
            # A key tuple pads the other columns with NULL, which a key column never is.
            null, not_sent = (RAW_NULL, RAW_NOT_SENT) if is_raw else (None, NOT_SENT)
            before = [not_sent if value is null else value for value in before]
    if offset < len(message):
        if message[offset] != _NEW_ROW:
            raise ValueError(f"unknown kind of tuple {message[offset]:#x}")
        after, offset = decode_tuple(message, offset + 1, is_raw)
    return before, after


def decode_short_texts(message: bytes) -> list[Any] | None:
    """Return a short message's values if it has only a new row and all of that, and otherwise None."""
    if not _FIRST_COLUMN < len(message) < _SHORT_ROW_BYTES or message[ROW_PREFIX_BYTES] != _NEW_ROW:
        return None
    packed = _PACKED_TUPLE + message[_COUNT:].replace(_SHORT_TEXT, _PACKED_TEXT)
    try:
        values: list[Any] = _unpack_texts(packed)
    except (DecodeError, UnicodeDecodeError):
        return None
    if len(message) - ROW_PREFIX_BYTES - len(packed) == 2 * len(values):  # each text has lost two bytes
        return values
    null = _NoValue.NULL
    return None if _NoValue.UNCHANGED in values else [None if value is null else value for value in values]


def decode_images(message: bytes) -> tuple[list[Value] | None, list[Value] | None]:
    """Return the old and the new row of an Insert, Update or Delete message."""
    if after := decode_short_texts(message):
        return None, after
    return _walk_images(message, False)


def split_images(message: bytes, width: int) -> tuple[RawRow | None, RawRow | None]:
    """Return the old and the new raw row of a message, whose table has `width` columns."""
    before, after = images = _walk_images(message, True)
    if (before is not None and len(before) != width) or (after is not None and len(after) != width):
        raise ValueError(f"it does not have {width} columns")
    return images


def split_message(message: bytes, width: int) -> tuple[RawRow | None, RawRow | None, int]:
    """Do what `split_images` does, faster for short rows, and also return where the old row ends."""
    kind, end = message[ROW_PREFIX_BYTES], len(message)
    if end < _SHORT_ROW_BYTES:
        try:
            if kind == _NEW_ROW:
                return None, _split_short(message[_COUNT:], width), ROW_PREFIX_BYTES
            if kind == _OLD_ROW and message.startswith(b"D"):
                return _split_short(message[_COUNT:], width), None, end
            if kind == _OLD_ROW:  # a wrong guess leaves no whole tuple before it
                end = message.index(b"N" + message[_COUNT:_FIRST_COLUMN], _FIRST_COLUMN)
                return _split_short(message[_COUNT:end], width), _split_short(message[end + 1 :], width), end
        except (DecodeError, ValueError):
            pass
    end = ROW_PREFIX_BYTES if kind == _NEW_ROW else decode_tuple(message, _COUNT, True)[1]
    return *split_images(message, width), end


def _split_short(encoded: bytes, width: int) -> RawRow:
    packed = encoded.replace(_SHORT_TEXT, _PACKED_SHORT_BYTES)
    values: list[Any] = _unpack_bytes(_PACKED_TUPLE + packed)
    if len(values) != width:
        raise ValueError(f"it does not have {width} columns")
    if len(encoded) - len(packed) == 2 * width:  # each text has lost two bytes
        return values
    return [v if type(v) is bytes else RAW_NULL if v == _NULL else RAW_NOT_SENT for v in values]


def encode_values(values: Iterable[bytes]) -> bytes:
    """Return raw values as a pgoutput tuple has them after its count."""
    return b"".join(
        [
            b"n" if v is RAW_NULL else b"u" if v is RAW_NOT_SENT else _TEXT_HEADER(_TEXT, len(v)) + v
            for v in values
        ]
    )


def new_row_message(letter: bytes, row: RawRow) -> bytes:
    """Return an Insert or Update message of our own making, which has only a new row."""
    return letter.ljust(ROW_PREFIX_BYTES, b"\0") + b"N" + len(row).to_bytes(2) + encode_values(row)


def project_message(message: bytes, kept: Sequence[bool]) -> bytes:
    """Return the message with only the values of the kept columns, in its old row too."""
    values, offset, size = [message[:ROW_PREFIX_BYTES]], ROW_PREFIX_BYTES, len(message)
    while offset < size:
        marker, count = _TUPLE_HEADER.unpack_from(message, offset)
        if count != len(kept):
            raise ValueError("a row has other columns than its description")
        values.append(_TUPLE_HEADER.pack(marker, kept.count(True)))
        offset += 3
        for is_kept in kept:
            start = offset
            offset += 5 + _LENGTH(message, offset + 1)[0] if message[offset] == _TEXT else 1
            if is_kept:
                values.append(message[start:offset])
    if offset != size:
        raise ValueError("a value is cut short")
    return b"".join(values)


def has_only_new_row(message: bytes) -> bool:
    return message.startswith(b"N", ROW_PREFIX_BYTES)


def split_new_rows(messages: Sequence[bytes], width: int) -> list[bytes] | None:
    """Return the raw rows of Insert or Update messages as one list, with `NEXT_ROW` after each row.

    Returns None if a message has an old row or a value of 64 KB, or is malformed.
    """
    tuples = _PACKED_NEXT_ROW.join([*[message[_FIRST_COLUMN:] for message in messages], b""])
    header = _PACKED_LONG_LIST + ((width + 1) * len(messages)).to_bytes(4)
    try:
        values = _unpack_raw(header + tuples.replace(_SHORT_TEXT, _PACKED_BYTES))
    except DecodeError:
        return None
    return values if values[width :: width + 1] == [NEXT_ROW] * len(messages) else None


def columns_of_messages(messages: Sequence[bytes], width: int) -> list[list[Any]] | None:
    """Return the texts of many Insert or Update messages by column: the old rows' if any, then the new rows'.

    Returns None unless the messages are short, lack no value, and all or none have a whole old row.
    """
    has_old_rows = messages[0][ROW_PREFIX_BYTES] == _OLD_ROW
    if max(map(len, messages)) >= _SHORT_ROW_BYTES or width >= _FIRST_NOT_SMALL:
        return None
    # A tuple's letter and the two bytes of its count read as three small integers.
    kinds = (_OLD_ROW, _NEW_ROW) if has_old_rows else (_NEW_ROW,)
    step = len(kinds) * (width + 3)
    joined = b"".join(map(_WITHOUT_PREFIX, messages))
    tuples = joined.replace(_SHORT_TEXT, _PACKED_TEXT)
    try:
        values = _unpack_any(_PACKED_LONG_LIST + (step * len(messages)).to_bytes(4) + tuples)
    except DecodeError:
        return None
    columns: list[list[Any]] = [values[place::step] for place in range(step)]
    for number, kind in enumerate(kinds):
        header = slice(number * width, number * width + 3)
        if columns[header] != [[byte] * len(messages) for byte in (kind, 0, width)]:
            return None
        del columns[header]
    if len(joined) - len(tuples) == 2 * len(columns) * len(messages):  # each text has lost two bytes
        return columns
    for place, column in enumerate(columns):
        if int in map(type, column):
            columns[place] = column = [None if value == _NULL else value for value in column]
            if int in map(type, column):
                return None
    return columns


def columns_of_lines(lines: Sequence[bytes], width: int) -> list[list[Any]] | None:
    """Return the texts of many short lines of COPY text by column, or None if one is long or malformed."""
    if max(map(len, lines)) >= _SHORT_ROW_BYTES:
        return None
    text = b"\t\n\t".join([*lines, b""]).decode()
    fields, step = text.split("\t")[:-1], width + 1
    if fields[width::step] != ["\n"] * len(lines):
        return None
    columns: list[list[Any]] = [fields[place::step] for place in range(width)]
    if "\\" in text:
        return [list(map(decode_copy_field, c)) if "\\" in "".join(c) else c for c in columns]
    return columns


def _unpack_raw(packed: bytes) -> list[bytes]:
    try:
        return _unpack_only_bytes(packed)
    except ValidationError:
        values: list[Any] = _unpack_bytes(packed)
    null, unchanged = _NoValue
    return [RAW_NULL if v is null else RAW_NOT_SENT if v is unchanged else v for v in values]


def value_spans(row: bytes, *, is_line: bool) -> Iterator[tuple[int, int, int]]:
    """Yield the column, the start and the end of each text in a message, or each field in a line of COPY."""
    if is_line:
        start = 0
        for place in range(tabs := row.count(b"\t")):
            yield place, start, (stop := row.index(b"\t", start))
            start = stop + 1
        yield tabs, start, len(row)
        return
    offset = ROW_PREFIX_BYTES
    while offset < len(row):
        count, offset = _TUPLE_HEADER.unpack_from(row, offset)[1], offset + _TUPLE_HEADER.size
        for place in range(count):
            if row[offset] != _TEXT:
                offset += 1
                continue
            start = offset + 5
            if (offset := start + _LENGTH(row, offset + 1)[0]) > len(row):
                raise ValueError("a value is cut short")
            yield place, start, offset


def with_values(row: bytes, values: Iterable[tuple[int, int, bytes]], *, is_line: bool) -> bytes:
    """Return the row with a new raw value for each of some `value_spans`, given by its start and its end."""
    parts: list[bytes] = []
    done = 0
    for start, stop, value in values:
        if is_line:
            parts += row[done:start], escape_for_copy(value)
        else:
            parts += row[done : start - 4], len(value).to_bytes(4), value
        done = stop
    return b"".join([*parts, row[done:]])


_UNESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_ESCAPED = str.maketrans({plain: "\\" + letter for letter, plain in _UNESCAPED.items()})
_ESCAPE_SEQUENCE = re.compile(r"\\(.)")


def decode_copy_field(field: str) -> str | None:
    """Undo the escapes in one field of COPY text."""
    if "\\" not in field:
        return field
    if field == "\\N":
        return None
    return _ESCAPE_SEQUENCE.sub(lambda match: _UNESCAPED.get(match[1], match[1]), field)


def decode_copy_line(line: bytes) -> Sequence[str | None]:
    """Return the values of a line of COPY text, given without its line break."""
    text = line.decode()
    fields = text.split("\t")
    return [decode_copy_field(field) for field in fields] if "\\" in text else fields


def encode_copy_field(value: str | None) -> bytes:
    """Escape one value for COPY text."""
    return b"\\N" if value is None else value.translate(_ESCAPED).encode()


def escape_for_copy(value: bytes) -> bytes:
    """Escape a raw value that is not NULL, as COPY TO does."""
    for letter, plain in reversed(_UNESCAPED.items()):  # the backslash first
        value = value.replace(plain.encode(), b"\\" + letter.encode())
    return value


def unescape_from_copy(field: bytes) -> bytes:
    """Return the raw value of one field of COPY text."""
    value = decode_copy_field(field.decode("latin-1"))
    return RAW_NULL if value is None else value.encode("latin-1")


def split_copy_line(line: bytes) -> RawRow:
    """Return the raw row of a line of COPY text."""
    if b"\\" not in line:
        return line.split(b"\t")
    return [RAW_NULL if value is None else value.encode() for value in decode_copy_line(line)]
