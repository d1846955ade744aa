"""Several arrays of ids, end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

CHUNK_TOKENS = 1 << 20


class Ids(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class TokenStream:
    """A slice of it is an int64 copy. Threads may share one."""

    def __init__(self, pieces: Sequence[Ids], span: range | None = None) -> None:
        self._pieces = pieces
        self._starts = [0, *accumulate(map(len, pieces))]
        self._span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, span: slice) -> np.ndarray:
        wanted = self._span[span]
        ids, filled = np.empty(len(wanted), np.int64), 0
        index = bisect_right(self._starts, wanted.start) - 1
        while filled < len(ids):
            offset = wanted.start + filled - self._starts[index]
            piece = self._pieces[index][offset : offset + len(ids) - filled]
            ids[filled : filled + len(piece)] = piece
            filled, index = filled + len(piece), index + 1
        return ids

    def part(self, start: int, stop: int | None) -> "TokenStream":
        return TokenStream(self._pieces, self._span[start:stop])


def chunks(ids: Ids) -> Iterator[tuple[int, np.ndarray]]:
    """All of `ids` in flat memory, each chunk with its offset."""
    return ((at, ids[at : at + CHUNK_TOKENS]) for at in range(0, len(ids), CHUNK_TOKENS))
