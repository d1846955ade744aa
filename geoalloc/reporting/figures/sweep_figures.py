"""The widths by depth, and losses and deltas over training, in a panel for each protocol."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from geoalloc.figures import plain_text, short_name, short_titles, stack
from geoalloc.reference.figures import curve_style
from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve

BASELINE: dict[str, Any] = {"color": "0.3", "linewidth": 1, "linestyle": "--"}
_PANEL_INCHES = 2.6
_MOST_NAMED = 40  # in a legend; beyond that the line styles repeat


@plain_text
def widths_by_depth(comparisons: Sequence[Comparison]) -> Figure:
    """Protocols of one size that ran the same widths share a panel."""
    groups: dict[Any, list[Comparison]] = {}
    for each in comparisons:
        groups.setdefault((each.size, *(row.variant.id for row in each.rows)), []).append(each)
    titles, styles = short_titles(comparisons), rule_styles(comparisons)
    figure, panels = _stack([len(group[0].rows) for group in groups.values()])
    for axes, (first, *others) in zip(panels, groups.values(), strict=False):
        for row in first.rows:
            widths = row.variant.identity.widths
            style = BASELINE if row.variant is first.baseline else styles[row.name]
            axes.plot(np.arange(len(widths)) + 1, widths, **style)
        axes.set(xlabel="layer", ylabel="FFN width", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        shared = f", and {len(others)} more of its protocols" if others else ""
        _label(axes, titles[first.id] + shared, [short_name(first, row) for row in first.rows])
    return figure


def deltas_over_training(
    comparisons: Sequence[Comparison], curves: dict[str, list[Curve]]
) -> Figure:
    return _over_training(comparisons, curves, paired=True)


def losses_over_training(
    comparisons: Sequence[Comparison], curves: dict[str, list[Curve]]
) -> Figure:
    return _over_training(comparisons, curves, paired=False)


@plain_text
def _over_training(
    comparisons: Sequence[Comparison], curves: dict[str, list[Curve]], *, paired: bool
) -> Figure:
    """Absolute losses get no band: seeds move all rules alike, so it would hide what pairs show."""
    titles, styles = short_titles(comparisons), rule_styles(comparisons)
    shown = [each for each in comparisons if curves[each.id]]
    figure, panels = _stack([len(curves[each.id]) for each in shown])
    for axes, comparison in zip(panels, shown, strict=False):
        for curve in curves[comparison.id]:
            is_baseline = curve.row.variant is comparison.baseline
            style = BASELINE | {"marker": "."} if is_baseline else styles[curve.row.name]
            axes.plot(curve.tokens, curve.mean, **style)
            if paired and (margin := curve.margin) is not None:
                band = (curve.tokens, curve.mean - margin, curve.mean + margin)
                axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)
        names = [short_name(comparison, each.row) for each in curves[comparison.id]]
        title, label = f"{titles[comparison.id]}: mean over seeds", "validation loss"
        if paired:
            axes.axhline(0, **BASELINE)
            title += ", and its 95% t interval"
            label = f"loss minus {comparison.rows[0].name}'s"
        _label(axes, title, names)
        loss_axes(axes, f"{label} (nats)")
    return figure


def loss_axes(axes: Axes, label: str) -> None:
    axes.set(xlabel="tokens", ylabel=label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def rule_styles(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Any]]:
    """A name looks the same in every panel of both figures."""
    named = (each.contenders if each.baseline else each.rows for each in comparisons)
    names = sorted({row.name for rows in named for row in rows})
    return {name: curve_style(number) | {"linewidth": 1.4} for number, name in enumerate(names)}


def _stack(legend_lines: Sequence[int]) -> tuple[Figure, list[Axes]]:
    """Panels one above the other, each as tall as its legend needs."""
    return stack([max(_PANEL_INCHES, 0.19 * min(lines, _MOST_NAMED)) for lines in legend_lines])


def _label(axes: Axes, title: str, names: list[str]) -> None:
    axes.set_title(title, fontsize="medium", loc="left")
    side_legend(axes, names)


def side_legend(
    axes: Axes, names: list[str], lines: Sequence[Line2D] = (), most: int = _MOST_NAMED
) -> None:
    """`names` are those of `lines`, or else of the first lines that were drawn."""
    axes.spines[["top", "right"]].set_visible(False)
    shown = names[:most]
    title = f"{len(shown)} of {len(names)}" if len(shown) < len(names) else None
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    handles = list(lines or axes.lines)[: len(shown)]
    axes.legend(handles, shown, title=title, frameon=False, fontsize="small", **place)
