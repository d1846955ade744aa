"""Intrinsic dimension by TwoNN (Facco et al. 2017)."""

import numpy as np
from numpy.typing import ArrayLike

from geoalloc.errors import require
from geoalloc.geometry.spaces import Array, as_cloud, lengths, pairwise_distances

MERGE_WITHIN = 1e-6  # of the points' norm
FEWEST_POINTS = 3  # a point and its two neighbours
# Ratios this close to 1 are ties, up to the rounding of float32 coordinates.
_TIE = 1e-5


def twonn(points: ArrayLike) -> float:
    """The intrinsic dimension of a cloud (N, d), unclipped.

    With μ the ratio of a point's second to its first neighbour's distance, and F = i/N at the
    i-th smallest μ, this is the slope through the origin of `-log(1 - F)` on `log μ`, over the
    lowest `floor(0.9 N)` ratios. Points within 1e-6 of each other, relative to their norm, count
    once. A cloud too small or too regular to fit raises `ValueError`.
    """
    cloud = as_cloud("The cloud", points, fewest=FEWEST_POINTS)
    distances = pairwise_distances(cloud)
    kept = _distinct(cloud, distances)
    n = len(kept)
    require(
        n >= FEWEST_POINTS,
        f"The cloud has too few distinct points for TwoNN: pass {FEWEST_POINTS}, not {n}.",
    )
    nearest = np.partition(distances[np.ix_(kept, kept)], (1, 2), axis=1)
    fitted = 9 * n // 10
    x = np.sort(np.log(nearest[:, 2] / nearest[:, 1]))[:fitted]
    y = -np.log1p(-np.arange(1, fitted + 1) / n)
    require(
        x[-1] > _TIE,
        "The cloud is too regular for TwoNN, since its points' two nearest neighbours are equally "
        "far: pass points that were sampled, not laid on a grid.",
    )
    return float(x @ y / (x @ x))


def _distinct(cloud: Array, distances: Array) -> list[int]:
    """One row from each chain of near-duplicates, chosen whatever the order of the rows."""
    from scipy.sparse.csgraph import connected_components

    norms = lengths(cloud)
    near = distances <= MERGE_WITHIN * np.maximum(norms[:, None], norms)
    groups = connected_components(near, directed=False)[1]
    by_norm = np.argsort(norms)
    return by_norm[np.unique(groups[by_norm], return_index=True)[1]].tolist()
