"""`tokens/NAME-FP/`: a tokenizer and token shards, which grow with the largest budget so far.

The user's own token files stay where they lie, and the manifest says that they were checked.

    manifest.json            settings, dtype, checksums, and where reading stands
    train-00000.bin, ...     flat little-endian ids: uint16, or uint32 past 65,536 ids
    validation.bin           the same, for the validation set
    validation_place.json    in its place, if the ids lie in the user's token files
    warnings-FP.json         what `TokenChecks` found
    tokenizer/               loads with AutoTokenizer
"""

import logging
from collections.abc import Sized
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from geoalloc.artefacts.base import Artefact
from geoalloc.artefacts.text import Text
from geoalloc.artefacts.token_checks import TokenChecks
from geoalloc.config.size import OWN_BPE
from geoalloc.data.characters import META, stands_as_tokenizer
from geoalloc.data.corpus import Corpus
from geoalloc.data.documents import PROBE, START, TRAIN, VALIDATION, Source, documents
from geoalloc.data.doubts import RUN_WARNINGS, separator_warnings, write_warnings
from geoalloc.data.manifest import MANIFEST, TOKENIZER, Manifest, read_manifest
from geoalloc.data.selection import MIN_DOCUMENTS, Selection, feeding, fill
from geoalloc.data.token_files import (
    MAX_VALIDATION_TOKENS,
    note_validation,
    open_token_files,
    sides_of,
)
from geoalloc.data.token_stream import TokenStream
from geoalloc.system import hub
from geoalloc.system.errors import require
from geoalloc.system.pinned import NO_FILES, PinnedFiles, pin_matching
from geoalloc.system.store import (
    artefact_folder,
    atomic_write,
    file_digest,
    fingerprint,
    require_own,
)
from geoalloc.training.job import Job

log = logging.getLogger(__name__)

RECIPE = 1

MIN_BPE_CHARS = 2_000_000

_TOKENIZER_FILES = "config.json *token* vocab* merges* *.model tekken.json"


@dataclass(frozen=True)
class TokenizerSource:
    name: str  # a hub id, a folder, or OWN_BPE
    identity: str
    files: PinnedFiles = NO_FILES
    commit: str | None = None


def pin_tokenizer(root: Path, name: str, vocab: int) -> TokenizerSource:
    if name == OWN_BPE:
        return TokenizerSource(name, f"{OWN_BPE}-{vocab}")
    if (folder := Path(name).expanduser()).is_dir():
        pinned = pin_matching(
            root, folder, META if stands_as_tokenizer(folder) else _TOKENIZER_FILES
        )
        identity = pinned.identity([file.path.name for file in pinned.files])
        return TokenizerSource(str(folder), identity, pinned)
    require(not folder.exists(), f"size.tokenizer={name} is a file. Name its folder.")
    commit = hub.revision(root, name, "model")
    return TokenizerSource(name, f"{name}@{commit}", commit=commit)


class Tokens(Artefact[Manifest]):
    def __init__(
        self, text: Text, tokenizer: TokenizerSource, vocab: int, limit: int | None
    ) -> None:
        """The training pool is the first `limit` tokens, or all of them."""
        self.text, self.tokenizer, self.vocab, self.limit = text, tokenizer, vocab, limit
        own = {"size.tokenizer": tokenizer.identity, "data.tokens_recipe": RECIPE}
        if validation := text.source.validation:
            own["data.validation_source"] = validation.identity
        self.settings = text.settings | own
        self._in_place = [each for each in (text.source, validation) if each and each.tokenised]
        key = fingerprint(self.settings)
        super().__init__(text.root, f"tokens-{key}", f"tokens/*-{key}/**/*", tokenizer.files)

    @property
    def path(self) -> Path:
        name = f"{self.text.source.label}-{Path(self.tokenizer.name).name}"
        return artefact_folder(self.root / "tokens", name, fingerprint(self.settings), MANIFEST)

    def find(self) -> Manifest | None:
        if manifest := read_manifest(self.path):
            require_own(self.path / MANIFEST, f"tokens-{fingerprint(manifest.settings)}", self.key)
            self._check_vocab(manifest.vocab_size)
        whole = manifest and not self._lacks_validation(manifest) and manifest.covers(self.limit)
        return manifest if whole else None

    def build(self) -> None:
        """Write what the manifest lacks, in one pass that also gathers the held-out documents."""
        from geoalloc.data.shards import extend_training, write_validation
        from geoalloc.data.tokenizer import Encoder

        folder, text, limit = self.path, self.text, self.limit
        manifest = read_manifest(folder) or self._start(folder)
        manifest.verify_tokenizer(folder)
        encoder = Encoder(folder / TOKENIZER, manifest.end_of_text, manifest.dtype)
        if (own := text.source.validation) and self._lacks_validation(manifest):
            # First, so that a fault in it does not wait for the training text.
            with closing(documents(own, text.data, START)) as stream:
                texts = (document.text for document in stream)
                write_validation(folder, manifest, encoder, texts, MAX_VALIDATION_TOKENS)
        if text.source.tokenised:
            return
        so_far = f", after the {manifest.train_tokens:,} that it holds" if manifest.train else ""
        goal = f" Reading stops at about {limit:,} training tokens." if limit else ""
        log.info("Writing tokens to %s%s.%s", folder, so_far, goal)
        sides = [PROBE] if own else [] if manifest.validation else [VALIDATION, PROBE]
        with text.building() if sides else nullcontext():
            selections = [text.held_out(side) for side in sides]
            start = None if manifest.covers(limit) else manifest.position
            with closing(feeding(text.source, text.data, selections, start)) as stream:
                extend_training(folder, manifest, encoder, stream, limit)
                fill(selections, stream)
        if VALIDATION in sides:
            write_validation(folder, manifest, encoder, text.texts_of(selections[0]), None)
        count = sum(shard.documents for shard in manifest.train)
        log.info(f"Prepared {manifest.train_tokens:,} training tokens from {count:,} documents.")

    def _lacks_validation(self, manifest: Manifest) -> bool:
        source = self.text.source
        return not (manifest.validation or (source.validation or source).tokenised)

    def corpus(self, job: Job) -> Corpus:
        """The windows that `job` reads, from files that are built first if need be."""
        context, val_tokens = job.size.context, int(job.train.val_tokens)
        require(
            val_tokens >= context,
            f"train.val_tokens must be at least size.context, which is {context}.",
        )
        require(
            self.limit is None or self.limit > context,
            f"data.max_tokens must be above size.context, which is {context}.",
        )
        manifest = self.ensure()
        if not self.text.source.tokenised:
            self._require_training_text(manifest.train)
        train, validation = self._streams_in_place(manifest.vocab_size)
        corpus = Corpus(
            self.path,
            manifest,
            context=context,
            limit=self.limit,
            val_tokens=val_tokens,
            train=train,
            validation=validation,
        )
        _check_amounts(job, self.text.source, corpus)
        if checks := self._checks(job):
            checks.ensure(corpus)
        return corpus

    def warnings(self, job: Job) -> list[str]:
        """Those of the files' names, and those of the tokens once they have been checked."""
        checks = self._checks(job)
        return (checks and checks.find()) or []

    def record_warnings(self, job: Job, run_folder: Path) -> None:
        """For the report, which may be made when the corpus is no longer at hand."""
        text = self.text
        if found := self.warnings(job) + separator_warnings(text.source, text.data, self.root):
            write_warnings(run_folder / RUN_WARNINGS, found)

    def _checks(self, job: Job) -> TokenChecks | None:
        """Where we hold out by content ourselves, no document is on two sides."""
        source = self.text.source
        return TokenChecks(self, job) if source.tokenised or source.validation else None

    def _streams_in_place(self, vocab: int) -> tuple[TokenStream | None, TokenStream | None]:
        """The training and the validation tokens, each if it lies in the user's own files."""
        source, data, own = self.text.source, self.text.data, self.text.source.validation
        train = validation = None
        if source.tokenised:
            sides = sides_of(open_token_files(source.files, vocab, data.dtype), data, bool(own))
            train, validation = sides.train, None if own else sides.validation
        if own and own.tokenised:
            validation = TokenStream(open_token_files(own.files, vocab, data.dtype))
        if validation:
            note_validation(self.path, (own or source).files, data.dtype, len(validation))
        return train, validation

    def _check_ids(self, tokenizer: Path, end_of_text: int, vocab: int) -> None:
        from geoalloc.data.tokenizer import decoded_documents

        dtype = self.text.data.dtype
        opened = [open_token_files(each.files, vocab, dtype) for each in self._in_place]
        for source, files in zip(self._in_place, opened, strict=True):
            start = " ".join(decoded_documents(tokenizer, end_of_text, files[0][:24])).strip()
            log.info(
                f"Checking the {sum(map(len, files)):,} {files[0].dtype.name} ids of {source.label}"
                f", which stay where they are. With {self.tokenizer.name} they begin {start!r}."
            )
            for file in files:
                file.check_ids()

    def _start(self, folder: Path) -> Manifest:
        """Put the tokenizer in `folder`, and open its manifest."""
        from geoalloc.data.tokenizer import count_ids

        sample = folder / "bpe_sample.jsonl"  # on disk until the BPE is, so that a pass can resume
        with TemporaryDirectory() as scratch:
            made = Path(scratch)
            end_of_text = self._make_tokenizer(sample, made)
            self._check_vocab(ids := count_ids(made))
            self._check_ids(made, end_of_text, ids)
            files = sorted(file for file in made.iterdir() if file.is_file())
            digests = {file.name: file_digest(file) for file in files}
            for file in files:
                with atomic_write(folder / TOKENIZER / file.name) as partial:
                    partial.write_bytes(file.read_bytes())
        dtype = "<u2" if ids <= 2**16 else "<u4"
        manifest = Manifest(self.settings, dtype, ids, end_of_text, digests)
        manifest.exhausted = self.text.source.tokenised
        manifest.save(folder)
        sample.unlink(missing_ok=True)
        return manifest

    def _make_tokenizer(self, sample_path: Path, folder: Path) -> int:
        from geoalloc.data.tokenizer import copy_pretrained, train_bpe

        if self.tokenizer.identity != f"{OWN_BPE}-{self.vocab}":
            return copy_pretrained(self.tokenizer.name, self.tokenizer.commit, folder)
        log.info("Training a byte-level BPE of %d entries.", self.vocab)
        chars, text = max(MIN_BPE_CHARS, 500 * self.vocab), self.text
        sample = Selection(text.source, text.data, TRAIN, chars, sample_path)
        fill([sample], feeding(text.source, text.data, [sample]))
        texts = [each[: chars // MIN_DOCUMENTS] for each in sample.texts()]
        self._require_training_text(texts)
        return train_bpe(texts, self.vocab, folder)

    def _check_vocab(self, ids: int) -> None:
        require(
            ids <= self.vocab,
            f"size.tokenizer={self.tokenizer.name} has {ids:,} ids, more than "
            f"size.vocab={self.vocab}. Set size.vocab={-(-ids // 64) * 64}.",
        )

    def _require_training_text(self, found: Sized) -> None:
        message = "is too small: no document falls on the training side. Add text."
        require(len(found), f"{self.text.source.label} {message}")


def _check_amounts(job: Job, source: Source, corpus: Corpus) -> None:
    context = job.size.context
    too_small = f"{source.label} is too small for size.context={context}"
    require(
        corpus.train_windows,
        f"{too_small}: it has {corpus.train_tokens} training tokens. Add text or lower "
        "size.context.",
    )
    require(
        corpus.validation_windows,
        f"The validation set {own.label} does not fill one window of size.context={context}. Add "
        "text or lower size.context."
        if (own := source.validation)
        else f"{too_small}: its validation side does not fill one window. Add text, raise "
        "data.validation_share or lower size.context.",
    )
    if job.budget > (pool := corpus.train_windows * context):
        log.warning(
            f"The budget of {job.budget:,} tokens repeats the data: it makes "
            f"{job.budget / pool:.2f} passes over {pool:,} training tokens."
        )
    if corpus.validation_windows < job.train.val_tokens // context:
        log.warning(
            f"Validation uses all the {corpus.validation_windows * context:,} tokens that are held "
            f"out, fewer than train.val_tokens={job.train.val_tokens:,.0f}."
        )
    elif own and len(corpus.validation) - len(corpus.scored) >= context:
        log.info(
            f"The validation loss is that of the first {len(corpus.scored) - 1:,} tokens of "
            f"{own.label}, which has more. Raise train.val_tokens to score more of it."
        )
