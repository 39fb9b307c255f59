"""What `check`, `schema diff`, `compare --repair` and `unregister` do on a database."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from yb_extract.errors import Code, YbxError
from yb_extract.errors.findings import Finding, error, warning
from yb_extract.model.derived import Derivation
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, Structure
from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.postgres.structure.clauses import alter_column
from yb_extract.postgres.structure.statements import drop
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.replicat.target import Sealed
from yb_extract.targets.postgres import catalog, former_copies
from yb_extract.targets.postgres.apply.destination import key_names
from yb_extract.targets.postgres.checkpoint import SEALED, CheckpointStore
from yb_extract.targets.postgres.columns import recreation
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.cutover_state import CutoverStore, proof_reader
from yb_extract.targets.postgres.diff.readiness import find_obstacles, read_rights
from yb_extract.targets.postgres.diff.trail_diff import TrailDiff, compare_with_trail
from yb_extract.targets.postgres.load import merge, staging
from yb_extract.targets.postgres.load.indexes import DeferredIndexes
from yb_extract.targets.postgres.loop_guard import LoopGuard
from yb_extract.targets.postgres.mapped_tables import MappedTable, read_mapped_tables
from yb_extract.targets.postgres.refused.exception_store import ExceptionStore, WaitingRow
from yb_extract.targets.postgres.schema import column_binding
from yb_extract.targets.postgres.schema.differences import obstacle, shared_target, table_caveats
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target import DatabaseTarget
from yb_extract.targets.postgres.write_watch import WriteWatch
from yb_extract.targets.registry import TargetKind
from yb_extract.trail.reader_checkpoints import remove_reader_checkpoint
from yb_extract.trail.state import Table, TableState


async def diff(replicat: ReplicatGroup) -> TrailDiff:
    """Compare the target with the trail's end."""
    replicat.require_database()
    state = replicat.trail_state()
    with await TargetServer.reach(replicat, "diff") as server:
        pairs = await read_mapped_tables(replicat, server, list(state.tables.values()))
        pairs = [pair for pair in pairs if not pair.copy.derivation.problem]
        return await compare_with_trail(replicat, server, state.structure, pairs, reprints=True)


async def check(replicat: ReplicatGroup, tables: list[Table]) -> tuple[str, list[Finding]]:
    """Return the server's description, and what would stop or weaken the delivery of these tables."""
    with await TargetServer.reach(replicat, "check") as server:
        await LoopGuard.of(replicat, server)
        findings = [finding async for finding in _judge_server(replicat, server)]
        if findings and findings[0].stops:
            return str(server), findings
        if await CheckpointStore(server.connection, replicat.name).read_claim() == SEALED:
            return str(server), [Finding("note", Sealed(replicat.name))]
        pairs = [
            p for p in await read_mapped_tables(replicat, server, tables) if not p.copy.derivation.problem
        ]
        loaded = replicat.loads_in_trail() if not all(pair.copy.is_loaded for pair in pairs) else set()
        recorded = replicat.trail_state().structure if pairs else Structure()
        by_target: defaultdict[Name, list[TableCopy]] = defaultdict(list)
        has_rivals = False
        for pair in pairs:
            sharers, derivation = by_target[pair.route.target], pair.copy.derivation
            try:
                if rival := next((c for c in sharers if not c.derivation.is_apart_from(derivation)), None):
                    has_rivals = True
                    raise shared_target(rival, pair.copy, pair.route.target)
                sharers.append(pair.copy)
                name = pair.source.name
                await _require_deliverable(
                    replicat, server, pair, has_load=name in loaded, is_recorded=name in recorded.tables
                )
            except YbxError as problem:
                findings.append(Finding("error", problem, stops=True))
            findings += _caveats(pair, has_load=pair.source.name in loaded)
        if pairs and not has_rivals:
            found = await compare_with_trail(replicat, server, recorded, pairs, reprints=False)
            findings += _refusing_columns(found)
            findings += find_obstacles(
                found, server, await read_rights(server), has_ddl=bool(replicat.settings.ddl)
            )
        return str(server), findings


def _refusing_columns(found: TrailDiff) -> Iterator[Finding]:
    for one, kind in found.of_rows.items():
        if kind in ("not_null", "generated"):
            subject, dialect = one.subject, found.target.comparison.dialect
            fix = "; ".join(drop(found.target.comparison.found, subject, dialect))
            if subject.kind is Kind.COLUMN:
                fix = f"{alter_column(subject)} DROP NOT NULL"
            yield warning(Code.TARGET_CAVEAT, f"{one.message}, and may refuse the source's rows", fix)


async def _judge_server(replicat: ReplicatGroup, server: TargetServer) -> AsyncIterator[Finding]:
    role, connection = sql.name(server.role), server.connection
    if await catalog.has_schema(connection, SCHEMA):
        may = f"has_schema_privilege('{SCHEMA}', 'CREATE') AND has_schema_privilege('{SCHEMA}', 'USAGE')"
        grant = f"GRANT USAGE, CREATE ON SCHEMA {SCHEMA} TO {role}; "
        grant += f"GRANT ALL ON ALL TABLES IN SCHEMA {SCHEMA} TO {role}"
    else:
        may = "has_database_privilege(current_database(), 'CREATE')"
        grant = f"GRANT CREATE ON DATABASE {sql.name(server.database)} TO {role}"
    if await connection.value(f"SELECT {may}") != "t":
        message = f"{server.role} may not keep {replicat.name}'s position in the schema {SCHEMA}"
        yield error(Code.PRIVILEGE_MISSING, message, grant)
    if not server.silences_triggers:
        message = f"{server.role} may not set session_replication_role, so no table may have triggers"
        message += " or foreign keys"
        yield Finding("note", YbxError(Code.TARGET_CAVEAT, message, server.grant_to_silence_triggers))


async def _require_deliverable(
    replicat: ReplicatGroup, server: TargetServer, pair: MappedTable, *, has_load: bool, is_recorded: bool
) -> None:
    copy, table, target, connection = pair.copy, pair.table, pair.route.target, server.connection
    key_names(copy.layout, pair.route)
    if table is None:
        if not is_recorded:  # otherwise the Replicat creates the types
            await catalog.require_types(connection, target, map(column_binding.type_of, copy.layout.columns))
    elif problem := obstacle(server, copy, table):
        raise problem
    elif has_load and not pair.route.is_history and "REPLACEROWS" not in replicat.settings.allowed:
        may_be_foreign = copy.has_foreign_rows or not copy.table_oid
        if may_be_foreign and await catalog.has_rows(connection, copy.part_of(table)):
            message = f"a load of {copy.layout.name} would replace rows that {table.display_name} held before"
            raise YbxError(Code.NOT_ALLOWED, message, "empty the table, or add ALLOW REPLACEROWS")


def _caveats(pair: MappedTable, *, has_load: bool) -> list[Finding]:
    copy, table, name = pair.copy, pair.table, pair.copy.layout.name
    fix = f"the Replicat asks for a load; if the Extract declines, reload {name} there"
    found = []
    if copy.state == TableState.STALE and pair.source.state == TableState.LIVE:
        found.append((f"{name} is stale on the target: {copy.reason}", "" if copy.is_load_staged else fix))
    elif copy.has_foreign_rows and not (copy.is_loaded or has_load):
        found.append(
            (f"{name} was never loaded, so it rests on the target's own rows", "`yb-extract compare NAME`")
        )
    if table:
        found += ((c.message, c.fix) for c in table_caveats(copy, table, pair.route, only_lossy=False))
        if not table.is_owned:
            message = f"{table.display_name} belongs to another role, so it cannot follow a schema change"
            found.append((message, "make the Replicat's role its owner, or run each change there first"))
    return [warning(Code.TARGET_CAVEAT, message, fix) for message, fix in found]


async def allow_replacing_rows(replicat: ReplicatGroup, sources: list[Name]) -> None:
    """Permit each table's waiting or next load to replace rows that the Replicat did not write."""
    with await TargetServer.reach(replicat, "repair") as server:
        await LoopGuard.of(replicat, server)
        store = CheckpointStore(server.connection, replicat.name)
        await store.create()
        if sources:
            await server.connection.query(store.write_permits(sources, may_replace=True))


async def forget(replicat: ReplicatGroup) -> None:
    """Remove the Replicat's state and work tables, and put back the objects that it had set aside.

    A seal stays. Without it, the next start would deliver the old source's rows over the application's.
    """
    with await TargetServer.reach(replicat, "unregister") as server:
        store = CheckpointStore(server.connection, replicat.name)
        cutovers = CutoverStore(server.connection, replicat.name)
        if not (state := await cutovers.read()).seal:
            if state.has_begun_fallback:
                message = f"an interrupted cut-over of {replicat.name} has begun to register its way back"
                raise YbxError(Code.USAGE, message, "first run `yb-extract cutover NAME --cancel`")
            await cutovers.forget()
        await WriteWatch(server, replicat.name).remove()
        remove_reader_checkpoint(replicat.trail, proof_reader(replicat.name))
        if not await store.missing_tables():
            for copy in (copies := (await store.read_copies()).values()):
                await merge.return_displaced_rows(server, replicat.name, copy)
                copy.give_up_staging()
                await staging.keep_unmerged(server.connection, copy)
                await recreation.put_back_all(server, copy.columns.set_aside)
            await ExceptionStore(server.connection, store).supersede()
            await former_copies.remember(server.connection, replicat.name, copies)
            await store.forget()
            await DeferredIndexes(server.connection, store).rebuild_due(lambda _: True)
            await staging.drop_unused(server.connection, replicat.name, ())


async def waiting_exceptions(replicat: ReplicatGroup) -> list[WaitingRow]:
    replicat.require_database()
    with await TargetServer.reach(replicat, "retry") as server:
        store = CheckpointStore(server.connection, replicat.name)
        return await ExceptionStore(server.connection, store).waiting()


async def is_sealed(replicat: ReplicatGroup) -> bool:
    with await TargetServer.reach(replicat, "check") as server:
        return await CheckpointStore(server.connection, replicat.name).read_claim() == SEALED


async def unseal(replicat: ReplicatGroup) -> None:
    """Remove the seal of a Replicat whose other state `forget` has removed."""
    with await TargetServer.reach(replicat, "unregister") as server:
        await CutoverStore(server.connection, replicat.name).forget()


async def read_derivations(replicat: ReplicatGroup) -> dict[Name, Derivation]:
    with await TargetServer.reach(replicat, "check") as server:
        store = CheckpointStore(server.connection, replicat.name)
        copies = {} if await store.missing_tables() else await store.read_copies()
        return {name: copy.derivation for name, copy in copies.items() if copy.layout.derivation}


KIND = TargetKind(DatabaseTarget, check, forget, read_derivations)
