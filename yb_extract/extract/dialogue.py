"""How a command speaks to whoever ran it, without knowing about terminals."""

from typing import Protocol


class Dialogue(Protocol):
    def progress(self, text: str) -> None: ...

    def confirm(self, consequence: str) -> None:
        """Returns only if the user agrees."""
