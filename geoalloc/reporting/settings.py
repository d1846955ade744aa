"""The settings of `geoalloc.report`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from geoalloc.errors import require
from geoalloc.settings import check_bounds, unhashed
from geoalloc.store import slug
from geoalloc.training.settings import Logger

PAPER_EFFECT = 0.019  # nats: the gain that the paper reports
VAL_LOSS = "val_loss"

T = TypeVar("T")


@dataclass
class Filters:
    """Each is a list with commas. On the command line, `only.` may be left out."""

    size: str | None = unhashed(None, "Only these sizes, with commas.")
    protocol: str | None = unhashed(None, "Only the protocols with these fingerprints.")
    seed: str | None = unhashed(None, "Only these seeds.")
    # Last, so that no other filter empties it unnoticed.
    allocation: str | None = unhashed(None, "Only these rules (or RULE-FP), and the baseline.")

    def __post_init__(self) -> None:
        for key, values in self.chosen.items():
            require(all(values), f"{key}= has an empty value. Write {key}=A or {key}=A,B.")

    def __str__(self) -> str:
        return " ".join(f"{key}={','.join(values)}" for key, values in self.chosen.items())

    @property
    def chosen(self) -> dict[str, list[str]]:
        return {
            key: [value.strip(" '\"") for value in text.strip("[]").split(",")]
            for key, text in asdict(self).items()
            if text is not None
        }

    def select(
        self, items: Iterable[T], run_of: Callable[[T], Any], baseline: str | None = None
    ) -> list[T]:
        """The items that pass every filter. `allocation=` also lets the `baseline` through.

        `run_of` gives an item's `size`, `protocol`, `allocation`, `variant` and `seed`, as
        attributes. Every value must match some item, so that a typo drops nothing in silence.
        """
        chosen = [*items]
        for key, values in self.chosen.items():
            runs = [*map(run_of, chosen)]
            known = ", ".join(map(str, sorted({getattr(run, key) for run in runs} - {None})))
            for value in values:
                require(
                    any(matches(run, key, value) for run in runs),
                    f"No run has {key}={value}. Choose from: {known or 'none'}.",
                )
            kept = [*values, baseline] if key == "allocation" and baseline else values
            chosen = [e for e in chosen if any(matches(run_of(e), key, value) for value in kept)]
        return chosen


def matches(run: Any, key: str, value: str) -> bool:
    """Whether `key=value` names the run. A protocol or a rule may also go by its folder's name."""
    if key == "allocation":
        rule, variant = run.allocation, run.variant
        names = (rule, f"{rule}-{variant}", f"{slug(rule)}-{variant}")
        return value.replace("-", "_") in (name.replace("-", "_") for name in names)
    is_folder = key == "protocol" and value == f"{run.size}-{run.protocol}"
    return is_folder or value == str(getattr(run, key))


@dataclass
class ReportLogger:
    """What is left unset follows the newest run that was logged to W&B, if any was."""

    kind: str | None = unhashed(
        None,
        "wandb or csv. By default wandb, if a reported run was logged there.",
        choices=("wandb", "csv"),
    )
    project: str | None = unhashed(
        None, "The W&B project. By default that of the newest logged run."
    )
    entity: str | None = unhashed(
        None, "The W&B user or team. By default that of the newest logged run."
    )

    def __post_init__(self) -> None:
        check_bounds(self, "logger")
        Logger(project=self.project or "")  # refuses a name that training would


@dataclass
class ReportConfig:
    root: str = unhashed("outputs", "The folder that the runs were trained under.")
    out: str | None = unhashed(
        None, "The folder to write. By default report/ or report-METRIC/ under the root."
    )
    table: str | None = unhashed(None, "A CSV file of runs, to report instead of the root's.")
    ignore: list[str] = unhashed([], "The columns of table= that may differ within a pair.")
    baseline: str = unhashed(
        "uniform",
        "The rule that the others are compared with. If it ran with several lists of widths, "
        "give one's folder name, RULE-FP.",
    )
    effect: float = unhashed(
        PAPER_EFFECT,
        "The report estimates the seeds needed to find a true difference of this size, in nats. "
        "For a metric in another unit, the default stands for 1% of its values.",
        ge=1e-6,
        le=10**12,
    )
    only: Filters = field(default_factory=Filters)
    logger: ReportLogger = field(default_factory=ReportLogger)
    dashboard: bool = unhashed(False, "Create or update the project's W&B dashboard.")
    metric: str = unhashed(
        VAL_LOSS, "What to compare: an evaluation's NAME or NAME.MEASURE, or a column of table=."
    )

    def __post_init__(self) -> None:
        check_bounds(self)
        require(self.baseline, "baseline must name a rule, such as uniform.")
        require(
            self.effect <= 100 or self.metric != VAL_LOSS,
            f"effect is in nats, so it must be at most 100, not {self.effect}.",
        )
        require(self.metric, "metric must be val_loss, or name an evaluation or a column.")
        require(
            self.metric == VAL_LOSS or not self.dashboard,
            f"dashboard= is for val_loss, so it cannot go with metric={self.metric}.",
        )
        require(self.table or not self.ignore, "ignore= names columns, so it needs table=.")
        require(
            not (self.dashboard and self.logger.kind == "csv"),
            "dashboard=true needs W&B, which logger=csv turns off.",
        )
        # Checked before Hydra makes the folder for its logs.
        if table := self.table_path:
            require(
                table.exists() and not table.is_dir(),
                f"table={self.table} is not a file. Give a CSV file with a row for each run.",
            )
        require(
            self.root_path.is_dir() or (self.table and not self.root_path.exists()),
            f"root={self.root} is not a folder. Give the root= that the runs were trained with.",
        )
        require(not self.out_path.is_file(), f"out={self.out_path} is a file. Give a folder.")
        require(
            _is_writable(self.out_path),
            f"{self.out_path} cannot be written. Give another folder with out=.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()

    @property
    def table_path(self) -> Path | None:
        return Path(self.table).expanduser() if self.table else None

    @property
    def out_path(self) -> Path:
        name = "report" if self.metric == VAL_LOSS else f"report-{slug(self.metric)}"
        return Path(self.out).expanduser() if self.out else self.root_path / name

    @property
    def home_path(self) -> Path:
        """Takes the log and W&B's files: the root, or `out` if the root is read-only."""
        folders = (self.root_path / name for name in ("", "logs", "wandb"))
        return self.root_path if all(map(_is_writable, folders)) else self.out_path

    @property
    def logs_path(self) -> Path:
        return self.home_path / "logs"


def _is_writable(folder: Path) -> bool:
    """Or, if it is not there yet, whether it can be made."""
    there = (each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
    return os.access(next(there), os.W_OK | os.X_OK)
