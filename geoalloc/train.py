"""Train one rule, size and seed, building the data and the reference's profile on first need.

  geoalloc train allocation=topo_hyper size=440m seed=3
  geoalloc train -m allocation=uniform,cosine,topo_hyper size=128m,256m seed=0,1,2
  geoalloc train -m experiment=paper_440m dry_run=true

Running a command again resumes it, and skips what has finished.
"""

import itertools
import logging
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import Timeout

from geoalloc import runs
from geoalloc.allocation.measurements import read_profile
from geoalloc.cli.app import run_verb
from geoalloc.cli.isolation import run_isolated
from geoalloc.cli.verb import Verb
from geoalloc.config import Config
from geoalloc.dry_run import list_and_price, plan
from geoalloc.errors import Stopped, UserError, require
from geoalloc.inputs import Inputs
from geoalloc.machine import is_leader
from geoalloc.reference.profile import load_statistic
from geoalloc.trained_run import TrainedRun
from geoalloc.training.job import Job
from geoalloc.training.progress import checkpoint_step
from geoalloc.widths import Allocating, Widths

if TYPE_CHECKING:
    from geoalloc.training.hardware import Hardware

log = logging.getLogger(__name__)

# Calls a function with some arguments in a fresh process. Only such a process imports torch, so
# no memory or compiled code passes from one job of a sweep to the next.
Apart = Callable[..., Any]


def train(config: Config, inputs: Inputs, apart: Apart, wait: bool = True) -> str:
    """Return the run's status. Without `wait`, leave a run that another process has to it."""
    # 1. Name the run, by its protocol, its widths and its seed.
    run = inputs.known_run(config) or _name_new_run(config, inputs, apart)
    if run.identity.width_scaling != config.train.width_scaling:
        log.info("At even widths train.width_scaling changes nothing: this is the unscaled run.")

    # 2. Stop here if it is done, or in other hands.
    if ended := run.find():
        require(
            ended.outcome != "damaged",
            f"The files of {ended.folder} disagree: {ended.disagreement}. Restore them, or delete "
            "the folder to train the run again.",
        )
        log.info("Skipping a run that has ended.")
        return _conclude(run.job, ended)
    if not wait and run.status() == "running":
        return _leave(run)

    # 3. Train it, from its checkpoint if it has one.
    log.info(
        "%s\nWidths: %s", run.widths.headline(config.size), " ".join(map(str, run.widths.values))
    )
    with _halt_noted(run):
        if config.train.microbatch == "auto" and config.trainer["accelerator"] != "cpu":
            run.job = replace(run.job, widest_ffn=_widest_ffn(config, inputs, apart))
        return apart(train_here, run, wait)


def _require_extras(job: Job, run: runs.Run) -> None:
    """These two settings are no part of a run's name, so they cannot make it train again."""
    free = (n for n in itertools.count(1) if not _replicate_folder(run, n).exists())
    advice = f"Leave that setting out, or train the run again with replicate={next(free)}."
    if job.train.geometry:
        last = run.folder / f"geometry/step-{job.steps}.json"
        require(
            last.exists() and job.statistics.keys() <= read_profile(last).work.keys(),
            f"The run has finished without all that train.geometry=true asks for. {advice} For the "
            "final model alone: geoalloc measure "
            + shlex.quote(f"reference.source='{run.folder}'"),
        )
    require(
        not job.train.keep_optimizer or checkpoint_step(run.folder) == job.steps,
        f"The run has finished, and the state for train.keep_optimizer=true is gone. {advice}",
    )


def _replicate_folder(run: runs.Run, replicate: int) -> Path:
    return run.folder.with_name(runs.seed_folder_name(run.identity.seed, replicate))


@contextmanager
def _halt_noted(run: TrainedRun) -> Iterator[None]:
    """Leave word in the run's folder, for `geoalloc status`, of why it did not end."""
    run.forget_halt()
    try:
        yield
    except Exception as error:
        run.note_halt("failed", " ".join(str(error).split()) or type(error).__name__)
        raise
    except (SystemExit, KeyboardInterrupt) as stop:
        cause = (
            signal.Signals(int(stop.code or 0) - 128).name if isinstance(stop, Stopped) else None
        )
        run.note_halt("stopped", f"Stopped by {cause or 'a signal'}.")
        raise


def _widest_ffn(config: Config, inputs: Inputs, apart: Apart) -> int:
    """Of all the sweep's rules, measured now if need be, so that its first job is like the rest."""
    widest = 0
    for rule in inputs.sweep_rules:
        with suppress(UserError):  # that rule's own job will fail, and say why
            allocating = inputs.widths(replace(config, allocation=rule))
            if (widths := allocating.find()) is None:
                apart(check_machine, inputs.job(config))
                widths = measured_widths(allocating, apart)
            widest = max(widest, *widths.values)
    return widest


def _name_new_run(config: Config, inputs: Inputs, apart: Apart) -> TrainedRun:
    """Naming it takes the hub's revisions, or a measurement of the reference."""
    job = inputs.job(config)
    apart(check_machine, job)  # one that cannot train must fail before any download
    return TrainedRun(job, inputs.tokens(config), measured_widths(inputs.widths(config), apart))


def measured_widths(allocating: Allocating, apart: Apart) -> Widths:
    if allocating.measurement and not allocating.measurement.find():
        apart(allocating.measurement.ensure)
    return allocating.ensure()


def check_machine(job: Job) -> None:
    _checked_hardware(job)


def _checked_hardware(job: Job) -> "Hardware":
    from geoalloc.training.hardware import choose_hardware
    from geoalloc.training.memory import require_room

    hardware = choose_hardware(job)
    require_room(job, hardware)
    check_optimiser(job)
    for statistic in job.statistics.values():
        load_statistic(statistic)
    return hardware


def check_optimiser(job: Job) -> None:
    """Build the user's own once, so that a fault in it does not wait for the data."""
    if job.own_optimizer:
        from geoalloc.training.fit import initial_model
        from geoalloc.training.optimisers import own_optimiser

        model = initial_model(job, [job.size.width] * job.size.layers)
        own_optimiser(job.own_optimizer, model, job.train)


def train_here(run: TrainedRun, wait: bool = True) -> str:
    hardware = _checked_hardware(run.job)
    corpus = run.tokens.corpus(run.job)
    if not is_leader():  # under DDP, the first process holds the lock and writes the files
        run.fit(corpus, hardware)
        return "helped"
    try:
        return _conclude(run.job, run.ensure(corpus, hardware, wait=wait))
    except Timeout:
        return _leave(run)


def _leave(run: TrainedRun) -> str:
    log.info("Another process is training %s.", run.path)
    return "running"


def _conclude(job: Job, run: runs.Run) -> str:
    assert run.result
    path = run.folder / runs.RESULT
    if run.status == "diverged":
        log.warning("Diverged at step %d: the loss is not finite. See %s", run.result.steps, path)
    else:
        log.info("Validation loss %.4f. See %s", run.final_loss, path)
        _require_extras(job, run)
    return run.status


def preview(configs: list[Config], inputs: Inputs, swept: Sequence[str] = ()) -> None:
    """List each job as finished, diverged, running, resumable or new, and build nothing."""
    labelled = zip(configs, swept or [""] * len(configs), strict=True)
    list_and_price([plan(config, inputs, label) for config, label in labelled])


_job = partial(train, apart=run_isolated)
# Sweeps on several cards may share a root. Each takes the next run that is free.
VERB = Verb("train", __doc__, _job, sweep_job=partial(_job, wait=False), preview=preview)

if __name__ == "__main__":
    run_verb("train")
