"""The one reader of run folders: `root/runs/SIZE-PROTOCOL/RULE-FP/seedN/`."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from geoalloc.system.errors import UserError, require
from geoalloc.system.store import fingerprint, read_json

FORMAT = 1

RUN = "run.json"
SETTINGS = "config.yaml"
RESULT = "result.json"
METRICS = "metrics.csv"
WANDB = "wandb.json"  # the id of its W&B run, if it has one
CHECKPOINT = "checkpoint.ckpt"
WEIGHTS = "model.safetensors"  # with config.json and the tokenizer's files beside it


class Identity(TypedDict):
    """run.json, written before the first step."""

    allocation: str
    variant: str  # the fingerprint of the widths
    rule: dict[str, Any]  # the settings behind the widths, the reference among them
    size: str
    seed: int
    replicate: int
    widths: list[int]
    parameters: int
    protocol: str  # the fingerprint of `protocol_settings`
    protocol_settings: dict[str, Any]  # flat, by dotted key


class Result(Identity):
    """result.json, written last."""

    status: Literal["finished", "diverged"]
    steps: int
    tokens: int
    val_loss: float | None  # None if the run diverged
    val_tokens: int
    precision: str  # the one that ran
    microbatch: int
    hardware: str
    git_commit: str | None
    versions: dict[str, str]
    seconds: float  # in training steps
    weights_sha256: NotRequired[str | None]
    compiled: NotRequired[bool]
    tokens_per_second: NotRequired[float]


@dataclass(frozen=True)
class Run:
    folder: Path
    identity: Identity
    result: Result | None

    @property
    def status(self) -> str:
        """finished, diverged or unfinished."""
        return self.result["status"] if self.result else "unfinished"

    @property
    def final_loss(self) -> float | None:
        return self.result["val_loss"] if self.result and self.status == "finished" else None

    def metrics(self) -> list[dict[str, float | None]]:
        """The rows of metrics.csv; an empty cell is None."""
        if not (self.folder / METRICS).exists():
            return []
        with (self.folder / METRICS).open(newline="", encoding="utf-8-sig") as file:
            return [
                {key: float(cell) if cell else None for key, cell in row.items()}
                for row in csv.DictReader(file)
            ]


def read_checks(folder: Path) -> dict[int, float]:
    """The finite losses of the checks during training, by tokens. The run may be under way."""
    # A long run has thousands of rows, and a report reads those of every run.
    import numpy as np
    import pyarrow.csv

    path = folder / METRICS
    if not path.exists():
        return {}
    types = {"tokens": pyarrow.float64(), "val_loss": pyarrow.float64()}
    try:
        table = pyarrow.csv.read_csv(
            path,
            # A row that is still being written lacks columns.
            parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: "skip"),
            convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=types),
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}).") from error
    rows = np.column_stack([table[column].to_numpy() for column in types])
    return {int(tokens): float(loss) for tokens, loss in rows[np.isfinite(rows).all(axis=1)]}


def seed_folder_name(seed: int, replicate: int) -> str:
    return f"seed{seed}-replicate{replicate}" if replicate else f"seed{seed}"


def variant_of(widths: list[int]) -> str:
    return fingerprint({"widths": widths})


def uniform_partner(folder: Path, identity: Identity) -> Path:
    """Where the uniform run of this run's protocol and seed is, or will be."""
    layers = len(identity["widths"])
    variant = variant_of([sum(identity["widths"]) // layers] * layers)
    return folder.parents[1] / f"uniform-{variant}" / seed_folder_name(identity["seed"], 0)


def is_run(folder: Path) -> bool:
    return (folder / RUN).exists() or (folder / RESULT).exists()


def read_run(folder: Path) -> Run:
    require(is_run(folder), f"{folder} is not a run folder: it holds no {RUN} or {RESULT}.")
    finished = (folder / RESULT).exists()
    path = folder / (RESULT if finished else RUN)
    payload = read_json(path, format=FORMAT)
    missing = sorted((Result if finished else Identity).__required_keys__ - payload.keys())
    require(not missing, f"{path} is damaged: it lacks {', '.join(missing)}.")
    return Run(folder, cast(Identity, payload), cast(Result, payload) if finished else None)


def find_runs(root: Path) -> list[Run]:
    return [read_run(folder) for folder in sorted(root.glob("runs/*/*/seed*")) if is_run(folder)]
