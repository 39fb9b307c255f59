"""Rewrites a message that was read back from a topic, so that it has NULL in place of hidden values.

The message keeps its layout and its schema, and its other values are not decoded, so none is rounded.
"""

from collections.abc import Sequence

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
_NULL = Raw(b"null")


def blanked(key: bytes, value: bytes, hidings: Sequence[Hiding], *, keeps_key: bool) -> bytes | None:
    """Return the message's row as a loaded row, or None if it shows nothing that is hidden.

    It gets the last hiding's position, which lies after the message's own and before any later change's.
    With `keeps_key`, the key's columns do not count as hidden.
    """
    try:
        outer = _decode(value)
        has_schema = "payload" in outer
        body = _decode(outer["payload"]) if has_schema else outer
        source = _decode(body["source"]) if "source" in body else {}
        position = position_digits(_decode_text(source["position"] if source else body["pos"]))
        key_names = _decode(_decode(key)["payload"] if has_schema else key).keys() if keeps_key else ()
        before, after = (_decode_image(body.get(name, _NULL)) or {} for name in ("before", "after"))
        unsent = _decode_names(source.get("unsent", _NULL)) or []
    except (DecodeError, KeyError, UnicodeDecodeError):
        return None  # it is not ours
    later = [hiding for hiding in hidings if position < position_digits(hiding.since)]
    filled = {name for image in (before, after) for name, cell in image.items() if cell != _NULL}
    hidden = {name for name in (*filled, *unsent) if any(name not in hiding.shown for hiding in later)}
    if not (hidden := hidden.difference(key_names)):
        return None
    body["after"], since = _raw(after | dict.fromkeys(hidden, _NULL)), str(hidings[-1].since)
    if source:
        still_unsent = [name for name in unsent if name not in hidden] or None
        source |= _raws(position=since, snapshot="incremental", txId=None, lsn=None, unsent=still_unsent)
        body |= _raws(before=None, source=source, op="r")
    else:
        body.pop("before", None)
        tokens = {"layout": _decode(body["tokens"])["layout"], "load": "true"}
        body |= _raws(op_type="I", pos=position_digits(since), tokens=tokens)
    return encode(outer | _raws(payload=body) if has_schema else body)


def position_digits(position: Position | str) -> str:
    """Return a position as GoldenGate's format has it. Such texts sort as the positions do."""
    return str(position).replace(":", "")


def _raw(value: object) -> Raw:
    return Raw(encode(value))


def _raws(**values: object) -> _Object:
    return {name: _raw(value) for name, value in values.items()}
