"""The data of a finished run: the ids to score it on, and those that it was trained on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from geoalloc.data.corpus import Ids, TokenStream
from geoalloc.data.documents import START, TRAIN, Source, documents
from geoalloc.data.settings import NO_SEPARATOR, Data
from geoalloc.data.shards import MANIFEST, Manifest, encoded, read_manifest
from geoalloc.data.sources import resolve_source
from geoalloc.data.token_files import noted_validation, open_token_files, sides_of
from geoalloc.data.tokenizer import Encoder, count_ids
from geoalloc.errors import UserError
from geoalloc.runs import Run
from geoalloc.store import artefact_folder, as_record, fingerprint, read_json

RUN_WARNINGS = "data_warnings.json"


def first_ids(
    source: Source,
    data: Data,
    tokenizer: Path,
    end_of_text: int,
    limit: int,
    marks: Sequence[int],
) -> np.ndarray:
    """The first `limit` ids of `source`, as int64. `tokenizer` is a folder with a tokenizer.json.

    `marks` are the ids around each document: `end_of_text`, and one that opens it.
    Without either, a blank line lies between two.
    """
    if source.tokenised:
        files = open_token_files(source.files, count_ids(tokenizer), data.dtype)
        left = limit
        for file in files:
            file.check_ids(left)
            left = max(0, left - len(file))
        return TokenStream(files)[:limit]
    opening = np.array([each for each in marks if each != end_of_text], "<u4")
    with closing(documents(source, data, START)) as stream:
        texts = ("\n\n" * bool(at and not marks) + each.text for at, each in enumerate(stream))
        found = [
            np.append(opening, ids if end_of_text in marks else ids[:-1])
            for ids in _encoded(texts, tokenizer, end_of_text, limit)
        ]
    return np.concatenate([opening[:0], *found])[:limit].astype(np.int64)


def _encoded(
    texts: Iterable[str], tokenizer: Path, end_of_text: int, limit: int | None
) -> Iterator[np.ndarray]:
    """Whole documents, until they hold `limit` ids besides their ends."""
    encoder, count = Encoder(tokenizer, end_of_text, "<u4"), 0
    with closing(encoded(encoder, ((text, START) for text in texts))) as results:
        for ids, _ in results:
            yield ids
            if limit is not None and (count := count + len(ids) - 1) >= limit:
                return


def token_folder(root: Path, run: Run) -> Path:
    """Where the tokens of `run` are, or were."""
    own = {
        key: value
        for key, value in run.identity.protocol_settings.items()
        if key == "size.tokenizer" or (key.startswith("data.") and key != "data.max_tokens")
    }
    return artefact_folder(root / "tokens", "NAME", fingerprint(own), MANIFEST)


def training_ids(root: Path, run: Run, end_of_text: int) -> Iterable[Ids] | None:
    """A run's pool: its stored tokens, or else from its corpus. None if neither is on this disk."""
    limit = run.identity.protocol_settings.get("data.max_tokens")
    manifest = read_manifest(folder := token_folder(root, run))
    if manifest and manifest.train and manifest.covers(limit):
        shards = [np.memmap(folder / each.file, manifest.dtype, "r") for each in manifest.train]
        return [TokenStream(shards).part(0, limit)]
    if not (found := _corpus_of(root, run)):
        return None
    source, data = found
    if source.tokenised:
        files = open_token_files(source.files, count_ids(run.folder), data.dtype)
        return [sides_of(files, data, bool(source.validation)).train.part(0, limit)]
    texts = (each.text for each in documents(source, data, START) if each.side == TRAIN)
    return _encoded(texts, run.folder, end_of_text, limit)


def _corpus_of(root: Path, run: Run) -> tuple[Source, Data] | None:
    """The local corpus that `run` was trained on, if it is still there and unchanged."""
    trained, given = run.identity.protocol_settings, run.command.get("data") or {}
    if given.get("kind") == "hub" and not Path(given["path"]).expanduser().is_dir():
        return None
    for by_name in (None, True, False):  # whichever gives the files that it read
        with suppress(UserError, OSError, TypeError):
            data = Data(**given | {"split_by_name": by_name})
            data.separator = trained.get("data.separator", NO_SEPARATOR)
            if (source := resolve_source(data, root)).identity == trained["data.source"]:
                return source, data
    return None


def validation_ids(folder: Path, manifest: Manifest, count: int) -> np.ndarray | None:
    """The first `count` validation ids of a token folder, wherever they lie, or None."""
    if shard := manifest.validation:
        return manifest.open(folder, [shard])[:count]
    stream = noted_validation(folder, manifest.vocab_size)
    return None if stream is None else stream[:count]


def warnings_of_runs(runs: Sequence[Run]) -> list[str]:
    """The faults of their corpus that older runs stored. They still taint the losses."""
    found: list[str] = []
    for path in (run.folder / RUN_WARNINGS for run in runs):
        try:
            if path.exists():
                found += as_record(read_json(path, format=1).get("warnings"), list[str], path)
        except (UserError, OSError) as error:
            found.append(str(error))
    return list(dict.fromkeys(found))
