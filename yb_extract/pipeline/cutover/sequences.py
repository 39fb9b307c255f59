"""Pairs each of the source's sequences with the target's, and moves those forward.

A sequence's `last_value` covers every value that a session or a T-Server has cached, so it is a safe place
to go on from.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.cutover.schema import copied_tables, excluded_kinds, target_names
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.postgres.source_server import SourceServer
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.connection import TargetServer

_SEQUENCES_IN_A_QUERY = 200
SequenceValues = dict[Name, tuple[int, bool]]
"""The `last_value` and `is_called` of each sequence."""


class SequenceUse(Struct, frozen=True):
    """A column that owns a sequence, or takes its values from one."""

    table: Name
    column: str
    is_owner: bool


class CatalogSequence(Struct, frozen=True):
    """A sequence, as either server's catalog shows it."""

    name: Name
    type_name: str
    start: int
    increment: int
    minimum: int
    maximum: int
    cache: int
    cycles: bool
    may_read: bool
    may_set: bool
    is_owned: bool
    uses: tuple[SequenceUse, ...]

    @property
    def sql_name(self) -> str:
        return sql.name(*self.name)

    @property
    def options(self) -> str:
        limits = f"MINVALUE {self.minimum} MAXVALUE {self.maximum} START {self.start}"
        return f"INCREMENT {self.increment} {limits} CACHE {self.cache} {'' if self.cycles else 'NO '}CYCLE"


async def _read_sequences(connection: Connection) -> list[CatalogSequence]:
    return await connection.fetch(
        f"""SELECT json_build_array(n.nspname, c.relname) AS name,
                format_type(seqtypid, -1) AS type_name, seqstart AS start, seqincrement AS increment,
                seqmin AS minimum, seqmax AS maximum, seqcache AS cache, seqcycle AS cycles,
                has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS may_read,
                has_table_privilege(c.oid, 'UPDATE') AS may_set, pg_has_role(c.relowner, 'USAGE') AS is_owned,
                (SELECT coalesce(json_agg(found), '[]') FROM (
                    SELECT json_build_array(s.nspname, t.relname) AS table, attname AS column,
                           bool_or(is_owner) AS is_owner
                    FROM (SELECT refobjid, refobjsubid, true FROM pg_depend
                          WHERE (classid, objid) = ('pg_class'::regclass, c.oid) AND refclassid = classid
                          UNION ALL SELECT adrelid, adnum, false
                          FROM pg_depend JOIN pg_attrdef d ON classid = 'pg_attrdef'::regclass
                                                          AND objid = d.oid
                          WHERE (refclassid, refobjid) = ('pg_class'::regclass, c.oid)
                          UNION ALL SELECT attrelid, attnum, false  -- by a domain's default
                          FROM pg_depend JOIN pg_attribute ON classid = 'pg_type'::regclass
                                                          AND objid = atttypid
                          WHERE (refclassid, refobjid) = ('pg_class'::regclass, c.oid)
                         ) AS used(relation, place, is_owner)
                    JOIN pg_attribute ON (attrelid, attnum) = (relation, place)
                    JOIN pg_class t ON t.oid = relation JOIN pg_namespace s ON s.oid = t.relnamespace
                    GROUP BY s.nspname, t.relname, attname
                    ORDER BY s.nspname, t.relname, attname) AS found) AS uses
            FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname <> '{SCHEMA}' AND n.nspname !~ '^pg_' ORDER BY n.nspname, c.relname""",
        CatalogSequence,
    )


async def read_values(connection: Connection, sequences: list[CatalogSequence]) -> SequenceValues:
    """Read where the sequences stand, except those that we may not read."""
    values, readable = {}, [sequence for sequence in sequences if sequence.may_read]
    for first in range(0, len(readable), _SEQUENCES_IN_A_QUERY):
        some = enumerate(readable[first : first + _SEQUENCES_IN_A_QUERY], first)
        selects = (f"SELECT {place}, last_value, is_called FROM {one.sql_name}" for place, one in some)
        for place, last, is_called in await connection.query(" UNION ALL ".join(selects)):
            values[readable[int(place or 0)].name] = int(last or 0), is_called == "t"
    return values


@dataclass
class SequencePlan:
    """Which sequence is to follow which, and what stands in the way."""

    sources: list[CatalogSequence] = field(default_factory=list)
    pairs: list[tuple[CatalogSequence, CatalogSequence]] = field(default_factory=list)
    not_copied: list[Name] = field(default_factory=list)
    problems: list[YbxError] = field(default_factory=list)
    unpaired: list[YbxError] = field(default_factory=list)
    """An error for each sequence that has none to move. The comparison of structures usually says more."""
    values: SequenceValues = field(default_factory=dict)
    """Where the source's sequences stood when the plan was made."""

    async def find_moved(self, source: Connection) -> list[YbxError]:
        """Return an error if a sequence has moved at the source since the plan was made."""
        now = await read_values(source, self.sources)
        moved = ", ".join(display_name(*name) for name in now if now[name] != self.values[name])
        fix = "stop whatever takes values from them, and run this again"
        return [YbxError(Code.SOURCE_IN_USE, f"these sequences still move: {moved}", fix)] if moved else []


async def plan_sequences(facts: PipelineFacts, source: SourceServer, target: TargetServer) -> SequencePlan:
    """Pair the sequences. One that a copied column uses goes by that column, and any other by its name."""
    copied, plan = copied_tables(facts), SequencePlan()
    ours = await _read_sequences(source.control)
    theirs = {sequence.name: sequence for sequence in await _read_sequences(target.connection)}
    used = {copied[use.table] for sequence in ours for use in sequence.uses if use.table in copied}
    tables = await catalog.read_tables(target.connection, target.dialect, used)
    columns = {(name, column.name) for name, table in tables.items() for column in table.columns}
    by_column: defaultdict[tuple[Name, str], list[tuple[CatalogSequence, SequenceUse]]] = defaultdict(list)
    for sequence in theirs.values():
        for use in sequence.uses:
            by_column[use.table, use.column].append((sequence, use))

    is_excluded = Kind.SEQUENCE in excluded_kinds(facts)
    for sequence in ours:
        uses = {
            use: copied[use.table] for use in sequence.uses if (copied.get(use.table), use.column) in columns
        }
        names = target_names(facts, copied, sequence.name)
        names += [(table[0], sequence.name[1]) for table in uses.values()]
        is_of_other_table = not uses and any(use.is_owner for use in sequence.uses)
        if not names or is_of_other_table or facts.is_left_out(sequence.name):
            plan.not_copied.append(sequence.name)
            continue
        plan.sources.append(sequence)
        found: dict[Name, CatalogSequence] = {}
        for use, table in uses.items():
            there = by_column[table, use.column]
            there = [entry for entry in there if len(there) == 1 or entry[0].name[1] == sequence.name[1]]
            found |= {other.name: other for other, _ in there}
        named = next((theirs[name] for name in names if name in theirs), None)
        if named and not any(use.is_owner for use in named.uses if found):
            found[named.name] = named
        plan.pairs += [(sequence, other) for other in found.values()]
        if not found and not is_excluded:
            message = f"the target lacks the sequence {display_name(*names[0])}"
            statement = f"CREATE SEQUENCE {sql.name(*names[0])} AS {sequence.type_name} {sequence.options};"
            plan.unpaired.append(YbxError(Code.TARGET_NOT_READY, message, statement))
    plan.values = await read_values(source.control, plan.sources)
    plan.problems += [_denied("source", source.role, s, "SELECT") for s in plan.sources if not s.may_read]
    for sequence, other in plan.pairs:
        plan.problems += _judge(sequence, other, plan.values.get(sequence.name), target.role)
    return plan


def _denied(side: str, role: str, sequence: CatalogSequence, rights: str) -> YbxError:
    grantee, verb = sql.name(role), "read" if rights == "SELECT" else "read and set"
    return YbxError(
        Code.PRIVILEGE_MISSING,
        f"on the {side}, {role} may not {verb} the sequence {display_name(*sequence.name)}",
        f"GRANT USAGE ON SCHEMA {sql.name(sequence.name[0])} TO {grantee}; "
        f"GRANT {rights} ON SEQUENCE {sequence.sql_name} TO {grantee};",
    )


def _judge(
    ours: CatalogSequence, theirs: CatalogSequence, value: tuple[int, bool] | None, role: str
) -> Iterator[YbxError]:
    """Yield the reasons why the target's sequence cannot go on where the source's stands."""
    if not (theirs.may_read and theirs.may_set):
        yield _denied("target", role, theirs, "SELECT, UPDATE")
    last, is_called = value or (theirs.start, False)
    following = min(max(last + is_called * ours.increment, ours.minimum), ours.maximum)
    fits = all(theirs.minimum <= number <= theirs.maximum for number in (last, following))
    if not fits or (ours.increment, ours.cycles) != (theirs.increment, theirs.cycles):
        restart = "" if fits and ours.increment * theirs.increment > 0 else " RESTART"
        yield YbxError(
            Code.TARGET_NOT_READY,
            f"on the target, the sequence {display_name(*theirs.name)} has another step, range or CYCLE",
            f"ALTER SEQUENCE {theirs.sql_name} AS {ours.type_name} {ours.options}{restart};",
        )


async def move_sequences(plan: SequencePlan, target: TargetServer) -> tuple[int, list[Name]]:
    """Move each target sequence to its source's value, unless it is further already.

    Return how many moved, and those of which a session may still have cached lower values. A cycling sequence
    has no order, so it always takes the source's value.
    """
    before = await read_values(target.connection, [theirs for _, theirs in plan.pairs])
    statements = []
    for ours, theirs in plan.pairs:
        (last, is_called), step = plan.values[ours.name], ours.increment
        behind = "<>" if ours.cycles else "<" if step > 0 else ">"
        statements.append(
            f"""SELECT setval({sql.literal(theirs.sql_name)}::regclass, '{last}'::bigint, {is_called})
                FROM {theirs.sql_name}
                WHERE last_value::numeric + is_called::int * '{step}'::numeric
                    {behind} '{last + is_called * step}'::numeric"""
        )
    counts = await target.connection.execute(";".join(statements).encode()) if statements else []
    moved, cached = [theirs for (_, theirs), count in zip(plan.pairs, counts, strict=True) if count], []
    is_cluster = target.dialect.has_gflags  # where ysql_sequence_cache_minval overrides CACHE
    for sequence in (one for one in moved if before[one.name][1] and (one.cache > 1 or is_cluster)):
        # Unlike setval, this makes sessions drop their cached values. On YugabyteDB it reaches only those of
        # our node, and no T-Server's cache (yugabyte-db issues 16225 and 16497).
        if sequence.is_owned:
            await target.connection.query(f"ALTER SEQUENCE {sequence.sql_name} CACHE {sequence.cache}")
        if is_cluster or not sequence.is_owned:
            cached.append(sequence.name)
    return len(moved), cached
