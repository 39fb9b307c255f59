"""Decides when the target follows the source's structure: it loosens before the rows, and tightens after.

Each structure is loosened when the Replicat reaches it, or earlier if a row needs it. Tightening waits for
the trail's end, so that a backlog builds nothing that its later structures drop.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.records import StructureEvent
from yb_extract.model.row_batch import TrailItem
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import with_callees
from yb_extract.postgres import sql
from yb_extract.replicat.failed_row import RowProblem
from yb_extract.replicat.later_structure import NeedsLaterStructure, structure_at
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.premade.start_point import StartPoint
from yb_extract.targets.postgres.structure.cascades import before_attribute_drop
from yb_extract.targets.postgres.structure.reconciler import Reconciler, as_error
from yb_extract.targets.postgres.structure.refusals import blamed_links
from yb_extract.targets.postgres.structure.steps import TargetFacts
from yb_extract.targets.postgres.structure.type_names import TypeNames, suppliers
from yb_extract.targets.postgres.structure.wanted import (
    TABLE_FRAME,
    WantedStructure,
    all_generating_routines,
    wanted_structure,
)
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail import Change, Position, TableEvent
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

# While many tables end their loads one after another, readings of the target take a small share of the time.
_REST_FACTOR = 10
_LONGEST_WAIT_SECONDS = 60
"""How long tightening waits for the trail's end, and at least how long a refused step waits for a retry."""
_MOST_SHOWN = 20


class StructureFollower:
    """Follows the trail's structures for one session."""

    def __init__(
        self, transaction: TargetTransaction, tables: TargetTables, *, shares_database: bool
    ) -> None:
        self._transaction, self._tables = transaction, tables
        self._replicat, self._memory = transaction.replicat, transaction.memory
        self._structures = transaction.structures
        self._shares_database = shares_database
        self._reconciler = Reconciler(transaction)
        self._type_names = TypeNames()
        self._last_wanted: WantedStructure | None = None
        self._due_since = time.monotonic()
        self._rested_at = 0.0
        self._table_states: dict[Name, object] = {}
        self._retry_at: float | None = None
        transaction.applier.may_discard = self.may_discard
        transaction.provide, transaction.provide_types = self.provide, self.provide_types
        transaction.linked_source = self._reconciler.linked_source

    @property
    def _wanted(self) -> WantedStructure:
        newest, replicat = self._structures.newest, self._replicat
        if self._last_wanted is None or self._last_wanted.source is not newest:
            self._last_wanted = wanted_structure(
                newest, replicat.routes, replicat.settings, shares_database=self._shares_database
            )
        return self._last_wanted

    @property
    def start(self) -> StartPoint:
        return self._reconciler.progress.start

    @property
    def _followed_until(self) -> Position | None:
        position = self._reconciler.progress.position
        return Position.parse(position) if position else None

    async def open(self, position: Position | None) -> None:
        """Find the structures at the stored position and at the one that was read ahead."""
        await self._reconciler.open()
        position = max(filter(None, (position, self.start.structure)), default=None)
        structures, trail, until = self._structures, self._replicat.trail, self._followed_until
        if position:
            structures.reached = structures.newest = await asyncio.to_thread(structure_at, trail, position)
        if until and (position is None or position < until):
            structures.newest = await asyncio.to_thread(structure_at, trail, until)
        self._memory.look_ahead.known_until = max(filter(None, (position, until)), default=None)

    async def resume(self, refused_merges: dict[Name, str]) -> None:
        """Do what the last session has found necessary. A new process looks at the whole target again."""
        memory, server = self._memory, self._transaction.server
        if not server.silences_triggers and self._reconciler.followed & {Kind.TRIGGER, Kind.FOREIGN_KEY}:
            message = f"the target gets no triggers or foreign keys: {server.role} may not silence them"
            memory.warn_once(YbxError(Code.PRIVILEGE_MISSING, message, server.grant_to_silence_triggers))
        for name, message in refused_merges.items():
            self.lifts(name, message, None)
        await checksum_checks.finish_type_change(self._transaction)
        await self._update_type_names()
        self._tables.doubts.check_generated(self._transaction.copies)
        later, until = memory.look_ahead.later, memory.look_ahead.known_until
        if self._structures.newest.generation:
            await (
                self._run_callbacks() if memory.loosened_for is self._replicat.settings else self._loosen()
            )
        if later and (until is None or until < later.position):
            memory.look_ahead.known_until = later.position
            await self._advance(later)
            await self._transaction.commit()
        memory.look_ahead.later = None

    async def take(self, event: StructureEvent) -> None:
        """Follow a structure that the Replicat has reached. The rows before it are committed first."""
        await self._transaction.commit()
        earlier, self._structures.reached = self._structures.reached, event.structure
        self._tables.doubts.check_labels(earlier)
        self._tables.doubts.check_generated(self._transaction.copies)
        if before := before_attribute_drop(earlier, event.structure, self._replicat.routes):
            await self._reconciler.note_dropped_objects(before, event.structure)
        until = self._followed_until
        if until is None or until < event.position:
            await self._advance(event)
            return
        if until == event.position:
            self._structures.newest = event.structure
        if _has_changed(earlier, event.structure):
            await self._loosen()

    async def _advance(self, event: StructureEvent) -> None:
        previous, reconciler = self._wanted, self._reconciler
        self._structures.newest = event.structure
        reconciler.progress = replace(reconciler.progress, position=str(event.position))
        if _has_changed(previous.source, event.structure):
            await self._loosen(previous)
        await reconciler.write()
        self._memory.look_ahead.known_until = event.position

    async def _loosen(self, previous: WantedStructure | None = None) -> None:
        transaction, reconciler, memory = self._transaction, self._reconciler, self._memory
        memory.loosened_for = None
        await transaction.commit()
        needed = {*memory.needed_objects, *(self._new_needs(previous) if previous else ())}
        is_first = previous is not None and not previous.source.generation
        self._set_due(is_due=True)
        await reconciler.run(
            self._wanted,
            await self._facts(is_tightening=False, needed=needed),
            None if is_first else previous,
            self._former_rules() if is_first else (),
        )
        memory.loosened_for, memory.blamed_links = self._replicat.settings, set()
        if not self._has_tightening():
            memory.hindrances = []
            self._set_due(is_due=False)
            await reconciler.write()
            await transaction.commit()
        await self._after_run()
        for name, copy in transaction.copies.items() if reconciler.has_run_ddl else ():
            if copy.is_load_staged:  # what has held its merge may be gone
                memory.tried_merges.pop(name, None)
        await self._run_callbacks()

    async def _run_callbacks(self) -> None:
        for callback in self._transaction.before_loosening:
            await callback()

    def _new_needs(self, previous: WantedStructure) -> Iterator[str]:
        """Yield the ids of what the source's columns have come to need, as by a change of type."""
        earlier, structure = previous.source, self._wanted.structure
        if earlier.generation == structure.generation:
            yield from (o.id for o in all_generating_routines(structure) if o.id not in previous.watched)
        for subject in self._structures.newest:
            if subject.kind is Kind.COLUMN and (was := earlier.objects.get(subject.id)):
                yield from set(subject.needs) - set(was.needs)

    def _former_rules(self) -> Iterator[tuple[Name, SchemaObject]]:
        """Yield the NOT NULLs and defaults in the layouts, which is all that an older trail has recorded."""
        for copy in self._transaction.copies.values():
            for column in copy.layout.columns if copy.target else ():
                rule = SchemaObject("", Kind.NOT_NULL, column_names=(column.name,))
                rules = [rule] * column.not_null
                rules += (
                    [replace(rule, kind=Kind.DEFAULT, definition=column.default)] if column.default else []
                )
                yield from ((copy.target, rule) for rule in rules if copy.target)

    def _has_tightening(self) -> bool:
        """Tell whether tightening could find anything to do."""
        objects = self._wanted.structure.objects
        return bool(self._reconciler.followed) or any(
            link.is_owed
            or link.is_retired
            or (link.is_made and link.source.kind is Kind.DOMAIN)
            or (link.target and link.source != objects.get(key))
            for key, link in self._reconciler.links.items()
        )

    def _set_due(self, *, is_due: bool) -> None:
        if is_due and not self._reconciler.progress.is_due:
            self._due_since = time.monotonic()
        self._reconciler.progress = replace(self._reconciler.progress, is_due=is_due)

    async def note_table_changes(self, names: Collection[Name]) -> None:
        """Note in the open transaction that objects may be due, as a table's state or layout has changed."""
        reconciler, copies = self._reconciler, self._transaction.copies
        self._tables.doubts.check_generated(names)
        if not (reconciler.followed or self._memory.hindrances):
            return
        states = {name: _outline(copies[name]) for name in names if name in copies}
        is_new = any(self._table_states.get(name) != state for name, state in states.items())
        self._table_states |= states
        if is_new and not reconciler.progress.is_due:
            self._set_due(is_due=True)
            await reconciler.write()

    async def tighten_if_due(self, *, is_at_end: bool, is_last_chance: bool) -> bool:
        """Build what is due, and return whether that has run DDL. Call it after a commit."""
        reconciler, structures, now = self._reconciler, self._structures, time.monotonic()
        is_due = reconciler.progress.is_due or (self._retry_at is not None and now > self._retry_at)
        has_waited = is_at_end or now > max(self._due_since, self._rested_at) + _LONGEST_WAIT_SECONDS
        if not (is_due and has_waited and (is_last_chance or now > self._rested_at)):
            return False
        if not structures.newest.is_current or structures.newest is not structures.reached:
            return False
        await reconciler.run(self._wanted, await self._facts(is_tightening=True))
        await self._after_run(is_tightened=True)
        self._set_due(is_due=False)
        await reconciler.write()
        await self._transaction.commit()
        ended = time.monotonic()
        self._rested_at = ended + reconciler.overhead_seconds * _REST_FACTOR
        rest = max(_LONGEST_WAIT_SECONDS, (ended - now) * _REST_FACTOR)
        self._retry_at = (
            ended + rest if any(not h.is_caveat for h in reconciler.hindrances.values()) else None
        )
        return reconciler.has_run_ddl

    async def _facts(self, *, is_tightening: bool, needed: Iterable[str] = ()) -> TargetFacts:
        transaction, server, lineage = self._transaction, self._transaction.server, self._wanted.lineage
        streamed, unready, keys = set[Name](), set[Name](), dict[Name, frozenset[str]]()
        copies = list(transaction.copies.values())
        for copy in sorted(copies, key=lambda copy: -len(lineage(copy.target or ("", "")))):  # parents last
            is_captured = copy.state != TableState.NOT_CAPTURED
            if copy.target and (is_captured or copy.table_oid or (copy.cause and copy.cause.frees_name)):
                route = self._replicat.routes.route(copy.source)
                streamed |= (family := lineage(copy.target) | lineage(route.target if route else copy.target))
                if is_captured and (copy.state != TableState.LIVE or copy.owes_ddl or copy.renamed_from):
                    unready |= family
                keys |= dict.fromkeys(family if is_captured else (), frozenset(copy.layout.key))
        bypass = "SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolbypassrls)"
        has_policies = Kind.POLICY in self._reconciler.followed
        return TargetFacts(
            transaction.dialect,
            self._structures.reached,
            is_tightening,
            self._replicat.settings.allowed,
            streamed,
            unready,
            keys,
            set(needed),
            () if is_tightening else self._memory.blamed_links,
            "" if server.silences_triggers else server.grant_to_silence_triggers,
            has_policies and bool(await transaction.connection.query(bypass)),
            server.role,
            {c.target for c in copies if c.target and c.table_oid and c.state == TableState.NOT_CAPTURED},
        )

    async def _after_run(self, *, is_tightened: bool = False) -> None:
        """Read again what the DDL may have changed, and report what is left."""
        transaction, reconciler = self._transaction, self._reconciler
        if reconciler.has_run_ddl:
            await transaction.read_tables(list(transaction.tables))
            for name, destination in list(self._tables.destinations.items()):
                if destination.table != transaction.tables.get(destination.table.name):
                    del self._tables.destinations[name]
        await self._update_type_names()
        if is_tightened:
            self._memory.hindrances, self._memory.tried_lifts = [], set()
            for hindrance in reconciler.hindrances.values():
                is_fault = bool(reconciler.followed) and not hindrance.is_caveat
                code = Code.TARGET_TABLE_UNSUITABLE if is_fault else Code.TARGET_CAVEAT
                self._memory.hindrances.append(as_error(hindrance, code))
        for hindrance in reconciler.hindrances.values():
            if hindrance.is_caveat or hindrance.is_refusal:
                self._memory.warn_once(as_error(hindrance, Code.TARGET_CAVEAT))

    async def _update_type_names(self) -> None:
        transaction = self._transaction
        await transaction.applier.wait()
        self._type_names = await TypeNames.read(
            transaction.connection, self._reconciler.links, self._structures.newest
        )
        for copy in transaction.copies.values():
            if copy.target and self._type_names.update(copy, transaction.tables.get(copy.target)):
                self._tables.note(copy)

    def translated(self, item: TrailItem) -> TrailItem:
        """Return an item with the target's names for the types of its layout."""
        if (
            type(item) is TableEvent
            and (layout := self._type_names.translated(item.layout)) is not item.layout
        ):
            return replace(item, layout=layout)
        return item

    async def provide(self, objects: Iterable[SchemaObject]) -> None:
        """Have the target get these objects and all that they need, other than tables, if it lets us."""
        structure = self._wanted.structure
        known = [structure.objects[subject.id] for subject in objects if subject.id in structure.objects]
        known += with_callees(structure, structure.with_needs(known))
        needs = (subject.id for subject in structure.with_needs(known) if subject.kind not in TABLE_FRAME)
        tried = self._reconciler.hindrances
        self._create_first({id for id in needs if id not in self._reconciler.present and id not in tried})

    async def provide_types(self, table: Name, type_names: Iterable[str]) -> None:
        """Have the target get a table's types. Raise `NeedsLaterStructure` if one is not known yet."""
        await self._transaction.applier.wait()
        names = sql.literals(sorted(set(type_names)))
        query = f"SELECT name FROM unnest({names}) AS name WHERE to_regtype(name) IS NULL"
        if missing := [name or "" for [name] in await self._transaction.connection.query(query)]:
            structure = self._wanted.structure
            needed = [subject for name in missing for subject in suppliers(structure, name)]
            self._create_first({subject.id for subject in needed})
            for subject in structure.with_needs(needed):
                if hindrance := self._reconciler.hindrances.get(subject.id):
                    raise as_error(hindrance, Code.TARGET_TABLE_UNSUITABLE)
            message = (
                f"{display_name(*table)} needs the type {', '.join(missing)}, which the target does not have"
            )
            fix = "create it there; `pg_dump --schema-only` shows how"
            raise NeedsLaterStructure(YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix))

    def _create_first(self, ids: set[str]) -> None:
        """Have the next session create objects before its first transaction."""
        structure, memory = self._wanted.structure, self._memory
        if ids - memory.needed_objects:
            memory.needed_objects |= ids
            memory.loosened_for = None
            raise Restart(f"a table needs {structure.describe(structure.objects[min(ids)])}")

    def lifts(self, source: Name, message: str, position: Position | None) -> bool:
        """Tell whether the next session drops, for a while, a constraint of the source that refused a row."""
        memory = self._memory
        if blamed := self._blamed(source, message, position):
            memory.tried_lifts.add((position, blamed))
            memory.blamed_links |= blamed
            memory.loosened_for = None
        return bool(blamed)

    def may_discard(self, problem: RowProblem, change: Change) -> bool:
        """Tell whether nothing is left to try for a refused row. A load comes after its own structure."""
        if problem.code is not Code.ROW_REFUSED:
            return True
        has_searched = change.op == "load" or self._memory.look_ahead.has_searched(change.position)
        return has_searched and not self._blamed(
            change.layout.qualified_name, problem.message, change.position
        )

    def _blamed(self, source: Name, message: str, position: Position | None) -> frozenset[str]:
        """Return the links whose counterparts have refused a row, unless we have tried without them."""
        copy = self._transaction.copies.get(source)
        table = self._transaction.tables.get(copy.target) if copy and copy.target else None
        links, reached = self._reconciler.links, self._structures.reached
        blamed = frozenset(blamed_links(links, reached, table, message) if table else ())
        return frozenset() if (position, blamed) in self._memory.tried_lifts else blamed

    def report(self) -> tuple[list[YbxError], list[YbxError]]:
        """Return what keeps a twin from being right, and the warnings."""
        newest, hindrances = self._structures.newest, self._memory.hindrances
        faults = [error for error in hindrances if error.code is not Code.TARGET_CAVEAT]
        if self._reconciler.followed and not newest.is_current:
            why = newest.problem or "the trail has none yet"
            fix = "start the Extract, and let it read the catalog"
            faults = [
                YbxError(Code.TARGET_TABLE_UNSUITABLE, f"the source's structure is not known: {why}", fix)
            ]
        elif self._reconciler.followed and self._reconciler.progress.is_due and not faults:
            faults = [YbxError(Code.TARGET_TABLE_UNSUITABLE, "the target has yet to follow the structure")]
        warnings = [error for error in hindrances if error.code is Code.TARGET_CAVEAT]
        return faults[:_MOST_SHOWN], warnings[:_MOST_SHOWN]


def _outline(copy: TableCopy) -> object:
    """Return the facts about a copy that decide which of its table's objects can be built."""
    return copy.state, copy.layout.number, copy.owes_ddl, copy.target, copy.table_oid, len(copy.kept)


def _has_changed(was: Structure, now: Structure) -> bool:
    """Tell whether any object has changed. One that is no longer recorded can still be dropped."""
    return (was.generation, was.unrecorded, was.objects) != (now.generation, now.unrecorded, now.objects)
