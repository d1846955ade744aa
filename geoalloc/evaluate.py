"""Score the finished runs again: on other text, on tasks, or for the speed of inference.

Examples: geoalloc evaluate name=wiki data=files data.path=wiki/
          geoalloc evaluate 'tasks=[arc_easy,piqa]' size=440m
          geoalloc evaluate speed=true

With none of these, each run is scored on its own validation text. size=, protocol=, allocation=
and seed= choose the runs. Run it again to resume. `geoalloc report metric=NAME` gives the verdicts.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from geoalloc.cli.command import Command, run_verb
from geoalloc.data.documents import VALIDATION, Source
from geoalloc.data.files import TEST, saved_splits, split_of
from geoalloc.data.settings import HELD_OUT, Data
from geoalloc.data.sources import own_marker
from geoalloc.data.streaming import split_names
from geoalloc.errors import require
from geoalloc.evaluation.settings import DEFAULT_TOKENS, OWN_TEXT, EvaluateConfig
from geoalloc.evaluation.stored import Evaluation, Score
from geoalloc.inputs import Inputs
from geoalloc.launch import launch
from geoalloc.logs import log
from geoalloc.machine import cores
from geoalloc.reporting.labels import variants_by_protocol
from geoalloc.reporting.metric import digits_for
from geoalloc.reporting.section import Section, print_section
from geoalloc.reporting.sheets import RUN_COLUMNS
from geoalloc.runs import Run, find_runs
from geoalloc.store import slug

if TYPE_CHECKING:
    from geoalloc.evaluation.scorer import Scorer, Scores


def evaluate(config: EvaluateConfig, inputs: Inputs) -> None:
    # 1. Choose the runs, and what to score them on.
    runs = _finished_runs(config)
    evaluations = _named(config, _scorers(config, inputs, runs))

    # 2. Before any work, refuse a name that is taken, and text that a run was trained on.
    for scores in evaluations:
        scores.scorer.check(scores.missing(runs))

    # 3. Score the runs that have no score yet, and print the means.
    missing = 0
    for scores in evaluations:
        scores.ensure_all(runs)
        found = [(run, scores.find(run)) for run in runs]
        missing += sum(score is None for _, score in found)
        if evaluation := scores.stored():
            print_scores(evaluation, found)
            log.info(
                "For the verdicts: geoalloc report metric=%s root=%s", scores.name, scores.root
            )
    require(
        not missing,
        f"{missing} of {len(runs) * len(evaluations)} scores are missing, for the causes above. "
        "The others are kept: mend those, and run the command again.",
    )


def _finished_runs(config: EvaluateConfig) -> list[Run]:
    """The chosen runs, seed by seed, so that an evaluation which is stopped leaves whole pairs."""
    chosen = config.only.select(find_runs(config.root_path), lambda run: run.identity, "uniform")
    runs = [run for run in chosen if run.outcome == "finished"]
    require(runs, f"There is no finished run to score under {config.root_path}. Train first.")
    if others := Counter(run.outcome for run in chosen if run.outcome != "finished"):
        counts = " and ".join(f"{count} {status}" for status, count in others.items())
        log.warning("Warning: some runs have no model to score: %s. The report marks them.", counts)
    return sorted(runs, key=lambda run: (run.identity.protocol, run.identity.seed))


def _scorers(config: EvaluateConfig, inputs: Inputs, runs: list[Run]) -> list["Scorer"]:
    root, data, limit = config.root_path, config.data, int(config.data.max_tokens or 0) or None
    source = None
    if data.kind != OWN_TEXT:  # before torch is imported, so a mistyped path is refused at once
        if data.split == HELD_OUT:
            data = replace(data, split=_held_out_split(data, root))
        folders = {run.identity.protocol: run.folder for run in runs}.values()
        source = inputs.source(root, data, [mark for each in folders for mark in own_marker(each)])
        _require_one_split(source, data)

    import torch
    from transformers.utils.logging import disable_progress_bar

    from geoalloc.evaluation.scorer import Machine
    from geoalloc.evaluation.speed import Speed
    from geoalloc.evaluation.tasks import load_tasks
    from geoalloc.evaluation.text import OtherText, OwnText
    from geoalloc.model.device import choose_device

    disable_progress_bar()
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    machine = Machine(choose_device(config.device, "device"), config.precision, config.microbatch)
    scorers: list[Scorer] = []
    if source:
        scorers.append(OtherText(machine, root, source, data, limit or DEFAULT_TOKENS, runs))
    elif config.wants_text:
        scorers.append(OwnText(machine, root, limit))
    if config.tasks:
        options = (config.include_path, config.fewshot, config.limit)
        scorers += load_tasks(machine, config.tasks, *options)
    if config.speed:
        scorers.append(Speed(machine, config.speed_batch))
    return scorers


def _held_out_split(data: Data, root: Path) -> str:
    """The dataset's one validation or test split. If it has neither, its only split."""
    names = split_names(data, root)
    held = [name for name in names if split_of(name) in (VALIDATION, TEST)] or names
    require(
        len(held) == 1,
        f"{data.path} has several splits to score. Set data.split= to one of: {', '.join(held)}.",
    )
    return held[0]


def _require_one_split(source: Source, data: Data) -> None:
    """Refuse a corpus of several splits, since reading it would give the training split."""
    others = list(source.other_splits)
    if data.kind == "files":
        others += list(map(str, saved_splits(Path(str(data.path)).expanduser()).values()))[1:]
    require(
        not others,
        f"{data.path} holds several splits. Set data.path= to the one to score, such as "
        f"{others and others[-1]}.",
    )


def _named(config: EvaluateConfig, scorers: list["Scorer"]) -> list["Scores"]:
    """Name each evaluation. Of several, the text takes `name`, and the rest take it as a prefix."""
    from geoalloc.evaluation.scorer import Scores

    names: list[str] = []
    for scorer in scorers:
        own = slug(scorer.label.replace(".", "_"))
        is_whole = len(scorers) == 1 or scorer.kind == "text"
        name = own if not config.name else config.name if is_whole else f"{config.name}_{own}"
        require(
            name not in (*RUN_COLUMNS, *names),
            f"The name {name} already means something else. Choose another with name=.",
        )
        names.append(name)
    return [Scores(config.root_path, *each) for each in zip(names, scorers, strict=True)]


_COLUMNS = 3  # of figures in one table, to fit the terminal
_MOST_MEASURES = 6  # a group of tasks may have hundreds


def print_scores(evaluation: Evaluation, scores: Sequence[tuple[Run, Score | None]]) -> None:
    from pandas import DataFrame

    found = {run.folder: score for run, score in scores if score}
    measures = evaluation.measures[:_MOST_MEASURES]
    units = ", ".join(f"{each.key} in {each.unit}" for each in measures if each.unit)
    for protocol, variants in variants_by_protocol((run for run, _ in scores)).items():
        tables = []
        for start in range(0, len(measures), _COLUMNS):
            keys = [each.key for each in measures[start : start + _COLUMNS]]
            cells = []
            for variant in variants:
                own = [found[run.folder] for run in variant.runs if run.folder in found]
                cells.append([variant.name, str(len(own)), *(_mean(own, key) for key in keys)])
            tables.append(DataFrame(cells, columns=["rule", "n", *keys]))
        title = f"{evaluation.name}: size {variants[0].identity.size}, protocol {protocol}"
        means = "Means over n runs, unpaired" + (f": {units}." if units else ".")
        numbered = [each.legend for each in variants if each.legend]
        print_section(Section(title, [means], tables=tables, notes=numbered))


def _mean(scores: list[Score], key: str) -> str:
    values = [value for score in scores if (value := score.values.get(key)) is not None]
    if not values or len(values) < len(scores):
        return "-"
    return format(mean := statistics.fmean(values), digits_for(mean))


SCHEMA = EvaluateConfig


def main(command: Command) -> None:
    launch(command, evaluate)


if __name__ == "__main__":
    run_verb("evaluate")
