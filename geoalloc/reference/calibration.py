"""How each FFN's error grows as it is narrowed, and what that says of the paper's power law.

`Calibrating` measures and stores the curves, `fit_layers` fits C, a and λ to them, and `answers`
sums the fits up. `ScheduleCheck` narrows all layers at once, to compare rules without training.
A value that the data cannot give, such as the exponent of a layer that never errs, is None.

The intervals are a jackknife over the scored sequences. They leave out the choice of fitting text
and any misfit of the power law. The error is 0 at full width, so C is an extrapolation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from geoalloc.allocation.measurements import (
    Calibration,
    CheckedRule,
    Curves,
    LayerCurve,
    Profile,
    ScheduleLosses,
)
from geoalloc.allocation.settings import Allocation
from geoalloc.geometry.work import STATISTICS
from geoalloc.reference.diagnosis import half_against_half, spearman
from geoalloc.reference.profile import MeasuredProfile, Progress
from geoalloc.reference.settings import MIN_WIDTHS, Calibrate
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings, fingerprint

RECIPE = 1
CHECK_RECIPE = 1

ROUNDING = 1e-9  # an error below this share of the error without neurons is float32's rounding
STRAIGHT = 0.98  # the R² from which a curve counts as a power law

Fit = dict[str, list[Any]]  # a table: for each estimate, a value or an interval by layer

_WITH_INTERVALS = ("C", "a", "bend", "lambda", "lambda_C")
_WITHOUT_INTERVALS = ("a_narrow", "a_wide", "r2", "r2_exponential", "lambda_r2")


@dataclass(frozen=True)
class Calibrating:
    """calibrate-FP.json, in the profile's folder."""

    profile: MeasuredProfile
    settings: Calibrate

    @property
    def path(self) -> Path:
        key = fingerprint({"recipe": RECIPE, "calibrate": hashed_settings(self.settings)})
        return self.profile.file(f"calibrate-{key}.json")

    def find(self) -> Calibration | None:
        found = self.profile.find_result(self.path.name, Calibration)
        return found and self._labelled(found)

    def ensure(self) -> Calibration:
        return self._labelled(self.profile.ensure_result(self.path.name, Calibration, self._narrow))

    def _labelled(self, stored: Calibration) -> Calibration:
        # The same content may have been measured under another name.
        return replace(stored, model=self.profile.reference.label)

    def _narrow(
        self, model: Any, tokenizer: Any, texts: list[str], progress: Progress
    ) -> dict[str, Any]:
        from tqdm import tqdm

        from geoalloc.probes.narrowing import WidthCurves

        probe = WidthCurves(model, tokenizer, texts, self.settings)
        curves: Curves = progress.resume(Curves(probe.ran, probe.baseline.tolist(), []))
        done, total = len(curves.layers), len(probe.widths)
        for layer in tqdm(range(done, total), "Calibrating", total, initial=done, unit="layer"):
            curves.layers.append(probe.measure(layer))
            progress.save(curves)
        found = {"answers": answers(curves, self.profile.plain()), "fit": fit_layers(curves)}
        return {**self.profile.about, **found, **vars(curves)}


@dataclass(frozen=True)
class ScheduleCheck:
    """check-FP.json, in the profile's folder. FP holds the rules' widths, and not their names."""

    profile: MeasuredProfile
    settings: Calibrate
    rules: Mapping[str, CheckedRule]

    @property
    def path(self) -> Path:
        key = fingerprint({"recipe": CHECK_RECIPE, "schedules": self._schedules, **self._asked})
        return self.profile.file(f"check-{key}.json")

    @property
    def _schedules(self) -> list[list[int]]:
        return [*map(list, sorted({tuple(rule.widths) for rule in self.rules.values()}))]

    @property
    def _asked(self) -> Settings:
        keys = ("check_sequences", "length", "tokens_per_neuron", "seed")
        return {key: getattr(self.settings, key) for key in keys}

    def ensure(self) -> ScheduleLosses:
        return self.profile.ensure_result(self.path.name, ScheduleLosses, self._narrow)

    def _narrow(self, model: Any, tokenizer: Any, texts: list[str], _: Progress) -> dict[str, Any]:
        from geoalloc.probes.narrowing import schedule_losses

        check = schedule_losses(model, tokenizer, texts, self.settings, self._schedules)
        return {"rules": self.rules, **vars(check), "settings": self._asked | vars(check.settings)}


def width_unit(measured: Curves) -> float:
    """The width that counts as w = 1: the reference's mean, which unequal layers can share."""
    return float(np.mean([row.width for row in measured.layers]))


def fit_layers(measured: Curves) -> Fit:
    """Fit error = C w^(-a) and rise = λ error in each layer. `Calibration` lists the keys."""
    settings, unit = measured.settings, width_unit(measured)
    spliced = [settings.widths.index(share) for share in settings.spliced]
    fits = [_fit_layer(row, unit, spliced) for row in measured.layers]
    keys = [*_WITH_INTERVALS, *(f"{key}_interval" for key in _WITH_INTERVALS), *_WITHOUT_INTERVALS]
    return {key: [fit.get(key) for fit in fits] for key in keys}


def _fit_layer(row: LayerCurve, unit: float, spliced: list[int]) -> dict[str, Any]:
    """Column 0 of every array is the estimate, and the others leave out one sequence each."""
    errors, rises = _jackknife(row.errors), _jackknife(row.rises)
    real = errors.min(axis=1) > ROUNDING * np.mean(row.error_at_zero)
    # A narrow layer can round two shares to one count.
    kept, first = np.unique(np.array(row.kept)[real], return_index=True)
    fit: dict[str, Any] = {}
    if len(kept) >= MIN_WIDTHS:
        x, y = np.log(kept / unit), np.log(errors[real][first])
        slope, log_c = np.polyfit(x, y, 1)
        local = -np.diff(y, axis=0) / np.diff(x)[:, None]
        fit |= _estimate("a", -slope) | _estimate("bend", local[-1] - local[0])
        fit |= {"a_narrow": float(local[0, 0]), "a_wide": float(local[-1, 0])}
        fit |= {key: np.exp(value).tolist() for key, value in _estimate("C", log_c).items()}
        fit |= {"r2": _r2(x, y[:, 0]), "r2_exponential": _r2(kept, y[:, 0])}
    if real[spliced].any():
        caused = errors[spliced]
        sensitivity = (caused * rises).sum(axis=0) / (caused**2).sum(axis=0)
        fit |= _estimate("lambda", sensitivity)
        if len(spliced) > 1 and rises[:, 0].any():
            missed = rises[:, 0] - sensitivity[0] * caused[:, 0]
            spread = np.var([0, *rises[:, 0]]) * (len(spliced) + 1)  # the origin is a point too
            fit["lambda_r2"] = float(1 - (missed**2).sum() / spread)
        if "C" in fit:
            fit |= _estimate("lambda_C", sensitivity * np.exp(log_c))
    return fit


def _jackknife(values: Any) -> np.ndarray:
    """(widths, n) in. (widths, 1 + n) out: the mean, then the mean without each sequence."""
    array = np.asarray(values)
    total, count = array.sum(axis=1, keepdims=True), array.shape[1]
    return np.hstack([total / count, (total - array) / (count - 1)])


def _estimate(name: str, replicates: np.ndarray) -> dict[str, Any]:
    """The estimate and its 95% jackknife interval, from a row that `_jackknife` began."""
    from scipy.special import stdtrit

    value, count = float(replicates[0]), len(replicates) - 1
    margin = float(stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * replicates[1:].var()))
    return {name: value, f"{name}_interval": [value - margin, value + margin]}


def _r2(x: np.ndarray, y: np.ndarray) -> float | None:
    return float(np.corrcoef(x, y)[0, 1] ** 2) if np.ptp(y) else None


def predicted_exponents(profile: Profile) -> np.ndarray:
    """The paper's a = s/d in each layer, at its s = 3."""
    return Allocation().regularity / np.asarray(profile.dimension)


def answers(calibration: Curves, profile: Profile) -> dict[str, Any]:
    """Is it a power law, is its exponent 3/d, and what ranks the layers as C and λC do?"""
    fit = fit_layers(calibration)
    fitted = [layer for layer, r2 in enumerate(fit["r2"]) if r2 is not None]

    def column(key: str) -> np.ndarray:
        return np.array([fit[key][layer] for layer in fitted])

    def covering(key: str, values: Any) -> int:
        low, high = column(f"{key}_interval").reshape(-1, 2).T
        return int(((low <= values) & (values <= high)).sum())

    def median(values: np.ndarray) -> float | None:
        return float(np.median(values)) if fitted else None

    predicted = predicted_exponents(profile)
    return {
        "fitted_layers": len(fitted),
        "power_law": {
            "median_r2": median(column("r2")),
            "straight": int((column("r2") >= STRAIGHT).sum()),
            "beats_exponential": int((column("r2") > column("r2_exponential")).sum()),
            "unbent": covering("bend", 0),
            "median_bend": median(column("bend")),
        },
        "exponent": {
            "median_a": median(column("a")),
            "median_a_narrow": median(column("a_narrow")),
            "median_a_wide": median(column("a_wide")),
            "median_predicted": median(predicted[fitted]),
            "covered": covering("a", predicted[fitted]),
            "spearman": spearman(predicted, fit["a"]),
        },
        "ranking": {
            name: {key: spearman(curve, fit[key]) for key in ("C", "lambda_C")}
            for name, curve in _predictors(calibration, profile).items()
        },
        "repeatability": {key: _repeatability(calibration, key) for key in ("C", "lambda_C")},
    }


def _repeatability(calibration: Curves, key: str) -> float | None:
    def estimate(half: slice) -> list[Any]:
        rows = [
            replace(row, errors=[x[half] for x in row.errors], rises=[x[half] for x in row.rises])
            for row in calibration.layers
        ]
        return fit_layers(replace(calibration, layers=rows))[key]

    return half_against_half(estimate)


def _predictors(calibration: Curves, profile: Profile) -> dict[str, Any]:
    """Each kind of work, and the simple curves that it should beat."""
    rows = calibration.layers
    work = {
        work_name(statistic, space): curve
        for statistic, spaces in profile.work.items()
        for space, curve in spaces.items()
    }
    return work | {
        "baseline: depth": range(len(rows)),
        "baseline: residual norm": profile.residual_norm,
        "baseline: 1 - block cosine": [1 - np.mean(row.cosine) for row in rows],
        "baseline: update variance": [np.mean(row.error_at_zero) for row in rows],
    }


def work_name(statistic: str, space: str) -> str:
    """Such as topo_hyper. A further statistic has only one space, and goes by its own name."""
    return f"{statistic}_{space}" if statistic in STATISTICS else statistic
