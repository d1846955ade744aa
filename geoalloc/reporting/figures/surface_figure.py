"""The fit over tilt and bow, with each rule in its place, in a panel for each protocol."""

from collections.abc import Sequence
from string import ascii_letters
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Polygon
from matplotlib.ticker import MaxNLocator

from geoalloc.figures import plain_text, short_titles, stack
from geoalloc.reporting.comparisons.notes import marked
from geoalloc.reporting.comparisons.pooled import Placed, PooledFit, is_scaled
from geoalloc.reporting.figures.label_places import NEAR, Point, label_places

MOST_MAPS = 6
_INCHES = 5.0
_LETTER_SIZE = 8.5

_RULE: dict[str, Any] = {"linestyle": "none", "color": "black", "markersize": 5}
_STYLES: dict[str, dict[str, Any]] = {
    "trained": {"marker": "o", "zorder": 2.1, **_RULE},  # above an untrained rule at its place
    "not trained": {"marker": "o", "markerfacecolor": "white", **_RULE},
    "not trained, and outside": {"marker": "x", **_RULE},
    "a search's choice": {
        **_RULE,
        "marker": "*",
        "markerfacecolor": "gold",
        "markersize": 14,
        "zorder": 2.2,
    },
}
_EDGE: dict[str, Any] = {"color": "0.2", "linewidth": 1, "linestyle": "--"}
_LEADER = {"arrowstyle": "-", "color": "0.4", "linewidth": 0.5, "shrinkA": 0}

_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class _Mark(NamedTuple):
    name: str
    reference: str  # of an untrained rule that needs one
    style: str
    placed: Placed


@plain_text
def surface_maps(fits: Sequence[PooledFit]) -> Figure:
    """Of the usable fits, of which there must be one."""
    titles = short_titles([fit.comparison for fit in fits])
    usable = [fit for fit in fits if fit.region]
    figure, panels = stack([_INCHES] * len(usable), width=_INCHES, most=MOST_MAPS)
    for axes, fit in zip(panels, usable, strict=False):
        marks = _marks(fit)
        reach = _reach(fit, marks)
        _contours(axes, fit, reach)
        _points(axes, fit, marks)
        _letters(axes, fit, marks, reach)
        axes.set(xlabel="tilt (above 0: wider late)", ylabel="bow (above 0: wider at both ends)")
        test = fit.surface and fit.surface.shape_matters
        p_value = f": the test that shape matters gives p = {test.p_value:.2g}" if test else ""
        axes.set_title(titles[fit.comparison.id] + p_value, fontsize="medium", loc="left")
    return figure


def _marks(fit: PooledFit) -> list[_Mark]:
    comparison = fit.comparison
    marks = [
        _Mark(marked(comparison, row), "", "trained", fit.trained[row.name])
        for row in comparison.rows
        if row.variant.scores and not is_scaled(row)
    ]
    for rule, placed in fit.untrained:
        style = "not trained, and outside" if placed.outside else "not trained"
        marks.append(_Mark(rule.allocation, rule.reference, style, placed))
    return marks


def _reach(fit: PooledFit, marks: list[_Mark]) -> float:
    """Half the map's width. Far extrapolations must not squeeze the explored region."""
    assert fit.region
    explored = max(fit.region.radius, np.abs(fit.region.corners).max())
    farthest = max(np.abs(placed.point[:2]).max() for *_, placed in marks)
    return 1.15 * float(np.clip(farthest, explored, 1.6 * explored))


def _contours(axes: Axes, fit: PooledFit, reach: float) -> None:
    """For shapes of tilt and bow alone, whose unevenness is tilt² + bow²."""
    assert fit.surface and fit.region
    tilt, bow = np.meshgrid(*[np.linspace(-reach, reach, 81)] * 2)
    delta = (np.stack([tilt, bow, tilt**2 + bow**2], axis=-1) - fit.origin) @ fit.surface.slopes
    limit = np.abs(delta).max() or 1
    levels = np.asarray(MaxNLocator(14, symmetric=True).tick_values(-limit, limit))
    metric = fit.comparison.metric
    blue_is_better = "RdBu" if metric.measure.higher_is_better else "RdBu_r"
    filled = axes.contourf(tilt, bow, delta, levels, cmap=blue_is_better, alpha=0.75)
    assert axes.figure
    label = metric.axis(f"fitted {metric.noun} minus that of {fit.against}")
    axes.figure.colorbar(filled, cax=axes.inset_axes((1.02, 0, 0.035, 1)), label=label)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach))
    edge = _EDGE | {"fill": False}
    # Rounding leaves a search's own shapes a little off its circle.
    if np.hypot(*fit.region.corners.T).max() > 1.05 * fit.region.radius:
        axes.add_patch(Polygon(fit.region.corners, **edge))
    if fit.region.radius:
        axes.add_patch(Circle((0, 0), fit.region.radius, **edge))


def _points(axes: Axes, fit: PooledFit, marks: list[_Mark]) -> None:
    places = {
        style: [mark.placed.point[:2] for mark in marks if mark.style == style] for style in _STYLES
    }
    chosen = (each for each in fit.comparison.searches if not each.is_uniform)
    places["a search's choice"] = [(each.tilt, each.bow) for each in chosen]
    key = {"explored region": Line2D([], [], **_EDGE)}
    for style, points in places.items():
        if points:
            (key[style],) = axes.plot(*zip(*points, strict=True), **_STYLES[style])
    below: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.1, -0.09), "ncols": 5}
    axes.legend(key.values(), key, frameon=False, fontsize="small", columnspacing=1, **below)


def _letters(axes: Axes, fit: PooledFit, marks: list[_Mark], reach: float) -> None:
    """Many rules are near-copies, so each gets a letter, and close ones share a label.

    With several references, a rule keeps its letter and a subscript tells them apart.
    """
    names = dict.fromkeys(mark.name for mark in marks)
    letters = dict(zip(names, ascii_letters, strict=False))
    references = sorted(fit.references) if len(fit.references) > 1 else []
    subscripts = {each: str(n).translate(_LOWERED) for n, each in enumerate(references, 1)}
    labels, off_the_map = dict[Point, list[str]](), []
    for mark in (mark for mark in marks if mark.name in letters):
        label = letters[mark.name] + subscripts.get(mark.reference, "")
        x, y = mark.placed.point[:2]
        if max(abs(x), abs(y)) > reach:
            off_the_map.append(label)
            continue
        near = (at for at in labels if np.hypot(at[0] - x, at[1] - y) < 0.03 * reach)
        labels.setdefault(next(near, (x, y)), []).append(label)
    _write(axes, {at: ",".join(shared) for at, shared in labels.items()}, marks, reach)
    key = [f"{letter}:  {name[:60]}" for name, letter in letters.items()]
    if more := len(names) - len(letters):
        key.append(f"and {more} more, in the tables")
    key += [f"subscript {n}:  from {each[:60]}" for n, each in enumerate(references, 1)]
    if off_the_map:
        key += wrap(f"Off the map: {', '.join(off_the_map)}", 36)
    size = min(8.5, 290 / len(key))
    axes.text(1.26, 1, "\n".join(key), transform=axes.transAxes, va="top", fontsize=size)


def _write(axes: Axes, labels: dict[Point, str], marks: list[_Mark], reach: float) -> None:
    """A label that had to move away from its point gets a line back to it."""
    scale = 36 * _INCHES / reach
    places = label_places(
        [(text, (x * scale, y * scale)) for (x, y), text in labels.items()],
        [(mark.placed.point[0] * scale, mark.placed.point[1] * scale) for mark in marks],
        _LETTER_SIZE,
        reach * scale,
    )
    style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": _LETTER_SIZE}
    for (at, text), (offset, gap) in zip(labels.items(), places, strict=True):
        line = _LEADER if gap > NEAR else None
        axes.annotate(text, at, offset, textcoords="offset points", arrowprops=line, **style)
