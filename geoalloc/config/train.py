"""`train.*` and `logger.*`: the budget, the optimiser, cadences and logging."""

import re
from dataclasses import dataclass, replace
from typing import Self

from geoalloc.config.fields import (
    MAX_SEQUENCES,
    MAX_STEPS,
    MAX_TOKENS,
    at_least,
    at_most,
    between,
    hashed,
    one_of,
    positive,
    unhashed,
)
from geoalloc.system.errors import require

OPTIMIZERS = ("adamw", "muon")


@dataclass
class Train:
    # The protocol holds the resolved number of steps.
    tokens: float = unhashed(1e9, "Tokens to train on, rounded up to whole steps.")
    steps: int | None = unhashed(None, "Optimiser steps. If set, it replaces tokens.")
    batch_size: int = hashed(256, "Sequences in an optimiser step.")
    microbatch: int | str = unhashed(
        16,
        "Sequences in a forward pass, or auto for the most that fit. It changes memory and speed, "
        "and only rounding in results.",
    )
    runs_per_card: int = unhashed(
        1, "Runs of a sweep or search that train side by side on one card."
    )
    optimizer: str = hashed("adamw", "adamw, muon, or your own module.function.", added=True)
    lr: float = hashed(6e-4, "The peak learning rate.")
    muon_lr_scale: float = hashed(1.0, "Muon's rate, as a multiple of lr.", added=True)
    schedule: str = hashed(
        "cosine",
        "After the warm-up: cosine, or wsd for a flat rate and then a straight fall.",
        added=True,
    )
    warmup: float = hashed(0.05, "The share of the steps over which the rate rises.")
    decay: float = hashed(0.6, "The share of the steps over which wsd falls.", added=True)
    final_lr: float = hashed(0.1, "The last step's rate, as a share of the peak.")
    beta1: float = hashed(0.9, "AdamW's decay of the mean gradient, per step.")
    beta2: float = hashed(0.95, "AdamW's decay of the mean squared gradient, per step.")
    weight_decay: float = hashed(0.1, "Matrices shrink each step by this times the rate.")
    clip: float = hashed(1.0, "The largest norm of the gradient.")
    init_std: float = hashed(0.02, "The standard deviation of the initial weights.")
    zero_init: bool = hashed(
        False, "Start the two projections into the residual stream at zero.", added=True
    )
    # It belongs to the variant, if the widths are uneven.
    width_scaling: str = unhashed(
        "none", "none, or fan_in to scale each FFN's initial weights and rate by its width."
    )
    val_tokens: float = hashed(
        5e6, "Tokens of the final validation, or all that the corpus holds out."
    )
    val_every: int | None = unhashed(
        None, "Steps between checks of the validation loss. By default a tenth of the run."
    )
    checkpoint_minutes: float = unhashed(
        30.0,
        "Minutes between checkpoints. Training waits while one is written: 12 bytes a parameter "
        "under AdamW.",
    )
    keep_optimizer: bool = unhashed(False, "Keep a last checkpoint beside the final weights.")
    compile: bool | None = unhashed(
        None, "Whether to use torch.compile. By default on a GPU, and for long runs on a CPU."
    )
    geometry: bool = unhashed(False, "Measure the model's work profile as it trains.")
    geometry_every: int | None = unhashed(
        None, "Steps between those measurements. By default a quarter of the run."
    )

    def __post_init__(self) -> None:
        if isinstance(self.microbatch, str) and self.microbatch.isdecimal():
            self.microbatch = int(self.microbatch)  # as from an environment variable
        require(
            self.microbatch == "auto" or (isinstance(self.microbatch, int) and self.microbatch > 0),
            f"train.microbatch must be at least 1, or auto, not {self.microbatch!r}.",
        )
        for key in ("tokens", "steps", "batch_size", "val_tokens", "val_every"):
            at_least(f"train.{key}", getattr(self, key), 1)
        at_most("train.tokens", self.tokens, MAX_TOKENS)
        at_most("train.val_tokens", self.val_tokens, MAX_TOKENS)
        at_most("train.steps", self.steps, MAX_STEPS)
        at_most("train.batch_size", self.batch_size, MAX_SEQUENCES)
        between("train.runs_per_card", self.runs_per_card, 1, 64)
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
        if not self.geometry:
            idle["geometry_every"] = "train.geometry is false"
        default = Train()
        return {key: idle[key] for key in idle if getattr(self, key) != getattr(default, key)}

    def effective(self) -> Self:
        """With each idle setting at its default, so that none opens a new protocol."""
        return replace(self, **{key: getattr(Train(), key) for key in self.ignored()})


@dataclass
class Logger:
    kind: str = unhashed("wandb", "wandb or csv. Choosing logger=NAME sets it.")
    project: str = unhashed("geoalloc", "The W&B project.")
    entity: str | None = unhashed(None, "The W&B user or team. By default your own.")

    def __post_init__(self) -> None:
        one_of("logger.kind", self.kind, ("wandb", "csv"))
        require(
            self.kind == "csv" or re.fullmatch(r"[^/\\#?%:]{0,128}", self.project),
            f"W&B refuses logger.project={self.project}: it takes up to 128 characters, and none "
            "of / \\ # ? % or :. A team goes in logger.entity.",
        )
