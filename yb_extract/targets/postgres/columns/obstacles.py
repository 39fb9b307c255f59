"""Sets aside the objects that are in the way of DDL on a column or a key, and puts them back afterwards.

Their definitions come from the target's catalog, and are stored with the copy before anything is dropped. An
object comes back as the target had it. If that no longer works and it was the source's, it comes back as the
source now has it, or not at all if the source has dropped it.
"""

import logging
from collections.abc import Iterable

from yb_extract.errors import Code, YbxError
from yb_extract.model.names import Name
from yb_extract.model.structure import (
    CONSTRAINTS,
    INDEXED,
    ROUTINES,
    Kind,
    ObjectKey,
    SchemaObject,
    Structure,
)
from yb_extract.model.structure_text import differs, is_same_sql
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.postgres.structure.clauses import address
from yb_extract.postgres.structure.reader import read_structure
from yb_extract.postgres.structure.statements import create, drop, run_statement
from yb_extract.replicat.later_structure import NeedsLaterStructure
from yb_extract.targets.postgres.columns import dependents, recreation
from yb_extract.targets.postgres.columns.source_objects import SourceObjects, generated_definition
from yb_extract.targets.postgres.columns.state import SetAside
from yb_extract.targets.postgres.connection import Unalterable, is_lasting_refusal, refusal_of
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

_JUDGING_ROWS = CONSTRAINTS | {Kind.INDEX, Kind.DEFAULT, Kind.IDENTITY}
"""The kinds that the target drops whenever the source does, whatever DDL INCLUDE says."""
_QUERYING = dependents.VIEWS | ROUTINES | {Kind.RULE, Kind.POLICY}


class Obstacles:
    """Runs one session's DDL on columns and keys, with whatever is in its way set aside."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._server, self._connection = transaction.server, transaction.connection
        self._dialect = transaction.dialect
        self.source = SourceObjects(transaction)
        self.is_used = any(copy.columns.set_aside for copy in transaction.copies.values())
        """Whether any copy may have objects that are set aside."""
        self._refused: dict[tuple[Name, str], object] = {}
        """For each item that the server has refused, the state of the source and the copies at that time."""

    async def read(self, table: TargetTable) -> Structure:
        """Read the table's family from the target, with all that depends on it."""
        await self._transaction.applier.wait()
        return await read_structure(self._connection, self._dialect, {table.name, table.root})

    async def reread(self, table: TargetTable) -> None:
        """Read the table again after DDL, with its relatives, which that changes too."""
        known = self._transaction.tables.items() if table.has_relatives else ()
        family = [name for name, other in known if other.root == table.root]
        await self._transaction.read_tables(family or [table.name])

    async def attempt(self, copy: TableCopy, statement: str, subject: str) -> Unalterable | None:
        """Run a statement. If the server refuses it, change nothing and return the refusal."""
        await self._transaction.before_ddl(copy)
        is_atomic = self._dialect.has_transactional_ddl
        if is_atomic:
            await self._connection.query("SAVEPOINT attempt")
        try:
            await run_statement(self._connection, statement)
        except ServerError as error:
            if not is_lasting_refusal(error):
                raise
            if is_atomic:
                await self._connection.query("ROLLBACK TO attempt; RELEASE attempt")
            return refusal_of(error, statement, subject)
        if is_atomic:
            await self._connection.query("RELEASE attempt")
        log.info("%s", statement)
        return None

    async def set_aside(self, copy: TableCopy, structure: Structure, roots: Iterable[SchemaObject]) -> bool:
        """Store and drop these target objects, and all that needs them. Return whether there were any."""
        if not (items := dependents.to_set_aside(structure, roots)):
            return False
        await self._require_restorable(items)
        stored = {item.key: item for item in copy.columns.set_aside}
        for item in items:
            # The stream may have renamed the item's table ahead of the structure.
            item.source = self.source.counterpart(item) or self._transaction.linked_source(item.id)
            await self._read_rest(item)
            if item.subject.kind in _QUERYING:
                await self._read_used_tables(item)
            if (earlier := stored.get(item.key)) and (earlier.is_begun or earlier.is_made):
                item.objects, item.id, item.was_populated = earlier.objects, earlier.id, earlier.was_populated
                item.is_begun = True  # the one that exists is ours, and is incomplete or not yet filled
        keys, self.is_used = {item.key for item in items}, True
        copy.columns.set_aside = [*items, *(item for key, item in stored.items() if key not in keys)]
        for item in reversed(items):
            for statement in drop(item.structure, item.subject, self._dialect):
                if refusal := await self.attempt(copy, statement, item.description):
                    raise refusal
        await self._reread_tables_of(items)
        return True

    async def _require_restorable(self, items: list[SetAside]) -> None:
        """Raise if an object could be dropped, but not created with the same access rules."""
        for item in items:
            subject, structure = item.subject, item.structure
            is_guarded = "SECURITY DEFINER" in subject.definition or structure.parts(subject, Kind.GRANT)
            if subject.kind in ROUTINES and is_guarded and not self._dialect.has_transactional_ddl:
                message = (
                    f"{item.description} is in the way of DDL, and anybody could call it while it is made"
                )
                fix = "drop it, and create it again once the Replicat has run the DDL"
                raise YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
            for owner in structure.parts(subject, Kind.OWNER):
                role = sql.literal(owner.definition)
                if await self._connection.value(f"SELECT pg_has_role({role}, 'USAGE')") != "t":
                    message = f"{item.description} is in the way of DDL, and belongs to another role"
                    fix = f"GRANT {sql.name(owner.definition)} TO {sql.name(self._server.role)}"
                    raise YbxError(Code.PRIVILEGE_MISSING, message, fix)

    async def _read_used_tables(self, item: SetAside) -> None:
        """Add the tables that the item's query uses, since a reading covers only what depends on ours."""
        catalog, _, oid = item.id.partition(":")
        for id, schema, name in await self._connection.query(
            f"""WITH RECURSIVE used(catalog, id) AS (
                    SELECT {sql.literal(catalog)}::regclass::oid, {int(oid)}::oid
                    UNION
                    SELECT next.* FROM used, LATERAL (
                        SELECT refclassid, refobjid FROM pg_depend WHERE classid = catalog AND objid = id
                        UNION ALL
                        SELECT 'pg_rewrite'::regclass::oid, oid FROM pg_rewrite
                        WHERE catalog = 'pg_class'::regclass AND ev_class = id AND rulename = '_RETURN') next)
                SELECT c.oid, nspname, relname FROM used JOIN pg_class c ON c.oid = id
                JOIN pg_namespace n ON n.oid = relnamespace
                WHERE catalog = 'pg_class'::regclass AND relkind IN ('r', 'p')
                  AND c.oid >= {FIRST_USER_OID}"""
        ):
            table = (schema or "", name or "")
            used = SchemaObject(f"pg_class:{id}", Kind.TABLE, *table, relation_id=int(id or 0), table=table)
            item.objects.setdefault(used.id, used)

    async def _read_rest(self, item: SetAside) -> None:
        """Read what a structure does not record: tablespaces, an identity's position, a view's rows."""
        for part in dependents.parts_of(item.structure, item.subject):
            if part.kind not in {*INDEXED, Kind.MATERIALIZED_VIEW, Kind.IDENTITY}:
                continue
            name = sql.name(*part.qualified_name)
            for space, is_populated, last in await self._connection.query(
                f"""SELECT (SELECT spcname FROM pg_tablespace WHERE oid = reltablespace), relispopulated,
                           CASE relkind WHEN 'S' THEN pg_sequence_last_value(oid) END
                    FROM pg_class WHERE oid = to_regclass({sql.literal(name)})"""
            ):
                it = f"INDEX {name}" if part.kind in INDEXED else address(item.structure, part)
                item.after += [f"ALTER {it} SET TABLESPACE {sql.name(space)}"] if space else []
                item.after += [f"SELECT setval({sql.literal(name)}, {last})"] if last else []
                item.was_populated |= part.kind is Kind.MATERIALIZED_VIEW and is_populated == "t"

    async def _reread_tables_of(self, items: list[SetAside]) -> None:
        tables = self._transaction.tables
        names = {name for item in items for name in item.tables.values()}
        roots = names | {tables[name].root for name in names if name in tables}
        await self._transaction.read_tables([name for name, table in tables.items() if table.root in roots])

    async def put_back(self, copy: TableCopy, *, may_stop: bool = False, is_merged: bool = False) -> None:
        """Create those of the copy's objects that can be created by now.

        With `may_stop`, the DDL that they made way for is in the open transaction. Where that can be rolled
        back, an object that does not fit it stops the Replicat. Otherwise the object stays stored, and is the
        table's problem. `is_merged` says that the copy's load has just been merged.
        """
        items = copy.columns.set_aside
        if not items:
            return
        await self._transaction.applier.wait()
        before = [(item.id, item.is_made, item.problem) for item in items]
        present, touched = await recreation.find_present(self._server, items), []
        may_stop &= self._dialect.has_transactional_ddl
        for item in list(items):
            if item.key in present and not (item.is_begun or item.is_made):
                log.info("%s exists, and is left as it is", item.description)
                items.remove(item)
            elif self._is_due(copy, item, is_merged=is_merged):
                touched.append(item)
                refusal = None if item.is_made else await self._create(copy, item, present)
                others = [other for other in self._copies_of(item) if other is not copy]
                if refusal and may_stop and not is_about_a_row(refusal) and all(map(_is_settled, others)):
                    raise NeedsLaterStructure(self._stop(item, refusal))
                if item.is_made and not _is_merging(copy, is_merged=is_merged):
                    await self._refresh(copy, item)
                self._note_refusal(copy, item, refusal)
                may_stop &= not refusal  # what needs it fails too
        if before != [(item.id, item.is_made, item.problem) for item in items]:
            self._transaction.changed.add(copy.source)
        await self._reread_tables_of(touched)

    def _copies_of(self, item: SetAside) -> list[TableCopy]:
        """Return the copies whose tables the item belongs to or uses."""
        tables, names = self._transaction.tables, set(item.tables.values())
        return [
            copy
            for copy in self._transaction.copies.values()
            if copy.target in names or (copy.target in tables and tables[copy.target].root in names)
        ]

    def _circumstances(self, item: SetAside) -> object:
        """Return a value that changes whenever another try at the item may have another outcome."""
        copies = [(c.state, c.layout.number, c.owes_ddl, c.owes_key) for c in self._copies_of(item)]
        waiting = sum(len(copy.columns.set_aside) for copy in self._transaction.copies.values())
        return self._transaction.structures.newest, copies, waiting

    def _is_due(self, copy: TableCopy, item: SetAside, *, is_merged: bool) -> bool:
        if recreation.waits_for_policy(item, copy.columns.set_aside):
            return False
        if item.subject.kind is Kind.IDENTITY and copy.owes_not_null:  # its column waits for a load
            return False
        if item.subject.kind is Kind.FOREIGN_KEY:  # the rows of both tables must be of one moment
            is_whole = not self._transaction.is_inside_source_transaction
            if not (is_whole and all(map(_is_settled, self._copies_of(item)))):
                return False
        return is_merged or self._refused.get((copy.source, item.id)) != self._circumstances(item)

    async def _create(self, copy: TableCopy, item: SetAside, present: set[ObjectKey]) -> ServerError | None:
        """Create the item, forget it, or leave it for later. Return the refusal if it is needed and fails."""
        kind, source = item.subject.kind, self.source
        is_dropped = source.has_dropped(item)
        is_followed = kind in _JUDGING_ROWS or self._transaction.replicat.settings.follows(kind)
        if is_dropped and is_followed and kind not in (Kind.POLICY, Kind.COLUMN):
            self._forget(copy, item)
            return None
        refusal = None
        for candidate in self._candidates(copy, item):
            if candidate is not item and (counterpart := source.counterpart(item)):
                await self._provide(copy, counterpart, present)
            is_resumed, item.is_begun = item.is_begun, True
            await self._transaction.before_ddl(copy)
            error = await recreation.recreate(self._server, candidate, is_resumed=is_resumed)
            if not error:
                if candidate is not item:
                    message = "%s now has the source's new definition; it was: %s"
                    log.warning(message, item.description, recreation.shown(item, self._dialect))
                item.is_begun, item.is_made = False, item.was_populated
                if not item.was_populated:
                    copy.columns.set_aside.remove(item)
                return None
            refusal = refusal or error
        item.is_begun = False
        if is_dropped and kind not in dependents.VIEWS:  # a migration may be about to create a view again
            self._forget(copy, item)
        elif is_dropped:
            log.info("%s is not created again, unless the source does so", item.description)
            self._refused[copy.source, item.id] = self._circumstances(item)
        return None if is_dropped else refusal

    def _candidates(self, copy: TableCopy, item: SetAside) -> list[SetAside]:
        """Return the definitions to try, in order. There is none while the rows may not obey the source's."""
        source, subject = self.source, item.subject
        if not ((counterpart := source.counterpart(item)) and source.owns(item)):
            return [item]
        theirs = source.redefined(item, counterpart)
        if subject.kind is Kind.COLUMN:
            definition = generated_definition(source.newest, counterpart)
            applied = [b.definition for b in copy.columns.generated if b.name == subject.name]
            return [theirs, item] if applied and not is_same_sql(applied[0], definition) else [item, theirs]
        if subject.kind in _JUDGING_ROWS and item.source and differs(item.source, counterpart):
            return [theirs] if source.is_reached(counterpart) else []
        return [item, theirs] if differs(subject, counterpart) or counterpart.references else [item]

    async def _provide(self, copy: TableCopy, theirs: SchemaObject, present: set[ObjectKey]) -> None:
        """Create what the source's definition needs: functions and types, and a foreign key's unique key."""
        await self.source.provide_for(theirs)
        newest = self.source.newest
        for needed in (newest.objects[id] for id in theirs.needs):
            is_missing = needed.kind in (Kind.UNIQUE, Kind.INDEX) and newest.key(needed) not in present
            if is_missing and self.source.is_reached(needed):
                for statement in create(newest, needed, self._dialect):
                    await self.attempt(copy, statement, newest.describe(needed))

    async def _refresh(self, copy: TableCopy, item: SetAside) -> None:
        await self._transaction.before_ddl(copy)
        if refusal := await recreation.refresh(self._server, item):
            fix = f"run REFRESH {address(item.structure, item.subject)} once it can be filled"
            log.warning("%s is empty: %s; %s", item.description, refusal.primary, fix)
        copy.columns.set_aside.remove(item)

    def _forget(self, copy: TableCopy, item: SetAside) -> None:
        message = "%s is not created again, since the source has dropped it; it was: %s"
        log.info(message, item.description, recreation.shown(item, self._dialect))
        copy.columns.set_aside.remove(item)

    def _note_refusal(self, copy: TableCopy, item: SetAside, refusal: ServerError | None) -> None:
        problem = ""
        if refusal:
            self._refused[copy.source, item.id] = self._circumstances(item)
            problem = (
                f"{item.description} was dropped for a change of a column or a key, and cannot be created "
                f"again: {refusal.primary}; create one of that name, which you may drop afterwards; "
                f"it was: {recreation.shown(item, self._dialect)}"
            )
            if problem != item.problem and all(map(_is_settled, self._copies_of(item))):
                log.warning("%s %s", Code.TARGET_CAVEAT.label, problem)
        item.problem = problem

    def _stop(self, item: SetAside, refusal: ServerError) -> YbxError:
        removal = "; ".join(drop(item.structure, item.subject, self._dialect))
        return YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"{item.description} does not fit the source's change of a column, which is therefore rolled "
            f"back: {refusal.primary} ({refusal.sqlstate})",
            f"change it so that it does, or drop it and start again: {removal}",
        )


def _is_settled(copy: TableCopy) -> bool:
    """Tell whether the copy's table has its final columns, key and rows."""
    is_ready = copy.state == TableState.LIVE and not (copy.owes_ddl or copy.owes_key)
    return is_ready or copy.state == TableState.NOT_CAPTURED


def _is_merging(copy: TableCopy, *, is_merged: bool) -> bool:
    return bool(copy.staging) and copy.state == TableState.LOADING and not is_merged
