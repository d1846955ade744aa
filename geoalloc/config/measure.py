"""`reference.*` and `measure.*`: which model is measured, and how."""

from dataclasses import dataclass
from typing import Any

from geoalloc.config.fields import at_least, hashed, positive, unhashed

STATISTICS = ("topo", "gromov", "shift")
SPACES = ("raw", "sphere", "hyper")


@dataclass
class Reference:
    source: str = unhashed("openai-community/gpt2")  # counts by commit or by content
    revision: str | None = unhashed(None)
    trust_remote_code: bool = unhashed(False)
    purge: bool = unhashed(False)


@dataclass
class Measure:
    sequences: int = hashed(8)
    length: int = hashed(512)  # tokens a sequence
    points: int = hashed(256)  # tokens a cloud
    epsilon: float = hashed(1e-4)
    distinct_tokens: bool = hashed(False)
    seed: int = hashed(0)
    statistics: dict[str, Any] = unhashed({})  # the user's own; each has its own fingerprint

    def __post_init__(self) -> None:
        at_least("measure.sequences", self.sequences, 1)
        positive("measure.epsilon", self.epsilon)
        at_least("measure.seed", self.seed, 0)
