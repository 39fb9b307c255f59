import pytest

from tests.support.servers import fresh_database, quick_postgres


@pytest.fixture(scope="session")
def shared_postgres():
    with quick_postgres() as server:
        yield server


@pytest.fixture
def upstream_url(shared_postgres):
    """A superuser's URL of an empty database on a real PostgreSQL server."""
    with fresh_database(shared_postgres.url) as url:
        yield url
