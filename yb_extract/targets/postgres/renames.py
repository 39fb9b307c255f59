"""Follows the source's renames of tables, so that a table keeps its rows and all that depends on it.

A rename has two steps. First the copy moves to its new source name, which commits with the position. Then its
table gets the name that the MAP gives that one. The second step finds the table by its OID, so it can be
repeated after a crash, and it can wait for the end of a source transaction.
"""

import logging

from msgspec.structs import replace

from yb_extract.model.causes import GapCause
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.replicat.table_condition import TableCondition
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.catalog import LONGEST_NAME_BYTES, aside_name
from yb_extract.targets.postgres.load import merge
from yb_extract.targets.postgres.schema import attempts
from yb_extract.targets.postgres.schema.parents import ParentTables
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

_KEYS_AND_SEQUENCES = """
    SELECT relname, oid FROM pg_class WHERE oid IN (
        SELECT conindid FROM pg_constraint WHERE conrelid = {0:d} AND contype IN ('p', 'u', 'x') UNION ALL
        SELECT objid FROM pg_depend
        WHERE (classid, refclassid, refobjid) = ('pg_class'::regclass, 'pg_class'::regclass, {0:d})
          AND deptype IN ('a', 'i') AND objid IN (SELECT seqrelid FROM pg_sequence))"""
"""The parts of a table that are named after it. Another index keeps its name until a twin needs that."""


class TableRenames:
    """Moves copies to their new names, and renames tables on the target."""

    def __init__(self, transaction: TargetTransaction, tables: TargetTables, parents: ParentTables) -> None:
        self._transaction = transaction
        self._routes = transaction.replicat.routes
        self._tables = tables
        self._parents = parents
        self._records: list[TableEvent] = []
        self._unfinished = [copy for copy in tables.copies.values() if copy.renamed_from]

    @property
    def is_gathering(self) -> bool:
        return bool(self._records)

    def gather(self, event: TableEvent) -> list[TableEvent]:
        """Take a record of a rename. Return all its records once they are there, for a cycle all tables'."""
        records = self._records = [*self._records, event]
        begun = sum(record.renamed_to is not None for record in records)
        if sum(record.cause is GapCause.NEW_NAME for record in records) < begun:
            return []
        self._records = []
        return records

    def can_follow(self, gap: TableEvent) -> bool:
        """Tell whether the table of a rename's first record has rows on the target and a new mapped name."""
        copy = self._tables.copies.get(gap.layout.qualified_name)
        has_table = copy and (copy.table_oid or copy.staging) and copy.state != TableState.NOT_CAPTURED
        return bool(has_table and gap.renamed_to and self._routes.route(gap.renamed_to, gap.partition_of))

    def move_copies(self, gaps: list[TableEvent], layouts: dict[Name | None, TableEvent]) -> None:
        """Give copies their new source names. `layouts` has the second records, by the old names."""
        tables, moves = self._tables, []
        for gap in gaps:
            copy = tables.copies[old := gap.layout.qualified_name]
            if old in self._transaction.applier.tables_lacking_rows and copy.state == TableState.LIVE:
                tables.mark_stale(copy, "a partial update found no row, so it needs a load")
            moves.append((copy, tables.release(copy, copy.condition.after(gap)), layouts[old]))
        for copy, own, event in moves:
            if holder := tables.copies.get(event.layout.qualified_name):
                if holder.state != TableState.NOT_CAPTURED:  # a take-over repeats the rename
                    holder.enter(
                        TableCondition(TableState.NOT_CAPTURED, "its name was taken", GapCause.REPLACED)
                    )
                self._keep_under_other_name(holder)
            self._begin_rename(copy)
            copy.follow(event)
            copy.partition_of = event.partition_of
            tables.put(copy, own)
        for copy, _, event in moves:
            self._rename_in_children(copy, event.renamed_from)

    def copy_to_take_back(self, event: TableEvent) -> TableCopy | None:
        """Return the copy of a table that lost its name to another, if it joins again with this event."""
        name = event.layout.qualified_name
        if event.op != "layout" or event.state == TableState.NOT_CAPTURED:
            return None
        copy, holder = self._tables.left_behind.replaced_copy(event), self._tables.copies.get(name)
        is_free = not holder or (holder is not copy and holder.state == TableState.NOT_CAPTURED)
        generation = self._transaction.structures.reached.generation  # in another, the id may be reused
        is_known = copy and copy.departed_as and copy.departed_as[0] == generation
        return copy if is_free and is_known and self._routes.route(name, event.partition_of) else None

    def take_back(self, copy: TableCopy, event: TableEvent) -> None:
        """Move such a copy to its table's name, so that its load goes where the DBA's objects are."""
        own = self._tables.release(copy, copy.condition)
        if holder := self._tables.copies.get(event.layout.qualified_name):
            self._keep_under_other_name(holder)
        self._begin_rename(copy)
        copy.lost_name, copy.partition_of = None, event.partition_of
        copy.layout = replace(copy.layout, schema=event.layout.schema, table=event.layout.table)
        self._tables.put(copy, own)

    def _begin_rename(self, copy: TableCopy) -> None:
        if not copy.renamed_from:
            self._unfinished.append(copy)
        copy.renamed_from, copy.keeps_target = copy.renamed_from or copy.source, False

    def _rename_in_children(self, copy: TableCopy, old: Name | None) -> None:
        """Make the copies that inherit from a table name it anew, as their layouts do so only later."""
        table = self._transaction.tables.get(copy.target or ("", ""))
        for child, member in self._transaction.members(table) if table and table.has_children else ():
            if copy.target in member.parents and copy.source not in child.layout.inherits:
                names = tuple(copy.source if name == old else name for name in child.layout.inherits)
                child.outdated_parents = child.outdated_parents or child.layout.inherits
                child.layout = replace(child.layout, inherits=names)
                self._tables.note(child)

    def _keep_under_other_name(self, departed: TableCopy) -> None:
        """Free a departed copy's source name. What it knows of its table stays, under a name made for it."""
        if departed.table_oid or departed.unmerged:
            own = self._tables.release(departed, departed.condition)
            name = aside_name(departed.source[1], departed.table_oid or departed.layout.number)
            departed.lost_name = departed.source
            departed.layout, departed.keeps_target = replace(departed.layout, table=name), True
            self._tables.put(departed, own)
            self._tables.left_behind.add(departed)

    async def finish(self) -> None:
        """Rename the tables of the copies that have moved. One that cannot be renamed is kept, as it is."""
        self._unfinished.sort(key=lambda copy: is_waiting(copy.target))
        due, self._unfinished = self._unfinished, []
        for copy in due:
            route = self._routes.route(copy.source)
            if route and self._awaits_name(copy, route.target):
                self._unfinished.append(copy)
                continue
            if copy.table_oid and copy.target and route and copy.target != route.target:
                await self._transaction.before_ddl(copy)
                await self._tables.evolution.indexes.rebuild_due(copy.target.__eq__)  # they name the table
                if refusal := await self.rename(copy.table_oid, copy.target, route.target):
                    await self._load_instead(copy, route.target, refusal)
            elif route and copy.target != route.target:
                self._tables.retarget(copy, route.target)
            copy.renamed_from = None
            self._tables.note(copy)

    def _awaits_name(self, copy: TableCopy, target: Name) -> bool:
        """Tell whether another copy has the name, and the trail may yet show that it has given that up.

        The trail orders renames by the source's names, of which a MAP can make one. The catalog reading that
        has the copy's new name settles it.
        """
        reached = self._transaction.structures.reached
        if not (copy.table_oid and reached.generation) or copy.state == TableState.NOT_CAPTURED:
            return False
        return any(
            not {copy.source, other.source} <= reached.tables.keys()
            for other in self._tables.copies_at(target)
            if other.table_oid and other.state != TableState.NOT_CAPTURED and not other.renamed_from
        )

    async def _load_instead(self, copy: TableCopy, target: Name, refusal: str) -> None:
        """Leave the table to a departed copy of the old name, and make the copy wait for a load."""
        tables, transaction = self._tables, self._transaction
        await merge.return_displaced_rows(transaction.server, transaction.replicat.name, copy)
        schema, name = old = copy.renamed_from or copy.source
        there = tables.copies[old]
        if there.table_oid or there.state != TableState.NOT_CAPTURED:
            name = aside_name(name, copy.table_oid)
        layout = replace(copy.layout, schema=schema, table=name)
        kept = TableCopy(layout, copy.target, table_oid=copy.table_oid, keeps_target=name != old[1])
        kept.bindings, kept.kept, kept.applied_key = copy.bindings, copy.kept, copy.applied_key
        reason = f"it was renamed to {copy.layout.name}"
        kept.enter(TableCondition(TableState.NOT_CAPTURED, reason, GapCause.RENAMED))
        tables.put(kept, transaction.applier.own_rows.get(copy.source))
        tables.retarget(copy, target)
        copy.forget_target()
        tables.mark_stale(copy, f"its table cannot be renamed, as {refusal}, so it needs a load")

    async def rename(self, oid: int, name: Name, wanted: Name) -> str:
        """Rename the table with this OID, which was last seen as `name`. Return "" or why it cannot be."""
        if max(len(part.encode()) for part in wanted) > LONGEST_NAME_BYTES:
            return "its new name is too long"
        await self._transaction.applier.wait()
        if not (now := (await catalog.names_of(self._transaction.connection, [oid])).get(oid)):
            return "it is gone"
        refusal = "" if now == wanted else await self.vacate(wanted, is_for_other_schema=now[0] != wanted[0])
        return refusal or await self._alter(oid, name, await self._renaming(oid, now, wanted))

    async def vacate(self, name: Name, *, is_for_other_schema: bool = False) -> str:
        """Rename aside the table of ours that has this name, if any. Return "" or why the name stays taken.

        A table that is itself to be renamed gets its own name later. Any other is kept under this one.
        """
        await self._transaction.read_tables([name])
        if not (table := self._transaction.tables.get(name)):
            return ""
        copy, parent = self._tables.owner_of(table), self._parents.by_oid.get(table.oid)
        is_departed = copy.state == TableState.NOT_CAPTURED if copy else bool(parent and parent.is_dropped)
        if not (is_departed or (copy.renamed_from if copy else parent)):
            return f"{table.display_name} is another table"
        # A table's indexes and sequences move with it, and would meet their namesakes in a swap of schemas.
        schema = SCHEMA if is_for_other_schema and not is_departed else name[0]
        aside, statements = (schema, aside_name(name[1], table.oid)), []
        if is_departed:
            log.warning(
                "%s is kept as %s, since its name is needed", table.display_name, display_name(*aside)
            )
            rows = await self._transaction.connection.query(_KEYS_AND_SEQUENCES.format(table.oid))
            # Each takes its own OID, since long names are alike once they are cut short.
            parts = {part or "": aside_name(part or "", int(oid or 0)) for part, oid in rows}
            statements = [_renaming((schema, old), new) for old, new in parts.items() if old != new]
        if copy and is_departed and not copy.keeps_target:
            self._keep_under_other_name(copy)
        return await self._alter(table.oid, name, statements + await self._renaming(table.oid, name, aside))

    async def _renaming(self, oid: int, name: Name, wanted: Name) -> list[str]:
        """Build the statements for a rename. One that changes both parts goes by way of a free name."""
        statements = []
        if name[0] != wanted[0]:
            statements = await attempts.schema_creations(self._transaction, [wanted])
            if wanted[0] != SCHEMA and name[1] not in (wanted[1], aside := aside_name(name[1], oid)):
                statements.append(_renaming(name, aside))
                name = name[0], aside
            statements.append(f"ALTER TABLE {sql.name(*name)} SET SCHEMA {sql.name(wanted[0])}")
        return statements + [_renaming((wanted[0], name[1]), wanted[1])] * (name[1] != wanted[1])

    async def _alter(self, oid: int, name: Name, statements: list[str]) -> str:
        """Run the statements, and note the name that the table has afterwards."""
        transaction = self._transaction
        refusal = await attempts.attempt(transaction, statements) if statements else ""
        now = (await catalog.names_of(transaction.connection, [oid])).get(oid, name)
        for copy in self._tables.copies_at(name):
            if copy.table_oid == oid:
                self._tables.retarget(copy, now)
        if parent := self._parents.by_oid.get(oid):
            parent.target = now
        transaction.forget_prepared()
        await self._tables.reread([*attempts.with_descendants(transaction, name), now])
        return refusal


def is_waiting(name: Name | None) -> bool:
    """Tell whether a table waits in our schema for the rest of its cycle, which must be renamed before it."""
    return bool(name and name[0] == SCHEMA)


def _renaming(name: Name, new: str) -> str:
    return f"ALTER TABLE {sql.name(*name)} RENAME TO {sql.name(new)}"
