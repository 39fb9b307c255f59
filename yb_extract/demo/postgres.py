"""A throwaway PostgreSQL server on loopback, for the demo, the tests and the benchmarks."""

import atexit
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from yb_extract.errors import Code, YbxError

BINARIES_VARIABLE = "YB_EXTRACT_PG_BIN"
_PORTS = range(20000, 32768)
_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
)


def find_binaries() -> Path:
    """Return the folder with initdb and postgres: YB_EXTRACT_PG_BIN, else the PATH, else a usual place."""
    if chosen := os.environ.get(BINARIES_VARIABLE):
        candidates = [Path(chosen)]
    else:
        candidates = [Path(found).resolve().parent] if (found := shutil.which("initdb")) else []
        for place in _USUAL_PLACES:
            candidates += sorted(Path("/").glob(place), reverse=True)
    for folder in candidates:
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    raise YbxError(
        Code.DEMO_FAILED,
        "no PostgreSQL server binaries were found",
        f"install PostgreSQL 14 or later, or set {BINARIES_VARIABLE} to the folder that holds initdb",
    )


def free_port() -> int:
    """Return a TCP port that stays free for this process, however late a server binds it or restarts.

    The kernel gives none of `_PORTS` to an outgoing connection, and the UDP port of the same number is the
    lock against other callers.
    """
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError), ExitStack() as held, socket.socket() as probe:
            held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            atexit.register(held.pop_all().close)
            return port
    raise YbxError(Code.DEMO_FAILED, f"no port from {_PORTS[0]} to {_PORTS[-1]} of 127.0.0.1 is free")


class ThrowawayPostgres:
    """A server in a temporary folder. Both are gone when the `with` block ends."""

    def __init__(self, binaries: Path | None = None, **settings: str) -> None:
        self.binaries = binaries or find_binaries()
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="yb-extract-postgres-"))
        self.data = self.folder / "data"
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": str(self.port),
            "unix_socket_directories": "",
            "wal_level": "logical",
            **settings,
        }
        # PostgreSQL refuses to run as root.
        self.account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self) -> Self:
        try:
            if self.account:
                os.chown(self.folder, self.account.pw_uid, self.account.pw_gid)
            self.run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
            with (self.data / "postgresql.conf").open("a") as configuration:
                configuration.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> None:
        self.run("pg_ctl", "start", "--wait", "--log", str(self.folder / "server.log"))

    def stop(self, mode: str = "fast") -> None:
        self.run("pg_ctl", "stop", "--wait", "--timeout", "30", "--mode", mode)

    def run(self, program: str, *arguments: str) -> None:
        try:
            subprocess.run(
                [self.binaries / program, "-D", self.data, *arguments],
                cwd=self.folder,
                user=self.account.pw_uid if self.account else None,
                group=self.account.pw_gid if self.account else None,
                extra_groups=[] if self.account else None,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                check=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            log = self.folder / "server.log"
            detail = f"{getattr(error, 'stderr', error)} {log.read_text()[-500:] if log.exists() else ''}"
            raise YbxError(Code.DEMO_FAILED, f"{program} failed: {detail.strip()}") from error
