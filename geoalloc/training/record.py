"""The callback that validates, and writes each step to metrics.csv, W&B and the screen."""

import csv
import io
import math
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

from geoalloc.runs import Stretch
from geoalloc.store import write_text
from geoalloc.training import provenance
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.throughput import matmul_peak, speed_figures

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
_ORIGIN = ("hardware", "precision", "git_commit")  # all that older versions read of a stretch

Row = dict[str, float]


def all_of(values: Iterable[str | None]) -> str:
    """A run that was resumed on other hardware or code names them all, and so stands out."""
    parts = (part for value in values if value for part in value.split(" + "))
    return " + ".join(dict.fromkeys(parts))


def check_rows(validation: np.ndarray) -> np.ndarray:
    """What checks during training read: every tenth window, or more to make 64 of them."""
    return validation[:: min(10, max(1, len(validation) // 64))]


def _csv(rows: list[Row], *, header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


class Record(lightning.Callback):
    """Its rows travel in the checkpoint, so metrics.csv is whole after any resume.

    Validation runs from here and not from Lightning's loop, which is not sure to run at the
    last step, nor exactly once at the step where a run resumes.
    """

    def __init__(self, job: Job, hardware: Hardware, validation: np.ndarray, path: Path) -> None:
        self.job = job
        self.hardware = hardware
        self.validation = validation
        self.path = path
        self.stretches: list[Stretch] = []
        # This process's. It is read now, since the code on disk may change while it trains.
        self.stretch = Stretch(
            first_step=0,
            last_step=0,
            hardware=hardware.name,
            precision=hardware.precision,
            git_commit=provenance.git_commit(),
            compiled=hardware.compile,
            runs_per_card=job.train.runs_per_card,
            versions=provenance.versions(),
        )
        self.rows: list[Row] = []
        self.every = job.train.val_every or math.ceil(job.steps / 10)
        self.bar: Any = None

    @property
    def diverged(self) -> bool:
        last = self.rows[-1] if self.rows else {}
        return not all(math.isfinite(last.get(column, 0)) for column in _MUST_BE_FINITE)

    def state_dict(self) -> dict[str, Any]:
        stretches = [vars(each) for each in self.stretches]
        origins = [{key: each[key] for key in _ORIGIN} for each in stretches]
        return {"rows": self.rows, "stretches": stretches, "origins": origins}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        if "stretches" in state_dict:
            self.stretches = [Stretch(**each) for each in state_dict["stretches"]]
            return
        origins = state_dict["origins"]  # which do not say where one ended and the next began
        hardware, precision, commit = (all_of(each[key] for each in origins) for key in _ORIGIN)
        self.stretches = [Stretch(1, len(self.rows), hardware, precision, commit or None)]

    def _extend_stretch(self, step: int, microbatch: int) -> None:
        """A process begins a stretch with its first step, and whenever its microbatch changes."""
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
        shown = trainer.is_global_zero and self.job.trainer.get("enable_progress_bar", True)
        self.bar = tqdm(
            desc="Training",
            unit="step",
            initial=trainer.global_step,
            total=self.job.steps,
            disable=not shown,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            dynamic_ncols=True,
        )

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
        row |= speed_figures(self.job, time.perf_counter() - self.started, self.peak, module.device)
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
        self.bar.set_postfix_str(
            f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s", refresh=False
        )
        self.bar.update()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_exception = teardown
