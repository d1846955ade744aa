"""Match two unlabelled clouds by their distances alone, to start the Gromov descent.

That descent hardly leaves a wrong matching: a point is at distance 0 from itself, which rewards
any pair that is already matched. Annealing a soft matching without that reward avoids the trap.
"""

import numpy as np
from numpy.typing import NDArray

from geoalloc.geometry.clouds import Array, binary_scale
from geoalloc.geometry.transport import Matching, assignment, centred

# Inverse temperatures, per standard deviation of the similarities.
_SHARPNESS = np.geomspace(2.0, 20.0, 12)
_SINKHORN_STEPS = 15
_SETTLED = 0.98  # annealing ends early once this share of the points keep their partner
# Points that a symmetry makes alike need some reason to choose.
_TIE_BREAK = 1e-4


def by_mean_distance(distances: Array) -> tuple[Array, Matching]:
    """The matrix in an order that ignores the one it came in, and that order."""
    order = np.argsort(distances.mean(axis=1), kind="stable")
    return distances[np.ix_(order, order)], order


def annealed_matching(a: Array, b: Array) -> Matching:
    """For each point of distance matrix `a`, its partner in `b`."""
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
