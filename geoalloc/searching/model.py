"""A model to search: its shapes, the jobs that train them, and their losses."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from geoalloc import runs
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.cli.arguments import key_of, overridden
from geoalloc.config import Config
from geoalloc.dry_run import Listed
from geoalloc.errors import require
from geoalloc.logs import log
from geoalloc.searching.design import Design, Losses
from geoalloc.searching.stored import CHOICE, Choice, Folder, Shape
from geoalloc.searching.trainer import Overrides, Trainer
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings

if TYPE_CHECKING:
    from geoalloc.searching.table import Table

RECIPE = 1  # raise it when a correction changes what a search chooses


@dataclass(frozen=True)
class Model:
    source: "Trainer | Table"  # of its losses
    overrides: Overrides  # that describe it, and its search

    def but(self, settings: Settings) -> "Model":
        return Model(self.source, overridden(self.overrides, settings))

    @cached_property
    def config(self) -> Config:
        return self.source.command.config(self.overrides)

    @cached_property
    def design(self) -> Design:
        size, rule, search = self.config.size, self.config.allocation, self.config.search
        require(
            rule == Allocation(floor=rule.floor),
            "A search chooses the allocation, and takes only allocation.floor. To see a rule's "
            "predicted gain, list it in search.rules.",
        )
        require(
            self.config.train.width_scaling == "none",
            "Scaled runs stay out of the fit, so a search cannot use train.width_scaling. Leave it "
            "out, and add it to the command that the search prints.",
        )
        budget = Budget(size.layers, size.width, size.multiple)
        return Design(budget, rule.floor, search.radius, search.shapes)

    @property
    def uniform(self) -> Shape:
        return self.design.explored[0]

    @property
    def exploration_seeds(self) -> list[int]:
        return self.config.search.exploration_seeds(self.config.seed)

    def job(self, shape: Shape | None = None, seed: int | None = None) -> Overrides:
        """The `geoalloc train` job of a shape and a seed, by default uniform and the first."""
        own = ("allocation", "search", "seed", "dry_run", "table")
        kept = [each for each in self.overrides if key_of(each).partition(".")[0] not in own]
        rule = ["allocation=uniform"]
        if shape and not shape.is_uniform:
            rule = ["allocation=shape", f"allocation.tilt={shape.asked_tilt}"]
            rule.append(f"allocation.bow={shape.asked_bow}")
            if self.design.floor != Allocation().floor:
                rule.append(f"allocation.floor={self.design.floor}")
        return [*kept, *rule, f"seed={self.config.seed if seed is None else seed}"]

    @cached_property
    def protocol(self) -> str:
        return self.source.protocol(self.job())

    @cached_property
    def folder(self) -> Folder:
        config, budget = self.config, self.design.budget
        settings = {
            "recipe": RECIPE,
            "protocol": self.protocol,
            "seed": config.seed,
            "replicate": config.replicate,
            "size.multiple": budget.multiple,
            "least width": budget.floor(self.design.floor),
            **{f"search.{key}": value for key, value in hashed_settings(config.search).items()},
        }
        return Folder(config.root_path, config.size.name, settings)

    def losses(
        self, shapes: Sequence[Shape], seeds: list[int], folder: Folder | None = None
    ) -> list[Losses]:
        """Each shape's losses by seed. With `folder`, `status` shows all of that search's runs."""
        planned = [each.run for each in self.listed(folder)] if folder else []
        jobs = [self.job(shape, seed) for seed in seeds for shape in shapes]
        found = self.source.losses(jobs, planned)
        return [found[index :: len(shapes)] for index in range(len(shapes))]

    def pairs(
        self, shape: Shape, seeds: list[int], folder: Folder | None = None
    ) -> tuple[Losses, Losses]:
        """The losses of `shape` and of uniform, by seed."""
        if seeds:
            log.info("\nConfirming widths %s on seeds %s.", shape.widths, seeds)
        uniform, own = self.losses([self.uniform, shape], seeds, folder)
        return own, uniform

    def fresh_seeds(self, folder: Folder, after: int, count: int) -> list[int]:
        """The first ones that no run or other search of its protocol has taken."""
        taken = self.source.seeds_taken(self.job())
        for other in folder.other_choices(self.protocol):
            taken |= set(map(str, other.exploration_seeds + other.confirmation_seeds))
        free = (seed for seed in itertools.count(after + 1) if str(seed) not in taken)
        return list(itertools.islice(free, count))

    def listed(self, folder: Folder, swept: str = "") -> list[Listed]:
        """The runs of its search, if they are ours. Until it has chosen, some have no widths."""
        if not isinstance(trainer := self.source, Trainer):
            return []

        def row(shape: Shape, seed: int) -> Listed:
            job = self.job(shape, seed)
            label = [each for each in job if key_of(each).startswith("allocation.")] + [swept]
            return Listed(trainer.command.config(job), trainer.run(job), " ".join(label).strip())

        explored = self.exploration_seeds
        rows = [row(shape, seed) for seed in explored for shape in self.design.explored]
        if choice := folder.find(CHOICE, Choice):
            seeds = choice.confirmation_seeds
            return rows + [row(shape, seed) for seed in seeds for shape in (self.uniform, choice)]
        for seed in self.fresh_seeds(folder, explored[-1], self.config.search.confirm_seeds):
            base = row(self.uniform, seed)
            unchosen = replace(base.run.identity, allocation="shape", variant="", widths=[])
            rows += [base, base._replace(run=runs.locate(folder.root, unchosen))]
        return rows
