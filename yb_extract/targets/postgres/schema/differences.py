"""Says what about a target table weakens or stops the delivery of its rows, with the SQL that would fix it.

`check` and a running Replicat report these in the same words.
"""

from collections.abc import Iterator

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.keys import key_caveats
from yb_extract.mapping.map_rules import Route
from yb_extract.model.layout import TRAIL_MONEY_DECIMALS, display_name
from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.catalog import aside_name
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.schema.column_binding import bound_columns, lost_columns, type_of
from yb_extract.targets.postgres.schema.ddl_plan import Retype
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.targets.postgres.target_table import TargetTable, UniqueIndex

_ROUNDING = ", so a value that it would change is refused, or rounded under ALLOW ROUNDING"


def caveats(copy: TableCopy, table: TargetTable, route: Route) -> list[YbxError]:
    """List the differences that a running Replicat warns of."""
    found = table_caveats(copy, table, route, only_lossy=True)
    return found + key_caveats(copy.layout, route.key_columns)


def table_caveats(copy: TableCopy, table: TargetTable, route: Route, *, only_lossy: bool) -> list[YbxError]:
    """List the table's other types, and the differences in its unique indexes that affect collisions."""
    key = route.mapping(copy.layout).key
    found = [*_of_types(copy, table, only_lossy=only_lossy), *_of_indexes(copy, table, key)]
    return [YbxError(Code.TARGET_CAVEAT, f"{table.display_name}: {message}", fix) for message, fix in found]


def _of_types(copy: TableCopy, table: TargetTable, *, only_lossy: bool) -> Iterator[tuple[str, str]]:
    bound = bound_columns(copy, table)
    for column in copy.layout.columns:
        there = bound.get(column.name)
        if not there or not column.type_name:
            continue
        is_lossy = Conversion(column, there).may_change_values
        if is_lossy or not (only_lossy or column.type_name == there.type_name):
            name, ours, theirs = sql.name(there.name), column.type_name, there.type_name
            if ours == theirs:  # two domains of one name
                ours, theirs = column.plain_type, there.plain_type
            message = f"column {display_name(column.name)} is {theirs}, and {ours} at the source"
            retype = Retype(f"{table.alter(there)} ALTER {name}", name, there, ours)
            yield message + _ROUNDING * is_lossy, retype.by_cast


def _of_indexes(copy: TableCopy, table: TargetTable, key: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    bound = bound_columns(copy, table)
    if key and bound.keys() >= set(key) and not table.index_for(bound[name].attnum for name in key):
        yield (
            f"no unique index backs the key ({', '.join(map(display_name, key))}), which slows each change",
            f"CREATE UNIQUE INDEX ON {table.sql_name} ({sql.names(bound[name].name for name in key)})",
        )
    for index in own_unique_indexes(copy, table, key):
        drop = f"DROP INDEX {sql.name(table.name[0], index.name)}"
        if index.constraint:
            drop = f"ALTER TABLE {table.sql_name} DROP CONSTRAINT {sql.name(index.constraint)}"
        yield f"the source lacks the unique index {display_name(index.name)}, which may refuse its rows", drop


def own_unique_indexes(copy: TableCopy, table: TargetTable, key: tuple[str, ...]) -> Iterator[UniqueIndex]:
    """Yield the target's unique indexes that no key of the source implies."""
    bound = bound_columns(copy, table)
    if not bound.keys() >= {*key, *copy.layout.key}:
        return
    numbers = {c.attnum: bound[c.name].attnum for c in copy.layout.columns if c.name in bound} | {0: 0}
    keys = [frozenset(bound[name].attnum for name in names) for names in (key, copy.layout.key) if names]
    keys += (frozenset(numbers.get(attnum, -1) for attnum in other) for other in copy.layout.unique_keys)
    for index in table.unique_indexes:
        alike = (index.attnums,) if index.is_enforced else (index.attnums, index.attnums | {0})
        if not any(known in alike or (0 not in known and known <= index.attnums) for known in keys):
            yield index


def obstacle(server: TargetServer, copy: TableCopy, table: TargetTable) -> YbxError | None:
    """Return the first reason why the table cannot take the copy's rows, if there is one."""
    if not table.is_writable:
        role = sql.name(server.role)
        grants = f"GRANT USAGE ON SCHEMA {sql.name(table.name[0])} TO {role}; "
        grants += f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table.sql_name} TO {role}"
        return YbxError(Code.PRIVILEGE_MISSING, f"{server.role} may not write {table.display_name}", grants)
    if table.has_source_triggers and not server.silences_triggers:
        message = (
            f"{table.display_name} has triggers or foreign keys, which would fire a second time: "
            f"{server.role} may not set session_replication_role"
        )
        return YbxError(Code.PRIVILEGE_MISSING, message, server.grant_to_silence_triggers)
    if table.unlogged:
        statements = "; ".join(f"ALTER TABLE {sql.name(*name)} SET LOGGED" for name in table.unlogged)
        return YbxError(
            Code.TARGET_TABLE_UNSUITABLE,
            f"{display_name(*table.unlogged[0])} is unlogged, so a crash would empty it unnoticed",
            f"{statements}; and reload {copy.layout.name} if the target has crashed since it was written",
        )
    if lost := lost_columns(copy, table):
        names = ", ".join(display_name(column.name) for column in lost)
        additions = ", ".join(f"ADD {sql.name(column.name)} {type_of(column)}" for column in lost)
        fix = f"ALTER TABLE {table.sql_name} {additions}; and reload {copy.layout.name} to fill them"
        if table.is_partitioned and copy.layout.derivation:
            aside = sql.name(aside_name(table.name[1], table.oid))
            fix = (
                f"to have the Replicat create it anew, ALTER TABLE {table.sql_name} RENAME TO {aside}; "
                f"or to keep your partitions, {fix}"
            )
        message = f"{table.display_name} lacks the columns ({names}) of {copy.layout.name}"
        return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
    return _other_amounts(server, copy, table)


def _other_amounts(server: TargetServer, copy: TableCopy, table: TargetTable) -> YbxError | None:
    """Return an error if `money` has other decimals on the target than at the source.

    The server stores `money` as a whole number, so the target would show other amounts.
    """
    bound = bound_columns(copy, table)
    applied = {binding.name: binding.applied_type for binding in copy.bindings}
    for column in copy.layout.columns:
        there = bound.get(column.name)
        if not there or there.type_name == applied.get(column.name) != column.type_name:
            continue  # its change of type has not run yet
        # Release 0.1.0 did not record the decimals.
        is_unknown = column.money is None and there.type_name == type_of(column)
        theirs = there.money.decimals if there.money else TRAIL_MONEY_DECIMALS
        if is_unknown or column.money_decimals == theirs:
            continue
        message = (
            f"{table.display_name} would show other amounts in {display_name(there.name)}: "
            f"money has {column.money_decimals} decimals at the source, and {theirs} there"
        )
        fix = f"give the column the source's type, {column.type_name}"
        if column.money and there.money:
            fix = (
                "give the target the source's lc_monetary, which changes how all its money reads: "
                f"ALTER DATABASE {sql.name(server.database)} "
                f"SET lc_monetary = {sql.literal(column.money.locale)}"
            )
        return YbxError(Code.TARGET_TABLE_UNSUITABLE, message, fix)
    return None


def shared_target(one: TableCopy, other: TableCopy, target: Name) -> YbxError:
    message = f"{one.layout.name} and {other.layout.name} are both mapped to {display_name(*target)}"
    return YbxError(
        Code.TARGET_TABLE_UNSUITABLE,
        message,
        "give each its own, since a load of one would remove or outdate the other's rows; or keep their keys "
        "apart, as with COLMAP (USEDEFAULTS, origin = 'eu') and, except in a history, KEYCOLS (origin, id)",
    )
