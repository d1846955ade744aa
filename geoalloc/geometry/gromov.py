"""Entropic Gromov-Wasserstein work: the lowest value of Eq. 9 that a few descents find.

With distance matrices A and B, both (N, N), it is the minimum over couplings T with uniform
marginals of `Σ (A_ij - B_km)² T_ik T_jm + ε Σ T_ik log(N² T_ik)`. The entropy term is included,
and no root is taken. A *plan* is N T. POT's solver has no log-domain Sinkhorn, which small ε needs.

The problem is not convex, so descents begin from several starts:

1. the identity, which pairs each token with itself;
2. an annealed matching, which reads only the distances, and so finds a shuffled cloud's tokens;
3. the matching by rank of mean distance;
4. up to 64 points, the matching of points whose sorted distances are closest;
5. the product coupling, once `ε log N` is over 60% of the best value so far.

The later starts take most of the time, but find lower values in some of GPT-2's layers.

A descent has settled when a step, solved to a marginal error of at most 1e-7, gains under 1e-7 of
the value, within 1,000 steps. Settled or not, the value is the objective at a coupling whose
marginals are exact to rounding, and so an upper bound on the minimum.

Shuffling one cloud takes the first start away. The second makes up for that while the clouds are
alike, but not where points move further than their spacing. Nor can it match a shuffled grid or
polygon, whose points cannot be told apart by their distances.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from geoalloc.errors import require
from geoalloc.geometry.spaces import Array, binary_scale, pairwise_distances
from geoalloc.geometry.transport import Matching, assignment, centred, entropic_transport

THREADS = ThreadpoolController()  # made here, where SciPy's BLAS is loaded as well as NumPy's

MAX_STEPS = 1000
TOLERANCE = 1e-7  # a descent has settled when a step gains less than this share of the value

# A descent is dropped once it trails the best by this factor and would need this many more steps,
# at its present pace, to draw level; or once no row of its plan is further than this from the best.
_TRAILING, _PATIENCE, _JOINED = 1.02, 10, 0.05
_HOPELESS = 4  # and it is not begun from this many times the best value
_SMALL = 64  # up to this many points descents are cheap: none is dropped, and one is added
# While a descent trails by this many times ε log N, the entropy term is too small to steer it.
_FAR_BEHIND = 2
# Once ε log N is this share of the value, the best coupling may lie far from any matching.
_BLURRED = 0.6
# The range of the marginal error that a step's transport problem is solved to.
_COARSEST, _FINEST = 1e-3, 1e-12
_LARGEST_DISTANCE = 1e140
# Below this share of the mean squared distances, the quick formula has lost six digits.
_CANCELLATION = 1e-6


@dataclass(frozen=True)
class Gromov:
    value: float  # the objective at `coupling`
    coupling: Array
    converged: bool  # whether the best descent settled
    floor_share: float  # ε log N over the objective at the identity coupling


def gromov_wasserstein(a: Array, b: Array, epsilon: float, guess: Matching) -> Gromov:
    """The best feasible coupling found between distance matrices `a` and `b`, both (N, N).

    It is never worse than the identity coupling, the product coupling or the matching `guess`.
    """
    n = len(a)
    require(
        max(a.max(), b.max(), epsilon**0.5) < _LARGEST_DISTANCE,
        f"Gromov work would overflow: scale the distances below {_LARGEST_DISTANCE:g}, "
        "and epsilon below its square.",
    )
    distortion = float(np.mean((a - b) ** 2))
    product_bound = float(a.var() + b.var() + (a.mean() - b.mean()) ** 2)

    (a, rows), (b, columns) = by_mean_distance(a), by_mean_distance(b)
    objective = Objective(a, b, epsilon)
    ranks = np.argsort(columns)
    identity, by_rank = ranks[rows], np.arange(n)
    starts = [ranks[guess[rows]], by_rank]
    if n <= _SMALL:
        starts.append(profile_matching(a, b))

    best, converged = _descend(objective, identity, None)
    for start in starts:
        if not np.array_equal(start, identity):
            found, settled = _descend(objective, start, best if n > _SMALL else None)
            if found.value < best.value * (1 - TOLERANCE):
                best, converged = found, settled
    if objective.floor > _BLURRED * best.value:
        # The product coupling can lie near a saddle, so a slow start is no reason to drop it.
        product = objective.at(np.full((n, n), 1 / n))
        found, settled = _soft_descent(objective, product, best, MAX_STEPS)
        if found.value < best.value * (1 - TOLERANCE):
            best, converged = found, settled

    coupling = np.empty((n, n))
    coupling[np.ix_(rows, columns)] = best.plan / n
    identity_bound = distortion + objective.floor
    value, coupling = min(
        (best.value, coupling),
        (identity_bound, np.eye(n) / n),
        (product_bound, np.full((n, n), 1 / n**2)),
        key=lambda candidate: candidate[0],
    )
    return Gromov(value, coupling, converged, objective.floor / identity_bound)


@dataclass(frozen=True)
class Iterate:
    plan: Array
    value: float
    cost: Array  # the distortion's gradient in the coupling, less row and column effects


class Objective:
    """Eq. 9 and its gradient, at a matching or at any feasible plan."""

    def __init__(self, a: Array, b: Array, epsilon: float) -> None:
        self.a, self.b, self.epsilon = a, b, epsilon
        self.floor = epsilon * math.log(len(a))  # the entropy term of any one-to-one matching
        self._squares = float(np.mean(a**2) + np.mean(b**2))

    def at_matching(self, columns: Matching) -> Iterate:
        n = len(columns)
        moved = self.b[columns]
        distortion = float(np.mean((self.a - moved[:, columns]) ** 2))
        plan = np.zeros((n, n))
        plan[np.arange(n), columns] = 1.0
        return Iterate(plan, distortion + self.floor, -4 / n * centred(self.a @ moved))

    def at(self, plan: Array) -> Iterate:
        n = len(plan)
        overlap = self.a @ plan @ self.b
        distortion = self._squares - 2 * float(np.vdot(overlap, plan)) / n**2
        penalty = self.epsilon * _divergence(plan)
        if distortion + penalty < _CANCELLATION * self._squares:
            distortion = self._small_distortion(plan)
        return Iterate(plan, distortion + penalty, -4 / n * centred(overlap))

    def _small_distortion(self, plan: Array) -> float:
        """The distortion as a sum of squares, which is slower but has no cancellation."""
        mismatch = np.sum((self.a @ plan - plan @ self.b) ** 2)
        blur = np.vdot(plan @ plan.T, pairwise_distances(self.a) ** 2)
        blur += np.vdot(plan.T @ plan, pairwise_distances(self.b) ** 2)
        return float(mismatch + blur / 2) / len(plan) ** 2


def _divergence(plan: Array) -> float:
    """KL from the product coupling. Taking off `density - 1`, of sum 0, avoids cancellation."""
    density = len(plan) * plan[plan > 0]
    empty = plan.size - density.size
    return max(float(np.sum(density * np.log(density) - (density - 1)) + empty) / plan.size, 0.0)


def _descend(objective: Objective, start: Matching, rival: Iterate | None) -> tuple[Iterate, bool]:
    """The best iterate from `start`, and whether the descent settled there.

    Each step solves the transport problem of the linearised distortion. The distortion is concave
    on couplings in all three spaces, so an exact step never raises the objective.
    """
    best = objective.at_matching(start)
    if rival and best.value > _HOPELESS * rival.value:
        return best, False
    while rival and best.value > _TRAILING * rival.value + _FAR_BEHIND * objective.floor:
        found = objective.at_matching(assignment(best.cost))
        if _outrun(found, _PATIENCE * (best.value - found.value), rival):
            return best, False
        best = found
    return _soft_descent(objective, best, rival, _PATIENCE)


def _soft_descent(
    objective: Objective, best: Iterate, rival: Iterate | None, patience: int
) -> tuple[Iterate, bool]:
    """Entropic steps with Nesterov's momentum, each solved as finely as the last gain warrants.

    Only a plain step, finely solved, can show that the descent has settled.
    """
    previous, streak, accuracy = best, 0, TOLERANCE
    prices = (best.plan * best.cost).sum(axis=0) / 2
    for _ in range(MAX_STEPS):
        momentum = max(streak - 1, 0) / (streak + 2)
        cost = best.cost + momentum * (best.cost - previous.cost) if momentum else best.cost
        step = entropic_transport(cost, objective.epsilon, prices, accuracy)
        prices = step.prices
        found = objective.at(step.plan)
        gain = best.value - found.value
        if gain > 0:
            previous, best = best, found

        # Making a plan feasible moves `error` of its mass, at about this cost for each unit.
        unit_cost = float(np.abs(cost).max()) + objective.epsilon
        fine = min(max(TOLERANCE * best.value / unit_cost, _FINEST), TOLERANCE)
        stalled = gain <= TOLERANCE * best.value
        if stalled and not momentum and (step.error <= fine or step.error > accuracy):
            return best, step.error <= fine
        if rival and _outrun(best, patience * (abs(gain) + step.error * unit_cost), rival):
            break
        streak = 0 if stalled else streak + 1
        accuracy = max(
            min(abs(gain) / unit_cost, accuracy / 10 if stalled else _COARSEST), fine / 2
        )
    return best, False


def _outrun(iterate: Iterate, reach: float, rival: Iterate) -> bool:
    """Whether a descent has joined the best so far, or trails it by more than its `reach`."""
    if iterate.value < rival.value:
        return False
    if iterate.value > max(_TRAILING * rival.value, rival.value + reach):
        return True
    return np.abs(iterate.plan - rival.plan).sum(axis=1).max() < _JOINED


# Inverse temperatures, per standard deviation of the similarities.
_SHARPNESS = np.geomspace(2.0, 20.0, 12)
_SINKHORN_STEPS = 15
_SETTLED = 0.98  # annealing ends early once this share of the points keep their partner
# Points that a symmetry makes alike need some reason to choose.
_TIE_BREAK = 1e-4


def by_mean_distance(distances: Array) -> tuple[Array, Matching]:
    """The matrix with its points sorted by mean distance, and that order."""
    order = np.argsort(distances.mean(axis=1), kind="stable")
    return distances[np.ix_(order, order)], order


def annealed_matching(a: Array, b: Array) -> Matching:
    """For each point of distance matrix `a`, its partner in `b`, found without their labels.

    A descent hardly leaves a wrong matching: a point is at distance 0 from itself, which rewards
    any pair that is already matched. Annealing a soft matching without that reward avoids the trap.
    """
    (a, rows), (b, columns) = by_mean_distance(a), by_mean_distance(b)
    return columns[_anneal(a, b)][np.argsort(rows)]


def _anneal(a: Array, b: Array) -> Matching:
    """Sharpen a soft matching until it settles.

    Two points are alike at first if their sorted distances correlate, and then if their distances
    to matched points do. The result is only a start, so float32 is enough.
    """
    first, second = _contrasts(a), _contrasts(b)
    norms = np.outer(*(np.linalg.norm(rows, axis=1) + 1e-6 for rows in (first, second)))
    affinity = np.sort(first, axis=1) @ np.sort(second, axis=1).T
    affinity[np.diag_indices(len(a))] += _TIE_BREAK * norms.diagonal()
    partners = np.zeros(len(a), np.intp)
    for sharpness in _SHARPNESS.tolist():
        similarity = centred(affinity / norms)
        logits = similarity * (sharpness / (similarity.std() + 1e-12))
        kernel = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30))
        columns = np.ones(len(a), np.float32)
        for _ in range(_SINKHORN_STEPS):
            rows = 1 / (kernel @ columns)
            columns = 1 / (rows @ kernel)
        plan = rows[:, None] * kernel * columns
        affinity = first @ plan @ second
        previous, partners = partners, plan.argmax(axis=1)
        if np.mean(previous == partners) >= _SETTLED and plan.max(axis=1).mean() > 0.5:
            break
    return assignment(-affinity.astype(np.float64))


def profile_matching(a: Array, b: Array) -> Matching:
    """Partners with the closest sorted distances. A few points give annealing too little to use."""
    return assignment(-np.sort(a, axis=1) @ np.sort(b, axis=1).T)


def _contrasts(distances: Array) -> NDArray[np.float32]:
    """The distances less their row and column effects, with a neutral diagonal."""
    means = distances.sum(axis=1) / (len(distances) - 1)
    contrasts = centred(distances + np.diag(2 * means - means.mean()))
    return (contrasts / binary_scale(contrasts)).astype(np.float32)
