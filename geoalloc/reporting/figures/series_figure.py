"""Score and delta against the setting in which protocols differ, a row for each series."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geoalloc.figures import plain_text, stack
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.comparisons.readings import best_rate
from geoalloc.reporting.comparisons.series import Series
from geoalloc.reporting.figures.sweep_figures import BASELINE, loss_axes, rule_styles, side_legend

MOST_SERIES = 6  # each has three panels
_MOST_TICKS = 12
_MOST_NAMED = 18  # in a legend, which must not reach the next row
_POINT: dict[str, Any] = {"marker": "o", "markersize": 4}


@plain_text
def across_protocols(series: Sequence[Series], curves: dict[str, list[Curve]]) -> Figure:
    """`curves` are those of the loss, by the comparison's id."""
    styles = rule_styles([point.comparison for each in series for point in each.points])
    figure, rows = stack([3.0] * len(series), width=12, most=MOST_SERIES, gap=1.5)
    for row, each in zip(rows, series, strict=False):
        row.set_axis_off()
        row.set_title(textwrap.shorten(each.title, 130), fontsize="medium", loc="left")
        last, left = row.inset_axes((0, 0, 0.27, 1)), 0.45
        _scores(last, each, styles)
        legend = list(last.lines[: len(each.levels)])
        if any(level.row.paired for levels in each.levels.values() for level in levels):
            last, left = row.inset_axes((0.35, 0, 0.27, 1)), 0.86
            _deltas(last, each, styles)
        side_legend(last, list(each.levels), legend, _MOST_NAMED)
        own = {
            point.label: curve
            for point in each.points
            for curve in curves.get(point.comparison.id, ())
            if curve.row.name == each.lead
        }
        if own:
            _curves(row.inset_axes((left, 0, 0.27, 1)), each, own)
    return figure


def _places(axes: Axes, series: Series) -> dict[str, float]:
    """Lay out the setting's axis, and return each label's place on it."""
    places = {
        point.label: index if point.value is None else point.value
        for index, point in enumerate(series.points)
    }
    spots = np.array(list(places.values()), dtype=float)
    if spots.min() > 0:
        axes.set_xscale("log")
        spots = np.log(spots)
    axes.minorticks_off()
    slots = np.round(_MOST_TICKS * (spots - spots[0]) / (np.ptp(spots) or 1))
    shown = list(dict(zip(slots, places, strict=True)).values())  # one label in each slot
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks([places[label] for label in shown], shown, fontsize="small", **slant)
    axes.set_xlabel(series.setting.name)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    return places


def _scores(axes: Axes, series: Series, styles: dict[str, dict[str, Any]]) -> None:
    places = _places(axes, series)
    for name, levels in series.levels.items():
        means = [np.nan if each.mean is None else each.mean for each in levels]
        style = styles.get(name, BASELINE) | _POINT
        axes.plot([places[each.point.label] for each in levels], means, **style)
    for level in series.levels[series.lead]:
        x, seeds = places[level.point.label], list(level.scores.values())
        axes.plot([x] * len(seeds), seeds, ".", color="0.5", markersize=3)
        if level.row.variant.diverged:
            top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "center"}
            axes.text(x, 1, "diverged", fontsize="small", rotation=90, va="top", **top)
    if found := best_rate(series, series.lead):
        at = (places[found.best.point.label], found.best.mean or 0)
        axes.plot(*at, "*", color="black", markerfacecolor="gold", markersize=14)
    axes.set_ylabel(series.metric.axis(series.metric.title))


def _deltas(axes: Axes, series: Series, styles: dict[str, dict[str, Any]]) -> None:
    places = _places(axes, series)
    for name, levels in series.levels.items():
        pairs = [(places[each.point.label], p) for each in levels if (p := each.row.paired)]
        style = styles.get(name, BASELINE)
        axes.plot([x for x, _ in pairs], [p.delta for _, p in pairs], **style | _POINT)
        if bars := [(x, p.t_low, p.t_high) for x, p in pairs if p.t_low is not None]:
            axes.vlines(*zip(*bars, strict=True), color=style["color"], linewidth=2.5, alpha=0.5)
    axes.axhline(0, **BASELINE)
    axes.set_ylabel(series.metric.axis("paired Δ and 95% t interval"))


def _curves(axes: Axes, series: Series, curves: dict[str, Curve]) -> None:
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(curves)))
    for curve, colour in zip(curves.values(), colours, strict=True):
        axes.plot(curve.tokens, curve.mean, color=colour, marker="o", markersize=2.5)
    loss_axes(axes, f"validation loss of {series.lead} (nats)")
    side_legend(axes, list(curves), most=_MOST_NAMED)
