"""Draws constraints, keys, and the objects that depend on tables."""

from tests.properties import rows
from tests.properties.catalog import SECRET, USER_SCHEMA, is_excluded, quote
from tests.properties.values import DISTINCT

_OF_TABLE = """
SELECT quote_ident(conname) FROM pg_constraint k
WHERE conrelid = %s AND contype::text = ANY(%s) AND coninhcount = 0 AND conparentid = 0
    AND convalidated = ANY(%s)
    AND NOT EXISTS (SELECT FROM pg_index WHERE indexrelid = conindid AND indisreplident AND contype = 'u')
ORDER BY conname COLLATE "C"
"""
_DEPENDENTS = f"""
SELECT CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'v' THEN 'VIEW' ELSE 'INDEX' END,
    c.oid::regclass::text
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname ~ '^[vi][ 0-9]' AND NOT relispartition AND {USER_SCHEMA} ORDER BY relname COLLATE "C"
"""


def _constraints(draw, table, kinds, validated=(True, False)):
    return draw.values(_OF_TABLE, table.oid, list(kinds), list(validated))


def _plain_column(draw, table, condition=lambda column: True):
    return draw.pick(c for c in draw.free_columns(table) if not c.is_generated and condition(c))


def add(draw):
    """The rows that would break it are deleted first, unless it is NOT VALID."""
    if not (table := draw.table()):
        return None
    alter, name = f"ALTER TABLE {table}", f"CONSTRAINT {draw.name('k')} " * draw.chance(0.6)
    check = f"{alter} ADD {name}CHECK (tag !~ '^odd')"
    choices = [[f"DELETE FROM {table} WHERE tag ~ '^odd'", check], [f"{check} NOT VALID"]]
    if column := _plain_column(draw, table, lambda column: not column.references and column.kind != "c"):
        delete = f"DELETE FROM {table} WHERE {column} IS NULL"
        choices += [[delete, f"{alter} ALTER {column} SET NOT NULL"]] * 2
        choices.append([delete, f"{alter} ADD {name}CHECK ({column} IS NOT NULL AND tag <> '')"])
    if column := _plain_column(draw, table, lambda column: column.type in DISTINCT):
        twins = f"SELECT {column} FROM {table} GROUP BY 1 HAVING count(*) > 1"
        unique = f"{alter} ADD {name}UNIQUE ({column}, part)"
        choices += [[f"DELETE FROM {table} WHERE {column} IN ({twins})", unique]] * 2
    return draw.pick(choices)


def add_foreign_key(draw):
    table = draw.table(lambda table: not table.is_partition and not is_excluded(table.name))
    other = draw.table(lambda table: table.key == ["id"] and not is_excluded(table.name))
    if not (table and other):
        return None
    column, actions = f"ref{draw.number()}", "ON DELETE SET NULL ON UPDATE CASCADE"
    return [
        f"ALTER TABLE {table} ADD {column} {other.column('id').type} REFERENCES {other} (id) {actions}",
        f"UPDATE ONLY {table} SET {column} = (SELECT id FROM ONLY {other} ORDER BY id::text LIMIT 1)",
    ]


def loosen(draw):
    choices = []
    for table in draw.tables():
        alter = f"ALTER TABLE {table}"
        choices += [f"{alter} DROP CONSTRAINT {name}" for name in _constraints(draw, table, "cuf")]
        required = (c for c in draw.free_columns(table) if c.is_not_null and not c.is_generated)
        choices += [f"{alter} ALTER {column} DROP NOT NULL" for column in required]
    return choices and [draw.pick(choices)]


def validate_or_rename(draw):
    choices = []
    for table in draw.tables():
        alter, delete = f"ALTER TABLE {table}", f"DELETE FROM {table} WHERE tag ~ '^odd'"
        choices += [
            [delete, f"{alter} VALIDATE CONSTRAINT {k}"] for k in _constraints(draw, table, "c", [False])
        ]
        names = _constraints(draw, table, "cuf")[:1]
        choices += [[f"{alter} RENAME CONSTRAINT {name} TO {draw.name('k')}"] for name in names]
    return draw.pick(choices)


def new_key(draw, table, columns):
    drops = [f"DROP CONSTRAINT {name} CASCADE, " for name in _constraints(draw, table, "p")]
    return [f"ALTER TABLE {table} {''.join(drops)}ADD PRIMARY KEY ({columns})"]


def change_key(draw):
    if not (table := draw.table(lambda table: not table.is_partition and not table.strategy)):
        return None
    alter, index = f"ALTER TABLE {table}", f"u{draw.number()}"
    twins = (
        f"DELETE FROM ONLY {table} WHERE id IN (SELECT id FROM ONLY {table} GROUP BY 1 HAVING count(*) > 1)"
    )
    choices = [[twins, *new_key(draw, table, "id, part" if table.key == ["id"] else "id")]] * 2
    if draw.is_postgres:
        drops = [f"{alter} DROP CONSTRAINT {name} CASCADE" for name in _constraints(draw, table, "p")]
        unique = f"CREATE UNIQUE INDEX {index} ON {table} (part, id)"
        choices += [
            [twins, unique, f"{alter} REPLICA IDENTITY USING INDEX {index}", *drops],
            [f"{alter} REPLICA IDENTITY FULL", *drops],
        ]
    return [*draw.pick(choices), *[rows.insert(draw, table)] * draw.chance(0.3)]


def add_dependent(draw):
    if not (table := draw.table()):
        return None
    column, number = draw.pick(draw.free_columns(table)) or "part", draw.number()
    view, query = draw.name("hidden" if is_excluded(table.name) else "v"), f"SELECT id, {column} FROM {table}"
    body = "'BEGIN RETURN NEW;\nEND'"
    # A function keeps its schema under any MAP, so a premade one must have that too.
    function = f"CREATE FUNCTION public.f{number}() RETURNS trigger LANGUAGE plpgsql AS {body}"
    choices = [
        [f"CREATE VIEW {view} AS {query}"],
        [f"CREATE VIEW {view} AS {query}", f"CREATE VIEW v{number} AS SELECT id FROM {view}"],
        [f"CREATE MATERIALIZED VIEW {view} AS {query}"],
        [f"CREATE INDEX {draw.name('i')} ON {table} (lower(tag), id)"],
        [f"COMMENT ON COLUMN {table}.{column} IS 'Note {number}'"],
    ]
    if not table.strategy:
        trigger = (
            f"CREATE TRIGGER r{number} BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE PROCEDURE f{number}()"
        )
        choices.append([function, trigger])
    if indexable := _plain_column(draw, table, lambda c: c.type in DISTINCT or c.kind in ("e", "d")):
        choices.append([f"CREATE INDEX {draw.name('i')} ON {table} ({indexable})"])
    return draw.pick(choices)


def change_dependent(draw):
    kind, name = draw.pick(draw.query(_DEPENDENTS)) or (None, None)
    if not kind:
        return None
    new = draw.name("i" if kind == "INDEX" else "v")
    return [draw.pick([f"DROP {kind} {name} CASCADE", f"ALTER {kind} {name} RENAME TO {new}"])]


def spell_out_a_secret(draw):
    """Put an excluded value into the definition of an object that uses an excluded table or column."""
    pairs = [(t, c) for t in draw.tables() for c in t.columns if is_excluded(c.name) and not c.is_generated]
    table, column = draw.pick(pairs) or (None, None)
    if not table:
        return None
    name, differs = f"hidden{draw.number()}", f"{column} <> '{SECRET}'"
    body = f"SELECT count(*) FROM {quote(table.name)} WHERE {differs}"
    function = f"CREATE FUNCTION {name}() RETURNS bigint LANGUAGE plpgsql"
    choices = [
        f"ALTER TABLE {table} ADD CONSTRAINT {name} CHECK ({differs} OR true)",
        f"CREATE INDEX {name} ON {table} (id) WHERE {differs}",
        f"CREATE VIEW {name} AS SELECT id FROM {table} WHERE {differs}",
        f"COMMENT ON COLUMN {table}.{column} IS 'Such as {SECRET}'",
        f"{function} AS $$BEGIN RETURN ({body});\nEND$$",
    ]
    return [draw.pick(choices)]


ADDITIONS = [*[add, add_dependent] * 2, add_foreign_key, spell_out_a_secret]
MIGRATIONS = [*ADDITIONS, *[loosen, change_key] * 3, validate_or_rename, change_dependent]
