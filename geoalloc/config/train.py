"""`train.*` and `logger.*`: the budget, the optimiser, cadences and logging."""

import re
from dataclasses import dataclass

from geoalloc.config.fields import at_least, between, hashed, one_of, positive, unhashed
from geoalloc.system.errors import require


@dataclass
class Train:
    tokens: float = unhashed(1e9)  # the protocol holds the resolved number of steps
    steps: int | None = unhashed(None)
    batch_size: int = hashed(256)  # sequences an optimizer step
    microbatch: int = unhashed(16)  # sequences a forward pass
    lr: float = hashed(6e-4)
    warmup: float = hashed(0.05)  # share of the steps
    final_lr: float = hashed(0.1)  # share of the peak rate
    beta1: float = hashed(0.9)
    beta2: float = hashed(0.95)
    weight_decay: float = hashed(0.1)
    clip: float = hashed(1.0)
    init_std: float = hashed(0.02)
    val_tokens: float = hashed(5e6)
    val_every: int | None = unhashed(None)  # steps; by default a tenth of the run
    checkpoint_minutes: float = unhashed(30.0)
    keep_optimizer: bool = unhashed(False)
    compile: bool | None = unhashed(None)  # by default, where it pays
    geometry: bool = unhashed(False)
    geometry_every: int | None = unhashed(None)  # steps

    def __post_init__(self) -> None:
        for key in ("tokens", "steps", "batch_size", "microbatch", "val_tokens", "val_every"):
            at_least(f"train.{key}", getattr(self, key), 1)
        for key in ("lr", "clip", "init_std"):
            positive(f"train.{key}", getattr(self, key))
        for key in ("warmup", "final_lr"):
            between(f"train.{key}", getattr(self, key), 0, 1)
        for key in ("beta1", "beta2"):
            require(0 <= getattr(self, key) < 1, f"train.{key} must be at least 0 and below 1.")
        at_least("train.weight_decay", self.weight_decay, 0)
        at_least("train.checkpoint_minutes", self.checkpoint_minutes, 0)
        at_least("train.geometry_every", self.geometry_every, 1)


@dataclass
class Logger:
    kind: str = unhashed("wandb")
    project: str = unhashed("geoalloc")
    entity: str | None = unhashed(None)

    def __post_init__(self) -> None:
        one_of("logger.kind", self.kind, ("wandb", "csv"))
        require(
            self.kind == "csv" or re.fullmatch(r"[^/\\#?%:]{0,128}", self.project),
            f"W&B refuses logger.project={self.project}: it takes up to 128 characters, and none "
            "of / \\ # ? % or :. A team goes in logger.entity.",
        )
