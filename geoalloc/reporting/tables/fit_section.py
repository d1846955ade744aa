"""The pooled fit in words and tables."""

from collections.abc import Iterator

from geoalloc.reporting.comparisons.causes import differences
from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.comparisons.notes import marked
from geoalloc.reporting.comparisons.pooled import Placed, PooledFit, is_scaled
from geoalloc.reporting.tables.section import Section, Table, interval, listed, number, p_cell
from geoalloc.stats.paired import ALPHA
from geoalloc.stats.surface import FTest, Surface

OUTSIDE = "‡"
_MOST_PRINTED = 12  # of the untrained rules, of which each profile gives a score
# What lowers the metric, if the term's slope is below 0 and if it is above.
_DIRECTIONS = {
    "tilt": ("wider late layers", "wider early layers"),
    "bow": ("wider ends", "a wider middle"),
    "unevenness": ("more uneven widths", "more even widths"),
}


def fit_legend(metric: Metric) -> str:
    return (
        f"The pooled fit is {metric.noun} = seed effect + b1 × tilt + b2 × bow + b3 × unevenness. "
        "Tilt above 0 is wider late, bow above 0 is wider at both ends, and unevenness is any "
        "departure from equal widths. Share is the part of a rule's unevenness that tilt and bow "
        "hold: where it is low, the fit knows little of the rule. The fit's intervals are not "
        "corrected for the number of rules."
    )


def fit_status(surface: Surface) -> str:
    if surface.rejected:
        return "rejected"
    return "fitted" if surface.usable else "undetermined"


def fit_section(fit: PooledFit) -> Section | None:
    """None where only one set of widths was trained."""
    surface, metric = fit.surface, fit.comparison.metric
    if not surface or len(fit.trained) < 2:
        return None
    title, sentences = "The pooled fit", [finding(surface, metric)]
    if not surface.usable:
        return Section(title, sentences)
    sentences += _left_out(fit)
    tables = [_terms(surface, metric), _trained(fit), *([_untrained(fit)] if fit.untrained else [])]
    return Section(title, [*sentences, _adequacy(surface, metric)], tables, list(_notes(fit)))


def finding(surface: Surface, metric: Metric) -> str:
    none = "so there is no fitted verdict"
    if surface.rejected:
        assert surface.lack_of_fit
        return (
            f"The fit is rejected, {none}: the rules differ in ways that tilt, bow and unevenness "
            f"do not describe (lack of fit: {_test(surface.lack_of_fit)})."
        )
    if surface.undetermined:
        return (
            f"These runs cannot determine {listed(surface.undetermined, 'or')}, {none}. That takes "
            "three layers or more, and four shapes or more that share seeds and differ in both "
            "tilt and bow."
        )
    if not (test := surface.shape_matters):
        return f"The runs leave no scatter by which to judge the fit, {none}. Train more seeds."
    runs = f"Fitted together, {surface.runs:,} runs of {surface.shapes:,} shapes"
    if test.p_value >= ALPHA:
        return f"{runs} do not resolve whether shape matters ({_test(test)})."
    helps = [
        _DIRECTIONS[name][metric.sign * term.value > 0]
        for name, term in surface.terms.items()
        if term and term.p_value is not None and term.p_value < ALPHA
    ]
    how = "no one term is resolved alone"
    if helps:
        how = f"the {metric.noun} is {metric.better} with {listed(helps)}"
    return f"{runs} show that shape matters ({_test(test)}): {how}."


def _adequacy(surface: Surface, metric: Metric) -> str:
    sd = metric.amount(surface.residual_sd or 0, ".4g")
    scatter = f"The residual sd is {sd}, on {surface.df:,} degrees of freedom."
    if surface.lack_of_fit:
        return f"No lack of fit is found ({_test(surface.lack_of_fit)}). {scatter}"
    return f"Lack of fit cannot be tested: that takes five shapes, and seeds to spare. {scatter}"


def _test(test: FTest) -> str:
    digits = 2 if test.statistic >= 1 else 3
    return f"F({test.df}, {test.residual_df}) = {test.statistic:.{digits}f}, p = {test.p_value:.2g}"


def _terms(surface: Surface, metric: Metric) -> Table:
    cells = [
        [
            name,
            *(number(term.value, metric.signed), number(term.se, metric.spec)),
            *(interval(term.t_low, term.t_high, metric.signed), p_cell(term.p_value)),
        ]
        for name, term in surface.terms.items()
        if term
    ]
    return Table(("term", "estimate", "se", "95% t interval", "p"), cells)


def _trained(fit: PooledFit) -> Table:
    cells, signed = [], fit.comparison.metric.signed
    for row in fit.comparison.rows:
        placed = fit.trained[row.name]
        name, *place, delta, limits = _cells(marked(fit.comparison, row), placed, signed)
        paired = format(row.paired.delta, signed) if row.paired else "-"
        if row.name == fit.against:
            paired, delta, limits = "", "", "baseline"
        cells.append([name, *place, paired, delta, limits])
    return Table(("rule", "tilt", "bow", "share", "paired Δ", "fitted Δ", "95% t interval"), cells)


def _untrained(fit: PooledFit) -> Table:
    signed = fit.comparison.metric.signed
    cells = [_cells(fit.name_of(rule), placed, signed) for rule, placed in fit.untrained]
    headings = ("not trained", "tilt", "bow", "share", "predicted Δ", "95% t interval")
    return Table(headings, cells, _MOST_PRINTED)


def _cells(name: str, placed: Placed, signed: str) -> list[str]:
    point, delta = placed.point, placed.delta
    return [
        name + OUTSIDE * bool(placed.outside),
        *(number(point.tilt, "+z.2f"), number(point.bow, "+z.2f"), number(point.share, ".0%")),
        format(delta.value, signed) if delta else "-",
        interval(delta.t_low, delta.t_high, signed) if delta else "-",
    ]


def _notes(fit: PooledFit) -> Iterator[str]:
    if fit.against not in fit.trained:
        yield f"Fitted deltas are against {fit.against}, since the baseline is not in the fit."
    if len(fit.references) == 1:
        yield f"The reference for the untrained rules is {min(fit.references)}."
    if any(each.outside for each in (*fit.trained.values(), *(p for _, p in fit.untrained))):
        yield f"{OUTSIDE} lies outside the explored region, so its figure is an extrapolation."
    if fit.comparison.searches:
        yield "This fit includes a search's runs. It does not replace that search's verdict."


def _left_out(fit: PooledFit) -> Iterator[str]:
    rows = fit.comparison.rows
    if scaled := [row.name for row in rows if is_scaled(row)]:
        yield f"Runs under train.width_scaling stay out of the fit: {', '.join(scaled)}."
    if diverged := [row.name for row in rows if row.variant.diverged and not is_scaled(row)]:
        yield f"The fit leaves out diverged runs, which flatters {listed(diverged)}."
    if unscored := [row.name for row in rows if row.variant.unscored and not is_scaled(row)]:
        yield f"The fit lacks the runs of {listed(unscored)} that have no score."
    if keys := {key for pairs in fit.comparison.pairs for key in differences(pairs)}:
        yield f"Some runs of one seed also differ in {listed(sorted(keys))}."
