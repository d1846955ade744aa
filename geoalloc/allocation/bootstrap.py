"""How far each width would move if other sequences had been measured."""

import math

import numpy as np

from geoalloc.allocation.profile import Profile
from geoalloc.allocation.rules import Rule
from geoalloc.allocation.widths import Budget, solve_schedule
from geoalloc.errors import UserError, require

RESAMPLES = 4000


def width_intervals(rule: Rule, budget: Budget, profile: Profile) -> np.ndarray | None:
    """A 95% interval for each width, shape (layers, 2), or None with fewer than two clouds.

    Whole clouds are resampled, so a cloud's work and dimension, in all layers, stay together.
    """
    from scipy.special import ndtr, stdtrit  # here, so that --help need not wait for SciPy

    if not profile.clouds or not rule.kind.curves:
        return None
    work, dimension = _clouds(rule, profile)
    count = len(work)
    if count < 2:
        return None
    # RandomState's stream is frozen across NumPy versions, and the default generator's is not.
    draws = np.random.RandomState(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = draws / count
    widths = solve_schedule(weights @ work, weights @ dimension, budget, rule.options)
    # With 8 clouds the plain percentile interval covers under 90%. These tails widen it as
    # Student's t widens the normal interval: the expanded percentile interval.
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025))
    low = np.quantile(widths, tail, axis=0, method="lower")
    high = np.quantile(widths, 1 - tail, axis=0, method="higher")
    return np.column_stack([low, high])[rule.layer_order(budget.layers)]


def _clouds(rule: Rule, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    message = (
        f"The profile of {profile.model} is damaged: its clouds must repeat its work and "
        "dimension, as one list over layers for each cloud. Measure again, or remove that key."
    )
    try:
        assert rule.kind.curves and profile.clouds
        work, dimension = rule.kind.curves(rule, profile.clouds)
    except ValueError as error:
        raise UserError(message) from error
    require(
        work.shape == dimension.shape
        and work.shape[1:] == (len(profile.dimension),)
        and (np.isfinite(work + dimension) & (work >= 0) & (dimension > 0)).all(),
        message,
    )
    return work, dimension
