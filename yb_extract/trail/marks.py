"""Readers' durable marks beside a trail. A file is purged only when every mark has passed it."""

from pathlib import Path

from yb_extract.errors import Code, YbxError
from yb_extract.files import make_folder, replace_file
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.position import Position


def _path(location: TrailLocation, reader: str) -> Path:
    return location.readers / reader


def set_mark(location: TrailLocation, reader: str, position: Position | None) -> None:
    """The reader will resume behind `position`. With None it needs the whole trail."""
    try:
        make_folder(location.readers)
        replace_file(_path(location, reader), f"{position or ''}\n".encode())
    except OSError as error:
        raise YbxError(
            Code.LOCAL_FILE, f"cannot write {_path(location, reader)}: {error.strerror}"
        ) from error


def remove_mark(location: TrailLocation, reader: str) -> None:
    try:
        _path(location, reader).unlink(missing_ok=True)
    except OSError as error:
        raise YbxError(
            Code.LOCAL_FILE, f"cannot remove {_path(location, reader)}: {error.strerror}"
        ) from error
