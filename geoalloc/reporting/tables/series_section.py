"""A series of protocols in words and tables."""

from collections.abc import Iterator

from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.comparisons.notes import marked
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
    "data.validation_source",
    "data.separator",
    "data.document_chars",
}


def series_section(series: Series) -> Section:
    levels = [level for own in series.levels.values() for level in own]
    metric, lead = series.metric, series.lead
    headings = (f"rule at {series.setting.name}", "n", metric.heading, "sd", "Δ", "95% t interval")
    width = len(headings) if any(each.row.paired for each in levels) else 4
    tables = [Table(headings[:width], [_cells(each)[:width] for each in levels], _MOST_PRINTED)]
    sentences, notes = list(_rates(series)), list(_notes(series))
    if worths := _worths(series, levels):
        tables.append(Table((headings[0], "worth", "95% interval", ""), worths, _MOST_PRINTED))
        sentences.append(
            f"Worth is the extra compute with which {lead} would reach the rule's {metric.noun}. "
            f"It takes {lead}'s own {_plural(metric)} as exact, and as straight in log(budget)."
        )
    elif series.setting is BUDGET and width == len(headings) and metric.improves_with_training:
        improves = "rises" if metric.measure.higher_is_better else "falls"
        sentences.append(
            f"No Δ is stated as compute: that takes a baseline whose {metric.noun} {improves} from "
            "each budget to the next."
        )
    return Section(series.title, sentences, tables, notes)


def _plural(metric: Metric) -> str:
    return "losses" if metric.noun == "loss" else "scores"


def _name(level: Level) -> str:
    return f"{marked(level.point.comparison, level.row)} at {level.point.label}"


def _cells(level: Level) -> list[str]:
    metric, against = level.point.comparison.metric, ["", ""]
    if paired := level.row.paired:
        signed = metric.signed
        against = [format(paired.delta, signed), interval(paired.t_low, paired.t_high, signed)]
    return [
        _name(level),
        str(len(level.scores)),
        number(level.mean, metric.spec),
        number(level.sd, metric.spec),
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
    key, lead, metric = series.setting.name, series.lead, series.metric
    if not (found := best_rate(series, lead)):
        return
    best, what = found.best, "a loss" if metric.noun == "loss" else f"a mean {metric.noun}"
    yield (
        f"The best rate for {lead} is {key}={best.point.label}, with {what} of "
        f"{best.mean:{metric.spec}}.{_margin(found, metric)}"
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


def _margin(found: BestRate, metric: Metric) -> str:
    best, second = found.best, found.runner_up
    if not second:
        return " Every other rate diverged."
    gap = abs((second.mean or 0) - (best.mean or 0))
    spread = (
        "one seed gives no sd"
        if best.sd is None
        else f"the sd over seeds is {best.sd:{metric.spec}}"
    )
    return f" The next best, {second.point.label}, is {gap:{metric.spec}} {metric.worse}; {spread}."


def _notes(series: Series) -> Iterator[str]:
    if series.also:
        yield f"Along with the {series.setting.name}, these differ: {', '.join(series.also)}."
    metric, changed = series.metric, {series.setting.name, *series.also}
    if metric.kind == "validation" and (series.setting is CORPUS or changed & _OTHER_TOKENS):
        yield "These losses are measured on different tokens, so compare only the deltas."
    elif metric.in_nats and (series.setting is CORPUS or changed & _OTHER_TOKENS):
        yield "These runs may cut the text into different tokens, so compare their bits_per_byte."
    fewer, unlike = [], []
    for name, levels in series.levels.items():
        if len({tuple(each.scores) for each in levels if each.scores}) > 1:
            unlike.append(name)
        elif any(len(each.scores) < len(each.row.variant.scores) for each in levels):
            fewer.append(name)
    plural = _plural(metric)
    if fewer:
        yield f"The {plural} of {listed(fewer)} are over the seeds that all these protocols share."
    if unlike:
        yield f"The {plural} of {listed(unlike)} are over other seeds in some protocols."
    if any(each.row.variant.diverged for levels in series.levels.values() for each in levels):
        yield "† A run diverged. The figures leave it out."
    if any(each.row.variant.unscored for levels in series.levels.values() for each in levels):
        yield "? A finished run has no score. The figures leave it out."
