"""The DDL that brings a target table in line with a layout. No I/O.

It is worked out from what the table is now, so it is right also where an earlier try took effect and its
position did not: YugabyteDB's DDL is not part of a transaction.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from yb_extract.replicat.database.catalog import TargetColumn, TargetTable
from yb_extract.replicat.database.copies import Copy, Link
from yb_extract.source import sql
from yb_extract.trail import Column, Layout
from yb_extract.trail.state import Name

_LONGEST_NAME_BYTES = 63


def type_of(column: Column) -> str:
    """A type has no name where its column was gone again before the Extract could ask."""
    return column.type_name or "text"


def create_table(target: Name, layout: Layout, key: tuple[str, ...]) -> str:
    """Only the key is NOT NULL, because the stream does not say when a source drops that rule."""
    parts = [f"{sql.name(column.name)} {type_of(column)}" for column in layout.columns]
    creation = f"CREATE TABLE {sql.name(*target)} ({', '.join(parts + _primary_key(key))})"
    # A publication of all tables on the target would otherwise make it refuse deletes.
    return creation if key else f"{creation}; ALTER TABLE {sql.name(*target)} REPLICA IDENTITY FULL"


def _primary_key(key: tuple[str, ...]) -> list[str]:
    return [f"PRIMARY KEY ({sql.names(key)})"] if key else []


def linked_columns(copy: Copy, table: TargetTable) -> dict[str, TargetColumn]:
    """The target column of each of the layout's columns that has one."""
    by_attnum = {column.attnum: column for column in table.columns}
    links = [link for link in copy.links if link.attnum in by_attnum]
    found = {link.name: by_attnum[link.attnum] for link in links}
    taken = {link.attnum for link in links} | set(copy.kept)
    free = {column.name: column for column in table.columns if column.attnum not in taken}
    return {
        name: column for name in copy.layout.column_names if (column := found.get(name) or free.get(name))
    }


def renumber(copy: Copy, table: TargetTable) -> None:
    """The table was made anew, by a restore for one, so its columns have other numbers."""
    attnums = {column.name: column.attnum for column in table.columns}
    renumbered = {link.attnum: attnums.get(link.applied_name, -1) for link in copy.links if link.attnum}
    copy.links = [replace(link, attnum=renumbered.get(link.attnum, 0)) for link in copy.links]
    copy.applied_key = tuple(renumbered.get(attnum, -1) for attnum in copy.applied_key)
    copy.kept = {attnums[name]: name for name in copy.kept.values() if name in attnums}
    copy.table_oid = table.oid


@dataclass
class Alteration:
    columns: list[str] = field(default_factory=list)
    retypes: list[str] = field(default_factory=list)
    """These can fail on the rows that a load is about to replace."""
    old_rows: list[str] = field(default_factory=list)
    key: list[str] = field(default_factory=list)
    new_types: list[str] = field(default_factory=list)

    @property
    def statements(self) -> list[str]:
        return [*self.columns, *self.retypes, *self.old_rows, *self.key]


def plan(copy: Copy, table: TargetTable) -> Alteration:
    alter, layout = f"ALTER TABLE {table.sql_name}", copy.layout
    linked, links = linked_columns(copy, table), {link.name: link for link in copy.links}
    in_use = {column.attnum for column in linked.values()}
    was_linked = {link.attnum for link in copy.links}
    dropped = [column for column in table.columns if column.attnum in was_linked - in_use]
    result = Alteration()
    _plan_key(result, copy, table, linked, {column.attnum for column in dropped})
    result.columns += [f"{alter} ALTER {sql.name(c.name)} DROP NOT NULL" for c in dropped if c.not_null]
    result.columns += _renames(copy, table, linked, in_use | was_linked | set(copy.kept))
    for column in layout.columns:
        link, there = links.get(column.name, Link(column.name)), linked.get(column.name)
        name = sql.name(there.name if there and not _is_renamed(link) else column.name)
        value = "NULL" if link.old_rows is None else sql.literal(link.old_rows)
        if there is None:
            result.new_types.append(type_of(column))
            result.columns.append(f"{alter} ADD {name} {type_of(column)}")
            if link.old_rows is not None:  # as a default, it costs no rewrite
                result.columns[-1] += f" DEFAULT {value}"
                result.columns.append(f"{alter} ALTER {name} DROP DEFAULT")
        elif link.is_added and not there.is_generated:  # a DBA was quicker than we were
            differs = f"{name}::text IS DISTINCT FROM {value}::{there.base_type}::text"
            result.old_rows.append(f"UPDATE {table.own_rows} SET {name} = {value} WHERE {differs}")
        elif column.type_name and there.type_name == link.applied_type != column.type_name:
            result.new_types.append(column.type_name)
            result.retypes.append(_retype(alter, name, there, column.type_name))
    return result


def _retype(alter: str, name: str, there: TargetColumn, type_name: str) -> str:
    """Without USING, a wider length or precision costs no rewrite."""
    is_same_kind = there.type_name.partition("(")[0] == type_name.partition("(")[0]
    is_to_text = type_name.startswith(("text", "character varying")) and not type_name.endswith("[]")
    using = "" if is_same_kind or is_to_text else f" USING {name}::text::{type_name}"
    return f"{alter} ALTER {name} TYPE {type_name}{using}"


def _is_renamed(link: Link) -> bool:
    return bool(link.attnum) and link.name != link.applied_name


def _renames(copy: Copy, table: TargetTable, linked: dict[str, TargetColumn], ours: set[int]) -> list[str]:
    """First whatever holds a wanted name steps aside, so that two columns can swap theirs."""
    moving = {
        linked[link.name].attnum: link.name
        for link in copy.links
        if link.name in linked and _is_renamed(link) and linked[link.name].name != link.name
    }
    wanted = {*moving.values(), *(name for name in copy.layout.column_names if name not in linked)}
    staying = {column.attnum for column in linked.values()} - set(moving)
    names = {column.attnum: column.name for column in table.columns}
    steps = [
        (attnum, _aside(name, attnum))
        for attnum, name in names.items()
        if name in wanted and attnum in ours - staying
    ]
    statements = []
    for attnum, name in [*steps, *moving.items()]:
        statements.append(
            f"ALTER TABLE {table.sql_name} RENAME {sql.name(names[attnum])} TO {sql.name(name)}"
        )
        names[attnum] = name
    return statements


def _aside(name: str, attnum: int) -> str:
    suffix = f"_old_{attnum}"
    return name.encode()[: _LONGEST_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _plan_key(
    result: Alteration, copy: Copy, table: TargetTable, linked: dict[str, TargetColumn], dropped: set[int]
) -> None:
    """A primary key is replaced only if it is the one that followed the source's."""
    key = copy.layout.key
    attnums = {linked[name].attnum if name in linked else -1 for name in key}
    if attnums == set(copy.applied_key) or not copy.links:
        return
    is_backed = any(index.attnums == attnums for index in table.unique_indexes)
    primary = next((index for index in table.unique_indexes if index.is_primary), None)
    is_obsolete = primary and primary.attnums == set(copy.applied_key)
    if primary and is_obsolete and (primary.attnums & dropped or not is_backed):
        result.columns.append(
            f"ALTER TABLE {table.sql_name} DROP CONSTRAINT {sql.name(primary.constraint or '')}"
        )
        result.columns += [
            f"ALTER TABLE {table.sql_name} ALTER {sql.name(column.name)} DROP NOT NULL"
            for column in linked.values()
            if column.attnum in primary.attnums - attnums and not column.is_always_identity
        ]
        primary = None
    if key and not is_backed and primary is None:
        links = {link.name: link for link in copy.links}
        names = tuple(
            linked[n].name if n in linked and n in links and not _is_renamed(links[n]) else n for n in key
        )
        result.key.append(f"ALTER TABLE {table.sql_name} ADD {_primary_key(names)[0]}")


def settle(copy: Copy, table: TargetTable) -> None:
    """Note that the table, as it is after the alteration, has followed the layout."""
    linked = linked_columns(copy, table)
    in_use = {column.attnum for column in linked.values()}
    retired = ({link.attnum for link in copy.links} | set(copy.kept)) - in_use
    copy.kept = {column.attnum: column.name for column in table.columns if column.attnum in retired}
    copy.links = [
        Link(column.name, linked[column.name].attnum, column.name, type_of(column))
        for column in copy.layout.columns
    ]
    copy.applied_key = tuple(linked[name].attnum for name in copy.layout.key)
    copy.is_behind = False


def lost_columns(copy: Copy, table: TargetTable) -> list[Column]:
    """Those that the table should have had already. Adding them unasked would hide their missing values."""
    linked = linked_columns(copy, table)
    known = {link.name for link in copy.links if link.attnum}
    return [c for c in copy.layout.columns if c.name not in linked and (c.name in known or not copy.links)]
