"""The work that a layer does on a cloud: every statistic in every space (Eq. 7-11)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Real

from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from geoalloc.errors import require
from geoalloc.geometry.clouds import as_cloud, lengths
from geoalloc.geometry.gromov import Gromov, gromov_wasserstein
from geoalloc.geometry.matching import annealed_matching
from geoalloc.geometry.names import SPACES, STATISTICS
from geoalloc.geometry.persistence import diagram_distance
from geoalloc.geometry.spaces import SPACE_BY_NAME, Cloud, Space
from geoalloc.geometry.transport import Matching
from geoalloc.settings import one_of

_THREADS = ThreadpoolController()


@dataclass
class CloudPair:
    """The same tokens before (`z`) and after (`h`) an FFN, seen in one space."""

    z: Cloud
    h: Cloud
    matching: Callable[[], Matching]  # of z's points to h's, found without their labels
    space: Space
    epsilon: float

    @cached_property
    def gromov(self) -> Gromov:
        # NumPy and SciPy each bring a BLAS, and their threads fight when small calls alternate.
        with _THREADS.limit(limits=1, user_api="blas"):
            a, b = (self.space.distance(cloud.distances) for cloud in (self.z, self.h))
            return gromov_wasserstein(a, b, self.epsilon, self.matching())


def topo(pair: CloudPair) -> float:
    return diagram_distance(*(pair.space.distance(cloud.diagram) for cloud in (pair.z, pair.h)))


def gromov(pair: CloudPair) -> float:
    return pair.gromov.value


def shift(pair: CloudPair) -> float:
    return float(pair.space.distance(lengths(pair.h.points - pair.z.points)).mean())


STATISTIC_BY_NAME: dict[str, Callable[[CloudPair], float]] = {
    "topo": topo,
    "gromov": gromov,
    "shift": shift,
}


@dataclass(frozen=True)
class CloudWork:
    values: dict[str, dict[str, float]]  # by statistic, then space
    converged: dict[str, bool]  # by space: whether the Gromov solver's best descent settled
    floor_share: dict[str, float]  # by space: ε log N over Gromov's identity bound


def layer_work(
    z: ArrayLike, h: ArrayLike, statistic: str, space: str, *, epsilon: float = 1e-4
) -> float:
    """The work of moving the cloud `z` to `h`, both (N, d), row i being the same token in each.

    `statistic` is `topo`, `gromov` or `shift`; `space` is `raw`, `sphere` or `hyper`; `epsilon`
    weighs Gromov's entropy term. The clouds may be arrays, nested lists or tensors of any real
    dtype. All N points are used, in float64, and are left unchanged. Bad input raises `ValueError`.

    `topo` imports POT, which imports torch unless `POT_BACKEND_DISABLE_PYTORCH=1` is set.
    """
    one_of("statistic", statistic, STATISTICS)
    one_of("space", space, SPACES)
    return STATISTIC_BY_NAME[statistic](cloud_pairs(z, h, [space], epsilon)[space])


def cloud_work(z: ArrayLike, h: ArrayLike, *, epsilon: float = 1e-4) -> CloudWork:
    """`layer_work` for every statistic and space, with shared steps done once."""
    pairs = cloud_pairs(z, h, SPACES, epsilon)
    return CloudWork(
        values={
            name: {space: STATISTIC_BY_NAME[name](pair) for space, pair in pairs.items()}
            for name in STATISTICS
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
    chosen = {name: SPACE_BY_NAME[name] for name in spaces}
    clouds = {
        unit: _shared(Cloud("z", before, normalised=unit), Cloud("h", after, normalised=unit))
        for unit in {space.normalised for space in chosen.values()}
    }
    return {
        name: CloudPair(*clouds[space.normalised], space, float(epsilon))
        for name, space in chosen.items()
    }


def _shared(z: Cloud, h: Cloud) -> tuple[Cloud, Cloud, Callable[[], Matching]]:
    return z, h, cache(lambda: annealed_matching(z.distances, h.distances))
