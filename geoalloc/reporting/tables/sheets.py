"""deltas.csv and runs.csv. An empty cell is a figure that the runs cannot give."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.verdicts import verdict
from geoalloc.system.store import atomic_write

FORMAT = 1

_KEYS = ("size", "protocol", "allocation", "variant")
DELTAS = (
    *_KEYS,
    *("baseline", "n", "loss", "loss_sd", "perplexity", "delta", "delta_sd"),
    *("normal_low", "normal_high", "t_low", "t_high", "p_value", "p_holm"),
    *("baseline_variant", "seeds", "diverged", "unfinished", "missing", "mismatched"),
    *("protocol_label", "variant_label", "format"),
    *("p_sign_flip", "effect", "seeds_needed", "seeds_needed_holm", "verdict", "filters"),
    "damaged",
)
RUNS = (
    *_KEYS,
    *("seed", "replicate", "status", "val_loss", "parameters", "steps", "tokens", "widths"),
    *("precision", "microbatch", "hardware", "git_commit", "seconds", "folder", "format"),
)


def write_deltas(path: Path, comparisons: Sequence[Comparison]) -> None:
    write_sheet(path, DELTAS, delta_records(comparisons))


def write_runs(path: Path, comparisons: Sequence[Comparison]) -> None:
    records = (run for each in comparisons for row in each.rows for run in _runs(each, row))
    write_sheet(path, RUNS, (record | {"format": FORMAT} for record in records))


def delta_records(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [_delta(each, row) for each in comparisons for row in each.rows]


def _keys(comparison: Comparison, row: Row) -> dict[str, Any]:
    values = (comparison.size, comparison.protocol, row.variant.allocation, row.variant.fingerprint)
    return dict(zip(_KEYS, values, strict=True))


def _delta(comparison: Comparison, row: Row) -> dict[str, Any]:
    baseline = comparison.baseline
    return {
        **_keys(comparison, row),
        **(asdict(row.paired) if row.paired else {}),
        "baseline": baseline and baseline.allocation,
        "baseline_variant": baseline and baseline.fingerprint,
        "n": len(row.seeds),
        "loss": row.loss,
        "loss_sd": row.loss_sd,
        "perplexity": row.perplexity,
        "p_holm": row.p_holm,
        "seeds": row.seeds,
        "diverged": row.variant.seeds_that("diverged"),
        "unfinished": row.variant.seeds_that("unfinished"),
        "missing": comparison.missing(row),
        "mismatched": list(comparison.mismatches(row)),
        "damaged": [run.identity.seed for run in row.variant.damaged],
        "protocol_label": comparison.label,
        "variant_label": row.variant.label,
        "format": FORMAT,
        "filters": comparison.filters,
        "effect": comparison.effect,
        "seeds_needed": row.seeds_needed,
        "seeds_needed_holm": row.seeds_needed_holm,
        "verdict": verdict(comparison, row),
    }


def _runs(comparison: Comparison, row: Row) -> Iterator[dict[str, Any]]:
    for run in row.variant.runs:
        yield {**vars(run.identity), "status": run.status, "folder": str(run.folder)}
    for seed in comparison.missing(row):
        yield {**_keys(comparison, row), "seed": seed, "replicate": 0, "status": "missing"}


def write_sheet(path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_inert(flat(record.get(key))) for key in columns] for record in records)


def flat(cell: Any) -> Any:
    return " ".join(map(str, cell)) if isinstance(cell, list) else cell


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name such as `=half` or `-early` as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
