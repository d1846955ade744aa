"""Entropic Gromov-Wasserstein work (Eq. 9)."""

from dataclasses import dataclass

import numpy as np

from geoalloc.errors import require
from geoalloc.geometry.clouds import Array, pairwise_distances
from geoalloc.geometry.transport import entropic_transport

MAX_STEPS = 500
TOLERANCE = 1e-7


@dataclass(frozen=True)
class Gromov:
    value: float
    coupling: Array
    converged: bool
    floor_share: float


def gromov_wasserstein(a: Array, b: Array, epsilon: float) -> Gromov:
    require(max(a.max(), b.max()) < 1e140, "Distances are too large to square: scale them down.")
    n = len(a)
    ranked = np.zeros((n, n))
    ranked[np.argsort(a.mean(axis=1)), np.argsort(b.mean(axis=1))] = 1.0
    descents = [_descend(a, b, epsilon, start) for start in (np.eye(n), ranked)]
    plans = [plan for plan, _ in descents] + [np.full((n, n), 1 / n)]
    gaps = pairwise_distances(a) ** 2, pairwise_distances(b) ** 2
    values = [
        (
            np.sum((a @ p - p @ b) ** 2)
            + np.vdot(p @ p.T, gaps[0]) / 2
            + np.vdot(p.T @ p, gaps[1]) / 2
        )
        / n**2
        + epsilon * _divergence(p)
        for p in plans
    ]
    floor = epsilon * np.log(n)
    best = int(np.argmin(values))
    return Gromov(
        float(values[best]),
        plans[best] / n,
        all(converged for _, converged in descents),
        float(floor / (floor + np.mean((a - b) ** 2))),
    )


def _divergence(plan: Array) -> float:
    density = len(plan) * plan
    return float(np.mean(density * np.log(np.maximum(density, 1e-300)) - (density - 1)))


def _descend(a: Array, b: Array, epsilon: float, plan: Array) -> tuple[Array, bool]:
    n = len(a)
    squares = np.mean(a**2) + np.mean(b**2)
    cost = -4 / n * (a @ plan @ b)
    best, lowest, prices = plan, np.inf, None
    value = squares + np.vdot(cost, plan) / (2 * n) + epsilon * _divergence(plan)
    for _ in range(MAX_STEPS):
        if value < lowest:
            best, lowest = plan, value
        step = entropic_transport(cost, max(epsilon, 1e-12 * np.abs(cost).max()), prices, 1e-8)
        plan, prices = step.plan, step.prices
        cost = -4 / n * (a @ plan @ b)
        value = squares + np.vdot(cost, plan) / (2 * n) + epsilon * _divergence(plan)
        if lowest - value <= TOLERANCE * abs(value):
            return (plan if value < lowest else best), step.converged
    return best, False
