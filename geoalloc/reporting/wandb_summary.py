"""What a report logs to its W&B run: the tables, the verdicts, the curves and the figures."""

from collections import defaultdict
from typing import Any

import wandb

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.tables.sheets import flat, result_sheets
from geoalloc.store import slug

TABLE = "deltas"


def curve_keys(findings: Findings) -> dict[str, list[str]]:
    """The metric of each curve, by its comparison's id."""
    curves = findings.curves
    shown = (each for each in findings.comparisons if curves.get(each.id))
    return {each.id: [_key(each, curve) for curve in curves[each.id]] for each in shown}


def _key(comparison: Comparison, curve: Curve) -> str:
    """It names the baseline, since one panel shows the runs of all reports."""
    rule, baseline = (
        f"{slug(row.variant.allocation)}-{row.variant.fingerprint}"
        for row in (curve.row, comparison.rows[0])
    )
    return f"delta/{slug(comparison.size)}-{comparison.protocol}/{rule}_minus_{baseline}"


def log_summary(run: Any, findings: Findings, prefix: str = "") -> None:
    by_tokens: dict[int, dict[str, float]] = defaultdict(dict)
    for group, keys in curve_keys(findings).items():
        for key, curve in zip(keys, findings.curves[group], strict=True):
            for tokens, delta in zip(curve.tokens, curve.mean.tolist(), strict=True):
                by_tokens[tokens][key] = delta
    run.define_metric("delta/*", step_metric="tokens")
    for tokens in sorted(by_tokens):
        run.log({"tokens": tokens, **by_tokens[tokens]})
    logged = {name: wandb.Image(str(path)) for name, path in findings.figures.items()}
    for name, sheet in result_sheets(findings).items():
        if sheet.records or name == TABLE:
            cells = [[flat(record.get(key)) for key in sheet.columns] for record in sheet.records]
            # The figure of the same name has that key.
            key = f"{name}_table" if name in ("surface", "across") else name
            logged[key] = wandb.Table(columns=list(sheet.columns), data=cells)
    for folder, choice in findings.searches.items():
        logged[f"search/{folder.name}"] = findings.verdict(choice)
    run.log({prefix + key: value for key, value in logged.items()})
