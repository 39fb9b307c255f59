"""Stores, beside each reader's checkpoint, the table patterns under which it keeps something back.

The Extract then says in the trail when a table may have come under one, before the rows that this concerns.
"""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from yb_extract.errors import Code, YbxError
from yb_extract.model.names import TablePattern
from yb_extract.trail.location import TrailLocation

_SUFFIX = ".withheld"
_ARCHIVE_READERS = "_archive"


def save_withheld(location: TrailLocation, reader: str, patterns: Iterable[TablePattern]) -> None:
    """Record a reader's patterns, unless they are as they were. With none, it has no file."""
    path, spellings = location.readers / f"{reader}{_SUFFIX}", sorted(set(map(str, patterns)))
    content, stored = msgspec.json.encode(spellings), location.storage.get(path)
    if spellings and not (stored and stored.data == content):
        location.storage.put(path, content)
    elif stored and not spellings:
        location.storage.delete(path)


def read_withheld(location: TrailLocation) -> frozenset[TablePattern]:
    """Return the patterns of all readers."""
    names = (name for name in location.storage.list(location.readers) if name.endswith(_SUFFIX))
    spellings = (spelling for name in names for spelling in _read(location, location.readers / name))
    return frozenset(filter(None, map(TablePattern.parse, spellings)))


def fetch_withheld(archive: TrailLocation, local: TrailLocation) -> None:
    """Copy the patterns of the archive's readers, so that the Extract has them even if the store is down."""
    save_withheld(local, _ARCHIVE_READERS, read_withheld(archive))


def _read(location: TrailLocation, path: Path) -> list[str]:
    stored = location.storage.get(path)
    try:
        return msgspec.json.decode(stored.data, type=list[str]) if stored else []
    except ValueError as error:
        fix = "remove it, and start its Replicat again"
        raise YbxError(Code.LOCAL_FILE, f"cannot read {path}: {error}", fix) from error
