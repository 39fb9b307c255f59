"""Copies the trail's `Choices` to the source, so that what is left out stays out if the trail is lost."""

import asyncio
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from yb_extract.daemon.state_folder import ChangeTables
from yb_extract.errors import Code, YbxError
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.request_handler import OperatorRequests
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.table_tracker import TableTracker
from yb_extract.extract.stream.barrier import Heartbeat
from yb_extract.extract.stream.flusher import Flusher
from yb_extract.postgres.catalog.tables import CatalogListing
from yb_extract.postgres.replication.heartbeat_table import QUALIFIED, HeartbeatRow
from yb_extract.postgres.source_server import SourceServer
from yb_extract.trail.state import Choices, TrailState

_POLL_SECONDS = 1


async def read_backup(server: SourceServer, group: str) -> Choices:
    try:
        return msgspec.json.decode(
            await HeartbeatRow(group).read_choices(server.control) or "{}", type=Choices
        )
    except msgspec.MsgspecError as error:
        message = f"the row '{group} choices' of {QUALIFIED} cannot be read: {error}"
        fix = "delete it, and check that the file excludes tables and columns by today's names"
        raise YbxError(Code.USAGE, message, fix) from None


async def write_backup(server: SourceServer, group: str, choices: Choices, claim: int | None = None) -> None:
    """Bring the copy up to date. With a `claim`, that is left to any newer run."""
    row, text = HeartbeatRow(group), _as_text(choices)
    if text != (await row.read_choices(server.control) or _as_text(Choices())):
        await row.write_choices(server.control, claim, text)


def _as_text(choices: Choices) -> str:
    return msgspec.json.encode(choices).decode()


def for_backup(state: TrailState, choices: Choices, eligibility: Eligibility) -> Choices:
    """Add the captured tables to the choices, if a new table could be a copy of what the file leaves out."""
    if not eligibility.exclusions.is_used:
        return choices
    return replace(choices, captured={id: table.lineage for id, table in sorted(state.tables.items())})


def choices_to_come(state: TrailState, eligibility: Eligibility) -> Choices:
    """Return the copy for a command whose tracker is ahead of the trail."""
    return for_backup(state, eligibility.tracker.stored(state.choices), eligibility)


def choose_as_queued(group: ExtractGroup, tracker: TableTracker, listing: CatalogListing) -> None:
    """Have a tracker anticipate each `table add` and `table remove` that waits on this machine's disk."""
    for request in group.folder.requests.pending().values():
        if isinstance(request, ChangeTables) and request.database == listing.database:
            tracker.choose(request.relation_ids, add=request.add)


@dataclass
class ChoicesBackup:
    """Writes the copy whenever the choices on disk have changed. It has names, and no row's values."""

    server: SourceServer
    group: str
    heartbeat: Heartbeat
    flusher: Flusher
    requests: OperatorRequests
    eligibility: Eligibility
    _saved: Choices | None = None

    async def run(self) -> None:
        while True:
            await self.save()
            await asyncio.sleep(_POLL_SECONDS)

    async def save(self) -> None:
        """Write the copy, unless it may be ahead of the trail by a request that is still to be served."""
        state = self.flusher.written_state
        if (
            choices := for_backup(state, state.choices, self.eligibility)
        ) != self._saved and self.requests.are_served:
            async with self.heartbeat.writing:
                await write_backup(self.server, self.group, choices, self.heartbeat.arrived_token.claim)
            self._saved = choices
