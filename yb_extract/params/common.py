"""The keywords and settings that an Extract and a Replicat share."""

import re
from pathlib import Path

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import SettingsConfigDict

from yb_extract.params import operations
from yb_extract.params.cursor import Cursor
from yb_extract.params.draft import LOGIN_KEYWORDS, Draft, Readers

READERS = Readers(operations.READERS)
_URL = re.compile(r"postgres(?:ql)?://([^?]*)")


class GroupSettings(operations.OperationsSettings):
    """The parameter file comes first, then YB_EXTRACT_<FIELD> in the environment."""

    model_config = SettingsConfigDict(env_prefix="YB_EXTRACT_", frozen=True, hide_input_in_errors=True)

    group: str
    userid: str | None = None
    password: SecretStr | None = None
    trail: Path
    timeout_seconds: float = Field(default=60, ge=1, le=3600)

    @field_validator("trail")
    @classmethod
    def _ends_in_a_prefix(cls, trail: Path) -> Path:
        if not re.fullmatch(r"\w[\w-]{0,63}", trail.name):
            raise ValueError("a trail's path must end in a short prefix for its files, as in ./dirdat/ea")
        return trail

    def _login_to(self, database: SecretStr) -> dict[str, str]:
        options = libpq_options(database.get_secret_value())
        if self.userid:
            options["user"] = self.userid
        if self.password:
            options["password"] = self.password.get_secret_value()
        return options


def libpq_options(database: str) -> dict[str, str]:
    """libpq's own messages quote what they could not parse, password and all, so none is passed on."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    if re.fullmatch(r"[\w.-]+", database):
        return {"service": database}
    url = _URL.match(database)
    if url and re.search(r"[@/].*@", url[1]):
        raise ValueError("in a URL's user, password or database, write @ as %40 and / as %2F")
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(database).items()}
    except (ProgrammingError, UnicodeError):
        raise ValueError(
            "expected a libpq URL (postgresql://user@host:5433/database), a quoted libpq connection "
            "string, or a service name"
        ) from None
    if not re.fullmatch(r"[0-9,]*", options.get("port", "")):
        raise ValueError("a port must be a number")
    return options


def read_login(cursor: Cursor, draft: Draft, first: str = "") -> None:
    while first or not cursor.at_end():
        option, first = first or cursor.option(*LOGIN_KEYWORDS), ""
        draft.set(cursor, option.lower(), cursor.value(f"a value after {option}"))


READERS["USERID"] = lambda cursor, draft: read_login(cursor, draft, "USERID")
READERS["PASSWORD"] = lambda cursor, draft: read_login(cursor, draft, "PASSWORD")


def read_trail(cursor: Cursor, draft: Draft) -> None:
    text = cursor.value("the trail's path")
    if text.endswith("/") or "\\" in text:
        raise cursor.mistake("expected a path with forward slashes that ends in a prefix, as in ./dirdat/ea")
    path = draft.home / text
    if draft.values.get("trail", path) != path:
        raise cursor.mistake("a group has one trail", "give the second trail a group of its own")
    draft.set(cursor, "trail", path)
