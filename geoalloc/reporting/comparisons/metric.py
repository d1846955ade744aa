"""The figure by which a report compares runs: val_loss, or one of an evaluation's."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from geoalloc.config.report import PAPER_EFFECT, VAL_LOSS
from geoalloc.evaluations import NATS, Measure, Score, find_evaluations, read_score
from geoalloc.runs import Run
from geoalloc.system.errors import require


@dataclass(frozen=True)
class Metric:
    name: str = VAL_LOSS
    measure: Measure = Measure(VAL_LOSS, "loss", NATS, higher_is_better=False)  # noqa: RUF009
    kind: str = "validation"  # that of its evaluation
    about: str = ""  # what was scored, for an evaluation
    typical: float = 1  # the median size of its values

    @property
    def is_evaluation(self) -> bool:
        return self.name != VAL_LOSS

    @property
    def in_nats(self) -> bool:
        return self.measure.unit == NATS

    @property
    def noun(self) -> str:
        return self.measure.noun

    @property
    def heading(self) -> str:
        """Of its column in a table, whose title names it in full."""
        return "loss" if self.noun == "loss" else "mean"

    @property
    def is_exact(self) -> bool:
        """Memory is counted, and no seed changes it."""
        return self.kind == "speed" and self.noun == "memory"

    @property
    def sign(self) -> int:
        """Times a value, it gives one of which less is better."""
        return -1 if self.measure.higher_is_better else 1

    @property
    def better(self) -> str:
        return "higher" if self.measure.higher_is_better else "lower"

    @property
    def worse(self) -> str:
        return "lower" if self.measure.higher_is_better else "higher"

    @property
    def done(self) -> str:
        """Said of a seed that has a value."""
        return "has a score" if self.is_evaluation else "has finished"

    @property
    def spec(self) -> str:
        """The format of its values."""
        return ".4f" if self.in_nats else digits_for(self.typical)

    @property
    def signed(self) -> str:
        return f"+{self.spec}"

    @property
    def title(self) -> str:
        return f"{self.name}: {self.noun}" if self.is_evaluation else "final validation loss"

    @property
    def in_title(self) -> str:
        return f", by {self.name}" if self.is_evaluation else ""

    def amount(self, value: float, spec: str) -> str:
        return f"{value:{spec}} {self.measure.unit}".strip()

    def axis(self, label: str) -> str:
        return f"{label} ({self.measure.unit})" if self.measure.unit else label

    def effect(self, asked: float) -> float:
        """The paper's gain is in nats. In another unit, the default is 1% of a typical value."""
        if self.in_nats or asked != PAPER_EFFECT:
            return asked
        return float(f"{self.typical / 100:.1g}") or 0.01


OWN_LOSS = Metric()


def digits_for(value: float) -> str:
    return ".4f" if abs(value) < 50 else ".2f" if abs(value) < 1e6 else ".2e"


@dataclass(frozen=True)
class EvaluatedRun(Run):
    """A run as the report on an evaluation sees it."""

    score: Score | None
    key: str

    @property
    def value(self) -> float | None:
        return self.score.values.get(self.key) if self.score else None

    @property
    def circumstances(self) -> dict[str, object]:
        own = vars(self.score) if self.score else {}
        trained = super().circumstances
        return trained | {f"the evaluation's {key}": own.get(key) for key in trained}


def with_metric(root: Path, name: str, runs: list[Run]) -> tuple[Metric, list[Run]]:
    """The metric of this name, and the runs with it as their value."""
    if name == VAL_LOSS:
        return OWN_LOSS, runs
    known = {metric: each for each in find_evaluations(root) for metric in each.metrics}
    near = [metric for metric in known if metric.startswith(f"{name.partition('.')[0]}.")]
    choices = near or [VAL_LOSS, *(metric for metric in known if "." not in metric)]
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
    sizes = [abs(run.value) for run in scored if run.value is not None]
    full = f"{evaluation.name}.{measure.key}"
    typical = statistics.median(sizes or [1])
    return Metric(full, measure, evaluation.kind, evaluation.about, typical), scored
