"""Finds the tables that the parameter files ask for and that do not arrive, or that the Replicat flags."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from shlex import quote

from yb_extract.daemon.monitoring.status import read_status
from yb_extract.extract.schema import column_matching
from yb_extract.model.causes import GapCause
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.pipeline.compare.facts import PipelineFacts, SourceFacts
from yb_extract.pipeline.compare.results import Problem
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.checkpoint import REPLICATS, CheckpointStore
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.schema import copy_problems
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail.state import Table, TableState


def comparable_tables(facts: SourceFacts) -> list[Table]:
    """Return the captured tables that both files still ask for, and that the source still has unchanged."""
    return [
        facts.captured[entry.relation_id]
        for entry in facts.entries.values()
        if facts.is_asked_for(entry.name) and not _why_not_comparable(facts, entry)
    ]


async def find_undelivered(
    facts: SourceFacts, wants: Callable[[Name], bool], unclaimed: Callable[[set[Name]], Awaitable[set[Name]]]
) -> dict[Name, Problem]:
    """Return the tables that the files ask for and that cannot be compared, each with the reason.

    `unclaimed` says which of some tables the target has, although no Replicat delivers to them.
    """
    found = {
        entry.name: problem
        for entry in facts.entries.values()
        if facts.is_asked_for(entry.name) and (problem := _why_not_comparable(facts, entry))
    } | dict(_named_but_absent(facts))
    named = {rule.source.exact for rule in facts.replicat.settings.maps}
    in_trail, unknown = {table.name for table in facts.captured.values()}, {}
    for name, there in _uncaptured_tables(facts).items():
        if name in named:
            found[name] = not_captured(facts, name, "a MAP statement names it")
        elif name in facts.delivered:
            if name not in in_trail and facts.departures.get(name) != GapCause.NOT_SELECTED:
                found[name] = not_captured(facts, name, "it was delivered")
        elif wants(name) and not facts.source_tree.is_partitioned(name):
            unknown[name] = there
    # The Replicat remembers nothing of these, as after `unregister`, so the target's catalog decides.
    idle = await unclaimed({target for there in unknown.values() for target in there})
    for name, there in unknown.items():
        if not idle.isdisjoint(there):
            found[name] = not_captured(facts, name, "a MAP takes it, the target has its table")
    return {name: problem for name, problem in found.items() if wants(name)}


def _why_not_comparable(facts: SourceFacts, entry: CatalogTable) -> Problem | None:
    """Return a problem if the trail does not have the table as the source's catalog shows it now."""
    known, obstacle = facts.captured.get(entry.relation_id), facts.eligibility.obstacle(entry)
    is_known = known and known.name == entry.name
    catch_up = f"let {facts.extract.name} catch up, and compare again"
    if obstacle and (obstacle.loses_changes or not is_known):
        return Problem(f"it is not captured: {obstacle.reason}", obstacle.fix)
    if not (known and is_known):
        return Problem("it is not captured: the Extract has yet to see it", catch_up)
    if column_matching.shape((known.source or known.layout).columns) != column_matching.shape(entry.columns):
        return Problem("its columns have changed, which the Extract has yet to see", catch_up)
    sent = list((known.source or known.layout).column_names)
    if set(sent) - set(known.layout.column_names) - set(facts.column_lists(entry.name).withheld(sent)):
        return Problem("the Extract has yet to take the columns that its file now asks for", catch_up)
    if not facts.column_lists(entry.name).is_in_force(known):
        message = "its masks or its filter in the trail are not those of the Extract's file"
        restart = f"restart {facts.extract.name}, let it load the table, and compare again"
        return Problem(message, f"use the MASKKEY that it has, if any; after an edit, {restart}")
    if known.state == TableState.LIVE and not entry.is_published:
        return Problem("it is no longer published", f"see `yb-extract check {facts.extract.name}`")
    return None


def _named_but_absent(facts: SourceFacts) -> Iterator[tuple[Name, Problem]]:
    """Yield the tables that a statement names and the source lacks, unless they were captured and dropped.

    As for the Extract, a table counts as dropped after any departure but a rename, such as `table remove`.
    """
    source_ids = facts.listing.tables
    dropped = {
        name
        for gone, was in facts.delivered.items()
        if gone in facts.departures and facts.departures[gone] is not GapCause.RENAMED
        for name in (gone, *was.partition_of)
    } | {
        name
        for table in facts.captured.values()
        if table.relation_id not in source_ids
        for name in table.lineage
    }
    named = {rule.source.exact: "MAP" for rule in facts.replicat.settings.maps}
    named |= {pattern.exact: "TABLE" for pattern in facts.extract.settings.tables}
    for name, keyword in named.items():
        if not name or name in facts.listing.ids or name in dropped or facts.is_left_out(name):
            continue
        if facts.routes_of(name):
            message = f"a {keyword} statement names it, and the source has no such table"
            yield name, Problem(message, "correct or remove that statement")


def _uncaptured_tables(facts: SourceFacts) -> dict[Name, list[Name]]:
    """Return the targets of each table that a MAP matches and the Extract neither captures nor excludes."""
    tree, selection = facts.source_tree, facts.eligibility.selection
    return {
        name: [route.target for route in routes.values()]
        for name in facts.listing.ids
        if (routes := facts.routes_of(name)) and not facts.is_left_out(name)
        if not selection.wants(tree.lineage(name))
        if not (tree.is_partitioned(name) and any(map(facts.is_asked_for, tree.descendants(name))))
    }


def not_captured(facts: SourceFacts, name: Name, evidence: str) -> Problem:
    """Return the problem of a table that is not captured. `evidence` says why it should be."""
    extract, shown = facts.extract.name, display_name(*name)
    return Problem(
        f"{evidence}, and {extract} does not capture it",
        f"`yb-extract table add {extract} {quote(shown)}`, or else write MAPEXCLUDE {shown}",
    )


def members(facts: SourceFacts, parent: Name, has_copy: Callable[[Name], object]) -> Iterator[Name]:
    """Yield the nearest descendants that have a copy, or that the parameter files do not mention at all."""
    for child in facts.source_tree.children(parent):
        is_asked_for = has_copy(child)
        if is_asked_for or not (facts.is_left_out(child) or facts.source_tree.is_partitioned(child)):
            yield child
        if not is_asked_for:
            yield from members(facts, child, has_copy)


def find_undelivered_members(facts: SourceFacts, wants: Callable[[Name], bool]) -> dict[Name, list[Problem]]:
    """Return the mapped parents that have a partition or child whose rows do not arrive."""
    found = {}
    for name in filter(wants, filter(facts.source_tree.tables.__contains__, facts.listing.ids)):
        if not facts.is_asked_for(name):
            continue
        doubt = facts.eligibility.tracker.doubts.get(facts.listing.ids[name])
        if doubt and facts.source_tree.is_partitioned(name):
            found[name] = [Problem(f"it is not captured: {doubt.reason}", doubt.fix)]
            continue
        nearest = members(facts, name, facts.is_asked_for)
        if lost := [m for m in nearest if not (facts.is_asked_for(m) and m in facts.listing.ids)]:
            found[name] = [_undelivered_member(facts, member) for member in lost]
    return found


def _undelivered_member(facts: SourceFacts, member: Name) -> Problem:
    shown = display_name(*member)
    evidence = f"at the source it also returns the rows of {shown}"
    if member not in facts.listing.ids:
        return Problem(f"{evidence}, a foreign table", f"leave those out with TABLEEXCLUDE {shown}")
    if not facts.routes_of(member):
        return Problem(f"{evidence}, which no MAP takes", f"add a MAP or a MAPEXCLUDE for {shown}")
    return not_captured(facts, member, evidence)


async def find_replicat_problems(facts: PipelineFacts, target: TargetServer) -> dict[Name, Problem]:
    """Return what the Replicat reports of each table, or would report if it ran now.

    A table whose parents have changed at the source is skipped until the Replicat has heard of that,
    because its advice would undo the change.
    """
    routes, tree = facts.replicat.routes, facts.source_tree
    targets = {
        name: route.target
        for name, copy in facts.copies.items()
        if (route := routes.route(name))
        if name not in facts.listing.ids or set(copy.parents) == set(tree.parents(name))
    }
    tables = await catalog.read_tables(target.connection, target.dialect, targets.values())
    texts = {
        name: copy_problems.problem(facts.copies[name], tables[there], routes)
        for name, there in targets.items()
        if there in tables
    }
    return reported_problems(facts, texts)


def reported_problems(facts: SourceFacts, texts: dict[Name, str]) -> dict[Name, Problem]:
    """Return the problems that a running Replicat shows in `info`, and for other tables those in `texts`."""
    replicat = facts.replicat
    if status := read_status(replicat.folder.status) if replicat.is_running else None:
        texts = texts | {
            name: table.problem
            for table in status.tables
            if table.problem
            and not table.problem.startswith(copy_problems.SETTLED_BY_COMPARE)  # may be outdated
            for name, route in facts.routes_of((table.schema, table.table)).items()
            if table.identity[2] == (display_name(*route.target) if route.is_derived else None)
        }
    return {
        name: Problem(message, fix or f"see `yb-extract info {replicat.name}`")
        for name, text in texts.items()
        if text and replicat.routes.route(name)
        for message, _, fix in [text.partition("; ")]
    }


async def unclaimed_tables(target: TargetServer, wanted: set[Name]) -> set[Name]:
    """Return those of the tables that this database has, and that none of its Replicats writes to."""
    tables = await catalog.read_tables(target.connection, target.dialect, wanted)
    present = {name for name, table in tables.items() if table.is_writable}
    copies = await read_all_copies(target) if present else {}
    return {n for n in present if all(copy.state == TableState.NOT_CAPTURED for _, copy in copies[n])}


async def read_all_copies(target: TargetServer) -> defaultdict[Name | None, list[tuple[str, TableCopy]]]:
    """Return the copies in each of a database's tables, with their Replicats."""
    found = defaultdict(list)
    if not await CheckpointStore(target.connection, "").missing_tables():
        for [name] in await target.connection.query(f"SELECT replicat FROM {REPLICATS}"):
            for copy in (await CheckpointStore(target.connection, name or "").read_copies()).values():
                found[copy.target].append((name or "", copy))
    return found
