"""Profiles to allocate from. They are made up around GPT-2's curves, since no model is loaded."""

import numpy as np

from geoalloc.allocation.measurements import FORMAT, Profile, Quantities, summarise
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS
from geoalloc.store import write_json

WORK = [1.82, 1.15, 1.00, 1.00, 1.01, 0.86, 0.82, 0.85, 0.84, 0.95, 0.84, 0.87]
DIMENSION = [4.3, 3.4, 4.2, 5.5, 7.0, 7.7, 8.1, 8.0, 7.6, 7.7, 7.3, 8.2]


def profile_of(work, dimension, **fields):
    """From per-cloud values: `work[statistic][space]` and `dimension`, each (clouds, layers)."""
    about = {"model": "made-up", "revision": "abc", "text": "prose"}
    return Profile(**about | summarise(Quantities(work, dimension, dimension)) | fields)


def noisy_profile(seed=0, clouds=8, noise=0.1, **fields):
    """Each of the nine kinds of work has its own tilt, and topo/hyper has none."""
    rng = np.random.default_rng(seed)

    def around(curve):
        return (curve * (1 + noise * rng.standard_normal((clouds, 12)))).tolist()

    work = {
        statistic: {
            space: around(WORK * np.exp(np.linspace(0, 3 * row + 2 - column, 12) / 2))
            for column, space in enumerate(SPACES)
        }
        for row, statistic in enumerate(STATISTICS)
    }
    return profile_of(work, around(np.array(DIMENSION)), **fields)


def stored(path, profile):
    """Write `profile`, and return the override that makes it the reference."""
    write_json(path, vars(profile), format=FORMAT)
    return f"reference.source={path}"
