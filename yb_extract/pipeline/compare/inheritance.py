"""Checks that a query of a parent table reads the same partitions and children on both ends.

Each member's own rows are compared under its own name. So a parent returns the same rows if its target has
the targets of its members beneath it, and no other table that has rows. A derived table has nothing beneath
it, so it must hold its children's rows itself, unless its MAP says NOINHERIT.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.pipeline.compare import coverage
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.compare.plan import backup_name
from yb_extract.pipeline.compare.results import Problem
from yb_extract.postgres import sql
from yb_extract.postgres.errors import ServerError
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.target_table import TargetTable

_NOT_PERMITTED = "42501"


async def find_problems(
    facts: PipelineFacts, target: TargetServer, wants: Callable[[Name], bool]
) -> dict[Name, list[Problem]]:
    """Return what is wrong with each mapped table that is a parent at the source or on the target."""
    ours, theirs = facts.source_tree, facts.target_tree
    parents = {
        name: there
        for name in filter(wants, facts.listing.ids)
        if (there := facts.target_of(name))
        if ours.is_partitioned(name) or ours.children(name) or theirs.children(there)
    }
    names = {name for parent in parents for name in _targets_in(facts, parent)}
    tables, found = await catalog.read_tables(target.connection, target.dialect, names), {}
    for name, there in parents.items():
        if ours.is_partitioned(name) and facts.eligibility.tracker.doubts.get(facts.listing.ids[name]):
            continue
        parent = ParentComparison(facts, name, there, tables)
        problems = [problem for rows, problem in parent.extra_members() if await _has_rows(target, rows)]
        if problems := [*problems, *parent.problems()]:
            found[name] = problems
    return found | dict(_derived_parent_problems(facts, wants))


def _derived_parent_problems(
    facts: PipelineFacts, wants: Callable[[Name], bool]
) -> Iterator[tuple[Name, list[Problem]]]:
    """Yield each derived copy of an inheritance parent whose table lacks the rows of a delivered child."""
    ours = facts.source_tree
    for name in filter(wants, ours.tables):
        if ours.is_partitioned(name) or not facts.is_asked_for(name):
            continue
        members = list(dict.fromkeys(filter(facts.is_asked_for, ours.descendants(name))))
        for copy, route in facts.routes_of(name).items():
            if not route.is_derived or route.omits_children:
                continue
            queried = {route.target, *facts.target_tree.descendants(route.target)}
            lacking = [
                m for m in members if queried.isdisjoint(r.target for r in facts.routes_of(m).values())
            ]
            if lacking:
                yield copy, [_lacking_child(member, route.target) for member in lacking]


def _lacking_child(child: Name, target: Name) -> Problem:
    shown = display_name(*child)
    return Problem(
        f"at the source it also returns the rows of {shown}, and its derived copy does not",
        f"if it is to have only its own rows, add NOINHERIT to its MAP; or else MAP {shown} to "
        f"{display_name(*target)} too, with a constant in each table's key",
    )


async def _has_rows(target: TargetServer, rows: str) -> bool:
    """Return whether a table has rows. One that we may not read counts as having some."""
    try:
        return bool(await target.connection.query(f"SELECT 1 FROM {rows} LIMIT 1"))
    except ServerError as error:
        if error.sqlstate != _NOT_PERMITTED:
            raise
        return True


def _targets_in(facts: PipelineFacts, parent: Name) -> set[Name]:
    """Return the targets of the table and of all tables beneath it."""
    family = (parent, *facts.source_tree.descendants(parent))
    return {target for name in family if (target := facts.target_of(name))}


@dataclass
class ParentComparison:
    """Compares the members of one source table with those of its target, and writes the SQL that fixes it."""

    facts: PipelineFacts
    name: Name
    target: Name
    tables: dict[Name, TargetTable]

    def __post_init__(self) -> None:
        self._ours, self._theirs = self.facts.source_tree, self.facts.target_tree
        self._is_partitioned = self._ours.is_partitioned(self.name)

    def extra_members(self) -> Iterator[tuple[str, Problem]]:
        """Yield each member that only the target has, as SQL, with the problem to report if it has rows."""
        if self._theirs.is_partitioned(self.target) and not self._is_partitioned:
            return  # its partitions hold its own rows, and are compared as such
        members = _targets_in(self.facts, self.name)
        left_out = [name for name in self._ours.descendants(self.name) if self.facts.is_left_out(name)]
        spared = {route.target for name in left_out if (route := self.facts.replicat.routes.route(name))}
        spared |= {(self.target[0], table) for _, table in left_out}.union(left_out)
        yield from self._extra_members_under(self.target, members, spared)

    def _extra_members_under(
        self, parent: Name, members: set[Name], spared: set[Name]
    ) -> Iterator[tuple[str, Problem]]:
        for child in self._theirs.children(parent):
            if child in members or child in spared:
                continue
            holds_members = not members.isdisjoint(self._theirs.descendants(child))
            if holds_members:
                yield from self._extra_members_under(child, members, spared)
            ours, theirs = sql.name(*parent), sql.name(*child)
            is_partition = self._theirs.is_partitioned(parent)
            problem = Problem(
                f"on the target it also returns the rows of {display_name(*child)}, "
                f"which is no {'partition' if is_partition else 'child'} of it at the source",
                "take that table out, which keeps its rows",
                f"ALTER TABLE {ours} DETACH PARTITION {theirs};"
                if is_partition
                else f"ALTER TABLE {theirs} NO INHERIT {ours};",
            )
            yield (f"ONLY {theirs}" if holds_members else theirs), problem

    def problems(self) -> Iterator[Problem]:
        """Yield a problem for whatever the target lacks."""
        facts, beneath = self.facts, set(self._theirs.descendants(self.target))
        for member in coverage.members(facts, self.name, facts.target_of):
            if facts.is_asked_for(member) and not facts.target_of(member):
                shown = display_name(*member)
                message = f"at the source it also returns the rows of {shown}, which has only mapped copies"
                yield Problem(message, f"add a plain MAP for {shown}")
        lacking = {
            member: target
            for member in coverage.members(facts, self.name, facts.target_of)
            if (target := facts.target_of(member)) and member in facts.listing.ids and target not in beneath
        }
        if self._is_partitioned:
            yield from self._partition_problems(lacking)
        elif self.target in self.tables:
            yield from (self._child_problem(target) for target in lacking.values() if target in self.tables)

    def _child_problem(self, child: Name) -> Problem:
        message = f"on the target {display_name(*child)} does not inherit from it"
        if self._theirs.is_partitioned(self.target):
            return Problem(message, f"make {display_name(*self.target)} a table that is not partitioned")
        inherit = f"ALTER TABLE {sql.name(*child)} INHERIT {sql.name(*self.target)};"
        return Problem(message, "make it a child", " ".join([*self._not_nulls(child), inherit]))

    def _not_nulls(self, member: Name) -> list[str]:
        """Return SQL that gives a member its parent's NOT NULLs, which the Replicat does not create."""
        if not ((parent := self.tables.get(self.target)) and (table := self.tables.get(member))):
            return []
        required = {column.name for column in parent.columns if column.not_null}
        return [
            f"ALTER TABLE {table.sql_name} ALTER {sql.name(column.name)} SET NOT NULL;"
            for column in table.columns
            if column.name in required and not column.not_null
        ]

    def _odd_columns(self, table: Name, family: list[Name]) -> list[str]:
        """Return SQL that adds the columns which only some of a parent and its partitions have."""
        tables = (self.tables[name] for name in family if name in self.tables)
        shapes = [{c.name: c.type_name for c in found.columns if not c.is_generated} for found in tables]
        return [
            f"ALTER TABLE {sql.name(*table)} ADD IF NOT EXISTS {sql.name(column)} {type_name};"
            for column, type_name in ChainMap(*shapes).items()
            if not all(column in shape for shape in shapes)
        ]

    def _partition_problems(self, lacking: dict[Name, Name]) -> Iterator[Problem]:
        """Yield what a partitioned table lacks. An undelivered partition is reported on its own."""
        ready = {m: t for m, t in lacking.items() if t in self.tables or self._ours.is_partitioned(m)}
        statements, shown = [], display_name(*self.target)
        if self._theirs.is_partitioned(self.target):
            if not ready:
                return
            names = ", ".join(display_name(*target) for target in ready.values())
            message, fix = f"on the target it lacks the partitions {names}", "attach them"
        elif self.target in self.tables:
            message, fix = f"{shown} is not partitioned on the target", "set it aside, and create it anew"
            table = self.tables[self.target]
            statements = [f"ALTER TABLE {table.sql_name} RENAME TO {backup_name(self.target[1], table.oid)};"]
        else:
            message, fix = f"it is partitioned, and the target has no table {shown}", "create it"
        statements += self._creation(self.name, self.target)
        family = [self.target] * self._theirs.is_partitioned(self.target) + list(ready.values())
        statements += self._odd_columns(self.target, family)
        for member, target in ready.items():
            statements += [*self._creation(member, target), *self._not_nulls(target)]
            for parent in self._theirs.lineage(target)[1:2]:
                statements.append(f"ALTER TABLE {sql.name(*parent)} DETACH PARTITION {sql.name(*target)};")
            statements += self._odd_columns(target, family)
            attach = f"ATTACH PARTITION {sql.name(*target)} {self._ours.tables[member].bound}"
            statements.append(f"ALTER TABLE {sql.name(*self.target)} {attach};")
        leave_out = (
            f"keep them apart with MAPEXCLUDE {display_name(*self.name)} and a MAP for the partitions alone"
        )
        # A bound would show values of a column that is left out or masked, which the target does not get.
        is_key_withheld = self.facts.column_lists(self.name).hidden(self._ours.tables[self.name].key_columns)
        if is_key_withheld or any(self._ours.tables[member].parents != (self.name,) for member in ready):
            yield Problem(message, leave_out)
        else:
            yield Problem(message, f"{fix}, or else {leave_out}", " ".join(statements))

    def _creation(self, name: Name, target: Name) -> list[str]:
        """Return SQL that creates a partitioned table. It may be in two fixes, which run in any order."""
        if not self._ours.is_partitioned(name) or self._theirs.is_partitioned(target):
            return []
        table = self._ours.tables[name]
        if members := sorted(_targets_in(self.facts, name).intersection(self.tables) - {target}):
            generated = " INCLUDING GENERATED" if self.facts.target_dialect.has_generated_columns else ""
            columns = f"LIKE {sql.name(*members[0])}{generated}"
        else:
            withheld = self.facts.column_lists(name).withheld([column for column, _ in table.columns])
            columns = ", ".join(f"{sql.name(c)} {kind}" for c, kind in table.columns if c not in withheld)
        is_schema_known = any(schema == target[0] for schema, _ in self.tables)
        return [
            *([] if is_schema_known else [f"CREATE SCHEMA IF NOT EXISTS {sql.name(target[0])};"]),
            f"CREATE TABLE IF NOT EXISTS {sql.name(*target)} ({columns}) PARTITION BY {table.partition_key};",
        ]
