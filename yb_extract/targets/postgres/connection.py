"""Connects to the target, sets the session up for applying, and runs DDL there."""

from dataclasses import dataclass
from typing import Self

from yb_extract.errors import Code, YbxError
from yb_extract.postgres import sql
from yb_extract.postgres.address import Address
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect, detect
from yb_extract.postgres.errors import ServerError, is_about_a_row
from yb_extract.replicat.group import ReplicatGroup

_NOT_PERMITTED = "42501"
# A bad name, type or right; a dependent object; a missing feature or schema; an object in the wrong state.
_LASTING_REFUSALS = ("42", "2B", "0A", "3F", "55000")


@dataclass(frozen=True)
class TargetServer:
    """A connection to the target, with the server's dialect, our role and the database."""

    connection: Connection
    address: Address
    dialect: Dialect
    role: str
    database: str
    database_oid: int
    silences_triggers: bool

    @classmethod
    async def reach(
        cls, replicat: ReplicatGroup, purpose: str = "", host_turns: int = 0, *, in_usual_zone: bool = False
    ) -> Self:
        """Connect, and set the session up. `host_turns` says how many of TARGETDB's hosts to try last."""
        settings = replicat.settings
        address = Address(
            settings.connection_options(), f"yb-extract {replicat.name}", settings.timeout_seconds
        )
        connection = await Connection.open(address.rotated(host_turns), purpose, in_usual_zone=in_usual_zone)
        try:
            dialect = await detect(connection)
            [[role, database, oid, commits]] = await connection.query(
                """SELECT current_user, datname, oid, current_setting('synchronous_commit')
                   FROM pg_database WHERE datname = current_database()"""
            )
            await connection.set(_settings(dialect, settings.timeout_seconds, commits or ""))
            is_silent = await _silence_triggers(connection)
            return cls(connection, address, dialect, role or "", database or "", int(oid or 0), is_silent)
        except BaseException:
            connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def __str__(self) -> str:
        return f"{self.dialect}, database {self.database}"

    @property
    def nodes(self) -> list[Address]:
        """The nodes that TARGETDB names, if it names several of a cluster that shares its locks."""
        hosts = self.address.each_host()
        return hosts if self.dialect.shares_locks_across_hosts and len(hosts) > 1 else []

    @property
    def grant_to_silence_triggers(self) -> str:
        return self.dialect.grant_replica_role(sql.name(self.role))


def _settings(dialect: Dialect, timeout_seconds: float, synchronous_commit: str) -> dict[str, str]:
    # If we freeze or vanish, the server must let go of our locks, the claim's among them.
    settings = {
        "lock_timeout": "0",
        "idle_in_transaction_session_timeout": str(round(timeout_seconds * 1000)),
    }
    settings |= dialect.session_settings
    # A trail file may be purged once its rows are committed, so only "off" is overruled.
    if synchronous_commit != "off":
        settings.pop("synchronous_commit", None)
    if dialect.notices_lost_clients:
        settings["client_connection_check_interval"] = "1000"
    return settings


async def _silence_triggers(connection: Connection) -> bool:
    try:
        await connection.set({"session_replication_role": "replica"})
    except ServerError as error:
        if error.sqlstate != _NOT_PERMITTED:
            raise
    return await connection.value("SELECT current_setting('session_replication_role')") == "replica"


class Unalterable(YbxError):
    """The server refuses a statement, and will go on refusing it."""

    is_about_a_row = False
    sqlstate = ""


def refusal_of(
    error: ServerError, statement: str, subject: str, failure: str = "cannot follow its source"
) -> Unalterable:
    """Build the error for a statement that has met a lasting refusal."""
    refusal = Unalterable(
        Code.TARGET_TABLE_UNSUITABLE,
        f"{subject} {failure}: {error.primary} ({error.sqlstate})",
        f"remove that obstacle, and start again or run this yourself: {statement}",
    )
    refusal.is_about_a_row, refusal.sqlstate = is_about_a_row(error), error.sqlstate
    return refusal


def is_lasting_refusal(error: ServerError) -> bool:
    """Tell whether the server would refuse the same statement again."""
    return is_about_a_row(error) or error.sqlstate.startswith(_LASTING_REFUSALS)


async def run_ddl(
    connection: Connection, statement: str, subject: str, failure: str = "cannot follow its source"
) -> int:
    """Run a statement and return its row count, if any. A lasting refusal raises `Unalterable`."""
    try:
        return (await connection.execute(statement.encode()))[-1] or 0
    except ServerError as error:
        if not is_lasting_refusal(error):
            raise
        raise refusal_of(error, statement, subject, failure) from None
