"""Decides which of the source's objects go into the trail.

A default, a check, a bound, a view or a comment may hold values of what the parameter file leaves out. So an
object is recorded only if all that it needs may be recorded too.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.structure_masks import VOIDED_KINDS, unfit_for_masks
from yb_extract.model.mask import Mask
from yb_extract.model.structure import RELATIONS, ROUTINES, TYPES, Kind, SchemaObject, Structure
from yb_extract.postgres.catalog.tables import CatalogListing, CatalogTable
from yb_extract.trail.state import Choices

_ANY_NAME = "\0" * 64
"""A name that only the wildcard `*` matches."""


@dataclass(frozen=True)
class Scope:
    """The tables and columns that may be recorded, as of one catalog listing."""

    tables: dict[int, frozenset[int]]
    """The selected tables and their parents, each with the numbers of its withheld columns."""
    excluded: frozenset[int]
    """The tables that are excluded, or wait for an operator's decision. Others are merely not selected."""
    excluded_names: frozenset[str]
    """Their past and present names."""
    unsent: dict[int, frozenset[int]]
    """The columns of each table that the stream does not send: generated ones, or by a publication's list."""
    masks: dict[str, Mask] = field(default_factory=dict)
    """The masks of the columns that have one, by their ids in the structure."""
    filtered: frozenset[int] = frozenset()
    """The tables of which readers get only some rows, and their parents."""
    cut_names: frozenset[str] = frozenset()
    """The past and present names of the tables that have a withheld or masked column."""

    def column_masks(self, found: Structure) -> dict[str, Mask]:
        """Return `masks` with the parent tables' columns, whose defaults and checks their children get."""
        own = (found.objects[id] for id in self.masks if id in found.objects)
        above = {
            c.id: self.masks[column.id] for column in own for c in _with_parents_columns(found, [column])
        }
        return above | self.masks

    def unfit(self, found: Structure) -> list[SchemaObject]:
        """Return the objects that masked values or filtered rows may break, or that may show the values."""
        filtered = {f"pg_class:{id}" for id in self.filtered}
        keys = (o for o in found if filtered and o.kind is Kind.FOREIGN_KEY and o.references in found.tables)
        broken = (key for key in keys if key.references and found.tables[key.references].id in filtered)
        return [*unfit_for_masks(found, self.column_masks(found)), *broken]

    def voided(self, found: Structure) -> set[str]:
        """Return the ids of the unfit objects that a target must drop, as if the source had.

        The checks of a withheld column are among them, since that column is NULL on a target.
        """
        columns = {column.id for column in _withheld_columns(found, self)}
        checks = {o.id for o in found if columns and o.kind is Kind.CHECK and not columns.isdisjoint(o.needs)}
        return checks | {subject.id for subject in self.unfit(found) if subject.kind in VOIDED_KINDS}


def find_scope(
    eligibility: Eligibility, listing: CatalogListing, entries: dict[int, CatalogTable], choices: Choices
) -> Scope:
    """Judge each table as the capture does. A table that only the stream cannot carry counts as selected."""
    selection, tracker = eligibility.selection, eligibility.tracker
    excluded: set[int] = set()
    tables: dict[int, frozenset[int]] = {}
    for id in listing.tables:
        lineage, entry = listing.lineage(id), entries.get(id)
        if tracker.bars(id) or id in tracker.doubts:
            excluded.add(id)
        elif not selection.wants(lineage):
            is_excluded = selection.excludes(lineage) or selection.choice(lineage) is False
            excluded |= {id} if is_excluded else set()
        elif entry and eligibility.column_obstacle(entry):  # its lists are wrong, and so are its parents'
            excluded |= set(listing.with_ancestors([id]))
        else:
            tables[id] = _withheld(eligibility, listing, id)
    parents = set(listing.with_ancestors(tables)) - tables.keys()
    tables |= {id: _withheld(eligibility, listing, id) for id in parents}
    tracked = tracker.stored(choices).following.tables
    histories = (table.was for table in tracked if table.relation_id in excluded)
    former = {name for history in histories for _, name in filter(selection.excluded.matches, history)}
    lists = {id: eligibility.projections.lists(listing.lineage(id)) for id in tables}
    filtered = [id for id, found in lists.items() if found and found.row_filter]
    return Scope(
        {id: withheld for id, withheld in tables.items() if id not in excluded},
        frozenset(excluded),
        frozenset({listing.tables[id].table for id in excluded} | former),
        {id: entry.unsent_attnums for id, entry in entries.items() if entry.unsent_attnums},
        {column: mask for id in tables for column, mask in _masks(eligibility, listing, id)},
        frozenset(listing.with_ancestors(filtered)),
        frozenset(name for table in tracked if table.withheld for _, name in table.was),
    )


def _masks(eligibility: Eligibility, listing: CatalogListing, id: int) -> Iterator[tuple[str, Mask]]:
    if lists := eligibility.projections.lists(listing.lineage(id)):
        columns = listing.tables[id].columns
        masks = lists.masks(list(filter(None, columns)))
        yield from ((f"pg_class:{id}.{n}", masks[name]) for n, name in enumerate(columns, 1) if name in masks)


def _withheld(eligibility: Eligibility, listing: CatalogListing, id: int) -> frozenset[int]:
    """Return the numbers of the columns that the file's lists leave out."""
    if lists := eligibility.projections.lists(listing.lineage(id)):
        columns = listing.tables[id].columns
        names = {"", *lists.withheld(columns)}  # a column that was dropped since cannot be judged
        return frozenset(number for number, name in enumerate(columns, 1) if name in names)
    return frozenset()


def restricted(
    found: Structure,
    scope: Scope,
    eligibility: Eligibility,
    unknown: Collection[str] = (),
    *,
    were_out: Collection[str] = (),
) -> dict[str, SchemaObject]:
    """Return the objects that may be recorded. Those in `unknown` are left out, with all that needs them.

    `were_out` has the routines that were left out before, whose bodies may have a table's former name.
    """
    left_out = set(_left_out(found, scope, eligibility, were_out))
    barred = {*unknown, *left_out}
    while True:
        barred |= {subject.id for subject in found.dependents(barred)}
        computed = {o.parent for o in found if o.kind is Kind.GENERATED and o.id in barred}
        if computed <= barred:
            break
        barred |= computed
    barred |= {part.id for part in _unlimited_policies(found, barred)}
    owned = {subject.parent for subject in found if subject.kind is Kind.OWNED_BY}
    owned |= _serving_the_excluded(found, scope, left_out, barred)
    skipped = {kind for kind in Kind if not eligibility.settings.records(kind)}
    pending = [o for o in found if o.id not in owned and o.kind not in skipped and _is_wanted(o, eligibility)]
    kept: dict[str, SchemaObject] = {}
    while pending:
        subject = pending.pop()
        if subject.id not in kept and subject.id not in barred:
            kept[subject.id] = subject
            pending += (found.objects[id] for id in subject.needs)
            pending += (part for part in found.parts(subject) if part.kind not in skipped or _closes(part))
    return {id: subject for id, subject in found.objects.items() if id in kept}


def _closes(part: SchemaObject) -> bool:
    """Tell whether a grant takes a routine from PUBLIC, which a target that creates it must know."""
    return part.kind is Kind.GRANT and part.name == "public" and part.options.get("revoked") == "EXECUTE"


def _unlimited_policies(found: Structure, barred: set[str]) -> Iterator[SchemaObject]:
    """Yield the policies of the tables that lose a restrictive one, since the others would show more rows."""
    for policy in found:
        if policy.kind is Kind.POLICY and policy.id in barred and policy.definition.startswith("AS "):
            yield from found.parts(found.objects[policy.parent], Kind.POLICY)


def _serving_the_excluded(found: Structure, scope: Scope, left_out: set[str], barred: set[str]) -> set[str]:
    """Return the ids of the types and trigger functions of excluded tables and withheld columns.

    Their labels, defaults and bodies hold those values, so one is recorded only if something else uses it.
    """
    hidden = [
        o for o in found if o.relation_id in scope.excluded or (o.kind is Kind.COLUMN and o.id in left_out)
    ]
    used = found.with_needs(o for o in hidden if o.kind in (Kind.COLUMN, Kind.TRIGGER))
    types = [o for o in used if o.kind in TYPES]
    bodies = "\n".join(o.definition for o in found if types and o.kind in ROUTINES and o.id not in barred)
    unnamed = {o.id for o in types if not _words([o.name]).search(bodies)}
    return unnamed | {o.id for o in used if o.options.get("signature", "").endswith(" trigger")}


def _is_wanted(subject: SchemaObject, eligibility: Eligibility) -> bool:
    """Tell whether an object is recorded for its own sake, and not as a part or because one needs it."""
    if subject.kind in (Kind.TABLE, Kind.OWNED_BY, Kind.EXTENSION) or subject.parent:
        return not subject.parent or subject.kind is Kind.OWNED_BY
    schema = subject.name if subject.kind is Kind.SCHEMA else subject.schema
    name = subject.name if subject.kind in (Kind.SEQUENCE, Kind.OTHER) else _ANY_NAME
    is_covered = any(pattern.matches_schema(schema) for pattern in eligibility.settings.tables)
    return not schema or (is_covered and not eligibility.selection.excluded.matches((schema, name)))


def _left_out(
    found: Structure, scope: Scope, eligibility: Eligibility, were_out: Collection[str]
) -> Iterator[str]:
    """Yield the ids of what is left out for its own sake."""
    hidden = _withheld_columns(found, scope)
    hidden_ids = {column.id for column in hidden}
    yield from hidden_ids
    unfit = [subject.id for subject in scope.unfit(found)]
    yield from unfit
    hidden += (found.objects[id] for id in scope.masks if id in found.objects)
    cut_tables = {column.relation_id for column in hidden}
    views = [o for o in found if o.kind in RELATIONS - {Kind.TABLE}]
    views = [view for view in views if eligibility.selection.excluded.matches(view.qualified_name)]
    yield from (view.id for view in views)
    # The server does not know what a quoted body or a trigger's argument uses, so its words are searched.
    out = [*(f"pg_class:{id}" for id in scope.excluded), *(view.id for view in views), *hidden_ids, *unfit]
    views += (view for id in unfit if (view := found.objects[id]).kind in RELATIONS)
    views += (o for o in found.dependents(out) if o.kind in RELATIONS - {Kind.TABLE})
    tables = _words([*scope.excluded_names, *(view.name for view in views)])
    listed = eligibility.projections.hidden_column_names  # a body keeps a renamed column's old name
    columns = _words([*listed, *(column.name for column in hidden)])
    their_tables = _words([*scope.cut_names, *(column.table[1] for column in hidden if column.table)])
    for subject in found:
        kind, text = subject.kind, subject.definition
        if kind is Kind.TABLE:
            key = {f"{subject.id}.{number}" for number in subject.columns}
            if subject.relation_id not in scope.tables or not hidden_ids.isdisjoint(key):
                yield subject.id
        elif kind is Kind.OWNED_BY:
            if subject.relation_id in scope.excluded or not hidden_ids.isdisjoint(subject.needs):
                yield subject.parent
        elif kind in ROUTINES:
            body = text.partition("\nAS ")[2]
            is_trigger = subject.options.get("signature", "").endswith(" trigger")
            may_mean_column = is_trigger or subject.id in were_out or their_tables.search(body)
            if tables.search(body) or (may_mean_column and columns.search(body)):
                yield subject.id
        elif kind is Kind.TRIGGER and subject.relation_id in cut_tables:
            arguments = text.rpartition(" EXECUTE ")[2].partition("(")[2]
            if columns.search(arguments):
                yield subject.id


def _withheld_columns(found: Structure, scope: Scope) -> list[SchemaObject]:
    own = [o for o in found if o.kind is Kind.COLUMN and _is_withheld(found, o, scope)]
    return _with_parents_columns(found, own)


def _is_withheld(found: Structure, column: SchemaObject, scope: Scope) -> bool:
    id, [number] = column.relation_id, column.columns
    is_unlisted = number in scope.unsent.get(id, ()) and not found.parts(column, Kind.GENERATED)
    return is_unlisted or number in scope.tables.get(id, ())


def _with_parents_columns(found: Structure, columns: list[SchemaObject]) -> list[SchemaObject]:
    """Add the parent tables' columns of the same name, whose defaults and checks apply to their children."""
    for column in columns:
        for link in found.parts(found.objects[column.parent], Kind.ATTACHMENT):
            if above := found.tables.get(link.references or ("", "")):
                columns += (c for c in found.parts(above, Kind.COLUMN) if c.name == column.name)
    return columns


def _words(names: Iterable[str]) -> re.Pattern[str]:
    either = "|".join(re.escape(name.replace('"', '""')) for name in sorted(set(names)))
    return re.compile(rf"(?<!\w)(?:{either})(?!\w)" if either else "(?!)", re.IGNORECASE)
