"""The commands that look at an Extract from outside: `check`, `info`, and queueing a `reload`."""

import time

from msgspec.structs import replace

from yb_extract.errors import EXIT_USAGE, Code, YbxError
from yb_extract.extract import checks, report
from yb_extract.extract.attachment import verify_attachment
from yb_extract.extract.checks import Finding, Survey
from yb_extract.extract.group import Group
from yb_extract.params.home import Home, group_name
from yb_extract.params.names import TablePattern
from yb_extract.params.parser import load_trail_path, program_of
from yb_extract.service import lock
from yb_extract.service.folder import StateFolder
from yb_extract.service.requests import Reload
from yb_extract.service.status import Status, read_status
from yb_extract.source.server import reach
from yb_extract.trail.layout import display_name
from yb_extract.trail.location import TrailLocation
from yb_extract.trail.recovery import find_end
from yb_extract.trail.state import TableState, TrailState

_STATUS_OVERDUE_SECONDS = 10


async def check(group: Group) -> tuple[Survey | None, list[Finding]]:
    problems: list[YbxError] = []
    facts = end = None
    # A running Extract moves its trail and slot under our feet, and has proven them itself.
    is_running = group.is_running
    try:
        end = group.find_trail_end()
    except YbxError as problem:
        problems += [] if is_running else [problem]
    try:
        async with reach(group.address) as server:
            facts = await checks.survey(server, group.settings, end.state if end else TrailState())
            if end and end.state.registration and not is_running:
                await verify_attachment(server, end, end.state.registration)
    except YbxError as problem:
        problems.append(problem)
    return facts, [Finding("error", problem) for problem in problems] + (
        checks.findings(facts) if facts else []
    )


def status_of(home: Home, name: str, *, must_load: bool = True) -> Status:
    """True also after `kill -9`: the lock says whether the process lives, and the trail what it wrote."""
    folder, group = StateFolder(home.state_folder(name)), group_name(name)
    pid = lock.holder(folder.lock)
    status = read_status(folder.status) or Status(group)
    was_running = status.status in ("STARTING", "RUNNING")
    if pid is not None and was_running and status.pid == pid:
        status.healthy &= time.time() - (status.updated_at or 0) < _STATUS_OVERDUE_SECONDS
        if status.position:
            return status
    elif was_running:
        died = YbxError(
            Code.DIED, f"process {status.pid} ended without stopping", f"`yb-extract start {group}`"
        )
        status = replace(status, status="ABENDED", error=died.as_json(), healthy=False, pid=None, node=None)
    try:
        status.trail = str(trail := load_trail_path(home, group))
        status.program = program_of(home, group)
        if status.program == "EXTRACT" and (end := find_end(TrailLocation(trail))):
            report.describe_trail(status, end)
    except YbxError as problem:
        if must_load and problem.code.exit_status == EXIT_USAGE:
            raise
        status.error = problem.as_json()
    return status


def request_reload(home: Home, group: str, texts: list[str], *, afresh: bool = False) -> list[str]:
    """Returns the names of the tables whose load was queued."""
    current = status_of(home, group)
    if current.slot is None:
        raise YbxError(
            Code.NOT_REGISTERED, f"{current.group} is not registered", "`yb-extract register NAME`"
        )
    captured = [(t.schema, t.table) for t in current.tables if t.state != TableState.NOT_CAPTURED]
    parents = {(t.schema, t.table): t.partition_of for t in current.tables}
    chosen: dict[tuple[str, str], None] = {}
    for text in texts:
        pattern = TablePattern.from_argument(text)
        matches = [name for name in captured if any(map(pattern.matches, (name, *parents[name])))]
        if not matches:
            message = f"{current.group} captures no table that matches {pattern}"
            raise YbxError(Code.USAGE, message, "`yb-extract info NAME` lists its tables")
        chosen |= dict.fromkeys(matches)
    StateFolder(home.state_folder(group)).requests.submit(Reload(tuple(chosen), afresh))
    return [display_name(*name) for name in chosen]
