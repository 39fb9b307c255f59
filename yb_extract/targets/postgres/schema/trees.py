"""Makes the target's trees of partitions and inheritance match the source's.

A table leaves a parent as soon as the trail shows that it will, so that no row is refused and no column's DDL
reaches it. It joins one when it is live and their columns agree. In between, its copy has a problem. Each
step is worked out from the copies, the structure and the target's catalog, so it is safe to repeat.
"""

import logging

from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import last_position
from yb_extract.model.structure import Kind, Structure
from yb_extract.model.structure_text import is_same_sql
from yb_extract.replicat.prefetch import PrefetchedBlock
from yb_extract.targets.postgres.renames import TableRenames
from yb_extract.targets.postgres.schema import attaching, attempts, shared_columns
from yb_extract.targets.postgres.schema.column_binding import bound_columns
from yb_extract.targets.postgres.schema.parent_ddl import ParentDdl
from yb_extract.targets.postgres.schema.parents import ParentTable, ParentTables
from yb_extract.targets.postgres.schema.source_tree import SourceTree, has_columns_of, is_same_bound
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.tables import TargetTables
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction
from yb_extract.trail.state import TableState

log = logging.getLogger(__name__)


class Trees:
    """Detaches and attaches the tables of one session."""

    def __init__(
        self,
        transaction: TargetTransaction,
        tables: TargetTables,
        parents: ParentTables,
        renames: TableRenames,
    ) -> None:
        self._transaction = transaction
        self._routes = transaction.replicat.routes
        self._tables = tables
        self._parents = parents
        self._ddl = ParentDdl(transaction, tables, parents, renames)
        self._source = SourceTree(Structure())
        self._ahead: PrefetchedBlock | None = None
        """A later block, whose structure shows which tables a column's DDL was for."""
        self._recent: Structure | None = None
        self._looked_for: set[Name] = set()
        self._bounds: dict[int, str] = {}
        """The source's text of each bound that we have attached a table with, by the table's OID."""
        self._outside: set[Name] = set()
        """The copies that may lack a parent."""
        self._is_open = self._may_attach = False
        transaction.before_loosening.append(self.loosen)
        transaction.before_shared_ddl = self.before_shared_ddl

    async def loosen(self) -> None:
        """Give the source's parents their tables, and detach the tables that have left theirs."""
        tables, is_new = self._tables, await self._take_structures()
        names, tables.unplaced = set(tables.copies) if is_new else tables.unplaced, set()
        due = [copy for name in sorted(names) if self._concerns_a_tree(copy := tables.copies[name])]
        if not (due or is_new):
            return
        await self._transaction.applier.wait()
        self._may_attach, reached = True, self._source.reached
        if reached.generation and (is_new or any(map(self._may_affect_parents, due))):
            await self._ddl.follow(reached)
        named = {name for copy in due if not _has_departed(copy) for name in copy.partition_of}
        await self._ddl.adopt(unknown := named - reached.tables.keys() - self._looked_for)
        self._looked_for |= unknown
        for record in list(self._parents.by_oid.values()):
            await self._loosen_parent(record)
        has_detached = False
        for copy in due:
            has_detached |= await self._loosen_copy(tables.copies[copy.source])
        for record in list(self._parents.by_oid.values()) if has_detached else ():
            await self._loosen_parent(record)
        await self._ddl.drop_emptied()
        if self._parents.by_oid and (is_new or has_detached or any(map(_has_departed, due))):
            await self._ddl.follow_columns(reached)
        await self._place_parents()
        await self._parents.save()

    async def _take_structures(self) -> bool:
        """Note the structures that are known now, and return whether any is new."""
        transaction, is_first = self._transaction, not self._is_open
        if is_first:
            self._is_open = True
            await self._parents.read()
            await self._ddl.locate()
        if (
            self._ahead
            and transaction.reached
            and transaction.reached >= last_position(self._ahead.items[-1])
        ):
            self._ahead = None
        reached, ahead = transaction.structures.reached, [self._ahead.structure] if self._ahead else []
        old, new = self._source, SourceTree(reached, (transaction.structures.newest, *ahead), self._recent)
        self._source = new
        before, after = ([*map(id, (tree.reached, *tree.later, tree.recent))] for tree in (old, new))
        return is_first or before != after

    def _concerns_a_tree(self, copy: TableCopy) -> bool:
        table = self._table_of(copy)
        is_in_one = copy.parents or copy.misplaced or (table and table.parents)
        return bool(copy.target and (is_in_one or self._may_affect_parents(copy)))

    def _may_affect_parents(self, copy: TableCopy) -> bool:
        """Tell whether the copy has, or had, a name that belongs to a parent."""
        source = self._source.reached.tables.get(copy.source)
        record = self._parents.at(copy.target) if copy.target else None
        return bool((source and source.definition) or (record and not _has_departed(copy)))

    def _table_of(self, copy: TableCopy) -> TargetTable | None:
        table = self._transaction.tables.get(copy.target) if copy.target else None
        return table if table and table.oid == copy.table_oid else None

    def _parent_table(self, source: Name) -> TargetTable | None:
        """Return the target's table that stands for this parent."""
        if not (route := self._routes.route(source)):
            return None
        if record := self._parents.of(source, route.target):
            return self._transaction.tables.get(record.target)
        return self._table_of(copy) if (copy := self._tables.copies.get(source)) else None

    async def _loosen_parent(self, record: ParentTable) -> None:
        table = self._transaction.tables.get(record.target)
        if not (table and table.is_partition and (above := self._parents.at(table.parents[0]))):
            return
        links = self._source.links_of_parent(record.id)
        has_left = above.id and not all(self._has_bound(table, above, one.get(above.id)) for one in links)
        if record.id and not links:  # it is no longer selected, so only its partitions' last gaps can tell
            has_left = any(
                copy.partition_of[-1:] == (record.source,) for copy in self._tables.copies.values()
            )
        elif record.generation and not record.id:  # it went while there was no slot
            has_left = not table.has_children
        if has_left or record.is_dropped or (above.is_dropped and links):
            self._ddl.note_refusal(record.source, await self._detach(table, above.target))

    def _has_bound(self, table: TargetTable, parent: ParentTable, bound: str | None) -> bool:
        """Tell whether a partition may keep its bound. None says that the source has it under no such parent.

        Where the DBA has partitioned the target by another key, the bounds are the DBA's too.
        """
        if not bound or self._bounds.get(table.oid) == bound or is_same_bound(table.partition_bound, bound):
            return bound is not None
        source, key = self._source.reached.objects.get(parent.id), self._transaction.tables[parent.target]
        return bool(source) and not is_same_sql(key.partition_key, source.definition if source else "")

    async def _loosen_copy(self, copy: TableCopy) -> bool:
        """Take the copy's table out of the parents that it has left, and return whether there were any."""
        if not (table := self._table_of(copy)):
            return False
        self._outside.add(copy.source)
        left = [parent for parent in table.parents if self._has_left(copy, table, parent)]
        problem = ""
        for parent in left:
            if refusal := await self._detach(table, parent):
                problem = (
                    f"it has left its parent at the source, and {display_name(*parent)} still has its rows: "
                    f"{refusal}; {attaching.detach(table, parent)}"
                )
        if not copy.owes_drop:  # which has a problem of its own
            self._note_problem(copy, problem, has_moved=bool(left))
        return bool(left)

    def _has_left(self, copy: TableCopy, table: TargetTable, parent: Name) -> bool:
        """Tell whether the table must leave this parent. One that stands for none of the source's stays."""
        record, above = self._parents.at(parent), self._transaction.tables.get(parent)
        if not (record or (above and not table.is_partition and self._tables.owner_of(above))):
            return False
        if _has_departed(copy):
            return bool(copy.cause and copy.cause.frees_name) or not copy.parents
        if not table.is_partition:
            names, lost = set(copy.layout.inherits), set(self._source.lost_parents(copy.source))
            is_unclear = not lost <= names  # the parent that it leaves has been renamed too
            # A parent's record may still go by the name that this copy has taken from it.
            owner = self._tables.owner_of(above) if above else None
            stays = owner and not _has_departed(owner) and owner.source in names - lost
            return is_unclear or not (stays or any(self._parent_table(n) is above for n in names - lost))
        assert record
        if record.id and (links := self._source.links(copy.source)):
            return not all(self._has_bound(table, record, one.get(record.id)) for one in links)
        if record.is_dropped or not copy.partition_of:
            return True
        wanted = self._parent_table(copy.partition_of[0])
        return wanted not in (None, above) or not self._has_bound(table, record, copy.layout.partition_bound)

    async def _detach(self, table: TargetTable, parent: Name) -> str:
        refusal = await attempts.attempt(self._transaction, [attaching.detach(table, parent)])
        self._bounds.pop(table.oid, None)
        await self._tables.reread([parent, *attempts.with_descendants(self._transaction, table.name)])
        return refusal

    def _note_problem(self, copy: TableCopy, problem: str, *, has_moved: bool = False) -> None:
        if has_moved or problem != copy.misplaced:
            copy.misplaced = problem
            self._transaction.changed.add(copy.source)
            self._tables.unsettled.add(copy.source)

    async def _place_parents(self) -> None:
        """Attach each parent that is itself a partition."""
        records = {record.id: record for record in self._parents.by_oid.values() if record.id}
        for record in records.values():
            table, links = (
                self._transaction.tables.get(record.target),
                self._source.links_of_parent(record.id),
            )
            for id, bound in links[0].items() if links and links.count(links[0]) == len(links) else ():
                if table and id in records and records[id].target not in table.parents:
                    in_use = self._source.column_names(record.id)
                    refusal = await self._attach(table.name, records[id].target, bound, in_use)
                    self._ddl.note_refusal(record.source, refusal)

    async def tighten(self) -> None:
        """Attach the live tables that lack a parent. Call it between source transactions, after their DDL."""
        await self.loosen()
        if not self._may_attach:
            return
        names, self._outside, self._may_attach = self._outside, set(), False
        for copy in (self._tables.copies[name] for name in sorted(names)):
            if self._table_of(copy) and copy.state == TableState.LIVE and not copy.owes_ddl:
                for parent in copy.parents:
                    await self._place_copy(copy, parent)
        await self._parents.save()

    async def _place_copy(self, copy: TableCopy, source: Name) -> None:
        route, table, reached = self._routes.route(source), self._table_of(copy), self._source.reached
        if not (route and table):
            return
        if not copy.partition_of and source not in self._tables.copies and not self._parent_table(source):
            await self._transaction.read_tables([route.target])
            if source in reached.tables:
                await self._ddl.provide(reached, reached.tables[source], route.target)
        parent, bound = self._parent_table(source), copy.layout.partition_bound
        if parent and parent.name in table.parents:
            return
        self._outside.add(copy.source)
        refusal = self._ddl.refusals.get(source, "")
        if parent and bool(bound) == bool(copy.partition_of) and self._may_join(copy, source, bound):
            above = reached.parts(reached.tables[source], Kind.COLUMN) if source in reached.tables else []
            in_use = [c.name for c in above] + [c.name for c in bound_columns(copy, table).values()]
            if {c.name for c in parent.columns} - set(in_use):  # relatives may be ahead of the structure
                relatives = self._transaction.members(parent)
                in_use += [name for other, _ in relatives for name in _shared_columns(other, source)]
            refusal = await self._attach(table.name, parent.name, bound, in_use)
            if owner := self._tables.owner_of(parent):  # it may have got the parent's dropped columns
                gained = self._transaction.tables[table.name].columns[len(table.columns) :]
                dropped = set(owner.kept.values()) - set(in_use)
                copy.kept |= {c.attnum: c.name for c in gained if c.name in dropped}
        problem = f"a query of {display_name(*route.target)} does not find its rows: {refusal}" * bool(
            refusal
        )
        if problem and problem != copy.misplaced:
            log.warning("%s: %s", copy.layout.name, problem)
        apart = f"write MAPEXCLUDE {display_name(*source)} and a MAP for the partitions alone"
        fix = f"; remove that obstacle and start again, or {apart}"
        self._note_problem(copy, problem and problem + fix, has_moved=bool(parent))

    def _may_join(self, copy: TableCopy, source: Name, bound: str) -> bool:
        """Tell whether the structures agree with the layout, which may be older, on this parent and bound."""
        if not (parent := self._source.reached.tables.get(source)):
            return not any(self._source.lost_parents(copy.source))
        return all(links.get(parent.id) == bound for links in self._source.links(copy.source))

    async def _attach(self, name: Name, parent: Name, bound: str, in_use: list[str]) -> str:
        """Put a table under a parent, and return "" or why not. `in_use` are the source's columns."""
        transaction = self._transaction
        await transaction.applier.wait()
        await transaction.read_tables([name, parent])
        table, above = transaction.tables[name], transaction.tables[parent]
        if not attaching.have_same_columns(table, above, in_use):
            return f"{table.display_name} and {above.display_name} have different columns"
        statements = await attaching.attach(transaction.server, table, above, bound)
        if not (refusal := await attempts.attempt(transaction, statements)):
            self._bounds[table.oid] = bound
        has_new_columns = not {c.name for c in table.columns} <= {c.name for c in above.columns}
        family = attempts.with_descendants(transaction, above.root) if has_new_columns else [parent]
        await self._tables.reread([*family, *attempts.with_descendants(transaction, name)])
        return refusal

    async def before_shared_ddl(self, copy: TableCopy, table: TargetTable) -> bool:
        """Detach the tables that the source had detached before it altered columns that they share here.

        The stream shows a column's DDL at once and a DETACH never, so this reads ahead to the structure that
        has the DDL. Returns whether the table has changed its place.
        """
        reached = self._transaction.structures.reached
        known = [reached, self._transaction.structures.newest, *self._source.later]
        source = reached.tables.get(copy.source)

        def shows_ddl(structure: Structure) -> bool:
            table = structure.objects.get(source.id) if source else structure.tables.get(copy.source)
            return has_columns_of(structure, table, copy.layout)

        if reached.generation and not any(map(shows_ddl, known)):
            first: list[PrefetchedBlock] = []

            def is_wanted(block: PrefetchedBlock) -> bool:
                if is_new := any(item.op == "structure" for item in block.items):
                    first.append(block)
                return is_new and (shows_ddl(block.structure) or len(first) > 1)

            await self._tables.creation.find_block(is_wanted)
            self._ahead = first[-1] if first else self._ahead
            known += [block.structure for block in first]
        if (showing := [*filter(shows_ddl, known)]) and not any(one.is_current for one in showing):
            self._recent = showing[-1]  # a migration often holds a lock, or goes on, while it is read
        self._transaction.shared_ddl_structure = (showing or known)[-1]
        await self._transaction.before_ddl(copy)
        await self.loosen()
        await self._separate(copy, self._transaction.tables[table.name])
        return self._transaction.tables.get(table.name) != table

    async def _separate(self, copy: TableCopy, table: TargetTable) -> None:
        """Detach, until `tighten`, the tables that keep a column which the copy's DDL renames aside."""
        structure, family = self._transaction.shared_ddl_structure, self._transaction.members(table)
        for other, member in shared_columns.to_separate(structure, copy, table, family):
            for parent in member.parents:
                await self._detach(member, parent)
            self._outside.add(other.source)
            self._may_attach = True
            self._note_problem(other, other.misplaced, has_moved=True)


def _shared_columns(copy: TableCopy, parent: Name) -> tuple[str, ...]:
    """Return the columns of a captured partition of this parent, which all its other partitions have too."""
    return tuple(copy.layout.column_names) if parent in copy.partition_of and not _has_departed(copy) else ()


def _has_departed(copy: TableCopy) -> bool:
    return copy.state == TableState.NOT_CAPTURED
