"""Find the best FFN shape for a size, corpus and recipe, and confirm it on fresh seeds.

  geoalloc search size=128m dry_run=true
  geoalloc search size=128m
  geoalloc search size=440m hydra/launcher=slurm

Running a command again resumes it. Copies of it on several cards share the work.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from geoalloc import runs
from geoalloc.allocation.rules import resolve_rule, rule_name
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.cli.arguments import key_of
from geoalloc.cli.command import Command, distinguishing, require_few_enough, run_verb
from geoalloc.cli.presets import named_rules
from geoalloc.config import Config
from geoalloc.dry_run import Listed, dry_run
from geoalloc.errors import UserError, require
from geoalloc.geometry.work import ON_DEMAND
from geoalloc.inputs import Inputs
from geoalloc.logs import log
from geoalloc.reference.profile import GivenProfile
from geoalloc.searching import stored
from geoalloc.searching.design import Design, Losses, confirm
from geoalloc.searching.output import print_search
from geoalloc.searching.stored import Choice, Explored, Search, SearchSettings, Shape
from geoalloc.searching.trainer import Overrides, Trainer
from geoalloc.settings import hashed_settings
from geoalloc.store import (
    Settings,
    T,
    artefact_folder,
    cached,
    fingerprint,
    read_own,
    write_own,
)
from geoalloc.train import measured_widths
from geoalloc.widths import Allocating, Widths

RECIPE = 1  # raise it when a correction changes what a search chooses


def main(command: Command) -> None:
    configs = command.configs()
    require(
        not command.composed.experiment and len({config.seed for config in configs}) == 1,
        "search plans its own runs, so it takes no experiment and one seed, its first. "
        "search.explore_seeds and search.confirm_seeds say how many it uses.",
    )
    sizes = (config.search for config in configs)
    count = sum((s.shapes + 1) * s.explore_seeds + 2 * s.confirm_seeds for s in sizes)
    require_few_enough(count, "This search")
    trainer = Trainer(command)
    for given, swept in zip(command.jobs, distinguishing(command.jobs, ["size"]), strict=True):
        config = command.config(given)
        named_rules("search.rules", config.search.rules)
        if config.dry_run:
            dry_run(_listed(trainer, given, swept), command.inputs, config.search.confirm_seeds)
        else:
            result = search(trainer, given)
            (job,) = shape_jobs(config, given, [result], [config.seed])
            path = _folder(config, result.settings) / stored.SEARCH
            others = len(_other_choices(config, result.settings))
            print_search(result, command.to_repeat("train", job[:-1]), others, path)


def search(trainer: Trainer, given: Overrides) -> Search:
    """The search that the overrides `given` ask for. What it has stored is never done again."""
    config, inputs = trainer.command.config(given), trainer.command.inputs
    design = _design(config)
    uniform, seeds = design.explored[0], _exploration_seeds(config)
    (first,) = shape_jobs(config, given, [uniform], [config.seed])
    settings = _settings(config, design, trainer.protocol(first))
    # The searches of a protocol share one lock, so that no two of them take the same seeds.
    root, lock = config.root_path, f"search-{settings['protocol']}"

    def find(name: str, kind: type[T]) -> T | None:
        path = _folder(config, settings) / name
        return read_own(path, kind) if path.exists() else None

    def keep(name: str, kind: type[T], make: Callable[[], T]) -> T:
        path = _folder(config, settings) / name
        return cached(root, lock, lambda: find(name, kind), lambda: write_own(path, vars(make())))

    def losses(shapes: Sequence[Shape], seeds: list[int]) -> list[Losses]:
        jobs = shape_jobs(config, given, shapes, seeds)
        found = trainer.losses(jobs, [each.run for each in _listed(trainer, given)])
        return [found[index :: len(shapes)] for index in range(len(shapes))]

    if result := find(stored.SEARCH, Search):
        return result

    # 1. Explore, and 2. choose.
    if not (choice := find(stored.CHOICE, Choice)):
        trainer.check(first)
        rules = named_rules("search.rules", config.search.rules)
        rivals = _rule_widths(config, inputs, rules, design.budget)
        log.info("Exploring %d shapes on seeds %s.", len(design.explored), seeds)
        explored = losses(design.explored, seeds)

        def choose() -> Choice:
            fresh = _fresh_seeds(config, settings, trainer.seeds_taken(first))
            return _choose(config, design, settings, explored, rivals, fresh)

        choice = keep(stored.CHOICE, Choice, choose)

    # 3. Confirm, on seeds that had no part in the choice.
    if choice.confirmation_seeds:
        log.info("\nConfirming widths %s on seeds %s.", choice.widths, choice.confirmation_seeds)
    base, chosen = losses([uniform, choice], choice.confirmation_seeds)
    verdict = vars(choice) | vars(confirm(chosen, base))
    return keep(stored.SEARCH, Search, lambda: Search(**verdict))


def shape_jobs(
    config: Config, given: Overrides, shapes: Sequence[Shape], seeds: Sequence[int]
) -> list[Overrides]:
    """A job for each seed and shape, seed by seed, with the user's settings for training."""
    own = ("allocation", "search", "seed", "dry_run")
    model = [each for each in given if key_of(each).partition(".")[0] not in own]
    floor = [f"allocation.floor={config.allocation.floor}"] * (config.allocation != Allocation())

    def rule(shape: Shape) -> Overrides:
        asked = [f"allocation.tilt={shape.asked_tilt}", f"allocation.bow={shape.asked_bow}", *floor]
        return ["allocation=uniform"] if shape.is_uniform else ["allocation=shape", *asked]

    return [[*model, *rule(shape), f"seed={seed}"] for seed in seeds for shape in shapes]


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


def _settings(config: Config, design: Design, protocol: str) -> Settings:
    """All that names a search."""
    return {
        "recipe": RECIPE,
        "protocol": protocol,
        "seed": config.seed,
        "replicate": config.replicate,
        "size.multiple": design.budget.multiple,
        "least width": design.budget.floor(design.floor),
        **{f"search.{key}": value for key, value in hashed_settings(config.search).items()},
    }


def _folder(config: Config, settings: Settings) -> Path:
    name, wanted = config.size.name, (stored.SEARCH, stored.CHOICE)
    return artefact_folder(config.root_path / "searches", name, fingerprint(settings), *wanted)


def _other_choices(config: Config, settings: Settings) -> list[Choice]:
    found = stored.find_choices(config.root_path).values()
    return [c for c in found if c.protocol == settings["protocol"] and c.settings != settings]


def _exploration_seeds(config: Config) -> list[int]:
    return list(range(config.seed, config.seed + config.search.explore_seeds))


def _fresh_seeds(config: Config, settings: Settings, taken: set[str]) -> list[int]:
    """The first ones after its own that no run or search of the protocol has taken."""
    for other in _other_choices(config, settings):
        taken |= set(map(str, other.exploration_seeds + other.confirmation_seeds))
    after = itertools.count(config.seed + config.search.explore_seeds)
    free = (seed for seed in after if str(seed) not in taken)
    return list(itertools.islice(free, config.search.confirm_seeds))


def _choose(
    config: Config,
    design: Design,
    settings: Settings,
    losses: Sequence[Losses],
    rules: Sequence[Widths],
    fresh_seeds: list[int],
) -> Choice:
    pick = design.choose(losses)
    surface, shape = pick.surface, pick.shape
    fitted = surface.predict(coordinates(shape.widths)) if surface else None
    return Choice(
        **vars(shape),
        size=config.size.name,
        protocol=settings["protocol"],
        settings=settings,
        radius=design.radius,
        exploration_seeds=_exploration_seeds(config),
        confirmation_seeds=[] if shape.is_uniform else fresh_seeds,
        explored=[
            Explored(**vars(each), delta=delta)
            for each, delta in zip(design.explored, pick.deltas, strict=True)
        ],
        basis="fit" if surface else "observed",
        fit_fault=pick.fault,
        fit_delta=fitted.value if fitted else None,
        on_rim=design.on_rim(shape),
        predictions=[design.predict(surface, r.name, r.values) for r in rules if surface],
        reference=next((r.rule["reference"] for r in rules if "reference" in r.rule), None),
    )


def _rule_widths(
    config: Config, inputs: Inputs, given: list[Allocation], budget: Budget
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
            widths.append(measured_widths(Allocating(rule, budget, measurement)))
        except UserError as fault:
            raise UserError(
                f"Cannot predict the gain of {rule_name(options)}. {fault} To search without it, "
                "list other rules in search.rules, or none: 'search.rules=[]'."
            ) from fault
    return widths


def _listed(trainer: Trainer, given: Overrides, swept: str = "") -> list[Listed]:
    """All the runs of a search. Until it has chosen, those of its choice have no widths."""
    config = trainer.command.config(given)
    design = _design(config)
    uniform = design.explored[0]
    jobs = shape_jobs(config, given, design.explored, _exploration_seeds(config))
    settings = _settings(config, design, trainer.run(jobs[0]).identity.protocol)
    choice = stored.find_choices(config.root_path).get(_folder(config, settings))
    fresh = _fresh_seeds(config, settings, trainer.seeds_taken(jobs[0]))

    def listed(job: Overrides) -> Listed:
        label = [each for each in job if key_of(each).startswith("allocation.")] + [swept]
        return Listed(trainer.command.config(job), trainer.run(job), " ".join(label).strip())

    if choice:
        jobs += shape_jobs(config, given, [uniform, choice], choice.confirmation_seeds)
        return list(map(listed, jobs))
    rows = list(map(listed, jobs))
    for base in map(listed, shape_jobs(config, given, [uniform], fresh)):
        unchosen = replace(base.run.identity, allocation="shape", variant="", widths=[])
        rows += [base, base._replace(run=runs.locate(config.root_path, unchosen))]
    return rows


if __name__ == "__main__":
    run_verb("search")
