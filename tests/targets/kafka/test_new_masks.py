"""After a new mask or exclusion, no key's last message has the values that it hides."""

import json
import shutil
import signal

import pytest

from tests.support.masks import KEYED
from tests.support.waiting import wait_for
from tests.targets.kafka.consumer import table_by_key, table_from
from tests.targets.kafka.test_compare import produce, report
from tests.targets.kafka.test_whole_rows import load_as_asked

pytestmark = pytest.mark.xdist_group("kafka")
TABLE = "CREATE TABLE t (id text PRIMARY KEY, card text, n float8)"
ROWS = "INSERT INTO t VALUES ('a', 'secret', 1e-7), ('b', 'secret', 1e-7)"
KEEPING = "INITIALLOAD\nIGNOREDELETES\nTABLE public.t{};"
MASKED = ", MASK (card = 'x')"


def last_messages(replicat):
    """What compaction would leave, in the order of the keys."""
    last = {(json.dumps(m.key), m.partition): m.value for m in replicat.read("t")}
    return {key: value for key, value in sorted(last.items()) if value and "__truncate" not in key[0]}


def hide(extract, replicat, parameters, expect=0):
    extract.configure(parameters).catch_up()
    replicat.catch_up(expect=(0, 3))
    extract.catch_up()
    return replicat.catch_up(expect=expect)


@pytest.mark.parametrize(
    ("lines", "hiding"),
    [
        ("FORMAT DEBEZIUM", MASKED),
        ("FORMAT DEBEZIUM SCHEMAS", ", COLSEXCEPT (card)"),
        ("FORMAT GOLDENGATE\nPARTIALROWS", MASKED),
    ],
    ids=["mask", "exclusion", "partial"],
)
def test_a_kept_row_is_sent_again_without_the_value(postgres, pg_extract, replicat, lines, hiding):
    postgres.sql(TABLE, ROWS)
    pg_extract.register(KEEPING.format("")).catch_up()
    postgres.sql("UPDATE t SET card = 'secret too'", "DELETE FROM t WHERE id = 'b'")
    pg_extract.catch_up()
    replicat.configure(f"{lines}\nTOPICOPTIONS PARTITIONS 2").catch_up()
    hide(pg_extract, replicat, KEEPING.format(hiding))
    assert "secret" not in str(last_messages(replicat))
    present, kept = (value.get("payload", value)["after"] for value in last_messages(replicat).values())
    assert present.get("card") == ("x" if hiding == MASKED else None)
    assert kept == {"id": "b", "card": None, "n": present["n"]}
    assert report(replicat)["tables"][0]["rows_kept"] == 1


def test_renamed_and_computed_columns_lose_it_and_the_others_stay(postgres, pg_extract, replicat):
    postgres.sql(TABLE, ROWS)
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    maps = "IGNOREDELETES\nMAP public.t, TARGET public.t, COLMAP (USEDEFAULTS, more = @STRCAT (card, '!'));"
    replicat.configure(maps=maps).catch_up()
    postgres.sql(
        "DELETE FROM t WHERE id = 'b'", "ALTER TABLE t RENAME card TO pan; ALTER TABLE t RENAME n TO m"
    )
    hide(pg_extract, replicat, "INITIALLOAD\nTABLE public.t;")
    hide(pg_extract, replicat, "INITIALLOAD\nTABLE public.t, MASK (pan = 'x');")
    present, kept = sorted(table_by_key(replicat.read("t")), key=lambda row: row["id"])
    assert present["more"] == "x!"
    assert kept == {"id": "b", "card": None, "n": "1e-07", "more": None}


def test_a_mask_that_shows_no_less_leaves_kept_rows_alone(postgres, pg_extract, replicat):
    postgres.sql(TABLE, ROWS)
    pg_extract.register(KEEPING.format(", MASK (card = LAST 2)")).catch_up()
    replicat.catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'b'")
    hide(pg_extract, replicat, KEEPING.format(", MASK (card = LAST 3)"))
    assert {row["id"]: row["card"].lstrip("*") for row in table_from(replicat.read("t"))} == {
        "a": "ret",
        "b": "et",
    }


@pytest.mark.parametrize("columns", ["", ", COLMAP (id = @STRCAT (id, '!'))"], ids=["copied", "computed"])
def test_a_key_that_is_masked_gets_a_tombstone(postgres, pg_extract, replicat, mask_key, columns):
    postgres.sql(TABLE, "INSERT INTO t VALUES ('secret 1'), ('secret 2')")
    pg_extract.register(KEEPING.format("")).catch_up()
    replicat.configure(maps=f"MAP public.t, TARGET public.t{columns};").catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'secret 2'")
    hide(pg_extract, replicat, f"{KEYED}\n" + KEEPING.format(", MASK (id = HASH)"))
    assert len(last_messages(replicat)) == 1
    assert "secret" not in str(last_messages(replicat))


def test_a_value_that_no_message_can_withdraw_is_not_green(postgres, pg_extract, replicat, broker):
    postgres.sql(TABLE, "INSERT INTO t SELECT g, 'secret' FROM generate_series(1, 9) g")
    pg_extract.register("INITIALLOAD\nTABLE public.t;").catch_up()
    replicat.configure("TOPICOPTIONS PARTITIONS 1").catch_up()
    broker.add_partitions(topic := replicat.topic("t"), 2)
    stop = hide(pg_extract, replicat, f"INITIALLOAD\nTABLE public.t{MASKED};", expect=3)
    assert "delete the topic" in stop.output
    assert "delete the topic" in str(report(replicat, expect=1))
    broker.admin.delete_topics([topic])[topic].result()
    wait_for(lambda: topic not in broker.topics(), "the topic to go")
    load_as_asked(pg_extract, replicat)
    assert report(replicat)["ok"]
    assert "secret" not in str(replicat.read("t"))


def test_the_work_outlasts_a_crash(postgres, pg_extract, replicat):
    postgres.sql(TABLE, ROWS)
    pg_extract.register(KEEPING.format("")).catch_up()
    replicat.catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'b'")
    pg_extract.configure(KEEPING.format(MASKED)).catch_up()
    replicat.launch("--until-caught-up", program="tests.targets.kafka.dying_before_withdrawal")
    replicat.wait_for_exit(-signal.SIGKILL)
    assert "secret" in str(last_messages(replicat))
    assert "catch up" in str(report(replicat, expect=1))
    replicat.catch_up()
    assert [row["card"] for row in table_by_key(replicat.read("t"))] == ["x", None]


def test_a_position_without_exposures_takes_the_masks_from_the_trail(postgres, pg_extract, replicat, broker):
    postgres.sql(TABLE, ROWS)
    pg_extract.register(KEEPING.format(MASKED)).catch_up()
    replicat.catch_up()
    topic = f"{replicat.prefix}-position-rep1"
    saved = broker.read(topic)[-1].value
    del saved["exposures"]
    produce(broker, topic, ("position", saved))
    postgres.sql("DELETE FROM t WHERE id = 'b'")
    hide(pg_extract, replicat, KEEPING.format(", MASK (card = 'x', n = NULL)"))
    assert table_by_key(replicat.read("t")) == [{"id": id, "card": "x", "n": None} for id in "ab"]


@pytest.mark.parametrize("hiding", [MASKED, ", MASK (id = HASH)"], ids=["value", "key"])
def test_a_mask_that_comes_with_a_new_trail(postgres, pg_extract, replicat, mask_key, hiding):
    postgres.sql(TABLE, "INSERT INTO t SELECT g, 'x' FROM generate_series(1, 500) g")
    pg_extract.register(KEEPING.format("")).catch_up()
    row = "'b', 'secret'" if hiding == MASKED else "'secret', 'x'"
    postgres.sql(f"INSERT INTO t VALUES ({row})", "DELETE FROM t")
    pg_extract.catch_up()
    replicat.catch_up()
    for group in replicat, pg_extract:
        group.run("unregister", "--yes")
    for folder in "dirdat", "dirchk":
        shutil.rmtree(pg_extract.home / folder, ignore_errors=True)
    postgres.sql("INSERT INTO t VALUES ('a', 'x')")
    pg_extract.register(parameters := f"{KEYED}\n" + KEEPING.format(hiding))
    hide(pg_extract, replicat, parameters)
    assert "secret" not in str(last_messages(replicat))
    assert [value["after"]["card"] for value in last_messages(replicat).values()] == ["x"]


def merged_cards(replicat):
    """Each key's `card`, for a consumer that keeps the values that a message lacks."""
    rows, deleted = {}, {}
    for key, value, _, headers in replicat.read("t"):
        if value and value.get("after"):
            unsent = value.get("source", {}).get("unsent") or ()
            earlier = deleted if "__debezium.oldkey" in headers else rows.get(key["id"], {})
            rows[key["id"]] = earlier | {n: v for n, v in value["after"].items() if n not in unsent}
        elif value:
            deleted = rows.pop(key["id"])
    return {id: row["card"] and row["card"][-2:] for id, row in rows.items()}


@pytest.mark.parametrize("form", ["GOLDENGATE", "DEBEZIUM"])
def test_a_value_that_the_last_update_left_out(postgres, pg_extract, replicat, form):
    postgres.sql(TABLE, "ALTER TABLE t ALTER card SET STORAGE EXTERNAL")
    postgres.sql("INSERT INTO t SELECT g, repeat('secret', 2000) FROM generate_series(1, 5) g")
    pg_extract.register(KEEPING.format("")).catch_up()
    postgres.sql("UPDATE t SET n = 1", "DELETE FROM t WHERE id = '1'")
    pg_extract.catch_up()
    replicat.configure(f"FORMAT {form}\nPARTIALROWS").catch_up()
    postgres.sql(
        "UPDATE t SET n = 2, id = replace(id, '3', 'moved')", "DELETE FROM t WHERE id IN ('2', 'moved')"
    )
    pg_extract.configure(KEEPING.format(", MASK (card = LAST 1)")).catch_up()
    postgres.sql("UPDATE t SET n = 3, id = replace(id, '5', 'live')")
    pg_extract.catch_up()
    replicat.catch_up()
    assert merged_cards(replicat) == {"1": None, "2": None, "moved": None, "4": "*t", "live": "*t"}
    assert report(replicat)["ok"]


@pytest.mark.parametrize("lists", [", COLS (id, card)", ", MASK (extra = NULL)"], ids=["left out", "masked"])
def test_a_column_that_is_hidden_from_its_start_withdraws_nothing(postgres, pg_extract, replicat, lists):
    postgres.sql(TABLE, ROWS)
    pg_extract.register(KEEPING.format("")).catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'b'", "ALTER TABLE t DROP n", "UPDATE t SET card = 'c'")
    hide(pg_extract, replicat, KEEPING.format(""))
    postgres.sql("ALTER TABLE t ADD extra int", "UPDATE t SET card = 'd'")
    hide(pg_extract, replicat, KEEPING.format(lists))
    pg_extract.run("reload", "public.t")
    hide(pg_extract, replicat, KEEPING.format(lists))
    assert {"id": "b", "card": "secret", "n": "1e-07"} in table_by_key(replicat.read("t"))


RENAME = "ALTER TABLE t RENAME {} TO {};".format
NEW_TABLE = (
    "DROP TABLE t; CREATE TABLE t (id text PRIMARY KEY, pan text); INSERT INTO t VALUES ('a', 'secret')"
)


@pytest.mark.parametrize(
    ("ddl", "masked", "columns"),
    [
        (RENAME("card", "pan"), "pan", ""),
        (RENAME("card", "aside") + RENAME("note", "card") + RENAME("aside", "note"), "note", ""),
        (RENAME("card", "pan"), "pan", ", COLMAP (id = id, pan = @STRCAT ({}, ''))"),
        (NEW_TABLE, "pan", ""),
    ],
    ids=["renamed", "swapped", "computed", "replaced"],
)
def test_a_column_that_got_its_name_outside_the_capture(postgres, pg_extract, replicat, ddl, masked, columns):
    other, maps = "\nTABLE public.o;", f"MAP public.t, TARGET public.t{columns};"
    postgres.sql(TABLE, ROWS, "ALTER TABLE t ADD note text", "CREATE TABLE o (id int PRIMARY KEY)")
    pg_extract.register(KEEPING.format("") + other).catch_up()
    replicat.configure(maps=maps.format("card")).catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'b'")
    hide(pg_extract, replicat, f"INITIALLOAD\nIGNOREDELETES{other}", expect=(0, 3))
    assert "secret" in str(last_messages(replicat))
    postgres.sql(ddl)
    replicat.configure(maps=maps.format(masked))
    hide(pg_extract, replicat, KEEPING.format(f", MASK ({masked} = 'x')") + other)
    assert "secret" not in str(last_messages(replicat))
    assert next(iter(last_messages(replicat).values()))["after"][masked] == "x"


def test_kept_rows_outlast_a_time_outside_the_capture(postgres, pg_extract, replicat):
    other = "\nTABLE public.o;"
    postgres.sql(TABLE, ROWS, "CREATE TABLE o (id int PRIMARY KEY)")
    pg_extract.register(KEEPING.format("") + other).catch_up()
    replicat.configure().catch_up()
    postgres.sql("DELETE FROM t WHERE id = 'b'")
    hide(pg_extract, replicat, f"INITIALLOAD\nIGNOREDELETES{other}", expect=(0, 3))
    hide(pg_extract, replicat, KEEPING.format("") + other)
    assert sorted(row["id"] for row in table_from(replicat.read("t"))) == ["a", "b"]
