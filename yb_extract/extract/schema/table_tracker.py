"""Tracks tables from one catalog listing to the next, whether they are captured or not.

The parameter file and `table add` refer to tables by name, and a name can move to another table. So the trail
remembers, by relation id, each table that an exclusion, a column list or a choice applies to. A choice is a
`table add` or a `table remove`.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from yb_extract.extract.schema.copy_finder import CopyFinder, TrackedTables
from yb_extract.extract.schema.exclusions import Exclusions
from yb_extract.extract.schema.projection import Obstacle
from yb_extract.extract.schema.unannounced_moves import UnannouncedMoves
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name, PatternSet
from yb_extract.model.records import UnannouncedNames
from yb_extract.postgres.catalog.tables import CatalogListing, CatalogTable, ListedTable
from yb_extract.trail.state import Choices, Table, TableTracking, TrackedTable, TrailState


class TableTracker:
    """Keeps exclusions, column lists and choices applying to the right tables after renames and copies."""

    def __init__(self, state: TrailState, exclusions: Exclusions, never_captured: Iterable[Name]) -> None:
        choices, captured = state.choices, state.tables.values()
        self._exclusions = exclusions
        self._selection = exclusions.selection
        self._projections = exclusions.projections
        self._never_captured = dict.fromkeys(never_captured, False)
        self._chosen = dict.fromkeys(choices.added, True) | dict.fromkeys(choices.removed, False)
        self._database = choices.following.database
        self._tables = {t.relation_id: _from_trail(t) for t in captured if t.source and state.registration}
        self._tables |= {table.relation_id: table for table in choices.following.tables}
        self._schemas = set(choices.following.schemas)
        self._former_schemas: dict[int, list[str]] = {}
        excluded = self._selection.excluded.patterns
        self._new_exclusions = PatternSet(p for p in excluded if str(p) not in choices.following.exclusions)
        exclusions.proven = set(choices.following.proven)
        self._listing: CatalogListing | None = None
        self._is_first_time = not (state.registration or state.tables) and choices.captured is None
        lineages = {table.relation_id: table.lineage for table in captured} or choices.captured or {}
        self._settled = {*lineages, *(t.relation_id for t in state.departed.values() if t.layout.columns)}
        """The tables that are not new to the capture, since they are or were captured."""
        self._settled.update(id for table in captured for id in table.fingerprint.parent_ids)
        partitioned = (table for table in state.structure.tables.values() if table.definition)
        self._settled.update(table.relation_id for table in partitioned)
        self._captured_names = {name for lineage in lineages.values() for name in lineage}
        self._first_parents = {name for lineage in lineages.values() for name in lineage[1:]}
        self._departed_names = {table.name for table in state.departed.values()}
        self._may_have_forgotten = state.may_have_forgotten
        self._first_tables = list(map(_from_trail, captured))
        self.moves = UnannouncedMoves(exclusions, self._first_tables)
        self._copies = CopyFinder(exclusions, choices.following.dropped)
        for table in self._first_tables:
            if not exclusions.excluded_among(table.was):
                self._copies.note_captured(table)
        self._barred: dict[int, Name] = {}
        self.doubts: dict[int, Obstacle] = {}
        """Why each of these selected tables is not captured until an operator decides."""
        self._apply_by_name()

    def bars(self, relation_id: int) -> bool:
        """Whether the table is excluded because of an earlier name or a parent, and not by its own name."""
        return relation_id in self._barred

    def has_listed(self, relation_id: int) -> bool:
        """Whether the last listing had this table. A younger one has yet to be judged."""
        return self._listing is None or relation_id in self._listing.tables

    def listed_lineage(self, table: Table) -> tuple[Name, ...] | None:
        """Return the table's name and its parents' names in the last listing, if that had the table."""
        return self._listing.lineages.get(table.relation_id) if self._listing else None

    def is_newly_excluded(self, table: Table) -> bool:
        """Whether a line that the last session lacked excludes the table, as the last listing has it."""
        lineage = self.listed_lineage(table) or ()
        return any(map(self._new_exclusions.matches, lineage)) and not self._selection.wants(lineage)

    def is_gone(self, name: Name) -> bool:
        return self._listing is not None and name not in self._listing.ids

    def lacks_table(self, name: Name) -> bool:
        """Whether the name is gone, or is now a partitioned table's, which has no rows of its own."""
        return self._listing is not None and self._listing.ids.get(name) not in self._listing.lineages

    def trees_of(self, relation_id: int) -> list[set[int]]:
        return self._listing.trees(relation_id) if self._listing else []

    def is_dropped(self, table: Table) -> bool:
        """Whether the last listing had neither the table nor another with rows under its name."""
        return self.lacks_table(table.name) and not self.has_listed(table.relation_id)

    def stored(self, choices: Choices) -> Choices:
        """Return `choices` updated with the tracker's state that must survive a restart."""
        if self._listing is None:
            return choices
        tables = tuple(table for _, table in sorted(self._tables.items()))
        proven, schemas = tuple(sorted(self._exclusions.proven)), tuple(sorted(self._schemas))
        exclusions = tuple(sorted(map(str, self._selection.excluded.patterns)))
        following = TableTracking(self._database, tables, proven, schemas, exclusions, self._copies.dropped)
        return replace(
            choices,
            added=tuple(sorted(name for name, is_added in self._chosen.items() if is_added)),
            removed=tuple(sorted(name for name, is_added in self._chosen.items() if not is_added)),
            aliases=self._projections.aliases,
            captured=None,
            following=following if following != TableTracking(self._database) else TableTracking(),
        )

    def remarks(self) -> list[Obstacle]:
        """Return a warning for each table that is excluded or loses columns by a line for another name."""
        found = []
        for relation_id, table in self._tables.items():
            shown = display_name(*table.name)
            if name := self._barred.get(relation_id):
                reason = f"{shown} is not captured: the exclusion of {display_name(*name)} follows it"
                fix = f"exclude it under this name too, or {self._exclusions.release(table.name)}"
                found.append(Obstacle(reason, fix))
            elif self._listing and not self._selection.wants(self._listing.lineage(relation_id)):
                continue
            elif table.withheld and (lists := self._projections.lists([table.name])) and lists.borrowed:
                columns, pattern = ", ".join(map(display_name, table.withheld)), lists.borrowed[0].pattern
                verb = "masks" if len(lists.masks(table.withheld)) == len(table.withheld) else "leaves out"
                reason = f"{shown} {verb} {columns}: as a copy or a child it gets the list of {pattern}"
                found.append(Obstacle(reason, "to decide otherwise, name it in a TABLE statement"))
        return found

    def choose(self, relation_ids: Iterable[int], *, add: bool) -> None:
        """Apply `table add` or `table remove` to those of the tables that still exist."""
        assert self._listing, "the catalog is read before a choice is made"
        tables = self._listing.tables
        self._chosen |= {tables[id].name: add for id in relation_ids if id in tables}
        self.follow(self._listing)

    def note_streamed_name(self, entry: CatalogTable, name: Name) -> bool:
        """Record a name that the stream used for the table and no listing showed. True if that is new."""
        table = self._tracked(entry)
        is_new = name not in (entry.name, *table.was) and self._exclusions.is_restricted(name)
        return is_new and self._update(replace(table, was=_union(table.was, [name])))

    def note_unseen_parents(self, known: Table, entry: CatalogTable) -> bool:
        """Record the parents that a captured table may have had since its reading. True if any is new."""
        return self.note_possible_names(entry, self.moves.unseen_parents(known, entry))

    def note_possible_names(self, entry: CatalogTable, names: UnannouncedNames) -> bool:
        """Record the restricted names that the table may have been under, and is not now. True if any is new.

        It then waits. Their lists do not apply, since a target would erase values on a mere suspicion.
        """
        table, is_named = self._tracked(entry), self._selection.names(entry.lineage)
        possible = filter(
            self._exclusions.is_restricted, names.own + names.parents if is_named else names.all
        )
        new = set(possible).difference(entry.lineage, entry.inherits, table.was, table.child_of)
        new.difference_update(table.perhaps_under)
        return bool(new) and self._update(replace(table, perhaps_under=_union(table.perhaps_under, new)))

    def _tracked(self, entry: CatalogTable) -> TrackedTable:
        return self._tables.get(entry.relation_id) or TrackedTable(entry.relation_id, entry.name)

    def _update(self, table: TrackedTable) -> bool:
        self._tables[table.relation_id] = table
        if self._listing and table.relation_id in self._listing.tables:
            self.follow(self._listing)
        return True

    def follow(self, listing: CatalogListing) -> None:
        """Update every table's history from a catalog listing, which must be no older than the last one."""
        is_same_database = self._database in ("", listing.database)
        if self._listing is None:
            self._settle(listing, is_same_database=is_same_database)
        earlier = self._listing.tables.values() if self._listing else self._first_tables
        unseen = listing.tables.keys() - (self._listing.tables if self._listing else ())
        self._listing, self._database = listing, listing.database
        self.moves.follow(listing)
        if not (self._exclusions.is_used or self._chosen or self._tables or self._schemas):
            return
        remembered = self._tables if is_same_database else {}
        gone = {
            t.name: t for id, t in self._tables.items() if id not in remembered or id not in listing.tables
        }
        self._follow_choices(listing, remembered)
        if is_same_database:
            remembered = remembered | _with_renamed_columns(earlier, listing, remembered)
        self._follow_schemas(listing, is_same_database=is_same_database)
        tables: dict[int, TrackedTable] = {}
        for relation_id in listing.tables:
            self._trace(listing, relation_id, remembered, gone, tables)
        self._tables = tables
        self._apply_by_name()
        self._judge(listing)
        if self._find_copies(listing, unseen, remembered, gone.values()):
            self._apply_by_name()
            self._judge(listing)
        self._copies.note_dropped(gone.values())
        self._tables = {id: table for id, table in self._tables.items() if self._matters(table, listing)}

    def _settle(self, listing: CatalogListing, *, is_same_database: bool) -> None:
        """Note which tables are not new. At the first `register` none is, since `check` shows them all."""
        if not is_same_database:
            self._settled = set()
        for relation_id, table in listing.tables.items():
            goes_by_name = table.is_partitioned or self._database != listing.database
            names = self._first_parents if table.is_partitioned else self._captured_names
            if self._is_first_time or (goes_by_name and table.name in names):
                self._settled.add(relation_id)

    def _follow_choices(self, listing: CatalogListing, remembered: dict[int, TrackedTable]) -> None:
        """Make each choice follow its table's renames, and drop it when the table is dropped.

        In another database relation ids mean nothing, so tables are matched by name.
        """
        by_name = listing.ids | {table.name: id for id, table in remembered.items()}
        owners = ((listing.tables.get(by_name.get(name, 0)), added) for name, added in self._chosen.items())
        self._chosen = {table.name: added for table, added in owners if table}

    def _follow_schemas(self, listing: CatalogListing, *, is_same_database: bool) -> None:
        """Note renamed schemas. Their new tables count under the old name until another schema takes it."""
        ids = set(listing.schemas.values()) if is_same_database else set()
        renamed = {(id, name) for id, name in self._schemas if id in ids and listing.schemas.get(name) != id}
        watched = {(id, name) for name, id in listing.schemas.items() if self._exclusions.is_used}
        self._schemas, self._former_schemas = renamed | watched, {}
        self.moves.schemas = self._schemas
        for schema_id, name in renamed:
            if name not in listing.schemas:
                self._former_schemas.setdefault(schema_id, []).append(name)

    def _trace(
        self,
        listing: CatalogListing,
        relation_id: int,
        remembered: dict[int, TrackedTable],
        gone: dict[Name, TrackedTable],
        traced: dict[int, TrackedTable],
    ) -> TrackedTable:
        """Build a table's history, including its parents'. A recreated table inherits that of its name."""
        if relation_id in traced:
            return traced[relation_id]
        listed = listing.tables[relation_id]
        table = remembered.get(relation_id) or gone.get(listed.name) or TrackedTable(relation_id, listed.name)
        was, child_of, copy_of = _union(table.was, [listed.name]), table.child_of, table.copy_of
        formers = self._former_schemas.get(listing.schemas.get(listed.schema, 0), ())
        was = _union(
            was, filter(self._exclusions.is_restricted, ((schema, listed.table) for schema in formers))
        )
        for parent_id in filter(listing.tables.__contains__, listed.parent_ids):
            parent = self._trace(listing, parent_id, remembered, gone, traced)
            was = _union(was, parent.was if listed.is_partition else ())
            child_of = _union(child_of, parent.child_of, () if listed.is_partition else parent.was)
            copy_of = _union(copy_of, parent.copy_of)
            table = replace(
                table, suspect_columns=tuple(sorted({*table.suspect_columns, *parent.suspect_columns}))
            )
        lineage = listing.lineage(relation_id)
        self._projections.follow_table(listed.name, set(was).difference(lineage))
        if relation_id in remembered:
            table = self._follow_columns(table, listed, lineage)
        self._projections.follow_former_names(relation_id, table.name, listed.name)
        if table.name != listed.name:
            has_readers = listed.name in self._captured_names or listed.name in self._departed_names
            table = replace(table, may_have_readers=has_readers or self._may_have_forgotten(listed.name))
        table = replace(
            table, relation_id=relation_id, name=listed.name, is_partitioned=listed.is_partitioned
        )
        columns = listed.columns or table.columns
        traced[relation_id] = replace(table, was=was, child_of=child_of, copy_of=copy_of, columns=columns)
        return traced[relation_id]

    def _follow_columns(
        self, table: TrackedTable, listed: ListedTable, lineage: tuple[Name, ...]
    ) -> TrackedTable:
        pairs = zip(table.columns, listed.columns, strict=False)
        renames = {old: new for old, new in pairs if old and new and old != new}
        if renames:
            self._projections.follow_columns(lineage, renames, table.withheld)
        withheld, suspects = (tuple(map(renames.get, x, x)) for x in (table.withheld, table.suspect_columns))
        return replace(table, withheld=withheld, suspect_columns=suspects)

    def _apply_by_name(self) -> None:
        """Pass what is tracked by relation id to `Selection` and `Projections`, which work by name."""
        self._selection.chosen = self._chosen | self._never_captured
        self._barred, self._projections.lenders = {}, {}
        for relation_id, table in self._tables.items():
            self.moves.note_history(table)
            lineage = (self._listing and self._listing.lineage(relation_id)) or (table.name,)
            if self._listing and (name := self._exclusions.barred_as(table, lineage)):
                self._barred[relation_id] = name
            if lenders := self._exclusions.lenders(table, lineage):
                self._projections.lenders[table.name] = lenders
        self._selection.barred = {self._tables[relation_id].name for relation_id in self._barred}

    def _judge(self, listing: CatalogListing) -> None:
        lists = {id: self._projections.lists(listing.lineage(id)) for id in self._tables}
        self._exclusions.prove((table, lists[id]) for id, table in self._tables.items())
        self.doubts = {}
        for relation_id, table in self._tables.items():
            lineage, found = listing.lineage(relation_id), lists[relation_id]
            withheld = found.hidden([name for name in table.columns if name]) if found else []
            is_wanted = self._selection.wants(lineage)
            if is_wanted and (doubt := next(self._exclusions.doubts(table, lineage, found), None)):
                self.doubts[relation_id] = doubt
                withheld = [name for name in table.columns if name in (*withheld, *table.withheld)]
            self._tables[relation_id] = replace(table, withheld=tuple(withheld))

    def _find_copies(
        self,
        listing: CatalogListing,
        unseen: set[int],
        before: dict[int, TrackedTable],
        gone: Collection[TrackedTable],
    ) -> bool:
        """Mark new tables that may be copies of one with excluded data. Returns whether it found any.

        An `unseen` table is compared even if it is not wanted, since its original may be gone by the time it
        is.
        """
        wanted = {id for id in self._tables if self._selection.wants(listing.lineage(id))}
        established = self._settled & wanted
        self._note_captured(self._tables[id] for id in established)
        outside = {id for id in unseen if not self._exclusions.excluded_among(self._tables[id].was)}
        listed = (listing.tables[id] for id in sorted((wanted | outside) - self._settled))
        new = [
            (self._tables[table.relation_id], table.may_be_from_query)
            for table in listed
            if not table.is_partition or established.isdisjoint(table.parent_ids)
        ]
        self._settled |= wanted
        marked = (
            self._copies.marked(new, TrackedTables(before, self._tables, gone, self.doubts)) if new else []
        )
        self._tables |= {table.relation_id: table for table in marked}
        return bool(marked)

    def _note_captured(self, tables: Iterable[TrackedTable]) -> None:
        for table in tables:
            if table.relation_id not in self.doubts:
                self._captured_names.add(table.name)
                self._copies.note_captured(table)

    def _matters(self, table: TrackedTable, listing: CatalogListing) -> bool:
        """Whether to remember a table.

        Earlier names are kept even if no line of the parameter file matches them, since a line may be
        misspelt.
        """
        is_suspect = table.copy_of or table.like_filtered or table.suspect_columns or table.perhaps_under
        if table.withheld or is_suspect or table.name in self._chosen:
            return True
        if (lists := self._projections.lists(listing.lineage(table.relation_id))) and lists.row_filter:
            return True
        has_history = len(table.was) > len(listing.lineage(table.relation_id))
        return has_history or bool(self._exclusions.excluded_among((*table.was, *table.child_of)))


def _from_trail(table: Table) -> TrackedTable:
    """Describe a captured table as the trail last had it."""
    sent = {column.attnum: column.name for column in (table.source or table.layout).columns}
    clear = {column.name for column in table.layout.columns if not column.mask}
    return TrackedTable(
        table.relation_id,
        table.name,
        _union([table.name], table.partition_of),
        columns=tuple(sent.get(attnum, "") for attnum in range(1, table.last_attnum + 1)),
        withheld=tuple(name for name in sent.values() if name not in clear),
    )


def _with_renamed_columns(
    earlier: Iterable[TrackedTable | ListedTable], listing: CatalogListing, tracked: Collection[int]
) -> dict[int, TrackedTable]:
    """Describe, as they were, the untracked tables that have a renamed column. It may be listed now."""
    return {
        was.relation_id: TrackedTable(was.relation_id, now.name, columns=was.columns)
        for was in earlier
        if was.relation_id not in tracked and (now := listing.tables.get(was.relation_id))
        if any(old and new and old != new for old, new in zip(was.columns, now.columns, strict=False))
    }


def _union(*groups: Iterable[Name]) -> tuple[Name, ...]:
    return tuple(sorted({name for group in groups for name in group}))
