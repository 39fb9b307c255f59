"""Whole rows against a model of the source, without a server."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.rowstore.model import ModelSource
from tests.support.trails import encode_tuple, table, writing
from yb_extract.errors import Code, TransientError, YbxError
from yb_extract.model.mask import Mask
from yb_extract.rowstore import DamagedStore, RowStore, WholeRows, whole_rows
from yb_extract.rowstore import store as store_module
from yb_extract.trail import Boundary, Change, Column, ColumnChange, TrailReader
from yb_extract.trail.format import encode_load
from yb_extract.trail.state import TableUpdate

ADDED_GAP = "its whole rows are not known"


def changes(records):
    return [(r.op, r.before, r.after) for r in records if isinstance(r, Change)]


def follow(records):
    """Each table's state and rows, for a consumer that replaces whole rows and moves renamed copies."""
    copies, moving = {}, {}
    for record in records:
        if isinstance(record, Boundary):
            continue
        name = record.layout.qualified_name
        copy = copies.setdefault(name, {"state": "live", "rows": {}})
        if isinstance(record, Change):
            if record.before:
                copy["rows"].pop(record.before["id"], None)
            if record.after:
                copy["rows"][record.after["id"]] = record.after
        elif record.renamed_to:
            moving[name] = copies.pop(name)
        elif record.renamed_from:
            copies[name] = moving.pop(record.renamed_from, copy)
        elif record.op == "layout":
            for change, row in ((c, row) for c in record.layout.changes for row in copy["rows"].values()):
                if change.kind == "add":
                    row[change.column] = change.old_rows
                    copy["state"] = "stale" if change.old_rows_unknown else copy["state"]
                elif change.kind == "drop":
                    del row[change.column]
                elif change.kind == "rename":
                    row[change.column] = row.pop(change.was)
        elif record.op in ("truncate", "load_begin"):
            copy["rows"], copy["state"] = {}, "loading" if record.op == "load_begin" else copy["state"]
            copy["is_filled"] = True
        else:
            copy["state"] = "live" if (record.op, copy["state"]) == ("load_end", "loading") else "stale"
    return copies


@pytest.fixture(params=[False, True], ids=["usual", "little-memory"])
def memory(request, monkeypatch):
    for module in (store_module, whole_rows) if request.param else ():
        monkeypatch.setattr(module, "MOST_BYTES", 200)


@pytest.mark.parametrize("with_gaps", [False, True])
def test_every_row_is_the_sources_and_every_live_copy_is_right(tmp_path, with_gaps, memory):
    proven = 0
    for seed in range(12):
        source = ModelSource(tmp_path / f"t{seed}x", seed, with_gaps=with_gaps).write(120)
        raw = [r.position for r in TrailReader(tmp_path / f"t{seed}x") if isinstance(r, Change)]
        truth = dict(zip(raw, source.changes, strict=True))
        records = list(TrailReader(tmp_path / f"t{seed}x", whole_rows=True))
        whole = [record for record in records if isinstance(record, Change)]
        assert changes(whole) == [truth[record.position] for record in whole], seed
        assert [r.position for r in records] == sorted({r.position for r in records}), seed
        assert with_gaps or not [record for record in records if record.op == "gap"], seed
        copies = follow(records)
        for model in source.tables:
            copy = copies[model.layout.qualified_name]
            if not with_gaps or (copy["state"] == "live" and copy.get("is_filled")):
                assert copy["rows"] == {row[1]: model.named(row) for row in model.rows}, seed
                proven += 1
    assert proven > 24


def test_a_reader_that_starts_anywhere_gets_the_same_rows(tmp_path):
    source = ModelSource(tmp_path / "ea", 1, file_bytes=8000).write(150)
    everything = list(TrailReader(tmp_path / "ea", whole_rows=True))
    assert everything[-1].position.sequence > 2
    for start in source.random.sample(range(len(everything)), 12):
        at, rest = everything[start].position, everything[start:]
        assert changes(TrailReader(tmp_path / "ea", at=at, whole_rows=True)) == changes(rest)
        TrailReader(tmp_path / "ea", name="audit").save(at)
        assert changes(TrailReader(tmp_path / "ea", name="audit", whole_rows=True)) == changes(rest[1:])
    second = list(TrailReader(tmp_path / "ea000000001", whole_rows=True))
    shown = {r.position for r in second if r.op != "gap"}  # a table that is loading begins with a gap
    assert changes(second) == changes(record for record in everything if record.position in shown)
    assert any(r.op == "update" and r.layout.replica_identity != "f" for r in second)


class Story:
    """A trail of one table, written a record at a time."""

    def __init__(self, scribe, described):
        self.scribe, self.table, self._number = scribe, described, 0

    def event(self, op, is_empty=False, is_optional=False, **layout):
        state = {"load_begin": "loading", "gap": "stale"}.get(op, "live")
        self.table = replace(self.table, layout=replace(self.table.layout, **layout), state=state)
        self.scribe.buffer.update(TableUpdate(op, self.table, 0, is_empty, is_optional))

    def load(self, text):
        self.scribe.buffer.append(encode_load(2, text.encode() + b"\n"))

    def row(self, kind, *values, old=()):
        tuples = b"K" + encode_tuple(*old) if old else b""
        self.scribe.buffer.append(
            kind + b"\0\0\0\2" + tuples + (b"N" + encode_tuple(*values) if values else b"")
        )


@pytest.fixture
def story(tmp_path):
    with writing(tmp_path / "ea") as scribe:
        told = Story(scribe, table(2, "s", columns=("id", "a", "b")))

        def read(**options):
            scribe.buffer.mark_boundary(scribe.buffer.progress)
            scribe.flush()
            return [
                r for r in TrailReader(tmp_path / "ea", whole_rows=True, **options) if r.layout.table == "s"
            ]

        told.read = read
        yield told


def test_a_table_without_a_load_gets_one_gap_and_no_rows_until_it_has_one(story):
    story.event("layout")
    story.row(b"I", "1", "a", "b")
    story.row(b"U", "1", "x", ...)
    story.event("load_begin", is_optional=True)
    story.row(b"U", "1", "y", ...)
    story.load("1\ty\tb")
    story.event("load_end")
    story.row(b"D", old=("1", None, None))
    _, gap, begin, _, _, deleted = story.read()
    assert (gap.op, gap.state, gap.cause) == ("gap", "stale", "missed_changes")
    assert gap.reason == f"{ADDED_GAP} until it is loaded: the trail has no load of it before here"
    assert not begin.is_optional, "a reader that skipped this load would lack the update"
    assert deleted.before == {"id": "1", "a": "y", "b": "b"}
    assert story.read(after=gap.position)[0].op == "gap"


@pytest.mark.parametrize("is_optional", [False, True])
def test_a_reload_of_a_known_table_leaves_no_change_out(story, is_optional):
    story.event("layout", is_empty=True)
    story.row(b"I", "1", "a", "b")
    story.event("load_begin", is_optional=is_optional)
    story.row(b"U", "1", "x", ...)
    *_, begin, updated = story.read()
    assert (begin.is_optional, updated.after) == (is_optional, {"id": "1", "a": "x", "b": "b"})


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda story: story.row(b"U", "2", "x", "y"), "IGNOREINSERTS"),
        (lambda story: story.row(b"D", old=("2", None, None)), "IGNOREINSERTS"),
        (lambda story: story.row(b"U", ..., "x", "y"), "without its key"),
        (lambda story: story.row(b"I", "2", ..., "y"), "without all of its values"),
        (
            lambda story: (story.event("layout", replica_identity="f"), story.row(b"U", "1", "x", "y")),
            "values",
        ),
        (lambda story: (story.event("layout", key=("b",)), story.row(b"U", "1", "x", "b")), "apart"),
    ],
)
def test_a_row_is_never_made_up(story, change, why):
    story.event("layout", is_empty=True)
    story.row(b"I", "1", "a", "b")
    story.row(b"I", "3", "kept although the source has deleted it", "b")
    change(story)
    *earlier, gap = story.read()
    assert [op for op, _, _ in changes(earlier)] == ["insert", "insert"]
    assert gap.op == "gap"
    assert why in gap.reason


@pytest.mark.parametrize(
    ("type_name", "loaded", "streamed", "other"),
    [
        ("numeric", "1.50", "1.5", "15"),
        ("numeric(4,1)", "10.0", "10", "1"),
        ("character(3)", "a  ", "a", " a"),
    ],
)
def test_a_key_is_found_under_another_padding(story, type_name, loaded, streamed, other):
    story.event("load_begin", columns=(Column("id", 0, -1, type_name, 1), *story.table.layout.columns[1:]))
    story.load(f"{loaded}\ta\tb\n{other}\tc\td")
    story.event("load_end")
    story.row(b"U", streamed, "x", ...)
    updated = story.read()[-1]
    assert (*updated.before.values(), *updated.after.values()) == (loaded, "a", "b", streamed, "x", "b")


def test_a_raw_char_is_not_taken_for_null(story):
    story.event("load_begin", columns=(*story.table.layout.columns[:2], Column("b", 18, -1, '"char"', 3)))
    story.scribe.buffer.append(encode_load(2, b"1\ta\t\xff\n"))
    story.row(b"U", "1", "x", ...)
    assert story.read()[-1].after["b"] == "\\377"


def fill(path, trail):
    with closing(RowStore(path)) as store:
        rows = WholeRows(store, lambda *_: True)
        for items in TrailReader(trail, after=rows.state.position).items_by_block():
            list(rows.complete(items))
        rows.commit()
        return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


def test_an_excluded_column_leaves_the_files(story, tmp_path):
    story.event("layout", is_empty=True)
    for number in range(300):
        story.row(b"I", str(number), "a", "secret" * number * 5)
        story.row(b"U", str(number), ..., "secret" * number * 4)
    story.read()
    assert b"secret" in fill(tmp_path / "rows.db", tmp_path / "ea")
    assert (tmp_path / "rows.db").stat().st_mode & 0o077 == 0
    excluded = (ColumnChange("drop", "b", is_excluded=True),)
    story.event("layout", columns=story.table.layout.columns[:2], changes=excluded)
    story.read()
    left = fill(tmp_path / "rows.db", tmp_path / "ea")
    assert b"secret" not in left
    assert len(left) < 30_000


def test_a_row_with_an_erased_value_is_partial_until_it_is_written(story, tmp_path):
    story.event("layout", is_empty=True)
    story.row(b"I", "1", "a", "secret")
    *others, last = story.table.layout.columns
    story.event("layout", columns=(*others, replace(last, mask=Mask("LAST", "1"))))
    for values in (("x", ...), ("y", "*t"), ("z", ...)):
        story.row(b"U", "1", *values)
    story.read()
    with closing(RowStore(tmp_path / "rows.db")) as store:
        rows = WholeRows(store, lambda *_: True, keeps_partial_rows=True)
        blocks = TrailReader(tmp_path / "ea").items_by_block()
        items = [item for block in blocks for some in rows.complete(block) for item in some]
    found = [(i.is_partial, i.erased, c.after["b"]) for i in items if i.op == "update" for c in i.changes()]
    assert found == [(True, ("b",), None), (True, ("b",), "*t"), (False, (), "*t")]


def test_a_damaged_store_never_gives_a_wrong_row(tmp_path):
    path, rows = tmp_path / "rows.db", {b"\0\0\0\1%d" % n: b"value %d" % n * 9 for n in range(200)}
    with closing(RowStore(path)) as store:
        for key, value in rows.items():
            store.put(key, value)
        store.commit(b"state")
    whole, noticed = path.read_bytes(), 0
    for offset in range(0, len(whole), 257):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x14]) + whole[offset + 1 :])
        try:
            with closing(RowStore(path)) as store:
                assert store.saved_state() == b"state"
                store.read_ahead(list(rows))
                assert all(store.get(key) in (value, None) for key, value in rows.items())
        except DamagedStore:
            noticed += 1
    assert noticed > 50


def test_a_second_process_and_a_full_disk_are_told_apart_from_damage(tmp_path):
    with closing(RowStore(tmp_path / "rows.db")) as store:
        with pytest.raises(YbxError, match="locked") as refusal:
            RowStore(tmp_path / "rows.db")
        assert type(refusal.value) is YbxError
        store._database.execute("PRAGMA max_page_count = 10")
        store.put(b"\0\0\0\1", bytes(100_000))
        with pytest.raises(TransientError) as full:
            store.commit(b"state")
        assert full.value.code == Code.DISK_FULL
