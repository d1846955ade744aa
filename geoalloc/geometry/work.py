"""The work that a layer does on a cloud: every built-in statistic, in every space (Eq. 7-11).

A new statistic is a function of a `CloudPair` and an entry in `STATISTICS`. Profiles then hold it,
and `allocation=NAME_SPACE` reads it. The settings import this module, so SciPy, ripser and POT are
imported only where they are used.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from geoalloc.errors import require
from geoalloc.geometry.spaces import (
    SPACES,
    Array,
    Space,
    as_cloud,
    binary_scale,
    directions,
    lengths,
    pairwise_distances,
)

if TYPE_CHECKING:
    from geoalloc.geometry.gromov import Gromov
    from geoalloc.geometry.transport import Matching


class Cloud:
    """Points with their Euclidean distances and persistence diagram, each computed on first use.

    An increasing function of the distances keeps the Rips filtration's order, so it maps the
    diagram too. That lets `sphere` and `hyper` share one `Cloud`.
    """

    def __init__(self, name: str, points: Array, *, normalised: bool) -> None:
        self.points = directions(name, points) if normalised else points
        self._matchings: dict[Cloud, Matching] = {}

    @cached_property
    def distances(self) -> Array:
        return pairwise_distances(self.points)

    @cached_property
    def diagram(self) -> Array:
        return loop_diagram(self.distances)

    def matching(self, other: "Cloud") -> "Matching":
        """For each point, its partner in `other`, found from the distances alone."""
        from geoalloc.geometry.gromov import annealed_matching

        if other not in self._matchings:
            self._matchings[other] = annealed_matching(self.distances, other.distances)
        return self._matchings[other]


@dataclass
class CloudPair:
    """The same tokens before (`z`) and after (`h`) an FFN, seen in one space."""

    z: Cloud
    h: Cloud
    space: Space
    epsilon: float

    @cached_property
    def gromov(self) -> "Gromov":
        from geoalloc.geometry.gromov import THREADS, gromov_wasserstein

        # NumPy and SciPy each bring a BLAS, and their threads fight when small calls alternate.
        with THREADS.limit(limits=1, user_api="blas"):
            a, b = (self.space.distance(cloud.distances) for cloud in (self.z, self.h))
            return gromov_wasserstein(a, b, self.epsilon, self.z.matching(self.h))


def topo(pair: CloudPair) -> float:
    """The distance between the two clouds' persistence diagrams (Eq. 10-11)."""
    return diagram_distance(*(pair.space.distance(cloud.diagram) for cloud in (pair.z, pair.h)))


def gromov(pair: CloudPair) -> float:
    """The entropic Gromov-Wasserstein cost between the two clouds (Eq. 9)."""
    return pair.gromov.value


def shift(pair: CloudPair) -> float:
    """The mean distance that a token moves (Eq. 7)."""
    return float(pair.space.distance(lengths(pair.h.points - pair.z.points)).mean())


STATISTICS: dict[str, Callable[[CloudPair], float]] = {
    "topo": topo,
    "gromov": gromov,
    "shift": shift,
}


def block_influence(z: Array, h: Array, block_input: Array) -> float:
    """One minus the mean cosine between the block's input and its output, `h`."""
    before, after = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (block_input, h))
    # Half the squared chord is 1 - cos, and stays exact for a block that changes little.
    return float(np.square(after - before).sum(axis=1).mean() / 2)


def effective_rank(z: Array, h: Array, activations: Array) -> float:
    """exp(-Σ p log p), where p holds the eigenvalues of the covariance, scaled to sum to 1."""
    variances = np.linalg.svd(activations - activations.mean(axis=0), compute_uv=False) ** 2
    if not variances.any():
        return 0.0
    shares = variances[variances > 0] / variances.sum()
    return float(np.exp(-shares @ np.log(shares)))


# The statistics of rival rules. They have no space, and are measured as a user's own are, but only
# for a rule that reads them. The hyphen keeps their names apart from any user's.
ON_DEMAND: dict[str, Callable[..., float]] = {
    "block-influence": block_influence,
    "effective-rank": effective_rank,
}


def layer_work(
    z: ArrayLike, h: ArrayLike, statistic: str, space: str, *, epsilon: float = 1e-4
) -> float:
    """The work of moving the cloud `z` to `h`, both (N, d), row i being the same token in each.

    `statistic` is `topo`, `gromov` or `shift`; `space` is `raw`, `sphere` or `hyper`; `epsilon`
    weighs Gromov's entropy term. The clouds may be arrays, nested lists or tensors of any real
    dtype. All N points are used, in float64, and are left unchanged. Bad input raises `ValueError`.

    `topo` imports POT, which imports torch unless `POT_BACKEND_DISABLE_PYTORCH=1` is set.
    """
    for key, name, names in (("statistic", statistic, [*STATISTICS]), ("space", space, [*SPACES])):
        require(name in names, f"{key} must be one of {', '.join(names)}, not {name!r}.")
    return STATISTICS[statistic](cloud_pairs(z, h, [space], epsilon)[space])


@dataclass(frozen=True)
class CloudWork:
    values: dict[str, dict[str, float]]  # by statistic, then space
    converged: dict[str, bool]  # by space: whether the Gromov solver's best descent settled
    floor_share: dict[str, float]  # by space: ε log N over Gromov's identity bound


def cloud_work(z: ArrayLike, h: ArrayLike, *, epsilon: float = 1e-4) -> CloudWork:
    """`layer_work` for every statistic and space, with shared steps done once."""
    pairs = cloud_pairs(z, h, SPACES, epsilon)
    return CloudWork(
        values={
            name: {space: statistic(pair) for space, pair in pairs.items()}
            for name, statistic in STATISTICS.items()
        },
        converged={space: pair.gromov.converged for space, pair in pairs.items()},
        floor_share={space: pair.gromov.floor_share for space, pair in pairs.items()},
    )


def cloud_pairs(
    z: ArrayLike, h: ArrayLike, spaces: Iterable[str], epsilon: float
) -> dict[str, CloudPair]:
    """Check the input, and view it in each space. Normalised spaces share their clouds."""
    require(
        isinstance(epsilon, Real) and 0 < float(epsilon) < math.inf,
        f"epsilon must be a finite number above 0, not {epsilon!r}.",
    )
    before, after = as_cloud("z", z, fewest=2), as_cloud("h", h, fewest=2)
    require(
        before.shape == after.shape,
        f"z has shape {before.shape} and h has {after.shape}: pass the same tokens in both.",
    )
    chosen = {name: SPACES[name] for name in spaces}
    clouds = {
        unit: (Cloud("z", before, normalised=unit), Cloud("h", after, normalised=unit))
        for unit in {space.normalised for space in chosen.values()}
    }
    return {
        name: CloudPair(*clouds[space.normalised], space, float(epsilon))
        for name, space in chosen.items()
    }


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
