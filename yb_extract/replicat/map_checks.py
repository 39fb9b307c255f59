"""What `check` says about derived tables whatever the target, and the rows that `check --sample` shows."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from yb_extract.errors import Code
from yb_extract.errors.findings import Finding, warning
from yb_extract.mapping.derived_table import DerivedTable
from yb_extract.mapping.errors import RowNotMapped
from yb_extract.mapping.expressions.terms import Transaction
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.records import Boundary, Row, micros_from_time
from yb_extract.model.row_batch import RowBatch
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.trail import TableEvent, TrailReader

_SAMPLE_ROWS = 3
_SEARCH_SECONDS = 10


def judge(table: DerivedTable) -> Iterator[Finding]:
    """Yield why a MAP does not fit its table, or what its copy will lack."""
    name, target = table.source.name, display_name(*table.route.target)
    if table.error:
        yield Finding("error", table.error, stops=True)
        return
    rules = [rule.rows for rule in table.route.rules]
    takes_all = any(not rows.column_map or rows.column_map.uses_defaults for rows in rules)
    if takes_all and (lost := [n for n in table.source.generated if n not in table.layout.column_names]):
        message = f"{target} does not get the generated column {display_name(lost[0])} of {name}"
        yield warning(Code.TARGET_CAVEAT, f"{message}, which is not in the trail", "compute it in the COLMAP")
    if table.source.inherits and not table.route.omits_children:
        message = f"{target} is a derived copy, so it does not inherit as {name} does"
        fix = "add NOINHERIT to both tables' MAPs, or map both to one table; until then `compare` may differ"
        yield warning(Code.TARGET_CAVEAT, message, fix)
    if table.route.rule_for("truncate") and not table.route.takes_truncates:
        message = f"under UPDATEDELETES, {target} does not show the rows that a TRUNCATE or a gap removes"
        yield warning(Code.TARGET_CAVEAT, message, "write SOFTDELETE (column) in the MAP instead")


@dataclass(frozen=True)
class SampleRow:
    """A row of the trail, and what a MAP makes of it."""

    source: str
    target: str
    before: Row
    after: Row | None
    """None if the row is filtered out, or has an `error`."""
    error: str = ""


def sample(replicat: ReplicatGroup, tables: list[DerivedTable]) -> list[SampleRow]:
    """Map a few inserted or loaded rows of each table's present layout, from the trail's newest files."""
    wanted: defaultdict[Name, list[DerivedTable]] = defaultdict(list)
    for table in tables:
        wanted[table.source.qualified_name] += [table] * (not table.problem)
    left = {name: _SAMPLE_ROWS for name, copies in wanted.items() if copies}
    rows: list[SampleRow] = []
    with closing(_new_rows(replicat)) as batches:
        for batch, commit in batches:
            if not any(left.values()):
                break
            if left.get(batch.table) and batch.layout.number == wanted[batch.table][0].source.number:
                for one in batch.part(0, left[batch.table]).single_rows():
                    rows += (_mapped(table, one, commit) for table in wanted[batch.table])
                    left[batch.table] -= 1
    return sorted(rows, key=lambda row: (row.source, row.target))


def _new_rows(replicat: ReplicatGroup) -> Generator[tuple[RowBatch, Transaction | Boundary], None, None]:
    deadline, commit = time.monotonic() + _SEARCH_SECONDS, Transaction()
    begin: Transaction | Boundary = commit
    for sequence in sorted(replicat.trail.sequences(), reverse=True):
        for items in TrailReader(replicat.trail.file(sequence), keys=replicat.keys).items_by_block():
            for item in items:
                if type(item) is TableEvent:
                    commit = Transaction(micros_from_time(item.time))
                elif type(item) is Boundary:
                    begin = item
                elif type(item) is RowBatch and item.op in ("insert", "load"):
                    yield item, commit if item.op == "load" else begin
            if time.monotonic() > deadline:
                return


def _mapped(table: DerivedTable, one: RowBatch, commit: Transaction | Boundary) -> SampleRow:
    [change], names = one.changes(), (table.source.name, display_name(*table.route.target))
    try:
        results = [result.after for batch in table.rows(one, commit) for result in batch.changes()]
    except RowNotMapped as error:
        return SampleRow(*names, change.after or {}, None, error.message)
    return SampleRow(*names, change.after or {}, results[0] if results else None)
