"""A search's arithmetic: which shapes it explores, which it chooses, and its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from geoalloc.allocation.widths import Budget, coordinates, shaped_widths
from geoalloc.errors import require
from geoalloc.searching.stored import Choice, Explored, Prediction, Shape
from geoalloc.stats.paired import paired
from geoalloc.stats.surface import Surface, fit_surface
from geoalloc.widths import Widths

Losses = Sequence[float | None]  # by seed; None for a run that diverged

_RINGS, _SPOKES = 40, 180  # of the grid on which the fit's best shape is sought
_RIM = 0.9  # of the radius


@dataclass(frozen=True)
class Pick:
    shape: Shape
    deltas: list[float | None]  # of the explored shapes, as observed
    surface: Surface | None  # None if the shape is the best observed
    fault: str | None  # why it is


@dataclass(frozen=True)
class Verdict:
    confirmed: bool = False
    delta: float | None = None
    t_low: float | None = None
    t_high: float | None = None
    diverged: int = 0


@dataclass(frozen=True)
class Design:
    budget: Budget
    floor: float
    radius: float
    shapes: int

    def __post_init__(self) -> None:
        require(
            self.budget.layers >= 3,
            f"A search needs three layers or more to bow, and size.layers is {self.budget.layers}.",
        )
        require(
            len(self.explored) > 1,
            f"Every shape at search.radius={self.radius:g} rounds to uniform widths. Raise it, or "
            "lower size.multiple or allocation.floor.",
        )

    @cached_property
    def explored(self) -> list[Shape]:
        """Uniform, then the circle from (radius, 0). Shapes that round alike count once."""
        return self._rings([self.radius], self.shapes)

    def shape(self, tilt: float, bow: float) -> Shape:
        widths = shaped_widths(np.array([tilt, bow]), self.budget, self.floor).tolist()
        return _shape(widths, tilt, bow)

    def choice(
        self,
        losses: Sequence[Losses],
        rules: Sequence[Widths],
        seeds: list[int],
        fresh_seeds: list[int],
        **names: Any,
    ) -> Choice:
        """All that choice.json holds, with a predicted gain for each of `rules`."""
        pick = self.choose(losses)
        surface, shape = pick.surface, pick.shape
        fitted = surface.predict(coordinates(shape.widths)) if surface else None
        deltas = zip(self.explored, pick.deltas, strict=True)
        return Choice(
            **vars(shape),
            **names,
            radius=self.radius,
            exploration_seeds=seeds,
            confirmation_seeds=[] if shape.is_uniform else fresh_seeds,
            explored=[Explored(**vars(each), delta=delta) for each, delta in deltas],
            basis="fit" if surface else "observed",
            fit_fault=pick.fault,
            fit_delta=fitted.value if fitted else None,
            on_rim=self.on_rim(shape),
            predictions=[self.predict(surface, r.name, r.values) for r in rules if surface],
            reference=next((r.rule["reference"] for r in rules if "reference" in r.rule), None),
        )

    def choose(self, losses: Sequence[Losses]) -> Pick:
        """`losses` has a row for each explored shape. A tie goes to uniform."""
        table = np.array(losses, dtype=float)
        usable = np.isfinite(table[0])
        require(usable.any(), "Uniform diverged on every seed. Lower train.lr, and search again.")
        means = (table - table[0])[:, usable].mean(axis=1)
        means[1:][np.isnan(table[1:]).any(axis=1)] = np.nan
        deltas = [None if math.isnan(mean) else mean for mean in means.tolist()]
        if np.isnan(table).any():  # a fit to the others would not know to keep away from it
            fault = "a run diverged"
        else:
            shape_of, seeds = np.indices(table.shape).reshape(2, -1).tolist()
            widths = [self.explored[index].widths for index in shape_of]
            surface = fit_surface(widths, seeds, table.ravel().tolist())
            if surface.usable:
                shapes, points = self._candidates
                return Pick(shapes[int(np.argmin(points @ surface.slopes))], deltas, surface, None)
            fault = (
                "the lack-of-fit test rejects it" if surface.rejected else "the runs are too few"
            )
        return Pick(self.explored[int(np.nanargmin(means))], deltas, None, fault)

    def on_rim(self, shape: Shape) -> bool:
        return math.hypot(shape.asked_tilt, shape.asked_bow) >= _RIM * self.radius

    def predict(self, surface: Surface, name: str, widths: list[int]) -> Prediction:
        point = coordinates(widths)
        found = surface.predict(point)
        assert found and found.t_low is not None and found.t_high is not None
        return Prediction(
            allocation=name,
            widths=widths,
            tilt=point.tilt,
            bow=point.bow,
            share=1.0 if point.share is None else point.share,
            inside=math.hypot(point.tilt, point.bow) <= self.radius,
            delta=found.value,
            t_low=found.t_low,
            t_high=found.t_high,
        )

    @cached_property
    def _candidates(self) -> tuple[list[Shape], np.ndarray]:
        """The shapes of the disc, and their coordinates as (shapes, 3)."""
        grid = self._rings(np.linspace(self.radius, 0, _RINGS, endpoint=False), _SPOKES)
        shapes = [*self.explored, *grid]
        return shapes, np.array([coordinates(shape.widths) for shape in shapes])

    def _rings(self, radii: Sequence[float] | np.ndarray, spokes: int) -> list[Shape]:
        points = np.outer(radii, np.exp(2j * np.pi * np.arange(spokes) / spokes)).ravel()
        # Short enough to be typed, so that the printed command trains these very widths.
        asked = np.vstack([[0, 0], np.column_stack([points.real, points.imag])]).round(4) + 0.0
        first: dict[tuple[int, ...], Shape] = {}
        all_widths = shaped_widths(asked, self.budget, self.floor).tolist()
        for (tilt, bow), widths in zip(asked.tolist(), all_widths, strict=True):
            if tuple(widths) not in first:
                first[tuple(widths)] = _shape(widths, tilt, bow)
        return list(first.values())


def _shape(widths: list[int], tilt: float, bow: float) -> Shape:
    real = coordinates(widths)
    return Shape(widths=widths, tilt=real.tilt, bow=real.bow, asked_tilt=tilt, asked_bow=bow)


def confirm(chosen: Losses, uniform: Losses) -> Verdict:
    """Both on the same fresh seeds, of which there are none if uniform itself was chosen."""
    own, base = ([loss for loss in row if loss is not None] for row in (chosen, uniform))
    diverged = len(chosen) + len(uniform) - len(own) - len(base)
    if diverged or not own:
        return Verdict(diverged=diverged)
    test = paired(own, base)
    return Verdict(test.t_high is not None and test.t_high < 0, test.delta, test.t_low, test.t_high)
