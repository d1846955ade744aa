"""What every figure shares: how it is labelled and saved."""

import functools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib import colormaps, font_manager, rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from geoalloc.logs import warn_once
from geoalloc.store import atomic_write

# Decorates a function that draws names which users chose: a $ in them starts no formula.
plain_text = rc_context({"text.parse_math": False})

MOST_PANELS = 12  # panels are slow to draw, and nobody reads more


def curve_style(index: int) -> dict[str, Any]:
    """The colour, dashes and marker of the `index`th curve in a panel."""
    lap, colour = divmod(index, 10)
    line = ("-", "--", ":", "-.")[lap % 4]
    return {
        "color": colormaps["tab10"](colour),
        "linestyle": line,
        "marker": "o",
        "markersize": 2.5,
    }


def stack(
    inches: Sequence[float], *, width: float = 6.5, most: int = MOST_PANELS, gap: float = 1.1
) -> tuple[Figure, list[Axes]]:
    """Panels of these heights, one above the other. A note counts those beyond `most`."""
    heights = inches[:most]
    total = sum(heights) + gap * (len(heights) - 1)
    figure, panels, top = Figure(figsize=(width, total)), [], total
    for height in heights:
        panels.append(figure.add_axes((0, (top - height) / total, 1, height / total)))
        top -= height + gap
    if left_out := len(inches) - len(heights):
        note = f"{left_out} more panels are left out. Choose among them with size= or protocol=."
        figure.text(0, 1 + 0.45 / total, note, weight="bold")
    return figure, panels


def save_figure(figure: Figure, stem: Path) -> Path:
    """Write `stem.pdf` and `stem.png`, and return the latter."""
    add_fallback_fonts(figure)
    with warnings.catch_warnings():
        # One for each character, where add_fallback_fonts has given one for all.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.set_dpi(130)
        if figure.get_layout_engine():
            figure.draw_without_rendering()
        box = figure.get_tightbbox().padded(0.15)  # once: "tight" would draw each format twice
        for format in ("pdf", "png"):
            path = stem.with_name(f"{stem.name}.{format}")
            with atomic_write(path) as partial:
                figure.savefig(partial, format=format, dpi=figure.dpi, bbox_inches=box)
    return path


def add_fallback_fonts(figure: Figure) -> None:
    texts = figure.findobj(Text)
    used = {ord(char) for text in texts for char in text.get_text() if char.isprintable()}
    missing = used - _characters(font_manager.findfont(font_manager.FontProperties()))
    if not missing:
        return
    families = list(rcParams["font.family"])
    # Asked afresh, since matplotlib's stored list lacks the fonts installed after its first use.
    for path in sorted(font_manager.findSystemFonts(), key=_plainest_first):
        if found := missing & _characters(path):
            with suppress(NotImplementedError):  # a bitmap font, as those of emoji are
                font_manager.fontManager.addfont(path)
                families.append(FT2Font(path).family_name)
                missing -= found
        if not missing:
            break
    for text in texts:
        text.set_fontfamily(families)
    if missing:
        warn_once(
            "Warning: no font on this machine has all the characters in your labels, so the "
            "figures show boxes for some. Install one, such as Noto Sans CJK, and report again."
        )


def _plainest_first(path: str) -> tuple[bool, str]:
    return "regular" not in path.lower(), path


@functools.cache
def _characters(path: str) -> frozenset[int]:
    if "lastresort" in path.lower():  # it has a box for every character
        return frozenset()
    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # not a font that FreeType reads
        return frozenset()
