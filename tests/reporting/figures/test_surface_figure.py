import numpy as np
import pytest

from geoalloc.allocation.shape import coordinates
from geoalloc.config.report import ReportConfig
from geoalloc.reporting.comparisons.comparison import compare
from geoalloc.reporting.comparisons.pooled import pooled_fits
from geoalloc.reporting.figures.surface_figure import surface_maps
from geoalloc.runs import find_runs
from tests.reporting.sweeps import shaped, write_shape


def test_rules_stand_at_their_coordinates_on_the_fitted_colours(tmp_path):
    places = {"uniform": (0, 0), "a": (0.3, 0), "b": (0, 0.3), "c": (-0.2, -0.1)}
    for name, place in places.items():
        write_shape(tmp_path, name, shaped(*place), range(4), slopes=(-0.3, 0.1, 0))
    fits = pooled_fits(compare(find_runs(tmp_path), [], ReportConfig(root=str(tmp_path))), [])
    (axes,) = surface_maps(list(fits.values())).axes
    trained, outside = (line.get_xydata() for line in axes.lines)
    assert trained == pytest.approx(
        np.array([coordinates(shaped(*at))[:2] for at in places.values()])
    )
    cosine, linear, middle, openelm = sorted(outside.tolist())
    assert cosine[0] < linear[0] < -0.3
    assert middle[1] < -0.3 < 0.3 < openelm[0]
    assert "d:  c\n" in axes.texts[-1].get_text()
    assert "linear‡" in axes.texts[-1].get_text()
    (filled,) = axes.collections
    for point, delta in (((0.3, 0.1), -0.08), ((0.1, 0.4), 0.01), ((-0.35, 0.05), 0.11)):
        (band,) = (n for n, path in enumerate(filled.get_paths()) if path.contains_point(point))
        assert filled.levels[band] - 0.003 < delta < filled.levels[band + 1] + 0.003
