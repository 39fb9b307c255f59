"""The catalog queries. They run on PostgreSQL 11, and a reading takes no lock on a user's table."""

from collections.abc import Collection, Iterable

from yb_extract.postgres import sql
from yb_extract.postgres.catalog.type_parts import RANGE_SUBTYPE
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication import heartbeat_table, publications

FIRST_USER_OID = 16384
_SAMPLE_ROWS = 100_000
_PG_CLASS, _PG_NAMESPACE = 1259, 2615
VERSION = "version "
"""The prefix of the type facts that reveal a change even if it was undone before the next reading."""
BASE_TYPE = """LATERAL (
    WITH RECURSIVE under(oid, next) AS (
        SELECT t.oid, t.typbasetype FROM pg_type t WHERE t.oid = a.atttypid
        UNION ALL SELECT t.oid, t.typbasetype FROM under JOIN pg_type t ON t.oid = under.next)
    SELECT under.oid FROM under WHERE next = 0) AS base"""
"""SQL for `base.oid`: the type of the attribute `a`, with any domain replaced by its base type."""
PLAIN_TYPE = """(
    WITH RECURSIVE under(oid, modifier, arrays, depth) AS (
        SELECT a.atttypid, a.atttypmod, 0, 0 UNION ALL
        SELECT greatest(typbasetype, typelem), greatest(modifier, typtypmod),
               arrays + (typtype <> 'd')::int, depth + 1
        FROM under JOIN pg_type t ON t.oid = under.oid
        WHERE typtype = 'd' OR typcategory = 'A' AND typstorage <> 'p' AND arrays = 0)
    SELECT format_type(under.oid, modifier) || repeat('[]', arrays) FROM under ORDER BY depth DESC LIMIT 1)"""
"""The name of the attribute's type, with its length or precision, and with each domain resolved."""


def schemas_and_parents(dialect: Dialect) -> str:
    """Query the OID and name of each schema and parent, and each inheritance child's OID and its parent's.

    A name comes with any transaction that is changing it, or has tried to.
    """
    schema_writer, writer = (f"{t}.xmax::text::bigint" if dialect.has_transaction_ids else "0" for t in "nc")
    return f"""SELECT json_build_array(
        (SELECT json_agg(json_build_array(id::bigint, name, writer) ORDER BY id) FROM (
            SELECT n.oid AS id, json_build_array(nspname) AS name, {schema_writer} AS writer
            FROM pg_namespace n WHERE nspname !~ '^pg_'
            UNION ALL SELECT c.oid, json_build_array(nspname, relname), {writer}
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind IN ('r', 'p') AND c.oid IN (
                SELECT inhparent FROM pg_inherits UNION SELECT partrelid FROM pg_partitioned_table)
        ) AS names),
        ARRAY(SELECT json_build_array(inhrelid::bigint, inhparent::bigint)
              FROM pg_inherits JOIN pg_class c ON c.oid = inhparent AND relkind = 'r'
              ORDER BY inhrelid, inhparent))"""


def unless_unchanged(document: str, digest: str) -> str:
    """Wrap a JSON query to give its digest, and its document only if that differs."""
    return f"""WITH document AS (SELECT ({document})::text AS body OFFSET 0)
               SELECT md5(body), CASE WHEN md5(body) <> {sql.literal(digest)} THEN body END FROM document"""


def listing(dialect: Dialect, own_tables: Iterable[str] = (), *, with_columns: bool = False) -> str:
    """Query the database's identity, schemas and tables. Of our own schema, only `own_tables` count."""
    # CREATE TABLE AS declares no column NOT NULL. The row of a system column shows the transaction and the
    # command that made the table, and a default is stored by the command after it. YugabyteDB shows neither,
    # but there a key that is added later gives the table new storage.
    is_as_made = "a.xmin = made.xmin AND a.cmin::text::bigint <= made.cmin::text::bigint + 1"
    if not dialect.has_transaction_ids:
        is_as_made = "a.attrelid IN (SELECT oid FROM pg_class WHERE relfilenode IN (0, oid))"
    columns = f"""
        LEFT JOIN (SELECT a.attrelid, bool_or(a.attnotnull AND {is_as_made}) AS is_declared,
                          json_agg(CASE WHEN a.attisdropped THEN '' ELSE a.attname::text END
                                   ORDER BY a.attnum) AS names
                   FROM pg_attribute a
                   LEFT JOIN pg_attribute made ON made.attrelid = a.attrelid AND made.attname = 'tableoid'
                   WHERE a.attnum > 0 AND a.attrelid >= {FIRST_USER_OID} GROUP BY a.attrelid
        ) a ON a.attrelid = c.oid"""
    more = """, coalesce(a.names, '[]'), c.relkind = 'r' AND NOT c.relispartition AND a.is_declared IS FALSE,
              c.relhassubclass"""
    return f"""
        SELECT json_build_array(
            (SELECT {dialect.system_id_sql}::text || '/' || oid::text
             FROM pg_database WHERE datname = current_database()),
            (SELECT coalesce(json_object_agg(nspname, oid::bigint ORDER BY oid), '{{}}')
             FROM pg_namespace WHERE nspname !~ '^pg_'),
            coalesce(json_agg(json_build_array(
                c.oid::bigint, n.nspname, c.relname, c.relkind = 'p', c.relreplident, c.relispartition,
                coalesce(i.parents, '[]') {more if with_columns else ""}
            ) ORDER BY c.oid), '[]'))
        FROM pg_class c
        JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN (SELECT inhrelid, json_agg(inhparent::bigint ORDER BY inhseqno) AS parents
                   FROM pg_inherits GROUP BY inhrelid) i ON i.inhrelid = c.oid
        {columns if with_columns else ""}
        WHERE (c.relkind IN ('r', 'p') OR c.relkind = 'f' AND c.relispartition)
          AND c.oid >= {FIRST_USER_OID} AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
          AND (n.nspname <> '{heartbeat_table.SCHEMA}'
            OR c.relname::text = ANY({sql.literals(own_tables)}))"""


def _columns_in(expressions: str) -> str:
    """Return SQL for the numbers of the columns that stored expressions use."""
    return f"ARRAY(SELECT (regexp_matches({expressions}::text, ':varattno ([0-9]+)', 'g'))[1]::int2)"


def details(
    dialect: Dialect,
    relation_ids: Iterable[int],
    publication_names: Iterable[str],
    members_of: str | None = None,
) -> str:
    """Query the given tables, those listed in `members_of`, their parents, and their publications.

    `members_of` names a publication. A full catalog reading passes it, and then also gets the facts of every
    enum and composite type, with 0 as their `root`.
    """
    names = sql.literals(publication_names)
    generated = "a.attgenerated" if dialect.major >= 12 else "''::text"
    nulls_collide = "x.indnullsnotdistinct OR x.indexprs IS NOT NULL"
    if dialect.major < 15:
        nulls_collide = "x.indexprs IS NOT NULL"
    narrowing = "r.prattrs::int2[], r.prqual IS NOT NULL" if dialect.major >= 15 else "NULL::int2[], false"
    # This row is rewritten when the table moves to another schema, and by nothing else.
    residence = f"""(SELECT max({dialect.row_version("d")}) FROM pg_depend d
                     WHERE (d.classid, d.objid, d.refclassid) = ({_PG_CLASS}, c.oid, {_PG_NAMESPACE}))"""
    if not dialect.streams_schema_members:
        residence = "NULL"
    by_schema = (
        "UNION ALL SELECT s.oid::bigint, pnpubid::bigint, pnnspid::bigint, true, NULL, false"
        " FROM pg_publication_namespace s"
    )
    # TRUNCATE numbers the new files of the table and of its TOAST table or first index consecutively. A
    # rewrite uses OIDs for a row type in between. SET TABLESPACE does not, so it must be ruled out.
    truncated_last = f"""NOT EXISTS (SELECT 1 FROM pg_tablespace WHERE oid >= {FIRST_USER_OID}) AND
        c.relfilenode::bigint + 1 IN (
            SELECT relfilenode::bigint FROM pg_class WHERE oid = c.reltoastrelid
            UNION ALL SELECT file.relfilenode::bigint FROM pg_index x
            JOIN pg_class file ON file.oid = x.indexrelid WHERE x.indrelid = c.oid)"""
    return f"""
        WITH RECURSIVE wanted(id) AS (
            SELECT unnest({sql.oids(relation_ids)})
            UNION
            SELECT r.prrelid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
            WHERE p.pubname = {sql.literal(members_of or "")}
            UNION
            SELECT i.inhparent FROM wanted JOIN pg_inherits i ON i.inhrelid = wanted.id
            JOIN pg_class c ON c.oid = wanted.id AND c.relispartition
        ), columns AS (
            SELECT a.attrelid AS id, max(a.attnum) AS last_attnum,
                   md5(string_agg({dialect.row_version("a")}, ',' ORDER BY a.attnum)) AS versions,
                   array_agg(DISTINCT {dialect.row_version("a")}) FILTER (WHERE NOT a.attisdropped) AS xids,
                   md5(string_agg(coalesce('default ' || d.oid::text, {dialect.row_version("a")}), ','
                                  ORDER BY a.attnum)) AS value_versions,
                   json_agg(json_build_array(
                       a.attnum, a.attname, a.atttypid::bigint, a.atttypmod,
                       format_type(a.atttypid, a.atttypmod), a.attnotnull, {generated},
                       CASE WHEN {generated} = '' THEN pg_get_expr(d.adbin, 0) END,
                       CASE WHEN a.atthasmissing THEN array_to_string(a.attmissingval, '') END,
                       CASE WHEN a.atttypid >= {FIRST_USER_OID} THEN {PLAIN_TYPE} ELSE '' END,
                       NULL, CASE WHEN {generated} = '' THEN '{{}}' ELSE ARRAY(
                           SELECT (regexp_matches(d.adbin::text, ':varattno ([0-9]+)', 'g'))[1]::int) END,
                       CASE WHEN a.attacl IS NULL THEN {dialect.row_version("a")} ELSE '' END
                   ) ORDER BY a.attnum) FILTER (WHERE NOT a.attisdropped) AS alive
            FROM wanted JOIN pg_attribute a ON a.attrelid = wanted.id AND a.attnum > 0
            LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
            GROUP BY a.attrelid
        ), keys AS (
            SELECT DISTINCT ON (x.indrelid) x.indrelid AS id, x.indexrelid, x.indisreplident,
                   (x.indkey::int2[])[0:x.indnkeyatts - 1] AS attnums
            FROM wanted JOIN pg_index x ON x.indrelid = wanted.id
            WHERE (x.indisprimary OR x.indisreplident) AND x.indimmediate AND x.indisvalid
            ORDER BY x.indrelid, x.indisreplident DESC
        ), reached(root, type) AS (
            SELECT a.atttypid, a.atttypid FROM wanted JOIN pg_attribute a ON a.attrelid = wanted.id
            WHERE a.atttypid >= {FIRST_USER_OID}
            UNION
            SELECT 0::oid, t.oid FROM pg_type t LEFT JOIN pg_class c ON c.oid = t.typrelid
            WHERE {members_of is not None} AND t.oid >= {FIRST_USER_OID}
              AND (t.typtype = 'e' OR c.relkind = 'c')
            UNION
            SELECT reached.root, part.type FROM reached JOIN pg_type t ON t.oid = reached.type,
            LATERAL (
                SELECT unnest(ARRAY[t.typelem, t.typbasetype])
                UNION ALL {RANGE_SUBTYPE}
                UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
            ) AS part(type)
            WHERE part.type >= {FIRST_USER_OID}
        ), type_facts(root, name, fact) AS (
            SELECT root, kind || e.oid::text, fact FROM reached JOIN pg_enum e ON e.enumtypid = reached.type,
            LATERAL (VALUES ('label ', e.enumlabel::text), ('{VERSION}', {dialect.row_version("e")})
            ) AS facts(kind, fact)
            UNION ALL
            SELECT root, '{VERSION}' || c.reltype::text, c.relnatts::text
            FROM reached JOIN pg_type t ON t.oid = reached.type JOIN pg_class c ON c.oid = t.typrelid
            UNION ALL
            SELECT root, 'fields ' || t.oid::text, string_agg(a.attnum::text, ',' ORDER BY a.attnum)
            FROM reached JOIN pg_type t ON t.oid = reached.type
            JOIN pg_attribute a ON a.attrelid = t.typrelid AND a.attnum > 0 AND NOT a.attisdropped
            GROUP BY root, t.oid
        ), members(id, publication_id, member_id, is_schema, attnums, has_row_filter) AS (
            SELECT r.oid::bigint, r.prpubid::bigint, r.prrelid::bigint, false, {narrowing}
            FROM pg_publication_rel r JOIN wanted ON wanted.id = r.prrelid
            {by_schema if dialect.major >= 15 else ""}
        ), tables AS (
            SELECT c.oid::bigint AS relation_id, n.nspname AS schema, n.oid::bigint AS schema_id,
                   c.relname AS name, c.relkind = 'p' AS is_partitioned, i.inhparent::bigint AS parent_id,
                   coalesce({dialect.row_version("i")}, '') AS attachment,
                   {dialect.row_version("c")} AS version, coalesce({residence}, '') AS residence,
                   c.relpersistence = 'p' AS is_logged, c.relkind = 'f' AS is_foreign,
                   c.relreplident AS replica_identity,
                   c.relfilenode::bigint AS storage, pg_has_role(c.relowner, 'USAGE') AS is_owned,
                   coalesce(columns.alive, '[]') AS columns, coalesce(columns.last_attnum, 0) AS last_attnum,
                   coalesce(columns.versions, '') AS column_versions,
                   array_remove(coalesce(columns.xids, '{{}}'), '') AS column_writers,
                   coalesce(columns.value_versions, '') AS value_versions,
                   c.reltoastrelid::bigint AS toast_id,
                   {truncated_last if dialect.streams_truncate else "false"} AS was_truncated_last,
                   coalesce(keys.attnums, '{{}}') AS key, keys.indexrelid::bigint AS key_index,
                   coalesce(keys.indisreplident, false) AS has_identity_index,
                   (SELECT coalesce(json_object_agg(
                               id::bigint, (x.indkey::int2[])[0:x.indnkeyatts - 1]
                               || CASE WHEN x.indpred IS NOT NULL OR NOT x.indimmediate
                                  THEN ARRAY[0::int2] END ORDER BY id), '{{}}')
                    FROM pg_index x, LATERAL (
                        SELECT x.indexrelid UNION SELECT i.relfilenode FROM pg_class i
                        WHERE i.oid = x.indexrelid AND i.relfilenode <> 0
                        UNION SELECT k.oid FROM pg_constraint k
                        WHERE conrelid = c.oid AND conindid = x.indexrelid AND contype IN ('p', 'u')
                    ) AS ids(id) WHERE x.indrelid = c.oid AND x.indisunique AND x.indisvalid
                   ) AS unique_indexes,
                   (SELECT coalesce(json_agg(json_build_array(
                               (x.indkey::int2[])[0:x.indnkeyatts - 1] || {_columns_in("x.indexprs")},
                               {nulls_collide}) ORDER BY x.indexrelid), '[]')
                    FROM pg_index x WHERE x.indrelid = c.oid AND (x.indisunique OR x.indisexclusion)
                   ) AS distinct_columns,
                   coalesce(pg_get_expr(c.relpartbound, 0), '') AS partition_bound,
                   (SELECT coalesce(json_agg(json_build_array(s.nspname, p.relname) ORDER BY inhseqno), '[]')
                    FROM pg_inherits h JOIN pg_class p ON p.oid = h.inhparent
                    JOIN pg_namespace s ON s.oid = p.relnamespace
                    WHERE h.inhrelid = c.oid AND NOT c.relispartition) AS inherits,
                   ARRAY(SELECT inhparent::bigint FROM pg_inherits
                         WHERE inhrelid = c.oid AND NOT c.relispartition ORDER BY inhseqno) AS inherited_ids,
                   coalesce(p.partattrs::int2[], '{{}}') || {_columns_in("p.partexprs")} AS partition_key
            FROM wanted JOIN pg_class c ON c.oid = wanted.id
            JOIN pg_namespace n ON n.oid = c.relnamespace
            LEFT JOIN pg_inherits i ON i.inhrelid = c.oid AND c.relispartition
            LEFT JOIN pg_partitioned_table p ON p.partrelid = c.oid
            LEFT JOIN columns ON columns.id = c.oid
            LEFT JOIN keys ON keys.id = c.oid
        )
        SELECT json_build_object(
            'tables', (SELECT coalesce(json_agg(t ORDER BY relation_id), '[]') FROM tables t),
            'members', (SELECT coalesce(json_agg(m ORDER BY id), '[]') FROM members m),
            'type_facts', (
                SELECT coalesce(json_agg(json_build_array(root::bigint, name, fact) ORDER BY root, name),
                                '[]')
                FROM type_facts),
            'publications', (
                SELECT coalesce(json_agg(p ORDER BY id), '[]')
                FROM ({publications.select_sql(dialect)} WHERE p.pubname::text = ANY({names})) AS p)
        )"""


def ambiguous_texts(dialect: Dialect, ids: Collection[int]) -> str:
    """Query the texts that may have changed their meaning, given the ids of new labels and composite types.

    One label may have been renamed to another's earlier name. Each rename needs its own statement, so labels
    whose catalog rows still come from one CREATE TYPE do not count. A composite type that lost a field may
    have shifted the fields of any value.
    """
    statement = "xmin::text, cmin::text" if dialect.has_transaction_ids else "oid"
    return f"""SELECT unnest(array_agg(label)) FROM (
                   SELECT enumtypid, min(enumlabel::text) AS label FROM pg_enum
                   WHERE oid = ANY({sql.oids(ids)}) GROUP BY enumtypid, {statement} HAVING count(*) = 1
               ) AS alone GROUP BY enumtypid HAVING count(*) > 1
               UNION SELECT '(' FROM pg_type t JOIN pg_attribute a ON a.attrelid = t.typrelid
               WHERE t.oid = ANY({sql.oids(ids)}) AND a.attisdropped"""


def has_older_row(name: tuple[str, str], relation_id: int, xid: int) -> str:
    """Query whether a table has a row that was written before transaction `xid`. It locks like any read."""
    return f"""SELECT 1 FROM (SELECT tableoid, xmin FROM ONLY {sql.name(*name)} LIMIT {_SAMPLE_ROWS}) AS t
               WHERE tableoid = {relation_id} AND age(xmin) > age('{xid}'::xid) LIMIT 1"""


def shape_digests(dialect: Dialect, relation_ids: Iterable[int]) -> str:
    """Query each table's OID, and a digest of its name, storage and columns.

    It is cheap enough to run after every chunk.
    """
    return f"""
        SELECT c.oid, md5(string_agg(concat_ws(
                   ' ', n.nspname, c.relname, c.relfilenode, {dialect.row_version("c")},
                   a.attname, a.atttypid, a.atttypmod, a.attcollation, {dialect.row_version("a")}
               ), ',' ORDER BY a.attnum))
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0
        WHERE c.oid = ANY({sql.oids(relation_ids)}) GROUP BY c.oid"""
