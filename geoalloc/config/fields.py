"""Every setting declares what it means, and whether it can change a result.

`--help` shows the meaning, so it is a whole sentence that gives the unit.
"""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import field, fields
from typing import Any

from geoalloc.system.errors import require
from geoalloc.system.store import Settings

# Each limit lies well above the largest published model or run. They catch a slip of the hand,
# which would otherwise exhaust the machine or never end.
MAX_SEQUENCE = 2**24  # tokens
MAX_SEQUENCES = 10**6
MAX_TOKENS = 10**14
MAX_STEPS = 10**8


def hashed(default: Any, about: str, *, added: bool = False) -> Any:
    """A setting that changes a stored result, and so enters its fingerprint.

    A setting that is new since a release takes `added=True` and a default that gives the old
    behaviour. It stays out of the fingerprint while it holds that default.
    """
    metadata = {"hashed": True, "about": about, **({"omit_at": default} if added else {})}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def unhashed(default: Any, about: str, *, inner: Mapping[str, str] | None = None) -> Any:
    """A setting that changes no result, or that a fingerprint holds in a resolved form.

    If it is a mapping, `inner` says what each of its keys means.
    """
    metadata = {"hashed": False, "about": about, "inner": inner or {}}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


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
        value is None or minimum <= value < math.inf,
        f"{key} must be at least {minimum:g}, not {value}.",
    )


def at_most(key: str, value: float | None, limit: int) -> None:
    require(
        value is None or value <= limit,
        f"{key} is {value}, and geoalloc's limit is {limit:,}. Check the value.",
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
