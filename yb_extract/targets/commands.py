"""The commands `check` and `unregister`, for a Replicat with any kind of target."""

from collections.abc import Iterator

from yb_extract.errors import Code, YbxError
from yb_extract.errors.findings import Finding, warning
from yb_extract.mapping.derived_table import DerivedTable
from yb_extract.mapping.keys import key_caveats
from yb_extract.model.layout import display_name
from yb_extract.replicat.derived_tables import at_trail_end
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.map_checks import judge
from yb_extract.replicat.relatives import Relatives
from yb_extract.rowstore.store import remove_store
from yb_extract.targets.registry import kind_of
from yb_extract.trail.reader_checkpoints import remove_reader_checkpoint
from yb_extract.trail.state import Table, TableState


async def check(replicat: ReplicatGroup) -> tuple[str | None, list[tuple[str, str]], list[Finding]]:
    """Return the target server's description, each mapped table with its target, and the findings."""
    findings: list[Finding] = []
    server, tables = None, []
    try:
        tables = replicat.trail_tables()
        findings += _judge_maps(replicat, tables)
    except YbxError as problem:
        findings.append(Finding("error", problem))
    routed = [(t, copies) for t in tables if (copies := replicat.routes.copies(t.name, t.partition_of))]
    try:
        server, found = await kind_of(replicat).check(replicat, [table for table, _ in routed])
        findings += found
        findings += (finding for table in await derived_tables(replicat, tables) for finding in judge(table))
    except YbxError as problem:
        findings.append(Finding("error", problem))
    mapped = sorted(
        (table.layout.name, display_name(*route.target))
        for table, copies in routed
        for route in copies.values()
    )
    return server, mapped, sorted(findings, key=lambda finding: finding.severity != "error")


async def derived_tables(replicat: ReplicatGroup, tables: list[Table]) -> list[DerivedTable]:
    """Compile the derived copies of the captured tables, with the renames that the target has followed."""
    if not replicat.routes.has_derived:
        return []
    stored = await kind_of(replicat).read_derivations(replicat)
    captured = (table for table in tables if table.state != TableState.NOT_CAPTURED)
    return [derived for table in captured for derived in at_trail_end(replicat, table, stored)]


def _judge_maps(replicat: ReplicatGroup, tables: list[Table]) -> Iterator[Finding]:
    relatives = Relatives(replicat)
    for table in tables:
        if problem := relatives.judge(table.layout, table.partition_of, table.unannounced):
            yield Finding("error", problem, stops=True)
        if route := replicat.routes.route(table.name):
            yield from (Finding("warning", caveat) for caveat in key_caveats(table.layout, route.key_columns))
    names = [name for table in tables for name in table.lineage]
    for rule in replicat.settings.maps:
        if not any(map(rule.source.matches, names)):
            message = f"MAP {rule.source} matches no table in the trail"
            yield warning(Code.TARGET_CAVEAT, message, "check its spelling, and the Extract's TABLE")


async def unregister(replicat: ReplicatGroup) -> None:
    """Forget the Replicat's position, on the target and beside the trail, its row store and its requests."""
    with replicat.locked():
        await kind_of(replicat).forget(replicat)
        remove_reader_checkpoint(replicat.trail, replicat.name)
        remove_store(replicat.folder.row_store)
        for request in replicat.folder.requests.pending():
            request.unlink(missing_ok=True)
        replicat.folder.escapes.unlink(missing_ok=True)
        replicat.folder.status.unlink(missing_ok=True)


async def errors_on_target(replicat: ReplicatGroup) -> list[YbxError]:
    """Return the errors that `check` finds, except those that would pause only one table."""
    _, _, findings = await check(replicat)
    return [f.problem for f in findings if f.severity == "error" and f.problem.code != Code.NOT_ALLOWED]
