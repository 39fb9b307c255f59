"""What a copy stores about the DDL for its columns, beyond their bindings."""

from msgspec import Struct, field

from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, ObjectKey, SchemaObject, Structure


class SetAside(Struct, omit_defaults=True):
    """An object that was dropped from the target because it was in the way of DDL, and is to be put back."""

    id: str = field(name="id")
    objects: dict[str, SchemaObject] = field(name="objects")
    """The object and its parts, such as a view's grants and triggers, with their parents and tables."""
    after: list[str] = field(name="after", default_factory=list)
    """The statements that restore what a structure does not record, such as a tablespace."""
    was_populated: bool = field(name="was_populated", default=False)
    """Whether it is a materialized view that must be refreshed."""
    source: SchemaObject | None = field(name="source", default=None)
    """The source's object of the same name, as it was at that time."""
    is_begun: bool = field(name="is_begun", default=False)
    """Whether we have begun to create it, so that an object of its name may be ours and incomplete."""
    is_made: bool = field(name="is_made", default=False)
    """Whether only the refresh is left."""
    problem: str = field(name="problem", default="")
    """Why it could not be created, and what the DBA can do."""

    @property
    def subject(self) -> SchemaObject:
        return self.objects[self.id]

    @property
    def structure(self) -> Structure:
        return Structure(self.objects)

    @property
    def key(self) -> ObjectKey:
        return self.structure.key(self.subject)

    @property
    def description(self) -> str:
        return self.structure.describe(self.subject)

    @property
    def tables(self) -> dict[int, Name]:
        """The tables that it belongs to or uses, by OID."""
        return {o.relation_id: o.qualified_name for o in self.objects.values() if o.kind is Kind.TABLE}


class FormerObject(Struct, frozen=True):
    """An object that the source has dropped or redefined. A target made by `pg_dump` may still have it."""

    key: ObjectKey = field(name="key")
    definition: str = field(name="definition")


class GeneratedBinding(Struct):
    """Ties a generated column of the source to the target's column of the name `name`."""

    name: str = field(name="name")
    source_id: str = field(name="source_id")
    source_attnum: int = field(name="source_attnum")
    generation: int = field(name="generation")
    definition: str = field(name="definition")
    """The source's type and expression when the target last followed them."""


class ColumnState(Struct, omit_defaults=True):
    """The part of a `TableCopy` that this package keeps."""

    set_aside: list[SetAside] = field(name="set_aside", default_factory=list)
    """The objects to put back, in the order in which they can be created."""
    former_objects: list[FormerObject] = field(name="former_objects", default_factory=list)
    generated: list[GeneratedBinding] = field(name="generated", default_factory=list)
    spare_keys: list[tuple[int, ...]] = field(name="spare_keys", default_factory=list)
    """The table's earlier keys that a constraint still enforces, because the source may still have one."""
    problems: dict[str, str] = field(name="problems", default_factory=dict)
    """Why a generated column, by its name, could not be given its new expression."""
    kept_because: str = field(name="kept_because", default="")
    """Why a column is kept in spite of ALLOW DROPCOLUMN."""
    routines: dict[str, tuple[str, str]] = field(name="routines", default_factory=dict)
    """What `generating_routines` last gave for the source table."""

    @property
    def problem(self) -> str:
        """The first problem to show in `info`, or an empty text."""
        problems = [*(item.problem for item in self.set_aside), *self.problems.values(), self.kept_because]
        return next(filter(None, problems), "")

    def forget_table(self) -> None:
        """Forget what was known of the target table. What is set aside must still be put back."""
        self.generated, self.spare_keys, self.problems, self.kept_because = [], [], {}, ""
