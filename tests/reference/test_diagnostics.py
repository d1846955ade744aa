"""A diagnosis's statistics, tables and figure, on planted rises."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from geoalloc.allocation.measurements import Profile
from geoalloc.reference.diagnosis import (
    Diagnosis,
    JointRises,
    LayerRises,
    RemovalSettings,
    Rises,
    correlate,
)
from geoalloc.reference.figures import diagnostics_panels
from geoalloc.reference.tables import print_association, print_diagnosis, write_association
from geoalloc.terminal import console

SHARES = np.array([0.05, 0.1, 0.2, 0.5])
SLOPES = np.array([4.0, 1.0, 2.0, 8.0])
SETS = ([1, 2], [2, 3], [1, 3, 4], [2, 4])


def planted(slopes=SLOPES, *, noise=(-1, 1), power=1, joint=1, sets=SETS, work=SLOPES, name="a"):
    """Rises of (slope + a sequence's noise) × share^power, and far more beyond the fitted range."""
    own = np.asarray(slopes)[:, None] + noise
    rises = own[:, None, :] * (SHARES**power * [1, 1, 1, 7])[:, None]
    measured = Rises(
        RemovalSettings(own.shape[1], 9, SHARES.tolist(), 0.2, dtype="float32", documents=16),
        [3.0] * own.shape[1],
        [LayerRises(100, [5, 10, 20, 50], each) for each in rises],
        [JointRises(each, joint * sum(rises[layer - 1, 2] for layer in each)) for each in sets],
    )
    profile = Profile(
        **{"model": name, "revision": name, "text": "prose"},
        work={"topo": {"raw": list(work), "hyper": [1.0] * len(work)}},
        dimension=[3.0, 4.0, 6.0, 5.0][: len(work)],
        residual_norm=[9 - each for each in work],
    )
    return Diagnosis(measured, profile)


def test_lambda_is_the_planted_slope_of_the_linear_range():
    fit = planted().sensitivity
    assert fit["lambda"] == pytest.approx(SLOPES)
    assert fit["standard_error"] == pytest.approx([1] * 4)
    assert fit["r2"] == pytest.approx([1] * 4)
    assert fit["reliability"] == pytest.approx(1)  # the noise is the same in every layer


def test_a_parabola_fits_worse():
    # In units of 0.05 the points are (0, 0), (1, 1), (2, 4) and (4, 16), and the slope is 73/21.
    fit = planted(power=2).sensitivity
    assert fit["lambda"] == pytest.approx(SLOPES * 0.05 * 73 / 21)
    assert fit["r2"] == pytest.approx([1 - (273 - 73**2 / 21) / (273 - 21**2 / 4)] * 4)


def test_lambda_is_fitted_to_the_share_that_really_went():
    diagnosis = planted()
    diagnosis.measured.layers[0].rank = 50
    assert diagnosis.sensitivity["lambda"][0] == pytest.approx(SLOPES[0] / 2)


def test_reliability_is_the_share_of_variance_that_is_not_noise(capsys):
    generator = np.random.default_rng(0)
    slopes, noise = generator.normal(size=4000), generator.normal(scale=4, size=(4000, 16))
    reliability = planted(slopes, noise=noise).sensitivity["reliability"]
    assert reliability == pytest.approx(0.5, abs=0.03)
    for scale, warned in ((0.1, False), (10, True)):
        print_diagnosis(console(), planted(noise=scale * np.eye(4, 2)))
        assert ("Sampling noise makes" in capsys.readouterr().out) == warned


def shown(diagnosis, capsys, folder):
    """What diagnose and report print, each on one line, and the first row of the sheet."""
    print_diagnosis(console(), diagnosis)
    alone = " ".join(capsys.readouterr().out.split())
    print_association(console(), [diagnosis])
    write_association(folder / "out.csv", [diagnosis])
    with (folder / "out.csv").open() as file:
        return [alone, " ".join(capsys.readouterr().out.split())], next(csv.DictReader(file))


@pytest.mark.parametrize(("swing", "rho", "warned"), [(2, 0.2, True), (0.1, 1, False)])
def test_one_fragile_layer_carries_reliability_but_not_the_ranking(
    capsys, tmp_path, swing, rho, warned
):
    # At a swing of 2 the even sequences give 1, 4, 7, 100, and the odd ones 5, 4, 3, 100.
    noise = swing * np.outer([-1, 0, 1, 0], [1, -1, 1, -1])
    diagnosis = planted([3, 4, 5, 100], noise=noise)
    fit = diagnosis.summary()["sensitivity"]
    assert fit["reliability"] > 0.99 and fit["repeatability"] == pytest.approx(rho)
    texts, row = shown(diagnosis, capsys, tmp_path)
    assert float(row["lambda_repeatability"]) == pytest.approx(rho)
    for text in texts:
        assert "reliability 1.00" in text and f"alike at ρ = {rho:.2f}." in text
        assert ("Raise diagnose.sequences" in text) == warned


@pytest.mark.parametrize(("slopes", "count"), [([-4, 0, -2, 8], 2), (SLOPES, 0)])
def test_negative_lambdas_are_counted(capsys, tmp_path, slopes, count):
    texts, row = shown(planted(slopes), capsys, tmp_path)
    assert row["lambda_negative"] == str(count)
    for text in texts:
        assert f"λ is negative in {count} of 4 layers." in text
        assert ("additivity is flattered" in text) == bool(count)


@pytest.mark.parametrize(("documents", "cautioned"), [(2, True), (3, False)])
def test_sequences_that_share_documents_get_a_caution(capsys, tmp_path, documents, cautioned):
    diagnosis = planted(noise=(-1, 0, 1))
    diagnosis.settings.documents = documents
    for text in shown(diagnosis, capsys, tmp_path)[0]:
        assert (f"The 3 sequences share {documents} documents, so" in text) == cautioned


def test_the_two_r2_tell_additive_from_proportional():
    exact, doubled = planted().additivity, planted(joint=2).additivity
    summed = 0.2 * np.array([5, 3, 14, 9])
    assert exact["summed"] == pytest.approx(summed)
    assert (exact["r2"], exact["r2_identity"], exact["slope"]) == pytest.approx((1, 1, 1))
    assert (doubled["r2"], doubled["slope"]) == pytest.approx((1, 2))
    assert doubled["r2_identity"] == pytest.approx(1 - np.mean(summed**2) / np.var(2 * summed))


def test_correlations_are_scipys():
    x, y = np.random.default_rng(0).integers(6, size=(2, 12))
    expected = {"pearson": stats.pearsonr(x, y)[0], "spearman": stats.spearmanr(x, y)[0]}
    assert correlate([(x, y)]) == pytest.approx(expected)


def test_pooling_ignores_each_models_level_and_scale():
    # Thrown together unstandardised, these would correlate at nearly +1.
    falling = [([1, 2, 3], [3, 2, 1]), ([110, 120, 130, 140], [108, 106, 104, 102])]
    assert correlate(falling) == pytest.approx({"pearson": -1, "spearman": -1})
    assert correlate([falling[1], ([1, 2, 3], [1, 2, 3])])["pearson"] == pytest.approx(-1 / 7)


def test_what_the_data_cannot_give_is_none():
    tiny = planted([0, 0], noise=(0, 0), sets=(), work=[1, 2])
    summary = json.loads(json.dumps(tiny.summary(), allow_nan=False))
    assert summary["sensitivity"]["r2"] == [None, None]
    assert summary["sensitivity"]["reliability"] is summary["additivity"]["r2"] is None
    assert summary["association"]["topo"]["raw"]["pearson"] is None
    assert planted().summary()["association"]["topo"]["hyper"]["pearson"] is None
    assert diagnostics_panels([tiny]).axes[0].texts[0].get_text() == "no sets measured"


def test_the_sheet_pools_each_model_once(tmp_path):
    longer, other = planted(noise=(-1, 0, 1)), planted(9 - SLOPES, name="b")
    write_association(tmp_path / "out.csv", [planted(), longer, other])
    with (tmp_path / "out.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["space"] == "raw"]
    assert [(row["scope"], row["model"], row["in_pool"]) for row in rows] == [
        ("model", "a [sequences=2]", "False"),
        ("model", "a [sequences=3]", "True"),
        ("model", "b", "True"),
        ("pooled", "", ""),
    ]
    assert [float(row["lambda_pearson"]) for row in rows] == pytest.approx([1, 1, -1, 0])
    assert [float(row["norm_pearson"]) for row in rows] == pytest.approx([-1] * 4)


def test_the_figure_shows_the_measured_values():
    diagnosis = planted(joint=2)
    additivity, removal, dimension = diagnostics_panels([diagnosis, planted(name="b")]).axes
    summed = 0.2 * np.array([5, 3, 14, 9])
    np.testing.assert_allclose(additivity.lines[0].get_data(), [summed, 2 * summed])
    np.testing.assert_allclose(removal.lines[0].get_data(), [[0, *SHARES], [0, 0.2, 0.4, 0.8, 14]])
    np.testing.assert_allclose(dimension.lines[0].get_data(), [[0.25, 0.5, 0.75, 1], [3, 4, 6, 5]])
    assert len(dimension.lines) == 2
