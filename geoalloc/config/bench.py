"""`bench.*`: how long the training step is timed."""

from dataclasses import dataclass

from geoalloc.config.fields import at_least, unhashed


@dataclass
class Bench:
    seconds: float = unhashed(20.0)  # after the warm-up; at least three steps are timed

    def __post_init__(self) -> None:
        at_least("bench.seconds", self.seconds, 0)
