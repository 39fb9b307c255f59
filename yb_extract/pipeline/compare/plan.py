"""Decides which of a table's columns are compared, how, and what a difference in them means."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from msgspec.structs import replace

from yb_extract.mapping.table_mapping import keeps_generated
from yb_extract.model.layout import Column, display_name
from yb_extract.model.records import Change, Row
from yb_extract.pipeline.compare.facts import GeneratedColumn, PipelineFacts
from yb_extract.pipeline.compare.hashes import HashQueries, amount, float_bits
from yb_extract.pipeline.compare.results import Key, Problem
from yb_extract.postgres import numerics, sql
from yb_extract.postgres.catalog.char_types import CharType
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.mapped_tables import MappedTable
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.schema.ddl_plan import Retype
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.trail.state import Table

_FLOATS = ("real", "double precision")
_KEEPING_TEXT = ("text", "character varying", "bigint", "integer", "smallint")
# The OIDs of bool, bytea, the integers, the floats, date, the timestamps, numeric and uuid.
_SIMPLE_TYPES = {16, 17, 20, 21, 23, 700, 701, 1082, 1114, 1184, 1700, 2950}
_TEXT_TYPES = {25, 1043}
_INTEGER_TYPES = {20, 21, 23}


class Footprint(NamedTuple):
    """What one change writes in a copy."""

    keys: set[Key]
    columns: Collection[str] | None
    """The columns of an update in place, or None if the change may add or remove the rows."""
    is_complete: bool = True
    """False if the change may also write a key that the trail does not show."""


def images(change: Change) -> tuple[Row, Row]:
    """Return what is known of the row before and after a change. Each image completes the other."""
    before, after = change.before or {}, change.after or {}
    return after | before, before | after


@dataclass(frozen=True)
class Explanations:
    """What explains a copy's differences, apart from changes in flight."""

    keeps_rows: bool
    """Whether IGNOREDELETES or IGNORETRUNCATES explains the rows that only the target has."""
    caveats: list[str]
    """The reasons why rows may differ by design.

    Such rows look like lost ones, so they count as differences.
    """
    unrepairable: dict[str, Problem] = field(default_factory=dict)
    """The columns that a reload cannot put right, each with the problem if it differs."""

    @classmethod
    def of(cls, table: Table, *, keeps_rows: bool = False) -> Self:
        """Return what follows from the Extract's switches in force. `keeps_rows` follows from the MAP's."""
        caveats = [
            f"IGNORE{op.upper()}S leaves out changes" for op in ("insert", "update") if op in table.skipped
        ]
        caveats += ["FILTERTABLE leaves out transactions"] if "transaction" in table.skipped else []
        return cls(keeps_rows or table.layout.keeps_rows, caveats)


@dataclass(frozen=True)
class TablePlan:
    """Says how one table is compared."""

    source: HashQueries
    target: HashQueries
    unsent: tuple[str, ...]
    """Generated columns that the stream does not carry. Any change of a row may change them."""
    explanations: Explanations
    problems: list[Problem]
    """The problems that exist whatever the rows contain."""
    trimmed_key: tuple[str, ...] = ()
    """The key columns that are read without their trailing zeros, which the trail may have."""

    def footprint(self, change: Change) -> Footprint:
        rows = images(change)
        for row in rows:
            row.update({n: numerics.trimmed_text(text) for n in self.trimmed_key if (text := row.get(n))})
        keys = {tuple(map(row.get, self.source.key)) for row in rows}
        is_in_place = change.op == "update" and len(keys) == 1
        return Footprint(keys, {*(change.after or ()), *self.unsent} if is_in_place else None)


def plan_table(
    facts: PipelineFacts,
    pair: MappedTable,
    table: TargetTable,
    condition: str | None,
    key: tuple[str, ...] = (),
    left_out: Collection[str] = (),
) -> TablePlan:
    """Plan the comparison of a table. `condition` is the publication's row filter, if it has one.

    A mapped copy may be matched by another `key` than its own, and may have columns that are `left_out`.
    """
    layout = pair.copy.layout
    linked = {name: there for name, there in bound_columns(pair.copy, table).items() if name not in left_out}
    lists = facts.column_lists(pair.source.name)
    unsent = {
        column.name: column
        for column in facts.generated.get(pair.source.relation_id, [])
        if not pair.derived
        and column.name not in linked
        and keeps_generated(column.name, column.inputs, lists.lets_through)
    }
    linked |= {c.name: c for c in table.columns if c.name in unsent and c not in linked.values()}
    columns = [column for column in layout.columns if column.name not in left_out]
    columns += (Column(c.name, c.type_oid, -1, c.type_name) for c in unsent.values())
    key = key or pair.route.mapping(layout).key or layout.column_names

    ours, theirs, problems, explanations = {}, {}, [], Explanations.of(pair.source)
    for column in columns:
        name, there = column.name, linked.get(column.name)
        if there is None:
            problems.append(_not_generated(facts, table, unsent[name], None))
            continue
        if expressions := _expressions(facts, column, there):
            ours[name], theirs[there.name] = expressions
        elif column.type_oid in facts.unlike_money:
            problems.append(_other_amounts(facts, column))
        if problem := _why_reload_cannot_fix(facts, table, unsent.get(name, column), there):
            explanations.unrepairable[name] = problem

    our_chars = {c.name: facts.char_types.get(c.type_oid) for c in columns}
    their_chars = {c.name: c.char_type for c in table.columns}
    their_columns, their_key = (tuple(linked[name].name for name in names) for names in (linked, key))
    binary = {
        column.name: column.type_oid in _TEXT_TYPES
        for column in columns
        if column.name in linked and column.name not in ours
        for types in [{column.type_oid, linked[column.name].type_oid}]
        if types <= _TEXT_TYPES or (len(types) == 1 and types <= _SIMPLE_TYPES)
    }
    their_binary = {linked[name].name: is_text for name, is_text in binary.items()}
    is_integer = len(key) == 1 and key[0] in binary and linked[key[0]].type_oid in _INTEGER_TYPES
    our_texts, their_texts = printed_chars(our_chars), printed_chars(their_chars)
    trimmed = [c.name for c in columns if c.name in linked and _ignores_zeros(facts, c, linked[c.name])]
    for name in trimmed:
        our_texts[name] = numerics.trimmed_sql(sql.name(name))
        their_texts[linked[name].name] = numerics.trimmed_sql(sql.name(linked[name].name))
    return TablePlan(
        source=HashQueries(tuple(linked), key, condition, ours, our_texts, binary, is_integer),
        target=HashQueries(their_columns, their_key, None, theirs, their_texts, their_binary, is_integer),
        unsent=tuple(unsent),
        explanations=explanations,
        problems=problems,
        trimmed_key=tuple(name for name in key if name in trimmed and name not in ours),
    )


def printed_chars(types: dict[str, CharType | None]) -> dict[str, str]:
    return {name: char_type.printed(sql.name(name)) for name, char_type in types.items() if char_type}


def _ignores_zeros(facts: PipelineFacts, column: Column, there: TargetColumn) -> bool:
    """Tell whether the column is a `numeric` whose trailing zeros one of the servers may have dropped."""
    is_padded_alike = column.type_name == there.type_name and numerics.declares_scale(there.type_name)
    may_trim = facts.eligibility.dialect.trims_numerics or facts.target_dialect.trims_numerics
    return may_trim and there.base_type == "numeric" and not is_padded_alike


def _expressions(facts: PipelineFacts, column: Column, there: TargetColumn) -> tuple[str, str] | None:
    """Return what the source and the target compare in place of the column, if its own text would mislead.

    Where the types differ, the source converts each value as the Replicat does, and says whether that
    changes it in a way that is not allowed. Such a value never compares equal to the target's.
    """
    ours, theirs, kind = sql.name(column.name), sql.name(there.name), there.plain_type
    if money := facts.unlike_money.get(column.type_oid):
        is_money = column.type_name == there.base_type == "money"
        return (amount(ours, money[0].decimals), amount(theirs, money[1].decimals)) if is_money else None
    conversion, is_changed = Conversion(column, replace(there, type_name=kind, base_type=kind)), ""
    # A trail of release 0.1.0 does not say what a domain stands for, and a type's name may be unknown.
    is_same_type = (column.plain_type or column.type_name) in ("", kind, there.type_name)
    keeps_text = there.base_type in _KEEPING_TEXT and not conversion.may_change_values
    if not (is_same_type or keeps_text or "." in kind):  # the source may lack a type that has a schema
        printed = chars.printed(ours) if (chars := facts.char_types.get(column.type_oid)) else ours
        text = f"(CASE WHEN num_nulls({ours}) = 0 THEN concat({printed}) END)"
        ours, is_changed = f"{text}{conversion.detour}::{kind}", conversion.changes(text)
        if "ROUNDING" in facts.replicat.settings.allowed:  # which lets a long value lose only blanks
            is_changed = conversion.changes(f"rtrim({text})") if conversion.cuts else "false"
    prints_alike = (
        facts.eligibility.dialect.prints_shortest_floats == facts.target_dialect.prints_shortest_floats
    )
    if not prints_alike and kind.removesuffix("[]") in _FLOATS:
        ours, theirs = (float_bits(value, is_array=kind.endswith("[]")) for value in (ours, theirs))
    elif not is_changed:
        return None
    elif _ignores_zeros(facts, column, there):
        ours, theirs = numerics.trimmed_sql(ours), numerics.trimmed_sql(theirs)
    return f"ROW({is_changed or 'false'}, {ours})::text", f"ROW(false, {theirs})::text"


def _why_reload_cannot_fix(
    facts: PipelineFacts, table: TargetTable, column: Column | GeneratedColumn, there: TargetColumn
) -> Problem | None:
    """Return the reason why the column may differ again after any load, if there is one."""
    if column.type_oid in facts.unlike_money:
        return _other_amounts(facts, column)
    if isinstance(column, GeneratedColumn):
        return _not_generated(facts, table, column, there)
    alter = f"{table.alter(there)} ALTER {sql.name(there.name)}"
    shown, repair = display_name(there.name), "and then compare with --repair"
    if there.is_generated:
        message = f"the target generates {shown} itself, and so does not take the source's values"
        return Problem(message, f"make it a plain column, {repair}", f"{alter} DROP EXPRESSION;")
    keeps_text = there.base_type in _KEEPING_TEXT or there.type_name == "numeric"
    is_allowed = "ROUNDING" in facts.replicat.settings.allowed
    if Conversion(column, there).may_change_values and not (keeps_text or is_allowed):
        return Problem(
            f"{shown} is {there.type_name} on the target, which may change a value of {column.type_name}",
            f"give it the source's type, {repair}; if the type is not the cause, `reload` the table",
            Retype(alter, sql.name(there.name), there, column.type_name).by_cast + ";",
        )
    return None


def _not_generated(
    facts: PipelineFacts, table: TargetTable, column: GeneratedColumn, there: TargetColumn | None
) -> Problem:
    """Return the problem of a generated column that the target lacks, or in which it has other values."""
    shown, name = display_name(column.name), sql.name(column.name)
    if there is None:
        message = f"the target lacks the generated column {shown}"
    elif there.is_generated:
        message = f"the target generates other values in {shown}"
    else:
        message = f"the source generates {shown} and does not send it, and the target holds other values"
    leave_out = "leave it out with COLS in the Extract's TABLE statement"
    if not facts.target_dialect.has_generated_columns:
        return Problem(message, f"this target cannot generate a column, so {leave_out}")
    alter, statements = table.alter(there), []
    if there:
        statements.append(f"{alter} RENAME {name} TO {backup_name(column.name, there.attnum)};")
    definition = f"{name} {column.type_name} GENERATED ALWAYS AS ({column.expression}) STORED"
    statements.append(f"{alter} ADD IF NOT EXISTS {definition};")
    return Problem(message, f"generate it as the source does, or else {leave_out}", " ".join(statements))


def _other_amounts(facts: PipelineFacts, column: Column | GeneratedColumn) -> Problem:
    """Return the problem of a column whose money the two servers read as different amounts."""
    ours, theirs = facts.unlike_money[column.type_oid]
    return Problem(
        f"{display_name(column.name)} holds other amounts of money: lc_monetary gives it {ours.decimals} "
        f"decimals at the source ({ours.locale}), and {theirs.decimals} on the target ({theirs.locale})",
        "give the target the source's setting, which changes how all money in that database reads",
        f"ALTER DATABASE {sql.name(facts.target_database)} SET lc_monetary = {sql.literal(ours.locale)};",
    )


def backup_name(name: str, number: int) -> str:
    """Return the quoted name under which a fix keeps a table or column that it replaces."""
    return sql.name(name.encode()[:40].decode(errors="ignore") + f"_old_{number}")
