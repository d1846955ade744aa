"""Better, worse or not resolved: by the Holm-corrected paired t test within one protocol."""

import re
from collections.abc import Iterator

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.stats.paired import ALPHA

BETTER, WORSE, EQUAL, NOT_RESOLVED = "better", "worse", "equal", "not resolved"


def verdict(comparison: Comparison, row: Row) -> str | None:
    """None for the baseline, and where there is no baseline."""
    if not comparison.baseline or row.variant is comparison.baseline:
        return None
    metric = comparison.metric
    if row.paired and metric.is_exact:
        return EQUAL if not row.paired.delta else BETTER if row.paired.delta < 0 else WORSE
    if not row.paired or row.p_holm is None or row.p_holm >= ALPHA:
        return NOT_RESOLVED
    words = (BETTER, WORSE) if metric.has_direction else ("lower", "higher")
    found, own = words[metric.sign * row.paired.delta > 0], row.variant
    if own.diverged or comparison.baseline.diverged:
        found += " where neither diverged"
    diverged = {*own.seeds_that("diverged"), *comparison.baseline.seeds_that("diverged")}
    if (lacking := own.by_seed.keys() - row.seeds) - diverged:
        found += f", leaving out {len(lacking)} of its {len(own.by_seed)} runs"
    return found


def sentence(comparison: Comparison, row: Row) -> str:
    return " ".join([_finding(comparison, row), *_reservations(comparison, row)])


def _finding(comparison: Comparison, row: Row) -> str:
    name, baseline, paired = row.name, comparison.rows[0].name, row.paired
    metric = comparison.metric
    undecided = f"{name} against {baseline} is not resolved"
    if not paired:
        if comparison.unlike(row.variant):
            return f"{undecided}: their runs differ in precision."
        fresh = "fresh " * bool(comparison.chosen_on(row.variant))
        return f"{undecided}: no {fresh}seed {metric.done} for both."
    delta = metric.amount(paired.delta, metric.signed)
    if metric.is_exact:
        return f"{name} against {baseline} is {verdict(comparison, row)}: Δ is exactly {delta}."
    if row.p_holm is None:
        why = "one seed" if paired.delta_sd is None else "the same Δ in every seed"
        return f"{undecided}: Δ is {delta}, and {why} gives no interval."
    p_holm = f"= {row.p_holm:.4f}" if row.p_holm >= 1e-4 else "< 0.0001"
    evidence = (
        f"(95% interval {paired.t_low:{metric.signed}} to {paired.t_high:{metric.signed}}, "
        f"{len(row.seeds)} seeds, Holm p {p_holm})"
    )
    found = verdict(comparison, row) or NOT_RESOLVED
    if found == NOT_RESOLVED:
        return f"{undecided}: Δ is {delta} {evidence}. {_power(comparison, row)}"
    _, direction, condition = re.split(r"(\w+)", found, maxsplit=1)
    return (
        f"{name} is {direction} than {baseline}{condition}, "
        f"by {metric.amount(abs(paired.delta), metric.spec)} {evidence}."
    )


def _power(comparison: Comparison, row: Row) -> str:
    effect = f"a true difference of {comparison.metric.amount(comparison.effect, 'g')}"
    needed = row.seeds_needed_holm or 0
    if needed > len(row.seeds):
        return f"Resolving {effect} would take about {needed:,} seeds."
    return f"At this spread, these seeds would usually resolve {effect}."


def _reservations(comparison: Comparison, row: Row) -> Iterator[str]:
    assert comparison.baseline
    for variant in (row.variant, comparison.baseline):
        if variant.diverged:
            runs = len(variant.runs + variant.unreported)
            yield f"{variant.name} diverged in {len(variant.diverged)} of its {runs} runs."
    tested = sum(each.p_holm is not None for each in comparison.contenders)
    is_tested = row.p_holm is not None and verdict(comparison, row) != NOT_RESOLVED
    if is_tested and tested < len(comparison.contenders):
        yield (
            f"The correction covers only {tested} of {len(comparison.contenders)} rules, since the "
            "others have no test yet."
        )
    if mismatches := comparison.mismatches(row):
        pairs = "Some pairs" if row.seeds[1:] else "The two runs"
        yield f"{pairs} also differ in {', '.join(mismatches)}."
    if comparison.missing(row):
        yield "It lacks seeds that other rules have."
