"""Finished token files, as windows of `context + 1` tokens at stride `context`."""

from itertools import accumulate
from pathlib import Path

import numpy as np

from geoalloc.data.manifest import TOKENIZER, Manifest, Shard, verify
from geoalloc.data.order import window_order
from geoalloc.data.token_stream import TokenStream


class Corpus:
    """A run's view of a token folder, checksums verified. Threads may share one.

    The training pool is the first `limit` tokens, or all of them if `limit` is None. `train` and
    `validation` are given where they lie in the user's own token files.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        *,
        context: int,
        limit: int | None,
        val_tokens: int,
        train: TokenStream | None = None,
        validation: TokenStream | None = None,
    ) -> None:
        assert manifest.covers(limit)
        self.folder = folder
        self.tokenizer_folder = folder / TOKENIZER
        self.end_of_text = manifest.end_of_text
        self.vocab_size = manifest.vocab_size
        self._context = context

        def opened(shard: Shard) -> np.ndarray:
            verify(folder, {shard.file: shard.sha256})
            return np.asarray(np.memmap(folder / shard.file, manifest.dtype, "r"))

        manifest.verify_tokenizer(folder)
        if train is None:
            starts = accumulate((shard.tokens for shard in manifest.train), initial=0)
            shards = zip(manifest.train, starts, strict=False)
            train = TokenStream([opened(each) for each, at in shards if not limit or at < limit])
        if validation is None:
            assert manifest.validation is not None
            validation = TokenStream([opened(manifest.validation)])
        self.train, self.validation = train.part(0, limit), validation
        self.train_tokens = len(self.train)
        self.train_windows = max(0, self.train_tokens - 1) // context
        self.validation_windows = min(max(0, len(validation) - 1), val_tokens) // context
        self.scored = validation.part(0, self.validation_windows * context + 1)

    def training_rows(self, seed: int, step: int, batch_size: int) -> np.ndarray:
        """The (batch_size, context + 1) int64 batch of `step`, counted from 0.

        Each pass over the pool is a fresh shuffle without replacement.
        """
        windows = window_order(seed, step * batch_size, batch_size, self.train_windows)
        starts = (windows * self._context).tolist()
        return np.stack([self.train[start : start + self._context + 1] for start in starts])

    def validation_rows(self) -> np.ndarray:
        """One fixed (n, context + 1) int64 set, from the start of the validation tokens."""
        windows = np.lib.stride_tricks.sliding_window_view(self.scored[:], self._context + 1)
        return windows[:: self._context].copy()
