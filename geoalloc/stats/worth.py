"""A gain in loss as the compute that it is worth, and that worth's trend with compute.

At one amount of compute C, let s be the slope of the baseline's mean loss on ln C. A pair's
difference Δ has the log worth g = Δ / s. It is worth exp(g) - 1: the share of extra compute with
which the baseline would reach the same loss. Nats cannot be compared across sizes, and this can.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from geoalloc.stats.paired import ALPHA


class Interval(NamedTuple):
    """An estimate and its 95% t interval. What the runs cannot give is NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


def loss_slopes(compute: ArrayLike, losses: ArrayLike) -> np.ndarray:
    """s at each of two or more rising amounts of compute. It is NaN unless it is below 0."""
    slopes = np.gradient(np.asarray(losses, dtype=float), np.log(np.asarray(compute, dtype=float)))
    return np.where(slopes < 0, slopes, np.nan)


def worth(deltas: ArrayLike, slope: float) -> Interval:
    """The worth of one or more pairs at one amount of compute. The slope is taken as exact."""
    g = np.asarray(deltas, dtype=float) / slope
    df = len(g) - 1
    variance = g.var(ddof=1) / len(g) if df else math.nan
    return _as_share(_interval(g.mean(), variance, df))


@dataclass(frozen=True)
class Trend:
    """The least-squares line of every pair's g on ln C."""

    log_compute: np.ndarray  # (pairs,)
    g: np.ndarray  # (pairs,)

    @property
    def slope(self) -> Interval:
        """Below 0, the worth falls as compute grows."""
        slope, _, variance, squares = self._line()
        return _interval(slope, variance / squares, len(self.g) - 2)

    def forecast(self, compute: float) -> Interval:
        """The worth at this compute, if the line holds that far."""
        slope, centre, variance, squares = self._line()
        distance, pairs = math.log(compute) - centre, len(self.g)
        variance *= 1 / pairs + distance**2 / squares
        return _as_share(_interval(self.g.mean() + slope * distance, variance, pairs - 2))

    def _line(self) -> tuple[float, float, float, float]:
        """The slope, the mean of ln C, the residual variance, and ln C's sum of squares."""
        centre = self.log_compute.mean()
        x, y = self.log_compute - centre, self.g - self.g.mean()
        slope = x @ y / (x @ x)
        return slope, centre, np.sum((y - slope * x) ** 2) / (len(y) - 2), x @ x


def trend(compute: ArrayLike, deltas: Sequence[ArrayLike], slopes: ArrayLike) -> Trend | None:
    """Each argument has one entry for each amount of compute: for `deltas`, its pairs' Δ.

    Pairs whose slope is NaN are left out. None unless three pairs at two amounts remain.
    """
    counts = [np.size(each) for each in deltas]
    g = np.concatenate(deltas, dtype=float) / np.repeat(slopes, counts)
    x = np.repeat(np.log(np.asarray(compute, dtype=float)), counts)[np.isfinite(g)]
    return Trend(x, g[np.isfinite(g)]) if len(x) > 2 and np.ptp(x) else None


def _interval(value: float, variance: float, df: int) -> Interval:
    """Values that agree to the last bits say nothing of the spread, so they get no interval."""
    from scipy.special import stdtrit  # here, so that --help need not wait for SciPy

    margin = stdtrit(df, 1 - ALPHA / 2) * math.sqrt(variance) if variance > 1e-24 else math.nan
    return Interval(float(value), float(value - margin), float(value + margin))


def _as_share(g: Interval) -> Interval:
    with np.errstate(over="ignore"):
        return Interval(*np.expm1(g).tolist())
