"""Compiles the MAPs of a derived table for one layout of its source, and works out the table's own layout."""

from dataclasses import dataclass
from zlib import crc32

from msgspec import structs

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.expressions.tree import Node, quoted
from yb_extract.mapping.map_rules import MapRule, Route
from yb_extract.mapping.row_rules import RowRules
from yb_extract.mapping.table_mapping import TableMapping
from yb_extract.model.derived import Scope
from yb_extract.model.layout import Layout, display_name
from yb_extract.model.records import ChangeOp

PARTITION_COLUMN = "source_partition"
"""Says which partition a row is from, so that a load of one leaves the others' rows alone."""
POSITION, OPERATION = "RECORD POSITION", "GGHEADER OPTYPE"
COMMIT_TIME = ("GGHEADER COMMITTIMESTAMP", "TRANSACTION TIMESTAMP")
_HISTORY_COLUMNS = {POSITION: "trail_position", OPERATION: "trail_operation"}
"""What every history records, and the column for it if the COLMAP has none."""
_SOFT_DELETE = "@IF (GGS_OP_TYPE = 'DELETE', GGS_TRANS_TIMESTAMP, NULL)"
_NEW_KEY_POSITION = "@STRCAT (@GETENV ('RECORD', 'POSITION'), '+')"
_APPENDS: dict[ChangeOp, ChangeOp] = {"update": "insert", "delete": "insert"}


@dataclass(frozen=True)
class CompiledRule:
    """One MAP, with the columns that its options add."""

    rules: RowRules
    mapping: TableMapping
    for_new_keys: TableMapping | None
    """Set if a change of key is written as a delete and an insert. It maps the insert."""


class CompiledRoute:
    """A derived table's MAPs under one source layout."""

    def __init__(self, route: Route, source: Layout, renamed: dict[str, str]) -> None:
        """Compile each MAP, or raise if one does not fit. `renamed` has the present names of its columns."""
        self.route, self.source, self._renamed = route, source, renamed
        self.by_rule = {rule: self._compile(rule) for rule in route.rules}

    @property
    def mapping(self) -> TableMapping:
        """The mapping of inserted and loaded rows."""
        return self.by_rule[self.route.rule_for("load") or self.route.rules[0]].mapping

    @property
    def position_column(self) -> str:
        return self.columns_of(POSITION)[0]

    def columns_of(self, *facts: str) -> list[str]:
        return _columns_of(self.by_rule[self.route.rules[0]].rules, *facts)

    def inputs(self) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """Return the source columns that each column is made from, unless it copies its namesake."""
        reads: dict[str, set[str]] = {}
        for compiled in self.by_rule.values():
            for output in compiled.mapping.outputs:
                reads.setdefault(output.column.name, set()).update(output.reads)
        return tuple((name, tuple(sorted(sources))) for name, sources in reads.items() if sources != {name})

    def formulas(self) -> tuple[tuple[str, int], ...]:
        """Return a checksum of each expression that reads columns. It does not depend on their names."""
        numbers = {column.name: str(column.attnum) for column in self.source.columns}
        numbers |= {was: numbers.get(now, now) for was, now in self._renamed.items()}
        rules = (self.route.rule_for("load") or self.route.rules[0]).rows
        texts = ((a.target, str(a.value.normalized(numbers))) for a in rules.assignments if a.value.columns)
        plain = {name: str(Node("column", number)) for name, number in numbers.items()}
        return tuple((name, crc32(text.encode())) for name, text in texts if text != plain.get(name))

    def _compile(self, rule: MapRule) -> CompiledRule:
        route, rules, key = self.route, rule.rows, rule.key_columns
        added = {route.soft_delete: _SOFT_DELETE} if route.soft_delete else {}
        for fact, column in _HISTORY_COLUMNS.items() if route.is_history else ():
            if not _columns_of(rules, fact):
                added[column] = f"@GETENV ({', '.join(map(quoted, fact.split()))})"
        if route.parent:
            added[PARTITION_COLUMN] = quoted(self.source.name)
            key += () if route.is_history else (PARTITION_COLUMN,)
        copied = self.source.column_names if not rules.column_map or rules.column_map.uses_defaults else ()
        for column, expression in added.items():
            if column in copied or any(each.target == column for each in rules.assignments):
                fix = "give SOFTDELETE a new name" if column == route.soft_delete else "rename it in a COLMAP"
                raise self.invalid(f"needs the column {display_name(column)} for itself, and has one", fix)
            rules = rules.assigning(column, expression)
        converts = _APPENDS if route.is_history else dict(rule.converts)
        converts = converts | {"delete": "update"} if route.soft_delete else converts

        def mapping(of: RowRules) -> TableMapping:
            return TableMapping(
                self.source,
                key,
                rules=of,
                renames=self._renamed,
                converts=converts,
                is_history=route.is_history,
            )

        if not (route.soft_delete or (route.is_history and rule.ignored.isdisjoint({"insert", "delete"}))):
            return CompiledRule(rules, mapping(rules), None)
        for_new_keys = rules
        for column in _columns_of(rules, POSITION) if route.is_history else ():
            for_new_keys = for_new_keys.assigning(column, _NEW_KEY_POSITION)
        return CompiledRule(rules, mapping(rules), mapping(for_new_keys))

    def invalid(self, problem: str, fix: str) -> YbxError:
        both = f"{self.source.name} to {display_name(*self.route.target)}"
        return YbxError(Code.MAPPING_INVALID, f"the MAP of {both} {problem}", fix)

    def output(self) -> Layout:
        """Return the layout that the target gets. It is no member of a tree, and computes no column."""
        route, mapping = self.route, self.mapping
        mappings = [compiled.mapping for compiled in self.by_rule.values()]
        if len({(tuple((c.name, c.type_name) for c in m.output.columns), m.key) for m in mappings}) > 1:
            fix = "list the same columns in each COLMAP, in the same order and with the same types"
            raise self.invalid("stands twice, with other columns or another key", fix)
        converts_deletes = any(dict(rule.converts).get("delete") == "update" for rule in route.rules)
        if (route.soft_delete or converts_deletes) and not mapping.key:
            raise self.invalid("marks deleted rows, and they have no key", "write INSERTALLRECORDS instead")
        if route.is_history and mapping.key:
            always_set = {*self.columns_of(POSITION, OPERATION, *COMMIT_TIME), *mapping.constants}
            if not (always_set >= set(mapping.key) and self.position_column in mapping.key):
                fix = f"write KEYCOLS ({display_name(self.position_column)}), or no KEYCOLS"
                raise self.invalid("keeps a history, whose only key is its position", fix)
        keeps_rows = skips_removals(route, self.source) or any(m.selects_events for m in mappings)
        is_whole = any(rule.needs_whole_rows for rule in route.rules)
        return structs.replace(
            mapping.output,
            key=tuple(sorted(mapping.key, key=PARTITION_COLUMN.__eq__)),
            replica_identity="f" if is_whole else self.source.replica_identity,
            keeps_rows=keeps_rows and not route.is_history,
            changes=(),
            partition_bound="",
            inherits=(),
            generated=(),
            generated_from=(),
        )

    def scope(self) -> Scope:
        """Return the constants that every row has. Unless it is a history, only those of the key count."""
        first, *others = (compiled.mapping.constants for compiled in self.by_rule.values())
        key = {*self.route.rules[0].key_columns, *[PARTITION_COLUMN] * bool(self.route.parent)}
        return tuple(
            (column, value)
            for column, value in first.items()
            if value is not None and (column in key or self.route.is_history)
            if all(other.get(column) == value for other in others)
        )


def skips_removals(route: Route, source: Layout) -> bool:
    """Tell whether some of the source's deletes or truncates do not reach the derived table."""
    return source.keeps_rows or not (route.rule_for("delete") and route.takes_truncates)


def _columns_of(rules: RowRules, *facts: str) -> list[str]:
    """Return the columns that are assigned just one of these answers of @GETENV."""
    return [a.target for a in rules.assignments if a.value.kind == "getenv" and a.value.text in facts]
