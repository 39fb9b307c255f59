"""Builds the CREATE TABLE for a copy or for a parent, from a layout and from the source's structure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from yb_extract.model.layout import Layout
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import as_written, split
from yb_extract.postgres import sql
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.structure.clauses import column_type
from yb_extract.postgres.structure.portability import sharded
from yb_extract.targets.postgres.schema.column_binding import type_of
from yb_extract.targets.postgres.target_table import TargetTable


@dataclass
class TableDefinition:
    """The columns and the key of a new table. Only the key is NOT NULL, as rows may come before a change."""

    columns: dict[str, str] = field(default_factory=dict)
    """The SQL that follows each column's name."""
    expressions: dict[str, str] = field(default_factory=dict)
    """What each generated column is computed by."""
    key: str = ""
    """The primary key's list of columns."""
    inherited: set[str] = field(default_factory=set)
    """The columns that the source's table has only from its parents."""
    needs: list[SchemaObject] = field(default_factory=list)
    """The collations, functions and types that the SQL names."""
    is_like_parent: bool = True
    """Whether PARTITION OF would give it the source's order of columns, and the same defaults."""

    def standalone(
        self, target: Name, parents: Sequence[TargetTable] = (), coming: Iterable[str] = ()
    ) -> str:
        """Build the statement for a table that is no partition.

        It inherits from `parents`, whose pending DDL brings the columns named in `coming`.
        """
        given = self.inherited & {*coming, *(column.name for parent in parents for column in parent.columns)}
        parts = [f"{sql.name(name)} {text}" for name, text in self.columns.items() if name not in given]
        parts += [f"PRIMARY KEY ({self.key})"] * bool(self.key)
        inherits = f" INHERITS ({', '.join(parent.sql_name for parent in parents)})" * bool(parents)
        return f"CREATE TABLE {sql.name(*target)} ({', '.join(parts)}){inherits}"

    def partition(self, target: Name, parent: TargetTable, bound: str) -> str:
        has_key = any(index.is_primary for index in parent.unique_indexes)
        key = f" (PRIMARY KEY ({self.key}))" * bool(self.key and not has_key)
        bound = parent.bound_clause(bound)
        return f"CREATE TABLE {sql.name(*target)} PARTITION OF {parent.sql_name}{key} {bound}"


def of_layout(
    layout: Layout, structure: Structure, dialect: Dialect, *, keeps_sharding: bool
) -> TableDefinition:
    """Define a copy's table. The structure adds collations, generated columns, and the kind of key."""
    columns = {column.name: type_of(column) for column in layout.columns}
    definition = TableDefinition(columns, key=sql.names(layout.key))
    if not (table := structure.tables.get(layout.qualified_name)):
        return definition
    known = structure.parts(table, Kind.COLUMN)
    for column in known:
        rules = structure.parts(column, Kind.GENERATED)
        if column.name in layout.generated:
            uses = {name for rule in rules for name in rule.column_names} - {column.name}
            if rules and dialect.has_generated_columns and uses <= set(layout.column_names):
                _add(definition, structure, column, dialect)
        elif columns.get(column.name) == column.definition:
            _add(definition, structure, column, None)
    if len(columns) > len(layout.columns) and columns.keys() == {column.name for column in known}:
        definition.columns = {column.name: columns[column.name] for column in known}
    for link in structure.parts(table, Kind.ATTACHMENT):
        if parent := structure.tables.get(link.references or ("", "")):
            definition.is_like_parent = _outline(structure, table) == _outline(structure, parent)
    for key in structure.parts(table, Kind.PRIMARY_KEY):
        if key.column_names == layout.key:
            definition.key = _key(key, keeps_sharding=keeps_sharding)
    return definition


def of_parent(
    table: SchemaObject, structure: Structure, dialect: Dialect, *, keeps_sharding: bool
) -> TableDefinition:
    """Define a parent table, of which the trail has no layout."""
    definition = TableDefinition(needs=_needs(structure, table))
    for column in structure.parts(table, Kind.COLUMN):
        if dialect.has_generated_columns or not structure.parts(column, Kind.GENERATED):
            _add(definition, structure, column, dialect)
    for key in structure.parts(table, Kind.PRIMARY_KEY):
        definition.key = _key(key, keeps_sharding=keeps_sharding)
    return definition


def _add(
    definition: TableDefinition, structure: Structure, column: SchemaObject, generates: Dialect | None
) -> None:
    """Add a column. If it is generated at the source, it is so too where a dialect is given."""
    text = column_type(column)
    definition.needs += _needs(structure, column)
    for rule in structure.parts(column, Kind.GENERATED) if generates else ():
        is_virtual = "virtual" in rule.options and generates and generates.major >= 18
        text += (
            f" GENERATED ALWAYS AS ({as_written(rule.definition)}) {'VIRTUAL' if is_virtual else 'STORED'}"
        )
        definition.expressions[column.name] = rule.definition
        definition.needs += _needs(structure, rule)
    definition.columns[column.name] = text
    definition.inherited |= {column.name} if column.is_inherited else set()


def _outline(structure: Structure, table: SchemaObject) -> list[tuple[str, bool]]:
    return [(c.name, bool(structure.parts(c, Kind.DEFAULT))) for c in structure.parts(table, Kind.COLUMN)]


def _needs(structure: Structure, subject: SchemaObject) -> list[SchemaObject]:
    needed = (structure.objects[id] for id in subject.needs)
    return [one for one in needed if not one.table and one.kind is not Kind.SCHEMA]


def _key(key: SchemaObject, *, keeps_sharding: bool) -> str:
    if not keeps_sharding or key.hash_columns is None:
        return sql.names(key.column_names)
    return sharded(split(key.options.get("keys") or sql.names(key.column_names), ","), key.hash_columns)
