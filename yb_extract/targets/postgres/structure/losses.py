"""Asks the target whether a step would destroy values that no trail has brought.

Such values are in the tables whose rows are not streamed: the DBA's, another Replicat's, an extension's, and
those that a twin has only as empty tables. They are also in the DBA's materialized views. In a copy, they are
in the columns and in the attributes of composite types that only the target has, and in the rows that
somebody else has put there.
"""

from collections.abc import Collection, Iterator

from yb_extract.errors import Retry
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.columns.holders import Holder, find_holders
from yb_extract.targets.postgres.structure.cascades import find_foreign_user
from yb_extract.targets.postgres.structure.copied_values import CopiedValues
from yb_extract.targets.postgres.structure.members import (
    dropped_attributes,
    own_attributes,
    retyped_attributes,
)
from yb_extract.targets.postgres.structure.steps import Step
from yb_extract.targets.postgres.transaction import TargetTransaction

_FOREIGN_ROWS = "has rows that the Replicat did not write"
_UNKNOWN_ROWS = "may have rows that the Replicat did not write, which only ALLOW REPLACEROWS lets it change"


async def find_loss(connection: Connection, step: Step) -> str:
    """Return what a step on a table, a column or an extension would destroy, or ""."""
    if not (found := step.replaces):
        return ""
    if found.kind is Kind.EXTENSION:
        for schema, name in await connection.query(_tables_of_extension(found)):
            if loss := await _look_for(connection, (schema or "", name or ""), "true"):
                return loss
    elif found.table and (condition := _rows_at_stake(step, found)):
        return await _look_for(connection, found.table, condition)
    return ""


async def find_attribute_loss(
    transaction: TargetTransaction,
    step: Step,
    source: SchemaObject | None,
    copied: CopiedValues,
    expendable: Collection[str],
) -> str:
    """Return what would be destroyed as a step drops or retypes a composite type's attributes, or "".

    `source` is the type as the target last followed it. `expendable` has the ids of the objects that may go.
    """
    if not (found := step.replaces):
        return ""
    connection, dropped = transaction.connection, dropped_attributes(found, step.subject)
    if dropped and (user := await find_foreign_user(connection, found, dropped, expendable)):
        return f"the target's {user} uses the attribute"
    if not (dropped or retyped_attributes(found, step.subject)):
        return ""
    own = own_attributes(source or step.subject, found)
    for holder in await find_holders(transaction, f"{_oid(found)}::oid"):
        table, column = holder.table, holder.column
        for attribute, at_stake in _values_at_stake(holder, found, step.subject):
            condition, what = at_stake, _FOREIGN_ROWS
            if attribute not in own and copied.has_column(table, column):
                condition, what = f"{at_stake} AND ({await copied.rows(table)}) IS NOT TRUE", _UNKNOWN_ROWS
            elif table in copied.tables:
                what = f"has values that the Replicat did not write in the attribute {attribute} of {column}"
            if loss := await _look_for(connection, table, condition, what, only="ONLY"):
                return loss
    return ""


def _values_at_stake(holder: Holder, found: SchemaObject, wanted: SchemaObject) -> Iterator[tuple[str, str]]:
    """Yield each attribute that a holder may lose values of, with a condition for the rows that would.

    The server retypes an attribute only if all its holders are typed tables and their descendants.
    """
    value, is_attribute = sql.name(holder.column), holder.place in ("typed", "redeclared")
    for attribute in dropped_attributes(found, wanted):
        if not is_attribute or (holder.place == "typed" and holder.column == attribute):
            # Inside an array or another type, any value counts as one that has the attribute.
            part = f"({value}).{sql.name(attribute)}" if holder.place == "whole" else value
            yield attribute, f"num_nulls({part}) = 0"
    if is_attribute and (types := retyped_attributes(found, wanted).get(holder.column)):
        yield holder.column, _is_changed_by_cast(value, *types)


def _is_changed_by_cast(value: str, old: str, new: str) -> str:
    """Return a condition for the values that do not survive a change of type. A type may have a COLLATE."""
    return f'(({value}::{new})::{old})::text COLLATE "C" <> {value}::text'


async def _look_for(
    connection: Connection, table: Name, condition: str, what: str = _FOREIGN_ROWS, only: str = ""
) -> str:
    """Return the reason not to go on if a table may have rows that meet a condition, or else ""."""
    try:
        if await connection.query(f"SELECT FROM {only} {sql.name(*table)} WHERE {condition} LIMIT 1"):
            return f"{display_name(*table)} {what}"
    except ServerError as error:
        if error.retry is Retry.ALWAYS:
            raise
        if error.sqlstate not in ("42P01", "42703"):  # an earlier step may have dropped it
            return f"the rows of {display_name(*table)} cannot be checked: {error.primary}"
    return ""


def _rows_at_stake(step: Step, found: SchemaObject) -> str:
    """Return a condition for the rows that a step on a table or a column would change, or ""."""
    if found.kind is Kind.TABLE and step.action == "drop":
        return "true"
    if found.kind is not Kind.COLUMN:
        return ""
    name, new, old = sql.name(found.name), step.subject.definition, found.definition
    if step.action == "drop":
        return f"num_nulls({name}) = 0"
    return _is_changed_by_cast(name, old, new) if new != old else ""


def _tables_of_extension(extension: SchemaObject) -> str:
    return f"""
        SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND relpersistence <> 't' AND nspname <> '{SCHEMA}' AND c.oid IN (
            SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass
              AND refclassid = 'pg_extension'::regclass AND refobjid = {_oid(extension)} AND deptype = 'e')"""


def _oid(subject: SchemaObject) -> int:
    return int(subject.id.partition(":")[2])
