"""The widths by depth and the paired difference over training, in a panel for each protocol."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.figures.drawing import plain_text, short_name, short_titles
from geoalloc.reporting.figures.profile_figure import curve_style

MOST_PANELS = 12  # panels are slow to draw, and nobody reads more

_BASELINE: dict[str, Any] = {"color": "0.3", "linewidth": 1, "linestyle": "--"}
_PANEL_INCHES, _GAP_INCHES = 2.6, 0.95


@plain_text
def widths_by_depth(comparisons: Sequence[Comparison]) -> Figure:
    """Protocols of one size that ran the same widths share a panel."""
    groups: dict[Any, list[Comparison]] = {}
    for each in comparisons:
        groups.setdefault((each.size, *(row.variant.id for row in each.rows)), []).append(each)
    titles, styles = short_titles(comparisons), _styles(comparisons)
    figure, panels = _stack([len(group[0].rows) for group in groups.values()])
    for axes, (first, *others) in zip(panels, groups.values(), strict=False):
        for row in first.rows:
            widths = row.variant.identity.widths
            style = _BASELINE if row.variant is first.baseline else styles[row.name]
            axes.plot(np.arange(len(widths)) + 1, widths, **style)
        axes.set(xlabel="layer", ylabel="FFN width", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        shared = f", and {len(others)} more of its protocols" if others else ""
        _label(axes, titles[first.id] + shared, [short_name(first, row) for row in first.rows])
    return figure


@plain_text
def deltas_over_training(
    comparisons: Sequence[Comparison], curves: dict[str, list[Curve]]
) -> Figure:
    titles, styles = short_titles(comparisons), _styles(comparisons)
    shown = [each for each in comparisons if curves[each.id]]
    figure, panels = _stack([len(curves[each.id]) for each in shown])
    for axes, comparison in zip(panels, shown, strict=False):
        for curve in curves[comparison.id]:
            style = styles[curve.row.name]
            axes.plot(curve.tokens, curve.mean, **style)
            if (error := curve.standard_error) is not None:
                band = (curve.tokens, curve.mean - error, curve.mean + error)
                axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)
        names = [short_name(comparison, each.row) for each in curves[comparison.id]]
        _label(axes, f"{titles[comparison.id]}: mean over seeds, ± 1 standard error", names)
        axes.axhline(0, **_BASELINE)
        axes.set(xlabel="tokens", ylabel=f"loss minus {comparison.rows[0].name}'s (nats)")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _styles(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Any]]:
    """A name looks the same in every panel of both figures."""
    named = (each.contenders if each.baseline else each.rows for each in comparisons)
    names = sorted({row.name for rows in named for row in rows})
    return {name: curve_style(number) | {"linewidth": 1.4} for number, name in enumerate(names)}


def _stack(legend_lines: Sequence[int]) -> tuple[Figure, list[Axes]]:
    """Panels one above the other, each as tall as its legend needs."""
    heights = [min(max(_PANEL_INCHES, 0.19 * lines), 30) for lines in legend_lines[:MOST_PANELS]]
    total = sum(heights) + _GAP_INCHES * (len(heights) - 1)
    figure, panels, top = Figure(figsize=(6.5, total)), [], total
    for height in heights:
        panels.append(figure.add_axes((0, (top - height) / total, 1, height / total)))
        top -= height + _GAP_INCHES
    if left_out := len(legend_lines) - len(heights):
        note = f"{left_out} more panels are left out. Choose among them with size= or protocol=."
        figure.text(0, 1 + 0.45 / total, note, weight="bold")
    return figure, panels


def _label(axes: Axes, title: str, names: list[str]) -> None:
    axes.set_title(title, fontsize="medium", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    axes.legend(list(axes.lines), names, frameon=False, fontsize="small", **place)
