"""Builds the statements that create and drop a structure's objects.

They must reach the server unchanged, and with `check_function_bodies` off, as `run_statement` sends them.
"""

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from yb_extract.model.structure import CONSTRAINTS, ROUTINES, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import as_written, split
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.structure.clauses import (
    address,
    alter_column,
    alter_table,
    column_type,
    option_changes,
    sequence_options,
    table_of,
    with_parameters,
)
from yb_extract.postgres.structure.portability import IndexParts, adapted, sharded

_BEFORE_DEFERRABLE = re.compile(r"(?=( DEFERRABLE( INITIALLY DEFERRED)?)?\Z)")
_READS_ROWS = re.compile(r"ALTER (TABLE|DOMAIN)|CREATE (UNIQUE )?INDEX|REFRESH")
_FUNCTION = re.compile(r"CREATE OR REPLACE (FUNCTION|PROCEDURE)\b")


async def run_statement(connection: Connection, statement: str) -> None:
    """Run a statement from this package under the search path that its definition was printed with.

    One that can call the application's functions on rows runs under their usual path, as `execute` does.
    """
    # A function's body may name objects that are yet to be created.
    script = (
        f"SET LOCAL check_function_bodies = off; {statement}" if _FUNCTION.match(statement) else statement
    )
    await connection.execute_for_values(script.encode(), (), reads_tables=bool(_READS_ROWS.match(statement)))


def create_all(
    structure: Structure, subjects: Collection[SchemaObject], dialect: Dialect
) -> list[tuple[SchemaObject, str]]:
    """Return the statements that create these objects, in order, each with its object.

    A table's statement also makes those of its columns, NOT NULLs, primary key and INHERITS that are among
    the objects. A generated expression is made only by its column. A materialized view is left unpopulated.
    """
    creation = _Creation(structure, {subject.id for subject in subjects}, dialect)
    return [(o, statement) for o in structure.ordered(subjects) for statement in creation.statements(o)]


def create(structure: Structure, subject: SchemaObject, dialect: Dialect) -> list[str]:
    """Return the statements that create one object. A table or a column comes with what `create_all` says."""
    subjects = [subject]
    if subject.kind is Kind.TABLE:
        parts = structure.parts(subject, Kind.COLUMN, Kind.PRIMARY_KEY, Kind.ATTACHMENT)
        subjects += [part for part in parts if part.kind is not Kind.ATTACHMENT or not part.definition]
        subjects += [rule for part in parts for rule in structure.parts(part, Kind.NOT_NULL)]
    return [statement for _, statement in create_all(structure, subjects, dialect)]


class _Creation:
    """Builds the statements for one set of objects, which must come to it in order."""

    def __init__(self, structure: Structure, ids: set[str], dialect: Dialect) -> None:
        self._structure = structure
        self._ids = ids
        self._dialect = dialect
        self._made_with_table: set[str] = set()

    def statements(self, subject: SchemaObject) -> Iterator[str]:
        subject = adapted(subject, self._dialect)
        if subject.id not in self._made_with_table and not self._comes_from_parent(subject):
            yield from self._bare(subject)
        bare = replace(
            subject, options={}, parameters=() if subject.kind is Kind.COLUMN else subject.parameters
        )
        if subject.kind is Kind.TRIGGER and subject.is_inherited:  # it begins in its parent's state
            bare = replace(subject, options=subject.options | {"firing": "inherited"})
        yield from option_changes(self._structure, bare, subject, self._dialect)

    def _parts(self, whole: SchemaObject, kind: Kind) -> list[SchemaObject]:
        return [part for part in self._structure.parts(whole, kind) if part.id in self._ids]

    def _comes_from_parent(self, subject: SchemaObject) -> bool:
        """Tell whether the server gives a table this object when its parent gets it."""
        if not subject.is_inherited or subject.kind in (Kind.FOREIGN_KEY, Kind.TRIGGER):
            return subject.is_inherited
        if subject.kind not in (Kind.COLUMN, Kind.CHECK, Kind.NOT_NULL):
            return False
        table = self._structure.objects[f"pg_class:{subject.relation_id}"]
        links = self._structure.parts(table, Kind.ATTACHMENT)
        if not self._dialect.has_inheritance:  # there a table that inherits at the source stands alone
            links = [link for link in links if link.definition or link.id in self._ids]
        is_yet_to_join = any(link.id in self._ids and link.id not in self._made_with_table for link in links)
        return bool(links) and not is_yet_to_join

    def _bare(self, subject: SchemaObject) -> Iterator[str]:
        kind, options, text = subject.kind, subject.options, as_written(subject.definition)
        it, name, table = address(self._structure, subject), sql.name(subject.name), table_of(subject)
        match kind:
            case Kind.SCHEMA:
                yield f"CREATE SCHEMA IF NOT EXISTS {name}"
            case Kind.EXTENSION:
                yield f"CREATE EXTENSION IF NOT EXISTS {name} WITH SCHEMA {sql.name(subject.schema)}"
            case Kind.COLLATION:
                yield f"CREATE {it} ({text})"
            case Kind.ENUM:
                yield f"CREATE {it} AS ENUM ({', '.join(sql.literal(m.name) for m in subject.members)})"
            case Kind.DOMAIN:
                yield f"CREATE {it} AS {column_type(subject)}"
            case Kind.COMPOSITE:
                attributes = ", ".join(f"{sql.name(m.name)} {m.definition}" for m in subject.members)
                yield f"CREATE {it} AS ({attributes})"
            case Kind.RANGE:
                multirange = (
                    f", multirange_type_name = {options['multirange']}" if "multirange" in options else ""
                )
                yield f"CREATE {it} AS RANGE ({text}{multirange})"
            case Kind.FUNCTION | Kind.PROCEDURE | Kind.AGGREGATE:
                verb = "CREATE" if kind is Kind.AGGREGATE else "CREATE OR REPLACE"
                yield f"{verb} {kind.upper()} {sql.name(*subject.qualified_name)}{text}"
            case Kind.SEQUENCE:
                yield f"CREATE {it} AS {options['type']} {sequence_options(subject)}"
            case Kind.TABLE:
                yield self._table(subject)
            case Kind.VIEW | Kind.MATERIALIZED_VIEW:
                verb, end = ("CREATE OR REPLACE", "") if kind is Kind.VIEW else ("CREATE", " WITH NO DATA")
                names = (
                    f" ({sql.names(member.name for member in subject.members)})" if subject.members else ""
                )
                yield f"{verb} {it}{names}{with_parameters(subject)} AS {text}{end}"
            case Kind.INDEX:
                yield self._index(subject)
            case Kind.TRIGGER:
                word = "CONSTRAINT TRIGGER" if "constraint" in options else "TRIGGER"
                yield f"CREATE {word} {name} {options['events']} ON {table} {text}"
            case Kind.RULE:
                yield f"CREATE OR REPLACE RULE {name} AS ON {options['events']} TO {table} {text}"
            case Kind.STATISTICS:
                yield f"CREATE {it} {text} FROM {table}"
            case Kind.POLICY:
                yield f"CREATE {it} {text}"
            case _:
                yield from self._added_part(subject, text)

    def _added_part(self, subject: SchemaObject, text: str) -> Iterator[str]:
        """Yield the statements that add a part to an object that exists."""
        kind, not_valid = subject.kind, "" if subject.is_valid else " NOT VALID"
        whole = address(self._structure, subject, of_parent=True) if subject.parent else ""
        match kind:
            case Kind.COLUMN:
                yield f"{alter_table(subject)} ADD COLUMN {self._column(subject)}"
            case Kind.NOT_NULL if subject.name and self._dialect.major >= 18:
                rule = f"NOT NULL {sql.names(subject.column_names)}{not_valid}"
                yield f"{alter_table(subject)} ADD CONSTRAINT {sql.name(subject.name)} {rule}"
            case Kind.NOT_NULL:
                yield f"{alter_column(subject)} SET NOT NULL"
            case Kind.DEFAULT:
                yield f"{alter_column(subject, only=True)} SET DEFAULT {text}"
            case Kind.IDENTITY:
                sequence = f"SEQUENCE NAME {sql.name(*subject.qualified_name)} {sequence_options(subject)}"
                yield f"{alter_column(subject)} ADD GENERATED {text} AS IDENTITY ({sequence})"
                # The sequence gets its column's type. The source's may have another, as after LIKE.
                column, type_name = self._structure.objects.get(subject.parent), subject.options["type"]
                if column and column.definition != type_name:
                    it = address(self._structure, subject)
                    yield f"ALTER {it} AS {type_name} {sequence_options(subject)}"
            case Kind.OWNED_BY:
                yield f"ALTER {whole} OWNED BY {table_of(subject)}.{sql.names(subject.column_names)}"
            case Kind.DOMAIN_CHECK:
                yield f"ALTER {whole} ADD CONSTRAINT {sql.name(subject.name)} {text}{not_valid}"
            case Kind.UNIQUE if self._needs_own_index(subject):
                name, clauses = sql.name(subject.name), split(text, " ")
                include = f" INCLUDE {clauses[-1]}" if "INCLUDE" in clauses else ""
                nulls = " NULLS NOT DISTINCT" if "NULLS" in clauses else ""
                keys = f"({_sharded_key(subject)}){include}{nulls}"
                yield f"CREATE UNIQUE INDEX IF NOT EXISTS {name} ON {table_of(subject)} {keys}"
                yield f"{alter_table(subject)} ADD CONSTRAINT {name} UNIQUE USING INDEX {name}"
            case _ if kind in CONSTRAINTS:
                yield f"{alter_table(subject)} ADD {_constraint(subject)}{not_valid}"
            case Kind.ATTACHMENT:
                above = sql.name(*subject.references or ())
                attach = f"ALTER TABLE {above} ATTACH PARTITION {table_of(subject)} {text}"
                yield attach if text else f"{alter_table(subject)} INHERIT {above}"
            case Kind.COMMENT:
                yield f"COMMENT ON {whole} IS {sql.literal(subject.definition)}"
            case Kind.OWNER:
                yield f"ALTER {whole} OWNER TO {sql.name(subject.definition)}"
            case Kind.GRANT | Kind.DEFAULT_PRIVILEGES:
                yield from _privileges(self._structure, subject, is_undone=False)

    def _needs_own_index(self, unique: SchemaObject) -> bool:
        """Tell whether YugabyteDB would shard it otherwise. UNIQUE takes no HASH, ASC or DESC there."""
        is_special = unique.hash_columns not in (None, 1) or "keys" in unique.options
        return is_special and not self._structure.objects[unique.parent].definition

    def _table(self, table: SchemaObject) -> str:
        links = [link for link in self._parts(table, Kind.ATTACHMENT) if not link.definition]
        links.sort(key=lambda link: int(link.options.get("position", 1)))
        parents = [self._structure.tables.get(link.references or ("", "")) for link in links]
        given = {c.name for parent in parents if parent for c in self._structure.parts(parent, Kind.COLUMN)}
        keys, columns = self._parts(table, Kind.PRIMARY_KEY), self._parts(table, Kind.COLUMN)
        self._made_with_table |= {part.id for part in (*links, *keys, *columns)}
        lines = []
        for column in columns:
            if not (column.is_inherited and column.name in given):
                rules = [rule for rule in self._parts(column, Kind.NOT_NULL) if rule.is_valid]
                self._made_with_table |= {rule.id for rule in rules}
                named = "".join(f" CONSTRAINT {sql.name(rule.name)}" for rule in rules if rule.name)
                lines.append(self._column(column) + named + " NOT NULL" * len(rules))
        lines += [_constraint(adapted(key, self._dialect)) for key in keys]
        inherits = ", ".join(sql.name(*link.references or ()) for link in links)
        return (
            f"CREATE TABLE {table_of(table)} ({', '.join(lines)})"
            + (f" INHERITS ({inherits})" if inherits else "")
            + (f" PARTITION BY {table.definition}" if table.definition else "")
            + with_parameters(table)
        )

    def _column(self, column: SchemaObject) -> str:
        text = f"{sql.name(column.name)} {column_type(column)}"
        for rule in self._structure.parts(column, Kind.GENERATED):
            if self._dialect.has_generated_columns:
                is_virtual = "virtual" in rule.options and self._dialect.major >= 18
                text += f" GENERATED ALWAYS AS ({as_written(rule.definition)})"
                text += " VIRTUAL" if is_virtual else " STORED"
        return text

    def _index(self, subject: SchemaObject) -> str:
        index = IndexParts.parse(as_written(subject.definition))
        keys = ", ".join(index.keys)
        if self._dialect.has_hash_keys and index.method == "btree":
            keys = sharded(index.keys, subject.hash_columns or 0)  # by range, it serves what a btree does
        word = "UNIQUE INDEX" if "unique" in subject.options else "INDEX"
        return (
            f"CREATE {word} {sql.name(subject.name)} ON {table_of(subject)} USING {index.method} ({keys})"
            f"{index.clauses}{with_parameters(subject)}{index.predicate}"
        )


def _sharded_key(key: SchemaObject) -> str:
    keys = split(key.options.get("keys") or sql.names(key.column_names), ",")
    return sharded(keys, key.hash_columns or 0)


def _constraint(subject: SchemaObject) -> str:
    text = as_written(subject.definition)
    if subject.kind is Kind.PRIMARY_KEY and subject.hash_columns is not None:
        text = " ".join(["PRIMARY KEY", f"({_sharded_key(subject)})", *split(text, " ")[3:]])
    text = _BEFORE_DEFERRABLE.sub(lambda _: with_parameters(subject), text, count=1)
    return f"CONSTRAINT {sql.name(subject.name)} {text}"


def _privileges(structure: Structure, subject: SchemaObject, *, is_undone: bool) -> Iterator[str]:
    options, prefix = subject.options, ""
    if subject.kind is Kind.DEFAULT_PRIVILEGES:
        schema = f" IN SCHEMA {sql.name(subject.schema)}" if subject.schema else ""
        prefix = f"ALTER DEFAULT PRIVILEGES FOR ROLE {sql.name(options['role'])}{schema} "
        target, columns = options["objects"], ""
    else:
        whole = structure.objects[subject.parent]
        is_of_column = whole.kind is Kind.COLUMN or "column" in options
        columns = f" ({sql.name(options.get('column', whole.name))})" if is_of_column else ""
        target = address(structure, whole)
        if whole.kind in ROUTINES:
            target = f"ROUTINE {target.partition(' ')[2]}".replace("(*)", "()")
        elif whole.table and whole.kind is not Kind.IDENTITY:
            target = f"TABLE {table_of(whole)}"
    for option in ("revoked", "granted", "grantable"):
        if option in options:
            listed = ", ".join(privilege + columns for privilege in options[option].split(", "))
            role = "PUBLIC" if subject.name == "public" else sql.name(subject.name)
            if (option == "revoked") != is_undone:
                yield f"{prefix}REVOKE {listed} ON {target} FROM {role}"
            else:
                yield f"{prefix}GRANT {listed} ON {target} TO {role}" + " WITH GRANT OPTION" * (
                    option == "grantable"
                )


def drop(structure: Structure, subject: SchemaObject, dialect: Dialect) -> list[str]:
    """Return the statements that drop an object, never with CASCADE.

    There are none for an owner, for kind OTHER, and for an inherited object, which goes with its parent's.
    Dropping a generated expression keeps the column, and needs PostgreSQL 13.
    """
    kind, name = subject.kind, sql.name(subject.name)
    whole = address(structure, subject, of_parent=True) if subject.parent else ""
    match kind:
        case _ if subject.is_inherited or kind in (Kind.OWNER, Kind.OTHER):
            return []
        case Kind.COLUMN:
            return [f"{alter_table(subject)} DROP COLUMN IF EXISTS {name}"]
        case Kind.GENERATED:
            return [f"{alter_column(subject)} DROP EXPRESSION IF EXISTS"] if dialect.major >= 13 else []
        case Kind.NOT_NULL:
            return [f"{alter_column(subject)} DROP NOT NULL"]
        case Kind.DEFAULT:
            return [f"{alter_column(subject, only=True)} DROP DEFAULT"]
        case Kind.IDENTITY:
            return [f"{alter_column(subject)} DROP IDENTITY IF EXISTS"]
        case Kind.OWNED_BY:
            return [f"ALTER {whole} OWNED BY NONE"]
        case _ if kind in CONSTRAINTS or kind is Kind.DOMAIN_CHECK:
            return [f"ALTER {whole} DROP CONSTRAINT IF EXISTS {name}"]
        case Kind.ATTACHMENT:
            above = sql.name(*subject.references or ())
            detach = f"ALTER TABLE {above} DETACH PARTITION {table_of(subject)}"
            return [detach if subject.definition else f"{alter_table(subject)} NO INHERIT {above}"]
        case Kind.COMMENT:
            return [f"COMMENT ON {whole} IS NULL"]
        case Kind.GRANT | Kind.DEFAULT_PRIVILEGES:
            return list(_privileges(structure, subject, is_undone=True))
    word, quote, rest = address(structure, subject).partition('"')
    return [f"DROP {word}IF EXISTS {quote}{rest}"]
