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
from geoalloc.data.corpus import Corpus
from geoalloc.machine import is_leader, keep_freed_memory
from geoalloc.model.decoder import build_decoder
from geoalloc.model.initialisation import initialise
from geoalloc.model.saving import save_model
from geoalloc.store import Settings, write_json
from geoalloc.training import provenance
from geoalloc.training.batches import StepBatches
from geoalloc.training.checkpoints import Checkpoints, SafeCheckpointIO
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.module import PairedTraining
from geoalloc.training.record import Record, all_of
from geoalloc.training.settings import DEFAULTS
from geoalloc.training.tracking import PairedDelta, wandb_logger
from geoalloc.wandb_session import survived


def initial_model(job: Job, widths: Sequence[int], end_of_text: int | None = None) -> Any:
    model, train = build_decoder(job.size, widths, end_of_text), job.train
    zero, fan_in = train.zero_init, train.width_scaling == "fan_in"
    initialise(model, job.size.layers, job.seed, train.init_std, zero=zero, fan_in=fan_in)
    return model


def build_module(
    job: Job, widths: Sequence[int], hardware: Hardware, end_of_text: int | None = None
) -> PairedTraining:
    return PairedTraining(initial_model(job, widths, end_of_text), job, hardware)


def build_trainer(
    job: Job,
    hardware: Hardware,
    folder: Path,
    callbacks: list[Any],
    logger: Any = False,
    run: runs.Identity | None = None,
) -> lightning.Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if "profiler" in job.trainer:
        logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    # Our loader resumes exactly, though not by the means that Lightning looks for.
    warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended")
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    warnings.filterwarnings("ignore", message="The `srun` command is available")
    hardware.activate()
    if hardware.accelerator == "cpu":
        keep_freed_memory()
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
        logger=logger,
        default_root_dir=folder,
        enable_checkpointing=False,
        use_distributed_sampler=False,
        # Under Slurm too we start our own processes, handle signals and pick the checkpoint.
        plugins=[SafeCheckpointIO(run), LightningEnvironment()],
        **options,
    )


def fit(
    job: Job,
    identity: runs.Identity,
    folder: Path,
    corpus: Corpus,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback] = (),
) -> None:
    """Under DDP every process calls this, and only the first writes."""
    module = build_module(job, identity.widths, hardware, corpus.end_of_text)
    record = Record(job, hardware, corpus.validation_rows(), folder / runs.METRICS)
    checkpoint = folder / runs.CHECKPOINT
    batches = StepBatches(
        lambda step: corpus.training_rows(job.seed, step, job.train.batch_size), job.steps
    )
    with ExitStack() as stack:
        tracked = job.logger.kind == "wandb" and is_leader()
        logger = tracked and stack.enter_context(wandb_logger(job, identity, folder))
        partner = runs.uniform_partner(job.root, identity)
        live = [PairedDelta(record, partner)] if tracked and partner != folder else []
        checkpoints = Checkpoints(checkpoint, record)
        stack.enter_context(checkpoints.listening())
        every_callback = [record, *live, *callbacks, checkpoints]
        trainer = build_trainer(job, hardware, folder, every_callback, logger, identity)
        trainer.fit(module, batches, ckpt_path=checkpoint if checkpoint.exists() else None)
        if not trainer.is_global_zero:
            return
        weights = None
        if not record.diverged:
            weights = save_model(module.model, corpus.tokenizer_folder, folder)
        result = _result(identity, record, module.microbatch, weights)
        write_json(folder / runs.RESULT, vars(result), format=runs.FORMAT)
        if not job.train.keep_optimizer:
            checkpoint.unlink(missing_ok=True)
        if logger:
            with survived():
                logger.experiment.summary["status"] = result.status


def _result(
    identity: runs.Identity, record: Record, microbatch: int, weights: str | None
) -> runs.Result:
    last, speeds = record.rows[-1], [row["tokens_per_second"] for row in record.rows]
    stretches = record.stretches
    return runs.Result(
        **vars(identity),
        status="diverged" if record.diverged else "finished",
        steps=int(last["step"]),
        tokens=int(last["tokens"]),
        val_loss=None if record.diverged else last["final_val_loss"],
        val_tokens=record.validation[:, 1:].size,
        precision=all_of(each.precision for each in stretches),
        microbatch=microbatch,
        hardware=all_of(each.hardware for each in stretches),
        git_commit=all_of(each.git_commit for each in stretches) or None,
        versions=provenance.versions(),
        seconds=math.fsum(record.job.tokens_per_step / speed for speed in speeds),
        weights_sha256=weights,
        compiled=record.hardware.compile,
        tokens_per_second=statistics.median(speeds),
        stretches=stretches,
    )
