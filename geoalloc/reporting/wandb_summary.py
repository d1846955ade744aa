"""What a report logs to its W&B run: the table, every delta curve, and the figures."""

from collections import defaultdict
from typing import Any

import wandb

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.tables.sheets import DELTAS, delta_records, flat
from geoalloc.system.store import slug

TABLE = "deltas"


def curve_keys(findings: Findings) -> dict[str, list[str]]:
    """The metric of each curve, by its comparison's id."""
    curves = findings.curves
    shown = (each for each in findings.comparisons if curves[each.id])
    return {each.id: [_key(each, curve) for curve in curves[each.id]] for each in shown}


def _key(comparison: Comparison, curve: Curve) -> str:
    """It names the baseline, since one panel shows the runs of all reports."""
    rule, baseline = (
        f"{slug(row.variant.allocation)}-{row.variant.fingerprint}"
        for row in (curve.row, comparison.rows[0])
    )
    return f"delta/{slug(comparison.size)}-{comparison.protocol}/{rule}_minus_{baseline}"


def log_summary(run: Any, findings: Findings) -> None:
    by_tokens: dict[int, dict[str, float]] = defaultdict(dict)
    for group, keys in curve_keys(findings).items():
        for key, curve in zip(keys, findings.curves[group], strict=True):
            for tokens, delta in zip(curve.tokens, curve.mean.tolist(), strict=True):
                by_tokens[tokens][key] = delta
    run.define_metric("delta/*", step_metric="tokens")
    for tokens in sorted(by_tokens):
        run.log({"tokens": tokens, **by_tokens[tokens]})
    records = delta_records(findings.comparisons)
    cells = [[flat(record.get(key)) for key in DELTAS] for record in records]
    images = {name: wandb.Image(str(path)) for name, path in findings.figures.items()}
    run.log({TABLE: wandb.Table(columns=list(DELTAS), data=cells), **images})
