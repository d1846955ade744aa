"""`reference.*` and `measure.*`: which model is measured, and how."""

import re
from dataclasses import dataclass

from geoalloc.config.fields import at_least, hashed, one_of, positive, unhashed
from geoalloc.system.errors import require
from geoalloc.system.store import Settings
from geoalloc.system.user_code import check_target

STATISTICS = ("topo", "gromov", "shift")
# Measured only for a rule that reads them. No statistic of a user's can have a hyphen in its name.
BLOCK_INFLUENCE, EFFECTIVE_RANK = ON_DEMAND = ("block-influence", "effective-rank")
SPACES = ("raw", "sphere", "hyper")

MIN_TOKENS = 16  # of a sequence or a cloud: fewer hold next to no loops


@dataclass
class Reference:
    source: str = unhashed("openai-community/gpt2")  # counts by commit or by content
    revision: str | None = unhashed(None)
    dtype: str = hashed("auto")  # bfloat16 on a GPU that has it, else float32
    device: str = unhashed("auto")
    trust_remote_code: bool = unhashed(False)
    allow_pickle: bool = unhashed(False)
    purge: bool = unhashed(False)

    def __post_init__(self) -> None:
        require(self.source, "reference.source must name a hub id, a folder or a profile file.")
        one_of("reference.dtype", self.dtype, ("auto", "float32", "bfloat16"))
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device),
            f"reference.device must be auto, cpu, cuda or cuda:N, not {self.device!r}.",
        )


@dataclass
class Measure:
    sequences: int = hashed(8)
    length: int = hashed(512)  # tokens a sequence
    points: int = hashed(256)  # tokens a cloud
    epsilon: float = hashed(1e-4)
    distinct_tokens: bool = hashed(False)
    seed: int = hashed(0)
    statistics: Settings = unhashed({})  # the user's own; each has its own fingerprint

    def __post_init__(self) -> None:
        at_least("measure.sequences", self.sequences, 1)
        at_least("measure.length", self.length, MIN_TOKENS + 1)
        at_least("measure.points", self.points, MIN_TOKENS)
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
