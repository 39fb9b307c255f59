"""A value arrives as the source has it, or the Replicat stops."""

import json
from contextlib import closing

import pytest

from tests.support.replicat import LOADED, Replicat
from tests.support.sources import Source
from yb_extract.formats.debezium import Debezium
from yb_extract.formats.messages import TableFormat
from yb_extract.formats.plain import plain_document
from yb_extract.formats.typed import typed
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.target_table import TargetColumn
from yb_extract.trail import Column

# The source's type, the target's, a value that fits, and one that the target would change.
CONVERSIONS = [
    ("numeric(10,4)", "numeric(10,2)", "1.25", "1.2345"),
    ("numeric", "numeric(10,2)", "1.5", "1.005"),
    ("numeric(10,2)", "int", "7", "7.5"),
    ("numeric", "float8", "0.1", "0.12345678901234567891"),
    ("bigint", "real", "16777216", "100000010"),
    ("float8", "real", "0.5", "0.1"),
    ("float8", "numeric(6,2)", "0.1", "0.125"),
    ("timestamp", "date", "2020-01-02", "2020-01-02 03:04"),
    ("timestamptz", "timestamptz(0)", "2020-01-02 03:04:05+02", "2020-01-02 03:04:05.6"),
    ("timestamptz", "timestamp", "infinity", "2020-01-02 03:04+02"),
    ("tstzrange", "tsrange", "empty", "[2020-01-02 03:04+02,)"),
    ("interval", "interval day", "3 days", "3 days 04:00"),
    ("text", "varchar(3)", "ab ", "abc "),
    ("text", "char(3)", "ab", "abc  "),
    ("text", "int", "7", "007"),
    ("numeric[]", "numeric(4,1)[]", "{1.5,NULL}", "{1.5,1.55}"),
    ("price", "price", "1.25", "1.2345"),
    ("price[]", "price[]", "{1.2500}", "{1.2345}"),
    ("ratio", "real", "0.5", "0.1"),
    ("json", "jsonb", '{"b":{"a": "\\":"},  "a":1}', '{"b": {"a": 1, "a": 2}}'),
]


def discarded(replicat):
    path = replicat.home / "dirrpt" / "REP1.dsc"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("")
    return sorted(int(line["after"]["id"]) for line in lines)


def test_a_value_that_its_column_would_change_is_refused_on_every_path(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql("CREATE DOMAIN ratio AS float8")
    for side, (server, scale) in enumerate(((source, 4), (target, 2))):
        columns = ", ".join(f"c{n} {types[side]}" for n, types in enumerate(CONVERSIONS))
        server.sql(
            f"CREATE DOMAIN price AS numeric(10,{scale}); CREATE TABLE t (id int PRIMARY KEY, {columns})"
        )

    def insert(first):
        """Returns the ids of the rows that do not fit."""
        for n, (_, _, fitting, changed) in enumerate(CONVERSIONS):
            source.sql(
                f"INSERT INTO t (id, c{n}) VALUES ({first + n}, '{changed}'), (-{first + n}, '{fitting}')"
            )
        return list(range(first, first + len(CONVERSIONS)))

    loaded = insert(100)
    replicat.extract.register(LOADED)
    assert "which would change the value" in replicat.sync(expect=3).stderr
    assert replicat.run("check").stdout.count("so a value that it would change is refused") == len(
        CONVERSIONS
    )

    replicat.configure("REPERROR (DEFAULT, DISCARD)").catch_up(expect=3)
    assert discarded(replicat) == loaded
    streamed = insert(200)
    source.sql("UPDATE t SET c0 = 9.999 WHERE id = -100")
    replicat.sync(expect=3)
    assert discarded(replicat) == [-100, *streamed]

    target.sql("INSERT INTO t (id, c0) VALUES (100, 1.23)")  # as it would be rounded
    replicat.configure("REPERROR (DEFAULT, DISCARD)\nALLOW REPLACEROWS").extract.run("reload", "public.t")
    replicat.sync(expect=3)
    assert discarded(replicat) == [-100, *loaded, *streamed]
    assert target.value("SELECT count(*) FROM t WHERE id < 0") == 2 * len(CONVERSIONS)

    replicat.configure("ALLOW ROUNDING, REPLACEROWS").extract.run("reload", "public.t")
    insert(300)
    replicat.sync()
    assert target.value("SELECT count(*) FROM t") == 6 * len(CONVERSIONS)
    assert target.sql("SELECT max(c0)::text, max(c2) FROM t WHERE id > 0") == [("1.23", 8)]


def test_a_composite_or_a_range_is_not_trusted_by_its_name(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    for server, number, time, real in ((source, "", "", "float8"), (target, "(5,1)", "(0)", "real")):
        server.sql(
            f"CREATE DOMAIN amount AS numeric{number}; CREATE TYPE span AS RANGE (subtype = amount)",
            f"CREATE TYPE parts AS (n amount, at timestamp{time}, f {real}, d float8, note text)",
            "CREATE DOMAIN wrapped AS parts",
            "CREATE TABLE t (id int PRIMARY KEY, one parts, many parts[], within wrapped, span span)",
        )
    fitting = """'(1.5,2020-01-02,0.5,0.1,"a, \\\\ ""b")'::parts"""
    changed = [
        ("one", "'(1.25,,,,)'"),
        ("one", "'(,,0.123456789012,,)'"),
        ("many", "ARRAY['(,2020-01-02 03:04:05.6,,,)'::parts]"),
        ("within", "'(1.25,,,,)'"),
        ("span", "'[1.25,2.0)'"),
    ]

    def insert(first):
        source.sql(f"INSERT INTO t VALUES (-{first}, {fitting}, ARRAY[{fitting}], {fitting}, '[1.5,2.0)')")
        for row, (column, value) in enumerate(changed, first):
            source.sql(f"INSERT INTO t (id, {column}) VALUES ({row}, {value})")
        return list(range(first, first + len(changed)))

    refused = insert(100)
    replicat.extract.register(LOADED)
    assert "define public.parts and the types in it as the source does" in replicat.sync(expect=3).stderr
    refused += insert(200)
    replicat.configure("REPERROR (DEFAULT, DISCARD)").sync(expect=3)
    assert discarded(replicat) == refused
    replicat.extract.run("reload", "public.t")
    replicat.sync(expect=3)
    assert discarded(replicat) == refused
    assert target.sql("SELECT id FROM t ORDER BY id") == [(-200,), (-100,)]


def test_a_float_in_a_composite_may_be_spelled_as_any_release_does(pg_replicat):
    postgres = pg_replicat.target
    postgres.sql("SET extra_float_digits = 3")
    postgres.sql("CREATE TYPE pair AS (r real, d float8)")
    name = "public.pair"
    column = TargetColumn(
        1, "c", name, name, name, 0, None, *[False] * 5, None, inner_types=("float4", "float8")
    )
    changes = Conversion(Column("c", 0, -1, name), column).changes
    kept = [
        "(0.1,0.1)",
        "(0.100000001,0.100000000000000006)",
        "(NaN,1.00000000000000005e+300)",
        "(1e+30,-1e-07)",
    ]
    for text in [*kept, "(0.123456789,)", "(0.1000000001,)", "(,0.1000000000000000000001)", "(007,)"]:
        assert postgres.value("SELECT " + changes(f"'{text}'::text")) == (text not in kept), text


def test_copy_refuses_too_and_a_rounded_key_finds_no_other_row(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql("CREATE TABLE t (id numeric PRIMARY KEY, v text)")
    target.sql("CREATE TABLE t (id numeric(9,0) PRIMARY KEY, v text)")
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql("INSERT INTO t SELECT g + (g / 300) * 0.2 FROM generate_series(1, 300) g")
    assert "(id='300.2')" in replicat.sync(expect=3).stderr

    source.sql("UPDATE t SET v = 'found' WHERE id > 300")
    replicat.configure("ALLOW ROUNDING").sync()
    assert target.value("SELECT v FROM t WHERE id = 300") == "found"
    source.sql("INSERT INTO t VALUES (1.2)", "DELETE FROM t WHERE id = 1.2")
    replicat.configure("REPERROR (DEFAULT, DISCARD)").sync(expect=3)
    assert target.value("SELECT count(*) FROM t") == 300


def test_a_column_that_becomes_narrow_or_was_made_so_in_advance_rounds_nothing(replicat):
    source, target = replicat.source, replicat.target
    source.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric); INSERT INTO t VALUES (1, 1)")
    replicat.extract.register(LOADED).start()
    replicat.start().wait_until_equal("t")
    target.sql("ALTER TABLE t ADD later numeric(9,0)", "ALTER TABLE t ALTER n TYPE numeric(9,0)")
    source.sql("INSERT INTO t VALUES (2, 1.5)")
    assert "column n is numeric(9,0), which would change the value" in replicat.wait_for_exit(3)

    target.sql("ALTER TABLE t ALTER n TYPE numeric")
    source.sql("ALTER TABLE t ADD later numeric DEFAULT 0.5", "INSERT INTO t VALUES (3, 3, 3)")
    assert "for its old rows column later is numeric(9,0)" in replicat.catch_up(expect=3).stderr
    target.sql("ALTER TABLE t ALTER later TYPE numeric")
    replicat.start().wait_until_equal("t")


def test_a_new_type_does_not_round_rows_that_no_load_brings_back(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(9,4)); INSERT INTO t VALUES (1, 1.2345), (2, 2)"
    )
    replicat.extract.register(f"IGNOREDELETES\n{LOADED}")
    replicat.sync()
    source.sql("DELETE FROM t WHERE id = 1", "ALTER TABLE t ALTER n TYPE numeric(9,2)")
    assert "that its new type, numeric(9,2), would change" in replicat.sync(expect=3).stderr
    assert target.value("SELECT min(n)::text FROM t") == "1.2345"

    replicat.configure("ALLOW ROUNDING").sync()
    assert target.value("SELECT min(n)::text FROM t") == "1.23"


@pytest.mark.newer_target
def test_a_generated_column_gets_the_values_of_a_source_that_stores_them(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    generated = "(id int PRIMARY KEY, n int, big text, g int GENERATED ALWAYS AS (n * 2) STORED)"
    replicat.on_both(f"CREATE TABLE t {generated}")
    source.sql(
        "CREATE TABLE plain (id int PRIMARY KEY, n int, big text, g int)",
        "ALTER TABLE plain ALTER big SET STORAGE EXTERNAL",
        "INSERT INTO t VALUES (1, 10); INSERT INTO plain VALUES (1, 10, repeat('not sent', 999), 20)",
    )
    target.sql(f"CREATE TABLE plain {generated}")
    replicat.extract.register(LOADED)
    replicat.sync()
    source.sql("ALTER TABLE t ALTER g DROP EXPRESSION", "UPDATE t SET g = 7; UPDATE plain SET n = 1, g = 2")
    replicat.sync()
    replicat.assert_equal("t", "plain")

    source.sql("INSERT INTO plain VALUES (2, 1, '', 3)", "UPDATE plain SET g = 7 WHERE id = 1")
    refusal = "the target generates another value for column g"
    assert refusal in replicat.sync(expect=3).stderr
    replicat.configure("REPERROR (DEFAULT, DISCARD)").catch_up(expect=3)
    assert discarded(replicat) == [1, 2]
    replicat.configure().extract.run("reload", "public.plain")
    assert refusal in replicat.sync(expect=3).stderr
    target.sql("ALTER TABLE plain ALTER g DROP EXPRESSION")
    replicat.sync()
    replicat.assert_equal("plain")


def test_a_target_name_that_the_server_would_cut_is_a_stop(pg_replicat):
    replicat, stem = pg_replicat, "é" * 30 + "x"
    for last in "12":
        replicat.source.sql(f'CREATE TABLE "{stem}{last}" (id int PRIMARY KEY)')
        replicat.source.sql(f'INSERT INTO "{stem}{last}" VALUES ({last})')
    replicat.extract.register(LOADED)
    for target in ("public.old_*", f"{'s' * 58}*.*"):
        replicat.configure(maps=f"MAP public.*, TARGET {target};")
        assert "limit for a name is 63 bytes" in replicat.sync(expect=3).stderr
        assert "limit for a name is 63 bytes" in replicat.run("check", expect=1).stdout
    replicat.configure(maps="MAP public.*, TARGET public.o*;").sync()
    assert replicat.target.rows(f"o{stem}2") == [{"id": "2"}]


@pytest.mark.parametrize("lines", ["", "HANDLECOLLISIONS"])
def test_rows_that_share_the_keycols_of_a_map_all_arrive(pg_replicat, lines):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(
        "CREATE TABLE t (k int, v text); INSERT INTO t VALUES (1, 'a'), (1, 'b')",
        "CREATE TABLE later (k int NOT NULL UNIQUE, v text); INSERT INTO later VALUES (1, 'a')",
        "ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE later REPLICA IDENTITY FULL",
    )
    replicat.extract.register(LOADED)
    replicat.configure(lines, "MAP *.*, TARGET *.*, KEYCOLS (k);").sync()
    replicat.assert_equal("t")
    source.sql("DELETE FROM t WHERE v = 'a'")
    source.sql("ALTER TABLE later DROP CONSTRAINT later_k_key; INSERT INTO later VALUES (1, 'b')")
    if not lines:
        assert "reload public.later" in replicat.sync(expect=3).stderr
        replicat.extract.run("reload", "public.later")
    replicat.extract.start()
    replicat.start().wait_until_equal("t", "later")


def test_keys_are_matched_by_the_operator_of_their_index(pg_replicat):
    replicat, source, target = pg_replicat, pg_replicat.source, pg_replicat.target
    replicat.on_both(
        "CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext; CREATE EXTENSION ltree SCHEMA ext",
        "CREATE DOMAIN mail AS ext.citext; CREATE TYPE mood AS ENUM ('a', 'b')",
    )
    keys = {"int": "int", "varchar": "varchar", "mail": "mail", "ext.ltree": "ext.ltree", "mood": "mood"}
    keys |= {"jsonb": "json", "text": "ext.citext"}
    target.sql("CREATE SCHEMA a")
    for n, (ours, theirs) in enumerate(keys.items()):
        one, other = {"int": "12", "jsonb": "12", "text": "aA"}.get(ours, "ab")
        source.sql(f"CREATE TABLE t{n} (id {ours} PRIMARY KEY, v text)")
        source.sql(f"INSERT INTO t{n} VALUES ('{one}', 'one'), ('{other}', 'other')")
        target.sql(
            f"CREATE TABLE t{n} (id {theirs} {'PRIMARY KEY' * (ours == theirs)}, v text)",
            f"CREATE FUNCTION a.yes({theirs}, {theirs}) RETURNS bool LANGUAGE sql AS 'SELECT true'",
            f"CREATE OPERATOR a.= (LEFTARG = {theirs}, RIGHTARG = {theirs}, PROCEDURE = a.yes)",
        )
    replicat.extract.register(LOADED)
    replicat.sync()
    tables = [f"t{n}" for n in range(len(keys))]
    for table in tables:
        source.sql(f"UPDATE {table} SET v = 'new' WHERE v = 'one'", f"DELETE FROM {table} WHERE v = 'other'")
    replicat.sync()
    replicat.assert_equal(*tables)


def test_a_partial_update_that_finds_no_row_gets_its_table_loaded(pg_replicat):
    replicat, source = pg_replicat, pg_replicat.source
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
        "INSERT INTO t VALUES (1, 1, repeat('not sent', 999))",
    )
    replicat.extract.register(LOADED)
    replicat.configure("HANDLECOLLISIONS").sync()
    replicat.target.sql("DELETE FROM t")
    source.sql("UPDATE t SET n = 2")
    replicat.extract.start()
    replicat.start().wait_until_equal("t")
    assert "a partial update found no row" in replicat.log


def test_money_has_the_amount_of_its_source_for_every_reader(extract_on, yen_postgres):
    source = yen_postgres
    source.sql(
        "CREATE DATABASE copy",
        "ALTER DATABASE copy SET lc_monetary = 'C'",
        "CREATE TABLE t (id int PRIMARY KEY, price money, prices money[])",
        "INSERT INTO t VALUES (1, 1234, '{5,-123456}')",
    )
    with closing(Source(f"{source.url.rpartition('/')[0]}/copy")) as target:
        replicat = Replicat(extract_on(source).register(LOADED), target)
        fix = """ALTER DATABASE "copy" SET lc_monetary = 'ja_JP.UTF-8'"""
        assert fix in replicat.sync(expect=3).stderr
        target.sql(fix)
        replicat.sync()
        replicat.run("compare")

    [change] = replicat.extract.records("load")
    assert plain_document(change)["after"] == {"id": "1", "price": "$1234", "prices": '{$5,"-$123456"}'}
    assert typed(change.layout, change.after)["price"] == "$1234"
    form = Debezium("shop", "shop", with_schemas=False)
    form.enter(None)
    form.set_clock(0)
    [message] = TableFormat(form, change.layout, ("id",), "topic").messages(change)
    assert json.loads(message.value)["after"] == {"id": 1, "price": "1234", "prices": ["5", "-123456"]}
