"""The facts that a plan is made from, and the steps that it consists of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.postgres.dialects import Dialect


@dataclass(frozen=True)
class TargetFacts:
    """What a plan must know of the server and of the Replicat. Tables have the target's names."""

    dialect: Dialect
    reached: Structure
    is_tightening: bool
    """Whether objects that can refuse a row, or that no row needs, may be built now."""
    allowed: Collection[str] = ()
    streamed: Collection[Name] = ()
    """The tables whose rows come from the trail, and the tables above them."""
    unready: Collection[Name] = ()
    """Those of them that wait for a load or for their own DDL."""
    keys: Mapping[Name, frozenset[str]] = field(default_factory=dict)
    """The columns by which each table's rows are found."""
    needed: Collection[str] = ()
    """The ids of objects that a table is about to need."""
    blamed: Collection[str] = ()
    """The keys of the links whose counterparts have refused a row."""
    grant_to_silence_triggers: str = ""
    """Empty if the session's rows fire no triggers."""
    bypasses_policies: bool = False
    role: str = ""
    """The role that we run as, which owns what we create."""
    departed: Collection[Name] = ()
    """The tables that we have kept although their sources have left the trail."""
    unwritten: Collection[Name] = ()
    """The tables that we have made from a structure, and that no copy has yet."""

    def with_unwritten(self, names: set[Name]) -> "TargetFacts":
        """Return the facts with these tables as unwritten, even if a load is on its way to them."""
        streamed, unready = set(self.streamed) - names, set(self.unready) - names
        return replace(self, unwritten=names, streamed=streamed, unready=unready)

    def may_change(self, subject: SchemaObject) -> bool:
        """Tell whether it is time for a change that otherwise waits for tightening.

        A copy takes its table's columns as it finds them, so those of an unwritten table cannot wait.
        """
        is_column = subject.kind in (Kind.COLUMN, Kind.GENERATED)
        return self.is_tightening or (is_column and subject.table in self.unwritten)


@dataclass(frozen=True)
class Step:
    """The statements that do one thing to one object."""

    action: Literal["drop", "rename", "alter", "create", "restore", "close", "open"]
    key: str
    """The key of the object's link."""
    subject: SchemaObject
    shown: str
    statements: tuple[str, ...]
    owes: tuple[str, ...] = ()
    """The links whose counterparts it drops, and which must be created again."""
    label: tuple[str, str] | None = None
    """The old and the new name, if it renames an enum's label."""
    replaces: SchemaObject | None = None
    """The target's object that it drops or alters."""
    rewinds_to: SchemaObject | None = None
    """What the link's source goes back to, if it undoes a type's change that the trail has yet to reach."""
    access: Mapping[str, list[str]] = field(default_factory=dict)
    """For each object that will replace one which it drops, the statements for the DBA's owner and grants."""


@dataclass(frozen=True)
class Hindrance:
    """Why an object is not yet as the source has it."""

    shown: str
    reason: str
    fix: str = ""
    is_caveat: bool = False
    """Whether the target counts as right all the same."""
    is_refusal: bool = False
    """Whether the target stands in the way, so that waiting will not help."""
