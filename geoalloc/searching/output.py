"""What `geoalloc search` prints."""

from collections.abc import Iterator
from statistics import fmean

from geoalloc.config import Config
from geoalloc.dry_run import labelled, paired_sd
from geoalloc.pricing import run_seconds
from geoalloc.runs import Result
from geoalloc.searching.ladder import ASSUMED_SLOPE, enough, smallest_worth, tokens_per_parameter
from geoalloc.searching.stored import Climbed, Forecast, Plan, Prediction, Search
from geoalloc.terminal import console, duration, print_notes, print_table
from geoalloc.training.job import Job

DESCRIBED = 0.8  # the least share of a rule's unevenness that tilt and bow should hold


def print_search(search: Search, others: int) -> None:
    """`others` is the number of further searches in its protocol."""
    out = console()
    out.print(f"Search of size {search.size}, protocol {search.protocol}. Δ is the loss minus")
    out.print("uniform's, in nats, so a gain is negative.\n")
    out.print(f"Explored on seeds {_listed(search.exploration_seeds)}:")
    rows = [
        [*_signed(each.tilt, each.bow), _nats(each.delta), _listed(each.widths)]
        for each in search.explored[1:]
    ]
    print_table(out, ["tilt", "bow", "Δ", "widths"], rows, text="widths")
    if search.predictions:
        source = f", with widths from {search.reference}" if search.reference else ""
        out.print(f"\nPredicted from those runs alone{source}:")
        rows = [*map(_predicted, sorted(search.predictions, key=lambda each: each.delta))]
        print_table(out, ["rule", "tilt", "bow", "Δ", "95% interval", ""], rows, text="rule")
    out.print()
    print_notes(out, _notes(search, others))
    out.print()
    print_notes(out, [_verdict(search)])


def print_forecast(result: Forecast, plan: Plan, others: int) -> None:
    out = console()
    rows = [
        [
            f"{rung.parameters:,}",
            f"{rung.tokens:,}",
            f"{rung.lr:g}",
            str(len(rung.deltas)),
            _mean_delta(rung.deltas) if rung.deltas else "",
            _worth(rung),
        ]
        for rung in result.rungs
    ]
    print_table(out, ["parameters", "tokens", "rate", "pairs", "Δ", "worth"], rows, text="worth")
    out.print()
    print_notes(out, [*_repeats(others), advice(result, plan)])


def advice(result: Forecast, plan: Plan) -> str:
    if result.verdict == "uniform":
        which = "the chosen shape" if result.rungs[0].seeds else "the shapes tried"
        bound = f" For {which}, a gain above {result.ruled_out or 0:.4f} nats is ruled out there."
        return (
            "Keep uniform: no gain was confirmed on the smallest model."
            f"{bound * (result.ruled_out is not None)} A gain that appears only in larger models "
            "would have been missed."
        )
    if result.verdict == "use":
        use = f"Use these {len(result.target_widths)} widths: worth {result.worth:.1%} more compute"
        interval = f"(95% interval {result.worth_low:.1%} to {result.worth_high:.1%})"
        if plan.reaches_target:
            return f"{use}, measured at your size {interval}."
        return (
            f"{use} at your size if the trend holds {interval}. That trend is a straight line, "
            f"which is an assumption: your model takes {plan.reach:,.0f} times the compute of the "
            f"largest one tested, where they were worth {_worth(result.rungs[-1])}."
        )
    if result.verdict == "fades":
        return (
            "Keep uniform: the gain fades as models grow, and a straight line through the three "
            "sizes leaves none that can be confirmed at yours."
        )
    if any(None in rung.deltas for rung in result.rungs):
        return "Unresolved, so keep uniform: a run diverged on a larger model."
    if result.worth is None:
        return "Unresolved, so keep uniform: the loss did not fall as the models grew."
    hours = result.hours_to_settle
    more = f" If so, search.hours={enough(hours):g} would settle it." if hours else ""
    how = "At your size" if plan.reaches_target else "If the trend is a straight line,"
    return f"Unresolved, so keep uniform. {how} the widths are worth {_worth(result)}.{more}"


def _mean_delta(deltas: list[float | None]) -> str:
    return _nats(None if None in deltas else fmean(each or 0 for each in deltas))


def _worth(own: Climbed | Forecast) -> str:
    if own.worth is None or own.worth_low is None:
        return "" if own.worth is None else f"{own.worth:.1%}"
    return f"{own.worth:.1%} ({own.worth_low:.1%} to {own.worth_high:.1%})"


def print_plan(
    plan: Plan, target: Job, lowest: Job, finished: list[Result], tune: bool, swept: str
) -> None:
    """A ladder's dry run."""
    out, runs = console(), sum(rung.runs for rung in plan.rungs)
    source = run_seconds(lowest, "", finished, runs)[1]
    sd, sd_source = paired_sd(lowest, "", finished)
    name = f"size={target.size.name} {swept}".rstrip()
    print(f"In all: {duration(plan.hours)} for {runs} runs, {source}.")
    print(f"Without a gain on the smallest model it stops after {duration(plan.rungs[0].hours)}.\n")
    batch = f"{target.train.batch_size} sequences of {target.size.context}"
    print(f"{name}: {target.parameters:,} parameters, {target.budget:,} tokens, {batch} a step.")
    keys, rows = ("hidden", "heads", "width"), []
    for rung in plan.rungs:
        shape = [str(rung.settings.get(f"size.{key}", getattr(target.size, key))) for key in keys]
        counts = [f"{count:,}" for count in (rung.parameters, rung.tokens)]
        rows.append([*shape, *counts, f"{rung.ffn_share:.0%}", str(rung.runs), f"{rung.hours:.3g}"])
    print_table(out, [*keys, "parameters", "tokens", "FFN", "runs", "hours"], rows, text="")
    facts = {
        "FFN": f"the FFNs' share of the FLOPs, which is {plan.target_ffn_share:.0%} in your model.",
        "Reach": "the largest is your model itself."
        if plan.reaches_target
        else f"your model takes {plan.reach:,.0f} times the compute of the largest.",
        "Tokens": f"{tokens_per_parameter(lowest):.3g} for each parameter outside the embeddings, "
        f"where your model has {tokens_per_parameter(target):.3g}.",
        "Rate": f"tuned, starting from train.lr={target.train.lr:g}."
        if tune
        else f"train.lr={target.train.lr:g} for all.",
        "Power": f"widths that are worth {smallest_worth(plan, sd):.0%} more compute at every size "
        f"are confirmed 80% of the time. That takes a paired sd of {sd:.2g}, {sd_source}, and "
        f"a loss that falls by {-ASSUMED_SLOPE} nats for each factor of e in compute.",
    }
    print("", *(labelled(label, fact) for label, fact in facts.items()), sep="\n")


def print_table_price(config: Config, job: Job, shapes: int) -> None:
    """The dry run of a search without a ladder, whose runs the user would train."""
    runs = shapes * config.search.explore_seeds + 2 * config.search.confirm_seeds
    seconds, source = run_seconds(job, "", [], runs)
    print(f"In all: {runs} rows of {config.table}, or {duration(runs * seconds / 3600)}, {source}.")


def _predicted(rule: Prediction) -> list[str]:
    marks = "*" * (not rule.inside) + "†" * (rule.share < DESCRIBED)
    interval = f"{_nats(rule.t_low)} to {_nats(rule.t_high)}"
    return [rule.allocation, *_signed(rule.tilt, rule.bow), _nats(rule.delta), interval, marks]


def _notes(search: Search, others: int) -> Iterator[str]:
    if not all(rule.inside for rule in search.predictions):
        yield "* lies outside the explored circle, so its prediction is an extrapolation."
    if any(rule.share < DESCRIBED for rule in search.predictions):
        yield f"† has under {DESCRIBED:.0%} of its unevenness in tilt and bow, which the fit sees."
    if search.basis == "observed":
        yield (
            f"The fit is not used, since {search.fit_fault}. So no rule gets a prediction, and the "
            "choice is the best shape observed."
        )
    if not search.is_uniform:
        tilt, bow = _signed(search.tilt, search.bow)
        hoped = f" The fit said {_nats(search.fit_delta)}, which flatters its own choice."
        yield f"Chose tilt {tilt} and bow {bow}.{hoped if search.basis == 'fit' else ''}"
    if search.confirmed and search.on_rim:
        yield f"It lies on the rim, so a search.radius above {search.radius:g} may find more."
    yield from _repeats(others)


def _repeats(others: int) -> Iterator[str]:
    if others:
        yield (
            f"This protocol has {others + 1} searches. Each has a 2.5% chance of confirming a gain "
            "that is not there, so report them all."
        )


def _verdict(search: Search) -> str:
    if search.is_uniform:
        return "No gain confirmed: uniform looked best, so there was nothing to confirm."
    seeds = f"on the fresh seeds {_listed(search.confirmation_seeds)}"
    if search.diverged:
        return f"No gain confirmed: {search.diverged} of the runs {seeds} diverged."
    interval = "no interval, since the differences are all equal"
    if search.t_high is not None:
        interval = f"95% interval {_nats(search.t_low)} to {_nats(search.t_high)}"
    found = f"Δ = {_nats(search.delta)} ({interval}) {seeds}."
    if search.confirmed:
        return f"Gain confirmed: {found}"
    return (
        f"No gain confirmed: widths {_listed(search.widths)} gave {found} That bounds this shape, "
        "not all shapes."
    )


def _nats(value: float | None) -> str:
    return "diverged" if value is None else f"{value:+.4f}"


def _signed(*values: float) -> list[str]:
    return [f"{value:+.2f}" for value in values]


def _listed(values: list[int]) -> str:
    return " ".join(map(str, values))
