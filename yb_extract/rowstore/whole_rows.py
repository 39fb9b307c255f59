"""Turns a trail's items into the same items with whole rows.

An update comes out with its whole old and new row, and a delete with its whole old row, as pgoutput sends
them under REPLICA IDENTITY FULL. A row is never made up. One that is not known is left out, after a gap that
the trail does not have. During a load no gap is needed, because the load brings that row later.

The rows that come out depend only on the trail, so a store that is behind catches up by `replay`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby, repeat

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from yb_extract.model.causes import GapCause
from yb_extract.model.names import Name
from yb_extract.model.position import Position
from yb_extract.model.records import Boundary, ChangeOp, TableEvent
from yb_extract.model.row_batch import RowBatch, TrailItem, all_rows, last_position
from yb_extract.model.row_codec import RAW_NOT_SENT, RAW_NULL, ROW_PREFIX_BYTES, RawRow
from yb_extract.rowstore.codec import DamagedStore
from yb_extract.rowstore.rows import Images, RowConverter, encode_tuple, overlay, split_rows
from yb_extract.rowstore.store import MOST_BYTES, PREFIX_BYTES, RowStore
from yb_extract.rowstore.tables import StoredTable, StoredTables, StoreState, Wants

_Results = Iterator[bytes | tuple[bytes, list[int]] | None]
"""Gives each row of one table and operation in turn, whole, or None. Taking a row applies it to the store.

A row that is whole but for erased values comes with their places.
"""
_MOST_CACHED_TABLES = 1 << 16
_LACKS_VALUES = "a change came without all of its values"


class WholeRows:
    """Completes the changes of the tables that `wants` chooses. Other tables' items pass unchanged."""

    def __init__(self, store: RowStore, wants: Wants, *, keeps_partial_rows: bool = False) -> None:
        """With `keeps_partial_rows`, a row that is not known passes as it is, marked `is_partial`."""
        self.store, self._keeps_partial_rows = store, keeps_partial_rows
        saved = store.saved_state()
        try:
            self.state = msgpack.decode(saved, type=StoreState) if saved else StoreState()
        except DecodeError as error:
            raise DamagedStore("its position cannot be read") from error
        self.tables = StoredTables(
            store, self.state, lru_cache(_MOST_CACHED_TABLES)(wants), follows_stale=keeps_partial_rows
        )
        self._latest: Boundary | TableEvent | None = None
        self._is_replaying = False

    def commit(self) -> None:
        """Make the store durable at the last record that it has followed."""
        self.store.commit(msgpack.encode(self.state))

    def replay(self, blocks: Iterable[list[TrailItem]], last: Position) -> Iterator[None]:
        """Follow the records up to `last` for the store's sake alone, and yield after each block.

        The state's position is `last` in the end, unless the blocks have run out before it.
        """
        for items in blocks:
            is_last = last_position(items[-1]) >= last
            if is_last:
                items = [item for item in items if item.position <= last]
                if items and type(cut := items[-1]) is RowBatch:
                    items[-1] = cut.part(0, last.index - cut.position.index + 1)
            self._is_replaying = True
            for _ in self.complete(items):
                pass
            self._is_replaying = False
            if is_last:
                self.state.position = last
                return
            yield

    def repeat_gaps(self) -> None:
        """Give a gap before each table's next row that is left out, for a reader that has seen none."""
        for table in self.state.tables.values():
            table.has_gap = False

    def complete(self, items: list[TrailItem]) -> Iterator[list[TrailItem]]:
        """Yield a block's items with whole rows: in one list, unless that would take much memory."""
        self.store.follow_key()
        self.store.flush()
        done: list[TrailItem] = []
        size = 0
        for is_event, run in groupby(items, lambda item: type(item) is TableEvent):
            some = list(run)
            work = {} if is_event else self._plan(some)
            for item in some:
                if type(item) is TableEvent:
                    self._latest = item
                    done.append(self.tables.follow(item))
                elif type(item) is not RowBatch or not (results := work.get((item.table, item.op))):
                    if type(item) is Boundary:
                        self._latest = item
                    done.append(item)
                else:
                    rows: list[bytes] = []
                    for index in range(len(item.rows)):
                        if type(row := next(results)) is bytes:
                            rows.append(row)
                            if (size := size + len(row)) <= MOST_BYTES:
                                continue
                        done += _batch(item, index + (type(row) is bytes), rows)
                        rows = []
                        if row is None:
                            done += self._gap(item, index)
                            if self._keeps_partial_rows:
                                done.append(partial := item.part(index, index + 1))
                                partial.is_partial = True
                        elif isinstance(row, tuple):
                            erased = tuple(item.column_names[place] for place in row[1])
                            one = item.part(index, index + 1)
                            done.append(replace(one, rows=[row[0]], is_partial=True, erased=erased))
                        else:
                            self.store.flush()
                            yield done
                            done, size = [], 0
                    done += _batch(item, len(item.rows), rows)
        if items:
            self.state.position = last_position(items[-1])
        if done:
            yield done

    def _plan(self, items: list[TrailItem]) -> dict[tuple[Name, ChangeOp], _Results]:
        """Split the rows between two table events, and read their old rows, many at a time."""
        groups: defaultdict[tuple[Name, ChangeOp], list[RowBatch]] = defaultdict(list)
        for item in items:
            if type(item) is RowBatch:
                groups[item.table, item.op].append(item)
        work: dict[tuple[Name, ChangeOp], _Results] = {}
        needed: list[bytes] = []
        for (name, op), batches in groups.items():
            if not self.tables.wants(name):
                continue
            table = self.tables.under(batches[0].layout)
            if not table.needs_rows:
                if op != "load" and not self._is_replaying:
                    work[name, op] = _from_messages(table, op, all_rows(batches), split_rows(batches))
            elif not table.rows:
                work[name, op] = repeat(None)
            else:
                rows, images, converter = all_rows(batches), split_rows(batches), RowConverter(table.rows)
                if op in ("insert", "load"):
                    work[name, op] = self._new_rows(table, converter, rows, images)
                else:
                    keys = [
                        converter.key(new if old is None and new else _sent(old, new)) for old, new in images
                    ]
                    needed += keys
                    work[name, op] = self._changed_rows(table, converter, rows, images, keys)
        self.store.read_ahead(needed)
        return work

    def _new_rows(
        self, table: StoredTable, converter: RowConverter, rows: list[bytes], images: list[Images]
    ) -> _Results:
        put, key_of, pack = self.store.put, converter.key, converter.pack
        for message, (_, new) in zip(rows, images, strict=True):
            if table.rows and new and RAW_NOT_SENT not in new:
                put(key_of(new), pack(new))
                yield message
            else:
                self.tables.forget(table, _LACKS_VALUES)
                yield None

    def _changed_rows(
        self,
        table: StoredTable,
        converter: RowConverter,
        rows: list[bytes],
        images: list[Images],
        keys: list[bytes],
    ) -> _Results:
        get, put, as_tuple = self.store.get, self.store.put, converter.as_tuple
        has_erased = table.rows and table.rows.has_erased
        for message, (sent_old, sent_new), key in zip(rows, images, keys, strict=True):
            found = get(key) if table.rows else None
            if not (stored := found and converter.current(found)):
                self._miss(table, key, is_stored=bool(found))
                if table.rows and self._keeps_partial_rows and sent_new and RAW_NOT_SENT not in sent_new:
                    put(converter.key(sent_new), converter.pack(sent_new))
                elif (
                    table.rows and sent_old and sent_new
                ):  # a row that an earlier load left has no claim to it
                    put(converter.key(overlay(sent_old, sent_new)), None)
                yield None
                continue
            old = converter.unpack(stored)
            start = message[:ROW_PREFIX_BYTES]
            if sent_old:
                put(key, None)
            if new := sent_new and overlay(old, sent_new):
                put(converter.key(new) if sent_old else key, packed := converter.pack(new))
            if has_erased and RAW_NOT_SENT in old:
                yield _with_erased(start, old, new)
            elif new:
                yield b"%bO%bN%b" % (start, as_tuple(stored, old), as_tuple(packed, new))
            else:
                yield b"%bO%b" % (start, as_tuple(stored, old))

    def _miss(self, table: StoredTable, key: bytes, *, is_stored: bool) -> None:
        """Forget the table of a row that cannot be completed, unless a load is still to bring that row."""
        if is_stored:
            self.tables.forget(table, "a column was added, and the value that existing rows got is not known")
        elif RAW_NOT_SENT in key[PREFIX_BYTES:]:
            self.tables.forget(table, "a change came without its key")
        elif not (table.rows and table.rows.is_loading):
            self.tables.forget(table, "a row changed that the trail never had, as under IGNOREINSERTS")

    def _gap(self, batch: RowBatch, index: int) -> list[TrailItem]:
        """Return the gap that must stand in for a row that is left out, if one must."""
        table = self.state.tables[batch.table]
        if table.known_rows or table.has_gap or self._is_replaying:
            return []
        table.has_gap = True
        time = self._latest.time if self._latest else datetime.now(UTC)
        reason = f"its whole rows are not known until it is loaded: {table.why_unknown}"
        gap = TableEvent(
            "gap", batch.position_of(index), batch.layout, time, reason, "stale", table.partition_of
        )
        return [
            replace(gap, cause=GapCause.MISSED_CHANGES, relation_id=table.relation_id, is_for_whole_rows=True)
        ]


def _batch(like: RowBatch, stop: int, rows: list[bytes]) -> tuple[RowBatch, ...]:
    """Return the batch, if any, in which these rows replace those before `stop`."""
    if not rows:
        return ()
    position = like.position if stop == len(rows) else like.position_of(stop - len(rows))
    return (RowBatch(like.op, position, like.layout, like.table, like.column_names, rows),)


def _with_erased(start: bytes, old: RawRow, new: RawRow | None) -> tuple[bytes, list[int]]:
    """Return a change's message with NULL for each erased value, and the places of those."""
    tuples = (
        letter + encode_tuple([RAW_NULL if value == RAW_NOT_SENT else value for value in row])
        for letter, row in ((b"O", old), (b"N", new))
        if row
    )
    return start + b"".join(tuples), [place for place, value in enumerate(old) if value == RAW_NOT_SENT]


def _sent(old: RawRow | None, new: RawRow | None) -> RawRow:
    """Return a row with a change's old key."""
    return overlay(new, old) if old and new else old or new or []


def _from_messages(table: StoredTable, op: ChangeOp, rows: list[bytes], images: list[Images]) -> _Results:
    """Complete the rows of a table whose messages have the whole old row."""
    for message, (old, new) in zip(rows, images, strict=True):
        whole = new if op == "insert" else old
        if not whole or RAW_NOT_SENT in whole:
            table.why_unknown = _LACKS_VALUES
            yield None
        elif old and new and RAW_NOT_SENT in new:
            yield b"%bO%bN%b" % (message[:ROW_PREFIX_BYTES], *map(encode_tuple, (old, overlay(old, new))))
        else:
            yield message
