"""Tells the target's copies of the source's objects from the DBA's own, and says what the source has now."""

import logging

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.model.names import Name
from yb_extract.model.structure import ROUTINES, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import is_same_sql, moved
from yb_extract.targets.postgres.columns.dependents import BLOCKING, CONVERTED, VIEWS
from yb_extract.targets.postgres.columns.state import FormerObject, SetAside
from yb_extract.targets.postgres.structure.wanted import target_names
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.transaction import TargetTransaction

log = logging.getLogger(__name__)

_MOST_FORMER_OBJECTS = 200
"""How many are remembered for each table."""
_REMEMBERED = BLOCKING | CONVERTED | {Kind.IDENTITY}
_GUARDING = VIEWS | ROUTINES | {Kind.POLICY, Kind.RULE}
"""The kinds whose definition decides who can read what. A DBA may have narrowed one under the same name."""


def generated_definition(structure: Structure, column: SchemaObject) -> str:
    """Return a generated column's type and expression."""
    return " AS ".join(o.definition for o in [column, *structure.parts(column, Kind.GENERATED)])


class SourceObjects:
    """The source's newest structure under the target's names, and the objects that it once had."""

    def __init__(self, transaction: TargetTransaction) -> None:
        self._transaction = transaction
        self._original = self._mapped = Structure()
        self._noted: Structure | None = None

    @property
    def newest(self) -> Structure:
        if (structure := self._transaction.structures.newest) is not self._original:
            self._original, self._mapped = structure, self._under_target_names(structure)
        return self._mapped

    def _under_target_names(self, structure: Structure) -> Structure:
        """Tables, views and sequences are named by the MAPs. Types and routines keep their names."""
        return moved(structure, target_names(structure, self._transaction.replicat.routes), {})

    def with_shared_ddl(self, copy: TableCopy) -> tuple[Structure, SchemaObject | None]:
        """Return the structure that shows the change of a family's columns, and the copy's table in it."""
        original = self._transaction.shared_ddl_structure
        if original is self._transaction.structures.newest or copy.source not in original.tables:
            return self.newest, self.table(copy)
        structure = self._under_target_names(original)
        return structure, structure.objects[original.tables[copy.source].id]

    def table(self, copy: TableCopy) -> SchemaObject | None:
        """Return the copy's source table."""
        table = self._transaction.structures.newest.tables.get(copy.source)
        return table and self.newest.objects[table.id]

    def note_former_objects(self) -> None:
        """Store what the source has dropped or redefined since the last call, each with one of its tables."""
        structures, earlier, newest = self._transaction.structures, self._noted, self.newest
        self._noted = newest
        if earlier is None:  # a session may begin with a structure that the last one has read ahead
            is_ahead = structures.reached is not structures.newest
            earlier = self._under_target_names(structures.reached) if is_ahead else newest
        if earlier is newest or not newest.generation:
            return
        self._note_former_expressions(earlier)
        former = [
            subject
            for subject in earlier
            if subject.kind in _REMEMBERED and subject.id not in newest.unrecorded
            if not (later := newest.objects.get(subject.id)) or later.definition != subject.definition
        ]
        copies = self._copies_by_table() if former else {}
        for subject in former:
            tables = (o.table for o in earlier.with_needs([subject]) if o.table)
            if copy := next((copies[table] for table in tables if table in copies), None):
                self._remember(copy, FormerObject(earlier.key(subject), subject.definition))

    def _note_former_expressions(self, earlier: Structure) -> None:
        """Store what generated columns were, if they have changed or been left out before they were bound.

        A premade table is looked at only when its rows come, and may have the expression of that time. It is
        stored under the column's name, so that `owns` does not take a column that is left out for dropped.
        """
        newest, copies = self.newest, self._transaction.copies.values()
        for column in (earlier.objects[rule.parent] for rule in earlier if rule.kind is Kind.GENERATED):
            definition, later = generated_definition(earlier, column), newest.objects.get(column.id)
            if later and generated_definition(newest, later) == definition:
                continue
            for copy in copies:
                is_its_copy = copy.target and copy.provenance.relation_id == column.relation_id
                if is_its_copy and all(binding.name != column.name for binding in copy.columns.generated):
                    self._remember(copy, FormerObject((Kind.COLUMN, column.name), definition))

    def has_computed(self, copy: TableCopy, name: str, definition: str) -> bool:
        """Tell whether the source's column of this name had this type and expression before it was bound."""
        former = (o.definition for o in copy.columns.former_objects if o.key == (Kind.COLUMN, name))
        return any(is_same_sql(text, definition) for text in former)

    def _remember(self, copy: TableCopy, entry: FormerObject) -> None:
        known = copy.columns
        known.former_objects = [*(o for o in known.former_objects if o != entry), entry]
        del known.former_objects[:-_MOST_FORMER_OBJECTS]
        self._transaction.changed.add(copy.source)

    def _copies_by_table(self) -> dict[Name, TableCopy]:
        """Return a copy for each target table, and one of its partitions' for a partitioned one."""
        tables = self._transaction.tables
        copies = {copy.target: copy for copy in self._transaction.copies.values() if copy.target}
        return {tables[name].root: copy for name, copy in copies.items() if name in tables} | copies

    def counterpart(self, item: SetAside) -> SchemaObject | None:
        """Return the source's object that has the item's name, or had it when the item was set aside."""
        renamed = item.source and self.newest.objects.get(item.source.id)
        return renamed or self.newest.by_key.get(item.key)

    def owns(self, item: SetAside) -> bool:
        """Tell whether the item is a copy of something that the source has or had, and not the DBA's own."""
        structure, subject = item.structure, item.subject
        [rule] = structure.parts(subject, Kind.GENERATED) or [subject]
        key, copies = structure.key(rule), self._transaction.copies.values()
        known = [o.definition for copy in copies for o in copy.columns.former_objects if o.key == key]
        known += [o.definition for o in (item.source, self.counterpart(item)) if o]
        return any(subject.kind not in _GUARDING or is_same_sql(text, subject.definition) for text in known)

    def has_dropped(self, item: SetAside) -> bool:
        """Tell whether the item is a copy of something that the source no longer has."""
        is_unrecorded = item.source is not None and item.source.id in self.newest.unrecorded
        is_known = bool(self.newest.generation) and not is_unrecorded
        return is_known and not self.counterpart(item) and self.owns(item)

    def is_reached(self, subject: SchemaObject) -> bool:
        """Tell whether the source had this object at the Replicat's position, so that the rows obey it."""
        structures = self._transaction.structures
        return structures.reached.objects.get(subject.id) == structures.newest.objects[subject.id]

    async def provide_for(self, subject: SchemaObject) -> None:
        """Create the types, collations and functions that one of the source's objects needs."""
        newest = self._transaction.structures.newest
        users = [newest.objects[subject.id], *newest.parts(subject, Kind.GENERATED)]
        needed = [newest.objects[id] for user in users for id in user.needs]
        try:
            await self._transaction.provide(o for o in needed if not o.table and o.kind is not Kind.SCHEMA)
        except YbxError as error:
            if error.code is not Code.TARGET_TABLE_UNSUITABLE:
                raise
            log.warning("%s", error)  # the rows do without the object, whose own refusal is reported

    def redefined(self, item: SetAside, counterpart: SchemaObject) -> SetAside:
        """Return the item as the source now defines it, with the target's owner, grants and parameters."""
        subject, names = item.subject, {member.name for member in counterpart.members}
        options = counterpart.options if subject.kind is Kind.COLUMN else dict(subject.options)
        options |= {name: text for name, text in counterpart.options.items() if name in ("events", "unique")}
        objects = {
            id: part
            for id, part in item.objects.items()
            if "column" not in part.options or part.options["column"] in names
        }
        objects[item.id] = replace(
            subject,
            definition=counterpart.definition,
            members=counterpart.members,
            is_valid=counterpart.is_valid,
            options=options,
        )
        for rule in item.structure.parts(subject, Kind.GENERATED):
            for theirs in self.newest.parts(counterpart, Kind.GENERATED):
                objects[rule.id] = replace(rule, definition=theirs.definition)
        return replace(item, objects=objects)
