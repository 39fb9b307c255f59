"""`start`, `stop`, `info` and `reload`."""

import sys
from functools import partial
from typing import Annotated

import typer

from yb_extract.cli.context import HomeOption, Json, Name, Tables, home_of, print_json, reporting_errors, say


def start(
    context: typer.Context,
    name: Name,
    until_caught_up: Annotated[
        bool,
        typer.Option(
            "--until-caught-up", help="Exit once all that was committed before now is written or delivered."
        ),
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Displace a run on another machine that claims the slot.")
    ] = False,
    home: HomeOption = None,
) -> None:
    """Run an Extract or a Replicat in the foreground."""
    import asyncio

    from yb_extract.cli.progress import load_bars
    from yb_extract.params.parser import program_of
    from yb_extract.service.daemon import Daemon, Program
    from yb_extract.service.logs import log_to_standard_error

    with reporting_errors(name):
        chosen = home_of(context, home)
        log_to_standard_error()
        program: Program
        if program_of(chosen, name) == "REPLICAT":
            from yb_extract.replicat.group import Replicat
            from yb_extract.replicat.program import ReplicatProgram

            program = ReplicatProgram(partial(Replicat.load, chosen, name), until_caught_up=until_caught_up)
        else:
            from yb_extract.extract.group import Group
            from yb_extract.extract.program import ExtractProgram

            read = partial(Group.load, chosen, name)
            program = ExtractProgram(read, take_over=take_over, until_caught_up=until_caught_up)
        with load_bars(shown=sys.stderr.isatty()) as show:
            asyncio.run(Daemon(program, show).run(until_caught_up=until_caught_up))


def stop(
    context: typer.Context,
    name: Name,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for it.")] = 60,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Stop a running Extract, and wait until it has."""
    from yb_extract.service.folder import StateFolder
    from yb_extract.service.lock import stop_holder

    with reporting_errors(name, as_json=as_json):
        chosen = home_of(context, home)
        # The parameter file is not read: a mistake in it must not keep an Extract running.
        was_running = stop_holder(StateFolder(chosen.state_folder(name)).lock, timeout)
        if not was_running:
            chosen.parameter_file(name)
    if as_json:
        print_json({"ok": True, "was_running": was_running})
    else:
        say(f"{name.upper()} {'has stopped' if was_running else 'is not running'}.")


def info(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Without one, all groups are listed.")
    ] = None,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Show an Extract's state, position and lag, and each table's state."""
    import msgspec

    from yb_extract.cli import status_text
    from yb_extract.extract.inspection import status_of

    with reporting_errors(name or "NAME", as_json=as_json):
        chosen = home_of(context, home)
        statuses = [
            status_of(chosen, group, must_load=bool(name)) for group in ([name] if name else chosen.groups())
        ]
    if as_json:
        print_json(msgspec.to_builtins(statuses[0] if name else statuses))
    else:
        for line in status_text.detail(statuses[0]) if name else status_text.overview(statuses):
            say(line)


def reload(
    context: typer.Context,
    name: Name,
    tables: Tables,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Load tables into the trail again, while the Extract runs or at its next start."""
    from yb_extract.extract.inspection import request_reload

    with reporting_errors(name, as_json=as_json):
        queued = request_reload(home_of(context, home), name, tables)
    if as_json:
        print_json({"ok": True, "queued": queued})
    else:
        say(f"Queued for loading: {', '.join(queued)}. Follow it with: yb-extract info {name.upper()}")
