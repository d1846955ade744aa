"""The one way to run a command's jobs: alone, as a sweep, several to a card, or on Slurm.

Hydra's launcher places each job. The job leaves its outcome in its folder of logs, since it may
run in another process or on another node.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from geoalloc.cli.command import Command, distinguishing, typed_overrides
from geoalloc.cli.schema import checked, describe
from geoalloc.config import Config
from geoalloc.inputs import Inputs
from geoalloc.logs import log, log_to_file, log_to_terminal
from geoalloc.plans import OUTCOME, read_outcome, record_outcome
from geoalloc.processes import crash, preload, side_by_side

# Does one job, given its config and the command's inputs. It may return the job's status.
Work = Callable[[Any, Inputs], str | None]


def launch(
    command: Command, work: Work, jobs: list[list[str]] | None = None, at_once: int = 1
) -> list[str]:
    """Do `work` for each job, by default the command's own, and return their statuses.

    A job is a list of overrides. If one fails, the rest go on, and then the command exits with 1.
    """
    loader = GlobalHydra.instance().config_loader()
    context = HydraContext(loader, cast(Any, Callback()))
    jobs = command.jobs if jobs is None else jobs
    shared = set.intersection(*map(set, jobs)) if jobs[1:] else set()
    task = partial(_do_job, work, command.schema, command.inputs, shared)
    if not command.is_sweep:
        status = run_job(task, command.composed, "hydra.run.dir", None, context).return_value
        if status in ("failed", "diverged"):
            sys.exit(1)
        return [status]

    numbered = dict(enumerate(jobs, command.launched))
    command.launched += len(jobs)
    if command.schema is Config and (at_once > 1 or not command.is_local):
        for config in command.sound_configs(jobs).values():
            command.inputs.pin(config)
    launcher = Plugins.instance().instantiate_launcher(context, task, command.composed)
    if command.composed.hydra.launcher._target_.endswith(".SlurmLauncher"):
        _name_slurm_jobs()
    command.logs.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(command.composed, command.logs / "multirun.yaml")
    log.info("%d jobs, with logs in %s", len(jobs), command.logs)

    def run(numbers: list[int]) -> None:
        for returned in launcher.launch([numbered[n] for n in numbers], numbers[0]):
            _ = returned.return_value  # raises what the job could not record

    def note_crash(index: int, code: int) -> None:
        if code:
            number = list(numbered)[index]
            _fail(crash(code), command.schema, command.logs / str(number), number)

    try:
        if at_once == 1:
            run(list(numbered))
        else:
            preload()
            side_by_side([partial(run, [number]) for number in numbered], at_once, note_crash)
    finally:
        statuses = _summarise(command.logs, numbered)
    if {"failed", "stopped", "not run"} & set(statuses):
        log.error("Some jobs did not end. Remove the cause, and run the same command again.")
        sys.exit(1)
    return statuses


def _do_job(
    work: Work, schema: type, inputs: Inputs, shared: set[str], composed: DictConfig
) -> str:
    log_to_terminal()  # on a cluster's node, this is the first code of ours to run
    hydra = HydraConfig.get()
    folder, number = Path(hydra.runtime.output_dir), OmegaConf.select(cast(Any, hydra), "job.num")
    with log_to_file(folder / f"{hydra.job.name}.log"):
        if number is not None:
            own = (each for each in typed_overrides(hydra) if each not in shared)
            log.info("\nJob %d: %s", number + 1, " ".join(own))
        try:
            status = work(checked(composed, schema), inputs) or "done"
        except Exception as error:
            return _fail(error, schema, folder, number)
        except BaseException:
            record_outcome(folder, number, "stopped")
            raise
    record_outcome(folder, number, status)
    return status


def _fail(error: Exception, schema: type, folder: Path, number: int | None) -> str:
    log.error("Error: %s", cause := describe(error, schema))
    record_outcome(folder, number, "failed", cause)
    return "failed"


def _summarise(logs: Path, jobs: dict[int, list[str]]) -> list[str]:
    """Log how many jobs ended in each way, and name those that went wrong."""
    recorded = filter(None, (read_outcome(path.parent) for path in logs.rglob(OUTCOME)))
    outcomes = {outcome.job: outcome for outcome in recorded}
    statuses = [outcomes[number].status if number in outcomes else "not run" for number in jobs]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())
    log.info("\nSweep of %d jobs: %s.", len(jobs), counts)
    labels = distinguishing(list(jobs.values()))
    for number, status, label in zip(jobs, statuses, labels, strict=True):
        if status in ("failed", "stopped", "diverged"):
            log.info("  %-9s %s", status, label)
        if status == "failed":
            log.info("            %(detail)s (log in %(log)s)", vars(outcomes[number]))
    return statuses


def _name_slurm_jobs() -> None:
    """Hydra's launcher keeps its jobs' ids to itself, and waits for them in silence."""
    import submitit

    class Naming(submitit.AutoExecutor):
        def map_array(self, fn: Any, *columns: Any) -> list[Any]:
            jobs = super().map_array(fn, *columns)
            for job, label in zip(jobs, distinguishing(list(columns[0])), strict=True):
                log.info("Slurm job %s: %s\n  Log: %s", job.job_id, label, job.paths.stderr)
            log.info(
                "Waiting for Slurm. The jobs go on if this command ends; `scancel %s` stops them.",
                jobs[0].job_id.partition("_")[0],
            )
            return jobs

    submitit.AutoExecutor = Naming  # type: ignore[misc]
