"""Runs the steps of a cut-over in their order.

The seal is the one step that cannot be taken back. Every step before it may be repeated or abandoned with
the application still on the source, and every step after it is repeated by the next run.

The source counts as quiet from the first barrier to the last. Rows and sequences are read between the two,
and the last is passed while we hold the Replicat's row on the target, so it cannot commit until it is sealed.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.errors import Code, Problems, YbxError
from yb_extract.extract.group import ExtractGroup
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.pipeline.compare.facts import PipelineFacts, read_facts
from yb_extract.pipeline.cutover import after_seal, barrier, groups, schema
from yb_extract.pipeline.cutover.fallback import Fallback
from yb_extract.pipeline.cutover.open_writers import read_open_writers
from yb_extract.pipeline.cutover.proof import RowProof
from yb_extract.pipeline.cutover.reverse_files import ReverseNames
from yb_extract.pipeline.cutover.schema_changes import sealed_objects
from yb_extract.pipeline.cutover.sequences import SequencePlan, move_sequences, plan_sequences
from yb_extract.pipeline.cutover.settings import SessionSettings, setting_notes, setting_problems
from yb_extract.pipeline.cutover.steps import Step, StepLog, counted
from yb_extract.pipeline.cutover.structure import StructureVerdict, judge_structure
from yb_extract.postgres.source_server import SourceServer
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.postgres.checkpoint import SEALED, CheckpointStore
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.cutover_state import (
    CutoverState,
    CutoverStore,
    Seal,
    SealedTable,
    proof_reader,
)
from yb_extract.targets.postgres.load.paging import count_rows
from yb_extract.trail.file import newest_header
from yb_extract.trail.reader_checkpoints import save_reader_checkpoint


@dataclass(frozen=True)
class CutoverOptions:
    """What the command was asked to do."""

    is_dry_run: bool = False
    prepares: bool = False
    has_fallback: bool = False
    quiet_seconds: float = 1
    accepted: tuple[str, ...] = ()
    """The names of the objects whose differences are not to refuse the cut-over."""


@dataclass
class Cutover:
    """One run up to the seal. A dry run goes on after a problem, so that it can list them all."""

    replicat: ReplicatGroup
    extract: ExtractGroup
    source: SourceServer
    target: TargetServer
    options: CutoverOptions
    state: CutoverState
    log: StepLog

    def __post_init__(self) -> None:
        self._problems: list[YbxError] = []
        self._fallback: Fallback | None = None

    async def run(self) -> Seal | None:
        """Return the seal, or None after a dry run or `--prepare`."""
        options, pair = self.options, [self.extract, self.replicat]
        await self._introduce()
        position = await barrier.read_position(self.replicat, self.target)
        self._cursor = barrier.TrailCursor(self.replicat, position)
        if not options.is_dry_run:
            held = self.state.proof.position if self.state.proof else position
            save_reader_checkpoint(self.replicat.trail, proof_reader(self.replicat.name), held)
        can_compare = not options.is_dry_run or all(group.is_running for group in pair)
        async with groups.running(
            self.log, [self.extract, self.replicat] if can_compare else []
        ) as self._groups:
            if can_compare:
                await self._catch_up()
            else:
                self.log.note("A dry run starts no group, so it has not looked at the rows or their changes.")
            facts = await self._read_facts()
            self._tables = {facts.listing.ids[name]: name for name in schema.copied_tables(facts)}
            sequences = await plan_sequences(facts, self.source, self.target)
            if not options.prepares:
                await self._check_quiet(sequences, reads_trail=can_compare)
                self._stop_at_problems()
            views = await self._check_target(facts, sequences)
            self._stop_at_problems()
            proof = await self._compare(facts) if can_compare else None
            if self._problems:
                raise Problems(self._problems)
            if options.is_dry_run or proof is None:
                return None
            await self._refresh(views)
            return None if options.prepares else await self._hand_over(facts, sequences, proof)

    def _stop_at_problems(self) -> None:
        if self._problems and not self.options.is_dry_run:
            raise Problems(self._problems)

    def _judge(self, step: Step, problems: list[YbxError], outcome: str) -> None:
        self._problems += problems
        step.ok, step.outcome = not problems, counted(len(problems), "problem") if problems else outcome

    async def _read_facts(self) -> PipelineFacts:
        end, _ = await asyncio.to_thread(self.extract.registered_trail)
        facts = await read_facts(self.replicat, self.extract, end, self.source, self.target)
        schema.require_plain_copies(facts)
        return facts

    async def _store(self, state: CutoverState) -> None:
        await CutoverStore(self.target.connection, self.replicat.name).write(state)
        self.state = state

    async def _introduce(self) -> None:
        source = self.source
        self.log.say(f"From  {source.dialect}, database {source.identity.database} at {source.control.node}")
        self.log.say(f"To    {self.target} at {self.target.connection.node}")
        self._name_uncopied("Tables", schema.uncopied_tables(await self._read_facts()), self.log.say)
        if not (self.options.is_dry_run or self.options.prepares):
            self.log.confirm(f"This seals {self.replicat.name}, which then never delivers again.")

    def _name_uncopied(self, kind: str, names: Iterable[Name], show: Callable[[str], None]) -> None:
        if shown := [display_name(*name) for name in names]:
            self.log.report.not_copied += shown
            show(f"{kind} that are not copied: {', '.join(shown)}")

    async def _catch_up(self) -> None:
        with self.log.step("Catch up") as step:
            await self._groups.wait(barrier.catch_up(self.replicat, self.target, self._cursor))
            step.outcome = f"{self.replicat.name} has all that the source has committed"

    async def _open_writers(self) -> list[YbxError]:
        return await read_open_writers(
            self.source.control, self.source.dialect, self.source.role, self._tables
        )

    async def _source_writes(self, sequences: SequencePlan, *, reads_trail: bool = True) -> list[YbxError]:
        """Return the signs of a write since the last barrier.

        Open transactions are looked for first, so one that commits meanwhile is in the trail.
        """
        problems = await self._open_writers() + await sequences.find_moved(self.source.control)
        if reads_trail and (writes := await self._groups.wait(self._cursor.pass_barrier())):
            tables = (
                f"{display_name(*name)} ({barrier.describe_writes(writes[name])})" for name in sorted(writes)
            )
            message = f"the source is still being written: {', '.join(tables)}"
            problems.insert(
                0, YbxError(Code.SOURCE_IN_USE, message, "stop the application, and run this again")
            )
        return problems

    async def _check_quiet(self, sequences: SequencePlan, *, reads_trail: bool) -> None:
        with self.log.step("Quiet") as step:
            await asyncio.sleep(self.options.quiet_seconds)
            outcome = (
                "no write, no open transaction" if reads_trail else "no open transaction, no moving sequence"
            )
            self._judge(step, await self._source_writes(sequences, reads_trail=reads_trail), outcome)

    async def _check_target(self, facts: PipelineFacts, sequences: SequencePlan) -> list[schema.ViewPair]:
        """Check all that needs no rows, and return the materialized views that are to be refreshed."""
        with self.log.step("Schema") as step:
            connections = self.source.control, self.target.connection
            verdict, accepted = await self._judge_structure(facts), self.options.accepted
            views = await schema.filled_views(facts, *connections, verdict.target)
            ours, theirs = [await SessionSettings.read(connection) for connection in connections]
            for note in (*verdict.notes, *setting_notes(ours, theirs)):
                self.log.note(note)
            self._name_uncopied("Sequences", sequences.not_copied, self.log.note)
            tables = counted(len(self._tables), "table")
            problems = [*schema.view_problems(views, self.target.role, accepted), *sequences.problems]
            problems += await schema.large_object_problems(self.source.control, accepted)
            problems += setting_problems(ours, theirs, accepted)
            problems += await schema.disabled_check_problems(facts, *connections)
            problems += await schema.locale_problems(*connections, accepted)
            problems += schema.partial_copy_problems(facts, accepted)
            problems += verdict.problems or sequences.unpaired
            if self.options.prepares:  # so that a missing right is known before the night
                problems += [
                    error for error in await self._open_writers() if error.code != Code.SOURCE_IN_USE
                ]
            self._judge(
                step,
                problems,
                f"{tables} and {counted(len(sequences.sources), 'sequence')} fit",
            )
        if self.options.has_fallback:
            with self.log.step("Way back") as step:
                try:
                    self._fallback = await Fallback.plan(
                        facts, self.target, writes_files=not self.options.is_dry_run
                    )
                    problems = await self._fallback.find_problems(facts, self.source, self.target)
                except YbxError as error:
                    problems = error.each
                names = ReverseNames.of(self.replicat.name)
                self._judge(step, problems, f"{names.extract} and {names.replicat} can be registered")
        return [view for view in views if view.target.is_owned]

    async def _judge_structure(self, facts: PipelineFacts) -> StructureVerdict:
        verdict = await judge_structure(facts, self.source, self.target, self.options.accepted)
        self.log.report.sql = verdict.sql
        if verdict.problems and (cause := self._cursor.structure.problem):
            # The Replicat may only be waiting for the structure, so the differences are not listed.
            extract, name = self.extract.name, self.replicat.name
            message = (
                f"the target's schema differs, and {name} cannot complete it while {extract} does not know "
                f"the source's structure: {cause}"
            )
            fix = f"remove that cause, which {extract}'s log may explain, and run this again"
            if verdict.sql:
                fix += f"; or run dirrpt/{name}-cutover.sql on the target"
            verdict.problems = [YbxError(Code.TARGET_NOT_READY, message, fix)]
        return verdict

    async def _compare(self, facts: PipelineFacts) -> RowProof:
        options, had_proof = self.options, self.state.proof is not None
        with self.log.step("Rows") as step:
            proof = RowProof(facts, self.source, self.target)
            await proof.read_tables()
            for name, refusal in ({} if options.is_dry_run else await proof.watch_target()).items():
                self.log.note(
                    f"No proof is kept for {display_name(*name)}, which cannot be watched: {refusal.primary}."
                )
            await proof.compare(self.state.proof, self.log.comparing, counts_rows=options.prepares)
            if proof.new_proof and not options.is_dry_run:
                await self._store(replace(self.state, proof=proof.new_proof))
                save_reader_checkpoint(
                    self.replicat.trail, proof_reader(self.replicat.name), proof.new_proof.position
                )
            full, report = proof.compared_in_full, self.log.report
            report.compared_in_full, report.compared_keys = (
                [display_name(*r.name) for r in full],
                proof.compared_keys,
            )
            rows = sum(result.source_rows or 0 for result in full)
            parts = [f"{counted(rows, 'row')} of {counted(len(full), 'table')}"] if full else []
            parts += [f"{counted(proof.compared_keys, 'row')} changed since the proof"] if had_proof else []
            self._judge(step, proof.problems(), f"equal: {', and '.join(parts)}")
        if not (had_proof or options.prepares):
            command = f"yb-extract cutover {self.replicat.name} --prepare"
            self.log.note(
                f"Every row was compared. `{command}`, run while the application works, shortens that."
            )
        return proof

    async def _refresh(self, views: list[schema.ViewPair]) -> None:
        """Refresh each view, unless we have done so, and nobody has since on either side."""
        if not views:
            return
        with self.log.step("Views") as step:
            source, target = (
                (self.source.control, self.source.dialect),
                (self.target.connection, self.target.dialect),
            )
            at_source = {v.target.oid: await schema.read_stamp(*source, v.source) for v in views}

            async def stamp(view: schema.MaterializedView) -> str:
                return (
                    at_source[view.oid] and f"{at_source[view.oid]}, {await schema.read_stamp(*target, view)}"
                )

            stamps = dict.fromkeys(at_source, "") | self.state.view_stamps
            due = [
                v.target
                for v in views
                if not stamps[v.target.oid] or await stamp(v.target) != stamps[v.target.oid]
            ]
            if due and self.options.prepares:  # the target must have the rows behind those stamps
                await self._groups.wait(barrier.catch_up(self.replicat, self.target, self._cursor))
            await schema.refresh_views(self.target.connection, due)
            stamps |= {view.oid: await stamp(view) for view in due}
            await self._store(replace(self.state, view_stamps=stamps))
            step.outcome = f"{len(due):,} of {counted(len(views), 'materialized view')} refreshed"

    async def _hand_over(self, facts: PipelineFacts, sequences: SequencePlan, proof: RowProof) -> Seal:
        with self.log.step("Sequences") as step:
            moved, cached = await move_sequences(sequences, self.target)
            step.outcome = f"{moved:,} moved forward, {len(sequences.pairs) - moved:,} far enough already"
        # On the way back, what this server has cached was never used on the other one.
        if cached and not await after_seal.forward_cutovers(self.source.control, self.replicat.name):
            self.log.note(
                f"If anything has called nextval on the target, its session may still cache old values of "
                f"{counted(len(cached), 'sequence')}, such as {display_name(*cached[0])}. Close such "
                "sessions; under YugabyteDB's ysql_sequence_cache_method=server, restart their T-Servers."
            )
        if self._fallback:
            with self.log.step("Register") as step:
                for name in proof.tables.keys() - proof.rows.keys():
                    proof.rows[name] = await count_rows(self.target, proof.tables[name])
                await self._store(replace(self.state, has_begun_fallback=True))
                await self._fallback.register({facts.listing.ids[name]: name for name in proof.tables})
                step.outcome = f"{self._fallback.extract.name} captures the target from here on"
        with self.log.step("Seal") as step:
            seal = await self._seal(step, facts, sequences, proof)
            after_seal.report_seal(seal, self.log)
            await after_seal.finish(self.replicat, self.extract, self.target, seal, self.log)
        return seal

    async def _seal(self, step: Step, facts: PipelineFacts, sequences: SequencePlan, proof: RowProof) -> Seal:
        # The trail does not show all DDL at the source, and none on the target.
        verdict = await self._judge_structure(facts)
        connection, store = (
            self.target.connection,
            CheckpointStore(self.target.connection, self.replicat.name),
        )
        await connection.query(f"BEGIN; {store.lock_claim()}")
        problems = await self._source_writes(sequences)
        # The comparison excuses a row only for a change after the first barrier, which is a problem already.
        problems = problems or verdict.problems or await self._target_writes(proof, store)
        self._judge(step, problems, f"{self.replicat.name} will never deliver again")
        if problems:
            await connection.query("ROLLBACK")
            raise Problems(problems)
        assert self._cursor.position, "a table that was compared has a record in the trail"
        tables = tuple(
            SealedTable(name, table.name, proof.rows.get(name)) for name, table in proof.tables.items()
        )
        trail_id = newest_header(self.replicat.settings.trail).trail_id
        reverse = self._fallback.replicat.name if self._fallback else ""
        seal = Seal(time.time(), self.source.identity, trail_id, self._cursor.position, tables, reverse)
        if self._fallback:
            routes = self._fallback.replicat.routes
            seal = replace(seal, objects=sealed_objects(verdict.source, verdict.target, routes))
        await self._store(CutoverState(seal=seal))
        await connection.query(f"{store.write_claim(SEALED)}; COMMIT")
        return seal

    async def _target_writes(self, proof: RowProof, store: CheckpointStore) -> list[YbxError]:
        """Return the signs that the target is no longer as it was compared, or is not complete."""
        position = await barrier.read_position(self.replicat, self.target)
        has_gone_back = not (position and proof.new_proof and position >= proof.new_proof.position)
        if (
            has_gone_back
            or any(r.rows_in_flight for r in proof.results)
            or await barrier.owes_indexes(self.target, store)
        ):
            message = f"{self.replicat.name} has not finished its work on the target"
            return [
                YbxError(Code.TARGET_NOT_READY, message, "see `yb-extract info NAME`, and run this again")
            ]
        return await proof.find_target_writes()
