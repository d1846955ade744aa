"""The one reader of evaluation folders: `root/evaluations/NAME/`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from geoalloc.artefact import Artefact
from geoalloc.errors import UserError
from geoalloc.evaluation import stored as evaluations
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
from geoalloc.training.provenance import git_commit, versions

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


if TYPE_CHECKING:
    from geoalloc.evaluation.scorer import Scorer

RECIPE = 1  # raise it when a correction changes a score


class Evaluating:
    def __init__(self, root: Path, name: str, scorer: "Scorer") -> None:
        self.root, self.scorer, self.folder = root, scorer, root / evaluations.FOLDER / name
        shared = {"kind": scorer.kind, "precision": scorer.machine.asked_precision}
        settings = {**shared, **scorer.settings, "recipe": RECIPE}
        self.asked = Evaluation(name, scorer.kind, scorer.about, settings, [])

    def stored(self) -> Evaluation | None:
        """One name never holds the scores of two settings."""
        stored, asked = evaluations.read_evaluation(self.folder), self.asked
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
            f"{changes}. Choose another name=, or delete {self.folder} to score all runs afresh."
        )


class ScoredRun(Artefact[Score]):
    def __init__(self, evaluating: Evaluating, run: Run) -> None:
        self.evaluating, self.run, root = evaluating, run, evaluating.root
        self.path = evaluations.score_path(evaluating.folder, run.identity)
        place = self.path.relative_to(root).as_posix()
        key = f"score-{evaluating.asked.name}-{run.identity.protocol}-{run.identity.variant}"
        super().__init__(root, f"{key}-{self.path.stem}", f"{place}*")

    def find(self) -> Score | None:
        stored = self.evaluating.stored()
        score = evaluations.read_score(self.root, stored, self.run) if stored else None
        return score if score and self.evaluating.scorer.stands(self.run, score) else None

    def build(self) -> None:
        from geoalloc.model.saving import load_run

        run, scorer, asked = self.run, self.evaluating.scorer, self.evaluating.asked
        assert run.result
        measured = scorer.score(run, load_run(run.folder).to(scorer.machine.device))
        values = measured.values.items()
        score = Score(
            evaluation=asked.fingerprint,
            run=run.identity.place,
            weights_sha256=run.result.weights_sha256,
            values={each.key: value if math.isfinite(value) else None for each, value in values},
            counts=measured.counts,
            hardware=scorer.machine.name,
            precision=measured.precision,
            versions=versions() | measured.versions,
            git_commit=git_commit(),
        )
        # The name is taken only now, so that a command which fails leaves it free.
        with locked(self.root, f"evaluation-{asked.name}"):
            if not self.evaluating.stored():
                first = vars(replace(asked, measures=list(measured.values)))
                path = self.evaluating.folder / evaluations.EVALUATION
                write_json(path, first, format=evaluations.FORMAT)
        write_json(self.path, vars(score), format=evaluations.FORMAT)
