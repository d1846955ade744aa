"""What a report logs to its W&B run: the table, every delta curve, and the figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from geoalloc.analysis.comparison import Comparison
from geoalloc.analysis.curves import Curve
from geoalloc.analysis.sheets import DELTAS, delta_records, flat
from geoalloc.runs import Identity
from geoalloc.store import slug

TABLE = "deltas"


def curve_keys(curves: Mapping[str, Sequence[Curve]]) -> dict[str, list[str]]:
    """The metric of each curve, by its comparison's id."""
    return {
        group: [_key(each.row.variant.runs[0].identity) for each in members]
        for group, members in curves.items()
        if members
    }


def _key(run: Identity) -> str:
    return f"delta/{slug(run['size'])}-{run['protocol']}/{slug(run['allocation'])}-{run['variant']}"


def log_summary(
    run: Any,
    comparisons: Sequence[Comparison],
    curves: Mapping[str, Sequence[Curve]],
    figures: Mapping[str, Path],
) -> None:
    by_tokens: dict[int, dict[str, float]] = defaultdict(dict)
    for group, keys in curve_keys(curves).items():
        for key, curve in zip(keys, curves[group], strict=True):
            for tokens, delta in zip(curve.tokens, curve.mean.tolist(), strict=True):
                by_tokens[tokens][key] = delta
    run.define_metric("delta/*", step_metric="tokens")
    for tokens in sorted(by_tokens):
        run.log({"tokens": tokens, **by_tokens[tokens]})
    cells = [[flat(record.get(key)) for key in DELTAS] for record in delta_records(comparisons)]
    images = {name: wandb.Image(str(path)) for name, path in figures.items()}
    run.log({TABLE: wandb.Table(columns=list(DELTAS), data=cells), **images})
