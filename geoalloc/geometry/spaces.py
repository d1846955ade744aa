"""Point clouds, their Euclidean distances at any scale, and the three spaces (Eq. 3-6).

Each space's distance is an increasing function of a Euclidean one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from geoalloc.errors import UserError, require

Array = NDArray[np.float64]

# Below this share of two points' squared norms, their Gram distance has lost three digits.
_CANCELLATION = 1e-3
# Squares below this have lost digits to underflow.
_UNDERFLOW = 1e-280
# Leaves room for a difference, and a norm over many coordinates, in float64.
_LARGEST_COORDINATE = 1e300
# Differences are formed this many numbers at a time, to stay in the cache.
_BLOCK = 2**15


def as_cloud(name: str, points: ArrayLike, *, fewest: int) -> Array:
    """`points` as a finite float64 array (N, d). It may share memory with `points`."""
    source: Any = points
    if hasattr(source, "detach"):  # NumPy cannot read a tensor in bfloat16, a graph or a GPU
        source = source.detach().cpu()
        source = source.double() if source.is_floating_point() else source
    try:
        cloud = np.asarray(source).astype(np.float64, order="C", casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise UserError(
            f"{name} is not an array of real numbers: pass one of shape (points, coordinates)."
        ) from None
    require(
        cloud.ndim == 2 and cloud.shape[1] > 0,
        f"{name} has shape {cloud.shape}: pass an array of shape (points, coordinates).",
    )
    require(len(cloud) >= fewest, f"{name} has too few points: pass {fewest}, not {len(cloud)}.")
    largest = np.abs(cloud).max(axis=1)
    require(
        np.isfinite(largest).all(),
        f"{name} holds NaN or infinity, first in row {np.isfinite(largest).argmin()}: "
        "drop such points, or compute them in a wider dtype.",
    )
    require(
        largest.max() <= _LARGEST_COORDINATE,
        f"{name} has a coordinate above {_LARGEST_COORDINATE:g}: scale it down.",
    )
    return cloud


def binary_scale(values: Array) -> float:
    """The power of two just above the largest magnitude. Dividing by it rounds nothing."""
    return float(np.ldexp(1.0, np.frexp(np.abs(values).max(initial=0.0))[1]))


def lengths(vectors: Array) -> Array:
    """The norm of each row, also where its square overflows or underflows."""
    squares = np.einsum("ij,ij->i", vectors, vectors)
    norms = np.sqrt(squares)
    extreme = (squares < _UNDERFLOW) | np.isinf(squares)
    if extreme.any():
        rows = vectors[extreme]
        largest = np.abs(rows).max(axis=1)
        norms[extreme] = largest * np.linalg.norm(
            rows / np.where(largest > 0, largest, 1.0)[:, None], axis=1
        )
    return norms


def pairwise_distances(points: Array) -> Array:
    """Euclidean distances (N, N): symmetric, zero between duplicates, good to about 12 digits.

    One matrix product gives most pairs. Those that it cannot resolve are subtracted directly.
    """
    centred = points - (points / len(points)).sum(axis=0)
    scale = binary_scale(centred)
    centred /= scale
    gram = centred @ centred.T
    sums = gram.diagonal()[:, None] + gram.diagonal()
    squares = sums - 2 * gram
    distances = np.triu(scale * np.sqrt(np.maximum(squares, 0.0)), 1)

    rows, columns = np.nonzero(np.triu(squares <= _CANCELLATION * sums + _UNDERFLOW, 1))
    step = max(1, _BLOCK // points.shape[1])
    for start in range(0, len(rows), step):
        i, j = rows[start : start + step], columns[start : start + step]
        distances[i, j] = lengths(points[i] - points[j])
    return distances + distances.T


BALL_RADIUS = 0.99


def angle(chord: Array) -> Array:
    """The angle between unit vectors that lie `chord` apart."""
    return 2 * np.arcsin(np.minimum(chord / 2, 1.0))


def poincare(chord: Array) -> Array:
    """The Poincaré distance of those unit vectors, once shrunk to `BALL_RADIUS`."""
    return 2 * np.arcsinh(BALL_RADIUS * chord / (1 - BALL_RADIUS**2))


@dataclass(frozen=True)
class Space:
    normalised: bool  # whether points are first scaled to unit length
    distance: Callable[[Array], Array]  # from the Euclidean distance of those points


SPACES = {
    "raw": Space(normalised=False, distance=lambda length: length),
    "sphere": Space(normalised=True, distance=angle),
    "hyper": Space(normalised=True, distance=poincare),
}


def directions(name: str, points: Array) -> Array:
    """The points scaled to unit length. `name` names the cloud in an error."""
    norms = lengths(points)
    require(
        norms.all(),
        f"{name} has a zero vector in row {norms.argmin()}, which has no direction: "
        "drop it, or use the raw space.",
    )
    return points / norms[:, None]
