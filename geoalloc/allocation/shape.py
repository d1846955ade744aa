"""The shape of a list of widths, as three numbers.

For L layers, t runs evenly from -1 to 1. P1 = t and P2 = t² - mean(t²), each scaled to unit root
mean square. With d = w / mean(w) - 1:

    tilt = mean(d·P1)      bow = mean(d·P2)      unevenness = mean(d²)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Coordinates(NamedTuple):
    tilt: float  # positive: wider late
    bow: float  # positive: wider at both ends
    unevenness: float  # the size of any departure from equal widths

    @property
    def share(self) -> float | None:
        """The part of the unevenness that tilt and bow hold. Equal widths have none to share."""
        if not self.unevenness:
            return None
        return min(1.0, (self.tilt**2 + self.bow**2) / self.unevenness)


def basis(layers: int) -> np.ndarray:
    """P1 and P2, as (2, L). Tilt needs two layers and bow three: with fewer, the row is zero."""
    t = np.linspace(-1, 1, layers)
    rows = np.zeros((2, layers))
    for index, row in enumerate([t, t**2 - np.mean(t**2)][: layers - 1]):
        rows[index] = row / np.sqrt(np.mean(row**2))
    return rows


def coordinates(widths: Sequence[float] | np.ndarray) -> Coordinates:
    departure = np.asarray(widths) / np.mean(widths) - 1
    # Rounded, so that symmetric widths have a tilt of exactly zero. Adding 0 turns -0 into 0.
    tilt, bow = (basis(len(departure)) @ departure / len(departure)).round(14) + 0.0
    return Coordinates(float(tilt), float(bow), float(np.mean(departure**2)))
