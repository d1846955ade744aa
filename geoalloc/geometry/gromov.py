"""Entropic Gromov-Wasserstein work: the lowest value of Eq. 9 that a few descents find.

With distance matrices A and B, both (N, N), it is the minimum over couplings T with uniform
marginals of `Σ (A_ij - B_km)² T_ik T_jm + ε Σ T_ik log(N² T_ik)`. The entropy term is included,
and no root is taken. POT's solver has no log-domain Sinkhorn, which a small ε needs.

The problem is not convex, so descents begin from several starts:

1. the identity, which pairs each token with itself;
2. an annealed matching, which reads only the distances, and so finds a shuffled cloud's tokens;
3. the matching by rank of mean distance;
4. up to 64 points, the matching of points whose sorted distances are closest;
5. the product coupling, once `ε log N` is over 60% of the best value so far.

The later starts take most of the time: at ε = 5e-3, the first takes about a quarter and the last
two fifths. They stay because they find lower values in GPT-2's tenth and eleventh layers.

A descent has settled when a step, solved to a marginal error of at most 1e-7, gains under 1e-7 of
the value, within 1,000 steps. Settled or not, the value is the objective at a coupling whose
marginals are exact to rounding, and so an upper bound on the minimum.

Shuffling one cloud takes the first start away. The second makes up for that while the clouds are
alike, but not where points move further than their spacing. Nor can it match a shuffled grid or
polygon, whose points cannot be told apart by their distances.
"""

from dataclasses import dataclass

import numpy as np

from geoalloc.errors import require
from geoalloc.geometry.clouds import Array
from geoalloc.geometry.matching import by_mean_distance, profile_matching
from geoalloc.geometry.objective import Iterate, Objective
from geoalloc.geometry.transport import Matching, assignment, entropic_transport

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
