"""`geoalloc.measure`: a reference's profile as tables and a figure."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from geoalloc.allocation.profile import Profile
from geoalloc.config.measure import STATISTICS
from geoalloc.config.root import Config
from geoalloc.reporting.tables.terminal import console, print_notes, print_table
from geoalloc.stages.profile import PROFILE, ensure_profile, profile_folder
from geoalloc.stages.reference import identify
from geoalloc.stages.statistics import statistic_files


def show_profile(config: Config) -> None:
    from geoalloc.reporting.figures.profile_figure import draw_profiles

    profile = ensure_profile(config)
    out = console()
    out.print(_headline(profile), end="\n\n")
    for columns in _tables(profile):
        layers = map(str, range(1, len(profile["dimension"]) + 1))
        print_table(out, ["layer", *columns], zip(layers, *columns.values(), strict=True), text="")
        out.print()
    print_notes(out, _notes(profile))

    source, folder = identify(config), profile_folder(config)
    files: dict[str, Any] = {"Profile": source.location}
    if source.kind != "profile":
        files["Profile"] = folder / PROFILE
        own = statistic_files(config.measure, folder)
        files |= {f"Statistic {name}": path for name, path in own.items()}
    files["Figure"] = draw_profiles([profile], folder / "profile")
    out.print()
    for name, path in files.items():
        out.print(f"{name}: {path}", soft_wrap=True)


def _headline(profile: Profile) -> str:
    line = profile["model"] + (f" on {profile['text']}" if profile["text"] else "")
    settings = profile["settings"]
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
    errors: Mapping[str, Any] = profile.get("standard_error") or {}

    def work(name: str, space: str) -> list[str]:
        return _cells(profile["work"][name][space], errors.get("work", {}).get(name, {}).get(space))

    for name, spaces in profile["work"].items():
        built_in = name in STATISTICS
        yield {f"{name}_{space}" if built_in else name: work(name, space) for space in spaces}
    yield {
        "dimension": _cells(profile["dimension"], errors.get("dimension")),
        "residual norm": _cells(profile["residual_norm"], errors.get("residual_norm")),
    }


def _cells(means: list[float], errors: list[float] | None) -> list[str]:
    """A column with one number of decimals, at which its least value keeps three digits."""
    least = min((mean for mean in means if mean > 0), default=1.0)
    decimals = min(9, max(0, 2 - math.floor(math.log10(least))))
    if errors is None:
        return [f"{mean:.{decimals}f}" for mean in means]
    width = len(f"{max(errors):.{decimals}f}")
    return [
        f"{mean:.{decimals}f} ± {error:{width}.{decimals}f}"
        for mean, error in zip(means, errors, strict=True)
    ]


def _notes(profile: Profile) -> Iterator[str]:
    if profile.get("standard_error"):
        yield "± is one standard error over clouds."
    else:
        yield "There are no standard errors: they need two clouds or more (measure.sequences)."
    if gromov := profile.get("gromov"):
        shares = ", ".join(
            f"{space} {np.median(share):.0%}" for space, share in gromov["floor_share"].items()
        )
        settled = np.mean(list(gromov["converged"].values()))
        yield f"Gromov's floor, ε log N, as a median share of its identity bound: {shares}."
        yield f"Its solver converged in {settled:.1%} of the cases."
