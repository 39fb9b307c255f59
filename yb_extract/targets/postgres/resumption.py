"""Begins a session: finds the stored copies' tables again, whatever has happened to them meanwhile."""

from functools import partial

from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.names import Name
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.later_blocks import gets_name
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.load import staging
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState


async def resume(transaction: TargetTransaction, tables: TargetTables) -> None:
    """Update the copies for what has changed since the last session, in the MAPs or on the target."""
    await tables.follow_routes()
    used = [copy for copy in tables.copies.values() if copy.table_oid]
    await transaction.read_tables([copy.target for copy in used if copy.target])
    await _find_renamed(transaction, tables, used)
    staged = [copy for copy in tables.copies.values() if copy.staging]
    await transaction.read_tables([(SCHEMA, copy.staging) for copy in staged])
    for copy in used:
        if copy.is_written and copy.target:
            await _find_again(transaction, tables, copy, copy.target)
    for copy in staged:
        if copy.staging and (SCHEMA, copy.staging) not in tables.evolution.tables:
            tables.mark_stale(copy, "the table that gathered its load was dropped; it needs a reload")
    for copy in tables.copies.values():
        if copy.has_foreign_rows and copy.table_oid:
            transaction.applier.own_rows.setdefault(copy.source, RowChecksum())
        if copy.staging and not copy.staged_columns:
            converted = staging.name_for(transaction.replicat.name, copy.staging)
            await staging.convert(transaction, copy, converted)
        if refusal := transaction.memory.refused_merges.pop(copy.source, None):
            copy.merge = None  # the DBA may have changed rows since the differences were found
            copy.is_staging_unfit = True
            tables.note(copy)
            if copy.is_load_staged:
                tables.hold_merge(copy, refusal)


async def _find_renamed(
    transaction: TargetTransaction, tables: TargetTables, copies: list[TableCopy]
) -> None:
    """Find the tables that we were renaming, and those that a DBA has renamed as the source will."""
    known, replicat = transaction.tables, transaction.replicat
    lost = [c for c in copies if c.target not in known or known[c.target].oid != c.table_oid]
    names = await catalog.names_of(transaction.connection, [copy.table_oid for copy in lost])
    for copy in lost:
        if not (name := names.get(copy.table_oid)):
            continue
        is_ours = copy.renamed_from or name[1] == catalog.aside_name(name[1], copy.table_oid)
        if not is_ours and copy.state != TableState.NOT_CAPTURED:
            stored = await transaction.store.read_position()
            after, seconds = stored.position if stored else None, replicat.settings.timeout_seconds
            is_it = partial(_is_mapped_to, replicat.routes, name)
            copy.keeps_target = await gets_name(replicat.trail, after, seconds, copy.source, is_it)
        if is_ours or copy.keeps_target:
            tables.retarget(copy, name)
            await transaction.read_tables([name])


def _is_mapped_to(routes: TableMap, target: Name, source: Name) -> bool:
    return (route := routes.route(source)) is not None and route.target == target


async def _find_again(
    transaction: TargetTransaction, tables: TargetTables, copy: TableCopy, target: Name
) -> None:
    table = tables.evolution.tables.get(target)
    if table and table.oid != copy.table_oid:
        is_empty = table.is_writable and not await catalog.has_rows(
            transaction.connection, copy.part_of(table)
        )
        table = None if is_empty else await tables.claim_table(copy, target)
    if table is None:
        copy.forget_target()
        tables.mark_stale(copy, "its target table was dropped, so it needs a load")
