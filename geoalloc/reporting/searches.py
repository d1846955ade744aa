"""A search's verdict, which rests on its fresh seeds alone, and other rules on those seeds."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from geoalloc.reporting.comparison import Comparison
from geoalloc.reporting.section import Section, spaced
from geoalloc.runs import why_unlike
from geoalloc.searching.stored import Choice, Prediction, Search
from geoalloc.stats.paired import ALPHA, Paired, paired
from geoalloc.stats.surface import TERMS
from geoalloc.stats.worth import Interval


def why_void(choice: Choice, comparison: Comparison | None) -> str | None:
    """A stored verdict stands only while the runs that confirmed it can be paired."""
    if not comparison:
        return None
    runs = _fresh_runs(choice, comparison)
    return why_unlike(run for run in runs.run[runs.side != ""] if run.result)


def search_verdict(choice: Choice, comparison: Comparison | None) -> str:
    shape = f"widths {spaced(choice.widths)} (tilt {choice.tilt:+z.3f}, bow {choice.bow:+z.3f})"
    if fault := why_void(choice, comparison):
        return f"No verdict: {fault}."
    if choice.is_uniform:
        return "No gain confirmed: the search chose uniform widths."
    if not isinstance(choice, Search):
        return f"No verdict yet: the search chose {shape}, and has not finished confirming them."
    if choice.diverged or choice.delta is None:
        return f"No gain confirmed: {choice.diverged} of the runs that tested {shape} diverged."
    limits = "no interval"
    if choice.t_low is not None:
        limits = f"95% interval {choice.t_low:+.4f} to {choice.t_high:+.4f}"
    return (
        f"{'Gain' if choice.confirmed else 'No gain'} confirmed: against uniform, {shape} give "
        f"{choice.delta:+.4f} nats ({limits}, {len(choice.confirmation_seeds)} fresh seeds)."
    )


def search_section(
    folder: Path, choice: Choice, comparison: Comparison | None, searches: int
) -> Section:
    """`searches` is the number of them in its protocol."""
    how = "by the fit" if choice.basis == "fit" else "as the best that was observed"
    notes = [
        f"The shape was chosen {how}, within a radius of {choice.radius:g}, on seeds "
        f"{', '.join(map(str, choice.exploration_seeds))}."
    ]
    if isinstance(choice, Search) and choice.t_low is not None:
        notes.append(f"{search_correction(searches)} Its interval bounds that one shape.")
    others = [*_other_rules(choice, comparison)] if comparison else []
    if others:
        notes.append(
            "The other rules are compared on the fresh seeds alone, by 95% t intervals that are "
            "not corrected for their number."
        )
    title = f"Search {folder.name}, in protocol {choice.protocol}"
    return Section(title, [search_verdict(choice, comparison), *others], notes=notes)


def search_correction(searches: int) -> str:
    if searches == 1:
        return "It is one test, chosen beforehand, so it needs no correction for the other rules."
    return (
        f"It is not corrected for this protocol's {searches} searches, each of which has a 2.5% "
        "chance of confirming a gain that is not there."
    )


def _fresh_runs(choice: Choice, comparison: Comparison) -> pd.DataFrame:
    """The runs on the confirming seeds. `side` is uniform, choice, or empty for any other rule."""

    def side(name: str) -> str:
        row = comparison.rows[name]
        if row.scaling != "none":
            return ""
        return "uniform" if len({*row.widths}) == 1 else "choice" * (row.widths == choice.widths)

    runs = comparison.runs
    runs = runs[runs.seed.isin(choice.confirmation_seeds) & (runs.replicate == 0)]
    return runs.assign(side=[*map(side, runs.rule)])


def _other_rules(choice: Choice, comparison: Comparison) -> Iterator[str]:
    """Each is set against uniform, against the choice, and against what the search predicted."""
    runs = _fresh_runs(choice, comparison)
    scored = runs.dropna(subset="score")
    sides = {
        side: scored[scored.side == side].groupby("block").score.last()
        for side in ("uniform", "choice")
    }
    for name, own in scored[scored.side == ""].groupby("rule", sort=False):
        losses = pd.DataFrame({"own": own.set_index("block").score, **sides}).dropna()
        if losses.empty:
            continue
        row = comparison.rows[name]
        uniform, chosen = (paired([*losses.own], [*losses[side]]) for side in sides)
        against = _against("uniform", uniform), _against("the search's choice", chosen)
        said = f"On {len(losses)} of those seeds, {name} is {', and '.join(against)}."
        if diverged := len({*row.diverged} & {*choice.confirmation_seeds}):
            said += f" That leaves out {diverged} of its runs, which diverged."
        foreseen = next((each for each in choice.predictions if each.widths == row.widths), None)
        if foreseen and uniform.delta_sd and row.scaling == "none":
            miss = prediction_miss(foreseen, choice, uniform, len(losses))
            said += (
                f" The exploration had predicted {foreseen.delta:+.4f} against uniform, and the "
                f"result differs from that by {miss.value:+.4f} ({miss.low:+.4f} to "
                f"{miss.high:+.4f})."
            )
        yield said


def _against(other: str, test: Paired) -> str:
    if test.t_low is None or test.t_high is None:
        return f"at {test.delta:+.4f} nats against {other}, with no interval"
    finding = "not resolved against"
    if test.t_high < 0 or test.t_low > 0:
        finding = "better than" if test.delta < 0 else "worse than"
    return f"{finding} {other} ({test.delta:+.4f} nats, {test.t_low:+.4f} to {test.t_high:+.4f})"


def prediction_miss(
    predicted: Prediction, choice: Choice, observed: Paired, seeds: int
) -> Interval:
    """The observed Δ minus the predicted one.

    The two rest on separate seeds, so their variances add, with Welch's degrees of freedom.
    """
    from scipy import stats

    fit_df = (len(choice.explored) - 1) * len(choice.exploration_seeds) - len(TERMS)
    fit_variance = ((predicted.t_high - predicted.delta) / stats.t.isf(ALPHA / 2, fit_df)) ** 2
    own_variance = (observed.delta_sd or 0) ** 2 / seeds
    variance = fit_variance + own_variance
    df = variance**2 / (fit_variance**2 / fit_df + own_variance**2 / (seeds - 1))
    value = observed.delta - predicted.delta
    margin = float(stats.t.isf(ALPHA / 2, df)) * math.sqrt(variance)
    return Interval(value, value - margin, value + margin)
