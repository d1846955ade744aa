"""The options of `allocation=`, and the check that each typed setting does what it says."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from geoalloc.allocation.rules import read_settings, rule_name, rule_presets
from geoalloc.allocation.settings import Allocation
from geoalloc.cli.arguments import key_of
from geoalloc.config import Config
from geoalloc.errors import require
from geoalloc.geometry.work import ON_DEMAND, STATISTICS
from geoalloc.logs import log

_NAMING = ("kind", "statistic", "space", "reverse_work", "exponent", "width_unit", "order")


def preset(name: str) -> Allocation:
    """What `allocation=NAME` gives. Call it while Hydra runs."""
    folders = (source.path for source in GlobalHydra.instance().config_loader().get_sources())
    is_own = any(Path(folder, "allocation", f"{name}.yaml").exists() for folder in folders)
    if name in rule_presets() and not is_own:
        return Allocation(**rule_presets()[name])  # Hydra would take a fifth of a second
    return cast(
        Allocation, OmegaConf.to_object(compose("config", [f"allocation={name}"]).allocation)
    )


def named_rules(key: str, names: Sequence[str]) -> list[Allocation]:
    """The preset of each name in the setting `key`."""
    options = GlobalHydra.instance().config_loader().get_group_options("allocation")
    for name in names:
        require(name in options, f"Each of {key} must be one of {', '.join(options)}: not {name}.")
    return [preset(name) for name in names]


def require_settings_apply(jobs: Sequence[tuple[list[str], Config]]) -> None:
    """Each job is its overrides and its config. A setting may be meant for only some of them."""
    groups: dict[str, dict[str, Allocation]] = {}
    for overrides, config in jobs:
        keys = " ".join(each for each in overrides if key_of(each).startswith("allocation."))
        option = dict(each.partition("=")[::2] for each in overrides).get("allocation")
        if keys and option:
            groups.setdefault(keys, {})[option] = config.allocation
    for keys, rules in groups.items():
        _require_named_rules(keys, rules)
    typed = {".".join(key_of(each).split(".")[:2]) for overrides, _ in jobs for each in overrides}
    moved = dict.fromkeys(each for _, config in jobs for each in _moved_settings(config))
    idle = [(key, reason) for key, reason in moved if reason]
    for key, reason in idle:
        require(
            key not in typed or (key, None) in moved,
            f"{key} has no effect, since {reason}. Leave it out, or change that.",
        )
    for key, reason in idle:
        if key.startswith("train."):  # nobody expects one rule to read another's settings
            log.info("%s is not used where %s.", key, reason)


def _moved_settings(config: Config) -> Iterator[tuple[str, str | None]]:
    """Each setting of the rule or of training that is off its default, and why if it is idle."""
    rule, ignored = config.allocation, config.train.ignored()
    for key in _moved(config.train):
        yield f"train.{key}", ignored.get(key)
    for key in _moved(rule):
        if key in (*read_settings(rule), "label"):
            yield f"allocation.{key}", None
        elif (rule.kind, key) != ("uniform", "floor"):  # uniform keeps to any floor
            yield f"allocation.{key}", f"allocation is {rule_name(rule)}"


def _moved(section: object) -> list[str]:
    default = vars(type(section)())
    return [key for key, value in vars(section).items() if value != default[key]]


def _require_named_rules(keys: str, rules: dict[str, Allocation]) -> None:
    """The settings `keys` may add to what an option's name says, but not contradict it."""
    presets, default = {option: preset(option) for option in rules}, Allocation()
    readers = sum("statistic" in read_settings(rule) for rule in rules.values())
    for option, rule in rules.items():
        named, name = read_settings(presets[option]), rule_name(rule)
        if readers == 1 and rule.statistic not in (*STATISTICS, *ON_DEMAND):
            named.pop("statistic", None)  # the user's own can be meant for no other rule
        now = replace(default, **read_settings(rule))
        for key in (key for key in _NAMING if key in named):
            require(
                named[key] == getattr(now, key)
                or (key not in ("kind", "space") and named[key] == getattr(default, key)),
                f"allocation={option} means allocation.{key}={named[key]}, and {keys} would "
                "change that. Name the rule that you mean: allocation=custom takes any statistic "
                "and space. In a sweep, give that rule a command of its own.",
            )
        for other in (other for other in rules if presets[other] != presets[option]):
            require(
                name != rule_name(rules[other]),
                f"{keys} reaches both {option} and {other}, and turns both into {name}. "
                "Give each rule that needs its own settings a command of its own.",
            )
