"""`search.*`: the design of a search for the best shape."""

from dataclasses import dataclass

from geoalloc.config.fields import between, hashed, unhashed
from geoalloc.config.measure import SPACES, STATISTICS

_RULES = [
    *(f"{statistic}_{space}" for statistic in STATISTICS for space in SPACES),
    *("anti_topo_raw", "dimension_only", "block_influence", "effective_rank"),
    *("cosine", "openelm", "middle"),
]


@dataclass
class SearchSettings:
    radius: float = hashed(
        0.4, "The radius of the circle of shapes in tilt and bow, as a share of the uniform width."
    )
    shapes: int = hashed(6, "How many shapes on that circle are trained.")
    explore_seeds: int = hashed(4, "How many seeds train each of them, counted up from seed.")
    confirm_seeds: int = hashed(6, "How many fresh seeds test the chosen shape against uniform.")
    rules: list[str] = unhashed(_RULES, "The options of allocation= whose gain is predicted.")

    def __post_init__(self) -> None:
        between("search.radius", self.radius, 0.01, 2)
        between("search.shapes", self.shapes, 3, 100)
        between("search.explore_seeds", self.explore_seeds, 1, 1000)
        between("search.confirm_seeds", self.confirm_seeds, 2, 1000)
