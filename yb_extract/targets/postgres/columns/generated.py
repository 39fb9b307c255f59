"""Gives a target table the source's generated columns, which the stream does not carry.

They are bound by name, since one that is set aside comes back with another number. On partitions the first
copy to see a change makes it through the root, and the others find it made.
"""

import logging

from msgspec.structs import replace

from yb_extract.model.layout import display_name
from yb_extract.model.structure import Kind, SchemaObject
from yb_extract.model.structure_text import is_same_sql
from yb_extract.postgres import sql
from yb_extract.postgres.structure.statements import create
from yb_extract.targets.postgres.columns import dependents
from yb_extract.targets.postgres.columns.obstacles import Obstacles
from yb_extract.targets.postgres.columns.source_objects import generated_definition
from yb_extract.targets.postgres.columns.state import GeneratedBinding
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.schema.ddl_plan import name_aside
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction

log = logging.getLogger(__name__)

_DROPS_EXPRESSIONS_SINCE = 13


class GeneratedColumns:
    """Follows the generated columns of one copy."""

    def __init__(
        self, transaction: TargetTransaction, obstacles: Obstacles, copy: TableCopy, table: TargetTable
    ) -> None:
        self._transaction, self._obstacles = transaction, obstacles
        self._copy, self._name = copy, table.name
        self._source = obstacles.source.newest
        self._bindings = copy.columns.generated

    @property
    def _table(self) -> TargetTable:
        return self._transaction.tables[self._name]

    def _column(self, name: str) -> TargetColumn | None:
        return next((column for column in self._table.columns if column.name == name), None)

    async def _run(self, statement: str) -> bool:
        """Run a statement, and return whether the server took it. The rows are right without it."""
        if refusal := await self._obstacles.attempt(self._copy, statement, self._table.display_name):
            log.warning("%s", refusal)
        await self._obstacles.reread(self._table)
        return not refusal

    async def make_way(self) -> None:
        """Retire each generated column whose name the layout gives to another, plain column."""
        attnums = {column.name: column.attnum for column in self._copy.layout.columns}
        for binding in list(self._bindings):
            if attnums.get(binding.name) not in (None, binding.source_attnum):
                await self._retire(binding)
        for name in self._unbound_namesakes():
            await self._keep(name)

    def _unbound_namesakes(self) -> list[str]:
        """Return the generated columns that have no binding yet, and are not the layout's of their name.

        The layout's is another if it is written elsewhere, or has another type. Otherwise the source may
        only have dropped the expression.
        """
        unbound = set(self._copy.once_generated) - {binding.name for binding in self._bindings}
        bound = bound_columns(self._copy, self._table)
        return [
            sent.name
            for sent in self._copy.layout.columns
            if sent.name in unbound and (there := self._column(sent.name)) and there.is_generated
            if bound.get(sent.name) != there or sent.type_name != there.type_name
        ]

    async def follow(self, *, may_build: bool) -> None:
        """Retire the generated columns that the source no longer has. With `may_build`, follow the others."""
        theirs = self._obstacles.source.table(self._copy)
        if not (theirs and self._transaction.dialect.has_generated_columns):
            return
        columns = self._source.parts(theirs, Kind.COLUMN)
        wanted = {c.name: c for c in columns if self._source.parts(c, Kind.GENERATED)}
        for binding in list(self._bindings):
            await self._retire_if_due(binding, wanted)
        if not may_build:
            return
        while any([await self._rename(binding) for binding in self._bindings]):
            pass
        aside = {
            item.subject.name for item in self._copy.columns.set_aside if item.subject.kind is Kind.COLUMN
        }
        for name in self._copy.layout.generated:
            if name in wanted.keys() - aside:
                await self._provide(wanted[name])

    def _source_column(self, binding: GeneratedBinding) -> SchemaObject | None:
        is_same_generation = binding.generation == self._source.generation
        return self._source.objects.get(binding.source_id) if is_same_generation else None

    async def _retire_if_due(self, binding: GeneratedBinding, wanted: dict[str, SchemaObject]) -> None:
        column = self._source_column(binding)
        if binding.name in wanted or (column and column.name in wanted):
            return
        is_left_out = binding.source_id in self._source.unrecorded or (
            binding.generation != self._source.generation and self._source.has_left_out
        )
        if is_left_out:  # it goes on being computed, so that it keeps no value of an excluded column
            # The binding stays, since the column may come back with another expression.
            if self._copy.columns.problems.pop(binding.name, None):
                self._transaction.changed.add(self._copy.source)
        elif not (column and column.name == binding.name):
            await self._retire(binding)
        elif not ((there := self._column(binding.name)) and there.is_generated):
            self._unbind(binding)  # the layout that sends it has dropped its expression

    def _unbind(self, binding: GeneratedBinding) -> None:
        self._bindings.remove(binding)
        self._copy.columns.problems.pop(binding.name, None)
        self._transaction.changed.add(self._copy.source)

    async def _retire(self, binding: GeneratedBinding) -> None:
        await self._keep(binding.name)
        self._unbind(binding)

    async def _keep(self, name: str) -> None:
        """Keep a column that the source has dropped like any other: nullable, and no longer written."""
        there, copy = self._column(name), self._copy
        if there and not self._is_written(there):
            alter = f"{self._table.alter(there)} ALTER {sql.name(there.name)}"
            if there.is_generated and self._transaction.dialect.major >= _DROPS_EXPRESSIONS_SINCE:
                await self._run(f"{alter} DROP EXPRESSION")
            if there.not_null:
                await self._run(f"{alter} DROP NOT NULL")
            copy.kept[there.attnum] = there.name
            self._transaction.changed.add(copy.source)

    def _is_written(self, column: TargetColumn) -> bool:
        """Tell whether the copy writes a column, or a relative that has given the name to a new one does."""
        table = self._table
        is_shared = table.has_relatives and not column.is_generated
        return column.attnum in {binding.attnum for binding in self._copy.bindings} or any(
            binding.attnum == theirs.attnum and member.alter(theirs) == table.alter(column)
            for other, member in (self._transaction.members(table) if is_shared else ())
            for theirs in member.columns
            if theirs.name == column.name
            for binding in other.bindings
        )

    async def _free(self, name: str) -> bool:
        """Rename aside a kept column that has this name. Return whether the name is free."""
        if (there := self._column(name)) and there.attnum in self._copy.kept:
            aside = name_aside(name, there.attnum)
            await self._run(f"{self._table.alter(there)} RENAME {sql.name(name)} TO {sql.name(aside)}")
        return not self._column(name)

    async def _rename(self, binding: GeneratedBinding) -> bool:
        column, there = self._source_column(binding), self._column(binding.name)
        if not column or column.name == binding.name or column.name not in self._copy.layout.generated:
            return False
        if there and there.is_generated:
            renaming = f"{self._table.alter(there)} RENAME {sql.name(there.name)} TO {sql.name(column.name)}"
            if not (await self._free(column.name) and await self._run(renaming)):
                return False
        binding.name = column.name
        self._transaction.changed.add(self._copy.source)
        return True

    async def _provide(self, column: SchemaObject) -> None:
        """Add a column, or give it the source's new expression. Another that the DBA gave it is a problem."""
        copy, definition = self._copy, generated_definition(self._source, column)
        binding = next((b for b in self._bindings if b.name == column.name), None) or self._bind_outdated(
            column
        )
        is_changed = binding and not is_same_sql(binding.definition, definition)
        if is_changed and self._has_inputs(column) and not self._computes(column.name, definition):
            await self._express_anew(column)
        if not self._computes(column.name) and self._has_inputs(column) and await self._free(column.name):
            await self._add(column)
        if (is_changed or not binding) and await self._differs(column, is_suspect=bool(binding)):
            shown = display_name(column.name)
            copy.columns.problems[column.name] = (
                f"its generated column {shown} has another expression at the source; "
                f"give it that, or drop it to have it added again: {definition}"
            )
            self._transaction.changed.add(copy.source)
        elif self._computes(column.name):
            new = self._new_binding(column, definition)
            if copy.columns.problems.pop(column.name, None) or new != binding:
                self._bindings[:] = [*(other for other in self._bindings if other is not binding), new]
                self._transaction.changed.add(copy.source)

    def _new_binding(self, column: SchemaObject, definition: str) -> GeneratedBinding:
        return GeneratedBinding(
            column.name, column.id, column.columns[0], self._source.generation, definition
        )

    def _bind_outdated(self, column: SchemaObject) -> GeneratedBinding | None:
        """Bind a premade column that has an earlier expression of the source's, so that it is followed."""
        if not ((there := self._column(column.name)) and there.is_generated):
            return None
        definition = f"{there.type_name} AS {there.expression}"
        if not self._obstacles.source.has_computed(self._copy, column.name, definition):
            return None
        self._bindings.append(binding := self._new_binding(column, definition))
        self._transaction.changed.add(self._copy.source)
        return binding

    def _computes(self, name: str, definition: str = "") -> bool:
        if not ((there := self._column(name)) and there.is_generated):
            return False
        return not definition or is_same_sql(f"{there.type_name} AS {there.expression}", definition)

    async def _differs(self, column: SchemaObject, *, is_suspect: bool) -> bool:
        """Tell whether the target lacks the source's expression. For a suspect, other text is proof enough.

        Releases print some expressions differently, so the target compares them, as GROUP BY must.
        """
        there, [rule] = self._column(column.name), self._source.parts(column, Kind.GENERATED)
        if self._computes(column.name, generated_definition(self._source, column)):
            return False
        if is_suspect or not (there and there.is_generated and self._has_inputs(column)):
            return is_suspect
        theirs, ours = (f"({text})::{there.type_name}" for text in (rule.definition, there.expression))
        probe = f"SELECT {theirs} FROM {self._table.only_name} WHERE false GROUP BY {ours}"
        return bool(await self._obstacles.attempt(self._copy, probe, self._table.display_name))

    def _has_inputs(self, column: SchemaObject) -> bool:
        """Tell whether the expression's column names mean the same on the target, at our position."""
        [rule] = self._source.parts(column, Kind.GENERATED)
        inputs = [self._source.objects[id] for id in rule.needs if id != column.id]
        bound, sent = bound_columns(self._copy, self._table), self._copy.layout.columns
        names = {c.attnum: bound[c.name].name for c in sent if c.name in bound}
        return all(names.get(c.columns[0]) == c.name for c in inputs if c.kind is Kind.COLUMN)

    async def _add(self, column: SchemaObject) -> None:
        table = self._table
        if column.is_inherited and table.parents and not table.is_partition:
            return  # the parent's copy adds it
        await self._obstacles.source.provide_for(column)
        added = replace(column, table=table.root if table.is_partition else table.name, is_inherited=False)
        await self._run(create(self._source, added, self._transaction.dialect)[0])

    async def _express_anew(self, column: SchemaObject) -> None:
        """Drop the column and add it again. Before PostgreSQL 17 there is no other way."""
        if (there := self._column(column.name)) and there.is_generated:
            structure = await self._obstacles.read(self._table)
            columns = dependents.family_columns(structure, self._table, there)
            await self._obstacles.set_aside(self._copy, structure, columns)
            await self._obstacles.put_back(self._copy, may_stop=True)
