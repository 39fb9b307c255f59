"""`table add` and `table remove`, from the operator's side."""

import asyncio
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.extract import refresh
from yb_extract.extract.checks.survey import open_catalog
from yb_extract.extract.dialogue import Dialogue
from yb_extract.extract.group import Group
from yb_extract.extract.publisher import publish_by_hand, tables_to_add, tables_to_drop
from yb_extract.extract.scope import Scope
from yb_extract.params.names import TablePattern
from yb_extract.service.requests import Choose
from yb_extract.source import publications, sql
from yb_extract.source.catalog import CatalogTable
from yb_extract.source.dialect import YugabyteDialect
from yb_extract.source.server import Server, reach
from yb_extract.source.slots import read_slot
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name

_POLL_SECONDS = 0.25
_PROGRESS_MICROS = 30_000_000


@dataclass(frozen=True)
class Chosen:
    names: tuple[Name, ...]
    tables: list[CatalogTable]
    """Their partitions, for those that are partitioned."""
    scope: Scope
    """As it will be afterwards."""
    publications: tuple[str, ...]

    def statements(self) -> list[str]:
        adding = [table.name for table in tables_to_add(self.tables, self.scope)]
        statements = [publications.add_tables_sql(self.publications[0], adding)] if adding else []
        for name in self.publications:
            if dropping := [table.name for table in tables_to_drop(self.tables, self.scope, name)]:
                statements.append(publications.drop_tables_sql(name, dropping))
        return statements


async def look_up(group: Group, texts: list[str], *, add: bool) -> Chosen:
    end, registration = group.registered_trail()
    async with reach(group.address) as server:
        catalog = open_catalog(group.settings, Scope.of(group.settings, server.dialect, end.state))
        await catalog.read(server.control)
        lineages = catalog.listing.lineages
        known = {lineage[0] for lineage in lineages.values()} | catalog.listing.partitioned
        known |= set() if add else {table.name for table in end.state.tables.values()}
        names = tuple(sorted({name for text in texts for name in _matching(text, known)}))
        ids = [id for id, lineage in lineages.items() if not set(lineage).isdisjoint(names)]
        tables = await catalog.read(server.control, also=ids)
    state = replace(end.state, choices=end.state.choices.after(names, add=add))
    scope = Scope.of(group.settings, server.dialect, state)
    return Chosen(names, [tables[id] for id in ids if id in tables], scope, registration.publications)


def _matching(text: str, known: set[Name]) -> list[Name]:
    pattern = TablePattern.from_argument(text)
    if matches := [name for name in known if pattern.matches(name)]:
        return matches
    raise YbxError(Code.USAGE, f"no table matches {pattern}")


def add(group: Group, chosen: Chosen, dialogue: Dialogue, *, now: bool) -> bool:
    """Returns whether a running Extract has taken the tables on; otherwise its next start will."""
    for table in chosen.tables:
        found = chosen.scope.obstacle(table)
        if found and not (now and found.needs_only_a_new_slot):
            message = f"{table.display_name} cannot be captured: {found.reason}"
            raise YbxError(Code.TABLE_NOT_CAPTURABLE, message, found.fix)
        if not (table.is_published or table.is_owned):
            dialogue.progress(
                f"{table.display_name} will wait: {publish_by_hand(table, chosen.publications[0])}"
            )
    return group.wait_until_served(group.folder.requests.submit(Choose(chosen.names, add=True, now=now)))


def remove(group: Group, chosen: Chosen, dialogue: Dialogue) -> bool:
    """Returns only once DROP TABLE is safe, and says whether a running Extract has let the tables go."""
    listed = ", ".join(display_name(*name) for name in chosen.names)
    dialogue.confirm(f"{listed} will be unpublished and no longer captured, until `table add`.")
    is_served = group.wait_until_served(group.folder.requests.submit(Choose(chosen.names, add=False)))
    if group.registered_trail()[1].refresh_seconds is not None:
        asyncio.run(_wait_until_safe_to_drop(group, chosen, dialogue))
    return is_served


async def _wait_until_safe_to_drop(group: Group, chosen: Chosen, dialogue: Dialogue) -> None:
    """A restart lists the tables as of the last refresh before the confirmed position."""
    async with reach(group.address) as server:
        assert isinstance(server.dialect, YugabyteDialect), "only YugabyteDB refreshes"
        _require_running(group)
        await _require_unpublished(server, chosen)
        unpublished_micros, reported_micros = await server.now_micros(), 0
        while True:
            registration = group.registered_trail()[1]
            safe_micros = refresh.past_refresh_micros(unpublished_micros, registration)
            slot = await read_slot(server.control, registration.slot.name)
            if not registration.admits_new_tables and registration.created_micros < unpublished_micros:
                fix = "`yb-extract recover NAME` moves to a slot without it"
                raise _not_safe(
                    "cdcsdk_enable_dynamic_table_support is off, so the slot keeps the table", fix
                )
            if slot and server.dialect.confirmed_micros(slot) > safe_micros:
                return
            _require_running(group)
            now_micros = await server.now_micros()
            if now_micros - reported_micros > _PROGRESS_MICROS:
                left, reported_micros = max(0, safe_micros - now_micros) / 1e6, now_micros
                dialogue.progress(f"waiting for the stream to pass the next refresh, {left:.0f} s from now")
            await asyncio.sleep(max(_POLL_SECONDS, min((safe_micros - now_micros) / 1e6, 5)))


def _require_running(group: Group) -> None:
    if not group.is_running:
        raise _not_safe(f"{group.name} is not running", "start it, and run this command again")


async def _require_unpublished(server: Server, chosen: Chosen) -> None:
    names = sql.literals(sql.name(*table.name) for table in chosen.tables)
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
