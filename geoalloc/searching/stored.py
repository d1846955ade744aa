"""`search.*`, and the files of a search in `root/searches/SIZE-FP/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS
from geoalloc.settings import check_bounds, hashed, unhashed
from geoalloc.store import Settings, read_own

CHOICE = "choice.json"
SEARCH = "search.json"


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


def find_searches(root: Path) -> dict[Path, Search]:
    """Those that have reached a verdict, by folder."""
    paths = sorted(root.glob(f"searches/*/{SEARCH}"))
    return {path.parent: read_own(path, Search) for path in paths}


def find_choices(root: Path) -> dict[Path, Choice]:
    """Those that have chosen, by folder. One that has its verdict too is a `Search`."""
    paths = sorted(root.glob(f"searches/*/{CHOICE}"))
    return {path.parent: read_own(path, Choice) for path in paths} | find_searches(root)


_RULES = [
    *(f"{statistic}_{space}" for statistic in STATISTICS for space in SPACES),
    *("anti_topo_raw", "dimension_only", "block_influence", "effective_rank"),
    *("cosine", "openelm", "middle"),
]


@dataclass
class SearchSettings:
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
        6, "How many fresh seeds test the chosen shape against uniform.", ge=2, le=1000
    )
    rules: list[str] = unhashed(_RULES, "The options of allocation= whose gain is predicted.")

    def __post_init__(self) -> None:
        check_bounds(self, "search")
