"""The options of `allocation=`: what each means alone, and that a sweep keeps them apart."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from geoalloc.allocation.rules import read_settings, rule_name
from geoalloc.cli.settings import JobConfigs
from geoalloc.config.allocation import Allocation
from geoalloc.system.errors import UserError, require
from geoalloc.system.logs import warn_once


def preset(name: str) -> Allocation:
    """What `allocation=NAME` gives. Call it while Hydra runs."""
    return cast(
        Allocation, OmegaConf.to_object(compose("config", [f"allocation={name}"]).allocation)
    )


def named_rules(key: str, names: Sequence[str]) -> list[Allocation]:
    """The preset of each name in the setting `key`."""
    options = GlobalHydra.instance().config_loader().get_group_options("allocation")
    for name in names:
        require(name in options, f"Each of {key} must be one of {', '.join(options)}: not {name}.")
    return [preset(name) for name in names]


def require_distinct_rules(config_of: JobConfigs, jobs: list[list[str]]) -> None:
    """An `allocation.*` key reaches every rule of a sweep, though it may be meant for one."""
    groups: dict[str, dict[str, list[str]]] = {}
    for job in jobs:
        keys = " ".join(each for each in job if each.lstrip("+").startswith("allocation."))
        option = dict(each.partition("=")[::2] for each in job).get("allocation")
        if keys and option:
            groups.setdefault(keys, {}).setdefault(option, job)
    for keys, by_option in groups.items():
        if len(by_option) > 1:
            _require_distinct(config_of, keys, by_option)


def _require_distinct(config_of: JobConfigs, keys: str, jobs: dict[str, list[str]]) -> None:
    presets, rules = {option: preset(option) for option in jobs}, {}
    for option, job in jobs.items():
        with suppress(UserError, InterpolationResolutionError):  # such a job fails in its turn
            rules[option] = config_of(job).allocation
    for option, rule in rules.items():
        own, name = presets[option], rule_name(rule)
        replaced = own.statistic not in (None, rule.statistic)
        for other in (other for other in rules if presets[other] != own):
            meant_for_other = (
                "statistic" in read_settings(presets[other]) and not presets[other].statistic
            )
            require(
                name != rule_name(rules[other]) and not (replaced and meant_for_other),
                f"{keys} reaches both {option} and {other}, and turns {option} into {name}. "
                "Give each rule that needs its own settings a command of its own.",
            )
    for option, rule in rules.items():
        if (name := rule_name(rule)) != rule_name(presets[option]):
            warn_once(f"With {keys}, allocation={option} runs as {name}.")
