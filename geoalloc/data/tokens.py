"""`tokens/NAME-FP/`: a tokenizer and token shards, which grow with the largest budget so far.

The user's own token files stay where they lie, and the manifest says that they were checked.

    manifest.json            settings, dtype, checksums, and where reading stands
    train-00000.bin, ...     flat little-endian ids: uint16, or uint32 past 65,536 ids
    validation.bin           the same, for the validation set
    validation_place.json    in its place, if the ids lie in the user's token files
    tokenizer/               loads with AutoTokenizer
"""

import logging
from collections.abc import Callable, Sized
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from geoalloc import hub
from geoalloc.artefact import Artefact
from geoalloc.data.characters import META, stands_as_tokenizer
from geoalloc.data.corpus import Corpus
from geoalloc.data.documents import PROBE, START, TRAIN, VALIDATION, Source, documents
from geoalloc.data.manifest import MANIFEST, TOKENIZER, Manifest, read_manifest
from geoalloc.data.overlap import ALLOW, MAX_SHARE, leaked
from geoalloc.data.selection import MIN_DOCUMENTS, Selection, feeding, fill
from geoalloc.data.text import Text
from geoalloc.data.token_files import (
    MAX_VALIDATION_TOKENS,
    note_validation,
    open_token_files,
    sides_of,
)
from geoalloc.data.token_stream import CHUNK_TOKENS, TokenStream, chunks
from geoalloc.errors import require
from geoalloc.model.size import OWN_BPE
from geoalloc.pinned import NO_FILES, PinnedFiles, pin_matching, remembered
from geoalloc.store import artefact_folder, atomic_write, file_digest, fingerprint, require_own
from geoalloc.training.job import Job

log = logging.getLogger(__name__)

RECIPE = 1

MIN_BPE_CHARS = 2_000_000

_REPEATS = "data.repeats"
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
        if text.leaks():
            own[_REPEATS] = "removed"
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
        clean = text.repeats().removed_from if _REPEATS in self.settings else None
        manifest = read_manifest(folder) or self._start(folder, clean)
        manifest.verify_tokenizer(folder)
        encoder = Encoder(folder / TOKENIZER, manifest.end_of_text, manifest.dtype)
        if (own := text.source.validation) and self._lacks_validation(manifest):
            # First, so that a fault in it does not wait for the training text.
            with closing(documents(own, text.data, START)) as stream:
                texts = (document.text for document in stream)
                write_validation(folder, manifest, encoder, texts, MAX_VALIDATION_TOKENS)
        if text.source.tokenised:
            return
        if clean:
            log.info("Training leaves out the passages that the validation set holds too.")
        so_far = f", after the {manifest.train_tokens:,} that it holds" if manifest.train else ""
        goal = f" Reading stops at about {limit:,} training tokens." if limit else ""
        log.info("Writing tokens to %s%s.%s", folder, so_far, goal)
        sides = [PROBE] if own else [] if manifest.validation else [VALIDATION, PROBE]
        with text.building() if sides else nullcontext():
            selections = [text.held_out(side) for side in sides]
            start = None if manifest.covers(limit) else manifest.position
            with closing(feeding(text.source, text.data, selections, start)) as stream:
                extend_training(folder, manifest, encoder, stream, limit, clean)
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
        source, data = self.text.source, self.text.asked
        key = {"tokens": self.key, "markers": data.separator}
        if not data.trust_tokenizer:
            self._check_beside(corpus.tokenizer_folder)
            remembered(self.root, "checks", key, lambda: self._check_meaning(corpus))
        # Where we hold out by content ourselves, no document is on two sides.
        if (source.tokenised or source.validation) and not data.allow_overlap:
            span = {"tokens": self.key, "pool": self.limit, "scored": len(corpus.scored)}
            remembered(self.root, "checks", span, lambda: _check_overlap(corpus))
        return corpus

    def _check_beside(self, tokenizer: Path) -> None:
        from geoalloc.data.checks import require_no_other_beside

        for source in self._in_place:
            require_no_other_beside(tokenizer, source, self.text.data)

    def _check_meaning(self, corpus: Corpus) -> None:
        """It asks no host for text, so tokens that are stored need no network."""
        from geoalloc.data.checks import require_as_given, require_fitting, sample_of, start_of
        from geoalloc.data.tokenizer import decoded_documents

        source, own, folder = self.text.source, self.text.source.validation, corpus.tokenizer_folder
        for each, ids in ((source, corpus.train), (own or source, corpus.validation)):
            if each.tokenised:
                require_fitting(folder, ids, each.label)
        if source.tokenised and own and not own.tokenised:
            require(
                any(corpus.end_of_text in ids for _, ids in chunks(corpus.train)),
                f"{source.label} holds no end-of-text id, and validation text would get one after "
                "each document. Set data.validation_path= to token files that were written alike.",
            )
        if own and own.files and not own.tokenised:
            self._check_text(folder, start_of(own))
        if source.tokenised:
            texts = decoded_documents(folder, corpus.end_of_text, corpus.train[:100_000])
            require_as_given(folder, Path(self.tokenizer.name), sample_of(iter(texts)))
        else:
            held = (sample_of(self.text.held_out(side).texts()) for side in (VALIDATION, PROBE))
            self._check_text(folder, sum(held, start_of(source) if source.files else []))

    def _check_text(self, tokenizer: Path, texts: list[str]) -> None:
        from geoalloc.data.checks import require_as_given, require_read_whole

        require_read_whole(tokenizer, texts, self.text.asked, self.text.source.label)
        require_as_given(tokenizer, Path(self.tokenizer.name), texts)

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

    def _start(self, folder: Path, clean: Callable[[str], str] | None) -> Manifest:
        """Put the tokenizer in `folder`, and open its manifest."""
        from geoalloc.data.checks import start_of
        from geoalloc.data.tokenizer import count_ids

        sample = folder / "bpe_sample.jsonl"  # on disk until the BPE is, so that a pass can resume
        with TemporaryDirectory() as scratch:
            made = Path(scratch)
            end_of_text = self._make_tokenizer(sample, made, clean or str)
            self._check_vocab(ids := count_ids(made))
            if not self.text.data.trust_tokenizer:  # a first look, before hours of work
                self._check_beside(made)
                if self.tokenizer.name != OWN_BPE:
                    self._check_text(made, start_of(self.text.source))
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

    def _make_tokenizer(self, sample_path: Path, folder: Path, clean: Callable[[str], str]) -> int:
        from geoalloc.data.tokenizer import copy_pretrained, train_bpe

        if self.tokenizer.identity != f"{OWN_BPE}-{self.vocab}":
            return copy_pretrained(self.tokenizer.name, self.tokenizer.commit, folder)
        log.info("Training a byte-level BPE of %d entries.", self.vocab)
        chars, text = max(MIN_BPE_CHARS, 500 * self.vocab), self.text
        sample = Selection(text.source, text.data, TRAIN, chars, sample_path)
        fill([sample], feeding(text.source, text.data, [sample]))
        texts = [clean(each)[: chars // MIN_DOCUMENTS] for each in sample.texts()]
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


def _check_overlap(corpus: Corpus) -> None:
    from geoalloc.data.tokenizer import delimiters

    log.info(f"Looking for the validation text in {len(corpus.train):,} training tokens.")
    span = min(max(len(corpus.scored), CHUNK_TOKENS), MAX_VALIDATION_TOKENS)
    marks = delimiters(corpus.tokenizer_folder, corpus.end_of_text)
    found = leaked([corpus.train], corpus.validation.part(0, span), marks)
    for part, what in ((found, "validation set"), (found[: len(corpus.scored)], "scored part")):
        require(
            part.mean() <= MAX_SHARE,
            f"At least {part.mean():.1%} of the {what} is also trained on, so the validation loss "
            "would be too low. Remove that text from data.path, set data.validation_path= to other "
            f"text, or set {ALLOW} to accept it.",
        )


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
