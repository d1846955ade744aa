"""What a report logs to its W&B run: the table, every delta curve, and the figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.tables.sheets import DELTAS, delta_records, flat
from geoalloc.system.store import slug

TABLE = "deltas"


def curve_keys(
    comparisons: Sequence[Comparison], curves: Mapping[str, Sequence[Curve]]
) -> dict[str, list[str]]:
    """The metric of each curve, by its comparison's id."""
    return {
        each.id: [_key(each, curve) for curve in curves[each.id]]
        for each in comparisons
        if curves[each.id]
    }


def _key(comparison: Comparison, curve: Curve) -> str:
    """It names the baseline, since one panel shows the runs of all reports."""
    rule, baseline = (
        f"{slug(row.variant.allocation)}-{row.variant.fingerprint}"
        for row in (curve.row, comparison.rows[0])
    )
    return f"delta/{slug(comparison.size)}-{comparison.protocol}/{rule}_minus_{baseline}"


def log_summary(
    run: Any,
    comparisons: Sequence[Comparison],
    curves: Mapping[str, Sequence[Curve]],
    figures: Mapping[str, Path],
) -> None:
    by_tokens: dict[int, dict[str, float]] = defaultdict(dict)
    for group, keys in curve_keys(comparisons, curves).items():
        for key, curve in zip(keys, curves[group], strict=True):
            for tokens, delta in zip(curve.tokens, curve.mean.tolist(), strict=True):
                by_tokens[tokens][key] = delta
    run.define_metric("delta/*", step_metric="tokens")
    for tokens in sorted(by_tokens):
        run.log({"tokens": tokens, **by_tokens[tokens]})
    cells = [[flat(record.get(key)) for key in DELTAS] for record in delta_records(comparisons)]
    images = {name: wandb.Image(str(path)) for name, path in figures.items()}
    run.log({TABLE: wandb.Table(columns=list(DELTAS), data=cells), **images})
