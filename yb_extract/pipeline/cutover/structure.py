"""Compares the target with the source's live catalog, and decides which differences refuse a cut-over.

The trail is not used, since it may leave out what the application needs.
"""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from yb_extract.errors import Code, YbxError
from yb_extract.fs import file_errors, remove_file, replace_file
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import CONSTRAINTS, INDEXED, ROUTINES, Kind, SchemaObject, Structure
from yb_extract.pipeline.compare import coverage
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.cutover.columns import holds_all, misplaced_columns
from yb_extract.pipeline.cutover.owner_rights import read_other_roles, with_owner_rights
from yb_extract.pipeline.cutover.schema import copied_tables, excluded_kinds
from yb_extract.pipeline.cutover.steps import counted
from yb_extract.postgres.source_server import SourceServer
from yb_extract.postgres.structure.clauses import alter_column
from yb_extract.postgres.structure.comparison import Difference, State
from yb_extract.postgres.structure.reader import read_structure
from yb_extract.postgres.structure.repair import Step
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.diff.expectation import ANY_NAME, expect
from yb_extract.targets.postgres.diff.target_diff import TargetDiff, compare_target
from yb_extract.targets.postgres.diff.trail_diff import refuses_inserts
from yb_extract.targets.postgres.mapped_tables import MappedTable, read_mapped_tables
from yb_extract.targets.postgres.schema.differences import own_unique_indexes

_MOST_SHOWN = 20
_UNNOTICED = (Kind.COMMENT, Kind.STATISTICS, Kind.DEFAULT_PRIVILEGES)
_FOR_A_DBA = (Kind.EXTENSION, Kind.OTHER)
"""The kinds that we may be unable to create, while the DBA of a PostgreSQL server always can."""


@dataclass
class StructureVerdict:
    """What the comparison means for a cut-over."""

    source: Structure
    target: Structure
    problems: list[YbxError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sql: list[str] = field(default_factory=list)
    """The statements that remove the problems, in order."""


async def judge_structure(
    facts: PipelineFacts, source: SourceServer, target: TargetServer, accepted: Collection[str]
) -> StructureVerdict:
    """Compare the two catalogs. The SQL goes to files too, since a terminal would break its lines."""
    live, copied = await read_structure(source.control, source.dialect), copied_tables(facts)
    found = await read_structure(target.connection, target.dialect)

    def is_left_out(name: Name) -> bool:
        return not facts.target_of(name) if name[1] == ANY_NAME else facts.is_left_out(name)

    expectation = expect(
        live, found, facts.replicat.routes, copied, is_left_out, list(_withheld(facts, live, copied))
    )
    roles = await read_other_roles(target.connection) - {source.role}
    expectation = with_owner_rights(expectation, found, roles)
    pairs = await read_mapped_tables(facts.replicat, target, coverage.comparable_tables(facts))
    diff = await compare_target(target, expectation, found, pairs)
    judge = _Judge(facts, diff, pairs, source.role)
    groups: defaultdict[str, list[Difference]] = defaultdict(list)
    for one in diff.repair.differences:
        excuse = judge.excuse(one) or ("Accepted" if _label(diff, one) in accepted else "")
        groups[excuse].append(one)
    refusing = groups.pop("", [])
    relaxed = [one for one in refusing if (one.subject.kind, one.state) == (Kind.COLUMN, State.EXTRA)]
    needed = diff.repair.with_prerequisites(one for one in refusing if one not in relaxed)
    steps = diff.repair.steps(needed)
    steps += (
        Step(d, f"{alter_column(d.subject)} DROP NOT NULL") for d in relaxed if not d.subject.is_inherited
    )

    name, verdict = facts.replicat.name, StructureVerdict(live, found, sql=[step.sql for step in steps])
    path = _write_script(facts, "cutover", list(diff.script(steps)))
    if listed := diff.listed([*needed, *relaxed]):
        verdict.problems = [_problem(diff, one, steps) for one in listed[:_MOST_SHOWN]]
        fix = f"run {path} on the target, which has all the SQL" if steps else ""
        if not facts.replicat.settings.ddl:
            fix += f"{'; or ' * bool(fix)}add DDL INCLUDE ALL to {name}'s file, and it keeps a twin by itself"
        options = dict.fromkeys(f"--accept {shlex.quote(_label(diff, one))}" for one in listed[:_MOST_SHOWN])
        fix += f"{'; or ' * bool(fix)}go on without each that does no harm: {' '.join(options)}"
        message = f"the application would miss or trip over {counted(len(listed), 'object')} on the target"
        verdict.problems.append(YbxError(Code.TARGET_NOT_READY, message, fix))
    verdict.problems += islice(_order_problems(diff, accepted), _MOST_SHOWN)
    owners = [one for one in groups.pop(_Judge.OWNER, []) if one not in needed]
    later = [
        *diff.script(diff.repair.steps([one for one in owners if one.found])),
        *(f"{s};" for s in diff.after_seal),
    ]
    path = _write_script(facts, "after-seal", later)
    if diff.after_seal:
        verdict.notes.append(
            f"{path} has the SQL to make triggers or rules fire for replicas, as the source's do."
        )
    if owners := diff.listed(owners):
        verdict.notes.append(
            f"The target has other owners for {counted(len(owners), 'object')}. If the application relies on "
            f"being the owner, run {path} there after the seal, and before it starts."
        )
    for excuse, some in groups.items():
        if listed := diff.listed(one for one in some if one not in needed):
            shown = [
                one.message + (f" ({why})" if (why := diff.repair.obstacles.get(one)) else "")
                for one in listed
            ]
            more = f"; and {len(shown) - _MOST_SHOWN:,} more" if shown[_MOST_SHOWN:] else ""
            verdict.notes.append(f"{excuse}: {'; '.join(shown[:_MOST_SHOWN])}{more}.")
    verdict.notes += _stale_bodies(diff)
    return verdict


def _order_problems(diff: TargetDiff, accepted: Collection[str]) -> Iterator[YbxError]:
    for table, message in misplaced_columns(diff.comparison):
        if (label := f"{display_name(*table.qualified_name)}:order") not in accepted:
            fix = "give the target's table the source's order; or, if the application names its columns in "
            fix += f"every INSERT and SELECT, go on: --accept {shlex.quote(label)}"
            yield YbxError(Code.TARGET_NOT_READY, message, fix)


def _label(diff: TargetDiff, one: Difference) -> str:
    """Return the name by which `--accept` knows a difference, such as `public.orders.total_check`."""
    subject = one.subject
    structure = diff.comparison.wanted if one.wanted else diff.comparison.found
    names = [subject.name]
    while subject.parent:
        subject = structure.objects[subject.parent]
        names.insert(0, subject.name)
    if subject.kind is Kind.OTHER:
        return subject.name
    return display_name(*filter(None, [subject.schema, *names]))


def _withheld(facts: PipelineFacts, live: Structure, copied: dict[Name, Name]) -> Iterator[str]:
    """Yield the ids of the columns that the Extract's lists leave out."""
    for name in copied.keys() & live.tables.keys():
        columns = live.parts(live.tables[name], Kind.COLUMN)
        withheld = facts.column_lists(name).withheld([column.name for column in columns])
        yield from (column.id for column in columns if column.name in withheld)


def _problem(diff: TargetDiff, one: Difference, steps: list[Step]) -> YbxError:
    """Return the error for a difference. Its fix is its SQL, if that fits on a line."""
    fix = "".join(f"{step.sql}; " for step in steps if step.difference is one).rstrip()
    message = one.message + (", and would refuse writes" if one.state is State.EXTRA else "")
    if reason := diff.repair.obstacles.get(one):
        message, fix = f"{message}: {reason}", "correct that on the target"
    return YbxError(Code.TARGET_NOT_READY, message, fix if fix.isprintable() else "")


def _write_script(facts: PipelineFacts, purpose: str, lines: list[str]) -> Path:
    """Write the script, or remove that of an earlier run. Return its path within the home."""
    home, path = facts.replicat.home.path, Path("dirrpt", f"{facts.replicat.name}-{purpose}.sql")
    with file_errors("write", home / path):
        if lines:
            (home / path).parent.mkdir(exist_ok=True)
            replace_file(home / path, "\n".join([*lines, ""]).encode(), owned_like=home)
        elif (home / path).exists():
            remove_file(home / path)
    return path


def _stale_bodies(diff: TargetDiff) -> Iterator[str]:
    wanted, pairs = diff.comparison.wanted, diff.comparison.pairs
    for id, name in diff.expectation.stale_bodies.items():
        bodies = (o.definition.partition("\nAS ")[2] for o in (wanted.objects[id], pairs.get(id)) if o)
        if len(set(bodies)) == 1:
            routine = wanted.describe(wanted.objects[id])
            yield f"The body of {routine} names {name}, which a MAP renames. Test it."


class _Judge:
    """Decides whether the application would notice a difference."""

    OWNER = "Other owners"

    def __init__(
        self, facts: PipelineFacts, diff: TargetDiff, pairs: list[MappedTable], source_role: str
    ) -> None:
        self._diff, self._source_role = diff, source_role
        self._wanted, self._found = diff.comparison.wanted, diff.comparison.found
        self._pairs = {pair.route.target: pair for pair in pairs}
        self._excluded = excluded_kinds(facts)
        self._copied_columns = {o.id for o in diff.comparison.pairs.values() if o.kind is Kind.COLUMN}

    def excuse(self, one: Difference) -> str:
        """Return the heading under which a difference is only shown, or nothing if it refuses."""
        subject, obstacle = one.subject, self._diff.repair.obstacles.get(one)
        if one.state is State.EXTRA:
            return "" if self._refuses_writes(subject) else "The target's own"
        if self._is_excluded(one):
            return "Left out by EXCLUDE OBJTYPE"
        is_replaced = one.state is State.CHANGED and obstacle and obstacle.endswith("made anew")
        is_for_dba = subject.kind in _FOR_A_DBA and not self._diff.comparison.dialect.has_gflags
        if obstacle and not (is_replaced or is_for_dba) and subject.kind is not Kind.POLICY:
            return "Not possible on the target"
        if subject.kind is Kind.OWNER:
            return "" if self._lends_rights(subject) else self.OWNER
        return "" if self._is_noticed(one) else "Other differences"

    def _is_excluded(self, one: Difference) -> bool:
        subject = one.subject
        if (subject.kind, one.state) == (Kind.TABLE, State.CHANGED):
            return Kind.POLICY in self._excluded
        kinds = {
            subject.kind,
            *(self._wanted.objects[id].kind for id in subject.needs if id not in self._diff.comparison.pairs),
        }
        return not kinds.isdisjoint(self._excluded)

    def _is_noticed(self, one: Difference) -> bool:
        subject = one.subject
        if (
            one.state is State.RENAMED
        ):  # a name can be in a query, as in ON CONFLICT ON CONSTRAINT, but rarely is
            return subject.kind is Kind.COLUMN
        if one.state is State.TUNED or subject.kind in _UNNOTICED:
            return False
        if subject.kind is Kind.COLUMN and one.found:
            collations = {column.options.get("collation") for column in (subject, one.found)}
            return len(collations) > 1 or not holds_all(one.found.definition, subject.definition)
        if subject.kind is Kind.GRANT:
            whole = self._wanted.objects[subject.parent]
            # A sequence that a column owns has its table's owner.
            [holder] = self._wanted.parts(whole, Kind.OWNED_BY) or [whole]
            there = self._diff.comparison.pairs.get(
                f"pg_class:{holder.relation_id}" if holder.table else whole.id
            )
            owners = [owner.definition for owner in self._found.parts(there, Kind.OWNER)] if there else []
            is_default = (whole.kind, whole.name, subject.name) == (Kind.SCHEMA, "public", "public")
            return not is_default and subject.name not in (self._source_role, *owners)
        return True

    def _lends_rights(self, owner: SchemaObject) -> bool:
        """Tell whether an object runs with its owner's rights, so that another could show more rows."""
        whole = self._wanted.objects[owner.parent]
        if whole.kind in ROUTINES:
            return " SECURITY DEFINER" in whole.definition.partition("\nAS ")[0]
        tables = self._wanted.with_needs([whole]) if whole.kind is Kind.VIEW else []
        return any("row_security" in table.options for table in tables)

    def _refuses_writes(self, extra: SchemaObject) -> bool:
        """Tell whether something that only the target has could refuse a write that the source accepts."""
        pair = self._pairs.get(extra.table or ("", ""))
        key = pair.copy.layout.key if pair else ()
        if extra.kind is Kind.COLUMN:
            return refuses_inserts(self._found, extra)
        if extra.kind is Kind.NOT_NULL:
            return extra.column_names[0] not in key
        if extra.kind is Kind.POLICY:
            return "AS RESTRICTIVE" in extra.definition
        if extra.kind in (Kind.GENERATED, Kind.DOMAIN_CHECK) or (extra.kind, extra.definition) == (
            Kind.IDENTITY,
            "ALWAYS",
        ):
            return True
        if self._copied_columns.isdisjoint(extra.needs) or extra.kind not in CONSTRAINTS | INDEXED:
            return False
        if extra.kind in (Kind.CHECK, Kind.FOREIGN_KEY, Kind.EXCLUSION):
            return True
        own = own_unique_indexes(pair.copy, pair.table, key) if pair and pair.table else ()
        return any(index.name == extra.name for index in own)
