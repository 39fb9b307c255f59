"""Decides which tables an Extract wants, and which of them can be streamed safely."""

from collections.abc import Iterable, Sequence
from functools import cache

from yb_extract.config.settings.extract import ExtractSettings
from yb_extract.extract.schema import layouts
from yb_extract.extract.schema.aliases import Projections
from yb_extract.extract.schema.exclusions import Exclusions
from yb_extract.extract.schema.mask_obstacles import mask_obstacles
from yb_extract.extract.schema.projection import Obstacle
from yb_extract.extract.schema.table_tracker import TableTracker
from yb_extract.mapping.table_rules import TableRule, TableRules
from yb_extract.model.names import Name, Selection
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.tables import Catalog, CatalogTable
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication.publications import own_publication
from yb_extract.trail.state import Table, TrailState

NO_COLUMNS = "the stream would send none of its columns"
IS_NAMED = "it is asked for by name"
_NOTHING, _CHANGE = "n", "c"


class Eligibility:
    """The parameter file's choice of tables and columns, kept up to date by each reading of the catalog."""

    def __init__(self, settings: ExtractSettings, dialect: Dialect, state: TrailState) -> None:
        registration = state.registration
        self.settings = settings
        self.group = settings.group
        self.dialect = dialect
        self.plugin = registration.slot.plugin if registration else settings.plugin or dialect.default_plugin
        self.publication_names = settings.publications or (own_publication(self.group),)
        self.selection = Selection(settings.tables, settings.excluded_tables)
        self.rules = TableRules(settings.table_rules)
        self.filter_tables = frozenset(settings.filter_tables)
        self.projections = Projections(
            settings.table_rules, state.choices.aliases, cache(settings.mask_secret)
        )
        self.exclusions = Exclusions(self.group, self.selection, self.projections, settings.table_rules)
        self.tracker = TableTracker(state, self.exclusions, settings.filter_tables)
        self._state = state
        self._undecided = frozenset(state.choices.undecided)
        self.frozen_identities: dict[int, str] | None = None
        """The replica identities that the slot froze when it was made. None if the catalog's apply."""
        if registration and dialect.freezes_replica_identity:
            self.frozen_identities = registration.frozen_identities
        self._streamed_partitions: frozenset[int] | None = None
        """The partitions that the slot streams. None if it streams every partition of a published parent."""
        if registration and registration.refresh_seconds is None and not dialect.notices_new_partitions:
            self._streamed_partitions = frozenset(registration.published_tables)

    def open_catalog(self, *, for_new_slot: bool = False) -> Catalog:
        """Make a catalog reader for the wanted tables. Each of its readings updates this object."""
        return Catalog(
            self.dialect,
            self.publication_names,
            self.watches,
            "" if self.settings.publications else self.publication_names[0],
            None if for_new_slot else self._streamed_partitions,
            self.settings.filter_tables,
            on_listing=self.tracker.follow,
            lists_columns=self.tracker.moves.is_guarding,
        )

    def rule(self, lineage: Sequence[Name]) -> TableRule | None:
        """Return the TABLE statement whose switches apply. A table that only `table add` chose has none."""
        return next(iter(self.rules.matching(lineage)), None)

    def skips_changes(self, table: Table) -> bool:
        """Whether a switch or FILTERTABLE keeps changes of it out of the trail, now or after a start."""
        rule = self.rule(table.lineage)
        return bool(table.skipped or self.filter_tables or (rule and rule.ignored))

    def filters(self, lineage: Sequence[Name]) -> bool:
        return not self.filter_tables.isdisjoint(lineage)

    def watches(self, lineage: Sequence[Name]) -> bool:
        """Whether the Extract needs a table's changes, to capture them or for FILTERTABLE."""
        return self.filters(lineage) or self.selection.wants(lineage)

    def to_publish(self, tables: Iterable[CatalogTable]) -> list[CatalogTable]:
        return [t for t in tables if not t.is_published and self.watches(t.lineage) and not self.obstacle(t)]

    def to_unpublish(self, tables: Iterable[CatalogTable], publication: str) -> list[CatalogTable]:
        return [t for t in tables if publication in t.listed_in and not self.watches(t.lineage)]

    def captures(self, table: CatalogTable) -> bool:
        return self.selection.wants(table.lineage) and not self.obstacle(table)

    def obstacle(self, table: CatalogTable) -> Obstacle | None:
        """Return what keeps a table from being captured, if anything does."""
        found = self.stream_obstacle(table)
        return found if found and found.loses_changes else self.column_obstacle(table) or found

    def why_needed(self, table: CatalogTable) -> str:
        """Return why nothing is green without this table, if that is so. A wildcard alone is no reason."""
        if self.selection.names(table.lineage) or self.selection.choice(table.lineage):
            return IS_NAMED
        if not all(map(self._state.tables.keys().isdisjoint, self.tracker.trees_of(table.relation_id))):
            return "a query of its parent would lack its rows"
        return "it waits for a decision" if self.is_undecided(table) else ""

    def is_undecided(self, table: CatalogTable) -> bool:
        return table.relation_id in self._undecided and self.selection.choice(table.lineage) is None

    def column_obstacle(self, table: CatalogTable) -> Obstacle | None:
        """Return why the file's exclusions and column lists are unclear or unusable for this table."""
        if self.filters(table.lineage):
            return None
        if self.is_undecided(table):
            choices = " or ".join(f"`yb-extract table {verb} {self.group}`" for verb in ("add", "remove"))
            return Obstacle("only the lost trail knew whether it was removed", f"decide with {choices}")
        if lists := self.projections.lists(table.lineage):
            source = layouts.catalog_layout(table)
            misfit = lists.misspelling(source) or lists.misfit(source, lists.narrow(source), self.dialect)
            if misfit := misfit or next(mask_obstacles(table, lists), None):
                return misfit
        return self.tracker.doubts.get(table.relation_id)

    def stream_obstacle(self, table: CatalogTable) -> Obstacle | None:
        """Return why the server cannot stream this table's changes safely, if it cannot."""
        alter = f"ALTER TABLE {sql.name(*table.name)}"
        if table.is_foreign:
            return Obstacle(
                "it is a foreign table, whose rows are elsewhere", "leave it out with TABLEEXCLUDE"
            )
        if not table.is_logged:
            return Obstacle("it is unlogged, so its changes are never streamed", f"{alter} SET LOGGED")
        if table.is_published_as_root:
            return Obstacle(
                "publish_via_partition_root hides its name, and a TRUNCATE of it",
                "use a publication with publish_via_partition_root = false",
            )
        if not table.columns:
            return Obstacle(NO_COLUMNS, "give it a published, plain column")
        if table.unsent_attnums.intersection(table.key):
            return Obstacle("the stream would not send all of its key", "key it on published, plain columns")
        if not table.key and not self.dialect.streams_keyless_tables:
            reason = f"it has no primary key, which {self.dialect.product} needs"
            return Obstacle(reason, f"{alter} ADD PRIMARY KEY (...)")
        if not table.key and table.replica_identity != "f":
            return Obstacle(
                "it has no usable key, so once published the server would refuse its updates and deletes",
                f"{alter} ADD PRIMARY KEY (...), or {alter} REPLICA IDENTITY FULL",
                loses_changes=False,
            )
        if table.replica_identity == "f" and table.unsent_attnums and self.dialect.major >= 18:
            return Obstacle(
                "its FULL replica identity has a column that is not sent, such as a generated one, "
                "so once published the server would refuse its updates and deletes",
                f"give it a key and {alter} REPLICA IDENTITY DEFAULT, "
                "or use a publication with publish_generated_columns = stored",
                loses_changes=False,
            )
        if not self.dialect.freezes_replica_identity:
            return self._identity_obstacle(table, f"{alter} REPLICA IDENTITY DEFAULT")
        if self.plugin == "pgoutput":
            return self._identity_obstacle(table, "remove PLUGIN pgoutput")
        return self._identity_obstacle(table, f"{alter} REPLICA IDENTITY CHANGE")

    def _identity_obstacle(self, table: CatalogTable, remedy: str) -> Obstacle | None:
        has_lost_index = table.replica_identity == "i" and not table.has_identity_index
        problem = self._identity_problem(_NOTHING if has_lost_index else table.replica_identity)
        if self.frozen_identities is None:
            loses_changes = not self.dialect.refuses_updates_without_identity
            return Obstacle(problem, remedy, loses_changes) if problem else None
        new_slot = f"give it a new slot with `yb-extract recover {self.group}`"
        if frozen := self._identity_problem(self.frozen_identities.get(table.relation_id, _CHANGE)):
            fix = f"{remedy}, then {new_slot}" if problem else new_slot
            return Obstacle(f"in this slot, {frozen}", fix, needs_only_a_new_slot=not problem)
        return Obstacle(problem, remedy, loses_changes=False) if problem else None

    def _identity_problem(self, identity: str) -> str | None:
        if identity == _NOTHING:
            return "it has no replica identity"
        if identity == _CHANGE and self.plugin == "pgoutput":
            return "its replica identity is CHANGE, which the pgoutput plugin cannot stream"
        return None
