"""`allocation.*`: the rule. A run is named by its widths, so no key here is hashed."""

from dataclasses import dataclass, fields
from typing import Any

from geoalloc.config.fields import at_least, one_of, positive, unhashed
from geoalloc.config.measure import SPACES, STATISTICS
from geoalloc.system.errors import require

_SOLVER = ("regularity", "exponent", "width_unit", "floor")
# The settings that each kind of rule reads.
_READS = {
    "uniform": (),
    "cosine": ("taper", "order", "seed"),
    "linear": ("taper", "order", "seed"),
    "manual": ("widths", "order", "seed"),
    "dimension_only": (*_SOLVER, "order", "seed"),
    "calibrated": ("smoothing", "exponent", "floor", "order", "seed"),
    "measured": (
        *("statistic", "space", "reverse_work", "smoothing", "sensitivity"),
        *(*_SOLVER, "order", "seed"),
    ),
}


@dataclass
class Allocation:
    label: str | None = unhashed(None)  # your own name for the rule
    kind: str = unhashed("uniform")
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
    widths: list[int] | None = unhashed(None)
    order: str = unhashed("original")
    seed: int = unhashed(0)  # of the shuffle

    def __post_init__(self) -> None:
        one_of("allocation.kind", self.kind, _READS)
        one_of("allocation.space", self.space, SPACES)
        one_of("allocation.exponent", self.exponent, ("layer", "mean"))
        one_of("allocation.width_unit", self.width_unit, ("uniform", "neurons"))
        one_of("allocation.order", self.order, ("original", "reversed", "permuted"))
        at_least("allocation.smoothing", self.smoothing, 0)
        positive("allocation.regularity", self.regularity)
        at_least("allocation.floor", self.floor, 0)
        at_least("allocation.seed", self.seed, 0)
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
        require(
            self.kind != "manual" or self.widths,
            "allocation=manual needs one width for each layer: 'allocation.widths=[256,192,...]'.",
        )
        require(
            self.kind != "measured" or self.statistic,
            f"This rule needs allocation.statistic=, one of {', '.join(STATISTICS)} or a name "
            "in measure.statistics.",
        )

    @property
    def name(self) -> str:
        """The label, or else a name that follows the settings, so that no override belies it."""
        read = self.settings()
        parts = [
            "anti" if read.get("reverse_work") else None,
            read.get("statistic", self.kind),
            read.get("space"),
            *(
                read.get(key)
                for key in ("exponent", "width_unit", "order")
                if getattr(self, key) != getattr(Allocation(), key)
            ),
        ]
        return self.label or "_".join(filter(None, parts))

    @property
    def needs_profile(self) -> bool:
        return self.kind in ("measured", "dimension_only")

    def settings(self) -> dict[str, Any]:
        """The settings that bear on this rule's widths."""
        idle = {
            "seed": self.order != "permuted",
            "width_unit": self.exponent == "mean",  # one exponent makes the solution free of units
            "space": self.statistic not in STATISTICS,
        }
        return {
            key: getattr(self, key) for key in ("kind", *_READS[self.kind]) if not idle.get(key)
        }

    def ignored(self) -> dict[str, Any]:
        """The settings that were moved from their defaults, and that this rule does not read."""
        read, default = {"label", *self.settings()}, Allocation()
        return {
            key.name: getattr(self, key.name)
            for key in fields(self)
            if key.name not in read and getattr(self, key.name) != getattr(default, key.name)
        }
