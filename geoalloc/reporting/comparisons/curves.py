"""The paired difference over training, from the checks in each run's metrics.csv."""

from dataclasses import dataclass

import numpy as np

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.stats.diagnostics import standard_error
from geoalloc.system.errors import UserError


@dataclass(frozen=True)
class Curve:
    row: Row
    tokens: list[int]
    deltas: np.ndarray  # (seeds, checks)

    @property
    def mean(self) -> np.ndarray:
        return self.deltas.mean(axis=0)

    @property
    def standard_error(self) -> np.ndarray | None:
        return standard_error(self.deltas.T) if len(self.deltas) > 1 else None


def delta_curves(comparison: Comparison) -> tuple[list[Curve], list[str]]:
    """A curve for each paired row, and a note for each row that cannot have one."""
    curves, notes = [], []
    for row in comparison.contenders:
        if row.paired:
            try:
                curves.append(_curve(comparison, row))
            except UserError as error:  # the verdict does not rest on the curves
                notes.append(f"{row.name} has no curve. {error}")
    return curves, notes


def _curve(comparison: Comparison, row: Row) -> Curve:
    """Only at the checks that every run made, so that each point is over the same seeds."""
    assert comparison.baseline
    own, other = (
        [variant.by_seed[seed].metrics.checks for seed in row.seeds]
        for variant in (row.variant, comparison.baseline)
    )
    tokens = sorted(set.intersection(*map(set, own + other)))
    if not tokens:
        raise UserError("Its runs and the baseline's have no check in common in metrics.csv.")
    losses = np.array([[[run[at] for at in tokens] for run in side] for side in (own, other)])
    return Curve(row, tokens, losses[0] - losses[1])
