"""What the tests of partitions, inheritance and their columns share."""

from tests.support.replicat import LOADED

TREE = """SELECT c.oid::regclass::text, pg_get_partkeydef(c.oid), pg_get_expr(relpartbound, c.oid),
              ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY 1),
              ARRAY(SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY 1)
          FROM pg_class c WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace ORDER BY 1"""
PAIR = (
    "CREATE TABLE p (id int PRIMARY KEY, a int[], b bool) PARTITION BY LIST (id)",
    *(f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n}); INSERT INTO p VALUES ({n})" for n in (1, 2)),
)
TWIN = "DDL INCLUDE ALL\nALLOW DROPTABLE, DROPCOLUMN"


def assert_same_trees(replicat):
    tables = replicat.source.sql(TREE)
    assert replicat.target.sql(TREE) == tables
    replicat.assert_equal(*(name for name, *_ in tables))


def start_with(replicat, *statements, lines="ALLOW DROPTABLE\nALLOW DROPCOLUMN", extract_lines=LOADED):
    replicat.source.sql(*statements)
    replicat.extract.register(extract_lines)
    replicat.configure(lines).sync()
