"""A calibration's fits, tables and figure, on planted curves."""

from dataclasses import replace

import numpy as np
import pytest

from geoalloc.allocation.measurements import Calibration, Curves, CurveSettings, LayerCurve, Profile
from geoalloc.reference.calibration import answers, fit_layers
from geoalloc.reference.figures import calibration_panels
from geoalloc.reference.tables import print_calibration
from geoalloc.terminal import console

SHARES = np.array([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2])
SETTINGS = CurveSettings(9, "float32", 99, 5, SHARES.tolist(), [1 / 8, 1 / 2], 20, 16, 0)


def layer(errors, sensitivity, *, width=1024, noise=0.0, seed=0):
    """16 sequences whose mean errors are `errors`, and whose rises are proportional to them."""
    generator = np.random.default_rng(seed)
    shared, own, in_loss = (generator.normal(size=shape) for shape in (16, (5, 16), (2, 16)))
    errors = errors[:, None] * (1 + noise * shared) * (1 + noise / 3 * own)
    return LayerCurve(
        width=width,
        kept=(SHARES * width).astype(int).tolist(),
        errors=errors,
        error_at_zero=2 * errors[0],
        rises=sensitivity * errors[[2, 4]] * (1 + 3 * noise * in_loss),
        cosine=[1 - sensitivity],
    )


def fit_of(*rows):
    return fit_layers(Curves(SETTINGS, [], rows))


def test_exact_laws_come_back_in_the_mean_width():
    rows = [layer(5 * (SHARES * w / 1024) ** -0.4, 0.02, width=w) for w in (512, 1536)]
    fit = fit_of(*rows)
    expected = {"C": 5, "a": 0.4, "lambda": 0.02, "lambda_C": 0.1, "r2": 1, "lambda_r2": 1}
    for key, value in (expected | {"bend": 0}).items():
        assert fit[key] == pytest.approx([value, value], abs=1e-9)


def test_intervals_cover_about_95_percent():
    fit = fit_of(*(layer(5 * SHARES**-0.4, 0.02, noise=0.15, seed=seed) for seed in range(400)))
    for key, truth in {"C": 5, "a": 0.4, "bend": 0, "lambda": 0.02, "lambda_C": 0.1}.items():
        covered = np.mean([low <= truth <= high for low, high in fit[f"{key}_interval"]])
        assert 0.91 < covered < 0.98, key


def profile_with(dimension):
    work = {"topo": {"raw": [1, 2, 3, 4], "hyper": [4, 3, 1, 2]}, "mine": {"raw": [1] * 4}}
    curves = {"work": work, "dimension": dimension, "residual_norm": [4, 3, 2, 1]}
    return Profile(model="toy", text="prose", **curves)


def found(rows, dimension):
    return answers(Curves(SETTINGS, [], rows), profile_with(dimension))


def test_the_answers_when_the_assumptions_hold():
    laws = [(1, 1.0, 0.8), (2, 0.75, 0.2), (3, 0.5, 0.1), (4, 0.3, 0.01)]
    rows = [layer(c * SHARES**-a, sensitivity, noise=0.01) for c, a, sensitivity in laws]
    variances = ([1, 399], [100, 100], [300, 300], [2, 798])
    rows = [replace(row, error_at_zero=each) for row, each in zip(rows, variances, strict=True)]
    result = found(rows, [3, 4, 6, 10])
    law = result["power_law"]
    assert (law["straight"], law["beats_exponential"], law["unbent"]) == (4, 4, 4)
    assert result["exponent"] == pytest.approx(
        dict.fromkeys(["median_a", "median_a_narrow", "median_a_wide", "median_predicted"], 0.625)
        | {"covered": 4, "spearman": 1},
        abs=0.01,
    )
    assert result["ranking"].pop("mine") == {"C": None, "lambda_C": None}
    expected = {"topo_raw": 1, "topo_hyper": -0.8, "baseline: depth": 1}
    expected |= {"baseline: residual norm": -1, "baseline: 1 - block cosine": -1}
    expected["baseline: update variance"] = 0.8
    assert {name: rho["C"] for name, rho in result["ranking"].items()} == pytest.approx(expected)
    assert result["ranking"]["topo_raw"]["lambda_C"] == pytest.approx(-1)


def test_a_ranking_made_of_noise_does_not_repeat():
    rows = [layer(c * SHARES ** (-c / 4), 1 / c) for c in (1, 2, 3, 4)]
    for index, row in enumerate(rows):
        row.rises[:] *= 1 + 0.1 * index * (-1) ** np.arange(16) + 0.01 * index
    assert found(rows, [3, 4, 5, 6])["repeatability"] == pytest.approx({"C": 1, "lambda_C": -1})


def test_the_answers_when_they_fail():
    rows = [layer(np.exp(-rate * SHARES), 0.1, noise=0.01) for rate in (2, 3, 4)]
    result = found([*rows, layer(0 * SHARES, 0.1)], [2, 3, 4, 5])
    law = result["power_law"]
    assert result["fitted_layers"] == 3 and law["median_bend"] > 0.5
    assert (law["straight"], law["beats_exponential"], law["unbent"]) == (0, 0, 0)
    assert (result["exponent"]["covered"], result["exponent"]["spearman"]) == (0, pytest.approx(-1))


def test_a_bent_curve_shows_both_ends_and_no_stored_summary_is_shown(capsys):
    # Over the four doublings of width, these layers' exponents are k × (0.1, 0.2, 0.3, 0.4).
    rows = [layer(2 ** (-k * np.array([0, 0.1, 0.3, 0.6, 1])), 0.1) for k in (1, 1.5, 2.5, 9)]
    stale = fit_of(*[layer(SHARES**-7, 0.1)] * 4)
    stored = Calibration(SETTINGS, [3.0] * 16, rows, "toy", "abc", "prose", stale)
    profile = profile_with([3, 4, 5, 6])
    print_calibration(console(), stored, profile)
    text = " ".join(capsys.readouterr().out.split())
    assert (
        "median a 0.50 median a between the two narrowest widths 0.20 "
        "median a between the two widest 0.80"
    ) in text
    assert "7.00" not in text and "The 16 sequences share 5 documents" in text
    drawn = calibration_panels(stored, profile).axes[2].lines[0].get_ydata()
    assert list(drawn) == pytest.approx([0.25, 0.375, 0.625, 2.25])
