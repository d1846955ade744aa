"""`searches/SIZE-FP/`: a search's choice, and then its verdict. Its runs are ordinary ones."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from geoalloc import runs, searches
from geoalloc.allocation.widths import coordinates
from geoalloc.artefact import Artefact
from geoalloc.searches import Choice, Explored, Search, SearchSettings
from geoalloc.settings import hashed_settings
from geoalloc.stats.search_design import Design, Losses, confirm
from geoalloc.store import artefact_folder, fingerprint, read_own, write_own
from geoalloc.trained_run import TrainedRun
from geoalloc.widths import Widths

RECIPE = 1


class Choosing(Artefact[Choice]):
    def __init__(
        self, first: runs.Identity, root: Path, design: Design, own: SearchSettings
    ) -> None:
        """`first` is the search's first run."""
        self.size, self.protocol, self.design = first.size, first.protocol, design
        self.seeds = list(range(first.seed, first.seed + own.explore_seeds))
        self.confirm_seeds = own.confirm_seeds
        self.settings = {
            "recipe": RECIPE,
            "protocol": first.protocol,
            "seed": first.seed,
            "replicate": first.replicate,
            "size.multiple": design.budget.multiple,
            "least width": design.budget.floor(design.floor),
            **{f"search.{key}": value for key, value in hashed_settings(own).items()},
        }
        self.fingerprint = fingerprint(self.settings)
        # The searches of a protocol share one lock, so that no two of them take the same seeds.
        super().__init__(root, f"search-{first.protocol}", f"searches/*-{self.fingerprint}/*")

    @property
    def folder(self) -> Path:
        wanted = (searches.SEARCH, searches.CHOICE)
        return artefact_folder(self.root / "searches", self.size, self.fingerprint, *wanted)

    def find(self) -> Choice | None:
        path = self.folder / searches.CHOICE
        return read_own(path, Choice) if path.exists() else None

    def build(self, losses: Sequence[Losses], rules: Sequence[Widths]) -> None:
        design = self.design
        pick = design.choose(losses)
        surface, shape = pick.surface, pick.shape
        fitted = surface.predict(coordinates(shape.widths)) if surface else None
        references = (rule.rule["reference"] for rule in rules if "reference" in rule.rule)
        choice = Choice(
            **vars(shape),
            size=self.size,
            protocol=self.protocol,
            settings=self.settings,
            radius=design.radius,
            exploration_seeds=self.seeds,
            confirmation_seeds=[] if shape.is_uniform else self.fresh_seeds(),
            explored=[
                Explored(**vars(each), delta=delta)
                for each, delta in zip(design.explored, pick.deltas, strict=True)
            ],
            basis="fit" if surface else "observed",
            fit_fault=pick.fault,
            fit_delta=fitted.value if fitted else None,
            on_rim=design.on_rim(shape),
            predictions=[design.predict(surface, r.name, r.values) for r in rules if surface],
            reference=next(references, None),
        )
        write_own(self.folder / searches.CHOICE, vars(choice))

    def others(self) -> list[Choice]:
        """The other searches of its protocol that have chosen."""
        found = searches.find_choices(self.root).values()
        return [c for c in found if c.protocol == self.protocol and c.settings != self.settings]

    def fresh_seeds(self) -> list[int]:
        """The first ones after its own that no run or search of the protocol has taken."""
        folders = self.root.glob(f"runs/*-{self.protocol}/*/seed*")
        taken = {folder.name.partition("-")[0].removeprefix("seed") for folder in folders}
        for other in self.others():
            taken |= set(map(str, other.exploration_seeds + other.confirmation_seeds))
        free = (seed for seed in itertools.count(self.seeds[-1] + 1) if str(seed) not in taken)
        return list(itertools.islice(free, self.confirm_seeds))


class Confirming(Artefact[Search]):
    def __init__(self, choosing: Choosing) -> None:
        self.choosing = choosing
        super().__init__(choosing.root, choosing.key, choosing.pattern)

    @property
    def path(self) -> Path:
        return self.choosing.folder / searches.SEARCH

    def find(self) -> Search | None:
        return read_own(self.path, Search) if self.path.exists() else None

    def build(self, choice: Choice, uniform: Losses, chosen: Losses) -> None:
        write_own(self.path, vars(Search(**vars(choice), **vars(confirm(chosen, uniform)))))


def ended(run: TrainedRun) -> runs.Run | None:
    """The run, or else the same one under another rule's name, if it has ended."""
    own = run.identity
    seed = runs.seed_folder_name(own.seed, own.replicate)
    results = run.root.glob(f"runs/*-{own.protocol}/*-{own.variant}/{seed}/{runs.RESULT}")
    if (found := run.find()) is None and (twin := min(results, default=None)):
        found = runs.read_run(twin.parent)
        own.require_own(twin, found.identity.place)
    return found
