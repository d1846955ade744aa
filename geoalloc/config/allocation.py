"""`allocation.*`: the rule. A run is named by its widths, so no key here is hashed."""

from dataclasses import dataclass

from geoalloc.config.fields import unhashed


@dataclass
class Allocation:
    name: str = unhashed("uniform")
    kind: str = unhashed("uniform")
