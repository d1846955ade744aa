"""A calibration's error-width curves on log axes, and its fitted values by layer."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from geoalloc.allocation.measurements import Curves, Profile
from geoalloc.reference.power_laws import ROUNDING, Fit, fit_layers, predicted_exponents, width_unit


def calibration_panels(calibration: Curves, profile: Profile) -> Figure:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    title = f"Error against width in {profile.model}, on {profile.text}. Bars: 95% intervals."
    figure.suptitle(title, parse_math=False)
    (absolute, relative), (exponent, cost) = figure.subplots(2, 2)
    colours = ScalarMappable(Normalize(1, len(calibration.layers)), "viridis")
    fit = fit_layers(calibration)
    _draw_curves(absolute, relative, calibration, fit, colours)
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

    for axes, name in (
        (absolute, "(a) Held-out error, with the fitted power laws"),
        (relative, "(b) The same points, as a share of the error with no neurons"),
        (exponent, "(c) The exponent, and the paper's prediction"),
        (cost, "(d) The coefficient of the rise in loss"),
    ):
        axes.set_title(name, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_curves(
    absolute: Axes,
    relative: Axes,
    calibration: Curves,
    fit: Fit,
    colours: ScalarMappable,
) -> None:
    unit = width_unit(calibration)
    for axes, label in ((absolute, "mean squared error"), (relative, "share of the error")):
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel="neurons kept / the reference's width", ylabel=label)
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
