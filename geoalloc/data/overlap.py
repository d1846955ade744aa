"""How much of a validation set is also in the training tokens, found in one pass over them.

Spans of ids are compared by a polynomial hash modulo 2**64. The validation side is indexed by
each whole document and by the passage at every offset. The training side is looked up by each
whole document and by the passage at every STRIDE tokens, so a shared run is sure to be found once
it is PASSAGE + STRIDE - 1 tokens long. A passage that recurs on both sides is boilerplate.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from geoalloc.data.token_stream import CHUNK_TOKENS, Ids

PASSAGE, STRIDE = 50, 5  # tokens
MAX_SHARE = 0.05
ALLOW = "data.allow_overlap=true"
_BOILERPLATE = 3  # times on each side
_FILTER_BITS = 24
_BASE = 0x9E3779B97F4A7C15


def leaked(train: Iterable[Ids], validation: Ids, delimiters: Sequence[int]) -> np.ndarray:
    """For each validation token, whether it lies in a document or a passage that is trained on.

    A document is what lies between two of the ids in `delimiters`.
    """
    passages, documents, starts, stops = [], [], [], []
    for at, ids in _whole_documents(validation, delimiters):
        sums, (first, last) = _sums(ids), _documents(ids, delimiters)
        every = np.arange(len(ids))  # those too near the end are cut short, and match nothing
        passages.append(_hashes(sums, every, np.minimum(every + PASSAGE, len(ids))))
        documents.append(_hashes(sums, first, last))
        starts.append(at + first)
        stops.append(at + last)
    by_passage, by_document = _Index(np.concatenate(passages)), _Index(np.concatenate(documents))
    for _, ids in (chunk for each in train for chunk in _whole_documents(each, delimiters)):
        sums, first = _sums(ids), np.arange(0, len(ids) - PASSAGE + 1, STRIDE)
        by_passage.mark(_hashes(sums, first, first + PASSAGE))
        by_document.mark(_hashes(sums, *_documents(ids, delimiters)))

    def covered(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        depth = np.zeros(len(validation) + PASSAGE + 1, np.int32)
        depth[first] += 1
        depth[last] -= 1
        return np.cumsum(depth, dtype=np.int32)[: len(validation)] > 0

    found, common = map(np.flatnonzero, by_passage.found_and_recurring())
    first, last = np.concatenate(starts), np.concatenate(stops)
    is_found, recurs = by_document.found_and_recurring()
    whole = is_found & ~(recurs & (last - first < PASSAGE))
    in_passages = covered(found, found + PASSAGE) & ~covered(common, common + PASSAGE)
    return in_passages | covered(first[whole], last[whole])


class _Index:
    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes)
        self._sorted = hashes[self._order]
        self._marks = np.zeros(len(hashes), np.int64)
        self._may_hold = np.zeros(1 << _FILTER_BITS, bool)  # spares most searches
        self._may_hold[hashes >> 64 - _FILTER_BITS] = True

    def mark(self, hashes: np.ndarray) -> None:
        if len(self._sorted):
            hashes = hashes[self._may_hold[hashes >> 64 - _FILTER_BITS]]
            hashes = np.sort(hashes)  # a search in order stays in the cache
            places = np.searchsorted(self._sorted, hashes).clip(max=len(self._sorted) - 1)
            np.add.at(self._marks, places[self._sorted[places] == hashes], 1)

    def found_and_recurring(self) -> np.ndarray:
        """For each of the hashes, in their first order: whether it was marked, and is common."""
        _, firsts, counts = np.unique(self._sorted, return_index=True, return_counts=True)
        marks = self._marks[firsts]  # of equal hashes, only the first was marked
        flags = np.empty((2, len(self._sorted)), bool)
        both = [marks > 0, np.minimum(marks, counts) >= _BOILERPLATE]
        flags[:, self._order] = np.repeat(both, counts, axis=1)
        return flags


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
