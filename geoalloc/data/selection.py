"""A bounded, fair sample of one side of a corpus."""

import hashlib
import heapq
import json
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from geoalloc.data.documents import START, Document, Position, Source, digest_of, documents
from geoalloc.data.settings import Data
from geoalloc.errors import UserError
from geoalloc.store import atomic_write, check_format, owner, require_own

FORMAT = 2  # 1 did not name its owner
MIN_DOCUMENTS = 64  # so that a few books cannot fill a selection
SAVE_SECONDS = 30


class Selection:
    """The distinct documents of `side` with the lowest hashes, up to about `chars` characters.

    A local corpus is read to its end, and a stream only until the selection is full. With a
    `path`, the selection is kept there, and continues from where it was last saved: a line of
    state, then a line for each document.
    """

    def __init__(
        self, source: Source, data: Data, side: str, chars: int, path: Path | None = None
    ) -> None:
        self.side = side
        self.position = START
        self.complete = False
        self._streamed, self._wanted, self._path = source.streamed, chars, path
        self._kept: dict[int, tuple[int, bytes]] = {}  # by rank: characters, and a line of JSON
        self._highest_first: list[int] = []
        self._chars = 0
        self._saved_at = time.monotonic()
        if path and path.exists():
            self._load(path, data.seed)

    def __len__(self) -> int:
        return len(self._kept)

    def texts(self) -> Iterator[str]:
        """In the order of their hashes, so any prefix is a fair sample too."""
        return (json.loads(line)["text"] for line in self._lines())

    def offer(self, document: Document) -> None:
        if self.complete or document.end <= self.position:
            return
        self.position = document.end
        if document.side != self.side:
            return
        self._keep(document.digest, document.text)
        if self._streamed and self._is_full(self._chars, len(self)):
            self.finish()
        elif time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def finish(self) -> None:
        if not self.complete:
            self.complete = True
            self.save()

    def save(self) -> None:
        if self._path:
            with atomic_write(self._path) as partial, partial.open("wb") as file:
                file.write(json.dumps(self._state(FORMAT, owner(self._path))).encode() + b"\n")
                file.writelines(self._lines())
        self._saved_at = time.monotonic()

    def _load(self, path: Path, seed: int) -> None:
        damaged = UserError(f"{path} is damaged. Delete it, and run the command again.")
        try:
            with path.open("rb") as file:
                state = json.loads(file.readline())
                check_format(path, state["format"], FORMAT)
                self.position, self.complete = tuple(state["position"]), state["complete"]
                for line in file:
                    text = json.loads(line)["text"]
                    self._keep(digest_of(text, seed), text)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise damaged from error
        if state != self._state(state["format"], state.get("owner")):
            raise damaged
        require_own(path, state.get("owner"), owner(path))

    def _state(self, format: int, name: str | None) -> dict[str, object]:
        state = {"format": format, "complete": self.complete, "position": list(self.position)}
        state |= {"owner": name} if name else {}
        checksum = hashlib.sha256(json.dumps(state).encode())
        for line in self._lines():
            checksum.update(line)
        return {**state, "sha256": checksum.hexdigest()}

    def _lines(self) -> Iterator[bytes]:
        return (self._kept[rank][1] for rank in sorted(self._kept))

    def _is_full(self, chars: int, count: int) -> bool:
        return chars >= self._wanted and count >= MIN_DOCUMENTS

    def _keep(self, digest: bytes, text: str) -> None:
        rank = int.from_bytes(digest, "big")
        if rank in self._kept:
            return
        line = json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"
        self._kept[rank] = len(text), line
        self._chars += len(text)
        heapq.heappush(self._highest_first, -rank)
        while True:
            rest = self._chars - self._kept[-self._highest_first[0]][0]
            if not self._is_full(rest, len(self) - 1):
                return
            del self._kept[-heapq.heappop(self._highest_first)]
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
