"""`check`, `register` and `unregister`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from yb_extract.cli.context import (
    HomeOption,
    Json,
    Name,
    PrintSql,
    TerminalDialogue,
    Yes,
    home_of,
    print_json,
    print_statements,
    problem_lines,
    reporting_errors,
    say,
)
from yb_extract.errors import EXIT_PROBLEM_FOUND

if TYPE_CHECKING:
    from yb_extract.extract.checks import Finding


def _findings_json(findings: "list[Finding]", group: str) -> list[dict[str, str]]:
    for finding in findings:
        finding.problem.name_group(group)
    return [{"severity": finding.severity, **finding.problem.as_json()} for finding in findings]


def _print_findings(findings: "list[Finding]", group: str) -> None:
    for finding in findings:
        finding.problem.name_group(group)
        print(*problem_lines(finding.problem, f"{finding.severity}: "), sep="\n")


def check(
    context: typer.Context,
    name: Name,
    offline: Annotated[bool, typer.Option("--offline", help="Check only the parameter file.")] = False,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """List every problem with the parameter file and the source, each with its fix."""
    import asyncio

    from yb_extract.extract import inspection
    from yb_extract.extract.group import Group

    with reporting_errors(name, as_json=as_json):
        group = Group.load(home_of(context, home), name)
        facts, findings = (None, []) if offline else asyncio.run(inspection.check(group))
    errors = sum(finding.severity == "error" for finding in findings)
    tables = sorted(table.display_name for table in facts.selected) if facts else []
    if as_json:
        server = str(facts.dialect) if facts else None
        print_json(
            {
                "ok": not errors,
                "server": server,
                "tables": tables,
                "findings": _findings_json(findings, group.name),
            }
        )
    else:
        if facts:
            say(f"{facts.dialect}, database {facts.database}; matching tables: {len(tables)}")
        _print_findings(findings, group.name)
        passed = "the parameter file is valid" if offline else "ready"
        say(f"{group.name}: {f'{errors} to mend' if errors else passed}")
    if errors:
        raise typer.Exit(EXIT_PROBLEM_FOUND)


def register(
    context: typer.Context,
    name: Name,
    print_sql: PrintSql = False,
    yes: Yes = False,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Make the slot, the publications and the heartbeat. Changes are kept for the Extract from here on."""
    import asyncio

    from yb_extract.extract import register as registering
    from yb_extract.extract.group import Group

    with reporting_errors(name, as_json=as_json):
        group = Group.load(home_of(context, home), name)
        if print_sql:
            return print_statements(asyncio.run(registering.register_sql(group)), as_json=as_json)
        done = asyncio.run(registering.register(group, TerminalDialogue(yes)))
    if as_json:
        tables = [{"schema": t.layout.schema, "table": t.layout.table, "state": t.state} for t in done.tables]
        findings = _findings_json(done.findings, group.name)
        return print_json(
            {"ok": True, "slot": done.slot, "created": done.is_new, "tables": tables, "findings": findings}
        )
    _print_findings(done.findings, group.name)
    counts = Counter(table.state for table in done.tables)
    summary = ", ".join(f"{count} {state}" for state, count in counts.items()) or "none yet"
    when = "now" if done.is_new else "already"
    say(f"{group.name} is {when} registered, with slot {done.slot}. Tables: {summary}.")
    return say(f"Next: yb-extract start {group.name}")


def unregister(
    context: typer.Context,
    name: Name,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Even if another trail or machine holds the registration.")
    ] = False,
    print_sql: PrintSql = False,
    yes: Yes = False,
    as_json: Json = False,
    home: HomeOption = None,
) -> None:
    """Remove the slot and our publications. The trail is kept."""
    import asyncio

    from yb_extract.extract import unregister as unregistering
    from yb_extract.extract.group import Group

    with reporting_errors(name, as_json=as_json):
        group = Group.load(home_of(context, home), name)
        if print_sql:
            return print_statements(asyncio.run(unregistering.unregister_sql(group)), as_json=as_json)
        dropped = asyncio.run(unregistering.unregister(group, TerminalDialogue(yes), take_over=take_over))
    if as_json:
        return print_json({"ok": True, "dropped_slot": dropped})
    slot = f"Slot {dropped} is dropped" if dropped else "There was no slot"
    return say(f"{group.name} is unregistered. {slot}, and the trail is kept.")
