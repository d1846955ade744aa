"""How the reference's loss rises as its FFNs lose rank, and what that says of the paper's claims.

`Diagnosing` measures and stores the rises, and `Diagnosis` works out sensitivity, additivity and
the correlations from them. A value that the data cannot give, such as a correlation with a flat
curve, is None.

Neighbouring layers are not independent samples, so the correlations have no p values. Part of each
rise is the sampled gradient times the damage, which always adds up exactly, so a small sample
flatters additivity.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from geoalloc.allocation.measurements import Profile
from geoalloc.reference.profile import MeasuredProfile, Progress
from geoalloc.reference.settings import Diagnose
from geoalloc.settings import hashed_settings
from geoalloc.store import fingerprint, read_own

RECIPE = 1
MIN_POINTS = 3  # any two points correlate perfectly

Correlation = dict[str, float | None]  # pearson, spearman
Correlations = dict[str, dict[str, Correlation]]  # [statistic][space]


@dataclass
class RemovalSettings(Diagnose):
    """`diagnose.*`, with `length` as it really ran."""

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
    """The measurements in diagnose-FP.json. Tables and figures are made from these.

    The file also has `format`, `model`, `revision` and `text`, and `Diagnosis.summary`'s results.
    """

    settings: RemovalSettings
    baseline: list[float]  # each sequence's loss with no layer perturbed
    layers: list[LayerRises]
    sets: list[JointRises]


@dataclass(frozen=True)
class Diagnosing:
    """diagnose-FP.json, in the profile's folder."""

    profile: MeasuredProfile
    settings: Diagnose

    @property
    def path(self) -> Path:
        key = fingerprint({"recipe": RECIPE, "diagnose": hashed_settings(self.settings)})
        return self.profile.file(f"diagnose-{key}.json")

    def ensure(self) -> Rises:
        return self.profile.ensure_result(self.path.name, Rises, self._perturb)

    def _perturb(
        self, model: Any, tokenizer: Any, texts: list[str], progress: Progress
    ) -> dict[str, Any]:
        """Remove rank from each layer alone, and then from sets of layers together."""
        from tqdm import tqdm

        from geoalloc.probes.narrowing import require_unpadded
        from geoalloc.probes.running import dtype_of
        from geoalloc.probes.sensitivity import RankRemoval, layer_sets
        from geoalloc.probes.sequences import token_sequences

        asked, fractions = self.settings, self.settings.fractions
        ids = token_sequences(
            model, tokenizer, texts, count=asked.sequences, length=asked.length, seed=asked.seed
        )
        removal = RankRemoval(model, ids)
        require_unpadded(model, removal.sites, removal.ranks)
        ran = RemovalSettings(**vars(asked), dtype=dtype_of(model), documents=len(texts))
        ran.length = ids.shape[1]
        measured: Rises = progress.resume(Rises(ran, removal.baseline.tolist(), [], []))

        layers = len(removal.ranks)
        sets = layer_sets(layers, asked.sets, asked.set_size, asked.seed)
        total = layers * len(fractions) + len(sets)
        done = len(measured.layers) * len(fractions) + len(measured.sets)
        with tqdm(total=total, initial=done, desc="Perturbing", unit="pass") as bar:
            for layer in range(len(measured.layers), layers):
                row = LayerRises(removal.ranks[layer], [], [])
                for fraction in fractions:
                    row.removed.append(removal.removed(layer, fraction))
                    row.rises.append(removal.rises([layer], fraction).tolist())
                    bar.update()
                measured.layers.append(row)
                progress.save(measured)
            for members in sets[len(measured.sets) :]:
                rises = removal.rises(members, fractions[asked.fitted - 1]).tolist()
                measured.sets.append(JointRises([layer + 1 for layer in members], rises))
                bar.update()
                progress.save(measured)
        summary = Diagnosis(measured, self.profile.plain()).summary()
        return {**self.profile.about, **summary, **vars(measured)}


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
        """(layers, fractions): the share of the rank that went, as a whole count of values."""
        return np.array([np.divide(row.removed, row.rank) for row in self.measured.layers])

    @cached_property
    def rises(self) -> np.ndarray:
        """(layers, fractions, sequences)"""
        return np.array([row.rises for row in self.measured.layers])

    @cached_property
    def sensitivity(self) -> dict[str, Any]:
        """λ = Σ share × rise / Σ share², over the linear range: a slope through the origin.

        `lambda`, its `standard_error` over sequences and its line's `r2` are lists over layers.
        `reliability` is the share of λ's variance over layers that is not noise, `repeatability`
        compares two halves of the sequences, and `negative` counts the λ below 0.
        """
        linear = slice(self.settings.fitted)
        shares, rises = self.shares[:, linear], self.rises[:, linear]
        slopes = np.einsum("lf,lfs->ls", shares, rises) / (shares**2).sum(axis=1, keepdims=True)
        slope = slopes.mean(axis=1)
        # What a sequence adds to every layer alike does not blur the differences between layers.
        noise = (standard_error(slopes - slopes.mean(axis=0)) ** 2).mean()
        origin = ((0, 0), (1, 0))  # a point of every curve
        curves, lines = np.pad(rises.mean(axis=2), origin), np.pad(slope[:, None] * shares, origin)
        return {
            "lambda": slope.tolist(),
            "standard_error": standard_error(slopes).tolist(),
            "r2": list(map(_r2, curves, lines)),
            "reliability": max(0.0, float(1 - noise / slope.var())) if np.ptp(slope) else None,
            "repeatability": half_against_half(lambda half: slopes[:, half].mean(axis=1)),
            "negative": int((slope < 0).sum()),
        }

    @cached_property
    def additivity(self) -> dict[str, Any]:
        """Each set's `joint` rise against its `summed` single rises, as lists over sets.

        `slope`, `intercept` and `r2` are the best line's, and `r2_identity` is the R² of y = x.
        """
        single = self.rises[:, self.settings.fitted - 1].mean(axis=1)
        sets = self.measured.sets
        summed = np.array([single[np.subtract(row.layers, 1)].sum() for row in sets])
        joint = np.array([np.mean(row.rises) for row in sets])
        fit: dict[str, Any] = dict.fromkeys(("slope", "intercept", "r2", "r2_identity"))
        if len(sets) >= MIN_POINTS and np.ptp(summed):
            slope, intercept = np.polyfit(summed, joint, 1).tolist()
            fit.update(slope=slope, intercept=intercept)
            fit.update(r2=_r2(joint, slope * summed + intercept), r2_identity=_r2(joint, summed))
        return {"summed": summed.tolist(), "joint": joint.tolist(), **fit}

    def summary(self) -> dict[str, Any]:
        """The results in diagnose-FP.json."""
        return {
            "sensitivity": self.sensitivity,
            "additivity": self.additivity,
            "association": association([self]),
            "scale": scale([self]),
        }


def stored_diagnoses(profiles: Mapping[Path, Profile]) -> list[Diagnosis]:
    """Every finished diagnosis in the folders of `stored_profiles`."""
    return [
        Diagnosis(read_own(path, Rises), profile)
        for folder, profile in profiles.items()
        for path in sorted(folder.glob("diagnose-*.json"))
    ]


def one_per_model(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Each model's diagnosis on the most tokens, so that a pool counts no model twice."""
    best: dict[str | None, Diagnosis] = {}
    for diagnosis in sorted(diagnoses, key=lambda each: -each.tokens):
        best.setdefault(diagnosis.profile.revision, diagnosis)
    return list(best.values())


def association(diagnoses: Sequence[Diagnosis]) -> Correlations:
    """How each kind of work correlates with λ, over the layers of these models."""
    return _correlate_work(diagnoses, lambda each: each.sensitivity["lambda"])


def scale(diagnoses: Sequence[Diagnosis]) -> Correlations:
    """How each kind of work correlates with the residual norm, over the layers of these models."""
    return _correlate_work(diagnoses, lambda each: each.profile.residual_norm)


def _correlate_work(
    diagnoses: Sequence[Diagnosis], curve: Callable[[Diagnosis], list[float]]
) -> Correlations:
    pairs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for diagnosis in diagnoses:
        for statistic, spaces in diagnosis.profile.work.items():
            for space, work in spaces.items():
                pairs[statistic][space].append((work, curve(diagnosis)))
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
    """Spearman's ρ, over the layers at which both curves have a value."""
    known = [pair for pair in zip(first, second, strict=True) if None not in pair]
    return correlate([([x for x, _ in known], [y for _, y in known])])["spearman"]


def half_against_half(estimate: Callable[[slice], Any]) -> float | None:
    """ρ between the curves that `estimate` gives for the even sequences and for the odd ones."""
    return spearman(estimate(slice(0, None, 2)), estimate(slice(1, None, 2)))


def standard_error(values: np.ndarray) -> np.ndarray:
    """The standard error of the mean over the last axis."""
    return values.std(axis=-1, ddof=1) / np.sqrt(values.shape[-1])


def _r2(observed: np.ndarray, predicted: np.ndarray) -> float | None:
    """R² about the mean. It is negative where a constant would do better than the prediction."""
    if not np.ptp(observed):
        return None
    return float(1 - np.mean((observed - predicted) ** 2) / observed.var())
