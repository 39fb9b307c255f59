"""Builds the SQL that walks from a type to all the types that it is made of."""

# `to_json` reads the multirange's column, which PostgreSQL has only since release 14.
RANGE_SUBTYPE = """SELECT rngsubtype FROM pg_range r WHERE t.typtype IN ('r', 'm')
    AND t.oid::text IN (rngtypid::text, to_json(r) ->> 'rngmultitypid')"""
"""Selects the subtype of the type `t`, if that is a range or a multirange."""


def with_type_parts(wholes: str) -> str:
    """Build a WITH clause that defines `parts(whole, type, modifier, is_field)`.

    `wholes` is a query of three columns: any label, a type's OID, and its modifier. `parts` has each of its
    rows, and under the same label every type inside that one: array elements, a domain's base, a composite's
    fields, and the subtype of a range or multirange. Those have the modifier -1. `is_field` says that the way
    to the part leads through a composite type.
    """
    return f"""WITH RECURSIVE parts(whole, type, modifier, is_field) AS (
        SELECT *, false FROM ({wholes}) AS wholes
        UNION
        SELECT parts.whole, part.type, -1, parts.is_field OR t.typrelid <> 0
        FROM parts JOIN pg_type t ON t.oid = parts.type, LATERAL (
            SELECT unnest(ARRAY[t.typelem, t.typbasetype])
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
            UNION ALL {RANGE_SUBTYPE}
        ) AS part(type) WHERE part.type <> 0)"""
