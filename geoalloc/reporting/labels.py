"""Tell things of one name apart, by the settings in which they differ."""

import json
from collections.abc import Sequence
from typing import Any

from geoalloc.system.store import Settings


def differences(names: Sequence[str], settings: Sequence[Settings]) -> list[str]:
    """For each item, `key=value, ...` for its settings that a namesake does not share."""
    labels = []
    for name, own in zip(names, settings, strict=True):
        namesakes = [other for each, other in zip(names, settings, strict=True) if each == name]
        keys = [key for key in own if any(other.get(key) != own[key] for other in namesakes)]
        labels.append(", ".join(f"{key}={setting_text(own[key])}" for key in keys))
    return labels


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with #1, #2, ... after any that occurs more than once."""
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
