import os
import subprocess
import tempfile
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from zlib import crc32

import pytest
from hypothesis import HealthCheck, settings

from tests.support import masks, postgres_11
from tests.support.containers import IMAGES, yugabyte_container
from tests.support.extract import Extract
from tests.support.minio import minio_server
from tests.support.replicat import Replicat
from tests.support.servers import fresh_database, quick_postgres, skip_before_postgres_15
from tests.support.sources import LSN_TYPES, RELEASES, Source, cluster_source, double_source
from yb_extract.errors import privacy

PAIRS = {
    "postgres": (None, None),
    "from-2025.2": ("2025.2", None),
    "into-2024.2": (None, "2024.2"),
}

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("soak", settings.get_profile("quick"), derandomize=False, max_examples=10_000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--fuzz-inputs", type=int, default=600, help="how many spoiled inputs each parser gets")
    parser.addoption("--fuzz-seed", type=int, default=0, help="the first input's seed")
    parser.addoption(
        "--lost-homes", type=int, default=25, help="how often an archived Extract loses its home"
    )
    parser.addoption("--matrix", action="store_true", help="run each portable test with both LSN types")
    parser.addoption(
        "--yugabyte-url", help="run the portable tests on this cluster, in databases of their own"
    )
    parser.addoption("--postgres-11", action="store_true", help="make it the target in the Replicat's tests")
    parser.addoption("--yugabyte-docker", action="store_true", help="run them on real releases in Docker")
    parser.addoption("--yugabyte-image", action="append", help="instead of the default images; may repeat")
    parser.addoption("--yugabyte-parameters", default="", help="a line for each parameter file")


def pytest_generate_tests(metafunc):
    """A test that asks for `source` is portable: it runs on every kind of server."""
    if "source" not in metafunc.fixturenames:
        return
    option = metafunc.config.option
    if option.yugabyte_url or option.yugabyte_docker:
        clusters = ["url"] if option.yugabyte_url else option.yugabyte_image or IMAGES
        metafunc.parametrize("cluster", clusters, indirect=True, scope="session")
        metafunc.parametrize("source", [("cluster", lsn) for lsn in LSN_TYPES], indirect=True, ids=LSN_TYPES)
    else:
        kinds = [("postgres", ""), *_doubles_for(metafunc)]
        metafunc.parametrize("source", kinds, indirect=True, ids=["-".join(filter(None, k)) for k in kinds])


def _doubles_for(metafunc):
    """Every release. The LSN types take turns among them, unless the test or the command asks for both."""
    option = metafunc.config.option
    is_named = any(lsn_type in " ".join([option.keyword, *option.file_or_dir]) for lsn_type in LSN_TYPES)
    if option.matrix or is_named or metafunc.definition.get_closest_marker("both_lsn_types"):
        return product(RELEASES, LSN_TYPES)
    first = crc32(metafunc.function.__name__.encode())
    return [(release, LSN_TYPES[turn % 2]) for turn, release in enumerate(RELEASES, first)]


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    """An encrypted trail makes a process hide row values for good. That must not reach the next test."""
    monkeypatch.setattr(privacy, "_is_private", False)


@pytest.fixture(scope="session")
def shared_postgres():
    with quick_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    with minio_server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_11_url():
    with postgres_11.postgres_11() as url:
        yield url


@pytest.fixture
def source_11(postgres_11_url):
    with fresh_database(postgres_11_url) as url, closing(Source(url, postgres_11.PARAMETERS)) as source:
        yield source


@pytest.fixture
def upstream_url(shared_postgres, request):
    """A superuser's URL of an empty database on a real PostgreSQL server."""
    if request.node.get_closest_marker("postgres_15"):
        skip_before_postgres_15(shared_postgres.url, "it uses publication options that came with 15")
    with fresh_database(shared_postgres.url) as url:
        yield url


@pytest.fixture(scope="session")
def cluster(request):
    choice, option = getattr(request, "param", None), request.config.option
    if choice is None:
        yield None
    elif choice == "url":
        yield option.yugabyte_url, option.yugabyte_parameters
    else:
        with yugabyte_container(choice) as found:
            yield found


@pytest.fixture
def postgres(upstream_url):
    source = Source(upstream_url)
    yield source
    source.close()


@pytest.fixture
def yen_postgres(monkeypatch):
    """A server of its own, whose `money` has no decimals."""
    if not Path("/usr/share/i18n/locales/ja_JP").exists():
        pytest.skip("the machine lacks glibc's locale sources")
    with tempfile.TemporaryDirectory() as locales:
        Path(locales).chmod(0o755)
        subprocess.run(["localedef", "-i", "ja_JP", "-f", "UTF-8", f"{locales}/ja_JP.UTF-8"], check=True)
        monkeypatch.setenv("LOCPATH", f"{locales}{os.pathsep}/usr/lib/locale")
        with quick_postgres(lc_monetary="ja_JP.UTF-8") as server, closing(Source(server.url)) as source:
            yield source


@pytest.fixture
def source(request, cluster):
    kind, lsn_type = request.param
    if kind == "postgres":
        yield request.getfixturevalue("postgres")
    elif kind == "cluster":
        with cluster_source(cluster[0], lsn_type, cluster[1]) as found:
            yield found
    else:
        with double_source(request.getfixturevalue("upstream_url"), kind, lsn_type) as found:
            yield found


@pytest.fixture
def extract_on(tmp_path):
    """Makes Extracts, and sees to it that none outlives its test."""
    made = []

    def make(source, name="EXT1", home="home"):
        made.append(Extract(tmp_path / home, source, name))
        return made[-1]

    yield make
    for extract in made:
        extract.kill()


@pytest.fixture
def extract(source, extract_on):
    """EXT1 on every kind of server."""
    return extract_on(source)


@pytest.fixture
def pg_extract(postgres, extract_on):
    """EXT1 on PostgreSQL alone."""
    return extract_on(postgres)


@pytest.fixture
def replicat_between(request, shared_postgres, extract_on):
    """Makes a source, a target and their two groups. A release puts the double in front of that end.

    A Replicat writes other SQL where the time zone is not UTC, so half of the tests get such a one.
    """
    is_local = crc32(request.node.name.encode()) % 2
    zone = "America/St_Johns" if is_local else "UTC"
    with ExitStack() as stack:

        def server(release, switches):
            url = stack.enter_context(fresh_database(shared_postgres.url, time_zone=zone))
            found = stack.enter_context(double_source(url, release, **switches)) if release else Source(url)
            stack.callback(found.close)
            return found

        def target(release, switches, source_release):
            if not request.config.option.postgres_11:
                return server(release, switches)
            marker = request.node.get_closest_marker("newer_target")
            if release or (marker and (source_release or not marker.kwargs.get("from_yugabyte"))):
                pytest.skip("it needs the double or a newer server as its target")
            older = request.getfixturevalue("source_11")
            older.sql(f"ALTER DATABASE {older.value('SELECT current_database()')} SET timezone = '{zone}'")
            return older

        def make(source_release=None, target_release=None, **switches):
            extract = extract_on(server(source_release, switches))
            replicat = Replicat(extract, target(target_release, switches, source_release))
            stack.callback(extract.kill)
            stack.callback(replicat.kill)
            return replicat

        yield make


@pytest.fixture(params=PAIRS)
def replicat(request, replicat_between):
    """REP1 between two PostgreSQL databases, from the double, and into the double."""
    return replicat_between(*PAIRS[request.param])


@pytest.fixture
def pg_replicat(replicat_between):
    return replicat_between()


@pytest.fixture
def seeds(request):
    option = request.config.option
    return range(option.fuzz_seed, option.fuzz_seed + option.fuzz_inputs)


@pytest.fixture
def mask_key(monkeypatch):
    monkeypatch.setenv("MASK_KEY", masks.KEY)
