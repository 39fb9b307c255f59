"""`init`: takes a new user from two URLs to a registered Extract and its Replicat."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from textwrap import shorten
from typing import Annotated

import typer

from yb_extract.cli.frame import Report, TerminalPrompter, format_findings
from yb_extract.config import first_files
from yb_extract.config.first_files import EXTRACT_NAME, REPLICAT_NAME
from yb_extract.config.home import Home
from yb_extract.errors import Code, Problems, YbxError
from yb_extract.errors.findings import Finding
from yb_extract.extract.checks import SourceSurvey
from yb_extract.extract.commands.check import check as check_source
from yb_extract.extract.commands.register import register
from yb_extract.extract.group import ExtractGroup
from yb_extract.fs import file_errors, make_folder, replace_file
from yb_extract.model.layout import display_name
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.commands import check as check_target
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.registry import kind_of

_COLUMNS = 79
_MOST_SCHEMAS = 20


def init(
    home: Home,
    prompter: TerminalPrompter,
    source: Annotated[str, typer.Option(metavar="URL", help="The database to capture.")],
    target: Annotated[
        str | None, typer.Option(metavar="URL", help="A database, or kafka://host:port.")
    ] = None,
    migrate: Annotated[
        bool, typer.Option("--migrate", help="Copy the whole schema too, as a cut-over needs.")
    ] = False,
) -> Report:
    servers = [first_files.server_of("SOURCEDB", source)]
    texts = {EXTRACT_NAME: first_files.extract_file(servers[0])}
    if target:
        servers.append(first_files.server_of("TARGETDB", target))
        texts[REPLICAT_NAME] = first_files.replicat_file(servers[1], migrates=migrate)
    if migrate and (not target or servers[1].is_kafka):
        raise YbxError(Code.USAGE, "--migrate needs a database as --target")
    if target == source:
        raise YbxError(Code.USAGE, "--source and --target are the same")
    there = {name: home.parameter_file(name) for name in sorted(texts.keys() & home.groups())}
    for name, path in there.items():
        _require_text(path, texts[name])
    secrets = {name: value for server in servers for name, value in server.secrets.items()}
    os.environ.update(secrets)

    with ExitStack() as unless_reached:
        paths = [there.get(name) or _write(home, name, text, unless_reached) for name, text in texts.items()]
        files = [str(path.relative_to(home.path)) for path in paths]
        extract = ExtractGroup.load(home, EXTRACT_NAME)
        replicat = ReplicatGroup.load(home, REPLICAT_NAME) if target else None
        facts, findings = asyncio.run(check_source(extract))
        if facts is None:
            raise Problems([finding.problem for finding in findings])
        lines = [f"Source: {facts.dialect}, database {facts.database}", *_table_lines(facts)]
        lines += [f"Target: {asyncio.run(_reach(replicat))}"] if replicat else []
        unless_reached.pop_all()
    for line in (*lines, f"Wrote {' and '.join(files)}.", *format_findings(findings, EXTRACT_NAME)[1]):
        prompter.progress(line)

    is_registered = not _has_errors(findings) and _registers(extract, prompter)
    at_target = asyncio.run(check_target(replicat))[2] if replicat and is_registered else []
    target_findings, lines = format_findings(at_target, REPLICAT_NAME)
    lines += [f"No file has the password: set {name}, or use ~/.pgpass." for name in secrets]
    is_ready = not _has_errors(findings + at_target)
    lines += [f"{EXTRACT_NAME} is registered."] * is_registered
    lines += [] if is_ready else ["Fix the errors above first."]
    lines.append(f"Next: yb-extract {'start all' if is_registered else f'register {EXTRACT_NAME}'}")
    document = {
        "ok": is_ready,
        "files": files,
        "registered": is_registered,
        "tables": sorted(table.display_name for table in facts.selected),
        "variables": list(secrets),
        "findings": format_findings(findings, EXTRACT_NAME)[0] + target_findings,
    }
    return Report(document, lines, found_problem=not is_ready)


def _write(home: Home, name: str, text: str, undo: ExitStack) -> Path:
    path = home.path / "params" / f"{name}.prm"
    with file_errors("write", path):
        make_folder(path.parent)
        replace_file(path, text.encode())
    undo.callback(path.unlink)
    return path


def _require_text(path: Path, text: str) -> None:
    """Refuse a file unless the same command wrote it, as before its user fixed what the checks had found."""
    with file_errors("read", path):
        is_same = path.read_bytes() == text.encode()
    if not is_same:
        fix = "edit it, and run `yb-extract check` and `register`; or choose another folder with --home"
        raise YbxError(Code.USAGE, f"{path} is there already, with other settings", fix)


async def _reach(replicat: ReplicatGroup) -> str:
    """Describe the target. Its full check needs the trail, which `register` makes."""
    if replicat.settings.is_kafka:
        return (await kind_of(replicat).check(replicat, []))[0]
    with await TargetServer.reach(replicat, "check") as server:
        return str(server)


def _table_lines(facts: SourceSurvey) -> Iterator[str]:
    by_schema: defaultdict[str, list[str]] = defaultdict(list)
    for schema, table in sorted(table.name for table in facts.selected):
        by_schema[schema].append(display_name(table))
    for schema, tables in list(by_schema.items())[:_MOST_SCHEMAS]:
        listed = f"{display_name(schema)} ({len(tables)}): {', '.join(tables)}"
        yield f"  {shorten(listed, _COLUMNS - 2, placeholder=' ...')}"
    if len(by_schema) > _MOST_SCHEMAS:
        yield f"  and {len(by_schema) - _MOST_SCHEMAS} more schemas"
    if not by_schema:
        yield "  It has no tables yet."


def _has_errors(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _registers(extract: ExtractGroup, prompter: TerminalPrompter) -> bool:
    """Register the Extract, unless the user would rather edit the files first."""
    try:
        prompter.confirm("Registering makes the source keep its log until it is read.")
        asyncio.run(register(extract, prompter))
    except YbxError as error:
        if error.code != Code.NOT_CONFIRMED:
            raise
        return False
    return True
