"""One least-squares fit across all the runs of a protocol, whatever their rules.

    loss = seed effect + b1·tilt + b2·bow + b3·unevenness

Most rules are near-copies of two shapes, so every run says something about every rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from geoalloc.allocation.widths import Coordinates, coordinates
from geoalloc.stats.paired import ALPHA

TERMS = Coordinates._fields
ROUNDING = 1e-9  # coordinates, or losses in nats, that differ by less are equal


@dataclass(frozen=True)
class Estimate:
    """Only the value is known where the runs leave no scatter about the fit."""

    value: float
    se: float | None = None
    t_low: float | None = None  # 95%
    t_high: float | None = None
    p_value: float | None = None  # two-sided


@dataclass(frozen=True)
class FTest:
    statistic: float
    df: int
    residual_df: int
    p_value: float


@dataclass(frozen=True, eq=False)
class Surface:
    runs: int  # each pair of widths and seed counts once
    shapes: int  # distinct lists of widths
    df: int  # of the residuals
    residual_sd: float | None  # None without degrees of freedom
    shape_matters: FTest | None  # against no effect of shape at all
    lack_of_fit: FTest | None  # against one mean for each shape; None if the fit is that already
    slopes: np.ndarray = field(repr=False)  # (3,); the shortest solution, if there are many
    unit_covariance: np.ndarray = field(repr=False)  # (3, 3), of the slopes at a residual sd of 1
    unseen: np.ndarray = field(repr=False)  # (k, 3): directions along which no seed's runs differ

    @property
    def terms(self) -> dict[str, Estimate | None]:
        """b1, b2 and b3 by name. None where the runs cannot determine one."""
        return {name: self.predict(axis) for name, axis in zip(TERMS, np.eye(3), strict=True)}

    @property
    def undetermined(self) -> list[str]:
        return [name for name, estimate in self.terms.items() if estimate is None]

    @property
    def rejected(self) -> bool:
        return self.lack_of_fit is not None and self.lack_of_fit.p_value < ALPHA

    @property
    def usable(self) -> bool:
        """Whether a verdict may rest on it."""
        return not (self.unseen.size or self.rejected) and bool(self.residual_sd)

    def predict(self, point: Sequence[float] | np.ndarray) -> Estimate | None:
        """The loss at (tilt, bow, unevenness) minus uniform's, if the runs can determine it.

        The interval is for the mean over seeds, not for one run. The difference of two points
        gives the difference of their losses.
        """
        from scipy import special  # here, so that --help need not wait for SciPy

        x = np.asarray(point, dtype=float)
        if np.abs(self.unseen @ x).max(initial=0) > ROUNDING:
            return None
        value = float(self.slopes @ x)
        if not self.residual_sd:
            return Estimate(value)
        se = self.residual_sd * float(np.sqrt(max(x @ self.unit_covariance @ x, 0)))
        margin = se * float(special.stdtrit(self.df, 1 - ALPHA / 2))
        p_value = float(2 * special.stdtr(self.df, -abs(value) / se)) if se else None
        return Estimate(value, se, value - margin, value + margin, p_value)

    def margins(self, points: np.ndarray) -> np.ndarray:
        """Half the width of `predict`'s interval at each of (n, 3) points, for a usable fit."""
        from scipy import special

        variances = np.sum(points @ self.unit_covariance * points, axis=1).clip(0)
        return special.stdtrit(self.df, 1 - ALPHA / 2) * self.residual_sd * np.sqrt(variances)


def fit_surface(
    widths: Sequence[Sequence[int]], seeds: Sequence[int | str], losses: Sequence[float]
) -> Surface:
    """One entry for each finished run, of which there must be one at least.

    The design need not be balanced. Of runs with the same widths and seed, the first counts.
    """
    once: dict[tuple[tuple[int, ...], int | str], float] = {}
    for own, seed, loss in zip(widths, seeds, losses, strict=True):
        once.setdefault((tuple(own), seed), loss)
    shapes = {own: index for index, own in enumerate(dict.fromkeys(own for own, _ in once))}
    shape_of = np.array([shapes[own] for own, _ in once])
    seed_of = np.unique([seed for _, seed in once], return_inverse=True)[1]
    observed = np.array(list(once.values()))

    # Taking each seed's mean from both sides fits the seed effects without a column for each.
    x = _centred(np.array([coordinates(own) for own in shapes])[shape_of], seed_of)
    y = _centred(observed, seed_of)
    _, lengths, axes = np.linalg.svd(np.vstack([x, np.zeros((3, 3))]), full_matrices=False)
    seen = lengths > ROUNDING
    covariance = axes[seen].T / lengths[seen] ** 2 @ axes[seen]
    slopes = np.linalg.lstsq(x @ axes[seen].T, y)[0] @ axes[seen]

    flat = _Residuals.of(y, len(y) - int(seed_of.max()) - 1)
    fitted = _Residuals.of(y - x @ slopes, flat.df - int(seen.sum()))
    return Surface(
        runs=len(y),
        shapes=len(shapes),
        df=fitted.df,
        residual_sd=float(np.sqrt(fitted.squares / fitted.df)) if fitted.df else None,
        shape_matters=_f_test(flat, fitted) if fitted.squares else None,
        lack_of_fit=_f_test(fitted, _free_means(observed, shape_of, seed_of)),
        slopes=slopes,
        unit_covariance=covariance,
        unseen=axes[~seen],
    )


@dataclass(frozen=True)
class _Residuals:
    squares: float
    df: int

    @classmethod
    def of(cls, residuals: np.ndarray, df: int) -> "_Residuals":
        exact = np.abs(residuals).max() < ROUNDING
        return cls(0.0 if exact else float(residuals @ residuals), df)


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(n,) or (n, k), less the mean of each row's group. Groups are numbered from 0."""
    sums = np.zeros((groups.max() + 1, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return values - (sums.T / np.bincount(groups)).T[groups]


def _free_means(losses: np.ndarray, shapes: np.ndarray, seeds: np.ndarray) -> _Residuals:
    """What is left by an effect for each shape and each seed. Only the fewer need columns."""
    few, many = sorted((shapes, seeds), key=np.max)
    x, y = _centred(np.eye(few.max() + 1)[few], many), _centred(losses, many)
    effects, _, rank, _ = np.linalg.lstsq(x, y, rcond=ROUNDING)
    return _Residuals.of(y - x @ effects, len(y) - int(many.max()) - 1 - int(rank))


def _f_test(smaller: _Residuals, larger: _Residuals) -> FTest | None:
    """Whether the larger of two nested models explains more than chance would."""
    from scipy import special

    df = smaller.df - larger.df
    if df <= 0 or not larger.df or not smaller.squares:
        return None
    gained = max(smaller.squares - larger.squares, 0) / df
    statistic = gained / (larger.squares / larger.df) if larger.squares else np.inf
    return FTest(statistic, df, larger.df, float(special.fdtrc(df, larger.df, statistic)))
