"""The capture loop with no server: a test writes the messages, and reads the records that come out."""

import struct
from itertools import chain
from pathlib import Path

from tests.support.trails import encode_tuple
from yb_extract.config.loader import EXTRACT, review
from yb_extract.extract.recorder import Recorder
from yb_extract.extract.schema.eligibility import Eligibility
from yb_extract.extract.schema.relation_cache import RelationCache
from yb_extract.extract.stream.capture import Capture, NeedsCatalog
from yb_extract.extract.stream.stream_checks import StreamChecks
from yb_extract.extract.table_states import TableStates
from yb_extract.fs import SpillFile
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.replication.heartbeat_table import Token
from yb_extract.postgres.replication.pgoutput import XLOG_HEADER_BYTES
from yb_extract.trail import format as fmt
from yb_extract.trail.state import Progress, Registration, SlotIdentity, SourceIdentity, TrailState


def framed(message):
    return b"w".ljust(XLOG_HEADER_BYTES, b"\0") + message


def row(kind, relation_id, *values):
    return kind + relation_id.to_bytes(4) + (b"K" if kind == b"D" else b"N") + encode_tuple(*values)


def relation(relation_id, name, *columns):
    described = b"".join(
        bytes([c == "id"]) + c.encode() + b"\0" + struct.pack(">Ii", 25, -1) for c in columns
    )
    return (
        b"R" + relation_id.to_bytes(4) + f"public\0{name}\0d".encode() + len(columns).to_bytes(2) + described
    )


class Stream:
    def __init__(self, *tables, lines="TABLE public.*;", folder=Path()):
        text = f"EXTRACT EXT1\nSOURCEDB postgresql:///shop\nEXTTRAIL ea\n{lines}"
        settings = review(text.split("\n"), Path("EXT1.prm"), Path(), "EXT1", {}, EXTRACT).valid_settings()
        registration = Registration(SourceIdentity("", "", "", 0), SlotIdentity("", ""), (), True, 0)
        state = TrailState(registration, {table.relation_id: table for table in tables})
        dialect = Dialect(150000)
        spill = SpillFile(folder / "ea", in_memory_bytes=1000) if settings.filter_tables else None
        self.recorder = Recorder(state, Progress(), spill)
        self.states = TableStates(self.recorder)
        relations = RelationCache(self.states, Eligibility(settings, dialect, state), str)
        self.relations = relations
        checks = StreamChecks(self.recorder, "EXT1", 99, Token(1, "", 1))
        self.capture = Capture(self.states, relations, checks, dialect)
        for table in tables:
            self.capture.accept(table.relation_id)
        self._lsn = 0
        self.recorder.buffer.mark_boundary(Progress())
        self.recorder.buffer.take()  # what the start wrote

    def transaction(self, *messages):
        self._lsn += 10
        begin = b"B" + struct.pack(">QqI", self._lsn, 0, 7)
        commit = b"C" + struct.pack(">xQQq", self._lsn, self._lsn + 1, 0)
        return [framed(message) for message in (begin, *messages, commit)]

    def commit(self, *messages):
        """The records that one transaction leaves."""
        feed = iter(self.transaction(*messages))
        pause = self.capture.feed(feed)
        while pause:
            if isinstance(pause, NeedsCatalog):
                self.relations.reconcile(pause.relation, None, pause.xid, is_trusted=True)
                self.capture.accept(pause.relation.relation_id)
            self.recorder.buffer.seal_full()
            pause = self.capture.feed(chain([pause.message], feed))
        blocks = self.recorder.buffer.take()
        return [record for block in blocks for record in fmt.split_records(block.content)]
