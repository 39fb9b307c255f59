"""Gives the columns of a layout the names that their types have on the target now.

A layout names each type as it was called when the Extract looked it up. A type that was renamed since must
not look like another type, and one that has taken over a name must not look like the same.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from yb_extract.model.layout import Column, Layout
from yb_extract.model.names import TABLE_NAME, Name, identifier
from yb_extract.model.structure import TYPES, Kind, SchemaObject, Structure
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.structure.links import Links
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable

_MODIFIERS = re.compile(r"(\([\w, ]*\))?(\[\])?\Z")


def _parsed(type_name: str) -> Name | None:
    """Return the schema and the name of a user's type, or of an array's element type."""
    match = TABLE_NAME.fullmatch(_MODIFIERS.sub("", type_name, count=1))
    return (identifier(match[1]), identifier(match[2])) if match else None


def suppliers(structure: Structure, type_name: str) -> list[SchemaObject]:
    """Return the objects that bring a type: itself, or else what its columns need, such as an extension."""
    if not (name := _parsed(type_name)):
        return []
    if named := [o for o in structure if o.kind in TYPES and o.qualified_name == name]:
        return named
    columns = (o for o in structure if o.kind is Kind.COLUMN and _parsed(o.definition) == name)
    needs = (structure.objects[id] for column in columns for id in column.needs)
    return [needed for needed in needs if needed.kind in (Kind.EXTENSION, Kind.RANGE)]


class TypeNames:
    """The target's present name of each linked type."""

    def __init__(self, types: Iterable[tuple[int, str, tuple[Name, ...]]] = ()) -> None:
        """Take each type's OID at the source, its name as the target prints it, and all its past names.

        A type that the target has yet to get has "" for that name.
        """
        self._by_oid: dict[int, str] = {}
        self._by_name: defaultdict[Name | None, list[int]] = defaultdict(list)
        for oid, printed, names in types:
            self._by_oid[oid] = printed
            for name in names:
                self._by_name[name].append(oid)

    @classmethod
    async def read(cls, connection: Connection, links: Links, source: Structure) -> "TypeNames":
        types = [(link, link.target) for link in links.values() if link.target and link.target.kind in TYPES]
        if not types:
            return cls()
        names = sql.literals(sql.name(*target.qualified_name) for _, target in types)
        rows = await connection.query(
            f"""SELECT format_type(to_regtype(name), NULL) FROM unnest({names}) WITH ORDINALITY AS t(name, n)
                ORDER BY n"""
        )
        known = {o.id: ("", (o.qualified_name,)) for o in source if o.kind in TYPES}
        linked = zip(types, rows, strict=True)
        every = known | {link.source.id: (printed, link.names) for (link, _), [printed] in linked if printed}
        return cls((int(id.partition(":")[2]), name, past) for id, (name, past) in every.items())

    def translated(self, layout: Layout) -> Layout:
        if not self._by_oid:
            return layout
        # A history has a domain's base type in its place, and then no `plain_type`.
        is_history = layout.derivation and layout.derivation.is_history
        columns = tuple(c if is_history and not c.plain_type else self._column(c) for c in layout.columns)
        return layout if columns == layout.columns else replace(layout, columns=columns)

    def _column(self, column: Column) -> Column:
        name = self._by_oid.get(column.type_oid)
        if column.type_name.endswith("[]") and (oids := self._by_name.get(_parsed(column.type_name))):
            # The structure has no array types, but each is made together with its element type.
            element = self._by_oid[min(oids, key=lambda oid: abs(oid - column.type_oid))]
            name = name or (element and f"{element}[]")
        if not name or name == column.type_name:
            return column
        plain = name if column.plain_type == column.type_name else column.plain_type
        return replace(column, type_name=name, plain_type=plain)

    def update(self, copy: TableCopy, table: TargetTable | None) -> bool:
        """Put the present names into a copy's layout and bindings. Return whether that has changed it."""
        layout = self.translated(copy.layout)
        has_changed, copy.layout = layout != copy.layout, layout
        there = {column.attnum: column.type_name for column in table.columns} if table else {}
        types = {column.name: column.type_name for column in layout.columns}
        for binding in copy.bindings:
            now = there.get(binding.attnum, binding.applied_type)
            oids = self._by_name.get(_parsed(binding.applied_type), ()) if now != binding.applied_type else ()
            is_alike = now.endswith("[]") == binding.applied_type.endswith("[]")
            if is_alike and any(self._by_oid[oid] == now.removesuffix("[]") for oid in oids):
                binding.applied_type, has_changed = now, True
                copy.owes_ddl |= types.get(binding.name, now) != now
        return has_changed
