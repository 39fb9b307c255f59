"""Builds the statements that put a table under a parent, or take it out."""

from collections.abc import Collection

from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.target_table import TargetTable


def detach(table: TargetTable, parent: Name) -> str:
    if table.is_partition:
        return f"ALTER TABLE {sql.name(*parent)} DETACH PARTITION {table.sql_name}"
    return f"ALTER TABLE {table.sql_name} NO INHERIT {sql.name(*parent)}"


async def attach(server: TargetServer, table: TargetTable, parent: TargetTable, bound: str) -> list[str]:
    """Build the ATTACH or, without a bound, the INHERIT, after all that the server asks for beforehand.

    The table gets the parent's further columns, collations, NOT NULLs and checks. A partition's own further
    columns, which the source has dropped or a DBA has added, go to its whole tree.
    """
    statements = await _fitting(server, table, parent)
    if not bound:
        return [*statements, f"ALTER TABLE {table.sql_name} INHERIT {parent.sql_name}"]
    statements += await _without_other_key(server, table, parent)
    for column in table.columns:
        if all(column.name != other.name for other in parent.columns):
            rule = f" GENERATED ALWAYS AS ({column.expression}) STORED" * column.is_generated
            statements.append(f"{parent.alter()} ADD {sql.name(column.name)} {column.type_name}{rule}")
    partition = f"{table.sql_name} {parent.bound_clause(bound)}"
    return [*statements, f"ALTER TABLE {parent.sql_name} ATTACH PARTITION {partition}"]


async def _without_other_key(server: TargetServer, table: TargetTable, parent: TargetTable) -> list[str]:
    """Make way for the parent's primary key. The columns of the table's own stay unique."""
    rows = await server.connection.query(
        f"""SELECT format('DROP CONSTRAINT %I', own.conname), replace(mine, 'PRIMARY KEY', 'ADD UNIQUE')
            FROM pg_constraint own, pg_get_constraintdef(own.oid) AS mine, pg_constraint above
            WHERE (own.conrelid, own.contype, above.conrelid, above.contype)
                = ({table.oid:d}, 'p', {parent.oid:d}, 'p') AND mine <> pg_get_constraintdef(above.oid)"""
    )
    is_implied = _primary_columns(table) == _primary_columns(parent)
    return [f"ALTER TABLE {table.sql_name} {drop}" + f", {add}" * (not is_implied) for drop, add in rows]


def _primary_columns(table: TargetTable) -> set[str]:
    attnums = {attnum for index in table.unique_indexes if index.is_primary for attnum in index.attnums}
    return {column.name for column in table.columns if column.attnum in attnums}


async def _fitting(server: TargetServer, table: TargetTable, parent: TargetTable) -> list[str]:
    generated = "a.attgenerated <> ''" if server.dialect.has_generated_columns else "false"
    rows = await server.connection.query(
        f"""SELECT change FROM (
                SELECT 1, a.attnum, CASE
                    WHEN own.attname IS NULL THEN concat(format('ADD %I ', a.attname), typed, (
                        SELECT format(CASE WHEN {generated} THEN ' GENERATED ALWAYS AS (%s) STORED'
                                      ELSE ' DEFAULT %s' END, pg_get_expr(adbin, adrelid))
                        FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum)),
                        CASE WHEN a.attnotnull THEN ' NOT NULL' END)
                    ELSE nullif(concat_ws(', ',
                        CASE WHEN own.attcollation <> a.attcollation AND own.atttypid = a.atttypid
                                  AND own.atttypmod = a.atttypmod
                             THEN format('ALTER %I TYPE %s', a.attname, typed) END,
                        CASE WHEN a.attnotnull AND NOT own.attnotnull
                             THEN format('ALTER %I SET NOT NULL', a.attname) END), '') END
                FROM pg_attribute a
                LEFT JOIN pg_attribute own ON own.attrelid = {table.oid:d} AND own.attname = a.attname,
                concat(format_type(a.atttypid, a.atttypmod), (
                    SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname)
                    FROM pg_collation WHERE oid = a.attcollation)) AS typed
                WHERE a.attrelid = {parent.oid:d} AND a.attnum > 0 AND NOT a.attisdropped
                UNION ALL
                SELECT 2, 0, format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
                FROM pg_constraint WHERE conrelid = {parent.oid:d} AND contype = 'c' AND NOT connoinherit
                    AND conname NOT IN (SELECT conname FROM pg_constraint WHERE conrelid = {table.oid:d})
            ) AS found(step, place, change) WHERE change IS NOT NULL ORDER BY step, place"""
    )
    return [f"ALTER TABLE {table.sql_name} {change}" for [change] in rows]


def have_same_columns(table: TargetTable, parent: TargetTable, in_use: Collection[str]) -> bool:
    """Tell whether a partition and its parent both have, or both lack, each column that the source has."""
    own, theirs = ({c.name for c in one.columns if not c.is_generated} for one in (table, parent))
    return (own ^ theirs if parent.is_partitioned else theirs - own).isdisjoint(in_use)
