"""Entropic transport between two sets of N equal masses, at any ratio of cost to ε.

A plan here is N times a coupling, so its rows and columns each sum to 1.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dposv
from scipy.optimize import linear_sum_assignment

from geoalloc.geometry.spaces import Array

Float = TypeVar("Float", bound=np.floating)
Matching = NDArray[np.intp]  # for each row, its column

# Mass below exp(-60) of a row's largest entry is dropped: subnormal numbers are very slow.
_CUTOFF = -60.0
_SINKHORN_STEPS = 20
# A column that no row gives even this logit shows that the prices are far off.
_STARVED = -20.0
_DAMPING = 0.02  # times the largest column error, so no Newton step moves a logit by more than 50
_NEWTON_STEPS = 60
_HALVINGS = 30
_BALANCING_STEPS = 20


@dataclass(frozen=True)
class Transport:
    plan: Array  # feasible, whether or not it is optimal
    prices: Array  # the columns' dual variables, in units of the cost
    error: float  # the columns' mean error before the plan was made feasible


def centred(matrix: NDArray[Float]) -> NDArray[Float]:
    """The matrix less its row and column effects, which no plan's choice depends on."""
    matrix = matrix - matrix.mean(axis=0)
    return matrix - matrix.mean(axis=1, keepdims=True)


def assignment(cost: Array) -> Matching:
    """The cheapest one-to-one matching. SciPy finds it faster once each line has a zero."""
    cost = cost - cost.min(axis=1, keepdims=True)
    return linear_sum_assignment(cost - cost.min(axis=0))[1]


def entropic_transport(cost: Array, epsilon: float, prices: Array, tolerance: float) -> Transport:
    """Minimise `Σ P (cost + ε log P)` over plans P, until the mean column error is `tolerance`.

    The search starts from `prices`. If those are far off, it starts from the prices of the
    optimal assignment, which are the limit as ε falls to 0.
    """
    # Costs that differ by less than their own rounding cannot be told apart anyway.
    epsilon = max(epsilon, 1e-13 * np.abs(cost).max())
    found = _ascend(cost, epsilon, prices, tolerance)
    if found is None or found.error > tolerance:
        found = _ascend(cost, epsilon, prices + _assignment_prices(cost - prices), tolerance)
    assert found is not None, "at the assignment's prices every column is some row's best"
    return found


def _assignment_prices(cost: Array) -> Array:
    """Column prices at which each row prefers its optimal column, strictly where it can."""
    columns = assignment(cost)
    ordered = cost[:, columns]
    detour = ordered - ordered.diagonal()[:, None]
    prices = np.zeros(len(cost))
    rounding = 1e-15 * np.abs(cost).max()
    for _ in range(len(cost)):  # Bellman-Ford
        previous, prices = prices, (detour + prices[:, None]).min(axis=0)
        if (previous - prices).max() <= rounding:
            break
    # Shortest paths leave ties, each of which would leak half a row's mass. Share out the slack.
    np.fill_diagonal(detour, np.inf)
    for _ in range(_BALANCING_STEPS):
        slack = detour + prices[:, None] - prices
        prices = prices + (slack.min(axis=0) - slack.min(axis=1)) / 2
    return prices[np.argsort(columns)]


def _ascend(cost: Array, epsilon: float, prices: Array, tolerance: float) -> Transport | None:
    """Raise the dual by Sinkhorn's steps and then Newton's, unless a column starts out starved."""
    logits = (prices - cost) / epsilon
    logits -= logits.max(axis=1, keepdims=True)
    if logits.max(axis=0).min() < _STARVED:
        return None
    plan, normaliser = _softmax(logits)
    rows, columns = _sinkhorn(plan, tolerance)
    plan, shift = rows[:, None] * plan * columns, np.log(columns)
    dual, excess = shift.sum() + np.log(rows).sum() - normaliser, plan.sum(axis=0) - 1
    for _ in range(_NEWTON_STEPS):
        if np.abs(excess).mean() <= tolerance:
            break
        step = _newton_step(plan, excess, tolerance)
        for _ in range(_HALVINGS):
            trial, normaliser = _softmax(logits + (shift + step))
            raised = (shift + step).sum() - normaliser
            if raised >= dual - 1e-13 * (len(cost) + abs(normaliser)):
                break
            step /= 2
        else:
            break
        plan, shift, dual, excess = trial, shift + step, raised, trial.sum(axis=0) - 1
    return Transport(_feasible(plan), prices + epsilon * shift, float(np.abs(excess).mean()))


def _softmax(logits: Array) -> tuple[Array, float]:
    """Each row's softmax, and the sum of the rows' log normalisers."""
    peaks = logits.max(axis=1, keepdims=True)
    lowered = logits - peaks
    plan = np.exp(lowered, out=np.zeros_like(lowered), where=lowered > _CUTOFF)
    totals = plan.sum(axis=1, keepdims=True)
    plan *= 1 / totals
    return plan, float((peaks + np.log(totals)).sum())


def _sinkhorn(plan: Array, tolerance: float) -> tuple[Array, Array]:
    """Factors for the rows and columns that normalise the rows, and nearly the columns."""
    rows, columns = np.ones(len(plan)), np.ones(len(plan))
    for step in range(_SINKHORN_STEPS):
        totals = rows @ plan
        if step % 5 == 0 and np.abs(totals * columns - 1).mean() <= tolerance:
            break
        columns = 1 / totals
        rows = 1 / (plan @ columns)
    return rows, columns


def _newton_step(plan: Array, excess: Array, tolerance: float) -> Array:
    """The dual's Hessian is a graph Laplacian; damping bounds the step where the graph is cut.

    At a small ε most columns belong wholly to one row, and are left out of the linear system.
    """
    spread = np.einsum("ik,ik->k", plan, 1 - plan)
    active = np.flatnonzero(spread + np.abs(excess) > tolerance / 100)
    shares = plan[:, active]
    hessian = -(shares.T @ shares)
    np.fill_diagonal(hessian, spread[active] + _DAMPING * np.abs(excess).max() + 1e-12)
    step = np.zeros(len(plan))
    step[active] = -dposv(hessian.T, excess[active], lower=True, overwrite_a=True)[1]
    return step


def _feasible(plan: Array) -> Array:
    """Move the mass of overfull columns to the others, so that both marginals are exact."""
    plan = plan / np.maximum(plan.sum(axis=0), 1.0)
    rows, columns = (np.maximum(1 - plan.sum(axis=axis), 0.0) for axis in (1, 0))
    if columns.max() > 1e-14:
        plan += np.outer(rows, columns / columns.sum())
    return plan
