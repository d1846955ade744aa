"""Degree-1 persistence diagrams, and the distance between two of them (Eq. 10-11)."""

import numpy as np

from geoalloc.geometry.clouds import Array, binary_scale

# The bits of float32 1.0. The integers above it, read as float32, are distinct and increasing.
_FIRST_CODE = np.float32(1).view(np.int32)


def loop_diagram(distances: Array) -> Array:
    """(birth, death) rows of the full Vietoris-Rips filtration's degree-1 homology over F₂.

    ripser works in float32, but only the order of the distances matters. So it is given their
    ranks, and the bars are read back in float64.
    """
    from ripser import ripser

    # ripser tries the last points first when it fills a triangle, and central ones fill most.
    order = np.argsort(-(distances / len(distances)).sum(axis=1))
    distances = distances[np.ix_(order, order)]
    upper = np.triu_indices(len(distances), 1)
    levels, ranks = np.unique(distances[upper], return_inverse=True)
    codes = np.zeros(distances.shape, np.float32)
    codes[upper] = (ranks + _FIRST_CODE).astype(np.int32).view(np.float32)
    bars = ripser(codes + codes.T, maxdim=1, coeff=2, distance_matrix=True)["dgms"][1]
    return levels[bars.astype(np.float32).view(np.int32) - _FIRST_CODE]


def diagram_distance(first: Array, second: Array) -> float:
    """The 2-Wasserstein distance of diagrams (n, 2) and (m, 2), with the L∞ ground metric.

    A bar may go to the diagonal, at half its length. The diagonal is one extra point on each
    side, heavy enough to take all the bars of the other.
    """
    from ot import emd

    n, m = len(first), len(second)
    if n + m == 0:
        return 0.0
    gaps = np.zeros((n + 1, m + 1))
    gaps[:n, :m] = np.maximum(*(np.abs(first[:, [end]] - second[:, end]) for end in (0, 1)))
    gaps[:n, m] = (first[:, 1] - first[:, 0]) / 2
    gaps[n, :m] = (second[:, 1] - second[:, 0]) / 2
    scale = binary_scale(gaps)
    cost = (gaps / scale) ** 2
    plan = emd(np.append(np.ones(n), m), np.append(np.ones(m), n), cost, numItermax=2**62)
    return scale * float(np.sqrt(np.vdot(plan, cost)))
