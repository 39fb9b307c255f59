"""Looks at the trail beyond a Replicat's position, for DDL that the stream shows late or not at all."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from yb_extract.errors import YbxError
from yb_extract.model.names import Name
from yb_extract.replicat.later_structure import RESTART_SECONDS
from yb_extract.replicat.prefetch import PrefetchedBlock, Prefetcher
from yb_extract.trail import Position, TableEvent
from yb_extract.trail.file import TrailFile
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.reader_requests import CatalogReadingWait


async def find_block(
    trail: TrailLocation, after: Position | None, seconds: float, is_wanted: Callable[[PrefetchedBlock], bool]
) -> PrefetchedBlock | None:
    """Return the first later block that is wanted.

    The search ends at the Extract's next catalog reading, or at the trail's end once `seconds` have passed.
    """
    barrier = CatalogReadingWait(time.time_ns() // 1000, awaits_loads=False)
    deadline = time.monotonic() + seconds
    async with Prefetcher(trail, after, barrier, with_structure=True) as blocks:
        async for block in blocks:
            if block.items and is_wanted(block):
                return block
            if not block.items and time.monotonic() > deadline:
                break
    return None


async def await_catalog_reading(trail: TrailLocation, interrupted: asyncio.Event) -> None:
    """Wait for the Extract's next catalog reading, unless it has stopped or writes nothing for a while."""
    barrier = CatalogReadingWait(time.time_ns() // 1000, awaits_loads=False)
    reached, deadline = None, 0.0
    with suppress(YbxError):  # the delivery stops at the damage, and says why
        async with Prefetcher(trail, await asyncio.to_thread(_newest_file_start, trail), barrier) as blocks:
            async for block in blocks:
                if block.items or block.commit_micros != reached:
                    reached, deadline = block.commit_micros, time.monotonic() + RESTART_SECONDS
                if interrupted.is_set() or time.monotonic() > deadline:
                    return


def _newest_file_start(trail: TrailLocation) -> Position:
    sequence = max(trail.sequences(), default=0)
    with TrailFile(trail, sequence) as file:
        return Position(sequence, file.first_offset, 0)


async def gets_name(
    trail: TrailLocation, after: Position | None, seconds: float, name: Name, is_it: Callable[[Name], bool]
) -> bool:
    """Tell whether later renames give the table a name for which `is_it` holds."""
    is_ended = False

    def has_it(block: PrefetchedBlock) -> bool:
        nonlocal name, is_ended
        for item in block.items:
            if type(item) is not TableEvent:
                continue
            is_ended |= item.renamed_to is not None and item.layout.qualified_name == name
            if is_ended and item.renamed_from == name:
                name, is_ended = item.layout.qualified_name, False
                if is_it(name):
                    return True
        return False

    return await find_block(trail, after, seconds, has_it) is not None
