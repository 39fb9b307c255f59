"""Plans the next steps towards the wanted structure, from a reading of the target and nothing else.

Loosening drops what could refuse a row, and supplies what rows need. Tightening also builds the rest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from yb_extract.model.structure import CONSTRAINTS, INDEXED, ROUTINES, TYPES, Kind, SchemaObject
from yb_extract.model.structure_text import differs
from yb_extract.postgres import sql
from yb_extract.postgres.structure.alterations import alter
from yb_extract.postgres.structure.clauses import alter_table
from yb_extract.postgres.structure.portability import adapted, unsupported
from yb_extract.postgres.structure.statements import create_all
from yb_extract.targets.postgres.structure import members
from yb_extract.targets.postgres.structure.access import Access
from yb_extract.targets.postgres.structure.links import Link
from yb_extract.targets.postgres.structure.matching import HOLDS_DATA, Matching, digest
from yb_extract.targets.postgres.structure.removals import Removals
from yb_extract.targets.postgres.structure.steps import Hindrance, Step, TargetFacts
from yb_extract.targets.postgres.structure.wanted import TABLE_FRAME, is_row_rule

_READS_ROWS = CONSTRAINTS | INDEXED | {Kind.NOT_NULL, Kind.IDENTITY, Kind.DOMAIN_CHECK}
QUIET_FIRING = {"ENABLE ALWAYS": None, "ENABLE REPLICA": "DISABLE"}


class Plan:
    """The steps for one reading of the target, in phases. Once one has run, the reading is out of date."""

    def __init__(self, matching: Matching, facts: TargetFacts) -> None:
        self._matching, self._facts = matching, facts
        self._structure, self._created = matching.wanted.structure, matching.wanted.created
        self._removals, self._access = Removals(matching, facts), Access(matching, facts)
        self.hindrances = self._removals.hindrances
        """Why objects have no step although they need one. It is complete after the last phase."""

    def phases(self) -> Iterator[list[Step]]:
        yield list(self._removals.drops())
        yield list(self._removals.renames())
        yield list(self._member_renames())
        yield list(self._reattachments())
        yield list(self._access.steps())
        yield list(self._builds())

    def held(self, subject: SchemaObject) -> SchemaObject:
        """Return an object as the target should have it now, which is not always as the source has it."""
        facts, found, options = self._facts, self._matching.found.get(subject.id), dict(subject.options)
        theirs = found.options if found else {}
        if subject.kind in (Kind.ENUM, Kind.COMPOSITE):
            return members.as_due(subject, facts.reached, self._structure.generation)
        if subject.kind in ROUTINES:
            subject = self._access.held(subject)
        unchanged = []
        if subject.kind is Kind.DOMAIN and found and not facts.is_tightening and "not_null" in options:
            unchanged = ["not_null"]
        elif subject.kind is Kind.TABLE:
            unchanged = ["unlogged"] * (subject.table in facts.streamed)
            if "replica_identity" not in options and theirs.get("replica_identity") == "DEFAULT":
                unchanged.append("replica_identity")  # YugabyteDB's, which is what PostgreSQL's usual one is
            # The source's grants must not come without the row security that limits them.
            kinds = {Kind.POLICY, Kind.GRANT} if "row_security" in options else {Kind.POLICY}
            unchanged += ["row_security"] * kinds.isdisjoint(self._matching.followed)
            unchanged += ["forces_row_security"] * (
                "row_security" in unchanged or not facts.bypasses_policies
            )
        elif options.get("firing") in QUIET_FIRING and options["firing"] != theirs.get("firing"):
            if quiet := QUIET_FIRING[options.pop("firing")]:
                options["firing"] = quiet
        elif subject.kind is Kind.COLUMN and found and subject.table in facts.streamed:
            unchanged = ["collation"] * (subject.definition != found.definition)
        for option in unchanged:
            options.pop(option, None)
            options |= {option: theirs[option]} if option in theirs else {}
        if found and subject.kind in TABLE_FRAME and subject.table in facts.streamed:
            subject = replace(subject, definition=found.definition)
        return adapted(replace(subject, options=options), facts.dialect)

    def _linked(self) -> Iterator[tuple[Link, SchemaObject, SchemaObject]]:
        for key, link in self._matching.links.items():
            if not link.is_retired and key in self._matching.found:
                yield link, self._structure.objects[key], self._matching.found[key]

    def _member_renames(self) -> Iterator[Step]:
        for link, subject, found in self._linked():
            if subject.kind in (Kind.ENUM, Kind.COMPOSITE):
                held = self.held(subject)
                earlier = members.with_names_of(link.source, held) if self._is_ahead(subject.id) else None
                for names in members.member_renames(link.source, held, found):
                    statements = (members.rename_member(found, *names),)
                    label = names if subject.kind is Kind.ENUM else None
                    shown, old = self._shown(subject), found if label else None
                    yield Step(
                        "rename",
                        subject.id,
                        found,
                        shown,
                        statements,
                        label=label,
                        replaces=old,
                        rewinds_to=earlier,
                    )

    def _is_ahead(self, id: str) -> bool:
        """Tell whether a type has followed members that the trail has yet to reach, as before a crash."""
        newest, link = self._structure.objects[id], self._matching.links.get(id)
        return link is not None and link.source.members == newest.members != self.held(newest).members

    def _reattachments(self) -> Iterator[Step]:
        """Yield the steps that make a twin's child leave its parent and come back, as the source's has.

        That makes all its columns and checks its own. No statement does so for only some, or undoes it.
        """
        structure, found = self._structure, self._matching.found
        for link in structure if Kind.TABLE in self._matching.followed else ():
            if (
                link.kind is not Kind.ATTACHMENT
                or link.definition
                or not found.keys() >= {link.id, link.parent}
            ):
                continue
            child, parent = found[link.parent], sql.name(*found[link.id].references or ())
            parts = structure.parts(structure.objects[link.parent], Kind.COLUMN, Kind.CHECK)
            shared = [part for part in parts if part.id in found and found[part.id].is_inherited]
            has_one_parent = len(self._matching.actual.parts(child, Kind.ATTACHMENT)) == 1
            if shared and has_one_parent and not any(part.is_inherited for part in shared):
                statements = (
                    f"ALTER TABLE {sql.name(*child.qualified_name)} NO INHERIT {parent}, INHERIT {parent}",
                )
                yield Step("alter", link.id, found[link.id], self._shown(link), statements)

    def _shown(self, subject: SchemaObject) -> str:
        return self._structure.describe(subject)

    def _builds(self) -> Iterator[Step]:
        """Yield the alterations and creations, in the order in which the objects need each other."""
        found, structure = self._matching.found, self._structure
        changed = {s.id: link for link, s, there in self._linked() if self._is_changed(link, s, there)}
        for_rows = {subject.id for subject in structure.with_needs(self._needed_by_rows())}
        seeds = {*changed, *for_rows, *(self._maintained() - found.keys())}
        cannot = unsupported(structure, self._facts.dialect) if seeds - found.keys() else {}
        due: dict[str, SchemaObject] = {}
        for subject in structure.with_needs(structure.objects[id] for id in seeds):
            if subject.id in found and subject.id not in changed:
                continue
            if subject.id in cannot:
                hindrance: Hindrance | None = Hindrance("", cannot[subject.id], is_caveat=True)
            else:
                hindrance = self._hindrance(subject, due, is_for_rows=subject.id in for_rows)
            if hindrance is None:
                due[subject.id] = self.held(subject)
            elif self._facts.is_tightening and (
                subject.id in self._created or subject.id in seeds - for_rows
            ):
                self.hindrances[subject.id] = Hindrance(
                    self._shown(subject), hindrance.reason, hindrance.fix, hindrance.is_caveat
                )
        creations = defaultdict(list)
        missing = [subject for subject in due.values() if subject.id not in found]
        for subject, statement in create_all(structure, missing, self._facts.dialect):
            creations[subject.id].append(statement)
        for id, subject in due.items():
            if id not in found:
                yield Step("create", id, subject, self._shown(subject), tuple(creations[id]))
            elif step := self._alteration(subject, found[id]):
                yield step
        yield from self._loggings()

    def _maintained(self) -> set[str]:
        """Return the ids of the objects that are created by now, whether or not rows need them."""
        if not self._facts.is_tightening:
            return {id for id in self._created if self._facts.may_change(self._structure.objects[id])}
        links = self._matching.links
        ids = {key for key, link in links.items() if link.is_owed} | self._created
        for key, link in links.items():
            if link.is_made and link.source.kind is Kind.DOMAIN and key in self._matching.found:
                domain = self._structure.objects.get(key)
                ids |= (
                    {part.id for part in self._structure.parts(domain, Kind.DOMAIN_CHECK)}
                    if domain
                    else set()
                )
        for id in self._created:
            subject, there = self._structure.objects[id], self._matching.found.get(id)
            firing = subject.options.get("firing")
            if there and firing in QUIET_FIRING and there.options.get("firing") != firing:
                reason = f"it is not set to {firing}, since it would fire for replicated rows"
                self.hindrances[id] = Hindrance(self._shown(subject), reason, is_caveat=True)
        return ids

    def _needed_by_rows(self) -> list[SchemaObject]:
        """Return the missing types, functions and the like that tables and columns are about to need."""
        structure, found = self._structure, self._matching.found
        new = (o for o in structure if o.kind in TABLE_FRAME and o.id not in found)
        needs = {id for o in new for id in o.needs if structure.objects[id].kind is not Kind.SCHEMA}
        roots = (structure.objects[id] for id in {*needs, *self._facts.needed} & structure.objects.keys())
        missing = structure.with_needs([o for o in roots if o.kind not in TABLE_FRAME and o.id not in found])
        missing = [o for o in missing if o.id not in found and o.kind not in TABLE_FRAME]
        # A check cannot be added to a domain that an array or a composite type in a table already uses.
        checks = (c for o in missing for c in structure.parts(o, Kind.DOMAIN_CHECK) if c.is_valid)
        return [*missing, *checks]

    def _is_changed(self, link: Link, subject: SchemaObject, found: SchemaObject) -> bool:
        """Tell whether a counterpart is to be altered now."""
        kind, is_twin = subject.kind, subject.id in self._created
        if not (self._facts.may_change(subject) or kind in TYPES or kind in ROUTINES):
            return False
        held = self.held(subject)
        if kind is Kind.ENUM:
            return bool(members.add_labels(link.source, held, found))
        if not differs(held, adapted(found, self._facts.dialect)) or link.accepted == digest(held, found):
            return False
        if is_twin and self._facts.may_change(subject):
            return True
        is_followed = is_twin or is_row_rule(subject) or kind in TYPES or kind in ROUTINES
        return is_followed and differs(held, adapted(link.source, self._facts.dialect))

    def _hindrance(
        self, subject: SchemaObject, due: dict[str, SchemaObject], *, is_for_rows: bool
    ) -> Hindrance | None:
        """Return why an object cannot be created or altered now, if it cannot."""
        facts, kind, found = self._facts, subject.kind, self._matching.found
        if subject.id not in found:
            if kind in TABLE_FRAME and (subject.table in facts.streamed or subject.id not in self._created):
                return Hindrance(
                    "", "the target does not have it", "`yb-extract schema diff NAME` has the SQL"
                )
            if kind in self._matching.wanted.excluded_kinds and not is_for_rows:
                return Hindrance("", "the DDL statement excludes it")
        for needed in (self._structure.objects[id] for id in subject.needs if id not in due):
            there = found.get(needed.id)
            if there is None or (
                needed.kind in TABLE_FRAME and there.qualified_name != needed.qualified_name
            ):
                return Hindrance("", f"it needs {self._shown(needed)}")
        waits = (kind in _READS_ROWS or kind in TABLE_FRAME) and not (is_for_rows and subject.parent in due)
        if waits and any(table in facts.unready for table in self._tables_read_by(subject)):
            return Hindrance("", "it waits for a table's load")
        has_triggers = kind in (Kind.TRIGGER, Kind.RULE, Kind.FOREIGN_KEY) or (
            kind in CONSTRAINTS and " DEFERRABLE" in subject.definition
        )
        if has_triggers and facts.grant_to_silence_triggers and subject.table in self._structure.tables:
            reason = "it would fire for replicated rows, as the role may not set session_replication_role"
            return Hindrance("", reason, facts.grant_to_silence_triggers)
        return self._access.hindrance(subject)

    def _tables_read_by(self, subject: SchemaObject) -> Iterable[tuple[str, str] | None]:
        if subject.kind is Kind.DOMAIN_CHECK:
            return (user.table for user in self._structure.dependents([subject.parent]))
        return subject.table, subject.references

    def _alteration(self, subject: SchemaObject, found: SchemaObject) -> Step | None:
        """Plan to alter a counterpart, or else to drop it, so that the next plan creates it again."""
        shown = self._shown(subject)
        if subject.kind is Kind.ENUM:
            additions = members.add_labels(self._matching.links[subject.id].source, subject, found)
            return Step("alter", subject.id, subject, shown, tuple(additions))
        named = replace(subject, schema=found.schema, name=found.name)
        statements = alter(self._structure, found, named, self._facts.dialect)
        if statements is not None:
            earlier = subject if subject.kind is Kind.COMPOSITE and self._is_ahead(subject.id) else None
            return Step(
                "alter", subject.id, subject, shown, tuple(statements), replaces=found, rewinds_to=earlier
            )
        if subject.kind not in HOLDS_DATA and (step := self._removals.drop(found)):
            return step
        if subject.id not in self.hindrances and not found.is_inherited:
            fix = "`yb-extract schema diff NAME` shows the difference"
            self.hindrances[subject.id] = Hindrance(shown, "it cannot be changed as the source's was", fix)
        return None

    def _loggings(self) -> Iterator[Step]:
        """Yield the steps that make tables logged as the source's have become, since rows will follow."""
        for link, subject, found in self._linked():
            was_unlogged = "unlogged" in link.source.options and "unlogged" in found.options
            if subject.kind is Kind.TABLE and was_unlogged and "unlogged" not in subject.options:
                statements = (f"{alter_table(found)} SET LOGGED",)
                yield Step("alter", subject.id, found, self._shown(subject), statements)
