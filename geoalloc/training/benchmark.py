"""Time the real training loop on random tokens, and check its fast path against the plain one."""

import itertools
import math
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from geoalloc.errors import require
from geoalloc.training.fit import build_trainer, initial_model
from geoalloc.training.hardware import choose_hardware
from geoalloc.training.job import Job, Timing
from geoalloc.training.memory import require_room
from geoalloc.training.module import PairedTraining, StepBatches
from geoalloc.training.record import Record, speed_figures

_WARM_UP_STEPS = 2  # the first compiles, and the second is the first beside the optimizer's state
_ENDLESS = 10**6

# Against float32: the loss's absolute error, and the relative error of each weight's gradient.
_TOLERANCES = {"32-true": (1e-4, 1e-3), "bf16-mixed": (1e-2, 1e-1)}


def check_fast_path(module: PairedTraining, rows: torch.Tensor) -> tuple[float, float]:
    """Require training's loss and gradients to be those of stock transformers in float32.

    Returns the loss's error and the worst gradient's. Each tensor is judged alone, since a few
    large ones make up nearly all of the whole gradient's norm.
    """
    names, weights = zip(*module.model.named_parameters(), strict=True)
    with module.trainer.precision_plugin.train_step_context():
        fast = module.training_loss(module.model, rows) / rows[:, 1:].numel()
    fast_gradient = torch.autograd.grad(fast, weights, materialize_grads=True)
    plain, plain_gradient = 0.0, [torch.zeros_like(weight) for weight in weights]
    for row in rows[:, None]:  # one at a time, since this path holds all its logits
        loss = module.model(row, labels=row, use_cache=False).loss / len(rows)
        plain += loss.item()
        for total, part in zip(plain_gradient, torch.autograd.grad(loss, weights), strict=True):
            total += part
    pairs = zip(fast_gradient, plain_gradient, strict=True)
    errors = torch.stack([(found - right).norm() / right.norm() for found, right in pairs])
    worst = int(errors.argmax())  # a NaN counts as the largest
    loss_error, gradient_error = abs(fast.item() - plain), float(errors[worst])
    loss_limit, gradient_limit = _TOLERANCES[module.hardware.precision]
    require(
        loss_error <= loss_limit and gradient_error <= gradient_limit,
        f"The fast path is wrong on this machine: its loss is off by {loss_error:.1e}, and the "
        f"gradient of {names[worst]} by {gradient_error:.1%}. Try train.compile=false, then "
        "trainer.precision=32-true.",
    )
    return loss_error, gradient_error


def _optimizer_seconds(module: PairedTraining) -> float:
    """The time of one optimizer step alone, on random gradients. Training never waits for it."""
    for weight in module.parameters():
        weight.grad = torch.randn_like(weight)
    ends = []
    for _ in range(6):
        module.trainer.optimizers[0].step()
        if module.device.type == "cuda":
            torch.cuda.synchronize(module.device)
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends))


class _Stopwatch(lightning.Callback):
    """Stops training after `seconds` of warm steps, and leaves what it found in `timing`."""

    def __init__(self, job: Job, record: Record, rows: np.ndarray, seconds: float) -> None:
        self.seconds = seconds
        self.job = job
        self.record = record
        self.rows = rows
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        self.ends.append(time.perf_counter())
        timed = self.ends[_WARM_UP_STEPS - 1 :]
        enough = len(timed) > 3 and timed[-1] - timed[0] >= self.seconds
        if trainer.strategy.reduce_boolean_decision(enough):
            trainer.should_stop = True

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        require(not self.record.diverged, "The loss is not finite on random tokens.")
        whole = [end - start for start, end in itertools.pairwise(self.ends[_WARM_UP_STEPS - 1 :])]
        inside = [
            self.job.tokens_per_step / row["tokens_per_second"]
            for row in self.record.rows[_WARM_UP_STEPS:]
        ]
        # Before the check, which would raise the peak of memory.
        speed = speed_figures(self.job, statistics.median(whole), self.record.peak, module.device)
        rows = torch.from_numpy(self.rows[: module.microbatch]).to(module.device)
        loss_error, gradient_error = check_fast_path(module, rows)
        hardware = self.record.hardware
        mode = "compiled" if hardware.compile else "eager"
        self.timing = Timing(
            setup=f"{hardware.name}, {hardware.precision}, {mode}",
            peak_tflops=self.record.peak / 1e12,
            outside_step=1 - math.fsum(inside) / math.fsum(whole),
            optimizer_share=_optimizer_seconds(module) / statistics.median(whole),
            microbatch=module.microbatch,
            loss_error=loss_error,
            gradient_error=gradient_error,
            **speed,
        )


def time_training(job: Job, widths: list[int], seconds: float) -> Timing:
    """Train at these widths for about `seconds`, and store nothing."""
    hardware = choose_hardware(job)
    require_room(job, hardware)
    endless = replace(
        job,
        # Projections at zero would hide the blocks from the check, and are no faster.
        train=replace(job.train, steps=_ENDLESS, val_every=_ENDLESS, zero_init=False),
        trainer={**job.trainer, "enable_progress_bar": False},
    )

    def rows_at(step: int) -> np.ndarray:
        shape = (job.train.batch_size, job.size.context + 1)
        return np.random.default_rng(step).integers(job.size.vocab, size=shape)

    with tempfile.TemporaryDirectory(prefix="geoalloc-") as scratch:
        record = Record(endless, hardware, rows_at(0), Path(scratch, "metrics.csv"))
        stopwatch = _Stopwatch(job, record, rows_at(_ENDLESS), seconds)
        trainer = build_trainer(endless, hardware, Path(scratch), [record, stopwatch])
        module = PairedTraining(initial_model(endless, widths), endless, hardware)
        trainer.fit(module, StepBatches(rows_at, trainer))
    return stopwatch.timing
