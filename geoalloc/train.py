"""Train one rule, size and seed, building the data and the reference's profile on first need.

  geoalloc train allocation=topo_hyper size=440m seed=3
  geoalloc train -m allocation=uniform,cosine,topo_hyper size=128m,256m seed=0,1,2
  geoalloc train -m experiment=paper_440m dry_run=true

Running a command again resumes it, and skips what has finished.
"""

import itertools
import math
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from filelock import Timeout
from omegaconf import OmegaConf

from geoalloc import plans, processes, runs
from geoalloc.allocation.measurements import read_profile
from geoalloc.cli.command import Command, distinguishing, run_verb
from geoalloc.config import Config
from geoalloc.data.corpus import Corpus
from geoalloc.data.tokens import Tokens
from geoalloc.dry_run import Listed, dry_run
from geoalloc.errors import Stopped, UserError, require
from geoalloc.inputs import Inputs, name_run
from geoalloc.launch import launch
from geoalloc.logs import log
from geoalloc.machine import is_leader
from geoalloc.reference.profile import load_statistic
from geoalloc.runs import Run
from geoalloc.settings import hashed_settings
from geoalloc.store import cached, clear_partials, locked, write_json, write_text
from geoalloc.training.job import Job
from geoalloc.widths import Allocating, Widths

if TYPE_CHECKING:
    from geoalloc.training.hardware import Hardware


def main(command: Command) -> None:
    inputs = command.inputs
    if command.composed.dry_run:
        labels = distinguishing(command.jobs, but=("size", "allocation", "seed"))
        jobs = zip(command.configs(), labels, strict=True)
        dry_run([Listed(config, inputs.run(config), label) for config, label in jobs], inputs)
    elif command.is_sweep:
        inputs.share(command.sound_configs(command.jobs).values())
        with plans.announced(command.text, command.logs, _planned(command)):
            train_all(command, command.jobs)
    else:
        launch(command, train)


def train_all(command: Command, jobs: list[list[str]]) -> list[str]:
    """Train the jobs of a sweep or a search, and return their states."""
    configs = command.sound_configs(jobs).values()
    at_once = min((config.train.runs_per_card for config in configs), default=1)
    # Sweeps on several cards may share a root. Each takes the next run that is free.
    return launch(command, partial(train, wait=False), jobs, at_once)


def train(config: Config, inputs: Inputs, wait: bool = True) -> str:
    """Return the run's state. Without `wait`, leave a run that another process has to it."""
    # 1. Name the run. That may take the hub's revisions, or a measurement of the reference.
    job, run = inputs.job(config), inputs.run(config)
    if not run.identity.variant:
        processes.in_subprocess(check_machine, job)  # it must fail before any download
        run = name_run(job, inputs.tokens(config), measured_widths(inputs.widths(config)))
    if run.identity.width_scaling != config.train.width_scaling:
        log.info("At even widths train.width_scaling changes nothing: this is the unscaled run.")

    # 2. Train it, from its checkpoint if it has one, unless it has ended or is in other hands.
    if run.result:
        log.info("Skipping a run that has ended.")
    elif wait or run.state != "running":
        widths = inputs.widths(config).ensure()
        log.info("%s\nWidths: %s", widths.headline(job.size), " ".join(map(str, widths.values)))
        if widths.note:
            log.info("%s", widths.note)
        if job.train.runs_per_card > 1 and not wait:  # their bars would share one line
            job = replace(job, trainer={"enable_progress_bar": False, **job.trainer})
        with _halt_noted(run):
            if job.train.microbatch == "auto" and job.trainer["accelerator"] != "cpu":
                job = replace(job, widest_ffn=_widest_ffn(config, inputs))
            processes.in_subprocess(_train_here, job, inputs.tokens(config), run, wait)
        run = run.again()

    # 3. Say how it ended.
    if not run.result:
        log.info("Another process is training %s.", run.folder)
        return "running"
    require(
        run.state != "damaged",
        f"The files of {run.folder} disagree: {run.disagreement}. Restore them, or delete the "
        "folder to train the run again.",
    )
    path = run.folder / runs.RESULT
    if run.state == "diverged":
        log.warning("Diverged at step %d: the loss is not finite. See %s", run.step, path)
    else:
        log.info("Validation loss %.4f. See %s", run.final_loss, path)
        _require_extras(job, run)
    return run.state


def _train_here(job: Job, tokens: Tokens, run: Run, wait: bool) -> None:
    """In the run's own process. Under DDP the first rank holds the lock and writes the files."""
    hardware, corpus = check_machine(job), tokens.corpus(job)

    def fit() -> None:
        from geoalloc.training import fit

        if is_leader():
            _begin(job, run, hardware)
        callbacks = [_geometry_callback(job, tokens, corpus, run)] if job.train.geometry else []
        fit.fit(job, run.identity, run.folder, corpus, hardware, callbacks)

    if not is_leader():
        return fit()
    with suppress(Timeout):
        cached(run.root, run.lock, lambda: run.again().result, fit, wait=wait)
    return None


def _begin(job: Job, run: Run, hardware: "Hardware") -> None:
    """Write run.json and config.yaml, and clear what earlier attempts left."""
    folder, identity = run.folder, run.identity
    runs.note_new_protocol(run.root, identity.size, identity.protocol_settings)
    clear_partials(folder)
    resumes = (folder / runs.CHECKPOINT).exists()
    earlier = (runs.precision_so_far(folder) or "") if resumes else ""
    used = dict.fromkeys(filter(None, [*earlier.split(" + "), hardware.precision]))
    begun = vars(identity) | {"precision": " + ".join(used)}  # for a partner's live Δ
    write_json(folder / runs.RUN, begun, format=runs.FORMAT)
    (folder / runs.HALT).unlink(missing_ok=True)
    write_text(folder / runs.SETTINGS, OmegaConf.to_yaml({"format": runs.FORMAT, **job.command}))
    log.info(
        f"{'Resuming' if resumes else 'Training'} {folder}: {job.steps:,} steps of "
        f"{job.tokens_per_step:,} tokens on {hardware.name}, {hardware.precision}"
        f"{', compiled' * hardware.compile}."
    )


def _geometry_callback(job: Job, tokens: Tokens, corpus: Corpus, run: Run) -> Any:
    from transformers import AutoTokenizer

    from geoalloc.training.geometry import GeometryCallback

    return GeometryCallback(
        AutoTokenizer.from_pretrained(corpus.tokenizer_folder),
        tokens.text.ensure(),
        every_n_steps=job.train.geometry_every or math.ceil(job.steps / 4),
        folder=run.folder,
        statistics={name: load_statistic(each) for name, each in job.statistics.items()},
        **hashed_settings(job.measure),
    )


def check_machine(job: Job) -> "Hardware":
    """Require that the job can train here. It starts CUDA, so call it in a subprocess."""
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


def measured_widths(allocating: Allocating) -> Widths:
    """A rule's widths. If the reference must be measured for them, a subprocess does that."""
    if allocating.measurement and not allocating.measurement.find():
        processes.in_subprocess(allocating.measurement.ensure)
    return allocating.ensure()


def _widest_ffn(config: Config, inputs: Inputs) -> int:
    """Of all the sweep's rules, measured now if need be, so that its first job is like the rest."""
    widest = 0
    for rule in inputs.sweep_rules:
        with suppress(UserError):  # that rule's own job will fail, and say why
            allocating = inputs.widths(replace(config, allocation=rule))
            if not allocating.find():
                processes.in_subprocess(check_machine, inputs.job(config))
            widest = max(widest, *measured_widths(allocating).values)
    return widest


def _planned(command: Command) -> list[tuple[Run, int | None]]:
    """Each run of a sweep, with its job's number. A job's fault waits for its turn."""
    configs = command.sound_configs(command.jobs)
    with suppress(UserError, OSError):  # after one, the rest would only ask the hub again
        for config in configs.values():
            command.inputs.tokens(config)  # whose revisions name the protocol
    planned: list[tuple[Run, int | None]] = []
    for number, config in configs.items():
        with suppress(UserError, OSError):
            planned.append((command.inputs.run(config), number))
    return planned


@contextmanager
def _halt_noted(run: Run) -> Iterator[None]:
    """Leave word in the run's folder, for `geoalloc status`, of why it did not end."""
    (run.folder / runs.HALT).unlink(missing_ok=True)
    try:
        yield
    except BaseException as error:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        if isinstance(error, Exception):
            cause = " ".join(str(error).split()) or type(error).__name__
            halt = runs.Halt("failed", cause, now, run.identity)
        else:
            cause = signal.Signals(error.signal).name if isinstance(error, Stopped) else "a signal"
            cause = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else cause
            halt = runs.Halt("stopped", f"Stopped by {cause}.", now, run.identity)
        # Not if another process has the run. And a full disk must not hide the cause.
        with suppress(Timeout, OSError), locked(run.root, run.lock, wait=False):
            clear_partials(run.folder)
            if not (run.folder / runs.RESULT).exists():
                write_json(run.folder / runs.HALT, vars(halt), format=runs.FORMAT)
        raise


def _require_extras(job: Job, run: Run) -> None:
    """These two settings are no part of a run's name, so they cannot make it train again."""
    names = ((n, runs.seed_folder_name(job.seed, n)) for n in itertools.count(1))
    free = next(n for n, name in names if not run.folder.with_name(name).exists())
    advice = f"Leave that setting out, or train the run again with replicate={free}."
    if job.train.geometry:
        last = run.folder / f"geometry/step-{job.steps}.json"
        require(
            last.exists() and job.statistics.keys() <= read_profile(last).work.keys(),
            f"The run has finished without all that train.geometry=true asks for. {advice} For the "
            "final model alone: geoalloc measure "
            + shlex.quote(f"reference.source='{run.folder}'"),
        )
    require(
        not job.train.keep_optimizer or runs.checkpoint_step(run.folder) == job.steps,
        f"The run has finished, and the state for train.keep_optimizer=true is gone. {advice}",
    )


if __name__ == "__main__":
    run_verb("train")
