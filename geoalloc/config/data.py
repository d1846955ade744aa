"""`data.*`: where text comes from, and how it is split."""

from dataclasses import dataclass

from geoalloc.config.fields import at_least, hashed, one_of, positive, unhashed
from geoalloc.errors import require


@dataclass
class Data:
    kind: str = hashed("sample")
    path: str | None = unhashed(None)  # files count by content, a hub dataset by id and commit
    subset: str | None = hashed(None)
    split: str = hashed("train")
    revision: str | None = unhashed(None)
    column: str = hashed("text")
    seed: int = hashed(0)
    validation_share: float = hashed(0.05)
    probe_share: float = hashed(0.03)
    max_tokens: float | None = unhashed(None)  # in the protocol, as the size of the training pool

    def __post_init__(self) -> None:
        one_of("data.kind", self.kind, ("sample", "files", "hub"))
        require(self.kind == "sample" or self.path, f"data={self.kind} needs data.path=.")
        at_least("data.seed", self.seed, 0)
        positive("data.validation_share", self.validation_share)
        positive("data.probe_share", self.probe_share)
        require(
            self.validation_share + self.probe_share < 1,
            "data.validation_share and data.probe_share leave nothing to train on.",
        )
        positive("data.max_tokens", self.max_tokens)
