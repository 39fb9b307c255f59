"""Finds the tables whose rows would slip past a MAP or a MAPEXCLUDE, because they come under another name."""

from collections.abc import Iterable

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.row_batch import TrailItem
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.trail import TableEvent
from yb_extract.trail.state import TableState


def refuse_escapes(replicat: ReplicatGroup, items: Iterable[TrailItem]) -> None:
    """Raise if one of these items' tables must wait until the parameter file says what to do with it."""
    for event in items:
        if type(event) is TableEvent and event.state != TableState.NOT_CAPTURED:
            name = event.layout.qualified_name
            if problem := unmapped_partition(replicat, name, event.partition_of) or _renamed(replicat, event):
                raise problem


def unmapped_partition(replicat: ReplicatGroup, name: Name, parents: tuple[Name, ...]) -> YbxError | None:
    """Return an error if a statement takes a partition's parent and not the partition.

    The trail has a partition's rows under its own name, so that statement would miss them.
    """
    routes = replicat.routes
    is_free = replicat.settings.is_kafka and not routes.is_chosen(name)
    for above in parents if is_free else ():
        is_derived = any(route.is_derived for route in routes.copies(above).values())
        if is_derived and routes.rules(name) != routes.rules(above):
            fix = "a topic takes one table: give the MAP a wildcard that matches the partitions too"
            return _escape("partition", name, "MAP", above, fix)
        if routes.excludes(above) and routes.rules(name):
            fix = "give it a wildcard that matches the partitions too; or remove it, to send them"
            return _escape("partition", name, "MAPEXCLUDE", above, fix)
    parent = next(filter(routes.route, parents), None)
    if parent is None or routes.mentions(name):
        return None
    return YbxError(
        Code.TARGET_TABLE_UNSUITABLE,
        f"{display_name(*parent)} is mapped, but its rows come from its partition {display_name(*name)}",
        f"add a MAP or a MAPEXCLUDE that matches {display_name(*name)}",
    )


def _renamed(replicat: ReplicatGroup, event: TableEvent) -> YbxError | None:
    """Return an error if a rename has brought an excluded table within reach of a wildcard."""
    routes, was, name = replicat.routes, event.renamed_from, event.layout.qualified_name
    if not (was and routes.excludes(was) and routes.copies(name, event.partition_of)):
        return None
    fix = f"add MAPEXCLUDE {display_name(*name)}; or a MAP that names it in full, to deliver it"
    return None if routes.is_chosen(name) else _escape("renamed table", name, "MAPEXCLUDE", was, fix)


def _escape(what: str, name: Name, keyword: str, other: Name, fix: str) -> YbxError:
    message = f"the {what} {display_name(*name)} would escape the {keyword} of {display_name(*other)}"
    return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
