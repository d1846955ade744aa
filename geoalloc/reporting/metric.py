"""The figure by which a report compares runs: val_loss, an evaluation's, or a table's column."""

import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from geoalloc.errors import require
from geoalloc.evaluation.stored import NATS, Measure, Score, find_evaluations, read_score
from geoalloc.reporting.settings import PAPER_EFFECT, VAL_LOSS
from geoalloc.runs import Run, preload_metrics


@dataclass(frozen=True)
class Metric:
    name: str
    measure: Measure
    kind: str  # "validation", "table", or that of its evaluation
    about: str = ""  # what was scored
    typical: float = 1  # the median size of its values

    @property
    def is_val_loss(self) -> bool:
        return self.name == VAL_LOSS

    @property
    def in_nats(self) -> bool:
        return self.measure.unit == NATS

    @property
    def noun(self) -> str:
        return self.measure.noun

    @property
    def is_exact(self) -> bool:
        """Memory is counted, and no seed changes it."""
        return self.kind == "speed" and self.noun == "memory"

    @property
    def has_direction(self) -> bool:
        """Without one, a verdict says lower or higher, and not better or worse."""
        return self.measure.higher_is_better is not None

    @property
    def improves_with_training(self) -> bool:
        return self.has_direction and self.kind != "speed"

    @property
    def sign(self) -> int:
        """Times a value, it gives one of which less is better."""
        return -1 if self.measure.higher_is_better else 1

    @property
    def better(self) -> str:
        return "higher" if self.measure.higher_is_better else "lower"

    @property
    def spec(self) -> str:
        """The format of its values."""
        return ".4f" if self.in_nats else digits_for(self.typical)

    @property
    def subject(self) -> str:
        return "loss" if self.is_val_loss else self.name

    @property
    def in_title(self) -> str:
        return "" if self.is_val_loss else f", by {self.name}"

    def amount(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}{self.spec}} {self.measure.unit}".strip()

    def interval(self, low: float, high: float) -> str:
        return f"95% interval {low:+{self.spec}} to {high:+{self.spec}}"

    def with_unit(self, label: str) -> str:
        return f"{label} ({self.measure.unit})" if self.measure.unit else label

    def effect(self, asked: float) -> float:
        """The paper's gain is in nats. In another unit, the default is 1% of a typical value."""
        if self.in_nats or asked != PAPER_EFFECT:
            return asked
        return float(f"{self.typical / 100:.1g}") or 0.01


OWN_LOSS = Metric(VAL_LOSS, Measure(VAL_LOSS, "loss", NATS, higher_is_better=False), "validation")


def digits_for(value: float) -> str:
    return ".4f" if abs(value) < 50 else ".2f" if abs(value) < 1e6 else ".2e"


@dataclass(frozen=True)
class EvaluatedRun(Run):
    """A run as the report on an evaluation sees it."""

    score: Score | None
    key: str

    @property
    def value(self) -> float | None:
        return self.score.values.get(self.key) if self.score and not self.disagreement else None

    @property
    def precision(self) -> str:
        return f"{super().precision}, scored in {self.score and self.score.precision}"

    @cached_property
    def circumstances(self) -> dict[str, object]:
        own = vars(self.score) if self.score else {}
        trained = super().circumstances
        return trained | {f"the evaluation's {key}": own.get(key) for key in trained}


def column_measure(column: str) -> Measure:
    """Only its name can say which way a table's column improves."""
    words = set(re.split(r"[\W_]+", column))
    lower = words & {"loss", "nll", "bpb", "bpc", "bits", "ppl", "perplexity", "error"}
    higher = words & {"acc", "accuracy"}
    direction = None if bool(lower) == bool(higher) else bool(higher)
    noun, unit = ("loss", NATS) if lower == {"loss"} else ("value", "")
    return Measure(column, noun, unit, direction)


def column_metric(column: str, table: Path, runs: list[Run]) -> Metric:
    if column == VAL_LOSS:
        return OWN_LOSS
    about = f"each run in {table.name}"
    return Metric(column, column_measure(column), "table", about, _typical(runs))


def _typical(runs: list[Run]) -> float:
    return statistics.median([abs(run.value) for run in runs if run.value is not None] or [1])


def with_metric(root: Path, name: str, runs: list[Run]) -> tuple[Metric, list[Run]]:
    """The metric of this name, and the runs with it as their value."""
    if name == VAL_LOSS:
        preload_metrics(runs)
        return OWN_LOSS, runs
    known = {metric: each for each in find_evaluations(root) for metric in each.metrics}
    near = [metric for metric in known if metric.startswith(f"{name.partition('.')[0]}.")]
    choices = near or [VAL_LOSS, *dict.fromkeys(each.name for each in known.values())]
    require(
        name in known or "." in name or not near,
        f"{name} has no score of its own, only those of its parts. Set metric= to one of "
        f"{', '.join(near)}. If its group does define one, evaluate it again under a new name=.",
    )
    require(
        name in known,
        f"There is no metric={name} under {root}. Choose from {', '.join(choices)}, or run "
        "`geoalloc evaluate` first.",
    )
    evaluation = known[name]
    measure = evaluation.metrics[name]
    scored: list[Run] = [
        EvaluatedRun(
            run.folder, run.identity, run.result, read_score(root, evaluation, run), measure.key
        )
        for run in runs
    ]
    preload_metrics(scored)
    full = f"{evaluation.name}.{measure.key}"
    return Metric(full, measure, evaluation.kind, evaluation.about, _typical(scored)), scored
