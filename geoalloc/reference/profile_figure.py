"""The paper's Figure 2: each kind of work over depth, for one model or several."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geoalloc.allocation.measurements import Profile, Quantities
from geoalloc.allocation.widths import relative_depth
from geoalloc.geometry.spaces import SPACES
from geoalloc.reporting.labels import profile_labels

_STATISTICS = {"shift": "Shift", "gromov": "Gromov-Wasserstein", "topo": "Topological"}
_SPACES = {"raw": "raw", "sphere": "spherical", "hyper": "hyperbolic"}


def profile_grid(profiles: Sequence[Profile]) -> Figure:
    """Statistics by spaces, with a user's own statistics in further rows."""
    own = sorted({name for profile in profiles for name in profile.work} - _STATISTICS.keys())
    panels = [(statistic, space) for statistic in _STATISTICS for space in SPACES]
    panels += [(name, "raw") for name in own]
    rows = -(-len(panels) // len(SPACES))
    labels = [textwrap.fill(label, 110) for label in profile_labels(profiles)]
    legend_lines = sum(label.count("\n") + 1 for label in labels)

    figure = Figure(figsize=(10.5, 2.5 * rows + 0.5 + 0.2 * legend_lines), layout="constrained")
    figure.suptitle("Work by depth, scaled to unit mean. Bands: ± 1 standard error over clouds.")
    for index, (statistic, space) in enumerate(panels):
        axes = figure.add_subplot(rows, len(SPACES), index + 1)
        title = statistic if statistic in own else f"{_STATISTICS[statistic]}, {_SPACES[space]}"
        for number, profile in enumerate(profiles):
            _draw_curve(axes, profile, statistic, space, curve_style(number))
        axes.set_title(title + _choose_scale(axes), fontsize="medium", parse_math=False)
        axes.axhline(1, color="0.8", linewidth=0.8, zorder=0)
        axes.set_xlim(0, 1.02)
        axes.spines[["top", "right"]].set_visible(False)
        if index % len(SPACES) == 0:
            axes.set_ylabel("work / mean work")
        if index >= len(panels) - len(SPACES):
            axes.set_xlabel("relative depth, l / L")

    handles = [Line2D([], [], **curve_style(number)) for number in range(len(profiles))]
    legend = figure.legend(handles, labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _choose_scale(axes: Axes) -> str:
    """Return a note for the title. One layer's Gromov work can be thousands of times another's."""
    values = [value for line in axes.lines for value in np.asarray(line.get_ydata())]
    if values and 0 < 100 * min(values) < max(values):
        axes.set(yscale="log", ylim=(min(values) / 2, max(values) * 2))
        return " (log scale)"
    axes.set_ylim(bottom=0)
    return ""


def curve_style(number: int) -> dict[str, Any]:
    lap, colour = divmod(number, 10)
    line = ("-", "--", ":", "-.")[lap % 4]
    return {
        "color": colormaps["tab10"](colour),
        "linestyle": line,
        "marker": "o",
        "markersize": 2.5,
    }


def _draw_curve(
    axes: Axes, profile: Profile, statistic: str, space: str, style: dict[str, Any]
) -> None:
    if space not in profile.work.get(statistic, ()):
        return
    work = np.asarray(profile.work[statistic][space])
    depth, scale = relative_depth(work.size), work.mean() or 1
    axes.plot(depth, work / scale, linewidth=1.4, **style)
    errors = (profile.standard_error or Quantities()).work.get(statistic, {})
    if space in errors:
        low, high = (work - errors[space]) / scale, (work + errors[space]) / scale
        axes.fill_between(depth, low, high, color=style["color"], alpha=0.2, linewidth=0)
