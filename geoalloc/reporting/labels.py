"""Tell things of one name apart, by the settings in which they differ."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoalloc.allocation.measurements import Profile
from geoalloc.store import Settings


def differences(names: Sequence[str], settings: Sequence[Settings]) -> list[str]:
    """For each item, `key=value, ...` for its settings that a namesake does not share."""
    namesakes = defaultdict(list)
    for name, own in zip(names, settings, strict=True):
        namesakes[name].append(own)
    labels = []
    for name, own in zip(names, settings, strict=True):
        keys = [key for key in own if any(other.get(key) != own[key] for other in namesakes[name])]
        labels.append(", ".join(f"{key}={setting_text(own[key])}" for key in keys))
    return labels


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with #1, #2, ... after any that occurs more than once."""
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def profile_labels(profiles: Sequence[Profile]) -> list[str]:
    """Each model's name, and whatever tells its profiles apart."""
    models = [profile.model for profile in profiles]
    details = differences(models, [_settings(profile) for profile in profiles])
    return numbered(
        [
            f"{model} ({detail})" if detail else model
            for model, detail in zip(models, details, strict=True)
        ]
    )


def _settings(profile: Profile) -> Settings:
    # Lists, such as each cloud's size, follow from the rest and would swamp a legend.
    scalars = {key: value for key, value in profile.settings.items() if np.isscalar(value)}
    return {
        "revision": (profile.revision or "")[:10] or None,
        "text": profile.text,
        **scalars,
    }


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
