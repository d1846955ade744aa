"""A search's verdict, which rests on its fresh seeds alone, and other rules on those seeds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import pandas as pd

from geoalloc.reporting.comparison import Comparison, Row
from geoalloc.reporting.section import Section, spaced
from geoalloc.runs import Run, why_unlike
from geoalloc.searching import stored
from geoalloc.searching.output import advice
from geoalloc.searching.stored import Choice, Forecast, Plan, Prediction, Search
from geoalloc.stats.paired import ALPHA, Paired, paired
from geoalloc.stats.surface import TERMS
from geoalloc.stats.worth import Interval
from geoalloc.store import read_own

_ROUNDING = 2e-4  # of a Δ between two losses that a spreadsheet has rounded


@dataclass(frozen=True)
class Ladder:
    """A search in which three smaller models stand in for a target."""

    folder: Path
    plan: Plan
    forecast: Forecast | None  # None until it has ended

    def holds(self, comparison: Comparison) -> bool:
        """Whether the protocol is of one of those models, at any rate."""
        own = comparison.identity.protocol_settings | {"size.name": comparison.identity.size}
        keys = own.keys() & {"size.name", "size.hidden", "train.steps"}  # ladders share the names
        if any(all(own[key] == e.settings.get(key) for key in keys) for e in self.plan.rungs):
            return True
        # A target that is its own top rung keeps its name, which other sweeps may share.
        tested = self.forecast.rungs[2:] if self.forecast and self.plan.reaches_target else []
        rows = comparison.rows.values()
        return any(e.widths == r.widths and {*r.seeds} <= {*e.begun} for r in tested for e in rows)

    def tested(self, comparisons: Sequence[Comparison]) -> list[tuple[Comparison, Row]]:
        """The rows of the chosen shape, from the lowest rung up."""
        rows = [(each, row) for each in filter(self.holds, comparisons) for row in each.ranked]
        rungs = self.forecast.rungs if self.forecast else []
        return [
            (e, row) for rung in rungs for e, row in rows if row.n and row.widths == rung.widths
        ]


def find_ladders(root: Path) -> dict[Path, Ladder]:
    """By folder, with the largest target first, and for one target the tallest ladder."""
    ladders = []
    for path in sorted(root.glob(f"searches/*/{stored.PLAN}")):
        end = path.with_name(stored.SEARCH)
        forecast = read_own(end, Forecast) if end.exists() else None
        ladders.append(Ladder(path.parent, read_own(path, Plan), forecast))
    ladders.sort(key=lambda each: (-each.plan.target_compute, each.plan.reach))
    return {each.folder: each for each in ladders}


def in_table(choice: Choice, runs: Sequence[Run]) -> Choice:
    """With the protocol under which a table holds its exploration, if the table does.

    A search names a table's protocols otherwise than the report, so its losses identify it.
    """
    protocols: dict[str, dict[tuple[int, ...], float]] = defaultdict(dict)
    for run in runs:
        if run.final_loss is not None and not (own := run.identity).replicate:
            protocols[own.protocol][own.seed, *own.widths] = run.final_loss
    shapes = [each for each in choice.explored if each.delta is not None]
    for protocol, losses in protocols.items():
        means = [
            fmean(losses.get((seed, *each.widths), math.nan) for seed in choice.exploration_seeds)
            for each in shapes
        ]
        levels = [mean - (each.delta or 0) for mean, each in zip(means, shapes, strict=True)]
        if levels[1:] and all(abs(level - levels[0]) < _ROUNDING for level in levels):
            return replace(choice, protocol=protocol)
    return choice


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
    folder: Path,
    choice: Choice,
    comparison: Comparison | None,
    searches: int,
    ladder: Ladder | None,
) -> Section:
    """Its first sentence is the verdict. `searches` is the number of them in its protocol."""
    said = [search_verdict(choice, comparison)]
    if ladder and ladder.forecast and not why_void(choice, comparison):
        said = [advice(ladder.forecast, ladder.plan), f"On the smallest model: {said[0]}"]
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
    return Section(title, [*said, *others], notes=notes)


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
