"""The three spaces (Eq. 3-6). Each is an increasing function of a Euclidean distance."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from geoalloc.errors import require
from geoalloc.geometry.clouds import Array, lengths, pairwise_distances
from geoalloc.geometry.persistence import loop_diagram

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


SPACE_BY_NAME = {
    "raw": Space(normalised=False, distance=lambda length: length),
    "sphere": Space(normalised=True, distance=angle),
    "hyper": Space(normalised=True, distance=poincare),
}


def directions(name: str, points: Array) -> Array:
    norms = lengths(points)
    require(
        norms.all(),
        f"{name} has a zero vector in row {norms.argmin()}, which has no direction: "
        "drop it, or use the raw space.",
    )
    return points / norms[:, None]


class Cloud:
    """Points with their Euclidean distances and loops, each computed on first use.

    An increasing function of the distances keeps the Rips filtration's order, so it maps the
    diagram too. That lets `sphere` and `hyper` share one `Cloud`.
    """

    def __init__(self, name: str, points: Array, *, normalised: bool) -> None:
        self.points = directions(name, points) if normalised else points

    @cached_property
    def distances(self) -> Array:
        return pairwise_distances(self.points)

    @cached_property
    def diagram(self) -> Array:
        return loop_diagram(self.distances)
