"""The report's figures."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from pandas import DataFrame
from scipy.optimize import isotonic_regression
from scipy.special import stdtrit

from geoalloc.figures import MOST_PANELS, curve_style, plain_text, stack
from geoalloc.reporting.comparison import BETTER, MARKS, WORSE, Comparison, Row
from geoalloc.reporting.findings import MOST_MAPS, Findings
from geoalloc.reporting.fit import Fit
from geoalloc.reporting.series import Series, best_rows
from geoalloc.stats.paired import ALPHA

Style = dict[str, Any]

MOST_LINES = 100  # of the forest: text is slow to draw, and nobody reads more
_MOST_NAMED = 32  # in a legend, or beside a map
_MOST_BANDS = 3  # in a panel, for its best rules: more would hide the curves
_MOST_SERIES = 6
_MOST_TICKS = 12

_BASELINE: Style = {"color": "0.3", "linewidth": 1, "linestyle": "--"}
_IN_A_ROW: Style = {"ncols": 4, "frameon": False, "fontsize": "small", "columnspacing": 0.8}
_VERDICT_COLOURS = {BETTER: "#14589c", WORSE: "#b3261e"}
_FOREST: dict[str, Style] = {
    "mean": {"marker": "D", "markersize": 5, "linestyle": "none", "markerfacecolor": "white"},
    "95% interval": {"linewidth": 3.5},
    "the paper's interval": {"linewidth": 0.7, "alpha": 0.7},
    "one seed": {"marker": "o", "markersize": 2.5, "linestyle": "none", "alpha": 0.5},
}
_DOT: Style = {"linestyle": "none", "color": "black", "markersize": 5, "marker": "o"}
_MAP: dict[str, Style] = {
    "the fit's best": _DOT | {"marker": "*", "markersize": 19, "markerfacecolor": "gold"},
    "a search's choice": _DOT | {"marker": "D", "markersize": 10, "markerfacecolor": "limegreen"},
    "not trained": _DOT | {"markerfacecolor": "white"},
    "trained": _DOT,
}


def draw(findings: Findings) -> Iterator[tuple[str, Figure]]:
    """Each figure that the runs allow, with the name of its files."""
    comparisons, styles = findings.lead_first, rule_styles([*findings.answers])
    if any(each.has_pairs for each in comparisons):
        yield "forest", forest(comparisons)
    if scales := [each for each in findings.series if each.worths]:
        yield "worth", worth_by_compute(scales, styles)
    if findings.mapped:
        yield "surface", surface_maps({fit: findings.predictions[fit] for fit in findings.mapped})
    if findings.series:
        yield "across", across_protocols(findings.series, styles)
    if comparisons:
        yield "widths", widths_by_depth(comparisons, styles)
    for name, paired in (("delta_curves", True), ("loss_curves", False)):
        if figure := during_training(comparisons, styles, paired):
            yield name, figure


def rule_styles(comparisons: Sequence[Comparison]) -> dict[str, Style]:
    """A name looks the same in every panel of every figure."""
    styles: dict[str, Style] = {
        each.baseline: _BASELINE | {"marker": "."} for each in comparisons if each.baseline
    }
    rows = (row for each in comparisons for row in each.ranked or each.rows.values())
    for number, name in enumerate(dict.fromkeys(e.rule for e in rows if e.rule not in styles)):
        styles[name] = curve_style(number) | {"linewidth": 1.4}
    return styles


@plain_text
def forest(comparisons: Sequence[Comparison]) -> Figure:
    """The paper's Figure 3: each rule's Δ, best first, with its protocols side by side."""
    members = best_rows(comparisons, MOST_LINES)
    several = len({each for each, _ in members}) > 1
    gaps = {name: 0.5 * at * several for at, name in enumerate({e.rule: 0 for _, e in members})}
    lines = [(at + gaps[row.rule], each, row) for at, (each, row) in enumerate(members)]
    bottom = lines[-1][0] + 0.8
    figure = Figure(figsize=(3.6, (0.27 if len(lines) < 12 else 0.21) * (bottom + 0.7)))
    axes = figure.add_axes((0, 0, 1, 1), ylim=(bottom, -0.7), yticks=[], axisbelow=True)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.grid(axis="x", color="0.92")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    margin: Style = {"transform": axes.get_yaxis_transform(), "va": "center"}
    by_colour = defaultdict(list)
    for y, each, row in lines:
        # An interval can miss 0 and still not survive the correction, so the verdict stands by it.
        verdict = row.finding if row.n else "no pairs"
        colour = _VERDICT_COLOURS.get(verdict, "0.4")
        by_colour[colour].append((y, row))
        name = f"{row.marked} at {each.named.short}" if several else row.shown
        axes.text(-0.02, y, name, ha="right", **margin)
        axes.text(1.02, y, verdict, color=colour, size="small", **margin)
    for colour, rows in by_colour.items():
        _forest_rows(axes, rows, colour)
    axes.set_xlabel("\n".join(_forest_label(comparisons, [row for _, row in members])))
    handles = [Line2D([], [], color="0.3", **style) for style in _FOREST.values()]
    axes.legend(handles, [*_FOREST], loc="lower center", bbox_to_anchor=(0.5, 1), **_IN_A_ROW)
    return figure


def _forest_label(comparisons: Sequence[Comparison], rows: list[Row]) -> Iterator[str]:
    """The axis's name, and all that qualifies the figure when it is seen alone."""
    paired, metric = [each for each in comparisons if each.has_pairs], comparisons[0].metric
    baselines = " or ".join(dict.fromkeys(str(each.baseline) for each in paired))
    better = f"; {'right' if metric.sign < 0 else 'left'} is better" * metric.has_direction
    yield metric.with_unit(f"Δ against {baselines}{metric.in_title}") + better
    meanings = ("some runs diverged", "pairs differ in more than the rule", "some have no score")
    for (column, mark), meaning in zip(MARKS.items(), meanings, strict=True):
        if any(getattr(row, column) for row in rows):
            yield f"{mark} {meaning}"
    if more := sum(len(each.ranked) for each in paired) - len(rows):
        yield f"{more:,} more rows are left out. Choose with size= or protocol=."
    if filters := str(comparisons[0].config.only):
        yield from textwrap.wrap(f"Only runs with {filters}", 60)


def _forest_rows(axes: Axes, rows: list[tuple[float, Row]], colour: str) -> None:
    spread = [(y, row) for y, row in rows if row.delta_sd > 0]
    bars = {
        "95% interval": [[(row.t_low, y), (row.t_high, y)] for y, row in spread],
        # Thin and to one side: with few seeds it is too narrow, and no verdict rests on it.
        "the paper's interval": [
            [(e.normal_low, y - 0.27), (e.normal_high, y - 0.27)] for y, e in spread
        ],
    }
    for key, segments in bars.items():
        axes.add_collection(LineCollection(segments, color=colour, **_FOREST[key]))
    points = {
        "mean": [(row.delta, y) for y, row in rows],
        "one seed": [(delta, y + 0.3) for y, row in rows for delta in row.deltas],
    }
    for key, places in points.items():
        axes.plot([x for x, _ in places], [y for _, y in places], color=colour, **_FOREST[key])


@plain_text
def surface_maps(fits: dict[Fit, DataFrame]) -> Figure:
    """A map for each usable fit, which comes with its untrained rules."""
    figure, panels = stack([4.6] * len(fits), width=4.6, most=MOST_MAPS, gap=2)
    for axes, (fit, untrained) in zip(panels, fits.items(), strict=False):
        assert fit.region and fit.surface and fit.surface.shape_matters
        reach = 1.25 * fit.region.reach  # far extrapolations must not squeeze the explored region
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xlabel="tilt (above 0: wider late)")
        # The vertical axis is labelled inside the map, since the names take both margins.
        axes.tick_params("y", direction="in", pad=-5, labelsize="small", labelcolor="0.3")
        axes.yaxis.set_major_formatter(lambda bow, _: f"{bow:.2g}" if abs(bow) > 1e-9 else "")
        for label in axes.get_yticklabels():
            label.set_horizontalalignment("left")
        axes.annotate("↑ bow (above 0: wider at both ends)", (0.12, 0.96), xycoords="axes fraction")
        finding = "shape matters" if fit.shape_matters else "noise could give these colours"
        finding += f" (p = {fit.surface.shape_matters.p_value:.2g})"
        axes.set_title(f"{fit.comparison.named.short}: {finding}", fontsize="medium", loc="left")
        _colours(axes, fit, reach)
        _marks(axes, fit, untrained, reach)
    return figure


def _colours(axes: Axes, fit: Fit, reach: float) -> None:
    """For shapes of tilt and bow alone, whose unevenness is tilt² + bow²."""
    assert fit.surface and fit.region and axes.figure
    tilt, bow = np.meshgrid(*[np.linspace(-reach, reach, 81)] * 2)
    delta = (np.stack([tilt, bow, tilt**2 + bow**2], axis=-1) - fit.origin) @ fit.surface.slopes
    explored = delta[fit.region.holds(np.stack([tilt, bow], axis=-1))]
    # Losses often dwarf the gains, so each sign gets its own steps. A sliver gets one pale step.
    ends = [-explored.min(initial=0), explored.max(initial=0)]
    least, ticks = (max(ends) or np.abs(delta).max() or 1) / 50, MaxNLocator(5, steps=[1, 2, 5, 10])
    below, above = (np.array(ticks.tick_values(0, e) if e > least else [0, least]) for e in ends)
    levels = np.concatenate([-below[:0:-1], above])
    cold, warm = (colormaps[name] for name in ("Blues", "Reds")[:: fit.metric.sign])
    shades = 0.2 + 0.11 * np.arange(len(levels))
    colours = np.vstack([cold(shades[: len(below)])[::-1], warm(shades[: len(above)])])
    axes.contourf(tilt, bow, delta, levels, colors=0.75 + colours / 4, extend="both")
    filled = axes.contourf(tilt, bow, delta, levels, colors=colours, extend="both")
    corners, radius = fit.region.corners, fit.region.radius
    outlines = [Path.circle(radius=radius)] * bool(radius)
    if np.hypot(*corners.T).max() > 1.05 * radius:  # rounding leaves shapes a little off the circle
        outlines.append(Path([*corners, corners[0]], closed=True))
    region = PathPatch(Path.make_compound_path(*outlines), fill=False, **_BASELINE)
    filled.set_clip_path(axes.add_patch(region))
    place = axes.inset_axes((0, -0.165, 1, 0.03))
    bar = axes.figure.colorbar(filled, cax=place, orientation="horizontal", format="%.2g")
    bar.set_ticks([levels[0], 0, levels[-1]])
    bar.set_label(fit.metric.with_unit(f"fitted Δ against {fit.against}"))


def _marks(axes: Axes, fit: Fit, untrained: DataFrame, reach: float) -> None:
    """Every rule on the map gets a mark. The trained ones are named, and the best of the rest."""
    trained = (row for row in fit.trained.loc[fit.rules.index].itertuples() if row.scores)
    near = (row for row in untrained.itertuples() if max(abs(row.tilt), abs(row.bow)) < reach)
    choices = (each for each in fit.comparison.searches if not each.is_uniform)
    marks = {
        "the fit's best": [("the fit's best", *fit.best.point[:2])] if fit.best else [],
        "a search's choice": [("", each.tilt, each.bow) for each in choices],
        "trained": [(row.marked, row.tilt, row.bow) for row in trained],
        "not trained": [(row.rule, row.tilt, row.bow) for row in near],
    }
    for kind, style in _MAP.items():
        if marks[kind]:
            axes.plot(*np.transpose([at for _, *at in marks[kind]]), label=kind, **style)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.26), handletextpad=0.3, **_IN_A_ROW)
    del marks["not trained"][max(0, _MOST_NAMED // 2 - len(marks["trained"])) :]
    named = [(kind, *mark) for kind, own in marks.items() for mark in own if mark[0]]
    for side in (-1, 1):
        if own := [mark for mark in named if (mark[2] >= 0) == (side > 0)]:
            _names_in_margin(axes, own[:_MOST_NAMED], side, reach)


def _names_in_margin(
    axes: Axes, marks: list[tuple[str, str, float, float]], side: int, reach: float
) -> None:
    """A column of names on one side, each as near its point's height as the others allow."""
    marks = sorted(marks, key=lambda mark: (round(mark[3], 2), abs(mark[2])))
    room = min(0.09, 1.96 / len(marks)) * reach * np.arange(len(marks))
    heights = isotonic_regression([y for *_, y in marks] - room).x
    heights = heights.clip(-0.98 * reach, 0.98 * reach - room[-1]) + room
    # Curved, since a straight line would pass through the other points of equal bow.
    line: Style = {
        "arrowstyle": "-",
        "color": "0.3",
        "lw": 0.5,
        "shrinkA": 3,
        "relpos": (side < 0, 0.5),
    }
    line |= {"connectionstyle": f"arc3,rad={-0.12 * side}", "patchA": None, "shrinkB": 0}
    for (kind, name, x, y), height in zip(marks, heights, strict=True):
        style: Style = {"va": "center", "ha": "left" if side > 0 else "right", "size": 8.5}
        style["color"] = "0.45" if kind == "not trained" else "black"
        text = name if len(name) <= 40 else f"{name[:39]}…"
        axes.annotate(text, (x, y), (1.04 * side * reach, height), arrowprops=line, **style)


@plain_text
def worth_by_compute(series: Sequence[Series], styles: dict[str, Style]) -> Figure:
    """Each rule's worth with its interval at each amount of compute, and the best rules' trends."""
    figure, panels = _panels([len(each.followed) for each in series], most=_MOST_SERIES)
    for axes, each in zip(panels, series, strict=False):
        _label_points(axes, each.compute, "training compute, on a log scale")
        handles, names = [], each.followed
        spread = max(each.compute.values()) / min(each.compute.values())
        for rank, name in enumerate(names):
            style, own = styles[name], each.worths[name]
            x = own.point.map(each.compute).to_numpy()
            beside = x * spread ** (0.25 * rank / max(len(names), 20))  # or bars overlap
            handles += axes.plot(beside, own.compute_share, **style)
            axes.vlines(beside, own.compute_low, own.compute_high, color=style["color"], alpha=0.6)
            if rank < _MOST_BANDS and (line := each.trend(name)):
                span = np.geomspace(x[0], x[-1], 20)
                _, low, high = np.transpose([line.forecast(compute) for compute in span])
                axes.fill_between(span, low, high, color=style["color"], alpha=0.12, linewidth=0)
        axes.axhline(0, **_BASELINE)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel(f"worth, as extra compute for {each.lead}")
        _finish(axes, f"{each.title}. Bands are the trends' 95% intervals", names, handles)
    return figure


@plain_text
def across_protocols(series: Sequence[Series], styles: dict[str, Style]) -> Figure:
    """For each series, the score and Δ against its setting."""
    figure, rows = stack([2.8] * len(series), width=8.5, most=_MOST_SERIES, gap=1.5)
    for row, each in zip(rows, series, strict=False):
        row.set_axis_off()
        row.set_title(textwrap.shorten(each.title, 100), fontsize="medium", loc="left")
        numbers = range(len(each.points)) if isinstance(each.values[0], str) else each.values
        places = dict(zip(each.points, map(float, numbers), strict=True))
        levels = each.levels.assign(x=each.levels.point.map(places))
        labels = [each.metric.subject, *["Δ and its 95% interval"] * bool(levels.delta.count())]
        panels = [row.inset_axes((0.57 * at, 0, 0.43, 1)) for at in range(len(labels))]
        for axes, label in zip(panels, labels, strict=True):
            _label_points(axes, places, each.setting.name)
            axes.set_ylabel(each.metric.with_unit(label))
        scores, deltas, handles = panels[0], panels[-1], {}
        for name, own in levels.groupby("rule", sort=False):
            style: Style = styles[name] | {"marker": "o", "markersize": 4}
            (handles[name],) = scores.plot(own.x, own.loss, **style)
            if own.delta.count():
                deltas.plot(own.x, own.delta, **style)
                deltas.vlines(own.x, own.t_low, own.t_high, color=style["color"], alpha=0.6)
        if deltas is not scores:
            deltas.axhline(0, **_BASELINE)
        for level in levels[levels.rule == each.lead].itertuples():
            seeds = [level.scores[seed] for seed in level.seeds]
            scores.plot([level.x] * level.n, seeds, ".", color="0.5", markersize=3)
            if level.best_rate:
                scores.plot(level.x, level.loss, **_MAP["the fit's best"])
            if level.ever_diverged:
                top: Style = {"transform": scores.get_xaxis_transform(), "va": "top"}
                scores.text(level.x, 1, "diverged", size="small", rotation=90, ha="center", **top)
        _finish(deltas, "", [*handles], [*handles.values()], most=16)
    return figure


@plain_text
def widths_by_depth(comparisons: Sequence[Comparison], styles: dict[str, Style]) -> Figure:
    """Protocols of one size that ran the same widths share a panel."""
    groups = defaultdict(list)
    for each in comparisons:
        groups[each.identity.size, *(variant.id for variant in each.variants.values())].append(each)
    figure, panels = _panels([len(group[0].rows) for group in groups.values()])
    for axes, (first, *others) in zip(panels, groups.values(), strict=False):
        rows = (
            [first.rows[first.baseline], *first.ranked]
            if first.baseline
            else [*first.rows.values()]
        )
        for row in rows:
            axes.plot(np.arange(len(row.widths)) + 1, row.widths, **styles[row.rule])
        axes.set(xlabel="layer", ylabel="FFN width", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        shared = f", and {len(others)} more of its protocols" if others else ""
        _finish(axes, first.named.short + shared, [row.shown for row in rows], axes.lines)
    return figure


@plain_text
def during_training(
    comparisons: Sequence[Comparison], styles: dict[str, Style], paired: bool
) -> Figure | None:
    """Δ or the loss, by tokens. Losses get no band: seeds move all rules alike."""
    found: list[tuple[Comparison, list[tuple[Row, DataFrame]]]] = []
    for each in comparisons:
        rows = each.ranked if paired else each.rows.values()
        # Beyond the last panel, a protocol is only counted.
        if len(found) >= MOST_PANELS and rows:
            found.append((each, []))
        elif curves := [(e, c) for e in rows if (c := _curve(each, e, paired)) is not None]:
            found.append((each, curves))
    if not found:
        return None
    figure, panels = _panels([len(curves) for _, curves in found])
    for axes, (each, curves) in zip(panels, found, strict=False):
        late = [0.0]
        for rank, (row, curve) in enumerate(curves):
            style, mean, seeds = styles[row.rule], curve.mean(axis=1), curve.shape[1]
            axes.plot(mean, **style)
            edges = [mean]
            if paired and seeds > 1 and rank < _MOST_BANDS:
                margin = stdtrit(seeds - 1, 1 - ALPHA / 2) * curve.sem(axis=1)
                edges = [mean - margin, mean + margin]
                axes.fill_between(
                    curve.index, *edges, color=style["color"], alpha=0.12, linewidth=0
                )
            late += [value for edge in edges for value in edge.iloc[len(edge) // 4 :]]
        title, label = f"{each.named.short}: mean over seeds", "validation loss (nats)"
        handles = [*axes.lines]
        if paired:
            axes.axhline(0, **_BASELINE)
            if pad := 0.1 * np.ptp(
                late
            ):  # the first checks swing widely, and would flatten the rest
                axes.set_ylim(min(late) - pad, max(late) + pad)
            title += ", with 95% intervals" + f" for the best {_MOST_BANDS}" * (
                len(curves) > _MOST_BANDS
            )
            label = f"Δ against {each.baseline} (nats)"
            if lacking := {row.rule for row in each.ranked if row.n} - {e.rule for e, _ in curves}:
                names = textwrap.shorten(", ".join(sorted(lacking)), 40)
                title += f"\nNo checks in common in metrics.csv: {names}"
        _label_tokens(axes, label)
        _finish(axes, title, [row.shown for row, _ in curves], handles)
    return figure


def _curve(comparison: Comparison, row: Row, paired: bool) -> DataFrame | None:
    is_logged = comparison.metric.is_val_loss and not comparison.config.table
    curve = comparison.curve(row, paired) if is_logged and row.n else None
    return curve if curve is not None and len(curve) else None


def _panels(legend_lines: Sequence[int], most: int = MOST_PANELS) -> tuple[Figure, list[Axes]]:
    """Panels one above the other, each as tall as its legend needs."""
    heights = [max(2.6, 0.19 * min(lines, _MOST_NAMED)) for lines in legend_lines]
    return stack(heights, width=5.2, most=most, gap=1.2)


def _label_points(axes: Axes, places: dict[str, float], label: str) -> None:
    """Put the points' labels on the x axis, as many as fit."""
    spots = np.array([*places.values()], dtype=float)
    if spots.min() > 0:
        axes.set_xscale("log")
        spots = np.log(spots)
    axes.minorticks_off()
    slots = np.round(_MOST_TICKS * (spots - spots[0]) / (np.ptp(spots) or 1))
    shown = [*dict(zip(slots, places, strict=True)).values()]
    slant: Style = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks([float(places[each]) for each in shown], shown, fontsize="small", **slant)
    axes.set_xlabel(label)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def _label_tokens(axes: Axes, label: str) -> None:
    axes.set(xlabel="tokens", ylabel=label, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _finish(
    axes: Axes, title: str, names: list[str], handles: Sequence[Line2D], most: int = _MOST_NAMED
) -> None:
    """Add the title, and a legend at the side."""
    axes.set_title(title, fontsize="medium", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    heading = f"{most} of {len(names)}" if len(names) > most else None
    place: Style = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    axes.legend(
        [*handles][:most], names[:most], title=heading, frameon=False, fontsize="small", **place
    )
