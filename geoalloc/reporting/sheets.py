"""Results as tables of numbers: the report's CSV files, and `load_results`."""

import csv
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from geoalloc.allocation.widths import coordinates
from geoalloc.errors import require
from geoalloc.evaluation.stored import Evaluation, find_evaluations, read_score
from geoalloc.model.size import Size
from geoalloc.reporting.metric import Metric
from geoalloc.reporting.section import records
from geoalloc.reporting.settings import VAL_LOSS
from geoalloc.runs import Run, find_runs, preload_metrics
from geoalloc.store import atomic_write
from geoalloc.training.settings import Train

if TYPE_CHECKING:
    import pandas

FORMAT = 1

# These columns are a public format, described in docs/files.md. Add new ones last.
_KEYS = ("size", "protocol", "allocation", "variant")
COLUMNS = {
    "deltas": (
        *(*_KEYS, "baseline", "n", "loss", "loss_sd", "perplexity", "delta", "delta_sd"),
        *("normal_low", "normal_high", "t_low", "t_high", "p_value", "p_holm"),
        *("baseline_variant", "seeds", "diverged", "unfinished", "missing", "mismatched"),
        *("protocol_label", "variant_label", "format"),
        *("p_sign_flip", "effect", "seeds_needed", "seeds_needed_holm", "verdict", "filters"),
        *("tilt", "bow", "fit_delta", "fit_low", "fit_high"),
        *("fit_against", "unevenness", "share", "damaged", "unpaired"),
    ),
    "surface": (
        *("size", "protocol", "term", "estimate", "se", "t_low", "t_high", "p_value", "df"),
        *("status", "runs", "shapes", "residual_sd", "shape_f", "shape_df", "shape_p"),
        *("lack_of_fit_f", "lack_of_fit_df", "lack_of_fit_residual_df", "lack_of_fit_p"),
        *("finding", "filters", "format"),
    ),
    "predictions": (
        *("size", "protocol", "allocation", "reference", "widths", "tilt", "bow", "fit_delta"),
        *("fit_low", "fit_high", "fit_against", "unevenness", "share", "outside", "format"),
    ),
    "across": (
        *("series", "setting", "value", *_KEYS, "n", "seeds", "loss", "loss_sd", "diverged"),
        *("delta", "t_low", "t_high", "best_rate"),
        *("compute_share", "compute_low", "compute_high", "extrapolated", "format"),
    ),
    "runs": (
        *(*_KEYS, "seed", "replicate", "status", "val_loss", "parameters", "steps", "tokens"),
        *("widths", "precision", "microbatch", "hardware", "git_commit", "seconds", "folder"),
        *("format", "val_tokens", "width_scaling"),
    ),
}
RUN_COLUMNS = (  # those of `load_results`
    *(*_KEYS, "seed", "replicate", "status", "val_loss"),
    *("widths", "tilt", "bow", "unevenness", "width_scaling", "reference", "parameters"),
    *("steps", "tokens", "val_tokens", "seconds", "tokens_per_second"),
    *("precision", "microbatch", "hardware", "git_commit", "damaged", "folder"),
)
# A key that was added after the first release is stored only when it is not the default.
ADDED_DEFAULTS = {
    f"{section}.{key.name}": key.metadata["default"]
    for section, kind in (("size", Size), ("train", Train))
    for key in fields(kind)
    if key.metadata.get("added")
}

Record = dict[Any, Any]


class Sheet(NamedTuple):
    columns: Sequence[str]
    records: list[Record]

    @property
    def rows(self) -> list[list[Any]]:
        """With None for a figure that the runs cannot give, and lists joined by spaces."""

        def cell(value: Any) -> Any:
            if isinstance(value, list):
                return " ".join(map(str, value))
            return None if isinstance(value, float) and math.isnan(value) else value

        return [[cell(record.get(key)) for key in self.columns] for record in self.records]


def result_sheet(name: str, frames: Iterable["pandas.DataFrame"], metric: Metric) -> Sheet:
    """An evaluation's sheet says what it holds, and calls nothing a loss that is not in nats."""
    columns, shared = [*COLUMNS[name]], {"format": FORMAT}
    if not metric.is_val_loss:
        own: Record = {"metric": metric.name, "unit": metric.measure.unit}
        own["better"] = metric.better if metric.has_direction else None
        columns += [*["unscored"] * ("diverged" in columns), *own]
        shared |= own
    renamed = {} if metric.in_nats else {"loss": "score", "loss_sd": "score_sd"}
    columns = [renamed.get(each, each) for each in columns if each != "perplexity" or not renamed]
    rows = (row | shared for frame in frames for row in records(frame))
    return Sheet(columns, [{renamed.get(k, k): cell for k, cell in row.items()} for row in rows])


def run_record(run: Run) -> Record:
    """What runs.csv and `load_results` both say of a run."""
    own = {"status": run.outcome, "folder": str(run.folder)}
    return vars(run.identity) | own | {"width_scaling": run.identity.width_scaling}


def write_sheet(path: Path, columns: Sequence[str], records: Iterable[Record]) -> None:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run a name such as `=half` or `-early` as a formula."""
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    with atomic_write(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        rows = Sheet(columns, [*records]).rows
        csv.writer(file).writerows([columns, *(map(inert, row) for row in rows)])


def reported_metric(path: Path) -> str | None:
    """That of the sheet at `path`, if there is one and it has rows."""
    if not path.is_file():
        return None
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        first = next(csv.DictReader(file), None)
    return first.get("metric", VAL_LOSS) if first else None


def load_results(root: str | os.PathLike[str] = "outputs") -> "pandas.DataFrame":
    """One row for each run under `root`, be it finished, diverged, unfinished or damaged.

    After the run's own columns come the metrics of every evaluation, under the names that
    `geoalloc report metric=` takes, and then the protocol's settings, such as `train.lr`.
    A figure that a run does not have is NaN. Compare only rows of one `protocol`.
    """
    import pandas

    path = Path(root).expanduser()
    require(
        path.is_dir(), f"{path} is not a folder. Give the root that the runs were trained with."
    )
    runs, evaluations = find_runs(path), find_evaluations(path)
    preload_metrics(runs)
    runs.sort(key=lambda run: (run.folder.parent, run.identity.seed, run.identity.replicate))
    metrics = [name for each in evaluations for name in each.metrics]
    keys = sorted({key for run in runs for key in run.identity.protocol_settings if "." in key})
    rows = [_result(run) | _scores(path, evaluations, run) for run in runs]
    frame = pandas.DataFrame(rows, columns=[*RUN_COLUMNS, *metrics, *keys])
    return frame.astype(dict.fromkeys(("val_loss", "tokens_per_second", *metrics), float))


def _result(run: Run) -> dict[str, Any]:
    identity = run.identity
    return {
        **ADDED_DEFAULTS,
        **identity.protocol_settings,
        **run_record(run),
        **coordinates(identity.widths)._asdict(),
        "val_loss": run.value,
        "reference": identity.rule.get("reference"),
        "damaged": run.disagreement,
    }


def _scores(root: Path, evaluations: list[Evaluation], run: Run) -> dict[str, float | None]:
    scores = ((each, read_score(root, each, run)) for each in evaluations)
    return {
        name: score.values.get(measure.key, math.nan)
        for evaluation, score in scores
        if score and not run.disagreement
        for name, measure in evaluation.metrics.items()
    }
