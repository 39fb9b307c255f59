"""Ties an Extract's process, or one of its commands, to its archive."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from yb_extract.daemon.monitoring.formatting import size
from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.extract.archive.archiver import Archiver
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.slot import resume_checks
from yb_extract.postgres.source_server import reach
from yb_extract.trail.archive import restore
from yb_extract.trail.archive.local_record import archive_of
from yb_extract.trail.archive.uploader import NeedsTakeOver, Uploader
from yb_extract.trail.file import TrailFile
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.recovery import TrailEnd, find_end
from yb_extract.trail.withheld_tables import fetch_withheld

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10


def uploader_of(group: ExtractGroup) -> Uploader | None:
    return Uploader(group.trail, group.settings.archive, group.place) if group.settings.archive else None


def refuse_clear_upload(group: ExtractGroup) -> None:
    """Raise if a new archive would get the clear files from before ENCRYPTTRAIL."""
    known = archive_of(group.trail)
    if not group.settings.encrypt_key or (known and known.prefix == group.settings.archive):
        return
    for sequence in reversed(group.trail.sequences()):
        with TrailFile(group.trail, sequence) as file:
            if not file.header.key:
                raise YbxError(
                    Code.ARCHIVE_REFUSED,
                    f"{file.path} is from before ENCRYPTTRAIL, and would be uploaded in the clear",
                    "run without ARCHIVETRAIL until that file is purged. "
                    "To upload it as it is, start once with ARCHIVETRAIL before you add ENCRYPTTRAIL",
                )


def _open(group: ExtractGroup) -> Uploader | None:
    """Record beside the trail whether it has an archive. The caller holds the group's lock."""
    if uploader := uploader_of(group):
        refuse_clear_upload(group)
    if (former := archive_of(group.trail)) and former.prefix != group.settings.archive:
        _give_up(group, former)
    if uploader:
        uploader.note_archive()
    else:
        group.trail.storage.delete(group.trail.archive_record)
    return uploader


def _give_up(group: ExtractGroup, former: TrailLocation) -> None:
    """Stop the readers of a former archive, which would take its end for the trail's.

    A failure must not stop the Extract, since an outage is a reason to leave an archive.
    """
    try:
        uploader = Uploader(group.trail, former.prefix, group.place)
        if group.trail.sequences() and uploader.read_manifest()[0]:
            uploader.give_up()
    except YbxError as error:
        label, url = error.code.label, former.prefix
        log.warning("%s %s; so the readers of %s are not told that it ends", label, error.message, url)


async def start_archiver(group: ExtractGroup, *, take_over: bool) -> Archiver | None:
    """Claim the archive, or take it over, and start uploading.

    If the store is down, an existing trail starts anyway, so that its local readers go on.
    """
    if not (uploader := await asyncio.to_thread(_open, group)):
        return None
    try:
        await asyncio.to_thread(fetch_withheld, TrailLocation(uploader.prefix), group.trail)
        await asyncio.to_thread(uploader.check)
    except NeedsTakeOver:
        if not take_over:
            raise
        await _verify_slot_is_covered(group)
        await take_over_archive(group, uploader)
    except TransientError:
        if take_over or not group.trail.sequences():
            raise
    end, _ = await asyncio.to_thread(group.registered_trail)
    return Archiver(uploader, end.marked_place)


def find_archive_end(group: ExtractGroup) -> TrailEnd:
    """Return the end of an archive that has files, and check that the group's file can continue it."""
    assert group.settings.archive
    end = find_end(TrailLocation(group.settings.archive, group.keys))
    if not (end and end.header.group == group.name):
        message = f"{group.settings.archive} is not the archive of {group.name}"
        raise YbxError(Code.TRAIL_FOREIGN, message, "correct ARCHIVETRAIL")
    if end.header.key and not group.keys.current():
        message = f"{group.settings.archive} is encrypted, and {group.name}'s file has no ENCRYPTTRAIL"
        raise YbxError(Code.KEY_UNAVAILABLE, message, "add it, at least for the take-over")
    return end


async def _verify_slot_is_covered(group: ExtractGroup) -> None:
    """Refuse a take-over that could not go on, before it displaces anybody."""
    end = await asyncio.to_thread(find_archive_end, group)
    async with reach(group.address) as server:
        while registration := end.state.registration:
            try:
                await resume_checks.verify_owner(server, end, registration)
                await resume_checks.verify_slot(server, end, registration)
                return
            except YbxError:  # a run that is still alive moves both the archive and the slot
                earlier, end = end, await asyncio.to_thread(find_archive_end, group)
                if end.marked_place == earlier.marked_place:
                    raise
    message = f"{group.name} was unregistered when {group.settings.archive} was last written"
    raise YbxError(Code.NOT_REGISTERED, message, "`yb-extract recover NAME`")


async def take_over_archive(group: ExtractGroup, uploader: Uploader) -> None:
    """Fence the archive's writer and download its files. Cancelling this stops the download."""
    is_cancelled, shown_at = threading.Event(), time.monotonic()

    def on_progress(left_bytes: int) -> None:
        nonlocal shown_at
        if is_cancelled.is_set():
            raise YbxError(Code.INTERRUPTED, "the take-over was interrupted")
        if time.monotonic() - shown_at > _PROGRESS_SECONDS:
            log.info("%s of the archive are still to be downloaded", size(left_bytes))
            shown_at = time.monotonic()

    archive = TrailLocation(uploader.prefix, group.keys)
    try:
        aside = await asyncio.to_thread(restore.take_over, uploader, archive, on_progress)
    finally:
        is_cancelled.set()
    log.info("%s has taken over the archive %s", group.name, archive.prefix)
    if aside:
        log.warning("local files that differ from the archive were moved to %s, and may be deleted", aside)


@contextmanager
def archiving(group: ExtractGroup) -> Iterator[None]:
    """Run a command that writes a stopped Extract's trail. The caller holds the group's lock.

    The upload before it proves that this machine is not displaced, and the one after it saves its records.
    """
    uploader = _open(group)

    def upload() -> None:
        if uploader and (end := group.find_trail_end()):
            while not uploader.publish(end.marked_place, is_running=False):
                log.info("%s is archived up to file %d", group.trail.prefix, uploader.manifest.end[0])
            uploader.delete_garbage(_PROGRESS_SECONDS)

    if uploader:
        uploader.check()
    upload()
    yield
    upload()
