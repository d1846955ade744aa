"""What every kind of evaluation offers, and the machine that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from geoalloc.evaluation.stored import Kind, Measure, Score
from geoalloc.model.device import device_name, has_bfloat16
from geoalloc.runs import Result, Run
from geoalloc.store import Settings

FLOAT32, MIXED = "32-true", "bf16-mixed"
_MICROBATCH_TOKENS = 8192


@dataclass(frozen=True)
class Machine:
    device: torch.device
    asked_precision: str
    asked_microbatch: int | None

    @property
    def name(self) -> str:
        return device_name(self.device)

    def precision(self, result: Result) -> str:
        """Left to itself, that in which the run's final loss was taken, if that is fast here."""
        if self.asked_precision != "auto":
            return self.asked_precision
        return MIXED if result.precision.endswith(MIXED) and has_bfloat16(self.device) else FLOAT32

    def microbatch(self, context: int) -> int:
        return self.asked_microbatch or max(1, _MICROBATCH_TOKENS // context)


@dataclass(frozen=True)
class Measured:
    values: dict[Measure, float]
    counts: dict[str, int]
    precision: str
    versions: dict[str, str] = field(default_factory=dict)  # of libraries that training lacks


@dataclass
class Scorer(ABC):
    machine: Machine
    kind: Kind
    label: str  # its name, unless the user gives one
    about: str
    settings: Settings

    def check(self, runs: Sequence[Run]) -> None:  # noqa: B027
        """Stop, before any is scored, if the score of one of `runs` would mislead."""

    def stands(self, run: Run, score: Score) -> bool:
        """Whether a stored score was taken as it would be now."""
        return True

    @abstractmethod
    def score(self, run: Run, model: Any) -> Measured:
        """`model` is the run's, on the machine's device. It is not used afterwards."""
