"""Describes the staged rows that no later load would bring again, so that they are never just dropped."""

from msgspec import Struct, field

from yb_extract.model.derived import UNDERIVED, Derivation
from yb_extract.targets.postgres.columns.bindings import ColumnBinding

EARLY_CHANGE = "length(id) = 33"
"""The SQL condition for a staged row without a key that a change made before the load began."""


class UnmergedLoad(Struct):
    """An abandoned staged load, whose rows are saved in a table for the DBA to apply.

    This happens only to a copy that keeps rows. Its staging table may have deletes, or rows that the source
    no longer has, which no later load will repeat.
    """

    staging: str = field(name="staging", default="")
    staged_columns: list[ColumnBinding] = field(name="cells", default_factory=list)
    """The source column of each cell in a staged row. `applied_name` is its name in the saved table."""
    rows: str = field(name="rows", default="true")
    """The SQL condition for the staged rows that are worth saving."""
    derivation: Derivation = field(name="derivation", default=UNDERIVED)
    excluded: list[str] = field(name="excluded", default_factory=list)
    """The saved columns that the Extract has since come to exclude, until they are dropped."""
    problem: str = field(name="problem", default="")
    """The problem that `info` reports. It is empty until the rows are saved."""

    def exclude(self, changed: dict[str, bool], present: Derivation, freed_names: set[str]) -> None:
        """Have the saved rows lose what is made from a source column that shows less, by `Provenance.follow`.

        Their own MAP knows its inputs by their names at the time, so one that was renamed counts too.
        """
        hidden = {name for name, shows_less in changed.items() if shows_less}
        computed = dict(self.derivation.inputs)
        for cell in self.staged_columns if hidden else ():
            inputs = *self.derivation.inputs_of(cell.name), *present.inputs_of(cell.name)
            is_safe = hidden.isdisjoint(inputs) and freed_names.isdisjoint(computed.get(cell.name, ()))
            if cell.applied_name and not is_safe:
                self.excluded.append(cell.applied_name)
