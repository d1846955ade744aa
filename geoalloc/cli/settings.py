"""From Hydra's composed config to checked dataclasses, and from a sweep to its jobs."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, cast

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from geoalloc.allocation.rules import check_rule
from geoalloc.config.root import Config
from geoalloc.config.trainer import check_trainer
from geoalloc.system.errors import UserError


def checked(composed: DictConfig, schema: type) -> Any:
    """The config as an instance of `schema`. Hydra alone would drop `+typo=3` in silence."""
    values = {key: composed[key] for key in composed if key != "hydra"}
    for key in _unknown_keys(values, schema):
        raise UserError(_unknown(key, schema))
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), _resolved(values)))
    if isinstance(config, Config):
        check_rule(config.allocation)
    return config


def _resolved(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


def _unknown_keys(values: Mapping[Any, Any], schema: Any, prefix: str = "") -> Iterator[str]:
    types = {key.name: key.type for key in fields(schema)}
    for key in values:
        if key not in types:
            yield f"{prefix}{key}"
        elif is_dataclass(types[key]) and isinstance(values[key], Mapping):
            yield from _unknown_keys(values[key], types[key], f"{prefix}{key}.")


def _all_keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for key in fields(schema):
        yield prefix + key.name
        if is_dataclass(key.type):
            yield from _all_keys(key.type, f"{prefix}{key.name}.")


def _unknown(key: str, schema: type) -> str:
    known = list(_all_keys(schema))
    close = [name for name in known if name.endswith(f".{key}")]
    close += difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]}?" if close else "--help lists the keys."
    return f"Unknown key {key}. {advice}"


def one_line(error: Exception, schema: type) -> str:
    """Hydra's or OmegaConf's complaint, which spans lines and may advise a harmful `+`."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"Unknown {group}={option}. Choose from {', '.join(error.options)}."
    if match := re.match(r"Could not override '([^']+)'", text):
        key = match[1]
        if not key.startswith(("trainer.", "measure.statistics.")):
            return _unknown(key, schema)
        if key.startswith("trainer."):
            try:
                check_trainer({key.removeprefix("trainer."): True})
            except UserError as refusal:
                if key in str(refusal):
                    return str(refusal)
        return f"{key} is not set by default. Add it with a plus: +{key}=VALUE."
    if match := re.match(r"Ambiguous value for argument '([^=]+)=", text):
        return f"{match[1]} has several values. Add -m to sweep, or quote: \"{match[1]}='a,b'\"."
    for cause in (error, error.__cause__):
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return f"{cause.full_key}: {str(cause).splitlines()[0]}."
    if "override_grammar" in text:
        return (
            f"Cannot parse an argument ({text.splitlines()[0]}). Write KEY=VALUE, and quote a "
            "value that holds brackets, commas or the like: \"KEY='VALUE'\"."
        )
    return " ".join(text.split())


def typed_overrides(hydra: Any) -> list[str]:
    """The command's KEY=VALUE arguments, with any `${...}` in them left as it was typed."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task))


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def runs_here(composed: DictConfig) -> bool:
    return "BasicLauncher" in composed.hydra.launcher._target_


def sweep_jobs(composed: DictConfig) -> list[list[str]]:
    """The overrides of each job, in the order of Hydra's basic sweeper."""
    preset = composed.hydra.sweeper.get("params") or {}
    arguments = [f"{key}={value}" for key, value in preset.items()]
    axes = {}
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())  # for glob(...)
    for override in parser.parse_overrides([*arguments, *typed_overrides(composed.hydra)]):
        key = override.get_key_element()
        values = (
            override.sweep_string_iterator()
            if override.is_sweep_override()
            else [override.get_value_element_as_str()]
        )
        axes[key] = [f"{key}={value}" for value in values]
    return [list(job) for job in itertools.product(*axes.values())]


def job_config(composed: DictConfig, overrides: list[str], schema: type) -> Any:
    return checked(compose(composed.hydra.job.config_name, overrides), schema)
