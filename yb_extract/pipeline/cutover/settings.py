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
# Our own role often has a search path of its own, which `reset_val` would show.
_DEFAULTS = """
    SELECT lower(name), CASE name WHEN 'search_path' THEN boot_val ELSE reset_val END
    FROM pg_settings WHERE name IN ('TimeZone', 'default_transaction_isolation',
        'DateStyle', 'IntervalStyle', 'bytea_output', 'search_path', 'default_text_search_config')"""
# A setting for this database comes later, since it overrides the one for all databases.
_ASSIGNED = """
    SELECT rolname, entry
    FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole, unnest(setconfig) entry
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    ORDER BY setdatabase"""
_SPELLINGS = re.compile(r"^(etc/|pg_catalog\.)|,mdy$")


@dataclass(frozen=True)
class SessionSettings:
    """The settings with which sessions begin in one database."""

    database: str
    own_role: str
    common: dict[str, str]
    """The settings that change a query's results, for a role that has none of its own."""
    assigned: dict[str, dict[str, str]]
    """For each role of the server, all that ALTER ROLE has set."""

    @classmethod
    async def read(cls, connection: Connection) -> Self:
        [[database, own_role]] = await connection.query("SELECT current_database(), session_user")
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for role, entry in await connection.query(_ASSIGNED):
            name, _, text = (entry or "").partition("=")
            found[role or _EVERYONE][name.lower()] = text
        defaults = {name or "": text or "" for name, text in await connection.query(_DEFAULTS)}
        common = {name: found[_EVERYONE].get(name, text) for name, text in defaults.items()}
        roles = (role or "" for [role] in await connection.query("SELECT rolname FROM pg_roles"))
        return cls(database or "", own_role or "", common, {role: found[role] for role in roles})

    def of(self, role: str, name: str) -> str:
        """Return the value that a role's sessions get for one of the `common` settings."""
        return self.assigned[role].get(name, self.common[name])

    def is_for_application(self, role: str, name: str) -> bool:
        """Tell whether the role has a value of its own. Our role's is taken to be meant for us."""
        return role != self.own_role and name in self.assigned[role]


def setting_problems(
    source: SessionSettings, target: SessionSettings, accepted: Collection[str]
) -> Iterator[YbxError]:
    """Yield an error for each setting that changes results, and that differs for the database or a role."""
    database = f"DATABASE {sql.name(target.database)}"
    for name, text in sorted(source.common.items()):
        if _plain(text) != _plain(target.common[name]) and name not in accepted:
            yield _problem("", name, text, target.common[name], f"ALTER {database}", name)
    for role in _shared_roles(source, target):
        for name in sorted(source.common):
            ours, theirs, label = source.of(role, name), target.of(role, name), display_name(role, name)
            is_assigned = source.is_for_application(role, name) or target.is_for_application(role, name)
            if is_assigned and _plain(ours) != _plain(theirs) and label not in accepted:
                alter = f"ALTER ROLE {sql.name(role)} IN {database}"
                yield _problem(f"for role {display_name(role)}, ", name, ours, theirs, alter, label)


def setting_notes(source: SessionSettings, target: SessionSettings) -> Iterator[str]:
    """Name each role's other settings that the target lacks. Their values may be secrets."""
    for role in _shared_roles(source, target):
        names = [
            name
            for name, text in sorted(source.assigned[role].items())
            if text != target.assigned[role].get(name)
            and not (name in source.common and source.is_for_application(role, name))
        ]
        if names:
            shown = display_name(role)
            yield f"The role {shown} has settings that it lacks on the target: {', '.join(names)}."


def _shared_roles(source: SessionSettings, target: SessionSettings) -> list[str]:
    return sorted(source.assigned.keys() & target.assigned.keys())


def _problem(whose: str, name: str, ours: str, theirs: str, alter: str, label: str) -> YbxError:
    value = ours if name == "search_path" and ours.strip('"') else sql.literal(ours.strip('"'))
    return YbxError(
        Code.TARGET_NOT_READY,
        f"{whose}{name} is {ours} in the source's database, and {theirs} in the target's",
        f"{alter} SET {name} = {value}; or add --accept {shlex.quote(label)}",
    )


def _plain(setting: str) -> str:
    """Return a setting without what may be left out of it, or spelled in another way."""
    return _SPELLINGS.sub("", setting.lower().replace("gmt", "utc").replace(" ", ""))
