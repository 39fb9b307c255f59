"""Derived tables: the copies that a Replicat makes of a table besides, or in place of, its plain one.

Each has a name and layouts of its own, so a target keeps its state as it does any table's. The name's schema
is empty, which no real schema is, and its other part says what the table is derived from.
"""

import json

from msgspec import Struct, field

from yb_extract.model.names import Name
from yb_extract.model.position import Position

Scope = tuple[tuple[str, str], ...]
"""The columns and constant values that tell one copy's rows from others in the same target."""


def derived_name(source: Name, target: Name, parent: Name | None = None) -> Name:
    """Name a source's copy in a target. A partition that goes by its `parent`'s MAP has that in its name."""
    return "", json.dumps([*source, *target, *(parent or ())], separators=(",", ":"))


def is_derived(name: Name) -> bool:
    return not name[0] and name[1].startswith('["')


def source_of(name: Name) -> Name:
    """Return the source table of a derived table. Any other name is returned as it is."""
    if not is_derived(name):
        return name
    schema, table, *_ = json.loads(name[1])
    return schema, table


def ended_name(name: Name) -> Name:
    """Name an ended copy whose renames of columns are kept for a later one. No MAP makes such a name."""
    return name if has_ended(name) else derived_name(source_of(name), ("", name[1]))


def has_ended(name: Name) -> bool:
    return not json.loads(name[1])[2]


def mapped_parents(name: Name) -> tuple[Name, ...]:
    """Return the partitioned parent, if any, whose MAP has made this derived table."""
    parent = json.loads(name[1])[4:]
    return ((parent[0], parent[1]),) if parent else ()


def are_siblings(one: Name, other: Name) -> bool:
    """Tell whether two tables are partitions that go by the same parent's MAP."""
    return is_derived(one) and is_derived(other) and () != mapped_parents(one) == mapped_parents(other)


class Derivation(Struct, frozen=True, omit_defaults=True):
    """How a derived table's layout was made. A target stores it with the table's state."""

    fingerprint: str = field(name="fingerprint", default="")
    """A digest of the MAP. Rows that were written under another need a load."""
    number: int = field(name="number", default=0)
    """The layout's number, which rises with each change of the source's layout or of the MAP."""
    since: Position | None = field(name="since", default=None)
    """The position of the last source layout that was followed. A target may commit one ahead of its own."""
    renamed: tuple[tuple[str, str], ...] = field(name="renamed", default=())
    """The MAP's name and the present name of each column that the source has renamed."""
    last_renamed: tuple[tuple[str, str], ...] = field(name="last_renamed", default=())
    """What `renamed` was when the source lost its name, for a copy that goes on from this one."""
    own_names: tuple[str, ...] = field(name="own_names", default=())
    """The names that the MAP assigns, and that hide no source column."""
    awaited: tuple[tuple[str, int], ...] = field(name="awaited", default=())
    """Each assigned name that means a column which the trail has yet to add, with that column's number."""
    dropped: tuple[tuple[str, str], ...] = field(name="dropped", default=())
    """The name and type of each column that a table with a `scope` has lost."""
    problem: str = field(name="problem", default="")
    """Why the MAP does not fit the table. The layout then has no columns, and the table is held."""
    is_history: bool = field(name="is_history", default=False)
    position_column: str = field(name="position_column", default="")
    """The column that orders a history."""
    soft_delete: str = field(name="soft_delete", default="")
    """The column that gets a time in place of a delete."""
    scope: Scope = field(name="scope", default=())
    inputs: tuple[tuple[str, tuple[str, ...]], ...] = field(name="inputs", default=())
    """The source columns that each column is made from, unless it copies the one of its own name."""
    formulas: tuple[tuple[str, int], ...] = field(name="formulas", default=())
    """A checksum of each computed column's expression. Under another, a key no longer finds its kept rows."""
    relation_id: int = field(name="relation_id", default=0)
    source_columns: tuple[tuple[int, str], ...] = field(name="source_columns", default=())
    """The source table's columns by number, as `renamed` knows them. They show a rename that was lost."""
    root_id: int = field(name="root_id", default=0)
    root_columns: tuple[tuple[int, str], ...] = field(name="root_columns", default=())
    """The same for a partition's topmost parent. They lead to the columns of its other partitions."""

    def inputs_of(self, column: str) -> tuple[str, ...]:
        return next((sources for name, sources in self.inputs if name == column), (column,))

    @property
    def keeps_old_rows(self) -> bool:
        """Whether the target has rows that the source no longer has, and that no load could bring back."""
        return self.is_history or bool(self.soft_delete)

    @property
    def may_share(self) -> bool:
        """Whether other tables may have rows in the same target."""
        return self.is_history or bool(self.scope)

    def is_same_map(self, later: "Derivation") -> bool:
        """Tell whether the MAP is unchanged, and fits its table as well as before."""
        return (self.fingerprint, self.problem) == (later.fingerprint, later.problem)

    def is_kept_otherwise(self, later: "Derivation") -> bool:
        """Tell whether a changed MAP must treat the table's rows as another's, not to remove unasked."""
        if self.is_history:
            return not later.is_history
        return self.scope != later.scope or self.soft_delete not in ("", later.soft_delete)

    def is_apart_from(self, other: "Derivation") -> bool:
        """Tell whether two tables can share a target: a constant keeps their rows apart.

        Letter case and trailing blanks do not count, since some types ignore them.
        """
        if self.is_history != other.is_history:
            return False
        theirs = {column: value.rstrip().casefold() for column, value in other.scope}
        ours = ((column, value.rstrip().casefold()) for column, value in self.scope)
        return any(theirs.get(column, value) != value for column, value in ours)


UNDERIVED = Derivation()
"""Answers the questions above for a plain copy."""
