"""The one reader of evaluation folders: `root/evaluations/NAME/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from geoalloc.runs import Identity, Run
from geoalloc.system.errors import UserError
from geoalloc.system.store import Settings, as_record, fingerprint, read_json, require_own

FORMAT = 1

FOLDER = "evaluations"
EVALUATION = "evaluation.json"

Kind = Literal["validation", "text", "task", "speed"]

NATS = "nats"
RATE = "tokens/s"


class SharedFault(UserError):
    """A fault of the evaluation and not of one run, so that it is no use to go on to the next."""


@dataclass(frozen=True)
class Measure:
    """One of the figures that an evaluation gives for each run."""

    key: str
    noun: str  # what a sentence calls it
    unit: str  # empty for a plain number
    higher_is_better: bool | None  # None if nothing says


@dataclass(frozen=True)
class Evaluation:
    """evaluation.json: what a name stands for. It is written with the first score."""

    name: str
    kind: Kind
    about: str  # the text, the task or the workload, in words
    settings: Settings  # all that can change a score, apart from the run
    measures: list[Measure]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.settings)

    @property
    def metrics(self) -> dict[str, Measure]:
        """By the names that `report metric=` takes. The bare name is never one of its parts."""
        first = self.measures[0]
        is_own = self.kind != "task" or f"{first.key}.".startswith(f"{first.noun}.")
        bare = {self.name: first} if is_own else {}
        return bare | {f"{self.name}.{m.key}": m for m in self.measures}


@dataclass(frozen=True)
class Score:
    """PROTOCOL/RULE-FP/seedN.json: one run's figures."""

    evaluation: str  # the fingerprint of its settings
    run: str  # the run's place
    weights_sha256: str | None
    values: dict[str, float | None]  # by the measure's key; None if it was not finite
    counts: dict[str, int]  # of what was scored, such as tokens and bytes
    hardware: str
    precision: str
    versions: dict[str, str]
    git_commit: str | None


def score_path(folder: Path, identity: Identity) -> Path:
    return folder / identity.protocol / f"{identity.subfolder}.json"


def read_evaluation(folder: Path) -> Evaluation | None:
    """The folder gives the name, so that renaming one renames the other."""
    path = folder / EVALUATION
    if not path.exists():
        return None
    return as_record(read_json(path, format=FORMAT) | {"name": folder.name}, Evaluation, path)


def find_evaluations(root: Path) -> list[Evaluation]:
    found = (read_evaluation(path.parent) for path in sorted(root.glob(f"{FOLDER}/*/{EVALUATION}")))
    return [each for each in found if each]


def read_score(root: Path, evaluation: Evaluation, run: Run) -> Score | None:
    """None unless the run's present weights have been scored."""
    path = score_path(root / FOLDER / evaluation.name, run.identity)
    if not (run.result and run.status == "finished" and path.exists()):
        return None
    score = as_record(read_json(path, format=FORMAT), Score, path)
    require_own(path, f"evaluation {score.evaluation}", f"evaluation {evaluation.fingerprint}")
    run.identity.require_own(path, score.run)
    return score if score.weights_sha256 == run.result.weights_sha256 else None
