"""`search.*`, and the files of a search in `root/searches/SIZE-FP/`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from geoalloc.errors import require
from geoalloc.geometry.spaces import SPACES
from geoalloc.runs import Identity
from geoalloc.settings import check_bounds, hashed, unhashed
from geoalloc.store import Settings, T, artefact_folder, cached, fingerprint, read_own, write_own

CHOICE = "choice.json"
SEARCH = "search.json"
PLAN, SEEDS = "plan.json", "seeds.json"  # of a ladder
WIDTHS = "widths.json"


@dataclass(frozen=True, kw_only=True)
class Shape:
    widths: list[int]
    tilt: float  # of the widths, which the floor and the rounding move from what was asked
    bow: float
    asked_tilt: float  # with `asked_bow`, what `allocation=shape` takes to give these widths
    asked_bow: float

    @property
    def is_uniform(self) -> bool:
        return len(set(self.widths)) == 1


@dataclass(frozen=True, kw_only=True)
class Explored(Shape):
    delta: float | None  # the mean of its loss minus uniform's; None if a run of it diverged


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A rule's loss minus uniform's, in nats, by the fit to the exploration alone."""

    allocation: str
    widths: list[int]
    tilt: float
    bow: float
    share: float  # of its unevenness that tilt and bow hold
    inside: bool  # the search's circle
    delta: float
    t_low: float  # 95%
    t_high: float


@dataclass(frozen=True, kw_only=True)
class Choice(Shape):
    """choice.json: the chosen shape, written before any run that confirms it."""

    size: str
    protocol: str  # that of its runs
    settings: Settings  # those behind the folder's fingerprint
    radius: float
    exploration_seeds: list[int]
    confirmation_seeds: list[int]  # none if uniform was chosen
    explored: list[Explored]
    basis: Literal["fit", "observed"]  # the best shape observed stands in where the fit fails
    fit_fault: str | None  # why it did
    fit_delta: float | None  # biased low, since the fit chose it
    on_rim: bool
    predictions: list[Prediction]  # none without a fit
    reference: str | None = None  # the model behind the widths of the measured rules


@dataclass(frozen=True, kw_only=True)
class Search(Choice):
    """search.json: the choice and its verdict, written last."""

    confirmed: bool  # t_high is below 0, and no confirmation run diverged
    # Paired with uniform on the confirmation seeds. None if uniform was chosen or a run diverged.
    delta: float | None
    t_low: float | None  # 95%
    t_high: float | None
    diverged: int  # confirmation runs


@dataclass(frozen=True, kw_only=True)
class Rung:
    """A smaller model that stands in for the target."""

    settings: Settings  # in which it differs from the target, by key
    parameters: int
    tokens: int
    compute: float  # training FLOPs
    ffn_share: float  # of those
    runs: int  # before any extension of the rates
    hours: float  # of them all

    def holds(self, run: Identity) -> bool:
        settings = run.protocol_settings
        tokens = (
            run.steps_asked * settings.get("train.batch_size", 0) * settings.get("size.context", 0)
        )
        return tokens == self.tokens and math.isclose(run.parameters, self.parameters, rel_tol=0.01)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """plan.json: a ladder's rungs from the lowest up, written before any run."""

    rungs: list[Rung]
    pairs: list[int]  # on each rung, to test the choice
    target_compute: float
    target_ffn_share: float

    @property
    def hours(self) -> float:
        return sum(rung.hours for rung in self.rungs)

    @property
    def reach(self) -> float:
        """The target's compute, as a multiple of the top rung's."""
        return self.target_compute / self.rungs[-1].compute

    @property
    def reaches_target(self) -> bool:
        return self.reach == 1


@dataclass(frozen=True, kw_only=True)
class Seeds:
    """seeds.json: the fresh seeds of the two upper rungs, written before their runs."""

    seeds: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class Climbed(Rung):
    """A rung, and what the choice gained on it. A worth is a share of compute: 0.1 is 10%."""

    lr: float
    widths: list[int]
    seeds: list[int]
    uniform_loss: float | None  # the mean
    deltas: list[float | None]  # by seed; None if a run of the pair diverged
    worth: float | None = None
    worth_low: float | None = None  # 95%
    worth_high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a ladder adds to search.json. Its other keys describe the search of the lowest rung."""

    verdict: Literal["use", "fades", "unresolved", "uniform"]
    target_widths: list[int]  # the chosen shape's, or uniform ones if no gain was confirmed
    rungs: list[Climbed]  # those that were trained
    worth: float | None = None  # at the target
    worth_low: float | None = None  # 95%
    worth_high: float | None = None
    ruled_out: float | None = None  # for `uniform`: the largest gain, in nats, that could remain
    hours_to_settle: float | None = None  # for `unresolved`, if some ladder could


@dataclass(frozen=True)
class Folder:
    """Where the search with these settings keeps its files."""

    root: Path
    name: str
    settings: Settings

    def __truediv__(self, file: str) -> Path:
        own = fingerprint(self.settings)
        return artefact_folder(self.root / "searches", self.name, own, SEARCH, CHOICE, PLAN) / file

    def find(self, file: str, kind: type[T]) -> T | None:
        return read_own(self / file, kind) if (self / file).exists() else None

    def keep(self, file: str, kind: type[T], make: Callable[[], Settings], protocol: str = "") -> T:
        """What `file` holds, or else what `make` gives, which is then stored for good.

        The searches of a protocol share one lock, so that no two of them take the same seeds.
        """
        lock = f"search-{protocol or self.settings['protocol']}"
        return cached(
            self.root, lock, lambda: self.find(file, kind), lambda: write_own(self / file, make())
        )


def find_searches(root: Path) -> dict[Path, Search]:
    """Those that have reached a verdict, by folder."""
    paths = sorted(root.glob(f"searches/*/{SEARCH}"))
    return {path.parent: read_own(path, Search) for path in paths}


def unfinished_ladders(root: Path) -> dict[Path, Plan]:
    paths = sorted(root.glob(f"searches/*/{PLAN}"))
    return {p.parent: read_own(p, Plan) for p in paths if not p.with_name(SEARCH).exists()}


def find_choices(root: Path) -> dict[Path, Choice]:
    """Those that have chosen, by folder. One that has its verdict too is a `Search`."""
    paths = sorted(root.glob(f"searches/*/{CHOICE}"))
    return {path.parent: read_own(path, Choice) for path in paths} | find_searches(root)


_RULES = [
    *(f"{statistic}_{space}" for statistic in ("topo", "gromov", "shift") for space in SPACES),
    *("anti_topo_raw", "dimension_only", "block_influence", "effective_rank"),
    *("cosine", "openelm", "middle"),
]


@dataclass
class SearchSettings:
    hours: float | None = hashed(
        None,
        "Hours to spend. size.* and train.tokens then describe your target, and three smaller "
        "models are trained in its place.",
        added=True,
        gt=0,
        le=10**7,
    )
    tune: bool = hashed(True, "With hours: tune each smaller model's learning rate.", added=True)
    radius: float = hashed(
        0.4,
        "The radius of the circle of shapes in tilt and bow, as a share of the uniform width.",
        ge=0.01,
        le=2,
    )
    shapes: int = hashed(6, "How many shapes on that circle are trained.", ge=3, le=100)
    explore_seeds: int = hashed(
        4, "How many seeds train each of them, counted up from seed.", ge=1, le=1000
    )
    confirm_seeds: int = hashed(
        6,
        "How many fresh seeds test the chosen shape against uniform. With hours, 12.",
        ge=2,
        le=1000,
    )
    rules: list[str] = unhashed(_RULES, "The options of allocation= whose gain is predicted.")

    def __post_init__(self) -> None:
        check_bounds(self, "search")
        require(self.tune or self.hours, "search.tune is for a search with search.hours.")
