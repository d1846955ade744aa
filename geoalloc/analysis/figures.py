"""What every figure shares: how it is saved."""

from pathlib import Path

from matplotlib.figure import Figure

from geoalloc.store import atomic_write


def save_figure(figure: Figure, stem: Path) -> Path:
    """Write `stem.pdf` and `stem.png`, and return the latter."""
    for format in ("pdf", "png"):
        path = stem.with_name(f"{stem.name}.{format}")
        with atomic_write(path) as partial:
            figure.savefig(partial, format=format, dpi=130, bbox_inches="tight")
    return path
