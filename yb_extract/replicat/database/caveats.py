"""What does not stop a Replicat, but a DBA should hear of. No I/O."""

from yb_extract.errors import Code, YbxError
from yb_extract.params.mapping import Route
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.copies import Copy
from yb_extract.replicat.database.differences import of_indexes


def caveats(copy: Copy, table: TargetTable, route: Route) -> list[YbxError]:
    return [
        YbxError(Code.TARGET_CAVEAT, f"{table.display_name}: {found.message}", found.sql)
        for found in of_indexes(copy, table, route.key_columns or copy.layout.key)
    ]
