"""Keeps a MAP's names meaning the same source columns when those are renamed."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from yb_extract.mapping.map_rules import Route
from yb_extract.mapping.row_rules import follow_renames
from yb_extract.model.derived import Derivation
from yb_extract.model.layout import ColumnChange, Layout


class LaterName(NamedTuple):
    """The column that has some name later in the trail, and whether it still has that at the end."""

    attnum: int
    is_last: bool


def following(route: Route, derivation: Derivation, source: Layout) -> Derivation:
    """Return the derivation with the columns that a new source layout renames."""
    renamed: dict[str, str] = {}
    for rule in route.rules:
        renamed |= follow_renames(rule.rows, dict(derivation.renamed), source, rule.key_columns)
    followed = tuple(pair for pair in renamed.items() if pair[0] not in derivation.own_names)
    return structs.replace(derivation, renamed=followed)


def after_lost_renames(
    route: Route, derivation: Derivation, source: Layout, *, by_root: bool = False
) -> Derivation | None:
    """Return the derivation with the renames that only the column numbers show, if there are any.

    The numbers are those of the same table, or with `by_root` those of the same topmost parent.
    """
    was = dict(derivation.root_columns if by_root else derivation.source_columns)
    now = source.root_columns if by_root else source.numbered_columns
    renames = tuple(ColumnChange("rename", name, was[n]) for n, name in now if was.get(n, name) != name)
    return following(route, derivation, structs.replace(source, changes=renames)) if renames else None


def joined(own: Derivation, tree: Derivation) -> Derivation:
    """Add to what a MAP has followed in a table what it has followed in the table's fellow partitions."""
    renamed = dict(tree.renamed) | dict(own.renamed)
    own_names = tuple(name for name in own.own_names if name in tree.own_names)
    return structs.replace(own, renamed=tuple(renamed.items()), own_names=own_names)


def revealed_columns(route: Route, before: Derivation, renamed: Mapping[str, str]) -> set[str]:
    """Return the names that an edited MAP no longer overwrites, as the source has them."""
    assigned = {renamed.get(each.target, each.target) for r in route.rules for each in r.rows.assignments}
    return {dict(before.renamed).get(name, name) for name, _ in before.inputs} - assigned


def blanked_names(route: Route) -> set[str]:
    """Return the names that are assigned a plain value.

    That may be meant to hide whatever column gets the name. A computed column only collides with one.
    """
    assignments = (each for rule in route.rules for each in rule.rows.assignments)
    return {each.target for each in assignments if each.value.kind in ("text", "number", "word")}
