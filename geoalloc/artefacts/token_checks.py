"""`tokens/NAME-FP/warnings-FP.json`: what is doubtful in tokens that geoalloc did not split."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from geoalloc.artefacts.base import Artefact
from geoalloc.data.corpus import Corpus
from geoalloc.data.doubts import read_warnings, write_warnings
from geoalloc.data.overlap import PASSAGE, find_overlap
from geoalloc.data.token_files import MAX_VALIDATION_TOKENS
from geoalloc.data.token_stream import CHUNK_TOKENS
from geoalloc.system.store import fingerprint
from geoalloc.training.job import Job

if TYPE_CHECKING:
    from geoalloc.artefacts.tokens import Tokens

log = logging.getLogger(__name__)

RECIPE = 1

_ENOUGH_TOKENS = 10_000  # for some id to come from the last quarter of the vocabulary


class TokenChecks(Artefact[list[str]]):
    """Its value is the warnings, for the training pool of a job."""

    def __init__(self, tokens: "Tokens", job: Job) -> None:
        self.tokens = tokens
        # More than a small job scores, so that the answer is about the set and holds for the next.
        self._span = min(max(int(job.train.val_tokens), CHUNK_TOKENS), MAX_VALIDATION_TOKENS)
        read = {"tokens": tokens.key, "pool": tokens.limit, "validation": self._span}
        key = fingerprint({"recipe": RECIPE, **read})
        self._name = f"warnings-{key}.json"
        super().__init__(tokens.root, f"warnings-{key}", f"tokens/*/warnings-{key}*")

    def find(self) -> list[str] | None:
        path = self.tokens.path / self._name
        return read_warnings(path) if path.exists() else None

    def build(self, corpus: Corpus) -> None:
        warnings = [*self._unused_ids(corpus), *self._overlap(corpus)]
        write_warnings(self.tokens.path / self._name, warnings)
        for warning in warnings:
            log.warning("Warning: %s", warning)

    def _unused_ids(self, corpus: Corpus) -> Iterator[str]:
        """A larger tokenizer than the true one passes the check of the ids."""
        source = self.tokens.text.source
        for each, stream in ((source, corpus.train), (source.validation, corpus.validation)):
            if each and each.tokenised and len(stream) >= _ENOUGH_TOKENS:
                ids = stream[:CHUNK_TOKENS]
                if ids.max() < 0.75 * corpus.vocab_size:
                    yield (
                        f"The first {len(ids):,} tokens of {each.label} hold no id above "
                        f"{ids.max():,}, and {self.tokens.tokenizer.name} has "
                        f"{corpus.vocab_size:,}. If another tokenizer wrote them, set "
                        "size.tokenizer= to it."
                    )
                    return

    def _overlap(self, corpus: Corpus) -> Iterator[str]:
        from geoalloc.data.tokenizer import delimiters

        log.info(f"Looking for the validation text in {len(corpus.train):,} training tokens.")
        marks = delimiters(corpus.tokenizer_folder, corpus.end_of_text)
        found = find_overlap(corpus.train, corpus.validation.part(0, self._span), marks)
        if not found.shared_tokens:
            log.info("No document of it, and no passage of %d tokens, was found there.", PASSAGE)
            return
        share = 100 * found.shared_tokens / found.tokens
        which = "first " if len(corpus.validation) > self._span else ""
        yield (
            f"The validation set overlaps the training text: at least {share:.3g}% of its "
            f"{which}{found.tokens:,} tokens lie in a document, or a passage of {PASSAGE} tokens, "
            f"that is also trained on. Of those {found.documents:,} documents, "
            f"{found.shared_documents:,} are there whole. That flatters the loss. To avoid it, "
            "remove them from data.path, or set data.validation_path= to other text."
        )
