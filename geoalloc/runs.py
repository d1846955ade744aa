"""A run: its name, its folder `root/runs/SIZE-PROTOCOL/RULE-FP/seedN/`, and its state."""

import io
import math
import pickletools
import re
import statistics
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import yaml

from geoalloc.errors import UserError, require
from geoalloc.logs import log
from geoalloc.store import (
    Settings,
    T,
    artefact_folder,
    as_record,
    fingerprint,
    is_locked,
    read_json,
    require_own,
    slug,
)

FORMAT = 1

RUN = "run.json"
SETTINGS = "config.yaml"
RESULT = "result.json"
HALT = "halt.json"
METRICS = "metrics.csv"
WANDB = "wandb.json"  # the id of its W&B run, if it has one
CHECKPOINT = "checkpoint.ckpt"
WEIGHTS = "model.safetensors"  # with config.json and the tokenizer's files beside it

WIDTH_SCALING = "train.width_scaling"  # in a run's `rule`, if it was in effect

State = Literal["new", "running", "stopped", "failed", "finished", "diverged", "damaged"]

_RECENT_STEPS = 20
_LABELS = re.compile(r"[^/]*-(?=\w+/)")


@dataclass(frozen=True)
class Identity:
    """run.json, written before the first step.

    A run that is only planned may wait for a measurement or a download. It then has no `variant`
    or `widths`, and perhaps no `protocol`.
    """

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
    def steps_asked(self) -> int:
        return int(self.protocol_settings["train.steps"])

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
    # Of the attempt that finished it: its time outside training steps, once the model was built.
    overhead_seconds: float | None = None

    def __post_init__(self) -> None:
        finite = self.val_loss is not None and math.isfinite(self.val_loss)
        require(finite or self.status == "diverged", "it has no valid val_loss")


@dataclass(frozen=True)
class Halt:
    """halt.json: why a run's last attempt ended early. A run that never began has only this."""

    status: Literal["failed", "stopped"]
    reason: str
    time: str  # ISO 8601
    identity: Identity


@dataclass(frozen=True)
class Run:
    """A run as its files were when it was read. Its folder need not exist yet."""

    folder: Path
    identity: Identity
    result: Result | None
    halt: Halt | None = field(default=None, kw_only=True)

    @cached_property
    def state(self) -> State:
        """A stopped or failed run resumes. A damaged one finished, but its files disagree."""
        if self.result:
            is_damaged = self.result.status == "finished" and self.disagreement
            return "damaged" if is_damaged else self.result.status
        if is_locked(self.root, self.lock):
            return "running"
        if self.halt:
            return self.halt.status
        return "stopped" if is_run(self.folder) else "new"

    @property
    def root(self) -> Path:
        return self.folder.parents[3]

    @property
    def lock(self) -> str:
        """The key of the lock that is held while it trains."""
        return f"run-{self.identity.protocol}-{self.identity.subfolder.replace('/', '-')}"

    def again(self) -> "Run":
        """The run as its files are now."""
        return locate(self.root, self.identity)

    @cached_property
    def step(self) -> int:
        """The step that it has reached, or from which it will resume."""
        if self.result:
            return self.result.steps
        return self.metrics.steps if self.state == "running" else checkpoint_step(self.folder)

    @property
    def steps_left(self) -> int:
        return 0 if self.result else self.identity.steps_asked - self.step

    @property
    def seconds_per_step(self) -> float | None:
        if self.result:
            return self.result.seconds / self.result.steps if self.result.steps else None
        return self.metrics.seconds_per_step

    @property
    def outcome(self) -> str:
        """Its state, with every one before the end called "unfinished"."""
        return self.state if self.result else "unfinished"

    @property
    def final_loss(self) -> float | None:
        return self.result.val_loss if self.result and self.result.status == "finished" else None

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
    seconds_per_step: float | None = None  # of late, without validation and checkpoints


def read_metrics(folder: Path) -> Metrics:
    # A long run has thousands of rows, and a report reads those of every run.
    import pyarrow.csv

    path = folder / METRICS
    if not path.exists():
        return Metrics(0, {}, None)
    try:
        content = path.read_bytes()
        header = io.BytesIO(content).readline()  # a copy may have been cut down to its curve
        more = [name for name in ("final_val_loss", "tokens_per_second") if name.encode() in header]
        types = dict.fromkeys(("tokens", "val_loss", *more), pyarrow.float64())
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(content),
            read_options=pyarrow.csv.ReadOptions(use_threads=False),
            # A row that is still being written lacks columns.
            parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: "skip"),
            convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=types),
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}).") from error
    made = table.select(["tokens", "val_loss"]).drop_null().to_pydict().values()
    checks = {int(n): loss for n, loss in zip(*made, strict=True) if math.isfinite(n + loss)}
    recent = table.slice(max(0, len(table) - _RECENT_STEPS)).to_pylist()
    final = table["final_val_loss"][-1].as_py() if recent and "final_val_loss" in more else None
    is_missing = final is None and "final_val_loss" in more
    speeds = [row["tokens_per_second"] for row in recent if row.get("tokens_per_second")]
    pace = (table["tokens"][0].as_py() or 0) / statistics.median(speeds) if speeds else None
    return Metrics(len(table), checks, math.nan if is_missing else final, pace)


def checkpoint_step(folder: Path) -> int:
    """0 without a readable checkpoint. It scans the pickle's first values, and needs no torch."""
    with (
        suppress(OSError, zipfile.BadZipFile, zlib.error, ValueError, StopIteration),
        zipfile.ZipFile(folder / CHECKPOINT) as archive,
        archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as file,
    ):
        operations = pickletools.genops(file)
        next(value for _, value, _ in operations if value == "global_step")
        return next(value or 0 for code, value, _ in operations if code.name.startswith("BININT"))
    return 0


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


def read_attempt(folder: Path) -> Run | None:
    """The run in `folder` with its halt, even if it failed before it began."""
    run = read_run(folder) if is_run(folder) else None
    if run and run.result:
        return run
    with suppress(FileNotFoundError):
        halt = _read(folder / HALT, Halt)
        return Run(folder, (run or halt).identity, None, halt=halt)
    return run


def locate(root: Path, identity: Identity) -> Run:
    """The run of this name, whether or not it has begun."""
    folder = folder_of(root, identity)
    if (folder / RESULT).exists():
        run = read_run(folder)
        identity.require_own(folder / RESULT, run.identity.place)
        return run
    with suppress(UserError, OSError):  # the next attempt replaces what this one left
        return Run(folder, identity, None, halt=_read(folder / HALT, Halt))
    return Run(folder, identity, None)


def find_runs(root: Path) -> list[Run]:
    return [read_run(folder) for folder in sorted(root.glob("runs/*/*/seed*")) if is_run(folder)]


def note_new_protocol(root: Path, size: str, settings: Settings) -> None:
    """If these settings open a protocol beside others of their size, name the nearest."""
    protocol = fingerprint(settings)
    if any(map(is_run, root.glob(f"runs/*-{protocol}/*/seed*"))):
        return
    others = {}
    for folder in sorted(root.glob(f"runs/{slug(size)}-{'?' * len(protocol)}")):
        example = next(filter(is_run, sorted(folder.glob("*/seed*"))), None)
        if example:
            old = read_run(example).identity.protocol_settings
            others[folder.name] = [
                f"{key}={settings.get(key, 'default')} (there {old.get(key, 'default')})"
                for key in sorted(old.keys() | settings.keys())
                if old.get(key) != settings.get(key)
            ]
    if others:
        name, changes = min(others.items(), key=lambda each: len(each[1]))
        log.info("New protocol %s, not paired with %s: %s.", protocol, name, ", ".join(changes))


def _read(path: Path, kind: type[T]) -> T:
    return as_record(read_json(path, format=FORMAT), kind, path)
