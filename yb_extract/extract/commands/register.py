"""`register` and `unregister`, which make and remove what an Extract keeps on its server.

`register` makes the heartbeat, the publications and the slot, and only then the trail's record of them. Each
step checks what is there first, so an interrupted run can simply be run again. A slot that the trail does not
know of is made afresh, because on YugabyteDB it must be younger than its publications.

`unregister` drops the slot first, since it is what burdens the server. The trail stays.
"""

import dataclasses
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.extract import checks
from yb_extract.extract.archive.opening import archiving
from yb_extract.extract.checks import Finding, SourceSurvey
from yb_extract.extract.choices_backup import choices_to_come, choose_as_queued, write_backup
from yb_extract.extract.commands.prompter import Prompter
from yb_extract.extract.group import ExtractGroup
from yb_extract.extract.schema.publication import publish_by_hand
from yb_extract.extract.schema.relation_cache import RelationCache
from yb_extract.extract.schema.structure_poller import StructurePoller
from yb_extract.extract.slot.lifecycle import drop_own_slots, make_slot
from yb_extract.extract.slot.resume_checks import check_run, check_trail, verify_resumable
from yb_extract.extract.table_states import TableStates
from yb_extract.model.causes import GapCause
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.chunks.queries import read_size
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication import heartbeat_table, publications, slots
from yb_extract.postgres.replication.heartbeat_table import HeartbeatRow
from yb_extract.postgres.replication.stream import end_stale_walsenders
from yb_extract.postgres.source_server import SourceServer, reach
from yb_extract.trail.file import TrailFile
from yb_extract.trail.recovery import TrailEnd
from yb_extract.trail.state import LoadDue, Progress, Table, TrailState
from yb_extract.trail.writer import create_trail

_NEW_SLOT = "changes between the old slot and the new one were not captured"


@dataclass
class Registered:
    """What `register` made, or found to be there already."""

    slot: str
    is_new: bool
    tables: list[Table]
    findings: list[Finding]


def setup_statements(facts: SourceSurvey, *, for_dba: bool) -> list[str]:
    """Return the SQL that creates what the server lacks, except the heartbeat row and the slot."""
    found, role, statements = facts.heartbeat, sql.name(facts.role), []
    if not found.has_schema:
        statements.append(heartbeat_table.CREATE_SCHEMA)
    if not found.table_oid:
        statements.append(heartbeat_table.CREATE_TABLE)
    needs_default_identity = facts.eligibility.plugin == "pgoutput" and facts.dialect.freezes_replica_identity
    if needs_default_identity and found.replica_identity != "d":
        statements.append(f"ALTER TABLE {heartbeat_table.QUALIFIED} REPLICA IDENTITY DEFAULT")
    if for_dba:
        statements.append(f"GRANT USAGE ON SCHEMA {heartbeat_table.SCHEMA} TO {role}")
        statements.append(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {heartbeat_table.QUALIFIED} TO {role}")
    beats, own = publications.heartbeat_publication(facts.settings.group), facts.publication_names[0]
    made = {beats: f" FOR TABLE {heartbeat_table.QUALIFIED}"} | ({own: ""} if facts.owns_publication else {})
    for name, members in made.items():
        if name not in facts.publications:
            statements.append(publications.create_sql(name) + members)
            statements += [f"ALTER PUBLICATION {sql.name(name)} OWNER TO {role}"] if for_dba else []
    if facts.owns_publication:
        adding = facts.eligibility.to_publish(facts.catalog.values())
        if names := [table.name for table in adding if table.is_owned or for_dba]:
            statements.append(publications.add_tables_sql(own, names))
        if names := [table.name for table in facts.eligibility.to_unpublish(facts.catalog.values(), own)]:
            statements.append(publications.drop_tables_sql(own, names))
    return statements


async def register_sql(group: ExtractGroup) -> list[str]:
    async with reach(group.address) as server:
        return setup_statements(await checks.survey(server, group.settings, TrailState()), for_dba=True)


async def register(group: ExtractGroup, prompter: Prompter) -> Registered:
    """Set the Extract up on the server and in its trail, or verify that it is."""
    with group.locked(), archiving(group):
        end = group.find_trail_end()
        state = end.state if end else TrailState()
        async with reach(group.address) as server:
            if end and state.registration:
                await verify_resumable(server, end, state.registration)
            facts = await checks.survey(server, group.settings, state)
            findings = checks.findings(facts)
            checks.require_no_errors(findings)
            if state.registration:
                return Registered(facts.slot_name, False, list(state.tables.values()), findings)
            tables = await register_anew(group, server, facts, end, prompter)
            return Registered(facts.slot_name, True, tables, findings)


async def replace_slot(
    group: ExtractGroup, prompter: Prompter, load_due: LoadDue, *, because: YbxError, unasked: bool = False
) -> None:
    """Replace an unusable slot, which gives every table a gap. The caller holds the group's lock."""
    end = group.find_trail_end()
    if end is None:
        raise group.not_registered()
    async with reach(group.address) as server:
        if owner := await HeartbeatRow(group.name).read(server.control):
            check_run(owner, group.place, None, take_over=False)
        elif unasked:  # somebody has unregistered us
            raise because
        facts = await checks.survey(server, group.settings, replace(end.state, registration=None))
        checks.require_no_errors(checks.findings(facts))
        if not unasked:
            await _ask_to_give_up(server, facts, prompter, because, loads=bool(load_due))
        if (old := end.state.registration) and old.source.is_same(server.identity):
            # Under the old name, a slot that was made but not yet recorded would look like a moved one.
            facts = dataclasses.replace(facts, slot_name=slots.successor_name(old.slot.name))
        await end_stale_walsenders(server.control)
        await register_anew(group, server, facts, end, prompter, load_due)


async def register_again(group: ExtractGroup, end: TrailEnd, prompter: Prompter, load_due: LoadDue) -> None:
    """Give a slot to the trail that has replaced a lost one. The caller holds the group's lock."""
    async with reach(group.address) as server:
        facts = await checks.survey(server, group.settings, end.state)
        checks.require_no_errors(checks.findings(facts))
        await end_stale_walsenders(server.control)
        await register_anew(group, server, facts, end, prompter, load_due)


async def _ask_to_give_up(
    server: SourceServer, facts: SourceSurvey, prompter: Prompter, because: YbxError, *, loads: bool
) -> None:
    tables = facts.capturable
    sizes = await read_size(server.control, [table.relation_id for table in tables])
    prompter.progress(f"{because.code.label} {because.message}")
    then = "loaded again" if loads else "left stale"
    prompter.progress(f"The slot will be replaced. These tables get a gap, and are {then}:")
    for table in tables:
        size = sizes.get(table.relation_id)
        prompter.progress(f"  {table.display_name}  {(size.bytes if size else 0) / 2**20:,.1f} MB")
    prompter.confirm("Changes inside the gap survive only as their final state.")


async def register_anew(
    group: ExtractGroup,
    server: SourceServer,
    facts: SourceSurvey,
    end: TrailEnd | None,
    prompter: Prompter,
    load_due: LoadDue = "automatic",
) -> list[Table]:
    """Make what is missing, then a slot, and record both. `facts` are those of an unregistered Extract."""
    row, connection = HeartbeatRow(group.name), server.control
    owner = await row.read(connection)
    if owner:
        check_trail(owner, end.header.owner_id if end else "", group.name)
    _ask_about_other_readers(facts, prompter)
    end = end or _create_trail(group)
    if (beats := publications.heartbeat_publication(group.name)) in facts.publications:
        try:
            await heartbeat_table.require_published(connection, beats)
        except YbxError:  # somebody has changed it, so it is made afresh
            await connection.query(publications.drop_sql(beats))
            del facts.publications[beats]
    for statement in setup_statements(facts, for_dba=False):
        await connection.query(statement)
    if not owner:
        await connection.query(row.insert_sql(end.header.owner_id))
    await drop_own_slots(server, group.name, prompter.progress)

    prompter.progress(f"creating slot {facts.slot_name}; the server first waits for open transactions to end")
    structure, catalog = StructurePoller(facts.eligibility), facts.eligibility.open_catalog(for_new_slot=True)
    await structure.read(connection)
    entries = await catalog.read(connection)
    structure.judge(catalog.listing, entries, end.state.choices)
    made = await make_slot(server, facts.eligibility, facts.slot_name)
    with group.appending(end, made.start) as states:
        # A trail that has never had a slot has no position either, nor has one that was lost.
        is_first = end.progress == Progress() and not end.header.first_sequence
        structure.record(states.recorder, is_new_slot=True)
        states.recorder.set_registration(replace(made.registration, follows_gap=not is_first))
        wanted = [table for table in made.tables.values() if facts.eligibility.captures(table)]
        empty = (
            await _find_empty(connection, wanted) if is_first and not group.settings.initial_load else set()
        )
        _add_tables(states, facts, wanted, empty, None if is_first else load_due)
    choose_as_queued(group, facts.eligibility.tracker, catalog.listing)
    await write_backup(server, group.name, choices_to_come(states.recorder.state, facts.eligibility))
    return list(states.tables.values())


async def _find_empty(connection: Connection, tables: list[CatalogTable]) -> set[int]:
    """Find the tables that have no rows now that the slot exists. An unreadable one may have some."""
    empty = set()
    for table in tables:
        with suppress(ServerError):
            if not await connection.query(f"SELECT 1 FROM ONLY {sql.name(*table.name)} LIMIT 1"):
                empty.add(table.relation_id)
    return empty


def _ask_about_other_readers(facts: SourceSurvey, prompter: Prompter) -> None:
    others = [
        slot.slot_name
        for slot in facts.slots
        if slot.database == facts.database and not slot.slot_name.startswith(slots.PREFIX)
    ]
    everything = [name for name, publication in facts.publications.items() if publication.puballtables]
    if others and everything and not facts.heartbeat.table_oid:
        prompter.confirm(
            f"The table {heartbeat_table.QUALIFIED} will join the FOR ALL TABLES publication "
            f"{', '.join(everything)}. Whoever reads that through slot {', '.join(others)} "
            "will get its rows, and may need a copy of it."
        )


def _create_trail(group: ExtractGroup) -> TrailEnd:
    create_trail(group.trail, group.name)
    end = group.find_trail_end()
    assert end, "the trail was just created"
    return end


def _add_tables(
    states: TableStates,
    facts: SourceSurvey,
    capturable: list[CatalogTable],
    empty: set[int],
    after_gap: LoadDue | None,
) -> None:
    """Write the tables that a new slot begins with. `after_gap` is None for a trail's first slot."""
    loads_all = facts.settings.initial_load and after_gap is None
    why_unpublished = partial(publish_by_hand, publication=facts.publication_names[0])
    relations = RelationCache(states, facts.eligibility, why_unpublished)
    # Relation ids mean nothing across slots, since the server may be another one. Match by name.
    earlier = {table.layout.name: table for table in states.tables.values()}
    returning = {entry.display_name for entry in capturable}
    obstacles = {entry.display_name: facts.eligibility.obstacle(entry) for entry in facts.selected}
    for name, table in earlier.items():
        if name in returning:
            states.forget(table)
        elif obstacle := obstacles.get(name):
            states.retire(table, GapCause.INELIGIBLE, obstacle.reason)
        else:
            states.retire(table, GapCause.GONE, "it was dropped, or is no longer captured")
    for entry in capturable:
        before = earlier.get(entry.display_name)
        table = relations.readings.introduce(
            entry, before.layout.number if before else 0, is_empty=entry.relation_id in empty
        )
        if not entry.is_published:
            states.await_publication(table, why_unpublished(entry), "requested" if loads_all else "automatic")
        elif after_gap is not None:
            states.mark_stale(table, _NEW_SLOT, load_due=after_gap)
        elif loads_all:
            states.begin_initial_load(table)


async def _teardown_statements(server: SourceServer, group: ExtractGroup) -> list[str]:
    connection, row = server.control, HeartbeatRow(group.name)
    existing = await publications.read_publications(connection, server.dialect)
    ours = publications.own_publication(group.name), publications.heartbeat_publication(group.name)
    statements = [publications.drop_sql(name) for name in ours if name in existing]
    found = await heartbeat_table.read_objects(connection)
    if found.table_oid:
        statements.append(row.delete_sql())
        # On YugabyteDB the drop would ruin every slot that reads a FOR ALL TABLES publication.
        if server.dialect.survives_dropped_table and found.is_owned:
            statements.append(heartbeat_table.DROP_IF_UNUSED)
    return statements


async def unregister_sql(group: ExtractGroup) -> list[str]:
    async with reach(group.address) as server:
        names = await slots.read_own_slots(server.control, group.name, server.identity)
        return [*map(slots.drop_slot_sql, names), *await _teardown_statements(server, group)]


async def unregister(group: ExtractGroup, prompter: Prompter, *, take_over: bool) -> str | None:
    """Remove the Extract from the server, and return the name of the slot that was dropped."""
    with group.locked(), ExitStack() as stack:
        end, trail_id = _read_trail(group, prompter)
        try:
            stack.enter_context(archiving(group))
        except YbxError as error:  # no fault of the archive may keep the slot from being dropped
            if error.code == Code.OTHER_OWNER and not take_over:
                error.fix = "run this on the machine that wrote the archive, or add --take-over"
                raise
            prompter.progress(f"{error.message}; the archive is left as it is")
        registration = end.state.registration if end else None
        async with reach(group.address) as server:
            name = ", ".join(await slots.read_own_slots(server.control, group.name, server.identity))
            owner = await HeartbeatRow(group.name).read(server.control)
            if owner and not take_over:
                check_trail(owner, trail_id, group.name)
                check_run(owner, group.place, None, take_over=False)
            consequence = f"This drops slot {name}. " if name else ""
            consequence += "Changes that are not in the trail yet will never reach it."
            if registration and not registration.source.is_same(server.identity):
                consequence += (
                    f" Slot {registration.slot.name} on {registration.source} is out of reach and stays."
                )
            if registration or owner or name:
                prompter.confirm(consequence)
            await end_stale_walsenders(server.control)
            await drop_own_slots(server, group.name, prompter.progress)
            for statement in await _teardown_statements(server, group):
                await server.control.query(statement)
        if end and registration:
            with group.appending(end, end.progress) as states:
                states.recorder.set_registration(None)
        return name or None


def _read_trail(group: ExtractGroup, prompter: Prompter) -> tuple[TrailEnd | None, str]:
    """Return the trail's end and id, as far as they can be read.

    A damaged trail must not keep `unregister` from dropping the slot.
    """
    try:
        end = group.find_trail_end()
        return end, end.header.owner_id if end else ""
    except YbxError as error:
        if error.code not in (Code.TRAIL_DAMAGED, Code.TRAIL_FILE_MISSING):
            raise
        prompter.progress(f"{error.message}; the trail is left as it is")
    for sequence in group.trail.sequences():
        with suppress(YbxError), TrailFile(group.trail, sequence) as file:
            return None, file.header.owner_id
    return None, ""
