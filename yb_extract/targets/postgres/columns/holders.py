"""Finds the target's columns whose values hold a composite type, since a change of the type changes those."""

from typing import Literal

from msgspec import Struct

from yb_extract.model.names import Name
from yb_extract.model.structure import Kind
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.columns.source_objects import SourceObjects
from yb_extract.targets.postgres.transaction import TargetTransaction


class Holder(Struct, frozen=True):
    """A column that holds a composite type."""

    table: Name
    table_oid: int
    column: str
    attnum: int
    place: Literal["whole", "nested", "typed", "redeclared"]
    """Whether the type is its whole value or nested in that, or the column is one of the type's attributes.

    An attribute is `typed` in a typed table and its descendants. It is `redeclared` in a descendant that also
    defines the column itself, where it takes the attribute's new type but outlasts its drop.
    """
    description: str
    is_in_view: bool


async def find_holders(transaction: TargetTransaction, type_oid: str) -> list[Holder]:
    """Return the holders in all relations that store rows. `type_oid` is SQL for the type's OID.

    Our own tables are left out. So are the source's materialized views, which lose the same values there.
    """
    used = f"SELECT DISTINCT atttypid, atttypid, -1 FROM pg_attribute WHERE atttypid >= {FIRST_USER_OID}"
    holders = await transaction.connection.fetch(
        f"""{with_type_parts(used)}, family(id) AS (
                SELECT oid FROM pg_class WHERE reloftype = {type_oid}
                UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = id
            ), attributes AS (
                SELECT id, attname FROM family, pg_attribute JOIN pg_class c ON c.oid = attrelid
                WHERE reltype = {type_oid}
            )
            SELECT json_build_array(nspname, relname) AS "table", c.oid::bigint AS table_oid,
                   attname AS "column", attnum,
                   CASE WHEN reloftype = {type_oid} THEN 'typed'
                        WHEN (c.oid, attname) IN (TABLE attributes)
                            THEN CASE WHEN attislocal THEN 'redeclared' ELSE 'typed' END
                        WHEN atttypid = {type_oid} THEN 'whole' ELSE 'nested' END AS place,
                   pg_describe_object('pg_class'::regclass, c.oid, attnum) AS description,
                   relkind = 'm' AS is_in_view
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
            WHERE (relkind = 'r' OR relkind = 'm' AND relispopulated)
              AND relpersistence <> 't' AND nspname <> '{SCHEMA}'
              AND ((c.oid, attname) IN (TABLE attributes) OR atttypid IN (
                  SELECT whole FROM parts WHERE type = {type_oid}
                      OR type IN (SELECT reltype FROM pg_class WHERE oid IN (TABLE family))))
            ORDER BY c.oid, attnum""",
        Holder,
    )
    return [one for one in holders if not (one.is_in_view and _is_sources_view(transaction, one))]


def _is_sources_view(transaction: TargetTransaction, holder: Holder) -> bool:
    """Tell whether the source has a materialized view of that name, or had the one that this stands for."""
    views = (one for one in SourceObjects(transaction).newest if one.kind is Kind.MATERIALIZED_VIEW)
    is_named = any(view.qualified_name == holder.table for view in views)
    return is_named or bool(transaction.linked_source(f"pg_class:{holder.table_oid}"))
