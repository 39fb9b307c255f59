"""A Replicat's settings together with its places on disk."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from yb_extract.params.home import Home
from yb_extract.params.parser import load_replicat_settings
from yb_extract.params.replicat import ReplicatSettings
from yb_extract.service import lock
from yb_extract.service.folder import StateFolder
from yb_extract.trail.location import TrailLocation


@dataclass(frozen=True)
class Replicat:
    settings: ReplicatSettings
    home: Home

    @classmethod
    def load(cls, home: Home, name: str) -> Self:
        return cls(load_replicat_settings(home, name), home)

    @property
    def name(self) -> str:
        return self.settings.group

    @property
    def folder(self) -> StateFolder:
        return StateFolder(self.home.state_folder(self.name))

    @property
    def trail(self) -> TrailLocation:
        return TrailLocation(self.settings.trail)

    @property
    def discard_file(self) -> Path:
        return self.settings.discard_file or self.home.path / "dirrpt" / f"{self.name}.dsc"

    @property
    def is_running(self) -> bool:
        return lock.holder(self.folder.lock) is not None

    def locked(self) -> AbstractContextManager[None]:
        return lock.hold(self.folder.lock, self.name, "stop it first with `yb-extract stop NAME`")
