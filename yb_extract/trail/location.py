"""Where a trail's files are."""

import re
from dataclasses import dataclass
from pathlib import Path

from yb_extract.errors import Code, YbxError

_FILE_NAME = re.compile(r"(.+)([0-9]{9})", re.DOTALL)


@dataclass(frozen=True)
class TrailLocation:
    prefix: Path

    def file(self, sequence: int) -> Path:
        return self._beside(f"{sequence:09}")

    @property
    def checkpoint(self) -> Path:
        return self._beside(".checkpoint")

    @property
    def lock(self) -> Path:
        return self._beside(".lock")

    @property
    def readers(self) -> Path:
        return self._beside(".readers")

    def _beside(self, suffix: str) -> Path:
        return self.prefix.with_name(self.prefix.name + suffix)

    def sequences(self) -> list[int]:
        try:
            parts = [split_file_path(path) for path in self.prefix.parent.iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise YbxError(Code.LOCAL_FILE, f"cannot list {self.prefix.parent}: {error.strerror}") from error
        return sorted(part[1] for part in parts if part and part[0] == self)


def split_file_path(path: Path) -> tuple[TrailLocation, int] | None:
    match = _FILE_NAME.fullmatch(path.name)
    return (TrailLocation(path.parent / match[1]), int(match[2])) if match else None
