"""Asks the target whether a step would destroy values that no trail has brought.

Such values are in the tables whose rows are not streamed: the DBA's, another Replicat's, an extension's, and
those that a twin has only as empty tables. They are also in the DBA's materialized views. In a copy, they are
in the columns and in the attributes of composite types that only the target has, and in the rows that
somebody else has put there.
"""

from yb_extract.errors import Retry
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, SchemaObject
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.columns.holders import find_holders
from yb_extract.targets.postgres.structure.copied_values import CopiedValues
from yb_extract.targets.postgres.structure.members import dropped_attributes, own_attributes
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
    transaction: TargetTransaction, step: Step, source: SchemaObject | None, copied: CopiedValues
) -> str:
    """Return what would be destroyed with the attributes that a step drops from a composite type, or "".

    `source` is the type as the target last followed it.
    """
    if not ((found := step.replaces) and (dropped := dropped_attributes(found, step.subject))):
        return ""
    connection = transaction.connection
    if user := await connection.value(_users_of_attributes(found, [*dropped.values()])):
        return f"the target's {user} uses the attribute"
    own = own_attributes(source or step.subject, found)
    for holder in await find_holders(transaction, f"{_oid(found)}::oid"):
        table, column, value = holder.table, holder.column, sql.name(holder.column)
        for attribute in dropped:
            if holder.place == "typed" and column != attribute:
                continue
            # Inside an array or another type, any value counts as one that has the attribute.
            part = f"({value}).{sql.name(attribute)}" if holder.place == "whole" else value
            at_stake, what = f"num_nulls({part}) = 0", _FOREIGN_ROWS
            if attribute not in own and copied.has_column(table, column):
                at_stake, what = f"{at_stake} AND ({await copied.rows(table)}) IS NOT TRUE", _UNKNOWN_ROWS
            elif table in copied.tables:
                what = f"has values that the Replicat did not write in the attribute {attribute} of {column}"
            if loss := await _look_for(connection, table, at_stake, what, only="ONLY"):
                return loss
    return ""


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
    return f"{name}::{new}::{old}::text <> {name}::text" if new != old else ""


def _tables_of_extension(extension: SchemaObject) -> str:
    return f"""
        SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND relpersistence <> 't' AND nspname <> '{SCHEMA}' AND c.oid IN (
            SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass
              AND refclassid = 'pg_extension'::regclass AND refobjid = {_oid(extension)} AND deptype = 'e')"""


def _users_of_attributes(composite: SchemaObject, numbers: list[int]) -> str:
    """Query a view, rule, trigger, policy or routine that CASCADE would drop with these attributes."""
    return f"""
        SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjsubid IN ({", ".join(map(str, numbers))})
          AND refobjid = (SELECT typrelid FROM pg_type WHERE oid = {_oid(composite)})
          AND classid::regclass::text IN ('pg_rewrite', 'pg_trigger', 'pg_policy', 'pg_proc') LIMIT 1"""


def _oid(subject: SchemaObject) -> int:
    return int(subject.id.partition(":")[2])
