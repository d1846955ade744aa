"""The files under `root/evaluations/NAME/`: what the name stands for, and each run's score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from geoalloc.errors import UserError
from geoalloc.runs import Identity, Run
from geoalloc.store import (
    Settings,
    as_record,
    fingerprint,
    locked,
    read_json,
    require_own,
    write_json,
)

FORMAT = 1

FOLDER = "evaluations"
EVALUATION = "evaluation.json"

Kind = Literal["validation", "text", "task", "speed"]

NATS = "nats"
RATE = "tokens/s"


class SharedFault(UserError):
    """A fault of the evaluation itself. It ends the command, where one run's fault does not."""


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
        """Its measures, by the names that `report metric=` takes.

        The bare name means the first, unless that belongs to only one task of a group.
        """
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
    """Its name is that of the folder, so renaming the folder renames the evaluation."""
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
    if not (run.result and run.outcome == "finished" and path.exists()):
        return None
    score = as_record(read_json(path, format=FORMAT), Score, path)
    require_own(path, f"evaluation {score.evaluation}", f"evaluation {evaluation.fingerprint}")
    run.identity.require_own(path, score.run)
    return score if score.weights_sha256 == run.result.weights_sha256 else None


def stored_evaluation(root: Path, asked: Evaluation) -> Evaluation | None:
    """The stored evaluation of this name, if any. One that has other settings is an error."""
    folder = root / FOLDER / asked.name
    stored = read_evaluation(folder)
    if not stored or stored.fingerprint == asked.fingerprint:
        return stored
    old, new = stored.settings, asked.settings
    changes = ", ".join(
        f"{key}={new.get(key, 'default')} (there {old.get(key, 'default')})"
        for key in (sorted(old.keys() | new.keys()) if stored.kind == asked.kind else ["kind"])
        if old.get(key) != new.get(key)
    )
    raise SharedFault(
        f"The name {asked.name} stands for {stored.about}, and this evaluation differs: "
        f"{changes}. Choose another name=, or delete {folder} to score all runs afresh."
    )


def write_score(root: Path, evaluation: Evaluation, run: Run, score: Score) -> None:
    """The first score takes the evaluation's name, so a command that fails leaves it free."""
    folder = root / FOLDER / evaluation.name
    with locked(root, f"evaluation-{evaluation.name}"):
        if not stored_evaluation(root, evaluation):
            write_json(folder / EVALUATION, vars(evaluation), format=FORMAT)
    write_json(score_path(folder, run.identity), vars(score), format=FORMAT)
