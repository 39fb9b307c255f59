"""`register`: heartbeat, publications, slot, and only then the trail's record of them.

Each step looks at what is there first, so an interrupted run can simply be run again. A slot that the
trail does not know of is made afresh, because on YugabyteDB it must be younger than its publications.
"""

from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.extract import checks, continuity, refresh
from yb_extract.extract.attachment import verify_attachment
from yb_extract.extract.checks import Finding, Survey
from yb_extract.extract.checks.survey import open_catalog
from yb_extract.extract.dialogue import Dialogue
from yb_extract.extract.eligibility import obstacle
from yb_extract.extract.group import Group
from yb_extract.extract.ledger import Ledger
from yb_extract.extract.publisher import publish_by_hand, tables_to_add, tables_to_drop
from yb_extract.extract.relations import RelationCache
from yb_extract.extract.unregister import drop_slot
from yb_extract.source import heartbeat, publications, slots, sql
from yb_extract.source.catalog import CatalogTable
from yb_extract.source.heartbeat import HeartbeatRow
from yb_extract.source.server import Server, reach
from yb_extract.trail.buffer import TrailBuffer
from yb_extract.trail.format import FileHeader
from yb_extract.trail.recovery import TrailEnd
from yb_extract.trail.state import Progress, Registration, Table, TrailState
from yb_extract.trail.writer import create_trail, new_trail_id

_NEW_SLOT = "changes between the old slot and the new one were not captured"
# Making a slot waits for every open transaction on the server.
_SLOT_PATIENCE_SECONDS = 24 * 3600


@dataclass
class Registered:
    slot: str
    is_new: bool
    tables: list[Table]
    findings: list[Finding] = field(default_factory=list)


def setup_statements(facts: Survey, *, for_dba: bool) -> list[str]:
    """What is missing on the server, short of the heartbeat row and the slot."""
    found, role, statements = facts.heartbeat, sql.name(facts.role), []
    if not found.has_schema:
        statements.append(heartbeat.CREATE_SCHEMA)
    if not found.table_oid:
        statements.append(heartbeat.CREATE_TABLE)
    if (
        facts.plugin == "pgoutput"
        and facts.dialect.freezes_replica_identity
        and found.replica_identity != "d"
    ):
        statements.append(f"ALTER TABLE {heartbeat.QUALIFIED} REPLICA IDENTITY DEFAULT")
    if for_dba:
        statements.append(f"GRANT USAGE ON SCHEMA {heartbeat.SCHEMA} TO {role}")
        statements.append(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {heartbeat.QUALIFIED} TO {role}")
    beats, own = publications.heartbeat_publication(facts.settings.group), facts.publication_names[0]
    made = {beats: f" FOR TABLE {heartbeat.QUALIFIED}"} | ({own: ""} if facts.owns_publication else {})
    for name, members in made.items():
        if name not in facts.publications:
            statements.append(publications.create_sql(name) + members)
            statements += [f"ALTER PUBLICATION {sql.name(name)} OWNER TO {role}"] if for_dba else []
    if facts.owns_publication:
        selection = facts.settings.selection
        adding = tables_to_add(facts.catalog.values(), selection, facts.dialect, facts.plugin)
        if names := [table.name for table in adding if table.is_owned or for_dba]:
            statements.append(publications.add_tables_sql(own, names))
        if names := [table.name for table in tables_to_drop(facts.catalog.values(), selection)]:
            statements.append(publications.drop_tables_sql(own, names))
    return statements


async def register_sql(group: Group) -> list[str]:
    async with reach(group.address) as server:
        return setup_statements(await checks.survey(server, group.settings, TrailState()), for_dba=True)


async def register(group: Group, dialogue: Dialogue) -> Registered:
    with group.locked():
        end = group.find_trail_end()
        state = end.state if end else TrailState()
        async with reach(group.address) as server:
            if end and state.registration:
                await verify_attachment(server, end, state.registration)
            facts = await checks.survey(server, group.settings, state)
            findings = checks.findings(facts)
            checks.require_no_errors(findings)
            if state.registration:
                return Registered(facts.slot_name, False, list(state.tables.values()), findings)
            tables = await _register_anew(group, server, facts, end, dialogue)
            return Registered(facts.slot_name, True, tables, findings)


async def _register_anew(
    group: Group, server: Server, facts: Survey, end: TrailEnd | None, dialogue: Dialogue
) -> list[Table]:
    row, connection = HeartbeatRow(group.name), server.control
    owner = await row.read(connection)
    if owner:
        continuity.check_trail(owner, end.header.trail_id if end else "", group.name)
    _ask_about_other_readers(facts, dialogue)
    end = end or _create_trail(group)
    for statement in setup_statements(facts, for_dba=False):
        await connection.query(statement)
    if not owner:
        await connection.query(row.insert_sql(end.header.trail_id))
    await drop_slot(server, facts.slot_name, dialogue)

    # Read before the slot is made, so that the stream can only be ahead of these layouts.
    catalog = open_catalog(group.settings, server.dialect)
    tables = await catalog.read(connection)
    created_micros = await server.now_micros()
    slot = await _create_slot(server, facts, dialogue)
    is_periodic = not refresh.applies_changes_at_commit(server.dialect, facts.flags)
    published = {id for id, table in tables.items() if table.is_published}
    existing = set(catalog.listing.lineages) if server.dialect.stops_tracking_tables else set()
    registration = Registration(
        source=server.identity,
        slot=slot.identity,
        publications=facts.publication_names,
        owns_publication=facts.owns_publication,
        created_micros=created_micros,
        refresh_seconds=0 if is_periodic else None,
        untracked_at_risk=tuple(sorted(existing - published)),
    )
    buffer = TrailBuffer(Progress(server.dialect.confirmed_lsn(slot), 0, created_micros))
    ledger = Ledger(end.state.copy(), buffer)
    ledger.set_registration(refresh.with_flags(registration, facts.flags, group.settings.refresh_seconds))
    _enter_tables(ledger, facts, tables, is_first=end.header.slot is None)
    group.append(end, buffer)
    return list(ledger.tables.values())


def _ask_about_other_readers(facts: Survey, dialogue: Dialogue) -> None:
    others = [
        slot.slot_name
        for slot in facts.slots
        if slot.database == facts.database and not slot.slot_name.startswith(slots.PREFIX)
    ]
    everything = [name for name, publication in facts.publications.items() if publication.puballtables]
    if others and everything and not facts.heartbeat.table_oid:
        dialogue.confirm(
            f"The table {heartbeat.QUALIFIED} will join the FOR ALL TABLES publication "
            f"{', '.join(everything)}. Whoever reads that through slot {', '.join(others)} "
            "will get its rows, and may need a copy of it."
        )


def _create_trail(group: Group) -> TrailEnd:
    create_trail(group.trail, FileHeader(new_trail_id(), group.name, 0, 0, None, None))
    end = group.find_trail_end()
    assert end, "the trail was just created"
    return end


async def _create_slot(server: Server, facts: Survey, dialogue: Dialogue) -> slots.Slot:
    dialogue.progress(f"creating slot {facts.slot_name}; the server first waits for open transactions to end")
    with await server.connect("register", replication=True) as connection:
        connection.timeout_seconds = _SLOT_PATIENCE_SECONDS
        await connection.query(
            server.dialect.create_slot(facts.slot_name, facts.plugin, facts.settings.lsn_type)
        )
    slot = await slots.read_slot(server.control, facts.slot_name)
    if slot is None:
        raise YbxError(Code.SLOT_MISSING, f"slot {facts.slot_name} was dropped as soon as it was made")
    return slot


def _enter_tables(ledger: Ledger, facts: Survey, catalog: dict[int, CatalogTable], *, is_first: bool) -> None:
    settings, selection = facts.settings, facts.settings.selection
    why_unpublished = partial(publish_by_hand, publication=facts.publication_names[0])
    relations = RelationCache(ledger, facts.dialect, selection, why_unpublished)
    capturable = [
        entry
        for entry in catalog.values()
        if selection.wants(entry.lineage) and not obstacle(entry, facts.dialect, facts.plugin)
    ]
    # Relation ids mean nothing across slots, since the server may be another one: names carry over.
    earlier = {table.layout.name: table for table in ledger.tables.values()}
    returning = {entry.display_name for entry in capturable}
    for name, table in earlier.items():
        if name in returning:
            ledger.record("forget", table)
        else:
            ledger.retire(table, "it was dropped, or is no longer captured")
    for entry in capturable:
        before = earlier.get(entry.display_name)
        table = relations.introduce(entry, before.layout.number if before else 0)
        table = replace(table, load_due="requested") if settings.initial_load else table
        if not entry.is_published:
            relations.admit(table, entry, "")
        elif not is_first:
            ledger.gap(table, _NEW_SLOT)
        elif settings.initial_load:
            ledger.begin_load(replace(table, reason="initial load"))
