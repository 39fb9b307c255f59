"""Finds the constraints from the source that have refused a row which the source itself accepted.

Such a constraint was not in force for that row: it is NOT VALID, or was dropped for a while, or came later.
"""

import re
from collections.abc import Iterator

from yb_extract.model.structure import INDEXED, Kind, Structure
from yb_extract.targets.postgres.structure.links import Link, Links
from yb_extract.targets.postgres.target_table import TargetTable

_KINDS = {
    "23514": {Kind.CHECK, Kind.DOMAIN_CHECK},
    "23502": {Kind.NOT_NULL},
    "23505": INDEXED,
    "23P01": INDEXED,
}
_QUOTES = '"«»'


def blamed_links(links: Links, reached: Structure, table: TargetTable, message: str) -> Iterator[str]:
    """Yield the keys of the links whose counterparts the server's message names."""
    kinds = {kind for sqlstate, named in _KINDS.items() if f"({sqlstate})" in message for kind in named}
    for key, link in links.items() if kinds else ():
        if not (found := link.target) or found.kind not in kinds or _proves_a_difference(link, reached):
            continue
        is_of_table = found.relation_id == table.oid or found.table in (None, table.root, *table.parents)
        name = found.column_names[0] if found.kind is Kind.NOT_NULL else found.name
        if is_of_table and re.search(rf"[{_QUOTES}]\s?{re.escape(name)}\s?[{_QUOTES}]", message):
            yield key


def _proves_a_difference(link: Link, reached: Structure) -> bool:
    """Tell whether it is a unique index that the source had all along, so that another row must be wrong."""
    is_unchanged = not link.is_retired and link.source.id in reached.objects
    return link.source.kind in INDEXED and is_unchanged
