"""Copies the trail's `Choices` to the source, so that what is left out stays out if the trail is lost."""

import asyncio

import msgspec

from yb_extract.extract.stream.barrier import Heartbeat
from yb_extract.extract.stream.flusher import Flusher
from yb_extract.postgres.replication.heartbeat_table import HeartbeatRow
from yb_extract.postgres.source_server import SourceServer
from yb_extract.trail.state import Choices

_POLL_SECONDS = 0.25


async def read_backup(server: SourceServer, group: str) -> Choices:
    text = await HeartbeatRow(group).read_choices(server.control)
    return msgspec.json.decode(text, type=Choices) if text else Choices()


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
            if choices != (self._saved or await read_backup(self._server, self._group)):
                text, claim = msgspec.json.encode(choices).decode(), self._heartbeat.arrived_token.claim
                await HeartbeatRow(self._group).write_choices(self._server.control, claim, text)
        self._saved = choices
