"""From Hydra's composed config to checked dataclasses, and from its errors to one line."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from geoalloc.allocation.rules import check_rule
from geoalloc.config import Config
from geoalloc.errors import UserError
from geoalloc.logs import log_failure
from geoalloc.training.settings import check_trainer


def checked(composed: DictConfig, schema: type) -> Any:
    """The config as an instance of `schema`. Hydra alone would drop `+typo=3` in silence."""
    values = {key: composed[key] for key in composed if key != "hydra"}
    for key in unknown_keys(values, schema):
        raise UserError(_unknown(key, schema))
    typed = OmegaConf.merge(OmegaConf.structured(schema), _resolved(values))
    return with_sound_rule(OmegaConf.to_object(typed))


def with_sound_rule(config: Any) -> Any:
    if isinstance(config, Config):
        check_rule(config.allocation)
    return config


def _resolved(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


def unknown_keys(values: Mapping[Any, Any], schema: Any, prefix: str = "") -> Iterator[str]:
    types = {key.name: key.type for key in fields(schema)}
    for key in values:
        if key not in types:
            yield f"{prefix}{key}"
        elif is_dataclass(types[key]) and isinstance(values[key], Mapping):
            yield from unknown_keys(values[key], types[key], f"{prefix}{key}.")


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
    advice = f"Did you mean {close[0]}?" if close else "--help-all lists the keys."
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
