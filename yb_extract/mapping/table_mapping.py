"""Compiles what a TABLE or MAP statement says for one layout, so that no row needs the statement again."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from yb_extract.mapping.errors import RowNotMapped
from yb_extract.mapping.expressions.compiler import Compiled, compile_expression
from yb_extract.mapping.expressions.header import Header, Use
from yb_extract.mapping.expressions.terms import BOOLEAN, NO_TRANSACTION, NUMERIC, Transaction, type_of
from yb_extract.mapping.keys import matching_key
from yb_extract.mapping.output_columns import (
    FIRST_ASSIGNED_ATTNUM,
    Output,
    changes_between,
    output_columns,
    output_key,
)
from yb_extract.mapping.row_mapper import OPS, RowMapper, Test
from yb_extract.mapping.row_rules import NO_RULES, RowRules
from yb_extract.model.layout import Column, Layout
from yb_extract.model.names import Name
from yb_extract.model.records import Boundary, ChangeOp, damaged_row
from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import MALFORMED_ROW

_NONE: Mapping[Any, Any] = MappingProxyType({})


def keeps_generated(name: str, inputs: Iterable[str], lets_through: Callable[[str], bool]) -> bool:
    """Tell whether a copy gets a generated column. It is left out with any column that it is made from."""
    return all(map(lets_through, (name, *inputs)))


def _nullable(column: Column) -> Column:
    """Return a history's column. It has a domain's base type, since a domain may refuse NULL."""
    if column.plain_type not in ("", column.type_name):
        column = replace(column, type_name=column.plain_type, plain_type="")
    return replace(column, not_null=False, default=None)


class TableMapping:
    """The rows, the columns and the key that a TABLE or MAP statement gives a table with one source layout.

    It is the only place that applies a filter or a COLMAP, for the stream, for loads and for `compare`.
    `ColumnLists.narrow` makes one for a TABLE statement, and `Route.mapping` for a MAP. It keeps the change
    that it is mapping, so two threads cannot share one.
    """

    _described: tuple[Layout | None, Name, tuple[str, ...]] = None, ("", ""), ()

    def __init__(
        self,
        source: Layout,
        key_columns: tuple[str, ...] = (),
        withheld: Collection[str] = (),
        *,
        rules: RowRules = NO_RULES,
        renames: Mapping[str, str] = _NONE,
        converts: Mapping[ChangeOp, ChangeOp] = _NONE,
        is_history: bool = False,
    ) -> None:
        """Compile the rules, or raise if they do not fit the layout.

        `renames` is from `follow_renames`. `converts` changes an operation after the filters and the COLMAP
        have seen it. A history's key may come from the header.
        """
        self.source = source
        self.key = self.source_key = matching_key(source, key_columns)
        """KEYCOLS where a unique index backs them, and otherwise the table's own key."""
        self.transforms = bool(rules or converts or is_history)
        self.outputs: Sequence[Output] = ()
        """The result's columns, if it `transforms`."""
        self._tests: list[Test] = []
        self._withheld, self._is_history = withheld, is_history
        if not self.transforms:
            return
        self._header = header = Header(source)
        self._tests = [
            Test(each, compile_expression(each.test, each.clause, header, renames, BOOLEAN))
            for each in rules.filters
        ]
        self.outputs = output_columns(rules, header, renames)
        assigned = {each.target for each in rules.assignments}
        asked = [name if name in assigned else renames.get(name, name) for name in key_columns]
        self.key, self.source_key = output_key(source, self.outputs, asked, is_history=is_history)
        self._mapper = RowMapper(header, self._tests, self.outputs, self.key, converts)
        self._reads_header = "header" in self.uses

    @property
    def _expressions(self) -> list[Compiled]:
        return [test.expression for test in self._tests] + [
            o.expression for o in self.outputs if o.expression
        ]

    @property
    def reads(self) -> frozenset[str]:
        """The source columns that filters and computed columns read."""
        return frozenset(name for expression in self._expressions for name in expression.reads)

    def reads_as(self, earlier: "TableMapping") -> bool:
        """Tell whether the rules find the same values as under the layout before this one.

        No row changes when another column takes a dropped one's name, or when a type becomes citext.
        """
        changes = self.source.changes
        dropped = {change.column for change in changes if change.kind == "drop"}
        renamed = {change.was: change.column for change in changes if change.kind == "rename"}
        inputs = earlier._inputs()
        followed = {renamed.get(name, name): kind for name, kind in inputs.items()}
        return dropped.isdisjoint(inputs) and followed == self._inputs()

    def _inputs(self) -> dict[str, object]:
        """Return the source columns that the rules use, each with the type that expressions see in it."""
        reads = self.reads
        copied = [o.origin for o in self.outputs if (o.column.attnum or 0) >= FIRST_ASSIGNED_ATTNUM]
        types = {column.name: type_of(column) for column in self.source.columns if column.name in reads}
        seen = {name: (NUMERIC if t.kind == "number" else t.column, t.fold) for name, t in types.items()}
        return {**dict.fromkeys(filter(None, copied)), **seen}

    @property
    def filter_reads(self) -> frozenset[str]:
        return frozenset(name for test in self._tests for name in test.expression.reads)

    @property
    def uses(self) -> frozenset[Use]:
        return frozenset(use for expression in self._expressions for use in expression.uses)

    @property
    def constants(self) -> dict[str, str | None]:
        """The text of each column that has one value in all rows."""
        fixed = [o for o in self.outputs if o.is_repeatable and not o.reads]
        return {o.column.name: self._mapper.constant(o.expression) for o in fixed if o.expression}

    @property
    def selects_events(self) -> bool:
        """Whether a filter judges changes and not rows, so that the source's rows do not determine a copy."""
        return any(test.selects_events for test in self._tests)

    @cached_property
    def output(self) -> Layout:
        """The layout of the result. Unless it `transforms`, its `key` is still the source's."""
        if not self.transforms:
            return self._without_withheld()
        source, columns = self.source, [output.column for output in self.outputs]
        if self._is_history:
            columns = list(map(_nullable, columns))
        columns = [replace(c, not_null=True) if c.name in self.key else c for c in columns]
        output = replace(source, columns=tuple(columns), key=self.key)
        if output.columns == source.columns and not self._is_history:
            return output
        numbers = {column.name: column.attnum for column in source.columns}
        copied = {numbers[each.origin]: each.column.attnum or 0 for each in self.outputs if each.origin}
        unique_keys = tuple(
            tuple(copied.get(attnum, 0) for attnum in unique) for unique in source.unique_keys
        )
        unique_keys = () if self._is_history else unique_keys
        return replace(output, changes=(), unique_keys=unique_keys, generated=(), generated_from=())

    def output_after(self, previous: Layout) -> Layout:
        """Return `output`, with the changes that lead to it from the previous layout's."""
        return replace(self.output, changes=tuple(changes_between(previous, self.output, self.source)))

    def apply(
        self,
        batch: RowBatch,
        transaction: Transaction | Boundary = NO_TRANSACTION,
        layout: Layout | None = None,
    ) -> list[RowBatch]:
        """Filter and map a batch, into batches of `layout` or else `output`. Rows keep their positions."""
        if not self.transforms:
            return [batch]
        layout = layout or self.output
        if self._described[0] is not layout:
            self._described = layout, layout.qualified_name, layout.column_names
        header, is_load = self._header, batch.op == "load"
        header.transaction = transaction
        mapped = self._mapper.line if is_load else self._mapper.message
        results: list[RowBatch] = []
        run: list[bytes] = []
        index = 0
        try:
            for index, row in enumerate(batch.rows):
                if self._reads_header:
                    header.position = batch.position_of(index)
                if (result := mapped(row)) is None:
                    run = []
                elif run and (is_load or result[0] == run[0][0]):
                    run.append(result)
                else:
                    run, op = [result], batch.op if is_load else OPS[result[0]]
                    position = batch.position_of(index) if index else batch.position
                    results.append(
                        RowBatch(op, position, layout, self._described[1], self._described[2], run)
                    )
        except RowNotMapped as error:
            error.locate(batch.position_of(index))
            raise
        except MALFORMED_ROW as error:
            raise damaged_row(batch.position_of(index), self.source, error) from error
        return results

    def apply_message(self, message: bytes) -> bytes | None:
        """Filter and map one pgoutput message. An update may become an insert or a delete."""
        return self._mapper.message(message) if self.transforms else message

    def apply_lines(self, lines: Iterable[bytes]) -> list[bytes]:
        """Filter and map lines of COPY text, given without their line breaks."""
        mapped = map(self._mapper.line, lines) if self.transforms else lines
        return [line for line in mapped if line is not None]

    def _without_withheld(self) -> Layout:
        source, withheld = self.source, self._withheld
        if not withheld:
            return source
        generated = {}
        for name, attnums in zip(source.generated, source.generated_from, strict=False):
            inputs = [column.name for column in source.columns if column.attnum in attnums]
            if keeps_generated(name, inputs, lambda used: used not in withheld):
                generated[name] = attnums
        columns = tuple(column for column in source.columns if column.name not in withheld)
        return replace(
            source, columns=columns, generated=(*generated,), generated_from=(*generated.values(),)
        )
