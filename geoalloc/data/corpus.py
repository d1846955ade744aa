"""Finished token files, as windows of `context + 1` tokens at stride `context`."""

from bisect import bisect_right
from pathlib import Path

import numpy as np

from geoalloc.data.manifest import TOKENIZER, Manifest, Shard, verify
from geoalloc.data.order import window_order


class Corpus:
    """A run's view of a token folder, checksums verified. Threads may share one.

    The training pool is the first `limit` tokens, or all of them if `limit` is None.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, *, context: int, limit: int | None, val_tokens: int
    ) -> None:
        assert manifest.validation is not None and manifest.covers(limit)
        self.folder = folder
        self.tokenizer_folder = folder / TOKENIZER
        self.end_of_text = manifest.end_of_text
        self.vocab_size = manifest.vocab_size
        self._context = context

        def opened(shard: Shard) -> np.ndarray:
            verify(folder, {shard.file: shard.sha256})
            return np.asarray(np.memmap(folder / shard.file, manifest.dtype, "r"))

        manifest.verify_tokenizer(folder)
        self.train_tokens = min(manifest.train_tokens, limit or manifest.train_tokens)
        self._shards: list[np.ndarray] = []
        self._starts = [0]
        for shard in manifest.train:
            if self._starts[-1] < self.train_tokens:
                self._shards.append(opened(shard))
                self._starts.append(self._starts[-1] + shard.tokens)
        self._validation = opened(manifest.validation)
        self.train_windows = (self.train_tokens - 1) // context
        self.validation_windows = min(len(self._validation) - 1, val_tokens) // context

    def training_rows(self, seed: int, step: int, batch_size: int) -> np.ndarray:
        """The (batch_size, context + 1) int64 batch of `step`, counted from 0.

        Each pass over the pool is a fresh shuffle without replacement.
        """
        windows = window_order(seed, step * batch_size, batch_size, self.train_windows)
        rows = np.empty((batch_size, self._context + 1), np.int64)
        for row, window in zip(rows, windows.tolist(), strict=True):
            start, filled = window * self._context, 0
            index = bisect_right(self._starts, start) - 1
            while filled < len(row):
                offset = start + filled - self._starts[index]
                piece = self._shards[index][offset : offset + len(row) - filled]
                row[filled : filled + len(piece)] = piece
                filled, index = filled + len(piece), index + 1
        return rows

    def validation_rows(self) -> np.ndarray:
        """One fixed (n, context + 1) int64 set. Any prefix is a fair sample of documents."""
        windows = np.lib.stride_tricks.sliding_window_view(self._validation, self._context + 1)
        return windows[:: self._context][: self.validation_windows].astype(np.int64)
