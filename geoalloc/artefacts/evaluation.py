"""`evaluations/NAME/`: what a name stands for, and a score for each run's present weights."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from geoalloc import evaluations
from geoalloc.artefacts.base import Artefact
from geoalloc.evaluations import Evaluation, Score, SharedFault
from geoalloc.runs import Run
from geoalloc.system.store import locked, write_json
from geoalloc.training.provenance import git_commit, versions

if TYPE_CHECKING:
    from geoalloc.scoring.scorer import Scorer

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
