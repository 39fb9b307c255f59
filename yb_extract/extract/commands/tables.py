"""`table add`, `table remove` and `reload`, from the operator's side."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.config.home import Home
from yb_extract.config.loader import require_extract
from yb_extract.daemon.monitoring.offline_status import status_of
from yb_extract.daemon.state_folder import ChangeTables, Reload, StateFolder
from yb_extract.errors import Code, YbxError
from yb_extract.extract.checks.survey import read_flags
from yb_extract.extract.choices_backup import choices_to_come, choose_as_queued, write_backup
from yb_extract.extract.commands.prompter import Prompter
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.publication import join_by_handover, publish_by_hand
from yb_extract.extract.slot import refresh_windows
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name, TablePattern
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.dialects import YugabyteDialect
from yb_extract.postgres.replication import publications, slots
from yb_extract.postgres.source_server import SourceServer, reach
from yb_extract.trail.state import Choices, Registration, TableState, past_refresh_micros

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 30
_STANDSTILL_BEATS = 10


@dataclass(frozen=True)
class Chosen:
    """The tables that an operator named, as the catalog has them."""

    request: ChangeTables
    tables: list[CatalogTable]
    """The named tables, with each partitioned one replaced by its partitions."""
    eligibility: Eligibility
    """The selection of tables as it will be once the request is served."""
    publications: tuple[str, ...]
    untracked: frozenset[int]
    choices: Choices

    def statements(self) -> list[str]:
        """Return the SQL that changes the publications, for a DBA to run."""
        for table in self.eligibility.to_publish(self.tables):
            if table.relation_id in self.untracked:
                raise YbxError(
                    Code.PUBLICATION_UNSUITABLE,
                    f"publishing {table.display_name} now would break the stream",
                    join_by_handover(table, self.eligibility.group),
                )
        adding = [table.name for table in self.eligibility.to_publish(self.tables)]
        statements = [publications.add_tables_sql(self.publications[0], adding)] if adding else []
        for name in self.publications:
            if dropping := [table.name for table in self.eligibility.to_unpublish(self.tables, name)]:
                statements.append(publications.drop_tables_sql(name, dropping))
        return statements


async def look_up(group: ExtractGroup, texts: list[str], *, add: bool) -> Chosen:
    return await _look_up(
        group, lambda known: {name for text in texts for name in _matching(text, known)}, add=add
    )


async def _look_up(group: ExtractGroup, pick: Callable[[set[Name]], set[Name]], *, add: bool) -> Chosen:
    end, registration = group.registered_trail()
    async with reach(group.address) as server:
        eligibility = Eligibility(group.settings, server.dialect, end.state)
        catalog = eligibility.open_catalog()
        await catalog.read(server.control)
        choose_as_queued(group, eligibility.tracker, catalog.listing)
        lineages = catalog.listing.lineages
        known = set(catalog.listing.ids)
        known |= set() if add else {table.name for table in end.state.tables.values()}
        picked = pick(known)
        ids = catalog.listing.ids_under(picked)
        tables = await catalog.read(server.control, also=ids)
        untracked = refresh_windows.untracked_tables(
            registration, await read_flags(server, group.settings), server
        )
    # A partition must stay out when it is detached, and comes back with its parent.
    partitions = {lineages[id][0] for id in ids}
    removed = set(eligibility.tracker.stored(end.state.choices).removed)
    names = picked | (partitions & removed if add else partitions)
    relation_ids = tuple(id for id, table in catalog.listing.tables.items() if table.name in names)
    eligibility.tracker.choose(relation_ids, add=add)
    found = [tables[id] for id in ids if id in tables]
    request = ChangeTables(
        tuple(sorted(names)), add, database=catalog.listing.database, relation_ids=relation_ids
    )
    choices = choices_to_come(end.state, eligibility)
    return Chosen(request, found, eligibility, registration.publications, untracked, choices)


def _matching(text: str, known: set[Name]) -> list[Name]:
    pattern = TablePattern.from_argument(text)
    if matches := [name for name in known if pattern.matches(name)]:
        return matches
    raise YbxError(Code.USAGE, f"no table matches {pattern}")


def add(group: ExtractGroup, chosen: Chosen, prompter: Prompter, *, now: bool) -> bool:
    """Queue `table add`. Returns whether a running Extract has served it; otherwise its next start will."""
    for table in chosen.tables:
        found = chosen.eligibility.obstacle(table)
        if found and not (now and found.needs_only_a_new_slot):
            message = f"{table.display_name} cannot be captured: {found.reason}"
            raise YbxError(Code.TABLE_NOT_CAPTURABLE, message, found.fix)
    asyncio.run(_back_up(group, chosen))
    is_served = group.wait_until_served(group.folder.requests.submit(replace(chosen.request, now=now)))
    names = set(chosen.request.tables)
    afterwards = asyncio.run(_look_up(group, lambda _: names, add=True)) if is_served else chosen
    for table in afterwards.eligibility.to_publish(afterwards.tables):
        if table.relation_id in afterwards.untracked:
            if not now:
                prompter.progress(f"{table.display_name} will wait: {join_by_handover(table, group.name)}")
        elif is_served or not table.is_owned:
            prompter.progress(
                f"{table.display_name} will wait: {publish_by_hand(table, chosen.publications[0])}"
            )
    return is_served


async def _back_up(group: ExtractGroup, chosen: Chosen) -> None:
    """Note a choice at the source at once, since its request may wait on this machine's disk."""
    async with reach(group.address) as server:
        await write_backup(server, group.name, chosen.choices)


def remove(group: ExtractGroup, chosen: Chosen, prompter: Prompter) -> bool:
    """Queue `table remove`, wait until DROP TABLE is safe, and say whether a running Extract served it."""
    listed = ", ".join(display_name(*name) for name in chosen.request.tables)
    prompter.confirm(f"{listed} will be unpublished and no longer captured, until `table add`.")
    asyncio.run(_back_up(group, chosen))
    is_served = group.wait_until_served(group.folder.requests.submit(chosen.request))
    if group.registered_trail()[1].refresh_seconds is not None:
        asyncio.run(_wait_until_safe_to_drop(group, chosen.tables, prompter))
    return is_served


async def _wait_until_safe_to_drop(
    group: ExtractGroup, tables: list[CatalogTable], prompter: Prompter
) -> None:
    """Wait until the tables can be dropped without ruining a YugabyteDB slot that refreshes periodically.

    A stream that starts lists its tables as of the last refresh before the confirmed position. So every slot
    that may have had the table must first confirm a commit after the next refresh.
    """
    if not group.is_running:
        raise _not_safe(f"{group.name} is not running", "start it, and run this command again")
    registration = group.registered_trail()[1]
    _require_refreshing(registration, tables)
    async with reach(group.address) as server:
        await _require_unpublished(server, tables)
        safe_micros = past_refresh_micros(await server.now_micros(), registration)
        while (left_seconds := -server.seconds_since(safe_micros)) > 0:
            prompter.progress(f"waiting for the next publication refresh, {left_seconds:.0f} s from now")
            await asyncio.sleep(min(left_seconds, _REPORT_SECONDS))
        timeout_seconds = max(group.settings.heartbeat_seconds, 1) * _STANDSTILL_BEATS
        await _wait_for_slots(server, safe_micros, timeout_seconds, prompter)


async def _wait_for_slots(
    server: SourceServer, safe_micros: int, timeout_seconds: float, prompter: Prompter
) -> None:
    dialect, database = server.dialect, server.identity.database
    assert isinstance(dialect, YugabyteDialect), "only YugabyteDB refreshes"
    earlier: dict[str, int] = {}
    moved_at = time.monotonic()
    while True:
        here = [slot for slot in await slots.read_slots(server.control) if slot.database == database]
        lagging = {s.slot_name: at for s in here if (at := dialect.confirmed_micros(s)) <= safe_micros}
        ours = {name: at for name, at in lagging.items() if name.startswith(slots.PREFIX)}
        if not ours:
            break
        if ours != earlier:
            earlier, moved_at = ours, time.monotonic()
        elif time.monotonic() - moved_at > timeout_seconds:
            reason = f"slot {', '.join(ours)} has not passed the refresh, and may still list the table"
            raise _not_safe(reason, "start that Extract, and run this command again")
        await asyncio.sleep(_POLL_SECONDS)
    for name in lagging:
        prompter.progress(f"warning: slot {name} is not ours and is behind; if it had the table, wait for it")


def _require_refreshing(registration: Registration, tables: list[CatalogTable]) -> None:
    never_polled = set(registration.existing_tables) - set(registration.published_tables)
    if not registration.admits_new_tables and any(table.relation_id not in never_polled for table in tables):
        reason = "cdcsdk_enable_dynamic_table_support is off, so the slot keeps the table"
        raise _not_safe(reason, "`yb-extract recover NAME` moves to a slot without it; then run this again")


async def _require_unpublished(server: SourceServer, tables: list[CatalogTable]) -> None:
    names = sql.literals(sql.name(*table.name) for table in tables)
    holders = await server.control.query(
        f"""SELECT DISTINCT t.pubname, p.puballtables
            FROM pg_publication_tables t JOIN pg_publication p USING (pubname)
            WHERE format('%I.%I', schemaname, tablename)::regclass = ANY({names}::regclass[])"""
    )
    for name, is_for_all in holders:
        if is_for_all == "t":
            raise _not_safe(
                f"publication {name} is FOR ALL TABLES, which no table can leave",
                "keep the table, empty if you like; or drop it and run `yb-extract recover` for each Extract "
                "on that publication, which loads all its tables again",
            )
    if holders:
        listed = ", ".join(name or "" for name, _ in holders)
        fix = "take it out, with `table remove` for another Extract or ALTER PUBLICATION, and run this again"
        raise _not_safe(f"it is still in publication {listed}", fix)


def _not_safe(reason: str, fix: str) -> YbxError:
    return YbxError(Code.NOT_SAFE_TO_DROP, f"DROP TABLE is not safe yet: {reason}", fix)


def request_reload(home: Home, group: str, texts: list[str], *, afresh: bool = False) -> list[str]:
    """Queue a load of the matching tables, and return their names."""
    require_extract(home, group)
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
