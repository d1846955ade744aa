"""What every figure shares: how it is labelled and saved."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from geoalloc.reporting.comparisons.caveats import marked
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.system.store import atomic_write

# Decorates a function that draws names which users chose: a $ in them starts no formula.
plain_text = rc_context({"text.parse_math": False})

_LONGEST_LABEL = 40


def short_titles(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """By id: the size, and what sets the protocol apart, or its fingerprint if that is long."""
    titles = {}
    for each in comparisons:
        is_alone = sum(other.size == each.size for other in comparisons) == 1
        detail = each.label if 0 < len(each.label) <= _LONGEST_LABEL else each.protocol
        titles[each.id] = each.size if is_alone else f"{each.size} ({detail})"
    return titles


def short_name(comparison: Comparison, row: Row) -> str:
    """The marked name, and what its number stands for, if that is short."""
    label = row.variant.label
    return marked(comparison, row) + (f" ({label})" if 0 < len(label) <= _LONGEST_LABEL else "")


def save_figure(figure: Figure, stem: Path) -> Path:
    """Write `stem.pdf` and `stem.png`, and return the latter."""
    for format in ("pdf", "png"):
        path = stem.with_name(f"{stem.name}.{format}")
        with atomic_write(path) as partial:
            figure.savefig(partial, format=format, dpi=130, bbox_inches="tight")
    return path
