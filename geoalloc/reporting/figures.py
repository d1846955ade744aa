"""The report's figures."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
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

from geoalloc.figures import MOST_PANELS, plain_text, stack
from geoalloc.reporting.comparison import BETTER, WORSE, Comparison, Row
from geoalloc.reporting.findings import MOST_MAPS, Findings
from geoalloc.reporting.fit import Fit
from geoalloc.reporting.series import Series
from geoalloc.stats.paired import ALPHA

Style = dict[str, Any]

MOST_LINES = 200  # of the forest: text is slow to draw, and nobody reads more
_MOST_NAMED = 32  # in a legend, or beside a map
_MOST_BANDS = 3  # in a panel, for its best rules: more would hide the curves
_MOST_SERIES = 6
_MOST_TICKS = 12

_BASELINE: Style = {"color": "0.3", "linewidth": 1, "linestyle": "--"}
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
    comparisons, styles = findings.lead_first, rule_styles(findings.lead_first)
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
    styles = {each.baseline: _BASELINE for each in comparisons if each.baseline}
    rows = (row for each in comparisons for row in each.ranked or each.rows.values())
    for number, name in enumerate(dict.fromkeys(e.rule for e in rows if e.rule not in styles)):
        line = ("-", "--", ":", "-.")[number // 10 % 4]
        styles[name] = {"color": colormaps["tab10"](number % 10), "linestyle": line}
        styles[name] |= {"linewidth": 1.4, "marker": "o", "markersize": 2.5}
    return styles


@plain_text
def forest(comparisons: Sequence[Comparison]) -> Figure:
    """The paper's Figure 3: each rule's Δ, best first, with its protocols side by side."""
    members = [(each, row) for each in comparisons if each.has_pairs for row in each.ranked]
    several, by_rule = len({each for each, _ in members}) > 1, defaultdict(list)
    for each, row in members[:MOST_LINES]:
        by_rule[row.rule].append((each, row))
    lines: list[tuple[float, Comparison, Row]] = []
    for gaps, own in enumerate(by_rule.values()):
        lines += [(len(lines) + at + 0.5 * gaps * several, *e) for at, e in enumerate(own[::-1])]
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
        verdict = row.verdict.partition(" where")[0].partition(",")[0] if row.n else "no pairs"
        colour = _VERDICT_COLOURS.get(verdict, "0.4")
        by_colour[colour].append((y, row))
        name = f"{row.marked} at {each.named.short}" if several else row.shown
        axes.text(-0.02, y, name, ha="right", **margin)
        axes.text(1.02, y, verdict, color=colour, size="small", **margin)
    for colour, rows in by_colour.items():
        _forest_rows(axes, rows, colour)
    metric = comparisons[0].metric
    baselines = " or ".join(dict.fromkeys(str(each.baseline) for each, _ in members))
    side = "right" if metric.measure.higher_is_better else "left"
    label = [
        metric.with_unit(f"Δ against {baselines}{metric.in_title}")
        + f"; {side} is better" * metric.has_direction
    ]
    for mark, note in {
        "†": "some runs diverged",
        "*": "pairs differ in more than the rule",
        "?": "some runs have no score",
    }.items():
        label += [f"{mark} {note}"] * any(
            mark in row.marked.removeprefix(row.rule) for *_, row in lines
        )
    if more := len(members) - len(lines):
        label.append(f"{more:,} more rows are left out. Choose with size= or protocol=.")
    if filters := str(comparisons[0].config.only):
        label += textwrap.wrap(f"Only runs with {filters}", 60)
    axes.set_xlabel("\n".join(label))
    handles = [Line2D([], [], color="0.3", **style) for style in _FOREST.values()]
    place: Style = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": len(_FOREST)}
    tight: Style = {
        "columnspacing": 0.8,
        "handletextpad": 0.5,
        "handlelength": 1.2,
        "borderaxespad": 0,
    }
    axes.legend(handles, [*_FOREST], frameon=False, fontsize="small", **place, **tight)
    return figure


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
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach))
        axes.set(xlabel="tilt (above 0: wider late)", ylabel="bow (above 0: wider at both ends)")
        finding = "shape matters" if fit.shape_matters else "noise could give these colours"
        title = (
            f"{fit.comparison.named.short}: {finding} (p = {fit.surface.shape_matters.p_value:.2g})"
        )
        axes.set_title(title, fontsize="medium", loc="left")
        _colours(axes, fit, reach)
        rules = fit.trained.loc[fit.rules.index]
        marks = {
            "the fit's best": [("the fit's best", *fit.best.point[:2])] if fit.best else [],
            "a search's choice": [
                ("", e.tilt, e.bow) for e in fit.comparison.searches if not e.is_uniform
            ],
            "trained": [(e.marked, e.tilt, e.bow) for e in rules.itertuples() if e.scores],
            "not trained": [
                (e.rule, e.tilt, e.bow)
                for e in untrained.itertuples()
                if max(abs(e.tilt), abs(e.bow)) < reach
            ],
        }
        for kind, style in _MAP.items():
            if marks[kind]:
                axes.plot(*np.transpose([at for _, *at in marks[kind]]), label=kind, **style)
        below: Style = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.26), "ncols": 4}
        axes.legend(frameon=False, fontsize="small", columnspacing=0.8, handletextpad=0.3, **below)
        named = [(kind, *mark) for kind, own in marks.items() for mark in own if mark[0]]
        most = max(12, len(named) - len(marks["not trained"]))  # the best untrained fill the room
        _names_in_margin(axes, named[: min(most, _MOST_NAMED)], reach)
    return figure


def _colours(axes: Axes, fit: Fit, reach: float) -> None:
    """For shapes of tilt and bow alone, whose unevenness is tilt² + bow²."""
    assert fit.surface and fit.region and axes.figure
    tilt, bow = np.meshgrid(*[np.linspace(-reach, reach, 81)] * 2)
    delta = (np.stack([tilt, bow, tilt**2 + bow**2], axis=-1) - fit.origin) @ fit.surface.slopes
    explored = delta[fit.region.holds(np.stack([tilt, bow], axis=-1))]
    # Losses often dwarf the gains, so each sign gets its own steps. A sliver gets one pale step.
    ends = [max(0, -explored.min(initial=0)), explored.max(initial=0)]
    least = (max(ends) or np.abs(delta).max() or 1) / 50
    below, above = (
        np.asarray(
            MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end) if end > least else [0, least]
        )
        for end in ends
    )
    levels = np.concatenate([-below[:0:-1], above])
    shades = ("Reds", "Blues") if fit.metric.measure.higher_is_better else ("Blues", "Reds")
    lower, upper = (
        colormaps[name](0.2 + 0.11 * np.arange(len(steps)))
        for name, steps in zip(shades, (below, above), strict=True)
    )
    style: Style = {"colors": np.vstack([lower[::-1], upper]), "extend": "both"}
    axes.contourf(tilt, bow, delta, levels, alpha=0.25, **style)
    filled = axes.contourf(tilt, bow, delta, levels, **style)
    corners, radius = fit.region.corners, fit.region.radius
    outlines = [Path.circle(radius=radius)] * bool(radius)
    if np.hypot(*corners.T).max() > 1.05 * radius:  # rounding leaves shapes a little off the circle
        outlines.append(Path([*corners, corners[0]], closed=True))
    region = PathPatch(Path.make_compound_path(*outlines), fill=False, **_BASELINE)
    filled.set_clip_path(axes.add_patch(region))
    label = fit.metric.with_unit(f"fitted Δ against {fit.against}")
    place = axes.inset_axes((0, -0.165, 1, 0.03))
    ticks = [levels[0], 0, levels[-1]]
    axes.figure.colorbar(
        filled, cax=place, orientation="horizontal", label=label, ticks=ticks, format="%.2g"
    )


def _names_in_margin(axes: Axes, marks: list[tuple[str, str, float, float]], reach: float) -> None:
    """Names stand in a column beside the map, each as near its point's height as the others allow."""
    marks = sorted(marks, key=lambda mark: (mark[3], mark[2]))
    room = min(0.085, 1.96 / len(marks)) * reach * np.arange(len(marks))
    heights = isotonic_regression([y for *_, y in marks] - room).x
    heights = heights.clip(-0.98 * reach, 0.98 * reach - room[-1]) + room
    for (kind, name, x, y), height in zip(marks, heights, strict=True):
        colour = "0.45" if kind == "not trained" else "black"
        weight = "bold" if kind == "the fit's best" else "normal"
        text = textwrap.shorten(name, 44, placeholder="…") if " " in name else name[:44]
        axes.text(1.07 * reach, height, text, va="center", size=8.5, color=colour, weight=weight)
        line: Style = {"color": "0.35", "linewidth": 0.4, "clip_on": False, "zorder": 1.9}
        axes.plot([x, reach, 1.05 * reach], [y, height, height], **line)


@plain_text
def worth_by_compute(series: Sequence[Series], styles: dict[str, Style]) -> Figure:
    """Each rule's worth with its interval at each amount of compute, and the best rules' trends."""
    figure, panels = _panels([len(each.worths) for each in series], most=_MOST_SERIES)
    for axes, each in zip(panels, series, strict=False):
        _label_points(axes, each.compute, "training compute, on a log scale")
        handles = []
        for rank, (name, own) in enumerate(each.worths.items()):
            style, x = styles[name], own.point.map(each.compute).to_numpy()
            beside = x * (x[-1] / x[0]) ** (
                0.25 * rank / max(len(each.worths), 20)
            )  # or bars overlap
            handles += axes.plot(beside, own.compute_share, **style | {"markersize": 5})
            axes.vlines(beside, own.compute_low, own.compute_high, color=style["color"], alpha=0.6)
            if rank < _MOST_BANDS and (line := each.trend(name)):
                span = np.geomspace(x[0], x[-1], 20)
                _, low, high = np.transpose([line.forecast(compute) for compute in span])
                axes.fill_between(span, low, high, color=style["color"], alpha=0.12, linewidth=0)
        axes.axhline(0, **_BASELINE)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel(f"worth, as extra compute for {each.lead}")
        _finish(axes, f"{each.title}. Bands are the trends' 95% intervals", [*each.worths], handles)
    return figure


@plain_text
def across_protocols(series: Sequence[Series], styles: dict[str, Style]) -> Figure:
    """For each series: the score and Δ against its setting, and the baseline's training curves."""
    figure, rows = stack([3.0] * len(series), width=12, most=_MOST_SERIES, gap=1.5)
    for row, each in zip(rows, series, strict=False):
        row.set_axis_off()
        row.set_title(textwrap.shorten(each.title, 130), fontsize="medium", loc="left")
        numeric = not isinstance(each.values[0], str)
        places = dict(
            zip(each.points, each.values if numeric else range(len(each.points)), strict=True)
        )
        levels = each.levels.assign(x=each.levels.point.map(places).astype(float))
        scores = last = row.inset_axes(
            (0, 0, 0.27, 1), ylabel=each.metric.with_unit(each.metric.title)
        )
        _label_points(scores, places, each.setting.name)
        if has_deltas := levels.delta.count():
            last = row.inset_axes(
                (0.35, 0, 0.27, 1), ylabel=each.metric.with_unit("Δ and its 95% interval")
            )
            _label_points(last, places, each.setting.name)
        handles = {}
        for name, own in levels.groupby("rule", sort=False):
            style = styles[name] | {"marker": "o", "markersize": 4}
            (handles[name],) = scores.plot(own.x, own.loss, **style)
            if own.delta.count():
                last.plot(own.x, own.delta, **style)
                last.vlines(
                    own.x, own.t_low, own.t_high, color=style["color"], linewidth=2.5, alpha=0.5
                )
        if has_deltas:
            last.axhline(0, **_BASELINE)
        for level in levels[levels.rule == each.lead].itertuples():
            scores.plot(
                [level.x] * level.n,
                [*map(level.scores.get, level.seeds)],
                ".",
                color="0.5",
                markersize=3,
            )
            if level.best_rate:
                scores.plot(level.x, level.loss, **_MAP["the fit's best"] | {"markersize": 14})
            if level.ever_diverged:
                top: Style = {
                    "transform": scores.get_xaxis_transform(),
                    "ha": "center",
                    "va": "top",
                }
                scores.text(level.x, 1, "diverged", fontsize="small", rotation=90, **top)
        _finish(last, "", [*handles], [*handles.values()], most=18)
        found = (
            (point, _curve(c, c.rows.get(each.lead), False)) for point, c in each.points.items()
        )
        if curves := {point: curve for point, curve in found if curve is not None}:
            axes = row.inset_axes((0.86 if has_deltas else 0.45, 0, 0.27, 1))
            for curve, shade in zip(curves.values(), np.linspace(0, 0.9, len(curves)), strict=True):
                axes.plot(
                    curve.mean(axis=1),
                    color=colormaps["viridis"](shade),
                    marker="o",
                    markersize=2.5,
                )
            _label_tokens(axes, f"validation loss of {each.lead} (nats)")
            _finish(axes, "", [*curves], axes.lines, most=18)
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
            [*islice(first.rows.values(), 1), *first.ranked]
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
    found = []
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
            axes.plot(mean, **style | {"marker": "o", "markersize": 2.5})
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
            if lacking := sum(bool(row.n) for row in each.ranked) - len(curves):
                title += f"\n{lacking} with no check in common in metrics.csv left out"
        _label_tokens(axes, label)
        _finish(axes, title, [row.shown for row, _ in curves], handles)
    return figure


def _curve(comparison: Comparison, row: Row | None, paired: bool) -> DataFrame | None:
    is_logged = comparison.metric.is_val_loss and not comparison.config.table
    curve = comparison.curve(row, paired) if is_logged and row and row.n else None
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
