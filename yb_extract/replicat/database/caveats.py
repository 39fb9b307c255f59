"""What does not stop a Replicat, but a DBA should hear of. No I/O."""

from yb_extract.errors import Code, YbxError
from yb_extract.params.mapping import Route
from yb_extract.replicat.database.catalog import TargetTable
from yb_extract.replicat.database.copies import Copy
from yb_extract.replicat.database.differences import of_indexes, of_types

# These keep a value whole, or refuse it. Others may round it without a word.
_NEVER_ROUNDING = ("text", "character varying", "bigint", "integer", "numeric")


def caveats(copy: Copy, table: TargetTable, route: Route) -> list[YbxError]:
    found = [
        *of_types(copy, table, but=_NEVER_ROUNDING),
        *of_indexes(copy, table, route.key_columns or copy.layout.key),
    ]
    return [YbxError(Code.TARGET_CAVEAT, f"{table.display_name}: {one.message}", one.sql) for one in found]
