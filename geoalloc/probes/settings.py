"""`measure.*`: how a model is measured."""

from dataclasses import dataclass

from geoalloc.errors import require
from geoalloc.geometry.work import STATISTICS
from geoalloc.settings import (
    MAX_SEQUENCE,
    MAX_SEQUENCES,
    at_least,
    at_most,
    hashed,
    positive,
    unhashed,
)
from geoalloc.store import Settings
from geoalloc.user_code import check_target

MIN_TOKENS = 16  # of a sequence or a cloud: fewer hold next to no loops
_MAX_POINTS = 2**14  # a cloud's distances then take 2 GiB, and its loops far more


@dataclass
class Measure:
    sequences: int = hashed(
        8, "Held-out sequences. Each gives one cloud of token states in each layer."
    )
    length: int = hashed(512, "Tokens in each sequence, or the model's context if that is shorter.")
    points: int = hashed(256, "Tokens sampled from each sequence for its cloud.")
    epsilon: float = hashed(
        1e-4, "ε, the weight of the entropy term in gromov. Identical clouds score ε log(points)."
    )
    distinct_tokens: bool = hashed(False, "Keep only the first token of each id in a cloud.")
    seed: int = hashed(0, "Chooses the documents and the tokens.")
    # The user's own; each has its own fingerprint.
    statistics: Settings = unhashed(
        {}, "Your own statistics: +measure.statistics.NAME._target_=module.function."
    )

    def __post_init__(self) -> None:
        at_least("measure.sequences", self.sequences, 1)
        at_least("measure.length", self.length, MIN_TOKENS + 1)
        at_least("measure.points", self.points, MIN_TOKENS)
        at_most("measure.sequences", self.sequences, MAX_SEQUENCES)
        at_most("measure.length", self.length, MAX_SEQUENCE)
        at_most("measure.points", min(self.points, self.length), _MAX_POINTS)
        positive("measure.epsilon", self.epsilon)
        at_least("measure.seed", self.seed, 0)
        for name, entry in self.statistics.items():
            check_statistic_name(name)
            check_target(f"measure.statistics.{name}", entry)


def check_statistic_name(name: str) -> None:
    require(
        str(name).isidentifier() and name not in STATISTICS,
        f"A statistic cannot be named {name!r}. Use letters, digits and underscores, and none of "
        f"{', '.join(STATISTICS)}.",
    )
