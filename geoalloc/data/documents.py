"""A corpus as one ordered stream of documents, each on a side that its content decides.

Identical documents always land on the same side. Held-out documents beyond a side's size limit are
not used at all.
"""

import hashlib
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tqdm import tqdm

from geoalloc.data.settings import Data
from geoalloc.pinned import PinnedFile

log = logging.getLogger(__name__)

TRAIN, VALIDATION, PROBE = "train", "validation", "probe"

# A place in the stream: the index of a part, and how many of its records lie before.
Position = tuple[int, int]
START: Position = (0, 0)

LEADING_BLANK_LINES = re.compile(r"\s*\n")


@dataclass(frozen=True)
class Part:
    """A file or a shard: the unit that reading can jump to."""

    name: str
    rule: str  # what a document is here, as the user is told
    records: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Source:
    """A corpus, pinned to its content."""

    label: str
    identity: str  # a hash of the content, or a hub id and commit
    list_parts: Callable[[], Sequence[Part]]  # may need the network
    streamed: bool = False  # read only as far as it is needed
    files: Sequence[PinnedFile] = ()  # the local files that hold it, in order
    tokenised: bool = False  # its files hold ids, so it has no parts
    validation: "Source | None" = None  # the user's own validation set
    separator: str | None = None  # the user's, or a marker that was found in its files
    other_splits: Sequence[str] = ()  # files beside it that are named for validation or test

    @cached_property
    def parts(self) -> Sequence[Part]:
        return self.list_parts()


class Document(NamedTuple):
    text: str
    digest: bytes
    side: str
    end: Position  # where the next record starts


def normalised(text: str) -> str:
    """`text` without what depends on how it was saved: BOM, line endings, outer blank lines."""
    text = text.removeprefix("\ufeff").rstrip()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    blank = LEADING_BLANK_LINES.match(text)
    return text[blank.end() :] if blank else text


def digest_of(text: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}\n{text}".encode()).digest()


def side_of(digest: bytes, data: Data, has_validation: bool = False) -> str:
    """A document's side. Probe and validation lie at opposite ends, so neither moves the other."""
    draw = int.from_bytes(digest[-8:], "big") / 2**64
    if draw < data.probe_share:
        return PROBE
    held_out = not has_validation and draw >= 1 - data.validation_share
    return VALIDATION if held_out else TRAIN


def documents(source: Source, data: Data, start: Position) -> Generator[Document, None, None]:
    """The documents of `source` from `start` on, with progress shown."""
    parts = source.parts
    rules = " or ".join(dict.fromkeys(part.rule for part in parts))
    verb = "Reading" if start == START else "Continuing"
    log.info("%s %s. A document is %s.", verb, source.label, rules)
    empty: Counter[str] = Counter()
    interval = 0.2 if sys.stderr.isatty() else 30
    try:
        with tqdm(desc=verb, unit="char", unit_scale=True, mininterval=interval) as bar:
            for index in range(start[0], len(parts)):
                bar.set_description_str(f"File {index + 1}/{len(parts)}", refresh=False)
                part, count = parts[index], start[1] if index == start[0] else 0
                for record in islice(part.records(), count, None):
                    count += 1
                    if text := normalised(record):
                        bar.update(len(text))
                        digest = digest_of(text, data.seed)
                        side = side_of(digest, data, bool(source.validation))
                        yield Document(text, digest, side, (index, count))
                    else:
                        empty[part.name] += 1
                if not count:
                    empty[part.name] += 1
    finally:
        if empty:
            log.warning(
                "Files or records without text, which give no document: %d, starting with %s.",
                empty.total(),
                next(iter(empty)),
            )
