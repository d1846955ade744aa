"""A series of protocols in words and tables."""

from collections.abc import Iterator

from geoalloc.reporting.comparisons.caveats import marked
from geoalloc.reporting.comparisons.readings import BestRate, baseline_curve, best_rate, worth
from geoalloc.reporting.comparisons.series import BUDGET, CORPUS, Level, Series
from geoalloc.reporting.tables.section import Section, Table, interval, listed, number

_MOST_PRINTED = 40
_OTHER_TOKENS = {
    "size.tokenizer",
    "size.context",
    "train.val_tokens",
    "data.seed",
    "data.validation_share",
}


def series_section(series: Series) -> Section:
    levels = [level for own in series.levels.values() for level in own]
    headings = (f"rule at {series.setting.name}", "n", "loss", "sd", "Δ", "95% t interval")
    width = len(headings) if any(each.row.paired for each in levels) else 4
    tables = [Table(headings[:width], [_cells(each)[:width] for each in levels], _MOST_PRINTED)]
    sentences, notes = list(_rates(series)), list(_notes(series))
    if worths := _worths(series, levels):
        tables.append(Table((headings[0], "worth", "95% interval", ""), worths, _MOST_PRINTED))
        sentences.append(
            f"Worth is the extra compute with which {series.lead} would reach the rule's loss. It "
            f"takes {series.lead}'s own losses as exact, and as straight in log(budget)."
        )
    elif series.setting is BUDGET and width == len(headings):
        sentences.append(
            "No Δ is stated as compute: that takes a baseline whose loss falls from each budget "
            "to the next."
        )
    return Section(series.title, sentences, tables, notes)


def _name(level: Level) -> str:
    return f"{marked(level.point.comparison, level.row)} at {level.point.label}"


def _cells(level: Level) -> list[str]:
    paired = level.row.paired
    against = (
        [f"{paired.delta:+.4f}", interval(paired.t_low, paired.t_high)] if paired else ["", ""]
    )
    return [
        _name(level),
        str(len(level.losses)),
        number(level.loss),
        number(level.loss_sd),
        *against,
    ]


def _worths(series: Series, levels: list[Level]) -> list[list[str]]:
    curve = baseline_curve(series)
    return [
        [
            _name(level),
            number(found.share, "+.1%"),
            interval(found.low, found.high, "+.1%"),
            "extrapolated" * found.extrapolated,
        ]
        for level in levels
        if (found := worth(curve, level))
    ]


def _rates(series: Series) -> Iterator[str]:
    key, lead = series.setting.name, series.lead
    if not (found := best_rate(series, lead)):
        return
    best = found.best
    yield (
        f"The best rate for {lead} is {key}={best.point.label}, with a loss of "
        f"{best.loss:.4f}.{_margin(found)}"
    )
    if found.end:
        further = {"lowest": "lower", "highest": "higher"}[found.end]
        yield (
            f"Warning: that is the {found.end} rate with a result, so a {further} one may be "
            "better. Extend the sweep."
        )
    others = {name: best_rate(series, name) for name in series.levels}
    if differing := [
        f"{name} at {other.best.point.label}"
        for name, other in others.items()
        if other and other.best.point is not best.point
    ]:
        yield f"Some rules do best at another rate: {', '.join(differing)}."


def _margin(found: BestRate) -> str:
    best, second = found.best, found.runner_up
    if not second:
        return " Every other rate diverged."
    gap = (second.loss or 0) - (best.loss or 0)
    spread = (
        "one seed gives no sd"
        if best.loss_sd is None
        else f"the sd over seeds is {best.loss_sd:.4f}"
    )
    return f" The next best, {second.point.label}, is {gap:.4f} higher; {spread}."


def _notes(series: Series) -> Iterator[str]:
    if series.also:
        yield f"Along with the {series.setting.name}, these differ: {', '.join(series.also)}."
    if series.setting is CORPUS or {series.setting.name, *series.also} & _OTHER_TOKENS:
        yield "These losses are measured on different tokens, so compare only the deltas."
    fewer, unlike = [], []
    for name, levels in series.levels.items():
        if len({tuple(each.losses) for each in levels if each.losses}) > 1:
            unlike.append(name)
        elif any(len(each.losses) < len(each.row.variant.losses) for each in levels):
            fewer.append(name)
    if fewer:
        yield f"The losses of {listed(fewer)} are over the seeds that all these protocols share."
    if unlike:
        yield f"The losses of {listed(unlike)} are over other seeds in some protocols."
    if any(each.row.variant.diverged for levels in series.levels.values() for each in levels):
        yield "† A run diverged. The figures leave it out."
