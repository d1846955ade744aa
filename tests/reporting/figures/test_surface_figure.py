from itertools import combinations
from unicodedata import normalize

import numpy as np
import pytest
from geoalloc.reporting.comparisons.pooled import pooled_fits
from matplotlib.text import Text

from geoalloc.allocation.widths import coordinates
from geoalloc.reporting.comparison import compare
from geoalloc.reporting.figures import surface_maps
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import find_runs
from tests.allocation.profiles import noisy_profile
from tests.reporting.sweeps import shaped, write_shape

PLACES = {"uniform": (0, 0), "a": (0.3, 0), "b": (0, 0.3), "c": (-0.2, -0.1)}


def drawn(root, profiles=()):
    for name, place in PLACES.items():
        write_shape(root, name, shaped(*place), range(4), slopes=(-0.3, 0.1, 0))
    fits = pooled_fits(compare(find_runs(root), [], ReportConfig(root=str(root))), profiles)
    (axes,) = surface_maps(list(fits.values())).axes
    return axes, *fits.values()


def test_rules_stand_at_their_coordinates_on_the_fitted_colours(tmp_path):
    axes, _ = drawn(tmp_path)
    trained, outside = (line.get_xydata() for line in axes.lines)
    assert trained == pytest.approx(
        np.array([coordinates(shaped(*at))[:2] for at in PLACES.values()])
    )
    cosine, linear, middle, openelm = sorted(outside.tolist())
    assert cosine[0] < linear[0] < -0.3
    assert middle[1] < -0.3 < 0.3 < openelm[0]
    assert "d:  c\n" in axes.texts[-1].get_text()
    assert ":  linear\n" in axes.texts[-1].get_text()
    (filled,) = axes.collections
    for point, delta in (((0.3, 0.1), -0.08), ((0.1, 0.4), 0.01), ((-0.35, 0.05), 0.11)):
        (band,) = (n for n, path in enumerate(filled.get_paths()) if path.contains_point(point))
        assert filled.levels[band] - 0.003 < delta < filled.levels[band + 1] + 0.003


def test_two_references_share_their_letters_so_that_every_rule_has_one(tmp_path):
    axes, fit = drawn(tmp_path, [noisy_profile(0, model="one"), noisy_profile(1, model="two")])
    *labels, key = axes.texts
    lines = (line.split(":  ") for line in key.get_text().splitlines() if ":  " in line)
    letters = {name: letter for letter, name in lines}
    assert len(fit.untrained) + len(fit.trained) > 52  # more than there are letters
    assert {rule.allocation for rule, _ in fit.untrained} <= letters.keys()
    for reference, subscript in (("one", "₁"), ("two", "₂")):
        assert letters[f"from {reference}"] == f"subscript {int(normalize('NFKC', subscript))}"
        own = letters["topo_hyper"] + subscript
        (label,) = (each for each in labels if own in each.get_text().replace("\n", ",").split(","))
        (placed,) = (
            placed
            for rule, placed in fit.untrained
            if (rule.allocation, rule.reference) == ("topo_hyper", reference)
        )
        assert label.xy == pytest.approx(placed.point[:2], abs=0.05)


def test_no_letter_covers_another_or_leaves_the_map(tmp_path):
    axes, _ = drawn(tmp_path, [noisy_profile(0)])
    axes.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in axes.texts[:-1]]  # without their lines
    assert len(boxes) > 15
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())
