"""The trail has the source's structure, as of each catalog reading."""

from tests.support.leaks import is_on_disk
from tests.support.structures import structure_of
from yb_extract.model.structure import Kind
from yb_extract.replicat.batching import Batcher
from yb_extract.trail import TrailReader


def items(path):
    return [item for block in TrailReader(path).items_by_block(with_structure=True) for item in block]


def recorded(extract):
    return [item.structure for item in items(extract.trail) if item.op == "structure"][-1]


def named(structure, name):
    [found] = (subject for subject in structure if subject.name == name)
    return found


def test_the_structure_follows_ddl_and_comes_before_the_layouts(source, extract):
    source.sql("CREATE TABLE t (id serial PRIMARY KEY, a int CONSTRAINT small CHECK (a < 9))")
    extract.register()
    first = recorded(extract)
    assert (first.objects, first.is_current, first.has_left_out) == (
        structure_of(source).objects,
        True,
        False,
    )
    source.sql("ALTER TABLE t DROP CONSTRAINT small", "CREATE TABLE u (id int PRIMARY KEY REFERENCES t)")
    extract.catch_up()
    extract.catch_up()
    second = recorded(extract)
    assert second.objects == structure_of(source).objects
    assert second.has_dropped(first, named(first, "small"))
    events = [item.op for item in items(extract.trail) if item.op in ("structure", "layout")]
    assert events[:4] == ["structure", "layout", "structure", "layout"]
    assert events.count("structure") == 2
    assert "structure" not in {record.op for record in TrailReader(extract.trail)}
    announced = next(TrailReader(extract.files()[-1]).items_by_block(with_structure=True))
    [batch] = Batcher().split(announced)
    assert (batch.items[-1].structure, batch.stands_alone) == (first, True)

    extract.run("unregister", "--yes")
    source.sql("DROP TABLE u", "CREATE TABLE u (id int PRIMARY KEY)")
    third = recorded(extract.register())
    assert third.generation == second.generation + 1
    assert [o.name for o in second if third.has_dropped(second, o)] == ["u_id_fkey"]


def test_what_is_left_out_is_not_recorded(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE vault (id serial PRIMARY KEY, code text DEFAULT 'hush')",
        "CREATE TABLE p (id int PRIMARY KEY REFERENCES vault, pin text DEFAULT 'hush' CHECK (pin <> 'hush'))"
        " PARTITION BY RANGE (id)",
        "CREATE TABLE p1 PARTITION OF p DEFAULT",
        "CREATE INDEX ON p (id) WHERE pin = 'hush'",
        "COMMENT ON COLUMN p.pin IS 'hush'",
        "CREATE VIEW v AS SELECT id FROM vault WHERE code = 'hush'",
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS $$SELECT id FROM Vault WHERE code = 'hush'$$",
        "CREATE TABLE later (id int PRIMARY KEY, n int DEFAULT 7)",
    )
    lines = "TABLE public.*;\nTABLE public.p1, COLSEXCEPT (pin);\nTABLEEXCLUDE public.vault"
    first = recorded(pg_extract.register(lines))
    assert first.has_left_out
    assert sorted(name for _, name in first.tables) == ["later", "p", "p1"]
    assert not {Kind.FOREIGN_KEY, Kind.SEQUENCE, Kind.VIEW, Kind.FUNCTION} & {o.kind for o in first}
    postgres.sql(
        "ALTER TABLE vault RENAME TO safe",
        "ALTER TABLE p RENAME pin TO pun",
        "CREATE TABLE twin (LIKE safe INCLUDING ALL)",
    )
    pg_extract.configure(f"{lines}\nTABLEEXCLUDE public.later").catch_up()
    second = recorded(pg_extract)
    assert sorted(name for _, name in second.tables) == ["p", "p1"]
    assert not any(second.has_dropped(first, subject) for subject in first)
    assert not is_on_disk("hush", pg_extract.home)


def test_a_lock_neither_stalls_the_reading_nor_passes_for_a_drop(postgres, pg_extract):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY CHECK (id > 0))", "CREATE VIEW v AS SELECT id FROM t")
    first = recorded(pg_extract.register())
    postgres.sql("CREATE INDEX new ON t (id)", "CREATE TYPE mood AS ENUM ('glad')")
    with postgres.connect(autocommit=False) as migration:
        migration.execute("LOCK t")
        pg_extract.start()
        pg_extract.wait_until(lambda: recorded(pg_extract) != first)
        locked = recorded(pg_extract)
        assert (locked.is_current, named(locked, "mood").kind) == (False, Kind.ENUM)
        assert first.objects.items() <= locked.objects.items()
    pg_extract.wait_until(lambda: recorded(pg_extract).is_current)
    assert recorded(pg_extract).objects == structure_of(postgres).objects


def test_a_structure_that_cannot_be_read_does_not_stop_the_capture(postgres, pg_extract):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)")
    first = recorded(pg_extract.register())
    postgres.sql("ALTER FUNCTION pg_get_partkeydef RENAME TO missing", "INSERT INTO t VALUES (1)")
    assert "cannot read the source's structure" in pg_extract.catch_up().output
    pg_extract.assert_equal("t")
    assert (recorded(pg_extract).objects, recorded(pg_extract).is_current) == (first.objects, False)


def test_a_function_stays_out_when_its_table_and_its_column_get_other_names(postgres, pg_extract):
    postgres.sql(
        "CREATE TABLE p (id int PRIMARY KEY, pin text)",
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS $$SELECT id FROM p WHERE pin = 'hush'$$",
    )
    pg_extract.register("TABLE public.*, COLSEXCEPT (pin);")
    postgres.sql("ALTER TABLE p RENAME pin TO pun", "ALTER TABLE p RENAME TO q")
    pg_extract.catch_up()
    assert list(recorded(pg_extract).tables) == [("public", "q")]
    assert not is_on_disk("hush", pg_extract.home)


def test_so_does_one_that_is_first_seen_after_its_table_s_rename(postgres, pg_extract):
    postgres.sql("CREATE TABLE p (id int PRIMARY KEY, pin text)")
    pg_extract.register("TABLE public.*, COLSEXCEPT (pin);")
    postgres.sql(
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS $$SELECT id FROM p WHERE pin = 'hush'$$",
        "ALTER TABLE p RENAME TO q",
    )
    pg_extract.catch_up()
    assert list(recorded(pg_extract).tables) == [("public", "q")]
    assert not is_on_disk("hush", pg_extract.home)


def test_what_serves_only_the_excluded_is_not_recorded(postgres, pg_extract):
    postgres.sql(
        "CREATE TYPE illness AS ENUM ('a'); CREATE DOMAIN pin AS text DEFAULT 'hush'",
        "CREATE TYPE shared AS ENUM ('a'); CREATE TYPE unused AS ENUM ('a'); CREATE TYPE named AS ENUM ('a')",
        "CREATE TYPE inner_ AS ENUM ('a'); CREATE TYPE outer_ AS (i inner_)",
        "CREATE TABLE vault (id int PRIMARY KEY, p pin, s shared, o outer_, n named)",
        "CREATE TABLE t (id int PRIMARY KEY, secret illness[], s shared)",
        "CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$SELECT 'a'::named::text$$",
        "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.p := 'hush'; END$$",
        "CREATE TRIGGER fill BEFORE INSERT ON vault FOR EACH ROW EXECUTE PROCEDURE fill()",
        "CREATE VIEW seen AS TABLE vault",
        "CREATE FUNCTION g() RETURNS int LANGUAGE sql AS $$SELECT id FROM seen WHERE p = 'hush'$$",
        "CREATE POLICY everybody ON t USING (true)",
        "CREATE POLICY but ON t AS RESTRICTIVE USING (id IN (SELECT id FROM vault))",
    )
    lines = "TABLE public.*;\nTABLE public.t, COLSEXCEPT (secret);\nTABLEEXCLUDE public.vault"
    kinds = (Kind.ENUM, Kind.DOMAIN, Kind.COMPOSITE, Kind.FUNCTION, Kind.POLICY)
    names = {o.name for o in recorded(pg_extract.register(lines)) if o.kind in kinds}
    assert names == {"shared", "unused", "named", "f"}
    assert not is_on_disk("hush", pg_extract.home)
