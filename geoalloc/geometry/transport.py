"""Entropic transport between two sets of N equal masses, at any ratio of cost to ε.

A plan here is N times a coupling, so its rows and columns each sum to 1.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import linear_sum_assignment

from geoalloc.geometry.clouds import Array

# Mass below exp(-60) of a row's largest entry is dropped: subnormal numbers are very slow.
_CUTOFF = -60.0
_SINKHORN_STEPS = 40
_WARM_NEWTON_STEPS = 8
_NEWTON_STEPS = 60
_BALANCING_STEPS = 10


@dataclass(frozen=True)
class Transport:
    plan: Array  # feasible, whether or not it is optimal
    prices: Array  # the columns' dual variables, in units of the cost
    converged: bool


def entropic_transport(
    cost: Array, epsilon: float, prices: Array | None, tolerance: float
) -> Transport:
    """Minimise `Σ P (cost + ε log P)` over plans P, until the mean column error is `tolerance`.

    `prices` from a similar cost are tried first. Otherwise the search starts from the prices of
    the optimal assignment, which are the limit as ε falls to 0.
    """
    if prices is not None:
        found = _ascend(cost, epsilon, prices, tolerance, _WARM_NEWTON_STEPS)
        if found.converged:
            return found
    return _ascend(cost, epsilon, _assignment_prices(cost), tolerance, _NEWTON_STEPS)


def _assignment_prices(cost: Array) -> Array:
    """Column prices at which each row prefers its optimal column, strictly where it can."""
    columns = linear_sum_assignment(cost)[1]
    ordered = cost[:, columns]
    detour = ordered - ordered.diagonal()[:, None]
    prices = ordered.diagonal() / 2
    rounding = 1e-15 * np.abs(cost).max()
    for _ in range(len(cost)):  # Bellman-Ford
        previous, prices = prices, (detour + prices[:, None]).min(axis=0)
        if (previous - prices).max() <= rounding:
            break
    # Shortest paths leave ties, each of which would leak half a row's mass. Share out the slack.
    np.fill_diagonal(detour, np.inf)
    for _ in range(_BALANCING_STEPS):
        slack = detour + prices[:, None] - prices
        prices = prices + (slack.min(axis=0) - slack.min(axis=1)) / 3
    return prices[np.argsort(columns)]


def _ascend(cost: Array, epsilon: float, prices: Array, tolerance: float, steps: int) -> Transport:
    """Raise the dual by Sinkhorn's steps while they pay, and then by Newton's."""
    logits = (prices - cost) / epsilon
    logits -= logits.max(axis=1, keepdims=True)
    plan = _softmax(logits)[0]
    shift = np.zeros(len(cost))
    if plan.sum(axis=0).min() > 1e-6:
        plan, shift = _sinkhorn(plan, tolerance)
    dual = None
    for _ in range(steps):
        excess = plan.sum(axis=0) - 1
        error = np.abs(excess).mean()
        if error <= tolerance:
            break
        if dual is None:
            dual = shift.sum() - _softmax(logits + shift)[1]
        step = _newton_step(plan, excess)
        for _ in range(30):
            plan, normaliser = _softmax(logits + (shift + step))
            trial = (shift + step).sum() - normaliser
            if trial >= dual - 1e-4 * (excess @ step) - 1e-13 * len(cost):
                break
            step /= 2
        shift, dual = shift + step, trial
    converged = bool(np.abs(plan.sum(axis=0) - 1).mean() <= tolerance)
    return Transport(_feasible(plan), prices + epsilon * shift, converged)


def _softmax(logits: Array) -> tuple[Array, float]:
    """Each row's softmax, and the sum of the rows' log normalisers."""
    peaks = logits.max(axis=1, keepdims=True)
    lowered = logits - peaks
    plan = np.exp(lowered, out=np.zeros_like(lowered), where=lowered > _CUTOFF)
    totals = plan.sum(axis=1, keepdims=True)
    plan /= totals
    return plan, float((peaks + np.log(totals)).sum())


def _sinkhorn(plan: Array, tolerance: float) -> tuple[Array, Array]:
    """The plan with its columns rescaled and its rows normalised, and the log of that scaling."""
    rows, columns = np.ones(len(plan)), np.ones(len(plan))
    for _ in range(_SINKHORN_STEPS):
        totals = rows @ plan
        if np.abs(totals * columns - 1).sum() <= tolerance * len(plan):
            break
        columns = 1 / totals
        rows = 1 / (plan @ columns)
    return rows[:, None] * plan * columns, np.log(columns)


def _newton_step(plan: Array, excess: Array) -> Array:
    """The dual's Hessian is a graph Laplacian; damping bounds the step where the graph is cut."""
    hessian = -(plan.T @ plan)
    np.fill_diagonal(hessian, 0.0)
    np.fill_diagonal(hessian, 0.1 * np.abs(excess).max() + 1e-13 - hessian.sum(axis=1))
    factor = cho_factor(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    return -cho_solve(factor, excess, check_finite=False)


def _feasible(plan: Array) -> Array:
    """Move the mass of overfull columns to the others, so that both marginals are exact."""
    plan = plan / np.maximum(plan.sum(axis=0), 1.0)
    rows, columns = (np.maximum(1 - plan.sum(axis=axis), 0.0) for axis in (1, 0))
    if columns.max() > 1e-14:
        plan += np.outer(rows, columns / columns.sum())
    return plan
