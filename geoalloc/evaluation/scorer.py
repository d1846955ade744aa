"""What each kind of evaluation must provide, and the loop that scores runs with it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from geoalloc.errors import UserError
from geoalloc.evaluation.stored import (
    Evaluation,
    Kind,
    Measure,
    Score,
    SharedFault,
    read_score,
    stored_evaluation,
    write_score,
)
from geoalloc.model.device import device_name, has_bfloat16
from geoalloc.model.saving import load_run
from geoalloc.runs import Result, Run, seed_folder_name
from geoalloc.store import Settings, cached
from geoalloc.training.provenance import git_commit, versions

log = logging.getLogger(__name__)

RECIPE = 1  # raise it when a correction changes a score
FLOAT32, MIXED = "32-true", "bf16-mixed"
_MICROBATCH_TOKENS = 8192


@dataclass(frozen=True)
class Machine:
    """The device that scores, with the user's `precision` and `microbatch`."""

    device: torch.device
    asked_precision: str
    asked_microbatch: int | None

    @property
    def name(self) -> str:
        return device_name(self.device)

    def precision(self, result: Result) -> str:
        """Under `auto`, that of the run's own final loss, if this device is fast in it."""
        if self.asked_precision != "auto":
            return self.asked_precision
        return MIXED if result.precision.endswith(MIXED) and has_bfloat16(self.device) else FLOAT32

    def microbatch(self, context: int) -> int:
        return self.asked_microbatch or max(1, _MICROBATCH_TOKENS // context)


@dataclass(frozen=True)
class Measured:
    """What a scorer finds for one run."""

    values: dict[Measure, float]
    counts: dict[str, int]
    precision: str
    versions: dict[str, str] = field(default_factory=dict)  # of libraries that training lacks


@dataclass
class Scorer(ABC):
    """One kind of evaluation, with its settings: text.py, tasks.py and speed.py have them."""

    machine: Machine
    kind: Kind
    label: str  # its name, unless the user gives one
    about: str
    settings: Settings  # all that can change a score, apart from the run

    def check(self, runs: Sequence[Run]) -> None:  # noqa: B027
        """Stop, before any is scored, if the score of one of `runs` would mislead."""

    def is_current(self, run: Run, score: Score) -> bool:
        """Whether a stored score was taken as it would be now."""
        return True

    @abstractmethod
    def score(self, run: Run, model: Any) -> Measured:
        """`model` is the run's, on the machine's device. It is not used afterwards."""


@dataclass(frozen=True)
class Scores:
    """The scores of one scorer, stored under one name."""

    root: Path
    name: str
    scorer: Scorer

    @property
    def asked(self) -> Evaluation:
        """Its measures are not known until a run is scored."""
        scorer = self.scorer
        shared = {"kind": scorer.kind, "precision": scorer.machine.asked_precision}
        settings = {**shared, **scorer.settings, "recipe": RECIPE}
        return Evaluation(self.name, scorer.kind, scorer.about, settings, measures=[])

    def stored(self) -> Evaluation | None:
        return stored_evaluation(self.root, self.asked)

    def find(self, run: Run) -> Score | None:
        evaluation = self.stored()
        score = read_score(self.root, evaluation, run) if evaluation else None
        return score if score and self.scorer.is_current(run, score) else None

    def missing(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if not self.find(run)]

    def ensure_all(self, runs: Sequence[Run]) -> None:
        """Score each run that has no score. The fault of one is logged, and stops no other."""
        waiting, machine = self.missing(runs), self.scorer.machine
        log.info(
            f"{self.name} is {self.scorer.about}. Scoring {len(waiting)} of {len(runs)} runs, on "
            f"{machine.device} ({machine.name})."
        )
        for wait in (False, True):  # at first, pass over the runs that another process is scoring
            for run in list(waiting):
                with suppress(Timeout):
                    self._ensure_and_log(run, wait)
                    waiting.remove(run)

    def _ensure_and_log(self, run: Run, wait: bool) -> None:
        identity = run.identity
        seed = seed_folder_name(identity.seed, identity.replicate)
        key = f"score-{self.name}-{identity.protocol}-{identity.variant}-{seed}"
        try:
            score = cached(
                self.root, key, lambda: self.find(run), lambda: self._build(run), wait=wait
            )
        except SharedFault:
            raise
        except UserError as error:
            log.error("Error: %s has no score. %s", identity.place, error)
        except torch.OutOfMemoryError:
            log.error(
                "Error: %s ran out of memory. Lower microbatch= or speed_batch=.", identity.place
            )
        else:
            measure, value = next(iter(score.values.items()))
            counts = ", ".join(f"{what} {count:,}" for what, count in score.counts.items())
            shown = "not finite" if value is None else f"{value:.4f}"
            log.info("%s: %s %s (%s; %s)", identity.place, measure, shown, counts, score.precision)

    def _build(self, run: Run) -> None:
        assert run.result
        machine = self.scorer.machine
        measured = self.scorer.score(run, load_run(run.folder).to(machine.device))
        values = measured.values.items()
        score = Score(
            evaluation=self.asked.fingerprint,
            run=run.identity.place,
            weights_sha256=run.result.weights_sha256,
            values={each.key: value if math.isfinite(value) else None for each, value in values},
            counts=measured.counts,
            hardware=machine.name,
            precision=measured.precision,
            versions=versions() | measured.versions,
            git_commit=git_commit(),
        )
        write_score(self.root, replace(self.asked, measures=list(measured.values)), run, score)
