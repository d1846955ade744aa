"""What the report's figures show."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.text import Text

from geoalloc.allocation.widths import coordinates
from geoalloc.figures import MOST_PANELS
from geoalloc.reporting.figures import draw
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.metric import OWN_LOSS
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import find_runs
from tests.allocation.profiles import noisy_profile
from tests.reporting.sweeps import shaped, write_run, write_seeds, write_shape

UNIFORM = [3.1, 5.1, 4.2]
PLACES = {"uniform": (0, 0), "a": (0.3, 0), "b": (0, 0.3), "c": (-0.2, -0.1)}


def figure(root, name, profiles=()):
    findings = Findings(ReportConfig(root=str(root)), OWN_LOSS, find_runs(root), profiles)
    return next(figure for own, figure in draw(findings) if own == name)


def test_the_forest_puts_a_rules_sizes_together_with_each_seed_on_its_row(tmp_path):
    for size, parameters, shift in (("tiny", 1, 0), ("small", 2, 1)):
        shape = {"size": size, "parameters": parameters}
        write_seeds(tmp_path, "uniform", UNIFORM, **shape)
        write_seeds(tmp_path, "late", [3.0 + shift, 4.9 + shift, 3.6 + shift], **shape)
        write_seeds(tmp_path, "early", ["diverged"], **shape)
    (axes,) = figure(tmp_path, "forest").axes
    assert [(text.get_position()[1], text.get_text()) for text in axes.texts] == [
        *[(0, "late at tiny"), (0, "not resolved"), (1, "late at small"), (1, "worse")],
        *[
            (2.5, "early † at tiny"),
            (2.5, "no pairs"),
            (3.5, "early † at small"),
            (3.5, "no pairs"),
        ],
    ]
    assert "† some runs diverged" in axes.get_xlabel()
    *_, mean, seeds = axes.lines
    assert mean.get_xydata() == pytest.approx(np.array([[0.7, 1]]))
    assert seeds.get_xdata() == pytest.approx([0.9, 0.8, 0.4])
    *_, t, normal = (bars.get_segments()[0] for bars in axes.collections)
    assert t == pytest.approx(np.array([[0.042759, 1], [1.357241, 1]]), abs=1e-6)
    assert normal == pytest.approx(np.array([[0.400605, 0.73], [0.999395, 0.73]]), abs=1e-6)
    low, high = axes.get_xlim()
    assert low < -0.957 < 1.357 < high


def test_the_forest_keeps_the_best_rows_and_counts_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("geoalloc.reporting.figures.MOST_LINES", 2)
    for rank, name in enumerate(("uniform", "a", "b", "c")):
        write_seeds(tmp_path, name, [loss - rank for loss in UNIFORM])
    (axes,) = figure(tmp_path, "forest").axes
    assert [text.get_text() for text in axes.texts[::2]] == ["c", "b"]
    assert "1 more rows are left out" in axes.get_xlabel()


def test_a_curve_keeps_the_same_seeds_at_every_point(tmp_path):
    write_run(tmp_path, "uniform", 0, 3.0, checks={2: 9.0, 4: 5.0, 10: 3.0})
    write_run(tmp_path, "uniform", 1, 4.0, checks={4: 6.0, 10: 4.0})
    write_run(tmp_path, "cosine", 0, 3.0, checks={2: 1.0, 4: 5.5, 10: 2.5})
    write_run(tmp_path, "cosine", 1, 4.0, checks={2: 1.0, 4: 7.5, 10: 4.0})
    write_run(tmp_path, "cosine", 2, 9.0, checks={4: 0.0, 10: 0.0})  # has no partner
    (write_run(tmp_path, "linear", 0, 3.0) / "metrics.csv").unlink()
    (axes,) = figure(tmp_path, "delta_curves").axes
    assert axes.lines[0].get_xydata().tolist() == [[40, 1.0], [100, -0.25]]
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(1 + 12.7062 * 0.5)  # t, at two seeds
    assert "metrics.csv: linear" in axes.get_title("left")
    (axes,) = figure(tmp_path, "loss_curves").axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[5.5, 3.5], [1.0, 6.5, 3.25]]


@pytest.mark.slow
def test_widths_share_a_panel_across_protocols_and_surplus_panels_are_counted(tmp_path):
    for rate in (1, 2):
        write_run(tmp_path, "uniform", 0, 3.0, widths=[24, 24], settings={"train.lr": rate})
        write_run(tmp_path, "cosine", 0, 3.0, widths=[32, 16], settings={"train.lr": rate})
    (axes,) = figure(tmp_path, "widths").axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["uniform", "cosine"]
    assert axes.lines[1].get_xydata().tolist() == [[1, 32], [2, 16]]
    for size in range(MOST_PANELS + 1):
        write_run(tmp_path, "uniform", 0, 3.0, size=f"size{size}")
    crowded = figure(tmp_path, "widths")
    assert len(crowded.axes) == MOST_PANELS
    assert crowded.texts[0].get_text().startswith("2 more panels are left out")


def test_loss_and_delta_are_drawn_against_the_rate(tmp_path):
    for rate, loss in ((0.01, 3.0), (0.001, 4.0)):
        write_seeds(tmp_path, "uniform", [loss, loss + 1], settings={"train.lr": rate})
        write_seeds(tmp_path, "late", [loss - 0.1, loss + 0.7], settings={"train.lr": rate})
    losses, deltas = figure(tmp_path, "across").axes[0].child_axes
    assert losses.lines[0].get_xydata().tolist() == [[0.001, 4.5], [0.01, 3.5]]
    assert losses.lines[-1].get_xydata().tolist() == [[0.01, 3.5]]  # the star
    assert deltas.lines[0].get_ydata() == pytest.approx([-0.2, -0.2])
    bar = deltas.collections[0].get_segments()[0]
    assert bar == pytest.approx(np.array([[0.001, -1.47062], [0.001, 1.07062]]), abs=1e-5)


def test_worth_is_drawn_against_compute(tmp_path):
    for steps, gain in ((100, 0.02), (400, 0.01)):
        loss, own = 4 - 0.1 * np.log(steps).item(), {"settings": {"train.steps": steps}}
        write_seeds(tmp_path, "uniform", [loss, loss], **own)
        write_seeds(tmp_path, "late", [loss - gain - 0.001, loss - gain + 0.001], **own)
    write_seeds(tmp_path, "once", [loss - 0.1, loss - 0.2], **own)
    (axes,) = figure(tmp_path, "worth").axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["late"]
    compute, worth = axes.lines[0].get_data()
    assert compute[1] == 4 * compute[0] and worth == pytest.approx(np.expm1([0.2, 0.1]))


def test_rules_stand_at_their_coordinates_on_the_fitted_colours(tmp_path):
    for name, place in PLACES.items():
        write_shape(tmp_path, name, shaped(*place), range(4), slopes=(-0.3, 0.1, 0))
    (axes,) = figure(tmp_path, "surface").axes
    marks = {line.get_label(): line.get_xydata() for line in axes.lines}
    points = {name: coordinates(shaped(*at))[:2] for name, at in PLACES.items()}
    assert marks["trained"] == pytest.approx(np.array([*points.values()]))
    assert marks["the fit's best"] == pytest.approx(np.array([points["a"]]))
    assert {text.get_text(): text.xy for text in axes.texts}.items() >= points.items()
    *_, filled = axes.collections
    for point, delta in (((0.2, 0.05), -0.055), ((0.02, 0.25), 0.019), ((-0.15, -0.05), 0.04)):
        (band,) = (n for n, path in enumerate(filled.get_paths()) if path.contains_point(point))
        assert filled.levels[band - 1] - 0.003 < delta < filled.levels[band] + 0.003


@pytest.mark.slow
def test_a_small_gain_beside_large_losses_has_its_own_colours_and_names_stay_apart(tmp_path):
    places = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 2))
    for number, place in enumerate([(0, 0), *places]):
        name = f"rule{number}" if number else "uniform"
        write_shape(tmp_path, name, shaped(*place), range(3), slopes=(-0.15, 0, 1))
    drawn = figure(tmp_path, "surface", [noisy_profile(0)])
    (axes,) = drawn.axes
    levels = axes.collections[-1].levels
    assert -10 * levels[0] < levels[-1] and (levels < 0).sum() >= 3
    drawn.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in axes.texts]  # without their lines
    assert len(boxes) > 21
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
