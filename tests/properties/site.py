"""Plays a script's steps on two databases and a home folder, through SQL and the command line."""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile

import psycopg

from tests.properties.catalog import SECRET, is_excluded, tables
from tests.properties.dba import Dba, unequal, waits_for_decision
from tests.properties.oracle import Failure, Oracle
from tests.properties.own_objects import KINDS
from tests.support.processes import start_module
from tests.support.servers import fresh_database
from tests.yugabyte_double import Double

GROUPS = ("EXT1", "REP1")
_HANG_SECONDS = 150
"""Longer than the two minutes for which a Replicat may wait for its Extract."""
_FALSE_HEALTH_SECONDS = 30
_RED_SECONDS = 2
_MOST_ROUNDS = 6


class Database:
    """One end: PostgreSQL, or the double of a YugabyteDB release."""

    def __init__(self, stack, server_url, kind, time_zone=None):
        self.url = upstream_url = stack.enter_context(fresh_database(server_url, time_zone=time_zone))
        self.double = None
        if kind != "postgres":
            self.double = stack.enter_context(Double(upstream_url, release=kind, refresh_seconds=1))
            self.url = self.double.url
        options = {"autocommit": True, "prepare_threshold": None}
        self.reader = stack.enter_context(psycopg.connect(upstream_url, **options))
        # With a WHERE, PostgreSQL wrongly prunes the DEFAULT partition of some ranges that lie under a list.
        self.reader.execute("SET jit = off; SET timezone = UTC; SET enable_partition_pruning = off")
        self._writer = stack.enter_context(psycopg.connect(self.url, **options))
        self.tables = cache(partial(tables, self.reader))
        """Return the tables as our own last statement left them."""

    def execute(self, statements):
        """On PostgreSQL, in one transaction. Gives the server's refusal, if any."""
        self.tables.cache_clear()
        try:
            for statement in statements.split("; ") if self.double else [statements]:
                self._writer.execute(statement)
        except psycopg.Error as error:
            if self._writer.broken:
                raise
            return error.diag.message_primary
        return None

    def cut_connections(self):
        if self.double:
            self.double.cut_connections()
        self.reader.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE application_name LIKE 'yb-extract%' AND datname = current_database()"
        )


class Site(ExitStack):
    """A step is the name of one of the methods after `play`, and its arguments."""

    def __init__(self, server_url, home, guarantees):
        super().__init__()
        self._server_url, self.home, self._guarantees = server_url, home, guarantees
        self._running = {}
        self.steps, self.counts = [], Counter()

    def play(self, step):
        self.steps.append(step)
        self._log(
            f"step {len(self.steps)}: {json.dumps(step, ensure_ascii=False)[:2000]}".replace(SECRET, "")
        )
        getattr(self, step[0])(*step[1:])

    def servers(self, source, target, schema):
        self.source_end = Database(self, self._server_url, source)
        self.target_end = Database(self, self._server_url, target, "Asia/Kathmandu")
        self.callback(self._kill_all)
        self.oracle = Oracle(
            self.source_end.reader, self.target_end.reader, schema, self.home, self._guarantees
        )
        self._dba = Dba(self)
        if schema != "*":
            self.target(f"CREATE SCHEMA {schema}; SET search_path = {schema}, public")
        (self.home / "params").mkdir()
        double = self.source_end.double
        ports = double and f"GFLAGPORTS TSERVER {double.tserver_http_port}, MASTER {double.master_http_port}"
        (self.home / "server.inc").write_text(ports or "")

    def file(self, group, *lines):
        (self.home / "params" / f"{group}.prm").write_text("\n".join(lines) + "\n")

    def source(self, statements):
        if refusal := self.source_end.execute(statements):
            self._log(f"The source refused it: {refusal}")
        self.counts["refused" if refusal else "changes"] += 1
        self.oracle.note_unrecorded_types()
        if (self.home / "params" / "REP1.prm").exists():
            self.oracle.follow_source()

    def target(self, statements):
        self.target_end.execute(statements)
        self.oracle.note_premade_types()

    def filled(self):
        """Notes that the rows which the DBA has copied so far are none that the Replicat wrote."""
        query, target = "SELECT FROM ONLY {}".format, self.target_end
        self._dba.crowded |= {
            t.oid for t in tables(target.reader).values() if target.reader.execute(query(t)).rowcount
        }

    def own_row(self, place, tag, insert):
        if not self.target_end.execute(insert):
            self.oracle.expect_own_row(tuple(place), tag)
            self._dba.crowded.add(self.oracle.copy_oid(place))
            self.counts["own rows"] += 1

    def own_values(self, place):
        """Fills a column of the target's own."""
        copy = self.oracle.copy(place)
        self.target(f"ALTER TABLE {copy} ADD IF NOT EXISTS mine text")
        if not self.target_end.execute(f"UPDATE ONLY {copy} SET mine = tag"):
            self.oracle.expect_own_values(tuple(place))
            self.counts["own columns"] += 1

    def own_object(self, place, kind, name):
        if not self.target_end.execute(KINDS[kind][0].format(name=name, table=self.oracle.copy(place))):
            self.oracle.expect_own_object(tuple(place), kind, name)
            self.counts["own objects"] += 1

    def command(self, *arguments):
        with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
            process = self._launch(arguments, out, err)
            try:
                status = process.wait(_HANG_SECONDS)
            except subprocess.TimeoutExpired:
                status = None
                process.kill()
                process.wait()
            out.seek(0)
            err.seek(0)
            output, errors = out.read(), err.read()
        self._log(f"$ yb-extract {' '.join(arguments)}\n{output}{errors}exit {status}")
        if status is None:
            raise Failure("hang", f"{' '.join(arguments)} did not end: {(output + errors)[-600:]}")
        if status not in (0, 1, 2, 3) or "Traceback" in output + errors:
            raise Failure("crash", f"{' '.join(arguments)} exited {status}: {(output + errors)[-1500:]}")
        return subprocess.CompletedProcess(arguments, status, output, errors)

    def start(self, group):
        if group not in self._running:
            with (self.home / f"{group}.log").open("a") as log:
                self._running[group] = self._launch(["start", group], log, log)

    def kill(self, group):
        if process := self._running.pop(group, None):
            process.kill()
            status, log = process.wait(), (self.home / f"{group}.log").read_text()
            if status != -9 or "Traceback" in log:
                raise Failure("stop", f"{group} exited {status}: {log[-1500:]}")

    def cut(self, end):
        (self.source_end if end == "source" else self.target_end).cut_connections()

    def pause(self, seconds):
        """Lets the running groups get somewhere, so that the next step meets them at work."""
        time.sleep(seconds)

    def watch(self):
        """`info` may be green while changes are on their way, but not for good."""
        for group in GROUPS:
            self.start(group)
        last_green = last_red = time.monotonic()
        while time.monotonic() - last_green < _RED_SECONDS:
            reports = [self.report("info", group) for group in GROUPS]
            if not all(report.get("healthy") for report in reports):
                last_red = time.monotonic()
            elif any(waits_for_decision(table["reason"]) for table in reports[0]["tables"]):
                return  # as in `settle`, where `compare` must then be red
            elif not self.oracle.difference():
                self.counts["green info"] += 1
                return
            elif (last_green := time.monotonic()) - last_red > _FALSE_HEALTH_SECONDS:
                self.oracle.check_equal("info")
                return
            time.sleep(0.3)

    def compare(self):
        """With the Replicat stopped, so that the oracle sees the target that `compare` saw."""
        self.kill("REP1")
        report = self.report("compare", "REP1")
        if report.get("ok") and not any(table["rows_in_flight"] for table in report["tables"]):
            self.oracle.check_equal("compare", counts_own_rows=True)
            self.counts["green compare"] += 1
        return report

    def _has_nothing_to_compare(self, report):
        """`compare` rightly refuses once the script has dropped every table that is not excluded."""
        left = [table for table in self.source_end.tables().values() if not is_excluded(table.name)]
        return not left and "has no such table to compare" in str(report.get("errors"))

    def settle(self, own_rows):
        """Catches up, and fails unless all is green or the script itself has caused what is not.

        `own_rows` says what the DBA does about rows of their own: "move" or "replace".
        """
        for group in GROUPS:
            self.kill(group)
        for _ in range(_MOST_ROUNDS):
            runs = [self.command("start", group, "--until-caught-up") for group in GROUPS]
            stops = "".join(run.stderr + run.stdout for run in runs if run.returncode)
            # A table that only a wildcard has found may wait, if it is named. `compare` must then be red.
            if not (stops or "YBX-3005" in runs[0].stderr):
                self.oracle.check_equal("--until-caught-up")
                self.counts["green catch-up"] += 1
            self.oracle.check_kept()
            report = self.compare()
            is_green = not stops and (report.get("ok") or self._has_nothing_to_compare(report))
            if is_green or not self._dba.acts(stops, report, own_rows):
                break
        self.oracle.check_withheld()
        if not is_green:
            raise Failure("red", stops[-1500:] or json.dumps(unequal(report) or report)[:1500])
        if self.oracle.says("REP1", "DDL INCLUDE") and not (self.source_end.double or self.target_end.double):
            self.oracle.check_twin()
            self.counts["equal dumps"] += 1

    def report(self, *arguments):
        return json.loads(self.command(*arguments, "--json").stdout or "{}")

    def _launch(self, arguments, out, err):
        env = {"SOURCE": self.source_end.url, "TARGET": self.target_end.url}
        with Path(os.devnull).open() as nothing:
            arguments = [*arguments, "--home", self.home]
            return start_module("yb_extract", arguments, stdin=nothing, stdout=out, stderr=err, env=env)

    def _log(self, text):
        with (self.home / "commands.log").open("a") as log:
            print(text, file=log)

    def _kill_all(self):
        for process in self._running.values():
            process.kill()
            process.wait()
