"""What a running group says about itself, in a file that `info` reads. Never needed for recovery."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from yb_extract.files import replace_file

ProgramName = Literal["EXTRACT", "REPLICAT"]
RunState = Literal["STARTING", "RUNNING", "STOPPED", "ABENDED"]


class TableStatus(Struct):
    schema: str
    table: str
    state: str
    reason: str = ""
    layout: int | None = None
    partition_of: tuple[tuple[str, str], ...] = ()
    loaded_rows: int | None = None
    percent: float | None = None
    seconds_left: float | None = None
    target: str | None = None
    """A Replicat's table or topic."""
    counts: dict[str, int] = field(default_factory=dict)
    """Since the process started: insert, update, delete, truncate, load, collision and discard."""
    bytes: int = 0


class Status(Struct):
    group: str
    program: ProgramName = "EXTRACT"
    status: RunState = "STOPPED"
    healthy: bool = False
    pid: int | None = None
    started_at: float | None = None
    updated_at: float | None = None
    error: dict[str, str] | None = None
    source: str | None = None
    target: str | None = None
    node: str | None = None
    slot: str | None = None
    trail: str | None = None
    position: str | None = None
    durable_lsn: str | None = None
    confirmed_lsn: str | None = None
    lag_seconds: float | None = None
    reconnects: int = 0
    waiting_for: str | None = None
    """What holds the process up, such as a lock on the target."""
    warnings: list[dict[str, str]] = field(default_factory=list)
    tables: list[TableStatus] = field(default_factory=list)


def write_status(path: Path, status: Status) -> None:
    with suppress(OSError):  # a full disk must not end the process; `info` notices an old status
        replace_file(path, msgspec.json.encode(status), durable=False)


def read_status(path: Path) -> Status | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Status)
    except (OSError, ValueError):
        return None
