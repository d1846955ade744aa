"""A config's FFN widths, and the settings behind them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from geoalloc.allocation.profile import Profile
from geoalloc.allocation.rules import calibrated_widths, fixed_widths, measured_widths
from geoalloc.allocation.widths import Budget
from geoalloc.config.allocation import Allocation
from geoalloc.config.fields import hashed_settings
from geoalloc.config.measure import STATISTICS
from geoalloc.config.root import Config
from geoalloc.system.errors import require
from geoalloc.system.logs import warn_once


@dataclass(frozen=True)
class Widths:
    values: list[int]
    rule: dict[str, Any]  # only the settings that bear on the values


def budget_of(config: Config) -> Budget:
    return Budget(config.size.layers, config.size.width, config.size.multiple)


def find_widths(config: Config) -> Widths | None:
    """The widths, or None if the reference would have to be measured first."""
    rule = config.allocation
    warn_of_ignored(rule)
    if not rule.needs_profile and rule.kind != "calibrated":
        return _widths(config, fixed_widths, {})
    budget_of(config).floor(rule.floor)  # a fault here must not wait for a download
    if rule.kind == "calibrated":
        from geoalloc.stages.calibration import find_calibration

        calibration = find_calibration(config)
        return _from_calibration(config, calibration) if calibration else None

    from geoalloc.stages.profile import find_profile

    if profile := find_profile(config):
        return _from_profile(config, profile)
    known = [*STATISTICS, *config.measure.statistics]
    require(
        rule.kind != "measured" or rule.statistic in known,
        f"allocation.statistic must be one of {', '.join(known)}, not {rule.statistic!r}. "
        "Your own statistics go under measure.statistics.",
    )
    return None


def ensure_widths(config: Config) -> Widths:
    """The widths, measuring the reference if the rule needs that."""
    if widths := find_widths(config):
        return widths
    if config.allocation.kind == "calibrated":
        from geoalloc.stages.calibration import ensure_calibration

        return _from_calibration(config, ensure_calibration(config))

    from geoalloc.stages.profile import ensure_profile

    return _from_profile(config, ensure_profile(config))


def warn_of_ignored(rule: Allocation) -> None:
    for key, value in rule.ignored().items():
        warn_once(f"Warning: allocation.{key}={value} has no effect on {rule.name}.")


def describe(config: Config, widths: Widths) -> str:
    """Two lines: the rule with its parameter count, and its widths."""
    return f"{headline(config, widths)}\nWidths: {' '.join(map(str, widths.values))}"


def headline(config: Config, widths: Widths) -> str:
    reference = f" from {widths.rule['reference']}" if "reference" in widths.rule else ""
    parameters = config.size.parameters(widths.values)
    return (
        f"{config.allocation.name}{reference}, size {config.size.name}: {parameters:,} parameters"
    )


def _from_profile(config: Config, profile: Profile) -> Widths:
    values_of = functools.partial(measured_widths, profile=profile)
    return _widths(config, values_of, _provenance(config, profile))


def _from_calibration(config: Config, calibration: dict[str, Any]) -> Widths:
    from geoalloc.stages.text import text_fingerprint

    provenance = {
        "reference": calibration["model"],
        "reference.revision": calibration["revision"],
        "reference.dtype": calibration["settings"]["dtype"],
        "text": calibration["text"],
        "text.fingerprint": text_fingerprint(config),
        **{f"calibrate.{key}": value for key, value in hashed_settings(config.calibrate).items()},
    }
    values_of = functools.partial(calibrated_widths, calibration=calibration)
    widths = _widths(config, values_of, provenance)
    warn_of_negative(calibration)
    return widths


def warn_of_negative(calibration: Mapping[str, Any]) -> None:
    fitted = enumerate(calibration["fit"]["lambda"], start=1)
    if negative := [str(layer) for layer, value in fitted if value < 0]:
        warn_once(
            f"Warning: calibrated takes {calibration['model']}'s negative λ as 0, in these layers: "
            f"{', '.join(negative)}. More calibrate.sequences make λ less noisy."
        )


def _widths(
    config: Config,
    values_of: Callable[[Allocation, Budget], list[int]],
    provenance: dict[str, Any],
) -> Widths:
    rule, budget = config.allocation, budget_of(config)
    values, settings = values_of(rule, budget), rule.settings()
    if settings.get("order", "original") != "original" and values == values_of(
        replace(rule, order="original"), budget
    ):
        warn_once(
            f"Warning: allocation.order={rule.order} leaves {rule.name}'s widths as they were."
        )
    if rule.kind not in ("uniform", "manual"):
        settings["size.multiple"] = budget.multiple
    return Widths(values, settings | provenance)


def _provenance(config: Config, profile: Profile) -> dict[str, Any]:
    """How the profile was measured. It may be a file that other settings than ours made."""
    statistic = config.allocation.settings().get("statistic")
    # Only Gromov work has an ε, and the dimension is fitted before points are drawn.
    idle = {"epsilon": statistic != "gromov", "points": statistic is None}
    names = {key: f"measure.{key}" for key in hashed_settings(config.measure) if not idle.get(key)}
    names |= {"dtype": "reference.dtype", "text_fingerprint": "text.fingerprint"}
    return {
        "reference": profile["model"],
        "reference.revision": profile["revision"],
        "text": profile["text"],
        **{names[key]: value for key, value in profile["settings"].items() if key in names},
    }
