"""The state machine of a table, with no server."""

import pytest
from msgspec.structs import replace

from tests.support.capture import Stream, relation, row
from tests.support.trails import table
from yb_extract.model.causes import GapCause


def test_a_requested_load_outlasts_gaps_and_only_its_end_makes_the_table_live():
    states = Stream(table(1, "t")).states
    seen = []
    states.listeners.append(
        lambda update: seen.append((update.op, update.table.state, update.table.load_due))
    )
    states.request_load(states.tables[1], "asked", "requested")
    states.await_publication(states.tables[1], "unpublished")
    states.mark_stale(states.tables[1], "rewritten")
    states.mark_published(states.tables[1], "published")
    stale = states.mark_stale(states.begin_load(states.tables[1]), "rewritten again")
    states.finish_load(states.begin_load(stale), rows=0)
    states.retire(states.tables[1], GapCause.DROPPED, "dropped")
    assert seen == [
        ("note", "live", "requested"),
        ("gap", "waiting", "requested"),
        ("gap", "waiting", "requested"),
        ("gap", "stale", "requested"),
        ("load_begin", "loading", ""),
        ("gap", "stale", "requested"),
        ("load_begin", "loading", ""),
        ("load_end", "live", ""),
        ("gap", "not captured", ""),
        ("forget", "not captured", ""),
    ]


def test_a_move_that_would_hide_missed_changes_is_refused_and_writes_nothing():
    states = Stream(live := table(1, "t")).states
    states.await_publication(live, "unpublished")
    waiting, written = states.tables[1], bytes(states.recorder.buffer.records)
    with pytest.raises(AssertionError, match="waiting table loading"):
        states.begin_load(waiting)
    with pytest.raises(AssertionError, match="waiting table live"):
        states.finish_load(waiting, rows=0)
    with pytest.raises(AssertionError, match="outdated state"):
        states.update_definition(replace(live, last_attnum=9))
    assert (states.tables[1], states.recorder.buffer.records) == (waiting, written)


@pytest.mark.parametrize(
    ("prepare", "state", "before"),
    [
        (lambda states, t: states.mark_stale(t, "rewritten"), "stale", []),
        (lambda states, t: states.await_publication(t, "unpublished"), "waiting", []),
        (lambda states, t: states.begin_initial_load(t), "stale", [("gap", "t", "stale", "missed_changes")]),
    ],
)
def test_a_rename_leaves_a_load_due_and_starts_one_again(prepare, state, before):
    stream, seen = Stream(table(1, "t")), []
    prepare(stream.states, stream.states.tables[1])
    stream.states.listeners.append(
        lambda u: seen.append((u.op, u.table.name[1], u.table.state, u.table.cause))
    )
    stream.commit(relation(1, "u", "id", "v"), row(b"I", 1, "1", "a"))
    assert seen[: len(before) + 4] == [
        *before,
        ("gap", "t", "not captured", "renamed"),
        ("layout", "u", state, "missed_changes"),
        ("gap", "u", state, "new_name"),
        ("note", "u", state, "missed_changes"),
    ]
    assert stream.states.tables[1].load_due


def test_an_edited_switch_gives_one_new_layout_and_no_gap():
    kept = Stream(table(1, "t"), lines="IGNOREDELETES\nTABLE public.t;")
    for _ in range(2):
        records = kept.commit(relation(1, "t", "id", "v"), row(b"I", 1, "1", "a"))
    assert [record[:1] for record in records] == [b"B", b"I", b"C"]
    known = kept.states.tables[1]
    assert (known.layout.keeps_rows, known.layout.number, known.state) == (True, 2, "live")
    assert not Stream(known).states.tables[1].layout.keeps_rows
