"""One FFN's effect on one cloud of tokens, for the tour in notebooks/."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from geoalloc.geometry.spaces import SPACES, Array
from geoalloc.geometry.work import Cloud, diagram_distance

_STYLES = (
    {"label": "Z, before the FFN", "color": "tab:blue", "s": 9, "linewidths": 0},
    {"label": "H, after it", "color": "tab:orange", "s": 9, "linewidths": 0},
)


def clouds_figure(z: Array, h: Array) -> Figure:
    """Each token's move, on the two leading principal axes of both clouds together."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, normalised in zip(figure.subplots(1, 2), (False, True), strict=True):
        points = np.concatenate([cloud.points for cloud in _clouds(z, h, normalised)])
        left, spread, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
        sides = np.split(left[:, :2] * spread[:2], 2)
        moves = list(np.stack(sides, axis=1))
        axes.add_collection(LineCollection(moves, color="0.85", linewidth=0.5, zorder=0))
        for side, style in zip(sides, _STYLES, strict=True):
            axes.scatter(*side.T, **style)
        shown = (spread[:2] ** 2).sum() / (spread**2).sum()
        name = "Scaled to unit length" if normalised else "Raw"
        axes.set_title(f"{name}: these axes hold {shown:.0%} of the variance", fontsize="medium")
    axes.legend()
    return figure


def diagrams_figure(z: Array, h: Array) -> Figure:
    """Both clouds' loops in each space, with the topological work between them."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (name, space) in zip(figure.subplots(1, 3), SPACES.items(), strict=True):
        diagrams = [space.distance(cloud.diagram) for cloud in _clouds(z, h, space.normalised)]
        for diagram, style in zip(diagrams, _STYLES, strict=True):
            axes.scatter(*diagram.T, **style)
        corner = axes.get_xlim()[0]
        axes.axline((corner, corner), slope=1, color="0.7", linewidth=0.8)
        axes.set(xlabel="birth", ylabel="death")
        axes.set_title(f"{name}: work {diagram_distance(*diagrams):.3g}", fontsize="medium")
    axes.legend()
    return figure


def _clouds(z: Array, h: Array, normalised: bool) -> list[Cloud]:
    named = {"z": z, "h": h}.items()
    return [Cloud(name, each.astype(np.float64), normalised=normalised) for name, each in named]
