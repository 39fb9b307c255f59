"""Compares the settings that the application's sessions get from the two databases, and from their roles."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from yb_extract.errors import Code, YbxError
from yb_extract.model.layout import display_name
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection

_EVERYONE = ""
_COMPARED = (
    "bytea_output",
    "datestyle",
    "default_text_search_config",
    "default_transaction_isolation",
    "intervalstyle",
    "search_path",
    "timezone",
)
"""The settings that change a query's results."""
_READ_ONLY = "default_transaction_read_only"
_HARMFUL = {
    _READ_ONLY: (re.compile(r"on|1|t.*|y.*", re.IGNORECASE), "off", "could not write"),
    "session_replication_role": (
        re.compile("replica", re.IGNORECASE),
        "origin",
        "would write without triggers and foreign keys",
    ),
}
"""The settings that spoil writes: the values that do, one that does not, and what the application meets."""
_SELDOM_IN_FILES = ("search_path", *_HARMFUL)
"""Our role often has these, and a server's files seldom do. Unreadable files are taken to lack them."""
_NAMES = ", ".join(map(sql.literal, (*_COMPARED, *_HARMFUL)))
# Undoing our SETs for this one transaction shows where the values came from with which the session began.
_DEFAULTS = f"""
    {"".join(f"SET LOCAL {name} TO DEFAULT;" for name in (*_COMPARED, _READ_ONLY))}
    SELECT name, reset_val, boot_val, source FROM pg_catalog.pg_settings"""
_OUR_SOURCES = ("client", "user", "database user", "session")
_MAY_READ_FILES = """
    SELECT has_table_privilege('pg_file_settings', 'SELECT')
       AND has_function_privilege('pg_show_all_file_settings()', 'EXECUTE')"""
_IN_FILES = f"""
    SELECT lower(name), setting FROM pg_file_settings
    WHERE applied AND lower(name) IN ({_NAMES}) ORDER BY seqno"""
# A setting for this database comes later, since it overrides the one for all databases.
_ASSIGNED = """
    SELECT rolname, entry
    FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole, unnest(setconfig) entry
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    ORDER BY setdatabase"""
_UNHIDE = "take that setting from the Extract's role or client, or set it with ALTER DATABASE at the source"
_SPELLINGS = re.compile(r"^(etc/|pg_catalog\.)|,mdy$")


@dataclass(frozen=True)
class SessionSettings:
    """The settings with which sessions begin in one database."""

    database: str
    own_role: str
    common: dict[str, str]
    """The compared and the harmful settings, for a role that has none of its own. Hidden ones are missing."""
    of_database: dict[str, str]
    """All that ALTER DATABASE and ALTER ROLE ALL have set."""
    assigned: dict[str, dict[str, str]]
    """For each role of the server, all that ALTER ROLE has set."""

    @classmethod
    async def read(cls, connection: Connection) -> Self:
        [[database, own_role]] = await connection.query("SELECT current_database(), session_user")
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for role, entry in await connection.query(_ASSIGNED):
            name, _, text = (entry or "").partition("=")
            found[role or _EVERYONE][name.lower()] = text
        common = await _read_server_defaults(connection) | found[_EVERYONE]
        roles = (role or "" for [role] in await connection.query("SELECT rolname FROM pg_roles"))
        assigned = {role: found[role] for role in roles}
        return cls(database or "", own_role or "", common, found[_EVERYONE], assigned)

    def own(self, role: str) -> dict[str, str]:
        """Return what was set for a role, or for `_EVERYONE`."""
        return self.assigned.get(role, {}) if role else self.of_database

    def of(self, role: str, name: str) -> str | None:
        """Return the value that a role's sessions get, or None if our own setting hides it."""
        return self.own(role).get(name, self.common.get(name))

    def is_for_application(self, role: str, name: str) -> bool:
        """Tell whether the role has a value of its own. Our role's is taken to be meant for us."""
        return role != self.own_role and name in self.own(role)


async def _read_server_defaults(connection: Connection) -> dict[str, str]:
    """Return the values that sessions begin with, without those of our role and our client.

    Where we have one, only the server's files tell what lies beneath, and few roles may read those.
    """
    defaults, built_in = {}, {}
    for spelled, at_start, at_boot, source in await connection.query(_DEFAULTS):
        if (name := (spelled or "").lower()) in (*_COMPARED, *_HARMFUL):
            if source in _OUR_SOURCES:
                built_in[name] = at_boot or ""
            else:
                defaults[name] = at_start or ""
    if built_in and await connection.value(_MAY_READ_FILES) == "t":
        in_files = {name: text or "" for name, text in await connection.query(_IN_FILES)}
        return defaults | {name: in_files.get(name, text) for name, text in built_in.items()}
    return defaults | {name: text for name, text in built_in.items() if name in _SELDOM_IN_FILES}


def setting_problems(
    source: SessionSettings, target: SessionSettings, accepted: Collection[str]
) -> Iterator[YbxError]:
    """Yield an error for each setting that changes results or spoils writes, for the database or a role."""
    for role in (_EVERYONE, *_shared_roles(source, target)):
        whose = f"for role {display_name(role)}, " if role else ""
        alter = f"ALTER {f'ROLE {sql.name(role)} IN ' if role else ''}DATABASE {sql.name(target.database)}"
        for name in (*_COMPARED, *_HARMFUL):
            label = display_name(role, name) if role else name
            judge = _harm if name in _HARMFUL else _difference
            if label not in accepted and (found := judge(source, target, role, name)):
                message, value = found
                fix = f"{alter} SET {name} = {_as_sql(name, value)}" if value is not None else _UNHIDE
                fix += f"; or add --accept {shlex.quote(label)}"
                yield YbxError(Code.TARGET_NOT_READY, f"{whose}{name} is {message}", fix)


def _difference(
    source: SessionSettings, target: SessionSettings, role: str, name: str
) -> tuple[str, str | None] | None:
    """Describe a setting that differs or may, and return the value that the target needs, if known."""
    if role and not (source.is_for_application(role, name) or target.is_for_application(role, name)):
        return None
    ours, theirs = source.of(role, name), target.of(role, name)
    if ours is not None and theirs is not None and _plain(ours) == _plain(theirs):
        return None
    here, there = ("hidden" if text is None else text for text in (ours, theirs))
    why = ", since our role or client has a value of its own" if None in (ours, theirs) else ""
    return f"{here} in the source's database, and {there} in the target's{why}", ours


def _harm(source: SessionSettings, target: SessionSettings, role: str, name: str) -> tuple[str, str] | None:
    """Describe a setting of the target that would spoil the application's writes, and return a good value.

    One that the source has too is how the application runs. But a source's whole database is made read-only
    for a cut-over, so that excuses nothing.
    """
    _, harmless, effect = _HARMFUL[name]
    theirs = target.of(role, name)
    if not _is_harmful(name, theirs) or (role and not target.is_for_application(role, name)):
        return None
    ours = source.assigned.get(role, {}).get(name) if name == _READ_ONLY else source.of(role, name)
    if _is_harmful(name, ours):
        return None
    return f"{theirs} in the target's database, so the application {effect}", harmless


def _is_harmful(name: str, value: str | None) -> bool:
    return bool(_HARMFUL[name][0].fullmatch(value or ""))


def setting_notes(source: SessionSettings, target: SessionSettings) -> Iterator[str]:
    """Name the other settings of the database and of each role that differ. Their values may be secrets."""
    for role in (_EVERYONE, *sorted(target.assigned)):
        whose = f"The role {display_name(role)}" if role else "The database"
        ours, theirs = source.own(role), target.own(role)
        names = sorted(n for n in ours.keys() | theirs.keys() if not _is_compared(source, target, role, n))
        if lacking := [name for name in names if name in ours and ours[name] != theirs.get(name)]:
            yield f"{whose} has settings that it lacks on the target: {', '.join(lacking)}."
        if extra := [name for name in names if name not in ours]:
            yield f"{whose} has settings only on the target: {', '.join(extra)}."
        if role and all(_is_harmful(_READ_ONLY, each.get(_READ_ONLY)) for each in (ours, theirs)):
            yield f"{whose} is read-only on both servers."


def _is_compared(source: SessionSettings, target: SessionSettings, role: str, name: str) -> bool:
    """Tell whether any difference in this setting refuses, so that it needs no note."""
    is_shared = not role or role in source.assigned
    is_assigned = source.is_for_application(role, name) or target.is_for_application(role, name)
    return name in _COMPARED and is_shared and is_assigned


def _shared_roles(source: SessionSettings, target: SessionSettings) -> list[str]:
    return sorted(source.assigned.keys() & target.assigned.keys())


def _as_sql(name: str, value: str) -> str:
    return value if name == "search_path" and value.strip('"') else sql.literal(value.strip('"'))


def _plain(setting: str) -> str:
    """Return a setting without what may be left out of it, or spelled in another way."""
    return _SPELLINGS.sub("", setting.lower().replace("gmt", "utc").replace(" ", ""))
