"""Creates PostgreSQL servers, databases and roles for tests."""

import uuid
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support.waiting import wait_for
from yb_extract.demo.postgres import ThrowawayPostgres


def quick_postgres(binaries=None, **settings):
    """Return a throwaway server that does not fsync and has slots enough for parallel tests."""
    defaults = {
        "fsync": "off",
        "max_replication_slots": "40",
        "max_wal_senders": "40",
        "max_prepared_transactions": "5",
        "wal_writer_delay": "10ms",
    }
    return ThrowawayPostgres(binaries, **defaults | settings)


def skip_before_postgres_15(url, why):
    if major_version(url) < 15:
        pytest.skip(f"the server is older than PostgreSQL 15, and {why}")


def major_version(url):
    return _major_version(with_database(url, "postgres"))


@cache
def _major_version(url):
    with psycopg.connect(url) as connection:
        return connection.info.server_version // 10000


def with_database(url, name):
    return urlsplit(url)._replace(path=f"/{name}").geturl()


@contextmanager
def fresh_database(admin_url, options="", time_zone=None):
    """Yield the URL of a new database, and afterwards drop it with its slots."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(admin_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        if time_zone:
            admin.execute(f"ALTER DATABASE {name} SET timezone = '{time_zone}'")
    try:
        yield with_database(admin_url, name)
    finally:
        with psycopg.connect(admin_url, autocommit=True) as admin:
            wait_for(lambda: _try_to_drop(admin, name), f"database {name} to be dropped", seconds=120)


def _try_to_drop(admin, name):
    try:
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
        admin.execute(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = %s", [name]
        )
        admin.execute(f"DROP DATABASE {name}")
    except psycopg.errors.ObjectInUse:
        return False
    return True


def login_role(server, attributes=""):
    """Create a role that is no superuser and may create objects. Return its name and URL."""
    role, parts = f"role_{uuid.uuid4().hex[:12]}", urlsplit(server.url)
    server.sql(
        f"CREATE ROLE {role} LOGIN {attributes}",
        f"GRANT CREATE ON DATABASE {parts.path[1:]} TO {role}",
        f"GRANT USAGE, CREATE ON SCHEMA public TO {role}",
    )
    return role, parts._replace(netloc=f"{role}@{parts.netloc.rpartition('@')[2]}").geturl()
