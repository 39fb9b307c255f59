"""What a comparison finds."""

from typing import Literal

from msgspec import Struct, field

Key = tuple[str | None, ...]


class RowDifference(Struct):
    kind: Literal["missing", "extra", "different"]
    """Of the target's row."""
    key: dict[str, str | None]
    columns: list[str] = field(default_factory=list)


class TableResult(Struct):
    schema: str
    table: str
    target: str
    source_rows: int | None = None
    target_rows: int | None = None
    differing_rows: int = 0
    rows_in_flight: int = 0
    """They differ too, but only in what the trail has yet to bring."""
    differences: list[RowDifference] = field(default_factory=list)
    """The first few."""
    not_compared: str = ""
    """Why, if the table could not be judged."""
    needs_reload: bool = False

    @property
    def is_equal(self) -> bool:
        return not self.differing_rows and not self.not_compared
