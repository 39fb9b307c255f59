"""Which chunk comes next, and how big it may be. No I/O."""

from dataclasses import dataclass

from msgspec.structs import replace

from yb_extract.errors import Code, YbxError
from yb_extract.source.chunks import HASH_CODES, ChunkQueries
from yb_extract.trail.state import Key, LoadProgress
from yb_extract.trail.tuples import decode_copy_field

_FIRST_PAGE_ROWS = 2000
_MOST_ROWS = 200_000
_MOST_GROWTH = 16
_SHRINK = 4


@dataclass(frozen=True)
class ChunkRead:
    rows: int
    size_bytes: int
    last_line: bytes
    is_cut_short: bool
    """Reading stopped at the byte limit, before the query's end."""


class Scan:
    """Runs ahead of the durable progress by the chunks that are in flight."""

    def __init__(
        self,
        queries: ChunkQueries,
        start: LoadProgress,
        table_bytes: int,
        chunk_bytes: int,
        most_rows: int | None,
    ) -> None:
        self.place = start
        self._queries = queries
        self._key_fields = [queries.columns.index(column.name) for column in queries.key]
        self._chunk_bytes = chunk_bytes
        self._most_rows = min(most_rows or _MOST_ROWS, _MOST_ROWS)
        self._page_rows = min(_FIRST_PAGE_ROWS, self._most_rows)
        self._hash_width = _within(HASH_CODES * chunk_bytes / max(table_bytes, 1), HASH_CODES)
        self._is_paging = not queries.hash_columns or start.after_key is not None

    @property
    def _hash_end(self) -> int:
        return min(self.place.hash_code + self._hash_width, HASH_CODES)

    def query(self) -> str:
        if self._is_paging:
            hash_code = self.place.hash_code if self._queries.hash_columns else None
            return self._queries.page(self.place.after_key, self._page_rows, hash_code)
        return self._queries.hash_range(self.place.hash_code, self._hash_end, self._most_rows + 1)

    def advance(self, read: ChunkRead) -> bool:
        """Move past what `query` gave. False if that must be thrown away, and read in smaller pieces."""
        if self._is_paging:
            self._advance_page(read)
            return True
        if read.is_cut_short or read.rows > self._most_rows:
            # A hash range has no order, so a part of it is of no use. One crowded code is paged by key.
            self._is_paging = self._hash_width == 1
            self._hash_width = max(1, self._hash_width // _SHRINK)
            return False
        self._move_to_hash_code(self._hash_end)
        self._hash_width = _within(self._hash_width * self._growth(read), HASH_CODES)
        return True

    def _advance_page(self, read: ChunkRead) -> None:
        if read.is_cut_short or read.rows == self._page_rows:
            self.place = replace(self.place, after_key=self._key(read.last_line))
            self._page_rows = _within(read.rows * self._growth(read), self._most_rows)
        elif self._queries.hash_columns:
            self._move_to_hash_code(self.place.hash_code + 1)
            self._is_paging = False
        else:
            self.place = replace(self.place, scanned=True)

    def _move_to_hash_code(self, code: int) -> None:
        self.place = replace(self.place, hash_code=code, after_key=None, scanned=code >= HASH_CODES)

    def _growth(self, read: ChunkRead) -> float:
        room_for_rows = self._most_rows / max(read.rows, 1) * (1 if self._is_paging else 0.7)
        return min(_MOST_GROWTH, self._chunk_bytes / max(read.size_bytes, 1), room_for_rows)

    def _key(self, line: bytes) -> Key:
        fields = line.removesuffix(b"\n").split(b"\t")
        try:
            return tuple(decode_copy_field(fields[index].decode()) or "" for index in self._key_fields)
        except UnicodeDecodeError:
            raise YbxError(Code.LOAD_FAILED, "one of its keys is not UTF-8") from None


def _within(amount: float, most: int) -> int:
    return max(1, min(round(amount), most))
