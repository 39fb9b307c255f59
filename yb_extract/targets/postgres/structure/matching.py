"""Pairs the source's objects with the target's, from the stored links and the two structures.

A link outlasts renames on either side, so a constraint is still found after the source has dropped it. An
object without a link gets one if the target has an object of the same name or, for a constraint or an index,
of the same definition.
"""

import hashlib
import re
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from yb_extract.model.names import Name
from yb_extract.model.structure import CONSTRAINTS, INDEXED, ROUTINES, TYPES, Kind, SchemaObject, Structure
from yb_extract.model.structure_text import differs, is_same_sql
from yb_extract.targets.postgres.structure.links import Link, Links
from yb_extract.targets.postgres.structure.members import with_former_members
from yb_extract.targets.postgres.structure.unused_types import links_in_use, remembered
from yb_extract.targets.postgres.structure.wanted import TABLE_FRAME, WantedStructure, is_row_rule, is_unique

HOLDS_DATA = TYPES | TABLE_FRAME | {Kind.SEQUENCE, Kind.COLLATION, Kind.EXTENSION, Kind.SCHEMA}
"""The kinds that hold values or that stored values need. We never drop one in order to create it again."""
_FOUND_BY_DEFINITION = CONSTRAINTS | {Kind.INDEX, Kind.DOMAIN_CHECK}
_REPLACED_IN_PLACE = ROUTINES | (HOLDS_DATA - TYPES - {Kind.COLLATION})
_FAMILIES = (INDEXED, {Kind.DEFAULT, Kind.IDENTITY}, {Kind.CHECK}, {Kind.FOREIGN_KEY}, {Kind.DOMAIN_CHECK})
_NAMES_IN_A_DEFAULT = re.compile(r"""(?:'(?:[^']|'')*'(?=::regclass))|(?:"[^"]*"|\w+)\.(?:"[^"]*"|\w+)""")


def digest(wanted: SchemaObject, found: SchemaObject) -> str:
    facts = [(o.definition, o.options, o.parameters, o.members, o.is_valid) for o in (wanted, found)]
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def is_same_rule(one: SchemaObject, other: SchemaObject) -> bool:
    """Tell whether two objects do the same, whatever their names, their tuning and their validation."""
    if one.kind is Kind.IDENTITY:
        return other.kind is Kind.IDENTITY
    if one.kind in _FOUND_BY_DEFINITION or one.kind is Kind.NOT_NULL:
        is_alike = (one.kind, is_unique(one)) == (other.kind, is_unique(other))
        return is_alike and is_same_sql(one.definition, other.definition)
    return one.kind is other.kind and not differs(one, other)


def _is_renamed_routine(link: Link, subject: SchemaObject) -> bool:
    """Tell whether a counterpart must give up its name, which other bodies may now call another by."""
    return subject.kind in ROUTINES and subject.qualified_name != link.source.qualified_name


class Matching:
    """The links after a reading of the target, and the counterpart of each wanted object that has one."""

    def __init__(
        self,
        links: Links,
        wanted: WantedStructure,
        actual: Structure,
        followed: Collection[Kind],
        renaming: Collection[int] = (),
    ) -> None:
        """`followed` has the kinds that the DDL statement includes.

        `renaming` has the OIDs of the target's tables that are ahead of or behind the structure in a rename.
        Their links hold, whichever tables have the structure's names.
        """
        self._renaming = renaming
        self.wanted, self.actual, self.followed = wanted, actual, followed
        self.links: Links = {}
        self.found: dict[str, SchemaObject] = {}
        """The target's objects by the keys of `links`, and by the ids of unlinked objects of their name."""
        self.owners: dict[str, str] = {}
        """For the id of each linked object of the target, the key of its link."""
        self.vanished: list[Link] = []
        """The links whose object the source has dropped, and whose counterpart is not there either."""
        self._retired: Links = {}
        self._has_begun = bool(links)
        for link in sorted(links_in_use(links, wanted, actual), key=lambda link: link.is_retired):
            self._carry_over(link)
        for link in self._retired.values():
            self._pass_on(link)
        subjects = sorted(wanted.structure, key=lambda subject: len(wanted.structure.key(subject)))
        for subject in subjects:
            self._find_by_key(subject)
        for subject in subjects:
            if subject.id not in self.found:  # after a swap of names, a later subject may have freed its own
                self._find_by_key(subject)
            if subject.id not in self.found:
                self._find_by_definition(subject)
        self.links |= {key: link for key, link in self._retired.items() if link.target}
        self.links |= remembered(links, wanted, actual)

    def _locate(self, link: Link) -> SchemaObject | None:
        """Find a link's counterpart by its id, or else by its key if it was made again as it was."""
        if link.target is None:
            return None
        found = self.actual.objects.get(link.target.id)
        if found is None or found.kind is not link.target.kind:
            found = self.actual.by_key.get(link.target_key)
            if found and found.kind not in HOLDS_DATA and not is_same_rule(link.source, found):
                return None
        if found and found.kind is Kind.DEFAULT and found.kind not in self.followed:
            # A default keeps its id when a DBA sets one of their own.
            ours, theirs = (_NAMES_IN_A_DEFAULT.sub("", o.definition) for o in (link.source, found))
            if not (link.accepted or is_same_sql(ours, theirs)):
                return None
        return found if found and found.id not in self.owners else None

    def _carry_over(self, link: Link) -> None:
        """Keep, retire or forget a stored link, by what has become of the source's object."""
        structure, found = self.wanted.structure, self._locate(link)
        is_comparable = link.generation == structure.generation
        subject = structure.objects.get(link.source.id) if is_comparable else structure.by_key.get(link.key)
        if link.is_retired or (subject is None and self._is_dropped(link)):
            self._retire(link, found)
        elif subject is None and found and is_comparable and link.source.id in self.wanted.source.unrecorded:
            # Its table has left the capture, perhaps to be dropped, and then the counterpart must go too.
            self.links[link.source.id] = replace(link, is_owed=False)
        elif subject is None or not (subject.id in self.wanted.watched or _is_renamed_routine(link, subject)):
            return
        elif found and self._is_outdated(link, subject, found):
            self._retire(link, found)
            self._owe(subject)
        elif is_comparable:
            self._bind(subject, found, link)
        else:
            self._bind(subject, found, replace(link, source=with_former_members(subject, link.source)))

    def _is_dropped(self, link: Link) -> bool:
        source = self.wanted.source
        if link.generation == source.generation:
            is_ours = link.source.id.startswith("schema:")  # a MAP has asked for it
            return not (is_ours or link.source.id in source.objects or link.source.id in source.unrecorded)
        return link.key[:4] in self.wanted.structure.by_key or not source.has_left_out

    def lost_needs(self, link: Link) -> list[str]:
        """Return the ids of what the link's object needed, and the source has dropped since."""
        source = self.wanted.source
        needs = link.source.needs if link.generation == source.generation else ()
        others = (id for id in needs if not id.startswith(("pg_namespace:", "schema:")))
        return [id for id in others if id not in source.objects and id not in source.unrecorded]

    def _is_outdated(self, link: Link, subject: SchemaObject, found: SchemaObject) -> bool:
        """Tell whether the counterpart must go, although the source still has an object of that id."""
        if subject.kind is Kind.SCHEMA:  # its objects move one by one, since the DBA's must stay
            return subject.name != found.name
        return subject.kind not in HOLDS_DATA and bool(self.lost_needs(link))

    def _retire(self, link: Link, found: SchemaObject | None) -> None:
        old = link.source
        is_followed = is_row_rule(old) or old.kind in self.followed or old.kind in HOLDS_DATA
        if not (link.is_retired or is_followed or link.is_made or self.lost_needs(link)):
            return
        if found:
            key = f"retired {found.id}"
            self._retired[key] = self._seen(replace(link, is_retired=True), found)
            self.found[key], self.owners[found.id] = found, key
        elif link.target or link.is_owed:
            self.vanished.append(link)
        if not link.is_retired and (found or link.is_owed):
            self._retired[f"replaced {old.id}"] = replace(link, target=None)

    def _pass_on(self, link: Link) -> None:
        """Owe the target whatever takes the place of an object that the source has just dropped."""
        structure, old = self.wanted.structure, link.source
        if link.target or old.kind in HOLDS_DATA:
            return
        heirs = [same] if (same := structure.by_key.get(link.key)) else []
        family = next((kinds for kinds in _FAMILIES if old.kind in kinds), ())
        if family and is_row_rule(old) and (parent := structure.objects.get(old.parent)):
            heirs += [
                part
                for part in structure.parts(parent, *family)
                if is_row_rule(part) and (not old.columns or set(old.columns) & set(part.columns))
                if parent.kind is Kind.COLUMN or _oid(part) > _oid(old)
            ]
        for heir in heirs:
            if heir.id in self.wanted.watched and heir.id not in self.links:
                self._owe(heir)

    def _owe(self, subject: SchemaObject) -> None:
        self.links[subject.id] = replace(self.new_link(subject), is_owed=True)

    def new_link(self, subject: SchemaObject) -> Link:
        structure = self.wanted.structure
        return Link(subject, structure.key(subject), structure.generation)

    def _seen(self, link: Link, found: SchemaObject) -> Link:
        names = sorted({*link.names, link.source.qualified_name, found.qualified_name})
        target = SchemaObject(
            found.id,
            found.kind,
            found.schema,
            found.name,
            relation_id=found.relation_id,
            table=found.table,
            column_names=found.column_names,
        )
        link = replace(link, target=target, target_key=self.actual.key(found), is_owed=False)
        return replace(link, names=tuple(names)) if found.kind in TYPES else link

    def _bind(self, subject: SchemaObject, found: SchemaObject | None, link: Link) -> None:
        """Link an object. `Link.source` moves on only once the counterpart has followed."""
        link = replace(link, key=self.wanted.structure.key(subject))
        link = replace(link, generation=self.wanted.structure.generation)
        if found is None:  # the link stays, as an index may only be set aside for a load
            self.links[subject.id] = replace(link, source=subject)
            return
        has_followed = not differs(subject, found) or not differs(subject, link.source)
        is_named = subject.qualified_name in (found.qualified_name, link.source.qualified_name)
        if has_followed and (is_named or subject.parent):
            name = subject.name if subject.name == found.name else link.source.name
            link = replace(link, source=replace(subject, name=name))
        self.links[subject.id] = self._seen(link, found)
        self.found[subject.id], self.owners[found.id] = found, subject.id

    def _find_by_key(self, subject: SchemaObject) -> None:
        structure, link = self.wanted.structure, self.links.get(subject.id)
        key = structure.key(subject)
        if subject.parent:
            if not (parent := self.found.get(subject.parent)):
                return
            key = (*self.actual.key(parent), *key[len(structure.key(structure.objects[subject.parent])) :])
        there, found = self.actual.by_key.get(key), self.found.get(subject.id)
        if found and link:
            if found.table and found.relation_id in self._renaming:
                return
            # A table's rows go by its name, so its parts follow the name to another table.
            is_displaced = subject.kind in (Kind.TABLE, Kind.COLUMN) and there and there.id != found.id
            if not (is_displaced or (subject.parent and found.parent != self.found[subject.parent].id)):
                return
            del self.found[subject.id], self.owners[found.id], self.links[subject.id]
            if (
                found.kind in self.followed
                and found.kind not in HOLDS_DATA
                and found.table in structure.tables
            ):
                self._retire(link, found)
        if there is None:
            return
        if subject.id not in self.wanted.watched:
            self.found[subject.id] = there
        elif not self._adopt(subject, there) and there.id not in self.owners and not subject.parent:
            self.found[subject.id] = there  # the DBA's, which serves whatever needs one of this name

    def _find_by_definition(self, subject: SchemaObject) -> None:
        parent = self.found.get(subject.parent)
        if parent and subject.kind in _FOUND_BY_DEFINITION and subject.id in self.wanted.watched:
            for there in self.actual.parts(parent, subject.kind):
                # A table's own check never becomes its parent's: that has the parent's name from the start.
                is_in_place = subject.kind is not Kind.CHECK or subject.is_inherited == there.is_inherited
                if is_in_place and is_same_rule(subject, there) and self._adopt(subject, there):
                    break
        elif parent and subject.kind is Kind.COMMENT:
            self._find_by_key(subject)

    def _adopt(self, subject: SchemaObject, there: SchemaObject) -> bool:
        """Link an object to one of the target that is free, or whose link is retired. Tell whether it did."""
        link, owner = self.links.get(subject.id), self.owners.get(there.id)
        is_just_made = link is not None and link.is_made and link.is_owed
        goes_by_name = subject.id in self.wanted.created or subject.kind in TYPES or is_just_made
        if owner in self._retired and self._may_revive(old := self._retired[owner], subject, there):
            del self._retired[owner], self.found[owner]
            link = replace(old, source=_as_successor(old.source, subject), is_retired=False)
        elif owner:
            is_table = subject.kind in (Kind.TABLE, Kind.COLUMN)
            if not is_table or owner in self._retired:
                return False
            del self.found[owner], self.links[owner]
        elif not (goes_by_name or is_same_rule(subject, there)):
            return False
        elif subject.kind is Kind.ENUM and self._has_begun and not link:
            # No table has used it, so the target may have missed any change of its labels.
            link = self.new_link(_as_successor(there, subject))
        self._bind(subject, there, link or self.new_link(subject))
        return True

    def _may_revive(self, old: Link, subject: SchemaObject, there: SchemaObject) -> bool:
        """Tell whether a counterpart can stay for the object that has replaced its own at the source."""
        if lost := self.lost_needs(old):
            is_key = is_unique(there) and not any(id.startswith("pg_type:") for id in lost)
            stays = Kind.TABLE, Kind.COLUMN, Kind.NOT_NULL, Kind.GENERATED, Kind.SEQUENCE
            is_in_place = there.kind is Kind.ATTACHMENT and is_same_rule(subject, there)
            if not (is_key or is_in_place or there.kind in stays):
                return False
        if subject.kind is Kind.ENUM:
            labels = [member.name for member in old.source.members]
            return [member.name for member in subject.members if member.name in labels] == labels
        return subject.kind in _REPLACED_IN_PLACE or any(
            is_same_rule(subject, o) for o in (there, old.source)
        )

    def retire_former_rules(self, rules: Iterable[tuple[Name, SchemaObject]]) -> None:
        """Retire the NOT NULLs and defaults that layouts have shown, and that the source no longer has."""
        for table, rule in rules:
            key = (Kind.TABLE, *table, "", Kind.COLUMN, rule.column_names[0], rule.kind, "")
            there, keys = self.actual.by_key.get(key), self.wanted.structure.by_key
            is_dropped = key[:-2] in keys and key not in keys and not self.wanted.source.has_left_out
            if there and is_dropped and there.id not in self.owners and is_same_rule(rule, there):
                self._condemn(there)

    def retire_implied_grants(self, made: SchemaObject) -> None:
        """Retire the grants that default privileges have put on a new object, and that the source's lacks."""
        for grant in self.actual.parts(made, Kind.GRANT) if Kind.GRANT in self.followed else ():
            if grant.id not in self.owners:
                self._condemn(grant)

    def _condemn(self, found: SchemaObject) -> None:
        self._retire(Link(replace(found, needs=()), self.actual.key(found), 0, is_retired=True), found)
        self.links[self.owners[found.id]] = self._retired[self.owners[found.id]]


def _as_successor(old: SchemaObject, new: SchemaObject) -> SchemaObject:
    """Return an object's old definition under its successor's ids, so that the rest is an alteration."""
    if new.kind is not Kind.ENUM:
        return replace(old, id=new.id, parent=new.parent, needs=new.needs, members=new.members)
    labels = {member.name for member in old.members}
    return replace(new, members=tuple(member for member in new.members if member.name in labels))


def _oid(subject: SchemaObject) -> int:
    return int(subject.id.partition(":")[2])
