"""Every setting declares what it means, and whether it can change a result.

`--help` shows the meaning, so it is a whole sentence that gives the unit.
"""

import copy
import sys
from collections.abc import Mapping
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from geoalloc.errors import UserError
from geoalloc.store import Settings

# Each limit lies well above the largest published model or run. They catch a slip of the hand,
# which would otherwise exhaust the machine or never end.
MAX_SEQUENCE = 2**24  # tokens
MAX_SEQUENCES = 10**6
MAX_TOKENS = 10**14
MAX_STEPS = 10**8

_REFUSALS = {
    "ge": "{key} must be at least {limit}, not {value}.",
    "gt": "{key} must be above {limit}, not {value}.",
    "le": "{key} must be at most {limit}, not {value}.",
    "lt": "{key} must be below {limit}, not {value}.",
    "choices": "{key} must be one of {limit}, not {value!r}.",
}


def hashed(default: Any, about: str, *, added: bool = False, **bounds: Any) -> Any:
    """A setting that changes a stored result, and so enters its fingerprint.

    A setting that is new since a release takes `added=True` and a default that gives the old
    behaviour. It stays out of the fingerprint while it holds that default.

    `bounds` are any of `ge`, `gt`, `le`, `lt` and `choices`. `check_bounds` enforces them.
    """
    return _setting(default, about, bounds, hashed=True, added=added)


def unhashed(
    default: Any, about: str, *, inner: Mapping[str, str] | None = None, **bounds: Any
) -> Any:
    """A setting that changes no result, or that a fingerprint holds in a resolved form.

    If it is a mapping, `inner` says what each of its keys means.
    """
    return _setting(default, about, bounds, hashed=False, inner=inner)


def _setting(default: Any, about: str, bounds: Settings, **metadata: object) -> Any:
    checks = [(_bounded(*each), _REFUSALS[each[0]], each[1]) for each in bounds.items()]
    metadata |= {"default": default, "about": about, "checks": checks}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def _bounded(bound: str, limit: Any) -> Any:
    """The type of the values that keep to one bound. None of them is infinite or NaN."""
    if bound == "choices":
        return Literal[tuple(limit)]
    finite: Settings = {"le": sys.float_info.max} if bound in ("ge", "gt") else {}
    return Annotated[float, msgspec.Meta(**{bound: limit}, **finite)]


def check_bounds(section: Any, name: str = "") -> None:
    """Require each setting of the section `name` to be None, or within its declared bounds."""
    for setting in fields(section):
        value = getattr(section, setting.name)
        # msgspec takes no integer beyond 64 bits.
        checked = float(max(-1e308, min(value, 1e308))) if isinstance(value, int) else value
        for kind, refusal, limit in setting.metadata.get("checks", ()) if value is not None else ():
            try:
                msgspec.convert(checked, kind)
            except msgspec.ValidationError:
                key = f"{name}.{setting.name}".lstrip(".")
                shown = f"{limit:,}" if isinstance(limit, int | float) else ", ".join(limit)
                raise UserError(refusal.format(key=key, value=value, limit=shown)) from None


def hashed_settings(section: Any) -> Settings:
    """The settings of a config section that enter its fingerprint."""
    return {
        key.name: getattr(section, key.name)
        for key in fields(section)
        if key.metadata["hashed"]
        and not (key.metadata["added"] and getattr(section, key.name) == key.metadata["default"])
    }


_PACKAGE = Path(__file__).resolve().parent
# A wheel holds conf/ inside the package; a checkout holds it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
