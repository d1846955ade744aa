"""tokens/NAME-FP: a tokenizer and token shards, which grow with the largest budget so far."""

import logging
from collections.abc import Sized
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from geoalloc.config.root import Config
from geoalloc.config.size import OWN_BPE
from geoalloc.data.documents import PROBE, TRAIN, VALIDATION, Source
from geoalloc.data.files import content_identity
from geoalloc.data.manifest import TOKENIZER, Manifest, read_manifest
from geoalloc.data.selection import MIN_DOCUMENTS, Selection, feeding, fill
from geoalloc.stages.text import held_out, open_source, text_settings, texts_of
from geoalloc.system import hub
from geoalloc.system.errors import require
from geoalloc.system.store import (
    artefact_folder,
    atomic_write,
    file_digest,
    fingerprint,
    locked,
    remove_partials,
)

if TYPE_CHECKING:
    from geoalloc.data.corpus import Corpus

log = logging.getLogger(__name__)

RECIPE = 1

MIN_BPE_CHARS = 2_000_000

_TOKENIZER_FILES = ("config.json", "*token*", "vocab*", "merges*", "*.model", "tekken.json")


def token_settings(config: Config) -> dict[str, Any]:
    """All that a protocol must hold about data: the token files, and the pool taken from them."""
    source = open_source(config)
    return {**_folder_settings(config, source), "data.max_tokens": _pool_limit(config, source)}


def ensure_tokens(config: Config) -> "Corpus":
    from geoalloc.data.corpus import Corpus

    context, val_tokens = config.size.context, int(config.train.val_tokens)
    require(
        val_tokens >= context,
        f"train.val_tokens must be at least size.context, which is {context}.",
    )
    require(
        config.data.max_tokens is None or config.data.max_tokens >= context + 1,
        f"data.max_tokens must be above size.context, which is {context}.",
    )
    source = open_source(config)
    settings, limit = _folder_settings(config, source), _pool_limit(config, source)
    key = fingerprint(settings)
    name = f"{source.label}-{Path(config.size.tokenizer).name}"
    folder = artefact_folder(config.root_path / "tokens", name, key)
    manifest = read_manifest(folder)
    if not (manifest and manifest.validation and manifest.covers(limit)):
        with locked(config.root_path, f"tokens-{key}"):
            folder = artefact_folder(folder.parent, name, key)
            remove_partials(folder)
            manifest = read_manifest(folder) or _start(config, source, settings, folder)
            _extend(config, source, folder, manifest, limit)
    _check_vocab(config, manifest.vocab_size)
    _require_training_text(source, manifest.train)
    corpus = Corpus(folder, manifest, context=context, limit=limit, val_tokens=val_tokens)
    _check_amounts(config, source, corpus)
    return corpus


def _pool_limit(config: Config, source: Source) -> int | None:
    if config.data.max_tokens is not None:
        return int(config.data.max_tokens)
    # The last window needs one token beyond those that the budget predicts from.
    return config.budget + 1 if source.streamed else None


def _folder_settings(config: Config, source: Source) -> dict[str, Any]:
    name, root = config.size.tokenizer, config.root_path
    if name == OWN_BPE:
        tokenizer = f"{OWN_BPE}-{config.size.vocab}"
    elif (folder := Path(name).expanduser()).is_dir():
        found = {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}
        files = sorted(file for file in found if file.is_file())
        tokenizer = content_identity(root, files, [file.name for file in files])
    else:
        require(not folder.exists(), f"size.tokenizer={name} is a file. Name its folder.")
        tokenizer = f"{name}@{hub.revision(root, name, 'model')}"
    own = {"size.tokenizer": tokenizer, "data.tokens_recipe": RECIPE}
    return {**text_settings(config, source), **own}


def _start(config: Config, source: Source, settings: dict[str, Any], folder: Path) -> Manifest:
    """Put the tokenizer in `folder`, and open its manifest."""
    from geoalloc.data.tokenizer import count_ids

    sample = folder / "bpe_sample.jsonl"  # on disk until the BPE is, so that a pass can resume
    with TemporaryDirectory() as scratch:
        made = Path(scratch)
        end_of_text = _make_tokenizer(config, source, sample, made)
        ids = count_ids(made)
        _check_vocab(config, ids)
        digests = {
            file.name: file_digest(file) for file in sorted(made.iterdir()) if file.is_file()
        }
        remove_partials(folder / TOKENIZER)
        for name in digests:
            with atomic_write(folder / TOKENIZER / name) as partial:
                partial.write_bytes((made / name).read_bytes())
    manifest = Manifest(settings, "<u2" if ids <= 2**16 else "<u4", ids, end_of_text, digests)
    manifest.save(folder)
    sample.unlink(missing_ok=True)
    return manifest


def _make_tokenizer(config: Config, source: Source, sample_path: Path, folder: Path) -> int:
    from geoalloc.data.tokenizer import copy_pretrained, train_bpe

    name, vocab = config.size.tokenizer, config.size.vocab
    if name == OWN_BPE:
        log.info("Training a byte-level BPE of %d entries.", vocab)
        chars = max(MIN_BPE_CHARS, 500 * vocab)
        sample = Selection(source, config.data, TRAIN, chars, sample_path)
        fill([sample], feeding(source, config.data, [sample]))
        texts = [text[: chars // MIN_DOCUMENTS] for text in sample.texts()]
        _require_training_text(source, texts)
        return train_bpe(texts, vocab, folder)
    if (local := Path(name).expanduser()).is_dir():
        return copy_pretrained(str(local), None, folder)
    return copy_pretrained(name, hub.revision(config.root_path, name, "model"), folder)


def _extend(
    config: Config, source: Source, folder: Path, manifest: Manifest, limit: int | None
) -> None:
    """Write what the manifest lacks, in one pass that also gathers the held-out documents."""
    from geoalloc.data.shards import extend_training, write_validation
    from geoalloc.data.tokenizer import Encoder

    if manifest.validation and manifest.covers(limit):
        return
    _check_vocab(config, manifest.vocab_size)
    manifest.verify_tokenizer(folder)
    encoder = Encoder(folder / TOKENIZER, manifest.end_of_text, manifest.dtype)
    so_far = f", after the {manifest.train_tokens:,} that it holds" if manifest.train else ""
    goal = f" Reading stops at about {limit:,} training tokens." if limit else ""
    log.info("Writing tokens to %s%s.%s", folder, so_far, goal)
    with held_out(config, source, [] if manifest.validation else [VALIDATION, PROBE]) as selections:
        start = None if manifest.covers(limit) else manifest.position
        with closing(feeding(source, config.data, selections, start)) as stream:
            extend_training(folder, manifest, encoder, stream, limit)
            fill(selections, stream)
    if selections:
        write_validation(folder, manifest, encoder, texts_of(selections[0], source))
    documents = sum(shard.documents for shard in manifest.train)
    log.info(
        "Prepared %s training tokens from %s documents.",
        f"{manifest.train_tokens:,}",
        f"{documents:,}",
    )


def _check_vocab(config: Config, ids: int) -> None:
    require(
        ids <= config.size.vocab,
        f"size.tokenizer={config.size.tokenizer} has {ids:,} ids, more than "
        f"size.vocab={config.size.vocab}. Set size.vocab={-(-ids // 64) * 64}.",
    )


def _require_training_text(source: Source, found: Sized) -> None:
    require(
        len(found),
        f"{source.label} is too small: no document falls on the training side. Add text.",
    )


def _check_amounts(config: Config, source: Source, corpus: "Corpus") -> None:
    context = config.size.context
    too_small = f"{source.label} is too small for size.context={context}"
    require(
        corpus.train_windows,
        f"{too_small}: it has {corpus.train_tokens} training tokens. Add text or lower "
        "size.context.",
    )
    require(
        corpus.validation_windows,
        f"{too_small}: its validation side does not fill one window. Add text, raise "
        "data.validation_share or lower size.context.",
    )
    if config.budget > (pool := corpus.train_windows * context):
        log.warning(
            f"The budget of {config.budget:,} tokens repeats the data: it makes "
            f"{config.budget / pool:.2f} passes over {pool:,} training tokens."
        )
    if corpus.validation_windows < config.train.val_tokens // context:
        log.warning(
            f"Validation uses all the {corpus.validation_windows * context:,} tokens that are held "
            f"out, fewer than train.val_tokens={config.train.val_tokens:,.0f}."
        )
