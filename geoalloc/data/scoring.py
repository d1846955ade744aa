"""Ids to score a trained model on: those of a whole source, or its own validation tokens."""

from contextlib import closing
from pathlib import Path

import numpy as np

from geoalloc.config.data import Data
from geoalloc.data.documents import START, Source, documents
from geoalloc.data.manifest import Manifest, verify
from geoalloc.data.shards import encoded
from geoalloc.data.token_files import noted_validation, open_token_files
from geoalloc.data.token_stream import TokenStream
from geoalloc.data.tokenizer import Encoder, count_ids


def first_ids(
    source: Source, data: Data, tokenizer: Path, end_of_text: int, limit: int | None
) -> np.ndarray:
    """At most `limit` int64 ids. `tokenizer` is a folder with a tokenizer.json."""
    if source.tokenised:
        beside = source.validation.files if source.validation else ()
        files = open_token_files([*source.files, *beside], count_ids(tokenizer), data.dtype)
        left = limit
        for file in files:
            file.check_ids(left)
            left = None if left is None else max(0, left - len(file))
        return TokenStream(files)[:limit]
    encoder, found, count = Encoder(tokenizer, end_of_text, "<u4"), [np.empty(0, "<u4")], 0
    with (
        closing(documents(source, data, START)) as stream,
        closing(encoded(encoder, ((each.text, each.end) for each in stream))) as results,
    ):
        for ids, _ in results:
            found.append(ids)
            count += len(ids)
            if limit is not None and count >= limit:
                break
    return np.concatenate(found)[:limit].astype(np.int64)


def validation_ids(folder: Path, manifest: Manifest, count: int) -> np.ndarray | None:
    """The first `count` of a token folder's, wherever they lie. None if it has none yet."""
    if shard := manifest.validation:
        verify(folder, {shard.file: shard.sha256})
        return np.fromfile(folder / shard.file, manifest.dtype, count).astype(np.int64)
    stream = noted_validation(folder, manifest.vocab_size)
    return None if stream is None else stream[:count]
