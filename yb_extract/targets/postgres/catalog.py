"""Reads what the target's catalog says about its tables. The queries run on PostgreSQL 11."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import Column, display_name
from yb_extract.model.names import Name
from yb_extract.postgres import numerics, sql
from yb_extract.postgres.catalog.char_types import ESCAPES_CHARS_SINCE, read_char_types
from yb_extract.postgres.catalog.money import read_money
from yb_extract.postgres.catalog.queries import BASE_TYPE, FIRST_USER_OID, PLAIN_TYPE
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.structure.queries.fragments import own_collation
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.target_table import TargetColumn, TargetTable

LONGEST_NAME_BYTES = 63
WATCH_TRIGGER_PREFIX = "yb_extract_watch_"
"""Begins the names of a cut-over's triggers, which do not fire for the Replicat's rows."""


_FAMILY = """WITH RECURSIVE family(oid) AS (
    SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
    WHERE c.relhassubclass)"""
_ANCESTORS = """WITH RECURSIVE above(oid) AS (
    SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid
    UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid) SELECT oid FROM above"""
_DEFINED_IN = f"""CASE WHEN a.attinhcount > 0 AND NOT c.relispartition THEN (
    SELECT json_build_array(s.nspname, p.relname) FROM ({_ANCESTORS}) AS above
    JOIN pg_attribute b ON b.attrelid = above.oid AND b.attname = a.attname AND b.attinhcount = 0
    JOIN pg_class p ON p.oid = above.oid JOIN pg_namespace s ON s.oid = p.relnamespace
    ORDER BY p.oid LIMIT 1) END"""
_UNLOGGED = f"""{_FAMILY} SELECT m.relnamespace, m.relname FROM family JOIN pg_class m ON m.oid = family.oid
    WHERE m.relpersistence = 'u' AND m.relkind = 'r' AND (m.oid = c.oid OR m.relispartition)"""
# Asked at every commit, so it is small: the other changes that matter make our statements fail.
_DIGEST = f"""concat_ws(' ', c.oid, c.relnatts, c.relpersistence,
    (SELECT min(inhparent::bigint) FROM pg_inherits WHERE inhrelid = c.oid),
    (SELECT md5(string_agg(concat_ws(':', atttypid, atttypmod, atthasdef), ',' ORDER BY attnum))
     FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
    CASE WHEN c.relkind = 'p' THEN EXISTS ({_UNLOGGED}) END,
    (SELECT string_agg(x.indexrelid::text || x.indisvalid::text, ',' ORDER BY x.indexrelid)
     FROM pg_index x WHERE x.indrelid = c.oid AND x.indisunique),
    (SELECT string_agg(DISTINCT g.tgenabled::text, '') FROM pg_trigger g WHERE g.tgrelid = c.oid))"""
# Operators are never found by name: anybody who may create one could call it `=`. A type with no operator
# class of its own is compared as the server would: as an array, enum, range or record, or as text.
_EQUALITY = """
    SELECT json_build_object('schema', s.nspname, 'operator', o.oprname, 'operand_type',
                             CASE WHEN operand.typtype <> 'p' THEN format_type(operand.oid, -1) END)
    FROM (SELECT x.indclass[place] AS oid, 2 - x.indisprimary::int AS rank
          FROM pg_index x, generate_series(0, x.indnkeyatts - 1) AS place
          WHERE x.indrelid = a.attrelid AND x.indisunique AND x.indkey[place] = a.attnum
          UNION ALL
          SELECT k.oid, 3 + (k.opcintype <> t.oid)::int FROM pg_type t, pg_opclass k
          WHERE t.oid = base.oid AND k.opcdefault AND k.opcintype IN (t.oid, to_regtype(CASE
              WHEN t.typcategory = 'A' THEN 'anyarray' WHEN t.typtype = 'e' THEN 'anyenum'
              WHEN t.typtype = 'r' THEN 'anyrange' WHEN t.typtype = 'm' THEN 'anymultirange'
              WHEN t.typtype = 'c' THEN 'record' WHEN t.oid = 'varchar'::regtype THEN 'text' END))
         ) AS choice
    JOIN pg_opclass k ON k.oid = choice.oid
    JOIN pg_am m ON m.oid = k.opcmethod AND m.amname IN ('btree', 'lsm', 'hash')
    JOIN pg_amop p
        ON (p.amopfamily, p.amoplefttype, p.amoprighttype) = (k.opcfamily, k.opcintype, k.opcintype)
        AND p.amopstrategy = CASE m.amname WHEN 'hash' THEN 1 ELSE 3 END
    JOIN pg_operator o ON o.oid = p.amopopr JOIN pg_namespace s ON s.oid = o.oprnamespace
    JOIN pg_type operand ON operand.oid = k.opcintype
    ORDER BY choice.rank, m.amname = 'hash', k.oid LIMIT 1"""

_INNER_TYPES = f"""CASE WHEN a.atttypid >= {FIRST_USER_OID} THEN (
    {with_type_parts("SELECT 0, a.atttypid, -1")}
    SELECT json_agg(t.typname ORDER BY t.oid) FROM pg_type t WHERE t.oid = ANY(ARRAY(SELECT type FROM parts))
    HAVING bool_or(t.typtype IN ('c', 'r', 'm') AND t.oid >= {FIRST_USER_OID})) END"""


# It covers what `_DIGEST` does, but reads each catalog once and not once for each table.
_CATALOG_SUMS = f"""SELECT concat_ws(' ',
    (SELECT sum(hashtext(concat(oid, nspname))) FROM pg_namespace),
    (SELECT sum(hashtext(concat(oid, relname, relnamespace, relnatts, relpersistence))) FROM pg_class
     WHERE relkind IN ('r', 'p') AND relpersistence <> 't'),
    (SELECT sum(hashint8(attrelid::bigint * 2048 + attnum + hashint8(
        hashint4(atttypmod) + atttypid::bigint * 2 + atthasdef::int)))
     FROM pg_attribute WHERE attnum > 0 AND attrelid >= {FIRST_USER_OID}),
    (SELECT sum(hashoid(indexrelid)) FROM pg_index WHERE indisunique AND indisvalid),
    (SELECT sum(hashtext(concat(inhrelid, ' ', inhparent))) FROM pg_inherits),
    (SELECT sum(hashtext(concat(tgrelid, tgname, tgenabled))) FROM pg_trigger))"""


async def read_fingerprint(connection: Connection) -> str:
    """Return a text that changes when any table of the database does. It costs far less than the digests."""
    return await connection.value(_CATALOG_SUMS) or ""


def count_unchanged(tables: Iterable[TargetTable]) -> str:
    """Build a query that has one row for each table that is still as it was read."""
    rows = ", ".join(f"({sql.literal(table.sql_name)}, {sql.literal(table.digest)})" for table in tables)
    return f"""SELECT FROM (VALUES {rows}) AS known(name, digest)
               WHERE digest = (SELECT {_DIGEST} FROM pg_class c WHERE c.oid = to_regclass(known.name))"""


def _has_triggers(enabled: str) -> str:
    return f"""EXISTS (
        {_FAMILY} SELECT FROM family
        WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = family.oid AND tgenabled IN ({enabled})
                                               AND tgname !~ '^{WATCH_TRIGGER_PREFIX}')
           OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = family.oid AND ev_enabled IN ({enabled})))"""


async def read_tables(
    connection: Connection, dialect: Dialect, names: Iterable[Name], *, source_trims_numerics: bool = False
) -> dict[Name, TargetTable]:
    """Read those of the named tables that exist."""
    names = list(names)
    if not names:
        return {}
    await _refuse_long_names(connection, names)
    generated = "a.attgenerated <> ''" if dialect.has_generated_columns else "false"
    tables = await connection.fetch(
        f"""
        SELECT c.oid::bigint, json_build_array(wanted.schema, wanted.name) AS name, {_DIGEST} AS digest,
            c.relkind = 'p' AS is_partitioned, pg_has_role(c.relowner, 'USAGE') AS is_owned,
            c.relispartition AS is_partition, root.name AS root,
            (SELECT coalesce(json_agg(json_build_array(s.nspname, p.relname) ORDER BY inhseqno), '[]')
             FROM pg_inherits JOIN pg_class p ON p.oid = inhparent
             JOIN pg_namespace s ON s.oid = p.relnamespace WHERE inhrelid = c.oid) AS parents,
            (SELECT coalesce(json_agg(json_build_array(s.nspname, p.relname)), '[]')
             FROM ({_ANCESTORS}) AS above JOIN pg_class p ON p.oid = above.oid
             JOIN pg_namespace s ON s.oid = p.relnamespace) AS ancestors,
            CASE c.relkind WHEN 'p' THEN pg_get_partkeydef(c.oid) ELSE '' END AS partition_key,
            coalesce(pg_get_expr(c.relpartbound, 0), '') AS partition_bound,
            c.relhassubclass AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AS has_children,
            (SELECT min(conname::text) FROM pg_constraint
             WHERE c.relispartition AND conrelid = root.oid AND contype = 'p') AS root_key,
            root.oid <> c.oid OR c.relhassubclass AS has_relatives,
            has_schema_privilege(n.oid, 'USAGE') AND (
                SELECT bool_and(has_table_privilege(c.oid, needed))
                FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS needed) AS is_writable,
            (SELECT coalesce(json_agg(json_build_array(s.nspname, m.relname)), '[]')
             FROM ({_UNLOGGED}) AS m JOIN pg_namespace s ON s.oid = m.relnamespace) AS unlogged,
            {_has_triggers("'O'")} AS has_source_triggers,
            {_has_triggers("'R', 'A'")} AS has_replica_triggers,
            (SELECT coalesce(json_agg(found ORDER BY attnum), '[]') FROM (
                SELECT a.attnum, a.attname AS name, format_type(a.atttypid, a.atttypmod) AS type_name,
                       format_type(base.oid, -1) AS base_type, a.attnotnull AS not_null,
                       a.atthasdef OR a.attidentity <> '' AS has_default, {generated} AS is_generated,
                       a.attidentity = 'a' AS is_always_identity, a.attinhcount > 0 AS is_inherited,
                       a.attidentity <> '' AS is_identity, {_DEFINED_IN} AS defined_in,
                       a.atttypid::bigint AS type_oid, ({_EQUALITY}) AS equality,
                       {own_collation("a.attcollation", "a.atttypid")} AS collation,
                       {PLAIN_TYPE} AS plain_type, coalesce({_INNER_TYPES}, '[]') AS inner_types,
                       (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
                        WHERE {generated} AND (adrelid, adnum) = (a.attrelid, a.attnum)) AS expression
                FROM pg_attribute a, {BASE_TYPE}
                WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) AS found) AS columns,
            (SELECT coalesce(json_agg(found ORDER BY name), '[]') FROM (
                SELECT i.relname AS name, x.indisprimary AS is_primary,
                       x.indisvalid AND x.indimmediate AS is_enforced,
                       (x.indkey::int2[])[0:x.indnkeyatts - 1]
                           || CASE WHEN x.indpred IS NOT NULL THEN ARRAY[0::int2] END AS attnums,
                       (SELECT min(conname::text) FROM pg_constraint
                        WHERE conrelid = c.oid AND conindid = x.indexrelid
                          AND contype IN ('p', 'u')) AS constraint
                FROM pg_index x JOIN pg_class i ON i.oid = x.indexrelid
                WHERE x.indrelid = c.oid AND x.indisunique) AS found) AS unique_indexes
        FROM unnest({sql.literals(name[0] for name in names)}, {sql.literals(name[1] for name in names)})
            AS wanted(schema, name)
        JOIN pg_namespace n ON n.nspname = wanted.schema::name
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name::name
        CROSS JOIN LATERAL (
            WITH RECURSIVE line(oid, depth) AS (
                SELECT c.oid, 0 UNION ALL
                SELECT inhparent, depth + 1 FROM line
                JOIN pg_inherits ON inhrelid = line.oid AND inhseqno = 1)
            SELECT r.oid, json_build_array(s.nspname, r.relname) AS name
            FROM line JOIN pg_class r ON r.oid = line.oid JOIN pg_namespace s ON s.oid = r.relnamespace
            ORDER BY depth DESC LIMIT 1) AS root
        WHERE c.relkind IN ('r', 'p')""",
        TargetTable,
    )
    columns = [column for table in tables for column in table.columns]
    money = await read_money(connection, (column.type_oid for column in columns))
    with_chars = (c.type_oid for c in columns if "char" in c.inner_types or '"char"' in c.plain_type)
    chars = await read_char_types(connection, with_chars) if dialect.major < ESCAPES_CHARS_SINCE else {}

    def completed(column: TargetColumn) -> TargetColumn:
        has_decimals = column.base_type == "numeric" and not column.plain_type.endswith(",0)")
        is_stored_trimmed = dialect.trims_numerics and not numerics.declares_scale(column.type_name)
        return replace(
            column,
            money=money.get(column.type_oid),
            char_type=chars.get(column.type_oid),
            ignores_zeros=has_decimals and (source_trims_numerics or is_stored_trimmed),
            prints_local_time=connection.leaves_utc and column.is_zoned,
        )

    if money or chars or dialect.trims_numerics or source_trims_numerics or connection.leaves_utc:
        tables = [replace(table, columns=tuple(map(completed, table.columns))) for table in tables]
    return {table.name: table for table in tables}


async def _refuse_long_names(connection: Connection, names: list[Name]) -> None:
    """Raise for names that the server would cut short. It counts their bytes in its own encoding."""
    doubtful = {p for name in names for p in name if len(p) > LONGEST_NAME_BYTES or not p.isascii()}
    query = f"SELECT part FROM unnest({sql.literals(doubtful)}) AS part WHERE part::name::text <> part"
    if doubtful and (cut := {part for [part] in await connection.query(query)}):
        shown = ", ".join(sorted(display_name(*name) for name in names if cut.intersection(name)))
        raise YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"the target's limit for a name is {LONGEST_NAME_BYTES} bytes, which is too few for {shown}",
            "add a MAP that gives each such table a shorter TARGET",
        )


async def names_of(connection: Connection, oids: Collection[int]) -> dict[int, Name]:
    """Return the names of those of these tables that exist."""
    query = f"""SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE c.oid = ANY({sql.oids(oids)}) AND relkind IN ('r', 'p')"""
    rows = await connection.query(query) if oids else []
    return {int(oid or 0): (schema or "", name or "") for oid, schema, name in rows}


def aside_name(name: str, number: int) -> str:
    """Return the name for something that must give up its own. It stays the same if it is asked for again."""
    suffix = f"_old_{number}"
    stem = name.removesuffix(suffix).encode()[: LONGEST_NAME_BYTES - len(suffix)]
    return stem.decode(errors="ignore") + suffix


async def has_rows(connection: Connection, table: TargetTable) -> bool:
    return bool(await connection.query(f"SELECT 1 FROM {table.only_name} WHERE {table.scope} LIMIT 1"))


async def empty_tables(connection: Connection, tables: list[TargetTable]) -> set[Name]:
    """Find the tables that have no rows, with one query."""
    if not tables:
        return set()
    [answers] = await connection.query(
        "SELECT " + ", ".join(f"EXISTS (SELECT FROM {table.only_name})" for table in tables)
    )
    return {table.name for table, answer in zip(tables, answers, strict=True) if answer == "f"}


async def require_types(connection: Connection, target: Name, type_names: Iterable[str]) -> None:
    """Raise if the target does not know one of the types that this table needs."""
    query = f"SELECT name FROM unnest({sql.literals(set(type_names))}) AS name WHERE to_regtype(name) IS NULL"
    if missing := ", ".join(sorted(name or "" for [name] in await connection.query(query))):
        message = f"{display_name(*target)} needs the type {missing}, which the target does not have"
        fix = "create it there; `pg_dump --schema-only` shows how"
        raise YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)


async def retyped(connection: Connection, column: TargetColumn, new: Column) -> TargetColumn:
    """Return the column as casts will see it once it has the type of `new`."""
    named = f"SELECT {sql.literal(new.type_name)}::regtype::oid, {new.type_modifier:d}"
    [[base, plain, inner]] = await connection.query(
        f"""SELECT format_type(base.oid, -1), {PLAIN_TYPE}, {_INNER_TYPES}
            FROM ({named}) AS a(atttypid, atttypmod), {BASE_TYPE}"""
    )
    column = replace(
        column, inner_types=msgspec.json.decode(inner or "[]", type=tuple[str, ...]), char_type=None
    )
    return replace(column, type_name=new.type_name, base_type=base or "", plain_type=plain or "")


async def has_schema(connection: Connection, schema: str) -> bool:
    return not await missing_schemas(connection, [schema])


async def missing_schemas(connection: Connection, schemas: Collection[str]) -> list[str]:
    query = f"SELECT nspname FROM pg_namespace WHERE nspname = ANY({sql.literals(schemas)}::name[])"
    return sorted(set(schemas) - {name for [name] in await connection.query(query)})


_CHILDREN = """
    SELECT pn.nspname, p.relname, cn.nspname, c.relname FROM pg_inherits
    JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace
    JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace cn ON cn.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') ORDER BY 3, 4"""


async def relatives_with_rows(
    server: TargetServer, table: TargetTable, columns: Iterable[TargetColumn], targets: Collection[Name]
) -> list[TargetTable]:
    """Find the other tables whose rows an ALTER of these columns rewrites.

    A partitioned table among `targets` stands for its partitions. One that we may not read counts as filled.
    """
    if not table.has_relatives:
        return []
    children: defaultdict[Name, list[Name]] = defaultdict(list)
    for row in await server.connection.query(_CHILDREN):
        parent_schema, parent, schema, child = (text or "" for text in row)
        children[parent_schema, parent].append((schema, child))
    found: dict[Name, TargetTable] = {}
    level = [table.root if any(column.is_inherited for column in columns) else table.name]
    while level:
        members = await read_tables(server.connection, server.dialect, level)
        level = []
        for name, member in members.items():
            if not member.is_partitioned or name in targets:
                found[name] = member
            if not (member.is_partitioned and name in targets):
                level += children[name]
    return [
        member
        for name, member in sorted(found.items())
        if name != table.name and (not member.is_writable or await has_rows(server.connection, member))
    ]
