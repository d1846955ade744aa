import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.image import imread

from geoalloc import figures as fonts
from geoalloc.figures import save_figure


def write_font(path):
    """Its one character, 宽, is a solid square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "wide"])
    font.setupCharacterMap({ord("宽"): "wide"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "wide": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "wide": (1000, 0)})
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Squares", "styleName": "Regular", "psName": "Squares"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("installed", [True, False])
def test_a_label_in_chinese_is_drawn_or_warned_of(installed, tmp_path, monkeypatch):
    found, said = [write_font(tmp_path / "squares.ttf")] * installed, []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: found)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    monkeypatch.setattr(fonts, "warn_once", said.append)
    figure = Figure()
    figure.text(0.2, 0.2, "宽", fontsize=144)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        picture = imread(save_figure(figure, tmp_path / "label"))
    square = (2 * 130) ** 2  # 144 points at 130 dots an inch
    assert ((picture[..., 0] < 0.5).sum() == pytest.approx(square, rel=0.03)) == installed
    assert len(said) == (not installed)
