"""Whole widths within a budget: from work and dimension, or from a tilt and a bow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.solver import layer_values, solve
from geoalloc.errors import require

_DEFAULT = Allocation()


@dataclass(frozen=True)
class Budget:
    """`layers` × `width` neurons, to be shared out in steps of `multiple`."""

    layers: int
    width: int
    multiple: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(
                isinstance(value, Integral) and int(value) >= 1,
                f"{name} must be a whole number above 0, not {value!r}.",
            )
        require(
            self.width % self.multiple == 0,
            f"The uniform width {self.width} must be a multiple of {self.multiple}.",
        )

    @property
    def total(self) -> int:
        return self.layers * self.width

    def floor(self, share: float) -> int:
        """The least width: `share` of the uniform one, rounded up to a multiple."""
        require(
            share <= 1,
            f"The budget is below the floor: allocation.floor={share:g} asks every layer for "
            f"more than the uniform width, {self.width}. It is a share, so use at most 1.",
        )
        steps = math.ceil(round(share * self.width / self.multiple, 9))
        return self.multiple * max(1, steps) if share else 0

    def round(self, widths: np.ndarray) -> np.ndarray:
        """Multiples that sum to the total, by largest remainder; ties go to the earlier layer."""
        # Nine decimals, so that the last bits of a float, which vary by machine, decide nothing.
        steps = np.round(widths / self.multiple, 9)
        whole = np.floor(steps).astype(np.int64)
        by_remainder = np.argsort(-np.round(steps - whole, 9), axis=-1, kind="stable")
        spare = self.total // self.multiple - whole.sum(axis=-1, keepdims=True)
        return (whole + (np.argsort(by_remainder, axis=-1) < spare)) * self.multiple

    def share(self, weights: np.ndarray, floor: float) -> np.ndarray:
        """Whole widths in proportion to `weights`, but for those that are held at the floor."""
        # At a = 1 the optimum goes as √c.
        cost = (weights / weights.max(axis=-1, keepdims=True)) ** 2
        return self.round(solve(cost, np.ones_like(cost), self.total, self.floor(floor)))

    def cap(self, widths: Sequence[int], limits: Sequence[int]) -> tuple[list[int], list[int]]:
        """The same total with no width above its limit, and the layers that were capped.

        The excess goes to the other layers, in proportion to their widths. Those of width 0 take
        only what no other can.
        """
        asked, most = np.maximum(widths, 1e-30), np.array(limits)
        shared, capped = asked, np.zeros(len(asked), dtype=bool)
        while (shared > most).any():
            capped |= shared > most
            scale = (self.total - most[capped].sum()) / asked[~capped].sum()
            shared = np.where(capped, most, asked * scale)
        return self.round(shared).tolist(), np.flatnonzero(capped).tolist()


def share_moved(widths: Sequence[int]) -> float:
    """The share of all FFN neurons that lie in another layer than they do at uniform width."""
    return float(np.abs(np.subtract(widths, np.mean(widths))).sum() / (2 * sum(widths)))


def schedule(
    work: ArrayLike,
    dimension: ArrayLike,
    layers: int,
    width: int,
    multiple: int,
    *,
    smoothing: float = _DEFAULT.smoothing,
    sensitivity: ArrayLike | None = None,
    regularity: float = _DEFAULT.regularity,
    exponent: str = _DEFAULT.exponent,
    width_unit: str = _DEFAULT.width_unit,
    floor: float = _DEFAULT.floor,
) -> list[int]:
    """FFN widths for `layers` layers: multiples of `multiple` that sum to `layers * width`.

    `work` and `dimension` run over the layers of a reference model of any depth. The keywords
    are the `allocation.*` settings of the same names.
    """
    if sensitivity is not None:
        sensitivity = layer_values("sensitivity", sensitivity).tolist()
    rule = Allocation(
        smoothing=smoothing,
        sensitivity=sensitivity,
        regularity=regularity,
        exponent=exponent,
        width_unit=width_unit,
        floor=floor,
    )
    works = layer_values("work", work)
    dimensions = layer_values("dimension", dimension, above_zero=True)
    require(
        works.size == dimensions.size,
        f"work has {works.size} layers and dimension has {dimensions.size}. They must agree.",
    )
    budget = Budget(layers, width, multiple)
    return solve_schedule(works, dimensions, budget, rule).tolist()


def solve_schedule(
    work: np.ndarray, dimension: np.ndarray, budget: Budget, rule: Allocation
) -> np.ndarray:
    """Smooth, transfer, solve and round: (..., reference layers) in, (..., target layers) out."""
    floor = budget.floor(rule.floor)
    cost = transfer_work(work, budget, rule)
    dimension = transfer(dimension, budget.layers)
    if rule.exponent == "mean":
        dimension = np.broadcast_to(dimension.mean(axis=-1, keepdims=True), dimension.shape)
    unit = budget.width if rule.width_unit == "uniform" else 1
    widths = solve(cost, rule.regularity / dimension, budget.total / unit, floor / unit)
    return budget.round(widths * unit)


def transfer_work(work: np.ndarray, budget: Budget, rule: Allocation) -> np.ndarray:
    """The smoothed work at the target's layers, up to a common factor."""
    # μ absorbs any common factor of c, so a unit peak serves as well as a unit mean.
    peak = work.max(axis=-1, keepdims=True)
    cost = smooth(work / np.where(peak > 0, peak, 1), rule.smoothing)
    if rule.sensitivity is not None:
        require(
            len(rule.sensitivity) == work.shape[-1],
            f"allocation.sensitivity has {len(rule.sensitivity)} values. Give one for each of "
            f"the reference's {work.shape[-1]} layers.",
        )
        cost = cost * rule.sensitivity
    return transfer(cost, budget.layers)


def relative_depth(layers: int) -> np.ndarray:
    """l / L for l = 1 … L."""
    return np.arange(1, layers + 1) / layers


def smooth(values: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian kernel over relative depth, its weights renormalised at the ends."""
    if sigma == 0:
        return values
    depth = relative_depth(values.shape[-1])
    with np.errstate(over="ignore"):
        kernel = np.exp(-0.5 * (np.subtract.outer(depth, depth) / sigma) ** 2)
    return values @ (kernel / kernel.sum(axis=0))


def transfer(values: np.ndarray, layers: int) -> np.ndarray:
    """Interpolate linearly to the relative depths of `layers` layers, holding the end values."""
    source, target = relative_depth(values.shape[-1]), relative_depth(layers)
    return values @ np.array([np.interp(target, source, row) for row in np.eye(source.size)])


class Coordinates(NamedTuple):
    """The shape of a list of widths w, as three numbers.

    For L layers, t runs evenly from -1 to 1. P1 = t and P2 = t² - mean(t²), each scaled to unit
    root mean square. With d = w / mean(w) - 1:

        tilt = mean(d·P1)      bow = mean(d·P2)      unevenness = mean(d²)
    """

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


def shaped_widths(asked: np.ndarray, budget: Budget, floor: float) -> np.ndarray:
    """Widths (..., layers) with weights 1 + tilt·P1 + bow·P2, for (..., 2) tilts and bows."""
    return budget.share((1 + asked @ basis(budget.layers)).clip(0), floor)
