"""Paired statistics of final losses, one pair for each seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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


def paired(losses: Sequence[float], baseline: Sequence[float]) -> Paired:
    from scipy import stats  # here, so that --help need not wait for SciPy

    differences = np.subtract(losses, baseline)
    delta, n = float(differences.mean()), len(differences)
    if n < 2:
        return Paired(delta)
    # Equal differences, up to the rounding of the subtraction, say nothing of the spread.
    # An interval of no width with p = 0 would claim certainty.
    if np.ptp(differences) <= 1e-14 * np.abs([losses, baseline]).max():
        return Paired(delta, delta_sd=0.0)
    sd = float(differences.std(ddof=1))
    normal = 1.96 * sd / math.sqrt(n)
    test = stats.ttest_rel(losses, baseline)
    t_low, t_high = map(float, test.confidence_interval(0.95))
    return Paired(delta, sd, delta - normal, delta + normal, t_low, t_high, float(test.pvalue))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction for one family of tests, in the order given."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()
