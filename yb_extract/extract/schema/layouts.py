"""Builds a table's next layout from a Relation message or the catalog, and finds reasons for a gap.

Such a reason is called a doubt, and its text is shown to the user.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from yb_extract.extract.schema import column_matching
from yb_extract.model.layout import Column, Layout
from yb_extract.postgres.catalog.tables import CatalogTable
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication.pgoutput import Relation
from yb_extract.trail.state import Fingerprint, Table, TableState

REWRITTEN = "it was rewritten or truncated without its rows being streamed"
AMBIGUOUS = "several DDL statements leave it open which column is which"


def catalog_layout(entry: CatalogTable) -> Layout:
    names = {column.attnum: column.name for column in entry.columns}
    key = tuple(names[attnum] for attnum in entry.key) if set(entry.key) <= set(names) else ()
    columns = msgspec.convert(entry.columns, tuple[Column, ...], from_attributes=True)
    return Layout(*entry.name, 1, columns, key, entry.replica_identity, **_structure(entry))


def wire_layout(
    wire: Relation, known: Table | None, ahead: CatalogTable | None, dialect: Dialect, *, is_trusted: bool
) -> Layout:
    """Build a Relation message's layout. With `is_trusted`, `ahead` was read once its DDL was visible."""
    before = known.layout.columns if known else ()
    attnums: list[int | None] = [None] * len(wire.columns)
    if known and ahead and is_trusted:
        attnums = [
            *(column_matching.number_columns(known.layout, known.last_attnum, len(attnums), ahead) or attnums)
        ]
    elif is_trusted and column_matching.shape(before) == column_matching.shape(wire.columns):
        attnums = [column.attnum for column in before]
    later = catalog_layout(ahead) if ahead else None
    named = column_matching.from_wire(wire.columns, attnums, before, later.columns if later else ())
    earlier = known.layout if known else later
    key = _wire_key(wire, named, earlier, later, dialect)
    layout = Layout(wire.schema, wire.table, 1, named, key, wire.replica_identity)
    return replace(layout, **_structure(earlier)) if earlier else layout


def _structure(table: Layout | CatalogTable) -> dict[str, Any]:
    """Return the fields of a layout that come only from the catalog."""
    names = ("unique_keys", "partition_bound", "inherits", "generated", "generated_from")
    return {name: getattr(table, name) for name in names}


def _wire_key(
    wire: Relation, named: tuple[Column, ...], earlier: Layout | None, later: Layout | None, dialect: Dialect
) -> tuple[str, ...]:
    kept: tuple[str, ...] = ()
    if earlier:
        by_attnum = {column.attnum: column.name for column in named if column.attnum}
        kept = tuple(
            by_attnum.get(attnum or 0, "" if by_attnum else name)
            for attnum, name in zip(column_matching.key_attnums(earlier), earlier.key, strict=True)
        )
    flagged = tuple(column.name for column in wire.columns if column.is_key)
    identity = wire.replica_identity
    if dialect.has_reliable_key_flags and (identity == "d" or (identity == "i" and flagged)):
        # The key flags give no column order, so prefer a known key with the same columns.
        return next(key for key in (kept, later.key if later else (), flagged) if set(key) == set(flagged))
    return kept if set(kept) <= {column.name for column in named} else ()


def _outline(layout: Layout) -> tuple[object, ...]:
    """Return the parts of a layout that a Relation message carries."""
    return layout.name, column_matching.shape(layout.columns), layout.key, layout.replica_identity


def successor(before: Layout, found: Layout, ahead: CatalogTable | None) -> Layout:
    """Return `found` with the next layout number, or with the same one if readers would see no change."""
    changes = column_matching.differences(before, found, ahead)
    was, now = ((_outline(x), _structure(x), column_matching.type_facts(x.columns)) for x in (before, found))
    has_same_rules = (before.masks, before.row_filter) == (found.masks, found.row_filter)
    if was == now and has_same_rules and before.tokens == found.tokens and not changes:
        return replace(found, number=before.number, changes=before.changes)
    return replace(found, number=before.number + 1, changes=changes)


def layout_doubt(known: Table, layout: Layout) -> str | None:
    """Return why the move to this layout leaves readers' copies wrong, if it does."""
    if not column_matching.is_numbered(known.layout):
        return None  # it is stale already
    if not column_matching.is_numbered(layout):
        return AMBIGUOUS
    if known.state == TableState.LOADING and _key_changed(known.layout, layout):
        return "its key changed while it was being loaded"
    return column_matching.unexplained_values(known.layout, layout)


def catalog_doubt(
    known: Table, layout: Layout, entry: CatalogTable, dialect: Dialect, type_facts: dict[str, str]
) -> str | None:
    """Return why the catalog suggests that rows changed without being streamed, if it does.

    The stream has caught up with this reading, so no later message can explain the difference.
    """
    was, now = known.fingerprint, entry.fingerprint
    if may_be_rewritten(was, entry):
        return REWRITTEN
    if was.storage is None and not (_has_witness(was, now) or _is_only_truncated(was, entry)):
        return "it was truncated and altered, which may hide a rewrite"
    if any(
        was.type_facts.get(name, type_facts.get(name, fact)) != fact for name, fact in now.type_facts.items()
    ):
        return "an enum label or a composite type that it uses changed"
    rows_carry_the_key = dialect.has_reliable_key_flags and known.layout.replica_identity in "di"
    has_new_key = column_matching.is_numbered(known.layout) and _key_changed(known.layout, layout)
    if has_new_key and not rows_carry_the_key:
        return "its key changed at a place that the stream does not show"
    return None


def lasting_unique_keys(known: Table, entry: CatalogTable) -> tuple[tuple[int, ...], ...]:
    """Return the table's unique keys without those whose index was dropped and made again.

    Rows may have shared such a key meanwhile, which a layout without it tells a reader with KEYCOLS.
    """
    was, now = known.fingerprint.unique_indexes, entry.fingerprint.unique_indexes
    replaced = set(was.values()) & set(now.values()) - {key for id, key in was.items() if id in now}
    return tuple(key for key in known.layout.unique_keys if key not in replaced or 0 in key)


def may_be_rewritten(was: Fingerprint, entry: CatalogTable) -> bool:
    """Whether the table has new storage, and not just from VACUUM FULL, CLUSTER or SET TABLESPACE."""
    return was.storage not in (None, entry.fingerprint.storage) and not _has_witness(was, entry.fingerprint)


def has_older_writer(xid: int, was: Fingerprint, now: Fingerprint) -> bool:
    """Whether transaction `xid`, or one that began before it, has altered a column between two readings."""
    writers = set(now.column_writers).difference(was.column_writers)
    return any((xid - int(writer)) % 2**32 < 2**31 for writer in writers)


def _has_witness(was: Fingerprint, now: Fingerprint) -> bool:
    return not set(was.witnesses).isdisjoint(now.witnesses)


def _is_only_truncated(was: Fingerprint, entry: CatalogTable) -> bool:
    """Whether the streamed TRUNCATE was the table's last DDL, even within its own transaction."""
    now = entry.fingerprint
    is_same_transaction = (str(was.truncated_by), was.column_versions) == (entry.version, now.column_versions)
    return is_same_transaction and (entry.was_truncated_last or bool(entry.listed_in))


def _key_changed(before: Layout, after: Layout) -> bool:
    return column_matching.key_attnums(before) != column_matching.key_attnums(after)


def is_settled(table: Table, entry: CatalogTable) -> bool:
    """Whether the trail has everything that the catalog says about the table."""
    layout, sent = catalog_layout(entry), table.source or table.layout
    same_columns = [column.attnum for column in layout.columns] == [c.attnum for c in sent.columns]
    same_layout = _outline(sent) == _outline(replace(layout, replica_identity=sent.replica_identity))
    # These can change while no row does, as by REINDEX, which must not outdate a load.
    was, now = (
        replace(f, witnesses=(), unique_indexes={}, value_versions="")
        for f in (table.fingerprint, entry.fingerprint)
    )
    return same_columns and same_layout and was == now
