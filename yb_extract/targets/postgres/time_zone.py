"""Lets the Replicat write in the target's own time zone, while it reads and prints the trail's values in UTC.

Constraints, defaults, indexes and triggers may depend on the zone. They must give what they give the
application, so statements on users' tables run in its zone, and wrap each zoned value in a function of ours.
"""

import re
from itertools import cycle

from yb_extract.postgres.replication.heartbeat_table import SCHEMA

_BOUND_VALUE = re.compile(r"(?:(?<=\()|(?<=, ))(?:'(?:[^']|'')*'|[^,)]+)")
_LOCAL_TIME = re.compile(r"'\d{4,}-\d\d-\d\d( [\d:.]+)?( BC)?'")
_SETTINGS = "STABLE PARALLEL SAFE SET TimeZone = 'UTC' SET search_path = pg_catalog"
FUNCTIONS = {
    f"{SCHEMA}.print_in_utc": f"(anyelement) RETURNS text LANGUAGE plpgsql {_SETTINGS}"
    " AS 'BEGIN RETURN $1::text; END'",
    f"{SCHEMA}.read_in_utc": f"(text, anyelement) RETURNS text LANGUAGE plpgsql {_SETTINGS}"
    " AS 'BEGIN $2 := $1; RETURN $2::text; END'",
}
"""The definition of each function. A target has them only if its time zone is not UTC."""


def is_zoned(type_name: str) -> bool:
    """Tell whether the text of a built-in type, or of its elements, has an offset from UTC."""
    return " with time zone" in type_name or type_name.startswith(("tstz", "timestamptz", "timetz"))


def printed_in_utc(value: str) -> str:
    return f"{SCHEMA}.print_in_utc({value})"


def bound_in_utc(bound: str, are_zoned: list[bool]) -> str:
    """Put a partition bound's times into UTC, for those columns of the partition key that are zoned."""
    columns = cycle(are_zoned)

    def in_utc(value: re.Match[str]) -> str:
        return f"{value[0][:-1]} UTC'" if next(columns) and _LOCAL_TIME.fullmatch(value[0]) else value[0]

    return _BOUND_VALUE.sub(in_utc, bound)


def with_utc_offset(text: str, type_name: str) -> str:
    """Build a text that means, in any time zone, what this one means in UTC."""
    return f"{SCHEMA}.read_in_utc({text}, NULL::{type_name})"
