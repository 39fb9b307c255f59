"""Plans the drops and renames that free the target of what the source no longer has."""

from collections.abc import Iterator

from msgspec.structs import replace

from yb_extract.model.structure import INDEXED, RELATIONS, ROUTINES, TYPES, Kind, SchemaObject, Structure
from yb_extract.postgres import sql
from yb_extract.postgres.structure.alterations import rename
from yb_extract.postgres.structure.statements import drop
from yb_extract.targets.postgres.catalog import LONGEST_NAME_BYTES
from yb_extract.targets.postgres.structure.access import own_access
from yb_extract.targets.postgres.structure.links import Link
from yb_extract.targets.postgres.structure.matching import HOLDS_DATA, Matching
from yb_extract.targets.postgres.structure.steps import Hindrance, Step, TargetFacts
from yb_extract.targets.postgres.structure.wanted import TABLE_FRAME, is_unique

_IN_PG_CLASS = INDEXED | RELATIONS | {Kind.SEQUENCE, Kind.IDENTITY}
_PERMISSIONS = {Kind.TABLE: "DROPTABLE", Kind.COLUMN: "DROPCOLUMN"}
_MADE_ANEW = ROUTINES | {Kind.VIEW, Kind.MATERIALIZED_VIEW}


class Removals:
    """Plans drops and renames for one matching, and notes what hinders them."""

    def __init__(self, matching: Matching, facts: TargetFacts) -> None:
        self._matching, self._facts = matching, facts
        self._actual, self._wanted = matching.actual, matching.wanted.structure
        self.hindrances: dict[str, Hindrance] = {}

    def drops(self) -> Iterator[Step]:
        """Yield the drops of retired objects, and of those that refuse a row which the source has."""
        matching = self._matching
        keys = [key for key, link in matching.links.items() if link.is_retired and self._must_go(key, link)]
        going = [matching.found[key] for key in (*keys, *self._facts.blamed) if key in matching.found]
        going = [self._topmost(found) for found in going] + list(self._spare_keys())
        for found in reversed(self._actual.ordered(going)):
            if step := self.drop(found):
                yield step

    def _topmost(self, found: SchemaObject) -> SchemaObject:
        """Return the parent table's index if a partition's is blamed, since only that one can be dropped."""
        is_blamed = self._matching.owners.get(found.id) in self._facts.blamed
        while is_blamed and found.origin in self._matching.owners:
            found = self._actual.objects[found.origin]
        return found

    def _must_go(self, key: str, link: Link) -> bool:
        found, facts = self._matching.found[key], self._facts
        # A table that is kept after the source has dropped it stays as it was, but for its foreign keys.
        is_of_kept_table = (
            found.table in self._actual.tables
            and found.table not in self._wanted.tables
            and f"pg_class:{link.source.relation_id}" not in self._matching.wanted.source.objects
        )
        if is_of_kept_table and found.kind in (Kind.COLUMN, Kind.GENERATED):
            return False
        if found.kind in TABLE_FRAME:
            is_allowed = found.kind not in _PERMISSIONS or _PERMISSIONS[found.kind] in facts.allowed
            return facts.may_change(found) and is_allowed and found.table not in facts.streamed
        if found.kind in HOLDS_DATA:
            is_set_aside = found.kind in TYPES and found.name == _aside(link.source.name, found)
            is_asked_for = found.kind in self._matching.followed or link.is_made or is_set_aside
            return is_asked_for and (facts.is_tightening or found.kind is Kind.SEQUENCE)
        return found.kind is Kind.FOREIGN_KEY or not is_of_kept_table

    def _spare_keys(self) -> Iterator[SchemaObject]:
        """Yield the keys that we gave to tables which have since got the source's own unique index."""
        owners = self._matching.owners
        for name, columns in self._facts.keys.items() if self._facts.is_tightening else ():
            table = self._actual.tables.get(name)
            backing = _unique_on(self._actual.parts(table, *INDEXED), columns) if table else []
            linked = [index for index in backing if owners.get(index.id) in self._matching.wanted.created]
            if linked and all(index.kind is not Kind.PRIMARY_KEY for index in linked):
                spare = (
                    index for index in backing if index.id not in owners and index.kind is not Kind.INDEX
                )
                yield from (index for index in spare if index.name.endswith(("_pkey", "_key")))

    def _is_only_key(self, found: SchemaObject) -> bool:
        """Tell whether rows are found through this index, and no other is about to take its place."""
        name, matching = found.table, self._matching
        if not (name and is_unique(found) and self._facts.keys.get(name) == frozenset(found.column_names)):
            return False
        columns, table = self._facts.keys[name], self._wanted.tables.get(name)
        heirs = _unique_on(self._wanted.parts(table, *INDEXED), columns) if table else []
        if self._facts.is_tightening and any(
            o.id in matching.wanted.created or o.id in matching.links for o in heirs
        ):
            return False
        return len(_unique_on(self._actual.parts(self._actual.tables[name], *INDEXED), columns)) == 1

    def drop(self, found: SchemaObject) -> Step | None:
        """Plan to drop an object after all that needs it, unless that has data or is the DBA's."""
        actual, owners = self._actual, self._matching.owners
        key, shown = owners.get(found.id, found.id), actual.describe(found)
        if found.is_inherited or self._is_only_key(found):
            return None
        users = actual.dependents([found.id])
        going = {found.id, *(user.id for user in users)}
        separate = [user for user in users if user.parent not in going and not user.is_inherited]
        is_in_use = found.kind in (Kind.SCHEMA, Kind.EXTENSION) and separate
        if is_in_use or any(user.kind in HOLDS_DATA for user in separate if user.kind is not Kind.SEQUENCE):
            return None
        heirs = [(old, heir) for old in (found, *separate) if (heir := self._heir(old))]
        parts = (part for old, _ in heirs for part in actual.parts(old, Kind.INDEX, Kind.TRIGGER, Kind.RULE))
        if foreign := [user for user in (*separate, *parts) if user.id not in owners]:
            reason = f"it is to be dropped, but the target's own {actual.describe(foreign[0])} needs it"
            fix = "drop that, and start the Replicat again"
            self.hindrances[key] = Hindrance(shown, reason, fix, is_refusal=True)
            return None
        ordered = reversed(actual.ordered([found, *separate]))
        statements = tuple(sql for subject in ordered for sql in drop(actual, subject, self._facts.dialect))
        owes = tuple(owners[id] for id in going if owners.get(id) in self._wanted.objects)
        access = {heir.id: own_access(self._matching, old, heir, self._facts) for old, heir in heirs}
        step = Step("drop", key, found, shown, statements, owes, replaces=found, access=access)
        return step if statements else None

    def _heir(self, found: SchemaObject) -> SchemaObject | None:
        """Return the view or routine that is created in the place of one that we drop."""
        key = self._matching.owners.get(found.id)
        if not key or found.kind not in _MADE_ANEW:
            return None
        return self._wanted.objects.get(key) or self._wanted.by_key.get(self._matching.links[key].key)

    def renames(self) -> Iterator[Step]:
        """Yield the renames. An object whose name another one needs first gets a name of its own."""
        matching, moves = self._matching, {}
        for key, link in matching.links.items():
            if key in matching.found and not link.is_retired and (name := self._due_name(key, link)):
                moves[key] = name
        holders = {_slot(o): key for key, o in matching.found.items() if key in matching.links}
        missing = (self._wanted.objects[id] for id in matching.wanted.watched - matching.found.keys())
        claims = {_slot(replace(matching.found[key], schema=s, name=n)) for key, (s, n) in moves.items()}
        claims |= {_slot(o) for o in missing if o.kind in TYPES or self._facts.is_tightening}
        for found in self._left_behind():
            if _slot(found) in claims and _slot(found) not in holders:
                yield rename_step(
                    self._actual, found.id, found, replace(found, name=_aside(found.name, found))
                )
        current = dict(matching.found)
        for key in sorted(holders[slot] for slot in claims & holders.keys() if slot):
            found = current[key]
            if found.kind is not Kind.TABLE and (key in moves or matching.links[key].is_retired):
                current[key] = replace(found, name=_aside(found.name, found))
                yield rename_step(self._actual, key, found, current[key])
        for key, (schema, new) in moves.items():
            yield rename_step(self._actual, key, current[key], replace(current[key], schema=schema, name=new))

    def _left_behind(self) -> Iterator[SchemaObject]:
        """Yield the indexes of the tables that only the target still has. They may have lost their links."""
        for name in self._facts.departed:
            if (table := self._actual.tables.get(name)) and name not in self._wanted.tables:
                yield from self._actual.parts(table, *INDEXED)

    def _due_name(self, key: str, link: Link) -> tuple[str, str] | None:
        subject, found, facts = self._wanted.objects[key], self._matching.found[key], self._facts
        moves_alone = not subject.parent or subject.kind is Kind.STATISTICS
        name = subject.schema if moves_alone else found.schema, subject.name
        if name == found.qualified_name or not (subject.name and found.name):
            return None
        if subject.kind in TABLE_FRAME and (subject.table in facts.streamed or found.table in facts.streamed):
            return None
        if not facts.may_change(subject) and (subject.parent or subject.kind in (*RELATIONS, Kind.SEQUENCE)):
            return None
        is_twin = key in self._matching.wanted.created and subject.kind is not Kind.EXTENSION
        was_alike = found.name in (link.source.name, _aside(link.source.name, found))
        is_renamed = name != (link.source.schema if moves_alone else found.schema, link.source.name)
        return name if is_twin or (was_alike and is_renamed) else None


def rename_step(actual: Structure, key: str, old: SchemaObject, new: SchemaObject) -> Step:
    """Plan to give one of the target's objects another name, in a schema that is created if need be."""
    statements = rename(actual, old, new)
    if new.schema != old.schema and (Kind.SCHEMA, "", new.schema, "") not in actual.by_key:
        statements.insert(0, f"CREATE SCHEMA IF NOT EXISTS {sql.name(new.schema)}")
    return Step("rename", key, old, actual.describe(old), tuple(statements))


def _unique_on(indexes: list[SchemaObject], columns: frozenset[str]) -> list[SchemaObject]:
    whole = (index for index in indexes if is_unique(index) and " WHERE " not in index.definition)
    return [index for index in whole if set(index.column_names) == columns]


def _slot(subject: SchemaObject) -> tuple[str, ...]:
    """Return what no two objects can share, or nothing for a kind whose names never clash for long."""
    if subject.kind in TYPES or subject.kind in _IN_PG_CLASS or subject.kind is Kind.COLLATION:
        return "type" if subject.kind in TYPES else "relation", *subject.qualified_name
    is_named_part = subject.table and subject.name and subject.kind in (Kind.CHECK, Kind.FOREIGN_KEY)
    return ("constraint", *(subject.table or ()), subject.name) if is_named_part else ()


def _aside(name: str, found: SchemaObject) -> str:
    suffix = f"_old_{found.id.partition(':')[2]}"
    stem = name.removesuffix(suffix).encode()[: LONGEST_NAME_BYTES - len(suffix)]
    return stem.decode(errors="ignore") + suffix
