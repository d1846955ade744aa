"""A calibration's records: how each layer's error and the loss grow as its FFN is narrowed."""

from dataclasses import dataclass
from typing import TypedDict

# The columns of the stored fit that a rule reads. None is a value that the data cannot give.
_Column = list[float | None]
Laws = TypedDict("Laws", {"a": _Column, "lambda": _Column, "lambda_C": _Column})


@dataclass(frozen=True)
class Refitting:
    """What really ran, which the model and the text have a say in."""

    length: int
    dtype: str
    fit_tokens: int
    scored_documents: int


@dataclass(frozen=True)
class CurveSettings(Refitting):
    widths: list[float]
    spliced: list[float]
    tokens_per_neuron: int
    sequences: int
    seed: int


@dataclass(frozen=True)
class LayerCurve:
    """Each innermost list of floats runs over the scored sequences."""

    width: int
    kept: list[int]
    rises: list[list[float]]  # at each spliced width
    errors: list[list[float]]  # at each width
    error_at_zero: list[float]
    cosine: list[float]


@dataclass(frozen=True)
class Curves:
    settings: CurveSettings
    baseline: list[float]
    layers: list[LayerCurve]


@dataclass(frozen=True)
class Calibration(Curves):
    model: str
    revision: str
    text: str
    fit: Laws


@dataclass(frozen=True)
class ScheduleLosses:
    """Each sequence's loss with no FFN narrowed, and with all of them narrowed by a schedule."""

    settings: Refitting
    schedules: list[list[int]]
    baseline: list[float]
    losses: list[list[float]]


@dataclass(frozen=True)
class CheckedRule:
    widths: list[int]
    capped: list[int]  # the layers, from 1, that asked for more than the reference has
