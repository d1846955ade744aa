"""Run a verb as a Hydra app: checked settings in, one-line errors and an exit code out."""

import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from geoalloc.allocation.kinds import KINDS
from geoalloc.artefacts.inputs import Inputs
from geoalloc.cli import sweep
from geoalloc.cli.presets import require_distinct_rules
from geoalloc.cli.settings import (
    checked,
    job_config,
    one_line,
    runs_here,
    sweep_jobs,
    typed_overrides,
)
from geoalloc.cli.stages import StageLauncher
from geoalloc.config.root import Config
from geoalloc.system.errors import Stopped, UserError, require
from geoalloc.system.logs import log, log_failure, log_to_file, log_to_terminal
from geoalloc.system.machine import collect_garbage_rarely

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout holds it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_HELP, _MULTIRUN = ("-h", "--help"), ("-m", "--multirun")
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException)
_KEYS_OF_SOME_VERBS = {
    "dry_run": ("train", "search"),
    "out": ("allocate",),
    "size.like": ("allocate",),
}
_URL_WITH_CREDENTIALS = re.compile(r"://([^/]*@|.*\?.*=)")


@dataclass
class Verb:
    name: str
    about: str | None
    # Does one job. What it returns, if anything, is the job's status in a sweep's summary.
    job: Callable[[Any, Inputs], str | None] | None = None
    # Stands in for `job` under -m.
    sweep_job: Callable[[Any, Inputs], str | None] | None = None
    # Or takes all the jobs of a sweep in one call, in this process, with or without -m.
    all_jobs: Callable[[list[Any], Inputs], None] | None = None
    # Or decides on its jobs as it goes, and hands them to `job` through the launcher that it gets.
    stages: Callable[[Any, Inputs, StageLauncher], None] | None = None
    # Stands in for the jobs under dry_run=true. It also gets each one's swept settings.
    preview: Callable[[list[Any], Inputs, list[str]], None] | None = None
    schema: type = Config
    # With another schema: the config groups that it takes, none of them by default.
    groups: Sequence[str] = ()
    # Keys under `only.` that take a list, and that may be given without that prefix.
    filters: Sequence[str] = ()
    inputs: Inputs = field(default_factory=Inputs)  # shared by all the jobs of one command


class _Failed(SystemExit):
    """Hydra turns a callback's `Exception` into a warning, so failures pass it as this."""

    def __init__(self, message: str) -> None:
        log.error("Error: %s", message)
        super().__init__(1)


@dataclass
class _Launch:
    verb: Verb
    sweep: "sweep.Sweep | None" = None
    config: Any = None  # of a single job, once checked


_launch: _Launch


def register(verb: Verb) -> None:
    """Make `verb.name` a primary config."""
    store = ConfigStore.instance()
    store.store(name="schema", node=verb.schema)
    for kind in KINDS:
        store.store(group="allocation", name=kind, node={"kind": kind})
    own_logging = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    groups = [{group: None} for group in verb.groups]
    base = ["config"] if verb.schema is Config else ["schema", "app", *groups]
    mode = RunMode.MULTIRUN if verb.all_jobs or verb.stages else None
    own = {"job": {"name": verb.name}, "mode": mode}
    store.store(name=verb.name, node={"defaults": [*base, "_self_", *own_logging], "hydra": own})
    OmegaConf.register_new_resolver("geoalloc_path", os.path.expanduser, replace=True)


def run(verb: Verb) -> None:
    global _launch
    _launch = _Launch(verb)
    log_to_terminal()
    register(verb)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
    collect_garbage_rarely()
    sys.argv[1:] = _for_hydra(sys.argv[1:], verb)

    def task(composed: DictConfig) -> None:
        _run_job(verb, composed)

    try:
        hydra.main(config_path=str(CONF), config_name=verb.name, version_base="1.3")(task)()
    except KeyboardInterrupt:
        raise Stopped(signal.SIGINT) from None
    except Exception as error:
        raise _Failed(_describe(error, verb)) from None
    finally:
        complete = _launch.sweep is None or _launch.sweep.summarise()
    sys.exit(0 if complete else 1)


def _for_hydra(arguments: list[str], verb: Verb) -> list[str]:
    rest = [_as_filter(each, verb) for each in arguments if each not in (*_HELP, *_MULTIRUN)]
    # A function's options are the user's own, so Hydra must not ask whether they exist.
    rest = [re.sub(r"^\+*(?=allocation\.function\.)", "++", each) for each in rest]
    if any(flag in arguments for flag in _HELP):
        # Hydra's own help takes seconds, since it copies every config once for each option.
        print(_introduction(verb))
        return ["--cfg", "job", *rest]
    # argparse rejects overrides on both sides of a flag.
    return ["--multirun", *rest] if len(rest) < len(arguments) else rest


def _as_filter(argument: str, verb: Verb) -> str:
    """Hydra would take `size=` for a config group, `a,b` for a sweep and `12e34` for a number."""
    key, equals, value = argument.removeprefix("only.").partition("=")
    if not equals or key not in verb.filters:
        return argument
    return f"only.{key}={QuotedString(value, Quote.single).with_quotes()}"


def _introduction(verb: Verb) -> str:
    lines = [(verb.about or "").strip(), ""]
    if verb.schema is Config:
        lines.append("Choose with GROUP=OPTION:\n")
        for group in sorted({path.parent for path in CONF.glob("*/*.yaml")}):
            names = {path.stem for path in group.glob("*.yaml")}
            options = ", ".join(sorted({*names, *KINDS} if group.name == "allocation" else names))
            lines.append(textwrap.fill(f"{group.name}: {options}", 100, subsequent_indent="  "))
        lines.append("")
    return "\n".join([*lines, "Set with KEY=VALUE. With -m, KEY=A,B sweeps over the values.\n"])


def _describe(error: Exception, verb: Verb) -> str:
    return one_line(error, verb.schema) if isinstance(error, _CONFIG_ERRORS) else log_failure(error)


def _run_job(verb: Verb, composed: DictConfig) -> None:
    log_to_terminal()
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    in_sweep = settings.mode == RunMode.MULTIRUN
    job = (in_sweep and verb.sweep_job) or verb.job
    assert job is not None
    status, detail = sweep.STOPPED, ""
    with log_to_file(folder / f"{verb.name}.log"):
        try:
            if in_sweep:
                log.info("\nJob %d: %s", settings.job.num + 1, " ".join(typed_overrides(settings)))
            config = checked(composed, verb.schema) if in_sweep else _launch.config
            status = job(config, verb.inputs) or "done"
        except Exception as error:
            status, detail = sweep.FAILED, _describe(error, verb)
            if not in_sweep:
                raise _Failed(detail) from None
            log.error("Error: %s", detail)
        finally:
            if in_sweep:
                sweep.record_outcome(folder, settings.job.num, status, detail)
    if status == "diverged" and not in_sweep:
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
            raise _Failed(_describe(error, _launch.verb)) from None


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
        experiment != "paper_diagnostics" or verb.name not in ("train", "prepare", "bench"),
        f"experiment={experiment} trains nothing. It is for diagnose or measure, not {verb.name}.",
    )
    for key, owners in _KEYS_OF_SOME_VERBS.items():
        if verb.schema is Config and verb.name not in owners:
            refusal = f"{key} is for {' and '.join(owners)}, not {verb.name}."
            require(not OmegaConf.select(composed, key), refusal)
    preview = verb.preview if composed.get("dry_run") else None
    if not multirun:
        _launch.config = checked(composed, verb.schema)
        if preview:
            preview([_launch.config], verb.inputs, [""])
            sys.exit(0)
        return
    jobs = sweep_jobs(composed)
    require_distinct_rules(composed, jobs)
    if preview or verb.all_jobs or verb.stages:
        configs = [job_config(composed, job, verb.schema) for job in jobs]
        if preview:
            preview(configs, verb.inputs, sweep.swept(jobs, ("size", "allocation", "seed")))
        elif verb.all_jobs:
            verb.all_jobs(configs, verb.inputs)
        else:
            _run_stages(verb, composed, jobs, configs)
        sys.exit(0)
    # A fault of one job fails that job, in its turn. A fault of them all stops here.
    first_fault = _fault(verb, composed, jobs[0])
    if first_fault and all(_fault(verb, composed, job) for job in jobs[1:]):
        raise first_fault
    if verb.schema is Config and not runs_here(composed):
        for job in jobs:
            with suppress(UserError, InterpolationResolutionError):
                verb.inputs.pin(job_config(composed, job, verb.schema))
    _launch.sweep = sweep.Sweep(Path(composed.hydra.sweep.dir), jobs)
    log.info("%d jobs, with logs in %s", len(jobs), _launch.sweep.folder)


def _run_stages(
    verb: Verb, composed: DictConfig, jobs: list[list[str]], configs: list[Config]
) -> None:
    assert verb.stages
    require(
        not composed.experiment and len({config.seed for config in configs}) == 1,
        f"{verb.name} plans its own runs, so it takes no experiment and one seed, its first. "
        "search.explore_seeds and search.confirm_seeds say how many it uses.",
    )
    launched, task = sweep.Sweep(Path(composed.hydra.sweep.dir), []), partial(_run_job, verb)
    for job, config, swept in zip(jobs, configs, sweep.swept(jobs, ("size",)), strict=True):
        verb.stages(config, verb.inputs, StageLauncher(composed, task, launched, job, swept))


def _fault(verb: Verb, composed: DictConfig, job: list[str]) -> UserError | None:
    try:
        job_config(composed, job, verb.schema)
    except UserError as fault:
        return fault
    except InterpolationResolutionError:
        pass  # ${hydra:job.num} and the like have a value only inside the job
    return None
