"""Keeps the record of the target's parent tables that stand for the source's, and that take no rows from us.

They are the partitioned tables, and the inheritance parents that are not captured. The trail has no table
events for them, so they are known by their ids in the structure.
"""

import msgspec
from msgspec import Struct, field

from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.targets.postgres.checkpoint import PARENTS
from yb_extract.targets.postgres.transaction import TargetTransaction

Columns = dict[int, tuple[str, str, tuple[str, ...]]]
"""Each column's name, type and needs, by its number. The needs show a new type under an old name."""


class ParentTable(Struct):
    """The stored state of one parent table on the target."""

    oid: int = field(name="oid")
    source: Name = field(name="source")
    target: Name = field(name="target")
    """Its name on the target."""
    mapped_to: Name = field(name="mapped_to")
    """The name that the MAP gives `source`. It differs from `target` while the table is renamed aside."""
    id: str = field(name="id", default="")
    """Its id in the structure of `generation`. It is empty if only layouts name the table."""
    generation: int = field(name="generation", default=0)
    columns: Columns = field(name="columns", default_factory=dict)
    """The source's columns when the table was last seen to have them."""
    is_dropped: bool = field(name="is_dropped", default=False)
    """Whether the source has dropped it."""
    owes_drop: bool = field(name="owes_drop", default=False)
    """Whether it is to be dropped on the target once it has no children."""


class ParentTables:
    """The parent tables of one Replicat, by their OIDs on the target."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._stored = b"[]"
        self.by_oid: dict[int, ParentTable] = {}

    async def read(self) -> None:
        query = f"SELECT state FROM {PARENTS} WHERE {self._transaction.store.is_ours}"
        self._stored = (await self._transaction.connection.value(query) or "[]").encode()
        self.by_oid = {one.oid: one for one in msgspec.json.decode(self._stored, type=list[ParentTable])}

    async def save(self) -> None:
        """Store the records in the open transaction, if they have changed."""
        if (state := msgspec.json.encode(list(self.by_oid.values()))) != self._stored:
            self._stored, values = state, f"{self._transaction.store.name}, {sql.literal(state.decode())}"
            upsert = "ON CONFLICT (replicat) DO UPDATE SET state = excluded.state"
            await self._transaction.run([f"INSERT INTO {PARENTS} VALUES ({values}) {upsert}"])

    def at(self, target: Name) -> ParentTable | None:
        """Return the record of the target's table of this name."""
        table = self._transaction.tables.get(target)
        return self.by_oid.get(table.oid) if table else None

    def of(self, source: Name, mapped_to: Name) -> ParentTable | None:
        """Return the record for the source's table of this name."""
        likely = self.at(mapped_to)
        candidates = [likely] if likely and likely.source == source else self.by_oid.values()
        return next((one for one in candidates if one.source == source and not one.is_dropped), None)
