"""The loss on a text, which is packed and cut into windows as validation text is in training."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from geoalloc.config.data import Data
from geoalloc.data.documents import START, VALIDATION, Source, documents
from geoalloc.data.manifest import MANIFEST, read_manifest, verify
from geoalloc.data.selection import Selection
from geoalloc.data.tokenizer import Encoder
from geoalloc.evaluations import NATS, Measure
from geoalloc.model.loss import SummedLoss
from geoalloc.model.saving import TOKENIZER
from geoalloc.runs import Run
from geoalloc.scoring.scorer import MIXED, Machine, Measured, Scorer
from geoalloc.system.errors import require
from geoalloc.system.logs import warn_once
from geoalloc.system.store import Settings, artefact_folder, file_digest, fingerprint

log = logging.getLogger(__name__)

LOSS = Measure("loss", "loss", NATS, higher_is_better=False)
BITS_PER_BYTE = Measure("bits_per_byte", "loss", "bits per byte", higher_is_better=False)

_CORPUS = ("data.source", "data.subset", "data.split", "data.column")
_CHARS_PER_TOKEN = 10  # to gather for each token of the limit: twice what English needs


class _TextScorer(Scorer):
    @abstractmethod
    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        """Each but the first is predicted."""

    def score(self, run: Run, model: Any) -> Measured:
        assert run.result
        end_of_text, precision = model.config.eos_token_id, self.machine.precision(run.result)
        tokens, context = self.tokens(run, end_of_text), model.config.max_position_embeddings
        size = count_bytes(tokens[1:], run.folder, end_of_text)
        require(size, f"There is too little to score in {self.about}. Add text.")
        device, loss = self.machine.device, SummedLoss()
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, precision == MIXED):
            batches = _windows(tokens, context, self.machine.microbatch(context))
            nats = float(sum(loss(model, torch.from_numpy(rows).to(device)) for rows in batches))
        values = {LOSS: nats / (len(tokens) - 1), BITS_PER_BYTE: nats / math.log(2) / size}
        return Measured(values, {"tokens": len(tokens) - 1, "bytes": size}, precision)


def _windows(tokens: np.ndarray, context: int, microbatch: int) -> Iterator[np.ndarray]:
    """Rows of `context + 1` tokens at stride `context`, and then the shorter rest."""
    whole = (len(tokens) - 1) // context
    for first in range(0, whole, microbatch):
        starts = context * np.arange(first, min(first + microbatch, whole))
        yield tokens[starts[:, None] + np.arange(context + 1)].astype(np.int64)
    if len(rest := tokens[whole * context :]) > 1:
        yield rest[None].astype(np.int64)


def count_bytes(tokens: np.ndarray, tokenizer_folder: Path, end_of_text: int) -> int:
    """The UTF-8 length of the text that the tokens stand for. The end of a document has none."""
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / TOKENIZER))
    pieces = np.split(tokens, np.flatnonzero(tokens == end_of_text))
    texts = (tokenizer.decode(ids[ids != end_of_text].tolist(), False) for ids in pieces)
    return sum(len(text.encode()) for text in texts)


class OwnText(_TextScorer):
    """The very tokens behind each run's val_loss."""

    def __init__(self, machine: Machine, root: Path, limit: int | None) -> None:
        settings = {"data.kind": VALIDATION, "data.max_tokens": limit}
        super().__init__(machine, "validation", VALIDATION, "each run's own validation text", settings)
        self._root, self._limit = root, limit

    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        assert run.result
        own = {
            key: value
            for key, value in run.identity.protocol_settings.items()
            if key == "size.tokenizer" or (key.startswith("data.") and key != "data.max_tokens")
        }
        folder = artefact_folder(self._root / "tokens", "NAME", fingerprint(own), MANIFEST)
        manifest = read_manifest(folder)
        require(
            manifest and manifest.validation,
            f"Its validation tokens, {folder}, are gone. Restore them, or build them again with "
            "`geoalloc prepare` and the settings that it was trained with.",
        )
        assert manifest and manifest.validation
        verify(folder, {manifest.validation.file: manifest.validation.sha256})
        count = min(run.result.val_tokens, self._limit or run.result.val_tokens)
        return np.fromfile(folder / manifest.validation.file, manifest.dtype, count + 1)


class OtherText(_TextScorer):
    """All of a corpus, or a fair sample of its documents, in each run's own tokens."""

    def __init__(
        self, machine: Machine, source: Source, data: Data, settings: Settings, limit: int
    ) -> None:
        settings = {key: value for key, value in settings.items() if not key.endswith("_share")}
        about = f"the text of {data.path or source.label}"
        if data.kind == "hub":
            about += f" ({', '.join(filter(None, (data.subset, data.split)))})"
        super().__init__(
            machine, "text", source.label, about, settings | {"data.max_tokens": limit}
        )
        self._source, self._data, self._limit = source, data, limit
        self._selection = Selection(source, data, VALIDATION, _CHARS_PER_TOKEN * limit)
        self._by_tokenizer: dict[tuple[str, int], np.ndarray] = {}

    def prepare(self) -> None:
        selection = self._selection
        with closing(documents(self._source, self._data, START)) as stream:
            for document in stream:
                selection.offer(document._replace(side=VALIDATION))
                if selection.complete:
                    break
        require(len(selection), f"{self._source.label} holds no text to score.")

    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        trained = run.identity.protocol_settings
        if all(trained.get(key) == self.settings[key] for key in _CORPUS):
            warn_once(
                f"Warning: runs were trained on {self._source.label}, and all of it is scored, so "
                "their loss is too low. For its held-out part alone, leave out data=."
            )
        key = file_digest(run.folder / TOKENIZER), end_of_text
        if key not in self._by_tokenizer:
            self._by_tokenizer[key] = self._encode(Encoder(run.folder, end_of_text, "<u4"))
        return self._by_tokenizer[key]

    def _encode(self, encoder: Encoder) -> np.ndarray:
        texts, parts, count = self._selection.texts(), [np.zeros(0, "<u4")], 0
        while count <= self._limit + 1 and (batch := list(islice(texts, 256))):
            parts.append(encoder(batch)[0])
            count += len(parts[-1])
        if count > self._limit + 1:
            log.info(f"Only {self._limit:,} tokens of the text are scored. See data.max_tokens.")
        return np.concatenate(parts)[: self._limit + 1]
