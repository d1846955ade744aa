"""The runs that a report is about: checked, and narrowed by its filters."""

import math
from collections.abc import Callable
from typing import Any

from geoalloc.config.report import Filters
from geoalloc.reporting.comparisons.comparison import answers_to
from geoalloc.runs import RESULT, RUN, Run
from geoalloc.system.errors import require

_MATCHES: dict[str, Callable[[Any, str], bool]] = {
    "size": lambda run, value: run["size"] == value,
    "protocol": lambda run, value: value in (run["protocol"], f"{run['size']}-{run['protocol']}"),
    "allocation": answers_to,
    "seed": lambda run, value: str(run["seed"]) == value,
}


def select(found: list[Run], filters: Filters, baseline: str) -> tuple[list[Run], list[Run]]:
    """The runs to report, and the rest.

    Every value must match some run, so that a mistyped one drops nothing in silence.
    """
    for run in found:
        _check(run)
    runs = found
    for key, values in filters.chosen.items():
        matches = _MATCHES[key]
        identities: list[Any] = [run.identity for run in runs]
        known = ", ".join(map(str, sorted({identity[key] for identity in identities})))
        for value in values:
            require(
                any(matches(identity, value) for identity in identities),
                f"No run to report has {key}={value}. Choose from: {known or 'none'}.",
            )
        kept = [*values, baseline] if key == "allocation" else values
        runs = [run for run in runs if any(matches(run.identity, value) for value in kept)]
    folders = {run.folder for run in runs}
    return runs, [run for run in found if run.folder not in folders]


_TYPES = {
    str: ("allocation", "variant", "size", "protocol"),
    int: ("seed", "replicate", "parameters"),
    dict: ("rule", "protocol_settings"),
    list: ("widths",),
}


def _check(run: Run) -> None:
    """A value of the wrong kind would pair the wrong runs, or turn every figure into NaN."""
    values: dict[str, Any] = dict(run.identity)
    wrong = [key for kind, keys in _TYPES.items() for key in keys if type(values[key]) is not kind]
    if run.result and run.status not in ("finished", "diverged"):
        wrong.append("status")
    loss: Any = values.get("val_loss")
    if run.status == "finished" and not (type(loss) in (int, float) and math.isfinite(loss)):
        wrong.append("val_loss")
    require(
        not wrong,
        f"{run.folder / (RESULT if run.result else RUN)} is damaged: it has no valid "
        f"{', '.join(wrong)}. Restore it, or delete it.",
    )
