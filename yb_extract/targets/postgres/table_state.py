"""What a Replicat knows about its copy of each table. It is stored with the rows."""

from collections.abc import Collection, Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from yb_extract.model.causes import GapCause
from yb_extract.model.derived import UNDERIVED, Derivation, Scope
from yb_extract.model.names import Name
from yb_extract.model.refusals import INCOMPLETE, Discards, Refusal
from yb_extract.postgres import sql
from yb_extract.replicat.table_condition import TableCondition, stale
from yb_extract.targets.postgres.columns.bindings import ColumnBinding, rebind, unannounced_renames
from yb_extract.targets.postgres.columns.provenance import Provenance
from yb_extract.targets.postgres.columns.state import ColumnState
from yb_extract.targets.postgres.load.merge_progress import MergeProgress
from yb_extract.targets.postgres.load.unmerged import EARLY_CHANGE, UnmergedLoad
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.trail import Layout, Position, TableEvent
from yb_extract.trail.state import TableState


class TableCopy(Struct):
    """The stored state of one source table's copy on the target."""

    layout: Layout = field(name="layout")
    target: Name | None = field(name="target")
    """The target table's name, or None if the table is not mapped."""
    state: TableState = field(name="state", default=TableState.LIVE)
    reason: str = field(name="reason", default="")
    is_loaded: bool = field(name="is_loaded", default=False)
    awaits_first_load: bool = field(name="awaits_first_load", default=False)
    """Whether the copy has never had all the source's rows, and no gap has followed those that it has."""
    may_lack_rows: bool = field(name="may_lack_rows", default=False)
    """Whether the source had rows when its capture began, so that somebody else must have filled the copy."""
    table_oid: int = field(name="table_oid", default=0)
    """The target table's OID, or 0 until it is first used."""
    has_foreign_rows: bool = field(name="has_foreign_rows", default=False)
    """Whether the target table had rows before we wrote any."""
    bindings: list[ColumnBinding] = field(name="links", default_factory=list)
    kept: dict[int, str] = field(name="kept", default_factory=dict)
    """Target columns whose source column was dropped, with their names."""
    applied_key: tuple[int, ...] = field(name="applied_key", default=())
    owes_ddl: bool = field(name="is_behind", default=True)
    """Whether the DDL for the current layout has yet to run."""
    staging: str = field(name="staging", default="")
    """The staging table, which collects a load's rows while the target table keeps its old ones."""
    drops_indexes: bool = field(name="drops_indexes", default=False)
    owes_key: bool = field(name="owes_key", default=False)
    owes_not_null: tuple[int, ...] = field(name="owes_not_null", default=())
    """The columns that are to become NOT NULL again.

    Like the key of `owes_key`, this waits for a commit, because YugabyteDB's DDL does not see uncommitted
    rows.
    """
    partition_of: tuple[Name, ...] = field(name="partition_of", default=())
    outdated_parents: tuple[Name, ...] = field(name="outdated_parents", default=())
    """What the trail's layouts still say that it inherits from, although one of those has been renamed."""
    misplaced: str = field(name="misplaced", default="")
    """Why the table could not be attached, detached or dropped, and the fix."""
    renamed_from: Name | None = field(name="renamed_from", default=None)
    """The source's former name for the table, until the target's table has been renamed too."""
    lost_name: Name | None = field(name="lost_name", default=None)
    """The source name of a departed copy, once another table has taken it."""
    keeps_target: bool = field(name="keeps_target", default=False)
    """Whether `target` is not the MAP's: we renamed the table aside, or a DBA did so ahead of the trail."""
    owes_drop: bool = field(name="owes_drop", default=False)
    """Whether the target has so far refused to drop the table, as something depends on it."""
    departed_as: tuple[int, str] | None = field(name="departed_as", default=None)
    """The generation and the id of a source table that is no longer captured, until it is dropped."""
    owed: list[str] = field(name="owed", default_factory=list)
    """The statements that must still run to finish the current DDL. The catalog would not show them."""
    taken_early: Position | None = field(name="taken_early", default=None)
    """The position of the last layout that was applied ahead of its transaction. See `EarlyLayouts`."""
    staged_columns: list[ColumnBinding] = field(name="cells", default_factory=list)
    """The source column of each cell in a staged row."""
    is_load_staged: bool = field(name="is_whole", default=False)
    """Whether the staging table has all of the source's rows, so that only the merge is left."""
    is_truncated: bool = field(name="is_truncated", default=False)
    """Whether the staging table began with a TRUNCATE."""
    is_admitted: bool = field(name="is_admitted", default=False)
    """Whether release 0.1.0 began the load. It checked at the start that the load may replace the rows."""
    merge: MergeProgress | None = field(name="merge", default=None)
    displaced: str = field(name="parking", default="")
    """The work table to which a merge moves rows that block each other."""
    removals: dict[str, dict[int, str]] = field(name="removals", default_factory=dict)
    """The tables of rows that merges removed, each with its column names by the target's column numbers."""
    former_removals: dict[str, dict[str, tuple[str, ...]]] = field(
        name="former_removals", default_factory=dict
    )
    """Those from an earlier target table, each with the source columns that its columns were made from."""
    provenance: Provenance = field(name="provenance", default_factory=Provenance)
    is_merging_early: bool = field(name="is_merging_early", default=False)
    """Whether the staged rows are being merged without a whole load. See `Loads.merge_early`."""
    is_partly_counted: bool = field(name="is_partly_counted", default=False)
    """Whether a merge has committed some changes without a key. To find them again would count them twice."""
    has_staged_changes: bool = field(name="has_staged_changes", default=False)
    """Whether the staging table may have changes of rows that no load has brought, and so partial rows."""
    once_generated: tuple[str, ...] = field(name="once_generated", default=())
    """Columns that the source used to generate. Once it sends one, the target must stop generating it."""
    cause: GapCause | None = field(name="cause", default=None)
    """The cause of the table's last gap."""
    discards: Discards = field(name="discards", default=Discards())
    former_keys: list[list[ColumnBinding]] = field(name="former_keys", default_factory=list)
    """The keys that the staging table has had before this one, and may still have tombstones of."""
    is_staging_unfit: bool = field(name="is_staging_unfit", default=False)
    """Whether no later load may reuse the staging table, as it has excluded values or a refused row."""
    unmerged: list[UnmergedLoad] = field(name="unmerged", default_factory=list)
    columns: ColumnState = field(name="column_state", default_factory=ColumnState)
    taken_until: Position | None = field(name="taken_until", default=None)
    """The last row of a derived table that was committed ahead of the position, which must not come twice."""
    missed_at: str = field(name="missed_at", default="")
    """The time that SOFTDELETE gives the rows which the staged load lacks."""

    source_numbers: dict[int, int] = field(name="source_numbers", default_factory=dict)
    """The source's number for each target column, while the layouts leave open which column is which."""

    def __post_init__(self) -> None:
        self.cause = self.cause or GapCause.from_version_1(self.state, self.reason)
        if not (self.provenance.source_number or self.layout.derivation):
            self.provenance.source_number, self.provenance.masks = self.layout.number, self.layout.masks

    @property
    def source(self) -> Name:
        return self.layout.qualified_name

    @property
    def condition(self) -> TableCondition:
        return TableCondition(self.state, self.reason, self.cause)

    @property
    def is_replaced(self) -> bool:
        """Whether the copy ended because another table took its name, while its source still exists."""
        return self.cause is GapCause.REPLACED and self.departed_as is not None

    @property
    def derivation(self) -> Derivation:
        return self.layout.derivation or UNDERIVED

    @property
    def has_all_rows(self) -> bool:
        """Whether its load brings every row of the target table, so that the table may be emptied for it."""
        return not (self.derivation.keeps_old_rows or self.derivation.may_share)

    @property
    def mirrors_source(self) -> bool:
        """Whether it should have only the source's present rows, so that a load or `compare` suffices."""
        return not (self.layout.keeps_rows or self.derivation.keeps_old_rows)

    def part_of(self, table: TargetTable) -> TargetTable:
        """Return the table with its `scope` narrowed to this copy's rows."""
        scope = self.derivation.scope
        return replace(table, scope=scope_condition(scope, table)) if scope else table

    @property
    def parents(self) -> tuple[Name, ...]:
        return *self.partition_of[:1], *self.layout.inherits

    @property
    def is_written(self) -> bool:
        """Whether the table's changes are applied, to the table itself or to its staged load.

        A history takes them while it waits for a load too, since no load could bring them back.
        """
        is_followed = self.state in (TableState.LIVE, TableState.LOADING) or self.is_load_staged
        if self.state == TableState.STALE and self.derivation.is_history:
            is_followed = not self.derivation.problem
        return self.target is not None and is_followed

    @property
    def stages_before_load(self) -> bool:
        """Whether the copy waits for a load, and stages its changes meanwhile because it keeps rows."""
        is_waiting = self.state == TableState.STALE and not (self.is_written or self.derivation.problem)
        return is_waiting and self.target is not None and not self.mirrors_source

    @property
    def is_loading_in_place(self) -> bool:
        return self.state == TableState.LOADING and not self.staging

    @property
    def is_written_in_place(self) -> bool:
        return self.is_written and not self.staging

    @property
    def keeps_rows(self) -> bool:
        """Whether a merge must keep the target's rows that the load lacks."""
        return (self.layout.keeps_rows or self.is_merging_early) and not self.is_truncated

    @property
    def keeps_earlier_rows(self) -> bool:
        """Whether rows from before the coming load may outlast it."""
        return self.keeps_rows or self.derivation.keeps_old_rows

    @property
    def written_columns(self) -> dict[int, str]:
        """The layout's columns that have a target column, by its number.

        Until the first is bound, they go by their names in a table where an earlier copy has left values.
        """
        names, provenance = set(self.layout.column_names), self.provenance
        if self.table_oid == provenance.table_oid and not any(binding.attnum for binding in self.bindings):
            return {attnum: c.name for attnum, c in provenance.columns.items() if c.name in names}
        return {
            binding.attnum: binding.name
            for binding in self.bindings
            if binding.attnum and binding.name in names
        }

    @property
    def uncleared(self) -> set[int]:
        """The exposed target columns whose values no load replaces."""
        exposed = self.provenance.exposed
        is_kept = self.derivation.is_history or (self.keeps_earlier_rows and not self.is_written_in_place)
        is_kept |= self.state == TableState.NOT_CAPTURED
        return exposed if is_kept or not exposed else exposed - self.written_columns.keys()

    @property
    def remasked_key(self) -> set[int]:
        """The columns by which a load would match its rows to the table's, but for a changed mask or MAP."""
        key = set(() if self.derivation.is_history else self.layout.key or self.layout.column_names)
        is_edited = self.provenance.fingerprint not in ("", self.derivation.fingerprint)
        if key and is_edited and not self.layout.key:
            return set(self.written_columns)
        was, now = self.provenance.formulas, dict(self.derivation.formulas)
        is_checked = is_edited and not self.mirrors_source
        return {
            attnum
            for attnum, name in self.written_columns.items()
            if name in key
            if self.provenance.is_remasked(attnum, self.derivation.inputs_of(name))
            or (is_checked and was.get(name) != now.get(name))
        }

    def misses(self, refusal: Refusal) -> bool:
        """Tell whether the copy is the worse for a change that is left out for this reason."""
        return self.target is not None and not (refusal == INCOMPLETE and self.awaits_first_load)

    def record_sources(self, attnums: Collection[int] | None = None) -> None:
        """Add to the `provenance` what the layout writes to these target columns, or to all."""
        names = {binding.attnum: binding.applied_name for binding in self.bindings}
        if self.written_columns and (attnums is None or self.remasked_key.issubset(attnums)):
            self.provenance.fingerprint = self.derivation.fingerprint
            self.provenance.formulas = dict(self.derivation.formulas)
        for attnum, name in self.written_columns.items():
            if attnums is None or attnum in attnums:
                self.provenance.record(attnum, names.get(attnum, name), self.derivation.inputs_of(name))
        if self.written_columns:
            self.provenance.table, self.provenance.table_oid = self.target, self.table_oid
            self.provenance.scopes = sorted({*self.provenance.scopes, self.derivation.scope})

    def begin_provenance(self) -> None:
        if not self.provenance.table:
            self.record_sources()

    def departed_from_its_table(self, copies: Iterable["TableCopy"]) -> list["TableCopy"]:
        """Return the other copies that have left rows in its target table, and no longer write there."""

        def has_written_there(other: TableCopy) -> bool:
            if other.table_oid:
                return other.table_oid == self.table_oid and other.state == TableState.NOT_CAPTURED
            return other.provenance.table_oid == self.table_oid or other.provenance.table == self.target

        return [other for other in copies if other is not self and has_written_there(other)]

    @property
    def staged_key(self) -> list[int]:
        """The indexes of the key's cells in a staged row."""
        places = {cell.name: place for place, cell in enumerate(self.staged_columns)}
        return [places[name] for name in self.layout.key] if self.staged_columns else []

    def outdates_staged_rows(self, event: TableEvent) -> bool:
        """Tell whether rows that no load brings again may be staged, and would not fit after this event."""
        if not self.staging or self.mirrors_source or self.is_load_staged:
            return False
        old, new, derivation = self.layout, event.layout, event.layout.derivation or UNDERIVED
        changes = new.changes if new.number != old.number else ()
        source = (event.made_from or event).layout
        masks = {name: mask for name, mask in self.provenance.masks.items() if name in source.column_names}
        return (
            event.state == TableState.NOT_CAPTURED
            or any(change.kind in ("drop", "retype", "key") for change in changes)
            or masks != source.masks
            or not self.derivation.is_same_map(derivation)
        )

    def has_taken(self, event: TableEvent) -> bool:
        """Tell whether the event is a layout that was already applied, ahead of its transaction."""
        return event.op == "layout" and self.taken_early is not None and event.position <= self.taken_early

    def follow(self, event: TableEvent) -> None:
        """Switch to the event's layout, masks and exclusions. No DDL runs yet."""
        source, provenance = event.made_from or event, self.provenance
        if not provenance.source_number:
            provenance.source_number, provenance.masks = source.layout.number, source.layout.masks
        if event.layout != self.layout:
            self.begin_provenance()
        is_same_map = self.derivation.fingerprint == (event.layout.derivation or UNDERIVED).fingerprint
        if event.layout != self.layout and is_same_map and 0 != source.relation_id == provenance.relation_id:
            renamed = replace(event.layout, changes=unannounced_renames(self.layout, event.layout))
            for bindings in (self.bindings, self.staged_columns, *(u.staged_columns for u in self.unmerged)):
                rebind(bindings, renamed)
        exposed, is_first = provenance.exposed, not provenance.attnums
        if changed := provenance.follow(source):
            self._follow_masks(changed, self.provenance.exposed - exposed)
        if is_first and not (provenance.table or event.layout.derivation):  # nothing has been written
            provenance.newly_hidden = set()
        self.take_layout(event.layout)

    def take_layout(self, layout: Layout) -> None:
        """Switch to a new layout, and update the bindings for its renames."""
        if self.outdated_parents and layout.inherits == self.outdated_parents:
            layout = replace(layout, inherits=self.layout.inherits)
        else:
            self.outdated_parents = ()
        old, new = self.derivation, layout.derivation or UNDERIVED
        if self.staging and not old.is_same_map(new):
            self.give_up_staging()
            self.enter(self.condition.after_new_map(self.source))
        if old.is_kept_otherwise(new):
            self.forget_target()
        old_places, attnums = self.staged_key, {binding.name: binding.attnum for binding in self.bindings}
        old_key = [ColumnBinding(name, attnums.get(name, 0)) for name in self.layout.key]
        for load in self.unmerged if layout.number != self.layout.number else ():
            rebind(load.staged_columns, layout)
        if layout.number != self.layout.number and self.table_oid:
            rebind(self.bindings, self._without_repeats(layout))
            shared = {change.was for change in layout.changes if change.kind == "add" and change.was}
            self.bindings = [b for b in self.bindings if b.name or b.applied_name not in shared]
            self.kept = {attnum: name for attnum, name in self.kept.items() if name not in shared}
        if layout.number != self.layout.number and self.staging:
            rebind(self.staged_columns, layout)
        self._follow_numbers(layout, attnums)
        if self.staging:
            known = {cell.name for cell in self.staged_columns}
            self.staged_columns += [ColumnBinding(name) for name in layout.column_names if name not in known]
        self.once_generated = tuple(sorted({*self.once_generated, *self.layout.generated}))
        self.owes_ddl |= layout != self.layout
        self.layout = layout
        if old_places and self.staged_key != old_places and layout.keeps_rows:
            self.former_keys.append(old_key)
        if self.is_staging_unfit and not self.is_written:
            self.give_up_staging()

    def _without_repeats(self, layout: Layout) -> Layout:
        """Leave out the changes that the bindings have already, as when a take-over repeats a lost part."""
        bound = {binding.name for binding in self.bindings}
        ahead = bound - set(self.layout.column_names) if self.state == TableState.STALE else set()
        changes = (
            change
            for change in layout.changes
            if change.column not in ahead or (change.kind == "rename" and change.was in bound)
        )
        return replace(layout, changes=tuple(changes))

    def _follow_numbers(self, layout: Layout, bound: dict[str, int]) -> None:
        """Carry the bindings past layouts without column numbers. `bound` is by the old layout's names.

        To go by names instead would add a column where the table's relatives rename one that they share.
        """
        names = {column.attnum: column.name for column in layout.columns}
        if list(names) == [None] and not layout.derivation:
            old = {bound.get(column.name): column.attnum for column in self.layout.columns}
            known = {ours: theirs for ours, theirs in old.items() if ours and theirs}
            self.source_numbers = self.source_numbers or known
            return
        numbers, self.source_numbers = self.source_numbers, {}
        bindings = [binding for binding in self.bindings if binding.attnum]
        awaits_load = self.state == TableState.STALE and not self.is_load_staged
        if numbers and awaits_load and None not in names and all(b.attnum in numbers for b in bindings):
            self.bindings = bindings
            for binding in bindings:
                binding.name = names.get(numbers[binding.attnum], "")

    def _follow_masks(self, changed: dict[str, bool], exposed: set[int]) -> None:
        """Stop writing under the former masks, and have the work tables lose what the new ones hide."""

        def hides(binding: ColumnBinding) -> list[bool]:
            return [changed[name] for name in self.derivation.inputs_of(binding.name) if name in changed]

        bindings = *self.bindings, *self.staged_columns
        self.is_staging_unfit |= any(map(hides, self.staged_columns))
        for binding in bindings:
            binding.old_rows = None if any(hides(binding)) else binding.old_rows
        # A gap follows, but a commit may come before it.
        if self.is_written and (any(map(hides, bindings)) or not exposed.isdisjoint(self.written_columns)):
            self.enter(stale("the Extract's masks or exclusions have changed, so it needs a load"))
        if self.is_staging_unfit and not self.is_written:
            self.give_up_staging()
        for load in self.unmerged:
            load.exclude(changed, self.derivation, self.provenance.freed_names)

    def give_up_staging(self) -> None:
        """Abandon the staging table, and add the rows that may exist nowhere else to `unmerged`."""
        if self.staging and not self.mirrors_source:
            # Without a key, the next load replaces the rows of an unfinished one.
            rows = "true" if self.layout.key or self.former_keys or self.is_load_staged else EARLY_CHANGE
            cells = [replace(cell, applied_name=cell.name) for cell in self.staged_columns]
            self.unmerged.append(UnmergedLoad(self.staging, cells, rows, self.derivation))
        self.drop_staging()

    def drop_staging(self) -> None:
        """Forget the staging table, because its rows were merged or truncated."""
        self.staging, self.staged_columns, self.former_keys = "", [], []
        self.is_staging_unfit = self.has_staged_changes = self.is_partly_counted = False

    def enter(self, condition: TableCondition) -> None:
        """Switch to a new condition, and abandon any load that is under way.

        In a copy that keeps rows, the next load cannot repeat the TRUNCATE, the deletes and the kept rows
        that this one has staged. So it reuses the staging table, unless that has a whole load without a key,
        whose rows can no longer be told from the changes.
        """
        self.state, self.reason, self.cause = condition.state, condition.reason, condition.cause
        goes_on = not self.mirrors_source and self.state == TableState.STALE
        is_mixed = self.is_load_staged and not (self.layout.key or self.former_keys)
        if self.is_staging_unfit or self.is_partly_counted or is_mixed or not goes_on:
            self.give_up_staging()
        self.is_truncated, self.merge = self.is_truncated and goes_on, None
        self.owes_drop &= self.state == TableState.NOT_CAPTURED
        self.departed_as = None
        if self.state != TableState.STALE:  # a load goes by names, and another table may take this one's
            self.source_numbers = {}
        self.is_load_staged = self.drops_indexes = self.is_admitted = self.may_lack_rows = False
        self.is_merging_early = False
        self.awaits_first_load &= self.state != TableState.LIVE
        types = {column.name: column.type_name for column in self.layout.columns}
        for binding in self.bindings:
            binding.is_unfilled &= self.state != TableState.LIVE
            if binding.applied_type != types.get(binding.name):  # the value may not even fit any more
                binding.old_rows = None

    def forget_target(self) -> None:
        """Forget all that was known of the target table, but for its `provenance`, as it may come back."""
        self.begin_provenance()
        self.table_oid, self.bindings, self.kept, self.applied_key = 0, [], {}, ()
        self.owes_key, self.owes_not_null, self.owed = False, (), []
        sources = {attnum: tuple(column.masks) for attnum, column in self.provenance.columns.items()}
        for table, names in self.removals.items():
            self.former_removals[table] = {name: sources.get(attnum, ()) for attnum, name in names.items()}
        self.displaced, self.removals = "", {}
        self.misplaced, self.owes_drop, self.source_numbers = "", False, {}
        self.columns.forget_table()
        self.is_loaded = self.has_foreign_rows = False
        self.owes_ddl = self.awaits_first_load = True

    def reroute(self, target: Name | None) -> None:
        """Switch to the target of a changed MAP. It lacks the earlier rows, so the copy becomes stale."""
        self.give_up_staging()
        self.forget_target()
        self.target, self.is_truncated = target, False
        self.enter(self.condition.after_new_map(self.source))


def scope_condition(scope: Scope, table: TargetTable, later: Scope = ()) -> str:
    """Build the SQL condition for a scope's rows. They have NULL for what only a `later` scope sets."""
    names = {column.name for column in table.columns}
    if not dict(scope).keys() <= names:
        return "false"
    tests = {column: "IS NULL" for column, _ in later if column in names}
    tests |= {column: f"= {sql.literal(value)}" for column, value in scope}
    return " AND ".join(f"{sql.name(column)} {test}" for column, test in tests.items()) or "true"
