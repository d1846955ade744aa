"""What a reader must know beside a comparison's numbers, as plain sentences."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

from geoalloc.reporting.comparisons.comparison import Comparison, Row, unequal
from geoalloc.stats.paired import EXACT_SEEDS

DIVERGED, MISMATCHED, DAMAGED, UNSCORED = "†", "*", "!", "?"


def marks(comparison: Comparison, row: Row) -> str:
    own = row.variant
    causes = (own.diverged, comparison.mismatches(row), own.damaged, own.unscored)
    return "".join(compress((DIVERGED, MISMATCHED, DAMAGED, UNSCORED), causes))


def marked(comparison: Comparison, row: Row) -> str:
    return f"{row.name} {marks(comparison, row)}".strip()


def caveats(comparison: Comparison) -> list[str]:
    return [
        *comparison.data_warnings,
        *_variants(comparison.rows),
        *_budgets(comparison.rows),
        *_baseline(comparison),
        *_no_interval(comparison),
        *(note for row in comparison.rows for note in _gaps(comparison, row)),
        *(note for row in comparison.rows for note in _replicates(row)),
    ]


def _variants(rows: list[Row]) -> Iterator[str]:
    by_reference, by_widths = defaultdict(list), defaultdict(list)
    for row in rows:
        name, variant = row.name, row.variant
        if name != variant.allocation:
            yield variant.legend
        if (scaling := variant.identity.width_scaling) != "none" and scaling not in variant.label:
            yield f"{name} was trained with train.width_scaling={scaling}."
        by_widths[variant.fingerprint].append(name)
        if reference := variant.identity.rule.get("reference"):
            by_reference[str(reference)].append(name)
    for reference, names in by_reference.items():
        rules = f" for {', '.join(names)}" if len(by_reference) > 1 else ""
        yield f"The reference{rules} is {reference}."
    for names in by_widths.values():
        if len(names) > 1:
            yield f"{' and '.join(names)} have the same widths."


def _budgets(rows: list[Row]) -> Iterator[str]:
    """Only a table of runs trained elsewhere can hold unequal ones."""
    first, *others = ((row.name, sum(row.variant.identity.widths)) for row in rows)
    for name, total in others:
        if total != first[1]:
            yield (
                f"The widths of {name} sum to {total:,} and those of {first[0]} to {first[1]:,}, "
                "so they differ in size as well as in shape."
            )


def _baseline(comparison: Comparison) -> Iterator[str]:
    if comparison.baseline:
        return
    baseline = comparison.baseline_name
    if comparison.candidates:
        choices = ", ".join(variant.id for variant in comparison.candidates)
        yield f"No deltas: {baseline} has several variants. Set baseline= to one of {choices}."
    else:
        choices = ", ".join(dict.fromkeys(row.variant.allocation for row in comparison.rows))
        yield (
            f"No deltas: the baseline, {baseline}, has no run under this protocol. "
            f"Train it, or set baseline= to one of {choices}."
        )


def _no_interval(comparison: Comparison) -> Iterator[str]:
    reasons = defaultdict(list)
    for row in comparison.contenders:
        if not row.paired:
            reasons[f"No seed {comparison.metric.done} for both the rule and the baseline"].append(
                row.name
            )
        elif row.paired.delta_sd is None:
            reasons["One seed gives no interval"].append(row.name)
        elif row.paired.delta_sd == 0:
            reasons["The same Δ in every seed gives no interval and no test"].append(row.name)
    for reason, names in reasons.items():
        yield f"{reason}: {', '.join(names)}."


def _gaps(comparison: Comparison, row: Row) -> Iterator[str]:
    name, metric = row.name, comparison.metric
    if seeds := sorted({run.identity.seed for run in row.variant.diverged}):
        yield f"{DIVERGED} {name} diverged in {_seeds(seeds)}, which its figures leave out."
    if seeds := row.variant.unscored:
        yield (
            f"{UNSCORED} {name} has no score for {_seeds(seeds)}, which its figures leave out: "
            "not evaluated, trained again since, or not finite. Run `geoalloc evaluate` again."
        )
    if seeds := comparison.chosen_on(row):
        yield f"A search chose the widths of {name} on {_seeds(seeds)}, which its figures include."
    for run in row.variant.damaged:
        yield f"{DAMAGED} The files of {run.folder} disagree: {run.disagreement}."
    for key, seeds in comparison.mismatches(row).items():
        yield f"{MISMATCHED} {name} and the baseline differ in {key} in {_seeds(seeds)}."
    for gap, seeds in {
        "is unfinished in": row.variant.seeds_that("unfinished"),
        "is missing": comparison.missing(row),
        f"has no {'scored' if metric.is_evaluation else 'finished'} baseline for": sorted(
            row.variant.scores.keys() - row.seeds
        ),
    }.items():
        if seeds:
            yield f"{name} {gap} {_seeds(seeds)}."
    if row.paired and row.paired.p_sign_flip and len(row.seeds) > EXACT_SEEDS:
        yield f"{name} has over {EXACT_SEEDS} seeds, so its sign flips are sampled, 9,999 times."
    if row.paired and comparison.baseline and len(row.seeds) < len(comparison.baseline.scores):
        mean = statistics.fmean(comparison.baseline.scores[seed] for seed in row.seeds)
        yield (
            f"{name} is paired in {_seeds(row.seeds)}, where the baseline's {metric.noun} is "
            f"{mean:{metric.spec}}."
        )


def _replicates(row: Row) -> Iterator[str]:
    name = row.name
    finished = defaultdict(list)
    for run in row.variant.runs:
        seed, replicate = run.identity.seed, run.identity.replicate
        if run.value is not None:
            finished[seed].append(run)
        elif replicate:
            status = "no score" if run.status == "finished" else run.status
            yield f"{name}, seed {seed}, replicate {replicate}: {status}."
    for seed, runs in finished.items():
        values = [run.value for run in runs if run.value is not None]
        if len(values) > 1:
            differing = ", ".join(unequal(runs))
            cause = f"Spread across {differing}" if differing else "Hardware noise"
            yield (
                f"{cause}: {len(values)} replicates of {name}, seed {seed}, have sd "
                f"{statistics.stdev(values):.2g} and range {max(values) - min(values):.2g}."
            )
        elif runs[0].identity.replicate:
            yield f"{name}, seed {seed}, finished only as a replicate, which is never paired."


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' if len(seeds) > 1 else ''} {', '.join(map(str, seeds))}"
