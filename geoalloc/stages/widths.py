"""A config's FFN widths, and the settings behind them."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

from geoalloc.allocation.profile import Profile
from geoalloc.allocation.rules import fixed_widths, measured_widths
from geoalloc.allocation.widths import Budget
from geoalloc.config.allocation import Allocation
from geoalloc.config.fields import hashed_settings
from geoalloc.config.measure import STATISTICS
from geoalloc.config.root import Config
from geoalloc.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Widths:
    values: list[int]
    rule: dict[str, Any]  # only the settings that bear on the values


def budget_of(config: Config) -> Budget:
    return Budget(config.size.layers, config.size.width, config.size.multiple)


def find_widths(config: Config) -> Widths | None:
    """The widths, or None if the reference would have to be measured first."""
    rule = config.allocation
    for key, value in rule.ignored().items():
        _warn_once(f"Warning: allocation.{key}={value} has no effect on {rule.name}.")
    if not rule.needs_profile:
        return _widths(config, None)
    budget_of(config).floor(rule.floor)  # a fault here must not wait for a download

    from geoalloc.stages.profile import find_profile

    if profile := find_profile(config):
        return _widths(config, profile)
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

    from geoalloc.stages.profile import ensure_profile

    return _widths(config, ensure_profile(config))


def describe(config: Config, widths: Widths) -> str:
    """Two lines: the rule with its parameter count, and its widths."""
    return f"{headline(config, widths)}\nWidths: {' '.join(map(str, widths.values))}"


def headline(config: Config, widths: Widths) -> str:
    reference = f" from {widths.rule['reference']}" if "reference" in widths.rule else ""
    parameters = config.size.parameters(widths.values)
    return (
        f"{config.allocation.name}{reference}, size {config.size.name}: {parameters:,} parameters"
    )


def _widths(config: Config, profile: Profile | None) -> Widths:
    rule, budget = config.allocation, budget_of(config)

    def values_of(rule: Allocation) -> list[int]:
        return measured_widths(rule, budget, profile) if profile else fixed_widths(rule, budget)

    values, settings = values_of(rule), rule.settings()
    if settings.get("order", "original") != "original" and values == values_of(
        replace(rule, order="original")
    ):
        _warn_once(
            f"Warning: allocation.order={rule.order} leaves {rule.name}'s widths as they were."
        )
    if rule.kind not in ("uniform", "manual"):
        settings["size.multiple"] = budget.multiple
    if profile:
        settings |= _provenance(config, profile)
    return Widths(values, settings)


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


@functools.cache
def _warn_once(message: str) -> None:
    """One job asks for its widths several times."""
    log.warning("%s", message)
