"""Find the best FFN widths for a model, and confirm them on fresh seeds.

  geoalloc search size=128m --dry-run
  geoalloc search size.like=my/config.json train.tokens=20B recipe=muon search.hours=168
  geoalloc search size.like=my/config.json train.tokens=20B search.hours=168 table=runs.csv

With search.hours, three smaller models stand in for yours. With table=, your own trainer runs them.
Running a command again resumes it. Copies of it on several cards share the work.
"""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from geoalloc import runs
from geoalloc.allocation.rules import resolve_rule, rule_name
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.cli.arguments import key_of, overridden
from geoalloc.cli.command import MAX_JOBS, Command, distinguishing, require_few_enough, run_verb
from geoalloc.cli.presets import named_rules
from geoalloc.config import Config
from geoalloc.dry_run import Listed, dry_run
from geoalloc.errors import UserError, require
from geoalloc.geometry.work import ON_DEMAND
from geoalloc.inputs import Inputs
from geoalloc.logs import log
from geoalloc.pricing import finished_runs, run_seconds
from geoalloc.reference.profile import GivenProfile
from geoalloc.searching import ladder, stored
from geoalloc.searching.design import Design, Losses, confirm
from geoalloc.searching.output import print_forecast, print_plan, print_search, print_table_price
from geoalloc.searching.stored import (
    Choice,
    Climbed,
    Folder,
    Forecast,
    Plan,
    Search,
    SearchSettings,
    Seeds,
    Shape,
)
from geoalloc.searching.target import completed
from geoalloc.searching.trainer import Overrides, Trainer, Waiting
from geoalloc.settings import hashed_settings
from geoalloc.store import (
    Settings,
    read_own,
    write_json,
)
from geoalloc.terminal import duration
from geoalloc.train import measured_widths
from geoalloc.widths import Allocating, Widths

if TYPE_CHECKING:
    from geoalloc.searching.table import Table

RECIPE = 1  # raise it when a correction changes what a search chooses
_TUNING_SEED = 10_000  # added to `seed`, beyond any that explores or confirms

Source: TypeAlias = "Trainer | Table"  # of the losses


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
    for typed, swept in zip(command.jobs, distinguishing(command.jobs, ["size"]), strict=True):
        given = completed(command, typed)
        config = command.config(given)
        _design(config), named_rules("search.rules", config.search.rules)  # refuse what is wrong
        source: Source = Trainer(command)
        if config.table:
            from geoalloc.searching.table import Table  # which imports pandas

            path = Path(config.table).expanduser()
            source = Table(command, config.root_path, path, _exploration_seeds(config))
            source.verify()
        try:
            (search_for_target if config.search.hours else search)(source, given, swept)
        except Waiting as waiting:
            print(waiting)


def search(source: Source, given: Overrides, swept: str = "") -> None:
    """Search the model that the overrides `given` describe. What is stored is never done again."""
    command, config = source.command, source.command.config(given)
    folder = _folder(source, given)
    if config.dry_run and isinstance(source, Trainer):
        dry_run(_listed(source, given, folder, swept), command.inputs, config.search.confirm_seeds)
    elif config.dry_run:
        print_table_price(config, command.inputs.job(config), len(_design(config).explored))
    else:
        if not (result := folder.find(stored.SEARCH, Search)):
            choice = explore(source, given, folder)
            pairs = _pairs(source, given, choice, choice.confirmation_seeds, folder)
            verdict = vars(choice) | vars(confirm(*pairs))
            result = folder.keep(stored.SEARCH, Search, lambda: verdict)
        (job,) = shape_jobs(config, given, [result], [config.seed])
        print_search(result, len(_other_choices(folder, result.protocol)))
        if result.confirmed:
            _offer_widths(config, result.widths, folder)
        if result.confirmed and not config.table:
            print(f"Train them with:\n  {command.to_repeat('train', job[:-1])}")
        print(f"Search: {folder / stored.SEARCH}")


def explore(source: Source, given: Overrides, folder: Folder) -> Choice:
    """Train some shapes, fit their losses, and choose the best, with fresh seeds to test it on."""
    if choice := folder.find(stored.CHOICE, Choice):
        return choice
    config = source.command.config(given)
    design, seeds = _design(config), _exploration_seeds(config)
    first = _uniform_job(config, given)
    source.check(first)
    rivals = _rule_widths(config, source.command.inputs, design.budget)
    log.info("Exploring %d shapes on seeds %s.", len(design.explored), seeds)
    losses = _losses(source, given, design.explored, seeds, folder)
    protocol = source.protocol(first)

    def choose() -> Settings:
        fresh = _fresh_seeds(source, given, folder, seeds[-1], config.search.confirm_seeds)
        names = {"size": config.size.name, "protocol": protocol, "settings": folder.settings}
        return vars(design.choice(losses, rivals, seeds, fresh, **names))

    return folder.keep(stored.CHOICE, Choice, choose, protocol)


def search_for_target(source: Source, given: Overrides, swept: str = "") -> None:
    """Search the lowest of three smaller models, test its choice on all, and forecast its worth."""
    target, folder = source.command.config(given), _folder(source, given)
    finished = [] if target.table else finished_runs(target.root_path)
    job_of = source.command.inputs.job

    def run_hours(config: Config) -> float:
        return run_seconds(job_of(config), "", finished, MAX_JOBS)[0] / 3600

    # 1. Plan the rungs. A stored plan holds, however the machine's speed now looks.
    plan = folder.find(stored.PLAN, Plan) or ladder.plan(target, run_hours)
    if target.dry_run:
        lowest = source.command.config(overridden(given, plan.rungs[0].settings))
        return print_plan(plan, job_of(target), job_of(lowest), finished, swept)
    if not folder.find(stored.SEARCH, Forecast):
        source.check(_uniform_job(target, overridden(given, plan.rungs[-1].settings)))
        plan = folder.keep(stored.PLAN, Plan, asdict(plan).copy)
        log.info("Three smaller models stand in for yours, in about %s.", duration(plan.hours))
        lowest_search, found = _climb(source, given, plan, folder)
        if found.verdict == "unresolved":
            found = replace(found, hours_to_settle=ladder.hours_to_settle(target, found, run_hours))
        folder.keep(stored.SEARCH, Forecast, lambda: vars(lowest_search) | vars(found))
    result = read_own(folder / stored.SEARCH, Forecast)
    lowest_protocol = read_own(folder / stored.SEARCH, Search).protocol
    print_forecast(result, plan, len(_other_choices(folder, lowest_protocol)))
    if result.verdict == "use":
        _offer_widths(target, result.target_widths, folder)
    return print(f"Search: {folder / stored.SEARCH}")


def _climb(source: Source, given: Overrides, plan: Plan, folder: Folder) -> tuple[Search, Forecast]:
    target = source.command.config(given)
    models = [overridden(given, rung.settings) for rung in plan.rungs]

    def tuned(model: Overrides, start: float) -> tuple[float, float]:
        def losses(rates: list[float]) -> Losses:
            log.info("Tuning the learning rate: %s.", ", ".join(map("{:g}".format, rates)))
            seed = {"seed": target.seed + _TUNING_SEED}
            job = _uniform_job(target, model)
            return source.losses([overridden(job, {"train.lr": rate, **seed}) for rate in rates])

        return ladder.best_rate(start, losses) if target.search.tune else (start, start)

    def climbed(index: int, rate: float, seeds: list[int]) -> Climbed:
        model = overridden(models[index], {"train.lr": rate})
        shape = _design(source.command.config(model)).shape(choice.asked_tilt, choice.asked_bow)
        pairs = _pairs(source, model, shape, seeds)
        return ladder.climbed(plan.rungs[index], rate, shape.widths, seeds, *pairs)

    # 2. Tune and 3. search the lowest rung. Without a gain there, the other hours are saved.
    best, low = tuned(models[0], target.train.lr)
    lowest = overridden(models[0], {"train.lr": low})
    choice = explore(source, lowest, folder)
    pairs = _pairs(source, lowest, choice, choice.confirmation_seeds, folder)
    result = Search(**vars(choice), **vars(confirm(*pairs)))
    rungs = [ladder.climbed(plan.rungs[0], low, choice.widths, choice.confirmation_seeds, *pairs)]
    design = _design(target)
    if not result.confirmed:
        shapes = _design(source.command.config(lowest)).explored
        bound = ladder.ruled_out(result, _losses(source, lowest, shapes, choice.exploration_seeds))
        even = design.explored[0].widths
        return result, Forecast(verdict="uniform", target_widths=even, rungs=rungs, ruled_out=bound)

    # 4. Test the same tilt and bow on the upper rungs, at their own rates and on fresh seeds.
    _, middle = tuned(models[1], best)
    rates = [middle, ladder.top_rate(plan.rungs, low, middle)]

    def fresh() -> Settings:
        seeds = [choice.confirmation_seeds]
        for model, rate, count in zip(models[1:], rates, plan.pairs[1:], strict=True):
            own = overridden(model, {"train.lr": rate})
            seeds.append(_fresh_seeds(source, own, folder, seeds[-1][-1], count))
        return {"seeds": seeds[1:]}

    for index, seeds in enumerate(folder.keep(stored.SEEDS, Seeds, fresh).seeds, 1):
        rungs.append(climbed(index, rates[index - 1], seeds))

    # 5. State each gain as compute, and 6. carry the line to the target.
    widths = design.shape(choice.asked_tilt, choice.asked_bow).widths
    return result, ladder.forecast(plan, rungs, widths)


def _pairs(
    source: Source, given: Overrides, shape: Shape, seeds: list[int], folder: Folder | None = None
) -> tuple[Losses, Losses]:
    """The losses of `shape` and of uniform, by seed."""
    if seeds:
        log.info("\nConfirming widths %s on seeds %s.", shape.widths, seeds)
    uniform = _design(source.command.config(given)).explored[0]
    base, own = _losses(source, given, [uniform, shape], seeds, folder)
    return own, base


def _losses(
    source: Source,
    given: Overrides,
    shapes: Sequence[Shape],
    seeds: list[int],
    folder: Folder | None = None,
) -> list[Losses]:
    """Each shape's losses by seed. With `folder`, `status` shows all of that search's runs."""
    listed = _listed(source, given, folder) if folder and isinstance(source, Trainer) else []
    jobs = shape_jobs(source.command.config(given), given, shapes, seeds)
    found = source.losses(jobs, [each.run for each in listed])
    return [found[index :: len(shapes)] for index in range(len(shapes))]


def shape_jobs(
    config: Config, given: Overrides, shapes: Sequence[Shape], seeds: Sequence[int]
) -> list[Overrides]:
    """A job for each seed and shape, seed by seed, with the user's settings for training."""
    own = ("allocation", "search", "seed", "dry_run", "table")
    model = [each for each in given if key_of(each).partition(".")[0] not in own]
    floor = [f"allocation.floor={config.allocation.floor}"] * (config.allocation != Allocation())

    def rule(shape: Shape) -> Overrides:
        asked = [f"allocation.tilt={shape.asked_tilt}", f"allocation.bow={shape.asked_bow}", *floor]
        return ["allocation=uniform"] if shape.is_uniform else ["allocation=shape", *asked]

    return [[*model, *rule(shape), f"seed={seed}"] for seed in seeds for shape in shapes]


def _uniform_job(config: Config, given: Overrides) -> Overrides:
    return shape_jobs(config, given, _design(config).explored[:1], [config.seed])[0]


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


def _folder(source: Source, given: Overrides) -> Folder:
    config = source.command.config(given)
    design = _design(config)
    settings = {
        "recipe": RECIPE,
        "protocol": source.protocol(_uniform_job(config, given)),
        "seed": config.seed,
        "replicate": config.replicate,
        "size.multiple": design.budget.multiple,
        "least width": design.budget.floor(design.floor),
        **{f"search.{key}": value for key, value in hashed_settings(config.search).items()},
    }
    return Folder(config.root_path, config.size.name, settings)


def _other_choices(folder: Folder, protocol: str) -> list[Choice]:
    found = stored.find_choices(folder.root).values()
    return [
        each for each in found if each.protocol == protocol and each.settings != folder.settings
    ]


def _exploration_seeds(config: Config) -> list[int]:
    return list(range(config.seed, config.seed + config.search.explore_seeds))


def _fresh_seeds(
    source: Source, given: Overrides, folder: Folder, after: int, count: int
) -> list[int]:
    """The first ones that no run or other search of the protocol has taken."""
    job = _uniform_job(source.command.config(given), given)
    taken = source.seeds_taken(job)
    for other in _other_choices(folder, source.protocol(job)):
        taken |= set(map(str, other.exploration_seeds + other.confirmation_seeds))
    free = (seed for seed in itertools.count(after + 1) if str(seed) not in taken)
    return list(itertools.islice(free, count))


def _offer_widths(config: Config, widths: list[int], folder: Folder) -> None:
    """Print the widths, and write them as `geoalloc allocate out=` does."""
    content = {"allocation": "shape", **asdict(_design(config).budget), "widths": widths}
    write_json(path := folder / stored.WIDTHS, content, format=1)
    print(f"Widths: {' '.join(map(str, widths))}\nFor allocation.widths=, they are in {path}")


def _rule_widths(config: Config, inputs: Inputs, budget: Budget) -> list[Widths]:
    """The widths of `search.rules`. A choice is stored for ever, so none may be missing from it."""
    given = named_rules("search.rules", config.search.rules)
    is_default = config.search.rules == SearchSettings().rules
    resolvers = {"profile": inputs.profile, "calibration": inputs.calibration}
    widths = []
    for options in given:
        try:
            rule = resolve_rule(options)
            if is_default and config.table and rule.needs:
                continue  # the user's own trainer needs no corpus or model of ours
            measurement = resolvers[rule.needs](config, *given) if rule.needs else None
            if (
                is_default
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


def _listed(trainer: Trainer, given: Overrides, folder: Folder, swept: str = "") -> list[Listed]:
    """All the runs of a search. Until it has chosen, those of its choice have no widths."""
    config = trainer.command.config(given)
    shapes, seeds = _design(config).explored, _exploration_seeds(config)
    uniform, jobs = shapes[0], shape_jobs(config, given, shapes, seeds)

    def listed(job: Overrides) -> Listed:
        label = [each for each in job if key_of(each).startswith("allocation.")] + [swept]
        return Listed(trainer.command.config(job), trainer.run(job), " ".join(label).strip())

    if choice := folder.find(stored.CHOICE, Choice):
        jobs += shape_jobs(config, given, [uniform, choice], choice.confirmation_seeds)
        return list(map(listed, jobs))
    rows = list(map(listed, jobs))
    fresh = _fresh_seeds(trainer, given, folder, seeds[-1], config.search.confirm_seeds)
    for base in map(listed, shape_jobs(config, given, [uniform], fresh)):
        unchosen = replace(base.run.identity, allocation="shape", variant="", widths=[])
        rows += [base, base._replace(run=runs.locate(config.root_path, unchosen))]
    return rows


if __name__ == "__main__":
    run_verb("search")
