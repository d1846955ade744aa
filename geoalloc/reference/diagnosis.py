"""From loss rises and a profile to sensitivity, additivity, association and scale sensitivity.

A figure that the data cannot give, such as a correlation with a flat curve, is None.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from geoalloc.allocation.measurements import Profile
from geoalloc.reference.profile import MeasuredProfile, Probing
from geoalloc.reference.settings import Diagnose
from geoalloc.settings import hashed_settings
from geoalloc.store import read_own, write_own

MIN_POINTS = 3  # any two points correlate perfectly

Correlation = dict[str, float | None]  # pearson, spearman


@dataclass
class RemovalSettings(Diagnose):
    """With `length` as it really ran."""

    dtype: str = ""
    documents: int = 0  # the probe documents that the sequences were drawn from


@dataclass
class LayerRises:
    rank: int  # the smaller of the model's width and the FFN's
    removed: list[int]  # singular values, for each fraction
    rises: list[list[float]]  # (fractions, sequences)


@dataclass
class JointRises:
    layers: list[int]  # from 1
    rises: list[float]  # for each sequence


@dataclass
class Rises:
    """What diagnose-FP.json holds of the measurements. Tables and figures are made from these.

    The file also has `format`, `model`, `revision` and `text`, and `Diagnosis.summary`'s results.
    """

    settings: RemovalSettings
    baseline: list[float]  # each sequence's loss with no layer perturbed
    layers: list[LayerRises]
    sets: list[JointRises]


@dataclass(frozen=True)
class Diagnosis:
    measured: Rises
    profile: Profile

    @property
    def settings(self) -> RemovalSettings:
        return self.measured.settings

    @property
    def tokens(self) -> int:
        return self.settings.sequences * (self.settings.length - 1)

    @cached_property
    def shares(self) -> np.ndarray:
        """(layers, fractions): the share of the rank that went, which is a whole count."""
        return np.array([np.divide(row.removed, row.rank) for row in self.measured.layers])

    @cached_property
    def rises(self) -> np.ndarray:
        """(layers, fractions, sequences)"""
        return np.array([row.rises for row in self.measured.layers])

    @cached_property
    def sensitivity(self) -> dict[str, Any]:
        """λ, the least-squares slope through the origin, which is the mean of each sequence's."""
        shares, rises = (
            self.shares[:, : self.settings.fitted],
            self.rises[:, : self.settings.fitted],
        )
        slopes = np.einsum("lf,lfs->ls", shares, rises) / (shares**2).sum(axis=1, keepdims=True)
        slope = slopes.mean(axis=1)
        # What a sequence adds to every layer alike does not blur the differences between layers.
        noise = (standard_error(slopes - slopes.mean(axis=0)) ** 2).mean()
        origin = ((0, 0), (1, 0))  # a point of every curve
        curves, lines = np.pad(rises.mean(axis=2), origin), np.pad(slope[:, None] * shares, origin)
        return {
            "lambda": slope.tolist(),
            "standard_error": standard_error(slopes).tolist(),
            "r2": list(map(_explained, curves, lines)),
            "reliability": max(0.0, float(1 - noise / slope.var())) if np.ptp(slope) else None,
            "repeatability": half_against_half(lambda half: slopes[:, half].mean(axis=1)),
            "negative": int((slope < 0).sum()),
        }

    @cached_property
    def additivity(self) -> dict[str, Any]:
        single = self.rises[:, self.settings.fitted - 1].mean(axis=1)
        sets = self.measured.sets
        summed = np.array([single[np.subtract(row.layers, 1)].sum() for row in sets])
        joint = np.array([np.mean(row.rises) for row in sets])
        fit: dict[str, Any] = dict.fromkeys(("slope", "intercept", "r2", "r2_identity"))
        if len(sets) >= MIN_POINTS and np.ptp(summed):
            slope, intercept = np.polyfit(summed, joint, 1).tolist()
            fit.update(slope=slope, intercept=intercept)
            fit["r2"] = _explained(joint, slope * summed + intercept)
            fit["r2_identity"] = _explained(joint, summed)
        return {"summed": summed.tolist(), "joint": joint.tolist(), **fit}

    def curve(self, against: str) -> list[float]:
        """What work is set against: λ for `association`, the residual norm for `scale`."""
        curves = {"association": self.sensitivity["lambda"], "scale": self.profile.residual_norm}
        return curves[against]

    def summary(self) -> dict[str, Any]:
        """The results in diagnose-FP.json.

        sensitivity: `lambda`, its `standard_error` over sequences and its line's `r2`, as lists
            over layers; `reliability`; `repeatability`; `negative`, the number of λ below 0.
        additivity: the `summed` and `joint` rises, as lists over sets; the best line's `slope`,
            `intercept` and `r2`; `r2_identity`, the R² of y = x.
        association, scale: [statistic][space], each with `pearson` and `spearman`.
        """
        return {
            "sensitivity": self.sensitivity,
            "additivity": self.additivity,
            "association": correlations([self], "association"),
            "scale": correlations([self], "scale"),
        }


def correlations(diagnoses: Sequence[Diagnosis], against: str) -> dict[str, dict[str, Correlation]]:
    """[statistic][space], over the layers of one model or pooled over all that have that work."""
    pairs: dict[str, dict[str, list[Any]]] = {}
    for diagnosis in diagnoses:
        for statistic, spaces in diagnosis.profile.work.items():
            for space, work in spaces.items():
                pair = (work, diagnosis.curve(against))
                pairs.setdefault(statistic, {}).setdefault(space, []).append(pair)
    return {
        statistic: {space: correlate(curves) for space, curves in spaces.items()}
        for statistic, spaces in pairs.items()
    }


def correlate(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Correlation:
    """Correlate values, and ranks, after standardising them within each pair of curves."""
    from scipy.stats import rankdata, zscore

    usable = [(x, y) for x, y in pairs if len(x) >= MIN_POINTS and np.ptp(x) and np.ptp(y)]
    if not usable:
        return {"pearson": None, "spearman": None}

    def pooled(transform: Any) -> float:
        products = [zscore(transform(x)) * zscore(transform(y)) for x, y in usable]
        return float(np.concatenate(products).mean())

    return {"pearson": pooled(np.asarray), "spearman": pooled(rankdata)}


def spearman(first: Any, second: Any) -> float | None:
    """Over the layers at which both curves have a value."""
    known = [pair for pair in zip(first, second, strict=True) if None not in pair]
    return correlate([([x for x, _ in known], [y for _, y in known])])["spearman"]


def half_against_half(estimate: Callable[[slice], Any]) -> float | None:
    """How alike the even and the odd sequences rank the layers. No predictor can follow noise."""
    return spearman(estimate(slice(0, None, 2)), estimate(slice(1, None, 2)))


def one_per_model(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Each model's diagnosis on the most tokens, so that a pool counts no model twice."""
    best: dict[str | None, Diagnosis] = {}
    for diagnosis in sorted(diagnoses, key=lambda each: -each.tokens):
        best.setdefault(diagnosis.profile.revision, diagnosis)
    return list(best.values())


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over the last axis, which is the sequences."""
    return values.std(axis=-1, ddof=1) / np.sqrt(values.shape[-1])


def sharing_caution(sequences: int, documents: int) -> list[str]:
    """A note, if the sequences cannot be the independent samples that their errors assume."""
    shared = f"{documents} documents" if documents > 1 else "one document"
    note = f"The {sequences} sequences share {shared}, so the uncertainty is understated."
    return [note] if sequences > documents else []


def _explained(observed: np.ndarray, predicted: np.ndarray) -> float | None:
    """R² about the mean. It is negative where a constant would do better than the prediction."""
    if not np.ptp(observed):
        return None
    return float(1 - np.mean((observed - predicted) ** 2) / observed.var())


RECIPE = 1


class Diagnosing(Probing[Rises]):
    def __init__(self, profile: MeasuredProfile, settings: Diagnose) -> None:
        self.settings = settings
        identity = {"recipe": RECIPE, "diagnose": hashed_settings(settings)}
        super().__init__(profile, "diagnose", identity)

    def find(self) -> Rises | None:
        return self.stored(Rises)

    def build(self) -> None:
        from geoalloc.probes.narrowing import require_unpadded
        from geoalloc.probes.sensitivity import RankRemoval
        from geoalloc.probes.sequences import token_sequences

        asked = self.settings
        with self.materials() as (model, tokenizer, texts):
            count, length, seed = asked.sequences, asked.length, asked.seed
            ids = token_sequences(model, tokenizer, texts, count=count, length=length, seed=seed)
            removal = RankRemoval(model, ids)
            require_unpadded(model, removal.ranks)
            dtype = str(model.dtype).removeprefix("torch.")
            ran = RemovalSettings(**vars(asked), dtype=dtype, documents=len(texts))
            ran.length = ids.shape[1]
            measured: Rises = self.resumed(Rises(ran, removal.baseline.tolist(), [], []))
            self._measure(removal, measured)
        # Without the user's own statistics, which may change while this file does not.
        summary = Diagnosis(measured, self.profile.plain()).summary()
        write_own(self.path, {**self.profile.about, **summary, **vars(measured)})
        self.unfinished.unlink()

    def _measure(self, removal: Any, measured: Rises) -> None:
        from tqdm import tqdm

        from geoalloc.probes.sensitivity import layer_sets

        settings, layers, fractions = self.settings, len(removal.ranks), self.settings.fractions
        sets = layer_sets(layers, settings.sets, settings.set_size, settings.seed)
        total = layers * len(fractions) + len(sets)
        done = len(measured.layers) * len(fractions) + len(measured.sets)
        with tqdm(total=total, initial=done, desc="Perturbing", unit="pass") as bar:

            def rises(members: list[int], fraction: float) -> list[float]:
                values = removal.rises(members, fraction).tolist()
                bar.update()
                return values

            for layer in range(len(measured.layers), layers):
                removed = [removal.removed(layer, fraction) for fraction in fractions]
                own = [rises([layer], fraction) for fraction in fractions]
                measured.layers.append(LayerRises(removal.ranks[layer], removed, own))
                write_own(self.unfinished, vars(measured))
            for members in sets[len(measured.sets) :]:
                joint = rises(members, fractions[settings.fitted - 1])
                measured.sets.append(JointRises([layer + 1 for layer in members], joint))
                write_own(self.unfinished, vars(measured))


def stored_diagnoses(profiles: Mapping[Path, Profile]) -> list[Diagnosis]:
    """Every finished diagnosis in the folders of `stored_profiles`."""
    return [
        Diagnosis(read_own(path, Rises), profile)
        for folder, profile in profiles.items()
        for path in sorted(folder.glob("diagnose-*.json"))
    ]
