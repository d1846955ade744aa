"""Cut running text into documents."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from geoalloc.data.documents import LEADING_BLANK_LINES
from geoalloc.data.settings import Data

# Where plain text is cut, best first.
_BREAKS = (re.compile(r"\n[^\S\n]*\n"), re.compile(r"\n"), re.compile(r"\s"))


def pieces_of(chunks: Iterator[str], data: Data) -> Iterator[str]:
    """What lies between two of `data.separator` is cut as a file of its own would be."""
    if not data.separator:
        yield from _pieces(chunks, data.document_chars)
        return
    for _, stretch in groupby(_numbered(chunks, data.separator), itemgetter(0)):
        yield from filter(str.strip, _pieces(map(itemgetter(1), stretch), data.document_chars))


def _numbered(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
    """The text without the separators, each bit with the number of those before it."""
    number, held = 0, ""
    for chunk in chunks:
        *ended, held = (held + chunk).split(separator)
        yield from enumerate(ended, number)
        number += len(ended)
        safe = max(0, len(held) - len(separator) + 1)  # the rest may be the start of one
        yield number, held[:safe]
        held = held[safe:]
    yield number, held


def _pieces(chunks: Iterator[str], shortest: int) -> Iterator[str]:
    """Pieces of 1 to 4 times `shortest` characters; the last may be shorter.

    If the last piece has no blank line and is within a few characters of the longest, the white
    space at the file's end decides whether it is cut once more.
    """
    held, longest = "", 4 * shortest
    while True:
        while len(held) < longest and (more := next(chunks, None)) is not None:
            held += more
        if blank := LEADING_BLANK_LINES.match(held, 0, longest):
            held = held[blank.end() :]
            continue
        if not held:
            return
        breaks = _BREAKS if len(held) >= longest else _BREAKS[:1]
        found = (pattern.search(held, shortest, longest) for pattern in breaks)
        cut = next((match.start() for match in found if match), longest)
        yield held[:cut]
        held = held[cut:]
