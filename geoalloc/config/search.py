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
    radius: float = hashed(0.4)  # of the circle in (tilt, bow)
    shapes: int = hashed(6)  # on that circle
    explore_seeds: int = hashed(4)  # how many, counted up from `seed`
    confirm_seeds: int = hashed(6)
    rules: list[str] = unhashed(_RULES)  # options of `allocation=` whose gain is predicted

    def __post_init__(self) -> None:
        between("search.radius", self.radius, 0.01, 2)
        between("search.shapes", self.shapes, 3, 100)
        between("search.explore_seeds", self.explore_seeds, 1, 1000)
        between("search.confirm_seeds", self.confirm_seeds, 2, 1000)
