"""Finds the values that print as the name of a catalog object, as a `regclass` does.

Such a value changes when its object is renamed or dropped, although no row is written.
"""

from collections.abc import Collection, Iterable, Mapping

from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.connection import Connection

_CATALOGS = {
    "regclass": "pg_class",
    "regcollation": "pg_collation",
    "regconfig": "pg_ts_config",
    "regdictionary": "pg_ts_dict",
    "regnamespace": "pg_namespace",
    "regoper": "pg_operator",
    "regoperator": "pg_operator",
    "regproc": "pg_proc",
    "regprocedure": "pg_proc",
    "regrole": "pg_roles",
    "regtype": "pg_type",
}
_RENAMED_BUILT_INS = ("regnamespace", "regrole")


async def read_kinds(connection: Connection, types: Mapping[int, str]) -> dict[int, list[str]]:
    """Return the `reg*` types in each of these types that has any. An `aclitem` names roles."""
    oids = [id for id, name in types.items() if id >= FIRST_USER_OID or name.startswith(("reg", "aclitem"))]
    if not oids:
        return {}
    wholes = f"SELECT oid, oid, -1 FROM unnest({sql.oids(oids)}) AS oid"
    rows = await connection.query(
        f"""{with_type_parts(wholes)}
            SELECT DISTINCT whole, replace(typname::text, 'aclitem', 'regrole')
            FROM parts JOIN pg_type t ON t.oid = type
            WHERE type < {FIRST_USER_OID} AND typname::text = ANY({sql.literals([*_CATALOGS, "aclitem"])})"""
    )
    kinds: dict[int, list[str]] = {}
    for type_oid, kind in rows:
        kinds.setdefault(int(type_oid or 0), []).append(kind or "")
    return kinds


def names_query(kinds: Iterable[str]) -> str:
    """Query a JSON object of type facts: a hash of each lasting object's name, under its kind and OID."""
    objects = " UNION ALL ".join(
        f"""SELECT '{kind} ' || oid::text, oid::{kind}::text FROM {_CATALOGS[kind]}
            WHERE oid >= {0 if kind in _RENAMED_BUILT_INS else FIRST_USER_OID}"""
        for kind in sorted(kinds)
    )
    return f"""SELECT coalesce(json_object_agg(id, left(md5(name), 12) ORDER BY id), '{{}}')
               FROM ({objects}) AS objects(id, name) WHERE name !~ '^pg_(toast_)?temp[_.]'"""


def changed_ids(before: Mapping[str, str], after: Mapping[str, str], kinds: Collection[str]) -> set[int]:
    """Return the objects of these kinds that were renamed or dropped between two readings' type facts.

    0 stands for any new one, which may have had another name at first.
    """
    changed = (fact for fact, _ in before.items() ^ after.items() if fact.partition(" ")[0] in kinds)
    return {int(fact.partition(" ")[2]) if fact in before else 0 for fact in changed}


def with_names_of(facts: Mapping[str, str], newer: Mapping[str, str]) -> dict[str, str]:
    """Return the type facts, with the objects' names replaced by those among the `newer` ones."""
    kept = {fact: text for fact, text in facts.items() if not fact.startswith(tuple(_CATALOGS))}
    return kept | {fact: text for fact, text in newer.items() if fact.startswith(tuple(_CATALOGS))}


def names_one_of(value: str, type_name: str, ids: Iterable[int]) -> str:
    """Build the condition that a value names one of these objects. It fails for a type that is no OID."""
    oids = sql.oids(ids)
    return f"{value}::oid[] && {oids}" if type_name.endswith("[]") else f"{value}::oid = ANY({oids})"
