"""Fonts for the characters that matplotlib's own font lacks, such as Chinese ones."""

import functools
from contextlib import suppress

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from geoalloc.system.logs import warn_once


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
