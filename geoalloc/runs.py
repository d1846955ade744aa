"""The one reader of run folders: `root/runs/SIZE-PROTOCOL/RULE-FP/seedN/`."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import yaml

from geoalloc.errors import UserError, require
from geoalloc.store import (
    Settings,
    T,
    artefact_folder,
    as_record,
    fingerprint,
    read_json,
    require_own,
    slug,
)

FORMAT = 1

RUN = "run.json"
SETTINGS = "config.yaml"
RESULT = "result.json"
METRICS = "metrics.csv"
WANDB = "wandb.json"  # the id of its W&B run, if it has one
CHECKPOINT = "checkpoint.ckpt"
WEIGHTS = "model.safetensors"  # with config.json and the tokenizer's files beside it

WIDTH_SCALING = "train.width_scaling"  # in a run's `rule`, if it was in effect

_LABELS = re.compile(r"[^/]*-(?=\w+/)")


@dataclass(frozen=True)
class Identity:
    """run.json, written before the first step."""

    allocation: str  # the rule's name
    variant: str  # the fingerprint of the widths, and of their scaling if they have one
    rule: Settings  # those behind the widths, the reference among them
    size: str
    seed: int
    replicate: int
    widths: list[int]
    parameters: int
    protocol: str  # the fingerprint of `protocol_settings`
    protocol_settings: Settings  # flat, by dotted key

    @property
    def width_scaling(self) -> str:
        return str(self.rule.get(WIDTH_SCALING, "none"))

    @property
    def subfolder(self) -> str:
        """Its place in its protocol's folder."""
        rule = f"{slug(self.allocation)}-{self.variant}"
        return f"{rule}/{seed_folder_name(self.seed, self.replicate)}"

    @property
    def place(self) -> str:
        return f"{slug(self.size)}-{self.protocol}/{self.subfolder}"

    def require_own(self, path: Path, place: str | None) -> None:
        """Refuse a file from another run's `place`. The labels of sizes and rules do not count."""
        if place and _LABELS.sub("", place) != _LABELS.sub("", self.place):
            require_own(path, place, self.place)


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of a run that one process trained in one way."""

    first_step: int
    last_step: int
    hardware: str
    precision: str
    git_commit: str | None
    # A checkpoint from before stretches were recorded does not give the rest.
    microbatch: int | None = None
    compiled: bool | None = None
    runs_per_card: int | None = None
    versions: dict[str, str] | None = None


@dataclass(frozen=True)
class Result(Identity):
    """result.json, written last. Its `format` also stands for metrics.csv, which has none."""

    status: Literal["finished", "diverged"]
    steps: int
    tokens: int
    val_loss: float | None  # on the whole validation set; None if the run diverged
    val_tokens: int
    precision: str  # the one that ran
    microbatch: int
    hardware: str
    git_commit: str | None
    versions: dict[str, str]
    seconds: float  # in training steps
    weights_sha256: str | None = None
    compiled: bool | None = None
    tokens_per_second: float | None = None
    stretches: list[Stretch] | None = None  # None in a result from before they were recorded

    def __post_init__(self) -> None:
        finite = self.val_loss is not None and math.isfinite(self.val_loss)
        require(finite or self.status == "diverged", "it has no valid val_loss")


@dataclass(frozen=True)
class Run:
    folder: Path
    identity: Identity
    result: Result | None

    @property
    def status(self) -> str:
        """finished, diverged or unfinished."""
        return self.result.status if self.result else "unfinished"

    @property
    def final_loss(self) -> float | None:
        return self.result.val_loss if self.result and self.status == "finished" else None

    @property
    def outcome(self) -> str:
        """Its status, or "damaged" if its files contradict each other on a finished run."""
        return "damaged" if self.status == "finished" and self.disagreement else self.status

    @property
    def value(self) -> float | None:
        """What a report compares."""
        return None if self.disagreement else self.final_loss

    @property
    def precision(self) -> str:
        return self.result.precision if self.result else ""

    @property
    def block(self) -> str:
        """Runs of a protocol are paired only within a block: one seed, in one precision."""
        changed = " + " in self.precision  # on a resume, which makes it like no other run
        return f"{self.identity.seed} {self.folder if changed else self.precision}"

    @cached_property
    def circumstances(self) -> dict[str, object]:
        """What may differ within a pair, since it changes only the rounding."""
        return {k: getattr(self.result, k, None) for k in ("git_commit", "versions", "hardware")}

    @cached_property
    def columns(self) -> Settings:
        """What a table says of it that may be a setting."""
        return {}

    @cached_property
    def metrics(self) -> "Metrics":
        return read_metrics(self.folder)

    @cached_property
    def command(self) -> Settings:
        """Every setting of the command that trained it, or none if config.yaml is lost."""
        try:
            settings = yaml.safe_load((self.folder / SETTINGS).read_bytes())
        except (OSError, yaml.YAMLError):
            return {}
        return settings if isinstance(settings, dict) else {}

    @cached_property
    def disagreement(self) -> str | None:
        """Where result.json differs from the other files, which repeat what it says."""
        if not self.result:
            return None
        if (self.folder / RUN).exists():
            begun = _read(self.folder / RUN, Identity)
            for key, value in vars(begun).items():
                if value != getattr(self.result, key):
                    return f"{RUN} and {RESULT} differ in {key}"
        if not (self.folder / METRICS).exists():
            return None
        try:
            steps, logged = self.metrics.steps, self.metrics.final_loss
        except UserError as error:
            return str(error).rstrip(".")
        if steps != self.result.steps:
            return f"{RESULT} has {self.result.steps} steps, and {METRICS} has {steps}"
        loss = self.final_loss  # a spreadsheet would round the logged one
        if loss is not None and logged is not None and not math.isclose(loss, logged, rel_tol=1e-6):
            return f"{RESULT} has val_loss {loss}, and {METRICS} has {logged}"
        return None


@dataclass(frozen=True)
class ListedRun(Run):
    """A row of a table. `folder` is its file and line, and a count that it does not give is 0."""

    value: float | None = None
    columns: Settings = field(default_factory=dict)
    circumstances: dict[str, object] = field(default_factory=dict)
    disagreement = None


def why_unlike(runs: Iterable[Run]) -> str | None:
    """Why these ended runs of one protocol cannot all be paired, seed by seed."""
    firsts: dict[int, Run] = {}
    for run in runs:
        if run.disagreement:
            return f"the files of {run.folder} disagree ({run.disagreement})"
        if (first := firsts.setdefault(run.identity.seed, run)).block != run.block:
            return f"{first.folder} ran in {first.precision}, and {run.folder} in {run.precision}"
    return None


def precision_so_far(folder: Path) -> str | None:
    """That of a run which may be under way. An older run.json does not give it."""
    path = folder / (RESULT if (folder / RESULT).exists() else RUN)
    return read_json(path, format=FORMAT).get("precision") if path.exists() else None


@dataclass(frozen=True)
class Metrics:
    """What others read of metrics.csv. The run may be under way."""

    steps: int
    checks: dict[int, float]  # the finite losses of the checks during training, by tokens
    final_loss: float | None  # NaN until the last step


def read_metrics(folder: Path) -> Metrics:
    # A long run has thousands of rows, and a report reads those of every run.
    import pyarrow.csv

    path = folder / METRICS
    if not path.exists():
        return Metrics(0, {}, None)
    try:
        content = path.read_bytes()
        # A copy may have been cut down to its curve.
        final = ["final_val_loss"] * (b"final_val_loss" in io.BytesIO(content).readline())
        types = dict.fromkeys(("tokens", "val_loss", *final), pyarrow.float64())
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(content),
            read_options=pyarrow.csv.ReadOptions(use_threads=False),
            # A row that is still being written lacks columns.
            parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: "skip"),
            convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=types),
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}).") from error
    tokens, losses, *finals = (table[column].to_numpy() for column in types)
    made = np.isfinite(tokens + losses)
    checks = dict(zip(map(int, tokens[made]), losses[made].tolist(), strict=True))
    return Metrics(len(tokens), checks, float(finals[0][-1]) if finals and len(tokens) else None)


def preload_metrics(runs: Sequence[Run]) -> None:
    """Read side by side, since this is most of the time that a large report takes."""

    def load(run: Run) -> None:
        with suppress(UserError):  # it is raised again where the run's metrics are used
            # Python 3.11's cached_property would let one thread through at a time.
            vars(run)["metrics"] = read_metrics(run.folder)

    with ThreadPoolExecutor() as pool:
        list(pool.map(load, (run for run in runs if run.result)))


def seed_folder_name(seed: int, replicate: int) -> str:
    return f"seed{seed}-replicate{replicate}" if replicate else f"seed{seed}"


def variant_of(widths: list[int], scaling: Settings | None = None) -> str:
    return fingerprint({"widths": widths, **(scaling or {})})


def uniform_partner(root: Path, identity: Identity) -> Path:
    """Where the uniform run of this run's protocol and seed is, or will be."""
    even = [sum(identity.widths) // len(identity.widths)] * len(identity.widths)
    partner = replace(identity, allocation="uniform", variant=variant_of(even), replicate=0)
    return folder_of(root, partner)


def folder_of(root: Path, identity: Identity) -> Path:
    inner = identity.subfolder
    furthest = (f"{inner}/{name}" for name in (RESULT, CHECKPOINT, RUN))
    return artefact_folder(root / "runs", identity.size, identity.protocol, *furthest) / inner


def is_run(folder: Path) -> bool:
    return (folder / RUN).exists() or (folder / RESULT).exists()


def read_run(folder: Path) -> Run:
    require(is_run(folder), f"{folder} is not a run folder: it holds no {RUN} or {RESULT}.")
    result = _read(folder / RESULT, Result) if (folder / RESULT).exists() else None
    return Run(folder, result or _read(folder / RUN, Identity), result)


def find_runs(root: Path) -> list[Run]:
    return [read_run(folder) for folder in sorted(root.glob("runs/*/*/seed*")) if is_run(folder)]


def _read(path: Path, kind: type[T]) -> T:
    return as_record(read_json(path, format=FORMAT), kind, path)
