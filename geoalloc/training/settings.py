"""`train.*`, `trainer.*`, `logger.*` and `bench.*`: the budget, the optimiser and logging."""

import re
from dataclasses import dataclass, replace
from typing import Self

from geoalloc.errors import UserError, require
from geoalloc.settings import MAX_SEQUENCES, MAX_STEPS, MAX_TOKENS, check_bounds, hashed, unhashed
from geoalloc.store import Settings

OPTIMIZERS = ("adamw", "muon")


@dataclass
class Train:
    # Both are unhashed, since the protocol holds the number of steps that they come to.
    tokens: float = unhashed(
        1e9, "Tokens to train on, rounded up to whole steps.", ge=1, le=MAX_TOKENS
    )
    steps: int | None = unhashed(
        None, "Optimiser steps. If set, it replaces tokens.", ge=1, le=MAX_STEPS
    )
    batch_size: int = hashed(256, "Sequences in an optimiser step.", ge=1, le=MAX_SEQUENCES)
    microbatch: int | str = unhashed(
        16,
        "Sequences in a forward pass, or auto for the most that fit. It changes memory and speed, "
        "and only rounding in results.",
    )
    runs_per_card: int = unhashed(
        1, "Runs of a sweep or search that train side by side on one card.", ge=1, le=64
    )
    optimizer: str = hashed("adamw", "adamw, muon, or your own module.function.", added=True)
    lr: float = hashed(6e-4, "The peak learning rate.", gt=0)
    muon_lr_scale: float = hashed(1.0, "Muon's rate, as a multiple of lr.", added=True, gt=0)
    schedule: str = hashed(
        "cosine",
        "After the warm-up: cosine, or wsd for a flat rate and then a straight fall.",
        added=True,
        choices=("cosine", "wsd"),
    )
    warmup: float = hashed(0.05, "The share of the steps over which the rate rises.", ge=0, le=1)
    decay: float = hashed(
        0.6, "The share of the steps over which wsd falls.", added=True, ge=0, le=1
    )
    final_lr: float = hashed(0.1, "The last step's rate, as a share of the peak.", ge=0, le=1)
    beta1: float = hashed(0.9, "AdamW's decay of the mean gradient, per step.", ge=0, lt=1)
    beta2: float = hashed(0.95, "AdamW's decay of the mean squared gradient, per step.", ge=0, lt=1)
    weight_decay: float = hashed(0.1, "Matrices shrink each step by this times the rate.", ge=0)
    clip: float = hashed(1.0, "The largest norm of the gradient.", gt=0)
    init_std: float = hashed(0.02, "The standard deviation of the initial weights.", gt=0)
    zero_init: bool = hashed(
        False, "Start the two projections into the residual stream at zero.", added=True
    )
    # Unhashed, since it enters the variant's fingerprint, and only if the widths are uneven.
    width_scaling: str = unhashed(
        "none",
        "none, or fan_in to scale each FFN's initial weights and rate by its width.",
        choices=("none", "fan_in"),
    )
    val_tokens: float = hashed(
        5e6,
        "Tokens of the final validation, or all that the corpus holds out.",
        ge=1,
        le=MAX_TOKENS,
    )
    val_every: int | None = unhashed(
        None, "Steps between checks of the validation loss. By default a tenth of the run.", ge=1
    )
    checkpoint_minutes: float = unhashed(
        30.0,
        "Minutes between checkpoints. Training waits while one is written: 12 bytes a parameter "
        "under AdamW.",
        ge=0,
    )
    keep_optimizer: bool = unhashed(False, "Keep a last checkpoint beside the final weights.")
    compile: bool | None = unhashed(
        None, "Whether to use torch.compile. By default on a GPU, and for long runs on a CPU."
    )
    geometry: bool = unhashed(False, "Measure the model's work profile as it trains.")
    geometry_every: int | None = unhashed(
        None, "Steps between those measurements. By default a quarter of the run.", ge=1
    )

    def __post_init__(self) -> None:
        if isinstance(self.microbatch, str) and self.microbatch.isdecimal():
            self.microbatch = int(self.microbatch)  # as from an environment variable
        require(
            self.microbatch == "auto" or (isinstance(self.microbatch, int) and self.microbatch > 0),
            f"train.microbatch must be at least 1, or auto, not {self.microbatch!r}.",
        )
        check_bounds(self, "train")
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
        """Each changed setting that has no effect given the others, with the reason."""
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
        """A copy with each ignored setting at its default, so that none opens a new protocol."""
        return replace(self, **{key: getattr(Train(), key) for key in self.ignored()})


@dataclass
class Logger:
    kind: str = unhashed(
        "wandb", "wandb or csv. Choosing logger=NAME sets it.", choices=("wandb", "csv")
    )
    project: str = unhashed("geoalloc", "The W&B project.")
    entity: str | None = unhashed(None, "The W&B user or team. By default your own.")

    def __post_init__(self) -> None:
        check_bounds(self, "logger")
        require(
            self.kind == "csv" or re.fullmatch(r"[^/\\#?%:]{0,128}", self.project),
            f"W&B refuses logger.project={self.project}: it takes up to 128 characters, and none "
            "of / \\ # ? % or :. A team goes in logger.entity.",
        )


# `trainer.*` goes to Lightning's Trainer, so it is a mapping. `PASSED` lists the keys it may hold.
DEFAULTS = {"accelerator": "auto", "devices": 1, "strategy": "auto", "precision": "auto"}

SWITCHES = {
    "benchmark": "Let cuDNN time its kernels.",
    "detect_anomaly": "Have autograd name the operation that gives a NaN. It is slow.",
    "enable_autolog_hparams": "Let Lightning log the module's arguments.",
    "enable_model_summary": "Print the model's modules at the start.",
    "enable_progress_bar": "Show the progress bar.",
    "inference_mode": "Has no effect, since geoalloc runs its own validation.",
    "sync_batchnorm": "Has no effect on these models, which have no batch norm.",
}
PASSED = {
    "accelerator": "auto, cpu or cuda. auto takes a GPU if torch can use one.",
    "devices": "A count of cards, or a list such as [1]. More than one means DDP.",
    "strategy": "auto, or ddp to use DDP on one device too.",
    "precision": "auto, bf16-mixed or 32-true. auto is bf16-mixed on a GPU that has it.",
    "deterministic": "true, false or warn: whether to use only deterministic kernels.",
    "log_every_n_steps": "Steps between the points sent to W&B.",
    "num_nodes": "Must be 1.",
    "profiler": "simple, advanced or pytorch.",
    **SWITCHES,
}

_CHOICES = {
    "accelerator": ("auto", "cpu", "gpu", "cuda"),
    "strategy": ("auto", "ddp"),
    "precision": ("auto", "bf16-mixed", "32-true", "32"),
    "profiler": ("simple", "advanced", "pytorch"),
}

# Our settings, each with the Trainer's arguments that it replaces.
_INSTEAD = {
    "train.steps or train.tokens": "max_steps min_steps max_epochs min_epochs max_time "
    "limit_train_batches fast_dev_run overfit_batches reload_dataloaders_every_n_epochs",
    "train.batch_size and train.microbatch": "accumulate_grad_batches use_distributed_sampler",
    "train.clip": "gradient_clip_val gradient_clip_algorithm",
    "train.val_every": "val_check_interval check_val_every_n_epoch num_sanity_val_steps",
    "train.val_tokens": "limit_val_batches limit_test_batches limit_predict_batches",
    "train.checkpoint_minutes": "enable_checkpointing",
    "logger=": "logger",
    "root=": "default_root_dir",
}
REFUSED = {key: instead for instead, keys in _INSTEAD.items() for key in keys.split()}


def check_trainer(trainer: Settings) -> None:
    for key, value in trainer.items():
        if key in REFUSED:
            raise UserError(f"trainer.{key} is set by geoalloc. Use {REFUSED[key]} instead.")
        require(key in PASSED, f"Unknown key trainer.{key}. Choose from {', '.join(PASSED)}.")
        require(
            key not in SWITCHES or isinstance(value, bool), f"trainer.{key} must be true or false."
        )
        if choices := _CHOICES.get(key):
            refusal = f"trainer.{key} must be one of {', '.join(choices)}, not {str(value)!r}."
            require(str(value) in choices, refusal)
    for key in DEFAULTS:
        require(key in trainer, f"trainer.{key} cannot be removed.")
    require(trainer.get("num_nodes", 1) == 1, "trainer.num_nodes must be 1: a run uses one node.")
    every = trainer.get("log_every_n_steps", 1)
    require(isinstance(every, int) and every >= 1, "trainer.log_every_n_steps must be at least 1.")
    deterministic = trainer.get("deterministic", True)
    require(
        isinstance(deterministic, bool) or deterministic == "warn",
        "trainer.deterministic must be true, false or warn.",
    )
    devices = trainer["devices"]
    is_count = isinstance(devices, int) and (devices >= 1 or devices == -1)
    is_list = isinstance(devices, list) and devices and all(isinstance(d, int) for d in devices)
    require(
        is_count or (is_list and len(set(devices)) == len(devices)) or devices == "auto",
        f"trainer.devices must be a count, a list of distinct GPUs or auto, not {devices!r}.",
    )
    require(not is_count or devices <= 256, f"trainer.devices must be at most 256, not {devices}.")


def asked_precision(trainer: Settings) -> str:
    precision = str(trainer["precision"])
    return "32-true" if precision == "32" else precision


@dataclass
class Bench:
    seconds: float = unhashed(
        20.0,
        "Seconds of timing after the warm-up. At least three steps are timed.",
        ge=0,
        le=86_400,
    )

    def __post_init__(self) -> None:
        check_bounds(self, "bench")
