"""`schema history`, `schema diff` and `schema forget`."""

from collections.abc import Callable
from typing import Annotated

import typer

from yb_extract.cli.context import (
    HomeOption,
    Json,
    Name,
    Tables,
    TerminalDialogue,
    Yes,
    home_of,
    print_json,
    reporting_errors,
    say,
    table_pattern,
)
from yb_extract.errors import EXIT_PROBLEM_FOUND

app = typer.Typer(help="The recorded layouts of the tables.", no_args_is_help=True)
OneTable = Annotated[str | None, typer.Argument(metavar="[TABLE]", help="Only this one. Wildcards work.")]


def _matcher(table: str | None) -> Callable[[tuple[str, str]], bool]:
    return table_pattern(table or "*.*").matches


@app.command()
def history(
    context: typer.Context, name: Name, table: OneTable = None, as_json: Json = False, home: HomeOption = None
) -> None:
    """List each layout with what changed, and each gap and load. Needs no database."""
    import msgspec

    from yb_extract.cli import record_text
    from yb_extract.params.parser import load_trail_path
    from yb_extract.trail import TrailReader

    with reporting_errors(name, as_json=as_json):
        matches, reader = _matcher(table), TrailReader(load_trail_path(home_of(context, home), name))
        events = [
            event
            for event in reader.table_events()
            if event.op != "truncate" and matches((event.layout.schema, event.layout.table))
        ]
    if as_json:
        print_json([msgspec.json.decode(record_text.as_json(event)) for event in events])
    else:
        for event in events:
            say(f"{event.time:%Y-%m-%d %H:%M:%S} UTC  {record_text.as_text(event).decode()}")


@app.command()
def diff(
    context: typer.Context, name: Name, table: OneTable = None, as_json: Json = False, home: HomeOption = None
) -> None:
    """Compare the recorded columns, keys and replica identities with the catalog. Exits 1 if they differ."""
    import asyncio

    from yb_extract.extract import schema
    from yb_extract.extract.group import Group

    with reporting_errors(name, as_json=as_json):
        matches, group = _matcher(table), Group.load(home_of(context, home), name)
        drifts = [drift for drift in asyncio.run(schema.diff(group)) if matches(drift.table.name)]
    if as_json:
        tables = [
            {
                "schema": d.table.name[0],
                "table": d.table.name[1],
                "layout": d.table.layout.number,
                "differences": d.differences,
            }
            for d in drifts
        ]
        print_json({"ok": not drifts, "tables": tables})
    else:
        for line in [*map(str, drifts)] or ["The recorded layouts agree with the catalog."]:
            say(line)
    if drifts:
        raise typer.Exit(EXIT_PROBLEM_FOUND)


@app.command()
def forget(
    context: typer.Context,
    name: Name,
    tables: Tables,
    yes: Yes = False,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Start tables afresh from the catalog's layout, with a gap and a load."""
    from yb_extract.extract.inspection import request_reload

    with reporting_errors(name, as_json=as_json):
        TerminalDialogue(yes).confirm(
            f"Readers' copies of {', '.join(tables)} become stale until the load ends."
        )
        queued = request_reload(home_of(context, home), name, tables, afresh=True)
    if as_json:
        print_json({"ok": True, "queued": queued})
    else:
        say(f"Queued to start afresh: {', '.join(queued)}.")
