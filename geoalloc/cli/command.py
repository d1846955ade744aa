"""From the command line to a verb's `main(command)`, and from its errors to an exit code.

Hydra composes the settings. Every job's settings are checked here, before anything is written.
"""

import argparse
import copy
import functools
import itertools
import math
import os
import re
import shlex
import signal
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib import import_module
from operator import getitem
from pathlib import Path
from typing import Any, cast

import hydra
import msgspec
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from geoalloc.allocation.rules import rule_presets
from geoalloc.cli.arguments import for_hydra, key_of, with_implied_rule
from geoalloc.cli.help import help_text
from geoalloc.cli.presets import require_settings_apply
from geoalloc.cli.schema import checked, declared_keys, describe, unknown_keys, with_sound_rule
from geoalloc.config import Config
from geoalloc.errors import Stopped, UserError, require
from geoalloc.inputs import Inputs
from geoalloc.logs import AnnounceTorch, log, log_to_terminal, outlive_readers, use_utf8
from geoalloc.machine import collect_garbage_rarely, yield_idle_cores
from geoalloc.settings import CONF

MAX_JOBS = 10_000  # of one command

_ALWAYS_SWEEP = ("search", "prepare", "bench", "status")  # they need no -m
_KEYS_OF_SOME_VERBS = {
    "dry_run": ("train", "search"),
    "out": ("allocate",),
    "size.like": ("allocate", "search"),
    "table": ("search",),
    "search.hours": ("search",),
}
_URL_WITH_CREDENTIALS = re.compile(r"://([^/]*@|.*\?.*=)")
_UNRESOLVED = re.compile(r"\$\{|\?\?\?")  # OmegaConf's interpolation, and its missing value
_OPTION_OF_GROUP = re.compile(r"\w+=[\w-]+")


@dataclass
class Command:
    """What the user asked for. Each of its jobs is a list of overrides, such as `seed=3`."""

    verb: str
    text: str  # as it was typed
    schema: type
    composed: DictConfig  # with Hydra's own settings
    is_sweep: bool
    jobs: list[list[str]]
    config_dir: str | None = None
    inputs: Inputs = field(default_factory=Inputs)  # shared by all its jobs
    launched: int = 0  # jobs so far, which numbers their logs
    _compositions: dict[tuple[str, ...], Any] = field(default_factory=dict)

    @property
    def logs(self) -> Path:
        return Path(self.composed.hydra.sweep.dir)

    @property
    def is_local(self) -> bool:
        return "BasicLauncher" in self.composed.hydra.launcher._target_

    def configs(self) -> list[Any]:
        return [self.config(job) for job in self.jobs]

    def sound_configs(self, jobs: list[list[str]]) -> dict[int, Any]:
        """By index. A fault of one job fails it in its turn. A fault of them all is raised."""
        configs, faults = {}, []
        for index, job in enumerate(jobs):
            try:
                configs[index] = self.config(job)
            except UserError as fault:
                faults.append(fault)
            except InterpolationResolutionError:
                pass  # ${hydra:job.num} and the like have a value only inside the job
        if len(faults) == len(jobs):
            raise faults[0]
        return configs

    def config(self, job: list[str]) -> Any:
        """A job's checked settings.

        Hydra takes a fifth of a second a job. So jobs that differ only in numbers share one
        composition, and whatever that leaves in doubt is composed in full.
        """
        if not self.is_sweep:
            return checked(self.composed, self.schema)
        numbers = [each for each in job if self._sets_a_number(each, job)]
        rest = tuple(each for each in job if each not in numbers)
        if rest not in self._compositions:
            self._compositions[rest] = OmegaConf.to_container(hydra.compose(self.verb, list(rest)))
        values = copy.deepcopy(self._compositions[rest])
        if not _UNRESOLVED.search(repr(values)) and not any(unknown_keys(values, self.schema)):
            with suppress(msgspec.ValidationError, KeyError):
                for override in numbers:
                    *sections, key = key_of(override).split(".")
                    functools.reduce(getitem, sections, values)[key] = _value_of(override)
                return with_sound_rule(msgspec.convert(values, self.schema))
        return checked(hydra.compose(self.verb, job), self.schema)

    def _sets_a_number(self, override: str, job: list[str]) -> bool:
        """Whether it sets one number that nothing else in the job sets or removes."""
        key = override.partition("=")[0]
        touching = [each for each in job if f"{key}.".startswith(f"{key_of(each)}.")]
        return (
            key in declared_keys(self.schema)
            and isinstance(_value_of(override), int | float)
            and all(each == override or _OPTION_OF_GROUP.fullmatch(each) for each in touching)
        )

    def to_repeat(self, verb: str, job: list[str]) -> str:
        """The command that gives `job` to `verb`, with this one's presets and launcher."""
        words = [f"--config-dir={self.config_dir}"] if self.config_dir else []
        words += [] if self.is_local else ["-m"]
        own = cast(list[str], OmegaConf.to_container(self.composed.hydra.overrides.hydra))
        return shlex.join(["geoalloc", verb, *words, *job, *own])


def run_verb(verb: str, arguments: Sequence[str] | None = None) -> None:
    """Call `main` of the module `geoalloc.VERB`. A failure is one line, and exit code 1."""
    use_utf8()
    outlive_readers()
    log_to_terminal()
    collect_garbage_rarely()
    yield_idle_cores()
    sys.meta_path.insert(0, AnnounceTorch())
    try:
        command = parse(verb, sys.argv[1:] if arguments is None else arguments)
        import_module(f"geoalloc.{verb}").main(command)
    except KeyboardInterrupt:
        raise Stopped(signal.SIGINT) from None
    except Exception as error:
        log.error("Error: %s", describe(error, schema_of(verb)))
        sys.exit(1)


def schema_of(verb: str) -> type:
    """The dataclass of a verb's settings, which its module names as `SCHEMA` if it has its own."""
    return getattr(import_module(f"geoalloc.{verb}"), "SCHEMA", Config)


def parse(verb: str, arguments: Sequence[str]) -> Command:
    """The checked command. `--help`, and Hydra's flags that only show something, exit here."""
    parser = argparse.ArgumentParser(f"geoalloc {verb}", add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--help-all", action="store_true")
    parser.add_argument("--dry-run", "--dry_run", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg")
    parser.add_argument("-cd", "--config-dir", type=os.path.abspath)
    flags, rest = parser.parse_known_args(arguments)
    rest += ["dry_run=true"] * flags.dry_run
    schema = schema_of(verb)
    overrides = [each if each.startswith("-") else for_hydra(each, schema) for each in rest]
    overrides = with_implied_rule(overrides) if schema is Config else overrides
    register(verb, flags.config_dir)
    if flags.cfg or any(each.startswith("-") for each in overrides):
        require(
            flags.cfg or {"--info", "-i", "--hydra-help", "--version"} & set(overrides),
            f"Unknown flag {min(overrides, key=lambda each: each[0] != '-', default='')}. Give "
            "settings as KEY=VALUE. The flags are -m, --dry-run, --config-dir, --cfg and --info.",
        )
        sys.argv[1:] = [*overrides, *(["--cfg", flags.cfg] if flags.cfg else [])]
        GlobalHydra.instance().clear()
        sys.exit(hydra.main(str(CONF), verb, version_base="1.3")(lambda _: None)())

    sweeps = flags.multirun or verb in _ALWAYS_SWEEP or "hydra.mode=MULTIRUN" in overrides
    loader = GlobalHydra.instance().config_loader()
    mode = RunMode.MULTIRUN if sweeps else RunMode.RUN
    composed = loader.load_configuration(verb, overrides, mode)
    if flags.help or flags.help_all:
        print(help_text(verb, schema, cast(Any, OmegaConf.to_container(composed)), flags.help_all))
        sys.exit(0)
    jobs = _sweep(composed) if sweeps else [typed_overrides(composed.hydra)]
    text = shlex.join(["geoalloc", verb, *arguments])
    command = Command(verb, text, schema, composed, sweeps, jobs, flags.config_dir)
    _check(command)
    return command


def register(verb: str, config_dir: str | None = None) -> None:
    """Start Hydra on conf/ and the user's `config_dir`, with `verb` as a primary config."""
    schema, store = schema_of(verb), ConfigStore.instance()
    store.store(name="schema", node=schema)
    for name, settings in rule_presets().items():
        store.store(group="allocation", name=name, node=settings)
    groups = [{key.name: None} for key in fields(schema) if (CONF / key.name).is_dir()]
    base = ["config"] if schema is Config else ["schema", "app", *groups]
    own_logging = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    defaults = [*base, "_self_", *own_logging]
    store.store(name=verb, node={"defaults": defaults, "hydra": {"job": {"name": verb}}})
    OmegaConf.register_new_resolver("geoalloc_path", os.path.expanduser, replace=True)
    if config_dir:
        require(Path(config_dir).is_dir(), f"--config-dir {config_dir} is not a folder.")

        class OwnPresets(SearchPathPlugin):
            def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
                search_path.append("command-line", f"file://{config_dir}")

        Plugins.instance().register(OwnPresets)
    GlobalHydra.instance().clear()
    hydra.initialize_config_dir(str(CONF), verb, version_base="1.3")


def _check(command: Command) -> None:
    composed, verb = command.composed, command.verb
    # A sweep's arguments are saved, those of jobs that will be refused too.
    require(
        not any(map(_URL_WITH_CREDENTIALS.search, typed_overrides(composed.hydra))),
        "An argument is a URL with credentials. Give a local path or a hub id; for a private "
        "repository, run `hf auth login`.",
    )
    require(
        not composed.hydra.callbacks and "BasicSweeper" in composed.hydra.sweeper._target_,
        "geoalloc lists its own jobs, so it takes no hydra.callbacks and no other hydra/sweeper.",
    )
    experiment = composed.get("experiment")
    require(
        command.is_sweep or not experiment,
        f"experiment={experiment} is a sweep of many jobs. Add -m.",
    )
    require(command.is_sweep or command.is_local, "hydra/launcher= is for a sweep. Add -m.")
    require(
        experiment != "paper_diagnostics" or verb not in ("train", "bench"),
        f"experiment={experiment} trains nothing. It is for diagnose or measure, not {verb}.",
    )
    for key, owners in _KEYS_OF_SOME_VERBS.items():
        if command.schema is Config and verb not in owners:
            refusal = f"{key} is for {' and '.join(owners)}, not {verb}."
            require(not OmegaConf.select(composed, key), refusal)
    configs = command.sound_configs(command.jobs)
    if command.schema is Config:
        require_settings_apply([(command.jobs[n], config) for n, config in configs.items()])
        sharing = {each.train.runs_per_card for each in configs.values()}
        require(len(sharing) <= 1, "Give train.runs_per_card one value for the whole command.")
        require(
            command.is_local or sharing <= {1},
            "This launcher gives each run a card of its own, so train.runs_per_card must be 1. To "
            "share a card on Slurm, use launch/sweep.sbatch.",
        )
    # A verb that only reads the root may keep its log elsewhere.
    logs = None if command.is_sweep else getattr(configs.get(0), "logs_path", None)
    if logs and "hydra.run.dir" not in map(key_of, composed.hydra.overrides.hydra):
        composed.hydra.run.dir = str(logs / Path(composed.hydra.run.dir).name)


def _sweep(composed: DictConfig) -> list[list[str]]:
    """The overrides of each job, in the order of Hydra's basic sweeper."""
    preset = [f"{key}={value}" for key, value in (composed.hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())  # for glob(...)
    axes = {}
    for override in parser.parse_overrides([*preset, *typed_overrides(composed.hydra)]):
        key = override.get_key_element()
        axes[key] = [f"{key}={value}" for value in _values(override)]
    require_few_enough(math.prod(map(len, axes.values())), "This sweep")
    return [list(job) for job in itertools.product(*axes.values())]


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if isinstance(span := override.value(), RangeSweep):
        require(span.step, f"{override.input_line} has a step of 0.")
        length = cast(float, span.stop) - (span.start or 0)
        require_few_enough(length / span.step, str(override.input_line))
    values = list(override.sweep_string_iterator())
    require(values, f"{override.input_line} gives no value, so there is no job to run.")
    return values


def require_few_enough(jobs: float, cause: str) -> None:
    require(
        jobs <= MAX_JOBS,
        f"{cause} makes {jobs:,.0f} jobs, and geoalloc's limit is {MAX_JOBS:,} for one command.",
    )


def typed_overrides(hydra_settings: Any) -> list[str]:
    """The KEY=VALUE arguments, with any `${...}` in them left as it was typed."""
    return cast(list[str], OmegaConf.to_container(hydra_settings.overrides.task))


def distinguishing(jobs: list[list[str]], but: Collection[str] = ()) -> list[str]:
    """For each job, the overrides that not every job shares, leaving out the keys in `but`."""
    shared = set.intersection(*map(set, jobs))
    return [" ".join(o for o in job if o not in shared and key_of(o) not in but) for job in jobs]


@functools.cache
def _value_of(override: str) -> object:
    return OverridesParser.create().parse_override(override).value()
