"""The report's answer in plain words: what to use, how sure that is, and what to run next."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from geoalloc.allocation.widths import coordinates
from geoalloc.reporting import commands
from geoalloc.reporting.commands import Step
from geoalloc.reporting.comparison import BETTER, NOT_RESOLVED, WORSE, Comparison, Row, no_baseline
from geoalloc.reporting.fit import BestShape, Fit, fit_caveats
from geoalloc.reporting.searches import Ladder, search_correction, search_verdict, why_void
from geoalloc.reporting.section import Section, counted, listed, spaced
from geoalloc.reporting.series import Series, rate_sentences, worth_notes, worth_sentence
from geoalloc.searching.output import DESCRIBED, advice
from geoalloc.searching.stored import WIDTHS, Search

UNFINISHED, FADES, NOT_COMPARED = "unfinished", "fades", "not compared"

_FORECAST = 10  # times the most compute that was trained
_LARGER = "To seek widths for a larger model"


class Waiting(NamedTuple):
    """A protocol's runs that are still to train."""

    runs: int
    resume: str = ""  # the command of their sweep, if it is known


@dataclass(frozen=True)
class Answer:
    verdict: str
    sentences: Sequence[str]
    rule: str | None = None  # the one to use, if it is not the baseline
    command: str = ""
    notes: Sequence[str] = ()
    target_widths: list[int] | None = None  # those that a ladder recommends for its target

    def then(self, purpose: str, step: Step | None) -> "Answer":
        """With a last sentence that leads to the step's command."""
        if not step:
            return self
        last = f"{purpose}, {step.words}:"
        return replace(self, sentences=[*self.sentences, last], command=step.command)


def protocol_answer(fit: Fit, waiting: Waiting | None) -> Answer:
    """A search's test on fresh seeds ranks first, then each rule's own test, and last the fit."""
    comparison, metric = fit.comparison, fit.metric
    if waiting:
        return _unfinished(comparison, waiting)
    if not comparison.has_pairs:
        return Answer(NOT_COMPARED, [_why_no_pairs(comparison)])
    leader, searches = comparison.ranked[0], _ended_searches(comparison)
    if metric.is_exact or not metric.has_direction:
        row = next((e for e in comparison.ranked if e.finding != NOT_RESOLVED), leader)
        unknown = f"Nothing says which way {metric.name} is better, so no rule is recommended."
        said = [_evidence(comparison, row), *[unknown] * (not metric.has_direction)]
        return Answer(row.finding, said)
    if confirmed := [each for each in searches if each.confirmed]:
        return _confirmed(comparison, min(confirmed, key=lambda each: each.delta or 0))
    if winners := _winners(comparison):
        return _gain(fit, winners[0])
    if searches:
        return _not_confirmed(fit, searches[-1])
    if row := next((each for each in comparison.ranked if each.finding == BETTER), None):
        return _diverges(comparison, row)
    if fit.gain:
        return _predicted(fit, fit.gain)
    if row := next((each for each in comparison.ranked if each.n and _may_gain(fit, each)), None):
        return _too_few_seeds(comparison, row)
    return _no_gain(fit)


def ladder_answer(ladder: Ladder, choice: Search, lowest: Comparison) -> Answer | None:
    """The verdict of `geoalloc search`, in its words. None if it does not apply to this report."""
    if not (found := ladder.forecast) or choice not in _ended_searches(lowest):
        return None
    first, stop, rest = advice(found, ladder.plan).partition(". ")
    said = [first + stop.strip(), *filter(None, [rest])]
    notes = [
        f"That is the verdict of the search {ladder.folder.name}, on fresh seeds. The table judges "
        "each rule at one size alone, and does not replace it.",
        *[search_correction(len(lowest.searches))] * bool(lowest.searches[1:]),
    ]
    if found.verdict != "use":
        return Answer(FADES if found.verdict == "fades" else NOT_RESOLVED, said, notes=notes)
    said.append(
        f"Train your model with the widths {spaced(found.target_widths)}. For allocation.widths=, "
        f"they are in {ladder.folder / WIDTHS}."
    )
    rule = _chosen_rule(lowest, choice)
    return Answer(BETTER, said, rule, notes=notes, target_widths=found.target_widths)


def climbing_answer(ladder: Ladder) -> Answer:
    said = [
        f"Do not choose yet: the search {ladder.folder.name} has not finished.",
        "Its verdict takes all three of its models. Wait for it, or repeat its command to resume.",
    ]
    return Answer(UNFINISHED, said)


def _chosen_rule(comparison: Comparison, search: Search) -> str | None:
    rows = (row for row in comparison.ranked if row.n and row.scaling == "none")
    return next((row.rule for row in rows if row.widths == search.widths), None)


def _ended_searches(comparison: Comparison) -> list[Search]:
    """Those whose verdict stands, and is about the report's own metric and baseline."""
    applies = comparison.metric.is_val_loss and len({*comparison.identity.widths}) == 1
    ended = (each for each in comparison.searches if applies and isinstance(each, Search))
    return [each for each in ended if not why_void(each, comparison)]


def _winners(comparison: Comparison) -> list[Row]:
    """A rule that can diverge is not recommended, however well its other runs did."""
    return [row for row in comparison.ranked if row.finding == BETTER and not row.ever_diverged]


def _evidence(comparison: Comparison, row: Row, role: str = "") -> str:
    """The rule's verdict and its figures. `role` says why it is singled out from the others."""
    baseline, metric = comparison.baseline, comparison.metric
    name = f"{role}, {row.rule}," if role and comparison.ranked[1:] else row.rule
    delta = metric.amount(row.delta, "+")
    if metric.is_exact:
        return f"{name} is {row.verdict} against {baseline}: Δ is exactly {delta}."
    if math.isnan(row.t_low):
        why = "one seed" if row.n == 1 else "the same Δ in every seed"
        return (
            f"{name} is not resolved against {baseline}: Δ is {delta}, and {why} gives no interval."
        )
    relation = "against" if row.finding == NOT_RESOLVED else "than"
    tests = int(comparison.rules.p_holm.count())
    p_value = f"p = {row.p_holm:.2g}" + f" after allowing for {tests} rules" * (tests > 1)
    return (
        f"{name} is {row.finding} {relation} {baseline}{row.condition}: Δ is {delta} "
        f"({metric.interval(row.t_low, row.t_high)}, {row.n} seeds, {p_value})."
    )


def _unfinished(comparison: Comparison, waiting: Waiting) -> Answer:
    runs = counted(waiting.runs + sum(comparison.runs.outcome != "unfinished"), "run")
    verb = "are" if waiting.runs > 1 else "is"
    said = [f"Do not choose yet: {waiting.runs} of {runs} {verb} unfinished."]
    if comparison.has_pairs:
        said.append(f"So far, {_evidence(comparison, comparison.ranked[0], 'the leader')}")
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


def _confirmed(comparison: Comparison, search: Search) -> Answer:
    name = _chosen_rule(comparison, search)
    said = [
        f"Use {name or 'the chosen shape'}: the widths {spaced(search.widths)}.",
        f"The search tested them. {search_verdict(search, comparison)} "
        + search_correction(len(comparison.searches)),
    ]
    return _does_it_last(Answer(BETTER, said, name), comparison)


def _gain(fit: Fit, row: Row) -> Answer:
    comparison, best = fit.comparison, fit.gain
    said = [f"Use {row.rule}: the widths {spaced(row.widths)}.", _evidence(comparison, row)]
    if (leader := comparison.ranked[0]) is not row:
        why = "can diverge" if leader.ever_diverged else "is not resolved"
        said[1] += f" {leader.rule} has a better mean, but {why}."
    answer = Answer(BETTER, said, row.rule)
    if not best or best.widths == row.widths:
        return _does_it_last(answer, comparison)
    prediction = f"the widths {spaced(best.widths)}, at {_predicted_delta(fit, best)}"
    if fit.is_gain(fit.predict(best.widths, minus=row.widths)):
        purpose = f"The fit of all runs predicts still more from {prediction}. To test that"
        return answer.then(purpose, _test_best(fit, best))
    note = f"The fit's best shape is not clearly better than {row.rule}. It has {prediction}."
    return _does_it_last(replace(answer, notes=[note]), comparison)


def _does_it_last(answer: Answer, comparison: Comparison) -> Answer:
    if not (answer.rule and comparison.metric.improves_with_training):
        return answer
    step = commands.with_more_tokens(comparison, answer.rule)
    words, command = commands.for_larger_model(comparison)
    answer = replace(answer, notes=[*answer.notes, f"{_LARGER}, {words}: {command}"])
    return answer.then("A gain can fade in larger runs. To see whether this one lasts", step)


def _not_confirmed(fit: Fit, search: Search) -> Answer:
    comparison = fit.comparison
    said = [f"Keep {comparison.baseline}.", search_verdict(search, comparison)]
    if search.t_low is None or search.t_low >= 0:
        return Answer(NOT_RESOLVED, [*said, "Nothing more need be run."])
    said[1] += f" For that shape, this rules out a gain above {-search.t_low:.4f} nats."
    step = commands.on_fresh_seeds(comparison, search.widths, -search.t_low, fit.paired_sd)
    return Answer(NOT_RESOLVED, said).then("Stop here, unless that much matters. If it does", step)


def _diverges(comparison: Comparison, row: Row) -> Answer:
    said = [
        f"Keep {comparison.baseline}: {row.rule} does better when it trains, but it can diverge.",
        _evidence(comparison, row),
        "To use it, lower the learning rate until no run diverges, and compare again.",
    ]
    return Answer(NOT_RESOLVED, said)


def _predicted(fit: Fit, best: BestShape) -> Answer:
    same = [name for name, widths in fit.rules.widths.items() if widths == best.widths]
    widths = spaced(best.widths) + (f", which are those of {same[0]}" if same else "")
    said = [
        f"Keep {fit.comparison.baseline} for now, and test the widths {widths}.",
        "No rule is better by its own test, which sees only its own pairs. But the fit of all runs "
        f"together puts these widths at {_predicted_delta(fit, best)}.",
    ]
    purpose = "That is only a prediction. To test it"
    return Answer(NOT_RESOLVED, said).then(purpose, _test_best(fit, best))


def _largest_gain(comparison: Comparison, row: Row) -> float:
    """The largest that the rule's 95% interval allows. NaN without an interval."""
    return row.t_high if comparison.metric.sign < 0 else -row.t_low


def _is_lucky(comparison: Comparison, row: Row) -> bool:
    """Whether an unresolved rule would be better, but for the correction."""
    return comparison.metric.sign * row.delta < 0 < row.t_low * row.t_high


def _fit_rules_out(fit: Fit, row: Row) -> bool:
    """Whether the fit describes the rule, and leaves no room for a gain of `effect`."""
    share = coordinates(row.widths).share
    is_described = row.scaling == "none" and (share is None or share >= DESCRIBED)
    return is_described and fit.largest_gain < fit.comparison.effect


def _may_gain(fit: Fit, row: Row) -> bool:
    """Whether a gain of `effect` is still open, by the fit and then by the rule's own pairs."""
    comparison = fit.comparison
    if _fit_rules_out(fit, row):
        return False
    return _is_lucky(comparison, row) or not _largest_gain(comparison, row) < comparison.effect


def _too_few_seeds(comparison: Comparison, row: Row) -> Answer:
    said = [
        f"Keep {comparison.baseline} for now: no rule is shown to be better, but these seeds are "
        "too few to rule out a gain.",
        _evidence(comparison, row),
    ]
    if (largest := _largest_gain(comparison, row)) > 0:
        said[1] += f" That rules out only a gain above {comparison.metric.amount(largest)}."
    gain = min(comparison.effect, largest)
    step = commands.on_fresh_seeds(comparison, row.widths, gain, row.delta_sd, row.scaling)
    return Answer(NOT_RESOLVED, said).then(
        f"{row.rule} has the widths {spaced(row.widths)}. To settle it", step
    )


def _no_gain(fit: Fit) -> Answer:
    comparison, metric = fit.comparison, fit.metric
    paired, keep = [row for row in comparison.ranked if row.n], f"Keep {comparison.baseline}"
    worse = [row.rule for row in paired if row.finding == WORSE]
    limits = [_largest_gain(comparison, row) for row in paired if row.delta_sd > 0]
    bound, scope = max([0, *limits]), "the rules that were tested"
    if all(_fit_rules_out(fit, row) for row in paired):
        bound, scope = fit.largest_gain, "these rules and any shape between them, by the fit"
    ruled_out = (
        f"At 95% confidence, the runs rule out a gain above {metric.amount(bound)} for {scope}."
    )
    if any(limit > bound for limit in limits):
        ruled_out += " It pools all runs, so it is surer than the table's intervals."
    if lucky := [row.rule for row in paired if _is_lucky(comparison, row)]:
        ruled_out += f" Among so many rules, chance alone can explain the lead of {listed(lucky)}."
    if len(worse) == len(paired):
        verdict, stop = WORSE, "No more seeds are needed."
        which = "every rule" if worse[1:] else worse[0]
        said = [f"{keep}: {which} is worse.", _evidence(comparison, paired[0], "The closest")]
    else:
        verdict, stop = NOT_RESOLVED, "Stop here, unless a smaller gain matters."
        losers = f", and {len(worse)} of {len(paired)} {'are' if worse[1:] else 'is'} worse"
        said = [f"{keep}: no rule is shown to be better{losers * bool(worse)}.", ruled_out]
    if step := commands.other_shapes(comparison):
        return Answer(verdict, said).then(f"{stop} To try other shapes", step)
    return Answer(verdict, [*said, stop])


def _predicted_delta(fit: Fit, best: BestShape) -> str:
    interval = fit.metric.interval(best.delta.t_low or 0, best.delta.t_high or 0)
    return f"a Δ of {fit.metric.amount(best.delta.value, '+')} ({interval})"


def _test_best(fit: Fit, best: BestShape) -> Step | None:
    """The fit flatters its own minimum, so the seeds are for three quarters of that gain."""
    gain = 0.75 * abs(best.delta.value)
    return commands.on_fresh_seeds(fit.comparison, best.widths, gain, fit.paired_sd)


def best_shape_section(fit: Fit, offers_test: bool) -> Section:
    """What a usable fit predicts, and how that squares with the rules' own verdicts."""
    comparison, best, notes = fit.comparison, fit.gain, [*fit_caveats(fit)]
    title, winners = comparison.named.short, [row.rule for row in _winners(comparison)]
    if not fit.metric.has_direction:
        return Section(title, [fit.finding], notes=notes)
    if not best:
        agreement = "The rules' own tests show none either."
        if winners:
            agreement = (
                f"The verdict on {listed(winners)} stands: it rests on pairs, not on the fit."
            )
        bound = (
            f"The fit shows no gain on {fit.against}, and rules out one above "
            f"{fit.metric.amount(fit.largest_gain)} in the explored region."
        )
        return Section(title, [fit.finding, f"{bound} {agreement}"], notes=notes)
    agreement = (
        "No rule is better by its own test. That is no contradiction: such a test sees only its "
        "own pairs and allows for the number of rules, while the fit pools all runs."
    )
    if winners:
        agreement = f"The rules' own tests find a gain too, for {listed(winners)}."
    said = [
        f"The best shape in the explored region has the widths {spaced(best.widths)} (tilt "
        f"{best.point.tilt:+z.2f}, bow {best.point.bow:+z.2f}), at {_predicted_delta(fit, best)}.",
        f"{fit.finding} {agreement}",
    ]
    doubt = "The best shape is a prediction, and the best of many is too hopeful."
    if not offers_test:
        return Section(title, [*said, doubt], notes=notes)
    answer = Answer(BETTER, said).then(f"{doubt} To test it", _test_best(fit, best))
    if comparison.config.table:
        notes.append(
            "With geoalloc's trainer, add your model's settings and fresh seeds to: geoalloc train "
            f"-m allocation=uniform,manual 'allocation.widths=[{','.join(map(str, best.widths))}]'"
        )
    return Section(title, answer.sentences, answer.command, notes=notes)


def overall_answer(answers: dict[Comparison, Answer], series: Sequence[Series]) -> Answer:
    """The first protocol's answer, in the light of the others."""
    if not answers:
        return Answer(NOT_COMPARED, ["There are no runs yet, only profiles."])
    (lead, answer), *others = answers.items()
    rates = [sentence for each in series for sentence in rate_sentences(each)]
    if answer.verdict == NOT_COMPARED and rates:
        return Answer(NOT_COMPARED, rates)
    scales = [each for each in series if each.worths and lead in each.points.values()]
    if scales and answer.verdict != UNFINISHED:
        scale = max(scales, key=lambda each: len(each.points))
        answer = _across_compute(scale, lead, answer)
    first, *later = answer.sentences
    if others and answer.verdict != FADES:
        first = f"At {lead.named.short}: {first}"
    verdicts = [search_verdict(e, lead) for e in lead.searches if lead.metric.is_val_loss]
    notes = [*answer.notes, *(each for each in verdicts if each not in " ".join(later)), *rates]
    if counts := Counter(own.verdict for each, own in others if each.has_pairs and not scales):
        tally = listed([f"{count} {verdict}" for verdict, count in counts.items()])
        notes.append(f"That answer is for one protocol. Those of the others are: {tally}.")
    return replace(answer, sentences=[first, *later], notes=notes)


def _across_compute(series: Series, lead: Comparison, answer: Answer) -> Answer:
    """Add the worth and trend of the rule to use, or else of one that gained with less compute."""
    better_at = {row.rule: point for point, each in series.points.items() for row in _winners(each)}
    gained = [
        name
        for name, own in series.worths.items()
        if name in better_at or (series.fades(name) and own.compute_low.max() > 0)
    ]
    name = answer.rule or next(iter(gained), "")
    if name not in series.worths:
        return answer
    worth, line, notes = worth_sentence(series, name), series.trend(name), worth_notes(series)
    if not (line and series.fades(name)):
        lower = "" if answer.rule else f"{name} is better at {better_at[name]}, though. "
        said = [*answer.sentences[:2], lower + worth, *answer.sentences[2:]]
        return replace(answer, sentences=said, notes=[*answer.notes, *notes])
    top = series.worths[name].point.iloc[-1]
    forecast, far = (
        line.forecast(_FORECAST * series.compute[top]),
        f"{_FORECAST} times the compute of {top}",
    )
    if forecast.low <= 0 and (row := _lasting(series, lead, _FORECAST * series.compute[top])):
        said = [
            f"Use {row.rule}: the widths {spaced(row.widths)}.",
            f"{_evidence(lead, row)} {name} has a better mean, but its gain fades.",
        ]
        return _across_compute(series, lead, _does_it_last(Answer(BETTER, said, row.rule), lead))
    limit = far if forecast.low > 0 else better_at.get(name)
    first = f"Keep {lead.baseline}: the gain of {name} fades as compute grows."
    if limit:
        first = (
            f"Keep {lead.baseline} beyond {limit}: {name} helps up to there, but its gain fades."
        )
    point = better_at.get(name, top)
    notes.append(
        f"At {point}, {name} has the widths {spaced(series.points[point].rows[name].widths)}."
    )
    ahead = (
        f"it is worth {forecast.value:+.1%} at {far} (95% interval {forecast.low:+.1%} to "
        f"{forecast.high:+.1%})"
    )
    if forecast.value < 0:  # a line overshoots a gain that levels off at 0, so claim no harm
        ahead = f"nothing is left at {far}"
    evidence = f"{worth} If that trend goes on in a straight line, {ahead}."
    faded = Answer(FADES, [first, evidence], notes=notes)
    return faded.then(f"No more seeds are needed. {_LARGER}", commands.for_larger_model(lead))


def _lasting(series: Series, lead: Comparison, compute: float) -> Row | None:
    """The best rule whose gain does not fade, and whose trend still shows one at this compute."""
    for row in _winners(lead):
        line = row.rule in series.worths and series.trend(row.rule)
        if line and not series.fades(row.rule) and line.forecast(compute).low > 0:
            return row
    return None
