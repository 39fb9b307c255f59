"""Framing of PostgreSQL's frontend/backend protocol."""

import asyncio
import struct

READ_BYTES = 256 * 1024
PROTOCOL_3 = 196608
CANCEL_REQUEST = 80877102
ENCRYPTION_REQUESTS = (80877103, 80877104)

_length_at = struct.Struct("!I").unpack_from


class ServerError(Exception):
    """An error to be shown to the client as the server's own."""

    def __init__(self, sqlstate, text, *, hint=None, context=None):
        super().__init__(text)
        self.sqlstate = sqlstate
        self.text = text
        self.hint = hint
        self.context = context

    def encode(self, severity="ERROR"):
        fields = {
            "S": severity,
            "V": severity,
            "C": self.sqlstate,
            "M": self.text,
            "H": self.hint,
            "W": self.context,
        }
        body = "".join(f"{code}{value}\0" for code, value in fields.items() if value)
        return message(b"E", body.encode() + b"\0")


def message(kind, body=b""):
    return kind + struct.pack("!I", len(body) + 4) + body


def query(sql):
    return message(b"Q", sql.encode() + b"\0")


READY = message(b"Z", b"I")


def startup(parameters, protocol=PROTOCOL_3):
    pairs = "".join(f"{name}\0{value}\0" for name, value in parameters.items())
    body = pairs.encode(errors="surrogateescape") + b"\0"
    return struct.pack("!II", len(body) + 8, protocol) + body


def startup_parameters(body):
    words = body.decode(errors="surrogateescape").split("\0")[:-2]
    return dict(zip(words[::2], words[1::2], strict=True))


def error_from(body):
    fields = {field[:1]: field[1:] for field in body.decode(errors="replace").split("\0")}
    return ServerError(fields["C"], fields["M"])


def row_values(body):
    values, offset = [], 2
    while offset < len(body):
        (size,) = struct.unpack_from("!i", body, offset)
        offset += 4
        values.append(None if size < 0 else body[offset : offset + size])
        offset += max(size, 0)
    return values


def split_messages(buffer):
    """Take every whole message off the front of a bytearray."""
    messages, offset, size = [], 0, len(buffer)
    if size < 5 or _length_at(buffer, 1)[0] >= size:
        return messages
    data = bytes(buffer)
    while offset + 5 <= size:
        end = offset + 1 + _length_at(data, offset + 1)[0]
        if end > size:
            break
        messages.append(data[offset:end])
        offset = end
    del buffer[:offset]
    return messages


async def message_batches(reader):
    """Yield lists of whole messages, as many as each read brings, until the peer closes."""
    buffer = bytearray()
    while data := await reader.read(READ_BYTES):
        buffer += data
        if messages := split_messages(buffer):
            yield messages


async def read_message(reader):
    header = await reader.readexactly(5)
    return header[:1], await reader.readexactly(_length_at(header, 1)[0] - 4)


async def connect(host, port):
    if host.startswith("/"):
        return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}", limit=READ_BYTES)
    return await asyncio.open_connection(host, port, limit=READ_BYTES)
