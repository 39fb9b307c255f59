"""The part of `recover` for a machine that has no trail: it comes from the archive, or begins again."""

import asyncio

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.extract import checks
from yb_extract.extract.archive.opening import find_archive_end, take_over_archive, uploader_of
from yb_extract.extract.choices_backup import read_backup
from yb_extract.extract.commands.prompter import Prompter
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.slot.resume_checks import check_trail
from yb_extract.model.layout import display_name
from yb_extract.postgres.replication.heartbeat_table import HeartbeatRow, Owner
from yb_extract.postgres.source_server import SourceServer, reach
from yb_extract.trail.archive.uploader import NeedsTakeOver
from yb_extract.trail.lost_positions import SEQUENCES_PER_RESTART
from yb_extract.trail.state import Choices, TrailState
from yb_extract.trail.writer import create_trail

_SILENT_BEATS = 3
_LONGEST_SILENCE_SECONDS = 30


async def replace_lost_trail(group: ExtractGroup, prompter: Prompter) -> None:
    """Give the group a local trail that the source knows as its own. The caller holds the group's lock."""
    group.keys.current()  # a missing key must stop this before it changes anything
    uploader, row = uploader_of(group), HeartbeatRow(group.name)
    async with reach(group.address) as server:
        owner = await _read_silent_owner(group, server)
        try:
            if uploader:
                uploader.check()
        except NeedsTakeOver:
            assert uploader
            header = find_archive_end(group).header
            if owner:
                check_trail(owner, header.owner_id, group.name)
            prompter.confirm(f"There is no trail {group.trail.prefix}. This takes over {uploader.prefix}.")
            await take_over_archive(group, uploader)
            if owner:
                await row.claim(server.control, owner, owner.claim + 1, None)
            return
        if owner is None:
            raise group.not_registered()
        choices = await _ask_to_begin_again(group, server, owner, prompter)
        trail_id, _, last_first = owner.trail_id.partition(":")
        first = int(last_first or 0) + SEQUENCES_PER_RESTART
        # The row is changed first. That fences the old trail, and an interrupted run can be repeated.
        if not await row.give_to(server.control, owner, f"{trail_id}:{first}"):
            raise YbxError(Code.OTHER_OWNER, "another run has just claimed the slot")
    group.trail.storage.delete(group.trail.checkpoint)
    create_trail(group.trail, group.name, trail_id, first, TrailState(choices=choices))


async def _read_silent_owner(group: ExtractGroup, server: SourceServer) -> Owner | None:
    """Return the heartbeat row. Raise if it is still being written, since EXTTRAIL is then merely wrong."""
    row = HeartbeatRow(group.name)
    if (owner := await row.read(server.control)) and owner.run_place:
        await asyncio.sleep(
            min(group.settings.heartbeat_seconds * _SILENT_BEATS + 1, _LONGEST_SILENCE_SECONDS)
        )
        if owner != await row.read(server.control):
            message = (
                f"there is no trail {group.trail.prefix}, but {group.name} is running at {owner.run_place}"
            )
            raise YbxError(Code.OTHER_OWNER, message, "correct EXTTRAIL or the home folder, or stop that run")
    return owner


async def _ask_to_begin_again(
    group: ExtractGroup, server: SourceServer, owner: Owner, prompter: Prompter
) -> Choices:
    """Confirm the loss, and return the choices that the source has a copy of.

    Release 0.1.0 made no such copy, and only our publication then shows a `table remove`. So a table that is
    wanted and not published must wait for an operator, although it may just be new.
    """
    choices = await read_backup(server, group.name)
    facts = await checks.survey(server, group.settings, TrailState(choices=choices))
    checks.require_no_errors(checks.findings(facts))
    has_publication = facts.owns_publication and facts.publication_names[0] in facts.publications
    unpublished = [table for table in facts.capturable if has_publication and not table.is_published]
    for name in sorted(table.name for table in unpublished):
        prompter.progress(f"{display_name(*name)} is new or was removed: `table add` or `table remove` it.")
    prompter.confirm(
        f"There is no trail {group.trail.prefix}, and {group.name} last ran at {owner.written_at}. "
        "If its trail is elsewhere, correct EXTTRAIL instead. "
        "This gives that trail up for good, with all that its readers have not read. Every table gets a gap."
    )
    return replace(choices, undecided=(*choices.undecided, *(table.relation_id for table in unpublished)))
