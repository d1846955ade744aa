"""Write token shards: append-only, and the same bytes however often the work is broken off."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from geoalloc.data.documents import START, TRAIN, VALIDATION, Document, Position, normalised
from geoalloc.data.manifest import Manifest, Shard
from geoalloc.data.tokenizer import Encoder
from geoalloc.errors import require
from geoalloc.machine import cores
from geoalloc.store import atomic_write

MIN_SHARD_TOKENS = 1 << 18
BATCH_CHARS_PER_CORE = 1 << 18

# One document's ids, and where the next record starts.
Encoded = tuple[np.ndarray, Position]


def extend_training(
    folder: Path,
    manifest: Manifest,
    encoder: Encoder,
    stream: Iterable[Document],
    limit: int | None,
    clean: Callable[[str], str] | None,
) -> None:
    """Append shards from `stream` until the manifest covers `limit`."""
    start = manifest.position
    wanted = ((d.text, d.end) for d in stream if d.side == TRAIN and d.end > start)
    if clean:
        wanted = ((left, end) for text, end in wanted if (left := normalised(clean(text))))
    with closing(encoded(encoder, wanted)) as results:
        while not manifest.covers(limit):
            if first := next(results, None):
                # Growing shards stay few, and bound what a kill loses or a budget overshoots.
                size = max(MIN_SHARD_TOKENS, manifest.train_tokens // 16)
                path = folder / f"train-{len(manifest.train):05d}.bin"
                shard, manifest.position = _write(path, chain([first], results), size)
                manifest.train.append(shard)
            else:
                manifest.exhausted = True
            manifest.save(folder)


def write_validation(
    folder: Path, manifest: Manifest, encoder: Encoder, texts: Iterable[str], limit: int | None
) -> None:
    with closing(encoded(encoder, ((text, START) for text in texts))) as results:
        shard, _ = _write(folder / f"{VALIDATION}.bin", results, limit)
    require(shard.tokens, "The validation set holds no text. Check data.validation_path.")
    manifest.validation = shard
    manifest.save(folder)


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
    """Two batches are in the tokenizer while this thread reads and writes, so no core idles."""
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
