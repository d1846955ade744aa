"""The objective of Eq. 9, and its gradient, at a feasible plan.

With distance matrices A and B, both (N, N), and a coupling T with uniform marginals, it is
`Σ (A_ij - B_km)² T_ik T_jm + ε Σ T_ik log(N² T_ik)`. A plan is N T.
"""

import math
from dataclasses import dataclass

import numpy as np

from geoalloc.geometry.clouds import Array, pairwise_distances
from geoalloc.geometry.transport import Matching, centred

# Below this share of the mean squared distances, the quick formula has lost six digits.
_CANCELLATION = 1e-6


@dataclass(frozen=True)
class Iterate:
    plan: Array
    value: float
    cost: Array  # the distortion's gradient in the coupling, less row and column effects


class Objective:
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
