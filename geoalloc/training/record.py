"""What a run records: each step's row of metrics.csv, its speed, and at the end its result."""

import csv
import functools
import io
import math
import resource
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from tqdm import tqdm

from geoalloc.runs import Identity, Result, Stretch
from geoalloc.store import write_text
from geoalloc.training import provenance
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job

COLUMNS = (
    "step",
    "tokens",
    "train_loss",
    "val_loss",
    "final_val_loss",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "share_of_peak",
    "peak_memory_gib",
    "run_hours",
)
_MUST_BE_FINITE = ("train_loss", "grad_norm", "val_loss", "final_val_loss")
_ORIGIN = ("hardware", "precision", "git_commit")

Row = dict[str, float]


@functools.cache
def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large square matrix products, measured once in a process."""
    # Most CPUs emulate bfloat16, a hundred times slower.
    side = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    # Zeros draw less power than real data, and so would read too high.
    generator = torch.Generator(device).manual_seed(0)
    left, right, out = torch.randn(3, side, side, generator=generator, device=device, dtype=dtype)
    best = float("inf")
    deadline = time.perf_counter() + (0.25 if device.type == "cuda" else 0.05)
    for attempt in range(50):
        start = time.perf_counter()
        torch.mm(left, right, out=out)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        best = min(best, time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    return 2 * side**3 / best


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: tensors on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def speed_figures(
    job: Job, step_seconds: float, peak_flops: float, device: torch.device
) -> dict[str, float]:
    """The columns on speed and memory. `peak_flops` is that of all the run's devices together."""
    tokens_per_second = job.tokens_per_step / step_seconds
    return {
        "tokens_per_second": tokens_per_second,
        "share_of_peak": tokens_per_second * job.size.flops_per_token / peak_flops,
        "peak_memory_gib": peak_memory_gib(device),
        "run_hours": job.steps * step_seconds / 3600,
    }


def _joined(values: Iterable[str | None]) -> str:
    """The distinct values as `A + B`, for a run that resumed on other hardware or code."""
    parts = (part for value in values if value for part in value.split(" + "))
    return " + ".join(dict.fromkeys(parts))


def check_rows(validation: np.ndarray) -> np.ndarray:
    """The windows for validation during training: every tenth, or more to make 64 of them."""
    return validation[:: min(10, max(1, len(validation) // 64))]


def _csv(rows: list[Row], *, header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


class Record(lightning.Callback):
    """Validates, and writes each step to metrics.csv, W&B and the progress bar.

    Its rows are saved in the checkpoint, so metrics.csv is whole after any resume. Lightning's own
    validation loop is not sure to run at the last step, nor just once at the step of a resume.
    """

    def __init__(self, job: Job, hardware: Hardware, validation: np.ndarray, path: Path) -> None:
        self.job = job
        self.hardware = hardware
        self.validation = validation
        self.path = path
        self.versions = provenance.versions()
        self.stretches: list[Stretch] = []
        # The current one. The commit is read now, since the checkout may change during training.
        self.stretch = Stretch(
            first_step=0,
            last_step=0,
            hardware=hardware.name,
            precision=hardware.precision,
            git_commit=provenance.git_commit(),
            compiled=hardware.compile,
            runs_per_card=job.train.runs_per_card,
            versions=self.versions,
        )
        self.rows: list[Row] = []
        self.every = job.train.val_every or math.ceil(job.steps / 10)
        self.began = time.perf_counter()  # after the data's preparation, which few runs pay for
        self.seconds_in_steps = 0.0  # of this attempt
        self.bar: Any = None

    @property
    def diverged(self) -> bool:
        last = self.rows[-1] if self.rows else {}
        return not all(math.isfinite(last.get(column, 0)) for column in _MUST_BE_FINITE)

    def result(self, identity: Identity, microbatch: int, weights_sha256: str | None) -> Result:
        """result.json, once training has ended."""
        last, speeds = self.rows[-1], [row["tokens_per_second"] for row in self.rows]
        return Result(
            **vars(identity),
            status="diverged" if self.diverged else "finished",
            steps=int(last["step"]),
            tokens=int(last["tokens"]),
            val_loss=None if self.diverged else last["final_val_loss"],
            val_tokens=self.validation[:, 1:].size,
            precision=_joined(each.precision for each in self.stretches),
            microbatch=microbatch,
            hardware=_joined(each.hardware for each in self.stretches),
            git_commit=_joined(each.git_commit for each in self.stretches) or None,
            versions=self.versions,
            seconds=math.fsum(self.job.tokens_per_step / speed for speed in speeds),
            weights_sha256=weights_sha256,
            compiled=self.hardware.compile,
            tokens_per_second=statistics.median(speeds),
            stretches=self.stretches,
            overhead_seconds=time.perf_counter() - self.began - self.seconds_in_steps,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "stretches": [vars(each) for each in self.stretches]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        if "stretches" in state_dict:
            self.stretches = [Stretch(**each) for each in state_dict["stretches"]]
            return
        # The first release's checkpoints list where a run trained, but not for which steps.
        origins = state_dict["origins"]
        hardware, precision, commit = (_joined(each[key] for each in origins) for key in _ORIGIN)
        self.stretches = [Stretch(1, len(self.rows), hardware, precision, commit or None)]

    def _extend_stretch(self, step: int, microbatch: int) -> None:
        """Add the step to the current stretch. A resume or another microbatch begins a new one."""
        if microbatch == self.stretch.microbatch:
            self.stretches[-1] = self.stretch = replace(self.stretch, last_step=step)
        else:
            self.stretch = replace(
                self.stretch, first_step=step, last_step=step, microbatch=microbatch
            )
            self.stretches.append(self.stretch)

    def on_fit_start(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            write_text(self.path, _csv(self.rows, header=True))

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.peak = matmul_peak(module.device, self.hardware.dtype) * trainer.world_size
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_batch_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, *_: Any
    ) -> None:
        step = trainer.global_step
        row: Row = {
            "step": step,
            "tokens": step * self.job.tokens_per_step,
            "train_loss": float(outputs["loss"]),  # the one wait for the GPU, between steps
            "lr": outputs["lr"],
            "grad_norm": float(outputs["grad_norm"]),
        }
        seconds = time.perf_counter() - self.started
        self.seconds_in_steps += seconds
        row |= speed_figures(self.job, seconds, self.peak, module.device)
        self.rows.append(row)
        self._extend_stretch(step, module.microbatch)
        is_last = step == self.job.steps
        if (is_last or step % self.every == 0) and not self.diverged:
            checked = check_rows(self.validation)
            row["val_loss"] = module.evaluate(checked)
            if is_last:
                is_all = len(checked) == len(self.validation)
                final = row["val_loss"] if is_all else module.evaluate(self.validation)
                row["final_val_loss"] = final
        if self.diverged:
            trainer.should_stop = True
        if trainer.is_global_zero:
            self._write(trainer, row)

    def _write(self, trainer: lightning.Trainer, row: Row) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_csv([row], header=False))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        if "val_loss" in row or row["step"] % self.job.trainer.get("log_every_n_steps", 1) == 0:
            for logger in trainer.loggers:
                logger.log_metrics(row, step=int(row["step"]))
        self._show(row)

    def _show(self, row: Row) -> None:
        """The bar starts after the first step, whose compiling would spoil its estimates."""
        figures = f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
        if self.bar is not None:
            self.bar.set_postfix_str(figures, refresh=False)
            self.bar.update()
            return
        self.bar = tqdm(
            desc="Training",
            unit="step",
            initial=row["step"],
            total=self.job.steps,
            postfix=figures,
            disable=not self.job.trainer.get("enable_progress_bar", True),
            mininterval=0.5 if sys.stderr.isatty() else 30,
            dynamic_ncols=True,
        )

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_exception = teardown
