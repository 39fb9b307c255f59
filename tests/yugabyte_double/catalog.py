"""Tables and publications as they stood at one commit."""

from dataclasses import dataclass, field, replace

from .wire import ServerError


@dataclass(frozen=True)
class Table:
    oid: int
    schema_oid: int
    relfilenode: int
    partitioned: bool
    children: list
    key: list
    identity: str
    first_identity: str


@dataclass(frozen=True)
class Catalog:
    """Never changed once built, so a lagging stream can hold on to an old one."""

    tables: dict = field(default_factory=dict)
    publications: dict = field(default_factory=dict)
    members: dict = field(default_factory=dict)

    def after(self, event):
        """The catalog once a report from the event triggers is applied."""
        changed = {
            "tables": {row["oid"]: Table(**row) for row in event.get("tables") or ()},
            "publications": {row["oid"]: row for row in event.get("publications") or ()},
            "members": {row["oid"]: row for row in event.get("members") or ()},
        }
        dropped = set(event.get("dropped") or ())
        updates = {}
        for name, rows in changed.items():
            before = getattr(self, name)
            if rows or not dropped.isdisjoint(before):
                updates[name] = {oid: row for oid, row in (before | rows).items() if oid not in dropped}
        return replace(self, **updates)

    def publishes_all_tables(self, names):
        return any(row["all_tables"] and row["name"] in names for row in self.publications.values())

    def published_tables(self, names):
        """The leaves that the named publications stream. Keyless tables are left out in silence."""
        by_name = {row["name"]: oid for oid, row in self.publications.items()}
        for name in names:
            if name not in by_name:
                raise ServerError("42704", f'publication "{name}" does not exist')
        if self.publishes_all_tables(names):
            pending = list(self.tables)
        else:
            wanted = {by_name[name] for name in names}
            # A member is a table or a schema.
            targets = {row["target"] for row in self.members.values() if row["publication"] in wanted}
            pending = [oid for oid, table in self.tables.items() if {oid, table.schema_oid} & targets]
        leaves = {}
        while pending:
            table = self.tables.get(pending.pop())
            if table and table.partitioned:
                pending += table.children
            elif table and table.key:
                leaves[table.oid] = table
        return leaves
