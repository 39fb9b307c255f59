"""Whatever a server sends, the capture loop writes a sound trail or stops with a code."""

import logging
import struct
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import fuzz, spoil_some
from tests.support.trails import encode_tuple, table
from yb_extract.config.home import Home
from yb_extract.config.loader import EXTRACT, load_settings
from yb_extract.errors import Code, YbxError
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.relation_cache import RelationCache
from yb_extract.extract.stream.capture import Capture, NeedsCatalog
from yb_extract.extract.stream.stream_checks import StreamChecks
from yb_extract.extract.table_states import TableStates
from yb_extract.model.row_batch import as_records
from yb_extract.model.row_codec import NOT_SENT, decode_copy_line, decode_images, encode_copy_field
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.dialects.yugabyte import Release, YugabyteDialect
from yb_extract.postgres.replication import pgoutput
from yb_extract.postgres.replication.heartbeat_table import Token
from yb_extract.postgres.replication.pgoutput import Relation, WireColumn
from yb_extract.trail.decoder import BlockDecoder
from yb_extract.trail.state import Progress, Registration, SlotIdentity, SourceIdentity, TrailState

DIALECTS = [Dialect(150000), YugabyteDialect(150012, Release((2025, 2, 0, 0)))]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.builds(
    str.__mul__, st.sampled_from("tnu\n\\é"), st.sampled_from([0, 1, 116, 127, 128, 255, 256, 29696])
)
TUPLES = st.lists(TEXT, max_size=5) | st.lists(TEXT | st.sampled_from([None, ...]), max_size=5)
OIDS = st.integers(0, 2**32 - 1)


def encode_relation(relation):
    head = f"{relation.schema}\0{relation.table}\0{relation.replica_identity}".encode()
    columns = (
        bytes([c.is_key]) + c.name.encode() + struct.pack(">xIi", c.type_oid, c.type_modifier)
        for c in relation.columns
    )
    return (
        b"R" + relation.relation_id.to_bytes(4) + head + len(relation.columns).to_bytes(2) + b"".join(columns)
    )


def relation(relation_id, name, *columns):
    described = tuple(WireColumn(column, 25, -1, column == columns[0]) for column in columns)
    return encode_relation(Relation(relation_id, "public", name, "d", described))


def transaction(lsn, *messages):
    begin, commit = struct.pack(">cQqI", b"B", lsn, lsn, 7), struct.pack(">cxQQq", b"C", lsn, lsn + 1, lsn)
    return [b"w" + bytes(24) + message for message in (begin, *messages, commit)]


def row(kind, relation_id, **tuples):
    return kind + relation_id.to_bytes(4) + b"".join(k.encode() + encode_tuple(*v) for k, v in tuples.items())


INSERT = row(b"I", 1, N=["1", "a"])
STREAM = [
    *transaction(10, relation(1, "t", "id", "v"), INSERT, row(b"I", 1, N=["2", None])),
    struct.pack(">cQq?", b"k", 15, 0, True),
    *transaction(
        20, row(b"U", 1, K=["1", None], N=["3", ...]), row(b"D", 1, O=["2", "é"]), b"Y\0\0\0\1a\0b\0"
    ),
    *transaction(30, relation(9, "heartbeat", "extract_name", "token"), row(b"U", 9, N=["EXT1", "1:run:2"])),
    *transaction(40, relation(2, "new", "id"), row(b"I", 2, N=["1"]), b"T" + struct.pack(">IxII", 2, 1, 2)),
    *transaction(50, relation(1, "t", "id", "v", "w"), row(b"U", 1, N=["3", "b", ""])),
]


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "params").mkdir()
    lines = "EXTRACT EXT1", "SOURCEDB postgresql://127.0.0.1/shop", "EXTTRAIL ./ea", "TABLE public.*;"
    (tmp_path / "params" / "EXT1.prm").write_text("\n".join(lines))
    return load_settings(Home(tmp_path), "EXT1", EXTRACT)


def capture(messages, settings, dialect=DIALECTS[0]):
    """The records that a reader would get, once the loop has had `messages` as the receiver gives them."""
    source, slot = SourceIdentity("PostgreSQL", "1", "shop", 1), SlotIdentity("s", "pgoutput")
    state = TrailState(Registration(source, slot, ("p",), True, 0), {1: table(1, "t")})
    decoder, states = BlockDecoder(state), TableStates(Recorder(state, Progress()))
    eligibility = Eligibility(settings, dialect, state)
    relations = RelationCache(states, eligibility, lambda _: "")
    checks = StreamChecks(states.recorder, "EXT1", 9, Token(1, "run", 1))
    loop, messages = Capture(states, relations, checks, dialect), iter(messages)
    while pause := loop.feed(messages):
        if isinstance(pause, NeedsCatalog):
            relations.reconcile(pause.relation, None, pause.xid, is_trusted=True)
            loop.accept(pause.relation.relation_id)
            messages = chain([pause.message], messages)
    return [
        record
        for block in states.recorder.buffer.take()
        for record in as_records(decoder.decode_items(block.content, 0, 0))
    ]


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
def test_a_spoiled_stream_gives_whole_transactions_or_a_coded_error(settings, dialect, seeds, caplog):
    caplog.set_level(logging.ERROR)

    def attempt(chance):
        is_open = False
        for record in capture(spoil_some(STREAM, chance), settings, dialect):
            if record.op in ("begin", "commit"):
                assert is_open == (record.op == "commit")
                is_open = not is_open
            elif record.op in ("insert", "update", "delete"):
                assert is_open
                assert set(record.after or ()) <= set(record.layout.column_names)
        assert not is_open

    assert [record.op for record in capture(STREAM, settings, dialect)].count("commit") == 4
    assert set(fuzz(attempt, seeds)) >= {None, Code.PROTOCOL_VIOLATION} or len(seeds) == 1


@pytest.mark.parametrize("before", [[], transaction(20)], ids=["a commit", "an empty transaction"])
def test_a_row_outside_a_transaction_is_refused_on_the_fast_path_too(settings, before):
    with pytest.raises(YbxError, match="outside a transaction"):
        capture([*STREAM[:5], *before, b"w" + bytes(24) + INSERT], settings)


@given(st.none() | TUPLES, TUPLES)
def test_tuples_come_back_as_they_were_sent(old, new):
    def decoded(values):
        return values and [NOT_SENT if value is ... else value for value in values]

    message = row(b"U", 1, N=new) if old is None else row(b"U", 1, O=old, N=new)
    assert decode_images(message) == (decoded(old), decoded(new))
    with pytest.raises(pgoutput.MALFORMED):
        decode_images(message[:-1])


@given(st.lists(st.none() | TEXT, min_size=1, max_size=5))
def test_copy_lines_come_back_as_they_were_written(values):
    line = b"\t".join(map(encode_copy_field, values))
    assert (b"\n" in line, list(decode_copy_line(line))) == (False, values)


@given(
    st.builds(
        Relation,
        OIDS,
        TEXT,
        TEXT,
        st.sampled_from("dnfic"),
        st.lists(st.builds(WireColumn, TEXT, OIDS, st.integers(-1, 2**31 - 1), st.booleans())).map(tuple),
    )
)
def test_relations_come_back_as_they_were_sent(sent):
    assert pgoutput.decode_relation(encode_relation(sent)) == sent
