"""The stored measurements that rules read: a model's profile, and its calibration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypedDict

import msgspec
import numpy as np

from geoalloc.errors import require
from geoalloc.store import Settings, T, as_record, read_json

FORMAT = 1

Curve = list[float]  # a value for each layer, unnormalised


@dataclass(frozen=True)
class Quantities(Generic[T]):
    """What a profile measures, as curves or as a curve for each cloud."""

    work: dict[str, dict[str, list[T]]] = field(default_factory=dict)  # [statistic][space]
    dimension: list[T] = field(default_factory=list)
    residual_norm: list[T] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The keys of profile.json. A file written by hand needs only the three kinds of curve.

    `settings` holds the `measure.*` settings and what really ran: `dtype`, `length`,
    `cloud_sizes`, and, if some blocks have no FFN, the numbers of the others as `blocks`.
    `gromov["converged"]` is the share of clouds on which the solver settled, and
    `gromov["floor_share"]` is ε log N over the value at the identity coupling.
    `geoalloc measure` adds `weights_checked`: loading dropped and invented no tensor.
    """

    model: str  # a label
    revision: str | None = None  # the hub's commit, or a digest of the model's files
    text: str | None = None  # a label
    settings: Settings = field(default_factory=dict)
    work: dict[str, dict[str, Curve]]  # [statistic][space], the mean over clouds
    dimension: Curve
    residual_norm: Curve
    standard_error: Quantities[Any] | None = None  # one cloud gives none
    clouds: Quantities[Curve] | None = None
    gromov: dict[str, dict[str, Curve]] | None = None  # converged, floor_share: [space]

    def as_dict(self) -> dict[str, Any]:
        """The content of profile.json, which is also what the user's code is given."""
        return {"format": FORMAT, **msgspec.to_builtins(self)}

    def with_statistics(self, own: Mapping[str, list[Curve]]) -> "Profile":
        """A copy that also holds `own[name][cloud][layer]`, as `work[name]["raw"]`."""
        if not own or not self.clouds:
            return self
        work = self.clouds.work | {name: {"raw": clouds} for name, clouds in own.items()}
        return replace(self, **summarise(replace(self.clouds, work=work)))


def summarise(clouds: Quantities[Curve]) -> dict[str, Any]:
    """The fields of a profile that follow from its clouds."""

    def over_clouds(reduce: Callable[..., np.ndarray]) -> Quantities[float]:
        def curve(values: list[Curve]) -> Curve:
            return reduce(np.asarray(values, dtype=np.float64), axis=0).tolist()

        work = {
            name: {space: curve(values) for space, values in spaces.items()}
            for name, spaces in clouds.work.items()
        }
        return Quantities(work, curve(clouds.dimension), curve(clouds.residual_norm))

    count = len(clouds.dimension)
    errors = None
    if count > 1:
        errors = over_clouds(lambda values, axis: values.std(axis, ddof=1) / np.sqrt(count))
    return {**vars(over_clouds(np.mean)), "standard_error": errors, "clouds": clouds}


def read_profile(path: Path) -> Profile:
    """A profile.json that geoalloc or the user wrote, with its curves checked."""
    payload = read_json(path, format=FORMAT)
    require(
        {"work", "dimension", "residual_norm"} <= payload.keys(),
        f"{path} is not a profile: it needs work[statistic][space], dimension and residual_norm.",
    )
    # Someone may have written it by hand, and only its curves have to be exact.
    labels = {key: str(payload[key]) for key in ("model", "revision", "text") if payload.get(key)}
    if isinstance(errors := payload.get("standard_error"), dict):
        payload["standard_error"] = {key: value for key, value in errors.items() if value}
    profile = as_record(payload | {"model": path.stem} | labels, Profile, path, strict=False)
    curves = {"dimension": profile.dimension, "residual_norm": profile.residual_norm}
    for statistic, spaces in profile.work.items():
        curves |= {f"work.{statistic}.{space}": curve for space, curve in spaces.items()}
    for name, curve in curves.items():
        require(
            0 < len(curve) == len(profile.dimension) and all(0 <= x < np.inf for x in curve),
            f"{path}: {name} must hold one finite, non-negative number for each layer.",
        )
    return profile


# The columns of the stored fit that a rule reads. None is a value that the data cannot give.
_Column = list[float | None]
Laws = TypedDict("Laws", {"a": _Column, "lambda": _Column, "lambda_C": _Column})


@dataclass(frozen=True)
class Refitting:
    """The sizes that a calibration really ran with, which the model and the text may limit."""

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
    """One layer's error and loss as its FFN is narrowed. Innermost lists run over sequences."""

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
    """calibrate-FP.json, which also has `format`, and `reference.calibration.answers`.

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
