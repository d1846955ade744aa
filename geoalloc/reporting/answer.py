"""The report's answer in plain words: what to use, how sure that is, and what to run next."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd

from geoalloc.reporting import commands
from geoalloc.reporting.commands import Step
from geoalloc.reporting.comparison import (
    BETTER,
    DELTA,
    NOT_RESOLVED,
    WORSE,
    Comparison,
    Row,
    caveats,
    no_baseline,
)
from geoalloc.reporting.fit import BestShape, Fit, fit_caveats
from geoalloc.reporting.searches import search_correction, search_verdict, why_void
from geoalloc.reporting.section import Section, counted, listed, spaced, text_table
from geoalloc.reporting.series import (
    WORTH,
    Series,
    rate_sentences,
    training_compute,
    worth_notes,
    worth_sentence,
)
from geoalloc.searches import Search

UNFINISHED, FADES, NOT_COMPARED = "unfinished", "fades", "not compared"

_MOST_ROWS, _MOST_NOTES = 24, 6  # on the first screen
_FORECAST = 10  # times the largest compute that was trained


class Waiting(NamedTuple):
    """A protocol's runs that are still to train."""

    runs: int
    resume: str = ""  # the command of their sweep, if it is known


@dataclass(frozen=True)
class Answer:
    verdict: str
    sentences: list[str]
    command: str = ""
    rule: str | None = None  # the one to use, if it is not the baseline
    notes: list[str] = field(default_factory=list)

    def then(self, purpose: str, step: Step) -> "Answer":
        """With a last sentence that leads to the step's command, if it has one."""
        last = [f"{purpose}, {step.words}:"] * bool(step.command)
        return replace(self, sentences=self.sentences + last, command=step.command)


def protocol_answer(fit: Fit, waiting: Waiting | None) -> Answer:
    comparison, metric = fit.comparison, fit.metric
    if waiting:
        return _unfinished(comparison, waiting)
    if not comparison.has_pairs:
        return Answer(NOT_COMPARED, [_why_no_pairs(comparison)])
    if not metric.has_direction or metric.is_exact:
        return _plain_differences(comparison)
    standing = (
        e for e in comparison.searches if metric.is_val_loss and not why_void(e, comparison)
    )
    searches = [each for each in standing if isinstance(each, Search)]
    if confirmed := [each for each in searches if each.confirmed]:
        return _confirmed(comparison, min(confirmed, key=lambda each: each.delta or 0))
    if winners := _winners(comparison):
        return _gain(fit, winners[0])
    return _searched_in_vain(fit, searches[-1]) if searches else _no_gain(fit)


def _winners(comparison: Comparison) -> list[Row]:
    """A rule that can diverge is not recommended, however well its other runs did."""
    return [e for e in comparison.ranked if e.verdict.startswith(BETTER) and not e.ever_diverged]


def _evidence(comparison: Comparison, row: Row) -> str:
    """The rule's verdict as a clause, with the figures behind it."""
    name, baseline, metric = row.rule, comparison.baseline, comparison.metric
    delta = metric.amount(row.delta, "+")
    if metric.is_exact:
        return f"{name} against {baseline} is {row.verdict}: Δ is exactly {delta}"
    if math.isnan(row.t_low):
        why = "one seed" if row.n == 1 else "the same Δ in every seed"
        return (
            f"{name} against {baseline} is not resolved: Δ is {delta}, and {why} gives no interval"
        )
    tests = comparison.rules.p_holm.count()
    p_value = f"p = {row.p_holm:.2g}" + f" after allowing for {tests} rules" * int(tests > 1)
    figures = f"({metric.interval(row.t_low, row.t_high)}, {row.n} seeds, {p_value})"
    if row.verdict == NOT_RESOLVED:
        return f"{name} against {baseline} is not resolved: Δ is {delta} {figures}"
    word = row.verdict.split()[0].rstrip(",")
    condition = row.verdict.removeprefix(word)
    return f"{name} is {word} than {baseline}{condition}: Δ is {delta} {figures}"


def _unfinished(comparison: Comparison, waiting: Waiting) -> Answer:
    total = waiting.runs + sum(comparison.runs.outcome != "unfinished")
    said = [f"Do not choose yet: {waiting.runs} of {counted(total, 'run')} still to finish."]
    if comparison.has_pairs:
        leader = comparison.ranked[0]
        leads = f"{leader.rule} leads the rules. " * bool(comparison.ranked[1:])
        said.append(f"So far, {leads}{_evidence(comparison, leader)}. That may change.")
    step = commands.finish(comparison.config, waiting.resume)
    return Answer(UNFINISHED, said).then("To finish", step)


def _why_no_pairs(comparison: Comparison) -> str:
    baseline = comparison.baseline
    if not baseline:
        return f"Nothing is compared: {no_baseline(comparison)}"
    if not comparison.ranked:
        return f"Only {baseline} has been trained. Train another rule on the same seeds."
    if any(row.unlike for row in comparison.ranked):
        return f"Nothing is compared: the runs of {baseline} and the rules differ in precision."
    done = "has finished" if comparison.metric.is_val_loss else "has a score"
    return f"Nothing is compared: no seed {done} for both {baseline} and another rule."


def _plain_differences(comparison: Comparison) -> Answer:
    """For a metric that needs no test, or of which nothing says which way is better."""
    metric, paired = comparison.metric, [row for row in comparison.ranked if row.n]
    row = next((each for each in paired if each.verdict != NOT_RESOLVED), paired[0])
    said = [f"{_evidence(comparison, row)}."]
    if not metric.has_direction:
        said.append(
            f"The name {metric.name} does not say which way is better, so judge by the table."
        )
    return Answer(row.verdict.partition(" where")[0].partition(",")[0], said)


def _confirmed(comparison: Comparison, search: Search) -> Answer:
    plain = (row for row in comparison.rows.values() if row.scaling == "none")
    row = next((each for each in plain if each.widths == search.widths), None)
    said = [
        f"Use the search's choice: the widths {spaced(search.widths)}.",
        f"{search_verdict(search, comparison)} {search_correction(len(comparison.searches))}",
    ]
    answer = Answer(BETTER, said, rule=row and row.rule)
    return _does_it_last(answer, comparison) if row in comparison.ranked and row.n else answer


def _gain(fit: Fit, row: Row) -> Answer:
    comparison, best = fit.comparison, fit.best
    said = [f"Use {row.rule}: the widths {spaced(row.widths)}.", f"{_evidence(comparison, row)}."]
    if (leader := comparison.ranked[0]) is not row:
        why = "can diverge" if leader.ever_diverged else "is not resolved"
        said[1] += f" {leader.rule} has a better mean, but {why}."
    answer = Answer(BETTER, said, rule=row.rule)
    if best and fit.is_gain(best.delta) and fit.is_gain(fit.predict(best.widths, row.widths)):
        purpose = (
            f"The fit of all runs predicts still more from {_prediction(fit, best)}. To test that"
        )
        return answer.then(purpose, _test_best(fit, best))
    return _does_it_last(answer, comparison)


def _does_it_last(answer: Answer, comparison: Comparison) -> Answer:
    if not comparison.metric.improves_with_training:
        return answer
    step = commands.with_more_tokens(comparison, str(answer.rule))
    return answer.then("Gains can fade in larger runs. Before relying on this one there", step)


def _searched_in_vain(fit: Fit, search: Search) -> Answer:
    """The search's test on fresh seeds outranks the fit, which reuses the seeds that chose."""
    comparison = fit.comparison
    said = [f"Keep {comparison.baseline}.", search_verdict(search, comparison)]
    if search.t_low is None:
        return Answer(NOT_RESOLVED, [*said, *filter(None, [_ruled_out(fit)])])
    bound = comparison.metric.amount(max(0, -search.t_low))
    said[1] += f" For that shape, this rules out a gain above {bound}."
    sd = ((fit.surface and fit.surface.residual_sd) or 0) * math.sqrt(2)
    step = commands.on_fresh_seeds(comparison, search.widths, max(-search.t_low, sd / 10), sd)
    return Answer(NOT_RESOLVED, said).then(
        "Stop here, unless so small a gain matters. If it does", step
    )


def _no_gain(fit: Fit) -> Answer:
    comparison, metric, best = fit.comparison, fit.metric, fit.best
    paired = [row for row in comparison.ranked if row.n]
    leader, keep = paired[0], f"Keep {comparison.baseline}"
    worse = [row.rule for row in paired if row.verdict.startswith(WORSE)]
    evidence = f"{leader.rule} comes closest. " * bool(paired[1:]) + _evidence(comparison, leader)
    if leader.verdict.startswith(BETTER):
        said = [
            f"{keep}: {leader.rule} does better when it trains, but can diverge.",
            f"{_evidence(comparison, leader)}.",
        ]
        return Answer(
            NOT_RESOLVED,
            [*said, "To use it, lower train.lr until no run diverges, and compare again."],
        )
    if best and fit.is_gain(best.delta) and metric.improves_with_training:
        said = [
            f"{keep} for now, and test the widths {spaced(best.widths)}.",
            f"No rule is better by its own test, which sees only its own pairs. But the fit of all "
            f"runs together predicts a gain from {_prediction(fit, best, 'these widths')}.",
        ]
        return Answer(NOT_RESOLVED, said).then(
            "That is only a prediction. To test it", _test_best(fit, best)
        )
    if hope := next((row for row in paired if _may_gain(fit, row)), None):
        limit = _largest_gain(metric.sign, hope)
        still = (
            "" if math.isnan(limit) else f" It may still gain as much as {metric.amount(limit)}."
        )
        said = [
            f"{keep} for now: no rule is shown to be better, but the runs are too few to rule out a gain.",
            f"{_evidence(comparison, hope)}.{still}",
        ]
        gain = min(comparison.effect, limit)
        step = commands.on_fresh_seeds(comparison, hope.widths, gain, hope.delta_sd, hope.scaling)
        purpose = f"{hope.rule} has the widths {spaced(hope.widths)}. To settle it"
        answer = Answer(NOT_RESOLVED, said)
        return answer.then(purpose, step) if metric.improves_with_training else answer
    if len(worse) == len(paired):
        which = "every rule is" if worse[1:] else f"{worse[0]} is"
        answer = Answer(WORSE, [f"{keep}: {which} worse.", f"{evidence}."])
        purpose = f"{'These need' if worse[1:] else 'It needs'} no more runs"
    else:
        losers = f", and {listed(worse)} {'are' if worse[1:] else 'is'} worse" if worse else ""
        answer = Answer(
            NOT_RESOLVED, [f"{keep}: no rule is shown to be better{losers}.", _ruled_out(fit)]
        )
        purpose = "Stop here, unless a smaller gain matters"
    step = commands.other_shapes(comparison) if metric.is_val_loss else Step("", "")
    if not step.command:
        return replace(answer, sentences=[*answer.sentences, f"{purpose}."])
    return answer.then(f"{purpose}. To look among other shapes", step)


def _largest_gain(sign: int, row: Row) -> float:
    """The largest that the rule's 95% interval allows. NaN without an interval."""
    return -min(sign * row.t_low, sign * row.t_high)


def _may_gain(fit: Fit, row: Row) -> bool:
    """Whether it looks better uncorrected, or neither its pairs nor the fit rule out `effect`."""
    sign, effect = fit.metric.sign, fit.comparison.effect
    if max(sign * row.t_low, sign * row.t_high) < 0:
        return True
    in_fit = row.scaling == "none" and row.rule in fit.rules.index
    return not (_largest_gain(sign, row) < effect or (in_fit and fit.largest_gain < effect))


def _ruled_out(fit: Fit) -> str:
    metric = fit.metric
    limits = [_largest_gain(metric.sign, row) for row in fit.comparison.ranked if row.delta_sd > 0]
    bounds = {
        "each rule's own pairs rule out a gain above": max(0, *limits) if limits else math.nan,
        "for any shape in the explored region, the fit of all runs rules out a gain above": fit.largest_gain,
    }
    known = [f"{words} {metric.amount(bound)}" for words, bound in bounds.items() if bound >= 0]
    return f"By their 95% intervals, {', and '.join(known)}." if known else ""


def _prediction(fit: Fit, best: BestShape, called: str = "") -> str:
    delta, metric = best.delta, fit.metric
    same = [name for name, widths in fit.rules.widths.items() if widths == best.widths]
    whose = f", which are those of {same[0]}" if same else ""
    limits = metric.interval(delta.t_low or 0, delta.t_high or 0)
    called = called or f"the widths {spaced(best.widths)}"
    return f"{called}{whose}: a Δ of {metric.amount(delta.value, '+')} ({limits})"


def _test_best(fit: Fit, best: BestShape) -> Step:
    """The fit flatters its own minimum, so the seeds are for three quarters of its gain."""
    if not (fit.surface and fit.comparison.baseline):
        return Step("", "")
    sd = math.sqrt(2) * (fit.surface.residual_sd or 0)
    return commands.on_fresh_seeds(fit.comparison, best.widths, 0.75 * abs(best.delta.value), sd)


def best_shape_section(fit: Fit, title: str) -> Section:
    """What a usable fit predicts, and how that squares with the verdicts of the rules."""
    best, winners = fit.best, [row.rule for row in _winners(fit.comparison)]
    notes = [*fit_caveats(fit)]
    if not fit.metric.has_direction:
        return Section(title, [fit.finding], notes=notes)
    if not (best and fit.is_gain(best.delta)):
        agreement = "That agrees with the rules' own tests, in which none is better."
        if winners:
            agreement = (
                f"The verdict on {listed(winners)} stands, since it rests on pairs, and the fit "
                "sees only tilt, bow and unevenness."
            )
        bound = f"It rules out a gain above {fit.metric.amount(fit.largest_gain)} in the explored region."
        said = [
            fit.finding,
            f"The fit shows no shape to be better than {fit.against}. {bound} {agreement}",
        ]
        return Section(title, said, notes=notes)
    agreement = (
        "No rule is better by its own test. That is no contradiction: such a test sees only its "
        "own pairs and allows for the number of rules, while the fit pools all runs."
    )
    if winners:
        agreement = f"The rules' own tests find a gain too, for {listed(winners)}."
    place = f"At tilt {best.point.tilt:+z.2f} and bow {best.point.bow:+z.2f}"
    said = [
        f"{fit.finding} {agreement}",
        f"{place}, its best shape in the explored region has {_prediction(fit, best)}.",
    ]
    purpose = "That is a prediction, and the best of many is too hopeful. To test it"
    answer = Answer(BETTER, said).then(purpose, _test_best(fit, best))
    if fit.comparison.config.table and answer.command:
        widths = ",".join(map(str, best.widths))
        notes.append(
            "With geoalloc's trainer, add your model's settings and those seeds to: geoalloc train "
            f"-m allocation=uniform,manual 'allocation.widths=[{widths}]'"
        )
    return Section(title, answer.sentences, answer.command, notes=notes)


def lead_first(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those with pairs, from the most compute down. At equal compute, the best baseline leads."""
    compute = (
        dict(zip(comparisons, training_compute(comparisons)[0], strict=True)) if comparisons else {}
    )

    def rank(each: Comparison) -> tuple[bool, float, float]:
        loss = each.metric.sign * each.rules.loss.iloc[0]
        return not each.has_pairs, -compute[each], math.inf if math.isnan(loss) else loss

    return sorted(comparisons, key=rank)


def overall_answer(answers: dict[Comparison, Answer], series: Sequence[Series]) -> Answer:
    """The first protocol's answer, in the light of the others."""
    if not answers:
        return Answer(NOT_COMPARED, ["There are no runs yet, only profiles."])
    (lead, answer), *others = answers.items()
    rates = [each for one in series if lead in one.points.values() for each in rate_sentences(one)]
    if answer.verdict == NOT_COMPARED and rates:
        return Answer(NOT_COMPARED, rates)
    scales = [each for each in series if each.worths and lead in each.points.values()]
    scale = max(scales, key=lambda each: len(each.points), default=None)
    if scale and answer.verdict != UNFINISHED:
        answer = _across_compute(scale, lead, answer)
    notes = [*answer.notes, *rates]
    if others and lead.has_pairs:
        rest = [own for each, own in others if not (scale and each in scale.points.values())]
        counts = Counter(each.verdict for each in rest)
        verdicts = (
            listed([f"{count} {verdict}" for verdict, count in counts.items()]) if rest else ""
        )
        first, *later = answer.sentences
        if answer.verdict != FADES:
            answer = replace(
                answer, sentences=[f"At {lead.named.short}, {first[0].lower()}{first[1:]}", *later]
            )
        notes += [f"Each protocol has its own answer. The others are: {verdicts}."] * bool(rest)
    return replace(answer, notes=notes)


def _across_compute(series: Series, lead: Comparison, answer: Answer) -> Answer:
    """Add the worth and trend of the rule that matters: the one to use, or one that gained lower down."""
    gained = {row.rule: point for point, each in series.points.items() for row in _winners(each)}
    fading = [
        name
        for name, own in series.worths.items()
        if series.fades(name) and own.compute_low.max() > 0
    ]
    names = [answer.rule] if answer.rule else [*(e for e in series.worths if e in gained), *fading]
    if not (name := next((each for each in names if each in series.worths), None)):
        return answer
    worth, line = worth_sentence(series, name), series.trend(name)
    first, evidence, *rest = answer.sentences
    answer = replace(answer, notes=worth_notes(series))
    if not (line and series.fades(name)):
        lower = f"{name} is better at {gained[name]}, though. " if not answer.rule else ""
        return replace(answer, sentences=[first, evidence, lower + worth, *rest])
    top = series.worths[name].point.iloc[-1]
    forecast = line.forecast(_FORECAST * series.compute[top])
    advice = f"Keep {lead.baseline} for runs larger than {top}: the gain of {name} fades as compute grows."
    if forecast.low > 0:
        advice = f"Use {name} up to {_FORECAST} times the compute of {top}, but its gain fades as compute grows."
    ahead = (
        f"If that line holds, at {_FORECAST} times the compute of {top} it is worth "
        f"{forecast.value:+.1%} (95% interval {forecast.low:+.1%} to {forecast.high:+.1%})."
    )
    if forecast.value < 0:  # a line overshoots a gain that levels off at 0
        ahead = f"On that line, nothing is left of it at {_FORECAST} times the compute of {top}."
    faded = Answer(
        FADES,
        [advice, f"{worth} {ahead}"],
        rule=name if forecast.low > 0 else None,
        notes=answer.notes,
    )
    step = commands.with_more_tokens(series.points[top], name)
    return faded.then(f"To measure it beyond {top}", step)


def answer_section(
    answer: Answer,
    comparisons: Sequence[Comparison],
    series: Sequence[Series],
    notes: Sequence[str],
) -> Section:
    """The first screen: the answer, each protocol's best rules, and what qualifies them."""
    if not comparisons:
        return Section("Does the allocation of FFN width help?", answer.sentences)
    metric, several = comparisons[0].metric, len(comparisons) > 1
    shown = [each for each in comparisons if each.has_pairs]
    columns = {"protocol": "{short}"} if several else {}
    columns |= {"rule": "{shown}", "seeds": "{n}"}
    # Where a protocol lies in several series, the longest gives its worth.
    worths = {
        (row.protocol, row.rule): row.compute_share
        for each in sorted(series, key=lambda each: len(each.points))
        for own in each.worths.values()
        for row in own.itertuples()
    }
    if shown:
        columns |= DELTA | ({"worth": WORTH} if worths else {}) | {"verdict": "{verdict}"}
    else:
        columns |= {metric.noun: "{loss:{spec}}", "sd": "{loss_sd:{spec}}"}
    groups = {
        each: each.ranked if shown else [*each.rows.values()] for each in shown or comparisons
    }
    rows = [
        row._asdict()
        | {"short": each.named.short, "compute_share": worths.get((row.protocol, row.rule))}
        for each, own in groups.items()
        for row in own[: max(1, _MOST_ROWS // len(groups))]
    ][:_MOST_ROWS]
    legend = [_legend(shown[0], bool(worths))] if shown else []
    if more := sum(map(len, groups.values())) - len(rows):
        legend.append(f"The details in report.html and deltas.md have {counted(more, 'more row')}.")
    qualifiers = [
        f"{each.named.short}: {note}" if several else note
        for each in comparisons
        for note in caveats(each)
    ]
    if (more := len(qualifiers) - _MOST_NOTES) > 0:
        qualifiers[_MOST_NOTES:] = [f"The details have {counted(more, 'more note')} of this kind."]
    return Section(
        f"Does the allocation of FFN width help{metric.in_title}?",
        answer.sentences,
        answer.command,
        ["forest"],
        [text_table(pd.DataFrame(rows), columns, metric.spec)],
        [*legend, *answer.notes, *notes, *qualifiers],
    )


def _legend(comparison: Comparison, has_worth: bool) -> str:
    metric, baseline = comparison.metric, comparison.baseline
    side = "above" if metric.measure.higher_is_better else "below"
    better = f", so {side} 0 is better" * metric.has_direction
    worth = f" Worth is the extra compute that {baseline} needs to match the rule." * has_worth
    return f"Δ is the rule's {metric.with_unit(metric.title)} minus {baseline}'s{better}.{worth}"


def answer_record(
    overall: Answer,
    answers: dict[Comparison, Answer],
    fits: dict[Comparison, Fit],
    series: Sequence[Series],
) -> dict[str, Any]:
    """The content of answer.json."""

    def said(answer: Answer) -> dict[str, Any]:
        text = " ".join(answer.sentences)
        return {
            "verdict": answer.verdict,
            "rule": answer.rule,
            "answer": text,
            "command": answer.command or None,
        }

    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    protocols = [
        {"size": each.identity.size, "protocol": each.identity.protocol, **said(answer)}
        | {"best_widths": (best := fits[each].best) and best.widths}
        | {"best_tilt": best and best.point.tilt, "best_bow": best and best.point.bow}
        | {"best_delta": best and best.delta.value}
        for each, answer in answers.items()
    ]
    trends = [
        {"series": each.title, "rule": name, "fades": each.fades(name)}
        | dict(zip(("slope", "slope_low", "slope_high"), map(finite, line.slope), strict=True))
        for each in series
        for name in each.worths
        if (line := each.trend(name))
    ]
    return said(overall) | {"protocols": protocols, "trends": trends}
