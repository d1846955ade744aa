"""Lemma 1: the widths that minimise Σ c w^(-a) within a budget."""

import math
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from geoalloc.errors import UserError, require


def optimal_widths(c: ArrayLike, a: ArrayLike, budget: float, floor: float) -> np.ndarray:
    """Minimise Σ c w^(-a) subject to Σ w = budget and w ≥ floor.

    `c` has shape (L,), and `a` is one number or has that shape too. The solution, shape (L,), is
    w = max(floor, (a c / μ)^(1 / (a + 1))) with one shared μ. A layer with c = 0 gets the floor,
    and an all-zero `c` gives equal widths.
    """
    costs = layer_values("c", c)
    one = np.isscalar(a) or getattr(a, "ndim", None) == 0
    exponents = layer_values("a", np.full(costs.size, a) if one else a, above_zero=True)
    require(
        exponents.shape == costs.shape,
        f"a must be one number or {costs.size}, as many as c, not {exponents.size}.",
    )
    for name, value in (("budget", budget), ("floor", floor)):
        require(
            isinstance(value, Real) and 0 <= float(value) < math.inf,
            f"{name} must be a finite, non-negative number, not {value!r}.",
        )
    require(budget > 0, "budget must be above 0.")
    require(
        # 3 × 0.1 exceeds 0.3 in floating point.
        costs.size * floor <= budget * (1 + 1e-12),
        f"The budget {budget:g} is below {costs.size} layers at the floor {floor:g}. "
        "Raise the budget or lower the floor.",
    )
    return solve(costs, exponents, budget, floor)


def layer_values(name: str, values: ArrayLike, *, above_zero: bool = False) -> np.ndarray:
    """`values` as a checked float64 array of shape (L,)."""
    sign = "positive" if above_zero else "non-negative"
    message = f"{name} must hold one finite, {sign} number for each layer."
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(message) from error
    allowed = np.isfinite(array) & (array > 0 if above_zero else array >= 0)
    require(array.ndim == 1 and array.size and allowed.all(), message)
    return array


def solve(c: np.ndarray, a: np.ndarray, budget: float, floor: float) -> np.ndarray:
    """`optimal_widths` without its checks, for many problems at once: shapes are (..., L)."""
    layers = c.shape[-1]
    idle = ~c.any(axis=-1, keepdims=True)
    # Logarithms keep every scale of c and of the budget in range.
    with np.errstate(divide="ignore"):
        log_gain = np.log(a) + np.log(np.where(idle, 1.0, c))

    def widths_at(log_mu: np.ndarray) -> np.ndarray:
        return np.maximum(floor, np.exp((log_gain - log_mu) / (a + 1)))

    def log_mu_where_widest_is(width: float) -> np.ndarray:
        return np.max(log_gain - (a + 1) * math.log(width), axis=-1, keepdims=True)

    low, high = log_mu_where_widest_is(budget), log_mu_where_widest_is(budget / layers)
    while (high - low > 1e-15 * np.maximum(1, np.abs(low))).any():
        middle = (low + high) / 2
        overspent = widths_at(middle).sum(axis=-1, keepdims=True) > budget
        low, high = np.where(overspent, middle, low), np.where(overspent, high, middle)
    return np.where(idle, budget / layers, widths_at(high))
