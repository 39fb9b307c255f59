"""A group's folder in `dirchk/`. Requests queue there as files, so the group need not be running."""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct, field

from yb_extract.errors import Code, YbxError
from yb_extract.fs import make_folder, replace_file
from yb_extract.model.position import Position
from yb_extract.model.refusals import Discards

Names = tuple[tuple[str, str], ...]


class Reload(Struct, frozen=True, tag="reload"):
    """Asks for a load of tables. With `afresh`, their recorded layouts are forgotten first."""

    tables: Names = field(name="tables")
    afresh: bool = field(name="afresh", default=False)


class ChangeTables(Struct, frozen=True, tag="choose"):
    """Asks to add tables to the capture, or to remove them."""

    tables: Names = field(name="tables")
    add: bool = field(name="add")
    now: bool = field(name="now", default=False)
    handovers: int = field(name="handovers", default=0)
    database: str = field(name="database", default="")
    relation_ids: tuple[int, ...] = field(name="relation_ids", default=())
    """The ids of the tables meant, since one may be dropped and recreated while the request waits."""


class Handover(Struct, frozen=True, tag="handover"):
    """Asks to move to a new slot with no gap."""

    slot_created_micros: int = field(name="slot_created_micros")
    """The creation time of the slot to replace, so that the request is carried out only once."""


class Retry(Struct, frozen=True, tag="retry"):
    """Asks a Replicat to apply these source tables' rows from its exceptions table."""

    tables: Names = field(name="tables")


class Proof(Struct, frozen=True, tag="proof"):
    """Tells a Replicat that `compare` has found a copy equal, while it lacked these changes."""

    copy: tuple[str, str] = field(name="copy")
    discards: Discards = field(name="discards")


class Skip(Struct, frozen=True, tag="skip"):
    """Asks a Replicat to leave out the source transactions that end at `last` or before."""

    trail_id: str = field(name="trail_id")
    last: Position = field(name="last")
    first: Position | None = field(name="first", default=None)
    """Where the one transaction to leave out begins. Without it, all are skipped, and none is kept."""


Request = Reload | ChangeTables | Handover | Retry | Proof | Skip
_decode = msgspec.json.Decoder(Request).decode


class RequestQueue:
    """A folder with one file for each request. The group removes a file once it has served it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def submit(self, request: Request) -> Path:
        """Queue a request, and return its file."""
        path = self._folder / f"{time.time_ns():020}-{os.getpid()}.json"
        self.rewrite(path, request)
        return path

    def rewrite(self, path: Path, request: Request) -> None:
        try:
            make_folder(self._folder)
            replace_file(path, msgspec.json.encode(request), owned_like=self._folder.parent)
        except OSError as error:
            raise YbxError(Code.LOCAL_FILE, f"cannot write {path}: {error.strerror}") from error

    def pending(self) -> dict[Path, Request]:
        """Return the requests that wait, oldest first."""
        requests = {}
        for path in sorted(self._folder.glob("*.json")):
            try:
                requests[path] = _decode(path.read_bytes())
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                raise YbxError(
                    Code.LOCAL_FILE, f"cannot read request {path}: {error}", "remove it"
                ) from error
        return requests


class StateFolder:
    """Names a group's own files, such as its lock, status, requests and row store."""

    def __init__(self, path: Path) -> None:
        self.lock = path / "lock"
        self.status = path / "status.json"
        self.row_store = path / "rows.db"
        self.escapes = path / "escapes.json"
        self.requests = RequestQueue(path / "requests")
