"""A statistic of your own. From the repository's root:

geoalloc measure --config-dir examples/conf +statistic=neighbours data=sample
"""

import numpy as np
from scipy.spatial.distance import pdist, squareform


def turnover(z: np.ndarray, h: np.ndarray, k: int = 10) -> float:
    """The share of each token's `k` nearest neighbours, by angle, that the FFN replaces.

    `z` and `h` are (N, d): the same tokens before and after the FFN.
    """
    if not 0 < k < len(z):
        raise ValueError(f"k must be from 1 to {len(z) - 1}, not {k}.")
    kept = _neighbours(z, k) & _neighbours(h, k)
    return 1 - kept.sum() / (k * len(z))


def _neighbours(points: np.ndarray, k: int) -> np.ndarray:
    """An (N, N) mask whose row i marks the neighbours of point i."""
    distances = squareform(pdist(points, "cosine"))
    np.fill_diagonal(distances, np.inf)
    return distances.argsort(axis=1, kind="stable").argsort(axis=1) < k
