"""`bench.*`: how long the training step is timed."""

from dataclasses import dataclass

from geoalloc.config.fields import at_least, at_most, unhashed


@dataclass
class Bench:
    seconds: float = unhashed(
        20.0, "Seconds of timing after the warm-up. At least three steps are timed."
    )

    def __post_init__(self) -> None:
        at_least("bench.seconds", self.seconds, 0)
        at_most("bench.seconds", self.seconds, 86_400)
