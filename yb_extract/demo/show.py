"""`yb-extract demo`: each step runs the real command, and shows what it said."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psycopg
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from yb_extract.demo import proof, shop
from yb_extract.demo.postgres import ThrowawayPostgres
from yb_extract.demo.shop import Shop
from yb_extract.errors import Code, YbxError
from yb_extract.params.home import Home
from yb_extract.service.folder import StateFolder
from yb_extract.service.status import read_status
from yb_extract.trail import Record, TableEvent, TrailReader

_PARAMETERS = "EXTRACT EXT1\nSOURCEDB {url}\nEXTTRAIL ./dirdat/ea\nINITIALLOAD\nTABLE public.*;\n"
_STEP_SECONDS = 60
_ORDERS_PER_SCENE = 300


class _Stage:
    def __init__(self, home: Path) -> None:
        self.console = Console(highlight=False)
        self.trail = home / "dirdat" / "ea"
        self._home = home
        self._log = home / "EXT1.log"
        self._steps = count(1)
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("YB_EXTRACT_")}
        self._process: subprocess.Popen[bytes] | None = None

    def step(self, title: str) -> None:
        self.console.print(f"\n[bold cyan]{next(self._steps)}. {title}")

    def show(self, text: str, style: str = "dim") -> None:
        self.console.print(Padding(Text(text.rstrip(), style), (0, 3), expand=False))

    def _command(self, arguments: tuple[str, ...]) -> list[str]:
        self.show(f"$ yb-extract {shlex.join(arguments)}", "bold")
        return [sys.executable, "-m", "yb_extract", *arguments, "--home", str(self._home)]

    def run(self, *arguments: str, lines: slice = slice(None)) -> None:
        done = subprocess.run(self._command(arguments), capture_output=True, text=True, env=self._environment)
        if done.returncode:
            raise YbxError(
                Code.DEMO_FAILED, f"`yb-extract {arguments[0]}` failed: {done.stdout}{done.stderr}"
            )
        self.show("\n".join((done.stdout or done.stderr).splitlines()[lines]))

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command(("start", "EXT1")), stderr=log, env=self._environment
            )

    def is_streaming(self) -> bool:
        status = read_status(StateFolder(Home(self._home).state_folder("EXT1")).status)
        return bool(status and self._process and status.pid == self._process.pid and status.healthy)

    def kill(self) -> int | None:
        if self._process:
            self._process.kill()
            self._process.wait()
        return self._process.pid if self._process else None

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _STEP_SECONDS
        with self.console.status(what):
            while not condition():
                if time.monotonic() > deadline:
                    raise YbxError(
                        Code.DEMO_FAILED, f"gave up on: {what}. The log says: {self._log.read_text()}"
                    )
                time.sleep(0.1)

    def events(self, op: str, table: str) -> list[Record]:
        events = (record for record in TrailReader(self.trail) if isinstance(record, TableEvent))
        return [event for event in events if (event.op, event.layout.table) == (op, table)]

    def let_trade(self, application: Shop) -> None:
        goal = application.transactions + _ORDERS_PER_SCENE
        self.wait("the shop is taking orders", lambda: application.transactions >= goal)


def run_demo() -> bool:
    """Returns whether the trail and the tables agreed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up too
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="yb-extract-demo-")))
        stage = _Stage(home)
        stage.console.print("[bold]yb-extract demo.[/] A throwaway PostgreSQL stands in for YugabyteDB.")
        server = cleanup.enter_context(ThrowawayPostgres())
        cleanup.callback(stage.kill)
        database = cleanup.enter_context(psycopg.connect(server.url, autocommit=True))
        database.execute(shop.SCHEMA)
        (home / "params").mkdir()
        (home / "params" / "EXT1.prm").write_text(_PARAMETERS.format(url=server.url))
        with Shop(server.url) as application:
            _capture(stage, application, server.url)
            _change_the_schema(stage, application, database)
            _add_a_table(stage, application, database)
            _crash(stage, application)
        return _prove(stage, application, database)


def _capture(stage: _Stage, application: Shop, url: str) -> None:
    stage.step("A shop with 20,000 customers is taking orders. Register an Extract, and start it")
    stage.show(_PARAMETERS.format(url=url), "green")
    stage.run("register", "EXT1", lines=slice(-2, -1))
    stage.start()
    stage.wait("starting", stage.is_streaming)
    stage.wait("loading the tables", lambda: all(stage.events("load_end", table) for table in shop.TABLES))
    stage.let_trade(application)
    stage.run("info", "EXT1")


def _change_the_schema(stage: _Stage, application: Shop, database: psycopg.Connection) -> None:
    stage.step("Add a column. Nothing is stopped, and nobody waits")
    statement = "ALTER TABLE orders ADD currency text DEFAULT 'EUR'"
    stage.show(f"=> {statement}", "bold")
    database.execute(statement)
    stage.wait("waiting for the new layout", lambda: len(stage.events("layout", "orders")) > 1)
    stage.let_trade(application)
    position = str(stage.events("layout", "orders")[-1].position)
    stage.run("trail", "dump", "EXT1", "--table", "orders", "--from", position, lines=slice(4))


def _add_a_table(stage: _Stage, application: Shop, database: psycopg.Connection) -> None:
    stage.step("Add a table, and fill it at once. It joins by itself, with its first rows")
    stage.show(f"=> {shop.NEW_TABLE}", "bold")
    database.execute(shop.NEW_TABLE)
    stage.wait("loading the new table", lambda: stage.events("load_end", "coupons"))
    stage.let_trade(application)
    stage.run("schema", "history", "EXT1", "coupons")


def _crash(stage: _Stage, application: Shop) -> None:
    stage.step("Kill the Extract while the orders keep coming, and start it again")
    stage.show(f"$ kill -9 {stage.kill()}", "bold red")
    stage.let_trade(application)
    stage.run("info")
    stage.start()
    stage.wait("starting", stage.is_streaming)
    stage.let_trade(application)


def _prove(stage: _Stage, application: Shop, database: psycopg.Connection) -> bool:
    stage.step(
        f"The shop closes after {application.transactions:,} orders. Check the trail against its tables"
    )
    stage.run("stop", "EXT1")
    stage.run("start", "EXT1", "--until-caught-up", lines=slice(-2, -1))
    stage.run("trail", "verify", "EXT1")
    replayed, all_equal = proof.replay(stage.trail), True
    for table in (*shop.TABLES, "coupons"):
        rows = proof.read_table(database, table)
        is_equal = rows == replayed[table]
        all_equal &= is_equal
        counts = f"{table}: {len(rows):,} rows on the server, {len(replayed[table]):,} from the trail"
        stage.show(
            f"{counts}: {'equal' if is_equal else 'DIFFERENT'}", "bold green" if is_equal else "bold red"
        )
    return all_equal
