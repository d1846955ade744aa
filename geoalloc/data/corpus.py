"""Token ids as one stream, and its windows of `context + 1` tokens at stride `context`."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np

from geoalloc.data.order import window_order

CHUNK_TOKENS = 1 << 20


class Ids(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class TokenStream:
    """Several arrays of ids, end to end. A slice is an int64 copy. Threads may share one."""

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
        """A view of a stretch of it, which reads nothing yet."""
        return TokenStream(self._pieces, self._span[start:stop])


def chunks(ids: Ids) -> Iterator[tuple[int, np.ndarray]]:
    """All of `ids` in flat memory, each chunk with its offset."""
    return ((at, ids[at : at + CHUNK_TOKENS]) for at in range(0, len(ids), CHUNK_TOKENS))


@dataclass(frozen=True)
class Corpus:
    """The tokens that one run trains and validates on. Threads may share one."""

    folder: Path
    tokenizer_folder: Path
    end_of_text: int
    train: TokenStream
    validation: TokenStream
    context: int
    val_tokens: int  # the most that are scored

    @property
    def train_windows(self) -> int:
        return max(0, len(self.train) - 1) // self.context

    @property
    def validation_windows(self) -> int:
        return min(max(0, len(self.validation) - 1), self.val_tokens) // self.context

    @property
    def scored(self) -> TokenStream:
        """The start of the validation set, on which the loss is taken."""
        return self.validation.part(0, self.validation_windows * self.context + 1)

    def training_rows(self, seed: int, step: int, batch_size: int) -> np.ndarray:
        """The (batch_size, context + 1) int64 batch of `step`, counted from 0.

        Each pass over the pool is a fresh shuffle without replacement.
        """
        windows = window_order(seed, step * batch_size, batch_size, self.train_windows)
        starts = (windows * self.context).tolist()
        return np.stack([self.train[start : start + self.context + 1] for start in starts])

    def validation_rows(self) -> np.ndarray:
        """One fixed (n, context + 1) int64 set, from the start of the validation tokens."""
        windows = np.lib.stride_tricks.sliding_window_view(self.scored[:], self.context + 1)
        return windows[:: self.context].copy()
