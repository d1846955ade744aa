"""A profile as tables on the terminal."""

import math
from collections.abc import Iterator

import numpy as np
from rich.console import Console

from geoalloc.allocation.measurements import Profile, Quantities
from geoalloc.geometry.work import STATISTICS
from geoalloc.terminal import print_notes, print_table


def print_profile(out: Console, profile: Profile) -> None:
    out.print(_headline(profile), end="\n\n")
    for columns in _tables(profile):
        layers = map(str, range(1, len(profile.dimension) + 1))
        print_table(out, ["layer", *columns], zip(layers, *columns.values(), strict=True), text="")
        out.print()
    print_notes(out, _notes(profile))
    out.print()


def _headline(profile: Profile) -> str:
    line = profile.model + (f" on {profile.text}" if profile.text else "")
    settings = profile.settings
    if {"cloud_sizes", "length", "dtype"} <= settings.keys():
        sizes = settings["cloud_sizes"]
        points = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else sizes[0]
        line += (
            f"\nClouds: {len(sizes)} × {points} tokens, from sequences of {settings['length']}, "
            f"in {settings['dtype']}"
        )
    return line


def _tables(profile: Profile) -> Iterator[dict[str, list[str]]]:
    """One table for each statistic, and one for the rest."""
    errors = profile.standard_error or Quantities()

    def work(name: str, space: str) -> list[str]:
        return _cells(profile.work[name][space], errors.work.get(name, {}).get(space))

    for name, spaces in profile.work.items():
        built_in = name in STATISTICS
        yield {f"{name}_{space}" if built_in else name: work(name, space) for space in spaces}
    yield {
        "dimension": _cells(profile.dimension, errors.dimension),
        "residual norm": _cells(profile.residual_norm, errors.residual_norm),
    }


def _cells(means: list[float], errors: list[float] | None) -> list[str]:
    """A column with one number of decimals, at which its least value keeps three digits."""
    least = min((mean for mean in means if mean > 0), default=1.0)
    decimals = min(9, max(0, 2 - math.floor(math.log10(least))))
    if not errors:
        return [f"{mean:.{decimals}f}" for mean in means]
    width = len(f"{max(errors):.{decimals}f}")
    return [
        f"{mean:.{decimals}f} ± {error:{width}.{decimals}f}"
        for mean, error in zip(means, errors, strict=True)
    ]


def _notes(profile: Profile) -> Iterator[str]:
    if blocks := profile.settings.get("blocks"):
        yield f"The layers are the model's blocks with an FFN: {', '.join(map(str, blocks))}."
    if profile.standard_error:
        yield "± is one standard error over clouds."
    else:
        yield "There are no standard errors: they need two clouds or more (measure.sequences)."
    if gromov := profile.gromov:
        shares = ", ".join(
            f"{space} {np.median(share):.0%}" for space, share in gromov["floor_share"].items()
        )
        settled = np.mean(list(gromov["converged"].values()))
        yield f"Gromov's floor, ε log N, as a median share of its identity bound: {shares}."
        yield f"Its solver converged in {settled:.1%} of the cases."
