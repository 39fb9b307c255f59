"""Defines the settings that our statements run under, and the SQL that puts them in force.

Behind a pooler each transaction may get another backend, which then goes on to serve the application. So
there every transaction makes its own settings, in the message that begins it.

Our search path is `pg_catalog`, under which the server prints every other name with its schema. But a
statement on a user's table may call the application's functions, so it runs under the usual path. On a
connection that asks for it, such a statement also runs in the usual time zone.
"""

import re
from dataclasses import dataclass, field
from typing import Self

from yb_extract.postgres import sql

# The text of a value must not depend on a server's or a role's defaults.
PINNED = {
    "standard_conforming_strings": "on",
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "lc_monetary": "C",
    "search_path": "pg_catalog",
    "quote_all_identifiers": "off",
    "array_nulls": "on",
    "xmloption": "content",
    # A policy that would hide rows from a load becomes an error.
    "row_security": "off",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_read_only": "off",
    "default_transaction_isolation": "read committed",
}

_OWN_PATH, _OWN_ZONE = b"SET LOCAL search_path = pg_catalog", b"SET LOCAL TimeZone = 'UTC'"
_UTC = re.compile(r"(Etc/)?(UTC|UCT|GMT|Universal|Zulu)")
_QUOTED = rb"""'[^']*'|"[^"]*\""""
_BEGIN = re.compile(rb"\s*BEGIN\b[^;]*;?")
_NEEDS_NO_BLOCK = re.compile(
    rb"\s*(?:VACUUM|(?:CREATE(?: UNIQUE)?|DROP) INDEX CONCURRENTLY|ALTER TYPE (?:%b|[\w.])+ ADD VALUE)\b"
    % _QUOTED
)
_SCHEMA_IN_PATH = re.compile(r'"((?:[^"]|"")*)"|([^,\s]+)')
# The built-ins that a user's function could override, and that are therefore qualified with `pg_catalog`.
# That schema comes first in any path of ours, but a better match of the arguments wins over the order. These
# take any type, or get arguments that need a cast. An `unnest` of several arrays is syntax, and safe.
_OVERLOADABLE = re.compile(
    rb"%b|( \|\| )|(?<![\w.$])((?:array_\w+|cardinality|concat|concat_ws|convert_from|convert_to|count|format"
    rb"|generate_series|json_build_array|max|min|num_nulls|row_to_json|to_json|yb_hash_code)\("
    rb"""|unnest\((?=(?:%b|[^,()'"])*\)))""" % (_QUOTED, _QUOTED)
)
_COPY_OUT = re.compile(rf"""{_QUOTED.decode()}|\bCOPY \(((?:{_QUOTED.decode()}|[^;'"])*)\) TO STDOUT""")


def pooler_query(told_pid: int) -> str:
    """Return a query that tells whether we are connected through a pooler, and if so clears application_name.

    A pooler tells its client a PID that is no backend's. YugabyteDB's Connection Manager does too, but it
    keeps each client's settings apart. PgBouncer would leave our name to the next client that has none.
    """
    return f"""
        SELECT CASE WHEN pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.=) '{told_pid:d}'
                      OR pg_catalog.current_setting('yb_is_client_ysqlconnmgr', true)::boolean THEN false
                    ELSE pg_catalog.set_config('application_name', '', false) IS NOT NULL END"""


def defaults_query(told_pid: int) -> str:
    """Return the query whose row `SessionSettings.of` takes.

    Its last column tells whether the database has user functions that are not written in C.
    """
    return f"""{pooler_query(told_pid)}, pg_catalog.current_setting('search_path'),
        pg_catalog.current_setting('TimeZone'), pg_catalog.current_setting('default_transaction_isolation'),
        pg_catalog.current_setting('default_transaction_read_only'),
        EXISTS (SELECT FROM pg_catalog.pg_proc p, pg_catalog.pg_namespace n
                WHERE p.oid OPERATOR(pg_catalog.>=) '16384' AND p.prolang OPERATOR(pg_catalog.>) '13'
                  AND n.oid OPERATOR(pg_catalog.=) p.pronamespace
                  AND n.nspname OPERATOR(pg_catalog.!~) '^(pg_|yb_extract$)')"""


@dataclass
class SessionSettings:
    """Adds to each script of one connection the statements that put its settings in force."""

    is_pooled: bool = False
    usual_path: bytes = b""
    """The statement that sets the application's search path. Empty if no user function could depend on it."""
    usual_zone: bytes = b""
    """The statement that sets the application's time zone. Empty if that is UTC, or is not asked for."""
    transaction_modes: list[bytes] = field(default_factory=list)
    """Statements that undo the defaults with which a pooled transaction has already begun."""
    local: dict[str, str] = field(default_factory=dict)
    _has_left_own_settings: bool = False

    @classmethod
    def of(cls, defaults: list[str | None], *, in_usual_zone: bool = False) -> Self:
        """Build the settings from the row that `defaults_query` gave."""
        pooled, path, zone, isolation, is_read_only, has_functions = defaults
        is_pooled = pooled == "t"
        modes = [b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED"] * (isolation != "read committed")
        modes += [b"SET TRANSACTION READ WRITE"] * (is_read_only == "on")
        usual_path = _setting_path(path or "") if has_functions == "t" else b""
        leaves_utc = in_usual_zone and not _UTC.fullmatch(zone or "")
        usual_zone = f"SET LOCAL TimeZone = {sql.literal(zone)}".encode() if zone and leaves_utc else b""
        return cls(is_pooled, usual_path, usual_zone, modes if is_pooled else [])

    def wrap(self, script: bytes, *, is_first: bool, reads_tables: bool) -> tuple[bytes, list[int]]:
        """Return the script with our SET statements added, and the indexes of the added statements.

        `is_first` says that no transaction is open.
        """
        usual = [statement for statement in (self.usual_path, self.usual_zone) if statement]
        if not (self.is_pooled or usual) or (is_first and _NEEDS_NO_BLOCK.match(script)):
            return script, []
        before, after = [], []
        if is_first:
            self._has_left_own_settings = False
            before = self.transaction_modes
            after = [f"SET LOCAL {name} = {sql.literal(text)}".encode() for name, text in self.local.items()]
        if reads_tables and usual:
            self._has_left_own_settings = True
            after += usual
            script = _OVERLOADABLE.sub(_qualified, script) if self.usual_path else script
        elif self._has_left_own_settings:  # each time, since a rollback to a savepoint may have undone it
            after += [_OWN_PATH] + [_OWN_ZONE] * bool(self.usual_zone)
        begin = [match[0].rstrip(b";")] if (match := _BEGIN.match(script)) else []
        rest = script[match.end() :] if match else script
        first_after = len(before) + len(begin)
        added = [*range(len(before)), *range(first_after, first_after + len(after))]
        return b";".join([*before, *begin, *after, rest]), added

    def printing_full_names(self, script: str) -> str:
        """Rewrite each COPY TO so that it is planned under the usual path, but prints `regclass` in full."""
        if not self.usual_path:
            return script
        leaves_path = "(SELECT pg_catalog.set_config('search_path', 'pg_catalog', true)) IS NOT NULL"
        restores_path = ""

        def rewritten(match: re.Match[str]) -> str:
            nonlocal restores_path
            if not match[1]:
                return match[0]
            before, restores_path = restores_path, f"{self.usual_path.decode()}; "
            return f"{before}COPY (SELECT * FROM ({match[1]}) AS copied WHERE {leaves_path}) TO STDOUT"

        return _COPY_OUT.sub(rewritten, script)


def names_a_table(statement: str) -> bool:
    """Return whether the SQL has a schema-qualified name from `sql.name`. No catalog query has one."""
    return '"."' in statement and any(
        statement.startswith('."', match.end())
        for match in re.finditer(_QUOTED.decode(), statement)
        if match[0][0] == '"'
    )


def _setting_path(setting: str) -> bytes:
    """Return the statement that sets this search path, with `pg_catalog` searched first."""
    schemas = [quoted.replace('""', '"') or bare.lower() for quoted, bare in _SCHEMA_IN_PATH.findall(setting)]
    schemas = schemas[:1] + [schema for schema in schemas[1:] if schema != "pg_catalog"]
    return f"SET LOCAL search_path = {', '.join(map(sql.literal, schemas))}".encode() if schemas else b""


def _qualified(match: re.Match[bytes]) -> bytes:
    if match[1]:
        return b" OPERATOR(pg_catalog.||) "
    return b"pg_catalog." + match[2] if match[2] else match[0]
