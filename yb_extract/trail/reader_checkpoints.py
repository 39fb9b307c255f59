"""Stores each reader's checkpoint beside the trail or the archive that it reads. Purging stops at the oldest.

A purge holds the local folder's lock from reading the checkpoints until its last removal. So once a save has
returned, each file that the checkpoint needs is either gone already or safe.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from yb_extract.errors import Code, YbxError
from yb_extract.model.position import Position
from yb_extract.trail.file import missing_file, trail_id_at
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.lost_positions import rejoin_sequence
from yb_extract.trail.withheld_tables import save_withheld

_READER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_SAVED_POSITION = re.compile(rb"([0-9]{9}):([0-9]{12}):([0-9]{7}) ([0-9a-f]*)\n")
_EVERYTHING = b"all\n"


@dataclass(frozen=True)
class ReaderCheckpoint:
    """The position after which a reader resumes, and the trail that the position belongs to."""

    position: Position | None
    """The position of the last record that the reader is done with. With None, no file may be purged."""
    trail_id: str = ""
    is_damaged: bool = False


def checkpoint_path(location: TrailLocation, reader: str) -> Path:
    """Return the path of a reader's checkpoint, refusing a name that is not safe as a file name."""
    if not _READER_NAME.fullmatch(reader):
        fix = "use a letter and then up to 63 letters, digits, hyphens or underscores"
        raise YbxError(Code.USAGE, f"{reader!r} is not a reader's name", fix)
    return location.readers / reader


def save_reader_checkpoint(location: TrailLocation, reader: str, position: Position | None) -> None:
    """Record durably that the reader resumes after `position`. With None it needs the whole trail."""
    path = checkpoint_path(location, reader)
    content = f"{position} {trail_id_at(location, position.sequence)}\n".encode() if position else _EVERYTHING
    with location.storage.locked(exclusive=False):
        location.storage.put(path, content)


def remove_reader_checkpoint(location: TrailLocation, reader: str) -> None:
    location.storage.delete(checkpoint_path(location, reader))
    save_withheld(location, reader, ())


def read_reader_checkpoint(location: TrailLocation, reader: str) -> ReaderCheckpoint | None:
    """Return the reader's checkpoint, or None if it has none."""
    if not (stored := location.storage.get(checkpoint_path(location, reader))):
        return None
    if found := _SAVED_POSITION.fullmatch(stored.data):
        return ReaderCheckpoint(Position(int(found[1]), int(found[2]), int(found[3])), found[4].decode())
    return ReaderCheckpoint(None, is_damaged=stored.data != _EVERYTHING)


def reader_names(location: TrailLocation) -> list[str]:
    return list(filter(_READER_NAME.fullmatch, location.storage.list(location.readers)))


def read_reader_checkpoints(location: TrailLocation) -> dict[str, ReaderCheckpoint]:
    """Return every reader's checkpoint, by the reader's name."""
    return {
        name: saved for name in reader_names(location) if (saved := read_reader_checkpoint(location, name))
    }


class NamedReader:
    """The reader checkpoint of a `TrailReader` that was given a name."""

    def __init__(self, location: TrailLocation, name: str) -> None:
        self._location = location
        self._name = name.lower()  # a Replicat's is in upper case, so the two never share one
        self._path = checkpoint_path(location, self._name)

    def resume(self) -> Position:
        """Return the saved position. A new reader gets offset 0 of the oldest file, before any record."""
        if not self._location.sequences():  # a mistyped path must leave no folders behind
            raise missing_file(self._location, 0)
        saved = read_reader_checkpoint(self._location, self._name)
        fix = f"`yb-extract trail release NAME {self._name}` starts it at the oldest file"
        if saved and saved.is_damaged:
            raise YbxError(Code.POSITION_INVALID, f"reader checkpoint {self._path} cannot be read", fix)
        if saved and saved.position:
            if trail_id_at(self._location, saved.position.sequence) not in ("", saved.trail_id):
                raise YbxError(
                    Code.TRAIL_FOREIGN, f"reader checkpoint {self._path} is from another trail", fix
                )
            return saved.position
        # Protect every file first, or a purge could remove the oldest file while we choose it.
        save_reader_checkpoint(self._location, self._name, None)
        opening = Position(self._location.sequences()[0], 0, 0)
        self.save(opening)
        return opening

    def save(self, position: Position) -> None:
        if not self._location.has(position.sequence):
            raise missing_file(self._location, position.sequence)
        save_reader_checkpoint(self._location, self._name, position)

    def reach_back(self, position: Position) -> None:
        """Move the checkpoint back to `position`, or create it there. Only `save` moves it forward."""
        if not self._location.has(position.sequence) and (first := rejoin_sequence(self._location, position)):
            position = Position(first, 0, 0)  # its file was lost with the trail
        saved = read_reader_checkpoint(self._location, self._name)
        if saved is None or (saved.position and position < saved.position):
            self.save(position)
