"""`allocation.*`: the rule. A run is named by its widths, so no key here is hashed."""

from dataclasses import dataclass

from geoalloc.config.fields import at_least, between, one_of, positive, unhashed
from geoalloc.config.measure import SPACES
from geoalloc.system.errors import require
from geoalloc.system.store import Settings


@dataclass
class Allocation:
    label: str | None = unhashed(None)  # your own name for the rule
    kind: str = unhashed("uniform")  # a row of the rule table
    statistic: str | None = unhashed(None)  # topo, gromov, shift, or one of measure.statistics
    space: str = unhashed("raw")
    reverse_work: bool = unhashed(False)  # the dimensions stay in place
    smoothing: float = unhashed(0.08)  # σ, in relative depth
    sensitivity: list[float] | None = unhashed(None)  # λ by reference layer; by default 1
    regularity: float = unhashed(3.0)  # s, in the exponent s/d
    exponent: str = unhashed("layer")
    width_unit: str = unhashed("uniform")
    floor: float = unhashed(0.25)  # share of the uniform width
    taper: float = unhashed(0.5)  # from 1 + taper to 1 - taper of the uniform width
    tilt: float = unhashed(0.0)  # positive: wider late
    bow: float = unhashed(0.0)  # positive: wider at both ends
    widths: list[int] | None = unhashed(None)
    order: str = unhashed("original")
    seed: int = unhashed(0)  # of the shuffle
    function: Settings = unhashed({"_target_": None})  # module.function, and its options

    def __post_init__(self) -> None:
        one_of("allocation.space", self.space, SPACES)
        one_of("allocation.exponent", self.exponent, ("layer", "mean"))
        one_of("allocation.width_unit", self.width_unit, ("uniform", "neurons"))
        one_of("allocation.order", self.order, ("original", "reversed", "permuted"))
        at_least("allocation.smoothing", self.smoothing, 0)
        positive("allocation.regularity", self.regularity)
        at_least("allocation.floor", self.floor, 0)
        at_least("allocation.seed", self.seed, 0)
        between("allocation.tilt", self.tilt, -100, 100)
        between("allocation.bow", self.bow, -100, 100)
        require(
            -1 < self.taper < 1, f"allocation.taper must lie between -1 and 1, not {self.taper}."
        )
        for key, minimum in (("sensitivity", 0), ("widths", 1)):
            for value in getattr(self, key) or ():
                require(
                    not isinstance(value, list | dict),
                    f"allocation.{key} must be a flat list of numbers.",
                )
                at_least(f"Each of allocation.{key}", value, minimum)
