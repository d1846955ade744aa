"""Train one run to its end, from its checkpoint if it has one."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import lightning
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from geoalloc import runs
from geoalloc.data.corpus import Corpus
from geoalloc.model.decoder import build_decoder
from geoalloc.model.initialisation import initialise
from geoalloc.model.saving import save_model
from geoalloc.store import Settings, write_json
from geoalloc.training.checkpoints import Checkpoints, SafeCheckpointIO
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.module import PairedTraining, StepBatches
from geoalloc.training.record import Record
from geoalloc.training.settings import DEFAULTS
from geoalloc.training.tracking import PairedDelta, wandb_logger
from geoalloc.wandb_session import survived


def fit(
    job: Job,
    identity: runs.Identity,
    folder: Path,
    corpus: Corpus,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback] = (),
) -> None:
    """Write the run's metrics, model and result. Under DDP, only the first process writes."""
    model = initial_model(job, identity.widths, corpus.end_of_text)
    module = PairedTraining(model, job, hardware)
    record = Record(job, hardware, corpus.validation_rows(), folder / runs.METRICS)
    checkpoint = folder / runs.CHECKPOINT
    checkpoints = Checkpoints(checkpoint, record)

    with wandb_logger(job, identity, folder) as logger, checkpoints.listening():
        # Train. W&B also gets the live difference from the uniform run of the same seed.
        partner = runs.uniform_partner(job.root, identity)
        delta = [PairedDelta(record, partner)] if logger and partner != folder else []
        every_callback = [record, *delta, *callbacks, checkpoints]
        trainer = build_trainer(job, hardware, folder, every_callback, logger, identity)
        batches = StepBatches(
            lambda step: corpus.training_rows(job.seed, step, job.train.batch_size), trainer
        )
        trainer.fit(module, batches, ckpt_path=checkpoint if checkpoint.exists() else None)
        if not trainer.is_global_zero:
            return

        # Save. The result comes after the model, since it marks the run as ended.
        digest = None if record.diverged else save_model(model, corpus.tokenizer_folder, folder)
        result = record.result(identity, module.microbatch, digest)
        write_json(folder / runs.RESULT, vars(result), format=runs.FORMAT)
        if not job.train.keep_optimizer:
            checkpoint.unlink(missing_ok=True)
        if logger:
            with survived():
                logger.experiment.summary["status"] = result.status


def initial_model(job: Job, widths: Sequence[int], end_of_text: int | None = None) -> Any:
    model, train = build_decoder(job.size, widths, end_of_text), job.train
    zero, fan_in = train.zero_init, train.width_scaling == "fan_in"
    initialise(model, job.seed, train.init_std, zero=zero, fan_in=fan_in)
    return model


def build_trainer(
    job: Job,
    hardware: Hardware,
    folder: Path,
    callbacks: list[lightning.Callback],
    logger: WandbLogger | None = None,
    run: runs.Identity | None = None,
) -> lightning.Trainer:
    """Lightning's Trainer, with validation, checkpoints and progress left to our callbacks."""
    _quieten_lightning(profiling="profiler" in job.trainer)
    hardware.activate()
    passed = {key: value for key, value in job.trainer.items() if key not in DEFAULTS}
    options: Settings = {"enable_model_summary": False, "log_every_n_steps": 1, **passed}
    options["enable_progress_bar"] = False  # Record draws it: Lightning's ETA is off on a resume
    return lightning.Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        strategy="ddp" if hardware.ddp else "auto",
        precision=cast(Any, hardware.precision),
        max_steps=job.steps,
        max_epochs=-1,
        callbacks=callbacks,
        logger=logger or False,
        default_root_dir=folder,
        enable_checkpointing=False,
        use_distributed_sampler=False,
        # Under Slurm too we start our own processes, handle signals and pick the checkpoint.
        plugins=[SafeCheckpointIO(run), LightningEnvironment()],
        **options,
    )


def _quieten_lightning(*, profiling: bool) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if profiling:
        logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    # Our batches resume exactly, though not by the means that Lightning looks for.
    warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended")
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    warnings.filterwarnings("ignore", message="The `srun` command is available")
