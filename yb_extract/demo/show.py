"""`yb-extract demo`: a shop is copied while its schema changes and the processes are killed."""

import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from yb_extract.demo import shop
from yb_extract.demo.postgres import ThrowawayPostgres
from yb_extract.demo.shop import Shop
from yb_extract.demo.stage import Stage

_EXTRACT = "EXTRACT EXT1\nSOURCEDB {url}\nEXTTRAIL ./dirdat/ea\nINITIALLOAD\nTABLE public.*;\n"
_REPLICAT = "REPLICAT REP1\nTARGETDB {url}\nEXTTRAIL ./dirdat/ea\nMAP public.*, TARGET public.*;\n"
_ORDERS_PER_SCENE = 300


def run_demo() -> bool:
    """Returns whether source and target agreed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up too
    with ExitStack() as cleanup:
        stage = Stage(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="yb-extract-demo-"))))
        stage.console.print("[bold]yb-extract demo.[/] A throwaway PostgreSQL stands in for YugabyteDB.")
        server = cleanup.enter_context(ThrowawayPostgres())
        cleanup.callback(stage.kill_all)
        database = cleanup.enter_context(psycopg.connect(server.url, autocommit=True))
        database.execute(shop.SCHEMA)
        database.execute("CREATE DATABASE reports")
        with Shop(server.url) as application:
            _capture(stage, application, server.url)
            _deliver(stage, application, f"{server.url.rpartition('/')[0]}/reports")
            _change_the_schema(stage, application, database)
            _add_a_table(stage, application, database)
            _crash(stage, application)
        return _prove(stage, application)


def _let_trade(stage: Stage, application: Shop) -> None:
    goal = application.transactions + _ORDERS_PER_SCENE
    stage.wait("the shop is taking orders", lambda: application.transactions >= goal)


def _capture(stage: Stage, application: Shop, url: str) -> None:
    stage.step("A shop with 20,000 customers is taking orders. Register an Extract, and start it")
    stage.write_parameters("EXT1", _EXTRACT.format(url=url))
    stage.run("register", "EXT1", lines=slice(-2, -1))
    stage.start("EXT1")
    stage.wait("loading the tables", lambda: all(stage.events("load_end", table) for table in shop.TABLES))
    _let_trade(stage, application)
    stage.run("info", "EXT1")


def _deliver(stage: Stage, application: Shop, url: str) -> None:
    stage.step("Start a Replicat. It makes the tables in an empty database, and keeps them up to date")
    stage.write_parameters("REP1", _REPLICAT.format(url=url))
    stage.start("REP1")
    _let_trade(stage, application)


def _change_the_schema(stage: Stage, application: Shop, database: psycopg.Connection) -> None:
    stage.step("Add a column. Nothing is stopped, and nobody waits")
    statement = "ALTER TABLE orders ADD currency text DEFAULT 'EUR'"
    stage.show(f"=> {statement}", "bold")
    database.execute(statement)
    stage.wait("waiting for the new layout", lambda: len(stage.events("layout", "orders")) > 1)
    _let_trade(stage, application)
    position = str(stage.events("layout", "orders")[-1].position)
    stage.run("trail", "dump", "EXT1", "--table", "orders", "--from", position, lines=slice(4))


def _add_a_table(stage: Stage, application: Shop, database: psycopg.Connection) -> None:
    stage.step("Add a table, and fill it at once. It joins by itself, with its first rows")
    stage.show(f"=> {shop.NEW_TABLE}", "bold")
    database.execute(shop.NEW_TABLE)
    stage.wait("loading the new table", lambda: stage.events("load_end", "coupons"))
    _let_trade(stage, application)
    stage.run("schema", "history", "EXT1", "coupons")


def _crash(stage: Stage, application: Shop) -> None:
    stage.step("Kill both while the orders keep coming, and start them again")
    stage.show(f"$ kill -9 {stage.kill('EXT1')} {stage.kill('REP1')}", "bold red")
    _let_trade(stage, application)
    stage.run("info")
    stage.start("EXT1")
    stage.start("REP1")
    _let_trade(stage, application)


def _prove(stage: Stage, application: Shop) -> bool:
    stage.step(f"The shop closes after {application.transactions:,} orders. Compare every row of the copy")
    for group in ("EXT1", "REP1"):
        stage.run("stop", group)
        stage.run("start", group, "--until-caught-up", lines=slice(-2, -1))
    is_whole = stage.run("trail", "verify", "EXT1")
    return stage.run("compare", "REP1", style="bold green") and is_whole
