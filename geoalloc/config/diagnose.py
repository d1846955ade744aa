"""`diagnose.*`: the perturbation diagnostics."""

from dataclasses import dataclass

from geoalloc.config.fields import hashed


@dataclass
class Diagnose:
    seed: int = hashed(0)
