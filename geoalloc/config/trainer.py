"""Which of Lightning's Trainer arguments `trainer.*` may set, checked without importing it."""

from geoalloc.config.fields import at_most, one_of
from geoalloc.system.errors import UserError, require
from geoalloc.system.store import Settings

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
    for key in DEFAULTS:
        require(key in trainer, f"trainer.{key} cannot be removed.")
    one_of("trainer.accelerator", trainer["accelerator"], ("auto", "cpu", "gpu", "cuda"))
    one_of("trainer.strategy", trainer["strategy"], ("auto", "ddp"))
    one_of("trainer.precision", str(trainer["precision"]), ("auto", "bf16-mixed", "32-true", "32"))
    require(trainer.get("num_nodes", 1) == 1, "trainer.num_nodes must be 1: a run uses one node.")
    every = trainer.get("log_every_n_steps", 1)
    require(isinstance(every, int) and every >= 1, "trainer.log_every_n_steps must be at least 1.")
    one_of("trainer.profiler", trainer.get("profiler", "simple"), ("simple", "advanced", "pytorch"))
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
    at_most("trainer.devices", devices if is_count else None, 256)


def asked_precision(trainer: Settings) -> str:
    precision = str(trainer["precision"])
    return "32-true" if precision == "32" else precision
