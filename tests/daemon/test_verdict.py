"""What scripts and monitors are told about tables that are not right, and about a refused edit."""

import json
import time

from tests.support.monitoring import get, samples
from yb_extract.demo.postgres import free_port

LINES = "NOAUTORELOAD\nTABLE public.*;"


def test_nothing_is_green_while_a_table_is_not_live(pg_replicat):
    replicat, extract, source, port = pg_replicat, pg_replicat.extract, pg_replicat.source, free_port()
    source.sql(
        *(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in ("t", "dropped", "renamed", "out", "u"))
    )
    source.sql("CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)")
    extract.register(LINES).catch_up()
    source.sql("DROP TABLE dropped", "CREATE SCHEMA old", "ALTER TABLE renamed SET SCHEMA old")
    extract.run("table remove", "public.out", "--yes")
    assert "public.scratch is not captured" in extract.catch_up().stderr
    replicat.catch_up()

    source.sql("INSERT INTO t VALUES (1)", "ALTER TABLE t ALTER id TYPE bigint", "ALTER TABLE u DROP id")
    for group in (extract, replicat):
        said = group.catch_up(expect=3).stderr
        assert "\nYBX-6001 public.t is stale" in said
        assert "\nYBX-3005 public.u is not captured" in said
        assert said.count("\nYBX-") == 2
    noticed_at = time.time()
    extract.configure(f"{LINES}\nMETRICS {port}").start()
    least_lag = time.time() - noticed_at - 0.01
    lag = extract.wait_until(lambda: (seen := extract.status())["lag_seconds"] >= least_lag and seen)
    assert (lag["healthy"], extract.table_status("t")["behind_since"] < noticed_at) == (False, True)
    assert (get(port, "/readyz"), get(port, "/healthz")[0]) == ((503, "not ok YBX-6001\n"), 200)
    assert samples(get(port, "/metrics")[1], "healthy") == [0]

    source.sql("DROP TABLE u")
    extract.run("reload", "public.t")
    extract.wait_until(lambda: extract.status()["healthy"], "health")
    assert extract.table_status("t")["behind_since"] is None


def test_an_edit_that_the_server_refuses_changes_nothing(pg_replicat):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY)", "CREATE TABLE later (id int PRIMARY KEY)")
    extract.register("TABLE public.t;")
    assert "is not running" in extract.run("reconfigure", expect=3).stderr
    extract.start()
    replicat.start()
    for url, expected in ((f"{source.url}x", "does not exist"), (replicat.target.url, "YBX-4004")):
        assert expected in extract.configure(url=url).run("reconfigure", expect=3).stderr
    assert "TABEL" in extract.configure("TABEL a.b;").run("reconfigure", expect=2).stderr
    assert "nobody" in replicat.configure("USERID nobody").run("reconfigure", expect=3).stderr
    source.sql("INSERT INTO t VALUES (1)")
    replicat.wait_until_equal("t")
    assert (extract.status()["reconnects"], replicat.status()["reconnects"]) == (0, 0)

    assert json.loads(replicat.configure().run("reconfigure", "--json").stdout) == {"ok": True}
    extract.configure(url=f"{source.url}?connect_timeout=30").run("reconfigure")
    source.sql("INSERT INTO later VALUES (1)")
    replicat.wait_until_equal("later")


def test_a_replicat_is_not_green_without_a_table_that_its_extract_is_asked_for(pg_replicat):
    replicat, extract, source = pg_replicat, pg_replicat.extract, pg_replicat.source
    source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    extract.register("INITIALLOAD\nTABLE public.*;").catch_up()
    source.sql("CREATE TABLE named (id int)", "CREATE TABLE found (id int)", "INSERT INTO named VALUES (1)")
    extract.configure("INITIALLOAD\nTABLE public.named;\nTABLE public.*;")
    for group in (extract, replicat):
        said = group.catch_up(expect=3).stderr
        assert "\nYBX-3005 public.named is not captured" in said
        assert said.count("\nYBX-") == 1
    extract.configure("INITIALLOAD\nTABLE public.*;")
    replicat.sync()
    source.sql("ALTER TABLE named ADD PRIMARY KEY (id)")
    replicat.sync()
    replicat.assert_equal("named")
