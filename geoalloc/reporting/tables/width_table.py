"""A rule's widths, as `geoalloc.allocate` shows them."""

from collections.abc import Sequence

import numpy as np
from rich.console import Console

from geoalloc.reporting.tables.terminal import print_table

_BAR = 24  # characters, for the widest layer


def print_widths(
    out: Console,
    widths: Sequence[int],
    intervals: np.ndarray | None,
    dimension_only: Sequence[int] | None,
) -> None:
    uniform = sum(widths) / len(widths)
    columns = {
        "layer": [str(layer) for layer in range(1, len(widths) + 1)],
        "width": [str(width) for width in widths],
        "": [_bar(width / max(widths)) for width in widths],
        "× uniform": [f"{width / uniform:.2f}" for width in widths],
    }
    if intervals is not None:
        columns["95% interval"] = [f"{low} to {high}" for low, high in intervals]
    if dimension_only is not None:
        columns["dimension_only"] = [str(width) for width in dimension_only]
    print_table(out, list(columns), zip(*columns.values(), strict=True), text="")


def _bar(share: float) -> str:
    whole, eighths = divmod(max(1, round(8 * _BAR * share)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
