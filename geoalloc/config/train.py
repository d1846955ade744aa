"""`train.*` and `logger.*`: the budget, the optimiser, cadences and logging."""

import re
from dataclasses import dataclass, replace
from typing import Self

from geoalloc.config.fields import at_least, between, hashed, one_of, positive, unhashed
from geoalloc.system.errors import require

OPTIMIZERS = ("adamw", "muon")


@dataclass
class Train:
    tokens: float = unhashed(1e9)  # the protocol holds the resolved number of steps
    steps: int | None = unhashed(None)
    batch_size: int = hashed(256)  # sequences an optimizer step
    microbatch: int = unhashed(16)  # sequences a forward pass
    optimizer: str = hashed("adamw", added=True)  # adamw, muon, or your own module.function
    lr: float = hashed(6e-4)
    muon_lr_scale: float = hashed(1.0, added=True)  # Muon's rate as a multiple of lr
    schedule: str = hashed("cosine", added=True)
    warmup: float = hashed(0.05)  # share of the steps
    decay: float = hashed(0.6, added=True)  # share of the steps over which wsd falls
    final_lr: float = hashed(0.1)  # share of the peak rate
    beta1: float = hashed(0.9)
    beta2: float = hashed(0.95)
    weight_decay: float = hashed(0.1)
    clip: float = hashed(1.0)
    init_std: float = hashed(0.02)
    zero_init: bool = hashed(False, added=True)  # of the two projections into the residual stream
    width_scaling: str = unhashed("none")  # it belongs to the variant, if the widths are uneven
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
        for key in ("lr", "muon_lr_scale", "clip", "init_std"):
            positive(f"train.{key}", getattr(self, key))
        for key in ("warmup", "decay", "final_lr"):
            between(f"train.{key}", getattr(self, key), 0, 1)
        one_of("train.schedule", self.schedule, ("cosine", "wsd"))
        one_of("train.width_scaling", self.width_scaling, ("none", "fan_in"))
        for key in ("beta1", "beta2"):
            require(0 <= getattr(self, key) < 1, f"train.{key} must be at least 0 and below 1.")
        at_least("train.weight_decay", self.weight_decay, 0)
        at_least("train.checkpoint_minutes", self.checkpoint_minutes, 0)
        at_least("train.geometry_every", self.geometry_every, 1)
        require(
            self.schedule != "wsd" or self.warmup + self.decay <= 1,
            f"train.warmup={self.warmup} and train.decay={self.decay} overlap. Set train.decay to "
            f"at most {1 - self.warmup:g}.",
        )
        require(
            not self.own_optimizer or re.fullmatch(r"\w+(\.\w+)+", self.optimizer),
            f"train.optimizer must be {', '.join(OPTIMIZERS)} or your own module.function, not "
            f"{self.optimizer!r}.",
        )
        require(
            not self.own_optimizer or self.width_scaling == "none",
            f"train.width_scaling={self.width_scaling} knows its factors for adamw and muon only. "
            f"Leave it out, and give each layer its rate in {self.optimizer}.",
        )

    @property
    def own_optimizer(self) -> bool:
        return self.optimizer not in OPTIMIZERS

    def ignored(self) -> dict[str, str]:
        """Each setting that was moved from its default and that the others make idle, and why."""
        idle = {}
        if self.optimizer != "muon":
            idle["muon_lr_scale"] = f"train.optimizer is {self.optimizer}"
        if self.own_optimizer:
            idle["beta1"] = idle["beta2"] = f"{self.optimizer} is not given it"
        if self.schedule != "wsd":
            idle["decay"] = f"train.schedule is {self.schedule}"
        elif self.decay == 0:
            idle["final_lr"] = "train.decay is 0"
        default = Train()
        return {key: idle[key] for key in idle if getattr(self, key) != getattr(default, key)}

    def effective(self) -> Self:
        """With each idle setting at its default, so that none opens a new protocol."""
        return replace(self, **{key: getattr(Train(), key) for key in self.ignored()})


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
