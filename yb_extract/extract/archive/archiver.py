"""Uploads a running Extract's trail on a thread, so that an outage of the store holds up nothing local."""

import asyncio
import logging
import threading
import time
from typing import NamedTuple

from yb_extract.daemon.monitoring.status import Status
from yb_extract.errors import Code, YbxError
from yb_extract.trail.archive.manifest import Answer
from yb_extract.trail.archive.uploader import Uploader
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.reader_checkpoints import reader_names
from yb_extract.trail.reader_requests import fetch_requests
from yb_extract.trail.retention import first_needed_in_archive
from yb_extract.trail.state import Progress
from yb_extract.trail.withheld_tables import fetch_withheld

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 1
_IDLE_UPLOAD_SECONDS = 10
"""Heartbeats alone wait this long, since every upload is a request that the store charges for."""
_REQUEST_POLL_SECONDS = 1
_READER_POLL_SECONDS = 60
_SWEEP_SECONDS = 3600
_TICK_SECONDS = 0.1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.2, 5
_LAST_UPLOAD_SECONDS = 3
_MOST_ANSWERS = 32
_FATAL = (Code.DISPLACED, Code.OTHER_OWNER, Code.TRAIL_FOREIGN)


class Offer(NamedTuple):
    """A file's number with the end of a sync marker in it, and the progress that is durable there."""

    place: tuple[int, int]
    progress: Progress


class Archiver:
    """Publishes what the flusher offers, fetches readers' requests, and follows the local purge.

    It lasts as long as the process. Each attribute is assigned by only one of the two threads.
    """

    def __init__(self, uploader: Uploader, place: tuple[int, int]) -> None:
        self._uploader = uploader
        self._archive = TrailLocation(uploader.prefix)
        self._offered = Offer(place, Progress())
        self._news = self._news_sent = self._flushes = self._flushes_done = 0
        self._is_closing = False
        self._wake = threading.Event()
        self._answers: dict[str, Answer] = {}
        self._first_sequence = self._local_first_sequence = 0
        self._asked_at = self._uploaded_at = self._polled_at = -float("inf")
        self._swept_at = self._readers_read_at = -float("inf")
        self._complete_at = time.monotonic()
        self.archived = Offer((-1, 0), Progress())
        """The latest offer that is in the archive."""
        self.readers: list[str] | None = None
        """The names of the archive's readers, once they have been listed."""
        self.problem: YbxError | None = None
        self._thread = threading.Thread(target=self._run, name="archive", daemon=True)
        self._thread.start()

    def offer(self, offer: Offer, *, has_news: bool) -> None:
        """Have the trail uploaded up to here. Without news there are only heartbeats, which can wait."""
        self._offered = offer
        self._news += has_news

    async def flush(self) -> None:
        """Wait until all that was offered is archived, by a put which proves that we are not displaced."""
        self._flushes = ticket = self._flushes + 1
        self._wake.set()
        while self._flushes_done < ticket:
            self.require_not_displaced()
            await asyncio.sleep(_TICK_SECONDS / 10)

    async def watch(self) -> None:
        while True:
            self.require_not_displaced()
            await asyncio.sleep(_TICK_SECONDS * 2)

    def require_not_displaced(self) -> None:
        if not self._thread.is_alive():
            raise self.problem or RuntimeError("the archive's thread has crashed")

    async def close(self) -> None:
        """Try a last upload, which tells readers that no Extract runs. Failing loses nothing."""
        self._is_closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, _LAST_UPLOAD_SECONDS)

    def describe(self, status: Status) -> None:
        status.archive_lag_seconds = round(time.monotonic() - self._complete_at, 3)
        status.archive_error = self.problem.as_json() if self.problem else None

    def _run(self) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while True:
            is_last = self._is_closing
            self._wake.clear()
            try:
                self._work(is_last=is_last)
            except YbxError as error:
                if not (self.problem or error.code in _FATAL):
                    log.warning(
                        "%s %s; nothing is confirmed until that passes", error.code.label, error.message
                    )
                self.problem = error
                if error.code in _FATAL or is_last:
                    return
                self._wake.wait(retry_seconds)
                retry_seconds = min(retry_seconds * 2, _LONGEST_RETRY_SECONDS)
                continue
            if self.problem:
                log.info("the archive %s works again", self._archive.prefix)
            self.problem, retry_seconds = None, _FIRST_RETRY_SECONDS
            if is_last:
                return
            self._wake.wait(_TICK_SECONDS)

    def _work(self, *, is_last: bool) -> None:
        now, uploader = time.monotonic(), self._uploader
        uploader.claim()
        if not is_last and now - self._polled_at >= _REQUEST_POLL_SECONDS:
            self._take_requests()
            self._follow_purge(now)
            self._polled_at = now
        listed = uploader.list_parts() if now - self._swept_at >= _SWEEP_SECONDS else None
        if is_last or listed is not None or self._is_upload_due(now):
            self._upload(is_running=not is_last)
        elif self.archived.place == self._offered.place:
            self._complete_at = now
        if listed is not None:
            uploader.discard_unnamed(listed)
            self._swept_at = now
        uploader.delete_garbage(_TICK_SECONDS * 3)

    def _is_upload_due(self, now: float) -> bool:
        manifest = self._uploader.manifest
        is_purged = bool(manifest.files) and manifest.files[0].sequence < self._first_sequence
        if self._flushes > self._flushes_done or self._answers != manifest.answers or is_purged:
            return True
        is_awaited = self._news > self._news_sent or now - self._asked_at < _IDLE_UPLOAD_SECONDS
        seconds = _UPLOAD_SECONDS if is_awaited else _IDLE_UPLOAD_SECONDS
        return self.archived != self._offered and now - self._uploaded_at >= seconds

    def _upload(self, *, is_running: bool) -> None:
        # The counters are read first, so that the offer is at least as new as they are.
        news, flushes, started_at, offer = self._news, self._flushes, time.monotonic(), self._offered
        while not self._uploader.publish(
            offer.place, first_sequence=self._first_sequence, answers=self._answers, is_running=is_running
        ):
            self.problem = None
        self.archived, self._news_sent, self._flushes_done = offer, news, flushes
        self._uploaded_at = self._complete_at = started_at

    def _take_requests(self) -> None:
        is_first = self.readers is None
        if names := fetch_requests(self._archive, self._uploader.local, is_thorough=is_first):
            fetch_withheld(self._archive, self._uploader.local)
            self._asked_at = time.monotonic()
            answer = Answer(self._offered.place[0], time.time_ns() // 1000)
            answers = self._answers | dict.fromkeys(names, answer)
            self._answers = dict(list(answers.items())[-_MOST_ANSWERS:])

    def _follow_purge(self, now: float) -> None:
        """Drop the files that were purged here, unless a reader of the archive has come to need them."""
        manifest, first = self._uploader.manifest, min(self._uploader.local.sequences(), default=0)
        if first != self._local_first_sequence or now - self._readers_read_at >= _READER_POLL_SECONDS:
            if manifest.files and manifest.files[0].sequence < first:
                needed = first_needed_in_archive(self._archive)
                self._first_sequence = min(first, manifest.end[0], first if needed is None else needed)
            fetch_withheld(self._archive, self._uploader.local)
            self.readers = reader_names(self._archive)
            self._local_first_sequence, self._readers_read_at = first, now
