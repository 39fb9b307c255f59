"""Walks two sorted streams of rows side by side, and names those that differ."""

from collections.abc import AsyncIterator

from yb_extract.compare.queries import Side
from yb_extract.compare.results import RowDifference
from yb_extract.trail.tuples import decode_copy_line

_HASH = slice(32)
_END = b"g"  # sorts behind every hash


class _Stream:
    def __init__(self, batches: AsyncIterator[list[bytes]]) -> None:
        self._batches = batches
        self._lines: list[bytes] = []
        self.line = b""

    async def advance(self) -> None:
        if not self._lines:
            self._lines = (await anext(self._batches, [_END]))[::-1]
        self.line = self._lines.pop()


async def differing_rows(
    side: Side, source_lines: AsyncIterator[list[bytes]], target_lines: AsyncIterator[list[bytes]]
) -> AsyncIterator[RowDifference]:
    source, target = _Stream(source_lines), _Stream(target_lines)
    await source.advance()
    await target.advance()
    while source.line != _END or target.line != _END:
        ours, theirs = source.line, target.line
        if ours[_HASH] <= theirs[_HASH]:
            await source.advance()
        if ours[_HASH] >= theirs[_HASH]:
            await target.advance()
        if ours != theirs:
            yield _difference(side, ours, theirs)


def _difference(side: Side, source_line: bytes, target_line: bytes) -> RowDifference:
    _, *values = decode_copy_line(min(source_line, target_line).removesuffix(b"\n"))
    key = dict(zip(side.key, values, strict=False))
    if source_line[_HASH] != target_line[_HASH]:
        return RowDifference("missing" if source_line < target_line else "extra", key)
    ours, theirs = (line.split(b"\t")[1 + len(key) :] for line in (source_line, target_line))
    columns = [name for name, one, other in zip(side.columns, ours, theirs, strict=True) if one != other]
    return RowDifference("different", key, columns)
