"""An evaluation's figures for each rule, as `geoalloc.evaluate` shows them."""

import statistics
from collections.abc import Sequence

from rich.console import Console

from geoalloc.evaluations import Evaluation, Score
from geoalloc.reporting.comparisons.metric import digits_for
from geoalloc.reporting.comparisons.variants import variants_by_protocol
from geoalloc.reporting.tables.section import Section, Table, print_section
from geoalloc.runs import Run

_COLUMNS = 3  # of figures in one table, to fit the terminal
_MOST_MEASURES = 6  # a group of tasks may have hundreds


def print_scores(
    out: Console, evaluation: Evaluation, scores: Sequence[tuple[Run, Score | None]]
) -> None:
    found = {run.folder: score for run, score in scores if score}
    measures = evaluation.measures[:_MOST_MEASURES]
    units = ", ".join(f"{each.key} in {each.unit}" for each in measures if each.unit)
    for protocol, variants in variants_by_protocol((run for run, _ in scores), []).items():
        tables = []
        for start in range(0, len(measures), _COLUMNS):
            keys = [each.key for each in measures[start : start + _COLUMNS]]
            cells = []
            for variant in variants:
                own = [found[run.folder] for run in variant.runs if run.folder in found]
                cells.append([variant.name, str(len(own)), *(_mean(own, key) for key in keys)])
            tables.append(Table(("rule", "n", *keys), cells))
        title = f"{evaluation.name}: size {variants[0].identity.size}, protocol {protocol}"
        means = "Means over n runs, unpaired" + (f": {units}." if units else ".")
        numbered = [each.legend for each in variants if each.name != each.allocation]
        print_section(out, Section(title, [means], tables, numbered))


def _mean(scores: list[Score], key: str) -> str:
    values = [value for score in scores if (value := score.values.get(key)) is not None]
    if not values or len(values) < len(scores):
        return "-"
    return format(mean := statistics.fmean(values), digits_for(mean))
