"""Held-out text that is also trained on.

`leaked` measures it in token ids, for a set that the user gives or scores, and its callers stop.
`Repeats` finds it in the lines of plain text that we split ourselves, and removes it from
training. That decides the tokens' fingerprint, so it must work before there is a tokenizer.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from geoalloc.data.corpus import CHUNK_TOKENS, Corpus, Ids
from geoalloc.data.token_files import MAX_VALIDATION_TOKENS
from geoalloc.data.tokenizer import delimiters
from geoalloc.errors import require

log = logging.getLogger(__name__)

PASSAGE, STRIDE = 50, 5  # tokens
MAX_SHARE = 0.05
ALLOW = "data.allow_overlap=true"
_BOILERPLATE = 3  # times on each side
_FILTER_BITS = 24
_BASE = 0x9E3779B97F4A7C15


def require_unseen(corpus: Corpus) -> None:
    """Stop if too much of the validation set, or of its scored part, is trained on."""
    log.info(f"Looking for the validation text in {len(corpus.train):,} training tokens.")
    span = min(max(len(corpus.scored), CHUNK_TOKENS), MAX_VALIDATION_TOKENS)
    marks = delimiters(corpus.tokenizer_folder, corpus.end_of_text)
    found = leaked([corpus.train], corpus.validation.part(0, span), marks)
    for part, what in ((found, "validation set"), (found[: len(corpus.scored)], "scored part")):
        require(
            part.mean() <= MAX_SHARE,
            f"At least {part.mean():.1%} of the {what} is also trained on, so the validation loss "
            "would be too low. Remove that text from data.path, set data.validation_path= to other "
            f"text, or set {ALLOW} to accept it.",
        )


def leaked(train: Iterable[Ids], validation: Ids, marks: Sequence[int]) -> np.ndarray:
    """For each validation token, whether it lies in a document or a passage that is trained on.

    A document is what lies between two of the ids in `marks`. Spans of ids are compared by a
    polynomial hash modulo 2**64, in one pass over `train`. The validation side is indexed by each
    whole document and by the passage at every offset. The training side is looked up by each whole
    document and by the passage at every STRIDE tokens, so a shared run is sure to be found once it
    is PASSAGE + STRIDE - 1 tokens long. A passage that recurs on both sides is boilerplate.
    """
    passages, documents, starts, stops = [], [], [], []
    for at, ids in _whole_documents(validation, marks):
        sums, (first, last) = _sums(ids), _documents(ids, marks)
        every = np.arange(len(ids))  # those too near the end are cut short, and match nothing
        passages.append(_hashes(sums, every, np.minimum(every + PASSAGE, len(ids))))
        documents.append(_hashes(sums, first, last))
        starts.append(at + first)
        stops.append(at + last)
    by_passage, by_document = _Index(np.concatenate(passages)), _Index(np.concatenate(documents))
    for _, ids in (chunk for each in train for chunk in _whole_documents(each, marks)):
        sums, first = _sums(ids), np.arange(0, len(ids) - PASSAGE + 1, STRIDE)
        by_passage.mark(_hashes(sums, first, first + PASSAGE))
        by_document.mark(_hashes(sums, *_documents(ids, marks)))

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
    """Hashes of the validation side, and how often training has shown each."""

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


def _whole_documents(ids: Ids, marks: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Chunks with their offsets, each cut after a document where one ends in its second half."""
    at = 0
    while at < len(ids):
        chunk = ids[at : at + CHUNK_TOKENS]
        if at + len(chunk) < len(ids):
            half = len(chunk) // 2
            ends = _ends(chunk[half:], marks)
            chunk = chunk[: half + ends[-1] + 1] if len(ends) else chunk
        yield at, chunk
        at += len(chunk)


def _ends(ids: np.ndarray, marks: Sequence[int]) -> np.ndarray:
    return np.flatnonzero(np.logical_or.reduce([ids == each for each in marks]))


def _documents(ids: np.ndarray, marks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    ends = _ends(ids, marks)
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


# Repeats in plain text

MIN_CHARS = 30  # of a passage, not counting boilerplate
# By the length of the passages, the share of validation that may lie in them. Prose repeats a
# little of itself: Debian's manuals of Python and Linux come to 6%, 4%, 2.6% and 0.3%.
TOLERATED = {MIN_CHARS: 0.1, 80: 0.05, 200: 0.03, 1000: 0.01}
MAX_COPIES = 20  # a line that training holds more often is boilerplate


class Repeats:
    """The passages of plain text that would be both held out and trained on.

    Copies of a whole document fall on one side. But plain text is cut by length, so two copies of
    an article lie in different pieces, which may fall on different sides.
    """

    def __init__(self, validation: Iterable[str], train: Iterable[str]) -> None:
        self._held = Counter(each for text in validation for each in _lines(text))
        copies: Counter[str] = Counter()
        runs = set()
        for text in train:
            for _, run in self._runs(text):
                copies.update(run)
                if _length(run) >= MIN_CHARS:
                    runs.add(run)
        rare = {run: [each for each in run if copies[each] <= MAX_COPIES] for run in runs}
        self._passages = {run: its for run, its in rare.items() if _length(its) >= MIN_CHARS}

    def matter(self) -> bool:
        """Whether they make up more of the validation text than is TOLERATED."""
        total = _length(self._held.elements())
        return any(self._chars_in(least) > share * total for least, share in TOLERATED.items())

    def _chars_in(self, least: int) -> int:
        found = set().union(*(its for its in self._passages.values() if _length(its) >= least))
        return sum(len(each) * self._held[each] for each in found)

    def removed_from(self, text: str) -> str:
        kept, at = [], 0
        for start, run in self._runs(text):
            if run in self._passages:
                kept.append(text[at:start])
                at = start + len("\n".join(run))
        return "".join([*kept, text[at:]])

    def _runs(self, text: str) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Each stretch of lines that the validation set holds too, with its offset."""
        at = 0
        for is_held, group in groupby(_lines(text), self._held.__contains__):
            run = tuple(group)
            if is_held:
                yield at, run
            at += len(run) + _length(run)


def _length(lines: Iterable[str]) -> int:
    return sum(map(len, lines))


def _lines(text: str) -> list[str]:
    """Its lines, one character apart. A line so long that it may be cut gives its sentences."""
    lines = (line.replace(". ", ".\n") if len(line) > 2000 else line for line in text.split("\n"))
    return "\n".join(lines).split("\n")
