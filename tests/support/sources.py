"""The servers that the integration tests run on, behind one interface."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import psycopg
from psycopg import sql

from tests.support.servers import fresh_database, skip_before_postgres_15
from tests.yugabyte_double import Double

RELEASES = ("2024.2", "2025.2", "2026.1")
LSN_TYPES = ("SEQUENCE", "HYBRID_TIME")
# The same text that the product pins, written out again so that a change there shows up here.
TEXT_SETTINGS = (
    "SET DateStyle = 'ISO, MDY'; SET IntervalStyle = postgres; SET TimeZone = UTC;"
    "SET bytea_output = hex; SET extra_float_digits = 3"
)


@dataclass
class Source:
    url: str
    parameters: str = ""
    """Lines that an Extract's parameter file needs for this server."""
    double: Double | None = None
    _connection: psycopg.Connection | None = field(default=None, repr=False)

    def connect(self, **options):
        connection = psycopg.connect(
            self.url, **{"autocommit": True, "prepare_threshold": None, "connect_timeout": 2} | options
        )
        connection.execute(TEXT_SETTINGS)
        return connection

    def sql(self, *statements):
        """Run each statement in a transaction of its own, and return the last one's rows."""
        self._connection = self._connection or self.connect()
        for statement in statements:
            cursor = self._connection.execute(statement)
        return cursor.fetchall() if cursor.description else None

    def value(self, statement):
        return self.sql(statement)[0][0]

    def close(self):
        if self._connection:
            self._connection.close()
            self._connection = None

    @property
    def is_yugabyte(self):
        return "-YB-" in self.value("SELECT version()")

    def rows(self, table, schema="public", columns="*", where="true"):
        """The table's rows in the server's text, in a fixed order."""
        self.sql("SELECT 1")
        query = f"SELECT {columns} FROM {sql.Identifier(schema, table).as_string()} WHERE {where}"
        result = self._connection.execute(query).pgresult
        names = [result.fname(column).decode() for column in range(result.nfields)]
        values = (
            [result.get_value(row, column) for column in range(result.nfields)]
            for row in range(result.ntuples)
        )
        return in_order(
            {n: None if v is None else v.decode() for n, v in zip(names, row, strict=True)} for row in values
        )

    def slots(self):
        query = "SELECT to_jsonb(s) FROM pg_replication_slots s WHERE database = current_database()"
        return [slot for (slot,) in self.sql(query)]

    def cut_connections(self):
        self.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE application_name LIKE 'yb-extract%' AND datname = current_database()"
        )
        if self.double:
            self.double.cut_connections()


def in_order(rows):
    return sorted(rows, key=lambda row: repr(sorted(row.items())))


@contextmanager
def double_source(upstream_url, release, lsn_type="SEQUENCE", **options):
    skip_before_postgres_15(upstream_url, "the double cannot run on it")
    with Double(upstream_url, release=release, **{"refresh_seconds": 1} | options) as double:
        ports = f"GFLAGPORTS TSERVER {double.tserver_http_port}, MASTER {double.master_http_port}"
        source = Source(double.url, f"{ports}\nLSNTYPE {lsn_type}", double)
        try:
            yield source
        finally:
            source.close()


@contextmanager
def cluster_source(admin_url, lsn_type, parameters=""):
    with fresh_database(admin_url) as url:
        source = Source(url)
        try:
            source.parameters = f"{parameters}\nLSNTYPE {lsn_type}" if source.is_yugabyte else ""
            yield source
        finally:
            source.close()
