"""The runs that a report is about: those that its filters choose."""

from collections.abc import Callable

from geoalloc.errors import require
from geoalloc.reporting.comparisons.comparison import answers_to
from geoalloc.reporting.settings import Filters
from geoalloc.runs import Identity, Run

_MATCHES: dict[str, Callable[[Identity, str], bool]] = {
    "size": lambda run, value: run.size == value,
    "protocol": lambda run, value: value in (run.protocol, f"{run.size}-{run.protocol}"),
    "allocation": answers_to,
    "seed": lambda run, value: str(run.seed) == value,
}


def select(found: list[Run], filters: Filters, baseline: str) -> tuple[list[Run], list[Run]]:
    """The runs to report, and the rest.

    Every value must match some run, so that a mistyped one drops nothing in silence.
    """
    runs = found
    for key, values in filters.chosen.items():
        matches = _MATCHES[key]
        identities = [run.identity for run in runs]
        known = ", ".join(map(str, sorted({getattr(identity, key) for identity in identities})))
        for value in values:
            require(
                any(matches(identity, value) for identity in identities),
                f"No run to report has {key}={value}. Choose from: {known or 'none'}.",
            )
        kept = [*values, baseline] if key == "allocation" else values
        runs = [run for run in runs if any(matches(run.identity, value) for value in kept)]
    folders = {run.folder for run in runs}
    return runs, [run for run in found if run.folder not in folders]
