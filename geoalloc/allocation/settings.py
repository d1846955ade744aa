"""`allocation.*`: the rule. A run is named by its widths, so no key here is hashed."""

import math
from dataclasses import dataclass

from geoalloc.errors import require
from geoalloc.geometry.spaces import SPACES
from geoalloc.settings import check_bounds, unhashed
from geoalloc.store import Settings


@dataclass
class Allocation:
    label: str | None = unhashed(None, "Your own name for the rule, in folders and reports.")
    kind: str = unhashed("uniform", "How the widths are found. Choosing allocation=NAME sets it.")
    statistic: str | None = unhashed(
        None,
        "The work that a measured rule reads: topo, gromov, shift, or one of measure.statistics.",
    )
    space: str = unhashed(
        "raw", "How that work measures distance: raw, sphere or hyper.", choices=SPACES
    )
    reverse_work: bool = unhashed(False, "Reverse the work in depth. The dimensions stay in place.")
    smoothing: float = unhashed(
        0.08,
        "σ of the Gaussian that smooths the work, as a share of the depth. 0 turns it off.",
        ge=0,
    )
    sensitivity: list[float] | None = unhashed(
        None, "λ: a list of factors on the work, one for each reference layer. By default all 1."
    )
    regularity: float = unhashed(
        3.0, "The paper's s: a layer of dimension d has an error that falls as width^(-s/d).", gt=0
    )
    exponent: str = unhashed(
        "layer",
        "layer uses each layer's own dimension in that exponent. mean uses their mean.",
        choices=("layer", "mean"),
    )
    width_unit: str = unhashed(
        "uniform",
        "uniform counts width in multiples of the uniform width. neurons is the paper's unit.",
        choices=("uniform", "neurons"),
    )
    floor: float = unhashed(
        0.25,
        "The least width of a layer, as a share of the uniform width, rounded up to "
        "size.multiple. At 0 a layer may have no FFN. cosine, linear and manual ignore it.",
        ge=0,
    )
    taper: float = unhashed(
        0.5,
        "cosine and linear run from 1 + taper to 1 - taper times the uniform width. Below 0, "
        "they widen with depth.",
        gt=-1,
        lt=1,
    )
    tilt: float = unhashed(
        0.0,
        "For shape: above 0 widens late layers. Root mean square, as a share of the uniform width.",
        ge=-100,
        le=100,
    )
    bow: float = unhashed(
        0.0,
        "For shape: above 0 widens both ends against the middle, in the unit of tilt.",
        ge=-100,
        le=100,
    )
    widths: list[int] | None = unhashed(
        None,
        "For manual: each layer's FFN width in neurons, or a .json file of them. 0 means no FFN. "
        "They must sum to the budget, and are not rounded.",
    )
    order: str = unhashed(
        "original",
        "Reorder the final widths: original, reversed or permuted.",
        choices=("original", "reversed", "permuted"),
    )
    seed: int = unhashed(0, "Chooses the shuffle of order=permuted.", ge=0)
    function: Settings = unhashed(
        {"_target_": None},
        "For function: your module.name. Its options are allocation.function.OPTION.",
    )

    def __post_init__(self) -> None:
        check_bounds(self, "allocation")
        for key in ("sensitivity", "widths"):
            for value in getattr(self, key) or ():
                require(
                    not isinstance(value, list | dict) and 0 <= value < math.inf,
                    f"allocation.{key} must be a flat list of numbers, each at least 0. "
                    f"It holds {value}.",
                )
