"""What removes or rebuilds something is done after the commit that calls for it.

Each step is worked out from the stored state, so a crash at any point only leaves it for the next session.
"""

from yb_extract.replicat.database import staging
from yb_extract.replicat.database.alteration import linked_columns
from yb_extract.replicat.database.copies import Copy
from yb_extract.replicat.database.destination import key_names
from yb_extract.replicat.database.indexes import IndexShelf
from yb_extract.replicat.database.shaper import Shaper
from yb_extract.replicat.group import Replicat
from yb_extract.source import sql
from yb_extract.source.connection import Connection
from yb_extract.trail.state import TableState


async def tidy(
    replicat: Replicat, connection: Connection, shaper: Shaper, shelf: IndexShelf, copies: list[Copy]
) -> list[Copy]:
    """Returns the copies that it has changed, or whose tables."""
    await staging.drop_unused(connection, replicat.name, {copy.staging for copy in copies})
    loading = {copy.target for copy in copies if copy.is_loading_in_place}
    rebuilt = await shelf.bring_back(lambda table: table not in loading)
    changed = []
    for copy in copies:
        table, route = copy.target and shaper.tables.get(copy.target), replicat.routes.route(copy.source)
        if not (table and route):
            continue
        drops_columns = (
            copy.kept and copy.state == TableState.LIVE and "DROPCOLUMN" in replicat.settings.allowed
        )
        if copy.drops_indexes or drops_columns or table.name in rebuilt:
            changed.append(copy)
        if copy.drops_indexes:
            linked = linked_columns(copy, table)
            index = table.index_for(
                linked[name].attnum for name in key_names(copy.layout, route) if name in linked
            )
            await shelf.set_aside(table, index.name if index else "")
            copy.drops_indexes = False
        if drops_columns:
            kept = (column.name for column in table.columns if column.attnum in copy.kept)
            await shaper.run([f"ALTER TABLE {table.sql_name} DROP {sql.name(name)}" for name in kept], table)
            copy.kept = {}
    await shaper.read([copy.target for copy in changed if copy.target])
    return changed
