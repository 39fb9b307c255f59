"""Stores what this version writes, for every later version to open."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import msgspec

from tests.releases.documents import DOCUMENTS
from tests.releases.stored_names import stored_names
from tests.support.extract import Extract
from tests.support.replicat import LOADED, Replicat
from tests.support.servers import fresh_database, quick_postgres
from tests.support.sources import Source
from yb_extract import __version__
from yb_extract.targets.kafka.position import SavedMaps, SavedPosition
from yb_extract.trail import TrailReader

FOLDER = Path(__file__).parent / __version__
TABLES = ("accounts", "items", "log")
KEYS = {"TRAIL_KEY": "33" * 32, "MASK_KEY": "44" * 32}
FEATURE_MAPS = """MAP public.*, TARGET public.*;
MAP public.orders, TARGET public.orders;
MAP public.orders, TARGET public.history, INSERTALLRECORDS;
MAP public.orders, TARGET public.all_time, SOFTDELETE (gone);
MAP public.orders, TARGET public.big, WHERE (qty > 1), COLMAP (USEDEFAULTS, twice = 2 * qty);"""
SLOW = "LOADOPTIONS CHUNKKILOBYTES 1, ROWSPERSECOND 10, CONNECTIONS 2\n"


def write_history(replicat):
    """Every kind of record, and then a stop in the middle of a first load and of a reload."""
    source, extract = replicat.source, replicat.extract
    source.sql(
        "CREATE TABLE accounts (id int PRIMARY KEY, owner text UNIQUE, body text, gone int)",
        "ALTER TABLE accounts ALTER body SET STORAGE EXTERNAL",
        "INSERT INTO accounts SELECT g, 'größe ' || g, E'a\\tb' FROM generate_series(1, 150) g",
        "CREATE TABLE log (note text); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES ('a')",
    )
    extract.register(LOADED).catch_up()
    source.sql(
        "UPDATE accounts SET body = repeat('x', 2100) WHERE id = 1; UPDATE accounts SET id = 0 WHERE id = 1",
        "DELETE FROM accounts WHERE id = 2; TRUNCATE log; INSERT INTO log VALUES ('b'), ('b'), (NULL)",
        "ALTER TABLE accounts ADD tier int DEFAULT 5, DROP gone; ALTER TABLE accounts RENAME owner TO name",
    )
    replicat.sync()
    replicat.on_both(
        "CREATE TABLE items (id int PRIMARY KEY, name text); CREATE INDEX by_name ON items (name)"
    )
    source.sql("INSERT INTO items SELECT g, 'item' || g FROM generate_series(1, 60) g")
    extract.run("reload", "public.accounts")
    loaded = len(extract.records("load", table="accounts"))
    extract.configure(SLOW + LOADED).start()
    extract.wait_for_records(loaded + 1, "load", table="accounts")
    extract.wait_for_records(1, "load", table="items")
    extract.stop()
    said = replicat.catch_up(expect=3).stderr
    assert all(f"a load of public.{table}" in said for table in ("accounts", "items")), said
    source.sql("UPDATE items SET name = NULL WHERE id % 7 = 0; UPDATE accounts SET tier = 6 WHERE id < 5")
    extract.configure(LOADED).catch_up()
    extract.run("reload", "public.log")
    reader = TrailReader(extract.trail, name="audit")
    reader.save(next(record.position for record in reader if record.op == "commit"))


def store_pair(replicat, binaries, folder):
    """Store the home and a dump of the target, with nothing of this machine in them."""
    home, source = replicat.home, replicat.source
    shutil.copytree(home, folder / "home", ignore=shutil.ignore_patterns("*.log", "*lock"))
    for path in [*folder.glob("home/params/*"), *folder.glob("home/dirchk/*/*.json")]:
        text = path.read_text().replace(source.url, "?SOURCE").replace(replicat.target.url, "?TARGET")
        path.write_text(text.replace(f"{home}/", ""))
    command = [binaries / "pg_dump", "--inserts", "--no-owner", "--no-tablespaces", replicat.target.url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    dump = re.sub(r"^(--|\\|SET |SELECT ).*\n|^\n", "", dump, flags=re.MULTILINE)
    (folder / "target.sql").write_text(dump.replace(f"'{socket.gethostname()}'", "'localhost'"))


def record_loads(replicat, binaries):
    write_history(replicat)
    store_pair(replicat, binaries, FOLDER)
    (FOLDER / "records.jsonl").write_text(replicat.extract.run("trail dump", "--format", "json").stdout)
    maps = SavedMaps([("public.*", "public.*", ("id",))], ["public.tmp*"])
    tables = [("public", "a", "stale", "why")], [("public", "b", "why")]
    saved = SavedPosition("0" * 32, "000000001:000000000300:0000002", "debezium", "1" * 32, maps, *tables)
    (FOLDER / "kafka-position.json").write_bytes(msgspec.json.encode(saved) + b"\n")
    (FOLDER / "names.json").write_text(json.dumps(stored_names(DOCUMENTS), indent=0) + "\n")
    rows = {table: replicat.source.rows(table) for table in TABLES}
    (FOLDER / "rows.json").write_text(json.dumps(rows, ensure_ascii=False) + "\n")


def record_features(replicat, binaries):
    """An encrypted trail with a mask, and a twin with derived copies that has yet to apply its end."""
    source, extract, folder = replicat.source, replicat.extract, FOLDER / "features"
    source.sql(
        "CREATE TYPE mood AS ENUM ('new', 'paid')",
        "CREATE TABLE orders (id int PRIMARY KEY, state mood, qty int, email text, body text)",
        "ALTER TABLE orders ALTER body SET STORAGE EXTERNAL",
        "INSERT INTO orders SELECT g, 'new', g, 'e' || g, repeat('x', 2100 / g) FROM generate_series(1, 3) g",
        "CREATE VIEW paid AS SELECT id FROM orders WHERE state = 'paid'",
    )
    lines = "INITIALLOAD\nDDL INCLUDE ALL\nENCRYPTTRAIL KEY ?TRAIL_KEY\nMASKKEY ?MASK_KEY\n"
    extract.register(f"{lines}TABLE public.orders, MASK (email = HASH);")
    replicat.configure("DDL INCLUDE ALL\nDECRYPTTRAIL KEY ?TRAIL_KEY", FEATURE_MAPS).sync()
    source.sql("DELETE FROM orders WHERE id = 2", "ALTER TABLE orders RENAME qty TO amount")
    replicat.sync()
    source.sql(
        "ALTER TYPE mood ADD VALUE 'sent'",
        "UPDATE orders SET amount = 5, state = 'paid' WHERE id = 1",
        "UPDATE orders SET id = 4, state = 'sent' WHERE id = 3",
        "CREATE OR REPLACE VIEW paid AS SELECT id FROM orders WHERE state <> 'new'",
    )
    extract.catch_up()
    store_pair(replicat, binaries, folder)
    replicat.catch_up()
    replicat.run("compare")
    rows = {table: replicat.target.rows(table) for table in ("orders", "history", "all_time", "big", "paid")}
    (folder / "rows.json").write_text(json.dumps(rows) + "\n")


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    os.environ.update(KEYS)
    for record in (record_loads, record_features):
        with (
            quick_postgres() as server,
            fresh_database(server.url) as source_url,
            fresh_database(server.url) as target_url,
            tempfile.TemporaryDirectory() as scratch,
        ):
            made = Replicat(Extract(Path(scratch), Source(source_url)), Source(target_url))
            try:
                record(made, server.binaries)
            finally:
                made.extract.kill()
