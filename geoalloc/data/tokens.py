"""`tokens/NAME-FP/`: a tokenizer and token shards, which grow with the largest budget so far.

The user's own token files stay where they lie, and the manifest says that they were checked.

    manifest.json            settings, dtype, checksums, and where reading stands
    train-00000.bin, ...     flat little-endian ids: uint16, or uint32 past 65,536 ids
    validation.bin           the same, for the validation set
    validation_place.json    in its place, if the ids lie in the user's token files
    tokenizer/               loads with AutoTokenizer
"""

import logging
import shutil
from collections.abc import Sized
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from geoalloc.data import checks
from geoalloc.data.corpus import Corpus, TokenStream, chunks
from geoalloc.data.documents import PROBE, START, TRAIN, VALIDATION, documents
from geoalloc.data.overlap import Repeats, require_unseen
from geoalloc.data.shards import MANIFEST, TOKENIZER, Manifest, Writer, read_manifest
from geoalloc.data.text import MIN_DOCUMENTS, Selection, Text, feeding, fill
from geoalloc.data.token_files import (
    MAX_VALIDATION_TOKENS,
    note_validation,
    open_token_files,
    sides_of,
)
from geoalloc.data.tokenizer import TokenizerSource, count_ids, decoded_documents, train_bpe
from geoalloc.errors import require
from geoalloc.model.size import OWN_BPE
from geoalloc.pinned import remembered
from geoalloc.store import (
    artefact_folder,
    atomic_write,
    cached,
    clear_partials,
    file_digest,
    fingerprint,
    locked,
    require_own,
)
from geoalloc.training.job import Job

log = logging.getLogger(__name__)

RECIPE = 1
MIN_BPE_CHARS = 2_000_000

_REPEATS = "data.repeats"
_BPE_SAMPLE = "bpe_sample.jsonl"  # on disk until the BPE is, so that gathering it can resume


class Tokens:
    """The ids of a text. The training pool is the first `limit` of them, or all."""

    def __init__(
        self, text: Text, tokenizer: TokenizerSource, vocab: int, limit: int | None
    ) -> None:
        self.text, self.tokenizer, self.vocab, self.limit = text, tokenizer, vocab, limit
        own = {"size.tokenizer": tokenizer.identity, "data.tokens_recipe": RECIPE}
        if validation := text.source.validation:
            own["data.validation_source"] = validation.identity
        if text.leaks():
            own[_REPEATS] = "removed"
        self.root, self.settings = text.root, text.settings | own
        self.key = f"tokens-{fingerprint(self.settings)}"
        self._token_files = [each for each in (text.source, validation) if each and each.tokenised]

    @property
    def path(self) -> Path:
        name = f"{self.text.source.label}-{Path(self.tokenizer.name).name}"
        return artefact_folder(self.root / "tokens", name, fingerprint(self.settings), MANIFEST)

    def find(self) -> Manifest | None:
        """The manifest, if the validation set and the whole pool are stored."""
        if not (manifest := read_manifest(self.path)):
            return None
        require_own(self.path / MANIFEST, f"tokens-{fingerprint(manifest.settings)}", self.key)
        self._check_vocab(manifest.vocab_size)
        return manifest if self._has_validation(manifest) and manifest.covers(self.limit) else None

    def ensure(self) -> Manifest:
        return cached(self.root, self.key, self.find, self._build)

    def corpus(self, job: Job) -> Corpus:
        """The windows that `job` reads, built first if need be, and checked."""
        context, val_tokens = job.size.context, int(job.train.val_tokens)
        require(
            val_tokens >= context,
            f"train.val_tokens must be at least size.context, which is {context}.",
        )
        require(
            self.limit is None or self.limit > context,
            f"data.max_tokens must be above size.context, which is {context}.",
        )
        manifest, folder = self.ensure(), self.path
        manifest.verify_tokenizer(folder)
        train, validation = self._streams(folder, manifest)
        corpus = Corpus(
            folder, folder / TOKENIZER, manifest.end_of_text, train, validation, context, val_tokens
        )
        self._check_amounts(corpus, job)
        source, data = self.text.source, self.text.asked
        if not data.trust_tokenizer:
            self._check_beside(corpus.tokenizer_folder)
            key = {"tokens": self.key, "markers": data.separator}
            remembered(self.root, "checks", key, lambda: self._check_tokenizer(corpus))
        # Where we hold out by content ourselves, no document is on two sides.
        if (source.tokenised or source.validation) and not data.allow_overlap:
            span = {"tokens": self.key, "pool": self.limit, "scored": len(corpus.scored)}
            remembered(self.root, "checks", span, lambda: require_unseen(corpus))
        return corpus

    def _streams(self, folder: Path, manifest: Manifest) -> tuple[TokenStream, TokenStream]:
        """The training pool and the validation ids, from our shards or from the user's files."""
        source, data, own = self.text.source, self.text.data, self.text.source.validation
        if source.tokenised:
            files = open_token_files(source.files, manifest.vocab_size, data.dtype)
            train, _, validation = sides_of(files, data, bool(own))
        else:
            self._require_training_text(manifest.train)
            train = manifest.open(folder, manifest.shards_for(self.limit))
        if manifest.validation:
            return train.part(0, self.limit), manifest.open(folder, [manifest.validation])
        if own:
            validation = TokenStream(open_token_files(own.files, manifest.vocab_size, data.dtype))
        note_validation(folder, (own or source).files, data.dtype, len(validation))
        return train.part(0, self.limit), validation

    def _has_validation(self, manifest: Manifest) -> bool:
        source = self.text.source
        return bool(manifest.validation) or (source.validation or source).tokenised

    # Building

    def _build(self) -> None:
        """Write what the manifest lacks."""
        folder, text = self.path, self.text
        clear_partials(folder)
        repeats = text.repeats() if _REPEATS in self.settings else None
        manifest = read_manifest(folder) or self._start(folder, repeats)
        writer = Writer(folder, manifest)
        if (own := text.source.validation) and not self._has_validation(manifest):
            # First, so that a fault in it does not wait for the training text.
            with closing(documents(own, text.data, START)) as stream:
                writer.write_validation((each.text for each in stream), MAX_VALIDATION_TOKENS)
        if not text.source.tokenised:
            self._tokenize(writer, repeats)

    def _tokenize(self, writer: Writer, repeats: Repeats | None) -> None:
        """Extend the training shards, in one pass that also gathers the held-out documents."""
        text, manifest, limit = self.text, writer.manifest, self.limit
        if repeats:
            log.info("Training leaves out the passages that the validation set holds too.")
        so_far = f", after the {manifest.train_tokens:,} that it holds" if manifest.train else ""
        goal = f" Reading stops at about {limit:,} training tokens." if limit else ""
        log.info("Writing tokens to %s%s.%s", writer.folder, so_far, goal)
        if text.source.validation:
            sides = [PROBE]
        else:
            sides = [] if manifest.validation else [VALIDATION, PROBE]
        with ExitStack() as stack:
            if sides:
                stack.enter_context(locked(self.root, text.key))
                text.clear_partials()
            selections = [text.held_out(side) for side in sides]
            start = None if manifest.covers(limit) else manifest.position
            with closing(feeding(text.source, text.data, selections, start)) as stream:
                writer.extend_training(stream, limit, repeats.removed_from if repeats else None)
                fill(selections, stream)
        if VALIDATION in sides:
            writer.write_validation(text.texts_of(selections[0]), None)
        count = sum(shard.documents for shard in manifest.train)
        log.info(f"Prepared {manifest.train_tokens:,} training tokens from {count:,} documents.")

    def _start(self, folder: Path, repeats: Repeats | None) -> Manifest:
        """Make the tokenizer and check it. Then store it in `folder`, with an empty manifest."""
        learns = self.tokenizer.identity == f"{OWN_BPE}-{self.vocab}"
        with TemporaryDirectory() as scratch:
            made = Path(scratch)
            if learns:
                end_of_text = train_bpe(self._bpe_sample(folder, repeats), self.vocab, made)
            else:
                end_of_text = self.tokenizer.copy_to(made)
            self._check_vocab(ids := count_ids(made))
            if not self.text.data.trust_tokenizer:  # a first look, before hours of work
                self._check_beside(made)
                if not learns:
                    self._check_text(made, checks.start_of(self.text.source))
            self._check_ids(made, end_of_text, ids)
            digests = {}
            for file in sorted(filter(Path.is_file, made.iterdir())):
                digests[file.name] = file_digest(file)
                with atomic_write(folder / TOKENIZER / file.name) as partial:
                    shutil.copyfile(file, partial)
        manifest = Manifest(
            self.settings, "<u2" if ids <= 2**16 else "<u4", ids, end_of_text, digests
        )
        manifest.exhausted = self.text.source.tokenised
        manifest.save(folder)
        (folder / _BPE_SAMPLE).unlink(missing_ok=True)
        return manifest

    def _bpe_sample(self, folder: Path, repeats: Repeats | None) -> list[str]:
        """The training text from which our own BPE is learned."""
        log.info("Training a byte-level BPE of %d entries.", self.vocab)
        chars = max(MIN_BPE_CHARS, 500 * self.vocab)
        sample = Selection(self.text.source, self.text.data, TRAIN, chars, folder / _BPE_SAMPLE)
        sample.gather()
        self._require_training_text(sample)
        texts = map(repeats.removed_from, sample.texts()) if repeats else sample.texts()
        return [text[: chars // MIN_DOCUMENTS] for text in texts]

    # Checks

    def _check_vocab(self, ids: int) -> None:
        require(
            ids <= self.vocab,
            f"size.tokenizer={self.tokenizer.name} has {ids:,} ids, more than "
            f"size.vocab={self.vocab}. Set size.vocab={-(-ids // 64) * 64}.",
        )

    def _require_training_text(self, found: Sized) -> None:
        message = "is too small: no document falls on the training side. Add text."
        require(len(found), f"{self.text.source.label} {message}")

    def _check_beside(self, tokenizer: Path) -> None:
        for source in self._token_files:
            checks.require_no_other_beside(tokenizer, source, self.text.data)

    def _check_ids(self, tokenizer: Path, end_of_text: int, vocab: int) -> None:
        """Read the user's token files through once, and show how they begin."""
        dtype = self.text.data.dtype
        opened = [open_token_files(each.files, vocab, dtype) for each in self._token_files]
        for source, files in zip(self._token_files, opened, strict=True):
            start = " ".join(decoded_documents(tokenizer, end_of_text, files[0][:24])).strip()
            log.info(
                f"Checking the {sum(map(len, files)):,} {files[0].dtype.name} ids of {source.label}"
                f", which stay where they are. With {self.tokenizer.name} they begin {start!r}."
            )
            for file in files:
                file.check_ids()

    def _check_tokenizer(self, corpus: Corpus) -> None:
        """Require that it suits the corpus. Only local text is read, so this needs no network."""
        source, own, folder = self.text.source, self.text.source.validation, corpus.tokenizer_folder
        for each, ids in ((source, corpus.train), (own or source, corpus.validation)):
            if each.tokenised:
                checks.require_fitting(folder, ids, each.label)
        if source.tokenised and own and not own.tokenised:
            require(
                any(corpus.end_of_text in ids for _, ids in chunks(corpus.train)),
                f"{source.label} holds no end-of-text id, and validation text would get one after "
                "each document. Set data.validation_path= to token files that were written alike.",
            )
        if own and own.files and not own.tokenised:
            self._check_text(folder, checks.start_of(own))
        if source.tokenised:
            texts = decoded_documents(folder, corpus.end_of_text, corpus.train[:100_000])
            checks.require_as_given(folder, Path(self.tokenizer.name), checks.sample_of(texts))
        else:
            texts = checks.start_of(source) if source.files else []
            for side in (VALIDATION, PROBE):
                texts += checks.sample_of(self.text.held_out(side).texts())
            self._check_text(folder, texts)

    def _check_text(self, tokenizer: Path, texts: list[str]) -> None:
        checks.require_read_whole(tokenizer, texts, self.text.asked, self.text.source.label)
        checks.require_as_given(tokenizer, Path(self.tokenizer.name), texts)

    def _check_amounts(self, corpus: Corpus, job: Job) -> None:
        """Require a window on each side, and say so if `job` asks for more than there is."""
        source, context = self.text.source, corpus.context
        too_small = f"{source.label} is too small for size.context={context}"
        require(
            corpus.train_windows,
            f"{too_small}: it has {len(corpus.train)} training tokens. Add text or lower "
            "size.context.",
        )
        require(
            corpus.validation_windows,
            f"The validation set {own.label} does not fill one window of size.context={context}. "
            "Add text or lower size.context."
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
                f"Validation uses all the {corpus.validation_windows * context:,} tokens that are "
                f"held out, fewer than train.val_tokens={job.train.val_tokens:,.0f}."
            )
        elif own and len(corpus.validation) - len(corpus.scored) >= context:
            log.info(
                f"The validation loss is that of the first {len(corpus.scored) - 1:,} tokens of "
                f"{own.label}, which has more. Raise train.val_tokens to score more of it."
            )
