"""Says which of the target's values have come from the source, so that the source's DDL may remove them."""

from collections.abc import Collection

from yb_extract.model.names import Name
from yb_extract.targets.postgres.load import checksum_checks
from yb_extract.targets.postgres.transaction import TargetTransaction


class CopiedValues:
    """Answers for one step. Each table's rows are checked at most once, and only when asked for."""

    def __init__(
        self, transaction: TargetTransaction, streamed: Collection[Name], shared: Collection[Name]
    ) -> None:
        """`streamed` are this Replicat's tables, and `shared` the source's tables that another one writes."""
        self._transaction = transaction
        self.tables = {*streamed, *shared}
        self._rows = dict.fromkeys(set(shared).difference(streamed), "true")
        self._own_columns = _own_columns(transaction)

    def has_column(self, table: Name, column: str) -> bool:
        """Tell whether a column is a copy of the source's, or was one."""
        return table in self.tables and column not in self._own_columns.get(table, ())

    async def rows(self, name: Name) -> str:
        """Return the condition for a copied table's rows that we wrote, or have permission to replace."""
        if name not in self._rows:
            is_allowed = "REPLACEROWS" in self._transaction.replicat.settings.allowed
            self._rows[name] = "true" if is_allowed else " OR ".join(["false", *await self._our_scopes(name)])
        return self._rows[name]

    async def _our_scopes(self, name: Name) -> list[str]:
        transaction, scopes = self._transaction, []
        await transaction.applier.wait()
        for copy in transaction.copies.values():
            if copy.target == name and (table := transaction.tables.get(name)):
                is_permitted = await transaction.store.has_permit(copy.source)
                if is_permitted or (await checksum_checks.check_rows(transaction, copy, table)).are_ours:
                    scopes.append(copy.part_of(table).scope)
        return scopes


def _own_columns(transaction: TargetTransaction) -> dict[Name, set[str]]:
    """Return the stored columns of each copy's table that no column of the source has filled."""
    own: dict[Name, set[str]] = {}
    for copy in transaction.copies.values():
        if copy.target and (table := transaction.tables.get(copy.target)):
            attnums = {binding.attnum for binding in copy.bindings}.union(copy.kept)
            names = () if copy.table_oid == table.oid and any(attnums) else copy.layout.column_names
            ours = (c.name for c in table.columns if c.attnum in attnums or c.name in names)
            stored = {column.name for column in table.columns if not column.is_generated}
            own.setdefault(copy.target, stored).difference_update(ours)
    return own
