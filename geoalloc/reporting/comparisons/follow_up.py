"""What else was trained on a search's confirming seeds, beside its choice and its predictions."""

import math
from dataclasses import dataclass

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.variants import Variant
from geoalloc.searching.stored import Choice, Prediction
from geoalloc.stats.paired import ALPHA, Paired, paired

_SLOPES = 3  # of the fit: tilt, bow and unevenness


@dataclass(frozen=True)
class Miss:
    """A rule's observed Δ minus the Δ that the search predicted, with its 95% interval."""

    predicted: float
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class FollowUp:
    name: str
    seeds: int
    diverged: int  # runs of it on the confirming seeds
    against_uniform: Paired
    against_choice: Paired
    miss: Miss | None  # None if the search predicted nothing for its widths


def follow_ups(choice: Choice, comparison: Comparison) -> list[FollowUp]:
    variants = [row.variant for row in comparison.rows]
    plain = [each for each in variants if each.identity.width_scaling == "none"]
    uniforms = [each for each in plain if len(set(each.identity.widths)) == 1]
    chosen = [each for each in plain if each.identity.widths == choice.widths]
    uniform, best = (_scores(each, choice) for each in (uniforms, chosen))
    found = []
    for variant in (each for each in variants if each not in (*uniforms, *chosen)):
        own = _scores([variant], choice)
        if seeds := sorted(own.keys() & uniform.keys() & best.keys()):
            losses, *others = ([side[seed] for seed in seeds] for side in (own, uniform, best))
            against_uniform, against_choice = (paired(losses, other) for other in others)
            diverged = {*variant.seeds_that("diverged")} & {*choice.confirmation_seeds}
            foreseen = (p for p in choice.predictions if p.widths == variant.identity.widths)
            prediction = next(foreseen, None) if variant in plain else None
            miss = _miss(prediction, choice, against_uniform, len(seeds)) if prediction else None
            numbers = (len(seeds), len(diverged), against_uniform, against_choice, miss)
            found.append(FollowUp(variant.name, *numbers))
    return found


def _scores(variants: list[Variant], choice: Choice) -> dict[str, float]:
    """By block, on the confirming seeds."""
    scores = ((each.by_seed[s], value) for each in variants for s, value in each.scores.items())
    return {r.block: value for r, value in scores if r.identity.seed in choice.confirmation_seeds}


def _miss(prediction: Prediction, choice: Choice, observed: Paired, seeds: int) -> Miss | None:
    """The two rest on separate seeds, so their variances add, with Welch's degrees of freedom."""
    from scipy import stats

    if not observed.delta_sd:
        return None
    fit_df = (len(choice.explored) - 1) * len(choice.exploration_seeds) - _SLOPES
    fit_variance = ((prediction.t_high - prediction.delta) / stats.t.isf(ALPHA / 2, fit_df)) ** 2
    own_variance = observed.delta_sd**2 / seeds
    variance = fit_variance + own_variance
    df = variance**2 / (fit_variance**2 / fit_df + own_variance**2 / (seeds - 1))
    value = observed.delta - prediction.delta
    reach = float(stats.t.isf(ALPHA / 2, df)) * math.sqrt(variance)
    return Miss(prediction.delta, value, value - reach, value + reach)
