"""The LightningModule and its batches. A batch is one optimizer step, in microbatches."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from geoalloc.errors import UserError, require
from geoalloc.model.loss import SummedLoss
from geoalloc.store import T
from geoalloc.training import memory
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.optimisers import (
    learning_rate,
    optimiser_for,
    require_resumable,
    seed_optimiser,
)

log = logging.getLogger(__name__)


class StepBatches:
    """This process's rows of each step's batch. On a GPU, a thread reads one step ahead.

    It has the whole run's length but starts at the trainer's step, which makes a resume exact.
    """

    def __init__(self, rows_at: Callable[[int], np.ndarray], trainer: lightning.Trainer) -> None:
        self.rows_at = rows_at
        self.trainer = trainer

    def __len__(self) -> int:
        return self.trainer.max_steps

    def __iter__(self) -> Iterator[Tensor]:
        steps = range(self.trainer.global_step, len(self))
        device = self.trainer.strategy.root_device
        if device.type == "cpu":  # a reading thread would only take a core from the step
            yield from map(self._share, steps)
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as reader:
            ahead = reader.submit(self._pinned, steps.start)
            for step in steps:
                ready, ahead = ahead, reader.submit(self._pinned, min(step + 1, steps[-1]))
                yield ready.result()

    def _share(self, step: int) -> Tensor:
        rows = self.rows_at(step)[self.trainer.global_rank :: self.trainer.world_size]
        return torch.from_numpy(np.ascontiguousarray(rows))

    def _pinned(self, step: int) -> Tensor:
        return self._share(step).pin_memory()


class PairedTraining(lightning.LightningModule):
    def __init__(self, model: Any, job: Job, hardware: Hardware) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.job = job
        self.settings = job.train
        self.hardware = hardware
        self.training_loss = SummedLoss(compile=hardware.compile)
        # Eager, so that the endpoint is computed the same way however the run was trained.
        self.validation_loss = SummedLoss()

    def setup(self, stage: str) -> None:
        """Choose the microbatch. The device is known by now, and the model is not yet on it."""
        job, hardware, device = self.job, self.hardware, self.trainer.strategy.root_device
        memory.keep_to_share(device, job, hardware)
        if hardware.compile:
            log.info("Compiling the model: about a minute, or seconds if an earlier run has.")
        if isinstance(asked := self.settings.microbatch, int):
            self.microbatch = min(asked, self.settings.batch_size)
        elif device.type == "cpu":
            self.microbatch = memory.cpu_microbatch(job, hardware)
        else:
            widest = max(job.widest_ffn, *self.model.config.ffn_widths)
            self.microbatch = memory.gpu_microbatch(job, hardware, device, widest)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = optimiser_for(self.job, self.model, self.hardware.dtype)
        # Read now: a checkpoint will replace each group's rate by that of its last step.
        self.peak_rates = [float(group["lr"]) for group in optimizer.param_groups]
        return optimizer

    def training_step(self, rows: Tensor) -> dict[str, Any]:
        """One optimizer step on this process's share of the batch. It never waits for the GPU."""
        optimizer: Any = self.optimizers()
        step, own = self.global_step + 1, self.job.own_optimizer
        for group, peak in zip(optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = learning_rate(peak, step, self.job.steps, self.settings)
        loss = self._within_memory(lambda: self._accumulate(rows))
        if own:
            seed_optimiser(self.job.seed, step)
        try:
            norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings.clip)
            with torch.autocast(rows.device.type, enabled=False):
                optimizer.step()
        except RuntimeError as error:
            if memory.is_out_of_memory(error):
                raise UserError(
                    "Out of memory for the optimizer's state, which no microbatch changes. "
                    "Free the device, or choose a smaller size."
                ) from error
            raise
        self.zero_grad()
        if own and step == 1:
            require_resumable(own, optimizer)
        lr = learning_rate(self.settings.lr, step, self.job.steps, self.settings)
        return {"loss": self.trainer.strategy.reduce(loss), "grad_norm": norm, "lr": lr}

    def _accumulate(self, rows: Tensor) -> Tensor:
        """Add up the gradients of the microbatches, and return the loss."""
        # DDP averages over processes, whose shares of the batch may differ in size.
        scale = self.trainer.world_size / (self.settings.batch_size * (rows.shape[1] - 1))
        strategy: Any = self.trainer.strategy
        parts = rows.split(self.microbatch)
        total = torch.zeros((), dtype=torch.float64, device=rows.device)
        for part in parts:
            defer = self.trainer.world_size > 1 and part is not parts[-1]
            with strategy.block_backward_sync() if defer else nullcontext():
                loss = self.training_loss(self.model, part) * scale
                # Lightning wraps the whole step in autocast, which is for forward passes only.
                with torch.autocast(rows.device.type, enabled=False):
                    self.manual_backward(loss)
            total += loss.detach()
        return total

    @torch.no_grad()
    def evaluate(self, rows: np.ndarray) -> float:
        """The mean loss of `rows`. Processes split them, and no row is padded or repeated."""
        own = rows[self.global_rank :: self.trainer.world_size]

        def summed() -> Tensor:
            total = torch.zeros((), dtype=torch.float64, device=self.device)
            for start in range(0, len(own), self.microbatch):
                part = torch.from_numpy(own[start : start + self.microbatch].astype(np.int64))
                with self.hardware.autocast():
                    total += self.validation_loss(self.model, part.to(self.device))
            return total

        total = self.trainer.strategy.reduce(self._within_memory(summed), reduce_op="sum")
        return float(total) / rows[:, 1:].size

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`, from its start again at half the microbatch whenever memory runs out."""
        while (done := memory.unless_exhausted(work)) is None:
            runs = self.settings.runs_per_card
            require(
                self.microbatch > 1,
                "Out of memory at train.microbatch=1. Free the device, "
                + (f"lower train.runs_per_card={runs}, " if runs > 1 else "")
                + "use one with more memory, or choose a smaller size.",
            )
            require(
                self.trainer.world_size == 1 and not isinstance(self.trainer.strategy, DDPStrategy),
                "Out of memory, which DDP cannot recover from. Run the command again "
                f"with train.microbatch={self.microbatch // 2}; it resumes.",
            )
            self.zero_grad()
            memory.release()
            self.microbatch //= 2
            log.warning("Out of memory: going on at microbatch %d.", self.microbatch)
        return done
