"""A "char" above 127, which PostgreSQL 11 and so YugabyteDB 2024.2 know only as a raw byte."""

import asyncio
from contextlib import closing

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.extract import run_command
from tests.support.replicat import LOADED, Replicat
from tests.support.servers import fresh_database
from tests.support.sources import Source
from yb_extract.extract.load.watermarks import WatermarkWindow, pack_rows
from yb_extract.model.chars import CHAR, escape_chars
from yb_extract.postgres.address import Address
from yb_extract.postgres.catalog.char_types import read_char_types
from yb_extract.postgres.connection import Connection
from yb_extract.targets.postgres.apply.conversion import Conversion
from yb_extract.targets.postgres.target_table import TargetColumn
from yb_extract.trail import Column

pytestmark = pytest.mark.postgres_15
TYPES = """CREATE DOMAIN flag AS "char"; CREATE TYPE single AS (c "char");
    CREATE TYPE pair AS (gone int, note text, c flag); ALTER TYPE pair DROP ATTRIBUTE gone;
    CREATE TYPE nest AS ("it's" pair[], one single, cs "char"[], n int)"""
# The texts look like a "char", like a specifier of `format`, and like the end of a field.
COLUMNS = {
    '"char"': "c",
    "flag": "c",
    '"char"[]': "ARRAY[[c, NULL], ['a', c]]",
    "flag[]": "array_fill(c::flag, '{2}', '{-1}')",
    "single[]": "ARRAY[ROW(c), NULL, ROW(NULL)]::single[]",
    "pair": r"ROW('\351', c)",
    "nest": r"""ROW(ARRAY[ROW('é%1$s "),\', c)]::pair[], ROW(c), ARRAY[c], 1)""",
}
ROWS = 'SELECT n, (n % 256 - 128)::"char" AS c FROM generate_series({}, {}) AS n'


def raw_rows(server, query):
    with server.connect() as connection:
        result = connection.execute(query).pgresult
    return [[result.get_value(row, at) for at in range(result.nfields)] for row in range(result.ntuples)]


def char_type_of(server, type_name):
    async def read():
        oid = server.value(f"SELECT '{type_name}'::regtype::oid")
        with await Connection.open(Address(conninfo_to_dict(server.url), "test", 30)) as connection:
            return (await read_char_types(connection, [oid]))[oid]

    return asyncio.run(read())


def test_both_ways_of_rewriting_agree_with_postgresql_15(source_11, postgres):
    for server in (source_11, postgres):
        server.sql(TYPES)
    for type_name, value in COLUMNS.items():
        rows = f"(SELECT ({value})::{type_name} AS v FROM ({ROWS.format(0, 255)}) r UNION ALL SELECT NULL) r"
        expected = [text for [text] in raw_rows(postgres, f"SELECT v FROM {rows}")]
        char_type = char_type_of(source_11, type_name)
        read = f"{char_type.readable('printed')}::{type_name}"
        query = (
            f"SELECT v, printed, {read} FROM (SELECT v, {char_type.printed('v')} AS printed FROM {rows}) p"
        )
        raw, printed, read_back = map(list, zip(*raw_rows(source_11, query), strict=True))

        assert [value and escape_chars(value) for value in raw] == expected
        assert printed == expected
        assert read_back == raw


@pytest.mark.parametrize("text", [b"caf\xe9", b"\xe9\xe9", b"{caf\xe9}", b"(" * 2000 + b"\xe9" + b")" * 2000])
def test_other_bytes_are_not_taken_for_a_char(text):
    assert escape_chars(text) == text


def bytes_in(server, table):
    """The rows, whichever way the server prints a "char"."""
    rows = raw_rows(server, f"SELECT * FROM {table}")
    return sorted([escape_chars(value) for value in row] for row in rows)


@pytest.mark.parametrize(("old_source", "old_target"), [(True, False), (False, True), (True, True)])
def test_every_char_arrives_unchanged(
    postgres, postgres_11_url, source_11, extract_on, old_source, old_target
):
    with fresh_database(postgres_11_url) as url, closing(Source(url)) as target_11:
        source, target = source_11 if old_source else postgres, target_11 if old_target else postgres
        replicat = Replicat(extract_on(source), target)
        columns = ", ".join(f"v{number} {name}" for number, name in enumerate(COLUMNS))
        values = ", ".join(f"({value})::{name}" for name, value in COLUMNS.items())
        replicat.on_both(TYPES, f"CREATE TABLE t (n int PRIMARY KEY, {columns})")
        insert = f"INSERT INTO t SELECT n, {values.replace('{', '{{').replace('}', '}}')} FROM ({ROWS}) r"

        source.sql(insert.format(0, 255))
        replicat.extract.register(LOADED)
        replicat.sync()
        source.sql(
            insert.format(256, 511), "UPDATE t SET v0 = v0 WHERE n = 5; " * 2, "DELETE FROM t WHERE n = 2"
        )
        replicat.sync()
        assert bytes_in(target, "t") == bytes_in(source, "t")
        replicat.run("compare")

        target.sql('UPDATE t SET v0 = (-2)::"char", v5.c = (-3)::"char" WHERE n = 3')
        [table] = replicat.report("compare", expect=1)["tables"]
        assert [row["columns"] for row in table["differences"]] == [["v0", "v5"]]
        replicat.extract.run("reload", "public.t")
        replicat.sync()
        assert bytes_in(target, "t") == bytes_in(source, "t")


def test_readers_get_a_raw_char_as_text(source_11, extract_on):
    source_11.sql(TYPES, 'CREATE TABLE t (n int PRIMARY KEY, c "char", p pair, note text)')
    source_11.sql("INSERT INTO t VALUES (1, (-23)::\"char\", ROW('é', (-1)::\"char\"), E'\\t')")
    extract = extract_on(source_11).register(LOADED)
    extract.catch_up()
    source_11.sql("UPDATE t SET n = 1")
    extract.catch_up()
    [loaded], [updated] = extract.records("load"), extract.records("update")
    assert updated.after == loaded.after
    assert loaded.after == {"n": "1", "c": r"\351", "p": r'(é,"\\377")', "note": "\t"}
    assert r'"c":"\\351"' in run_command("trail", "dump", extract.trail, "--json").stdout.replace(" ", "")


def test_a_character_of_several_bytes_is_not_cut_to_a_char(postgres):
    """That is how PostgreSQL 14 sends the byte 0xe9 from a database in LATIN1."""
    column = Column("c", CHAR, -1, '"char"')
    there = TargetColumn(2, "c", *['"char"'] * 3, CHAR, None, *[False] * 5, None)
    conversion = Conversion(column, there)
    changes = f"SELECT {conversion.changes('v')} FROM unnest(ARRAY['é', 'e', '\\351']) AS v"
    assert conversion.needs_check
    assert postgres.sql(changes) == [(True,), (False,), (False,)]


def test_a_key_of_chars_is_read_in_pages(postgres_11_url, source_11, extract_on):
    with fresh_database(postgres_11_url) as url, closing(Source(url)) as target:
        replicat = Replicat(extract_on(source_11), target)
        table = 'CREATE TABLE t (h "char", c "char", p pair, v int, PRIMARY KEY (h, c, p))'
        replicat.on_both(TYPES, table)
        source_11.sql(
            f"""INSERT INTO t SELECT (n % 2 - 2)::"char", (n % 7 - 3)::"char", ROW(n, c)::pair, 0
                FROM ({ROWS.format(1, 2200)}) r"""
        )
        replicat.extract.register(f"LOADOPTIONS CHUNKKILOBYTES 16\n{LOADED}")
        replicat.sync()
        source_11.sql("UPDATE t SET v = 1 WHERE (p).note = '9'", "DELETE FROM t WHERE (p).note = '10'")
        replicat.sync()
        assert bytes_in(target, "t") == bytes_in(source_11, "t")
        replicat.run("compare")

        target.sql("UPDATE t SET v = 2 WHERE (p).note = '14'")
        [compared] = replicat.report("compare", expect=1)["tables"]
        key = {"h": r"\376", "c": r"\375", "p": r'(14,"\\216")'}
        assert [row["key"] for row in compared["differences"]] == [key]
        replicat.extract.run("reload", "public.t")
        replicat.extract.catch_up()
        replicat.launch("--until-caught-up", program="tests.support.small_steps").wait_for_exit(0)
        assert bytes_in(target, "t") == bytes_in(source_11, "t")


def test_a_change_between_watermarks_finds_its_row_by_a_raw_char():
    window = WatermarkWindow()
    window.replace([r"\351"])
    window.update([r"\352"], [r"\352", "new"])
    payload, taken_out = window.replay(1, pack_rows(1, b"\xe9\told\n\xea\told\n"), [0], [0])
    assert (payload, taken_out) == (pack_rows(1, b"\\\\352\tnew\n"), 1)
