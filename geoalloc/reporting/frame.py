"""`load_results`: every run under a root as one pandas table."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from geoalloc.allocation.widths import coordinates
from geoalloc.errors import require
from geoalloc.evaluation.stored import Evaluation, find_evaluations, read_score
from geoalloc.reporting.comparisons.series import DEFAULTS
from geoalloc.runs import Run, find_runs, preload_metrics

if TYPE_CHECKING:
    import pandas

RUN_COLUMNS = (
    *("size", "protocol", "allocation", "variant", "seed", "replicate", "status", "val_loss"),
    *("widths", "tilt", "bow", "unevenness", "width_scaling", "reference", "parameters"),
    *("steps", "tokens", "val_tokens", "seconds", "tokens_per_second"),
    *("precision", "microbatch", "hardware", "git_commit", "damaged", "folder"),
)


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
    rows = [_own(run) | _scores(path, evaluations, run) for run in runs]
    frame = pandas.DataFrame(rows, columns=[*RUN_COLUMNS, *metrics, *keys])
    return frame.astype(dict.fromkeys(("val_loss", "tokens_per_second", *metrics), float))


def _own(run: Run) -> dict[str, Any]:
    identity = run.identity
    return {
        **DEFAULTS,
        **identity.protocol_settings,
        **vars(identity),
        **coordinates(identity.widths)._asdict(),
        "status": run.outcome,
        "val_loss": run.value,
        "width_scaling": identity.width_scaling,
        "reference": identity.rule.get("reference"),
        "damaged": run.disagreement,
        "folder": str(run.folder),
    }


def _scores(root: Path, evaluations: list[Evaluation], run: Run) -> dict[str, float | None]:
    scores = ((each, read_score(root, each, run)) for each in evaluations)
    return {
        name: score.values.get(measure.key, math.nan)
        for evaluation, score in scores
        if score and not run.disagreement
        for name, measure in evaluation.metrics.items()
    }
