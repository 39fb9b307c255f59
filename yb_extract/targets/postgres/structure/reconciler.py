"""Runs the plans: it reads the target, stores the links, runs a phase, and repeats until nothing is left.

No statement runs inside a transaction. YugabyteDB's DDL cannot, and on PostgreSQL a new label could not be
used in the same one. So a crash or a refusal at any point leaves only what the next reading shows.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from yb_extract.daemon.supervisor import Restart
from yb_extract.errors import Code, Retry, YbxError
from yb_extract.model.names import Name
from yb_extract.model.structure import RELATIONS, ROUTINES, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import differs
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.structure.reader import read_structure
from yb_extract.postgres.structure.statements import run_statement
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.load.indexes import DeferredIndexes
from yb_extract.targets.postgres.schema.parents import ParentTables
from yb_extract.targets.postgres.structure.cascades import dropped_at_source
from yb_extract.targets.postgres.structure.copied_values import CopiedValues
from yb_extract.targets.postgres.structure.links import Links, LinkStore, StructureProgress
from yb_extract.targets.postgres.structure.losses import find_attribute_loss, find_loss
from yb_extract.targets.postgres.structure.matching import HOLDS_DATA, Matching, digest
from yb_extract.targets.postgres.structure.members import dropped_attributes
from yb_extract.targets.postgres.structure.plan import Plan
from yb_extract.targets.postgres.structure.steps import Hindrance, Step, TargetFacts
from yb_extract.targets.postgres.structure.unwritten_tables import UnwrittenTables
from yb_extract.targets.postgres.structure.wanted import TABLE_FRAME, WantedStructure
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)

_DISK_FULL = "53100"
# A missing or a dependent object, which another step may see to.
_WORTH_ANOTHER_TRY = ("42", "2B", "3F", "0A")
_MOST_RUNS = 2


class Reconciler:
    """Keeps one session's links, and brings the target in line with a wanted structure."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction, self._connection = transaction, transaction.connection
        self._store = LinkStore(transaction.connection, transaction.store)
        self.followed = frozenset(kind for kind in Kind if transaction.replicat.settings.follows(kind))
        self.links: Links = {}
        self.progress = StructureProgress()
        self.hindrances: dict[str, Hindrance] = {}
        """What the last run has left undone."""
        self.present: set[str] = set()
        """The ids of the wanted objects that the last run has found on the target."""
        self._others: list[tuple[str, str, str]] | None = None
        """The other Replicats' links, once this run has needed them."""
        self._expendable: set[str] = set()
        """The ids of the target's objects that may go with an attribute, as the source's have."""
        self.has_run_ddl = False
        self.overhead_seconds = 0.0
        """How long the last run's first reading and its refused steps took, which another run repeats."""

    async def open(self) -> None:
        self.links, self.progress = await self._store.read()
        self.present = {key for key, link in self.links.items() if link.target}

    def linked_source(self, id: str) -> SchemaObject | None:
        """Return the source's object that the target's object of this id stands for, whatever their names."""
        generation = self._transaction.structures.newest.generation
        links = (link for link in self.links.values() if link.generation == generation)
        return next((link.source for link in links if link.target and link.target.id == id), None)

    async def write(self) -> None:
        """Add the changed links and the progress to the open transaction."""
        if statements := self._store.write(self.links, self.progress):
            await self._transaction.run(statements)

    async def _save(self) -> None:
        if statements := self._store.write(self.links, self.progress):
            await self._transaction.run(statements)
            await self._transaction.commit()

    async def _read(self, *structures: WantedStructure) -> Structure:
        """Read the relations that concern us, so that a lock on any other cannot hold us up.

        A linked table is also found by its OID. It may stand aside in a cycle of renames, under a name that
        no structure has, and its links must outlast that.
        """
        kinds = (*RELATIONS, Kind.SEQUENCE)
        names = {o.qualified_name for wanted in structures for o in wanted.structure if o.kind in kinds}
        names |= {copy.target for copy in self._transaction.copies.values() if copy.target}
        for target in (link.target for link in self.links.values() if link.target):
            names |= (
                {target.table or target.qualified_name} if target.table or target.kind in kinds else set()
            )
        oids = {link.target.relation_id for link in self.links.values() if link.target}
        names.update((await catalog.names_of(self._connection, oids - {0})).values())
        return await read_structure(self._connection, self._transaction.dialect, names)

    async def note_dropped_objects(self, earlier: WantedStructure, reached: Structure) -> None:
        """Note which of the target's objects the source has dropped between two structures."""
        self._expendable = dropped_at_source(earlier, reached, await self._read(earlier), self.links)

    async def run(
        self,
        wanted: WantedStructure,
        facts: TargetFacts,
        previous: WantedStructure | None = None,
        former_rules: Iterable[tuple[Name, SchemaObject]] = (),
    ) -> None:
        """Run all the steps that `facts` allow. Call it outside any transaction.

        What the target has of the `previous` structure is linked first, since a DBA may have added it late.
        """
        started, self.has_run_ddl, self._others = time.monotonic(), False, None
        actual = await self._read(wanted, *filter(None, [previous]))
        parents = ParentTables(self._transaction)
        await parents.read()
        while wanted.source is facts.reached and not facts.is_tightening:
            copies = self._transaction.copies.values()
            unwritten = UnwrittenTables(self.links, wanted, actual, copies, parents.by_oid)
            if all(
                [await self._try(step) for step in unwritten.renames()]
            ):  # none is left, or all are refused
                facts = facts.with_unwritten(unwritten.alterable())
                break
            self.has_run_ddl, actual = True, await self._read(wanted, *filter(None, [previous]))
        behind = self._awaiting_names(wanted.source, parents)
        if previous:
            renaming = behind | self._renamed_between(previous.structure, wanted.structure)
            self.links = Matching(self.links, previous, actual, self.followed, renaming).links
        matching = Matching(self.links, wanted, actual, self.followed, behind)
        matching.retire_former_rules(former_rules)
        self.overhead_seconds = time.monotonic() - started
        had_routines = any(subject.kind in ROUTINES for subject in actual)
        runs: Counter[tuple[str, ...]] = Counter()
        refused: dict[tuple[str, ...], tuple[Step, ServerError]] = {}
        done: list[Step] = []
        while True:
            plan = Plan(matching, facts)
            await self._take(matching, plan, done)
            if not had_routines and any(subject.kind in ROUTINES for subject in matching.actual):
                await self._save()
                raise Restart("the target has its first function, which needs the application's search path")
            done, planned = [], []
            for phase in plan.phases():
                planned += phase
                due = [s for s in phase if s.statements not in refused and runs[s.statements] < _MOST_RUNS]
                due = [s for s in due if s.statements and await self._is_harmless(s, wanted, facts, plan)]
                if done := await self._run_phase(due, matching, refused):
                    break
            if not done:
                break
            runs.update(step.statements for step in done)
            refused = {k: v for k, v in refused.items() if not v[1].sqlstate.startswith(_WORTH_ANOTHER_TRY)}
            if facts.blamed:
                facts = TargetFacts(**{**vars(facts), "blamed": set(facts.blamed) - {s.key for s in done}})
            self.has_run_ddl = True
            matching = Matching(self.links, wanted, await self._read(wanted), self.followed, behind)
        await self._save()
        self.hindrances = plan.hindrances
        for step in planned:
            if step.statements in refused:
                self.hindrances[step.key] = _refusal(*refused[step.statements])
            elif step.statements:
                self.hindrances.setdefault(step.key, Hindrance(step.shown, "it is not as the source has it"))

    def _awaiting_names(self, source: Structure, parents: ParentTables) -> set[int]:
        """Return the OIDs of the target's tables that have yet to get their names in the source's structure.

        Among them is one whose name another table has taken, until its source is captured again.
        """
        copies = self._transaction.copies.values()
        oids = {
            oid for oid, one in parents.by_oid.items() if one.target != one.mapped_to and not one.is_dropped
        }
        captured = {copy.provenance.relation_id for copy in copies if copy.state != TableState.NOT_CAPTURED}
        for copy in (copy for copy in copies if copy.table_oid):
            id = copy.provenance.relation_id
            is_its_copy = copy.state != TableState.NOT_CAPTURED or (copy.is_replaced and id not in captured)
            table = (
                source.objects.get(f"pg_class:{id}") if is_its_copy and not copy.layout.derivation else None
            )
            if copy.renamed_from or (table and table.qualified_name != copy.source):
                oids.add(copy.table_oid)
        return oids

    def _renamed_between(self, was: Structure, now: Structure) -> set[int]:
        """Return the OIDs of the linked tables that have another name in the later structure."""
        renamed = {
            name for name, table in was.tables.items() if now.objects.get(table.id, table).table != name
        }
        subjects = ((was.objects.get(key), link.target) for key, link in self.links.items())
        return {
            found.relation_id for subject, found in subjects if subject and found and subject.table in renamed
        }

    async def _is_harmless(self, step: Step, wanted: WantedStructure, facts: TargetFacts, plan: Plan) -> bool:
        """Tell whether a step destroys only what we wrote. Raise if not, and the next rows need the step."""
        if not step.replaces:
            return True
        loss = await self._other_source(step, step.replaces)
        if not loss and step.replaces.kind is Kind.COMPOSITE:
            link, copied = self.links.get(step.key), await self._copied_values(wanted, facts)
            source = link.source if link else None
            loss = await find_attribute_loss(self._transaction, step, source, copied, self._expendable)
        elif not loss and step.replaces.kind in HOLDS_DATA:
            loss = await find_loss(self._connection, step)
        if not loss:
            return True
        is_drop = step.action == "drop"
        reason = f"it is not {'dropped' if is_drop else 'altered'}, since {loss}"
        fix = f"remove that and start again, or run this yourself: {'; '.join(step.statements)}"
        plan.hindrances[step.key] = Hindrance(step.shown, reason, fix, is_caveat=is_drop, is_refusal=True)
        if step.label or (step.subject.kind is Kind.COMPOSITE and not is_drop):
            raise as_error(plan.hindrances[step.key], Code.TARGET_TABLE_UNSUITABLE)
        return False

    async def _copied_values(self, wanted: WantedStructure, facts: TargetFacts) -> CopiedValues:
        unmapped = {n for n, o in wanted.source.tables.items() if o.id not in wanted.structure.objects}
        return await CopiedValues.read(self._transaction, facts.streamed, unmapped)

    async def _other_source(self, step: Step, found: SchemaObject) -> str:
        """Return which Replicat has the same counterpart for another source's object, or ""."""
        link = self.links.get(step.key)
        if not link or found.parent or (step.action == "alter" and found.kind in (Kind.TABLE, Kind.DOMAIN)):
            return ""
        if self._others is None:
            self._others = await self._store.read_others()
        names = (name for name, id, source in self._others if id == found.id and source != link.source.id)
        return next((f"{name} has it for another source" for name in names), "")

    async def _take(self, matching: Matching, plan: Plan, done: list[Step]) -> None:
        """Take over a matching's links, and note in them what our last statements have made."""
        self.links, self.present = matching.links, set(matching.found)
        for step in done:
            link, found = self.links.get(step.key), matching.found.get(step.key)
            if found and step.action == "create":
                matching.retire_implied_grants(found)
            if link and found and step.action in ("create", "alter") and found.kind not in TABLE_FRAME:
                subject = matching.wanted.structure.objects[step.key]
                held = step.subject if found.kind in ROUTINES else plan.held(subject)
                accepted = digest(held, found) if differs(held, found) else ""
                self.links[step.key] = replace(link, source=held, accepted=accepted)
            elif link and step.action == "restore":
                self.links[step.key] = replace(link, access=())
            elif link and step.action == "open":
                self.links[step.key] = replace(link, is_closed=False)
        indexes = DeferredIndexes(self._connection, self._transaction.store)
        for gone in (link.target for link in matching.vanished):
            if gone and gone.kind is Kind.INDEX:
                await indexes.forget(gone.schema, gone.name)

    async def _run_phase(
        self, steps: list[Step], matching: Matching, refused: dict[tuple[str, ...], tuple[Step, ServerError]]
    ) -> list[Step]:
        """Run steps, and return those that have succeeded. What they will owe is stored first."""
        if not steps:
            return []
        before, links = dict(self.links), self.links
        for step in steps:
            links |= {key: replace(links[key], is_owed=True) for key in step.owes}
            for key, statements in step.access.items():
                if statements and key in links:
                    access = tuple(dict.fromkeys([*links[key].access, *statements]))
                    links[key] = replace(links[key], access=access)
            if step.rewinds_to:
                links[step.key] = replace(links[step.key], source=step.rewinds_to)
            if step.action == "close":
                links[step.key] = replace(links[step.key], is_closed=True)
            if step.action == "create" and step.key in matching.wanted.watched:
                link = links.get(step.key) or matching.new_link(step.subject)
                links[step.key] = replace(link, source=step.subject, is_made=True, is_owed=True)
        await self._save()
        done, failed, early = [], set[str](), dict[str, bool]()
        for place, step in enumerate(steps):
            if self._transaction.workers and self._is_plain_index(step) and step.key not in early:
                early |= await self._build_indexes([s for s in steps[place:] if s.key not in early], failed)
            if early.get(step.key):
                done.append(step)
            elif step.action == "create" and not failed.isdisjoint(step.subject.needs):
                failed.add(step.key)
            elif error := await self._attempt(step):
                refused[step.statements] = step, error
                failed |= {step.key} if step.action == "create" else set()
            else:
                done.append(step)
            if step.key in failed:
                links.pop(step.key, None)
                links |= {step.key: before[step.key]} if step.key in before else {}
        return done

    def _is_plain_index(self, step: Step) -> bool:
        """Tell whether a step only creates an index, of a table that shares none with a parent or a child."""
        table = self._transaction.tables.get(step.subject.table or ("", ""))
        is_index = step.action == "create" and step.subject.kind is Kind.INDEX and len(step.statements) == 1
        return is_index and table is not None and not table.has_relatives

    async def _build_indexes(self, steps: list[Step], failed: set[str]) -> dict[str, bool]:
        """Have the workers build those of the indexes that need no other step. Say which have succeeded."""
        assert self._transaction.workers
        missing = failed | {step.key for step in steps}
        ready = [
            step for step in steps if self._is_plain_index(step) and missing.isdisjoint(step.subject.needs)
        ]
        built = {step.key for step in await self._transaction.workers.build_indexes(ready, _run_statements)}
        return {step.key: step.key in built for step in ready}

    async def _attempt(self, step: Step) -> ServerError | None:
        """Run a step, and return the error if the server refuses it. Raise if it renames a label."""
        found = step.replaces
        if not (found and (step.label or (step.action == "alter" and found.kind is Kind.COMPOSITE))):
            return await self._try(step)
        name = sql.name(*found.qualified_name)
        dropped = () if step.label else dropped_attributes(found, step.subject).values()
        async with checksum_checks.around_type_change(self._transaction, name, step.label, dropped):
            error = await self._try(step)
            if error and step.label:
                is_passing = error.retry is Retry.ALWAYS
                raise error if is_passing else as_error(_refusal(step, error), Code.TARGET_TABLE_UNSUITABLE)
        return error

    async def _try(self, step: Step) -> ServerError | None:
        started = time.monotonic()
        try:
            await _run_statements(self._connection, step)
        except ServerError as error:
            if error.retry is Retry.ALWAYS and error.sqlstate != _DISK_FULL:
                raise
            self.overhead_seconds += time.monotonic() - started
            return error
        return None


async def _run_statements(connection: Connection, step: Step) -> None:
    for statement in step.statements:
        await run_statement(connection, statement)
        log.info("%s", statement)


def _refusal(step: Step, error: ServerError) -> Hindrance:
    reason = f"the target refuses to {step.action} it: {error.primary} ({error.sqlstate})"
    fix = f"remove that obstacle, and start again or run this yourself: {'; '.join(step.statements)}"
    is_left_over = step.action == "drop" and step.subject.kind in HOLDS_DATA
    return Hindrance(step.shown, reason, fix, is_caveat=is_left_over, is_refusal=True)


def as_error(hindrance: Hindrance, code: Code) -> YbxError:
    return YbxError(code, f"{hindrance.shown}: {hindrance.reason}", hindrance.fix)
