"""`text/NAME-FP/`: the probe and validation documents, the same for every size and budget."""

import hashlib
import heapq
import json
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from geoalloc.data.checks import require_no_other_beside
from geoalloc.data.documents import (
    PROBE,
    START,
    TRAIN,
    VALIDATION,
    Document,
    Position,
    Source,
    digest_of,
    documents,
    normalised,
)
from geoalloc.data.overlap import Repeats
from geoalloc.data.readers import TEXT, format_read, pieces_of
from geoalloc.data.settings import Data
from geoalloc.data.token_files import open_token_files, sides_of
from geoalloc.data.tokenizer import TokenizerSource, count_ids, decoded_documents
from geoalloc.errors import UserError, require
from geoalloc.pinned import remembered
from geoalloc.settings import hashed_settings
from geoalloc.store import (
    artefact_folder,
    atomic_write,
    cached,
    check_format,
    clear_partials,
    fingerprint,
    owner,
    require_own,
)

RECIPE = 1
FORMAT = 2  # 1 did not name its owner

# 32M characters of web text are about 7M GPT-2 tokens.
HELD_OUT_CHARS = {PROBE: 3_000_000, VALIDATION: 32_000_000}
MIN_DOCUMENTS = 64  # so that a few books cannot fill a selection
SAVE_SECONDS = 30


class Text:
    """A corpus and the way in which it is split. Token files need their `tokenizer`."""

    def __init__(
        self, root: Path, data: Data, source: Source, tokenizer: TokenizerSource | None = None
    ) -> None:
        self.root, self.source, self._tokenizer = root, source, tokenizer
        self.asked = data  # as the user gave it
        self.data = data.separated_by(source.separator)  # as the corpus is read
        settings = hashed_settings(self.data) | {"source": source.identity, "text_recipe": RECIPE}
        if tokenizer:
            # A validation set of the user's moves the probes to the very end of the files.
            settings["decoded_by"] = tokenizer.identity
            settings["ends_in_validation"] = not source.validation
        self.settings = {f"data.{key}": value for key, value in settings.items()}
        self.fingerprint = fingerprint(self.settings)
        self.key = f"text-{self.fingerprint}"

    def find(self) -> list[str] | None:
        """The probe documents, if they are stored."""
        probes = self.held_out(PROBE)
        return list(self.texts_of(probes)) if probes.complete else None

    def ensure(self) -> list[str]:
        """The probe documents. The validation side is gathered with the tokens."""
        return cached(self.root, self.key, self.find, self._build)

    def _build(self) -> None:
        self.clear_partials()
        probes = self.held_out(PROBE)
        if self._tokenizer:
            for count, text in enumerate(self._decoded_probes(self._tokenizer), 1):
                probes.offer(Document(text, digest_of(text, self.data.seed), PROBE, (0, count)))
            probes.finish()
        else:
            probes.gather()

    def _decoded_probes(self, tokenizer: TokenizerSource) -> Iterator[str]:
        """The ids that token files hold out, as text that any reference can read."""
        source, data = self.source, self.data
        with TemporaryDirectory() as scratch:
            end_of_text = tokenizer.copy_to(folder := Path(scratch))
            if not data.trust_tokenizer:
                require_no_other_beside(folder, source, data)
            files = open_token_files(source.files, count_ids(folder), data.dtype)
            ids = sides_of(files, data, bool(source.validation)).probe[:]
            texts = decoded_documents(folder, end_of_text, ids)
        pieces = (piece for text in texts for piece in pieces_of(iter([text]), data))
        return filter(None, map(normalised, pieces))

    def clear_partials(self) -> None:
        """The caller holds the lock named `key`."""
        for folder in self.root.glob(f"text/*-{self.fingerprint}"):
            clear_partials(folder)

    def held_out(self, side: str) -> "Selection":
        """The probe or the validation documents, as far as they are stored."""
        file = f"{side}.jsonl"
        folder = artefact_folder(self.root / "text", self.source.label, self.fingerprint, file)
        return Selection(self.source, self.data, side, HELD_OUT_CHARS[side], folder / file)

    def texts_of(self, selection: "Selection") -> Iterator[str]:
        """The documents of a held-out side, which must have some."""
        label, side = self.source.label, selection.side
        require(
            len(selection),
            f"{label} is too small: no document falls on the {side} side. Add text, raise "
            f"data.{side}_share, or cut plain text finer with data.document_chars.",
        )
        return selection.texts()

    def repeats(self) -> Repeats:
        """The passages that are on both the validation and the training side, in two passes."""
        validation = Selection(self.source, self.data, VALIDATION, HELD_OUT_CHARS[VALIDATION])
        validation.gather()
        stream = documents(self.source, self.data, START)
        return Repeats(validation.texts(), (each.text for each in stream if each.side == TRAIN))

    def leaks(self) -> bool:
        """Whether local plain text has so many repeats that training must leave them out."""
        source = self.source
        if source.tokenised or source.validation or self.data.allow_overlap:
            return False
        is_plain = any(format_read(str(file.location)) == TEXT for file in source.files)
        key = self.settings
        return is_plain and remembered(self.root, "repeats", key, lambda: self.repeats().matter())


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
        self._source, self._data, self._wanted, self._path = source, data, chars, path
        self._kept: dict[int, tuple[int, bytes]] = {}  # by rank: characters, and a line of JSON
        self._highest_first: list[int] = []
        self._chars = 0
        self._saved_at = time.monotonic()
        if path and path.exists():
            self._load(path, data.seed)

    def __len__(self) -> int:
        return len(self._kept)

    def texts(self) -> Iterator[str]:
        """The documents in the order of their hashes, so any prefix is a fair sample too."""
        return (json.loads(line)["text"] for line in self._lines())

    def gather(self) -> None:
        """Read the corpus until the selection is complete."""
        fill([self], feeding(self._source, self._data, [self]))

    def offer(self, document: Document) -> None:
        """Consider the next document of the corpus."""
        if self.complete or document.end <= self.position:
            return
        self.position = document.end
        if document.side != self.side:
            return
        self._keep(document.digest, document.text)
        if self._source.streamed and self._is_full(self._chars, len(self)):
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
    """The documents from `start` on, or from earlier. Each is first offered to the selections."""
    unfinished = [selection for selection in selections if not selection.complete]
    starts = [selection.position for selection in unfinished] + ([start] if start else [])
    if not starts:
        return
    try:
        with closing(documents(source, data, min(starts))) as stream:
            for document in stream:
                for selection in unfinished:
                    selection.offer(document)
                yield document
    except Exception:
        for selection in unfinished:
            if not selection.complete and selection.position != START:
                selection.save()
        raise
    for selection in unfinished:
        selection.finish()


def fill(selections: Sequence[Selection], stream: Generator[Document, None, None]) -> None:
    """Read on in `stream`, which is `feeding` the selections, until they are complete."""
    with closing(stream):
        while not all(selection.complete for selection in selections):
            next(stream, None)
