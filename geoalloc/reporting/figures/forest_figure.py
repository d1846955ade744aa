"""The paper's Figure 3: each rule's paired difference, with its sizes side by side."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geoalloc.figures import plain_text, short_name, short_titles
from geoalloc.reference.figures import curve_style
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.notes import DIVERGED, MISMATCHED, UNSCORED, marks
from geoalloc.reporting.comparisons.verdicts import verdict

_LINE_INCHES = 0.27
MOST_LINES = 200  # text is slow to draw, and nobody reads more

_KEY: dict[str, dict[str, Any]] = {
    "mean": {"marker": "D", "markersize": 5, "linestyle": "none", "markerfacecolor": "white"},
    "95% t interval": {"linewidth": 3.5},
    "the paper's 1.96 interval": {"linewidth": 0.7, "alpha": 0.7},
    "one seed": {"marker": "o", "markersize": 3, "linestyle": "none", "alpha": 0.55},
}

_MARKS = {
    DIVERGED: "diverged runs are left out",
    MISMATCHED: "some pairs differ in more than the rule",
    UNSCORED: "finished runs without a score are left out",
}

_Line = tuple[float, int, Row]  # its height, the number of its comparison, and its row


@plain_text
def forest(comparisons: Sequence[Comparison]) -> Figure:
    lines = _lines(comparisons)
    bottom = lines[-1][0] + 0.9
    figure = Figure(figsize=(6.5, _LINE_INCHES * (bottom + 0.7)))
    axes = figure.add_axes((0, 0, 1, 1), ylim=(bottom, -0.7), yticks=[])
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)

    titles = short_titles(comparisons)
    margin: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for height, number, row in lines:
        axes.text(-0.01, height, short_name(comparisons[number], row), ha="right", **margin)
        # An interval can miss 0 and still not survive the correction, so the verdict stands by it.
        found = f"n = {len(row.seeds)}: {verdict(comparisons[number], row)}"
        seeds = found if row.paired else "no pairs"
        title, colour = titles[comparisons[number].id], curve_style(number)["color"]
        axes.text(1.01, height, f"{title}, {seeds}", color=colour, size="small", **margin)
    for number, comparison in enumerate(comparisons):
        own = [(height, row) for height, each, row in lines if each == number and row.paired]
        if own:
            _draw(axes, comparison, own, curve_style(number)["color"])

    axes.set_xlabel(_axis_label(comparisons))
    handles = [Line2D([], [], color="0.3", **style) for style in _KEY.values()]
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": len(_KEY)}
    axes.legend(handles, list(_KEY), frameon=False, fontsize="small", **place)
    return figure


def _axis_label(comparisons: Sequence[Comparison]) -> str:
    baselines = dict.fromkeys(each.baseline.name for each in comparisons if each.baseline)
    used = "".join(marks(each, row) for each in comparisons for row in each.contenders)
    metric = comparisons[0].metric
    difference = metric.axis(f"{metric.title} minus {' or '.join(baselines)}'s")
    side = "right" if metric.measure.higher_is_better else "left"
    lines = [difference + f"; {side} is better" * metric.has_direction]
    lines += [f"{mark} {note}" for mark, note in _MARKS.items() if mark in used]
    if (more := sum(len(each.contenders) for each in comparisons) - MOST_LINES) > 0:
        lines.append(f"{more:,} more rows are left out. Choose among them with size= or protocol=.")
    if filters := comparisons[0].filters:
        lines += textwrap.wrap(f"Only runs with {filters}", 90)
    return "\n".join(lines)


def _lines(comparisons: Sequence[Comparison]) -> list[_Line]:
    """Rule by rule from the top, with a gap between rules."""
    by_rule = defaultdict(list)
    members = ((number, row) for number, each in enumerate(comparisons) for row in each.contenders)
    for number, row in islice(members, MOST_LINES):
        by_rule[row.name].append((number, row))
    lines: list[_Line] = []
    for gaps, rule in enumerate(sorted(by_rule)):
        for member in by_rule[rule]:
            lines.append((len(lines) + 0.5 * gaps, *member))
    return lines


def _draw(axes: Axes, comparison: Comparison, rows: list[tuple[float, Row]], colour: str) -> None:
    means = [(height, row.paired) for height, row in rows if row.paired]
    spread: list[tuple[float, Any]] = [(height, each) for height, each in means if each.delta_sd]
    t = [[(each.t_low, height), (each.t_high, height)] for height, each in spread]
    # Thin and to one side: with few seeds it is too narrow, and no verdict rests on it.
    normal = [[(each.normal_low, y - 0.27), (each.normal_high, y - 0.27)] for y, each in spread]
    for key, bars in (("95% t interval", t), ("the paper's 1.96 interval", normal)):
        axes.add_collection(LineCollection(bars, color=colour, **_KEY[key]))
    points = {
        "mean": [(each.delta, height) for height, each in means],
        # Below the bars, which would hide them.
        "one seed": [(x, height + 0.33) for height, row in rows for x in comparison.deltas(row)],
    }
    for key, places in points.items():
        axes.plot([x for x, _ in places], [y for _, y in places], color=colour, **_KEY[key])
