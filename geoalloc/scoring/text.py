"""The loss on a text, which is packed and cut into windows as validation text is in training."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from geoalloc.config.data import Data
from geoalloc.config.evaluate import NOT_SCORING
from geoalloc.config.fields import hashed_settings
from geoalloc.data.documents import VALIDATION, Source
from geoalloc.data.manifest import MANIFEST, read_manifest
from geoalloc.data.scoring import first_ids, validation_ids
from geoalloc.data.tokenizer import decoded_documents
from geoalloc.evaluations import NATS, Measure, SharedFault
from geoalloc.model.loss import SummedLoss
from geoalloc.model.saving import TOKENIZER
from geoalloc.runs import Run
from geoalloc.scoring.scorer import MIXED, Machine, Measured, Scorer
from geoalloc.system.errors import UserError, require
from geoalloc.system.logs import warn_once
from geoalloc.system.store import artefact_folder, file_digest, fingerprint, read_object

log = logging.getLogger(__name__)

LOSS = Measure("loss", "loss", NATS, higher_is_better=False)
BITS_PER_BYTE = Measure("bits_per_byte", "loss", "bits per byte", higher_is_better=False)

_CORPUS = ("data.source", "data.subset", "data.split", "data.column")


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
        yield tokens[starts[:, None] + np.arange(context + 1)]
    if len(rest := tokens[whole * context :]) > 1:
        yield rest[None]


def count_bytes(tokens: np.ndarray, tokenizer_folder: Path, end_of_text: int) -> int:
    """The UTF-8 length of the text that the tokens stand for. A special token has none."""
    texts = decoded_documents(tokenizer_folder, end_of_text, tokens)
    return sum(len(text.encode()) for text in texts)


class OwnText(_TextScorer):
    """The very tokens behind each run's val_loss."""

    def __init__(self, machine: Machine, root: Path, limit: int | None) -> None:
        settings = {"data.kind": VALIDATION, "data.max_tokens": limit}
        super().__init__(
            machine, "validation", VALIDATION, "each run's own validation text", settings
        )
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
        count = min(run.result.val_tokens, self._limit or run.result.val_tokens)
        ids = validation_ids(folder, manifest, count + 1) if manifest else None
        if ids is None:
            raise UserError(
                f"Its validation tokens, {folder}, are gone. Restore them, or build them again "
                "with `geoalloc prepare` and the settings that it was trained with."
            )
        return ids


class OtherText(_TextScorer):
    """A corpus from its start, in each run's own tokens."""

    def __init__(
        self, machine: Machine, source: Source, data: Data, limit: int, runs: Sequence[Run]
    ) -> None:
        own = hashed_settings(data) | {"source": source.identity, "max_tokens": limit}
        settings = {f"data.{key}": value for key, value in own.items() if key not in NOT_SCORING}
        about = f"the text of {data.path or source.label}"
        if data.kind == "hub":
            about += f" ({', '.join(filter(None, (data.subset, data.split)))})"
        if source.tokenised:
            settings["tokenizer"] = _one_tokenizer(runs)
        super().__init__(machine, "text", source.label, about, settings)
        self._source, self._data, self._limit = source, data, limit
        self._last: tuple[tuple[str, int], np.ndarray] | None = None  # with its tokenizer

    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        trained = run.identity.protocol_settings
        if all(trained.get(key) == self.settings[key] for key in _CORPUS):
            warn_once(
                f"Warning: runs were trained on {self._source.label}, and all of it is scored, so "
                "their loss is too low. For its held-out part alone, leave out data=."
            )
        tokenizer = file_digest(run.folder / TOKENIZER), end_of_text
        if not self._last or self._last[0] != tokenizer:
            self._last = tokenizer, self._read(run, end_of_text)
        return self._last[1]

    def _read(self, run: Run, end_of_text: int) -> np.ndarray:
        try:
            ids = first_ids(self._source, self._data, run.folder, end_of_text, self._limit + 2)
            require(len(ids) > 1, f"{self._source.label} holds no text to score.")
        except UserError as error:
            raise SharedFault(str(error)) from error
        if len(ids) > self._limit + 1:
            log.warning(
                f"Warning: only the first {self._limit:,} tokens of {self._source.label} are "
                "scored. For more, raise data.max_tokens."
            )
        return ids[: self._limit + 1]


def _one_tokenizer(runs: Sequence[Run]) -> str:
    """Token files do not say whose ids they hold, but they cannot be those of two tokenizers."""
    files = {run.identity.protocol: run.folder / TOKENIZER for run in runs}
    digests = {fingerprint(read_object(file)["model"]["vocab"]) for file in files.values()}
    require(
        len(digests) < 2,
        "data=tokens suits one tokenizer, and these runs have several. Choose the runs of the one "
        "that wrote the files, with size= or protocol=.",
    )
    return "".join(digests)
