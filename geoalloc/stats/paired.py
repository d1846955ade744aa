"""Paired statistics of final losses, one pair for each seed."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ALPHA = 0.05
POWER = 0.8
EXACT_SEEDS = 32  # beyond which the sign flips are sampled


@dataclass(frozen=True)
class Paired:
    """The mean of rule minus baseline. A figure that the pairs cannot give is None."""

    delta: float
    delta_sd: float | None = None
    normal_low: float | None = None  # the paper's interval: mean ± 1.96 sd / √n
    normal_high: float | None = None
    t_low: float | None = None  # 95%
    t_high: float | None = None
    p_value: float | None = None  # paired t, two-sided
    p_sign_flip: float | None = None  # two-sided


def paired(losses: Sequence[float], baseline: Sequence[float]) -> Paired:
    from scipy import stats  # here, so that --help need not wait for SciPy

    differences = np.subtract(losses, baseline)
    delta, n = float(differences.mean()), len(differences)
    if n < 2:
        return Paired(delta)
    # Equal differences, up to the rounding of the subtraction, say nothing of the spread.
    # An interval of no width with p = 0 would claim certainty.
    rounding = 1e-14 * np.abs([losses, baseline]).max()
    if np.ptp(differences) <= rounding:
        return Paired(delta, delta_sd=0.0)
    sd = float(differences.std(ddof=1))
    normal = 1.96 * sd / math.sqrt(n)
    test = stats.ttest_rel(losses, baseline)
    t_low, t_high = map(float, test.confidence_interval(1 - ALPHA))
    p_values = float(test.pvalue), _sign_flip(differences, rounding)
    return Paired(delta, sd, delta - normal, delta + normal, t_low, t_high, *p_values)


def _sign_flip(differences: np.ndarray, rounding: float) -> float:
    """The share of all choices of signs whose sum lies at least as far from 0 as the observed.

    SciPy's exact test lists all 2ⁿ choices, which takes minutes at 24 seeds. Matching the sums of
    one half with those of the other gives the same count.
    """
    n = len(differences)
    if n > EXACT_SEEDS:
        from scipy import stats

        options = {"permutation_type": "samples", "random_state": 0}
        return float(stats.permutation_test((differences,), np.sum, **options).pvalue)
    first, second = map(_signed_sums, np.array_split(differences, 2))
    reach = abs(differences.sum()) - n * rounding
    beyond = second.size - np.searchsorted(np.sort(second), reach - first)
    return min(1.0, 2 * int(beyond.sum()) / 2**n)


def _signed_sums(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums + value, sums - value])
    return sums


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction for one family of tests, in the order given."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def seeds_needed(effect: float, sd: float, alpha: float = ALPHA) -> int:
    """The fewest seeds with which the two-sided paired t test finds `effect`, 80% of the time."""
    from scipy import special

    def enough(n: int) -> bool:
        critical = special.stdtrit(n - 1, 1 - alpha / 2)
        missed = special.nctdtr(n - 1, math.sqrt(n) * effect / sd, critical)
        return not missed > 1 - POWER  # SciPy gives NaN where a miss is next to impossible

    # The normal approximation is too low, by a few seeds.
    normal = ((special.ndtri(1 - alpha / 2) + special.ndtri(POWER)) * sd / effect) ** 2
    start = max(2, int(normal))
    return start + bisect.bisect_left(range(32), True, key=lambda more: enough(start + more))
