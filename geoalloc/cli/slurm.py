"""Name the Slurm jobs of `hydra/launcher=slurm`. Hydra's launcher waits for them in silence."""

from typing import Any

from omegaconf import DictConfig

from geoalloc.cli.sweep import distinguishing
from geoalloc.logs import log


def announce_slurm_jobs(composed: DictConfig) -> None:
    if not composed.hydra.launcher._target_.endswith(".SlurmLauncher"):
        return
    import submitit

    # Hydra takes no launcher from outside its plugins, and this one keeps its jobs to itself.
    class Announcing(submitit.AutoExecutor):
        def map_array(self, fn: Any, *columns: Any) -> list[Any]:
            jobs = super().map_array(fn, *columns)
            for job, label in zip(jobs, distinguishing(list(columns[0])), strict=True):
                log.info("Slurm job %s: %s\n  Log: %s", job.job_id, label, job.paths.stderr)
            log.info(
                "Waiting for Slurm. The jobs go on if this command ends; `scancel %s` stops them.",
                jobs[0].job_id.partition("_")[0],
            )
            return jobs

    submitit.AutoExecutor = Announcing  # type: ignore[misc]
