"""An Extract's settings. The parameter file comes first, then YB_EXTRACT_<FIELD> in the environment."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, InstanceOf, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from yb_extract.params.names import TablePattern

Port = Annotated[int, Field(ge=1, le=65535)]
_URL = re.compile(r"postgres(?:ql)?://([^?]*)")


class ExtractSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="YB_EXTRACT_", frozen=True, hide_input_in_errors=True)

    group: str
    sourcedb: SecretStr
    userid: str | None = None
    password: SecretStr | None = None
    trail: Path
    trail_megabytes: int = Field(default=500, ge=1, le=100_000)
    tables: tuple[InstanceOf[TablePattern], ...]
    excluded_tables: tuple[InstanceOf[TablePattern], ...] = ()
    publications: tuple[str, ...] = ()

    heartbeat_seconds: float = Field(default=1, ge=0.05, le=3600)
    timeout_seconds: float = Field(default=60, ge=1, le=3600)

    initial_load: bool = False
    autoreload_megabytes: int | None = Field(default=10240, ge=0)
    autorecover: bool = False
    load_connections: int = Field(default=1, ge=1, le=16)
    load_rows_per_second: int | None = Field(default=None, ge=1)
    load_chunk_kilobytes: int = Field(default=8192, ge=1, le=16384)

    plugin: Literal["yboutput", "pgoutput"] | None = None
    lsn_type: Literal["SEQUENCE", "HYBRID_TIME"] = "SEQUENCE"
    refresh_seconds: float | None = Field(default=None, gt=0)
    tserver_http_port: Port = 9000
    master_http_port: Port = 7000

    @field_validator("sourcedb")
    @classmethod
    def _is_understood_by_libpq(cls, sourcedb: SecretStr) -> SecretStr:
        _connection_options(sourcedb.get_secret_value())
        return sourcedb

    @field_validator("trail")
    @classmethod
    def _ends_in_a_prefix(cls, trail: Path) -> Path:
        if not re.fullmatch(r"\w[\w-]{0,63}", trail.name):
            raise ValueError("a trail's path must end in a short prefix for its files, as in ./dirdat/ea")
        return trail

    @property
    def trail_file_bytes(self) -> int:
        return self.trail_megabytes << 20

    def connection_options(self) -> dict[str, str]:
        """For libpq alone: this holds the password."""
        options = _connection_options(self.sourcedb.get_secret_value())
        if self.userid:
            options["user"] = self.userid
        if self.password:
            options["password"] = self.password.get_secret_value()
        return options


def _connection_options(sourcedb: str) -> dict[str, str]:
    """libpq's own messages quote what they could not parse, password and all, so none is passed on."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    if re.fullmatch(r"[\w.-]+", sourcedb):
        return {"service": sourcedb}
    url = _URL.match(sourcedb)
    if url and re.search(r"[@/].*@", url[1]):
        raise ValueError("in a URL's user, password or database, write @ as %40 and / as %2F")
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(sourcedb).items()}
    except (ProgrammingError, UnicodeError):
        raise ValueError(
            "expected a libpq URL (postgresql://user@host:5433/database), a quoted libpq connection "
            "string, or a service name"
        ) from None
    if not re.fullmatch(r"[0-9,]*", options.get("port", "")):
        raise ValueError("a port must be a number")
    return options
