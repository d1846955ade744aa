"""Our own token files, and the manifest that lists them.

Shards are only ever added, and hold the same bytes however often the work is broken off. A file
belongs to the folder once the manifest lists it.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from geoalloc.data.corpus import TokenStream
from geoalloc.data.documents import START, TRAIN, VALIDATION, Document, Position, normalised
from geoalloc.data.tokenizer import Encoder
from geoalloc.errors import require
from geoalloc.machine import cores
from geoalloc.store import (
    Settings,
    as_record,
    atomic_write,
    file_digest,
    fingerprint,
    read_json,
    write_json,
)

FORMAT = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"

MIN_SHARD_TOKENS = 1 << 18
BATCH_CHARS_PER_CORE = 1 << 18

# One document's ids, and where the next record starts.
Encoded = tuple[np.ndarray, Position]


@dataclass
class Shard:
    file: str
    tokens: int
    documents: int
    sha256: str


@dataclass
class Manifest:
    settings: Settings
    dtype: str
    vocab_size: int
    end_of_text: int
    tokenizer: dict[str, str]  # the SHA-256 of each file
    train: list[Shard] = field(default_factory=list)
    validation: Shard | None = None
    position: Position = START  # where the text of the next training shard starts
    exhausted: bool = False  # the shards hold the whole training side

    @property
    def train_tokens(self) -> int:
        return sum(shard.tokens for shard in self.train)

    def covers(self, limit: int | None) -> bool:
        """Whether the first `limit` training tokens, or for None all of them, are on disk."""
        return self.exhausted or (limit is not None and self.train_tokens >= limit)

    def shards_for(self, limit: int | None) -> list[Shard]:
        """The training shards that hold the first `limit` tokens."""
        starts = accumulate((shard.tokens for shard in self.train), initial=0)
        return [
            each for each, at in zip(self.train, starts, strict=False) if not limit or at < limit
        ]

    def open(self, folder: Path, shards: list[Shard]) -> TokenStream:
        """The ids of `shards`, checksums verified."""
        _verify(folder, {shard.file: shard.sha256 for shard in shards})
        mapped = (np.memmap(folder / shard.file, self.dtype, "r") for shard in shards)
        return TokenStream([np.asarray(each) for each in mapped])

    def save(self, folder: Path) -> None:
        stored = asdict(self)
        write_json(folder / MANIFEST, {"checksum": fingerprint(stored), **stored}, format=FORMAT)

    def verify_tokenizer(self, folder: Path) -> None:
        _verify(folder, {f"{TOKENIZER}/{name}": digest for name, digest in self.tokenizer.items()})


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    stored = read_json(path, format=FORMAT)
    del stored["format"]
    require(stored.pop("checksum", None) == fingerprint(stored), _damaged(path, folder))
    return as_record(stored, Manifest, path)


def _verify(folder: Path, digests: Mapping[str, str]) -> None:
    """Hash the files afresh: a failing disk changes bytes and leaves the timestamps alone."""
    for name, digest in digests.items():
        path = folder / name
        require(path.is_file() and file_digest(path) == digest, _damaged(path, folder))


def _damaged(path: Path, folder: Path) -> str:
    return (
        f"{path} is damaged or missing: it does not match its checksum. Restore it, or delete "
        f"{folder} and run the command again, which rebuilds the same tokens."
    )


class Writer:
    """Adds shards to a token folder, and saves its manifest after each."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        manifest.verify_tokenizer(folder)
        self.folder, self.manifest = folder, manifest
        self._encoder = Encoder(folder / TOKENIZER, manifest.end_of_text, manifest.dtype)

    def extend_training(
        self, stream: Iterable[Document], limit: int | None, clean: Callable[[str], str] | None
    ) -> None:
        """Append the training documents of `stream`, each after `clean`, up to `limit` tokens."""
        manifest, start = self.manifest, self.manifest.position
        wanted = ((d.text, d.end) for d in stream if d.side == TRAIN and d.end > start)
        if clean:
            wanted = ((left, end) for text, end in wanted if (left := normalised(clean(text))))
        with closing(encoded(self._encoder, wanted)) as results:
            while not manifest.covers(limit):
                if first := next(results, None):
                    # Growing shards stay few, and bound what a kill loses or a budget overshoots.
                    size = max(MIN_SHARD_TOKENS, manifest.train_tokens // 16)
                    path = self.folder / f"train-{len(manifest.train):05d}.bin"
                    shard, manifest.position = _write(path, chain([first], results), size)
                    manifest.train.append(shard)
                else:
                    manifest.exhausted = True
                manifest.save(self.folder)

    def write_validation(self, texts: Iterable[str], limit: int | None) -> None:
        with closing(encoded(self._encoder, ((text, START) for text in texts))) as results:
            shard, _ = _write(self.folder / f"{VALIDATION}.bin", results, limit)
        require(shard.tokens, "The validation set holds no text. Check data.validation_path.")
        self.manifest.validation = shard
        self.manifest.save(self.folder)


def _write(path: Path, results: Iterator[Encoded], size: int | None) -> tuple[Shard, Position]:
    """Write whole documents until there are `size` tokens; return where the last one ended."""
    tokens, documents, position, checksum = 0, 0, START, hashlib.sha256()
    with atomic_write(path) as partial, partial.open("wb", buffering=1 << 20) as file:
        for ids, end in results:
            file.write(ids.data)
            checksum.update(ids.data)
            tokens, documents, position = tokens + len(ids), documents + 1, end
            if size is not None and tokens >= size:
                break
    return Shard(path.name, tokens, documents, checksum.hexdigest()), position


def encoded(
    encoder: Encoder, texts: Iterable[tuple[str, Position]]
) -> Generator[Encoded, None, None]:
    """The ids of each text. Two batches are encoded while this thread reads and writes."""
    pending: deque[tuple[Future[tuple[np.ndarray, np.ndarray]], list[Position]]] = deque()

    def oldest() -> Iterator[Encoded]:
        future, ends = pending.popleft()
        ids, stops = future.result()
        return zip(np.split(ids, stops[:-1]), ends, strict=True)

    with ThreadPoolExecutor(2) as workers:
        for batch, ends in _batches(texts, BATCH_CHARS_PER_CORE * min(cores(), 32)):
            pending.append((workers.submit(encoder, batch), ends))
            if len(pending) > 2:
                yield from oldest()
        while pending:
            yield from oldest()


def _batches(
    texts: Iterable[tuple[str, Position]], chars: int
) -> Iterator[tuple[list[str], list[Position]]]:
    batch, ends, held = [], [], 0
    for text, end in texts:
        batch.append(text)
        ends.append(end)
        held += len(text) + 100  # an encoding has a fixed cost too
        if held >= chars:
            yield batch, ends
            batch, ends, held = [], [], 0
    if batch:
        yield batch, ends
