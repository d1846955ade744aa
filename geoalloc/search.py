"""Find the best FFN widths for a model, and confirm them on fresh seeds.

  geoalloc search size=128m --dry-run
  geoalloc search size.like=my/config.json train.tokens=20B recipe=muon search.hours=168
  geoalloc search size.like=my/config.json train.tokens=20B search.hours=168 table=runs.csv

With search.hours, three smaller models stand in for yours. With table=, your own trainer runs them.
Running a command again resumes it. Copies of it on several cards share the work.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from geoalloc.allocation.rules import resolve_rule, rule_name
from geoalloc.allocation.settings import Allocation
from geoalloc.cli.command import MAX_JOBS, Command, distinguishing, require_few_enough, run_verb
from geoalloc.cli.presets import named_rules
from geoalloc.config import Config
from geoalloc.dry_run import dry_run
from geoalloc.errors import UserError, require
from geoalloc.geometry.work import ON_DEMAND
from geoalloc.logs import log
from geoalloc.pricing import finished_runs, run_seconds
from geoalloc.reference.profile import GivenProfile
from geoalloc.searching import ladder
from geoalloc.searching.design import Losses, confirm
from geoalloc.searching.model import Model
from geoalloc.searching.output import print_forecast, print_plan, print_search, print_table_price
from geoalloc.searching.stored import (
    CHOICE,
    PLAN,
    SEARCH,
    SEEDS,
    WIDTHS,
    Choice,
    Folder,
    Forecast,
    Plan,
    Rung,
    Search,
    SearchSettings,
    Seeds,
)
from geoalloc.searching.target import completed
from geoalloc.searching.trainer import Trainer, Waiting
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

_TUNING_SEED = 10_000  # added to `seed`, beyond any that explores or confirms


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
        overrides = completed(command, typed)
        model = Model(_source(command, command.config(overrides)), overrides)
        rules = named_rules("search.rules", model.config.search.rules)
        try:
            (search_for_target if model.config.search.hours else search)(model, rules, swept)
        except Waiting as waiting:
            print(waiting)


def search(model: Model, rules: list[Allocation], swept: str) -> None:
    """Search the model itself. What is stored is never done again."""
    command, config, folder = model.source.command, model.config, model.folder
    if config.dry_run and config.table:
        return print_table_price(config, command.inputs.job(config), len(model.design.explored))
    if config.dry_run:
        return dry_run(model.listed(folder, swept), command.inputs, config.search.confirm_seeds)

    if not (result := folder.find(SEARCH, Search)):
        choice = explore(model, rules, folder)
        verdict = confirm(*model.pairs(choice, choice.confirmation_seeds, folder))
        result = folder.keep(SEARCH, Search, lambda: vars(choice) | vars(verdict))

    print_search(result, len(folder.other_choices(result.protocol)))
    if result.confirmed:
        _offer_widths(model, result.widths)
    if result.confirmed and not config.table:
        print(f"Train them with:\n  {command.to_repeat('train', model.job(result))}")
    return print(f"Search: {folder / SEARCH}")


def explore(model: Model, rules: list[Allocation], folder: Folder) -> Choice:
    """Train some shapes, fit their losses, and choose the best, with fresh seeds to test it on."""
    if choice := folder.find(CHOICE, Choice):
        return choice
    config, design, seeds = model.config, model.design, model.exploration_seeds
    model.source.check(model.job())
    rivals = _rule_widths(model, rules)
    log.info("Exploring %d shapes on seeds %s.", len(design.explored), seeds)
    losses = model.losses(design.explored, seeds, folder)

    def choose() -> Settings:
        fresh = model.fresh_seeds(folder, seeds[-1], config.search.confirm_seeds)
        names = {"size": config.size.name, "protocol": model.protocol, "settings": folder.settings}
        return vars(design.choice(losses, rivals, seeds, fresh, **names))

    return folder.keep(CHOICE, Choice, choose, model.protocol)


def search_for_target(target: Model, rules: list[Allocation], swept: str) -> None:
    """Search the lowest of three smaller models, test its choice on all, and forecast its worth."""
    config, folder, job_of = target.config, target.folder, target.source.command.inputs.job
    finished = [] if config.table else finished_runs(folder.root)

    def run_hours(rung: Config) -> float:
        return run_seconds(job_of(rung), "", finished, MAX_JOBS)[0] / 3600

    def repriced(rung: Rung) -> Rung:
        return replace(rung, hours=rung.runs * run_hours(target.but(rung.settings).config))

    # 1. Plan the rungs. Stored rungs hold, but their hours follow the speed that runs have shown.
    if stored := folder.find(PLAN, Plan):
        plan = replace(stored, rungs=[repriced(rung) for rung in stored.rungs])
    else:
        plan = ladder.plan(config, run_hours)
    if config.dry_run:
        lowest = job_of(target.but(plan.rungs[0].settings).config)
        return print_plan(plan, job_of(config), lowest, finished, config.search.tune, swept)

    if not folder.find(SEARCH, Forecast):
        target.source.check(target.but(plan.rungs[-1].settings).job())
        log.info("Three smaller models stand in for yours, in about %s.", duration(plan.hours))
        plan = folder.keep(PLAN, Plan, asdict(plan).copy)
        lowest_search, found = climb(target, plan, rules)
        if found.verdict == "unresolved":
            finished = [] if config.table else finished_runs(folder.root)  # with its own runs now
            found = replace(found, hours_to_settle=ladder.hours_to_settle(config, found, run_hours))
        folder.keep(SEARCH, Forecast, lambda: vars(lowest_search) | vars(found))

    result, searched = read_own(folder / SEARCH, Forecast), read_own(folder / SEARCH, Search)
    print_forecast(result, plan, len(folder.other_choices(searched.protocol)))
    if result.verdict == "use":
        _offer_widths(target, result.target_widths)
    return print(f"Search: {folder / SEARCH}")


def climb(target: Model, plan: Plan, rules: list[Allocation]) -> tuple[Search, Forecast]:
    """The search of the lowest rung, and the verdict for the target."""
    folder = target.folder
    models = tuned_rungs(target, plan)

    # 2. Tune and 3. search the lowest rung. Without a gain there, the other hours are saved.
    low = next(models)
    choice = explore(low, rules, folder)
    seeds = choice.confirmation_seeds
    pairs = low.pairs(choice, seeds, folder)
    result = Search(**vars(choice), **vars(confirm(*pairs)))
    rungs = [ladder.climbed(plan.rungs[0], low.config.train.lr, choice.widths, seeds, *pairs)]
    if not result.confirmed:
        bound = ladder.ruled_out(result, low.losses(low.design.explored, low.exploration_seeds))
        even = target.uniform.widths
        return result, Forecast(verdict="uniform", target_widths=even, rungs=rungs, ruled_out=bound)

    # 4. Test the same tilt and bow on the upper rungs, at their own rates and on fresh seeds.
    middle, top = models

    def fresh_seeds() -> Settings:
        first = middle.fresh_seeds(folder, choice.confirmation_seeds[-1], plan.pairs[1])
        return {"seeds": [first, top.fresh_seeds(folder, first[-1], plan.pairs[2])]}

    fresh = folder.keep(SEEDS, Seeds, fresh_seeds).seeds
    for model, rung, seeds in zip((middle, top), plan.rungs[1:], fresh, strict=True):
        shape = model.design.shape(choice.asked_tilt, choice.asked_bow)
        pairs = model.pairs(shape, seeds)
        rungs.append(ladder.climbed(rung, model.config.train.lr, shape.widths, seeds, *pairs))

    # 5. State each gain as compute, and 6. carry the line to the target.
    widths = target.design.shape(choice.asked_tilt, choice.asked_bow).widths
    return result, ladder.forecast(plan, rungs, widths)


def tuned_rungs(target: Model, plan: Plan) -> Iterator[Model]:
    """Each rung at its own learning rate, which is tuned only when the rung is asked for."""
    low, middle, top = (target.but(rung.settings) for rung in plan.rungs)
    if not target.config.search.tune:
        yield from (low, middle, top)
        return
    best_tried, low = _tuned(low, target.config.train.lr)
    yield low
    _, middle = _tuned(middle, best_tried)
    yield middle
    rate = ladder.top_rate(plan.rungs, low.config.train.lr, middle.config.train.lr)
    yield top.but({"train.lr": rate})


def _tuned(model: Model, start: float) -> tuple[float, Model]:
    """The best learning rate that was tried on uniform, and the model at the fitted best."""

    def losses(rates: list[float]) -> Losses:
        log.info("Tuning the learning rate: %s.", ", ".join(map("{:g}".format, rates)))
        seed = model.config.seed + _TUNING_SEED
        return model.source.losses([model.but({"train.lr": r}).job(seed=seed) for r in rates])

    best, rate = ladder.best_rate(start, losses)
    return best, model.but({"train.lr": rate})


def _source(command: Command, config: Config) -> "Trainer | Table":
    if not config.table:
        return Trainer(command)
    from geoalloc.searching.table import Table  # which imports pandas

    seeds = config.search.exploration_seeds(config.seed)
    table = Table(command, config.root_path, Path(config.table).expanduser(), seeds)
    table.verify()
    return table


def _offer_widths(model: Model, widths: list[int]) -> None:
    """Print the widths, and write them as `geoalloc allocate out=` does."""
    content = {"allocation": "shape", **asdict(model.design.budget), "widths": widths}
    write_json(path := model.folder / WIDTHS, content, format=1)
    print(f"Widths: {' '.join(map(str, widths))}\nFor allocation.widths=, they are in {path}")


def _rule_widths(model: Model, given: list[Allocation]) -> list[Widths]:
    """The widths of `search.rules`. A choice is stored for ever, so none may be missing from it."""
    config, inputs, budget = model.config, model.source.command.inputs, model.design.budget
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


if __name__ == "__main__":
    run_verb("search")
