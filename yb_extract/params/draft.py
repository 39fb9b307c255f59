"""What the keywords' readers fill in, and the ways to write a reader."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yb_extract.params.cursor import Cursor

LOGIN_KEYWORDS = ("USERID", "PASSWORD")


@dataclass
class Draft:
    """The values read so far, and the line that gave each."""

    home: Path
    values: dict[str, object] = field(default_factory=dict)
    lists: dict[str, list[object]] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def set(self, cursor: Cursor, name: str, value: object) -> None:
        self.values[name] = value
        self.lines[name] = cursor.line

    def add(self, name: str, value: object) -> None:
        self.lists.setdefault(name, []).append(value)


Reader = Callable[[Cursor, Draft], None]


class Readers(dict[str, Reader]):
    def keyword(self, name: str) -> Callable[[Reader], Reader]:
        return lambda reader: self.setdefault(name, reader)

    def plain(self, name: str, setting: str, read: Callable[[Cursor], object]) -> None:
        self[name] = lambda cursor, draft: draft.set(cursor, setting, read(cursor))
