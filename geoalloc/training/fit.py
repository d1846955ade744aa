"""Train one run to its end, from its checkpoint if it has one."""

import logging
import math
import statistics
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import lightning
from lightning.pytorch.plugins.environments import LightningEnvironment

from geoalloc import runs
from geoalloc.config.root import Config
from geoalloc.config.trainer import DEFAULTS
from geoalloc.data.corpus import Corpus
from geoalloc.model.decoder import build_decoder
from geoalloc.model.initialisation import initialise
from geoalloc.model.saving import save_model
from geoalloc.system.machine import is_leader, keep_freed_memory
from geoalloc.system.store import write_json
from geoalloc.system.wandb_session import survived
from geoalloc.training import provenance
from geoalloc.training.batches import StepBatches
from geoalloc.training.checkpoints import Checkpoints, SafeCheckpointIO
from geoalloc.training.hardware import Hardware
from geoalloc.training.module import PairedTraining
from geoalloc.training.record import Record
from geoalloc.training.tracking import PairedDelta, wandb_logger


def build_module(
    config: Config, widths: Sequence[int], hardware: Hardware, end_of_text: int | None = None
) -> PairedTraining:
    model = build_decoder(config.size, widths, end_of_text)
    initialise(model, config.size.layers, config.seed, config.train.init_std)
    return PairedTraining(model, config.train, config.steps, compile=hardware.compile)


def build_trainer(
    config: Config, hardware: Hardware, folder: Path, callbacks: list[Any], logger: Any = False
) -> lightning.Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if "profiler" in config.trainer:
        logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    # Our loader resumes exactly, though not by the means that Lightning looks for.
    warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended")
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    warnings.filterwarnings("ignore", message="The `srun` command is available")
    hardware.activate()
    if hardware.accelerator == "cpu":
        keep_freed_memory()
    passed = {key: value for key, value in config.trainer.items() if key not in DEFAULTS}
    options: dict[str, Any] = {"enable_model_summary": False, "log_every_n_steps": 1, **passed}
    options["enable_progress_bar"] = False  # Record draws it: Lightning's ETA is off on a resume
    return lightning.Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        strategy="ddp" if hardware.processes > 1 else "auto",
        precision=cast(Any, hardware.precision),
        max_steps=config.steps,
        max_epochs=-1,
        callbacks=callbacks,
        logger=logger,
        default_root_dir=folder,
        enable_checkpointing=False,
        use_distributed_sampler=False,
        # Under Slurm too we start our own processes, handle signals and pick the checkpoint.
        plugins=[SafeCheckpointIO(), LightningEnvironment()],
        **options,
    )


def fit(
    config: Config,
    identity: runs.Identity,
    folder: Path,
    corpus: Corpus,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback] = (),
) -> None:
    """Under DDP every process calls this, and only the first writes."""
    module = build_module(config, identity["widths"], hardware, corpus.end_of_text)
    origin = {
        "hardware": hardware.name,
        "precision": hardware.precision,
        "git_commit": provenance.git_commit(),
    }
    record = Record(config, hardware, corpus.validation_rows(), folder / runs.METRICS, origin)
    checkpoint = folder / runs.CHECKPOINT
    batches = StepBatches(
        lambda step: corpus.training_rows(config.seed, step, config.train.batch_size), config.steps
    )
    with ExitStack() as stack:
        tracked = config.logger.kind == "wandb" and is_leader()
        logger = tracked and stack.enter_context(wandb_logger(config, identity, folder))
        partner = runs.uniform_partner(folder, identity)
        live = [PairedDelta(record, partner)] if tracked and partner != folder else []
        every_callback = [record, *live, *callbacks, Checkpoints(checkpoint, record)]
        trainer = build_trainer(config, hardware, folder, every_callback, logger)
        trainer.fit(module, batches, ckpt_path=checkpoint if checkpoint.exists() else None)
        if not trainer.is_global_zero:
            return
        result = {**identity, **_outcome(config, hardware, module, record)}
        if not record.diverged:
            result["weights_sha256"] = save_model(module.model, corpus.tokenizer_folder, folder)
        write_json(folder / runs.RESULT, result, format=runs.FORMAT)
        if not config.train.keep_optimizer:
            checkpoint.unlink(missing_ok=True)
        if logger:
            with survived():
                logger.experiment.summary["status"] = result["status"]


def _outcome(
    config: Config, hardware: Hardware, module: PairedTraining, record: Record
) -> dict[str, Any]:
    last = record.rows[-1]
    # A run that was resumed on other hardware or code names them all, and so stands out.
    origin = {
        key: " + ".join(dict.fromkeys(filter(None, (o[key] for o in record.origins)))) or None
        for key in record.origin
    }
    speeds = [row["tokens_per_second"] for row in record.rows]
    return {
        "status": "diverged" if record.diverged else "finished",
        "steps": last["step"],
        "tokens": last["tokens"],
        "val_loss": None if record.diverged else last["final_val_loss"],
        "val_tokens": record.validation[:, 1:].size,
        "weights_sha256": None,
        **origin,
        "microbatch": module.microbatch,
        "compiled": hardware.compile,
        "versions": provenance.versions(),
        "seconds": math.fsum(config.tokens_per_step / speed for speed in speeds),
        "tokens_per_second": statistics.median(speeds),
    }
