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
    kept: list[int]  # neurons, at each width
    rises: list[list[float]]  # at each spliced width
    errors: list[list[float]]  # at each width
    error_at_zero: list[float]  # with no neurons, which is the variance of the FFN's update
    cosine: list[float]  # between the block's input and its output


@dataclass(frozen=True)
class Curves:
    settings: CurveSettings
    baseline: list[float]  # each sequence's loss with no FFN narrowed
    layers: list[LayerCurve]


@dataclass(frozen=True)
class Calibration(Curves):
    """calibrate-FP.json, which also has `format`, and `answers` from `stats.power_laws.answers`.

    Its `fit` holds lists over layers: `C`, `a`, `bend`, `lambda` and `lambda_C`, each with a 95%
    `NAME_interval`; `a_narrow` and `a_wide`, the exponents between the two narrowest widths and
    the two widest, whose difference is the bend; `r2`, `r2_exponential` and `lambda_r2`.
    The calibrated rule reads that stored fit. Tables and figures are fitted afresh to `layers`.
    """

    model: str
    revision: str
    text: str
    fit: Laws


@dataclass(frozen=True)
class ScheduleLosses:
    """Each sequence's loss with no FFN narrowed, and with all of them narrowed by a schedule.

    This is check-FP.json, which also has `format`, and `rules`: a `CheckedRule` for each name.
    """

    settings: Refitting
    schedules: list[list[int]]
    baseline: list[float]
    losses: list[list[float]]  # (schedules, sequences)


@dataclass(frozen=True)
class CheckedRule:
    widths: list[int]
    capped: list[int]  # the layers, from 1, that asked for more than the reference has
