"""The notes under a comparison's table: what its rows are, and which runs they leave out."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

from geoalloc.reporting.comparisons.causes import differences
from geoalloc.reporting.comparisons.comparison import Comparison, Row

DIVERGED, MISMATCHED, UNSCORED = "†", "*", "?"


def marks(comparison: Comparison, row: Row) -> str:
    causes = (row.variant.diverged, comparison.mismatches(row), row.variant.unscored)
    return "".join(compress((DIVERGED, MISMATCHED, UNSCORED), causes))


def marked(comparison: Comparison, row: Row) -> str:
    return f"{row.name} {marks(comparison, row)}".strip()


def table_notes(comparison: Comparison) -> list[str]:
    return [
        *comparison.data_warnings,
        *_variants(comparison.rows),
        *_baseline(comparison),
        *(note for row in comparison.rows for note in _left_out(comparison, row)),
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


def _left_out(comparison: Comparison, row: Row) -> Iterator[str]:
    name, own, metric = row.name, row.variant, comparison.metric
    other = comparison.baseline or own
    for note, seeds in {
        f"{DIVERGED} {name} diverged in": sorted({run.identity.seed for run in own.diverged}),
        f"{UNSCORED} {name} has no score for": own.unscored,
        f"{name} is unfinished in": own.seeds_that("unfinished"),
        f"{name} is missing": comparison.missing(row),
        f"{name} has no {'scored' if metric.is_evaluation else 'finished'} baseline for": sorted(
            own.scores.keys() - other.scores.keys()
        ),
        f"{name} and the baseline differ in precision, so they are not paired in": (
            comparison.unlike(own)
        ),
        f"{name} is not paired where a search chose its widths, on": (
            comparison.chosen_on(own) if own is not other else []
        ),
    }.items():
        if seeds:
            yield f"{note} {_seeds(seeds)}."
    for run in own.damaged:
        yield f"The files of {run.folder} disagree, so it is left out: {run.disagreement}."
    if mismatches := comparison.mismatches(row):
        yield f"{MISMATCHED} {name} and the baseline differ in {', '.join(mismatches)}."
    if row.paired and comparison.baseline and len(row.seeds) < len(comparison.baseline.scores):
        mean = statistics.fmean(comparison.baseline.scores[seed] for seed in row.seeds)
        yield (
            f"{name} is paired in {_seeds(row.seeds)}, where the baseline's {metric.noun} is "
            f"{mean:{metric.spec}}."
        )


def _replicates(row: Row) -> Iterator[str]:
    name, finished = row.name, defaultdict(list)
    for run in row.variant.runs:
        seed, replicate = run.identity.seed, run.identity.replicate
        if run.value is not None:
            finished[seed].append(run)
        elif replicate:
            status = "no score" if run.outcome == "finished" else run.outcome
            yield f"{name}, seed {seed}, replicate {replicate}: {status}."
    for first, *others in finished.values():
        values = [run.value for run in (first, *others) if run.value is not None]
        seed = first.identity.seed
        if others:
            precision = ["precision"] * any(run.block != first.block for run in others)
            differing = ", ".join(precision + differences([(run, first) for run in others]))
            cause = f"Spread across {differing}" if differing else "Hardware noise"
            yield (
                f"{cause}: {len(values)} replicates of {name}, seed {seed}, have sd "
                f"{statistics.stdev(values):.2g} and range {max(values) - min(values):.2g}."
            )
        elif first.identity.replicate:
            yield f"{name}, seed {seed}, finished only as a replicate, which is never paired."


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' if len(seeds) > 1 else ''} {', '.join(map(str, seeds))}"
