"""A table's columns and key, and how they have changed over time."""

import re
from typing import Literal

from msgspec import Struct, field

from yb_extract.model.derived import Derivation, source_of
from yb_extract.model.mask import Mask

TRAIL_MONEY_DECIMALS = 2
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")


def display_name(*parts: str) -> str:
    """Spell a name as a parameter file would, and a derived table's as its source's. It is not for SQL."""
    if len(parts) == 2 and not parts[0]:
        parts = source_of((parts[0], parts[1]))
    return ".".join(p if _PLAIN_NAME.fullmatch(p) else '"' + p.replace('"', '""') + '"' for p in parts)


class Money(Struct, frozen=True):
    """How a database's clients read the `money` in a column. The trail's text always has two decimals."""

    decimals: int = field(name="decimals")
    locale: str = field(name="locale")
    is_in_composite: bool = field(name="is_in_composite", default=False)


class Column(Struct, frozen=True):
    """One column of a source table."""

    name: str = field(name="name")
    type_oid: int = field(name="type_oid")
    type_modifier: int = field(name="type_modifier")
    type_name: str = field(name="type_name")
    attnum: int | None = field(name="attnum", default=None)
    """The catalog's column number, or None until it is known which catalog column this is."""
    not_null: bool = field(name="not_null", default=False)
    default: str | None = field(name="default", default=None)
    plain_type: str = field(name="plain_type", default="")
    """For a user-defined type: its name, with each domain replaced by its base type."""
    money: Money | None = field(name="money", default=None)
    """How clients read the `money` in the column, or None if its type has none.

    Release 0.1.0 wrote neither this field nor `plain_type`.
    """
    mask: Mask | None = field(name="mask", default=None)
    in_root: tuple[int, int] | None = field(name="in_root", default=None)
    """For a partition's column: the relation id of its topmost parent, and the column's number there.

    Partitions number their columns each in its own way, so only this tells which of them are the same.
    """

    @property
    def money_decimals(self) -> int:
        return self.money.decimals if self.money else TRAIL_MONEY_DECIMALS


class ColumnChange(Struct, frozen=True, omit_defaults=True):
    """One difference between a layout and the one before it."""

    kind: Literal["add", "drop", "rename", "retype", "key"] = field(name="kind")
    column: str = field(name="column", default="")
    was: str = field(name="was", default="")
    """The earlier name, type or key."""
    old_rows: str | None = field(name="old_rows", default=None)
    """For `add`: the value that existing rows got."""
    old_rows_unknown: bool = field(name="old_rows_unknown", default=False)
    is_excluded: bool = field(name="is_excluded", default=False)
    """For `drop`: the source still has the column, and the Extract now leaves it out."""

    def __str__(self) -> str:
        name = display_name(self.column)
        if self.kind == "add":
            return f"added {name}" + ("" if self.old_rows is None else f" (old rows: {self.old_rows!r})")
        return {
            "drop": f"{'excluded' if self.is_excluded else 'dropped'} {name}",
            "rename": f"renamed {display_name(self.was)} to {name}",
            "retype": f"changed the type of {name} from {self.was}",
            "key": f"changed the key from ({self.was})",
        }[self.kind]


class Layout(Struct, frozen=True):
    """A table's columns and key between two schema changes. Each change raises `number`."""

    schema: str = field(name="schema")
    table: str = field(name="table")
    number: int = field(name="number")
    columns: tuple[Column, ...] = field(name="columns")
    key: tuple[str, ...] = field(name="key")
    replica_identity: str = field(name="replica_identity")
    changes: tuple[ColumnChange, ...] = field(name="changes", default=())
    """How this layout differs from the one before it."""
    unique_keys: tuple[tuple[int, ...], ...] = field(name="unique_keys", default=())
    """The column numbers of each unique index other than the key's.

    A 0 stands for an expression, a condition or DEFERRABLE.
    """
    partition_bound: str = field(name="partition_bound", default="")
    """A partition's bound, as in CREATE TABLE: FOR VALUES… or DEFAULT."""
    inherits: tuple[tuple[str, str], ...] = field(name="inherits", default=())
    """The tables that it inherits from, unless it is a partition."""
    generated: tuple[str, ...] = field(name="generated", default=())
    """The generated columns that the stream leaves out, and that a copy must compute for itself."""
    keeps_rows: bool = field(name="keeps_rows", default=False)
    """The Extract ignores the table's deletes or truncates, so a load must not delete a copy's extra rows."""
    generated_from: tuple[tuple[int, ...], ...] = field(name="generated_from", default=())
    """For each of `generated`, the numbers of the columns that it is computed from."""
    tokens: tuple[tuple[str, str], ...] = field(name="tokens", default=())
    """The name and the expression of each of the table's TOKENS, which a reader works out for a change."""
    row_filter: str = field(name="row_filter", default="")
    """A digest of the Extract's WHERE and FILTER for the table. It is empty if readers get every row."""
    derivation: Derivation | None = field(name="derivation", default=None)
    """Set only in the layouts of a Replicat's derived tables, and so never in a trail."""

    @property
    def name(self) -> str:
        return display_name(self.schema, self.table)

    @property
    def qualified_name(self) -> tuple[str, str]:
        return self.schema, self.table

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def numbered_columns(self) -> tuple[tuple[int, str], ...]:
        return tuple((column.attnum, column.name) for column in self.columns if column.attnum)

    @property
    def root_id(self) -> int:
        """The relation id of a partition's topmost parent, or 0."""
        return next((column.in_root[0] for column in self.columns if column.in_root), 0)

    @property
    def root_columns(self) -> tuple[tuple[int, str], ...]:
        """The columns by their numbers in that parent."""
        root_id, placed = self.root_id, ((c.in_root, c.name) for c in self.columns)
        return tuple(sorted((place[1], name) for place, name in placed if place and place[0] == root_id))

    @property
    def masks(self) -> dict[str, Mask]:
        return {column.name: column.mask for column in self.columns if column.mask}

    @property
    def has_masked_key(self) -> bool:
        return not self.masks.keys().isdisjoint(self.key)

    @property
    def is_transformed(self) -> bool:
        """Whether the Extract masks or filters the table's rows."""
        return bool(self.row_filter or self.masks)
