"""What a series says: the best rate, and the compute that a delta is worth."""

from dataclasses import dataclass

import numpy as np

from geoalloc.reporting.comparisons.series import BUDGET, RATES, Level, Series


@dataclass(frozen=True)
class BestRate:
    best: Level
    runner_up: Level | None
    end: str | None  # "lowest" or "highest", if no rate beyond it has a result


@dataclass(frozen=True)
class Worth:
    """The share of extra compute with which the baseline would reach a rule's score."""

    share: float
    low: float | None  # from the delta's 95% t interval; the baseline's curve is taken as exact
    high: float | None
    extrapolated: bool  # the share, beyond the budgets that were trained


def best_rate(series: Series, name: str) -> BestRate | None:
    """A rate at which a run diverged cannot win, though it bounds the sweep."""
    if series.setting.name not in RATES or series.points[0].value is None:
        return None
    if not series.metric.improves_with_training:
        return None
    tried = [each for each in series.levels[name] if each.scores or each.row.variant.diverged]
    stable = (each for each in tried if not each.row.variant.diverged)
    ranked = sorted(stable, key=lambda level: series.metric.sign * (level.mean or 0))
    if len(tried) < 2 or not ranked:
        return None
    best = ranked[0]
    end = "lowest" if best is tried[0] else "highest" if best is tried[-1] else None
    return BestRate(best, ranked[1] if ranked[1:] else None, end)


def baseline_curve(series: Series) -> list[Level]:
    """The baseline at each budget. Empty unless there are two, and it improves all the way."""
    if series.setting is not BUDGET or not series.metric.improves_with_training:
        return []
    levels = [
        each
        for each in series.levels[series.lead]
        if each.scores and each.point.value and each.row.variant is each.point.comparison.baseline
    ]
    improves = (series.metric.sign * np.diff([each.mean or 0 for each in levels]) < 0).all()
    return levels if len(levels) > 1 and improves else []


def worth(curve: list[Level], level: Level) -> Worth | None:
    """The baseline's score is taken as straight in log(budget) between budgets, and beyond them."""
    from scipy.interpolate import make_interp_spline  # here, so that --help need not wait

    here = next((each for each in curve if each.point is level.point), None)
    if not here or not (paired := level.row.paired):
        return None
    scores, budgets = np.array(sorted((each.mean, each.point.value) for each in curve)).T
    log_budget = make_interp_spline(scores, np.log(budgets), k=1)
    score = here.mean or 0

    def share(delta: float) -> float:
        with np.errstate(over="ignore"):
            return float(np.expm1(log_budget(score + delta) - log_budget(score)))

    ends = sorted(share(end) for end in (paired.t_low, paired.t_high) if end is not None)
    low, high = ends or (None, None)
    return Worth(
        share(paired.delta), low, high, not scores[0] <= score + paired.delta <= scores[-1]
    )
