"""From Hydra's composed config to checked dataclasses, and from a sweep to its jobs."""

import copy
import difflib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass
from operator import getitem
from typing import Any, cast

import msgspec
from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from geoalloc.allocation.rules import check_rule
from geoalloc.config import Config
from geoalloc.errors import UserError, require
from geoalloc.logs import log_failure
from geoalloc.training.settings import check_trainer

MAX_JOBS = 10_000  # of one sweep
_UNRESOLVED = re.compile(r"\$\{|\?\?\?")  # OmegaConf's interpolation, and its missing value
_OPTION_OF_GROUP = re.compile(r"\w+=[\w-]+")


def checked(composed: DictConfig, schema: type) -> Any:
    """The config as an instance of `schema`. Hydra alone would drop `+typo=3` in silence."""
    values = {key: composed[key] for key in composed if key != "hydra"}
    for key in _unknown_keys(values, schema):
        raise UserError(_unknown(key, schema))
    typed = OmegaConf.merge(OmegaConf.structured(schema), _resolved(values))
    return _with_sound_rule(OmegaConf.to_object(typed))


def _with_sound_rule(config: Any) -> Any:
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


@functools.cache
def declared_keys(schema: Any, prefix: str = "") -> dict[str, Field[Any]]:
    """Every section and setting, by its dotted key."""
    declared = {}
    for key in fields(schema):
        declared[prefix + key.name] = key
        if isinstance(key.type, type) and is_dataclass(key.type):
            declared |= declared_keys(key.type, f"{prefix}{key.name}.")
    return declared


def _unknown(key: str, schema: type) -> str:
    known = list(declared_keys(schema))
    close = [name for name in known if name.endswith(f".{key}")]
    close += difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]}?" if close else "--help lists the keys."
    return f"Unknown key {key}. {advice}"


def describe(error: Exception, schema: type) -> str:
    """Any failure as one line."""
    is_of_settings = isinstance(error, HydraException | OmegaConfBaseException)
    return _one_line(error, schema) if is_of_settings else log_failure(error)


def _one_line(error: Exception, schema: type) -> str:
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


def runs_here(hydra: Any) -> bool:
    return "BasicLauncher" in hydra.launcher._target_


def sweep_jobs(composed: DictConfig) -> list[list[str]]:
    """The overrides of each job, in the order of Hydra's basic sweeper."""
    preset = composed.hydra.sweeper.get("params") or {}
    arguments = [f"{key}={value}" for key, value in preset.items()]
    axes = {}
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())  # for glob(...)
    for override in parser.parse_overrides([*arguments, *typed_overrides(composed.hydra)]):
        key = override.get_key_element()
        axes[key] = [f"{key}={value}" for value in _values(override)]
    require_few_enough(math.prod(map(len, axes.values())), "This sweep")
    return [list(job) for job in itertools.product(*axes.values())]


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if isinstance(span := override.value(), RangeSweep):
        require(span.step, f"{override.input_line} has a step of 0.")
        length = cast(float, span.stop) - (span.start or 0)
        require_few_enough(length / span.step, str(override.input_line))
    values = list(override.sweep_string_iterator())
    require(values, f"{override.input_line} gives no value, so there is no job to run.")
    return values


def require_few_enough(jobs: float, cause: str) -> None:
    require(
        jobs <= MAX_JOBS,
        f"{cause} makes {jobs:,.0f} jobs, and geoalloc's limit is {MAX_JOBS:,} for one command.",
    )


class JobConfigs:
    """The checked config of each job of one command.

    Hydra and OmegaConf take a fifth of a second a job. So jobs that differ only in numbers share
    one composition, and whatever that leaves in doubt is composed in full.
    """

    def __init__(self, composed: DictConfig, schema: type) -> None:
        self.name, self.schema = composed.hydra.job.config_name, schema
        self._shared: dict[tuple[str, ...], Any] = {}

    def __call__(self, overrides: list[str]) -> Any:
        plain = [each for each in overrides if self._is_plain(each, overrides)]
        rest = tuple(each for each in overrides if each not in plain)
        if rest not in self._shared:
            self._shared[rest] = OmegaConf.to_container(compose(self.name, list(rest)))
        values = copy.deepcopy(self._shared[rest])
        if not _UNRESOLVED.search(repr(values)) and not any(_unknown_keys(values, self.schema)):
            with suppress(msgspec.ValidationError, KeyError):
                for override in plain:
                    *sections, key = key_of(override).split(".")
                    functools.reduce(getitem, sections, values)[key] = _value_of(override)
                return _with_sound_rule(msgspec.convert(values, self.schema))
        return checked(compose(self.name, overrides), self.schema)

    def _is_plain(self, override: str, overrides: list[str]) -> bool:
        """Whether it sets one number that nothing else on the line sets or removes."""
        key = override.partition("=")[0]
        touching = [each for each in overrides if f"{key}.".startswith(f"{key_of(each)}.")]
        return (
            key in declared_keys(self.schema)
            and isinstance(_value_of(override), int | float)
            and all(each == override or _OPTION_OF_GROUP.fullmatch(each) for each in touching)
        )


@functools.cache
def _value_of(override: str) -> object:
    return OverridesParser.create().parse_override(override).value()
