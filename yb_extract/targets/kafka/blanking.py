"""Rewrites a message that was read back from a topic, so that it has NULL in place of hidden values.

The message keeps its layout and its schema, and its other values are not decoded, so none is rounded.
"""

from collections.abc import Sequence
from typing import Self

from confluent_kafka import Message
from msgspec import DecodeError, Raw
from msgspec.json import Decoder

from yb_extract.formats.messages import encode
from yb_extract.targets.kafka.exposure import Hiding
from yb_extract.trail import Position

_Object = dict[str, Raw]
_decode = Decoder(_Object).decode
_decode_image = Decoder(_Object | None).decode
_decode_text = Decoder(str).decode
_decode_names = Decoder(list[str] | None).decode
_NULL, _UPDATE = Raw(b"null"), Raw(b'"U"')


class ReadMessage:
    """A message with a row or a delete, decoded as far as its columns' names."""

    def __init__(self, message: Message) -> None:
        self.key = message.key() or b""
        old_key = dict(message.headers() or ()).get("__debezium.oldkey")
        self.old_key = old_key if isinstance(old_key, bytes) else None
        """The key that the row had before this message, if that was another."""
        self._place = message.partition() or 0, message.offset() or 0
        self._outer = outer = _decode(message.value() or b"")
        self._has_schema = "payload" in outer
        self._body = body = _decode(outer["payload"]) if self._has_schema else outer
        self._source = source = _decode(body["source"]) if "source" in body else {}
        self._position = _decode_text(source["position"] if source else body["pos"])
        self._key_names = _decode(_decode(self.key)["payload"] if self._has_schema else self.key).keys()
        self._before, self._after = (_decode_image(body.get(n, _NULL)) or {} for n in ("before", "after"))
        self._unsent = _decode_names(source.get("unsent", _NULL)) or []
        self._layout = None if source else _decode(body["tokens"])["layout"]

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """Decode a message, or return None if it is not ours."""
        try:
            return cls(message)
        except (DecodeError, KeyError, UnicodeDecodeError):
            return None

    def is_before(self, hiding: Hiding) -> bool:
        return hiding.end.is_after(*self._place)

    def inherited(self, hidings: Sequence[Hiding]) -> set[str]:
        """Return the hidden names under which a consumer keeps what the row's earlier messages had.

        GoldenGate's format does not list them, so there it is each one that an update lacks.
        """
        if self._source:
            return {name for name in self._unsent if any(name not in each.shown for each in hidings)}
        if self.old_key is None and self._body.get("op_type") != _UPDATE:
            return set()
        return {name for hiding in hidings for name in hiding.exposed}.difference(self._after)

    def has_row(self) -> bool:
        return bool(self._after)

    def hidden(self, hidings: Sequence[Hiding]) -> set[str]:
        """Return the names under which the message itself has a hidden value."""
        later = list(filter(self.is_before, hidings))
        filled = {name for row in (self._before, self._after) for name, cell in row.items() if cell != _NULL}
        return {name for name in filled if any(name not in hiding.shown for hiding in later)}

    def outside_key(self, names: set[str]) -> set[str]:
        return names.difference(self._key_names)

    def blanked(self, names: set[str], last: Hiding) -> bytes:
        """Return the message's row as a loaded row, with NULL under these names.

        It gets the last hiding's position or its own, whichever came later.
        """
        body = self._body | _raws(after=self._after | dict.fromkeys(names, _NULL))
        position = str(last.since) if self.is_before(last) else self._position
        if self._source:
            unsent = [name for name in self._unsent if name not in names] or None
            changed = _raws(position=position, snapshot="incremental", txId=None, lsn=None, unsent=unsent)
            body |= _raws(before=None, source=self._source | changed, op="r")
        else:
            body.pop("before", None)
            tokens = {"layout": self._layout, "load": "true"}
            body |= _raws(op_type="I", pos=position_digits(position), tokens=tokens)
        return encode(self._outer | _raws(payload=body) if self._has_schema else body)


def position_digits(position: Position | str) -> str:
    """Return a position as GoldenGate's format has it. Such texts sort as the positions do."""
    return str(position).replace(":", "")


def _raw(value: object) -> Raw:
    return Raw(encode(value))


def _raws(**values: object) -> _Object:
    return {name: _raw(value) for name, value in values.items()}
