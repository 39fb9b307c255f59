"""`compare`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from yb_extract.cli.context import (
    HomeOption,
    Json,
    Name,
    home_of,
    print_json,
    reporting_errors,
    say,
    table_pattern,
)
from yb_extract.cli.schema import OneTable
from yb_extract.errors import EXIT_PROBLEM_FOUND

if TYPE_CHECKING:
    from yb_extract.compare.results import TableResult

_LONGEST_VALUE = 100


def compare(
    context: typer.Context,
    name: Name,
    table: OneTable = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Queue a reload of the tables that differ.")
    ] = False,
    limit: Annotated[
        int, typer.Option(min=0, metavar="ROWS", help="How many keys to list for a table.")
    ] = 100,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Check every row of a Replicat's target against the source, while both are in use."""
    import asyncio

    import msgspec

    from yb_extract.compare import comparison
    from yb_extract.replicat.group import Replicat
    from yb_extract.service.requests import Reload
    from yb_extract.trail.layout import display_name

    with reporting_errors(name, as_json=as_json):
        wants, replicat = table_pattern(table or "*.*").matches, Replicat.load(home_of(context, home), name)
        extract = comparison.find_extract(replicat)
        results = asyncio.run(comparison.compare(replicat, extract, wants, limit))
        differing = tuple((result.schema, result.table) for result in results if result.needs_reload)
        if repair and differing:
            extract.folder.requests.submit(Reload(differing))
        is_captured = extract.is_running
    is_equal = all(result.is_equal for result in results)
    queued = [display_name(*name) for name in differing if repair]
    if as_json:
        tables = msgspec.to_builtins(results)
        print_json({"ok": is_equal, "extract_running": is_captured, "tables": tables, "queued": queued})
    else:
        for line in (line for result in results for line in _lines(result)):
            say(line)
        if differing and not is_captured:
            say(f"{extract.name} is not running, so the source's later changes show as differences.")
        if queued:
            say(f"Queued for loading by {extract.name}: {', '.join(queued)}.")
        in_flight = sum(result.rows_in_flight for result in results)
        verdict = f"equal{_apart_from(in_flight)}" if is_equal else "not shown to be equal"
        say(f"{replicat.name}: source and target are {verdict}.")
    if not is_equal:
        raise typer.Exit(EXIT_PROBLEM_FOUND)


def _lines(result: "TableResult") -> Iterator[str]:
    from yb_extract.trail.layout import display_name

    name = display_name(result.schema, result.table)
    if result.not_compared:
        yield f"{name}: not compared, because {result.not_compared}"
    else:
        verdict = f"{result.differing_rows:,} DIFFER" if result.differing_rows else "equal"
        yield f"{name}: {result.source_rows:,} rows, {verdict}{_apart_from(result.rows_in_flight)}"
    for row in result.differences:
        values = (f"{display_name(column)}={_shown(value)}" for column, value in row.key.items())
        columns = f" in {', '.join(map(display_name, row.columns))}" if row.columns else ""
        yield f"  {row.kind:9}  ({', '.join(values)}){columns}"
    if more := result.differing_rows - len(result.differences):
        yield f"  and {more:,} more; --limit lists them"


def _apart_from(rows_in_flight: int) -> str:
    return f", apart from {rows_in_flight:,} with changes still on their way" if rows_in_flight else ""


def _shown(value: str | None) -> str:
    return "NULL" if value is None else repr(value[:_LONGEST_VALUE])
