"""One W&B run for each job, with its widths and its live difference from the uniform run."""

import logging
import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import WandbLogger

from geoalloc import runs
from geoalloc.errors import UserError, require
from geoalloc.machine import is_leader
from geoalloc.store import read_json, write_json
from geoalloc.training.job import Job
from geoalloc.training.record import Record
from geoalloc.wandb_session import survived, wandb_run

log = logging.getLogger(__name__)


class _Surviving(WandbLogger):
    """A logger whose failure does not end the run."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with survived():
            super().log_metrics(metrics, step)


@contextmanager
def wandb_logger(job: Job, identity: runs.Identity, folder: Path) -> Iterator[WandbLogger | None]:
    """Open the job's W&B run. None under `logger=csv`, and in DDP's other processes."""
    if job.logger.kind != "wandb" or not is_leader():
        yield None
        return
    group = f"{identity.size}-{identity.protocol}"
    rule, seed = identity.allocation, runs.seed_folder_name(identity.seed, identity.replicate)
    # A panel groups by one key, and must never average over protocols or variants.
    series = f"{group}/{rule}-{identity.variant}"
    path = folder / runs.WANDB  # with the run, so that a resumed job goes on with the same id
    earlier = str(read_json(path, format=1)["id"]) if path.exists() else None
    with wandb_run(
        job.root,
        partial(_new_id, path),
        id=earlier or _new_id(path),
        project=job.logger.project,
        entity=job.logger.entity,
        name=f"{identity.size}-{rule}-{seed}",
        group=group,
        job_type=rule[:64],
        tags=[tag[:64] for tag in (identity.size, identity.protocol, rule, seed)],
        config={**vars(identity), "series": series, "settings": job.command},
    ) as run:
        with survived():
            run.define_metric("*", step_metric="trainer/global_step")
            run.define_metric("ffn_width", step_metric="layer")
            if run.id != earlier or not (folder / runs.CHECKPOINT).exists():
                for layer, width in enumerate(identity.widths, start=1):
                    run.log({"layer": layer, "ffn_width": width})
        yield _Surviving(experiment=run)


def _new_id(path: Path) -> str:
    run_id = uuid.uuid4().hex[:12]
    write_json(path, {"id": run_id}, format=1)
    return run_id


class PairedDelta(lightning.Callback):
    """Logs this run's loss minus its partner's, at every check that both have made.

    The partner may be training on another card. A check that it makes later than this run is
    logged at this run's next one.
    """

    def __init__(self, record: Record, partner: Path) -> None:
        self.record = record
        self.partner = partner
        self.waiting: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        latest = self.record.rows[-1]
        if not math.isfinite(latest.get("val_loss", math.nan)):
            return
        self.waiting.append(latest)
        try:
            self._log_waiting(trainer)
        except (UserError, OSError) as error:  # a fault in another run must not stop this one
            log.warning("No paired delta at step %d: %s", latest["step"], error)

    def _log_waiting(self, trainer: lightning.Trainer) -> None:
        if not (theirs := runs.precision_so_far(self.partner)):
            return
        partner, own = runs.read_run(self.partner), {e.precision for e in self.record.stretches}
        require(own == {theirs}, f"{self.partner} ran in {theirs}, unlike this run.")
        require(not partner.disagreement, f"the files of {self.partner} disagree.")
        checks = partner.metrics.checks
        for row in [row for row in self.waiting if row["tokens"] in checks]:
            delta = row["val_loss"] - checks[int(row["tokens"])]
            values = {"tokens": row["tokens"], "paired_delta": delta}
            if "final_val_loss" in row and (final := partner.final_loss):
                values["final_paired_delta"] = row["final_val_loss"] - final
            for logger in trainer.loggers:
                logger.log_metrics(values, step=int(row["step"]))
            self.waiting.remove(row)
