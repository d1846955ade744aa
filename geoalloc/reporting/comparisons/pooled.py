"""A protocol's pooled fit, with its trained and untrained rules placed on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from geoalloc.allocation.measurements import Profile
from geoalloc.allocation.widths import Budget, Coordinates, coordinates
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.untrained import KnownRule, known_rules
from geoalloc.stats.surface import ROUNDING, Estimate, Surface, fit_surface

EVEN = "equal widths"


@dataclass(frozen=True)
class Region:
    """The explored part of the (tilt, bow) plane: the trained shapes' hull, and any circle."""

    corners: np.ndarray  # (k, 2), anticlockwise
    radius: float  # of the widest search; 0 without one

    def holds(self, point: Coordinates) -> bool:
        edges = np.roll(self.corners, -1, axis=0) - self.corners
        towards = np.array(point[:2]) - self.corners
        on_the_left = edges[:, 0] * towards[:, 1] - edges[:, 1] * towards[:, 0] >= -ROUNDING
        return bool(on_the_left.all()) or math.hypot(*point[:2]) < self.radius + ROUNDING


@dataclass(frozen=True)
class Placed:
    point: Coordinates
    delta: Estimate | None  # None without a usable fit, for the baseline, and for a scaled rule
    outside: bool | None  # the explored region


@dataclass(frozen=True)
class PooledFit:
    comparison: Comparison
    surface: Surface | None  # None if no run can enter it
    against: str  # what the fitted deltas are measured from
    origin: Coordinates  # and where that lies
    region: Region | None  # None unless the fit is usable
    trained: dict[str, Placed]  # by the row's name
    untrained: list[tuple[KnownRule, Placed]]  # the best prediction first

    @cached_property
    def references(self) -> set[str]:
        return {rule.reference for rule, _ in self.untrained if rule.reference}

    def name_of(self, rule: KnownRule) -> str:
        """With its reference, if there are several."""
        is_plain = not rule.reference or len(self.references) == 1
        return rule.allocation if is_plain else f"{rule.allocation} from {rule.reference}"


def pooled_fits(
    comparisons: Sequence[Comparison], profiles: Sequence[Profile]
) -> dict[str, PooledFit]:
    """By the comparison's id."""
    known = cache(lambda budget: known_rules(budget, profiles))
    return {each.id: _pooled_fit(each, known) for each in comparisons}


def is_scaled(row: Row) -> bool:
    """Width scaling changes how a shape trains, so such runs lie on another surface."""
    return row.variant.identity.width_scaling != "none"


def _pooled_fit(comparison: Comparison, known: Callable[[Budget], list[KnownRule]]) -> PooledFit:
    rows = [row for row in comparison.rows if not is_scaled(row)]
    runs = sorted(
        (run for row in rows for run in row.variant.runs), key=lambda run: run.identity.replicate
    )
    finished = [
        (tuple(run.identity.widths), run.block, run.value) for run in runs if run.value is not None
    ]
    has_scatter = finished and not comparison.metric.is_exact
    surface = fit_surface(*zip(*finished, strict=True)) if has_scatter else None
    shapes = {widths for widths, _, _ in finished}
    region = _region(shapes, comparison) if surface and surface.usable else None
    baseline = next((row for row in rows if row.variant is comparison.baseline), None)
    origin = coordinates(baseline.variant.identity.widths if baseline else [1])

    def place(widths: list[int], fitted: bool = True) -> Placed:
        point = coordinates(widths)
        if not (surface and region):
            return Placed(point, None, None)
        delta = surface.predict(np.subtract(point, origin)) if fitted else None
        return Placed(point, delta, not region.holds(point))

    trained = {
        row.name: place(row.variant.identity.widths, row is not baseline and not is_scaled(row))
        for row in comparison.rows
    }
    rules = known(_budget(rows)) if region else []
    untrained = [(rule, place(rule.widths)) for rule in rules if _is_new(rule, rows, shapes)]
    sign = comparison.metric.sign
    untrained.sort(key=lambda pair: sign * pair[1].delta.value if pair[1].delta else 0)
    against = baseline.name if baseline else EVEN
    return PooledFit(comparison, surface, against, origin, region, trained, untrained)


def _region(shapes: set[tuple[int, ...]], comparison: Comparison) -> Region:
    from scipy.spatial import ConvexHull  # here, so that --help need not wait for SciPy

    points = np.array([coordinates(widths)[:2] for widths in sorted(shapes)])
    radii = (
        search.radius
        for search in comparison.searches
        if all(tuple(shape.widths) in shapes for shape in search.explored)
    )
    return Region(points[ConvexHull(points).vertices], max(radii, default=0))


def _budget(rows: list[Row]) -> Budget:
    """Where no run records `size.multiple`, it is the largest that divides all their widths."""
    identities = [row.variant.identity for row in rows]
    widths = identities[0].widths
    width = round(sum(widths) / len(widths))
    recorded = [each.rule["size.multiple"] for each in identities if "size.multiple" in each.rule]
    steps = recorded or [own for each in identities for own in each.widths]
    return Budget(len(widths), width, math.gcd(width, *steps))


def _is_new(rule: KnownRule, rows: list[Row], shapes: set[tuple[int, ...]]) -> bool:
    if not rule.reference and len(set(rule.widths)) == 1:
        return False
    namesakes = (row.variant for row in rows if row.variant.allocation == rule.allocation)
    listed = any(each.identity.widths == rule.widths for each in namesakes)
    return not (listed and tuple(rule.widths) in shapes)
