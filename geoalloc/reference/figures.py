"""The figures of profiles, diagnoses and calibrations."""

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
from matplotlib.ticker import MaxNLocator

from geoalloc.allocation.measurements import Curves, Profile, Quantities
from geoalloc.allocation.widths import relative_depth
from geoalloc.figures import curve_style
from geoalloc.geometry.spaces import SPACES
from geoalloc.reference.calibration import (
    ROUNDING,
    Fit,
    fit_layers,
    predicted_exponents,
    width_unit,
)
from geoalloc.reference.diagnosis import Diagnosis, standard_error
from geoalloc.reference.tables import diagnosis_labels, number
from geoalloc.reporting.labels import profile_labels

_STATISTICS = {"shift": "Shift", "gromov": "Gromov-Wasserstein", "topo": "Topological"}
_SPACES = {"raw": "raw", "sphere": "spherical", "hyper": "hyperbolic"}
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}  # behind a note


def _legend_height(labels: Sequence[str]) -> float:
    """In inches."""
    return 0.2 * sum(label.count("\n") + 1 for label in labels)


def _add_legend(figure: Figure, labels: Sequence[str]) -> None:
    """Name each model's `curve_style`, below the panels. A $ in a name starts no formula."""
    handles = [Line2D([], [], **curve_style(index)) for index in range(len(labels))]
    legend = figure.legend(handles, labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _frame(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


# Profiles


def profile_grid(profiles: Sequence[Profile]) -> Figure:
    """The paper's Figure 2: work over depth, by statistic and space, then further statistics."""
    own = sorted({name for profile in profiles for name in profile.work} - _STATISTICS.keys())
    panels = [(statistic, space) for statistic in _STATISTICS for space in SPACES]
    panels += [
        (name, space)
        for name in own
        for space in SPACES
        if any(space in p.work.get(name, {}) for p in profiles)
    ]
    rows = -(-len(panels) // len(SPACES))
    labels = [textwrap.fill(label, 110) for label in profile_labels(profiles)]

    figure = Figure(figsize=(10.5, 2.5 * rows + 0.5 + _legend_height(labels)), layout="constrained")
    figure.suptitle("Work by depth, scaled to unit mean. Bands: ± 1 standard error over clouds.")
    for index, (statistic, space) in enumerate(panels):
        axes = figure.add_subplot(rows, len(SPACES), index + 1)
        title = statistic if statistic in own else f"{_STATISTICS[statistic]}, {_SPACES[space]}"
        for order, profile in enumerate(profiles):
            _draw_work(axes, profile, statistic, space, curve_style(order))
        _frame(axes, title + _choose_scale(axes))
        axes.axhline(1, color="0.8", linewidth=0.8, zorder=0)
        axes.set_xlim(0, 1.02)
        if index % len(SPACES) == 0:
            axes.set_ylabel("work / mean work")
        if index >= len(panels) - len(SPACES):
            axes.set_xlabel("relative depth, l / L")
    _add_legend(figure, labels)
    return figure


def _choose_scale(axes: Axes) -> str:
    """Use a log scale if the values span decades, as Gromov work can. Return a note to say so."""
    values = [value for line in axes.lines for value in np.asarray(line.get_ydata())]
    if values and 0 < 100 * min(values) < max(values):
        axes.set(yscale="log", ylim=(min(values) / 2, max(values) * 2))
        return " (log scale)"
    axes.set_ylim(bottom=0)
    return ""


def _draw_work(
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


# Diagnoses


def diagnostics_panels(diagnoses: Sequence[Diagnosis]) -> Figure:
    """The paper's Figure 1: additivity, rank removal and intrinsic dimension."""
    labels = [
        textwrap.fill(
            f"{label}: additivity R² {number(each.additivity['r2'])}, "
            f"about the identity {number(each.additivity['r2_identity'])}",
            130,
        )
        for label, each in zip(diagnosis_labels(diagnoses), diagnoses, strict=True)
    ]
    figure = Figure(figsize=(12, 3.9 + _legend_height(labels)), layout="constrained")
    figure.suptitle("Diagnostics of the allocation model. Bars and bands: ± 1 standard error.")
    additivity, removal, dimension = figure.subplots(1, 3)
    for index, diagnosis in enumerate(diagnoses):
        style = curve_style(index)
        _draw_sets(additivity, diagnosis, style)
        _draw_removal(removal, diagnosis, style, alone=len(diagnoses) == 1)
        _draw_dimension(dimension, diagnosis, style)

    _frame_sets(additivity, diagnoses)
    _frame_removal(removal, diagnoses)
    _frame(dimension, "(c) Intrinsic dimension")
    dimension.set(xlim=(0, 1.02), ylim=(0, None))
    dimension.set(xlabel="relative depth, l / L", ylabel="TwoNN dimension")
    _add_legend(figure, labels)
    return figure


def _draw_sets(axes: Axes, diagnosis: Diagnosis, style: dict[str, Any]) -> None:
    errors = [standard_error(np.array(row.rises)) for row in diagnosis.measured.sets]
    summed, joint = diagnosis.additivity["summed"], diagnosis.additivity["joint"]
    axes.errorbar(summed, joint, errors, fmt="none", color=style["color"], linewidth=0.6, alpha=0.5)
    axes.plot(summed, joint, "o", color=style["color"], markersize=3.5)


def _frame_sets(axes: Axes, diagnoses: Sequence[Diagnosis]) -> None:
    _frame(axes, "(a) Additivity over sets of layers")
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
        axes.text(0.02, 0.98, note, va="top", size="small", transform=axes.transAxes, bbox=_BACKING)
    fitted = min(each.settings.linear_up_to for each in diagnoses)
    axes.axvspan(0, fitted, color="0.94", zorder=0)
    _frame(axes, "(b) Rank removal; λ is fitted in the grey")
    axes.set(xlim=(0, None), xlabel="share of the rank removed", ylabel="rise in loss (nats)")


def _draw_dimension(axes: Axes, diagnosis: Diagnosis, style: dict[str, Any]) -> None:
    dimension = np.asarray(diagnosis.profile.dimension)
    depth = relative_depth(dimension.size)
    axes.plot(depth, dimension, linewidth=1.4, **style)
    if errors := diagnosis.profile.standard_error:
        low, high = dimension - errors.dimension, dimension + errors.dimension
        axes.fill_between(depth, low, high, color=style["color"], alpha=0.2, linewidth=0)


# A calibration


def calibration_panels(calibration: Curves, profile: Profile) -> Figure:
    """Each layer's error against its width on log axes, and the fitted a and λC by layer."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    title = f"Error against width in {profile.model}, on {profile.text}. Bars: 95% intervals."
    figure.suptitle(title, parse_math=False)
    (absolute, relative), (exponent, cost) = figure.subplots(2, 2)
    colours = ScalarMappable(Normalize(1, len(calibration.layers)), "viridis")
    fit = fit_layers(calibration)
    _draw_errors(absolute, relative, calibration, fit, colours)
    figure.colorbar(colours, ax=relative, label="layer", ticks=MaxNLocator(integer=True), aspect=35)

    layers = np.arange(1, len(fit["a"]) + 1)
    _draw_estimates(exponent, fit, "a", "fitted a")
    exponent.plot(layers, predicted_exponents(profile), "s--", color="C1", ms=3.5, label="3 / d")
    exponent.legend(frameon=False)
    exponent.set(ylabel="exponent", ylim=(min(0, exponent.get_ylim()[0]), None))
    _draw_estimates(cost, fit, "lambda_C", "λC")
    # Layers differ by orders of magnitude, and an interval may cross zero.
    sizes = [abs(value) for value in fit["lambda_C"] if value] or [1]
    cost.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(np.median(sizes))))
    cost.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    cost.set_ylabel("λC (nats); linear near 0, then logarithmic")

    _frame(absolute, "(a) Held-out error, with the fitted power laws")
    _frame(relative, "(b) The same points, as a share of the error with no neurons")
    _frame(exponent, "(c) The exponent, and the paper's prediction")
    _frame(cost, "(d) The coefficient of the rise in loss")
    return figure


def _draw_errors(
    absolute: Axes, relative: Axes, calibration: Curves, fit: Fit, colours: ScalarMappable
) -> None:
    unit = width_unit(calibration)
    for axes, label in ((absolute, "mean squared error"), (relative, "share of the error")):
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel="neurons kept / the reference's mean width", ylabel=label)
    for layer, row in enumerate(calibration.layers):
        errors, at_zero = np.mean(row.errors, axis=1), np.mean(row.error_at_zero)
        real = errors > ROUNDING * at_zero
        widths, errors = np.divide(row.kept, unit)[real], errors[real]
        style: dict[str, Any] = {"color": colours.to_rgba(np.array(layer + 1)), "ms": 3, "lw": 0.9}
        absolute.plot(widths, errors, "o", **style)
        if fit["a"][layer] is not None:
            absolute.plot(widths, fit["C"][layer] * widths ** -fit["a"][layer], **style)
        relative.plot(widths, errors / at_zero, "o-", **style)


def _draw_estimates(axes: Axes, fit: Fit, key: str, label: str) -> None:
    known = [layer for layer, value in enumerate(fit[key]) if value is not None]
    margins = [np.ptp(fit[f"{key}_interval"][layer]) / 2 for layer in known]
    values = [fit[key][layer] for layer in known]
    axes.errorbar(np.add(known, 1), values, margins, fmt="o-", ms=3.5, lw=1, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("layer")
