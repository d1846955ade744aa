"""Run a verb as a Hydra app: checked settings in, one-line errors and an exit code out."""

import io
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from geoalloc.allocation.rules import rule_presets
from geoalloc.cli import sweep
from geoalloc.cli.announcing import Announcer
from geoalloc.cli.arguments import for_hydra
from geoalloc.cli.help import help_text
from geoalloc.cli.jobs import log_file, run_in_sweep
from geoalloc.cli.lanes import LANES
from geoalloc.cli.presets import require_settings_apply
from geoalloc.cli.settings import (
    JobConfigs,
    checked,
    describe,
    key_of,
    require_few_enough,
    runs_here,
    sweep_jobs,
    typed_overrides,
)
from geoalloc.cli.slurm import announce_slurm_jobs
from geoalloc.cli.stages import StageLauncher
from geoalloc.cli.verb import TRAINING_VERBS, Verb
from geoalloc.config import Config
from geoalloc.errors import Stopped, UserError, require
from geoalloc.logs import log, log_to_file, log_to_terminal, outlive_readers, use_utf8
from geoalloc.machine import collect_garbage_rarely, yield_idle_cores
from geoalloc.settings import CONF

_HELP = ("-h", "--help")
_FLAGS = (*_HELP, "-m", "--multirun")
_KEYS_OF_SOME_VERBS = {
    "dry_run": TRAINING_VERBS,
    "out": ("allocate",),
    "size.like": ("allocate",),
}
_URL_WITH_CREDENTIALS = re.compile(r"://([^/]*@|.*\?.*=)")


class _Failed(SystemExit):
    """Hydra turns a callback's `Exception` into a warning, so failures pass it as this."""

    def __init__(self, message: str) -> None:
        log.error("Error: %s", message)
        super().__init__(1)


@dataclass
class _Launch:
    verb: Verb
    announcer: Announcer
    sweep: "sweep.Sweep | None" = None
    config: Any = None  # of a single job, once checked


_launch: _Launch


def register(verb: Verb) -> None:
    """Make `verb.name` a primary config."""
    store = ConfigStore.instance()
    store.store(name="schema", node=verb.schema)
    for name, settings in rule_presets().items():
        store.store(group="allocation", name=name, node=settings)
    own_logging = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    groups = [{group: None} for group in verb.groups]
    base = ["config"] if verb.schema is Config else ["schema", "app", *groups]
    mode = RunMode.MULTIRUN if verb.all_jobs or verb.stages else None
    own = {"job": {"name": verb.name}, "mode": mode}
    store.store(name=verb.name, node={"defaults": [*base, "_self_", *own_logging], "hydra": own})
    OmegaConf.register_new_resolver("geoalloc_path", os.path.expanduser, replace=True)


def run_verb(name: str) -> None:
    global _launch
    use_utf8()
    verb = import_module(f"geoalloc.{name}").VERB
    _launch = _Launch(verb, Announcer(["geoalloc", verb.name, *sys.argv[1:]]))
    outlive_readers()
    log_to_terminal()
    register(verb)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
    collect_garbage_rarely()
    yield_idle_cores()
    given = sys.argv[1:]
    rest = [for_hydra(each, verb.schema, verb.filters) for each in given if each not in _FLAGS]

    def task(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return run_in_sweep(verb, composed)
        return _run_alone(verb)

    main = hydra.main(config_path=str(CONF), config_name=verb.name, version_base="1.3")(task)
    try:
        if any(flag in given for flag in _HELP):
            sys.argv[1:] = ["--cfg", "job", *rest]
            _print_help(verb, main)
        else:
            # argparse rejects overrides on both sides of a flag.
            sys.argv[1:] = ["--multirun", *rest] if len(rest) < len(given) else rest
            try:
                main()
            finally:
                with _launch.announcer.held:
                    LANES.finish()
    except KeyboardInterrupt:
        raise Stopped(signal.SIGINT) from None
    except Exception as error:
        raise _Failed(describe(error, verb.schema)) from None
    finally:
        complete = _launch.sweep is None or _launch.sweep.summarise()
    sys.exit(0 if complete else 1)


def _print_help(verb: Verb, print_settings: Callable[[], None]) -> None:
    with redirect_stdout(io.StringIO()) as printed:
        print_settings()
    every_group = {CONF / "allocation", *(path.parent for path in CONF.glob("*/*.yaml"))}
    groups = every_group if verb.schema is Config else [CONF / group for group in verb.groups]
    print(help_text(verb.about or "", groups, verb.schema, yaml.safe_load(printed.getvalue())))


def _run_alone(verb: Verb) -> None:
    assert verb.job
    with log_to_file(log_file(verb)):
        try:
            status = verb.job(_launch.config, verb.inputs)
        except Exception as error:
            raise _Failed(describe(error, verb.schema)) from None
    if status == "diverged":
        sys.exit(1)


class Preflight(Callback):
    """Checks the settings before Hydra writes or launches anything."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._start(config, multirun=False)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._start(config, multirun=True)

    def _start(self, composed: DictConfig, multirun: bool) -> None:
        try:
            _preflight(_launch.verb, composed, multirun)
        except Exception as error:
            raise _Failed(describe(error, _launch.verb.schema)) from None


def _preflight(verb: Verb, composed: DictConfig, multirun: bool) -> None:
    # Hydra saves a sweep's arguments, those of jobs that will be refused too.
    require(
        not any(map(_URL_WITH_CREDENTIALS.search, typed_overrides(composed.hydra))),
        "An argument is a URL with credentials. Give a local path or a hub id; for a private "
        "repository, run `hf auth login`.",
    )
    experiment = composed.get("experiment")
    require(
        multirun or not experiment,
        f"experiment={experiment} is a sweep of many jobs. Add -m.",
    )
    require(
        experiment != "paper_diagnostics" or verb.name not in ("train", "bench"),
        f"experiment={experiment} trains nothing. It is for diagnose or measure, not {verb.name}.",
    )
    for key, owners in _KEYS_OF_SOME_VERBS.items():
        if verb.schema is Config and verb.name not in owners:
            refusal = f"{key} is for {' and '.join(owners)}, not {verb.name}."
            require(not OmegaConf.select(composed, key), refusal)
    preview = verb.preview if composed.get("dry_run") else None
    if not multirun:
        _launch.config = checked(composed, verb.schema)
        if verb.schema is Config:
            require_settings_apply([(typed_overrides(composed.hydra), _launch.config)])
        _place_logs(composed, _launch.config)
        if preview:
            preview([_launch.config], verb.inputs, [""])
            sys.exit(0)
        return
    announce_slurm_jobs(composed)
    jobs, config_of = sweep_jobs(composed), JobConfigs(composed, verb.schema)
    if preview or verb.all_jobs or verb.stages:
        configs = [config_of(job) for job in jobs]
        _prepare_jobs(verb, composed, list(zip(jobs, configs, strict=True)))
        if preview:
            preview(configs, verb.inputs, sweep.swept(jobs, ("size", "allocation", "seed")))
        elif verb.all_jobs:
            verb.all_jobs(configs, verb.inputs)
        else:
            _run_stages(verb, composed, jobs, configs)
        sys.exit(0)
    sound = _sound_configs(config_of, jobs)
    _prepare_jobs(verb, composed, [(jobs[number], config) for number, config in sound.items()])
    _launch.sweep = sweep.Sweep(Path(composed.hydra.sweep.dir), jobs)
    log.info("%d jobs, with logs in %s", len(jobs), _launch.sweep.folder)
    if verb.name in TRAINING_VERBS:
        _launch.announcer.announce_sweep(sound, verb.inputs, _launch.sweep.folder)


def _run_stages(
    verb: Verb, composed: DictConfig, jobs: list[list[str]], configs: list[Config]
) -> None:
    assert verb.stages
    require(
        not composed.experiment and len({config.seed for config in configs}) == 1,
        f"{verb.name} plans its own runs, so it takes no experiment and one seed, its first. "
        "search.explore_seeds and search.confirm_seeds say how many it uses.",
    )
    searches = (config.search for config in configs)
    runs = sum((s.shapes + 1) * s.explore_seeds + 2 * s.confirm_seeds for s in searches)
    require_few_enough(runs, "This search")
    launched, task = sweep.Sweep(Path(composed.hydra.sweep.dir), []), partial(run_in_sweep, verb)
    for job, config, swept in zip(jobs, configs, sweep.swept(jobs, ("size",)), strict=True):
        launcher = StageLauncher(composed, task, launched, job, swept, _launch.announcer)
        verb.stages(config, verb.inputs, launcher)


def _sound_configs(config_of: JobConfigs, jobs: list[list[str]]) -> dict[int, Any]:
    """By job number. A fault of one job fails it in its turn. A fault of them all stops here."""
    configs, faults = {}, []
    for number, job in enumerate(jobs):
        try:
            configs[number] = config_of(job)
        except UserError as fault:
            faults.append(fault)
        except InterpolationResolutionError:
            pass  # ${hydra:job.num} and the like have a value only inside the job
    if len(faults) == len(jobs):
        raise faults[0]
    return configs


def _prepare_jobs(verb: Verb, composed: DictConfig, jobs: list[tuple[list[str], Any]]) -> None:
    """Check the jobs together, and tell the inputs what they share."""
    if verb.schema is not Config:
        return
    require_settings_apply(jobs)
    configs = [config for _, config in jobs]
    rules = {repr(config.allocation): config.allocation for config in configs}
    verb.inputs.sweep_rules = list(rules.values())
    if not runs_here(composed.hydra):
        for config in configs:
            require(
                verb.runs_per_card(config) == 1,
                "This launcher gives each run a card of its own, so train.runs_per_card must be "
                "1. To share a card on Slurm, use launch/sweep.sbatch.",
            )
            verb.inputs.pin(config)


def _place_logs(composed: DictConfig, config: Any) -> None:
    """A verb that only reads the root may keep its log elsewhere."""
    typed = [key_of(each) for each in composed.hydra.overrides.hydra]
    if (logs := getattr(config, "logs_path", None)) and "hydra.run.dir" not in typed:
        composed.hydra.run.dir = str(logs / Path(composed.hydra.run.dir).name)
