"""`init`, `start all`, `stop all` and `status`: from two URLs to a copy that is watched."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.support.extract import Extract, run_command
from tests.support.replicat import Replicat
from tests.support.servers import login_role
from tests.support.waiting import wait_for
from yb_extract.cli.app import _COMMANDS

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text)", "INSERT INTO t (v) VALUES ('a')"


class NewHome:
    def __init__(self, path, source, target):
        self.path, self.source, self.target = path, source, target

    def run(self, *arguments, **options):
        return run_command(*arguments, "--home", self.path, **options)

    def init(self, *more, source=None, target=None, **options):
        urls = "--source", source or self.source.url, "--target", target or self.target.url
        return self.run("init", *urls, *more, **options)

    def files(self):
        return {path.name: path.read_text() for path in self.path.glob("params/*")}

    def is_well(self):
        return json.loads(self.run("status", "--json", expect=(0, 1)).stdout)["ok"]


@pytest.fixture
def home(pg_replicat, tmp_path):
    pg_replicat.source.sql(*TABLE)
    return NewHome(tmp_path / "new", pg_replicat.source, pg_replicat.target)


def test_two_urls_lead_to_a_cut_over(home):
    done = home.init("--migrate", "--yes")
    assert "public (1): t" in done.stderr
    assert done.stdout.endswith("EXT1 is registered.\nNext: yb-extract start all\n")
    assert max(len(line) for text in home.files().values() for line in text.splitlines()) <= 80
    log = home.run("start", "all", "--until-caught-up").stderr
    assert re.search("^REP1  .* REP1 has caught up$", log, re.MULTILINE)
    assert "WARNING" not in log
    home.run("cutover", "REP1", "--yes", "--quiet-seconds", "0")
    assert home.target.value("INSERT INTO t (v) VALUES ('b') RETURNING id") == 2
    assert "is there already" in home.init("--yes", expect=2).stderr


def test_init_writes_no_password_and_registers_only_if_told_to(home):
    _, url = login_role(home.source, "SUPERUSER")
    with_password = re.sub(r"//([^:@]+)(:[^@]*)?@", r"//\1:s3cr%27et@", url)
    done = home.init(source=with_password, stdin="n\n")
    assert "s3cr" not in done.output + "".join(home.files().values())
    assert "set SOURCEDB_PASSWORD" in done.stdout
    assert home.source.sql("SELECT 1 FROM pg_replication_slots WHERE database = current_database()") == []
    home.run("register", "EXT1", env={"SOURCEDB_PASSWORD": "s3cr'et"})


def test_init_can_be_repeated_until_a_file_is_edited(home):
    assert home.init(stdin="n\n").stdout.endswith("Next: yb-extract register EXT1\n")
    files = home.files()
    home.init("--yes", target=f"{home.target.url}_other", expect=2)
    for _ in range(2):
        assert home.init("--yes").stdout.endswith("EXT1 is registered.\nNext: yb-extract start all\n")
    assert home.files() == files
    (home.path / "params" / "EXT1.prm").write_text("-- mine")
    assert "EXT1.prm is there already" in " ".join(home.init("--yes", expect=2).stderr.split())
    assert (home.path / "params" / "EXT1.prm").read_text() == "-- mine"


@pytest.mark.parametrize("side", ["source", "target"])
def test_init_leaves_nothing_if_a_server_cannot_be_reached(home, side):
    said = home.init("--yes", expect=3, **{side: f"{home.source.url}_not_there"}).stderr
    assert "does not exist" in said
    assert home.files() == {}


def test_start_all_runs_until_stop_all_and_status_follows(home):
    home.init("--yes")
    said = home.run("status", expect=1).stdout
    assert "EXT1  FAULT  YBX-2011 it is not running" in said
    assert "Fix: `yb-extract start REP1`" in said
    command = [sys.executable, "-m", "yb_extract", "start", "all", "--home", home.path]
    with (home.path / "log").open("w") as log, subprocess.Popen(command, stderr=log) as running:
        try:
            wait_for(home.is_well)
            assert re.fullmatch(r"EXT1  ok .* tables: 1\nREP1  ok .* tables: 1\n", home.run("status").stdout)
            assert "it lags" in home.run("status", "rep1", "--max-lag", "0s", expect=1).stdout
            assert json.loads(home.run("info", "EXT1", "--json").stdout)["slot_retained_bytes"] > 0
            home.source.sql("CREATE TABLE late (id int PRIMARY KEY)", "INSERT INTO late VALUES (1)")
            wait_for(lambda: Replicat(Extract(home.path, home.source), home.target).is_equal("late"))
            assert "WARNING" not in (home.path / "log").read_text()

            home.target.sql("INSERT INTO t VALUES (2, 'in the way')")
            home.source.sql("INSERT INTO t VALUES (2, 'b')")
            wait_for(lambda: "REP1  FAULT  YBX-7001" in home.run("status", expect=(0, 1)).stdout)
            said = home.run("status", expect=1).stdout
            assert max(map(len, said.splitlines())) <= 80
            assert "Fix: if somebody else wrote the target's row" in said
            home.run("status", "EXT1")
            assert home.run("stop", "all").stdout == "EXT1 has stopped.\nREP1 is not running.\n"
            assert running.wait(30) == 3
        finally:
            running.send_signal(signal.SIGTERM)


def test_catching_up_together_gives_the_extracts_verdict_too(home):
    home.init("--yes")
    with (home.path / "params" / "EXT1.prm").open("a") as file:
        file.write("TABLE public.misspelt;\n")
    assert "public.misspelt" in home.run("start", "all", "--until-caught-up", expect=3).stderr
    assert home.target.rows("t") == home.source.rows("t")


def test_an_empty_home_is_not_well(tmp_path):
    for command in (["status"], ["start", "all"], ["stop", "all"]):
        assert "yb-extract init" in run_command(*command, "--home", tmp_path, expect=2).stderr


def test_a_command_says_which_kind_of_group_it_wants(home):
    home.init("--yes")
    assert "is an Extract, and this command is for a Replicat" in home.run("compare", "EXT1", expect=2).stderr
    assert f"SOURCEDB {home.source.url}\n" in home.run("check", "EXT1", "--offline").stdout


def test_table_add_says_when_no_map_takes_the_table(pg_replicat):
    pg_replicat.source.sql(
        *TABLE, "CREATE TABLE u (id int PRIMARY KEY)", "CREATE TABLE w (LIKE u INCLUDING ALL)"
    )
    pg_replicat.extract.register("TABLE public.t;")
    pg_replicat.configure(maps="MAP public.t, TARGET public.t;\nMAP public.w, TARGET public.w;")
    said = pg_replicat.extract.run("table add", "public.u", "public.w").stderr
    assert re.findall(r"No MAP of REP1 takes (\S+)\.\n", said) == ["public.u"]


def test_help_fits_a_terminal_and_shows_flags_as_flags():
    for command in ["", "trail", *(path.split(".")[1] for path in _COMMANDS)]:
        said = run_command(*command.split(), "--help", env={"COLUMNS": "80"}).stdout
        assert "bool>" not in said
        assert max(map(len, said.splitlines())) <= 80
