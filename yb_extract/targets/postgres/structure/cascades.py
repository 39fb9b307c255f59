"""Finds the objects that the server would drop with a composite type's attributes, and tells whose they are.

ALTER TYPE needs CASCADE to reach the type's tables, and that also drops all that needs an attribute, however
indirectly. The server's own dependencies are followed, since a structure does not have every object.
"""

from collections.abc import Collection

from yb_extract.mapping.map_rules import TableMap
from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.model.structure_text import moved
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.structure.links import Links
from yb_extract.targets.postgres.structure.matching import Matching, is_same_rule
from yb_extract.targets.postgres.structure.wanted import TABLE_FRAME, WantedStructure, target_names

_IS_PART = "deptype IN ('i', 'I', 'P')"
"""Whether a dependent is a part of what it needs, as a view's rule or a partition's index is."""


def before_attribute_drop(earlier: Structure, later: Structure, routes: TableMap) -> WantedStructure | None:
    """Return the earlier structure with all its objects watched, if a type has lost an attribute since."""
    types = ((old, later.successor(earlier, old)) for old in earlier if old.kind is Kind.COMPOSITE)
    if all(new is None or set(old.members) <= set(new.members) for old, new in types):
        return None
    watched = frozenset(subject.id for subject in earlier if subject.kind not in TABLE_FRAME)
    structure = moved(earlier, target_names(earlier, routes), {})
    return WantedStructure(earlier, structure, frozenset(), watched, frozenset())


def dropped_at_source(
    earlier: WantedStructure, later: Structure, actual: Structure, links: Links
) -> set[str]:
    """Return the ids of the target's objects that stand for those which the source has dropped since."""
    matching, source, ids = Matching(links, earlier, actual, ()), earlier.source, set()
    for subject in source:
        found = matching.found.get(subject.id)
        if not found or later.successor(source, subject) or subject.id in later.unrecorded:
            continue
        theirs = earlier.structure.parts(subject, Kind.GENERATED)
        rules = actual.parts(found, Kind.GENERATED)
        is_alike = all(any(is_same_rule(one, rule) for one in theirs) for rule in rules)
        if subject.id in matching.links or (subject.kind is Kind.COLUMN and is_alike):
            ids.add(found.origin if found.kind is Kind.DEFAULT else found.id)
    return ids


async def find_foreign_user(
    connection: Connection, composite: SchemaObject, attributes: Collection[str], expendable: Collection[str]
) -> str:
    """Describe an object that would go with these attributes and is not `expendable`, or return ""."""
    for id, description in await connection.query(_users(composite, attributes)):
        if id not in expendable:
            return description or ""
    return ""


def _users(composite: SchemaObject, attributes: Collection[str]) -> str:
    """Query the id and the description of each object that CASCADE would drop, other than a part of one.

    The columns of the type's tables are left out, since their values are judged. So are our own tables.
    """
    oid = int(composite.id.partition(":")[2])
    return f"""
        WITH RECURSIVE typed(id) AS (
            SELECT oid FROM pg_class WHERE {oid}::oid IN (reltype, reloftype)
        ), family(id) AS (
            SELECT id FROM typed UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = id
        ), going(catalog, id, number) AS (
            SELECT 'pg_class'::regclass::oid, id, attnum::int FROM family JOIN pg_attribute ON attrelid = id
            WHERE attname::text = ANY ({sql.literals(attributes)})
              AND (id IN (TABLE typed) OR NOT attislocal)
            UNION
            SELECT next.* FROM going, LATERAL (
                SELECT classid, objid, objsubid FROM pg_depend
                WHERE refclassid = catalog AND refobjid = id AND number IN (0, refobjsubid)
                UNION ALL
                SELECT refclassid, refobjid, refobjsubid FROM pg_depend
                WHERE classid = catalog AND objid = id AND objsubid = number AND {_IS_PART}) next
        ), of_columns(catalog, id) AS (
            SELECT 'pg_attrdef'::regclass::oid, a.oid FROM pg_attrdef a
            JOIN going ON catalog = 'pg_class'::regclass AND id = adrelid AND number IN (0, adnum)
            UNION ALL
            SELECT 'pg_constraint'::regclass::oid, oid FROM pg_constraint WHERE contype = 'n'
        )
        SELECT catalog::regclass::text || ':' || id || coalesce('.' || nullif(number, 0), ''),
               pg_describe_object(catalog, id, number)
        FROM going
        WHERE NOT (catalog = 'pg_class'::regclass AND id IN (TABLE typed))
          AND (catalog, id) NOT IN (TABLE of_columns)
          AND (pg_identify_object(catalog, id, number)).schema IS DISTINCT FROM '{SCHEMA}'
          AND NOT EXISTS (SELECT FROM pg_depend
                          WHERE classid = catalog AND objid = id AND objsubid = number AND {_IS_PART})
        ORDER BY id, number"""
