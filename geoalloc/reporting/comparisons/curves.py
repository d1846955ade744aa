"""The loss and the paired difference over training, from the checks in each run's metrics.csv."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from geoalloc.errors import UserError
from geoalloc.reference.diagnosis import standard_error
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.variants import Variant
from geoalloc.stats.paired import ALPHA


@dataclass(frozen=True)
class Curve:
    row: Row
    tokens: list[int]
    values: np.ndarray  # (seeds, checks)

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(axis=0)

    @property
    def margin(self) -> np.ndarray | None:
        """Half the width of the 95% t interval at each check."""
        from scipy.special import stdtrit  # here, so that --help need not wait for SciPy

        df = len(self.values) - 1
        return stdtrit(df, 1 - ALPHA / 2) * standard_error(self.values.T) if df else None


def loss_curves(comparison: Comparison) -> list[Curve]:
    """Each row's validation loss, over the seeds that its table's loss is over."""
    curves = []
    for row in comparison.rows:
        if row.seeds:
            with suppress(UserError):  # the table's notes name a damaged run
                tokens, (losses,) = _checks(row.seeds, row.variant)
                curves.append(Curve(row, tokens, losses))
    return curves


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
    assert comparison.baseline
    tokens, (own, other) = _checks(row.seeds, row.variant, comparison.baseline)
    return Curve(row, tokens, own - other)


def _checks(seeds: list[int], *variants: Variant) -> tuple[list[int], np.ndarray]:
    """Only the checks that every run made, so that each point is over the same seeds."""
    sides = [[variant.by_seed[seed].metrics.checks for seed in seeds] for variant in variants]
    tokens = sorted(set.intersection(*(set(run) for side in sides for run in side)))
    if not tokens:
        raise UserError("Its runs and the baseline's have no check in common in metrics.csv.")
    return tokens, np.array([[[run[at] for at in tokens] for run in side] for side in sides])
