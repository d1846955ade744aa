"""The loss on a text, which is packed and cut into windows as validation text is in training."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from geoalloc.data import checks
from geoalloc.data.documents import VALIDATION, Source
from geoalloc.data.overlap import ALLOW, MAX_SHARE, leaked
from geoalloc.data.scoring import first_ids, token_folder, training_ids, validation_ids
from geoalloc.data.settings import Data
from geoalloc.data.shards import read_manifest
from geoalloc.data.token_files import MAX_VALIDATION_TOKENS
from geoalloc.data.tokenizer import decoded_documents, delimiters
from geoalloc.errors import UserError, require
from geoalloc.evaluation.scorer import MIXED, Machine, Measured, Scorer
from geoalloc.evaluation.settings import NOT_SCORING
from geoalloc.evaluation.stored import NATS, Measure, Score, SharedFault
from geoalloc.model.loss import SummedLoss
from geoalloc.model.saving import TOKENIZER
from geoalloc.runs import Run
from geoalloc.settings import hashed_settings
from geoalloc.store import file_digest, fingerprint, read_object

log = logging.getLogger(__name__)

LOSS = Measure("loss", "loss", NATS, higher_is_better=False)
BITS_PER_BYTE = Measure("bits_per_byte", "loss", "bits per byte", higher_is_better=False)

_SEPARATORS = "separators"  # among a score's counts: how many kinds of id part its documents


class _TextScorer(Scorer):
    @abstractmethod
    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        """The text as the run's token ids. Each but the first is predicted."""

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


def _validation_tokens(root: Path, run: Run, limit: int | None = None) -> np.ndarray:
    assert run.result
    manifest = read_manifest(folder := token_folder(root, run))
    count = min(run.result.val_tokens, limit or run.result.val_tokens)
    ids = validation_ids(folder, manifest, count + 1) if manifest else None
    if ids is None:
        raise UserError(
            f"Its validation tokens, {folder}, are gone. Restore them, or build them again "
            "with `geoalloc prepare` and the settings that it was trained with."
        )
    return ids


class OwnText(_TextScorer):
    """The very tokens behind each run's val_loss."""

    def __init__(self, machine: Machine, root: Path, limit: int | None) -> None:
        settings = {"data.kind": VALIDATION, "data.max_tokens": limit}
        super().__init__(
            machine, "validation", VALIDATION, "each run's own validation text", settings
        )
        self._root, self._limit = root, limit

    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        return _validation_tokens(self._root, run, self._limit)


class OtherText(_TextScorer):
    """A corpus from its start, in each run's own tokens."""

    def __init__(
        self,
        machine: Machine,
        root: Path,
        source: Source,
        data: Data,
        limit: int,
        runs: Sequence[Run],
    ) -> None:
        read = hashed_settings(data.separated_by(source.separator))
        own = read | {"source": source.identity, "max_tokens": limit}
        settings = {f"data.{key}": value for key, value in own.items() if key not in NOT_SCORING}
        about = f"the text of {data.path or source.label}"
        if data.kind == "hub":
            about += f" ({', '.join(filter(None, (data.subset, data.split)))})"
        if source.tokenised:
            settings["tokenizer"] = _one_tokenizer(runs)
        super().__init__(machine, "text", source.label, about, settings)
        self._root, self._source, self._data, self._limit = root, source, data, limit
        self._separators: dict[str, list[int]] = {}  # by protocol
        self._last: tuple[object, np.ndarray] | None = None  # with how it was encoded

    def check(self, runs: Sequence[Run]) -> None:
        """Refuse text that a run's tokenizer cannot read, or that the run was trained on."""
        source, data = self._source, self._data
        pools = {
            (token_folder(self._root, run), _pool(run)): run for run in runs if _has_files(run)
        }
        for run in pools.values():
            end_of_text = read_object(run.folder / "config.json")["eos_token_id"]
            ids = self.tokens(run, end_of_text)[:MAX_VALIDATION_TOKENS]
            if source.tokenised and not data.trust_tokenizer:
                checks.require_no_other_beside(run.folder, source, data)
                checks.require_fitting(run.folder, ids, source.label)
            elif not data.trust_tokenizer:
                checks.require_read_whole(run.folder, checks.start_of(source), data, source.label)
            if not data.allow_overlap:
                self._require_unseen(run, ids, end_of_text)

    def _require_unseen(self, run: Run, ids: np.ndarray, end_of_text: int) -> None:
        place = run.identity.place
        if (pool := training_ids(self._root, run, end_of_text)) is None:
            raise UserError(
                f"The training tokens of {place} are gone, so it may have been trained on "
                f"{self.about}. Restore its corpus, run `geoalloc prepare` with its settings, or "
                f"set {ALLOW} to score without this check."
            )
        log.info("Looking for %s in the training tokens of %s.", self.about, place)
        share = leaked(pool, ids, delimiters(run.folder, end_of_text)).mean()
        require(
            share <= MAX_SHARE,
            f"{place} was trained on at least {share:.0%} of {self.about}, so its loss would be "
            f"too low. For its held-out text, leave out data=. If this is meant, set {ALLOW}.",
        )

    def score(self, run: Run, model: Any) -> Measured:
        measured = super().score(run, model)
        if self._copies_separators(run):
            measured.counts[_SEPARATORS] = len(self._separators[run.identity.protocol])
        return measured

    def is_current(self, run: Run, score: Score) -> bool:
        """Earlier releases always separated documents by the end-of-text id."""
        return _SEPARATORS in score.counts or not self._copies_separators(run)

    def _copies_separators(self, run: Run) -> bool:
        """Whether the run saw the user's token files, whose separators this text must copy."""
        is_tokens = run.identity.protocol_settings.get("data.kind") == "tokens"
        return is_tokens and not self._source.tokenised

    def tokens(self, run: Run, end_of_text: int) -> np.ndarray:
        if (protocol := run.identity.protocol) not in self._separators:
            self._separators[protocol] = self._separators_in_training(run, end_of_text)
        how = file_digest(run.folder / TOKENIZER), end_of_text, self._separators[protocol]
        if not self._last or self._last[0] != how:
            self._last = how, self._read(run, end_of_text, self._separators[protocol])
        return self._last[1]

    def _separators_in_training(self, run: Run, end_of_text: int) -> list[int]:
        if not self._copies_separators(run):
            return [end_of_text]
        (ids,) = training_ids(self._root, run, end_of_text) or [_validation_tokens(self._root, run)]
        start = ids[:MAX_VALIDATION_TOKENS]
        return [each for each in delimiters(run.folder, end_of_text) if each in start]

    def _read(self, run: Run, end_of_text: int, separators: list[int]) -> np.ndarray:
        source, limit = self._source, self._limit
        try:
            ids = first_ids(source, self._data, run.folder, end_of_text, limit + 2, separators)
            require(len(ids) > 1, f"{source.label} holds no text to score.")
        except UserError as error:
            raise SharedFault(str(error)) from error
        if len(ids) > limit + 1:
            log.info(
                f"Scoring only the first {limit:,} tokens (data.max_tokens) of {source.label}."
            )
        return ids[: limit + 1]


def _pool(run: Run) -> int | None:
    return run.identity.protocol_settings.get("data.max_tokens")


def _has_files(run: Run) -> bool:
    """A run that lacks these is not checked. It fails when it is scored, and stops no other."""
    return all((run.folder / name).is_file() for name in ("config.json", TOKENIZER))


def _one_tokenizer(runs: Sequence[Run]) -> str:
    """The fingerprint of the vocabulary that all runs must share, to be scored on token files."""
    files = {run.identity.protocol: run.folder / TOKENIZER for run in runs}
    digests = {fingerprint(read_object(file)["model"]["vocab"]) for file in files.values()}
    require(
        len(digests) < 2,
        "data=tokens suits one tokenizer, and these runs have several. Choose the runs of the one "
        "that wrote the files, with size= or protocol=.",
    )
    return "".join(digests)
