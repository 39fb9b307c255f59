"""What a Replicat knows about its copy of each table. It is stored with the rows. No I/O."""

from msgspec import Struct, field

from yb_extract.trail import Layout
from yb_extract.trail.state import Name, TableState


class Link(Struct):
    """Ties a source column to a target column by number, so that renames on either side are harmless."""

    name: str
    """At the source, now."""
    attnum: int = 0
    """On the target; 0 until the column has been made or found there."""
    applied_name: str = ""
    applied_type: str = ""
    """The source's name and type when the target last followed them, or when the column was added."""
    is_added: bool = False
    old_rows: str | None = None


class Copy(Struct):
    layout: Layout
    target: Name | None
    """None for a table that is not mapped."""
    state: TableState = TableState.LIVE
    reason: str = ""
    is_loaded: bool = False
    table_oid: int = 0
    """0 until the target table is first used."""
    has_foreign_rows: bool = False
    """It held rows before we wrote any."""
    links: list[Link] = field(default_factory=list)
    kept: dict[int, str] = field(default_factory=dict)
    """Target columns whose source column was dropped, with their names."""
    applied_key: tuple[int, ...] = ()
    is_behind: bool = True
    """The target has yet to follow the layout."""
    staging: str = ""
    """The table that gathers a load, while the target keeps its old rows."""
    drops_indexes: bool = False
    owes_key: bool = False
    owes_not_null: tuple[int, ...] = ()
    """Both wait for a commit, because YugabyteDB's DDL does not see what is uncommitted."""
    partition_of: tuple[Name, ...] = ()

    @property
    def source(self) -> Name:
        return self.layout.qualified_name

    @property
    def is_written(self) -> bool:
        return self.target is not None and self.state in (TableState.LIVE, TableState.LOADING)

    @property
    def is_loading_in_place(self) -> bool:
        return self.state == TableState.LOADING and not self.staging

    def follow(self, layout: Layout) -> None:
        if layout.number != self.layout.number and self.table_oid:
            self._relink(layout)
        self.is_behind |= layout != self.layout
        self.layout = layout

    def _relink(self, layout: Layout) -> None:
        renamed = {change.was: change.column for change in layout.changes if change.kind == "rename"}
        freed = {change.column for change in layout.changes if change.kind in ("drop", "add", "rename")}
        for link in self.links:
            link.name = renamed.get(link.name, "" if link.name in freed else link.name)
        types = {column.name: column.type_name for column in layout.columns}
        self.links += [
            Link(change.column, applied_type=types[change.column], is_added=True, old_rows=change.old_rows)
            for change in layout.changes
            if change.kind == "add"
        ]

    def hold(self, state: TableState, reason: str) -> None:
        self.state, self.reason, self.staging, self.drops_indexes = state, reason, "", False
        types = {column.name: column.type_name for column in self.layout.columns}
        for link in self.links:
            if link.applied_type != types.get(link.name):  # the value may not even fit any more
                link.old_rows = None

    def forget_target(self) -> None:
        self.table_oid, self.links, self.kept, self.applied_key = 0, [], {}, ()
        self.owes_key, self.owes_not_null = False, ()
        self.is_loaded, self.has_foreign_rows, self.is_behind = False, False, True

    def reroute(self, target: Name | None) -> None:
        """The parameter file has changed, so the new target lacks what came before."""
        self.target = target
        self.forget_target()
        if self.state != TableState.NOT_CAPTURED:
            self.hold(TableState.STALE, "it was not mapped to this target until now, and needs a reload")
