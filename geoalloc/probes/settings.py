"""`measure.*`: how a model is measured."""

from dataclasses import dataclass

from geoalloc.errors import require
from geoalloc.geometry.work import STATISTICS
from geoalloc.settings import MAX_SEQUENCE, MAX_SEQUENCES, check_bounds, hashed, unhashed
from geoalloc.store import Settings
from geoalloc.user_code import check_target

MIN_TOKENS = 16  # of a sequence or a cloud: fewer hold next to no loops
_MAX_POINTS = 2**14  # a cloud's distances then take 2 GiB, and its loops far more


@dataclass
class Measure:
    sequences: int = hashed(
        8,
        "Held-out sequences. Each gives one cloud of token states in each layer.",
        ge=1,
        le=MAX_SEQUENCES,
    )
    length: int = hashed(
        512,
        "Tokens in each sequence, or the model's context if that is shorter.",
        ge=MIN_TOKENS + 1,
        le=MAX_SEQUENCE,
    )
    points: int = hashed(256, "Tokens sampled from each sequence for its cloud.", ge=MIN_TOKENS)
    epsilon: float = hashed(
        1e-4,
        "ε, the weight of the entropy term in gromov. Identical clouds score ε log(points).",
        gt=0,
    )
    distinct_tokens: bool = hashed(False, "Keep only the first token of each id in a cloud.")
    seed: int = hashed(0, "Chooses the documents and the tokens.", ge=0)
    # The user's own; each has its own fingerprint.
    statistics: Settings = unhashed(
        {}, "Your own statistics: +measure.statistics.NAME._target_=module.function."
    )

    def __post_init__(self) -> None:
        check_bounds(self, "measure")
        require(
            min(self.points, self.length) <= _MAX_POINTS,
            f"measure.points must be at most {_MAX_POINTS:,}, not {self.points}.",
        )
        for name, entry in self.statistics.items():
            check_statistic_name(name)
            check_target(f"measure.statistics.{name}", entry)


def check_statistic_name(name: str) -> None:
    require(
        str(name).isidentifier() and name not in STATISTICS,
        f"A statistic cannot be named {name!r}. Use letters, digits and underscores, and none of "
        f"{', '.join(STATISTICS)}.",
    )
