"""Stores what `Escapes` cannot learn again from the trail and the parameter file."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from yb_extract.errors import Code, YbxError
from yb_extract.fs import file_errors, replace_file
from yb_extract.model.names import Name
from yb_extract.model.position import Position


class Place(NamedTuple):
    """All that decides which statements take a table."""

    name: Name
    parents: tuple[Name, ...]

    @property
    def lineage(self) -> tuple[Name, ...]:
        return self.name, *self.parents


class EscapeMemory(Struct, frozen=True):
    """Without it, every statement counts as new."""

    guards: tuple[tuple[str, int], ...] = field(name="guards", default=())
    """The pattern and a checksum of each MAPEXCLUDE, and each MAP with row rules, at the last start."""
    away: dict[int, tuple[Position, Place]] = field(name="away", default_factory=dict)
    """The last place of each table that has left such a pattern for a name that no statement takes."""


def read_memory(path: Path) -> EscapeMemory:
    try:
        return msgspec.json.decode(path.read_bytes(), type=EscapeMemory)
    except FileNotFoundError:
        return EscapeMemory()
    except (OSError, ValueError) as error:
        raise YbxError(Code.LOCAL_FILE, f"cannot read {path}: {error}", "remove it") from error


def write_memory(path: Path, memory: EscapeMemory) -> None:
    with file_errors("write", path):
        replace_file(path, msgspec.json.encode(memory))
