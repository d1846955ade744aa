"""How much of a validation set is also in the training tokens, found in one pass over them.

Spans of ids are compared by a polynomial hash modulo 2**64. The validation side is indexed by
each whole document and by the passage at every offset. The training side is looked up by each
whole document and by passages that lie end to end, so a shared run is sure to be found once it
is 2 * PASSAGE - 1 tokens long.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from geoalloc.data.token_stream import CHUNK_TOKENS, Ids

PASSAGE = 50  # tokens
_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Overlap:
    tokens: int  # of the validation set
    shared_tokens: int  # in a document or a passage that was found
    documents: int
    shared_documents: int


def find_overlap(train: Ids, validation: Ids, delimiters: Sequence[int]) -> Overlap:
    """A document is what lies between two of the ids in `delimiters`."""
    passages, documents, starts, stops = [], [], [], []
    for at, ids in _whole_documents(validation, delimiters):
        sums, (first, last) = _sums(ids), _documents(ids, delimiters)
        every = np.arange(len(ids))  # those too near the end are cut short, and match nothing
        passages.append(_hashes(sums, every, np.minimum(every + PASSAGE, len(ids))))
        documents.append(_hashes(sums, first, last))
        starts.append(at + first)
        stops.append(at + last)
    by_passage, by_document = _Index(np.concatenate(passages)), _Index(np.concatenate(documents))
    for _, ids in _whole_documents(train, delimiters):
        sums, first = _sums(ids), np.arange(0, len(ids) - PASSAGE + 1, PASSAGE)
        by_passage.mark(_hashes(sums, first, first + PASSAGE))
        by_document.mark(_hashes(sums, *_documents(ids, delimiters)))

    found, whole = np.flatnonzero(by_passage.found()), by_document.found()
    depth = np.zeros(len(validation) + 1, np.int32)
    for first, last in (
        (found, found + PASSAGE),
        (np.concatenate(starts)[whole], np.concatenate(stops)[whole]),
    ):
        depth[first] += 1
        depth[last] -= 1
    shared = np.count_nonzero(np.cumsum(depth, dtype=np.int32))
    return Overlap(len(validation), int(shared), len(whole), int(whole.sum()))


class _Index:
    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes)
        self._sorted = hashes[self._order]
        self._marked = np.zeros(len(hashes), bool)

    def mark(self, hashes: np.ndarray) -> None:
        if len(self._sorted):
            hashes = np.sort(hashes)  # a search in order stays in the cache
            places = np.searchsorted(self._sorted, hashes).clip(max=len(self._sorted) - 1)
            self._marked[places[self._sorted[places] == hashes]] = True

    def found(self) -> np.ndarray:
        """For each of the hashes, in their first order, whether it was marked."""
        found = np.empty_like(self._marked)
        # Of equal hashes, only the first was marked.
        found[self._order] = self._marked[np.searchsorted(self._sorted, self._sorted)]
        return found


def _whole_documents(ids: Ids, delimiters: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Chunks with their offsets, each cut after a document where one ends in its second half."""
    at = 0
    while at < len(ids):
        chunk = ids[at : at + CHUNK_TOKENS]
        if at + len(chunk) < len(ids):
            half = len(chunk) // 2
            ends = _ends(chunk[half:], delimiters)
            chunk = chunk[: half + ends[-1] + 1] if len(ends) else chunk
        yield at, chunk
        at += len(chunk)


def _ends(ids: np.ndarray, delimiters: Sequence[int]) -> np.ndarray:
    return np.flatnonzero(np.logical_or.reduce([ids == each for each in delimiters]))


def _documents(ids: np.ndarray, delimiters: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    ends = _ends(ids, delimiters)
    first, last = np.append(0, ends + 1), np.append(ends, len(ids))
    return first[last > first], last[last > first]


def _sums(ids: np.ndarray) -> np.ndarray:
    """sums[n] is the sum of (ids[i] + 1) * BASE**i over i < n."""
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.add(ids, 1, out=sums[1:], casting="unsafe")
    sums[1:] *= _powers(_BASE)[: len(ids)]
    return np.cumsum(sums, out=sums)


def _hashes(sums: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    return (sums[last] - sums[first]) * _powers(pow(_BASE, -1, 2**64))[first]


@cache
def _powers(base: int) -> np.ndarray:
    factors = np.full(CHUNK_TOKENS, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
