"""`geoalloc evaluate`: score each chosen run once, and leave its own files as they are."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import Timeout

from geoalloc.artefacts.evaluation import Evaluating, ScoredRun
from geoalloc.artefacts.inputs import Inputs
from geoalloc.config.data import HELD_OUT, Data
from geoalloc.config.evaluate import DEFAULT_TOKENS, OWN_TEXT, EvaluateConfig
from geoalloc.data.documents import VALIDATION, Source
from geoalloc.data.markers import own_marker
from geoalloc.data.saved import saved_splits
from geoalloc.data.split_names import TEST, split_of
from geoalloc.data.streaming import split_names
from geoalloc.evaluations import Score, SharedFault
from geoalloc.reporting.comparisons.filters import select
from geoalloc.reporting.frame import RUN_COLUMNS
from geoalloc.reporting.tables.score_table import print_scores
from geoalloc.reporting.tables.terminal import console
from geoalloc.runs import Run, find_runs
from geoalloc.system.errors import UserError, require
from geoalloc.system.machine import cores
from geoalloc.system.store import slug

if TYPE_CHECKING:
    from geoalloc.scoring.scorer import Scorer

log = logging.getLogger(__name__)


def evaluate(config: EvaluateConfig, inputs: Inputs) -> None:
    runs = _finished_runs(config)
    planned = _named(config, _scorers(config, inputs, runs))
    for evaluating in planned:
        evaluating.stored()  # refuses a name that is taken, before any work is done
        evaluating.scorer.check([run for run in runs if not ScoredRun(evaluating, run).find()])
    failures = sum(_score_all(evaluating, runs) for evaluating in planned)
    require(
        not failures,
        f"{failures} of {len(runs) * len(planned)} scores are missing, for the causes above. The "
        "others are kept: mend those, and run the command again.",
    )


def _finished_runs(config: EvaluateConfig) -> list[Run]:
    """Seed by seed, so that an evaluation which is stopped leaves whole pairs."""
    chosen, _ = select(find_runs(config.root_path), config.only, "uniform")
    runs = [run for run in chosen if run.status == "finished"]
    require(runs, f"There is no finished run to score under {config.root_path}. Train first.")
    if others := Counter(run.status for run in chosen if run.status != "finished"):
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
        _require_whole(source, data)

    import torch
    from transformers.utils.logging import disable_progress_bar

    from geoalloc.model.device import choose_device
    from geoalloc.scoring.scorer import Machine
    from geoalloc.scoring.speed import Speed
    from geoalloc.scoring.tasks import load_tasks
    from geoalloc.scoring.text import OtherText, OwnText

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
    """Or the only split, of a dataset that holds none out."""
    names = split_names(data, root)
    held = [name for name in names if split_of(name) in (VALIDATION, TEST)] or names
    require(
        len(held) == 1,
        f"{data.path} has several splits to score. Set data.split= to one of: {', '.join(held)}.",
    )
    return held[0]


def _require_whole(source: Source, data: Data) -> None:
    """Of a corpus with splits, a source takes in the training side, which nobody means here."""
    others = list(source.other_splits)
    if data.kind == "files":
        others += list(map(str, saved_splits(Path(str(data.path)).expanduser()).values()))[1:]
    require(
        not others,
        f"{data.path} holds several splits. Set data.path= to the one to score, such as "
        f"{others and others[-1]}.",
    )


def _named(config: EvaluateConfig, scorers: list["Scorer"]) -> list[Evaluating]:
    """Of several evaluations, `name` is that of the text, and a prefix to the others."""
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
    return [Evaluating(config.root_path, *each) for each in zip(names, scorers, strict=True)]


def _score_all(evaluating: Evaluating, runs: list[Run]) -> int:
    """Score and print. Return the number of runs that failed."""
    name, scorer = evaluating.asked.name, evaluating.scorer
    scored = [ScoredRun(evaluating, run) for run in runs]
    waiting = [each for each in scored if not each.find()]
    log.info(
        f"{name} is {scorer.about}. Scoring {len(waiting)} of {len(runs)} runs, on "
        f"{scorer.machine.device} ({scorer.machine.name})."
    )
    failures = 0
    for wait in (False, True):  # at first, pass over the runs that another process is scoring
        for each in list(waiting):
            with suppress(Timeout):
                failures += not _score(each, wait)
                waiting.remove(each)
    if evaluation := evaluating.stored():
        print_scores(console(), evaluation, [(each.run, each.find()) for each in scored])
        log.info("For the verdicts: geoalloc report metric=%s root=%s", name, evaluating.root)
    return failures


def _score(scored: ScoredRun, wait: bool) -> Score | None:
    """A fault of one run does not stop the others."""
    import torch

    place = scored.run.identity.place
    try:
        score = scored.ensure(wait=wait)
    except SharedFault:
        raise
    except UserError as error:
        log.error("Error: %s has no score. %s", place, error)
        return None
    except torch.OutOfMemoryError:
        log.error("Error: %s ran out of memory. Lower microbatch= or speed_batch=.", place)
        return None
    key, value = next(iter(score.values.items()))
    counts = ", ".join(f"{what} {count:,}" for what, count in score.counts.items())
    shown = "not finite" if value is None else f"{value:.4f}"
    log.info("%s: %s %s (%s; %s)", place, key, shown, counts, score.precision)
    return score
