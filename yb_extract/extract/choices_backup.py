"""Copies the trail's `Choices` to the source, so that what is left out stays out if the trail is lost."""

import asyncio

import msgspec

from yb_extract.errors import Code, YbxError
from yb_extract.extract.stream.barrier import Heartbeat
from yb_extract.extract.stream.flusher import Flusher
from yb_extract.postgres.replication.heartbeat_table import QUALIFIED, HeartbeatRow
from yb_extract.postgres.source_server import SourceServer
from yb_extract.trail.state import Choices

_POLL_SECONDS = 0.25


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


class ChoicesBackup:
    """Writes the copy whenever the choices on disk have changed. It has names, and no row's values."""

    def __init__(self, server: SourceServer, group: str, heartbeat: Heartbeat, flusher: Flusher) -> None:
        self._server, self._group, self._heartbeat, self._flusher = server, group, heartbeat, flusher
        self._saved: Choices | None = None

    async def run(self) -> None:
        while True:
            await self.save()
            await asyncio.sleep(_POLL_SECONDS)

    async def save(self) -> None:
        if (choices := self._flusher.written_state.choices) is self._saved:
            return
        async with self._heartbeat.writing:
            await write_backup(self._server, self._group, choices, self._heartbeat.arrived_token.claim)
        self._saved = choices
