"""Every setting declares whether it can change a result, and so enters a fingerprint."""

import copy
import math
from collections.abc import Collection
from dataclasses import field, fields
from typing import Any

from geoalloc.system.errors import require
from geoalloc.system.store import Settings


def hashed(default: Any, *, added: bool = False) -> Any:
    """A setting that changes a stored result.

    A setting that is new since a release takes `added=True` and a default that gives the old
    behaviour. It stays out of the fingerprint while it holds that default.
    """
    metadata = {"hashed": True, **({"omit_at": default} if added else {})}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def unhashed(default: Any) -> Any:
    """A setting that changes no result, or that a fingerprint holds in a resolved form."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"hashed": False})


def hashed_settings(section: Any) -> Settings:
    """The settings of a config section that enter its fingerprint."""
    return {
        key.name: getattr(section, key.name)
        for key in fields(section)
        if key.metadata["hashed"]
        and not (
            "omit_at" in key.metadata and getattr(section, key.name) == key.metadata["omit_at"]
        )
    }


def at_least(key: str, value: float | None, minimum: float) -> None:
    require(
        value is None or (math.isfinite(value) and value >= minimum),
        f"{key} must be at least {minimum:g}, not {value}.",
    )


def positive(key: str, value: float | None) -> None:
    require(
        value is None or (math.isfinite(value) and value > 0),
        f"{key} must be above 0, not {value}.",
    )


def between(key: str, value: float, low: float, high: float) -> None:
    require(low <= value <= high, f"{key} must be from {low:g} to {high:g}, not {value}.")


def one_of(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{key} must be one of {', '.join(choices)}, not {value!r}.")
