from tests.support.capture import Stream, row
from tests.support.trails import table
from yb_extract.extract.load.window import pack_rows


def test_rows_are_counted_by_table_and_operation():
    orders, lines = table(1, "orders"), table(2, "lines")
    stream = Stream(orders, lines)
    insert, update, delete = row(b"I", 1, "1", "a"), row(b"U", 1, "1", "bb"), row(b"D", 2, "1", None)
    stream.commit(insert, insert, update, delete)
    stream.commit(insert, b"T\0\0\0\1\0\0\0\0\2")
    piece = pack_rows(2, b"1\ta\n2\tb\n")
    stream.ledger.append_loaded(lines, [piece], 2)
    none = dict.fromkeys(("insert", "update", "delete", "truncate", "load"), 0)
    assert stream.capture.counts() == {
        orders.name: none | {"insert": 3, "update": 1, "bytes": 3 * len(insert) + len(update)},
        lines.name: none | {"delete": 1, "truncate": 1, "load": 2, "bytes": len(delete) + piece.raw_bytes},
    }
