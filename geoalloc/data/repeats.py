"""Passages of plain text that would be both held out and trained on.

Copies of a whole document fall on one side. But plain text is cut by length, so the two copies of
an article lie in different pieces, which may fall on different sides.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from geoalloc.data.documents import START, TRAIN, VALIDATION, Source, documents
from geoalloc.data.selection import Selection, feeding, fill
from geoalloc.data.settings import Data

MIN_CHARS = 30  # of a passage, not counting boilerplate
# By the length of the passages, the share of validation that may lie in them. Prose repeats a
# little of itself: Debian's manuals of Python and Linux come to 6%, 4%, 2.6% and 0.3%.
TOLERATED = {MIN_CHARS: 0.1, 80: 0.05, 200: 0.03, 1000: 0.01}
MAX_COPIES = 20  # a line that training holds more often is boilerplate


class Repeats:
    """Found in two passes. `chars` is the size limit of the validation set."""

    def __init__(self, source: Source, data: Data, chars: int) -> None:
        validation = Selection(source, data, VALIDATION, chars)
        fill([validation], feeding(source, data, [validation]))
        self._held = Counter(each for text in validation.texts() for each in _lines(text))
        copies: Counter[str] = Counter()
        runs = set()
        for document in documents(source, data, START):
            if document.side == TRAIN:
                for _, run in self._runs(document.text):
                    copies.update(run)
                    if _length(run) >= MIN_CHARS:
                        runs.add(run)
        rare = {run: [each for each in run if copies[each] <= MAX_COPIES] for run in runs}
        self._passages = {run: its for run, its in rare.items() if _length(its) >= MIN_CHARS}

    def matter(self) -> bool:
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
    """Or the sentences of a line so long that it may have been cut. One character parts two."""
    lines = (line.replace(". ", ".\n") if len(line) > 2000 else line for line in text.split("\n"))
    return "\n".join(lines).split("\n")
