"""A bounded, fair sample of one side of a corpus."""

import heapq
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import START, Document, Position, Source, digest_of, documents
from geoalloc.errors import require
from geoalloc.store import fingerprint, read_json, write_json

FORMAT = 1
MIN_DOCUMENTS = 64  # so that a few books cannot fill a selection
SAVE_SECONDS = 30


class Selection:
    """The distinct documents of `side` with the lowest hashes, up to about `chars` characters.

    A local corpus is read to its end, and a stream only until the selection is full. With a
    `path`, the selection is kept there, and continues from where it was last saved.
    """

    def __init__(
        self, source: Source, data: Data, side: str, chars: int, path: Path | None = None
    ) -> None:
        self.side = side
        self.position = START
        self.complete = False
        self._streamed, self._wanted, self._path = source.streamed, chars, path
        self._texts: dict[int, str] = {}
        self._highest_first: list[int] = []
        self._chars = 0
        self._saved_at = time.monotonic()
        if path and path.exists():
            stored = read_json(path, format=FORMAT)
            require(
                stored.pop("checksum", None) == fingerprint(stored),
                f"{path} is damaged: its checksum is wrong. Delete it and run the command again.",
            )
            self.position, self.complete = tuple(stored["position"]), stored["complete"]
            for text in stored["documents"]:
                self._keep(digest_of(text, data.seed), text)

    def texts(self) -> list[str]:
        """In the order of their hashes, so any prefix is a fair sample too."""
        return [self._texts[rank] for rank in sorted(self._texts)]

    def offer(self, document: Document) -> None:
        if self.complete or document.end <= self.position:
            return
        self.position = document.end
        if document.side != self.side:
            return
        self._keep(document.digest, document.text)
        if self._streamed and self._is_full(self._chars, len(self._texts)):
            self.finish()
        elif time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def finish(self) -> None:
        if not self.complete:
            self.complete = True
            self.save()

    def save(self) -> None:
        if self._path:
            state = {"complete": self.complete, "position": self.position}
            stored = {**state, "documents": self.texts()}
            checksum = fingerprint({"format": FORMAT, **stored})
            write_json(self._path, {"checksum": checksum, **stored}, format=FORMAT)
        self._saved_at = time.monotonic()

    def _is_full(self, chars: int, count: int) -> bool:
        return chars >= self._wanted and count >= MIN_DOCUMENTS

    def _keep(self, digest: bytes, text: str) -> None:
        rank = int.from_bytes(digest, "big")
        if rank in self._texts:
            return
        self._texts[rank] = text
        self._chars += len(text)
        heapq.heappush(self._highest_first, -rank)
        while True:
            rest = self._chars - len(self._texts[-self._highest_first[0]])
            if not self._is_full(rest, len(self._texts) - 1):
                return
            del self._texts[-heapq.heappop(self._highest_first)]
            self._chars = rest


def feeding(
    source: Source, data: Data, selections: Sequence[Selection], start: Position | None = None
) -> Generator[Document, None, None]:
    """One pass that serves every selection, and its caller from `start` on or earlier."""
    hungry = [selection for selection in selections if not selection.complete]
    starts = [selection.position for selection in hungry] + ([start] if start else [])
    if not starts:
        return
    try:
        with closing(documents(source, data, min(starts))) as stream:
            for document in stream:
                for selection in hungry:
                    selection.offer(document)
                yield document
    except Exception:
        for selection in hungry:
            if not selection.complete and selection.position != START:
                selection.save()
        raise
    for selection in hungry:
        selection.finish()


def fill(selections: Sequence[Selection], stream: Generator[Document, None, None]) -> None:
    """Read on in `stream`, which is `feeding` the selections, until they are complete."""
    with closing(stream):
        while not all(selection.complete for selection in selections):
            next(stream, None)
