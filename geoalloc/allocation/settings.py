"""`allocation.*`: the rule. A run is named by its widths, so no key here is hashed."""

from dataclasses import dataclass

from geoalloc.errors import require
from geoalloc.geometry.names import SPACES
from geoalloc.settings import at_least, between, one_of, positive, unhashed
from geoalloc.store import Settings


@dataclass
class Allocation:
    label: str | None = unhashed(None, "Your own name for the rule, in folders and reports.")
    kind: str = unhashed("uniform", "How the widths are found. Choosing allocation=NAME sets it.")
    statistic: str | None = unhashed(
        None,
        "The work that a measured rule reads: topo, gromov, shift, or one of measure.statistics.",
    )
    space: str = unhashed("raw", "How that work measures distance: raw, sphere or hyper.")
    reverse_work: bool = unhashed(False, "Reverse the work in depth. The dimensions stay in place.")
    smoothing: float = unhashed(
        0.08, "σ of the Gaussian that smooths the work, as a share of the depth. 0 turns it off."
    )
    sensitivity: list[float] | None = unhashed(
        None, "λ: a list of factors on the work, one for each reference layer. By default all 1."
    )
    regularity: float = unhashed(
        3.0, "The paper's s: a layer of dimension d has an error that falls as width^(-s/d)."
    )
    exponent: str = unhashed(
        "layer", "layer uses each layer's own dimension in that exponent. mean uses their mean."
    )
    width_unit: str = unhashed(
        "uniform",
        "uniform counts width in multiples of the uniform width. neurons is the paper's unit.",
    )
    floor: float = unhashed(
        0.25,
        "The least width of a layer, as a share of the uniform width, rounded up to "
        "size.multiple. cosine, linear and manual ignore it.",
    )
    taper: float = unhashed(
        0.5,
        "cosine and linear run from 1 + taper to 1 - taper times the uniform width. Below 0, "
        "they widen with depth.",
    )
    tilt: float = unhashed(
        0.0,
        "For shape: above 0 widens late layers. Root mean square, as a share of the uniform width.",
    )
    bow: float = unhashed(
        0.0, "For shape: above 0 widens both ends against the middle, in the unit of tilt."
    )
    widths: list[int] | None = unhashed(
        None,
        "For manual: each layer's FFN width, in neurons. They must sum to the budget, and are "
        "not rounded.",
    )
    order: str = unhashed("original", "Reorder the final widths: original, reversed or permuted.")
    seed: int = unhashed(0, "Chooses the shuffle of order=permuted.")
    function: Settings = unhashed(
        {"_target_": None},
        "For function: your module.name in _target_, and its options as further keys.",
    )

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
