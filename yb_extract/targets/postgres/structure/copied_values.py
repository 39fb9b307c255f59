"""Says which of the target's values have come from the source, so that the source's DDL may remove them."""

from collections.abc import Collection
from typing import Self

from yb_extract.model.names import Name
from yb_extract.targets.postgres import catalog
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable
from yb_extract.targets.postgres.transaction import TargetTransaction

_Copy = tuple[TableCopy, RowChecksum | None, TargetTable]
"""A copy, the rows that its Replicat has written, and its table."""


class CopiedValues:
    """Answers for one step. Each table's rows are checked at most once, and only when asked for."""

    def __init__(
        self, transaction: TargetTransaction, streamed: Collection[Name], shared: list[_Copy]
    ) -> None:
        """`streamed` are this Replicat's tables, and `shared` others' copies of the source's tables."""
        self._transaction, self._shared = transaction, shared
        self.tables = {*streamed, *(table.name for _, _, table in shared)}
        self._rows: dict[Name, str] = {}
        self._own_columns = _own_columns([*self._our_copies(), *shared])

    @classmethod
    async def read(
        cls, transaction: TargetTransaction, streamed: Collection[Name], unmapped: Collection[Name]
    ) -> Self:
        """`unmapped` are the source's other tables, which another Replicat may write."""
        others = await transaction.store.read_others_copies() if unmapped else []
        found = [(copy.target, copy, own) for copy, own in others if copy.target and copy.target in unmapped]
        tables = await catalog.read_tables(
            transaction.connection,
            transaction.dialect,
            {name for name, _, _ in found},
            source_trims_numerics=transaction.source_trims_numerics,
        )
        return cls(
            transaction, streamed, [(c, own, tables[name]) for name, c, own in found if name in tables]
        )

    def has_column(self, table: Name, column: str) -> bool:
        """Tell whether a column is a copy of the source's, or was one."""
        return table in self.tables and column not in self._own_columns.get(table, ())

    async def rows(self, name: Name) -> str:
        """Return the condition for a copied table's rows that a Replicat wrote, or that we may replace."""
        if name not in self._rows:
            is_allowed = "REPLACEROWS" in self._transaction.replicat.settings.allowed
            self._rows[name] = "true" if is_allowed else " OR ".join(["false", *await self._our_scopes(name)])
        return self._rows[name]

    def _our_copies(self) -> list[_Copy]:
        transaction = self._transaction
        return [
            (copy, transaction.applier.own_rows.get(copy.source), transaction.tables[copy.target])
            for copy in transaction.copies.values()
            if copy.target in transaction.tables
        ]

    async def _our_scopes(self, name: Name) -> list[str]:
        transaction, scopes = self._transaction, []
        await transaction.applier.wait()
        for copy, own, table in (*self._our_copies(), *self._shared):
            if table.name == name and (
                await transaction.store.has_permit(copy.source)
                or (await checksum_checks.check_rows(transaction, own, copy, table)).are_ours
            ):
                scopes.append(copy.part_of(table).scope)
        return scopes


def _own_columns(copies: list[_Copy]) -> dict[Name, set[str]]:
    """Return the stored columns of each copy's table that no column of the source has filled."""
    own: dict[Name, set[str]] = {}
    for copy, _, table in copies:
        attnums = {binding.attnum for binding in copy.bindings}.union(copy.kept)
        names = () if copy.table_oid == table.oid and any(attnums) else copy.layout.column_names
        ours = (c.name for c in table.columns if c.attnum in attnums or c.name in names)
        stored = {column.name for column in table.columns if not column.is_generated}
        own.setdefault(table.name, stored).difference_update(ours)
    return own
