"""The formats by name."""

from pathlib import Path

from yb_extract.formats.debezium import Debezium
from yb_extract.formats.goldengate import GoldenGate
from yb_extract.formats.messages import Format
from yb_extract.trail.file import TrailFile
from yb_extract.trail.format import FileHeader
from yb_extract.trail.location import TrailLocation, split_file_path


def newest_header(trail: Path) -> FileHeader:
    """`trail` is a trail's path or one of its files."""
    one_file = split_file_path(trail) if trail.is_file() else None
    location = TrailLocation(trail)
    with TrailFile(*one_file or (location, max(location.sequences(), default=0))) as file:
        return file.header


def choose_format(name: str, prefix: str, header: FileHeader) -> Format:
    if name == "goldengate":
        return GoldenGate()
    database = header.source.database if header.source else ""
    return Debezium(prefix, database, with_schemas=name == "debezium-schemas")
