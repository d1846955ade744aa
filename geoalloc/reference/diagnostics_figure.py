"""The paper's Figure 1: additivity, rank removal and intrinsic dimension, for one model or more."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geoalloc.allocation.widths import relative_depth
from geoalloc.reference.diagnostics import Diagnosis, standard_error
from geoalloc.reference.diagnostics_tables import diagnosis_labels, number
from geoalloc.reference.profile_figure import curve_style

_PAPER = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}


def diagnostics_panels(diagnoses: Sequence[Diagnosis]) -> Figure:
    labels = [
        textwrap.fill(
            f"{label}: additivity R² {number(each.additivity['r2'])}, "
            f"about the identity {number(each.additivity['r2_identity'])}",
            130,
        )
        for label, each in zip(diagnosis_labels(diagnoses), diagnoses, strict=True)
    ]
    legend_lines = sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(12, 3.9 + 0.2 * legend_lines), layout="constrained")
    figure.suptitle("Diagnostics of the allocation model. Bars and bands: ± 1 standard error.")
    additivity, removal, dimension = figure.subplots(1, 3)
    styles = [curve_style(index) for index in range(len(diagnoses))]
    for diagnosis, style in zip(diagnoses, styles, strict=True):
        _draw_sets(additivity, diagnosis, style)
        _draw_removal(removal, diagnosis, style, alone=len(diagnoses) == 1)
        _draw_dimension(dimension, diagnosis, style)

    _frame_sets(additivity, diagnoses)
    _frame_removal(removal, diagnoses)
    dimension.set_title("(c) Intrinsic dimension", fontsize="medium")
    dimension.set(xlim=(0, 1.02), ylim=(0, None))
    dimension.set(xlabel="relative depth, l / L", ylabel="TwoNN dimension")
    for axes in (additivity, removal, dimension):
        axes.spines[["top", "right"]].set_visible(False)

    handles = [Line2D([], [], **style) for style in styles]
    legend = figure.legend(handles, labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_sets(axes: Axes, diagnosis: Diagnosis, style: dict[str, Any]) -> None:
    errors = [standard_error(np.array(row.rises)) for row in diagnosis.measured.sets]
    summed, joint = diagnosis.additivity["summed"], diagnosis.additivity["joint"]
    axes.errorbar(summed, joint, errors, fmt="none", color=style["color"], linewidth=0.6, alpha=0.5)
    axes.plot(summed, joint, "o", color=style["color"], markersize=3.5)


def _frame_sets(axes: Axes, diagnoses: Sequence[Diagnosis]) -> None:
    axes.set_title("(a) Additivity over sets of layers", fontsize="medium")
    axes.set(xlabel="sum of single rises (nats)", ylabel="joint rise (nats)")
    rises = [x for each in diagnoses for key in ("summed", "joint") for x in each.additivity[key]]
    if not rises:
        axes.text(0.5, 0.5, "no sets measured", ha="center", transform=axes.transAxes)
        return
    # One fragile layer can put its sets a hundred times as far out as the others.
    if min(rises) > 0 and max(rises) > 30 * min(rises):
        axes.set(xscale="log", yscale="log")
        limits = (min(rises) / 1.5, max(rises) * 1.5)
    else:
        limits = (
            min(0, *axes.get_xlim(), *axes.get_ylim()),
            max(*axes.get_xlim(), *axes.get_ylim()),
        )
    axes.plot(limits, limits, color="0.8", linewidth=0.8, zorder=0)
    axes.set(xlim=limits, ylim=limits)


def _draw_removal(axes: Axes, diagnosis: Diagnosis, style: dict[str, Any], alone: bool) -> None:
    """A curve for each layer, from the origin: coloured by depth, or by model under its median."""
    shares = np.pad(diagnosis.shares, ((0, 0), (1, 0)))
    rises = np.pad(diagnosis.rises.mean(axis=2), ((0, 0), (1, 0)))
    colours = ScalarMappable(Normalize(0, 1), colormaps["viridis"])
    for depth, x, y in zip(relative_depth(len(rises)), shares, rises, strict=True):
        if alone:
            axes.plot(x, y, color=colours.cmap(depth), linewidth=1, marker="o", markersize=2.5)
        else:
            axes.plot(x, y, color=style["color"], linewidth=0.6, alpha=0.3)
    if alone:
        axes.figure.colorbar(colours, ax=axes, label="relative depth", aspect=35, pad=0.02)
    else:
        axes.plot(np.median(shares, axis=0), np.median(rises, axis=0), lw=1.8, zorder=3, **style)


def _frame_removal(axes: Axes, diagnoses: Sequence[Diagnosis]) -> None:
    """The axis stays linear, since linearity is the question, so extreme layers may leave it."""
    peaks = np.concatenate([each.rises.mean(axis=2).max(axis=1) for each in diagnoses])
    lowest = min(0, *(each.rises.mean(axis=2).min() for each in diagnoses))
    top = 3 * float(np.quantile(peaks, 0.75))
    if top > 0 and (beyond := int((peaks > top).sum())):
        axes.set_ylim(lowest - 0.03 * top, top)
        note = f"{beyond} of {len(peaks)} layers leave the axis, up to {peaks.max():.2g}"
        axes.text(0.02, 0.98, note, va="top", size="small", transform=axes.transAxes, bbox=_PAPER)
    fitted = min(each.settings.linear_up_to for each in diagnoses)
    axes.axvspan(0, fitted, color="0.94", zorder=0)
    axes.set_title("(b) Rank removal; λ is fitted in the grey", fontsize="medium")
    axes.set(xlim=(0, None), xlabel="share of the rank removed", ylabel="rise in loss (nats)")


def _draw_dimension(axes: Axes, diagnosis: Diagnosis, style: dict[str, Any]) -> None:
    dimension = np.asarray(diagnosis.profile.dimension)
    depth = relative_depth(dimension.size)
    axes.plot(depth, dimension, linewidth=1.4, **style)
    if errors := diagnosis.profile.standard_error:
        low, high = dimension - errors.dimension, dimension + errors.dimension
        axes.fill_between(depth, low, high, color=style["color"], alpha=0.2, linewidth=0)
