"""`calibrate.*`: the error-width curves."""

from dataclasses import dataclass

from geoalloc.config.fields import hashed


@dataclass
class Calibrate:
    seed: int = hashed(0)
