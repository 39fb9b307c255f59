"""Writes the buffer to the trail on a thread, so that a stalled disk blocks only the stream."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.extract.archive.archiver import Archiver, Offer
from yb_extract.fs import disk_errors
from yb_extract.trail import format as fmt
from yb_extract.trail.buffer import Block, TrailBuffer
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.recovery import TrailEnd
from yb_extract.trail.state import Progress, TrailState
from yb_extract.trail.writer import TrailWriter

_MOST_QUEUED_BYTES = 4 << 20
_MOST_WRITING_BYTES = 16 << 20
_RESERVE_BYTES = 64 << 20
_LARGEST_RESERVE_SHARE = 0.05
_READING_BYTES = fmt.RECORD_LENGTH.size + fmt.CATALOG_READING.size


class Flusher:
    """Writes and syncs the buffer in batches, and knows what is durable."""

    def __init__(
        self,
        writer: TrailWriter,
        buffer: TrailBuffer,
        written_state: TrailState,
        archiver: Archiver | None = None,
    ) -> None:
        self.archiver = archiver
        self.writer = writer
        self._buffer = buffer
        self._thread = ThreadPoolExecutor(1, "trail")
        self._has_work = asyncio.Event()
        self._has_written = asyncio.Condition()
        self._started = self._finished = 0
        self._started_at = 0.0
        self._writing_bytes = 0
        self._has_failed = False
        self.written_state = written_state
        self.durable = writer.durable
        self.durable_place = writer.durable_place
        self.on_durable: Callable[[], None] = lambda: None
        self._first_place = writer.marked_place
        self._offer(has_news=True)

    @property
    def confirmable(self) -> Progress:
        """The progress that the slot may be told of: what is durable, and in the archive if there is one."""
        if not self.archiver:
            return self.durable
        place, progress = self.archiver.archived
        return progress if place >= self._first_place else Progress()  # an earlier one may be another slot's

    def _offer(self, *, has_news: bool) -> None:
        if self.archiver:
            self.archiver.offer(Offer(self.writer.marked_place, self.durable), has_news=has_news)

    @property
    def busy_seconds(self) -> float:
        """How long the current batch has been writing, or 0 if none is."""
        return time.monotonic() - self._started_at if self._started > self._finished else 0

    def mark_boundary(self) -> None:
        """Let all that was written since the last commit become durable as one unit."""
        self._buffer.mark_boundary(self._buffer.progress)
        self._wake()

    def _wake(self) -> None:
        self._buffer.seal_full()
        if self._buffer.has_work:
            self._has_work.set()

    async def wait_for_space(self) -> None:
        """Wait while too much is queued for the disk, which bounds our memory."""
        self._wake()
        if not self._has_space():
            async with self._has_written:
                await self._has_written.wait_for(self._has_space)

    def _has_space(self) -> bool:
        """Whether to read on. A huge row must be written first, or two would be in memory together."""
        return self._buffer.sealed_bytes < _MOST_QUEUED_BYTES and self._writing_bytes < _MOST_WRITING_BYTES

    async def flush(self) -> None:
        """Wait until every transaction that has committed so far is durable."""
        batch = self._started + 1
        self._has_work.set()
        async with self._has_written:
            await self._has_written.wait_for(lambda: self._finished >= batch)

    async def flush_to_archive(self) -> None:
        """Wait until all that has committed so far is also archived, and we are known not to be displaced."""
        await self.flush()
        if self.archiver:
            await self.archiver.flush()

    async def run(self, check_names: Callable[[], Awaitable[None]]) -> None:
        """Write batch after batch. The next one gathers meanwhile, so many commits share an fsync.

        `check_names` raises if a batch may have rows that must not be written.
        """
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            self._writing_bytes, blocks = self._buffer.sealed_bytes, self._buffer.take()
            self._started, self._started_at = self._started + 1, time.monotonic()
            if has_news := any(map(_has_news, blocks)):
                await check_names()
            await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._write, blocks)))
            for update in [update for block in blocks for update in block.updates]:
                self.written_state.apply(update)
            blocks.clear()
            self._writing_bytes = 0
            self.durable, self.durable_place = self.writer.durable, self.writer.durable_place
            self._offer(has_news=has_news)
            self._finished += 1
            self.on_durable()
            async with self._has_written:
                self._has_written.notify_all()

    def _write(self, blocks: list[Block]) -> None:
        require_disk_reserve(self.writer.location)
        self._has_failed = True
        self.writer.write(blocks)
        self._has_failed = False

    async def close(self) -> None:
        """Close the trail and wait for the thread, so that the next writer finds no write under way."""
        closed = asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)
        try:
            await asyncio.shield(closed)
        except asyncio.CancelledError:
            await closed
            raise

    def _close(self) -> None:
        with self.writer, suppress(YbxError):  # the checkpoint is only a hint
            if not self._has_failed:
                self.writer.checkpoint()


def _has_news(block: Block) -> bool:
    """Tell whether a block has more than a position and a catalog reading."""
    return not isinstance(block.content, bytes) or len(block.content) > _READING_BYTES


def require_disk_reserve(trail: TrailLocation, reclaimable_bytes: int = 0) -> None:
    """Raise if the disk is nearly full. A reader needs space to save the checkpoint that frees a file."""
    with disk_errors(trail.prefix):
        disk = os.statvfs(trail.prefix.parent)
    free_bytes = disk.f_bavail * disk.f_frsize
    reserve_bytes = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize * _LARGEST_RESERVE_SHARE)
    if free_bytes + reclaimable_bytes < reserve_bytes:
        raise TransientError(
            Code.DISK_FULL,
            f"the disk of trail {trail.prefix} is nearly full, with {free_bytes >> 20} MiB left",
            "free some space; `yb-extract trail purge NAME --dry-run` says who holds the old files",
        )


def require_disk_reserve_to_resume(end: TrailEnd) -> None:
    """Check the reserve before a session. The unfinished tail counts as free: it will be truncated."""
    with disk_errors(end.location.prefix):
        tail_bytes = end.location.file(end.header.sequence).stat().st_size - end.whole_offset
    require_disk_reserve(end.location, tail_bytes)
