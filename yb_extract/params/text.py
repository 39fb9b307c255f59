"""A parameter file's bytes as text, however an editor saved them."""

import codecs
import re
from pathlib import Path

from yb_extract.errors import Code, YbxError

LARGEST_FILE_BYTES = 4 << 20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise YbxError(Code.PARAMETER_FILE_UNREADABLE, f"cannot read {path}: {error.strerror}") from error
    if len(data) > LARGEST_FILE_BYTES:
        raise YbxError(Code.PARAMETER_FILE_UNREADABLE, f"{path} is over the limit of 4 MiB")
    try:
        text = _decode(data)
    except UnicodeError as error:
        message = f"{path} looks like UTF-16 or UTF-32 but is not valid as that"
        raise YbxError(Code.PARAMETER_FILE_UNREADABLE, message, "save it as UTF-8") from error
    return [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text.rstrip("\x1a"))]


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    # Bytes of another encoding are harmless in a comment; the lexer refuses them anywhere else.
    return data.decode("utf-8", "surrogateescape")
