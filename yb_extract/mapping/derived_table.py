"""Follows a derived table through the layouts of its source, and makes its rows from the source's."""

import hashlib
from collections.abc import Callable

from msgspec import structs

from yb_extract.errors import YbxError
from yb_extract.mapping.compiled_route import COMMIT_TIME, OPERATION, POSITION, CompiledRoute, skips_removals
from yb_extract.mapping.errors import RowIncomplete
from yb_extract.mapping.expressions.terms import NO_TRANSACTION, TIMESTAMPTZ, Transaction
from yb_extract.mapping.followed_columns import LaterName, blanked_names, following, joined, revealed_columns
from yb_extract.mapping.map_rules import Route
from yb_extract.mapping.reshaped_changes import split_at_key_changes, with_nulls
from yb_extract.mapping.table_mapping import TableMapping
from yb_extract.model.derived import UNDERIVED, Derivation, derived_name
from yb_extract.model.layout import ColumnChange, Layout, display_name
from yb_extract.model.position import Position
from yb_extract.model.records import Boundary
from yb_extract.model.refusals import INCOMPLETE
from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import RAW_NULL, encode_copy_field, new_row_message


class DerivedTable:
    """A derived table under one source layout. If its MAP does not fit that, `error` says why."""

    def __init__(
        self,
        route: Route,
        source: Layout,
        stored: Derivation | None = None,
        sibling: Derivation | None = None,
        read_later_names: Callable[[], dict[str, LaterName]] = dict,
    ) -> None:
        """Compile the route. `stored` is what the target has of the table, as of this layout.

        A copy that has missed its table's or its parent's renames of columns takes them from a `sibling`.
        A new or edited MAP may overwrite a column by a name that it gets later in the trail.
        """
        self.route, self.source = route, source
        self.name = derived_name(source.qualified_name, route.target, route.parent)
        self.error: YbxError | None = None
        stored, fingerprint = stored or UNDERIVED, fingerprint_of(route, source)
        named = sibling or stored
        self._renamed, own_names = dict(named.renamed), named.own_names
        if fingerprint != named.fingerprint:  # an edited MAP means the columns that have its names now
            self._renamed = {was: now for was, now in named.renamed if was not in source.column_names}
            assigned = {each.target for rule in route.rules for each in rule.rows.assignments}
            own_names = tuple(sorted(assigned - {*source.column_names, *self._renamed}))
        awaited, blanked, present = dict(stored.awaited), blanked_names(route), dict(source.numbered_columns)
        if fingerprint != stored.fingerprint and own_names:
            later = ((name, each) for name, each in read_later_names().items() if name in own_names)
            awaited = {name: each.attnum for name, each in later if each.is_last or name in blanked}
        for name, attnum in awaited.items():
            if attnum in present and name not in source.column_names:
                self._renamed[name] = present[attnum]
        hiding = awaited.keys() | blanked.intersection(source.column_names)
        derivation = structs.replace(
            stored,
            renamed=tuple(self._renamed.items()),
            own_names=tuple(name for name in own_names if name not in hiding),
            awaited=tuple((name, attnum) for name, attnum in awaited.items() if attnum not in present),
            problem="",
        )
        if numbered := source.numbered_columns:
            in_root = {"root_id": source.root_id, "root_columns": source.root_columns}
            derivation = structs.replace(derivation, source_columns=numbered, **in_root)
        try:
            self._maps = CompiledRoute(route, source, self._renamed)
            self._compiled, output = self._maps.by_rule, self._maps.output()
            if fingerprint != named.fingerprint:
                self._refuse_early_edit(named, {*derivation.own_names}, output)
            derivation = structs.replace(
                derivation,
                fingerprint=fingerprint,
                is_history=route.is_history,
                position_column=self.position_column if route.is_history else "",
                soft_delete=route.soft_delete,
                scope=self._maps.scope(),
                inputs=self._maps.inputs(),
                formulas=self._maps.formulas(),
            )
        except YbxError as error:
            self.error, self._compiled = error, {}
            keeps_rows = skips_removals(route, source)
            output = Layout("", "", 0, (), (), source.replica_identity, keeps_rows=keeps_rows)
            derivation = structs.replace(derivation, problem=f"{error.message}; {error.fix}")
        self.gap_reason = _gap_reason(route, stored, derivation)
        """Why the target's rows need a load, if they do."""
        self._describe(output, structs.replace(derivation, number=stored.number + bool(self.gap_reason)))
        operations = ("insert", "update", "delete", "load")
        self._by_operation = {
            op: self._compiled.get(rule) for op in operations if (rule := route.rule_for(op))
        }

    def _refuse_early_edit(self, before: Derivation, unknown: set[str], output: Layout) -> None:
        """Raise if an edit may have given a hidden column a name that the Extract has yet to see."""
        revealed = revealed_columns(self.route, before, self._renamed)
        revealed &= {*self.source.column_names} & {*output.column_names}
        if revealed and (new := unknown.difference(dict(before.inputs))):
            old = display_name(min(revealed))
            problem = f"assigns {display_name(min(new))}, which the table lacks, and lets {old} through"
            raise self._maps.invalid(
                problem, f"if {old} was renamed, let the Extract catch up; or add {old} = {old}"
            )

    def _describe(self, layout: Layout, derivation: Derivation) -> None:
        (schema, table), number = self.name, derivation.number
        self.layout = structs.replace(
            layout, schema=schema, table=table, number=number, derivation=derivation
        )
        self.derivation = derivation

    @property
    def problem(self) -> str:
        return self.derivation.problem

    @property
    def mapping(self) -> TableMapping:
        """The mapping of inserted and loaded rows. There is none while the table has a `problem`."""
        return self._maps.mapping

    @property
    def position_column(self) -> str:
        """The column that orders a history."""
        return self._maps.position_column

    @property
    def operation_column(self) -> str:
        return self._maps.columns_of(OPERATION)[0]

    def starting_at(self, position: Position, relation_id: int) -> "DerivedTable":
        """Note the position from which the table follows its source's layouts, and return the table."""
        known = relation_id or self.derivation.relation_id
        self._describe(self.layout, structs.replace(self.derivation, since=position, relation_id=known))
        return self

    def after(self, source: Layout, position: Position, tree: Derivation | None = None) -> "DerivedTable":
        """Return the table under its source's next layout, with the changes that lead there.

        `tree` is what the MAP has followed in the partitioned table that the source has joined, if any.
        """
        if source.number == self.source.number:
            return DerivedTable(self.route, source, self.derivation)
        followed = following(self.route, self.derivation, source)
        stored = structs.replace(joined(followed, tree) if tree else followed, since=position)
        later = DerivedTable(self.route, source, stored)
        is_held = self.problem or later.problem
        changes = () if is_held else later.mapping.output_after(self.mapping.output).changes
        if not (is_held or self.route.is_history):
            for rule, compiled in self._compiled.items():
                if not later._compiled[rule].mapping.reads_as(compiled.mapping):
                    later.gap_reason = "a column that its MAP reads has changed, so it needs a load"
                if rule.rows.may_hash_key and any(change.kind == "key" for change in source.changes):
                    later.gap_reason = "its @RANGE has another key to go by, so it needs a load"
            if self._substitute_key not in ((), later._substitute_key):
                later.gap_reason = "its KEYCOLS are no longer unique, so it needs a load"
        gained = {change.column for change in source.changes if change.kind == "add"}
        if not gained and any(change.kind == "add" for change in changes):
            later.gap_reason = "its MAP now lets another column through, so it needs a load"
        if later.derivation.scope:
            changes = later._with_shared_columns(self.layout, changes)
        if later.derivation.may_share:
            # The column's default would also fill the other sources' rows, and a history's past.
            if any(change.old_rows is not None for change in changes) and not self.route.is_history:
                later.gap_reason = "its old rows have gained a value, so it needs a load"
            changes = tuple(structs.replace(change, old_rows=None) for change in changes)
        numbered = structs.replace(later.derivation, number=self.derivation.number + 1)
        later._describe(structs.replace(later.layout, changes=changes), numbered)
        return later

    @property
    def _substitute_key(self) -> tuple[int | None, ...]:
        """The numbers of the columns by which KEYCOLS find a row, unless those include the source's key."""
        key = set(self.mapping.source_key)
        if self.source.key and key.issuperset(self.source.key):
            return ()
        return tuple(column.attnum for column in self.source.columns if column.name in key)

    def _with_shared_columns(
        self, before: Layout, changes: tuple[ColumnChange, ...]
    ) -> tuple[ColumnChange, ...]:
        """Let a column that is dropped and added again keep its target column, which other tables write too.

        Such an `add` has its own name in `was`.
        """
        lost = {change.column for change in changes if change.kind == "drop"}
        dropped = {
            *self.derivation.dropped,
            *((c.name, c.type_name) for c in before.columns if c.name in lost),
        }
        added = {change.column for change in changes if change.kind == "add"}
        back = {c.name for c in self.layout.columns if c.name in added and (c.name, c.type_name) in dropped}
        self.derivation = structs.replace(self.derivation, dropped=tuple(sorted(dropped)))
        if back:
            self.gap_reason = "a column was dropped and added again, so it needs a load"
        return tuple(
            structs.replace(change, was=change.column)
            if change.kind == "add" and change.column in back
            else change
            for change in changes
        )

    @property
    def keeps_rows(self) -> bool:
        """Whether the copy has rows that the source no longer has, so that no load makes up for a change."""
        return self.layout.keeps_rows or self.derivation.keeps_old_rows

    def rows(self, batch: RowBatch, commit: Transaction | Boundary | None = None) -> list[RowBatch]:
        """Return the table's rows for some of its source's. Each has the position of the one it is from.

        A partial change that lacks a value which the MAP needs comes back as refused.
        """
        if not (compiled := self._by_operation.get(batch.op)):
            return []
        mapping, layout, commit = compiled.mapping, self.layout, commit or NO_TRANSACTION
        if not mapping.transforms:
            return [structs.replace(batch, layout=layout, table=self.name)]
        for_new_keys = compiled.for_new_keys if batch.op == "update" else None
        if not (for_new_keys or batch.is_partial):
            return mapping.apply(batch, commit, layout)
        result: list[RowBatch] = []
        try:
            for part in split_at_key_changes(batch, mapping.source_key) if for_new_keys else [batch]:
                is_bare = batch.is_partial and part.op == "delete" and self.route.is_history
                if is_bare and mapping.filter_reads.issubset(mapping.source_key):
                    part = with_nulls(part)
                applied = for_new_keys if for_new_keys and part.op == "insert" else mapping
                result += applied.apply(part, commit, layout)
        except RowIncomplete:
            if not batch.is_partial:
                raise
            result.append(structs.replace(batch, table=self.name, refusal=INCOMPLETE))
        return result

    def filters_by(self, columns: tuple[str, ...]) -> bool:
        return not all(c.mapping.filter_reads.isdisjoint(columns) for c in self._compiled.values())

    def marker(self, position: Position, commit_micros: int, *, is_load: bool) -> RowBatch:
        """Return the row by which a history records a TRUNCATE, or the start of a load.

        The latter is itself a loaded row, so a target that skips the load skips it too.
        """
        known = self.mapping.constants | dict.fromkeys(self._maps.columns_of(POSITION), str(position))
        known |= dict.fromkeys(self._maps.columns_of(OPERATION), "LOAD" if is_load else "TRUNCATE")
        known |= dict.fromkeys(self._maps.columns_of(*COMMIT_TIME), TIMESTAMPTZ.show(commit_micros))
        names = self.layout.column_names
        values = [known.get(name) for name in names]
        if is_load:
            row = b"\t".join(map(encode_copy_field, values))
        else:
            row = new_row_message(b"I", [RAW_NULL if value is None else value.encode() for value in values])
        return RowBatch("load" if is_load else "insert", position, self.layout, self.name, names, [row])


def _gap_reason(route: Route, stored: Derivation, now: Derivation) -> str:
    if now.problem or stored.is_same_map(now):
        return now.problem
    what = "fits it now" if stored.problem else "changed" if stored.number else "is new"
    return f"its MAP to {display_name(*route.target)} {what}, so it needs a load"


def fingerprint_of(route: Route, source: Layout) -> str:
    """Return a digest of all that decides which rows the target should have, and with which values."""
    rules = [(str(r.rows), r.key_columns, sorted(r.ignored), r.converts, r.soft_delete) for r in route.rules]
    tokens = source.tokens if "@TOKEN" in repr(rules) else ()
    return hashlib.sha256(repr((rules, tokens)).encode()).hexdigest()[:32]
