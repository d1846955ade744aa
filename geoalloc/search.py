"""Find the best FFN shape for a size, corpus and recipe, and confirm it on fresh seeds.

  geoalloc search size=128m dry_run=true
  geoalloc search size=128m
  geoalloc search size=440m hydra/launcher=slurm

Running a command again resumes it. Copies of it on several cards share the work.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from geoalloc.allocation.rules import resolve_rule, rule_name
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.choosing import Choosing, Confirming, ended
from geoalloc.cli.app import run_verb
from geoalloc.cli.isolation import run_isolated
from geoalloc.cli.presets import named_rules
from geoalloc.cli.verb import Verb
from geoalloc.config import Config
from geoalloc.dry_run import Planned, list_and_price, plan
from geoalloc.errors import UserError, require
from geoalloc.geometry.work import ON_DEMAND
from geoalloc.inputs import Inputs
from geoalloc.reference.profile import GivenProfile
from geoalloc.reporting.tables.search_tables import print_search
from geoalloc.runs import why_unlike
from geoalloc.searches import Choice, SearchSettings, Shape
from geoalloc.stats.search_design import Design, Losses
from geoalloc.store import Settings, locked
from geoalloc.terminal import console
from geoalloc.train import Apart, check_machine, measured_widths, train
from geoalloc.trained_run import TrainedRun
from geoalloc.widths import Allocating, Widths

log = logging.getLogger(__name__)

Presets = Callable[[str, Sequence[str]], list[Allocation]]  # what `allocation=NAME` gives


class Launcher(Protocol):
    """Trains runs that differ from the command's own settings by some overrides."""

    @property
    def local(self) -> bool:
        """Whether they train on this machine."""

    @property
    def swept(self) -> str:
        """The settings that tell this search from the others of its command."""

    def announce(self, planned: Sequence[Planned]) -> None:
        """Tell `geoalloc status` which runs are to come."""

    def launch(self, jobs: list[list[str]]) -> list[str]:
        """The status of each, once all have returned. If one failed, that is an error."""

    def command(self, overrides: list[str]) -> str:
        """The `geoalloc train` command of such a job."""


@dataclass(frozen=True)
class _Trial:
    """One run of a search."""

    base: Config
    shape: Shape
    seed: int

    @property
    def config(self) -> Config:
        rule = Allocation() if self.shape.is_uniform else Allocation(kind="shape", **self._options)
        return replace(self.base, allocation=rule, seed=self.seed)

    @property
    def rule(self) -> list[str]:
        """The overrides that give `config` its allocation."""
        if self.shape.is_uniform:
            return ["allocation=uniform"]
        return ["allocation=shape", *(f"allocation.{k}={v}" for k, v in self._options.items())]

    @property
    def _options(self) -> Settings:
        floor = self.base.allocation.floor
        own = {"floor": floor} if floor != Allocation().floor else {}
        return {"tilt": self.shape.asked_tilt, "bow": self.shape.asked_bow, **own}


def search(
    config: Config, inputs: Inputs, launcher: Launcher, apart: Apart, presets: Presets
) -> None:
    design, rules = _design(config), presets("search.rules", config.search.rules)
    planned = partial(_planned, config, inputs, design, launcher.swept)
    if config.dry_run:
        return list_and_price(planned(), confirm_seeds=config.search.confirm_seeds)
    uniform = design.explored[0]
    first = _named(_Trial(config, uniform, config.seed), inputs)
    choosing = Choosing(first.identity, first.root, design, config.search)
    confirming = Confirming(choosing)

    if (result := confirming.find()) is None:
        if launcher.local and not (first.tokens.find() and choosing.find()):
            apart(check_machine, first.job)  # one that cannot train must fail before any download

        # 1. Explore, and 2. choose. A choice that is stored is never made again.
        if (choice := choosing.find()) is None:
            rivals = _rule_widths(config, inputs, rules, design.budget, apart)
            launcher.announce(planned())
            log.info("Exploring %d shapes on seeds %s.", len(design.explored), choosing.seeds)
            losses = _train(config, design.explored, choosing.seeds, inputs, launcher)
            choice = choosing.ensure(losses, rivals)

        # 3. Confirm, on seeds that had no part in the choice.
        launcher.announce(planned())
        if seeds := choice.confirmation_seeds:
            log.info("\nConfirming widths %s on seeds %s.", choice.widths, seeds)
        result = confirming.ensure(
            choice, *_train(config, [uniform, choice], seeds, inputs, launcher)
        )

    command = launcher.command(_Trial(config, result, config.seed).rule)
    print_search(console(), result, command, len(choosing.others()), confirming.path)
    return None


def _design(config: Config) -> Design:
    size, rule, own = config.size, config.allocation, config.search
    require(
        rule == Allocation(floor=rule.floor),
        "A search chooses the allocation, and takes only allocation.floor. To see a rule's "
        "predicted gain, list it in search.rules.",
    )
    require(
        config.train.width_scaling == "none",
        "Scaled runs stay out of the fit, so a search cannot use train.width_scaling. Leave it "
        "out, and add it to the command that the search prints.",
    )
    return Design(
        Budget(size.layers, size.width, size.multiple), rule.floor, own.radius, own.shapes
    )


def _named(trial: _Trial, inputs: Inputs) -> TrainedRun:
    inputs.tokens(trial.config)  # which may have to ask the hub for revisions
    run = inputs.known_run(trial.config)
    assert run and run.widths.values == trial.shape.widths
    return run


def _train(
    config: Config, shapes: Sequence[Shape], seeds: list[int], inputs: Inputs, launcher: Launcher
) -> list[Losses]:
    """Each shape's losses by seed. Other processes may be training some of the same runs."""
    trials = [_Trial(config, shape, seed) for seed in seeds for shape in shapes]
    named = [(trial, _named(trial, inputs)) for trial in trials]
    inputs.sweep_rules = [trial.config.allocation for trial in trials[: len(shapes)]]
    _require_alike([run for _, run in named])
    while waiting := [(trial, run) for trial, run in named if not ended(run)]:
        free = [(trial, run) for trial, run in waiting if run.status() != "running"]
        jobs = [[*trial.rule, f"seed={trial.seed}"] for trial, _ in free]
        for (_, run), status in zip(free, launcher.launch(jobs) if jobs else [], strict=True):
            require(
                status == "running" or ended(run),
                f"A job ended without writing {run.path}. The jobs must share this root, and no "
                "setting may depend on the seed or the allocation.",
            )
        if held := next((run for _, run in waiting if not ended(run)), None):
            with locked(held.root, held.key):
                pass  # it has ended by now, or its process has died and left it to us
    _require_alike([run for _, run in named])
    losses = [found.final_loss for _, run in named if (found := ended(run))]
    return [losses[index :: len(shapes)] for index in range(len(shapes))]


def _require_alike(named: list[TrainedRun]) -> None:
    if fault := why_unlike(filter(None, map(ended, named))):
        raise UserError(
            f"The search cannot pair its runs: {fault}. Delete the odd run's folder and repeat "
            "the command. Setting trainer.precision starts afresh in one precision."
        )


def _rule_widths(
    config: Config, inputs: Inputs, given: list[Allocation], budget: Budget, apart: Apart
) -> list[Widths]:
    """The widths of `search.rules`. A choice is stored for ever, so none may be missing from it."""
    resolvers = {"profile": inputs.profile, "calibration": inputs.calibration}
    widths = []
    for options in given:
        try:
            rule = resolve_rule(options)
            measurement = resolvers[rule.needs](config, *given) if rule.needs else None
            if (
                config.search.rules == SearchSettings().rules
                and isinstance(measurement, GivenProfile)
                and rule.statistic in {*ON_DEMAND} - measurement.profile.work.keys()
            ):
                continue  # by default, the rules that a profile's file can serve
            widths.append(measured_widths(Allocating(rule, budget, measurement), apart))
        except UserError as fault:
            raise UserError(
                f"Cannot predict the gain of {rule_name(options)}. {fault} To search without it, "
                "list other rules in search.rules, or none: 'search.rules=[]'."
            ) from fault
    return widths


def _planned(config: Config, inputs: Inputs, design: Design, swept: str) -> list[Planned]:
    own, uniform = config.search, design.explored[0]
    seeds = list(range(config.seed, config.seed + own.explore_seeds + own.confirm_seeds))
    explore, fresh = seeds[: own.explore_seeds], seeds[own.explore_seeds :]
    choice: Choice | None = None
    if first := inputs.known_run(_Trial(config, uniform, config.seed).config):
        choosing = Choosing(first.identity, first.root, design, own)
        choice = choosing.find()
        fresh = choice.confirmation_seeds if choice else choosing.fresh_seeds()

    def planned(shape: Shape, seed: int) -> Planned:
        trial = _Trial(config, shape, seed)
        row = plan(trial.config, inputs, " ".join([*trial.rule[1:], *filter(None, [swept])]))
        found = row.run and ended(row.run)
        return replace(row, status=found.status, place=str(found.folder)) if found else row

    rows = [planned(shape, seed) for seed in explore for shape in design.explored]
    for seed in fresh:
        rows.append(base := planned(uniform, seed))
        unchosen = replace(base, rule="shape", run=None, status="new", place="(not chosen yet)")
        rows.append(planned(choice, seed) if choice else unchosen)
    return rows


_job = partial(train, apart=run_isolated, wait=False)
_stages = partial(search, apart=run_isolated, presets=named_rules)
VERB = Verb("search", __doc__, _job, stages=_stages)

if __name__ == "__main__":
    run_verb("search")
